"""The LR search of sweep.py --search and tune.py: bracket the optimum on each proxy in turn."""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import data
import param
from analysis import extrapolate
from analysis.curves import Curve, Run, compute_mean_curves, find_optimum
from analysis.extrapolate import Estimate
from analysis.verdict import decide_verdict
from batches import Corpus, list_components
from config import Config, UserError
from sweeps import grid
from sweeps.directory import Task
from sweeps.results import format_command
from training.flops import count_run_flops

MAX_TRIALS = 16  # LRs per proxy
MAX_TUNING_TRIALS = 10  # in tune.py
PLATEAU_RATIO = 1.02  # losses within this ratio are within the noise, and locate no optimum
INSTABILITY_RATIO = 1.3  # at a stable optimum, the next lower LR's loss is within this ratio
MAX_EPOCHS = 4  # up to about this many, repeated tokens are nearly as useful as new ones
MIN_VAL_TOKENS = 2048  # with fewer, val_loss cannot rank LRs

Evaluate = Callable[[list[Config]], list[float]]  # concurrent runs → val_loss, inf if diverged
Trials = list[tuple[Config, float]]  # runs, each with its val_loss
MAX_DRIFT_FACTOR = 2.5  # of the optimum, from the widest proxy to the target
BASELINE_GRID_SIZE = 7  # LRs of a sweep at the target width, to compare the search's cost with


class LRGrid(NamedTuple):
    """The LRs that a search may try, indexed in increasing order."""

    get_lr: Callable[[int], float]
    get_nearest_index: Callable[[float], int]


HALF_DECADE_GRID = LRGrid(param.get_grid_lr, param.get_grid_index)
OCTAVE_GRID = LRGrid(lambda index: float(f"{2.0**index:.3g}"), lambda lr: round(math.log2(lr)))


class LRSearch:
    """The runs on proxies, from small to large. Each search starts from the earlier results."""

    def __init__(self, compute_val_losses: Evaluate, grid: LRGrid = OCTAVE_GRID):
        self.compute_val_losses = compute_val_losses
        self.grid = grid
        self.curves: dict[Config, Curve] = {}  # a proxy that has a single LR was not tuned

    def run_trials(
        self, configs: list[Config], start_lr: float, default_lr: float | None, max_trials: int = MAX_TRIALS
    ) -> Trials:
        """Bracket one proxy's optimum. `configs` are its seeds. `default_lr` must be tried."""
        trials: Trials = []

        def get_mean_losses(indices: list[int]) -> list[float]:
            runs = [replace(x, lr=self.grid.get_lr(index)) for index in indices for x in configs]
            losses = self.compute_val_losses(runs)
            trials.extend(zip(runs, losses, strict=True))
            return [fmean(seeds) for seeds in itertools.batched(losses, len(configs), strict=False)]

        default_index = None if default_lr is None else self.grid.get_nearest_index(default_lr)
        bracket_optimum(get_mean_losses, self.grid.get_nearest_index(start_lr), default_index, max_trials)
        return trials

    def tune_proxy(self, config: Config, max_trials: int) -> None:
        """Start from the LR that is predicted for it."""
        start_lr = param.get_base_lr(config)
        with suppress(UserError):
            start_lr = self.predict_lr(config).value
        default_lr = None if self.curves else param.get_default_lr(config)
        trials = self.run_trials([config], start_lr, default_lr, min(MAX_TUNING_TRIALS, max_trials))
        self.curves[config] = trials_to_curve(trials)
        if not find_optimum(self.curves[config]):
            raise UserError("a proxy diverged at every LR that the budget allowed: pass a lower initial --lr")

    def train_proxies(self, configs: list[Config]) -> None:
        """Train each once, at its predicted LR."""
        lrs = [round_lr(self.predict_lr(config)) for config in configs]
        losses = self.compute_val_losses([replace(config, lr=lr) for config, lr in zip(configs, lrs, strict=True)])
        self.curves |= {x: {lr: loss} for x, lr, loss in zip(configs, lrs, losses, strict=True)}

    def predict_lr(self, config: Config) -> Estimate:
        """Extrapolate the proxies' best LRs to `config`. The prior is that they do not drift."""
        curves = self.curves
        prior_std = 0.05 if config.depth_power and config.batch_power and config.steps_power else 0.12
        if param.get_scheme(config)["lr"] == 1 and config.optimizer != "sgd":
            # Under sp, LR × width is constant. Its curves are noisy, so the prior weighs more.
            curves = {x: {lr * x.width / config.width: loss for lr, loss in curves[x].items()} for x in curves}
            prior_std = 0.04
        curves_by_flops = {(count_run_flops(x),): curves[x] for x in curves if len(curves[x]) > 1}
        try:
            return extrapolate.predict_best_lr(curves_by_flops, {"FLOPs": count_run_flops(config)}, prior_std)
        except extrapolate.InsufficientDataError as error:
            raise UserError(f"the proxies give no LR ({error}): raise --budget, or pass an initial --lr") from None

    def count_spent_flops(self) -> float:
        return sum(count_run_flops(config) * len(curve) for config, curve in self.curves.items())


def round_lr(lr: Estimate) -> float:
    return float(f"{lr.value:.2g}")


