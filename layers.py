"""The layers of the T, M, H and F blocks: attention, MLPs and Mamba. extra_layers/ has the rest.

Every layer maps (b, l, d) to (b, l, d). The letters in the shapes are:

    b  sequences in the batch        N_u  the inner width of the state-space model (SSM), expand × d
    l  tokens in a sequence          N_x  the size of each channel's state
    d  the model's width             r    the rank of the projection to Δ

Weights are float32, and torch.autocast sets the matmuls' dtype. Matrices are created uninitialized:
param.py initializes them by the roles that roles.py infers, so a new layer needs no change there.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config, UserError
from ops.attention import apply_rotary_embedding, causal_attention
from ops.conv import causal_conv1d, plain_conv
from ops.layout import upcast_to_float32
from ops.scan import plain_scan, selective_scan

RESERVED_NAMES = "step loss lr grad_norm tokens seconds tokens_per_s mfu val_loss sampled_classes forecast".split()


class Recorder:
    """The extra losses and the metrics of one forward pass in training, as (name, scalar) pairs."""

    def __init__(self) -> None:
        self.losses: list[tuple[str, Tensor]] = []
        self.metrics: list[tuple[str, Tensor]] = []

    def take_from(self, other: "Recorder") -> None:
        self.losses += other.losses
        self.metrics += other.metrics
        other.losses = []
        other.metrics = []

    def sum_losses(self) -> Any:
        return sum(loss for _, loss in self.losses)

    def summarize(self) -> dict[str, Tensor]:
        """By name: the sum of the layers' losses, or the mean of their metrics."""
        summary = {}
        for pairs, reduce in (self.losses, torch.sum), (self.metrics, torch.mean):
            for name in dict(pairs):
                if name in summary or name in RESERVED_NAMES:
                    raise UserError(f"the log already has a value named {name!r}: choose another")
                summary[name] = reduce(torch.stack([x.detach() for key, x in pairs if key == name]))
        return summary


class Context(NamedTuple):
    """The arguments that every layer receives besides its input."""

    cos: Any = None  # of RoPE's angles at these positions: (l, 1, 2, head_dim / 2)
    sin: Any = None
    attention_scale: float = 1.0
    cache: dict | None = None  # None in training. In generation: layer → its state so far
    values: Tensor | None = None  # the tokens' value embeddings: (b, l, d)
    recorder: Recorder | None = None  # None outside training
    sample: tuple = ()  # for the loss alone: the classes of a sampled softmax, and their biases

    def add_loss(self, name: str, loss: Tensor) -> None:
        """Add a mean over the micro-batch to the training objective, and log it as `name`."""
        if self.recorder is not None:
            self.recorder.losses.append((name, to_scalar(name, loss)))

    def log(self, name: str, value: Tensor) -> None:
        """Log a scalar, averaged over the layers, the micro-batches and the ranks."""
        if self.recorder is not None:
            self.recorder.metrics.append((name, to_scalar(name, value).detach()))


def to_scalar(name: str, value: Tensor) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise UserError(f"the value of {name!r} must be a tensor with one element")
    return upcast_to_float32(value).reshape(())


class Linear(nn.Linear):
    """nn.Linear with no bias by default, and with the weight left for param.py to initialize."""

    def __init__(self, in_features: int, out_features: int, bias: bool = False):
        super().__init__(in_features, out_features, bias)

    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class RMSNorm(nn.Module):
    """y = weight · x / √(mean(x²) + ε), computed in float32."""

    def __init__(self, size: int):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        y = F.rms_norm(upcast_to_float32(x), self.weight.shape, upcast_to_float32(self.weight), eps=1e-5)
        return y.to(x.dtype)


