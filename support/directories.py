"""Selecting, checking and locking the directory of a run, a sweep or a probe; and a run's records.

docs/reference.md has the rule for reusing a directory, and describes the files.
"""

import importlib.metadata
import itertools
import json
import platform
import subprocess
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from config import Config, UserError, config_from_record
from support import cli, formats
from support.files import hold_lock, iterate_numbered_paths, read_json, write_json
from support.identity import (
    ROOT,
    format_run_name,
    get_run_identity,
    get_source_hashes,
    hash_importable_file,
    list_changed_files,
    read_initial_hashes,
)

CHECKPOINT_NAME = "checkpoint.pt"
BRANCH_NAME = "branch.pt"  # from the last step before the LR decays, where --extend continues
RUN_FILES = ("log.jsonl", CHECKPOINT_NAME, "result.json", "loss.png", "tokenizer.json", BRANCH_NAME, "wandb_id.txt")


class Output(NamedTuple):
    directory: Path
    record: dict | None  # None for a new directory
    source: dict  # the `source` entry to store in the record
    messages: list[str]  # for the user


@contextmanager
def open_output_directory(
    config: Config,
    default_name: str,
    record_name: str,
    find_mismatch: Callable[[Path, dict | None], str | None],
    wait: bool = False,
) -> Iterator[Output]:
    """Lock `config.out`, or the first of runs/NAME, runs/NAME-2, … that is new or has this work.

    `find_mismatch` returns how a record differs from the request, apart from its source.
    """

    def find_conflict(directory: Path) -> str | None:
        record = formats.read_record(directory / record_name)
        if mismatch := find_mismatch(directory, record):
            return f"{mismatch}: choose another --out" if config.out else mismatch
        change = record and not config.allow_code_change and describe_code_change(directory, record)
        if change and config.out:
            return f"{change}: undo the edit, choose another --out, or add --allow-code-change"
        return change or None

    messages: list[str] = []
    for directory in list_directories(config, default_name, record_name):
        conflict = find_conflict(directory)  # first without the lock, which other code may hold
        if not conflict:
            with hold_lock(directory / ".lock", wait):
                conflict = find_conflict(directory)
                if not conflict:
                    record = formats.read_record(directory / record_name)
                    source, source_messages = update_source(directory, record)
                    yield Output(directory, record, source, source_messages if record else messages)
                    return
        messages = [f"{conflict}: using a new directory"]
    raise UserError(conflict)


def list_directories(config: Config, default_name: str, record_name: str) -> Iterable[Path]:
    if config.out:
        return [Path(config.out).expanduser()]
    if not cli.is_command:  # the caller may have patched the code, so no command may find this
        return [Path("runs", f"{default_name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")]

    def has_changed_source(directory: Path) -> bool:
        record = formats.read_record(directory / record_name)
        return record is None or bool(describe_code_change(directory, record))

    path = Path("runs", default_name)
    preferred = []
    if config.allow_code_change:  # a directory with unchanged source, and then the newest
        existing = list(itertools.takewhile(Path.exists, iterate_numbered_paths(path)))
        existing.reverse()
        preferred = sorted(existing, key=has_changed_source)
    return itertools.chain(preferred, iterate_numbered_paths(path))


def list_changes(source: dict) -> list[str]:
    """The changed files. Those that the run imported during training are compared on disk."""
    late_hashes = source.get("late_hashes", {})
    hashes = {name: x for name, x in get_source_hashes().items() if name not in late_hashes}
    late_files = [name for name, x in late_hashes.items() if x != hash_importable_file(name)]
    return list_changed_files(source["hashes"], hashes) + late_files


def record_late_imports(directory: Path) -> None:
    """Add to config.json the modules that have been imported since it was written."""
    record = read_json(directory / "config.json")
    source = record["source"]
    known = source["hashes"] | source.get("late_hashes", {})
    if new_hashes := {name: x for name, x in read_initial_hashes().items() if name not in known}:
        source["late_hashes"] = source.get("late_hashes", {}) | new_hashes
        write_json(directory / "config.json", record)


