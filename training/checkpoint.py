"""Saving and loading checkpoints: the weights, the optimizer state, the RNG states and a reference output."""

import os
import sys
import time
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from config import UserError
from model import Model
from support.files import open_atomic
from support.formats import FORMAT
from support.identity import config_from_record
from support.rng import fork_rngs, get_rng_state, seed_rngs, set_rng_state
from training import distributed
from training.device import select_device, select_dtype
from training.metrics import Metrics
from training.model_checks import use_float32
from training.run import Run
from training.run_directory import BRANCH_NAME, CHECKPOINT_NAME, read_result, read_trained_record, remove_unused_shards
from training.setup import build_model, enable_fused_loss, evaluation_mode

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
    if model.config.fsdp:
        from training import shard_files

        checkpoint = shard_files.write_shards(path.parent, checkpoint)

    def write_checkpoint() -> None:
        try:
            with open_atomic(path) as file:
                torch.save(checkpoint | metrics.state_dict(), file)
        except (OSError, RuntimeError) as error:
            cause: BaseException = error
            while cause.__context__ and not isinstance(cause, OSError):  # torch wraps the OSError
                cause = cause.__context__
            raise UserError(f"cannot write {path} ({cause}); any earlier checkpoint is intact") from None
        finally:
            remove_unused_shards(path.parent)

    distributed.broadcast_from_rank0(write_checkpoint)


def compute_reference_logits(model: Model, tokens: Tensor) -> Tensor:
    """The first 32 logits at each position, in eval mode and in float32."""
    with evaluation_mode(model), use_float32(model):
        seed_rngs(0, model.config.device)
        logits = distributed.call_with_weights(model, partial(model.logits, tokens.to(model.config.device)))
        return logits[..., :32].to("cpu", copy=True)


def read_checkpoint(path: Path, verify_checksums: bool = True) -> dict:
    """The file is memory-mapped, so a tensor takes memory only when it is used."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify checksums
            if verify_checksums and archive.testzip():
                raise ValueError("a checksum does not match")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if verify_checksums and "shards" in checkpoint:
            from training import shard_files

            shard_files.verify_shards(path.with_name(checkpoint["shards"]), checkpoint["shard_checksums"])
        return {key: checkpoint[key] for key in ("model", "optimizer", "step")} | checkpoint
    except Exception as error:
        reason = " ".join(str(error).split())[:120]
        raise UserError(f"{path} is corrupt ({reason}): restore it, or delete it to restart the run") from None


def load_weights(path: Path, checkpoint: dict, model: Model, assign: bool = False) -> None:
    """With `assign`, the model takes the checkpoint's tensors instead of copying them."""
    weights = checkpoint["model"]
    current = model.state_dict()
    if "shards" in checkpoint:
        from training import shard_files

        weights = {name: current.get(name) for name in weights}  # so that load_state_dict compares the names
        shard_files.read_shards(
            path.with_name(checkpoint["shards"]), {k: x for k, x in weights.items() if k in current}
        )
    elif model.config.fsdp:
        weights = {name: copy_like(x, current[name]) if name in current else x for name, x in weights.items()}
    try:
        model.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        reason = " ".join(str(error).split(":", 1)[1].split())[:160]
        raise UserError(f"the state_dict in {path} does not match the model: {reason}") from None


def copy_like(tensor: Tensor, reference: Tensor) -> Tensor:
    """A copy on the device of `reference`. If that is sharded, only this rank's slice is copied."""
    if not hasattr(reference, "device_mesh"):
        return tensor.to(reference.device, copy=True)
    from training import sharding

    return sharding.shard_like(tensor, reference)


def load_optimizer_state(path: Path, checkpoint: dict, model: Model, optimizers: list[Optimizer]) -> None:
    names = {tensor: name for name, tensor in model.named_parameters()}
    sharded_states = {}
    for optimizer in optimizers:
        for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
            for key, x in checkpoint["optimizer"].get(names[tensor], {}).items():
                state = optimizer.state[tensor][key] = torch.zeros_like(tensor) if x is None else copy_like(x, tensor)
                if x is None:
                    sharded_states[f"{names[tensor]}/{key}"] = state
    if sharded_states:
        from training import shard_files

        shard_files.read_shards(path.with_name(checkpoint["shards"]), sharded_states)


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

    load_optimizer_state(path, checkpoint, model, optimizers)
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

    with fork_rngs("cpu"):
        seed_rngs(record["seed"], "cpu")  # so that a random buffer outside the state_dict gets its training values
        model = build_model(config, "cpu")
    path = directory / CHECKPOINT_NAME
    checkpoint = read_checkpoint(path)
    load_weights(path, checkpoint, model, assign=True)
    if config.tie:
        model.head.weight = model.embedding.weight
    model.to(config.device).requires_grad_(False).eval()
    check_reference_output(path, checkpoint, model)
    with torch.no_grad():
        enable_fused_loss(model)
    if not read_result(directory):
        step = checkpoint["step"]
        print(f"{directory} has not finished: these are its weights at step {step} of {config.steps}", file=sys.stderr)
    return model
