"""The requested config, including that of a run that continues another: --extend and --init-from.

The run that is continued is called the parent. It is only read.
"""

import os
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import param
from config import (
    EXECUTION_SETTINGS,
    LAYER_SETTINGS,
    RECIPES,
    Config,
    UserError,
    config_from_record,
    format_flag,
    get_non_default_settings,
    get_settings,
)
from data import tokens
from optim import get_cooldown_steps, get_warmup_steps
from support.directories import (
    BRANCH_NAME,
    CHECKPOINT_NAME,
    read_result,
    read_run_record,
    read_trained_record,
)
from support.files import hash_repr
from support.identity import get_run_identity
from training.checkpoint import read_checkpoint
from training.flops import build_cached_meta_model, build_meta_model, count_bigram_rows
from training.resolve import fill_derived_settings

FINE_TUNING_LR_FACTOR = 0.3  # relative to the LR for training from scratch


def build_requested_config(
    config: Config | None, settings: dict, extend: str | os.PathLike | None, init_from: str | os.PathLike | None
) -> tuple[Config, dict | None]:
    """Combine `train`'s arguments into one config. Also returns config.json's `origin`."""
    build_cached_meta_model.cache_clear()  # a script may have changed `BLOCKS` since its last run
    if unknown_names := settings.keys() - vars(Config()).keys():
        raise UserError(f"{unknown_names.pop()} is not a setting")
    if extend and init_from:
        raise UserError("--extend and --init-from are mutually exclusive")
    if config:
        execution_settings = {name: getattr(config, name) for name in EXECUTION_SETTINGS}
        settings = get_non_default_settings(get_settings(config)) | execution_settings | settings
    if not (extend or init_from):
        return use_stored_tokenizer(Config(**settings)), None

    directory = Path(str(extend or init_from)).expanduser()
    kind = "extend" if extend else "init_from"
    if child := find_resumable_child(directory, kind, settings):
        return child
    record = read_trained_record(directory)
    parent = config_from_record(record)
    if settings.get("out") and Path(settings["out"]).expanduser().resolve().is_relative_to(directory.resolve()):
        raise UserError(f"--out must be outside {directory}: a parent run is read-only")
    tokenizer = str(settings.get("tokenizer", parent.tokenizer))
    if tokens.get_tokenizer_id(tokenizer) != tokens.get_tokenizer_id(parent.tokenizer):
        raise UserError(f"--tokenizer {tokenizer} differs from the tokenizer of {directory}")

    build_config = build_extension_config if extend else build_fine_tuning_config
    config = build_config(parent, settings, directory)
    file_name = select_extension_checkpoint(parent, directory) if extend else CHECKPOINT_NAME
    origin = {
        "kind": kind,
        "run": str(directory.resolve()),
        "file": file_name,
        "step": read_checkpoint(directory / file_name, verify_checksums=False)["step"],
        "finished": bool(read_result(directory)),
        "weights": hash_checkpoint(directory / file_name, bool(extend)),
        "data_hash": record["data_hash"],
        "corpora": [*(record.get("origin") or {}).get("corpora", []), record["data_hash"]],
        "identity": hash_identity(record),
    }
    return config, origin


def use_stored_tokenizer(config: Config) -> Config:
    """A run resumes with its copy of the tokenizer if the original is no longer readable."""
    stored_path = Path(config.out or "", "tokenizer.json").expanduser()
    if config.out and config.tokenizer and tokens.is_custom(config.tokenizer) and stored_path.exists():
        try:
            tokens.read_tokenizer_json(config.tokenizer)
        except UserError:
            return replace(config, tokenizer=str(stored_path))
    return config


def hash_checkpoint(path: Path, is_extension: bool) -> str:
    with zipfile.ZipFile(path) as archive:  # the tensors' checksums identify them
        return hash_repr([is_extension, *(entry.CRC for entry in archive.infolist() if "/data/" in entry.filename)], 16)


def hash_identity(record: dict) -> str:
    return hash_repr([get_run_identity(config_from_record(record), record["data_hash"]), record.get("origin")], 16)


