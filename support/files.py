"""Atomic writes, which leave the old file or the new one after a kill or a full disk; JSON, hashes and paths."""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from config import UserError


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Callers hold a lock on `path`, so one temporary name suffices, and a killed writer's file is overwritten."""
    temporary_path = path.with_name(path.name + ".partial")
    try:
        with open(temporary_path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with open_atomic(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def read_json(path: Path) -> dict:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a valid JSON object: {error}") from None


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def replace_non_finite(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: replace_non_finite(item) for key, item in x.items()}
        if isinstance(x, list | tuple):
            return [replace_non_finite(item) for item in x]
        return None if isinstance(x, float) and not math.isfinite(x) else x

    return json.dumps(replace_non_finite(value), indent=indent, allow_nan=False)


def hash_repr(value: Any, length: int = 8) -> str:
    """A short hash of any value whose repr is deterministic."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:length]


def iterate_numbered_paths(path: Path) -> Iterator[Path]:
    """path, path-2, path-3, …: the candidates when an automatic name is already in use."""
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.name}-{number}")
