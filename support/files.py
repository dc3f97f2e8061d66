"""Atomic writes, which leave the old file or the new one after a kill or a full disk; file locks,
which the operating system releases when their holder exits; JSON and hashes.
"""

import errno
import hashlib
import itertools
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs
from filelock import FileLock, Timeout

from config import UserError


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Callers lock `path`, so one temporary name suffices, and replaces a killed writer's."""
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


class LockBusyError(UserError):
    """Another process holds the lock."""


@contextmanager
def hold_lock(path: Path, wait: bool = True) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # A soft lock would outlive a killed job.
        lock = FileLock(path, fallback_to_soft=False).acquire(blocking=wait)
    except Timeout:
        raise LockBusyError(f"{path.parent} is in use by another running process") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK):
            raise
        raise UserError(
            f"{path.parent} is on a file system without flock, which is needed to exclude concurrent writers: "
            "mount it with flock, or point --out and NANOHYBRID_CACHE at another"
        ) from None
    with lock:
        yield


def get_cache_directory() -> Path:
    return Path(os.environ.get("NANOHYBRID_CACHE") or platformdirs.user_cache_dir("nanohybrid")).expanduser()
