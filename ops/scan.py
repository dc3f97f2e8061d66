"""Mamba's selective scan. Sequences are (batch, length, channels)."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.layout import (
    CHUNK,
    TILE,
    check_shapes,
    define_operator,
    empty_like_each,
    has_kernel,
    pad,
    unpad,
    upcast_to_float32,
)
from ops.verify import LENGTH, make_input, matches_definition, run_once


def plain_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, z: Tensor | None = None,
    dt_bias: Tensor | None = None, zoh: bool = False, *, h: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The definition, from h, (batch, channels, state). Returns y and the final state."""
    dt = upcast_to_float32(dt)
    delta = F.softplus(dt if dt_bias is None else dt + dt_bias)
    outputs = []
    for delta_t, u_t, B_t, C_t in zip(*(upcast_to_float32(x).unbind(1) for x in (delta, u, B, C)), strict=True):
        exponent = delta_t[:, :, None] * A  # Δ·A: (batch, channels, state)
        update = (delta_t * u_t)[:, :, None] * B_t[:, None]  # Δ·u·B
        if zoh:  # (exp(Δ·A) - 1) / A replaces Δ, with a Taylor series where that is 0 / 0
            is_small = exponent.abs() < 1e-2
            series = 1 + exponent * (1 / 2 + exponent * (1 / 6 + exponent * (1 / 24 + exponent / 120)))
            update = update * torch.where(is_small, series, exponent.expm1() / exponent.masked_fill(is_small, 1))
        # h ← exp(Δ·A)·h + update
        h = update if h is None else torch.addcmul(update, exponent.exp(), h)
        outputs.append((h * C_t[:, None]).sum(2))
    y = torch.stack(outputs, 1)
    if D is not None:
        y = y + D * u
    if z is not None:
        y = y * F.silu(upcast_to_float32(z))
    assert h is not None
    return y.to(u.dtype), h


def selective_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, z: Tensor | None = None,
    dt_bias: Tensor | None = None, zoh: bool = False,
) -> Tensor:  # fmt: skip
    """h ← exp(Δ·A)·h + Δ·B·u, then y = (C·h + D·u)·silu(z), with Δ = softplus(dt + dt_bias).

    A is (channels, state); B and C are (batch, length, state). `zoh` selects the true zero-order
    hold.
    """
    batch, length, channels = u.shape
    state_size = A.shape[-1]
    check_shapes(u, u.shape, dt=dt, z=z)
    check_shapes(u, (batch, length, state_size), B=B, C=C)
    check_shapes(u, (channels, state_size), A=A)
    check_shapes(u, (channels,), D=D, dt_bias=dt_bias)
    if has_kernel(u, dt, z) and verify_kernel(u.device, u.dtype, channels + -channels % TILE, zoh):
        return run_kernel(u, dt, A, B, C, D, z, dt_bias, zoh)
    return plain_scan(u, dt, A, B, C, D, z, dt_bias, zoh)[0]


@run_once
def verify_kernel(device: torch.device, dtype: torch.dtype, channels: int, zoh: bool) -> bool:
    u, dt, z = make_input(3, 1, LENGTH, channels)
    B, C = make_input(2, 1, LENGTH, 4)
    D, dt_bias = make_input(2, channels)
    inputs = u, dt, -make_input(channels, 4).square(), B, C, D, z, dt_bias
    kernel = partial(run_kernel, zoh=zoh)
    definition = partial(plain_scan, zoh=zoh)
    return matches_definition("selective_scan", kernel, definition, inputs, device, dtype, torch.float32)


def run_kernel(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    dt_bias: Tensor | None, zoh: bool,
) -> Tensor:  # fmt: skip
    """Convert the inputs to the kernels' layout. By causality, padding changes no output."""
    batch, _, channels = u.shape
    # (batch, chunks, state, 2, CHUNK): what one state reads in one chunk is contiguous.
    BC = pad(torch.cat([B, C], 2), CHUNK, 1).view(batch, -1, CHUNK, 2, A.shape[1]).permute(0, 1, 4, 3, 2)
    BC = BC.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    # (state + 2, channels): a row for each state's A, then D, then dt_bias.
    last_rows = [A.new_zeros(1, channels) if row is None else row[None] for row in (D, dt_bias)]
    weights = pad(torch.cat([A.T, *last_rows]).float(), 1, TILE)
    y = scan_op(pad(u), pad(dt), None if z is None else pad(z), BC, weights, zoh)
    return unpad(y, u)


def allocate_outputs(u: Tensor, dt: Tensor, z: Tensor | None, BC: Tensor, weights: Tensor, zoh: bool) -> list[Tensor]:
    # y, and each chunk's initial state.
    return [torch.empty_like(u), weights.new_empty(*BC.shape[:3], u.shape[2])]


def run_forward(u: Tensor, dt: Tensor, z: Tensor | None, BC: Tensor, weights: Tensor, zoh: bool) -> list[Tensor]:
    y, states = allocate_outputs(u, dt, z, BC, weights, zoh)
    import_kernels(u).scan_forward(u, dt, z, BC, weights, y, states, zoh)
    return [y, states]


def run_backward(
    u: Tensor, dt: Tensor, z: Tensor | None, BC: Tensor, weights: Tensor, zoh: bool, states: Tensor, dy: Tensor
) -> list[Tensor]:
    du, ddt, dz = empty_like_each(u, dt, z)
    dBC, dweights = import_kernels(u).scan_backward(u, dt, z, BC, weights, states, dy, du, ddt, dz, zoh)
    return [du, ddt, dz, dBC, dweights]


scan_op = define_operator("scan", run_forward, run_backward, allocate_outputs)


def import_kernels(x: Tensor) -> Any:
    """The scan, conv and softmax kernels for x's device. Most laptops cannot import Triton."""
    if x.is_cuda:
        import scan as triton_kernels

        return triton_kernels
    from ops.cpu import scan as numba_kernels

    return numba_kernels
