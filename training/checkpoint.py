"""Checkpoints: the weights, the optimizer state, the RNG states and a reference output.

Under --fsdp, each rank writes its rows of each tensor to a directory of shards. The checkpoint
names that directory, and is replaced only after the directory is complete. Every file is loaded
with `weights_only=True`, so reading a run executes nothing from it.
"""

import math
import os
import re
import shutil
import sys
import uuid
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import parallel
from config import UserError, config_from_record
from data.tokens import get_vocab_size
from model import Model
from ops.rng import fork_rngs, get_rng_state, set_rng_state
from support import formats
from support.directories import BRANCH_NAME, CHECKPOINT_NAME, read_result, read_trained_record
from support.files import open_atomic
from support.formats import FORMAT
from trainer import build_model, verify_fused_loss
from training.hardware import select_device, select_dtype
from training.model_checks import compute_reference_logits

REFERENCE_LENGTH = 128  # tokens


def save_checkpoint(path: Path, model: Model, optimizers: list[Optimizer], progress: dict) -> None:
    """Every rank must call this, and returns when rank 0 has written the file."""
    rng_states = parallel.all_gather_objects(get_rng_state(model.config.device))
    names: dict = {tensor: name for name, tensor in model.named_parameters()}
    tokens = torch.arange(min(model.config.seq_len, REFERENCE_LENGTH))[None] ** 3 % len(model.head.weight)
    checkpoint = {
        "format": FORMAT,
        "model": model.state_dict(),
        "optimizer": {names[x]: state for optimizer in optimizers for x, state in optimizer.state.items()},
        "rng": rng_states,
        "reference": {"tokens": tokens, "logits": compute_checkpoint_reference(model, tokens)},
    }
    write_checkpoint(path, checkpoint | progress, model.config.shard_count)


def compute_checkpoint_reference(model: Model, tokens: Tensor) -> Tensor:
    if model.config.fsdp:  # FSDP may gather the weights in bfloat16
        import sharding

        with fork_rngs(model.config.device):
            copy = build_model(replace(model.config, compile=False), len(model.head.weight))
        sharding.link_weights(copy, model)
        model = copy
    return compute_reference_logits(model, tokens)


def load_weights(path: Path, checkpoint: dict, model: Model, assign: bool = False) -> None:
    """With `assign`, the model takes the checkpoint's tensors instead of copying them."""
    weights = dict(checkpoint["model"])
    for name, tensor in model.state_dict().items():
        if name in weights and (weights[name] is None or parallel.is_sharded(tensor)):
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
    """Raise if the current code gives these weights another output than they had."""
    if "reference" not in checkpoint or model.config.allow_code_change:
        return
    actual = compute_checkpoint_reference(model, checkpoint["reference"]["tokens"])
    expected = checkpoint["reference"]["logits"]
    error = (actual - expected).norm()
    if expected.isfinite().all() and not error <= 1e-3 * expected.norm():
        raise UserError(
            f"the code has changed: the weights in {path} no longer give their stored output "
            f"(relative error {error / expected.norm():.2g}). Undo the edit, or add --allow-code-change"
        )


def restore_run(directory: Path, origin: dict | None, model: Model, optimizers: list[Optimizer]) -> dict:
    """Load the run's own checkpoint, or else its origin's. Returns its progress, for `Metrics`."""
    path = directory / CHECKPOINT_NAME
    is_resuming = parallel.broadcast_from_rank0(path.exists)
    needs_directory = is_resuming or model.config.fsdp  # each rank saves its own shards
    if needs_directory and not all(parallel.all_gather_objects((directory / "config.json").exists())):
        raise UserError(f"to resume or to shard a run, every node must have access to {directory}")
    if not is_resuming:
        if origin is None:
            return {}
        path = Path(origin["run"], origin["file"])

    checkpoint = read_checkpoint(path)
    load_weights(path, checkpoint, model)
    if not is_resuming and origin and origin["kind"] == "init_from":
        check_reference_output(path, checkpoint, model)
        return {}

    load_optimizer_state(checkpoint, model, optimizers)
    if parallel.get_rank() < len(checkpoint.get("rng", [])):  # a new rank keeps its initial state
        set_rng_state(checkpoint["rng"][parallel.get_rank()], model.config.device)
    return {key: checkpoint[key] for key in ("log", "speeds", "seconds") if key in checkpoint}


def load_model(run: str | os.PathLike, **settings: Any) -> Model:
    """A run's trained model, in eval mode, and in float32 unless `settings` has a dtype."""
    directory = Path(run).expanduser()
    defaults: dict = dict.fromkeys(["fsdp", "recompute", "compile", "allow_code_change"], False)
    defaults |= dict(device="auto", dtype="float32", threads=None)
    record = read_trained_record(directory)
    config = replace(config_from_record(record | defaults), **settings)
    config = replace(config, device=select_device(config.device))
    if config.dtype == "auto":
        config = replace(config, dtype=select_dtype(config.device))

    with fork_rngs(config.device):  # seeded as in training, for buffers outside the state_dict
        model = build_model(config, get_vocab_size(config.tokenizer))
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


