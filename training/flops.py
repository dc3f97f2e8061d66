"""Counting a run's parameters and FLOPs, on a model that has no storage.

FLOPs are of the forward and backward pass, with a multiply-add as two. Norms and activations
are not counted.
"""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import nn

import data
import layers
import param
from config import AUTO, Config
from data.tokens import get_vocab_size
from extra_layers import deltanet, gla, mamba2, mamba3
from model import Model
from ops.rng import fork_rngs
from roles import find_roles

MATMUL_ROLES = ("hidden", "output", "B", "C", "dt")


def build_meta_model(config: Config) -> Model:
    """The model's shapes, with no storage. Configs that differ in LR or seed share it."""
    config = replace(
        config, lr=AUTO, seed=0, out=None, fsdp=AUTO, shard_count=AUTO, tokenizer=data.get_tokenizer_name(config)
    )
    return build_cached_meta_model(config, get_vocab_size(config.tokenizer))


@lru_cache(maxsize=256)
def build_cached_meta_model(config: Config, vocab_size: int) -> Model:
    with fork_rngs("cpu"), torch.device("meta"):
        model = Model(config, vocab_size)
    param.rules(model, config)  # raises if the scheme does not apply to the model
    return model


def count_parameters(model: nn.Module) -> int:
    return sum(tensor.numel() for tensor in model.parameters())


def count_extra_embeddings(model: Model) -> int:
    return sum(count_parameters(x) for x in (model.value_embedding, model.bigram_embedding) if x is not None)


def count_matmul_weights(model: Model) -> int:
    """The weights that multiply every token: the head's, but not the lookup tables'."""
    roles = find_roles(model, model.config)
    tensors = [x for name, x in model.named_parameters() if roles[name].name in MATMUL_ROLES]
    return sum(tensor.numel() for tensor in tensors) + model.head.weight.numel()


def count_mixing_flops(layer: nn.Module, seq_len: int) -> int:
    """Forward FLOPs per token, apart from weight matrices. Your layer can set `mixing_flops`."""
    if hasattr(layer, "mixing_flops"):
        return int(layer.mixing_flops)  # type: ignore[arg-type]
    if isinstance(layer, layers.Attention):  # q·k and Σ v, over seq_len / 2 keys on average
        return 2 * seq_len * layer.q.out_features
    if isinstance(layer, layers.Conv):
        return 2 * layer.taps.numel()

    # Per element of a recurrence's state: 1 operation to decay it, 2 to update it, 2 to read it.
    if isinstance(layer, layers.Mamba1):  # and 2 for each element's own decay, exp(Δ·A)
        return 7 * layer.A_log.numel()
    if isinstance(layer, mamba2.Mamba2 | mamba3.Mamba3):
        return 5 * layer.in_x.out_features * layer.B.out_features
    if isinstance(layer, gla.GatedLinearAttention):
        return 5 * layer.v.out_features * layer.key_dim
    if isinstance(layer, deltanet.GatedDeltaNet):  # and 2 to retrieve the value that it replaces
        return 7 * layer.v.out_features * layer.head_dim
    return 0


def count_token_flops(config: Config) -> int:
    """The backward pass costs twice the forward pass."""
    model = build_meta_model(replace(config, steps=1, batch_size=1))  # cached for any length
    mixing_flops = sum(count_mixing_flops(layer, config.seq_len) for layer in model.modules())
    return 3 * (2 * count_matmul_weights(model) + mixing_flops)


def count_step_flops(config: Config) -> int:
    return count_token_flops(config) * config.tokens_per_step


def count_run_flops(config: Config) -> int:
    return count_step_flops(config) * config.steps
