"""Benchmark cases for single operations, forward and backward."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import Candidate, Rows, Workload, capture_on_gpu, peers
from config import Config
from extra_layers.mamba2 import ssd
from ops import causal_conv1d, selective_scan
from ops.delta_rule import delta_rule
from ops.linear_attention import linear_attention


def make_sequence(config: Config, *channels: int) -> Tensor:
    shape = config.batch_size, config.seq_len, *channels
    return torch.randn(shape, device=config.device, dtype=getattr(torch, config.dtype))


def build_candidate(function: Callable | str, *inputs: Tensor, backward: bool = True, **options: Any) -> Candidate:
    """`function` may be a dotted name, which is imported during setup."""

    def set_up() -> Workload:
        module, _, name = str(function).rpartition(".")
        call: Any = getattr(importlib.import_module(module), name) if isinstance(function, str) else function
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]

        def run_forward() -> Tensor:
            y = call(*leaves, **options)
            return y[0] if isinstance(y, tuple) else y

        def run_forward_and_backward() -> tuple:
            return torch.autograd.grad(run_forward(), [x for x in leaves if x.requires_grad], dy)

        dy = torch.randn_like(run_forward())
        return capture_on_gpu(run_forward_and_backward if backward else run_forward, dy.device.type)

    return set_up


def build_bandwidth_bound(x: Tensor, tensor_count: int) -> Candidate:
    """The time to read or write `tensor_count` tensors of x's size once each."""
    return lambda: capture_on_gpu(partial(torch.neg, x.new_ones(x.numel() * tensor_count // 2)), x.device.type)


def to_channels_first(*tensors: Tensor) -> list[Tensor]:
    return [x.mT.contiguous() if x.ndim == 3 else x for x in tensors]


def build_scan_rows(config: Config) -> Rows:
    N_u = 2 * config.width
    N_x = config.state_size
    u, dt, z, B, C = (make_sequence(config, size) for size in (N_u, N_u, N_u, N_x, N_x))
    A = -torch.arange(1.0, N_x + 1, device=config.device).repeat(N_u, 1)
    inputs = u, dt, A, B, C, torch.ones_like(A[:, 0]), z, torch.full_like(A[:, 0], -4)
    for title, backward in ("scan, forward", False), ("scan", True):
        build = partial(build_candidate, backward=backward)
        candidates = {"ours": build(selective_scan, *inputs)}
        if u.is_cuda:
            name = "mamba_ssm.ops.selective_scan_interface.selective_scan_fn"
            candidates["mamba-ssm"] = build(name, *to_channels_first(*inputs), delta_softplus=True)
            candidates["bound: memory bandwidth"] = build_bandwidth_bound(u, 11 if backward else 4)
        else:
            candidates["mambapy"] = build(peers.mambapy_scan, *inputs)
            candidates["torch loop"] = build(peers.loop_scan, *inputs)
        yield title, candidates


def build_conv_rows(config: Config) -> Rows:
    x = make_sequence(config, 2 * config.width)
    weights = torch.randn(x.shape[2], 4, device=x.device), torch.randn(x.shape[2], device=x.device)
    candidates = {"ours": build_candidate(causal_conv1d, x, *weights)}
    if x.is_cuda:
        build_peer = partial(build_candidate, "causal_conv1d.causal_conv1d_fn", activation="silu")
        candidates["causal-conv1d"] = build_peer(*to_channels_first(x), *weights)
        candidates["causal-conv1d, channels last"] = build_peer(x.mT, *weights)
        candidates["bound: memory bandwidth"] = build_bandwidth_bound(x, 5)
    else:
        candidates["torch conv1d"] = build_candidate(peers.torch_conv, x, *weights)
    yield "conv", candidates


def build_linear_attention_rows(config: Config) -> Rows:
    def build_pair(ours: Callable, inputs: tuple, peer: Callable | str, peer_inputs: tuple) -> dict[str, Candidate]:
        candidates = {"ours": build_candidate(torch.compile(ours, dynamic=False) if config.compile else ours, *inputs)}
        if config.device == "cuda":
            candidates["fla-core"] = build_candidate(peer, *peer_inputs)
        return candidates

    d = config.width
    heads = 2 * d // config.head_dim
    N_x = config.state_size
    u, z, dt, B, C = (make_sequence(config, size) for size in (2 * d, 2 * d, heads, N_x, N_x))
    A, D, dt_bias = (torch.full((heads,), value, device=config.device) for value in (-4.0, 1.0, -4.0))
    # fla-core computes only the recurrence. Ours also computes Δ, the skip connection and the gate.
    q, k = (make_sequence(config, heads, N_x) for _ in range(2))
    peer_inputs = q, k, u.unflatten(2, (heads, -1)), -F.softplus(dt.float() - 4)
    yield "SSD", build_pair(ssd, (u, dt, A, B, C, D, z, dt_bias), "fla.ops.simple_gla.chunk_simple_gla", peer_inputs)

    q, k, v, g = (make_sequence(config, 4, size) for size in (d // 8, d // 8, d // 4, d // 8))
    gla_inputs = q, k, v, F.logsigmoid(g.float()) / 16
    yield "GLA", build_pair(linear_attention, gla_inputs, "fla.ops.gla.chunk_gla", gla_inputs)

    q, k, v = (make_sequence(config, d // config.head_dim, config.head_dim) for _ in range(3))
    g, beta = (make_sequence(config, d // config.head_dim).float() for _ in range(2))
    delta_inputs = q, k, v, F.logsigmoid(g) / 16, beta.sigmoid()
    yield "Gated DeltaNet", build_pair(delta_rule, delta_inputs, peers.fla_delta_rule, delta_inputs)