def find_resumable_child(parent_directory: Path, kind: str, settings: dict) -> tuple[Config, dict] | None:
    """The run in --out, if it has a checkpoint, and its parent is gone or has trained further."""
    out = Path(settings.get("out") or "").expanduser()
    record = read_run_record(out) if settings.get("out") and (out / CHECKPOINT_NAME).exists() else None
    origin = record and record.get("origin")
    if not record or not origin or (origin["run"], origin["kind"]) != (str(parent_directory.resolve()), kind):
        return None
    if parent := read_run_record(parent_directory):
        is_same_parent = origin.get("identity", hash_identity(parent)) == hash_identity(parent)
        if origin["finished"] or read_result(out) or not is_same_parent:  # use the current weights
            return None
    return use_stored_tokenizer(Config(**get_settings(config_from_record(record)) | settings)), origin


def check_settings_unchanged(parent: Config, settings: dict, names: list[str], reason: str) -> None:
    stored = get_settings(parent)
    requested = Config(**stored | {name: settings[name] for name in names if name in settings})
    for name in names:
        value = getattr(requested, name)
        if value != stored[name]:
            raise UserError(f"{format_flag(name)} {value} is invalid: {reason}, which has {stored[name]}")


def build_extension_config(parent: Config, settings: dict, directory: Path) -> Config:
    """The parent's config with more steps. Values derived from the old length are pinned."""
    # Paths are compared by content.
    mutable_names = ("steps", "tokens_per_parameter", "data", "val_data", "tokenizer")
    fixed_names = [name for name in get_settings(parent) if name not in mutable_names]
    check_settings_unchanged(parent, settings, fixed_names, f"--extend continues {directory}")
    pinned_settings: dict[str, Any] = {"warmup": None, "warmup_steps": get_warmup_steps(parent)}
    if parent.steps_power or parent.decay_rule == "timescale":
        pinned_settings["horizon"] = parent.horizon or parent.steps
    pinned_settings["tokens_per_parameter"] = settings.get("tokens_per_parameter")
    config = Config(**get_settings(parent) | settings | pinned_settings)
    if fill_derived_settings(config).steps <= parent.steps:
        raise UserError(f"--extend needs --steps above the {parent.steps} of {directory}: steps count from its start")
    return config


def select_extension_checkpoint(parent: Config, directory: Path) -> str:
    """The latest checkpoint that a longer run would also have produced, or else the last."""
    latest = read_checkpoint(directory / CHECKPOINT_NAME, verify_checksums=False)
    has_decayed = parent.schedule == "wsd" and latest["step"] > parent.steps - get_cooldown_steps(parent)
    if has_decayed and (directory / BRANCH_NAME).exists():
        return BRANCH_NAME
    if not latest["optimizer"] and not (parent.optimizer == "sgd" and parent.momentum == 0):
        raise UserError(f"{directory} has no optimizer state, so it cannot be extended: --init-from loads its weights")
    return CHECKPOINT_NAME


def build_fine_tuning_config(parent: Config, settings: dict, directory: Path) -> Config:
    """The parent's settings are the defaults, except for its length, data options and LR."""
    reason = f"--init-from takes the architecture from {directory}"
    check_settings_unchanged(parent, settings, ["width", "depth", *LAYER_SETTINGS], reason)
    excluded_names = ["steps", "tokens_per_parameter", "switch_step", "lr", "dtype"]
    if "data" in settings:
        excluded_names += ["val_data", "text_field", "max_tokens"]
    if settings.get("recipe", parent.recipe) != parent.recipe:
        excluded_names += RECIPES["paper"].keys() - set(LAYER_SETTINGS)
    if parent.warmup_steps != RECIPES[parent.recipe]["warmup_steps"]:  # pinned for another length
        excluded_names.append("warmup_steps")
    inherited_settings = {k: x for k, x in get_settings(parent).items() if k not in excluded_names}
    if settings.get("recipe", parent.recipe) != parent.recipe:  # its default differs by recipe
        inherited_settings["bigram_rows"] = count_bigram_rows(build_meta_model(parent))
    # A short horizon would raise the weight decay.
    inherited_settings["horizon"] = parent.horizon or parent.steps
    config = Config(**inherited_settings | settings)

    for get_scale in param.attention_scale, param.logit_scale:
        if get_scale(config) != get_scale(parent):
            name = get_scale.__name__.replace("_", " ")
            raise UserError(f"--scheme {config.scheme} changes the {name} that {directory} was trained with")
    if "lr" in settings:
        return config
    has_same_rules = all(getattr(config, x) == getattr(parent, x) for x in ("scheme", "optimizer", "muon_recipe"))
    base_lr = parent.lr if has_same_rules else param.get_default_lr(config)
    return replace(config, lr=float(f"{FINE_TUNING_LR_FACTOR * base_lr:.3g}"))
