"""From a budget to the sizes of a run, and from a run to its smaller proxies.

The width decides the rest: the depth follows from it, the tokens from the FLOPs, and the batch size
from the tokens. A proxy keeps its run's proportions, and its tokens per parameter.
"""

import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import trainer
from batches import Corpus
from config import AUTO, MAX_TOKENS_PER_STEP, Config, UserError, get_settings
from model import get_block_letters
from ops.rng import fork_rngs
from support.files import get_cache_directory, hash_repr, read_json, write_json
from support.identity import get_source_hashes
from sweeps.grid import get_min_depth
from training.flops import build_meta_model, count_model_size, count_step_flops, count_token_flops
from training.hardware import describe_hardware, select_device, use_threads
from training.memory import estimate_model_bytes, get_device_memory
from training.resolve import resolve_config, start_training

INITIAL_TOKENS_PER_PARAMETER = 20
MIN_TOKENS_PER_PARAMETER = 0.5
MIN_WIDTH = 32
MIN_TOKENS_PER_STEP = 256
MIN_PROXY_STEPS = 100
MIN_FINE_TUNING_STEPS = 25
MAX_WARMUP_FRACTION = 0.2  # of a proxy's steps


def get_depth(width: float) -> float:
    """Assumed: 4 blocks at width 128, 13 at 768 and 25 at 2,048."""
    return (width / 16) ** (2 / 3)


def get_tokens_per_step(token_count: float) -> float:
    """Assumed: 1,024 for a million tokens, and 260,000 for ten billion."""
    return 1024 * (token_count / 1e6) ** 0.6


def count_tokens(config: Config) -> int:
    return config.steps * config.tokens_per_step


def get_tokens_per_parameter(config: Config) -> float:
    return count_tokens(config) / count_model_size(build_meta_model(config))


def round_to_three_bits(value: float) -> int:
    """…, 16, 20, 24, 28, 32, 40, …: such sizes divide among heads and GPUs."""
    unit = 2 ** max(0, int(value).bit_length() - 3)
    return max(1, unit * round(value / unit))


def resize_model(config: Config, width: float, depth: float, fixed_names: Collection[str] = ()) -> Config:
    """The valid sizes nearest to these. A narrow model gets smaller heads, down to 16."""
    period = 2 if config.arch == "nemotron-h" else get_min_depth(config.arch, "2")
    depth = max(2, get_min_depth(config.arch, config.expand), period * round(depth / period))
    depth = config.depth if "depth" in fixed_names else depth
    group_size = config.kv_ratio or (4 if "A" in get_block_letters(replace(config, depth=depth)) else 1)
    width = config.width if "width" in fixed_names else round_to_three_bits(max(MIN_WIDTH, width))
    head_dim = config.head_dim
    while head_dim % 32 == 0 and width < 4 * head_dim * group_size and "head_dim" not in fixed_names:
        if width >= 2 * head_dim and width % (head_dim * group_size) == 0:
            break
        head_dim //= 2
    if "width" not in fixed_names:
        width = head_dim * group_size * max(1, round(width / (head_dim * group_size)))
    return replace(config, width=width, depth=depth, head_dim=head_dim)


def spend_flops(config: Config, flops: float, get_step_size: Callable[[float], float] | None) -> Config:
    """The steps for `flops`. `get_step_size` maps the run's tokens to its tokens per step."""
    if get_step_size:
        step_size = get_step_size(flops / count_token_flops(replace(config, batch_size=1)))
        step_size = min(MAX_TOKENS_PER_STEP / 2, max(MIN_TOKENS_PER_STEP, step_size))
        config = replace(config, batch_size=round_to_three_bits(step_size / config.seq_len))
    return replace(config, steps=max(1, int(flops / count_step_flops(config))), tokens_per_parameter=None)


def build_run(config: Config, flops: float, fixed_names: Collection[str], width: float) -> Config:
    config = resize_model(config, width, get_depth(config.width if "width" in fixed_names else width), fixed_names)
    return spend_flops(config, flops, None if "batch_size" in fixed_names else get_tokens_per_step)


