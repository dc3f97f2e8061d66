"""The interface between a sweep and a model type. This is the language model's task; examples/cnn.py has another."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import data
import train
from config import LAYER_SETTINGS, Config
from training.device import select_device
from training.flops import count_run_flops
from training.memory import MAX_CPU_ACTIVATION_BYTES, estimate_model_bytes, measure_sequence_bytes
from training.model_checks import require_causal_model
from training.resolve import fill_derived_settings
from training.run import load_run_corpus
from training.source_hash import Source


class Task(NamedTuple):
    fill_settings: Callable[[Config], Config]  # validates a config, and fills in its derived settings
    count_flops: Callable[[Config], float]  # of the whole run
    estimate_memory: Callable[[Config], float]  # bytes
    load_data: Callable[[Config, dict | None], Any]  # (config, a stored record) → data with a `hash` and `warnings`
    source: Source  # the source files whose hashes key the results
    train: Callable[[Config], dict]  # writes result.json in `config.out`
    defaults: dict[str, list] = {}  # settings whose defaults differ from Config's
    script: str = "train.py"  # for the recommended command
    origin: dict | None = None  # the run whose weights every run starts from
    check_models: Callable[[list[Config]], None] = lambda configs: None  # raises before any run starts

    @property
    def weights_hash(self) -> str | None:
        return self.origin["weights"] if self.origin else None


def estimate_run_memory(config: Config) -> float:
    activation_bytes = measure_sequence_bytes(config) * config.batch_size
    if config.device == "cpu":
        activation_bytes = min(activation_bytes, MAX_CPU_ACTIVATION_BYTES)
    return estimate_model_bytes(config) + activation_bytes


def require_causal_models(configs: list[Config]) -> None:
    for config in {tuple(getattr(x, name) for name in LAYER_SETTINGS): x for x in configs}.values():
        require_causal_model(replace(config, device=select_device(config.device)))


def load_corpus(config: Config, record: dict | None) -> data.Corpus:
    return load_run_corpus(config, partial(data.load_without_tails, config), record)


def fine_tune(parent_directory: str, config: Config) -> dict:
    """Every setting is passed, so that none is inherited from the parent."""
    return train.train(quiet=True, keep_checkpoint=False, init_from=parent_directory, **vars(config))


def build_language_model_task(keep_checkpoints: bool = False, origin: dict | None = None) -> Task:
    train_from_scratch = partial(train.train, quiet=True, keep_checkpoint=keep_checkpoints)
    return Task(
        fill_settings=fill_derived_settings,
        count_flops=lambda config: count_run_flops(fill_derived_settings(config)),
        estimate_memory=estimate_run_memory,
        load_data=load_corpus,
        source=train.SOURCE,
        train=partial(fine_tune, origin["run"]) if origin else train_from_scratch,
        origin=origin,
        check_models=require_causal_models,
    )
