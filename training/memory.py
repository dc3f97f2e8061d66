"""Estimating a run's memory, and from it whether to shard the model and how to split the batch."""

import math
from dataclasses import replace

import torch

from config import AUTO, Config, UserError
from ops.loss import get_max_chunk_logits
from training import resources
from training.setup import build_meta_model, count_parameters

GiB = 2**30
MAX_CPU_ACTIVATION_BYTES = 2 * GiB  # larger micro-batches are no faster on a CPU
MAX_UNSHARDED_FRACTION = 0.8  # of the device's memory, for the model and one sequence. Above it, the model is sharded


def estimate_memory(config: Config, world_size: int = 1) -> tuple[int, int]:
    """Per device: bytes for the weights, gradients, optimizer state and logits; and at most how many per sequence."""
    model = build_meta_model(config)
    dtype = torch.bfloat16 if config.dtype == "bfloat16" else torch.float32
    max_logit_count = get_max_chunk_logits(torch.device(config.device), dtype, len(model.head.weight))
    fixed_bytes = dtype.itemsize * min(max_logit_count, config.tokens_per_step * len(model.head.weight))
    if config.fsdp and world_size > 1:  # the head and two other units are gathered, each with a gradient and a buffer
        unit_size = max(map(count_parameters, [model.embedding, *model.blocks]))
        fixed_bytes += 18 * count_parameters(model) // world_size + 12 * (model.head.weight.numel() + 2 * unit_size)
    else:  # with micro-batches, DDP holds the accumulated gradients in addition to its buckets
        fixed_bytes += (18 if world_size == 1 else 22) * count_parameters(model)

    block_bytes = []  # per token: three copies of each matrix's input and output, and the scan's saved states
    for block in model.blocks:
        matrices = {name: tensor for name, tensor in block.named_parameters() if tensor.ndim == 2}
        state_bytes = sum(x.numel() // 4 for name, x in matrices.items() if name.endswith("A_log"))
        feature_count = sum(sum(x.shape) for name, x in matrices.items() if not name.endswith("A_log"))
        block_bytes.append(state_bytes + 3 * dtype.itemsize * max(feature_count, config.width))
    saved_bytes = 4 * config.width * config.depth if config.recompute else sum(block_bytes)
    return fixed_bytes, (max(block_bytes) + saved_bytes) * config.seq_len


def get_device_memory(device: str) -> int:
    return torch.cuda.get_device_properties().total_memory if device == "cuda" else resources.get_memory_limit()


def plan_memory(config: Config, world_size: int, device_bytes: int) -> Config:
    """Resolve `fsdp` and `micro_batch`. Raises if not even one sequence fits."""
    if config.batch_size < world_size:
        raise UserError(f"--batch-size {config.batch_size} is less than the number of processes, {world_size}")
    if config.fsdp is AUTO:
        unsharded_bytes, sharded_bytes = (
            sum(estimate_memory(replace(config, fsdp=x), world_size)) for x in (False, True)
        )
        config = replace(config, fsdp=unsharded_bytes > max(sharded_bytes, MAX_UNSHARDED_FRACTION * device_bytes))
    config = replace(config, fsdp=config.fsdp and world_size > 1)

    fixed_bytes, sequence_bytes = estimate_memory(config, world_size)
    if fixed_bytes + sequence_bytes // 2 > device_bytes:
        hint = "try --recompute, or lower --seq-len"
        if fixed_bytes > device_bytes:
            hint = "lower --width or --depth, or shard it over more GPUs with --fsdp"
        raise UserError(
            f"this model needs about {(fixed_bytes + sequence_bytes) / GiB:,.1f} GiB, "
            f"and the {config.device} has {device_bytes / GiB:.1f}: {hint}"
        )
    free_bytes = device_bytes - fixed_bytes
    max_bytes = int(0.7 * free_bytes) if config.device == "cuda" else min(MAX_CPU_ACTIVATION_BYTES, free_bytes // 2)
    row_count = math.ceil(config.batch_size / world_size)
    micro_batch_count = math.ceil(row_count / max(1, max_bytes // sequence_bytes))
    return replace(config, micro_batch=min(row_count, config.micro_batch or math.ceil(row_count / micro_batch_count)))