def find_nearest_run(build: Callable[[float], Config], width: float, tokens_per_parameter: float) -> Config:
    """Among the runs `build(width)`, which spend equal FLOPs."""
    errors = {}
    for _ in range(6):
        run = build(width)
        errors[run] = math.log(get_tokens_per_parameter(run) / tokens_per_parameter)
        width *= math.exp(errors[run] / 5)  # tokens per parameter fall about as width^-5
    return min(errors, key=lambda run: abs(errors[run]))


def list_runs(config: Config, flops: float, fixed_names: Collection[str]) -> list[Config]:
    """Runs that spend `flops`, from narrow to wide."""
    build = partial(build_run, config, flops, fixed_names)
    center = find_nearest_run(build, 128, INITIAL_TOKENS_PER_PARAMETER)
    runs = [center]
    for exponent in range(-3, 6):
        with suppress(UserError):  # such as a state that is too large
            runs.append(build(center.width * 2 ** (exponent / 4)))
    runs = [run for run in set(runs) if run == center or get_tokens_per_parameter(run) >= MIN_TOKENS_PER_PARAMETER]
    return sorted(runs, key=lambda run: (run.width, run.depth))


def build_proxy(run: Config, flops: float, is_fine_tuning: bool, token_factor: float = 1) -> Config | None:
    """With `token_factor` × the run's tokens per parameter. None if it has too few steps."""
    min_steps = min(run.steps, MIN_FINE_TUNING_STEPS if is_fine_tuning else MIN_PROXY_STEPS)

    def get_step_size(token_count: float) -> float:
        ratio = get_tokens_per_step(token_count) / get_tokens_per_step(count_tokens(run))
        return min(run.tokens_per_step * min(1, ratio), token_count / (1.2 * min_steps))

    def build(width: float) -> Config:
        model = run  # a parent's weights fix the model
        if not is_fine_tuning and width < run.width:
            model = resize_model(run, width, run.depth * get_depth(width) / get_depth(run.width))
            model = run if model.width >= run.width else replace(model, depth=min(model.depth, run.depth))
        return spend_flops(model, flops, get_step_size)

    proxy = find_nearest_run(build, run.width / 2, token_factor * get_tokens_per_parameter(run))
    if proxy.steps < min_steps:
        return None
    # Settings that count steps shrink with the run, but a warmup keeps up to 20.
    min_warmup = min(20, int(MAX_WARMUP_FRACTION * proxy.steps))
    for name, min_count in ("horizon", 1), ("switch_step", 1), ("warmup_steps", min_warmup):
        if count := getattr(run, name):
            proxy = replace(proxy, **{name: min(count, max(min_count, count * proxy.steps // run.steps))})
    # It runs on one device, and selects its own micro-batch size.
    return replace(proxy, micro_batch=AUTO, fsdp=AUTO, track=None, eval_every=proxy.steps, out=None)


def get_flop_rate(config: Config) -> float:
    """FLOP/s on this machine's device. It is cached, so that the same command has the same plan."""
    # A model that has to be sharded is timed at a width that fits one device.
    max_bytes = get_device_memory(select_device(config.device)) / 2
    while estimate_model_bytes(config) > max_bytes:
        narrower = resize_model(config, config.width / 2**0.5, config.depth)
        if narrower.width >= config.width:
            raise UserError("no width of this model can be timed on one device: pass --gpu or --flops")
        config = narrower
    config = resolve_config(config)
    key = [get_settings(config), config.threads, describe_hardware(config.device), get_source_hashes()]
    path = get_cache_directory() / f"throughput-{hash_repr(key, 16)}.json"
    if not path.exists():
        print(f"timing {config.arch} at width {config.width}", flush=True)
        write_json(path, {"flops_per_second": measure_flop_rate(config)})
    return read_json(path)["flops_per_second"]


def measure_flop_rate(config: Config) -> float:
    """The median of three steps after two, of at most two micro-batches each."""
    config = replace(config, batch_size=min(config.batch_size, 2 * config.micro_batch), steps=5)
    tokens = np.random.default_rng(0).integers(256, size=config.tokens_per_step + 1)
    end_times = []
    with use_threads(config.threads), fork_rngs(config.device):
        for metrics in trainer.run_steps(*start_training(config), config, Corpus(tokens, tokens)):
            metrics["grad_norm"].item()  # waits for the GPU
            end_times.append(time.perf_counter())
    torch.cuda.empty_cache()
    return count_step_flops(config) / float(np.median(np.diff(end_times[1:])))
