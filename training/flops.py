"""Counting a run's parameters and FLOPs, on a model that has no storage.

FLOPs are of the forward and backward pass, with a multiply-add as two. Norms and activations
are not counted.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import data
import layers
import param
from config import AUTO, LAYER_SETTINGS, Config
from data.tokens import get_vocab_size
from extra_layers import deltanet, gla, mamba2, mamba3
from model import BLOCKS, Model, get_block_letters, get_expand_factors
from ops.rng import fork_rngs, seed_rngs
from roles import find_roles

MATMUL_ROLES = ("hidden", "output", "B", "C", "dt", "router")
MIXERS = (
    layers.Attention,
    layers.Conv,
    layers.Mamba1,
    mamba2.Mamba2,
    mamba3.Mamba3,
    gla.GatedLinearAttention,
    deltanet.GatedDeltaNet,
)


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
    """The weights of matmuls: the head's and every expert's, but not the lookup tables'."""
    roles = find_roles(model, model.config)
    tensors = [x for name, x in model.named_parameters() if roles[name].name in MATMUL_ROLES]
    return sum(tensor.numel() for tensor in tensors) + model.head.weight.numel()


def count_mixing_flops(layer: nn.Module, seq_len: int) -> int:
    """Forward FLOPs per token, apart from weight matrices. Your layer can set `mixing_flops`."""
    if hasattr(layer, "mixing_flops"):
        return int(layer.mixing_flops)  # type: ignore[arg-type]
    if isinstance(layer, layers.Attention):  # q·k and Σ v, over the mean number of keys
        window = min(layer.window, seq_len)
        return round(4 * window * (1 - window / (2 * seq_len)) * layer.q.out_features)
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


class FusedOpCounter(TorchFunctionMode):
    """Counts two operations that torch's counter gets wrong, and replaces their results by zeros."""

    flops = 0

    def __torch_function__(self, function: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            q, k, v = args[:3]
            y = q.new_zeros(*q.shape[:-1], v.shape[-1])
            is_causal = (kwargs or {}).get("is_causal") or any(x is True for x in args)
            self.flops += (q.numel() + y.numel()) * k.shape[-2] * (1 if is_causal else 2)
            return y
        if function.__name__.endswith("grouped_mm") and args[0].ndim == 2:
            rows, weights = args[:2]
            self.flops += 2 * rows.numel() * weights.shape[-1]
            return rows.new_zeros(len(rows), weights.shape[-1])
        return function(*args, **kwargs or {})


def measure_block_flops(config: Config, device: str) -> float:
    """Per token, in the forward pass of a model of one block.

    torch counts what it executes, except in the layers that have a formula above.
    """
    with fork_rngs("cpu"), torch.device(device), torch.no_grad():
        seed_rngs(0, "cpu")
        model = Model(config, vocab_size=2)
        model.autocast = nullcontext  # type: ignore[assignment]
        if device != "meta":
            param.initialise(model, config)
        roles = find_roles(model, config)
        flops = 0
        for prefix, layer in model.named_modules():
            has_formula = isinstance(layer, MIXERS) or hasattr(layer, "mixing_flops")
            if has_formula and "forward" not in vars(layer):
                for name, tensor in layer.named_parameters(prefix):
                    flops += 2 * tensor.numel() * (name in roles and roles[name].name in MATMUL_ROLES)
                for module in layer.modules():
                    flops += count_mixing_flops(module, config.seq_len)
                    module.forward = lambda x, *args, **kwargs: x
        with FlopCounterMode(display=False) as counter, FusedOpCounter() as fused_counter:
            model.compute_hidden(torch.arange(config.seq_len)[None] % 2)
    return flops + (counter.get_total_flops() + fused_counter.flops) / config.seq_len


@lru_cache(maxsize=1024)
def count_block_flops(config: Config, block_definition: tuple) -> float:
    """`block_definition` only keys the cache."""
    try:
        return measure_block_flops(config, "meta")
    except RuntimeError:  # a layer that reads its tensors' values needs a real device
        return measure_block_flops(config, "cpu")


def count_token_flops(config: Config) -> int:
    """The backward pass costs twice the forward pass."""
    flops: float = 2 * config.width * get_vocab_size(data.get_tokenizer_name(config))  # the head
    settings = {name: getattr(config, name) for name in (*LAYER_SETTINGS, "width", "seq_len")}
    block_types = Counter(zip(get_block_letters(config), get_expand_factors(config), strict=True))
    for (letter, expand), count in block_types.items():
        settings |= dict(arch=letter, depth=1, expand=str(expand), bigram_rows=0)
        flops += count * count_block_flops(Config(**settings), tuple(map(tuple, BLOCKS[letter])))
    return round(3 * flops)


def count_step_flops(config: Config) -> int:
    return count_token_flops(config) * config.tokens_per_step


def count_run_flops(config: Config) -> int:
    return count_step_flops(config) * config.steps