def describe_code_change(directory: Path, record: dict) -> str | None:
    files = list_changes(record["source"])
    names = ", ".join(files[:5]) + (f" and {len(files) - 5} more" if len(files) > 5 else "")
    writer = f"nanohybrid {record['source']['version']}"
    return f"the code has changed ({names}) since {writer} wrote {directory}" if files else None


def update_source(directory: Path, record: dict | None) -> tuple[dict, list[str]]:
    """The `source` entry for continuing `record` with the current code, and messages."""
    stored = record["source"] if record else {}
    late_hashes = {name: hash_importable_file(name) for name in stored.get("late_hashes", {})}
    hashes = {name: x for name, x in get_source_hashes().items() if name not in late_hashes}
    source: dict = {"version": formats.VERSION, "hashes": hashes, "late_hashes": late_hashes}
    source["changes"] = stored.get("changes", [])
    if not record or not (files := list_changes(stored)):
        return source, []
    source["changes"] = [*source["changes"], {"date": date.today().isoformat(), "files": files}]
    return source, [f"{describe_code_change(directory, record)}: continuing"]


def open_run_directory(config: Config, data_hash: str, origin: dict | None = None) -> AbstractContextManager[Output]:
    """Lock the directory of the run with these settings and tokens, which starts from `origin`."""
    weights_hash = origin["weights"] if origin else None

    def find_mismatch(directory: Path, record: dict | None) -> str | None:
        if record:
            return find_run_mismatch(directory, record, config, data_hash, weights_hash)
        read_run_record(directory)  # raises if the directory has another program's files
        if origin and origin["kind"] == "extend" and not config.allow_code_change:
            parent = Path(origin["run"])
            if change := describe_code_change(parent, read_trained_record(parent)):
                raise UserError(f"{change}: undo the edit, or add --allow-code-change")
        return None

    name = format_run_name(config, data_hash, weights_hash)
    return open_output_directory(config, name, "config.json", find_mismatch)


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
        data_change = describe_data_change(config, record, record.get("data_python"))
        differences.append(data_change if is_same_name else f"data {record['data']} stored, {config.data} requested")
    if (record.get("origin") or {}).get("weights") != weights_hash:
        differences.append("it started from other weights")
    return f"{directory} holds another run ({'; '.join(differences)})" if differences else None


def describe_data_change(config: Config, record: dict, stored_python: str | None) -> str:
    """`record` is a run's, or a manifest's entry for a text."""
    change = f"the text of --data {config.data} has changed"
    if stored_python not in (None, platform.python_version()):
        change = (
            f"builtin was the standard library of Python {stored_python}, this is Python {platform.python_version()}"
        )
    elif record["val_split"] == "content":
        return change
    return f"{change}, or its earlier tokens are not in the cache"


def read_run_record(directory: Path) -> dict | None:
    """The contents of config.json, or None for a directory without a run."""
    record = formats.read_record(directory / "config.json")
    for name in RUN_FILES:
        if record is None and (directory / name).exists():
            raise UserError(f"{directory} has {name} but no config.json, so it is not a run directory: choose another")
    return record


def read_trained_record(directory: Path) -> dict:
    """The record of a run with weights. Its `tokenizer` is the run's own copy, if it has one."""
    record = read_run_record(directory)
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
        "val_split": "content",
        "data_python": platform.python_version() if "builtin" in config.data else None,
        "versions": {"python": platform.python_version(), "torch": importlib.metadata.version("torch")},
        "commit": get_git_commit(),
        "source": source,
    }
    write_json(directory / "config.json", {"format": formats.FORMAT, **asdict(config), **metadata, **extra})


@cache
def get_git_commit() -> str | None:
    command = ["git", f"--git-dir={ROOT / '.git'}", "rev-parse", "--short", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:  # git is not installed
        return None


def read_result(directory: Path) -> dict:
    """The contents of result.json, or an empty dict for an unfinished run."""
    path = directory / "result.json"
    return formats.upgrade_result(read_json(path)) if path.exists() else {}


def write_result(directory: Path, result: dict) -> dict:
    result = result | {"date": date.today().isoformat()}
    write_json(directory / "result.json", result)
    return result


def read_log(directory: Path) -> list[dict]:
    return [json.loads(line) for line in (directory / "log.jsonl").read_text().splitlines()]
