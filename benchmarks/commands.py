"""Benchmark cases that time whole commands, each in its own process."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.timing import Candidate, Rows, measure_seconds
from config import Config
from training.import_graph import ROOT

SMALL_RUN = "--arch MH --width 64 --depth 2 --batch-size 8 --steps 600"


@contextmanager
def start_command(config: Config, script: str, flags: str) -> Iterator[tuple[subprocess.Popen, Path]]:
    """The running command, and its temporary --out."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, str(ROOT / script), *flags.split(), "--device", config.device, "--out", directory]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            yield process, Path(directory)


def wait_for_success(process: subprocess.Popen) -> None:
    _, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{process.args!r} failed: {errors[-1000:]}")


def time_command(config: Config, script: str, flags: str) -> float:
    with start_command(config, script, flags) as (process, _):
        return measure_seconds(partial(wait_for_success, process))


def build_startup_rows(config: Config) -> Rows:
    def run_to_first_step() -> None:
        with start_command(config, "train.py", SMALL_RUN) as (process, directory):
            log = directory / "log.jsonl"
            while not (log.exists() and log.stat().st_size):
                if process.poll() is not None:
                    wait_for_success(process)
                time.sleep(0.01)
            process.kill()

    yield "train.py, from its start to its first step", {"ours": lambda: run_to_first_step}


def build_contention_rows(config: Config) -> Rows:
    """The default thread count against one thread, while other processes use the CPU."""

    def run_with_load(busy_count: int, run_count: int, flags: str) -> None:
        with ExitStack() as stack:
            for _ in range(busy_count):
                busy_process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
                stack.callback(busy_process.kill)
            runs = [stack.enter_context(start_command(config, "train.py", flags)) for _ in range(run_count)]
            for process, _ in runs:
                wait_for_success(process)

    def build_candidate(load: tuple[int, int], flags: str) -> Candidate:
        return lambda: partial(run_with_load, *load, f"{SMALL_RUN} {flags}")

    for title, load in {"alone": (0, 1), "with one busy process": (1, 1), "two concurrently": (0, 2)}.items():
        candidates = {"ours": build_candidate(load, ""), "ours, --threads 1": build_candidate(load, "--threads 1")}
        yield f"train.py, {title}", candidates


def format_size_flags(config: Config) -> str:
    sizes = f"--width {config.width} --depth {config.depth} --steps {config.steps}"
    return f"{sizes} --batch-size {config.batch_size} --seq-len {config.seq_len} --tokenizer {config.tokenizer}"


def build_proxy_rows(config: Config) -> Rows:
    """The hybrid study's proxy run, timed once from the command's start to its exit."""
    seconds = time_command(config, "train.py", f"--arch HHHH {format_size_flags(config)}")
    yield f"train.py, HHHH, {config.steps:,} steps, {config.tokenizer}", {"ours": seconds}


def build_sweep_rows(config: Config) -> Rows:
    flags = f"--arch MH {format_size_flags(config)} --lr 0.3 1 --seed 1 2 --most-seeds 1"
    candidates = {
        "ours": time_command(config, "sweep.py", flags),
        "ours, --workers 1": time_command(config, "sweep.py", f"{flags} --workers 1"),
    }
    yield f"sweep.py, 4 runs of {config.steps:,} steps", candidates
