"""Generate text from a run's directory.

The conv, SSM and KV states are cached, so the cost per token is constant.
"""

from pathlib import Path

from support import cli

parser = cli.Parser("sample", __doc__)
parser.add_argument("run", type=Path, help="a run's directory")
parser.add_option("--prompt", str, "TEXT", "the text to continue (default: start a new document)", default="")
parser.add_option("--tokens", cli.parse_positive_int, "N", "number of tokens to generate (default: 400)", default=400)
parser.add_option("--temperature", float, "X", "0 is greedy decoding (default: 0.8)", default=0.8)
parser.add_option("--top-k", cli.parse_positive_int, "N", "sample from the N likeliest tokens")
parser.add_settings("seed", "device", "dtype", "threads", "allow_code_change")
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help is immediate

import itertools
import math
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator

import torch

from config import UserError
from data.tokens import Tokenizer, get_tokenizer
from model import Model
from training.checkpoint import load_model
from training.hardware import select_thread_count, tune_allocator
from training.model_checks import find_inconsistent_cache

PREFILL_CHUNK_SIZE = 256  # tokens per forward pass, which bounds the memory for a long prompt


@torch.inference_mode()
def generate(
    model: Model, prompt: list[int], temperature: float = 1.0, top_k: int | None = None, seed: int = 0
) -> Iterator[int]:
    """An infinite iterator of token ids. Limit it with `itertools.islice`."""
    generator = torch.Generator().manual_seed(seed)
    cache: dict | None = {}
    if layer := find_inconsistent_cache(model):
        print(f"the cached output of {layer} differs, so each token takes a full forward pass", file=sys.stderr)
        cache = None
    input_tokens = prompt
    while True:
        chunk_size = len(input_tokens) if cache is None else PREFILL_CHUNK_SIZE
        for chunk in torch.tensor([input_tokens], device=model.config.device).split(chunk_size, 1):
            hidden = model.compute_hidden(chunk, cache)[0, -1]
        logits = model.compute_logits(hidden).float().cpu()
        if top_k and top_k < len(logits):
            logits[logits < logits.topk(top_k).values[-1]] = -math.inf
        if temperature > 0:
            probabilities = ((logits - logits.max()) / temperature).softmax(0)
            token = int(torch.multinomial(probabilities, 1, generator=generator))
        else:
            token = int(logits.argmax())
        yield token
        input_tokens = [*input_tokens, token] if cache is None else [token]


def decode_stream(tokens: Iterable[int], tokenizer: Tokenizer, context_tokens: list[int]) -> Iterator[str]:
    """A character may span tokens, and a token's spaces depend on the previous token."""

    def decode(tokens: list[int]) -> str:
        return tokenizer.decode(tokens).decode(errors="replace")

    pending_tokens: list[int] = []
    for token in tokens:
        pending_tokens.append(token)
        text = decode(context_tokens + pending_tokens)
        if not text.endswith("\ufffd") or len(pending_tokens) > 8:
            yield text[len(decode(context_tokens)) :]
            context_tokens = pending_tokens
            pending_tokens = []
    yield decode(pending_tokens)


def main(flags: Namespace) -> None:
    if not (flags.temperature == 0 or 1e-30 < flags.temperature < 1e30):
        raise UserError(f"--temperature {flags.temperature}: must be 0 or a positive number")
    tune_allocator()
    model = load_model(flags.run, **cli.get_given_settings(flags))
    torch.set_num_threads(model.config.threads or select_thread_count())
    tokenizer = get_tokenizer(model.config.tokenizer)
    prompt = tokenizer.encode(flags.prompt).tolist() or [tokenizer.end_of_text]  # a new document
    tokens = generate(model, prompt, flags.temperature, flags.top_k, model.config.seed)
    print(flags.prompt, end="", flush=True)
    for text in decode_stream(itertools.islice(tokens, flags.tokens), tokenizer, prompt):
        print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    cli.run_command(main, flags)
