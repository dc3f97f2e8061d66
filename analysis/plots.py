"""Figures. They are drawn without pyplot, so they need no display and change no global state."""

import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from analysis import transfer_law
from analysis.compare import Group
from analysis.curves import Curve, find_optimum, is_on_edge
from analysis.extrapolate import Estimate, Law, Point

STYLE: Any = {
    "font.size": 9, "axes.titlesize": 10, "axes.spines.top": False, "axes.spines.right": False,
    "legend.frameon": False, "lines.markersize": 3.5, "text.parse_math": False,  # $ is not mathtext
}  # fmt: skip
GROUPS_PER_FIGURE = 16
OUTSIDE_LEGEND: dict = {"fontsize": 8, "loc": "upper left", "bbox_to_anchor": (1, 1)}
BEST_LR_MARKER: dict = {"ms": 12, "mec": "black", "mew": 0.6, "zorder": 3}
LOSS_NAMES = {"loss": "training loss", "val_loss": "validation loss"}
TICK_FORMATTER = FuncFormatter(lambda value, _: f"{value:g}")


@contextmanager
def open_figure(path: Path, panel_count: int = 1, size: tuple[float, float] = (3.9, 3.1)) -> Iterator[list[Axes]]:
    column_count = panel_count if panel_count <= 3 else 2 if panel_count == 4 else 3 if panel_count in (5, 6, 9) else 4
    row_count = math.ceil(panel_count / column_count)
    with matplotlib.rc_context(STYLE):
        figure = Figure((size[0] * column_count, size[1] * row_count), layout="constrained")
        all_axes = [figure.add_subplot(row_count, column_count, i + 1) for i in range(panel_count)]
        yield all_axes
        lows, highs = zip(*(axes.get_ylim() for axes in all_axes), strict=True)
        for axes in all_axes if max(lows) < min(highs) else ():  # share overlapping y ranges
            axes.set_ylim(min(lows), max(highs))
            if axes.get_yscale() == "log":
                set_log_scale(axes, "y", axes.get_ylabel())
        figure.savefig(path, dpi=160)


def assign_colors(keys: Any) -> dict:
    """Light to dark, for sizes in ascending order."""
    return dict(zip(keys, matplotlib.colormaps["viridis"](np.linspace(0.82, 0.05, len(keys))), strict=True))


def get_line_style(index: int) -> str:
    """The default colors repeat after 10 lines."""
    return "o-" if index < 10 else "s--"


def set_log_scale(axes: Axes, axis_name: str, label: str, ticks: Any = None) -> None:
    axes.set(**{f"{axis_name}scale": "log", f"{axis_name}label": label})
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    tick_multiples = (1,) if high > 300 * low else (1, 3) if high > 10 * low else (1, 2, 3, 5, 7)
    axis.set_major_locator(LogLocator(subs=tick_multiples))
    if ticks is not None:
        axis.set_ticks(list(ticks))
        axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(TICK_FORMATTER)
    axis.set_minor_formatter(NullFormatter())


