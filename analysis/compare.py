"""Compare groups, each at its best LR: training methods on one model, and models on one task."""

import math
from collections import defaultdict
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from analysis.curves import Curve, Run, compute_paired_difference, find_optimum, group_by_cell
from analysis.transfer_law import Fit
from analysis.verdict import MIN_Z_SCORE
from config import LAYER_SETTINGS, RECIPES, SETTINGS, SWITCHES, Config, list_settings

# These define the data and the compute budget. Settings in neither list define the training method.
TASK_SETTINGS = ["width", "depth", "val_split", *list_settings("data")]


class Group(NamedTuple):
    """One experiment: the runs that differ only in size, LR and seed, and their analysis."""

    summary: dict  # what --json prints
    runs: list[Run]
    curves: dict[Any, Curve]
    fit: Fit | None
    rows: list[dict[str, str]]  # the table's cells for each run
    scaling_law: Any = None  # under --scaling-law: the law and the target's point, for the figure

    @property
    def title(self) -> str:
        settings = self.summary["group"]
        labels = []
        for name, value in settings.items():
            if not is_implied_setting(name, settings):
                labels.append(value if name in ("recipe", "arch", "scheme", "optimizer") else f"{name} {value}")
        return ", ".join(labels) or ("defaults" if settings else "all runs")

    def find_row(self, size: Any, lr: float | None) -> dict[str, str]:
        """The cells of a run at that size and LR, if there is one."""
        rows = (row for run, row in zip(self.runs, self.rows, strict=True) if (run.size, run.lr) == (size, lr))
        return next(rows, {})


def is_implied_setting(name: str, settings: dict[str, str]) -> bool:
    """Whether a title can omit the setting `name`: it is disabled, or the recipe's default."""
    value = settings[name]
    recipe = settings.get("recipe")
    if recipe == "paper" and "scheme" in settings and name in ("recipe", "scheme"):
        return name == "recipe"  # runs of the `paper` recipe are titled by their scheme
    if name in (*RECIPES["paper"], "weight_decay", "clip"):
        return value == "" or (recipe in RECIPES and value == str(getattr(Config(recipe=recipe), name)))  # type: ignore[arg-type]
    if name == "muon_recipe":
        return settings.get("optimizer", "muon") != "muon"
    return value in ("", "False") or (name in SWITCHES and value == "scheme")


def partition_comparable(groups: list[Group], free_settings: list[str] | None = None) -> list[list[Group]]:
    """Sets of groups that differ only in `free_settings`, by default the training method."""
    fixed_settings = [*LAYER_SETTINGS, *TASK_SETTINGS]
    if free_settings is not None:
        fixed_settings = [name for name in (*SETTINGS, "val_split") if name not in free_settings]
    partitions = defaultdict(list)
    for group in groups:
        settings = group.summary["group"]
        partitions[tuple(settings.get(name) for name in fixed_settings)].append(group)
    return list(partitions.values())


def get_tuned_losses(group: Group, size: Any) -> dict[str, float]:
    """seed → loss, at the size's best LR."""
    return group_by_cell(group.runs)[size].get(find_optimum(group.curves[size]) or 0, {})


def compute_differences_from_best(groups: list[Group], size: Any) -> list[dict | None]:
    """Each group's paired difference from the best group, with its standard error."""
    tuned_losses = [get_tuned_losses(group, size) for group in groups]

    def compute_difference(losses: dict[str, float], reference: dict[str, float]) -> dict | None:
        difference, error = compute_paired_difference(losses, reference)
        return None if difference is None else {"loss": difference, "error": error}

    def compute_max_difference(losses: dict[str, float]) -> float:
        differences = [compute_difference(losses, x) for x in tuned_losses if x is not losses]
        return max((x["loss"] for x in differences if x), default=math.inf)

    # Means over different seeds are not comparable, so select the best by minimax.
    best_losses = min(tuned_losses, key=compute_max_difference)
    if compute_max_difference(best_losses) == math.inf:  # no two share a seed
        return [None] * len(tuned_losses)
    return [compute_difference(losses, best_losses) for losses in tuned_losses]


def add_training_comparison(groups: list[Group]) -> None:
    """Set summary["behind"]: the difference from the model's best training, at the last size."""
    for same_model in partition_comparable(groups):
        by_size = defaultdict(list)
        for group in same_model:
            by_size[list(group.curves)[-1]].append(group)
        for size, same_size in by_size.items():
            differences = compute_differences_from_best(same_size, size)
            for group, difference in zip(same_size, differences, strict=True):
                group.summary["behind"] = difference


def add_model_comparison(groups: list[Group]) -> None:
    """Set summary["behind_best_model"]: by size, the difference from the best model."""
    for same_training in partition_comparable(groups, free_settings=LAYER_SETTINGS):
        by_size = defaultdict(list)
        for group in same_training:
            group.summary["behind_best_model"] = {}
            for size in group.curves:
                by_size[size].append(group)
        for size, same_size in by_size.items():
            if len({tuple(group.summary["group"].get(name) for name in LAYER_SETTINGS) for group in same_size}) > 1:
                differences = compute_differences_from_best(same_size, size)
                for group, difference in zip(same_size, differences, strict=True):
                    group.summary["behind_best_model"][str(size)] = difference


def add_compute_comparison(groups: list[Group]) -> None:
    """Set summary["at_equal_flops"]: the loss and tokens at the most FLOPs that all models have."""
    for same_training in partition_comparable(groups, [*LAYER_SETTINGS, "steps", "depth"]):
        curves = [list_compute_points(group.summary) for group in same_training]
        if len(curves) < 2 or not all(curves):
            continue
        flops = min(curve[-1][0] for curve in curves)
        if flops < 0.98 * max(curve[0][0] for curve in curves):  # their ranges do not overlap
            continue
        for group, curve in zip(same_training, curves, strict=True):
            log_flops, *log_columns = np.log(curve).T
            loss, tokens = (math.exp(np.interp(math.log(flops), log_flops, column)) for column in log_columns)
            seed_count = min(len(get_tuned_losses(group, size)) for size in group.curves)
            error = loss * group.summary["noise_percent"] / 100 / math.sqrt(max(1, seed_count))
            group.summary["at_equal_flops"] = dict(flops=flops, loss=loss, error=error, tokens=tokens)

        best, *others = sorted((x.summary["at_equal_flops"] for x in same_training), key=itemgetter("loss"))
        for other in others:
            margin = MIN_Z_SCORE * math.hypot(best["error"], other["error"])
            other["verdict"] = "worse" if other["loss"] - best["loss"] > margin else "tie"
        best["verdict"] = "best" if others[0]["verdict"] == "worse" else "tie"


def list_compute_points(summary: dict) -> list[tuple[float, float, float]]:
    """(FLOPs, loss, tokens) for each size, by increasing FLOPs."""
    points = [(summary["flops"][size], loss, summary["tokens"][size]) for size, loss in summary["best_losses"].items()]
    return sorted(point for point in points if all(x and 0 < x < math.inf for x in point))
