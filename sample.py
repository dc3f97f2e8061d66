"""Generate text from a run's directory.

The conv, SSM and KV states are cached, so the cost per token is constant.
"""

from pathlib import Path

from support import cli

parser = cli.Parser("sample", __doc__)
parser.add_argument("run", type=Path, help="a run's directory")
parser.add_option("--prompt", str, "TEXT", "the text to continue; repeat it for a batch", action="append")
parser.add_option("--tokens", cli.parse_positive_int, "N", "number of tokens to generate (default: 400)", default=400)
parser.add_option("--temperature", float, "X", "0 is greedy decoding (default: 0.8)", default=0.8)
parser.add_option("--top-k", cli.parse_positive_int, "N", "sample from the N likeliest tokens")
parser.add_option("--top-p", float, "X", "sample from the fewest tokens whose probability is X", default=1.0)
parser.add_settings("seed", "device", "dtype", "threads", "allow_code_change")
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help is immediate

import itertools
import math
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from config import UserError
from data.tokens import Tokenizer, get_tokenizer
from model import Model
from training.checkpoint import load_model
from training.hardware import select_thread_count, tune_allocator
from training.model_checks import find_inconsistent_cache

PREFILL_CHUNK_SIZE = 256  # tokens per forward pass, which bounds the memory for a long prompt


@torch.inference_mode()
def generate(
    model: Model,
    prompts: list[list[int]],
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    top_p: float = 1.0,
) -> Iterator[list[int]]:
    """Yield each prompt's next token, without end. A prompt gets the tokens that it gets alone.

    No row is padded, so no layer needs a mask. All rows advance together from the end of the
    shortest prompt, and each reads its own prompt for as long as that lasts.
    """
    sequences = [list(prompt) for prompt in prompts]
    generators = [torch.Generator().manual_seed(seed) for _ in prompts]
    cache: dict | None = {}
    if layer := find_inconsistent_cache(model):
        print(f"the cached output of {layer} differs, so each token takes a full forward pass", file=sys.stderr)
        cache = None

    start = 0
    max_prompt_length = max(map(len, prompts))
    for end in itertools.count(min(map(len, prompts))):
        tokens = torch.tensor([x[start:end] for x in sequences], device=model.config.device)
        for chunk in tokens.split(end if cache is None else PREFILL_CHUNK_SIZE, 1):
            hidden = model.compute_hidden(chunk, cache)[:, -1]
        start = 0 if cache is None else end

        rows = [row for row, sequence in enumerate(sequences) if len(sequence) == end]
        for row, logits in zip(rows, model.compute_logits(hidden[rows]).float().cpu(), strict=True):
            sequences[row].append(sample_token(logits, temperature, top_k, top_p, generators[row]))
        if end >= max_prompt_length:
            yield [x[len(prompt) + end - max_prompt_length] for x, prompt in zip(sequences, prompts, strict=True)]


def sample_token(
    logits: Tensor, temperature: float, top_k: int | None, top_p: float, generator: torch.Generator
) -> int:
    if temperature == 0:
        return int(logits.argmax())
    if top_k and top_k < len(logits):
        logits[logits < logits.topk(top_k).values[-1]] = -math.inf
    probabilities = ((logits - logits.max()) / temperature).softmax(0)
    if top_p < 1:  # drop each token whose likelier tokens already have top_p
        descending, order = probabilities.sort(descending=True)
        probabilities[order[descending.cumsum(0) - descending >= top_p]] = 0
    return int(torch.multinomial(probabilities, 1, generator=generator))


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
    if not 1e-30 < flags.top_p <= 1:
        raise UserError(f"--top-p {flags.top_p}: must be above 0 and at most 1")
    tune_allocator()
    model = load_model(flags.run, **cli.get_given_settings(flags))
    torch.set_num_threads(model.config.threads or select_thread_count())
    tokenizer = get_tokenizer(model.config.tokenizer)
    texts = flags.prompt or [""]
    prompts = [tokenizer.encode(text).tolist() or [tokenizer.end_of_text] for text in texts]  # or a new document
    steps = generate(model, prompts, flags.temperature, flags.top_k, model.config.seed, flags.top_p)
    for row, stream in enumerate(itertools.tee(itertools.islice(steps, flags.tokens), len(texts))):
        print("-" * 40 + "\n" if row else "", texts[row], sep="", end="", flush=True)
        for text in decode_stream((tokens[row] for tokens in stream), tokenizer, prompts[row]):
            print(text, end="", flush=True)
        print()


if __name__ == "__main__":
    cli.run_command(main, flags)
