"""Faults of an edited model that raise no error: it is not causal, it ignores the cache, or it no
longer gives the output that was stored with its weights.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

import param
from config import Config, UserError
from model import Model, get_block_letters, get_expand_factors
from ops.rng import fork_rngs, seed_rngs
from trainer import evaluation_mode
from training.flops import build_meta_model, count_parameters

TOLERANCE = 2e-4  # the largest relative error at one position, in float32
MAX_LENGTH = 256  # of a test sequence
MAX_CHECK_FLOPS = 4e9  # of one forward pass, so a large model gets shorter sequences
VOCAB_SIZE = 256
SHORT_SEQ_LEN = 8  # of the copy that tests the cache beyond the training length


def shrink_config(config: Config) -> Config:
    """The same types of block, in a model that is narrow and shallow."""
    letters = get_block_letters(config)
    depth = min(config.depth, max(2, max(map(letters.index, letters)) + 1))
    expand = str(get_expand_factors(config)[0])
    config = replace(config, arch=letters[:depth], depth=depth, expand=expand, dtype="float32", recompute=False)
    config = replace(config, bigram_rows=0 if config.bigram_rows == 0 else VOCAB_SIZE)
    for width, head_dim in (64, 16), (4 * config.head_dim, config.head_dim):
        if width < config.width:
            with suppress(UserError):
                narrower = replace(config, width=width, head_dim=head_dim)
                build_meta_model(narrower)
                return narrower
    return config


@torch.no_grad()
def add_noise(tensors: Iterable[Tensor]) -> None:
    """An element at or near zero would zero the outputs and gradients that it multiplies."""
    for tensor in tensors:
        tensor.add_(torch.randn_like(tensor), alpha=tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.1)


def build_test_model(config: Config) -> Model:
    """A small model with the blocks of `config`, and no zero weight."""
    config = replace(shrink_config(config), compile=False)
    with fork_rngs("cpu"):
        seed_rngs(0, "cpu")
        model = Model(config, VOCAB_SIZE)
        param.initialise(model, config)
        add_noise(model.parameters())
    return model.to(config.device)


def iterate_layers(model: Model) -> Iterator[tuple[str, nn.Module]]:
    """Each norm and layer of each block, and a description of it."""
    for index, (letter, block) in enumerate(zip(get_block_letters(model.config), model.blocks, strict=True)):
        for name, module in block.named_modules(prefix=f"blocks.{index}"):
            if module is not block and name.count(".") <= 4 and not isinstance(module, nn.ModuleList):
                yield f"{type(module).__name__} in block {letter} ({name})", module


@torch.no_grad()
def record_outputs(model: Model, chunks: list[Tensor], cache: dict | None = None) -> dict[str, Tensor]:
    """Each layer's output in the order of execution, and last the model's. Each is (b, l, d)."""
    outputs: dict[str, list[Tensor]] = {}
    hooks = []
    for name, layer in iterate_layers(model):

        def record_output(module: nn.Module, inputs: tuple, output: Tensor, name: str = name) -> None:
            if isinstance(output, Tensor) and output.ndim == 3:
                outputs.setdefault(name, []).append(output.clone())

        hooks.append(layer.register_forward_hook(record_output))
    try:
        with fork_rngs(model.config.device):
            seed_rngs(0, model.config.device)  # so that dropout is the same in every call
            hidden = [model.compute_hidden(chunk, cache) for chunk in chunks]
    finally:
        for hook in hooks:
            hook.remove()
    shape = torch.cat(hidden, 1).shape[:2]
    merged = {name: torch.cat(x, 1) for name, x in (outputs | {"the model": hidden}).items()}
    return {name: x for name, x in merged.items() if x.shape[:2] == shape}


def measure_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """The error at each position, (b, l), relative to the mean norm."""
    return (actual - expected).norm(dim=2) / expected.norm(dim=2).mean().clamp(min=1e-30)


def make_test_tokens(model: Model, row_count: int, seed: int = 0) -> Tensor:
    max_length_for_flops = int(MAX_CHECK_FLOPS / (2 * row_count * count_parameters(model.blocks)))
    length = min(model.config.seq_len, MAX_LENGTH, max(12, max_length_for_flops))
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(len(model.head.weight), (row_count, length), generator=generator).to(model.config.device)


def find_noncausal_layer(model: Model) -> str | None:
    """The first layer whose output, in training mode, changes when only later tokens do."""
    tokens = make_test_tokens(model, 3)
    length = tokens.shape[1]
    # An odd length ends inside any chunk.
    prefix_lengths = torch.tensor([1, length // 2 | 1, length - 1], device=tokens.device)
    is_prefix = torch.arange(length, device=tokens.device) < prefix_lengths[:, None]
    if not is_prefix.any():
        return None
    other_tokens = torch.where(is_prefix, tokens, (tokens + 1) % len(model.head.weight))
    expected = record_outputs(model, [tokens])
    actual = record_outputs(model, [other_tokens])
    repeated = None
    for name in expected:
        error = measure_errors(actual[name], expected[name])[is_prefix].max()
        if error > TOLERANCE:  # a layer with a counter or a generator always differs
            repeated = repeated or record_outputs(model, [tokens])
            if error > 10 * measure_errors(repeated[name], expected[name]).max():
                return name
    return None


def require_causal_model(config: Config) -> None:
    if layer := find_noncausal_layer(build_test_model(config)):
        raise UserError(
            f"{layer} is not causal: its output at a position depends on later tokens, so the model could read the "
            "token that it predicts. Pad convs on the left only, mask attention, and never normalize over the length"
        )


@contextmanager
def use_float32(model: Model) -> Iterator[None]:
    config = model.config
    model.config = replace(config, dtype="float32")
    try:
        yield
    finally:
        model.config = config


def find_inconsistent_cache(model: Model) -> str | None:
    """The first layer whose output with `context.cache` differs from the full pass's."""
    if layer := compare_cached_outputs(model, make_test_tokens(model, 1)):
        return layer
    with suppress(Exception):  # a layer that needs its training length cannot exceed it anyway
        small_model = build_test_model(replace(model.config, seq_len=SHORT_SEQ_LEN))
        tokens = torch.arange(3 * SHORT_SEQ_LEN, device=model.config.device)[None]
        return compare_cached_outputs(small_model, tokens)
    return None


def compare_cached_outputs(model: Model, tokens: Tensor) -> str | None:
    length = tokens.shape[1]
    boundaries = sorted({1, length - 5, length - 4, length - 3} & set(range(1, length)))
    with evaluation_mode(model), use_float32(model):
        expected = record_outputs(model, [tokens])
        try:
            actual = record_outputs(model, list(tokens.tensor_split(boundaries, 1)), {})
        except Exception as error:
            return f"the layer that raises {error!r} with a cache"
    errors = {x: measure_errors(actual[x], expected[x]).max() for x in expected if x in actual}
    if errors["the model"] <= TOLERANCE:
        return None
    return next(name for name, error in errors.items() if not error <= TOLERANCE)


def compute_reference_logits(model: Model, tokens: Tensor) -> Tensor:
    """What is stored with a model's weights: the first 32 logits at each position."""
    device = model.head.weight.device
    with evaluation_mode(model), use_float32(model), torch.autocast(device.type, enabled=False):
        seed_rngs(0, device.type)
        hidden = model.compute_hidden(tokens.to(device))
        return model.compute_logits(hidden)[..., :32].to("cpu", copy=True)
