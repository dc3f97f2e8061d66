"""The stored formats. Records from earlier releases are upgraded here on reading, so no other module handles them."""

import hashlib
import io
import pickle
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from config import Config, UserError
from support.files import hash_repr, read_json
from support.identity import describe_text, format_run_name

VERSION = "0.4.0"  # increment it with each release
FORMAT = 3
EARLIER_VERSIONS = {1: "0.1.0", 2: "0.2.0"}  # format → the release that wrote it
# Before 0.4.0, `fast` had these values too. Work that began under them continues under them.
PREVIOUS_FAST_DEFAULTS = dict(key_shift=False, value_embedding=False, bigram_rows=0, mimetic_init=False)


def read_record(path: Path) -> dict | None:
    """A run's config.json, or a sweep's or probe's manifest, in the current format. None if it does not exist."""
    if not path.exists():
        return None
    record = read_json(path)
    is_run = path.name == "config.json"
    if record.get("format") not in (*EARLIER_VERSIONS, FORMAT) or (is_run and "data_hash" not in record):
        raise UserError(f"{path} was written by another program or by a later version of nanohybrid")
    return upgrade_run_record(record) if is_run else upgrade_manifest(record)


def upgrade_header(record: dict) -> dict:
    """`version` is the release that created the record. Earlier formats have no source hashes."""
    version = EARLIER_VERSIONS[record["format"]]
    kept = {key: value for key, value in record.items() if key not in ("computes", "code", "tape", "format_1_text")}
    return kept | {"format": FORMAT, "version": version, "source": {"version": version, "hashes": {}, "changes": []}}


def upgrade_run_record(record: dict) -> dict:
    record = PREVIOUS_FAST_DEFAULTS | record if "format" in record else record
    if record.get("format") not in EARLIER_VERSIONS:
        return record | {"stored_tokens": True} if record.get("version") == "0.3.0" else record
    python = record.get("versions", {}).get("python") if record.get("data") == "builtin" else None
    # `stored_tokens`: that release may have read the text differently, so the run may need its cached tokens.
    return {"muon_steps": 5, "origin": None} | upgrade_header(record) | {"stored_tokens": True, "data_python": python}


def upgrade_manifest(record: dict) -> dict:
    if record["format"] == FORMAT and record["version"] != "0.3.0":
        return record
    manifest = dict(record) if record["format"] == FORMAT else upgrade_header(record)
    texts = manifest.get("texts", [])
    for description, data_hash in manifest.pop("data", {}).items():  # format 1
        data, tokenizer, max_tokens, text_field = description.rsplit(" ", 3)
        limit = None if max_tokens == "None" else int(max_tokens)
        config = Config(data=data, tokenizer=tokenizer, max_tokens=limit, text_field=text_field)
        texts.append(describe_text(config) | {"hash": data_hash})
    return manifest | {"texts": [text | {"stored_tokens": True} for text in texts]}


def get_previous_defaults(record: dict, explicit_names: Iterable[str]) -> dict:
    """The defaults of the release that created `record` that have since changed, except for `explicit_names`."""
    if record["version"] not in ("0.2.0", "0.3.0"):
        return {}
    return {name: value for name, value in PREVIOUS_FAST_DEFAULTS.items() if name not in explicit_names}


def list_earlier_directories(pattern: str, record_name: str, data: str | None = None) -> list[Path]:
    """The directories matching runs/`pattern` that an earlier release created, optionally for this --data only.

    A default name ends in a hash, which such a release may have computed differently: format 1 hashed the data's
    path, and format 2 the tokens as it read them.
    """
    directories = []
    for directory in sorted(Path("runs").glob(pattern)):
        with suppress(UserError):
            record = read_record(directory / record_name)
            if record and record["version"] != VERSION and record.get("data") == data:
                directories.append(directory)
    return directories


def get_format_1_sweep_id(configs: list[Config]) -> str:
    return hash_repr([format_run_name(config) for config in configs])


def get_format_1_probe_id(window: list[int] | None, data_hashes: dict[Config, str]) -> str:
    return hash_repr([window, *(format_run_name(config) + data_hash for config, data_hash in data_hashes.items())])


class IndexUnpickler(pickle.Unpickler):
    """Reads a pickle as plain data: every class and function that it names becomes `Fields`."""

    class Fields:
        def __init__(self, *arguments: Any):
            self.arguments = arguments

        def __setstate__(self, state: Any) -> None:
            self.state = state

    def find_class(self, module: str, name: str) -> type:
        return self.Fields


def upgrade_checkpoint(checkpoint: dict, path: Path, verify_checksums: bool) -> dict:
    """Format 3 has its shards in the layout of torch.distributed.checkpoint, whose own reader unpickles an index."""
    if "shard_checksums" not in checkpoint:
        return checkpoint
    import torch

    directory = path.with_name(checkpoint["shards"])
    for name, checksum in checkpoint["shard_checksums"].items() if verify_checksums else ():
        with open(directory / name, "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                raise ValueError(f"the checksum of {directory.name}/{name} does not match")
    index = IndexUnpickler(io.BytesIO((directory / ".metadata").read_bytes())).load()
    locations: dict = defaultdict(dict)  # a tensor's name → each shard's offsets → its file and byte range
    for key, value in index.state["storage_data"].items():
        shard_path = directory / Path(value.state["relative_path"]).name
        if shard_path.stat().st_size < value.state["offset"] + value.state["length"]:
            raise ValueError(f"{directory.name}/{shard_path.name} is truncated")
        locations[key.state["fqn"]][key.state["offset"].arguments] = shard_path, value.state

    def read_shards(name: str) -> list:
        shards = []
        for _, (shard_path, location) in sorted(locations[name].items()):
            with open(shard_path, "rb") as file:
                file.seek(location["offset"])
                shards.append(torch.load(io.BytesIO(file.read(location["length"])), "cpu", weights_only=True))
        return shards

    return checkpoint | {"read_shards": read_shards}
