"""Time the kernels and the training step against the installed peers, in one run.

The cases are in benchmarks/.
"""

from pathlib import Path

from support import cli

DEFAULT_CASES = "scan conv linear step recipe narrow sample start".split()
OTHER_CASES = "mfu nanochat proxy sweep generate busy prepare".split()
parser = cli.Parser("bench", __doc__)
parser.add_argument(
    "cases",
    nargs="*",
    help=f"any of {', '.join(DEFAULT_CASES)} (the default; on a GPU, the first four); and {', '.join(OTHER_CASES)}",
)
parser.add_option("--nanochat", Path, "DIRECTORY", "a checkout of karpathy/nanochat, for the case of that name")
parser.add_settings(*"arch width depth state_size steps batch_size seq_len data tokenizer val_tokens".split())
parser.add_settings("device", "dtype", "threads", "compile")
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help is immediate

import gc
import math
import platform
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from benchmarks import (
    FAST_SETTINGS,
    ROUND_COUNT,
    Rows,
    commands,
    describe_error,
    kernels,
    steps,
    time_candidates,
    time_to_loss,
)
from config import Config, UserError
from trainer import configure_compiler
from training.hardware import describe_hardware, select_device, select_dtype, select_thread_count, tune_allocator

CPU_SIZES: list[dict] = [dict(batch_size=16, depth=4)]
CPU_MODELS = [CPU_SIZES[0] | dict(arch=arch, tokenizer="bytes") for arch in ("M", "MT", "N", "nemotron-h", "D", "T")]
CPU_MODELS += [CPU_SIZES[0] | dict(arch=arch, tokenizer="gpt2") for arch in ("T", "MHMH")]
KERNEL_SIZES = [dict(width=256), dict(width=1024), dict(width=1024, batch_size=8, seq_len=2048)]
STEP_SIZES = [dict(width=256, tokenizer="cl100k_base"), dict(width=1024, tokenizer="cl100k_base")]
BILLION_PARAMETER_MODEL = dict(width=2048, head_dim=128, batch_size=8, seq_len=2048, tokenizer="gpt2")
NANOCHAT_RUN = dict(arch="MT", width=128, depth=4, head_dim=32, batch_size=32, steps=400, tokenizer="gpt2-4k")
MFU_MODELS = [BILLION_PARAMETER_MODEL | dict(arch="T"), BILLION_PARAMETER_MODEL | dict(arch="MT", depth=20)]
CONTENTION_SIZES: list[dict] = [
    dict(arch="MH", width=64, depth=2, batch_size=8),
    dict(arch="MH", width=128, depth=2, batch_size=8),
    dict(FAST_SETTINGS, arch="HM", width=96, depth=4, head_dim=32, batch_size=16),
    dict(arch="MH", width=256, depth=2, batch_size=16),
]
PROXY_RUN = [dict(tokenizer="cl100k_base")]
SWEEP_RUN = [dict(width=128, depth=4, steps=400, tokenizer="bytes")]


class Case(NamedTuple):
    build_rows: Callable[[Config], Rows]
    cpu_settings: list[dict] = CPU_SIZES  # the case runs once for each. Flags override them
    gpu_settings: list[dict] = CPU_SIZES
    round_count: int = ROUND_COUNT
    has_fixed_size: bool = False


CASES = {
    "scan": Case(kernels.build_scan_rows, gpu_settings=KERNEL_SIZES),
    "conv": Case(kernels.build_conv_rows, gpu_settings=KERNEL_SIZES),
    "linear": Case(kernels.build_linear_attention_rows, gpu_settings=[KERNEL_SIZES[2] | dict(compile=True)]),
    "step": Case(steps.build_step_rows, CPU_MODELS, STEP_SIZES),
    "mfu": Case(steps.build_mfu_rows, MFU_MODELS, MFU_MODELS, round_count=7),
    "recipe": Case(steps.build_recipe_rows),
    "narrow": Case(steps.build_narrow_rows, has_fixed_size=True),
    "sample": Case(steps.build_sampling_rows),
    "generate": Case(steps.build_generation_rows, round_count=5),
    "nanochat": Case(time_to_loss.build_time_to_loss_rows, [NANOCHAT_RUN], [NANOCHAT_RUN]),
    "proxy": Case(commands.build_proxy_rows, PROXY_RUN, PROXY_RUN),
    "sweep": Case(commands.build_sweep_rows, SWEEP_RUN, SWEEP_RUN),
    "start": Case(commands.build_startup_rows, round_count=5, has_fixed_size=True),
    "prepare": Case(commands.build_preparation_rows, has_fixed_size=True),
    "busy": Case(commands.build_contention_rows, CONTENTION_SIZES, round_count=5),
}


def print_row(label: str, results: dict[str, float | str]) -> None:
    our_seconds = results["ours"] if isinstance(results["ours"], float) else math.nan
    for name, result in results.items():
        cells = f"{result} |" if isinstance(result, str) else f"{result * 1e3:.5g} | {result / our_seconds:.2f}"
        print(f"| {label if name == 'ours' else '|'} | {name} | {cells} |", flush=True)


def run_case(name: str, base_config: Config, overrides: dict) -> None:
    case = CASES[name]
    sizes = case.gpu_settings if base_config.device == "cuda" else case.cpu_settings
    for config in dict.fromkeys(replace(base_config, **size | overrides) for size in sizes):
        size_label = "" if case.has_fixed_size else f"{config.batch_size} × {config.seq_len}, {config.width}"
        try:
            for title, candidates in case.build_rows(config):
                print_row(f"{title} | {size_label}", time_candidates(candidates, case.round_count))
                gc.collect()
                torch.cuda.empty_cache()
        except ModuleNotFoundError as error:  # the whole case needs that peer
            print(f"| {name} | {size_label} | {error.name} | {describe_error(error)} | |")


def main(flags: Namespace) -> None:
    if unknown := set(flags.cases) - {*DEFAULT_CASES, *OTHER_CASES}:
        raise UserError(f"there is no case {unknown.pop()}: choose from {', '.join(DEFAULT_CASES + OTHER_CASES)}")
    if flags.nanochat:
        sys.path.append(str(flags.nanochat))
    overrides = cli.get_given_settings(flags)
    device = select_device(overrides.pop("device", "auto"))
    dtype = overrides.pop("dtype", "auto")
    config = Config(device=device, dtype=select_dtype(device) if dtype == "auto" else dtype, **overrides)

    torch.set_num_threads(config.threads or select_thread_count())
    tune_allocator()  # the peers benefit from this too
    configure_compiler()
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    print(f"{describe_hardware(device)}, {torch.get_num_threads()} threads, {config.dtype}, {versions}\n")
    print("| Work | Batch × length, width | Implementation | ms | ÷ ours |\n|---|---|---|--:|--:|")
    for name in flags.cases or (DEFAULT_CASES[:4] if device == "cuda" else DEFAULT_CASES):
        run_case(name, config, overrides)


if __name__ == "__main__":
    cli.run_command(main, flags)
