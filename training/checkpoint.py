"""Saving and loading checkpoints: the weights, the optimizer state, the RNG states and a reference output."""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from config import UserError
from model import Model
from support.formats import FORMAT
from support.identity import config_from_record
from support.rng import fork_rngs, get_rng_state, seed_rngs, set_rng_state
from training import distributed
from training.checkpoint_files import load_tensor, read_checkpoint, write_checkpoint
from training.device import select_device, select_dtype
from training.metrics import Metrics
from training.model_checks import use_float32
from training.run import Run
from training.run_directory import BRANCH_NAME, CHECKPOINT_NAME, read_result, read_trained_record
from training.setup import build_model, evaluation_mode, verify_fused_loss

REFERENCE_LENGTH = 128  # tokens


def save_if_due(run: Run, model: Model, optimizers: list[Optimizer], metrics: Metrics) -> None:
    if metrics.step == metrics.branch_step and run.keep_checkpoint:
        save_checkpoint(run.directory / BRANCH_NAME, model, optimizers, metrics)
    if metrics.is_save_due:
        save_checkpoint(run.directory / CHECKPOINT_NAME, model, optimizers, metrics)
        metrics.last_save_time = time.perf_counter()


def save_final(run: Run, model: Model, optimizers: list[Optimizer], metrics: Metrics) -> None:
    """--extend needs the optimizer state only once: in the branch checkpoint, if there is one."""
    if run.keep_checkpoint:
        has_branch = (run.directory / BRANCH_NAME).exists()
        save_checkpoint(run.directory / CHECKPOINT_NAME, model, [] if has_branch else optimizers, metrics)


def save_checkpoint(path: Path, model: Model, optimizers: list[Optimizer], metrics: Metrics) -> None:
    """Every rank must call this, and returns when rank 0 has written the file."""
    rng_states = distributed.all_gather_objects(get_rng_state(model.config.device))
    names: dict = {tensor: name for name, tensor in model.named_parameters()}
    tokens = torch.arange(min(model.config.seq_len, REFERENCE_LENGTH))[None] ** 3 % len(model.head.weight)
    checkpoint = {
        "format": FORMAT,
        "model": model.state_dict(),
        "optimizer": {names[x]: state for optimizer in optimizers for x, state in optimizer.state.items()},
        "rng": rng_states,
        "reference": {"tokens": tokens, "logits": compute_reference_logits(model, tokens)},
    }
    write_checkpoint(path, checkpoint | metrics.state_dict(), model.config.shard_count)


def compute_reference_logits(model: Model, tokens: Tensor) -> Tensor:
    """The first 32 logits at each position, in eval mode and in float32."""
    if model.config.fsdp:  # FSDP may gather the weights in bfloat16
        from training import sharding

        with fork_rngs(model.config.device):
            copy = build_model(replace(model.config, compile=False))
        sharding.link_weights(copy, model)
        model = copy
    with evaluation_mode(model), use_float32(model):
        seed_rngs(0, model.config.device)
        return model.logits(tokens.to(model.config.device))[..., :32].to("cpu", copy=True)


def load_weights(path: Path, checkpoint: dict, model: Model, assign: bool = False) -> None:
    """With `assign`, the model takes the checkpoint's tensors instead of copying them."""
    weights = dict(checkpoint["model"])
    for name, tensor in model.state_dict().items():
        if name in weights and (weights[name] is None or distributed.is_sharded(tensor)):
            weights[name] = load_tensor(checkpoint, name, weights[name], tensor)
    try:
        model.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        reason = " ".join(str(error).split(":", 1)[1].split())[:160]
        raise UserError(f"the state_dict in {path} does not match the model: {reason}") from None


def load_optimizer_state(checkpoint: dict, model: Model, optimizers: list[Optimizer]) -> None:
    names = {tensor: name for name, tensor in model.named_parameters()}
    for optimizer in optimizers:
        for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
            for key, stored in checkpoint["optimizer"].get(names[tensor], {}).items():
                state = load_tensor(checkpoint, f"{names[tensor]}/{key}", stored, tensor)
                optimizer.state[tensor][key] = state.clone()  # so that the file can be closed


def check_reference_output(path: Path, checkpoint: dict, model: Model) -> None:
    """Raise if the current code gives these weights another output than the code that trained them."""
    if "reference" not in checkpoint or model.config.allow_code_change:
        return
    expected = checkpoint["reference"]["logits"]
    actual = compute_reference_logits(model, checkpoint["reference"]["tokens"])
    if not (actual - expected).norm() <= 1e-3 * expected.norm():
        raise UserError(
            f"the code has changed: the weights in {path} no longer give their stored output (relative error "
            f"{(actual - expected).norm() / expected.norm():.2g}). Undo the edit, or add --allow-code-change"
        )


def restore_run(run: Run, model: Model, optimizers: list[Optimizer]) -> dict:
    """Load the run's own checkpoint, or else its origin's. Returns the state for `Metrics`."""
    path = run.directory / CHECKPOINT_NAME
    if run.config.fsdp and not all(distributed.all_gather_objects((run.directory / "config.json").exists())):
        raise UserError(
            f"under --fsdp each rank saves its own shards, so every node must have access to {run.directory}"
        )
    is_resuming = distributed.broadcast_from_rank0(path.exists)
    if is_resuming and not path.exists():
        raise UserError(f"to resume, every node must have access to {run.directory}")
    if not is_resuming:
        if run.origin is None:
            return {}
        path = Path(run.origin["run"], run.origin["file"])

    checkpoint = read_checkpoint(path)
    load_weights(path, checkpoint, model)
    if not is_resuming and run.origin and run.origin["kind"] == "init_from":
        check_reference_output(path, checkpoint, model)
        return {}

    load_optimizer_state(checkpoint, model, optimizers)
    if distributed.get_rank() < len(checkpoint.get("rng", [])):  # a new rank keeps its initial state
        set_rng_state(checkpoint["rng"][distributed.get_rank()], run.config.device)
    return {key: checkpoint[key] for key in ("log", "speeds", "seconds") if key in checkpoint}


def load_model(run: str | os.PathLike, **settings: Any) -> Model:
    """A run's trained model, in eval mode. It computes in float32 unless `settings` has another dtype."""
    directory = Path(run).expanduser()
    defaults: dict = dict.fromkeys(["fsdp", "recompute", "compile", "allow_code_change"], False)
    defaults |= dict(device="auto", dtype="float32", threads=None)
    record = read_trained_record(directory)
    config = replace(config_from_record(record | defaults), **settings)
    config = replace(config, device=select_device(config.device))
    if config.dtype == "auto":
        config = replace(config, dtype=select_dtype(config.device))

    with fork_rngs(config.device):  # seeded as in training, so a buffer outside the state_dict gets the same values
        model = build_model(config)
    path = directory / CHECKPOINT_NAME
    checkpoint = read_checkpoint(path)
    load_weights(path, checkpoint, model, assign=True)
    if config.tie:
        model.head.weight = model.embedding.weight
    model.to(config.device).requires_grad_(False).eval()
    check_reference_output(path, checkpoint, model)
    model.use_fused_loss = verify_fused_loss(model, config.device)
    if not read_result(directory):
        step = checkpoint["step"]
        print(f"{directory} has not finished: these are its weights at step {step} of {config.steps}", file=sys.stderr)
    return model
