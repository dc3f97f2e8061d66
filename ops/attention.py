"""Causal softmax attention, and rotary position embeddings (RoPE).

q, k and v are (batch, length, heads, head_dim).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_BLOCK_SIZE = 1024  # queries


def plain_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
    """The definition. The queries are the last positions, and each sees at most `window` keys."""
    query_count = q.shape[1]
    key_count = k.shape[1]
    mask = None
    if query_count != key_count or key_count > window:
        masked = q.new_full((query_count, key_count), -torch.inf)
        offset = key_count - query_count
        mask = masked.triu(offset + 1) + masked.tril(offset - window)  # the future and the far past
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # (batch, heads, length, head_dim)
    is_grouped = q.shape[1] > k.shape[1]
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=is_grouped)
    return y.transpose(1, 2)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Tensor:
    length = q.shape[1]
    block_size = max(window, MIN_BLOCK_SIZE)
    if length <= block_size:
        return plain_attention(q, k, v, scale, window)

    outputs = []  # a block of queries at a time, so that time and memory are linear in the length
    past_count = k.shape[1] - length
    for start in range(0, length, block_size):
        keys = slice(max(0, past_count + start - window), past_count + start + block_size)
        outputs.append(plain_attention(q[:, start : start + block_size], k[:, keys], v[:, keys], scale, window))
    return torch.cat(outputs, 1)


def compute_rope_angles(positions: Tensor, head_dim: int) -> Tensor:
    """Pair i rotates by position × 10000^(-2i/head_dim). Returns (length, 1, 2, head_dim / 2).

    The first half's angles are negated, which moves the rotation matrix's minus sign into the sine.
    """
    exponents = torch.arange(0, head_dim, 2, device=positions.device, dtype=positions.dtype) / head_dim
    angles = positions[:, None, None] * torch.exp(-math.log(10000) * exponents)
    return torch.stack([-angles, angles], 2)


def apply_rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Channel i pairs with channel i + head_dim / 2. x is (batch, length, heads, head_dim)."""
    halves = x.unflatten(3, (2, -1))
    return torch.addcmul(halves * cos.to(x.dtype), halves.flip(3), sin.to(x.dtype)).flatten(3)
