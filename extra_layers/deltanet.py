"""D: Gated DeltaNet (Yang et al., 2025), as in Qwen3-Next. layers.py defines the shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config
from layers import Context, Conv, Linear, RMSNorm, divide_exactly, init_dt_bias, split_heads
from ops.delta_rule import delta_rule, plain_delta_rule
from ops.layout import upcast_to_float32


class GatedDeltaNet(nn.Module):
    """Each head keeps a matrix S that maps keys to values, and corrects it token by token.

        S ← α·S                        decay: α = exp(-exp(A_log) · softplus(dt + dt_bias))
        S ← S + β·k (v - Sᵀk)ᵀ         interpolate the value stored for k toward v, by a fraction β
        y = out(norm(Sᵀq) · silu(gate(x)))

    Mamba and linear attention only add to their state. The delta rule can overwrite, which improves
    recall.
    """

    def __init__(self, config: Config):
        super().__init__()
        d = config.width
        self.head_dim = config.head_dim
        heads = divide_exactly(d, self.head_dim, "--head-dim must divide --width")

        self.q = Linear(d, d)
        self.k = Linear(d, d)
        self.v = Linear(d, d)
        self.conv = Conv(3 * d, bias=False)
        self.dt = Linear(d, heads)
        self.beta = Linear(d, heads)
        self.dt_bias = init_dt_bias(heads)
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(1e-3, 16).log())
        self.gate = Linear(d, d)
        self.norm = RMSNorm(self.head_dim)
        self.out = Linear(d, d)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        qkv = self.conv(torch.cat([self.q(x), self.k(x), self.v(x)], 2), context)
        q, k, v = split_heads(qkv, self.head_dim).chunk(3, 2)  # (b, l, heads, head_dim) each
        dt = self.dt(x)  # (b, l, heads)
        beta = self.beta(x)  # (b, l, heads)
        log_alpha = -self.A_log.exp() * F.softplus(upcast_to_float32(dt) + self.dt_bias)
        inputs = q, k, v, log_alpha, upcast_to_float32(beta).sigmoid()  # it L2-normalizes q and k
        if context.cache is None:
            y = delta_rule(*inputs)
        else:
            y, context.cache[self] = plain_delta_rule(*inputs, context.cache.get(self))
        return self.out(self.norm(y).flatten(2) * F.silu(self.gate(x)))
