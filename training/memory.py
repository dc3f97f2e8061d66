"""Estimating a run's memory, and from it whether to shard the model and how to split the batch.

The activations are measured: one block of each type runs forward, and the tensors that it saves are
counted.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from config import AUTO, Config, UserError
from model import Model
from ops.loss import get_max_chunk_logits
from ops.rng import fork_rngs
from training import hardware
from training.flops import build_meta_model, build_one_block_model, count_parameters, has_fused_loss, list_block_types

GiB = 2**30
MAX_CPU_ACTIVATION_BYTES = 3 * GiB // 4  # larger micro-batches are no faster on a CPU
MAX_MODEL_FRACTION = 0.8  # of the memory, for the model and one sequence; more is sharded
MAX_MEASURED_ELEMENTS = 2**22  # seq_len × width. A larger block is measured on the meta device
UNFUSED_BYTES_PER_LOGIT = 24  # float32 logits, log-softmax, a z-loss or such, and 3 gradients
AUTOCAST_FUNCTIONS = "linear matmul __matmul__ mm bmm einsum conv1d scaled_dot_product_attention".split()


class MetaAutocast(TorchFunctionMode):
    """Makes meta tensors save what a GPU's would: they lack autocast and flash attention."""

    def __init__(self, dtype: torch.dtype):
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, function: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        if function.__name__ in AUTOCAST_FUNCTIONS:
            args = [x.to(self.dtype) if isinstance(x, Tensor) else x for x in args]
        if function is not F.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        q, k, v = args[:3]
        placeholder = (q * q).sum() + (k * k).sum() + (v * v).sum()  # saves q, k and v
        return placeholder.expand(*q.shape[:-1], v.shape[-1]).exp()  # saves the output


def count_saved_bytes(model: Model, tokens: Tensor) -> int:
    storages = set()

    def record_storage(x: Tensor) -> None:
        storages.add(x.untyped_storage())

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_storage, lambda x: x):
        model.compute_hidden(tokens)
    return sum(storage.nbytes() for storage in storages)


def measure_block_bytes(letter: str, config: Config, device: str) -> int:
    """What a one-block model saves for backward, per sequence. `meta` stands for a GPU."""
    with fork_rngs("cpu" if device == "meta" else device):
        model = build_one_block_model(letter, config, device)
        if device == "meta":
            dtype = getattr(torch, config.dtype)
            model.autocast = partial(MetaAutocast, dtype)  # type: ignore[assignment]
            for norm in model.get_submodule("blocks.0.norms").children():  # as in `Block`
                norm.register_forward_hook(lambda module, inputs, output: output.to(dtype))
        tokens = torch.zeros(2, config.seq_len, dtype=torch.long, device=device)
        # The weights cancel.
        return count_saved_bytes(model, tokens) - count_saved_bytes(model, tokens[:1])


def measure_sequence_bytes(config: Config, device: str = "meta") -> int:
    """The peak memory that each sequence of a micro-batch adds."""
    config = replace(config, dtype="float32" if config.dtype == "auto" else config.dtype)
    block_types = list_block_types(config)
    block_device = device if config.seq_len * config.width <= MAX_MEASURED_ELEMENTS else "meta"
    bytes_by_type = {}
    for block_type in dict.fromkeys(block_types):
        try:
            bytes_by_type[block_type] = measure_block_bytes(*block_type, block_device)
        except Exception:  # such as a layer that reads its tensors' values, and needs a real device
            bytes_by_type[block_type] = measure_block_bytes(*block_type, "cpu")

    largest_block_bytes = max(bytes_by_type.values())
    if config.recompute:  # each block's input, and one block's activations
        saved_bytes = 4 * config.width * config.seq_len * config.depth + largest_block_bytes
    else:
        saved_bytes = sum(bytes_by_type[block_type] for block_type in block_types)
    model = build_meta_model(config)
    loss_bytes = (
        0 if has_fused_loss(model, device) else UNFUSED_BYTES_PER_LOGIT * len(model.head.weight) * config.seq_len
    )
    # A block's backward pass takes as much as it saved.
    return saved_bytes + largest_block_bytes + loss_bytes


