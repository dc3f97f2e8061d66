"""Mamba-2's scan (SSD): the selective scan with one dt, A, D and dt_bias per head instead of per channel."""

import torch.nn.functional as F
from torch import Tensor

from ops.layout import has_kernel, upcast_to_float32
from ops.linear_attention import linear_attention
from ops.scan import plain_scan, selective_scan
from ops.verify import LENGTH, make_input, matches_definition, run_once

MAX_SCAN_STATE_SIZE = 32  # above this, the chunked matmuls are faster than the CPU scan kernel


def plain_ssd(*inputs: Tensor, h: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The definition, with the inputs of `ssd`. Returns y and the final state."""
    return plain_scan(*expand_heads(*inputs), h=h)


def expand_heads(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, dt_bias: Tensor
) -> tuple:
    """Repeat each per-head input over its head's channels, which gives the selective scan's inputs."""
    dt, A, D, dt_bias = (x.repeat_interleave(u.shape[2] // len(A), -1) for x in (dt, A, D, dt_bias))
    return u, dt, A[:, None].expand(-1, B.shape[2]), B, C, D, z, dt_bias


def ssd(u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, dt_bias: Tensor) -> Tensor:
    inputs = u, dt, A, B, C, D, z, dt_bias
    use_scan = u.is_cpu and has_kernel(u) and B.shape[2] <= MAX_SCAN_STATE_SIZE
    if not verify_implementation(use_scan):
        return plain_ssd(*inputs)[0]
    return scanned_ssd(*inputs) if use_scan else chunked_ssd(*inputs)


@run_once
def verify_implementation(use_scan: bool) -> bool:
    u, z = make_input(2, 1, 2 * LENGTH, 16)
    dt, B, C = make_input(3, 1, 2 * LENGTH, 4)
    A, D, dt_bias = make_input(3, 4)
    inputs = u, dt, -A.square() / 16, B, C, D, z, dt_bias
    return matches_definition("ssd", scanned_ssd if use_scan else chunked_ssd, plain_ssd, inputs)


def scanned_ssd(*inputs: Tensor) -> Tensor:
    return selective_scan(*expand_heads(*inputs))


def chunked_ssd(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, dt_bias: Tensor
) -> Tensor:
    """Linear attention in which C is the query, B the key, Δ·u the value and Δ·A the log-decay."""
    heads = u.unflatten(2, (len(A), -1))  # (batch, length, heads, head_dim)
    delta = F.softplus(upcast_to_float32(dt) + dt_bias)[..., None]
    y = linear_attention(C[:, :, None], B[:, :, None], (heads * delta).to(u.dtype), delta * A[:, None])
    return ((y + heads * D[:, None]).flatten(2) * F.silu(z)).to(u.dtype)
