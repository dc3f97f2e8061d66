"""--mamba 3: Mamba-3 (Lahoti et al.), with one input and output. layers.py defines the shapes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config, UserError
from layers import Context, Linear, divide_exactly, get_ssm_sizes, init_dt_bias, shift_right, split_heads
from ops.layout import upcast_to_float32
from ops.linear_attention import linear_attention
from ops.verify import LENGTH, make_input, matches_definition, run_once


class Mamba3(nn.Module):
    """Mamba-2 with three changes, and no conv. For each head, with u its input:

        S ← α·(S + (1 - λ)·Δ·k_prev u_prevᵀ) + λ·Δ·k uᵀ        α = exp(Δ·A)
        y = out((Sᵀq + D·u) · silu(z))

    A, like Δ, is a function of the token. The trapezoidal rule weights this token by λ and the
    previous one by 1 - λ, which replaces the conv. And q and k rotate by a cumulative angle, so the
    state can rotate as well as decay.
    """

    def __init__(self, config: Config):
        super().__init__()
        if config.zoh:
            raise UserError("--zoh has no meaning for Mamba-3: only Mamba-1 has the true zero-order hold")
        d = config.width
        N_u, N_x = get_ssm_sizes(config)
        self.head_dim = config.head_dim
        heads = divide_exactly(N_u, self.head_dim, "--head-dim must divide Mamba-3's inner width")

        self.in_x = Linear(d, N_u)
        self.in_z = Linear(d, N_u)
        self.B = Linear(d, N_x)
        self.C = Linear(d, N_x)
        self.dt = Linear(d, heads)
        self.rate = Linear(d, heads)
        self.blend = Linear(d, heads)
        self.angles = Linear(d, divide_exactly(N_x, 4, "Mamba-3 needs a state size that 4 divides"))
        self.B_norm = nn.RMSNorm(N_x, 1e-5)
        self.C_norm = nn.RMSNorm(N_x, 1e-5)
        self.B_bias = nn.Parameter(torch.ones(heads, N_x))
        self.C_bias = nn.Parameter(torch.ones(heads, N_x))
        self.dt_bias = init_dt_bias(heads)
        self.D = nn.Parameter(torch.ones(heads))
        self.out = Linear(N_u, d)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        projections = self.B, self.C, self.dt, self.rate, self.blend, self.angles
        B, C, dt, rate, blend, angles = (upcast_to_float32(projection(x)) for projection in projections)
        delta = F.softplus(dt + self.dt_bias)  # (b, l, heads)
        # -A is 1 + rate above 0, and 1 / (1 - rate) below.
        A = -(rate.relu() + 1 / (1 + (-rate).relu())).clamp(min=1e-4)

        initial_phi, state = (0, None) if context.cache is None else context.cache.get(self, (0, None))
        angle_increments = delta[..., None] * math.pi * angles.tanh()[:, :, None]
        phi = initial_phi + angle_increments.cumsum(1)  # (b, l, heads, N_x / 4)
        k = rotate_pairs(self.B_norm(B)[:, :, None] + self.B_bias, phi)  # (b, l, heads, N_x)
        q = rotate_pairs(self.C_norm(C)[:, :, None] + self.C_bias, phi)
        u = split_heads(self.in_x(x), self.head_dim)  # (b, l, heads, head_dim)

        inputs = q, k, u, delta, A, blend.sigmoid(), self.D
        if context.cache is None:
            y = trapezoid(*inputs) if verify_trapezoid() else plain_trapezoid(*inputs)[0]
        else:
            y, state = plain_trapezoid(*inputs, state)
            context.cache[self] = phi[:, -1:] % math.tau, state
        return self.out(y.flatten(2) * F.silu(self.in_z(x)))


def rotate_pairs(x: Tensor, phi: Tensor) -> Tensor:
    """Rotate adjacent pairs of channels in the first half of x by the angles `phi`."""
    pairs, unrotated = x.chunk(2, 3)
    a, b = pairs.unflatten(3, (-1, 2)).unbind(4)
    cos = phi.cos()
    sin = phi.sin()
    return torch.cat([torch.stack([a * cos - b * sin, a * sin + b * cos], 4).flatten(3), unrotated], 3)


def plain_trapezoid(
    q: Tensor, k: Tensor, u: Tensor, delta: Tensor, A: Tensor, blend: Tensor, D: Tensor, state: tuple | None = None
) -> tuple[Tensor, tuple]:
    """The definition. The state is S, (b, heads, N_x, head_dim), and the last token's k uᵀ."""
    S, previous_update = state or (0, 0)
    outputs = []
    for t in range(u.shape[1]):
        delta_t, A_t, blend_t = (x[:, t, :, None, None] for x in (delta, A, blend))
        update = k[:, t, :, :, None] * u[:, t, :, None]
        S = (delta_t * A_t).exp() * (S + (1 - blend_t) * delta_t * previous_update) + blend_t * delta_t * update
        previous_update = update
        outputs.append((q[:, t, :, :, None] * S).sum(2) + D[:, None] * u[:, t])
    return torch.stack(outputs, 1).to(u.dtype), (S, previous_update)


def trapezoid(q: Tensor, k: Tensor, u: Tensor, delta: Tensor, A: Tensor, blend: Tensor, D: Tensor) -> Tensor:
    """`plain_trapezoid` as linear attention. A token counts at its own step and at the next.

    So it enters the state one step late, with the sum of both weights, and its own step's term is
    added to y directly.
    """
    current_weight = blend * delta
    delayed_weight = (delta * A).exp() * (shift_right(current_weight) + delta - current_weight)
    delayed_k = (shift_right(k) * delayed_weight[..., None]).to(u.dtype)
    y = linear_attention(q.to(u.dtype), delayed_k, shift_right(u), (delta * A)[..., None])
    direct_weight = current_weight * (q * k).sum(3) + D
    return torch.addcmul(y, u, direct_weight[..., None].to(u.dtype))


@run_once
def verify_trapezoid() -> bool:
    q, k, u = make_input(3, 1, LENGTH, 2, 4)
    delta, A, blend = make_input(3, 1, LENGTH, 2)
    inputs = q, k, u, delta.square(), -A.square() / 16, blend.sigmoid(), make_input(2)
    return matches_definition("trapezoid", trapezoid, plain_trapezoid, inputs)