def draw_curves(axes: Axes, group: Group, linestyle: str = "-") -> None:
    """Loss against LR. Stars are optima, hollow on the grid's edge; crosses at the top diverged."""
    summary = group.summary
    for row, (size, color) in enumerate(assign_colors(group.curves).items()):
        curve: Curve = group.curves[size]
        parameter_count = summary["parameters"][str(size)]
        label = f"{size} ({parameter_count / 1e6:.2g}M)" if parameter_count else str(size)
        axes.plot(list(curve), list(curve.values()), "o" + linestyle, color=color, label=label)
        diverged = [lr for lr, loss in curve.items() if math.isinf(loss)]
        heights = [0.98 - 0.035 * row] * len(diverged)  # as fractions of the panel
        axes.plot(diverged, heights, "x", color=color, ms=5, transform=axes.get_xaxis_transform())
        if best := find_optimum(curve):
            axes.plot(best, curve[best], "*", mfc="white" if is_on_edge(curve) else color, **BEST_LR_MARKER)
    if best_losses := [loss for loss in summary["best_losses"].values() if math.isfinite(loss)]:
        # Exclude unstable runs from the y range, which would otherwise compress every curve.
        max_stable_loss = max(best_losses) + 0.3 * abs(max(best_losses))
        top = max(loss for curve in group.curves.values() for loss in curve.values() if loss <= max_stable_loss)
        margin = 0.08 * (top - min(best_losses)) or 0.1
        axes.set_ylim(min(best_losses) - margin, top + 2 * margin)
    set_log_scale(axes, "x", "learning rate η")
    gap = summary["gap_percent"]
    outcome = summary["verdict"] + (f" (gap {gap:.2f}%)" if gap is not None and math.isfinite(gap) else "")
    axes.set_title(textwrap.fill(f"{group.title}: {outcome}", 44))
    axes.set_ylabel(LOSS_NAMES.get(summary["loss"], summary["loss"]))
    legend_title = summary["axis"] + " (parameters)" * any(summary["parameters"].values())
    axes.legend(title=legend_title, handlelength=1.2, borderaxespad=0, **OUTSIDE_LEGEND)


def draw_fit(axes: Axes, group: Group) -> None:
    assert group.fit
    draw_curves(axes, group, linestyle="")
    for size, curve in transfer_law.select_fit_points(group.curves).items():
        lrs = np.geomspace(min(curve), max(curve), 60)
        log_width = math.log(size / group.fit.reference_width)
        losses = transfer_law.predict_loss(group.fit.theta, log_width, np.log2(lrs))
        axes.plot(lrs, losses, color=assign_colors(group.curves)[size])
    axes.set_title(textwrap.fill(f"{group.title}: fitted law, E = {group.fit.E:.2g}", 44))


def draw_optima(axes: Axes, groups: list[Group], sizes: list) -> None:
    positions = {x: i if isinstance(x, str) or sizes[0] <= 0 else x for i, x in enumerate(sizes)}
    for index, group in enumerate(groups):
        interpolated = group.summary["interpolated_optima"]
        best = {size: interpolated[str(size)] or find_optimum(group.curves[size]) or math.nan for size in group.curves}
        x = [positions[size] for size in best]
        (line,) = axes.plot(x, list(best.values()), get_line_style(index), label=group.title)
        for size in group.summary["on_edge"]:
            axes.plot(positions[size], best[size], "o", ms=7, mfc="white", color=line.get_color())
    if positions[sizes[0]] != 0:
        set_log_scale(axes, "x", "", sizes)
    axes.set_xticks(list(positions.values()), [str(size) for size in sizes])
    axes.set_xlabel(groups[0].summary["axis"])
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    padding = max(1, 10 * low / high) ** 0.5  # span at least 10×, so that noise is not magnified
    axes.set_ylim(low / padding, high * padding)
    set_log_scale(axes, "y", "best learning rate (hollow: on the grid's edge)")
    axes.legend(**OUTSIDE_LEGEND)


def draw_grid(axes: Axes, groups: list[Group], sizes: list) -> None:
    """A heat map of the optima, colored by the log ratio to the first optimum in each row."""
    optima = np.array([[group.summary["optima"].get(str(size)) or math.nan for size in sizes] for group in groups])
    first = np.array([[next((lr for lr in row if math.isfinite(lr)), 1)] for row in optima])
    axes.imshow(np.log10(optima / first), cmap="RdBu_r", vmin=-2.2, vmax=2.2, aspect="auto")
    for (row, column), lr in np.ndenumerate(optima):
        edge = " (edge)" * (sizes[column] in groups[row].summary["on_edge"])
        axes.text(column, row, f"{lr:.3g}{edge}" if math.isfinite(lr) else "-", ha="center", va="center")
    axes.set_xticks(range(len(sizes)), [str(size) for size in sizes])
    axes.set_yticks(range(len(groups)), [textwrap.fill(group.title, 40) for group in groups])
    axes.set(xlabel=groups[0].summary["axis"], title="Best LR (blue: lower than the row's first; red: higher)")


