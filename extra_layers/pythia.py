"""P: Pythia's block, as in GPT-NeoX. Attention and an MLP run in parallel, after two norms."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import layers
from config import Config
from layers import Context, Linear, divide_exactly, split_heads
from ops.attention import apply_rotary_embedding


class LayerNorm(nn.LayerNorm):
    """nn.LayerNorm in the weights' dtype, for an input in the autocast dtype."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


class Attention(layers.Attention):
    """T's attention with biases, and with RoPE on the first quarter of each head only."""

    norm_type = nn.LayerNorm  # it normalizes its own input, and the final norm has this type

    def __init__(self, config: Config):
        super().__init__(config)
        self.rotary_dim = 2 * divide_exactly(config.head_dim, 8, "a P block needs a --head-dim that 8 divides")
        self.norm = LayerNorm(config.width)
        self.qkv_bias = nn.Parameter(torch.zeros(self.q.out_features + 2 * self.k.out_features))
        self.out = Linear(config.width, config.width, bias=True)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.norm(x)
        projections = self.q(x), self.k(x), self.v(x)
        biases = self.qkv_bias.to(x.dtype).split([y.shape[2] for y in projections])
        q, k, v = (split_heads(y + bias, self.head_dim) for y, bias in zip(projections, biases, strict=True))
        q = self.apply_partial_rope(self.q_norm(q), context)
        k = self.apply_partial_rope(self.k_norm(k), context)
        return self.out(self.attend(x, q, k, v, context))

    def apply_partial_rope(self, x: Tensor, context: Context) -> Tensor:
        # RoPE over a quarter of the head's channels uses every fourth frequency.
        rotated = apply_rotary_embedding(x[..., : self.rotary_dim], context.cos[..., ::4], context.sin[..., ::4])
        return torch.cat([rotated, x[..., self.rotary_dim :]], 3)


class MLP(nn.Module):
    """y = down(gelu(up(norm(x))))"""

    norm_type = nn.LayerNorm

    def __init__(self, config: Config):
        super().__init__()
        self.norm = LayerNorm(config.width)
        self.up = Linear(config.width, 4 * config.width, bias=True)
        self.down = Linear(4 * config.width, config.width, bias=True)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.down(F.gelu(self.up(self.norm(x))))