def estimate_model_bytes(config: Config, world_size: int = 1, shard_count: int = 1) -> int:
    """Per device: the weights, gradients and optimizer state, and the fused loss's buffers."""
    model = build_meta_model(config)
    head = model.head.weight
    dtype = torch.bfloat16 if config.dtype == "bfloat16" else torch.float32
    max_logit_count = get_max_chunk_logits(torch.device(config.device), dtype, len(head))
    loss_bytes = dtype.itemsize * min(max_logit_count, config.tokens_per_step * len(head)) + 8 * head.numel()
    if shard_count > 1:  # the head and two units are gathered, each with a gradient and a buffer
        unit_size = max(map(count_parameters, [model.embedding, *model.blocks]))
        return loss_bytes + 18 * count_parameters(model) // shard_count + 12 * (head.numel() + 2 * unit_size)
    # With micro-batches, DDP holds the accumulated gradients in addition to its buckets.
    return loss_bytes + (18 if world_size == 1 else 22) * count_parameters(model)


def get_device_memory(device: str) -> int:
    return torch.cuda.get_device_properties().total_memory if device == "cuda" else hardware.get_memory_limit()


def select_shard_count(config: Config, world_size: int, node_size: int, max_model_bytes: float) -> int:
    """The fewest ranks over which the model fits: one, a node's, or all."""
    if config.fsdp is False or world_size == 1:
        return 1
    if config.shard_count:
        if world_size % config.shard_count:
            raise UserError(f"--shard-count {config.shard_count} does not divide the {world_size} processes")
        return config.shard_count
    candidates = [1] if config.fsdp is AUTO else []
    if node_size > 1 and world_size % node_size == 0:
        candidates.append(node_size)
    sizes = {count: estimate_model_bytes(config, world_size, count) for count in [*candidates, world_size]}
    fitting_counts = [count for count, size in sizes.items() if size <= max_model_bytes]
    return min(fitting_counts) if fitting_counts else min(sizes, key=sizes.__getitem__)


def plan_memory(
    config: Config, world_size: int, node_size: int, device_bytes: int, measuring_device: str = "meta"
) -> tuple[Config, int]:
    """`config` with `fsdp`, `shard_count` and `micro_batch`, and its peak bytes."""
    if config.batch_size < world_size:
        raise UserError(f"--batch-size {config.batch_size} is less than the number of processes, {world_size}")
    sequence_bytes = 0
    # Otherwise a block may not fit either.
    if estimate_model_bytes(config, world_size, world_size) <= device_bytes:
        sequence_bytes = measure_sequence_bytes(config, measuring_device)
    shard_count = select_shard_count(config, world_size, node_size, MAX_MODEL_FRACTION * device_bytes - sequence_bytes)
    model_bytes = estimate_model_bytes(config, world_size, shard_count)

    free_bytes = device_bytes - model_bytes
    if free_bytes < 0.7 * sequence_bytes:  # the estimate is an upper bound
        hint = "try --recompute, or lower --seq-len"
        if free_bytes < 0:
            hint = "lower --width or --depth, or shard it over more GPUs with --fsdp"
        raise UserError(
            f"this model needs about {(model_bytes + sequence_bytes) / GiB:,.1f} GiB, "
            f"and the {config.device} has {device_bytes / GiB:.1f}: {hint}"
        )
    max_bytes = int(0.8 * free_bytes) if config.device == "cuda" else min(MAX_CPU_ACTIVATION_BYTES, free_bytes // 2)
    row_count = math.ceil(config.batch_size / world_size)
    micro_batch_count = math.ceil(row_count / max(1, max_bytes // sequence_bytes))
    micro_batch = min(row_count, config.micro_batch or math.ceil(row_count / micro_batch_count))
    config = replace(config, fsdp=shard_count > 1, shard_count=shard_count, micro_batch=micro_batch)
    return config, model_bytes + micro_batch * sequence_bytes
