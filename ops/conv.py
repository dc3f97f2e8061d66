"""Mamba's causal depthwise conv, with its SiLU. Sequences are (batch, length, channels)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ops import scan
from ops.layout import TAPS, TILE, check_shapes, define_operator, has_kernel, pad, unpad, upcast_to_float32
from ops.verify import LENGTH, make_input, matches_definition, run_once


def plain_conv(x: Tensor, weight: Tensor, bias: Tensor, past: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The definition. `past` holds the inputs before x. Returns y, and `past` for the next call."""
    taps = weight.shape[1]
    padded = F.pad(x, (0, 0, taps - 1, 0)) if past is None else torch.cat([past, x], 1)
    y = (upcast_to_float32(padded).unfold(1, taps, 1) * weight).sum(3) + bias
    return F.silu(y).to(x.dtype), padded[:, x.shape[1] :]


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """silu(bias + Σ_k weight[:, k]·x[t - taps + 1 + k]). weight is (channels, taps)."""
    channels = x.shape[2]
    taps = weight.shape[-1]
    check_shapes(x, (channels, taps), weight=weight)
    check_shapes(x, (channels,), bias=bias)
    if has_kernel(x) and taps <= TAPS and verify_kernel(x.device, x.dtype, channels + -channels % TILE):
        return run_kernel(x, weight, bias)
    return plain_conv(x, weight, bias)[0]


@run_once
def verify_kernel(device: torch.device, dtype: torch.dtype, channels: int) -> bool:
    inputs = make_input(1, LENGTH, channels), make_input(channels, TAPS), make_input(channels)
    return matches_definition("causal_conv1d", run_kernel, plain_conv, inputs, device, dtype, torch.float32)


def run_kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    weights = torch.cat([weight.T, bias[None]]).float()  # (taps + 1, channels)
    if weight.shape[1] < TAPS:
        weights = F.pad(weights, (0, 0, TAPS - weight.shape[1], 0))
    return unpad(conv_op(pad(x), pad(weights, 1, TILE)), x)


def run_forward(x: Tensor, weights: Tensor) -> list[Tensor]:
    y = torch.empty_like(x)
    scan.import_kernels(x).conv_forward(x, weights, y)
    return [y]


def run_backward(x: Tensor, weights: Tensor, dy: Tensor) -> list[Tensor]:
    dx = torch.empty_like(x)
    dweights = scan.import_kernels(x).conv_backward(x, weights, dy, dx)
    return [dx, dweights]


conv_op = define_operator("conv", run_forward, run_backward)
