"""The gated delta rule.

    S ← exp(g)·S        S ← S + β·k (v - Sᵀk)ᵀ        y = Sᵀq / √K        with q and k L2-normalized

q and k are (batch, length, heads, K), v is (batch, length, heads, V), and g ≤ 0 and β are (batch,
length, heads).
"""

import math

import torch
from torch import Tensor

from ops.layout import CHUNK, check_shapes, define_operator, has_kernel, pad, upcast_to_float32
from ops.linear_attention import compute_pairwise_decay, merge_chunks, pass_states, split_chunks
from ops.verify import CPU, LENGTH, make_input, matches_definition, run_once


def l2_normalize(x: Tensor) -> Tensor:
    x = upcast_to_float32(x)
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def plain_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, S: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The definition, from the state S, (batch, heads, K, V). Returns y and the final state."""
    q = l2_normalize(q) / q.shape[3] ** 0.5
    k = l2_normalize(k)
    if S is None:
        S = k.new_zeros(len(k), *k.shape[2:], v.shape[3])
    outputs = []
    for t in range(v.shape[1]):
        key = k[:, t, :, :, None]
        S = S * g[:, t, :, None, None].exp()
        error = v[:, t] - (S * key).sum(2)
        S = S + key * (beta[:, t, :, None] * error)[:, :, None]
        outputs.append((S * q[:, t, :, :, None]).sum(2))
    return torch.stack(outputs, 1).to(v.dtype), S


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    check_shapes(v, (*v.shape[:3], q.shape[3]), q=q, k=k)
    check_shapes(v, v.shape[:3], g=g, beta=beta)
    use_kernel = v.is_cpu and has_kernel(q, k, v, g, beta)
    if not verify_implementation(v.dtype if use_kernel else torch.float64, use_kernel):
        return plain_delta_rule(q, k, v, g, beta)[0]
    return run_cpu_kernel(q, k, v, g, beta) if use_kernel else chunked_delta_rule(q, k, v, g, beta)


@run_once
def verify_implementation(dtype: torch.dtype, use_kernel: bool) -> bool:
    q, k, v = make_input(3, 1, 2 * LENGTH, 2, 8)
    g, beta = make_input(2, 1, 2 * LENGTH, 2)
    inputs = q, k, v, -g.square() / 16, beta.sigmoid()
    if use_kernel:
        return matches_definition("delta_rule", run_cpu_kernel, plain_delta_rule, inputs, CPU, dtype, torch.float32)
    return matches_definition("delta_rule", chunked_delta_rule, plain_delta_rule, inputs)


def chunked_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """The recurrence as matmuls over chunks, in time and memory linear in the length.

    Let w_i = β_i·(v_i - Sᵀk_i) be the value that token i writes. It depends on the chunk's earlier
    writes: w_i + Σ_j<i β_i·decay_ij·(k_i·k_j)·w_j = β_i·(v_i - decay_i·S₀ᵀk_i). That is a
    triangular system. With its solution w as the values, the rest is linear attention.
    """
    length = v.shape[1]
    dtype = v.dtype
    q = l2_normalize(q) / q.shape[3] ** 0.5
    k = l2_normalize(k)
    q, k, v, g, beta = split_chunks(*map(upcast_to_float32, (q, k, v, g[..., None], beta[..., None])))
    pairwise_decay = compute_pairwise_decay(g)
    cumulative_decay = g.cumsum(-2).exp()

    system = beta * (k @ k.mT) * pairwise_decay  # the solver reads only the strictly lower triangle
    right_side = beta * torch.cat([v, k * cumulative_decay], -1)
    solution = torch.linalg.solve_triangular(system, right_side, upper=False, unitriangular=True)
    # w = value_terms - state_terms @ S₀
    value_terms, state_terms = solution.split([v.shape[-1], k.shape[-1]], -1)

    # Over one chunk, S ← decay·S + decayed_keys @ w, which is linear in S.
    decayed_keys = (k * pairwise_decay[..., -1, :, None]).mT
    identity = torch.eye(k.shape[-1], device=k.device, dtype=k.dtype)
    transitions = cumulative_decay[..., -1:, :] * identity - decayed_keys @ state_terms
    states = pass_states(upcast_to_float32(decayed_keys @ value_terms), transitions, True)
    writes = value_terms - state_terms @ states
    within_chunk = ((q @ k.mT).tril() * pairwise_decay) @ writes
    from_state = (q * cumulative_decay) @ states
    return merge_chunks(within_chunk + from_state, length).to(dtype)


def run_cpu_kernel(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    q = l2_normalize(q) / q.shape[3] ** 0.5
    k = l2_normalize(k)
    y = delta_op(q.contiguous(), k.contiguous(), pad(v, 1), g.float().contiguous(), beta.float().contiguous())
    return y[..., : v.shape[3]]


def allocate_outputs(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    batch, length, heads, K = q.shape
    states = q.new_empty(batch, heads, math.ceil(length / CHUNK), K, v.shape[3])  # at chunk starts
    return [torch.empty_like(v), states]


def run_forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    from ops.cpu import delta_rule as kernel

    y, states = allocate_outputs(q, k, v, g, beta)
    kernel.forward(q, k, v, g, beta, y, states)
    return [y, states]


def run_backward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, dy: Tensor) -> list[Tensor]:
    from ops.cpu import delta_rule as kernel

    return kernel.backward(q, k, v, g, beta, states, dy)


delta_op = define_operator("delta_rule", run_forward, run_backward, allocate_outputs)
