"""N, and --mamba 2: Mamba-2 (Dao and Gu, 2024). layers.py defines the shapes' letters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config, UserError
from layers import Context, Conv, Linear, RMSNorm, divide_exactly, get_ssm_sizes, init_dt_bias
from ops.layout import has_kernel, upcast_to_float32
from ops.linear_attention import linear_attention
from ops.scan import plain_scan, selective_scan
from ops.verify import LENGTH, make_input, matches_definition, run_once

MAX_SCAN_STATE_SIZE = 32  # above this, the chunked matmuls are faster than the CPU scan kernel


class Mamba2(nn.Module):
    """Mamba-1's recurrence, with the channels in heads. A head has one Δ, one A and one D.

        h ← exp(Δ·A)·h + Δ·B·u
        y = out(norm((C·h + D·u) · silu(z)))

    With one decay per head, a chunk of tokens can be computed by matmuls. Δ, B and C are projected
    directly from x.
    """

    def __init__(self, config: Config):
        super().__init__()
        if config.zoh:
            raise UserError("--zoh has no meaning for Mamba-2: only Mamba-1 has the true zero-order hold")
        d = config.width
        N_u, N_x = get_ssm_sizes(config)
        heads = divide_exactly(N_u, config.head_dim, "--head-dim must divide Mamba-2's inner width")

        self.in_x = Linear(d, N_u)
        self.in_z = Linear(d, N_u)
        self.dt = Linear(d, heads)
        self.B = Linear(d, N_x)
        self.C = Linear(d, N_x)
        self.conv = Conv(N_u)
        self.conv_BC = Conv(2 * N_x)
        self.dt_bias = init_dt_bias(heads)
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        self.D = nn.Parameter(torch.ones(heads))
        self.norm = RMSNorm(N_u)
        self.out = Linear(N_u, d)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        dt = self.dt(x)  # (b, l, heads)
        # Each is (b, l, N_x).
        B, C = self.conv_BC(torch.cat([self.B(x), self.C(x)], 2), context).chunk(2, 2)
        u = self.conv(self.in_x(x), context)  # (b, l, N_u)
        A = -self.A_log.exp()  # (heads,)
        z = self.in_z(x)  # (b, l, N_u)
        inputs = u, dt, A, B, C, self.D, z, self.dt_bias
        if context.cache is None:
            y = ssd(*inputs)
        else:
            y, context.cache[self] = plain_ssd(*inputs, h=context.cache.get(self))
        return self.out(self.norm(y))


def plain_ssd(*inputs: Tensor, h: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The definition of Mamba-2's scan, with `ssd`'s inputs. Returns y and the final state."""
    return plain_scan(*expand_heads(*inputs), h=h)


def expand_heads(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, dt_bias: Tensor
) -> tuple:
    """Repeat each per-head input over its channels, which gives the selective scan's inputs."""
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
