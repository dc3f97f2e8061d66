"""A checkpoint on disk: one file and, under --fsdp, a directory that has a file of shards from each rank.

A shard is a range of a tensor's rows. The checkpoint names that directory, and is replaced only after the directory
is complete. Every file is loaded with `weights_only=True`, so reading a run executes nothing from it.
"""

import math
import re
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import UserError
from support import formats
from support.files import open_atomic
from training import distributed


def write_checkpoint(path: Path, checkpoint: dict, shard_count: int) -> None:
    """Every rank must call this. A sharded tensor is stored as None, and its shards under its name."""
    errors = []
    if shard_count > 1:
        name = distributed.broadcast_from_rank0(lambda: f"shards-{uuid.uuid4().hex[:12]}")
        shards: dict[str, Tensor] = {}
        weights = extract_shards(checkpoint["model"], "", shards)
        states = {key: extract_shards(state, f"{key}/", shards) for key, state in checkpoint["optimizer"].items()}
        checkpoint = checkpoint | {"model": weights, "optimizer": states, "shards": name, "shard_count": shard_count}
        rank = distributed.get_rank()
        error = save_archive(path.parent / name / f"{rank}.pt", shards) if rank < shard_count else None
        errors = list(filter(None, distributed.all_gather_objects(error)))

    def commit() -> None:
        error = errors[0] if errors else save_archive(path, checkpoint)
        remove_unused_shards(path.parent)
        if error:
            raise UserError(f"{error}; any earlier checkpoint is intact")

    distributed.broadcast_from_rank0(commit)


def extract_shards(tensors: dict[str, Any], prefix: str, shards: dict[str, Tensor]) -> dict:
    """Move this rank's shard of each sharded tensor into `shards`. Returns `tensors` with None for those."""
    sharded_names = [name for name, x in tensors.items() if distributed.is_sharded(x)]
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
    """Delete the shards that no checkpoint names: those of a replaced checkpoint, or of an interrupted save."""
    shard_directories = [path for path in directory.glob("shards-*") if re.fullmatch("shards-[0-9a-f]{12}", path.name)]
    checkpoint_paths = filter(Path.exists, (directory / "checkpoint.pt", directory / "branch.pt"))
    if shard_directories:
        used_names = [load_archive(path, verify_checksums=False).get("shards") for path in checkpoint_paths]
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
    """If it is sharded, its entry `read_shards` is a function from a tensor's name to its shards, in order."""
    try:
        checkpoint = load_archive(path, verify_checksums)
        if "shard_count" in checkpoint:
            files = []
            for index in range(checkpoint["shard_count"]):
                is_own = index % distributed.get_world_size() == distributed.get_rank()
                shard_path = path.with_name(checkpoint["shards"]) / f"{index}.pt"
                files.append(load_archive(shard_path, verify_checksums and is_own))
            checkpoint["read_shards"] = lambda name: [file[name] for file in files]
        checkpoint = formats.upgrade_checkpoint(checkpoint, path, verify_checksums)
        return {key: checkpoint[key] for key in ("model", "optimizer", "step")} | checkpoint
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"{path} is corrupt ({reason}): restore it, or delete it to restart the run") from None


def load_tensor(checkpoint: dict, name: str, stored: Tensor | None, reference: Any) -> Tensor:
    """The stored tensor, on the device of `reference`. If that is sharded, only this rank's rows are read."""
    shards = checkpoint["read_shards"](name) if stored is None else [stored]
    shape = (sum(map(len, shards)), *shards[0].shape[1:]) if shards[0].ndim else ()
    if not distributed.is_sharded(reference) or shape != reference.shape:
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
