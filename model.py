"""The language model: an embedding, a stack of blocks, a norm, and a head that outputs logits.

--arch is a pattern of letters, repeated to the depth. `BLOCKS` defines each letter.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import layers
import param
from config import Config, UserError
from extra_layers import deltanet, gla, mamba2, mamba3, moe, pythia
from layers import Recorder
from ops.attention import compute_rope_angles
from ops.layout import upcast_to_float32
from ops.loss import linear_cross_entropy
from ops.rng import call_with_recompute, fork_rngs


def build_mamba(config: Config) -> nn.Module:
    versions = {1: layers.Mamba1, 2: mamba2.Mamba2, 3: mamba3.Mamba3}
    return versions[config.mamba](config)


def build_nope_attention(config: Config) -> nn.Module:
    """Nemotron-H's attention has no positional encoding: its Mamba layers encode the order."""
    return layers.Attention(config, kv_ratio=4, rope=False)


# A block is a list of stages, and a stage is  x ← x + Σ layer(norm(x))  over its layers.
# So T is attention and then an MLP, and H runs attention and Mamba in parallel before its MLP.
# A new block needs only this file: define its layer above, and give it a letter here.
BLOCKS: dict[str, list[list[Callable[[Config], nn.Module]]]] = {
    "T": [[layers.Attention], [layers.SwiGLU]],
    "M": [[build_mamba]],
    "H": [[layers.Attention, build_mamba], [layers.SwiGLU]],
    "N": [[mamba2.Mamba2]],
    "F": [[layers.SquaredReLU]],
    "A": [[build_nope_attention]],
    "G": [[gla.GatedLinearAttention]],
    "D": [[deltanet.GatedDeltaNet], [layers.SwiGLU]],
    "P": [[pythia.Attention, pythia.MLP]],
    "E": [[layers.Attention], [moe.MoE]],
}
NO_CONTEXT = layers.Context()


class Block(nn.Module):
    def __init__(self, letter: str, config: Config):
        super().__init__()
        self.norms = nn.ModuleList()
        self.stages = nn.ModuleList()
        for stage in BLOCKS[letter]:
            self.stages.append(nn.ModuleList(build_layer(config) for build_layer in stage))
            has_own_norm = hasattr(self.stages[-1].get_submodule("0"), "norm_type")  # as in Pythia
            self.norms.append(nn.Identity() if has_own_norm else layers.RMSNorm(config.width))

    def forward(self, x: Tensor, context: layers.Context) -> Tensor:
        for norm, stage in zip(self.norms, self.stages, strict=True):
            normalized = to_autocast_dtype(norm(x))  # the residual stream x stays in float32
            for layer in stage.children():
                x = x + layer(normalized, context)
        return x


