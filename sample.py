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
parser.add_option("--top-k", cli.parse_positive_int, "N", "sample from the N most probable tokens only")
parser.add_settings("seed", "device", "dtype", "threads", "allow_code_change")
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help and flag errors are immediate

import itertools
from argparse import Namespace
from collections.abc import Iterable, Iterator

import torch

from config import UserError
from data.tokens import Tokenizer, get_tokenizer
from training.checkpoint import load_model
from training.device import select_thread_count, tune_allocator
from training.generation import generate


def decode_stream(tokens: Iterable[int], tokenizer: Tokenizer, context_tokens: list[int]) -> Iterator[str]:
    """Decode incrementally. A character may span several tokens, and a token's spaces depend on the previous one."""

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
    model = load_model(flags.run, **cli.get_settings(flags))
    torch.set_num_threads(model.config.threads or select_thread_count())
    tokenizer = get_tokenizer(model.config.tokenizer)
    prompt = tokenizer.encode(flags.prompt).tolist() or [tokenizer.end_of_text]  # which precedes every document
    tokens = generate(model, prompt, flags.temperature, flags.top_k, model.config.seed)
    print(flags.prompt, end="", flush=True)
    for text in decode_stream(itertools.islice(tokens, flags.tokens), tokenizer, prompt):
        print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    cli.run_command(main, flags)
