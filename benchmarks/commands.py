"""Benchmark cases that time whole commands, each in its own process."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks import Candidate, Rows, Workload, measure_seconds
from benchmarks.steps import build_step
from config import Config
from support.identity import ROOT
from training.hardware import use_threads
from training.resolve import resolve_config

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
    """A step on the default threads and on one, first on an idle machine and then beside a busy process."""

    def build_candidate(thread_count: int) -> Candidate:
        def set_up() -> Workload:
            return use_threads(thread_count)(build_step(config, 5, threads=thread_count)())

        return set_up

    default_count = resolve_config(config).threads
    candidates = {"ours": build_candidate(default_count), "ours, --threads 1": build_candidate(1)}
    yield f"5 steps, {config.arch}, idle machine", candidates
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            yield f"5 steps, {config.arch}, beside a busy process", candidates
        finally:
            busy_process.kill()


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
