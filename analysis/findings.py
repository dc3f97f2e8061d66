"""The analysis pipeline: read a table, partition it into experiments, and summarize each one."""

import itertools
import math
import sys
from pathlib import Path
from typing import Any

from analysis import compare, extrapolate, grouping, lr_grid, tables, trackers, transfer_law
from analysis.curves import Curve, Run, compute_mean_curves, find_optimum
from analysis.group import Group
from analysis.tables import Table
from analysis.trackers import normalize_name
from analysis.verdict import decide_verdict, summarize_runs
from config import UserError

NAMED_SIZES = "nano micro tiny mini small base medium large xl xxl".split()


def select_default_axis(varied: list[str]) -> str:
    return "depth" if "depth" in varied and "width" not in varied else "width"


def analyze_table(
    path: Path,
    text: str | None = None,
    axis: str | None = None,
    lr: str | None = None,
    loss: str | None = None,
    group: list[str] | None = None,
    between: list[str] | None = None,
    target: dict[str, float] | None = None,
    predict: float | None = None,
    intervals: bool = True,
    diverged_above: float | None = None,
) -> list[Group]:
    """The options are analyze.py's flags. `text` replaces the content of the file at `path`."""
    required = [*(target or {}), lr or "lr", loss or "loss", *(group or [])]
    table, axis = read_table_with_axis(path, text, axis or next(iter(target or {}), None), required)
    if not lr:
        trackers.require_unambiguous_lr(table)
    is_native = trackers.is_native_sweep(table)
    lr = normalize_name(lr or "lr")
    loss = normalize_name(loss or ("val_loss" if is_native else "loss"))
    target = {normalize_name(name): value for name, value in (target or {}).items()}
    group = None if group is None else [normalize_name(name) for name in group]
    size_columns = [axis, *target]
    reserved = [*size_columns, lr, loss]

    table = trackers.drop_unconfigured_trials(table, [*size_columns, lr])
    counters = trackers.find_step_counters(table, size_columns, lr, [*reserved, *(group or [])])
    losses = trackers.read_losses(table, size_columns, loss, counters, diverged_above)
    if all(map(math.isnan, losses)):
        states = ", ".join(sorted(set(table.get_column("status")))) if table.has_columns("status") else "no loss"
        raise UserError(f"no run in {path} is known to have finished ({states})")
    notes = table.notes + trackers.describe_assumptions(table, losses, loss, counters)
    runs = trackers.build_runs(table, read_axis_sizes(table, axis, list(target)), lr, losses)

    keyed_runs = key_by_target(table, runs, list(target))
    partition = grouping.find_groups(table, keyed_runs, reserved + counters, group)
    mask = list(map(min, partition.mask, get_range_mask(runs, between, axis)))
    table = table.filter_rows(mask)
    runs = list(itertools.compress(runs, mask))

    groups = []
    for indices in grouping.split_rows(table, partition.columns):
        subtable = table._replace(rows=[table.rows[index] for index in indices])
        members = [runs[index] for index in indices]
        settings = {name: subtable.rows[0].cells[name] for name in partition.columns}
        if all(math.isnan(run.loss) for run in members):
            print(f"excluded the group {settings}: none of its runs finished", file=sys.stderr)
            continue
        if grouping.has_repeats(subtable, key_by_target(subtable, members, list(target)), partition.allows_repeats):
            members = lr_grid.number_repeats(members)
        result = build_group(settings, subtable, members, axis, loss, intervals)
        result.summary["notes"] += partition.notes + notes
        if is_native:
            add_recommendation(result, trackers.read_losses(subtable, size_columns, "val_loss", [], diverged_above))
        if target:
            add_target(result, key_by_target(subtable, members, list(target)), target)
        groups.append(result)

    compare.add_training_comparison(groups)
    compare.add_model_comparison(groups)
    compare.add_compute_comparison(groups)
    for comparable_groups in compare.partition_comparable(groups):
        add_law_summaries(comparable_groups, predict)
    return groups


def read_table_with_axis(path: Path, text: str | None, axis: str | None, required: list[str]) -> tuple[Table, str]:
    """Read the table, and resolve the name of its axis column. Without `axis`, that is width or depth."""
    if axis:
        return trackers.read_table(path, [axis, *required], text), normalize_name(axis)
    try:
        table = trackers.read_table(path, ["width", *required], text)
    except UserError as width_error:
        try:
            return trackers.read_table(path, ["depth", *required], text), "depth"
        except UserError:
            raise width_error from None
    return table, select_default_axis([name for name in table.names if len(set(table.get_column(name))) > 1])


def read_size_tuples(table: Table, names: list[str]) -> list[tuple]:
    """Each row's values in the --target columns `names`."""
    columns = [trackers.read_sizes(table, name) for name in names]
    for name, sizes in zip(names, columns, strict=True):
        if isinstance(sizes[0], str):
            raise UserError(f"--target requires numeric columns, and {name} has {sizes[0]!r}")
    return list(zip(*columns, strict=True))


def key_by_target(table: Table, runs: list[Run], names: list[str]) -> list[Run]:
    """Replace each run's size by the tuple of the --target columns `names`, if there are any."""
    if not names:
        return runs
    return [run._replace(size=sizes) for run, sizes in zip(runs, read_size_tuples(table, names), strict=True)]