def bracket_optimum(
    get_losses: Callable[[list[int]], list[float]],
    start_index: int,
    default_index: int | None,
    max_trials: int = MAX_TRIALS,
) -> dict[int, float]:
    """Grid index → loss. The indices that are certain to be needed are tried concurrently."""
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
    if all(x < PLATEAU_RATIO * losses[best_index] for x in losses.values() if math.isfinite(x)):
        # The loss is flat both far below and far above the optimum, so widen both ways.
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
    return ", ".join(f"{lr:g} → {curve[lr]:.4f}".replace("inf", "diverged") for lr in curve)


def find_corpus_error(corpus: Corpus, config: Config) -> str | None:
    """An error message if `corpus` is too small for proxies to predict the run, or else None."""
    if len(corpus.val) < MIN_VAL_TOKENS:
        return (
            f"too little text: validation needs {MIN_VAL_TOKENS:,} tokens, and has {len(corpus.val):,}. "
            f"Use a corpus of {40 * MIN_VAL_TOKENS:,} tokens, or --val-data"
        )
    if config.val_tokens < MIN_VAL_TOKENS:
        return f"too few validation tokens to rank LRs: use --val-tokens {MIN_VAL_TOKENS}"
    for name, weight, source, _ in list_components(corpus, config.data):
        token_count = weight * config.steps * config.tokens_per_step
        epochs = token_count / data.count_unique_tokens(source)
        if epochs > MAX_EPOCHS:
            return (
                f"too little text: the run would take {epochs:.3g} epochs of {name}, and the limit is {MAX_EPOCHS}. "
                f"That needs {math.ceil(token_count / MAX_EPOCHS):,} tokens, "
                f"or --steps {math.floor(config.steps * MAX_EPOCHS / epochs)}"
            )
    return None


def add_second_width(configs: list[Config]) -> list[Config]:
    """Transfer needs two widths, so a family with one also gets twice that width."""
    families = [x for x in grid.group_by_family(configs) if len({config.width for config in x}) == 1]
    return configs + [replace(x, width=2 * x.width) for family in families for x in family]


def check_target_width(configs: list[Config], width: int, task: Task) -> None:
    if width < max(config.width for config in configs):
        raise UserError(f"--target-width {width} is less than the width of the widest proxy")
    for config in configs:
        task.fill_settings(replace(config, width=width))


def search_widths(family: list[Config], compute_val_losses: Evaluate) -> Trials:
    """sweep.py --search: tune each width, starting from the previous width's optimum."""
    search = LRSearch(compute_val_losses, HALF_DECADE_GRID)
    all_trials = []
    start_lr: float | None = family[0].lr
    for width in sorted({config.width for config in family}):
        configs = [config for config in family if config.width == width]
        default_lr = param.get_default_lr(configs[0])
        trials = search.run_trials(configs, start_lr or default_lr, default_lr)
        start_lr = find_optimum(trials_to_curve(trials))
        all_trials += trials
    return all_trials


def format_width_recommendation(
    trials: Trials, target_width: int | None, task: Task, corpus_error: str | None = None
) -> list[str]:
    """The curves, and then the target's command or the reason why there is none."""
    runs = trials_to_runs(trials)
    curves = compute_mean_curves(runs)
    verdict, reason, _ = decide_verdict(runs, "width")
    lines = [f"width {width}: {format_curve(curve)}" for width, curve in curves.items()]
    if corpus_error:
        return [*lines, f"No recommendation, because of {corpus_error}."]
    if verdict == "drifts":
        return [*lines, f"No recommendation, because the optimum drifts: {reason}. tune.py extrapolates a drift."]
    if verdict == "inconclusive":
        return [*lines, f"No recommendation, because the verdict is inconclusive: {reason}."]
    best_lr = find_optimum(curves[max(curves)])
    assert best_lr
    if target_width is None:
        return [*lines, f"The best LR is {best_lr:g}: {reason}."]

    # A drift that is negligible between the proxies can still accumulate up to the target width.
    try:
        curves_by_size = {(width,): curve for width, curve in curves.items()}
        predicted_lr = extrapolate.predict_best_lr(curves_by_size, {"width": target_width}).value
    except extrapolate.InsufficientDataError as error:
        return [*lines, f"No recommendation, because {error}."]
    if not best_lr / MAX_DRIFT_FACTOR < predicted_lr < best_lr * MAX_DRIFT_FACTOR:
        drift = f"the optimum drifts, and would be near {predicted_lr:.2g} at width {target_width}"
        return [*lines, f"No recommendation, because {drift}. tune.py extrapolates a drift."]
    target = replace(trials[0][0], width=target_width, lr=best_lr)
    total_flops = sum(task.count_flops(config) for config, _ in trials) + task.count_flops(target)
    saved_fraction = 1 - total_flops / (BASELINE_GRID_SIZE * task.count_flops(target))
    comparison = f"{abs(saved_fraction):.0%} {'less' if saved_fraction > 0 else 'more'}"
    return [
        *lines,
        f"{reason}. At width {target_width}, run:",
        f"    {format_command(target, task.script)}",
        f"The {len(trials)} proxy runs and that run take {comparison} "
        f"compute than {BASELINE_GRID_SIZE} LRs at width {target_width}.",
    ]
