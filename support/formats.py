"""The stored formats. Earlier releases' records are converted here, as they are read."""

import hashlib
import io
import pickle
from collections import defaultdict
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from config import SETTINGS, Config, UserError, config_from_record, parse_annotation
from support.files import read_json
from support.identity import describe_text, format_run_name, is_same_text_source

VERSION = "0.5.0"  # increment it with each release
FORMAT = 4
UNVERSIONED_FORMATS = {1: "0.1.0", 2: "0.2.0"}  # format → the release that wrote it
# The settings that a record may lack, with the values that its release had under every recipe.
MISSING_SETTINGS = dict(
    key_shift=False,
    attention_gate=False,
    value_embedding=False,
    bigram_rows=0,
    mimetic_init=False,
    sampled_softmax=False,
)


def read_record(path: Path) -> dict | None:
    """A run's config.json, or a manifest, in the current format. None if it does not exist."""
    if not path.exists():
        return None
    record = read_json(path)
    is_run = path.name == "config.json"
    if record.get("format") not in range(1, FORMAT + 1) or (is_run and "data_hash" not in record):
        raise UserError(f"{path} was written by another program or a later version of nanohybrid")
    return upgrade_run_record(record) if is_run else upgrade_manifest(record)


def upgrade_settings(settings: dict) -> dict:
    return MISSING_SETTINGS | settings


def upgrade_header(record: dict) -> dict:
    """`version` is the release that created the record. Formats 1 and 2 have no source hashes."""
    if version := UNVERSIONED_FORMATS.get(record["format"]):
        record = {key: x for key, x in record.items() if key not in ("computes", "code", "tape", "format_1_text")}
        record |= {"version": version, "source": {"version": version, "hashes": {}, "changes": []}}
    return record | {"format": FORMAT}


def upgrade_run_record(record: dict) -> dict:
    if record.get("format", FORMAT) == FORMAT:
        return record
    defaults: dict = {"muon_steps": 5, "origin": None}
    defaults["data_python"] = record.get("versions", {}).get("python") if record["data"] == "builtin" else None
    defaults["data_phase"] = {
        "weights": {record["data_hash"]: 1.0},
        "first_sequence": 0,
        "used_counts": {},
    }
    return defaults | upgrade_settings(upgrade_header(record)) | {"val_split": "position"}


def upgrade_result(result: dict) -> dict:
    """A result without `tokens` counted only the weights' FLOPs."""
    if "tokens" in result or "flops" not in result:
        return result
    return {"weight_flops" if key == "flops" else key: value for key, value in result.items()}


def upgrade_manifest(record: dict) -> dict:
    if record["format"] == FORMAT:
        return record
    manifest = upgrade_header(record)
    texts = manifest.get("texts", [])
    for description, data_hash in manifest.pop("data", {}).items():  # format 1
        data, tokenizer, max_tokens, text_field = description.rsplit(" ", 3)
        limit = None if max_tokens == "None" else int(max_tokens)
        config = Config(data=data, tokenizer=tokenizer, max_tokens=limit, text_field=text_field)
        texts.append(describe_text(config) | {"hash": data_hash})
    if "runs" in record:  # a probe listed its runs without their names
        manifest["runs"] = {}
        for settings in record["runs"]:
            config = config_from_record(settings)
            if config.recipe == "fast":  # a name omits its release's defaults
                bigram_rows = None if config.bigram_rows == 16384 else config.bigram_rows
                config = replace(config, bigram_rows=bigram_rows, mimetic_init=False)
            hashes = [text["hash"] for text in texts if is_same_text_source(text, describe_text(config))]
            name = format_run_name(config, hashes[0] if hashes and not has_format_1_names(record) else None)
            manifest["runs"][name] = upgrade_settings(settings)
    return manifest | {"texts": [text | {"val_split": "position"} for text in texts]}


def has_format_1_names(manifest: dict) -> bool:
    return manifest["format"] == 1 or manifest.get("version") == UNVERSIONED_FORMATS[1]


def recover_run(row: dict[str, str], result_keys: dict[str, str], candidates: list[dict]) -> dict:
    """A run's record and result from its row in results.csv, which may be all that format 1 kept.

    A row has only the settings that varied. The run's name hashes all of them, which verifies a
    candidate for the rest.
    """
    types = {field.name: parse_annotation(field.type)[0] for field in fields(Config)}
    record = {name: parse_cell(text, types[name]) for name, text in row.items() if name in SETTINGS}
    record["version"] = row.get("version") or UNVERSIONED_FORMATS[2 if "flops" in row else 1]
    record["val_split"] = row.get("val_split", "position")
    columns = [column for column in result_keys if column in row]
    result = {result_keys[x]: parse_cell(row[x], str if x == "status" else float) for x in columns}
    for candidate in candidates:
        with suppress(UserError):
            config = config_from_record(candidate | record)
            if row["run"] in (format_run_name(config), format_run_name(config, candidate.get("data_hash"))):
                return {"config": candidate | record, "result": upgrade_result(result)}
    return {"config": record, "result": upgrade_result(result)}


def parse_cell(text: str, value_type: type) -> Any:
    if text == "":
        return None
    return text == "True" if value_type is bool else value_type(text.removeprefix("'"))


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
    """Format 3 has torch.distributed.checkpoint's layout, whose own reader unpickles an index."""
    if "shard_checksums" not in checkpoint:
        return checkpoint
    import torch

    directory = path.with_name(checkpoint["shards"])
    for name, checksum in checkpoint["shard_checksums"].items() if verify_checksums else ():
        with open(directory / name, "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                raise ValueError(f"the checksum of {directory.name}/{name} does not match")
    index = IndexUnpickler(io.BytesIO((directory / ".metadata").read_bytes())).load()
    locations: dict = defaultdict(dict)  # tensor → shard's offsets → file and byte range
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
