"""The selective scan, the causal conv and the loss's softmax for CPUs. ops/ defines them.

A job is one sequence and LANES channels. The algorithm is that of the Triton kernels in the
top-level scan.py: process a chunk of steps at a time, store only each chunk's initial state, and
recompute the other states in the backward pass. A chunk's working set is at most 32 KiB, so it
stays in the L1 cache.

Arrays are flat. ops/ converts their layout and pads them to whole chunks and lanes. Each job writes
its own partial sums, so the result does not depend on the number of threads.
"""

import math

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray as Array
from torch import Tensor

from ops.cpu import jit_inline, jit_job, jit_kernel, launch_kernel, to_int64
from ops.cpu.simd import (
    LANES,
    LOG2E,
    Lanes,
    allocate_scratch,
    exp2,
    finish_dots,
    load,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    silu_and_derivative,
    splat,
    start_dot,
    store,
    where_negative,
)
from ops.layout import CHUNK


@jit_inline
def locate_job(index: int, channels: int) -> tuple[int, int]:
    """A job's sequence, and the first of its channels."""
    tile_count = channels // LANES
    return index // tile_count, index % tile_count * LANES


@jit_inline
def softplus_and_derivative(x: Lanes) -> tuple[Lanes, Lanes]:
    # log(1 + e) = 2 atanh(e / (2 + e)), whose series keeps its precision when e is tiny.
    e = exp2(maximum(x, 0 - x) * -LOG2E)
    s = e / (2 + e)
    q = s * s
    softplus = maximum(x, 0) + s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9)))))
    return softplus, where_negative(x, e, 1) / (1 + e)


@jit_inline
def zoh_factor_and_derivative(x: Lanes, exp_x: Lanes) -> tuple[Lanes, Lanes]:
    """(e^x - 1) / x, the zero-order hold's factor, and its derivative; a series near 0."""
    margin = x * x - 1 / 16  # negative where |x| < 1/4
    zoh_factor = (exp_x - 1) / x
    factor_series = 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120))))
    derivative_series = 1 / 2 + x * (1 / 3 + x * (1 / 8 + x * (1 / 30 + x * (1 / 144))))
    return where_negative(margin, factor_series, zoh_factor), where_negative(
        margin, derivative_series, (exp_x - zoh_factor) / x
    )


@jit_inline
def has_shared_decay(weights: Array, channels: int, d: int, N: int) -> bool:
    """Whether each channel has one A for all states, as in Mamba-2, and so needs one decay."""
    total_difference = splat(0)
    for n in range(1, N):
        difference = load(weights, n * channels + d) - load(weights, d)
        total_difference += maximum(difference, 0 - difference)
    return reduce_sum(total_difference) == 0


