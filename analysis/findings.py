"""The analysis pipeline: read a table, partition it into experiments, and summarize each one."""

import itertools
import math
import sys
from pathlib import Path
from typing import Any

from analysis import compare, extrapolate, grouping, tables, trackers, transfer_law
from analysis.compare import Group
from analysis.curves import Curve, Run, compute_mean_curves, find_optimum
from analysis.extrapolate import Point, fit_scaling_law
from analysis.tables import Table
from analysis.trackers import normalize_name
from analysis.verdict import decide_verdict, summarize_runs
from config import UserError

MAX_TARGET_RATIO = 100_000
NAMED_SIZES = "nano micro tiny mini small base medium large xl xxl".split()
# A law spans runs that differ in these: they set the parameters and tokens, or are tuned with them.
SIZE_SETTINGS = "width depth head_dim steps batch_size tokens_per_parameter".split()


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
    scaling_law: bool = False,
) -> list[Group]:
    """The options are analyze.py's flags. `text` replaces the content of the file at `path`."""
    target = {normalize_name(name): value for name, value in (target or {}).items()}
    required = [loss or "loss", *(group or [])]
    if scaling_law:
        if axis or between or predict:
            flag = "--axis" if axis else "--between" if between else "--predict"
            raise UserError(f"{flag} does not apply to --scaling-law: --target names the columns of sizes")
        target = sort_target(target)
        size_columns = list(target) or ["parameters", "tokens"]
        table = read_law_table(path, text, size_columns, required, lr)
    else:
        axis = axis or next(iter(target), None)
        table, axis = read_table_with_axis(path, text, axis, [*target, lr or "lr", *required])
        size_columns = [axis, *target]
        if not lr:
            trackers.require_unambiguous_lr(table)
    is_native = trackers.is_native_sweep(table)
    lr = normalize_name(lr or "lr")
    loss = normalize_name(loss or ("val_loss" if is_native else "loss"))
    group = None if group is None else [normalize_name(name) for name in group]
    reserved = [*size_columns, lr, loss]

    table = trackers.drop_unconfigured_trials(table, size_columns if scaling_law else [*size_columns, lr])
    counters = trackers.find_step_counters(table, size_columns, lr, [*reserved, *(group or [])])
    losses = trackers.read_losses(table, size_columns, loss, counters, diverged_above)
    if all(map(math.isnan, losses)):
        states = ", ".join(sorted(set(table.get_column("status")))) if table.has_columns("status") else "no loss"
        raise UserError(f"no run in {path} is known to have finished ({states})")
    if scaling_law:
        runs = trackers.build_runs(table, read_size_tuples(table, size_columns), lr, losses)
        return build_law_groups(table, runs, reserved + counters, group, loss, target)

    axis = size_columns[0]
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
            members = grouping.number_repeats(members)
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
    """The table, and the name of its axis column. Without `axis`, that is width or depth."""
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
    """Each row's size. With several --target columns, their product, labeled with the factors."""
    if len(target_names) < 2:
        return trackers.read_sizes(table, axis)
    size_tuples = read_size_tuples(table, target_names)
    products = {}
    for rank, factors in enumerate(sorted(set(size_tuples))):
        product = tables.LabeledFloat(math.prod(factors) * (1 + 1e-9 * rank))  # breaks ties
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
    is_random_search = not trackers.is_native_sweep(table) and grouping.is_random_search(runs)
    align_lrs = grouping.bin_by_octave if is_random_search else grouping.merge_rounded_lrs
    aligned_runs = align_lrs(runs)
    sorted_runs = sort_named_sizes(aligned_runs)
    curves = compute_mean_curves(sorted_runs)
    loss_label = f"ln({loss})" if trackers.is_perplexity(loss) else loss
    summary: dict = {"group": settings, "loss": loss_label, "epochs": None, "recommended_lr": None}
    summary |= summarize_runs(sorted_runs, axis)
    if is_random_search:
        summary["notes"].append("the LRs are from a random search, so each is rounded to the nearest power of 2")
    fit = transfer_law.fit_law(curves, intervals)
    group = Group(summary, aligned_runs, curves, fit, [row.cells for row in table.rows])
    best_rows = {str(size): group.find_row(size, find_optimum(curves[size])) for size in curves}
    for name in "parameters", "tokens", "flops":
        summary[name] = {k: tables.parse_quantity(x.get(name, "")) for k, x in best_rows.items()}
    return group


def add_recommendation(group: Group, val_losses: list[float]) -> None:
    """For a sweep's table: the best LR on validation loss at the largest size, if it transfers."""
    summary = group.summary
    epochs = summary["epochs"] = max(tables.parse_quantity(x["epochs"]) or 0 for x in group.rows)
    if epochs > 1:
        summary["notes"].append(f"the text is repeated ({epochs:.2g} epochs), so training loss favors too high an LR")
    runs = [run._replace(loss=loss) for run, loss in zip(group.runs, val_losses, strict=True)]
    if decide_verdict(runs, summary["axis"]).label == "transfers":
        summary["recommended_lr"] = find_optimum(list(compute_mean_curves(runs).values())[-1])


def add_target(group: Group, keyed_runs: list[Run], target: dict[str, float]) -> None:
    # The sizes need no common LRs here, so only a dense search is binned.
    align_lrs = grouping.bin_by_octave if grouping.has_dense_lrs(keyed_runs) else grouping.merge_rounded_lrs
    try:
        estimate = extrapolate.predict_best_lr(compute_mean_curves(align_lrs(keyed_runs)), target)
        group.summary["target"] = {"lr": estimate.value, "low": estimate.low, "high": estimate.high}
    except extrapolate.InsufficientDataError as error:
        group.summary["target"] = None
        group.summary["notes"].append(f"no LR for the target: {error}")


