"""A probe's tables and figures, from its CSV alone. No torch is imported."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

from analysis import tables, trackers
from config import SETTINGS, UserError
from support.formatting import format_number, format_table

FIGURES = {
    "coords": {"activation": "mean |activation|"},
    "updates": {"rho": "ρ = ‖ΔW‖/‖W‖", "beta_per_element": "β per element", "gradient_rms": "gradient RMS"},
}
ByWidth = dict[str, dict[int, float]]  # part → width → the mean over seeds

COORDS_CAPTION = """
The spread is the ratio of a block's largest mean |activation| to its smallest across widths, as a
median over blocks. 1 is width-invariant. Over a 16× range of widths, the hybrid study has 1 to 5
for mup, and hundreds or more for sp.
On hybrids a failed coordinate check does not rule out transfer: sweep.py measures that directly."""
UPDATES_CAPTION = """
ρ = ‖ΔW‖/‖W‖ per step. Condition 1 of the hybrid study requires that it not grow with the width, as
it does under sp. Under mup it is constant for the embedding and decreases for the other parts.
β = ‖ΔW‖/‖ΔW of the MLPs‖, and Δβ is its change from the first width to the last. Condition 2
requires that Δβ be small for A_log and in_proj: over a 4× range the study has 21% and 5% under
AdamW, and 342% for A_log under SGD. Tensor sizes alone change β (A_log grows as d, a matrix as d²),
so Δβ is also given per element."""


def find_tables(path: Path) -> list[Path]:
    """The probes' CSVs in the directory `path`, unless it contains a sweep."""
    paths = [path / f"{probe}.csv" for probe in FIGURES if (path / f"{probe}.csv").is_file()]
    return [] if (path / "results.csv").exists() or (path / "sweep.json").exists() else paths


def read_groups(path: Path) -> dict[str, dict[str, ByWidth]]:
    """title → measure → part → width → the mean over seeds."""
    measures = [*FIGURES[path.stem], *["beta"] * (path.stem == "updates")]
    table = trackers.read_table(path, ["width", "part", *measures])
    rows = table.rows
    settings = [x for x in rows[0].cells if x in SETTINGS and x not in ("width", "seed")]
    titles = [" ".join(f"{x}={row.cells[x]}" for x in settings) or "all runs" for row in rows]
    widths = tables.parse_numbers(table, "width", is_integer=True)
    groups: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    for measure in measures:
        seeds = defaultdict(list)
        for title, row, width, value in zip(titles, rows, widths, tables.parse_numbers(table, measure), strict=True):
            seeds[title, row.cells["part"], int(width)].append(value)
        for (title, part, width), values in sorted(seeds.items(), key=lambda item: item[0][2]):
            groups[title][measure][part][width] = fmean(values)
    for title, group in groups.items():
        width_sets = {tuple(by_width) for by_width in group[measures[0]].values()}
        if len(width_sets) > 1 or len(width_sets.pop()) < 2:
            raise UserError(f"{path} is incomplete: {title} needs every part at the same two or more widths")
    return groups


def compute_spread(activations: ByWidth) -> float:
    magnitudes = [list(by_width.values()) for by_width in activations.values()]
    return median(math.inf if math.inf in x else max(x) / min(x) for x in magnitudes)


def compute_change_percent(values: dict[int, float]) -> float | None:
    proxy, *_, target = values.values()
    return 100 * abs(target - proxy) / proxy if 0 < proxy <= proxy + target < math.inf else None


def print_coords(title: str, measures: dict[str, ByWidth]) -> None:
    magnitudes = measures["activation"]
    table = [["mean |activation|", *map(str, next(iter(magnitudes.values())))]]
    table += [[block, *map(format_number, row.values())] for block, row in magnitudes.items()]
    print(f"\n{title}: spread {format_number(compute_spread(magnitudes))}", *format_table(table), sep="\n  ")


def print_updates(title: str, measures: dict[str, ByWidth]) -> None:
    columns = {"ρ": "rho", "β": "beta", "gradient RMS": "gradient_rms"}
    widths = next(iter(measures["rho"].values()))
    table = [["", *(f"{name} {width}" for name in columns for width in widths), "Δβ %", "Δβ % per element"]]
    for part in measures["rho"]:
        cells = [format_number(x, ".2g") for measure in columns.values() for x in measures[measure][part].values()]
        for measure in "beta", "beta_per_element":
            cells.append(format_number(compute_change_percent(measures[measure][part]), ".0f"))
        table.append([part, *cells])
    print(f"\n{title}", *format_table(table), sep="\n  ")


def report_probe(path: Path, output_directory: Path) -> None:
    """Print the tables of a coords.csv or an updates.csv, and draw its figures."""
    from analysis import plots  # slow import, not needed for analyze.py --json

    probe = path.stem
    groups = read_groups(path)
    for title, measures in groups.items():
        (print_coords if probe == "coords" else print_updates)(title, measures)
    output_directory.mkdir(parents=True, exist_ok=True)
    for measure, label in FIGURES[probe].items():
        panels = {title: groups[title][measure] for title in groups}
        plots.plot_against_width(output_directory / f"{measure}.png", label, panels)
    print(COORDS_CAPTION if probe == "coords" else UPDATES_CAPTION, f"figures: {output_directory}", sep="\n")