@jit_job
def scan_forward_job(index: int, shape: tuple, is_gated: bool, zoh: bool, arrays: tuple) -> None:
    u, dt, z, BC, weights, y, states = arrays
    _, length, channels, N = shape
    sequence, d = locate_job(index, channels)
    D = load(weights, N * channels + d)
    dt_bias = load(weights, (N + 1) * channels + d)
    delta = allocate_scratch(CHUNK)
    delta_u = allocate_scratch(CHUNK)
    out = allocate_scratch(CHUNK)
    decays = allocate_scratch(CHUNK)
    is_decay_shared = has_shared_decay(weights, channels, d, N)
    for n in range(N):
        store(states, (index * length // CHUNK * N + n) * LANES, 0)
    for start in range(0, length, CHUNK):
        token = sequence * length + start
        state_offset = (index * length + start) // CHUNK * N * LANES
        for t in range(CHUNK):
            offset = (token + t) * channels + d  # into the input and output arrays
            i = t * LANES  # into the scratch buffers
            x = load(u, offset)
            delta_t, _ = softplus_and_derivative(load(dt, offset) + dt_bias)
            store(delta, i, delta_t)
            store(delta_u, i, delta_t * x)
            store(out, i, D * x)
        for n in range(N):
            a = load(weights, n * channels + d)
            BC_offset = (token * N + n * CHUNK) * 2  # the chunk's B, followed by its C
            B = BC[BC_offset:]
            C = BC[BC_offset + CHUNK :]
            h = load(states, state_offset + n * LANES)
            # The row stride is too large for the hardware, so prefetch the next chunk here.
            prefetch((token + CHUNK + n % CHUNK) * channels + d, (u, dt, z, y))
            for t in range(CHUNK):
                i = t * LANES
                if n == 0 or not is_decay_shared:
                    store(decays, i, exp2(load(delta, i) * (a * LOG2E)))
                decay = load(decays, i)
                update = load(delta_u, i)
                if zoh:
                    update *= zoh_factor_and_derivative(load(delta, i) * a, decay)[0]
                h = decay * h + update * B[t]
                store(out, i, load(out, i) + h * C[t])
            if start + CHUNK < length:
                store(states, state_offset + (N + n) * LANES, h)
        for t in range(CHUNK):
            offset = (token + t) * channels + d
            result = load(out, t * LANES)
            store(y, offset, result * silu_and_derivative(load(z, offset))[0] if is_gated else result)


@jit_job
def scan_backward_job(index: int, shape: tuple, is_gated: bool, zoh: bool, arrays: tuple) -> None:
    u, dt, z, BC, weights, states, dy, du, ddt, dz, dBC, dweights, carry = arrays
    batch, length, channels, N = shape
    sequence, d = locate_job(index, channels)
    dweights_offset = sequence * (N + 2) * channels + d
    dBC_offset = d // LANES * batch * length * 2 * N
    D = load(weights, N * channels + d)
    dt_bias = load(weights, (N + 1) * channels + d)
    delta = allocate_scratch(CHUNK)
    delta_u = allocate_scratch(CHUNK)
    out = allocate_scratch(CHUNK)
    decays = allocate_scratch(CHUNK)
    previous_states = allocate_scratch(CHUNK)
    ddelta = allocate_scratch(CHUNK)
    ddelta_u = allocate_scratch(CHUNK)
    dout = allocate_scratch(CHUNK)
    dB = allocate_scratch(CHUNK)
    dC = allocate_scratch(CHUNK)
    dgate = allocate_scratch(CHUNK)
    delta_derivatives = allocate_scratch(CHUNK)
    is_decay_shared = has_shared_decay(weights, channels, d, N)
    dD, dbias = splat(0), splat(0)
    for n in range(N):
        store(carry, (index * N + n) * LANES, 0)
        store(dweights, dweights_offset + n * channels, 0)
    for start in range(length - CHUNK, -1, -CHUNK):
        token = sequence * length + start
        state_offset = (index * length + start) // CHUNK * N * LANES
        for t in range(CHUNK):
            offset = (token + t) * channels + d  # into the input and output arrays
            i = t * LANES  # into the scratch buffers
            x = load(u, offset)
            dy_t = load(dy, offset)
            delta_t, delta_derivative = softplus_and_derivative(load(dt, offset) + dt_bias)
            gate, gate_derivative = silu_and_derivative(load(z, offset))
            store(delta, i, delta_t)
            store(delta_u, i, delta_t * x)
            store(out, i, D * x)
            store(dout, i, dy_t * gate if is_gated else dy_t)
            store(delta_derivatives, i, delta_derivative)
            store(dgate, i, dy_t * gate_derivative)
            store(ddelta, i, 0)
            store(ddelta_u, i, 0)
        for n in range(N):
            a = load(weights, n * channels + d)
            BC_offset = (token * N + n * CHUNK) * 2  # the chunk's B, followed by its C
            B = BC[BC_offset:]
            C = BC[BC_offset + CHUNK :]
            h = load(states, state_offset + n * LANES)
            # The hardware misses this large, negative stride, so prefetch the previous chunk here.
            prefetch((token - CHUNK + n % CHUNK) * channels + d, (u, dt, z, dy, du, ddt, dz))
            prefetch(state_offset + (n - N) * LANES, (states,))
            for t in range(CHUNK):  # recompute the forward pass, and keep each step's state
                i = t * LANES
                if n == 0 or not is_decay_shared:
                    store(decays, i, exp2(load(delta, i) * (a * LOG2E)))
                decay = load(decays, i)
                store(previous_states, i, h)
                update = load(delta_u, i)
                if zoh:
                    update *= zoh_factor_and_derivative(load(delta, i) * a, decay)[0]
                h = decay * h + update * B[t]
                store(out, i, load(out, i) + h * C[t])
                start_dot(dC, t, load(dout, i), h)
            dh = load(carry, (index * N + n) * LANES)
            da = load(dweights, dweights_offset + n * channels)
            for t in range(CHUNK - 1, -1, -1):
                i = t * LANES
                dupdate = dh + load(dout, i) * C[t]
                dh = dupdate * load(decays, i)
                dexponent = dh * load(previous_states, i)
                if zoh:
                    zoh_factor, zoh_derivative = zoh_factor_and_derivative(load(delta, i) * a, load(decays, i))
                    dexponent += dupdate * load(delta_u, i) * B[t] * zoh_derivative
                    dupdate *= zoh_factor
                start_dot(dB, t, dupdate, load(delta_u, i))
                store(ddelta_u, i, load(ddelta_u, i) + dupdate * B[t])
                store(ddelta, i, load(ddelta, i) + dexponent * a)
                da += dexponent * load(delta, i)
            finish_dots(dB, dBC, dBC_offset + BC_offset)
            finish_dots(dC, dBC, dBC_offset + BC_offset + CHUNK)
            store(carry, (index * N + n) * LANES, dh)
            store(dweights, dweights_offset + n * channels, da)
        for t in range(CHUNK):
            offset = (token + t) * channels + d  # into the input and output arrays
            i = t * LANES  # into the scratch buffers
            x = load(u, offset)
            if is_gated:
                store(dz, offset, load(dgate, i) * load(out, i))
            store(du, offset, load(ddelta_u, i) * load(delta, i) + load(dout, i) * D)
            ddt_t = (load(ddelta, i) + load(ddelta_u, i) * x) * load(delta_derivatives, i)
            store(ddt, offset, ddt_t)
            dD += load(dout, i) * x
            dbias += ddt_t
    store(dweights, dweights_offset + N * channels, dD)
    store(dweights, dweights_offset + (N + 1) * channels, dbias)


@jit_job
def conv_forward_job(index: int, shape: tuple, arrays: tuple) -> None:
    x, weights, y = arrays
    _, length, channels = shape
    sequence, d = locate_job(index, channels)
    w0, w1, w2, w3, bias = load_taps(weights, channels, d)
    x0 = x1 = x2 = splat(0)
    for offset in range(sequence * length * channels + d, (sequence + 1) * length * channels, channels):
        prefetch(offset + CHUNK * channels, (x, y))
        x3 = load(x, offset)
        store(y, offset, silu_and_derivative(bias + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3)[0])
        x0, x1, x2 = x1, x2, x3


@jit_job
def conv_backward_job(index: int, shape: tuple, arrays: tuple) -> None:
    x, weights, dy, dx, dweights = arrays
    _, length, channels = shape
    sequence, d = locate_job(index, channels)
    w0, w1, w2, w3, bias = load_taps(weights, channels, d)
    x0 = x1 = x2 = g0 = g1 = g2 = dw0 = dw1 = dw2 = dw3 = dbias = splat(0)  # g: before the SiLU
    for t in range(length + 3):  # an input's gradient is complete three steps later
        offset = (sequence * length + t) * channels + d
        prefetch(offset + CHUNK * channels, (x, dy, dx))
        g3 = splat(0)
        if t < length:
            x3 = load(x, offset)
            g3 = load(dy, offset) * silu_and_derivative(bias + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3)[1]
            dw0 += g3 * x0
            dw1 += g3 * x1
            dw2 += g3 * x2
            dw3 += g3 * x3
            dbias += g3
            x0, x1, x2 = x1, x2, x3
        if t >= 3:
            store(dx, offset - 3 * channels, w3 * g0 + w2 * g1 + w1 * g2 + w0 * g3)
        g0, g1, g2 = g1, g2, g3
    for tap, gradient in enumerate((dw0, dw1, dw2, dw3, dbias)):
        store(dweights, (sequence * 5 + tap) * channels + d, gradient)


@jit_inline
def load_taps(weights: Array, channels: int, d: int) -> tuple:
    w0 = load(weights, d)
    w1 = load(weights, channels + d)
    w2 = load(weights, 2 * channels + d)
    return w0, w1, w2, load(weights, 3 * channels + d), load(weights, 4 * channels + d)


@jit_kernel
def scan_forward_kernel(shape: tuple, is_gated: bool, zoh: bool, *arrays: Array) -> None:
    for index in prange(shape[0] * shape[2] // LANES):
        scan_forward_job(to_int64(index), shape, is_gated, zoh, arrays)


@jit_kernel
def scan_backward_kernel(shape: tuple, is_gated: bool, zoh: bool, *arrays: Array) -> None:
    for index in prange(shape[0] * shape[2] // LANES):
        scan_backward_job(to_int64(index), shape, is_gated, zoh, arrays)


@jit_kernel
def conv_forward_kernel(shape: tuple, *arrays: Array) -> None:
    for index in prange(shape[0] * shape[2] // LANES):
        conv_forward_job(to_int64(index), shape, arrays)


@jit_kernel
def conv_backward_kernel(shape: tuple, *arrays: Array) -> None:
    for index in prange(shape[0] * shape[2] // LANES):
        conv_backward_job(to_int64(index), shape, arrays)


def scan_forward(
    u: Tensor, dt: Tensor, z: Tensor | None, BC: Tensor, weights: Tensor, y: Tensor, states: Tensor, zoh: bool
) -> None:
    shape = (*u.shape, len(weights) - 2)
    is_gated = z is not None
    launch_kernel(scan_forward_kernel, shape, is_gated, zoh, u, dt, z if is_gated else u, BC, weights, y, states)


def scan_backward(
    u: Tensor,
    dt: Tensor,
    z: Tensor | None,
    BC: Tensor,
    weights: Tensor,
    states: Tensor,
    dy: Tensor,
    du: Tensor,
    ddt: Tensor,
    dz: Tensor,
    zoh: bool,
) -> tuple[Tensor, Tensor]:
    batch, _, channels = u.shape
    N = len(weights) - 2
    is_gated = z is not None
    dBC = BC.new_empty(channels // LANES, *BC.shape)
    dweights = weights.new_empty(batch, N + 2, channels)
    carry = weights.new_empty(batch, N, channels)  # the state's gradient, passed backward
    arrays = u, dt, z if is_gated else u, BC, weights, states, dy, du, ddt, dz, dBC, dweights, carry
    launch_kernel(scan_backward_kernel, (*u.shape, N), is_gated, zoh, *arrays)
    return dBC.sum(0), dweights.sum(0)


def conv_forward(x: Tensor, weights: Tensor, y: Tensor) -> None:
    launch_kernel(conv_forward_kernel, tuple(x.shape), x, weights, y)


def conv_backward(x: Tensor, weights: Tensor, dy: Tensor, dx: Tensor) -> Tensor:
    dweights = weights.new_empty(len(x), *weights.shape)
    launch_kernel(conv_backward_kernel, tuple(x.shape), x, weights, dy, dx, dweights)
    return dweights.sum(0)


@jit_job
def softmax_row(logits: Array, start: int, end: int) -> float:
    """In place. A row stays in the L2 cache for its three passes. Returns its logsumexp."""
    maxima = load(logits, start)
    sums = splat(0)
    for offset in range(start, end, LANES):
        maxima = maximum(maxima, load(logits, offset))
    row_max = reduce_max(maxima)
    exponentials = np.empty(end - start, np.float32)
    for offset in range(start, end, LANES):
        exponential = exp2((load(logits, offset) - row_max) * LOG2E)
        store(exponentials, offset - start, exponential)
        sums += exponential
    scale = 1 / reduce_sum(sums)
    for offset in range(start, end, LANES):
        store(logits, offset, load(exponentials, offset - start) * scale)
    return row_max - math.log(scale)


@jit_kernel
def softmax_kernel(logits: Array, logsumexp: Array, column_count: int) -> None:
    for row in prange(len(logsumexp)):
        logsumexp[row] = softmax_row(logits, row * column_count, (row + 1) * column_count)


def softmax_(logits: Tensor) -> Tensor:
    logsumexp = torch.empty(len(logits), dtype=torch.float32)
    launch_kernel(softmax_kernel, logits, logsumexp, logits.shape[1])
    return logsumexp
