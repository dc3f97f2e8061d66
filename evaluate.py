"""Score a run: the hybrid study's zero-shot suite through lm-evaluation-harness, perplexity on any
text, or the loss by position in sequences of any length.
"""

from pathlib import Path

from support import cli

parser = cli.Parser("evaluate", __doc__)
parser.add_argument("run", type=Path, help="a run directory")
parser.add_option("--tasks", str, "TASK", "lm-evaluation-harness tasks or groups (default: the study's six)", nargs="+")
parser.add_option("--include-path", Path, "DIR", "a directory of lm-evaluation-harness tasks")
parser.add_option("--limit", cli.parse_positive_int, "N", "the maximum number of items per task")
parser.add_option("--text", str, "PATH", "report the perplexity on this file or directory instead")
parser.add_option("--seq-len", cli.parse_positive_int, "N", "report the loss by position instead", dest="length")
parser.add_settings("text_field", "device", "dtype", "threads", "allow_code_change")
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help is immediate

import importlib.util
import itertools
import math
import os
import sys
from argparse import Namespace
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from tqdm import tqdm

import data
from batches import Corpus, gather_windows
from config import Config, UserError
from data import cache, validation
from data.hub import fetch_listing
from data.sources import get_hub_dataset
from data.tokens import count_predicted_bytes, get_tokenizer, is_lossy
from model import Model
from parallel import to_device
from support.directories import read_trained_record
from support.formatting import format_count, format_table
from trainer import MAX_CHUNK_LOGITS
from training.checkpoint import load_model
from training.flops import count_parameters
from training.hardware import select_thread_count, tune_allocator

# The columns of the study's Table 2: task name -> (column heading, metric).
DEFAULT_TASKS = {
    "hellaswag": ("HellaSwag", "acc_norm"),
    "piqa": ("PIQA", "acc"),
    "winogrande": ("WinoGrande", "acc"),
    "arc_easy": ("ARC-E", "acc"),
    "arc_challenge": ("ARC-C", "acc_norm"),
    "lambada_openai": ("LAMBADA", "acc"),
}
TOKENS_PER_BATCH = 4096
MAX_LENGTH = 2**20


def load_training_corpus(config: Config) -> Corpus:
    """Raises unless it is the text that the run `config.out` used."""
    record = read_trained_record(Path(str(config.out)))
    corpus = data.open_corpus(config, record)
    if corpus.hash != record["data_hash"]:
        raise UserError(f"the text of --data {config.data} has changed since training: pass --text")
    return corpus


def load_text_tokens(config: Config, text: str) -> tuple[np.ndarray, float | None]:
    """The tokens that --text refers to, and their bytes per token if the tokenizer is lossy."""
    if get_hub_dataset(text):
        other_config = replace(config, data=text, val_data=None, max_tokens=None)
        corpus = load_training_corpus(config) if text == config.data else data.open_corpus(other_config)
        return corpus.val, corpus.val_bytes_per_token
    files, warnings = cache.list_files(config, text, "--text")
    for warning in warnings:
        print(warning, file=sys.stderr)
    content = validation.read_files(config, text, files)
    bytes_per_token = content.measure_bytes_per_token() if is_lossy(get_tokenizer(config.tokenizer)) else None
    return content.tokens[:-1], bytes_per_token  # without the final end-of-text token


