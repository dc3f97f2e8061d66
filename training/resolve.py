"""Resolving a config: every AUTO setting gets its value here."""

import importlib.util
import math
import re
import sys
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

import data
import parallel
import param
from config import AUTO, Config, UserError
from data.tokens import get_vocab_size
from model import Model, get_block_letters
from trainer import build_model_and_optimizers
from training.flops import build_meta_model, count_extra_embeddings, count_parameters, count_run_flops, count_step_flops
from training.hardware import (
    describe_hardware,
    find_missing_compile_dependency,
    select_device,
    select_dtype,
    select_thread_count,
    use_threads,
)
from training.memory import get_device_memory, plan_memory

BLOCKS_WITH_CPU_KERNELS = set("TMHNFADP")  # on a CPU, torch.compile barely speeds these up
MIN_PARALLEL_STEP_FLOPS = 2e9  # below this, waking a thread costs as much as it saves


def resolve_config(config: Config, record: dict | None = None) -> Config:
    """Fill in and validate `config` for this machine. A resumed run keeps its `record`'s values."""
    config = replace(fill_derived_settings(config), device=select_device(config.device))
    check_tracker_installed(config.track)
    parse_forecast(config)
    missing_dependency = find_missing_compile_dependency(config.device)
    if config.compile and missing_dependency:
        raise UserError(f"--compile needs {missing_dependency}")
    if config.cuda_graph and (config.device != "cuda" or parallel.get_world_size() > 1):
        raise UserError("--cuda-graph needs a run on exactly one GPU")

    record = record or {}
    stored = record if record.get("hardware") == describe_hardware(config.device) else {}
    config = resolve_dtype(config, record.get("dtype"))
    if config.threads is AUTO:
        thread_limit = select_thread_count()
        default_count = thread_limit if count_step_flops(config) >= MIN_PARALLEL_STEP_FLOPS else 1
        config = replace(config, threads=min(stored.get("threads") or default_count, thread_limit))
    if config.compile is AUTO:
        config = replace(config, compile=stored.get("compile", should_compile(config)) and not missing_dependency)
    # Under other flags, the stored plan may not fit.
    if config.fsdp in (AUTO, stored.get("fsdp")) and config.shard_count is AUTO:
        config = replace(config, micro_batch=config.micro_batch or stored.get("micro_batch", AUTO))
        config = replace(config, fsdp=stored.get("fsdp", config.fsdp), shard_count=stored.get("shard_count", AUTO))
    if config.device == "cuda" and parallel.get_world_size() > 1:
        parallel.set_local_gpu()
    rank_counts = parallel.get_world_size(), parallel.get_local_world_size()
    with use_threads(config.threads):
        return plan_memory(config, *rank_counts, get_device_memory(config.device), config.device)[0]


def resolve_dtype(config: Config, stored_dtype: Any = None) -> Config:
    return replace(config, dtype=stored_dtype or select_dtype(config.device)) if config.dtype == "auto" else config


def fill_derived_settings(config: Config) -> Config:
    """The part of `resolve_config` that is the same on every machine, which names a run."""
    model = build_meta_model(config)
    parameter_count = count_parameters(model) - count_extra_embeddings(model)
    steps = config.steps
    if config.tokens_per_parameter:
        steps = math.ceil(config.tokens_per_parameter * parameter_count / config.tokens_per_step)
    return replace(config, steps=steps, lr=param.get_base_lr(config), tokenizer=data.get_tokenizer_name(config))


def parse_forecast(config: Config) -> dict[int, float]:
    """Step → the validation loss that --forecast expects there."""
    texts = config.forecast.split(",") if config.forecast else []
    if not all(re.fullmatch(r"\d+(\.\d+)?(e-\d+)?", text) and float(text) > 0 for text in texts):
        raise UserError(f"--forecast {config.forecast}: expected positive losses, as in 3.1,2.8,2.6")
    return {math.ceil(config.steps * part / len(texts)): float(text) for part, text in enumerate(texts, 1)}


def should_compile(config: Config) -> bool:
    if config.device == "cuda":
        return config.steps >= 1000 or count_run_flops(config) > 5e16
    has_other_blocks = bool(set(get_block_letters(config)) - BLOCKS_WITH_CPU_KERNELS)
    return config.device == "cpu" and has_other_blocks and count_run_flops(config) > 2e14


def start_training(config: Config) -> tuple[Model, list[Optimizer]]:
    """`build_model_and_optimizers`, with the vocabulary of the config's tokenizer."""
    return build_model_and_optimizers(config, get_vocab_size(data.get_tokenizer_name(config)))


def check_tracker_installed(name: str | None) -> None:
    if name and name not in sys.modules and not importlib.util.find_spec(name):
        raise UserError(f"--track {name} requires the {name} package: pip install {name}")
