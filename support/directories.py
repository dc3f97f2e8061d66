"""Selecting, checking and locking the output directory of a run, a sweep or a probe."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import NamedTuple

from config import UserError
from support.files import iterate_numbered_paths
from support.formats import VERSION, read_record
from support.locks import hold_lock

FindMismatch = Callable[[Path, dict | None], str | None]  # (directory, record) → the mismatch message, or None


class Output(NamedTuple):
    directory: Path
    record: dict | None  # None for a new directory
    source: dict  # the `source` entry to store in the record
    messages: list[str]  # for the user


@contextmanager
def open_output_directory(
    out: str | None,
    default_name: str,
    record_name: str,
    find_mismatch: FindMismatch,
    source_hashes: dict[str, str],
    allow_code_change: bool,
    earlier_directories: Sequence[Path] = (),
    wait: bool = False,
) -> Iterator[Output]:
    """Lock `out`, or raise on a record mismatch. Without `out`, lock the first compatible default directory.

    The default directories are `earlier_directories`, then runs/NAME, runs/NAME-2, and so on.
    """

    def find_conflict(directory: Path) -> str | None:
        record = read_record(directory / record_name)
        if mismatch := find_mismatch(directory, record):
            return f"{mismatch}: choose another --out" if out else mismatch
        if record and not allow_code_change and (change := describe_code_change(directory, record, source_hashes)):
            return f"{change}: undo the edit, choose another --out, or add --allow-code-change" if out else change
        return None

    def has_changed_source(directory: Path) -> bool:
        record = read_record(directory / record_name)
        return record is None or bool(list_changed_files(record["source"], source_hashes))

    default_directory = Path("runs", default_name)
    preferred = earlier_directories
    if allow_code_change and not out:  # prefer a directory with unchanged source, and then the newest
        existing = [*earlier_directories, *itertools.takewhile(Path.exists, iterate_numbered_paths(default_directory))]
        existing.reverse()
        preferred = sorted(existing, key=has_changed_source)
    default_directories = itertools.chain(preferred, iterate_numbered_paths(default_directory))

    messages: list[str] = []
    for directory in [Path(out).expanduser()] if out else default_directories:
        conflict = find_conflict(directory)  # first without the lock, which a run of other code may be holding
        if not conflict:
            with hold_lock(directory / ".lock", wait):
                conflict = find_conflict(directory)
                if not conflict:
                    record = read_record(directory / record_name)
                    source, source_messages = update_source(directory, record, source_hashes)
                    yield Output(directory, record, source, source_messages if record else messages)
                    return
        if out:
            raise UserError(conflict)
        if directory not in earlier_directories:
            messages = [f"{conflict}: using a new directory"]


def list_changed_files(source: dict, hashes: dict[str, str]) -> list[str]:
    """Hashes from another version of the package are not compared: every release changes them."""
    if source["version"] != VERSION:
        return []
    stored = source["hashes"]
    return sorted(name for name in stored.keys() | hashes.keys() if stored.get(name) != hashes.get(name))


def describe_code_change(directory: Path, record: dict, hashes: dict[str, str]) -> str | None:
    files = list_changed_files(record["source"], hashes)
    return f"the code has changed ({', '.join(files)}) since {directory} was written" if files else None


def update_source(directory: Path, record: dict | None, hashes: dict[str, str]) -> tuple[dict, list[str]]:
    """The `source` entry for resuming `record` with the source hashes `hashes`, and the messages to print."""
    changes = record["source"]["changes"] if record else []
    messages = []
    if record and record["source"]["version"] != VERSION:
        messages.append(f"{directory} was written by nanohybrid {record['source']['version']}; this is {VERSION}")
    elif record and (files := list_changed_files(record["source"], hashes)):
        changes = [*changes, {"date": date.today().isoformat(), "files": files}]
        messages.append(f"{describe_code_change(directory, record, hashes)}: continuing, and recording the change")
    return {"version": VERSION, "hashes": hashes, "changes": changes}, messages
