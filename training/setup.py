"""Building a model from a config: on the meta device to check and measure it, or initialized for training."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import data
import param
from config import AUTO, Config
from data.tokens import get_vocab_size
from model import Model
from ops.loss import IGNORE_INDEX
from ops.verify import make_input, matches_definition
from optim import Muon, make_optimizers
from support.rng import fork_rngs, seed_rngs
from training import distributed


def build_model(config: Config) -> Model:
    """Uninitialized, and on the CPU, so that a seed gives the same weights on every device. Seeds the generators."""
    seed_rngs(config.seed, config.device)
    with torch.device("cpu"):
        return Model(config, get_vocab_size(data.get_tokenizer_name(config)))


def build_meta_model(config: Config) -> Model:
    """The model's shapes, with no storage. It is cached, and shared by configs that differ in LR or seed."""
    config = replace(config, lr=AUTO, seed=0, out=None, fsdp=AUTO, tokenizer=data.get_tokenizer_name(config))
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


def build_model_and_optimizers(config: Config) -> tuple[Model, list[Optimizer]]:
    """An initialized model and its optimizers, for a resolved config. Seeds the global random number generators."""
    model = build_model(config)
    model.use_fused_loss = verify_fused_loss(model, config.device)
    if config.fsdp:
        from training import sharding  # slow to import

        sharding.initialize_and_shard(model, config)
    else:
        param.initialise(model, config)
        model.to(config.device)
    if distributed.get_rank() > 0:  # each rank needs its own dropout masks
        seed_rngs(config.seed + distributed.get_rank() * 2**20, config.device)
    if config.compile:
        configure_compiler()
        for block in model.blocks:  # blocks of one type share their compiled code, so depth adds no compile time
            block.compile(dynamic=False)
    optimizers = make_optimizers(model, config)
    if distributed.tensor_group is not None and isinstance(optimizers[-1], Muon):
        from training import sharding

        optimizers[-1].map_matrices = sharding.map_on_owners  # type: ignore[method-assign]
    return model, optimizers


def verify_fused_loss(model: Model, device: str) -> bool:
    """Whether the two branches of `Model.compute_loss` agree: they do not if the head or the loss was edited."""
    head_weight = model.head.weight
    vocab_size = len(head_weight)
    was_training = model.training
    was_fused = model.use_fused_loss
    # The first and last ids include every end-of-text token, which an edit might mask.
    targets = torch.arange(-24, 8).view(2, 16) % vocab_size
    targets[1, -1] = IGNORE_INDEX

    def compute_loss(hidden: Tensor, weight: nn.Parameter, use_fused_loss: bool) -> Tensor:
        model.head.weight = weight
        model.use_fused_loss = use_fused_loss
        device_targets = targets.to(hidden.device)
        return torch.stack([model.train(mode).compute_loss(hidden, device_targets) for mode in (True, False)])

    # The real head may be zero, which would hide an edit. In bfloat16 these inputs round to small integers,
    # so the logits are exact.
    with fork_rngs("cpu"):
        seed_rngs(0, "cpu")
        hidden = (2 * make_input(2, 16, 8)).round().clamp(-15, 15) + 1e-6 * make_input(2, 16, 8)
        weight = torch.randint(-2, 3, (vocab_size, 8)).double()
        fused = partial(compute_loss, use_fused_loss=True)
        unfused = partial(compute_loss, use_fused_loss=False)
        dtype = getattr(torch, model.config.dtype)
        is_match = matches_definition("the loss", fused, unfused, (hidden, weight), torch.device(device), dtype)
    model.head.weight = head_weight
    model.use_fused_loss = was_fused
    model.train(was_training)
    return is_match


def configure_compiler() -> None:
    torch._dynamo.config.recompile_limit = 64  # each type and shape of block counts as a recompilation
    torch._dynamo.config.optimize_ddp = False  # keep each block one graph, instead of splitting it at DDP's buckets


@contextmanager
def evaluation_mode(model: Model) -> Iterator[None]:
    """Eval mode without gradients. It consumes none of training's random numbers, and triggers no recompilation."""
    was_training = model.training
    eager = torch.compiler.set_stance("force_eager") if model.config.compile else nullcontext()
    model.eval()
    try:
        with torch.no_grad(), fork_rngs(model.config.device), eager:
            yield
    finally:
        model.train(was_training)
        if hasattr(model, "reshard"):  # FSDP frees the root unit's weights only in a backward pass
            model.reshard()  # type: ignore[operator]
