"""Causal softmax attention. q, k and v are (batch, length, heads, head_dim)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.layout import has_kernel
from ops.operator import define_operator
from ops.verify import make_input, matches_definition, run_once

MAX_KERNEL_LENGTH = 1024  # above this a head exceeds the CPU's cache, and torch's flash kernel is faster


def plain_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
    """The definition. The queries are the last positions, and each attends to at most `window` keys."""
    query_count = q.shape[1]
    key_count = k.shape[1]
    mask = None
    if query_count != key_count or key_count > window:
        masked = q.new_full((query_count, key_count), -torch.inf)
        offset = key_count - query_count
        mask = masked.triu(offset + 1) + masked.tril(offset - window)  # future keys, and keys before the window
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (batch, heads, length, head_dim)
    is_grouped = q.shape[1] > k.shape[1]
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=is_grouped)
    return y.transpose(1, 2)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
    """On a CPU, our kernel where it applies. Otherwise the definition, for which torch has GPU kernels."""
    batch, length, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    has_supported_shapes = k.shape == v.shape == (batch, length, kv_heads, head_dim) and heads % kv_heads == 0
    is_supported = q.is_cpu and has_kernel(q, k, v) and has_supported_shapes
    if is_supported and length <= min(window, MAX_KERNEL_LENGTH) and verify_kernel(q.dtype, window):
        return attention_op(q, k, v, float(scale))
    block_size = max(window, MAX_KERNEL_LENGTH)
    if length <= block_size:
        return plain_attention(q, k, v, scale, window)

    outputs = []  # a block of queries at a time, so that time and memory are linear in the length
    past_count = k.shape[1] - length
    for start in range(0, length, block_size):
        keys = slice(max(0, past_count + start - window), past_count + start + block_size)
        outputs.append(plain_attention(q[:, start : start + block_size], k[:, keys], v[:, keys], scale, window))
    return torch.cat(outputs, 1)


@run_once
def verify_kernel(dtype: torch.dtype, window: int) -> bool:
    inputs = make_input(3, 1, max(2, min(window, MAX_KERNEL_LENGTH)), 2, 8, dtype=dtype)
    definition = partial(plain_attention, scale=0.3, window=max(2, window))
    return matches_definition("causal_attention", lambda *qkv: attention_op(*qkv, 0.3), definition, inputs.unbind())


def run_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> list[Tensor]:
    from ops.cpu import attention as kernel

    return [kernel.forward(q, k, v, scale)]


def run_backward(q: Tensor, k: Tensor, v: Tensor, scale: float, dy: Tensor) -> list[Tensor]:
    from ops.cpu import attention as kernel

    return kernel.backward(q, k, v, scale, dy)


attention_op = define_operator("attention", run_forward, run_backward)
