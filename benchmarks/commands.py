"""Benchmark cases that time whole commands, each in its own process."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from benchmarks import Candidate, Rows, Workload, measure_seconds
from benchmarks.steps import build_step
from config import Config
from data.sources import find_files
from data.tokens import load_tiktoken_encoding
from support.files import get_cache_directory
from support.formatting import format_bytes
from support.identity import ROOT
from training.hardware import use_threads
from training.resolve import resolve_config

SMALL_RUN = "--arch MH --width 64 --depth 2 --batch-size 8 --steps 600"
# Megabytes, files and sources.
PREPARATION_SIZES = [(100, 4, 1), (1000, 40, 1), (100, 2000, 1), (100, 8000, 1), (100, 40, 10), (100, 40, 40)]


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
        raise RuntimeError(f"{process.args!r} failed: {str(errors)[-1000:]}")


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
    """A step on the default threads and on one, on an idle machine and beside a busy process."""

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


def build_preparation_rows(config: Config) -> Rows:
    """train.py --prepare on JSON Lines files, against tiktoken's batch call on text in memory."""
    text = "".join(path.read_text("utf-8") for path in find_files("builtin")[0])
    passages = [text[start : start + 4000] for start in range(0, len(text), 4000)]
    encoding = load_tiktoken_encoding("gpt2")
    for megabytes, file_count, source_count in PREPARATION_SIZES:
        with tempfile.TemporaryDirectory() as directory:
            numbers = range(250 * megabytes)
            batch_seconds = 0.0
            for index in range(file_count):
                documents = [f"{n} {passages[n % len(passages)]}" for n in numbers[index::file_count]]
                path = Path(directory, str(index % source_count), f"{index}.jsonl")
                path.parent.mkdir(exist_ok=True)
                path.write_text("".join(json.dumps({"text": x}) + "\n" for x in documents))
                encode = partial(encoding.encode_ordinary_batch, num_threads=psutil.cpu_count())
                batch_seconds += measure_seconds(partial(encode, documents))
            seconds, sizes = time_preparation(Path(directory), source_count)
        title = f"{megabytes} MB in {file_count} files and {source_count} sources ({sizes})"
        yield title, {"ours": seconds, "tiktoken's batch call": batch_seconds}


def time_preparation(directory: Path, source_count: int) -> tuple[float, str]:
    mixture = ",".join(f"{directory / str(index)}=1" for index in range(source_count))
    flags = "--prepare --tokenizer gpt2 --steps 1000000 --data".split()
    cache = directory / "cache"
    shutil.copytree(get_cache_directory() / "vocabularies", cache / "vocabularies")
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, ROOT / "train.py", *flags, mixture],
        env=os.environ | {"NANOHYBRID_CACHE": str(cache)},
        stdout=subprocess.DEVNULL,
    )
    peak_bytes = 0
    while process.poll() is None:
        peak_bytes = max(peak_bytes, psutil.Process(process.pid).memory_info().rss)
        time.sleep(0.05)
    seconds = time.perf_counter() - start
    wait_for_success(process)
    disk_bytes = sum(path.stat().st_size for path in cache.rglob("*"))
    return seconds, f"{format_bytes(peak_bytes)} of memory, {format_bytes(disk_bytes)} of cache"
