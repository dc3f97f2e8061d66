"""Counting a run's parameters and FLOPs, on a model that has no storage.

FLOPs are of the forward and backward pass, with a multiply-add as two. Norms and activations
are not counted.
"""

import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stderr
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import data
import layers
import param
import trainer
from config import AUTO, Config
from data.tokens import get_vocab_size
from extra_layers import deltanet, gla, mamba2, mamba3, pythia
from model import BLOCKS, Block, Model, get_block_letters, get_expand_factors
from ops.rng import fork_rngs, seed_rngs
from roles import find_roles

MATMUL_ROLES = ("hidden", "output", "B", "C", "dt", "router")
IRRELEVANT_SETTINGS: dict = dict(lr=AUTO, seed=0, steps=1, batch_size=1, warmup_steps=0, eval_every=1, out=None)
IRRELEVANT_SETTINGS |= dict(fsdp=AUTO, shard_count=AUTO, micro_batch=AUTO)
MIXERS = (
    layers.Attention,
    pythia.Attention,
    layers.Mamba1,
    mamba2.Mamba2,
    mamba3.Mamba3,
    gla.GatedLinearAttention,
    deltanet.GatedDeltaNet,
)


def build_meta_model(config: Config) -> Model:
    """The model's shapes, with no storage. Configs that differ only in how long they run share it."""
    config = replace(config, tokenizer=data.get_tokenizer_name(config), **IRRELEVANT_SETTINGS)
    config = replace(config, dtype="float32") if config.dtype == "auto" else config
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


def count_bigram_rows(model: Model) -> int:
    return 0 if model.bigram_embedding is None else model.bigram_embedding.num_embeddings


@lru_cache(maxsize=256)
def count_model_size(model: Model) -> int:
    """N in a scaling law: the blocks' matmul weights, with every expert's. No table, and no head."""
    roles = find_roles(model, model.config)
    return sum(x.numel() for name, x in model.named_parameters() if roles[name].name in MATMUL_ROLES)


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
    """Counts the operations that torch's counter misses or overcounts."""

    flops = 0

    def __torch_function__(self, function: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            q, k, v = [*args, *(kwargs.get(name) for name in ("query", "key", "value")[len(args) :])][:3]
            y = q.new_zeros(*q.shape[:-1], v.shape[-1])
            is_causal = kwargs.get("is_causal") or any(x is True for x in args)
            self.flops += (q.numel() + y.numel()) * k.shape[-2] * (1 if is_causal else 2)
            return y
        if function.__name__.endswith("grouped_mm") and args[0].ndim == 2:
            rows, weights = args[:2]
            self.flops += 2 * rows.numel() * weights.shape[-1]
            return rows.new_zeros(len(rows), weights.shape[-1])
        if function is torch.lstm and args[0].is_cpu:  # its weights are the third argument
            self.flops += 2 * len(args[0].flatten(0, -2)) * sum(x.numel() for x in args[2] if x.ndim == 2)
        return function(*args, **kwargs)


def list_block_types(config: Config) -> list[tuple[str, Config]]:
    """For each block, the arguments of `Block`."""
    pairs = zip(get_block_letters(config), get_expand_factors(config), strict=True)
    configs = {x: replace(config, expand=str(x), recompute=False) for x in set(get_expand_factors(config))}
    return [(letter, configs[expand]) for letter, expand in pairs]


def build_one_block_model(letter: str, config: Config, device: str) -> Model:
    """For measurements. On a real device it is initialized."""
    with torch.device("meta" if device == "meta" else "cpu"):
        model = Model(replace(config, arch="F", depth=1, bigram_rows=0), vocab_size=2)
        model.blocks[0] = Block(letter, config)
    wider = replace(config, width=2 * config.width)
    model.build_base_model = partial(build_one_block_model, letter, wider, "meta")  # type: ignore[method-assign]
    if device != "meta":
        param.initialise(model.to(device), config)
    return model


@torch.no_grad()
def measure_block_flops(letter: str, config: Config, device: str) -> float:
    """Per token, forward. torch counts what it executes, except in a layer that has a formula."""
    model = build_one_block_model(letter, config, device)
    model.autocast = nullcontext  # type: ignore[assignment]
    roles = find_roles(model, config)
    counts = []

    def count_kernel(module: nn.Module, *_: Any) -> None:
        counts.append(count_mixing_flops(module, config.seq_len))

    for prefix, layer in model.named_modules():
        is_builtin = any(type(layer).forward is mixer.forward for mixer in MIXERS)
        if re.fullmatch(r"blocks\.0\.stages\.\d+\.\d+", prefix) and (is_builtin or hasattr(layer, "mixing_flops")):
            counts += [2 * x.numel() for name, x in layer.named_parameters(prefix) if roles[name].name in MATMUL_ROLES]
            counts += [count_mixing_flops(module, config.seq_len) for module in layer.modules()]
            layer.forward = lambda x, context: x
        elif isinstance(layer, layers.Mamba1 | layers.Conv) or hasattr(layer, "mixing_flops"):
            layer.register_forward_hook(count_kernel)  # torch sees none of these kernels

    tokens = torch.arange(config.seq_len, device=device)[None] % 2
    with FlopCounterMode(display=False) as counter, FusedOpCounter() as fused_counter:
        model.compute_hidden(tokens)
    return sum(counts) + (counter.get_total_flops() + fused_counter.flops) / config.seq_len


@lru_cache(maxsize=1024)
def count_block_flops(letter: str, config: Config, block_definition: tuple) -> float:
    """`block_definition` only keys the cache."""
    with fork_rngs("cpu"):
        seed_rngs(0, "cpu")
        try:
            return measure_block_flops(letter, config, "meta")
        except Exception:  # such as a layer that reads its tensors' values, and needs a real device
            return measure_block_flops(letter, config, "cpu")


@lru_cache(maxsize=256)
def has_fused_loss(meta_model: Model, device: str = "meta") -> bool:
    with redirect_stderr(io.StringIO()):  # the message is printed when the real model is built
        return trainer.verify_fused_loss(meta_model, device)


def count_sampled_classes(config: Config) -> int:
    """0 if the run trains on the full softmax."""
    model = build_meta_model(config)
    count = trainer.count_sampled_classes(model, config)
    if not count:
        return 0
    head_config = replace(model.config, arch="F", width=64, depth=1, head_dim=64, expand="2")  # checked only once
    return count if has_fused_loss(build_meta_model(head_config)) else 0


def count_token_flops(config: Config) -> int:
    """The backward pass costs twice the forward pass."""
    model = build_meta_model(config)
    flops: float = 2 * config.width * (count_sampled_classes(config) or len(model.head.weight))
    for (letter, block_config), count in Counter(list_block_types(model.config)).items():
        flops += count * count_block_flops(letter, block_config, tuple(map(tuple, BLOCKS[letter])))
    return round(3 * flops)


def count_step_flops(config: Config) -> int:
    return count_token_flops(config) * config.tokens_per_step


def count_run_flops(config: Config) -> int:
    return count_step_flops(config) * config.steps
