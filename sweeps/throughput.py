"""Converting hours into FLOPs: by timing a few steps on this machine, or else from an assumed utilization."""

import itertools
import statistics
import time
from dataclasses import replace

import numpy as np
import torch

import parallel
import trainer
from batches import Corpus
from config import Config, UserError, get_settings
from ops.rng import fork_rngs
from support.files import get_cache_directory, hash_repr, read_json, write_json
from support.identity import get_source_hashes
from sweeps.budget_tuning import INITIAL_TOKENS_PER_PARAMETER, Shape, build_run, iterate_shapes
from training import hardware
from training.flops import count_token_flops
from training.hardware import describe_hardware, select_device, use_threads
from training.memory import estimate_model_bytes, get_device_memory
from training.resolve import resolve_config, start_training

WARMUP_STEP_COUNT = 2
TIMED_STEP_COUNT = 3
MAX_MICRO_BATCH_COUNT = 2  # per timed step


def convert_hours(config: Config, hours: float, gpu_name: str | None, fixed_names: set[str]) -> tuple[float, str]:
    """The FLOPs that a run of `config.arch` can spend in `hours` on one device, and a note on their source."""
    device = select_device(config.device)
    gpu = hardware.get_gpu(gpu_name) if gpu_name else None
    if parallel.get_world_size() > 1 and not gpu:
        raise UserError("--gpu-hours times one process: run it without torchrun, or pass --gpu or --flops")
    if gpu and (device != "cuda" or hardware.identify_gpu() != gpu or parallel.get_world_size() > 1):
        flops = 3600 * hours * gpu.peak_flops * hardware.ASSUMED_MFU
        return flops, f"the {gpu.name} sustains {hardware.ASSUMED_MFU:.0%} of its peak FLOPs on every pattern"

    rate = (
        2e13 if device == "cuda" else 3e10
    )  # FLOPs per second: an initial estimate, which selects the first size to time
    for _ in range(2):  # the rate depends on the size, and the size on the rate
        flops = 3600 * hours * rate
        run = build_run(find_typical_shape(config, flops, fixed_names), flops, "batch_size" in fixed_names)
        rate = get_flop_rate(run)
    note = f"{run.arch} sustains {rate:.2g} FLOP/s, as timed at width {run.width} on {describe_hardware(device)}"
    return 3600 * hours * rate, note


def find_typical_shape(config: Config, flops: float, fixed_names: set[str]) -> Shape:
    """The shape with about INITIAL_TOKENS_PER_PARAMETER, or else the largest that fits on one device."""
    device = select_device(config.device)
    typical = None
    for shape in iterate_shapes(config, fixed_names):
        if estimate_model_bytes(replace(shape.config, device=device)) > 0.7 * get_device_memory(device):
            break
        typical = shape
        if shape.get_tokens_per_parameter(flops) <= INITIAL_TOKENS_PER_PARAMETER:
            break
    if typical is None:
        raise UserError(f"no {config.arch} model with the given sizes can be timed on this {device}: pass --flops")
    return typical


def get_flop_rate(config: Config) -> float:
    """The measurement is cached, so that repeating the command plans the same proxies, and resumes them."""
    config = resolve_config(config)
    key = [get_settings(config), config.threads, describe_hardware(config.device), get_source_hashes()]
    path = get_cache_directory() / f"throughput-{hash_repr(key, 16)}.json"
    if not path.exists():
        print(f"timing {config.arch} at width {config.width}", flush=True)
        write_json(path, {"flops_per_second": measure_flop_rate(config)})
    return read_json(path)["flops_per_second"]


def measure_flop_rate(config: Config) -> float:
    batch_size = min(config.batch_size, MAX_MICRO_BATCH_COUNT * config.micro_batch)
    config = replace(config, batch_size=batch_size, steps=WARMUP_STEP_COUNT + TIMED_STEP_COUNT)
    tokens = np.random.default_rng(0).integers(256, size=config.tokens_per_step + 1)
    end_times = []
    with use_threads(config.threads), fork_rngs(config.device):
        for result in trainer.run_steps(*start_training(config), config, Corpus(tokens, tokens, "")):
            result.tolist()  # waits for the GPU
            end_times.append(time.perf_counter())
    torch.cuda.empty_cache()
    seconds = statistics.median(b - a for a, b in itertools.pairwise(end_times[WARMUP_STEP_COUNT - 1 :]))
    return count_token_flops(config) * config.tokens_per_step / seconds
