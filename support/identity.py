"""Run identity and run names, both derived from a config's settings and its data hash."""

import re
from dataclasses import fields
from pathlib import Path

from config import EXECUTION_SETTINGS, Config
from support.files import hash_repr

# The settings that determine what a run computes.
SETTINGS = [field.name for field in fields(Config) if field.name not in EXECUTION_SETTINGS]
NAMED_TOKENIZERS = ("bytes", "gpt2-4k", "gpt2", "cl100k_base", "gpt-neox")


def get_settings(config: Config) -> dict:
    return {name: getattr(config, name) for name in SETTINGS}


def config_from_record(record: dict) -> Config:
    """A setting that is newer than the record takes its default."""
    return Config(**{field.name: record[field.name] for field in fields(Config) if field.name in record})


def get_run_identity(config: Config, data_hash: str) -> dict:
    """The settings, with the tokens' hash instead of every path: a corpus is identified by its content."""
    paths = {"data": data_hash, "val_data": None}
    if config.tokenizer not in NAMED_TOKENIZERS:
        paths["tokenizer"] = "a file"
    return get_settings(config) | paths


def describe_text(config: Config) -> dict:
    """The settings that select a run's tokens: --data as given and as an absolute path, and how it is read."""
    recall_length = config.seq_len if config.data == "recall" else None
    options = [config.tokenizer, config.max_tokens, config.text_field, resolve_path(config.val_data), recall_length]
    return {"spelt": config.data, "path": resolve_path(config.data), "how": options}


def is_same_text_source(first: dict, second: dict) -> bool:
    """Whether two results of `describe_text` name the same files and read them in the same way."""
    return (first["spelt"] == second["spelt"] or first["path"] == second["path"]) and first["how"] == second["how"]


def resolve_path(data: str | None) -> str | None:
    """A name such as `builtin`, or a mixture, is returned unchanged."""
    return str(Path(data).expanduser().resolve()) if data and Path(data).expanduser().exists() else data


def get_non_default_settings(settings: dict) -> dict:
    """The settings that differ from their recipe's defaults."""
    defaults = get_settings(Config(recipe=settings["recipe"])) | {"recipe": "paper"}
    return {name: value for name, value in settings.items() if value != defaults[name]}


def format_run_name(config: Config, data_hash: str | None = None, weights_hash: str | None = None) -> str:
    """A run's default directory name. Defaults are excluded from its hash, so a new setting renames no run."""
    settings = get_run_identity(config, data_hash) if data_hash and config.data != "builtin" else get_settings(config)
    hashed_items = sorted(get_non_default_settings(settings).items())
    if weights_hash:
        hashed_items.append(("origin", weights_hash))
    prefix = f"{config.arch[:16]}-w{config.width}-d{config.depth}-{config.scheme}-lr{config.lr:g}"
    return re.sub(r"[^\w.+-]", "_", prefix) + "-" + hash_repr(hashed_items)
