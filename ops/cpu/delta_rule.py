"""The gated delta rule for CPUs, in Numba. ops/delta_rule.py defines it.

A job is one head of one sequence, and LANES of its value channels: a state of K rows that stays in
the L1 cache. As in the scan, only each chunk's initial state is stored, and the backward pass
recomputes the others.
"""

import math

import numpy as np
from numba import prange
from numpy.typing import NDArray as Array
from torch import Tensor

from ops.cpu import jit_inline, jit_job, jit_kernel, launch_kernel, to_int64
from ops.cpu.simd import LANES, load, reduce_sum, splat, store
from ops.layout import CHUNK


@jit_inline
def get_offsets(index: int, shape: tuple, t: int) -> tuple[int, int]:
    """Job `index`'s offsets at step t: into g and β (times K, into q and k), and into v."""
    _, length, heads, _, V = shape
    tile_count = V // LANES
    sequence = index // (heads * tile_count)
    token = (sequence * length + t) * heads + index // tile_count % heads
    return token, token * V + index % tile_count * LANES


@jit_job
def forward_job(index: int, shape: tuple, arrays: tuple) -> None:
    q, k, v, g, beta, y, states = arrays
    _, length, _, K, _ = shape
    state_size = K * LANES
    S = np.zeros(state_size, np.float32)
    for t in range(length):
        if t % CHUNK == 0:
            state_offset = (index * ((length + CHUNK - 1) // CHUNK) + t // CHUNK) * state_size
            for i in range(0, state_size, LANES):
                store(states, state_offset + i, load(S, i))
        token, v_offset = get_offsets(index, shape, t)
        alpha = math.exp(g[token])
        retrieved = splat(0)  # Sᵀk
        for i in range(K):
            retrieved += load(S, i * LANES) * k[token * K + i]
        update = (load(v, v_offset) - retrieved * alpha) * beta[token]
        out = splat(0)
        for i in range(K):
            row = load(S, i * LANES) * alpha + update * k[token * K + i]
            store(S, i * LANES, row)
            out += row * q[token * K + i]
        store(y, v_offset, out)


@jit_job
def backward_job(index: int, shape: tuple, arrays: tuple) -> None:
    q, k, v, g, beta, states, dy, dq, dk, dv, dg, dbeta = arrays
    batch, length, heads, K, V = shape
    state_size = K * LANES
    chunk_count = (length + CHUNK - 1) // CHUNK
    # Each tile of v writes partial gradients.
    partial_offset = index % (V // LANES) * batch * length * heads
    S = np.empty((CHUNK + 1) * state_size, np.float32)  # before each step, and after the last
    errors = np.empty(CHUNK * LANES, np.float32)
    dS = np.zeros(state_size, np.float32)
    for chunk in range(chunk_count - 1, -1, -1):
        step_count = min(CHUNK, length - chunk * CHUNK)
        for i in range(0, state_size, LANES):
            store(S, i, load(states, (index * chunk_count + chunk) * state_size + i))
        for step in range(step_count):  # recompute the forward pass, and keep each step's state
            token, v_offset = get_offsets(index, shape, chunk * CHUNK + step)
            alpha = math.exp(g[token])
            retrieved = splat(0)
            for i in range(K):
                retrieved += load(S, step * state_size + i * LANES) * k[token * K + i]
            error = load(v, v_offset) - retrieved * alpha
            store(errors, step * LANES, error)
            update = error * beta[token]
            dout = load(dy, v_offset)
            for i in range(K):
                row = load(S, step * state_size + i * LANES) * alpha + update * k[token * K + i]
                store(S, (step + 1) * state_size + i * LANES, row)
                dq[(partial_offset + token) * K + i] = reduce_sum(row * dout)
        for step in range(step_count - 1, -1, -1):
            token, v_offset = get_offsets(index, shape, chunk * CHUNK + step)
            alpha = math.exp(g[token])
            dout = load(dy, v_offset)
            dupdate = splat(0)
            for i in range(K):
                drow = load(dS, i * LANES) + dout * q[token * K + i]
                store(dS, i * LANES, drow)
                dupdate += drow * k[token * K + i]
            error = load(errors, step * LANES)
            update = error * beta[token]
            derror = dupdate * beta[token]
            store(dv, v_offset, derror)
            dbeta[partial_offset + token] = reduce_sum(dupdate * error)
            dlog_alpha = splat(0)
            for i in range(K):
                decayed = load(S, step * state_size + i * LANES) * alpha
                drow = load(dS, i * LANES)
                dk[(partial_offset + token) * K + i] = reduce_sum(drow * update - decayed * derror)
                ddecayed = drow - derror * k[token * K + i]
                dlog_alpha += ddecayed * decayed
                store(dS, i * LANES, ddecayed * alpha)
            dg[partial_offset + token] = reduce_sum(dlog_alpha)


@jit_kernel
def forward_kernel(shape: tuple, *arrays: Array) -> None:
    for index in prange(shape[0] * shape[2] * shape[4] // LANES):
        forward_job(to_int64(index), shape, arrays)


@jit_kernel
def backward_kernel(shape: tuple, *arrays: Array) -> None:
    for index in prange(shape[0] * shape[2] * shape[4] // LANES):
        backward_job(to_int64(index), shape, arrays)


def forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, y: Tensor, states: Tensor) -> None:
    launch_kernel(forward_kernel, (*q.shape, v.shape[3]), q, k, v, g, beta, y, states)


def backward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, dy: Tensor) -> list[Tensor]:
    dq, dk, dg, dbeta = (x.new_empty(v.shape[3] // LANES, *x.shape) for x in (q, k, g, beta))
    dv = v.new_empty(v.shape)
    launch_kernel(backward_kernel, (*q.shape, v.shape[3]), q, k, v, g, beta, states, dy, dq, dk, dv, dg, dbeta)
    dq, dk, dg, dbeta = (x.sum(0) if len(x) > 1 else x[0] for x in (dq, dk, dg, dbeta))
    return [dq, dk, dv, dg, dbeta]