def write_checkpoint(path: Path, checkpoint: dict, shard_count: int) -> None:
    """Every rank must call this. A sharded tensor is stored as None, with its shards by name."""
    errors = []
    if shard_count > 1:
        name = parallel.broadcast_from_rank0(lambda: f"shards-{uuid.uuid4().hex[:12]}")
        shards: dict[str, Tensor] = {}
        weights = extract_shards(checkpoint["model"], "", shards)
        states = {key: extract_shards(state, f"{key}/", shards) for key, state in checkpoint["optimizer"].items()}
        checkpoint = checkpoint | {"model": weights, "optimizer": states, "shards": name, "shard_count": shard_count}
        rank = parallel.get_rank()
        error = save_archive(path.parent / name / f"{rank}.pt", shards) if rank < shard_count else None
        errors = list(filter(None, parallel.all_gather_objects(error)))

    def commit() -> None:
        error = errors[0] if errors else save_archive(path, checkpoint)
        remove_unused_shards(path.parent)
        if error:
            raise UserError(f"{error}; any earlier checkpoint is intact")

    parallel.broadcast_from_rank0(commit)


def extract_shards(tensors: dict[str, Any], prefix: str, shards: dict[str, Tensor]) -> dict:
    """Move this rank's shards into `shards`. Returns `tensors` with None in their place."""
    sharded_names = [name for name, x in tensors.items() if parallel.is_sharded(x)]
    shards |= {prefix + name: tensors[name].to_local() for name in sharded_names}
    return tensors | dict.fromkeys(sharded_names)


def save_archive(path: Path, value: dict) -> str | None:
    """Returns the error message, if writing fails."""
    try:
        path.parent.mkdir(exist_ok=True)
        with open_atomic(path) as file:
            torch.save(value, file)
    except (OSError, RuntimeError) as error:
        return f"cannot write {path} ({error.__context__ or error})"  # torch wraps the OSError
    return None


def remove_unused_shards(directory: Path) -> None:
    """Delete the shards that no checkpoint names: replaced ones, or an interrupted save's."""
    shard_directories = [x for x in directory.glob("shards-*") if re.fullmatch(r"shards-[0-9a-f]{12}", x.name)]
    checkpoint_paths = filter(Path.exists, (directory / CHECKPOINT_NAME, directory / BRANCH_NAME))
    if shard_directories:
        used_names = [load_archive(x, verify_checksums=False).get("shards") for x in checkpoint_paths]
        for path in shard_directories:
            if path.name not in used_names:
                shutil.rmtree(path, ignore_errors=True)


def load_archive(path: Path, verify_checksums: bool) -> dict:
    """The file is memory-mapped, so a tensor takes memory only when it is used."""
    with zipfile.ZipFile(path) as archive:  # torch.load does not verify checksums
        if verify_checksums and archive.testzip():
            raise ValueError(f"a checksum of {path.name} does not match")
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def read_checkpoint(path: Path, verify_checksums: bool = True) -> dict:
    """If it is sharded, its entry `read_shards` maps a tensor's name to its shards."""
    try:
        checkpoint = load_archive(path, verify_checksums)
        if "shard_count" in checkpoint:
            files = []
            for index in range(checkpoint["shard_count"]):
                is_own = index % parallel.get_world_size() == parallel.get_rank()
                shard_path = path.with_name(checkpoint["shards"]) / f"{index}.pt"
                files.append(load_archive(shard_path, verify_checksums and is_own))
            checkpoint["read_shards"] = lambda name: [file[name] for file in files]
        checkpoint = formats.upgrade_checkpoint(checkpoint, path, verify_checksums)
        return {key: checkpoint[key] for key in ("model", "optimizer", "step")} | checkpoint
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"{path} is corrupt ({reason}): restore it, or delete it to restart the run") from None


def load_tensor(checkpoint: dict, name: str, stored: Tensor | None, reference: Any) -> Tensor:
    """The stored tensor, on the device of `reference`: only this rank's rows, if it is sharded."""
    shards = checkpoint["read_shards"](name) if stored is None else [stored]
    shape = (sum(map(len, shards)), *shards[0].shape[1:]) if shards[0].ndim else ()
    if not parallel.is_sharded(reference) or shape != reference.shape:
        return (torch.cat(shards) if len(shards) > 1 else shards[0]).to(reference.device)

    result = torch.empty_like(reference, dtype=shards[0].dtype)
    local_rows = result.to_local()  # type: ignore[attr-defined]
    mesh = reference.device_mesh
    start = math.ceil(len(reference) / mesh.shape[-1]) * mesh.get_coordinate()[-1]
    end = start + len(local_rows)
    slices = []
    for shard in shards:  # `start` and `end` are relative to the shard's first row
        slices.append(shard[max(start, 0) : max(end, 0)])
        start -= len(shard)
        end -= len(shard)
    local_rows.copy_(torch.cat(slices))
    return result