def draw_compute(axes: Axes, groups: list[Group]) -> None:
    for index, group in enumerate(groups):
        summary = group.summary
        sizes = [size for size, flops in summary["flops"].items() if flops]
        flops = [summary["flops"][size] for size in sizes]
        losses = [summary["best_losses"][size] for size in sizes]
        deviations = [summary["seed_spread"][size] or 0 for size in sizes]
        style = get_line_style(index)
        axes.errorbar(flops, losses, deviations, capsize=2, label=group.title, fmt=style)
    set_log_scale(axes, "x", "FLOPs of the run")
    axes.set_ylabel(f"{LOSS_NAMES.get(summary['loss'], summary['loss'])} at the best LR (± seeds)")
    axes.legend(**OUTSIDE_LEGEND)


def compute_moving_average(losses: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """The steps, and the moving average of `losses` with a window of 2% of the run."""
    window = max(1, len(losses) // 50)
    sums = np.cumsum([0.0, *losses])
    return np.arange(window, len(losses) + 1) - (window - 1) / 2, (sums[window:] - sums[:-window]) / window


def draw_logs(axes: Axes, group: Group, logs: dict[Any, list[float]]) -> None:
    for size, losses in logs.items():
        axes.plot(*compute_moving_average(losses), color=assign_colors(group.curves)[size], label=str(size), lw=1)
    axes.set(title=textwrap.fill(f"{group.title}: each at its best LR", 44), xlabel="step", ylabel="training loss")
    axes.legend(handles=axes.lines, title=group.summary["axis"], fontsize=8)


def plot_transfer_figures(groups: list[Group], logs: list[dict[Any, list[float]]], output_directory: Path) -> list[str]:
    """Draw all of a sweep's figures, and return their file names."""
    names = []
    for page, start in enumerate(range(0, len(groups), GROUPS_PER_FIGURE), 1):
        page_slice = slice(start, start + GROUPS_PER_FIGURE)
        suffix = f"_{page}.png" if page > 1 else ".png"
        names += draw_page(groups[page_slice], logs[page_slice], output_directory, suffix)
    return names


def draw_page(
    groups: list[Group], logs: list[dict[Any, list[float]]], output_directory: Path, suffix: str
) -> list[str]:
    names = []

    def add_figure(name: str, *layout: Any) -> Any:
        names.append(name + suffix)
        return open_figure(output_directory / names[-1], *layout)

    sizes = list(dict.fromkeys(size for group in groups for size in group.curves))
    if not isinstance(sizes[0], str):
        sizes.sort()
    label_width = 0.06 * max(len(group.title) for group in groups)
    fitted = [group for group in groups if group.fit]

    with add_figure("transfer", len(groups)) as all_axes:
        for axes, group in zip(all_axes, groups, strict=True):
            draw_curves(axes, group)
    if len(groups) > 1 and all(any(group.summary["flops"].values()) for group in groups):
        with add_figure("compute", 1, (4.5 + label_width, 3.6)) as (axes,):
            draw_compute(axes, groups)
    if fitted:
        with add_figure("fit", len(fitted)) as all_axes:
            for axes, group in zip(all_axes, fitted, strict=True):
                draw_fit(axes, group)
    if any(any(group.summary["optima"].values()) for group in groups):
        with add_figure("optima", 1, (4.5 + label_width, 3.6)) as (axes,):
            draw_optima(axes, groups, sizes)
    grid_size = max(4.2, 1.1 * len(sizes)) + min(label_width, 2.6), 1 + 0.42 * len(groups)
    with add_figure("grid", 1, grid_size) as (axes,):
        draw_grid(axes, groups, sizes)
    if any(curve for log in logs for curve in log.values()):
        with add_figure("curves", len(groups)) as all_axes:
            for axes, group, log in zip(all_axes, groups, logs, strict=True):
                draw_logs(axes, group, log)
    return names


def plot_tuning(
    path: Path, curves: dict[float, Curve], target_flops: float, lr: Estimate, loss: Estimate | None
) -> None:
    """Draw tune.py's figure. `curves` maps each proxy's FLOPs to its curve."""
    with matplotlib.rc_context(STYLE):
        figure = Figure((8.4, 3.4), layout="constrained")
        by_lr, by_compute = figure.subplots(1, 2, sharey=True)
        for flops, color in assign_colors(curves).items():
            curve = curves[flops]
            by_lr.plot(list(curve), list(curve.values()), "o-", color=color, label=f"1/{target_flops / flops:.0f}")
            by_compute.plot(flops, min(curve.values()), "o", color=color, ms=6)
        by_lr.axvspan(lr.low, lr.high, color="C3", alpha=0.1)
        by_lr.axvline(lr.value, color="C3")
        if loss:
            errors = [[loss.value - loss.low], [loss.high - loss.value]]
            by_compute.errorbar(target_flops, loss.value, errors, fmt="*", ms=12, color="C3", capsize=3)
        best_losses = [min(curve.values()) for curve in curves.values()] + list(loss or ())
        by_lr.set(ylabel="validation loss; red is predicted", ylim=(0.97 * min(best_losses), 1.12 * max(best_losses)))
        set_log_scale(by_lr, "x", "learning rate η")
        set_log_scale(by_compute, "x", "FLOPs")
        by_lr.legend(title="fraction of the target's FLOPs", **OUTSIDE_LEGEND)
        figure.savefig(path, dpi=160)


def plot_isoflop(path: Path, panels: dict[str, tuple[Law, Point | None]]) -> None:
    """Each panel has a law and maybe a target. Along a line, parameters × tokens is constant."""
    with open_figure(path, len(panels), (5.2, 3.6)) as all_axes:
        for axes, (title, (law, target)) in zip(all_axes, panels.items(), strict=True):
            runs = np.array(law.points)
            products = runs[:, 0] * runs[:, 1]
            max_product = max(products.max(), target.parameter_count * target.token_count if target else 0)
            norm = LogNorm(6 * products.min(), 6 * max_product)
            dots = axes.scatter(runs[:, 0], runs[:, 2], c=6 * products, norm=norm, zorder=3, ec="black", lw=0.4)
            for product in np.geomspace(products.min(), max_product, 6):
                sizes = np.sqrt(product / np.median(runs[:, 1] / runs[:, 0])) * np.geomspace(0.2, 5, 40)
                losses = np.exp([law.compute_log_loss(Point(n, product / n)) for n in sizes])
                axes.plot(sizes, losses, color=dots.to_rgba(6 * product), lw=1)
            if target:
                loss = law.predict_loss(target)
                errors = [[loss.value - loss.low], [loss.high - loss.value]]
                axes.errorbar(target.parameter_count, loss.value, errors, fmt="*", ms=12, color="C3", capsize=3)
            axes.set(title=textwrap.fill(title, 44), ylabel="loss: runs, the law, and the target (star)")
            set_log_scale(axes, "x", "parameters")
            axes.figure.colorbar(dots, label="6 × parameters × tokens")


def plot_against_width(path: Path, label: str, groups: dict[str, dict[str, dict[int, float]]]) -> None:
    """A probe's figure: a panel per group, and in it a line per block or component."""
    with open_figure(path, len(groups), (4.4, 3.3)) as all_axes:
        for axes, (title, lines) in zip(all_axes, groups.items(), strict=True):
            palette = assign_colors(lines) if label.startswith("mean") else {}  # blocks are ordered
            for index, (name, values) in enumerate(lines.items()):
                drawn = [value if 0 < value < math.inf else math.nan for value in values.values()]
                axes.plot(list(values), drawn, get_line_style(index), color=palette.get(name), label=name, lw=1)
            set_log_scale(axes, "x", "width", next(iter(lines.values())))
            set_log_scale(axes, "y", label)
            axes.set_title(textwrap.fill(title, 44))
            axes.legend(**OUTSIDE_LEGEND | {"fontsize": 7}, labelspacing=0.2)
