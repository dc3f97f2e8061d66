"""N, and --mamba 2: Mamba-2 (Dao and Gu, 2024). layers.py defines the shapes' letters."""

import torch
from torch import Tensor, nn

from config import Config, UserError
from layers import Context, Conv, Linear, RMSNorm, divide_exactly, get_ssm_sizes, init_dt_bias
from ops.ssd import plain_ssd, ssd


class Mamba2(nn.Module):
    """Mamba-1's recurrence, with the channels grouped into heads. A head has one Δ, one A and one D.

        h ← exp(Δ·A)·h + Δ·B·u
        y = out(norm((C·h + D·u) · silu(z)))

    With one decay per head, a chunk of tokens can be computed by matmuls. Δ, B and C are projected directly from x.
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
        B, C = self.conv_BC(torch.cat([self.B(x), self.C(x)], 2), context).chunk(2, 2)  # (b, l, N_x) each
        u = self.conv(self.in_x(x), context)  # (b, l, N_u)
        A = -self.A_log.exp()  # (heads,)
        z = self.in_z(x)  # (b, l, N_u)
        inputs = u, dt, A, B, C, self.D, z, self.dt_bias
        if context.cache is None:
            y = ssd(*inputs)
        else:
            y, context.cache[self] = plain_ssd(*inputs, h=context.cache.get(self))
        return self.out(self.norm(y))
