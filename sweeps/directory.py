"""The directory of a sweep or a probe, and the task that its runs perform.

Its manifest has the dtype, the corpora and the source code that all the runs share. Each run's
config.json is written from the manifest before the run starts, and the run checks its corpus
against that file, so an edit in the middle of a sweep cannot mix two texts.
"""

import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import data
import train
from config import LAYER_SETTINGS, Config, UserError, config_from_record, get_settings
from support import formats
from support.directories import (
    describe_data_change,
    open_output_directory,
    open_run_directory,
    write_record,
    write_result,
)
from support.files import LockBusyError, hash_repr, hold_lock, iterate_numbered_paths, write_json
from support.identity import describe_text, format_run_name, get_run_identity, is_same_text_source
from sweeps import results
from training.flops import count_run_flops
from training.hardware import select_device, select_dtype, use_threads
from training.memory import MAX_CPU_ACTIVATION_BYTES, estimate_model_bytes, measure_sequence_bytes
from training.model_checks import require_causal_model
from training.resolve import fill_derived_settings
from training.run import read_previous_record

TEXT_SETTINGS = ("data", "val_data", "tokenizer", "text_field", "max_tokens", "seq_len")


class Task(NamedTuple):
    """What a sweep needs from a type of model. examples/cnn.py has an example."""

    fill_settings: Callable[[Config], Config]  # validates, and fills in derived settings
    count_flops: Callable[[Config], float]  # of the whole run
    load_data: Callable[[Config, dict | None], Any]  # (config, record) → `hash` and `warnings`
    train: Callable[[Config], dict]  # writes result.json in `config.out`, as `train_and_store` does
    estimate_memory: Callable[[Config], float] = lambda config: 2**30  # bytes
    defaults: dict[str, list] = {}  # settings whose defaults differ from Config's
    script: str = "train.py"  # for the recommended command
    origin: dict | None = None  # the run whose weights every run starts from
    check_models: Callable[[list[Config]], None] = lambda configs: None  # raises early


def train_and_store(load_data: Callable, compute_result: Callable[[Config, Any], dict], config: Config) -> dict:
    """For `Task.train`: lock the run's directory, and store `compute_result(config, data)`."""
    config = replace(config, device=select_device(config.device))
    run_data = load_data(config, read_previous_record(config, None))
    with open_run_directory(config, run_data.hash) as output, use_threads(config.threads):
        return write_result(output.directory, compute_result(config, run_data))


def build_language_model_task(keep_checkpoints: bool = False, origin: dict | None = None) -> Task:
    train_from_scratch = partial(train.train, quiet=True, keep_checkpoint=keep_checkpoints)
    return Task(
        fill_settings=fill_derived_settings,
        count_flops=lambda config: count_run_flops(fill_derived_settings(config)),
        estimate_memory=estimate_run_memory,
        load_data=data.open_corpus,
        train=partial(fine_tune, origin["run"]) if origin else train_from_scratch,
        origin=origin,
        check_models=require_causal_models,
    )


def estimate_run_memory(config: Config) -> float:
    activation_bytes = measure_sequence_bytes(config) * config.batch_size
    if config.device == "cpu":
        activation_bytes = min(activation_bytes, MAX_CPU_ACTIVATION_BYTES)
    return estimate_model_bytes(config) + activation_bytes


def require_causal_models(configs: list[Config]) -> None:
    for config in {tuple(getattr(x, name) for name in LAYER_SETTINGS): x for x in configs}.values():
        require_causal_model(replace(config, device=select_device(config.device)))


def fine_tune(parent: str, config: Config) -> dict:
    """Every setting is passed, so that none is inherited from the parent."""
    return train.train(quiet=True, keep_checkpoint=False, init_from=parent, **vars(config))


class SweepDirectory:
    def __init__(self, path: Path, kind: str, task: Task, manifest: dict, texts: dict[tuple, dict]):
        self.path = path
        self.runs_path = path / ("runs" if kind == "sweep" else kind)
        self.task = task
        self.manifest = manifest
        self.texts = texts  # `get_text_key` → the entry of the manifest's `texts`
        self.stored_runs: dict[str, results.Entry] = {}
        self.run_names: dict[str, str] = {}  # the hash of a run's identity → its directory's name

    def fill_settings(self, config: Config) -> Config:
        dtype = self.manifest["dtype"] if config.dtype == "auto" else config.dtype
        return self.task.fill_settings(replace(config, dtype=dtype))

    def get_data_hash(self, config: Config) -> str:
        return self.texts[get_text_key(config)]["hash"]

    def hash_run(self, config: Config, data_hash: str | None = None) -> str:
        return hash_repr(get_run_identity(config, data_hash or self.get_data_hash(config)), 16)

    def add_stored_runs(self, records: dict[str, dict]) -> None:
        for name, record in records.items():
            with suppress(UserError, KeyError):  # the current code cannot build that run
                self.run_names[self.hash_run(config_from_record(record), record.get("data_hash"))] = name

    def assign_directory(self, config: Config) -> Config:
        """`config` with its derived settings, dtype and `out`. Restores a deleted run's result."""
        config = self.fill_settings(config)
        key = self.hash_run(config)
        if key not in self.run_names:
            candidates = iterate_numbered_paths(Path(format_run_name(config, self.get_data_hash(config))))
            self.run_names[key] = next(x.name for x in candidates if not self.has_ended(x.name))
        directory = self.runs_path / self.run_names[key]
        if self.has_ended(directory.name) and not (directory / "result.json").exists():
            with hold_lock(directory / ".lock"):
                write_json(directory / "config.json", self.stored_runs[directory.name]["config"])
                write_json(directory / "result.json", self.stored_runs[directory.name]["result"])
        return replace(config, out=str(directory))

    def has_ended(self, run_name: str) -> bool:
        return results.has_ended(self.stored_runs.get(run_name, {}))

    def register_run(self, config: Config) -> None:
        """Write the config.json of the run in `config.out`, unless it exists."""
        directory = Path(str(config.out))
        text = self.texts[get_text_key(config)]
        extra = {"data_python": text.get("python"), "val_split": text["val_split"]}
        extra |= {"origin": self.task.origin, "script": self.task.script}
        extra |= {"data_phase": text["data_phase"]} if "data_phase" in text else {}
        with suppress(LockBusyError), hold_lock(directory / ".lock", wait=False):
            if not (directory / "config.json").exists():
                write_record(directory, config, text["hash"], self.manifest["source"], **extra)