@torch.no_grad()
def compute_text_loss(model: Model, text: str) -> tuple[float, int, float]:
    """The mean loss, token count and byte count. Each token is scored once, in windows."""
    config = model.config
    tokens, bytes_per_token = load_text_tokens(config, text)
    token_count = len(tokens) - 1
    if token_count < 1:
        raise UserError(f"--text {text} has fewer than two tokens")

    tokenizer = get_tokenizer(config.tokenizer)
    batch_length = config.seq_len * max(1, TOKENS_PER_BATCH // config.seq_len)
    # The last window may be shorter than seq_len, so it is a separate batch.
    last_window_start = token_count - token_count % config.seq_len
    offsets = sorted({*range(0, last_window_start, batch_length), last_window_start, token_count})
    total_loss = 0.0
    byte_count = 0
    for start, end in tqdm(list(itertools.pairwise(offsets)), unit="batch", leave=False, delay=1):
        batch = to_device(tokens[start : end + 1].astype(np.int64), config.device)
        inputs = batch[:-1].view(-1, min(config.seq_len, end - start))
        targets = batch[1:].view_as(inputs)
        loss = model.compute_loss(model.compute_hidden(inputs), targets)
        total_loss += loss.item() * targets.numel()
        byte_count += count_predicted_bytes(tokenizer, batch.tolist())
    return total_loss / token_count, token_count, bytes_per_token * token_count if bytes_per_token else byte_count


@torch.no_grad()
def compute_position_losses(model: Model, tokens: np.ndarray, length: int) -> np.ndarray:
    """The loss of each token, (sequences, length), in consecutive sequences of `tokens`."""
    sequence_count = (len(tokens) - 1) // length
    if sequence_count < 1:
        raise UserError(f"--seq-len {length:,} needs more than {length:,} tokens, and the text has {len(tokens):,}")
    batch_size = max(1, TOKENS_PER_BATCH // length)
    chunk_size = max(1, MAX_CHUNK_LOGITS // len(model.head.weight))
    losses = np.empty((sequence_count, length), np.float32)
    for start in tqdm(range(0, sequence_count, batch_size), unit="batch", leave=False, delay=1):
        indices = np.arange(start, min(start + batch_size, sequence_count))
        batch = to_device(gather_windows(tokens, indices, length), model.config.device)
        hidden = model.compute_hidden(batch[:, :-1]).flatten(0, 1)
        chunks = zip(hidden.split(chunk_size), batch[:, 1:].flatten().split(chunk_size), strict=True)
        token_losses = [F.cross_entropy(model.compute_logits(x).float(), y, reduction="none") for x, y in chunks]
        losses[indices] = torch.cat(token_losses).view(-1, length).cpu().numpy()
    return losses


def format_position_losses(losses: np.ndarray, training_length: int) -> list[str]:
    """Ranges of positions that double in size, with one boundary at `training_length`."""
    sequence_count, length = losses.shape
    boundaries = {min(length, math.floor(training_length * 2**power)) for power in range(-4, 25)}
    table = [["positions", "loss", "±", ""]]
    for start, end in itertools.pairwise(sorted({0, *boundaries})):
        means = losses[:, start:end].mean(1, np.float64)
        error = f"{means.std(ddof=1) / math.sqrt(sequence_count):.4f}" if sequence_count > 1 else "-"
        remark = "past the training length" if start >= training_length else ""
        table.append([f"{start + 1}-{end}", f"{means.mean():.4f}", error, remark])
    summary = f"{format_count(sequence_count, 'sequence')} of {length:,} tokens: loss {losses.mean(dtype=float):.4f}"
    return [*map(str.rstrip, format_table(table)), f"{summary} nats per token; ± is the standard error over sequences"]


def evaluate_zero_shot(model: Model, flags: Namespace) -> dict[str, float]:
    """Accuracy in percent, keyed by column heading."""
    if not importlib.util.find_spec("lm_eval"):
        raise UserError("zero-shot tasks require lm-eval: pip install lm-eval, or use --text FILE for perplexity")
    if flags.include_path and not flags.include_path.is_dir():
        raise UserError(f"--include-path {flags.include_path} is not a directory")
    if not flags.include_path and not os.environ.get("HF_HUB_OFFLINE"):
        try:
            fetch_listing("Rowan/hellaswag")  # the harness itself would retry for minutes
        except UserError as error:
            raise UserError(
                f"{error}: set HF_HUB_OFFLINE=1 to use cached tasks, pass local ones with --include-path, "
                "or use --text FILE"
            ) from None
    from interop import harness

    tokenizer = get_tokenizer(model.config.tokenizer)
    adapter = harness.Adapter(
        model.compute_hidden,
        model.compute_logits,
        lambda text: tokenizer.encode(text).tolist(),
        tokenizer.end_of_text,
        model.config.device,
    )
    output = harness.run_tasks(adapter, flags.tasks or list(DEFAULT_TASKS), flags.include_path, flags.limit)
    scores = {}
    # "configs" lists tasks but not groups. The default tasks come first, in the study's order.
    for task in sorted(output["configs"], key=lambda task: [*DEFAULT_TASKS, task].index(task)):
        heading, metric = DEFAULT_TASKS.get(task, (task, "acc"))
        if f"{metric},none" not in output["results"][task]:
            raise UserError(f"task {task} does not report {metric}: add it to metric_list")
        scores[heading] = 100 * output["results"][task][f"{metric},none"]
    return scores


def main(flags: Namespace) -> None:
    if flags.length and flags.tasks:
        raise UserError("--seq-len applies to --text or the validation split, not to --tasks")
    if flags.length and flags.length > MAX_LENGTH:
        raise UserError(f"--seq-len {flags.length:,} exceeds the limit of {MAX_LENGTH:,}")
    tune_allocator()
    model = load_model(flags.run, out=flags.run.expanduser(), **cli.get_given_settings(flags))
    torch.set_num_threads(model.config.threads or select_thread_count())
    if flags.length:
        tokens = load_text_tokens(model.config, flags.text)[0] if flags.text else load_training_corpus(model.config).val
        losses = compute_position_losses(model, tokens, flags.length)
        print(*format_position_losses(losses, model.config.seq_len), sep="\n")
        return
    if flags.text:
        loss, token_count, byte_count = compute_text_loss(model, flags.text)
        bits_per_byte = loss * token_count / max(1, byte_count) / math.log(2)
        perplexity = math.exp(min(loss, 700))  # math.exp overflows above 709
        print(
            f"{token_count:,} tokens: loss {loss:.4f} nats per token, {bits_per_byte:.4f} bits per byte, "
            f"perplexity {perplexity:.2f}"
        )
        return
    scores = evaluate_zero_shot(model, flags)
    scores["Avg"] = fmean(scores.values())
    row = [model.config.arch, f"{count_parameters(model) / 1e6:.4g}M", *(f"{score:.1f}" for score in scores.values())]
    print(*format_table([["Model", "Params", *scores], row]), sep="\n")


if __name__ == "__main__":
    cli.run_command(main, flags)
