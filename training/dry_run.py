"""train.py --dry-run: each tensor's rule, and the run's cost. No weights are allocated."""

import math
from dataclasses import replace

import data
import parallel
import param
from config import Config, UserError
from data.sources import get_hub_dataset, get_known_token_count, parse_mixture
from optim import get_warmup_steps
from support.formatting import format_count, format_table
from training import hardware
from training.flops import build_meta_model, count_parameters, count_run_flops, count_sampled_classes
from training.hardware import describe_hardware, select_device
from training.memory import GiB, get_device_memory, plan_memory
from training.resolve import fill_derived_settings, resolve_dtype

# The limits up to which each recipe's LR is known to transfer: the hybrid study's, and ours.
MEASURED_LIMITS = {
    "paper": dict(width=2048, depth=32),
    "fast": dict(width=256, depth=16, tokens_per_step=4608, steps=1600),
}


def print_dry_run(config: Config, gpu_name: str | None = None, gpu_count: int | None = None) -> None:
    if gpu_count and not gpu_name:
        raise UserError("--gpu-count needs --gpu, such as --gpu h100")
    gpu = hardware.get_gpu(gpu_name) if gpu_name else None
    config = fill_derived_settings(config)
    model = build_meta_model(config)
    table = [["tensor", "shape", "role", "init std", "lr", "decay"]]
    for (name, rule), tensor in zip(param.rules(model, config).items(), model.parameters(), strict=True):
        shape = "×".join(map(str, tensor.shape))
        role = f"{rule.role}, Muon" if rule.muon else rule.role
        std = "default" if rule.std is None else f"{rule.std:.4g}"
        table.append([name, shape, role, std, f"{rule.lr * config.lr:.4g}", f"{rule.decay:.4g}"])
    print(*format_table(table, 1), sep="\n")

    print(f"attention scale: {model.attention_scale:.4g}")
    print(*summarize_run(config), sep="\n")
    print(f"FLOPs: {count_run_flops(config):.3g}")
    print(*describe_memory(config, gpu, gpu_count or 1), sep="\n")
    if gpu:
        hours = count_run_flops(config) / (hardware.ASSUMED_MFU * gpu.peak_flops * (gpu_count or 1)) / 3600
        print(f"time: {hours:.3g} hours, at an assumed MFU of {hardware.ASSUMED_MFU:.0%}")
    limits = MEASURED_LIMITS.get(config.recipe, {})
    sizes = {name: getattr(config, name) for name in limits}
    exceeded_limits = [f"{k} {size:,} > {limits[k]:,}" for k, size in sizes.items() if size > limits[k]]
    if exceeded_limits:
        print(f"beyond what the recipe {config.recipe} was measured on: {', '.join(exceeded_limits)}")
    print(f"parameters: {count_parameters(model)}")


def summarize_run(config: Config, with_notes: bool = True) -> list[str]:
    """`with_notes` adds what was read of each source, and what was skipped."""
    model = build_meta_model(config)
    block_count = count_parameters(model.blocks) + count_parameters(model.norm)
    head_count = 0 if config.tie else count_parameters(model.head)
    table_count = count_parameters(model) - block_count - head_count
    class_count = count_sampled_classes(config)
    return [
        f"model: {config.arch}, width {config.width}, depth {config.depth}, heads of {config.head_dim}",
        f"weights: {block_count:,} in blocks, {head_count:,} in the head, {table_count:,} in lookup tables",
        f"tokenizer: {config.tokenizer}"
        + (f", of which training samples {class_count:,} classes" if class_count else ""),
        f"steps: {config.steps}",
        f"batch: {config.batch_size} × {config.seq_len} tokens",
        f"warmup: {get_warmup_steps(config)} steps",
        f"tokens: {config.steps * config.tokens_per_step}",
        f"epochs: {describe_epochs(config, with_notes)}",
    ]


def describe_epochs(config: Config, with_notes: bool) -> str:
    """Nothing is downloaded, so a hub dataset's size is known only if it has a name."""
    descriptions = []
    weights = parse_mixture(config.data) or {config.data: 1.0}
    for name, weight in weights.items():
        used_count = weight * config.steps * config.tokens_per_step
        counts = [config.max_tokens, get_known_token_count(name, config.tokenizer)]
        notes = ""
        try:
            if not get_hub_dataset(name):
                corpus = data.open_corpus(replace(config, data=name))
                counts = [data.count_unique_tokens(corpus)]
                notes = f" ({'; '.join(corpus.notes)})" if with_notes else ""
            count = min(filter(None, counts), default=None)
            text = f"{used_count / count:.3g} of {count:,.0f} tokens{notes}" if count else "unknown before the download"
        except UserError as error:  # the other lines are still useful
            text = f"unknown: {error}"
        descriptions.append(f"{name}: {text}" if len(weights) > 1 else text)
    return "; ".join(descriptions)


def describe_memory(config: Config, gpu: hardware.GPU | None, world_size: int) -> list[str]:
    try:
        if gpu:
            config = replace(config, device="cuda", dtype="bfloat16" if config.dtype == "auto" else config.dtype)
            node_size = min(world_size, hardware.GPUS_PER_NODE)
            device_bytes = int(gpu.memory)
            description = f"each of {world_size} × {gpu.name}"
        else:
            config = resolve_dtype(replace(config, device=select_device(config.device)))
            world_size = parallel.get_world_size()
            node_size = parallel.get_local_world_size()
            device_bytes = get_device_memory(config.device)
            description = describe_hardware(config.device)
        config, peak_bytes = plan_memory(config, world_size, node_size, device_bytes)
    except UserError as error:
        return [f"memory: it cannot run: {error}"]
    micro_batch_count = math.ceil(math.ceil(config.batch_size / world_size) / config.micro_batch)
    sharding = f"FSDP over {config.shard_count} devices" if config.fsdp else "none: each device holds the whole model"
    return [
        f"memory: about {peak_bytes / GiB:,.2f} GiB on {description}",
        f"sharding: {sharding}",
        f"micro-batches: {micro_batch_count} per device and step, of {format_count(config.micro_batch, 'sequence')}",
    ]
