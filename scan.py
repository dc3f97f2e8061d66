"""The selective scan, the causal conv and the loss's softmax in Triton. ops/ defines them.

    h[t] = exp(Δ[t]·A)·h[t-1] + Δ[t]·u[t]·B[t]        y[t] = (Σ_n C[t]·h[t] + D·u[t])·silu(z[t])

Each thread processes one channel of one sequence in time order, a chunk of steps at a time. Every
tensor below holds one value per thread, and a tuple of tensors is a chunk in registers. Only the
inputs, the outputs and each chunk's initial state reach global memory: 12 bytes per token and
channel in the bfloat16 forward pass, against 16 exponentials, which are the bottleneck.
docs/scan.md has a diagram.

ops/ converts the tensors' layout and pads them to whole chunks and warps, so the scan needs no
mask. The conv has a mask, for windows that extend past either end of a sequence.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops import layout

CHUNK = tl.constexpr(layout.CHUNK)
WARP = tl.constexpr(32)
LOG2E = tl.constexpr(1.4426950408889634)
TARGET_THREAD_COUNT = 2**16  # with under a third as many sequences × channels, time is split too
CONV_TILE = tl.constexpr(layout.TILE)

# One binary serves every sequence length and state size.
jit_dynamic_sizes = triton.jit(do_not_specialize=["chunk_count", "segment_count", "N"])
SOFTMAX_BLOCK_SIZE = 16384
SOFTMAX_WARP_COUNT = 32


@triton.jit
def load_float32(pointer):
    return tl.load(pointer).to(tl.float32)


@triton.jit
def load_rows(pointer, STRIDE: tl.constexpr, COUNT: tl.constexpr = CHUNK):
    rows = ()
    for i in tl.static_range(COUNT):
        rows += (load_float32(pointer + i * STRIDE),)
    return rows


@triton.jit
def zero_rows(pointer, row_count, STRIDE: tl.constexpr):
    for i in range(row_count):
        tl.store(pointer + i * STRIDE, 0.0)


@triton.jit
def load_broadcast(pointer):
    """Load a chunk of B or C into every thread, with four values per load instruction."""
    steps = ()
    for t in tl.static_range(0, CHUNK, 4):
        vector = tl.load(pointer + t + tl.zeros((WARP, 1), tl.int32) + tl.arange(0, 4)[None, :])
        even, odd = tl.split(tl.reshape(vector, (WARP, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        steps += (first, second, third, fourth)
    return steps


@triton.jit
def apply_butterfly_step(values, BIT: tl.constexpr):
    """A butterfly step: each thread keeps half of the sums, and sends half to lane ^ BIT."""
    lane = tl.arange(0, WARP)
    is_upper = (lane & BIT) != 0
    sums = ()
    for i in tl.static_range(0, len(values), 2):
        kept = tl.where(is_upper, values[i + 1], values[i])
        sent = tl.where(is_upper, values[i], values[i + 1])
        sums += (kept + tl.gather(sent, lane ^ BIT, 0),)
    return sums


@triton.jit
def warp_reduce_scatter(values):
    """Thread i gets the warp's sum of values[i]: 31 shuffles, where 32 tl.sum calls take 160."""
    values = apply_butterfly_step(values, 1)
    values = apply_butterfly_step(values, 2)
    values = apply_butterfly_step(values, 4)
    values = apply_butterfly_step(values, 8)
    return apply_butterfly_step(values, 16)[0]


@triton.jit
def reciprocal(x):
    inverse_sqrt = tl.rsqrt(x)  # two instructions for positive x, where a division takes eight
    return inverse_sqrt * inverse_sqrt


@triton.jit
def sigmoid(x):
    return reciprocal(1 + tl.exp2(x * -LOG2E))


@triton.jit
def silu(x):
    return x * sigmoid(x)


@triton.jit
def silu_derivative(x):
    s = sigmoid(x)
    return s * (1 + x * (1 - s))


@triton.jit
def softplus(x):
    # log(1 + e) = 2 atanh(e / (2 + e)), whose series keeps its precision when e is tiny.
    e = tl.exp2(tl.abs(x) * -LOG2E)
    s = e * reciprocal(2 + e)
    q = s * s
    return tl.maximum(x, 0) + s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9)))))


@triton.jit
def zoh_factor_and_derivative(x, exp_x):
    """(e^x - 1) / x, the zero-order hold's factor, and its derivative; a series near 0."""
    is_small = tl.abs(x) < 0.25
    inverse = tl.where(x < 0, -1.0, 1.0) * reciprocal(tl.abs(x))
    zoh_factor = (exp_x - 1) * inverse
    return (
        tl.where(is_small, 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))), zoh_factor),
        tl.where(
            is_small, 1 / 2 + x * (1 / 3 + x * (1 / 8 + x * (1 / 30 + x * (1 / 144)))), (exp_x - zoh_factor) * inverse
        ),
    )