class Model(nn.Module):
    """Its matrices are uninitialized until `param.initialise` applies a scheme."""

    def __init__(self, config: Config, vocab_size: int):
        super().__init__()
        d = config.width
        letters = get_block_letters(config)
        self.config = config
        self.attention_scale = param.attention_scale(config)
        self.logit_scale = param.logit_scale(config)
        self.use_fused_loss = False  # trainer.py sets it, after comparing the two forms of the loss

        self.embedding = build_embedding(vocab_size, d)
        self.blocks = nn.ModuleList()
        for letter, expand in zip(letters, get_expand_factors(config), strict=True):
            self.blocks.append(Block(letter, replace(config, expand=str(expand))))
        last_layer = self.blocks[-1].stages[-1][-1]  # type: ignore[index]
        self.norm = getattr(last_layer, "norm_type", layers.RMSNorm)(d)
        self.head = layers.Linear(d, vocab_size)
        if config.tie:
            self.head.weight = self.embedding.weight

        # Two more tables, for the fast recipe. A lookup adds parameters, but no FLOPs.
        has_attention = any(isinstance(x, layers.Attention) for x in self.blocks.modules())
        self.value_embedding = build_embedding(vocab_size, d) if config.value_embedding and has_attention else None
        default_rows = 2**14 if vocab_size < 1024 else 2**16  # bytes form few distinct pairs
        bigram_rows = default_rows if config.bigram_rows is None else config.bigram_rows
        self.bigram_embedding = build_embedding(bigram_rows, d) if bigram_rows else None

    def forward(self, tokens: Tensor, targets: Tensor, recorder: Recorder | None = None, sample: tuple = ()) -> Tensor:
        """The mean cross-entropy of `targets`, the next tokens. Both tensors are (b, l).

        `recorder` collects what is passed to `context.add_loss` and `context.log`.
        """
        hidden = self.run_blocks(self.embedding(tokens), tokens, recorder=recorder)
        return self.compute_loss(hidden, targets, layers.Context(recorder=recorder, sample=sample))

    def logits(self, tokens: Tensor, cache: dict | None = None) -> Tensor:
        """(b, l) to (b, l, vocab_size). To continue a sequence, pass the same `cache`, first {}."""
        return self.compute_logits(self.compute_hidden(tokens, cache))

    def compute_hidden(self, tokens: Tensor, cache: dict | None = None) -> Tensor:
        """The head's input: (b, l, d)."""
        return self.run_blocks(self.embedding(tokens), tokens, cache)

    def run_blocks(
        self, x: Tensor, tokens: Tensor, cache: dict | None = None, recorder: Recorder | None = None
    ) -> Tensor:
        """From the embeddings to the head's input. Every layer adds to x, the residual stream."""
        length = x.shape[1]
        start = 0
        if cache is not None:
            start = cache.get("position", 0)
            cache["position"] = start + length
        positions = torch.arange(
            start, start + length, device=x.device, dtype=torch.promote_types(x.dtype, torch.float)
        )
        angles = compute_rope_angles(positions, self.config.head_dim)
        if self.bigram_embedding is not None:
            x = x + self.bigram_embedding(hash_bigrams(tokens, cache) % self.bigram_embedding.num_embeddings)

        recompute = self.config.recompute and torch.is_grad_enabled()
        with self.autocast():
            values = None if self.value_embedding is None else to_autocast_dtype(self.value_embedding(tokens))
            context = layers.Context(angles.cos(), angles.sin(), self.attention_scale, cache, values)
            for block in self.blocks:
                # A block always gets an empty recorder, so that its compiled code can be reused.
                context = context._replace(recorder=Recorder() if recorder else None)
                x = call_with_recompute(block, x, context) if recompute else block(x, context)
                if recorder and context.recorder:
                    recorder.take_from(context.recorder)
            x = to_autocast_dtype(self.norm(x))
        return x * self.logit_scale if self.config.tie else x

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Training, sampling and evaluation all apply the head through this method."""
        with self.autocast():
            return self.head(hidden)

    def compute_loss(self, hidden: Tensor, targets: Tensor, context: layers.Context = NO_CONTEXT) -> Tensor:
        """The cross-entropy. Pass any other term of the logits, such as a z-loss, to `add_loss`."""
        if self.use_fused_loss:  # equals the two lines below, without materializing all the logits
            return linear_cross_entropy(hidden, self.head.weight, targets, context.sample)
        logits = upcast_to_float32(self.compute_logits(hidden))
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten())

    def build_base_model(self) -> "Model":
        """The same model at twice the width, without storage. It shows roles.py which sizes grow."""
        config = replace(self.config, width=2 * self.config.width, grow_state=False)
        with fork_rngs("cpu"), torch.device("meta"):
            return Model(config, len(self.head.weight))

    def autocast(self) -> torch.autocast:
        enabled = self.config.dtype == "bfloat16"
        return torch.autocast(self.head.weight.device.type, torch.bfloat16, enabled, cache_enabled=False)


def build_embedding(row_count: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.empty(row_count, width), freeze=False)


def hash_bigrams(tokens: Tensor, cache: dict | None) -> Tensor:
    """A pseudorandom integer for each pair of a token and the previous token."""
    previous = layers.shift_right(tokens)
    if cache is not None:
        previous[:, 0] = cache.get("last_token", 0)
        cache["last_token"] = tokens[:, -1].clone()  # the caller may reuse its tensor
    return (tokens.long() * 1_000_003 + previous) * 48_271 % (2**31 - 1)


def to_autocast_dtype(x: Tensor) -> Tensor:
    """Cast once here. Otherwise autocast would cast x again for each projection."""
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def get_block_letters(config: Config) -> str:
    """One letter for each block: MH at depth 5 is MHMHM."""
    depth = config.depth
    if config.arch == "nemotron-h":  # N and F alternate, and attention replaces the N in the middle
        if depth < 4 or depth % 2:
            raise UserError(f"--arch nemotron-h needs an even --depth of at least 4, not {depth}")
        pairs = ["NF"] * (depth // 2)
        pairs[depth // 4] = "AF"
        return "".join(pairs)

    pattern = "MMMMMMMT" if config.arch == "jamba" else config.arch
    for letter in pattern:
        if letter not in BLOCKS:
            letters = " ".join(BLOCKS)
            raise UserError(f"--arch {pattern}: unknown block letter {letter!r}; use {letters}, jamba or nemotron-h")
    if depth < len(pattern):
        raise UserError(f"--depth {depth} is shorter than the pattern {pattern}, so some blocks would be missing")
    return (pattern * depth)[:depth]


def get_expand_factors(config: Config) -> list[int]:
    """Each block's N_u / d. `tapering` is 1, 2, 4 by thirds of the depth; `reverse` 4, 2, 1."""
    depth = config.depth
    if config.expand in ("tapering", "reverse"):
        thirds = [int(3 * (block + 0.5) / depth) for block in range(depth)]
        increasing = [2**third for third in thirds]
        return increasing if config.expand == "tapering" else increasing[::-1]

    pattern = [1, 4] if config.expand == "alternating" else [int(x) for x in config.expand.split(",")]
    if depth < len(pattern):
        raise UserError(f"--depth {depth} is shorter than the pattern --expand {config.expand}")
    return (pattern * depth)[:depth]