def get_text_key(config: Config) -> tuple:
    return tuple(getattr(config, name) for name in TEXT_SETTINGS)


def find_text(manifest: dict | None, description: dict) -> dict:
    texts = manifest["texts"] if manifest else []
    return next((text for text in texts if is_same_text_source(text, description)), {})


def load_text(task: Task, config: Config, manifest: dict | None, sweep_path: Path) -> dict:
    """Load the corpus of `config`, and describe it for the manifest."""
    stored = find_text(manifest, describe_text(config))
    record = None
    if stored:  # in the form of a run's config.json, of which one may have the mixture's sources
        records = (entry["config"] for entry in results.read_runs(sweep_path).values())
        record = next((x for x in records if x.get("data_hash") == stored["hash"]), {})
        record = record | get_settings(config) | {"data_hash": stored["hash"], "val_split": stored["val_split"]}
    corpus = task.load_data(config, record)
    python = platform.python_version() if "builtin" in config.data else None
    text = describe_text(config) | {"python": python, "val_split": "content"}
    text = stored if stored.get("hash") == corpus.hash else text
    if getattr(corpus, "components", ()):  # with it, a run finds each source's stored tokens
        text = text | {"data_phase": data.build_phase_record(corpus)}
    return text | {"hash": corpus.hash, "warnings": list(corpus.warnings)}


def open_sweep(
    out: str | None,
    name: str,
    configs: list[Config],
    task: Task,
    name_configs: list[Config] | None = None,
    kind: str = "sweep",
    window: list[int] | None = None,
) -> SweepDirectory:
    """Open `out`, or runs/`name`, in which a hash of `name_configs` (or `configs`) replaces `*`.

    `kind` is sweep, coords or updates. Only a sweep takes more runs later.
    """
    task.check_models(configs)
    manifest_name = f"{kind}.json"
    out_path = Path(out or "").expanduser()
    stored_manifest = formats.read_record(out_path / manifest_name) if out else None
    configs_by_text = {get_text_key(config): config for config in configs}
    texts = {key: load_text(task, config, stored_manifest, out_path) for key, config in configs_by_text.items()}
    weights_hash = task.origin["weights"] if task.origin else None
    new_manifest: dict = {"format": formats.FORMAT, "version": formats.VERSION, "texts": [], "weights": weights_hash}
    new_manifest["dtype"] = select_dtype(select_device(configs[0].device))  # for every machine

    def build_directory(path: Path, manifest: dict | None) -> SweepDirectory:
        directory = SweepDirectory(path, kind, task, new_manifest | (manifest or {}), texts)
        directory.add_stored_runs(directory.manifest.get("runs", {}))
        return directory

    def find_mismatch(path: Path, manifest: dict | None) -> str | None:
        if (path / "config.json").exists():
            return f"{path} holds a single run, not a sweep or a probe"
        if manifest is None:
            is_foreign = kind == "sweep" and (path / "results.csv").exists()
            return f"{path} has a results.csv that nanohybrid did not write" if is_foreign else None
        if manifest.get("weights") != weights_hash:
            return f"{path} holds runs that started from other weights"
        for key, text in texts.items():
            stored = find_text(manifest, text)
            if stored and stored["hash"] != text["hash"]:
                change = describe_data_change(configs_by_text[key], stored, stored.get("python"))
                return f"{path} holds other runs ({change})"
        if kind == "sweep":
            return None
        directory = build_directory(path, manifest)
        keys = {directory.hash_run(directory.fill_settings(config)) for config in configs}
        is_same_probe = keys == directory.run_names.keys() and manifest.get("window", window) == window
        return None if is_same_probe else f"{path} holds a probe with other settings"

    run_names = [format_run_name(x, texts[get_text_key(x)]["hash"]) for x in name_configs or configs]
    default_name = name.replace("*", hash_repr(run_names + (window or [])))
    lookup_config = replace(configs[0], out=out)
    with open_output_directory(lookup_config, default_name, manifest_name, find_mismatch, wait=True) as output:
        directory = build_directory(output.directory, output.record)
        manifest = directory.manifest
        other_texts = [x for x in manifest["texts"] if not find_text({"texts": texts.values()}, x)]
        manifest |= {"source": output.source, "texts": [*other_texts, *texts.values()]}
        if kind == "sweep":
            planned = [asdict(directory.fill_settings(x)) | {"data_hash": directory.get_data_hash(x)} for x in configs]
            directory.stored_runs = results.read_runs(directory.path, planned)
            records = {name: entry["config"] for name, entry in directory.stored_runs.items()}
            directory.add_stored_runs({name: x for name, x in records.items() if "data_hash" in x})
        else:
            runs = map(directory.assign_directory, configs)
            manifest |= {"window": window, "runs": {Path(str(x.out)).name: get_settings(x) for x in runs}}
        write_json(directory.path / manifest_name, manifest)
        if kind == "sweep":
            results.save_results(directory.path, directory.stored_runs)
    for line in dict.fromkeys([*output.messages, *(x for text in texts.values() for x in text["warnings"])]):
        print(line)
    return directory
