"""Scheduling runs on workers: the worker count, the order, and the estimated duration."""

import math
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import torch
from tqdm import tqdm

import parallel
from config import SWITCHES, Config, UserError
from support.cli import handle_stop_signals
from support.directories import read_result
from support.files import LockBusyError, hold_lock, write_json
from support.formatting import format_count
from sweeps import grid
from sweeps.directory import SweepDirectory
from sweeps.workers import WorkerPool
from training import hardware
from training.hardware import select_device
from training.memory import GiB, get_device_memory

TRIAL_STEPS = 12  # timed by --estimate
STEP_OVERHEAD_FLOPS = 1e9  # the fixed cost of a step, for the progress bar
MAX_WORKERS_PER_GPU = 4


def plan_workers(device: str, requested_count: int | None, run_count: int, run_bytes: float) -> list[str | None]:
    """Each worker's GPU id, or None on a CPU. Under torchrun, local ranks share the devices."""
    core_count = hardware.get_cpu_limit()
    gpus: list[str | None] = [None]
    if device == "cuda":
        visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        gpus = [visible_ids[i] if visible_ids[0] else str(i) for i in range(torch.cuda.device_count())]
        gpus = gpus[parallel.get_local_rank() % len(gpus) :: parallel.get_local_world_size()]
        # A narrow run is limited by kernel launches, so several share a GPU if its memory allows.
        max_count_by_memory = int(0.5 * get_device_memory(device) / (run_bytes + GiB))
        default_count = len(gpus) * max(1, min(max_count_by_memory, core_count // len(gpus), MAX_WORKERS_PER_GPU))
    else:  # a small run scales poorly with threads, so each core gets its own run if memory allows
        free_bytes = psutil.virtual_memory().available // parallel.get_local_world_size()
        usable_bytes = 0.8 * min(free_bytes, hardware.get_memory_limit())
        default_count = min(core_count, int(usable_bytes / (run_bytes + GiB / 2)))
    worker_count = max(1, min(run_count, requested_count or default_count))
    return [gpus[index % len(gpus)] for index in range(worker_count)]


class Scheduler:
    """A worker pool and its progress bar. `run_configs` is thread-safe."""

    def __init__(self, pool: WorkerPool, directory: SweepDirectory, label_names: list[str], quiet: bool):
        self.pool = pool
        self.directory = directory
        self.label_names = label_names  # the settings that identify a run in a message
        self.quiet = quiet
        self.core_count = hardware.get_cpu_limit()
        self.executor = ThreadPoolExecutor(pool.size)
        self.failures: list[str] = []
        self.progress_bar = tqdm(disable=True)
        self.ended_count = 0

    def estimate_cost(self, config: Config) -> float:
        return self.directory.task.count_flops(config) + STEP_OVERHEAD_FLOPS * config.steps

    def start_progress_bar(self, total_cost: float) -> None:
        bar_format = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"
        disable = self.quiet or not total_cost
        self.progress_bar = tqdm(total=total_cost, bar_format=bar_format, smoothing=0, disable=disable, mininterval=1)

    def run_configs(self, configs: list[Config]) -> list[dict]:
        """Each config's result. The longest runs start first, so that the workers end together."""
        results: dict[Config, dict] = {}
        pending = sorted(configs, key=self.estimate_cost, reverse=True)
        while pending:
            futures = [self.executor.submit(self.run_config, config) for config in pending]
            results |= {x: future.result() for x, future in zip(pending, futures, strict=True)}
            pending = [config for config in pending if results[config]["status"] == "busy"]
            time.sleep(1 if pending else 0)  # another sweep has locked them, and may be killed
        return [results[config] for config in configs]

    def run_config(self, config: Config) -> dict:
        directory = Path(str(config.out))
        stored_result = read_result(directory)
        if stored_result and not config.track:  # with --track, the worker sends the stored log
            return stored_result
        self.directory.register_run(config)
        thread_count = config.threads or max(1, self.core_count // self.pool.size)
        result = self.pool.run_in_worker(replace(config, threads=thread_count))
        if result["status"] == "busy":
            return result
        if result["status"] == "failed":
            self.failures.append(f"{grid.format_label(config, self.label_names)}: {result['error']}")
            tqdm.write(f"failed: {self.failures[-1]}")
            # The disk may be full.
            with suppress(LockBusyError, OSError), hold_lock(directory / ".lock", wait=False):
                write_json(directory / "failure.json", asdict(config) | result)
        else:
            (directory / "failure.json").unlink(missing_ok=True)
        if not stored_result and not self.progress_bar.disable:
            self.ended_count += 1
            self.progress_bar.set_description_str(format_count(self.ended_count, "run"), refresh=False)
            self.progress_bar.update(min(self.estimate_cost(config), self.progress_bar.total - self.progress_bar.n))
        return result

    def compute_val_losses(self, configs: list[Config]) -> list[float]:
        """Train the configs concurrently. The loss of a run that diverged is infinite."""
        results = self.run_configs([self.directory.assign_directory(config) for config in configs])
        self.raise_failures()
        return [x["val_loss"] if x["status"] == "done" else math.inf for x in results]

    def run_grid(self, configs: list[Config]) -> None:
        remaining = [config for config in configs if not has_result(config)]
        print(f"{len(configs)} runs, {len(remaining)} remaining, {format_count(self.pool.size, 'worker')}", flush=True)
        self.start_progress_bar(sum(map(self.estimate_cost, remaining)))
        self.run_configs(configs)
        self.progress_bar.close()

    def raise_failures(self) -> None:
        if self.failures:
            runs = format_count(len(self.failures), "run")
            raise UserError(f"{runs} failed; rerun the command to retry. First failure: {self.failures[0]}")


@contextmanager
def open_scheduler(
    directory: SweepDirectory, configs: list[Config], worker_count: int | None, max_concurrent_runs: int
) -> Iterator[Scheduler]:
    """On Ctrl-C or SIGTERM, each running worker saves its checkpoint before this exits."""
    task = directory.task
    device = select_device(configs[0].device)
    models = {replace(config, device=device, lr=1.0, seed=0, out=None) for config in configs}
    run_bytes = max(map(task.estimate_memory, models))
    pool = WorkerPool(task.train, plan_workers(device, worker_count, max_concurrent_runs, run_bytes))
    scheduler = Scheduler(pool, directory, grid.get_varied_settings(configs) or ["lr"], parallel.get_rank() > 0)
    with handle_stop_signals(signal.default_int_handler):
        try:
            yield scheduler
        except KeyboardInterrupt:
            raise KeyboardInterrupt("stopped: the same command resumes") from None
        finally:
            pool.stop_workers()
            scheduler.executor.shutdown(cancel_futures=True)
            scheduler.progress_bar.close()


def map_in_threads(function: Callable, items: list, thread_count: int | None = None) -> list:
    """For functions that wait on a scheduler. On Ctrl-C it does not join: the pool stops first."""
    executor = ThreadPoolExecutor(thread_count or len(items))
    try:
        return list(executor.map(function, items))
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def has_result(config: Config) -> bool:
    return Path(str(config.out), "result.json").exists()


def estimate_duration(configs: list[Config], scheduler: Scheduler) -> str:
    """Time a few steps of each distinct remaining model, with all workers busy, and extrapolate."""

    def build_trial(config: Config) -> Config:  # equal for runs whose steps take the same time
        rules = dict.fromkeys(SWITCHES, "scheme") | {"scheme": "mup", "hidden_init": "variance", "weight_decay": 0.1}
        length_settings = {"steps": TRIAL_STEPS, "tokens_per_parameter": None, "val_tokens": 1}
        config = replace(config, lr=1e-3, seed=0, out=None, track=None)
        return replace(config, **rules, **length_settings)  # type: ignore[arg-type]

    def count_tokens(config: Config) -> float:  # a validation token has no backward pass
        val_tokens = math.ceil(config.steps / config.eval_every) * config.val_tokens
        return config.steps * config.tokens_per_step + val_tokens / 3

    remaining = [config for config in configs if not has_result(config)]
    trials = list(dict.fromkeys(map(build_trial, remaining)))
    with tempfile.TemporaryDirectory() as directory:
        trial_configs = [replace(x, out=f"{directory}/{index}") for index, x in enumerate(trials)]
        results = dict(zip(trials, scheduler.run_configs(trial_configs), strict=True))
    for result in results.values():
        if "tokens_per_s" not in result:
            raise UserError(f"--estimate: {result.get('error', 'this task reports no tokens_per_s')}")
    seconds = [count_tokens(x) / results[build_trial(x)]["tokens_per_s"] for x in remaining]
    duration = tqdm.format_interval(max([sum(seconds) / scheduler.pool.size, *seconds]))
    workers = format_count(scheduler.pool.size, "worker")
    return f"{len(configs)} runs, {len(remaining)} remaining: about {duration} with {workers}"