class Attention(nn.Module):
    """y = out(softmax(q kᵀ · scale) v), where a token attends only to itself and to earlier tokens.

    RoPE rotates q and k by an angle proportional to the position, so q·k depends on the distance
    between tokens. Several query heads may share one key and value head. Beyond the training
    length, attention is a sliding window.
    """

    def __init__(self, config: Config, kv_ratio: int = 1, rope: bool = True):
        super().__init__()
        d = config.width
        self.head_dim = config.head_dim
        self.window = config.seq_len
        self.rope = rope
        heads = divide_exactly(d, self.head_dim, "--head-dim must divide --width")
        kv_heads = divide_exactly(heads, config.kv_ratio or kv_ratio, "--kv-ratio must divide the number of heads")
        if rope:
            divide_exactly(self.head_dim, 2, "RoPE needs an even --head-dim")

        self.q = Linear(d, d)
        self.k = Linear(d, kv_heads * self.head_dim)
        self.v = Linear(d, kv_heads * self.head_dim)
        self.out = Linear(d, d)
        # --qk-norm makes the attention scores independent of the scale of the q and k weights.
        self.q_norm = RMSNorm(self.head_dim) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(self.head_dim) if config.qk_norm else nn.Identity()
        # --key-shift lets a query match the token *before* a value, so one layer can learn to copy.
        self.key_shift = nn.Parameter(torch.full((kv_heads, 1), 0.5)) if config.key_shift else None
        # --attention-gate lets a head output nothing, although its attention weights sum to 1.
        self.gate = Linear(d, heads) if config.attention_gate else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q = self.q_norm(split_heads(self.q(x), self.head_dim))  # (b, l, heads, head_dim)
        k = self.k_norm(split_heads(self.k(x), self.head_dim))  # (b, l, kv_heads, head_dim)
        v = split_heads(self.v(x), self.head_dim)
        if self.rope:
            q = apply_rotary_embedding(q, context.cos, context.sin)
            k = apply_rotary_embedding(k, context.cos, context.sin)
        return self.out(self.attend(x, q, k, v, context))

    def attend(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        if context.values is not None:
            v = v + split_heads(context.values, self.head_dim)[:, :, : v.shape[2]]
        if context.cache is not None:  # prepend the cached keys and values
            if self in context.cache:
                past_k, past_v = context.cache[self]
                k = torch.cat([past_k, k], 1)
                v = torch.cat([past_v, v], 1)
            context.cache[self] = k[:, -self.window :], v[:, -self.window :]
        if self.key_shift is not None:
            k = torch.lerp(k, shift_right(k), self.key_shift.to(k.dtype))
        y = causal_attention(q, k, v, context.attention_scale, self.window)
        if self.gate is not None:
            y = y * (2 * self.gate(x).sigmoid())[..., None]
        return y.flatten(2)  # concatenate the heads: (b, l, d)


class SwiGLU(nn.Module):
    """The MLP: y = down(silu(gate(x)) · up(x)), applied to each token independently."""

    def __init__(self, config: Config, hidden_size: int | None = None):
        super().__init__()
        d = config.width
        hidden_size = hidden_size or round(2.75 * d)  # gives the hybrid study's parameter counts
        self.gate = Linear(d, hidden_size)
        self.up = Linear(d, hidden_size)
        self.down = Linear(hidden_size, d)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class SquaredReLU(nn.Module):
    """y = down(relu(up(x))²)"""

    def __init__(self, config: Config):
        super().__init__()
        self.up = Linear(config.width, 4 * config.width)
        self.down = Linear(4 * config.width, config.width)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.down(F.relu(self.up(x)).square())


class Conv(nn.Module):
    """A causal depthwise conv: y[t] = silu(bias + Σ_k taps[k] · x[t - 3 + k]) for each channel."""

    roles = {"taps": "small"}  # not a matrix: no channel reads another

    def __init__(self, channels: int, bias: bool = True):
        super().__init__()
        self.taps = nn.Parameter(torch.empty(channels, 4).uniform_(-0.5, 0.5))  # as in nn.Conv1d
        # A random bias would put the gradient norms 10% off the hybrid study's Table 32.
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        bias = self.taps.new_zeros(len(self.taps)) if self.bias is None else self.bias
        if context.cache is None:
            return causal_conv1d(x, self.taps, bias)
        y, context.cache[self] = plain_conv(x, self.taps, bias, context.cache.get(self))
        return y


class Mamba1(nn.Module):
    """A selective SSM. Its state has a fixed size, whereas attention's KV cache grows per token.

    Each of the N_u channels has a state h of size N_x. For each token, with u the channel's input:

        h ← exp(Δ·A)·h + Δ·B·u        decay the state, and add the input
        y = (C·h + D·u) · silu(z)     project the state, add a skip connection, and gate

    A < 0 holds the decay rates. "Selective" means that Δ, B and C are functions of the token. A
    large step size Δ replaces the state with this token's input, and a small Δ leaves the state
    unchanged.
    """

    def __init__(self, config: Config):
        super().__init__()
        d = config.width
        N_u, N_x = get_ssm_sizes(config)
        r = math.ceil(d / 16)
        self.zoh = config.zoh

        self.in_x = Linear(d, N_u)
        self.in_z = Linear(d, N_u)
        self.conv = Conv(N_u)
        # Δ = softplus(dt_up(dt_down(u)) + dt_bias)
        self.dt_down = Linear(N_u, r)
        self.dt_up = Linear(r, N_u)
        self.dt_bias = init_dt_bias(N_u)
        self.B = Linear(N_u, N_x)
        self.C = Linear(N_u, N_x)
        # A = -exp(A_log) is always negative. It starts at -1, -2, …, -N_x: a range of timescales.
        self.A_log = nn.Parameter(torch.arange(1.0, N_x + 1).log().repeat(N_u, 1))
        self.D = nn.Parameter(torch.ones(N_u))
        self.out = Linear(N_u, d)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        u = self.conv(self.in_x(x), context)  # (b, l, N_u)
        dt = self.dt_up(self.dt_down(u))  # (b, l, N_u)
        A = -upcast_to_float32(self.A_log).exp()  # (N_u, N_x)
        B = self.B(u)  # (b, l, N_x)
        C = self.C(u)  # (b, l, N_x)
        z = self.in_z(x)  # (b, l, N_u)
        inputs = u, dt, A, B, C, self.D, z, self.dt_bias, self.zoh
        if context.cache is None:
            y = selective_scan(*inputs)
        else:
            y, context.cache[self] = plain_scan(*inputs, h=context.cache.get(self))
        return self.out(y)


def get_ssm_sizes(config: Config) -> tuple[int, int]:
    """N_u and N_x."""
    N_u = int(config.expand) * config.width
    if not config.grow_state:
        return N_u, config.state_size
    N_x = divide_exactly(N_u, 16, "--grow-state needs an SSM width that 16 divides")
    if N_x > 256:
        raise UserError(f"--grow-state gives a state size of {N_x} at this width; the limit is 256")
    return N_u, N_x


def init_dt_bias(size: int) -> nn.Parameter:
    """A bias for which the initial Δ is log-uniform in [0.001, 0.1]."""
    delta = torch.empty(size).uniform_(math.log(0.001), math.log(0.1)).exp()
    return nn.Parameter(delta.expm1().log())  # the inverse of softplus


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """(b, l, heads × head_dim) to (b, l, heads, head_dim)."""
    return x.unflatten(2, (-1, head_dim))


def shift_right(x: Tensor) -> Tensor:
    """Each position gets the previous position's value, and the first gets zero. x is (b, l, …)."""
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)


def divide_exactly(dividend: int, divisor: int, message: str) -> int:
    if dividend % divisor:
        raise UserError(f"{message}: {dividend} is not a multiple of {divisor}")
    return dividend // divisor