def add_law_summaries(groups: list[Group], predict: float | None) -> None:
    """Set summary["fit"] for comparable `groups`. The law is evaluated at the size `predict`."""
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
    """Check `lr` against a power law through the optima: the full law can extrapolate badly."""
    try:
        direct = extrapolate.predict_best_lr({(size,): curve for size, curve in curves.items()}, {"size": target_size})
    except extrapolate.InsufficientDataError:
        return False
    return max(direct.low, direct.value / 2) <= lr <= min(direct.high, direct.value * 2)


def sort_target(target: dict[str, float]) -> dict[str, float]:
    """The parameters first, and then the tokens."""
    token_names = [name for name in target if "token" in name or name in trackers.ALIASES["tokens"]]
    if target and (len(target), len(token_names)) != (2, 1):
        raise UserError("with --scaling-law, --target takes parameters and tokens, as in parameters=1e9 tokens=2e10")
    return dict(sorted(target.items(), key=lambda item: item[0] in token_names))


def read_law_table(path: Path, text: str | None, sizes: list[str], required: list[str], lr: str | None) -> Table:
    """`sizes` names the columns of parameters and tokens. FLOPs can replace the tokens, and an LR is optional."""
    try:
        table = trackers.read_table(path, [*sizes, *required], text)
    except UserError as tokens_error:
        try:
            table = trackers.read_table(path, [sizes[0], "flops", *required], text)
        except UserError:
            raise tokens_error from None
        table = trackers.drop_unconfigured_trials(table, [sizes[0], "flops"])
        tokens = [f"{flops / 6 / max(1, n):.0f}" for n, flops in read_size_tuples(table, [sizes[0], "flops"])]
        table = table.set_column(sizes[1], tokens)
        table.notes.append("the tokens are taken to be FLOPs / (6 × parameters)")

    if trackers.is_native_sweep(table) and sizes[0] in ("parameters", "params"):
        if table.has_columns("model_size") and all(table.get_column("model_size")):
            table = table.set_column(sizes[0], table.get_column("model_size"))
            table.notes.append(
                "the parameters are the column model_size, which excludes the head and the lookup tables"
            )
        else:
            table.notes.append("some runs have no model_size, so the parameters include the lookup tables")
    lr_names = [normalize_name(lr)] if lr else ["lr", *trackers.ALIASES["lr"]]
    lr_columns = [table.get_column(name) for name in lr_names if table.has_columns(name)]
    if lr and not lr_columns:
        raise UserError(f"--lr {lr}: {path} has no such column")
    return table.set_column(lr_names[0], next(filter(any, lr_columns), ["1"] * len(table.rows)))


def build_law_groups(
    table: Table, runs: list[Run], reserved: list[str], group: list[str] | None, loss: str, target: dict
) -> list[Group]:
    """--scaling-law: fit each experiment's loss against its parameters and tokens."""
    for index, (name, size) in enumerate(target.items()):
        nearest = min((run.size[index] for run in runs), key=lambda x: abs(x - size))
        if not nearest / MAX_TARGET_RATIO < size < nearest * MAX_TARGET_RATIO:
            raise UserError(
                f"--target {name}={size:g} is over {MAX_TARGET_RATIO:,} times from the table's nearest, {nearest:g}. "
                "If the table is in millions or billions, say so in its heading, as in Params (M)"
            )
    if group is None:
        columns = grouping.Columns(table, runs, [*reserved, *SIZE_SETTINGS])
        columns.candidates = [x for x in columns.candidates if not columns.is_size_label(x)]
        group = grouping.select_columns(columns, columns.list_settings())

    groups = []
    for indices in grouping.split_rows(table, group):
        members = grouping.number_repeats([runs[index] for index in indices])
        rows = [table.rows[index].cells for index in indices]
        summary = {"group": {name: rows[0][name] for name in group}, "loss": loss, "notes": list(table.notes)}
        groups.append(build_law_group(summary, members, rows, target))
    return groups


def build_law_group(summary: dict, runs: list[Run], rows: list[dict], target: dict) -> Group:
    curves = compute_mean_curves(runs)
    group = Group(summary, runs, curves, None, rows)
    summary["scaling_law"] = None
    if target and any(len(curve) > 1 for curve in curves.values()):
        add_target(group, runs, target)
    elif target:
        summary["target"] = None

    best_losses = {sizes: min(curve.values(), default=math.inf) for sizes, curve in curves.items()}
    points = [Point(float(n), float(d), loss) for (n, d), loss in best_losses.items() if math.isfinite(loss)]
    try:
        extrapolate.require_identifiable_law(points)
    except extrapolate.InsufficientDataError as error:
        summary["notes"].append(f"no scaling law: {error}")
        return group
    law = fit_scaling_law(points)
    summary["scaling_law"] = law.summarize_coefficients()
    summary["notes"].append(f"fitted to the best loss at each of {len(points)} sizes, whose noise is {law.noise:.2%}")
    target_point = Point(*map(float, target.values())) if target else None  # type: ignore[arg-type]
    if target_point:
        loss = law.predict_loss(target_point)
        predicted = {"predicted": loss.value, "low": loss.low, "high": loss.high}
        summary["target"] = (summary["target"] or {}) | {"loss": predicted}
    return group._replace(scaling_law=(law, target_point))