def read_axis_sizes(table: Table, axis: str, target_names: list[str]) -> list[Any]:
    """Each row's size. With several --target columns, it is their product, labeled with the factors."""
    if len(target_names) < 2:
        return trackers.read_sizes(table, axis)
    size_tuples = read_size_tuples(table, target_names)
    products = {}
    for rank, factors in enumerate(sorted(set(size_tuples))):
        product = tables.LabeledFloat(math.prod(factors) * (1 + 1e-9 * rank))  # the rank breaks ties
        product.label = " × ".join(map(str, factors))
        products[factors] = product
    return [products[factors] for factors in size_tuples]


def sort_named_sizes(runs: list[Run]) -> list[Run]:
    """Sort from small to large if every size is in NAMED_SIZES."""
    if all(str(run.size).lower() in NAMED_SIZES for run in runs):
        return sorted(runs, key=lambda run: NAMED_SIZES.index(run.size.lower()))
    return runs


def get_range_mask(runs: list[Run], between: list[str] | None, axis: str) -> list[bool]:
    """For each run, whether its size is in the inclusive range `between`."""
    if not between:
        return [True] * len(runs)
    sizes = [str(size) for size in compute_mean_curves(sort_named_sizes(runs))]
    first, last = map(str, between)
    if first not in sizes or last not in sizes[sizes.index(first) + 1 :]:
        raise UserError(f"--between takes two of these values of {axis}, in this order: {', '.join(sizes)}")
    selected_sizes = sizes[sizes.index(first) : sizes.index(last) + 1]
    return [str(run.size) in selected_sizes for run in runs]


def build_group(settings: dict, table: Table, runs: list[Run], axis: str, loss: str, intervals: bool) -> Group:
    is_random_search = not trackers.is_native_sweep(table) and lr_grid.is_random_search(runs)
    aligned_runs = lr_grid.bin_by_octave(runs) if is_random_search else lr_grid.merge_rounded_lrs(runs)
    sorted_runs = sort_named_sizes(aligned_runs)
    curves = compute_mean_curves(sorted_runs)
    loss_label = f"ln({loss})" if trackers.is_perplexity(loss) else loss
    summary: dict[str, Any] = {"group": settings, "loss": loss_label, "epochs": None, "recommended_lr": None}
    summary |= summarize_runs(sorted_runs, axis)
    if is_random_search:
        summary["notes"].append("the LRs are from a random search, so each is rounded to the nearest power of 2")
    fit = transfer_law.fit_law(curves, intervals)
    group = Group(summary, aligned_runs, curves, fit, [row.cells for row in table.rows])
    best_rows = {str(size): group.find_row(size, find_optimum(curve)) for size, curve in curves.items()}
    for name in "parameters", "tokens", "flops":
        summary[name] = {size: tables.parse_quantity(row.get(name, "")) for size, row in best_rows.items()}
    return group


def add_recommendation(group: Group, val_losses: list[float]) -> None:
    """For sweep.py's tables: recommend the best LR on validation loss at the largest size, if the LR transfers."""
    summary = group.summary
    epochs = summary["epochs"] = max(tables.parse_quantity(row["epochs"]) or 0 for row in group.rows)
    if epochs > 1:
        summary["notes"].append(f"the text is repeated ({epochs:.2g} epochs), so training loss favors too high an LR")
    runs = [run._replace(loss=loss) for run, loss in zip(group.runs, val_losses, strict=True)]
    if decide_verdict(runs, summary["axis"]).label == "transfers":
        summary["recommended_lr"] = find_optimum(list(compute_mean_curves(runs).values())[-1])


def add_target(group: Group, keyed_runs: list[Run], target: dict[str, float]) -> None:
    # The sizes need no common LRs here, so only a dense search is binned.
    align_lrs = lr_grid.bin_by_octave if lr_grid.has_dense_lrs(keyed_runs) else lr_grid.merge_rounded_lrs
    try:
        estimate = extrapolate.predict_best_lr(compute_mean_curves(align_lrs(keyed_runs)), target)
        group.summary["target"] = {"lr": estimate.value, "low": estimate.low, "high": estimate.high}
    except extrapolate.InsufficientDataError as error:
        group.summary["target"] = None
        group.summary["notes"].append(f"no LR for the target: {error}")


def add_law_summaries(groups: list[Group], predict: float | None) -> None:
    """Set summary["fit"] for comparable `groups`. `predict` is the size at which to evaluate the law."""
    lowest_limit = transfer_law.find_lowest_limit([group.fit for group in groups])
    for group in groups:
        prediction_size = predict or (4 * max(group.curves) if group.fit else 0)
        fit, notes = transfer_law.summarize_fit(group.fit, lowest_limit, prediction_size)
        if fit["predicted_lr"] and not agrees_with_direct_fit(fit["predicted_lr"], group.curves, prediction_size):
            fit["predicted_lr"] = None
            fit["intervals"].pop("predicted_lr", None)
            notes.append("the law's predicted LR is omitted: a direct fit through the optima does not confirm it")
        group.summary["fit"] = fit
        group.summary["notes"] += notes


def agrees_with_direct_fit(lr: float, curves: dict[Any, Curve], target_size: float) -> bool:
    """Check `lr` against a power law through the optima, because the eight-parameter law can extrapolate badly."""
    try:
        direct = extrapolate.predict_best_lr({(size,): curve for size, curve in curves.items()}, {"size": target_size})
    except extrapolate.InsufficientDataError:
        return False
    return max(direct.low, direct.value / 2) <= lr <= min(direct.high, direct.value * 2)
