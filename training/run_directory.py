"""A run's directory: its config.json and result.json, and the check that it holds the requested run.

docs/reference.md describes the files.
"""

import platform
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

import torch

from config import Config, UserError
from support import formats
from support.directories import Output, describe_code_change, open_output_directory
from support.files import read_json, write_json
from support.identity import config_from_record, format_run_name, get_run_identity

CHECKPOINT_NAME = "checkpoint.pt"
BRANCH_NAME = "branch.pt"  # from the last step before the LR decays, where --extend continues
RUN_FILES = ("log.jsonl", CHECKPOINT_NAME, "result.json", "loss.png", "tokenizer.json", BRANCH_NAME, "wandb_id.txt")


def read_record(directory: Path) -> dict | None:
    """The contents of config.json, or None for a directory without a run."""
    record = formats.read_record(directory / "config.json")
    for name in RUN_FILES:
        if record is None and (directory / name).exists():
            raise UserError(f"{directory} has {name} but no config.json, so it is not a run directory: choose another")
    return record


def read_trained_record(directory: Path) -> dict:
    """The record of a run that has weights. Its `tokenizer` points to the run's own copy, if there is one."""
    record = read_record(directory)
    if record is None:
        raise UserError(f"{directory} is not a run directory: there is no {directory / 'config.json'}")
    if read_result(directory).get("status") == "diverged":
        raise UserError(f"{directory} diverged, so its weights are unusable")
    if not (directory / CHECKPOINT_NAME).exists():
        raise UserError(f"{directory} has no {CHECKPOINT_NAME}: a sweep keeps them only with --keep-checkpoints")
    if (directory / "tokenizer.json").exists():
        record["tokenizer"] = str(directory / "tokenizer.json")
    return record


def write_record(directory: Path, config: Config, data_hash: str, source: dict, **extra: Any) -> None:
    metadata = {
        "version": formats.VERSION,
        "data_hash": data_hash,
        "data_python": platform.python_version() if config.data == "builtin" else None,
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__)},
        "commit": get_git_commit(),
        "source": source,
    }
    write_json(directory / "config.json", {"format": formats.FORMAT, **asdict(config), **metadata, **extra})


@cache
def get_git_commit() -> str | None:
    command = ["git", f"--git-dir={Path(__file__).parent.parent / '.git'}", "rev-parse", "--short", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:  # git is not installed
        return None


def read_result(directory: Path) -> dict:
    """The contents of result.json, or an empty dict for an unfinished run."""
    return read_json(directory / "result.json") if (directory / "result.json").exists() else {}


def write_result(directory: Path, result: dict) -> dict:
    result = result | {"date": date.today().isoformat()}
    write_json(directory / "result.json", result)
    return result


def open_run_directory(
    config: Config,
    source_hashes: dict[str, str],
    get_data_hash: Callable[[dict | None], str],
    origin: dict | None = None,
) -> AbstractContextManager[Output]:
    """Lock the directory of the run with these settings, source and tokens. `get_data_hash` takes a stored record."""
    weights_hash = origin["weights"] if origin else None

    def find_mismatch(directory: Path, record: dict | None) -> str | None:
        if record:
            return find_run_mismatch(directory, record, config, get_data_hash(record), weights_hash)
        read_record(directory)  # raises if the directory has another program's files
        get_data_hash(None)  # raises if the data is invalid, before the directory is created
        if origin and origin["kind"] == "extend" and not config.allow_code_change:
            parent = Path(origin["run"])
            if change := describe_code_change(parent, read_trained_record(parent), source_hashes):
                raise UserError(f"{change}: undo the edit, or add --allow-code-change")
        return None

    name = "" if config.out else format_run_name(config, get_data_hash(None), weights_hash)
    pattern = f"{name.rpartition('-')[0]}-*"
    earlier_directories = [] if config.out else formats.list_earlier_directories(pattern, "config.json", config.data)
    return open_output_directory(
        config.out, name, "config.json", find_mismatch, source_hashes, config.allow_code_change, earlier_directories
    )


def find_run_mismatch(
    directory: Path, record: dict, config: Config, data_hash: str, weights_hash: str | None
) -> str | None:
    """How the stored run differs from the requested one, apart from its source code."""
    try:
        stored = get_run_identity(config_from_record(record), record["data_hash"])
    except UserError as error:
        return f"{directory} holds a run that the current code does not support ({error})"
    if config.dtype == "auto":
        config = replace(config, dtype=record["dtype"])
    requested = get_run_identity(config, data_hash)

    names = [name for name in stored if name != "data" and stored[name] != requested[name]]
    differences = [f"{name} {stored[name]} stored, {requested[name]} requested" for name in names]
    if stored["data"] != requested["data"]:
        is_same_name = record["data"] == config.data
        data_change = describe_data_change(config, record.get("data_python"))
        differences.append(data_change if is_same_name else f"data {record['data']} stored, {config.data} requested")
    if (record.get("origin") or {}).get("weights") != weights_hash:
        differences.append("it started from other weights")
    return f"{directory} holds another run ({'; '.join(differences)})" if differences else None


def describe_data_change(config: Config, stored_python: str | None) -> str:
    if config.data != "builtin":
        return f"the text of --data {config.data} has changed"
    stored_name = f"Python {stored_python}" if stored_python else "another Python"
    return (
        f"--data builtin was the standard library of {stored_name}, this is Python {platform.python_version()}, "
        "and the earlier tokens are not in the cache"
    )
