"""The LR search of sweep.py --search and of tune.py: bracket the optimum on each proxy, from small to large."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import data
import param
from analysis.curves import Curve, Run, compute_mean_curves
from config import Config
from sweeps.directory import SweepDirectory
from sweeps.scheduler import Scheduler, map_in_threads

MAX_TRIALS = 16  # LRs per proxy
PLATEAU_RATIO = 1.02  # losses within this ratio of each other are within the noise, and locate no optimum
INSTABILITY_RATIO = 1.3  # at a stable optimum, the next lower LR's loss is within this ratio of the best
MAX_EPOCHS = 4  # up to about this many, repeated tokens are nearly as useful as new ones
MIN_VAL_TOKENS = 2048  # with fewer, val_loss cannot rank LRs

Evaluate = Callable[[list[Config]], list[float]]  # trains them concurrently; val_loss is infinite after divergence
Trials = list[tuple[Config, float]]  # runs, each with its val_loss


class LRGrid(NamedTuple):
    """The LRs that a search may try, indexed in increasing order."""

    get_lr: Callable[[int], float]
    get_nearest_index: Callable[[float], int]


HALF_DECADE_GRID = LRGrid(param.get_grid_lr, param.get_grid_index)
OCTAVE_GRID = LRGrid(lambda index: float(f"{2.0**index:.3g}"), lambda lr: round(math.log2(lr)))


class Proxy(NamedTuple):
    """One model to tune."""

    configs: list[Config]  # one per seed
    start_lr: float
    default_lr: float | None  # must be tried before the search ends. None: a bracket around `start_lr` suffices
    max_trials: int = MAX_TRIALS


def build_evaluator(directory: SweepDirectory, scheduler: Scheduler) -> Evaluate:
    def compute_val_losses(configs: list[Config]) -> list[float]:
        results = scheduler.run_configs([directory.assign_directory(config) for config in configs])
        scheduler.raise_failures()
        return [result["val_loss"] if result["status"] == "done" else math.inf for result in results]

    return compute_val_losses


def search_lrs(
    get_next_proxies: Callable[[list[Trials]], list[Proxy]], compute_val_losses: Evaluate, grid: LRGrid
) -> list[Trials]:
    """Each proxy's trials. `get_next_proxies` sees the trials so far, and returns the proxies to tune concurrently."""
    history: list[Trials] = []
    while proxies := get_next_proxies(history):
        history += map_in_threads(lambda proxy: tune_proxy(proxy, compute_val_losses, grid), proxies)
    return history


def tune_proxy(proxy: Proxy, compute_val_losses: Evaluate, grid: LRGrid) -> Trials:
    trials: Trials = []
    seed_count = len(proxy.configs)

    def get_mean_losses(indices: list[int]) -> list[float]:
        configs = [replace(config, lr=grid.get_lr(index)) for index in indices for config in proxy.configs]
        losses = compute_val_losses(configs)
        trials.extend(zip(configs, losses, strict=True))
        return [fmean(losses[start : start + seed_count]) for start in range(0, len(losses), seed_count)]

    default_index = None if proxy.default_lr is None else grid.get_nearest_index(proxy.default_lr)
    bracket_optimum(get_mean_losses, grid.get_nearest_index(proxy.start_lr), default_index, proxy.max_trials)
    return trials


def bracket_optimum(
    get_losses: Callable[[list[int]], list[float]],
    start_index: int,
    default_index: int | None,
    max_trials: int = MAX_TRIALS,
) -> dict[int, float]:
    """Grid index → loss, for each index tried. The indices that are certain to be needed are tried concurrently."""
    indices = [start_index - 1, start_index] + ([start_index + 1] if default_index is None else [])
    losses = dict(zip(indices, get_losses(indices), strict=True))
    while len(losses) < max_trials and (index := select_next_index(losses, start_index, default_index)) is not None:
        (losses[index],) = get_losses([index])
    return losses


def select_next_index(losses: dict[int, float], start_index: int, default_index: int | None) -> int | None:
    """The next grid index to try, or None once an optimum is bracketed."""
    best_index = min(losses, key=losses.__getitem__)
    min_index = min(losses)
    max_index = max(losses)
    if math.isinf(losses[best_index]):
        return min_index - 2
    for neighbor in (best_index - 1, best_index + 1):
        if neighbor not in losses:
            return neighbor
    if default_index is None:
        return None
    if all(loss < PLATEAU_RATIO * losses[best_index] for loss in losses.values() if math.isfinite(loss)):
        # The loss is flat both far below and far above the optimum, so widen the range in both directions.
        should_decrease = math.isinf(losses[max_index]) or start_index - min_index < max_index - start_index
        return min_index - 1 if should_decrease else max_index + 1
    if losses[best_index - 1] > INSTABILITY_RATIO * losses[best_index] and best_index - min_index < 3:
        return min_index - 1  # the best run may be an outlier among unstable runs
    return None if default_index in losses else default_index


def trials_to_runs(trials: Trials) -> list[Run]:
    return [Run(config.width, config.lr, loss, str(config.seed)) for config, loss in trials]


def trials_to_curve(trials: Trials) -> Curve:
    (curve,) = compute_mean_curves(trials_to_runs(trials)).values()
    return curve


def format_curve(curve: Curve) -> str:
    return ", ".join(f"{lr:g} → {loss:.4f}".replace("inf", "diverged") for lr, loss in curve.items())


def find_corpus_error(corpus: data.Corpus, config: Config) -> str | None:
    """An error message if `corpus` is too small for proxies to predict the run of `config`, or else None."""
    if len(corpus.val) < MIN_VAL_TOKENS:
        return (
            f"too little text: validation needs {MIN_VAL_TOKENS:,} tokens, and has {len(corpus.val):,}. "
            f"Use a corpus of {10 * MIN_VAL_TOKENS:,} tokens, or --val-data"
        )
    if config.val_tokens < MIN_VAL_TOKENS:
        return f"too few validation tokens to rank LRs: use --val-tokens {MIN_VAL_TOKENS}"
    epochs = config.steps * config.tokens_per_step / data.measure_supply(corpus, config).unique_token_count
    if epochs > MAX_EPOCHS:
        return (
            f"too little text: the run would take {epochs:.3g} epochs, and the limit is {MAX_EPOCHS}. "
            f"Use a corpus of {math.ceil(config.steps * config.tokens_per_step / MAX_EPOCHS):,} tokens, "
            f"or --steps {math.floor(config.steps * MAX_EPOCHS / epochs)}"
        )
    return None
