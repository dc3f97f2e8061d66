"""G: gated linear attention (Yang et al., 2024). layers.py defines the shapes' letters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config
from layers import Context, Linear, RMSNorm, divide_exactly, split_heads
from ops.linear_attention import linear_attention, plain_linear_attention

HEAD_COUNT = 4


class GatedLinearAttention(nn.Module):
    """Attention without the softmax, so each head can accumulate its history in one state matrix h.

    h ← exp(g)·h + k vᵀ        g < 0 is the forget gate: one value for each channel of k
    y = out(norm(qᵀ h) · silu(gate(x)))
    """

    roles = {"forget_up": "hidden"}  # as in the hybrid study, although its fan-in is fixed

    def __init__(self, config: Config):
        super().__init__()
        d = config.width
        self.key_dim = divide_exactly(d, 2 * HEAD_COUNT, "a G block needs a --width that 8 divides")
        self.q = Linear(d, d // 2)
        self.k = Linear(d, d // 2)
        self.v = Linear(d, d)
        self.gate = Linear(d, d)
        self.forget_down = Linear(d, 16)
        self.forget_up = Linear(16, d // 2)
        self.forget_bias = nn.Parameter(torch.zeros(d // 2))
        self.norm = RMSNorm(d // HEAD_COUNT)
        self.out = Linear(d, d)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        forget_logits = self.forget_up(self.forget_down(x)) + self.forget_bias
        g = F.logsigmoid(forget_logits) / 16  # the divisor makes the initial decay slow
        q = split_heads(self.q(x) * self.key_dim**-0.5, self.key_dim)  # (b, l, heads, key_dim)
        k = split_heads(self.k(x), self.key_dim)
        v = split_heads(self.v(x), 2 * self.key_dim)
        g = split_heads(g, self.key_dim)
        if context.cache is None:
            y = linear_attention(q, k, v, g)
        else:
            y, context.cache[self] = plain_linear_attention(q, k, v, g, context.cache.get(self))
        return self.out(self.norm(y).flatten(2) * F.silu(self.gate(x)))