@triton.jit
def locate_segment(chunk_count, segment_count, CHANNELS: tl.constexpr):
    """This program's channels, its flat (sequence, segment) index, and its range of chunks.

    The grid is one-dimensional, because only the first axis may exceed 65,535. Offsets are 64-bit.
    """
    TILE_COUNT: tl.constexpr = CHANNELS // WARP
    d = tl.program_id(0) % TILE_COUNT * WARP + tl.arange(0, WARP)
    segment = (tl.program_id(0) // TILE_COUNT).to(tl.int64)
    return d, segment, segment * chunk_count // segment_count, (segment + 1) * chunk_count // segment_count


@jit_dynamic_sizes
def summary_kernel(
    x, dt, z, BC, weights, summaries, chunk_count, segment_count, N,
    CHANNELS: tl.constexpr, ZOH: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """A segment's final state from a zero initial state, and its ΣΔ, which gives its total decay.

    Forward, x is u and the state runs in time order. Backward, x is dy and the state's gradient
    runs in reverse.
    """
    d, segment, first, end = locate_segment(chunk_count, segment_count, CHANNELS)
    summary = summaries + segment * (N + 1) * CHANNELS + d
    dt_bias = load_float32(weights + (N + 1) * CHANNELS + d)
    delta_sum = tl.zeros((WARP,), tl.float32)
    zero_rows(summary, N, CHANNELS)
    for i in range(end - first):
        chunk = end - 1 - i if BACKWARD else first + i
        offset = chunk * CHUNK * CHANNELS + d
        delta = [softplus(dt_t + dt_bias) for dt_t in load_rows(dt + offset, CHANNELS)]
        delta_u = ()
        for t in tl.static_range(CHUNK):
            delta_sum += delta[t]
            value = load_float32(x + offset + t * CHANNELS)
            if not BACKWARD:
                value *= delta[t]
            elif z is not None:
                value *= silu(load_float32(z + offset + t * CHANNELS))
            delta_u += (value,)
        for n in range(N):
            a = load_float32(weights + n * CHANNELS + d)
            h = load_float32(summary + n * CHANNELS)
            b = load_broadcast(BC + ((chunk * N + n) * 2 + BACKWARD) * CHUNK)
            if BACKWARD:
                for t in tl.static_range(CHUNK - 1, -1, -1):
                    h = (h + delta_u[t] * b[t]) * tl.exp2(delta[t] * (a * LOG2E))
            else:
                for t in tl.static_range(CHUNK):
                    h, _ = advance_state(h, a, delta[t], delta_u[t] * b[t], ZOH)
            tl.store(summary + n * CHANNELS, h)
    tl.store(summary + N * CHANNELS, delta_sum)


@triton.jit
def propagate_carry(target, summaries, weights, d, source, count, N, CHANNELS: tl.constexpr, DIRECTION: tl.constexpr):
    """Compose `count` segments' summaries from `source` on, and store the next initial state."""
    for n in range(N):
        a = load_float32(weights + n * CHANNELS + d)
        h = tl.zeros((WARP,), tl.float32)
        for i in tl.range(count, loop_unroll_factor=4):
            summary = summaries + (source + i * DIRECTION) * (N + 1) * CHANNELS + d
            h = tl.exp2(load_float32(summary + N * CHANNELS) * (a * LOG2E)) * h + load_float32(summary + n * CHANNELS)
        tl.store(target + n * CHANNELS + d, h)


@triton.jit
def advance_state(h, a, delta, update, ZOH: tl.constexpr):
    decay = tl.exp2(delta * (a * LOG2E))
    if ZOH:
        update *= zoh_factor_and_derivative(delta * a, decay)[0]
    return decay * h + update, decay


@jit_dynamic_sizes
def scan_forward_kernel(
    u, dt, z, BC, weights, y, states, summaries, chunk_count, segment_count, N,
    CHANNELS: tl.constexpr, ZOH: tl.constexpr,
):  # fmt: skip
    d, segment, first, end = locate_segment(chunk_count, segment_count, CHANNELS)
    D, dt_bias = load_rows(weights + N * CHANNELS + d, CHANNELS, 2)
    earlier_count = segment % segment_count
    initial_state = states + first * N * CHANNELS
    propagate_carry(initial_state, summaries, weights, d, segment - earlier_count, earlier_count, N, CHANNELS, 1)
    for chunk in range(first, end):
        offset = chunk * CHUNK * CHANNELS + d
        delta = [softplus(dt_t + dt_bias) for dt_t in load_rows(dt + offset, CHANNELS)]
        inputs = load_rows(u + offset, CHANNELS)
        out = [D * x for x in inputs]
        for n in range(N):
            state_index = chunk * N + n
            a = load_float32(weights + n * CHANNELS + d)
            h = load_float32(states + state_index * CHANNELS + d)
            b = load_broadcast(BC + state_index * 2 * CHUNK)
            c = load_broadcast(BC + state_index * 2 * CHUNK + CHUNK)
            new_out = ()
            for t in tl.static_range(CHUNK):
                h, _ = advance_state(h, a, delta[t], delta[t] * inputs[t] * b[t], ZOH)
                new_out += (out[t] + c[t] * h,)
            out = new_out
            if chunk + 1 < end:
                tl.store(states + (state_index + N) * CHANNELS + d, h)
        if z is not None:
            gates = load_rows(z + offset, CHANNELS)
        for t in tl.static_range(CHUNK):
            tl.store(y + offset + t * CHANNELS, out[t] if z is None else out[t] * silu(gates[t]))


@jit_dynamic_sizes
def scan_backward_kernel(
    u, dt, z, BC, weights, states, dy, du, ddt, dz, dBC, dweights, carry, summaries, chunk_count, segment_count, N,
    CHANNELS: tl.constexpr, ZOH: tl.constexpr,
):  # fmt: skip
    d, segment, first, end = locate_segment(chunk_count, segment_count, CHANNELS)
    D, dt_bias = load_rows(weights + N * CHANNELS + d, CHANNELS, 2)
    carry += segment * N * CHANNELS  # the state's gradient, passed to the previous chunk
    dweights += segment * (N + 2) * CHANNELS
    zero_rows(dweights + d, N, CHANNELS)
    later_count = segment_count - 1 - segment % segment_count
    propagate_carry(carry, summaries, weights, d, segment + later_count, later_count, N, CHANNELS, -1)
    TILE_COUNT: tl.constexpr = CHANNELS // WARP
    dBC += tl.program_id(0) % TILE_COUNT * 2 * CHUNK + tl.arange(0, WARP)
    zero = tl.zeros((WARP,), tl.float32)
    dD, dbias = zero, zero
    for chunk in range(end - 1, first - 1, -1):
        offset = chunk * CHUNK * CHANNELS + d
        delta = [softplus(dt_t + dt_bias) for dt_t in load_rows(dt + offset, CHANNELS)]
        delta_u, dout = (), ()
        for t in tl.static_range(CHUNK):
            delta_u += (delta[t] * load_float32(u + offset + t * CHANNELS),)
            dout += (
                load_float32(dy + offset + t * CHANNELS)
                * (1.0 if z is None else silu(load_float32(z + offset + t * CHANNELS))),
            )
        out, ddelta_u, ddelta = [zero for _ in delta], [zero for _ in delta], [zero for _ in delta]
        for n in range(N):
            state_index = chunk * N + n
            weight_offset = n * CHANNELS + d
            a = load_float32(weights + weight_offset)
            h = (load_float32(states + state_index * CHANNELS + d),)
            dh = load_float32(carry + weight_offset)
            da = load_float32(dweights + weight_offset)
            b = load_broadcast(BC + state_index * 2 * CHUNK)
            c = load_broadcast(BC + state_index * 2 * CHUNK + CHUNK)
            decays, new_out = (), ()
            for t in tl.static_range(CHUNK):  # recompute, and keep each step's state
                state, decay = advance_state(h[t], a, delta[t], delta_u[t] * b[t], ZOH)
                h += (state,)
                decays += (decay,)
                new_out += (out[t] + c[t] * state,)
            db, dc, new_ddelta_u, new_ddelta = (), (), (), ()
            for t in tl.static_range(CHUNK - 1, -1, -1):
                dupdate = dh + dout[t] * c[t]
                dh = dupdate * decays[t]
                dexponent = dh * h[t]
                if ZOH:
                    # Δ·A in another form than `advance_state`'s, whose terms would spill registers.
                    zoh_factor, zoh_derivative = zoh_factor_and_derivative(
                        delta[t] * (a * LOG2E) * (1 / LOG2E), decays[t]
                    )
                    dexponent += dupdate * delta_u[t] * b[t] * zoh_derivative
                    dupdate *= zoh_factor
                db = (dupdate * delta_u[t],) + db
                dc = (dout[t] * h[t + 1],) + dc
                new_ddelta_u = (ddelta_u[t] + dupdate * b[t],) + new_ddelta_u
                new_ddelta = (ddelta[t] + dexponent * a,) + new_ddelta
                da += dexponent * delta[t]
            out, ddelta_u, ddelta = new_out, new_ddelta_u, new_ddelta
            tl.store(carry + weight_offset, dh)
            tl.store(dweights + weight_offset, da)
            tl.store(dBC + state_index * TILE_COUNT * 2 * CHUNK, warp_reduce_scatter(db + dc))
        # Reloading these is cheaper than holding them in registers.
        inputs = load_rows(u + offset, CHANNELS)
        dts = load_rows(dt + offset, CHANNELS)
        if z is not None:
            gates = load_rows(z + offset, CHANNELS)
            dys = load_rows(dy + offset, CHANNELS)
        for t in tl.static_range(CHUNK):
            if z is not None:
                tl.store(dz + offset + t * CHANNELS, dys[t] * (out[t] + D * inputs[t]) * silu_derivative(gates[t]))
            tl.store(du + offset + t * CHANNELS, ddelta_u[t] * delta[t] + D * dout[t])
            ddt_t = (ddelta[t] + ddelta_u[t] * inputs[t]) * sigmoid(dts[t] + dt_bias)
            tl.store(ddt + offset + t * CHANNELS, ddt_t)
            dbias += ddt_t
            dD += dout[t] * inputs[t]
    tl.store(dweights + N * CHANNELS + d, dD)
    tl.store(dweights + (N + 1) * CHANNELS + d, dbias)


@triton.jit
def load_conv_window(x, length, CHANNELS: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr):
    """This program's chunk of x, with BEFORE earlier and AFTER later steps, or zeros."""
    d, chunk = locate_conv_tile(CHANNELS)
    start = tl.zeros_like(d) + (chunk * CHUNK % length).to(tl.int32)
    rows = ()
    for t in tl.static_range(-BEFORE, CHUNK + AFTER):
        in_bounds = start + t >= 0 if t < CHUNK else start + t < length
        rows += (tl.load(x + (chunk * CHUNK + t) * CHANNELS + d, mask=in_bounds, other=0).to(tl.float32),)
    return rows


@triton.jit
def locate_conv_tile(CHANNELS: tl.constexpr):
    TILE_COUNT: tl.constexpr = CHANNELS // CONV_TILE
    d = tl.program_id(0) % TILE_COUNT * CONV_TILE + tl.arange(0, CONV_TILE)
    chunk = (tl.program_id(0) // TILE_COUNT).to(tl.int64)
    return d, chunk


@triton.jit
def convolve(w, x, t: tl.constexpr):
    return w[4] + w[0] * x[t] + w[1] * x[t + 1] + w[2] * x[t + 2] + w[3] * x[t + 3]


@triton.jit(do_not_specialize=["length"])
def conv_forward_kernel(x, weights, y, length, CHANNELS: tl.constexpr):
    d, chunk = locate_conv_tile(CHANNELS)
    w = load_rows(weights + d, CHANNELS, 5)
    inputs = load_conv_window(x, length, CHANNELS, 3, 0)
    for t in tl.static_range(CHUNK):
        tl.store(y + (chunk * CHUNK + t) * CHANNELS + d, silu(convolve(w, inputs, t)))


@triton.jit(do_not_specialize=["length"])
def conv_backward_kernel(x, weights, dy, dx, dweights, length, CHANNELS: tl.constexpr):
    d, chunk = locate_conv_tile(CHANNELS)
    w = load_rows(weights + d, CHANNELS, 5)
    inputs = load_conv_window(x, length, CHANNELS, 3, 3)
    dys = load_conv_window(dy, length, CHANNELS, 0, 3)
    g = ()  # the gradient before SiLU
    for t in tl.static_range(CHUNK + 3):
        g += (dys[t] * silu_derivative(convolve(w, inputs, t)),)
    for t in tl.static_range(CHUNK):
        pointer = dx + (chunk * CHUNK + t) * CHANNELS + d
        dx_t = w[3] * g[t] + w[2] * g[t + 1] + w[1] * g[t + 2] + w[0] * g[t + 3]
        tl.store(pointer, dx_t)
    for tap in tl.static_range(5):
        total = tl.zeros((CONV_TILE,), tl.float32)
        for t in tl.static_range(CHUNK):
            total += g[t] * inputs[t + tap] if tap < 4 else g[t]
        tl.store(dweights + (chunk * 5 + tap) * CHANNELS + d, total)


def launch_kernel(
    kernel: triton.JITFunction, program_count: int, first_tensor: Tensor, *arguments: object, num_warps: int = 1
) -> None:
    with torch.cuda.device_of(first_tensor):  # Triton launches on the current device
        kernel[(program_count,)](first_tensor, *arguments, num_warps=num_warps, enable_fp_fusion=True)


def plan_launch(u: Tensor, weights: Tensor) -> tuple[int, Tensor, tuple[int, ...]]:
    """The program count, a buffer for the segments' summaries, and every scan kernel's sizes."""
    batch, length, channels = u.shape
    N = len(weights) - 2
    chunk_count = length // CHUNK.value
    target_segment_count = TARGET_THREAD_COUNT // (batch * channels)
    segment_count = max(1, min(target_segment_count, chunk_count // 2, 32)) if target_segment_count > 2 else 1
    summaries = weights.new_empty(batch * segment_count, N + 1, channels)
    return batch * segment_count * channels // WARP.value, summaries, (chunk_count, segment_count, N, channels)


def scan_forward(
    u: Tensor, dt: Tensor, z: Tensor | None, BC: Tensor, weights: Tensor, y: Tensor, states: Tensor, zoh: bool
) -> None:
    program_count, summaries, sizes = plan_launch(u, weights)
    if len(summaries) > len(u):
        launch_kernel(summary_kernel, program_count, u, dt, None, BC, weights, summaries, *sizes, zoh, False)
    launch_kernel(scan_forward_kernel, program_count, u, dt, z, BC, weights, y, states, summaries, *sizes, zoh)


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
    program_count, summaries, sizes = plan_launch(u, weights)
    if len(summaries) > len(u):
        launch_kernel(summary_kernel, program_count, dy, dt, z, BC, weights, summaries, *sizes, False, True)
    # Each warp writes its own partial sums over channels and over time, so no atomics are needed.
    dBC = BC.new_empty(*BC.shape[:3], u.shape[2] // WARP.value, *BC.shape[3:])
    dweights = weights.new_empty(len(summaries), *weights.shape)
    carry = torch.empty_like(summaries[:, 1:])
    tensors = u, dt, z, BC, weights, states, dy, du, ddt, dz, dBC, dweights, carry, summaries
    launch_kernel(scan_backward_kernel, program_count, *tensors, *sizes, zoh)
    return dBC.sum(3), dweights.sum(0)


def conv_forward(x: Tensor, weights: Tensor, y: Tensor) -> None:
    program_count = x.numel() // (CHUNK * CONV_TILE).value
    launch_kernel(conv_forward_kernel, program_count, x, weights, y, *x.shape[1:])


def conv_backward(x: Tensor, weights: Tensor, dy: Tensor, dx: Tensor) -> Tensor:
    dweights = weights.new_empty(len(x) * x.shape[1] // CHUNK.value, *weights.shape)
    program_count = x.numel() // (CHUNK * CONV_TILE).value
    launch_kernel(conv_backward_kernel, program_count, x, weights, dy, dx, dweights, *x.shape[1:])
    return dweights.sum(0)


@triton.jit
def softmax_kernel(logits, logsumexp, COLUMN_COUNT: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """In place. A row is read twice, the second time from the L2 cache."""
    row = logits + tl.program_id(0).to(tl.int64) * COLUMN_COUNT
    row_max = -float("inf")
    exp_sum = 0.0
    for start in range(0, COLUMN_COUNT, BLOCK_SIZE):
        column = start + tl.arange(0, BLOCK_SIZE)
        x = tl.load(row + column, mask=column < COLUMN_COUNT, other=-float("inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(x))
        exp_sum = exp_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max))
        row_max = new_max
    tl.store(logsumexp + tl.program_id(0), row_max + tl.log(exp_sum))
    for start in range(0, COLUMN_COUNT, BLOCK_SIZE):
        column = start + tl.arange(0, BLOCK_SIZE)
        x = tl.load(row + column, mask=column < COLUMN_COUNT, eviction_policy="evict_first").to(tl.float32)
        tl.store(row + column, tl.exp(x - row_max) * (1 / exp_sum), mask=column < COLUMN_COUNT)


def softmax_(logits: Tensor) -> Tensor:
    """Returns each row's logsumexp."""
    row_count, column_count = logits.shape
    logsumexp = logits.new_empty(row_count, dtype=torch.float32)
    block_size = min(SOFTMAX_BLOCK_SIZE, triton.next_power_of_2(column_count))
    warp_count = max(1, SOFTMAX_WARP_COUNT * block_size // SOFTMAX_BLOCK_SIZE)
    launch_kernel(softmax_kernel, row_count, logits, logsumexp, column_count, block_size, num_warps=warp_count)
    return logsumexp
