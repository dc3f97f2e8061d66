"""Format an analysis as terminal text and as Markdown."""

import math
import re

from analysis.compare import Group
from support.formatting import Table, escape_markdown, format_count, format_number, format_table

TITLE = "# Learning-rate transfer"
LAW_TITLE = "# Scaling law of the loss"
TARGET_LR_FORMAT = "best LR at the target: {lr:.3g} (from {low:.2g} to {high:.2g})"
METRICS = {"E": "E", "kappa": "κ", "R": "R(∞)"}
OVERVIEW_CAPTION = (
    "Best LRs are listed by size, with * on the grid's edge; shift is the last divided by the "
    "first. The parameters and the FLOPs are those of the last size. Behind is the last loss "
    "minus that of the best training method for the model, ± its standard error over seeds."
)
MODELS_CAPTION = (
    "Each model is at its own best LR, with * on the grid's edge. Behind is its loss minus the "
    "best model's at that size, paired by seed, ± the standard error; one seed gives no error. "
    "Compare the FLOPs before the losses."
)
COMPUTE_CAPTION = (
    "The models at equal compute: each one's loss at its best LR, interpolated between its sizes, "
    "± the standard error. A tie is a difference from the best that noise could explain."
)
INTRODUCTION = (
    "Each experiment trains a model at several sizes and learning rates (LRs), to see whether the "
    "LR that is best for the smallest is still good for the largest. The **gap** is that LR's "
    "excess loss there, in percent of the best loss. The LR **transfers** if the gap is at most "
    "1%, and **drifts** if it is significantly larger."
)
CAPTIONS = {
    "transfer": "Loss against LR, a line for each size. Stars are the best LRs, hollow on the grid's edge, and "
    "crosses are runs that diverged. Vertically aligned stars mean that the LR transfers.",
    "compute": "Each model's loss at its own best LR, against the FLOPs of the run. Lower and further left is better.",
    "fit": "The fitted law (lines) over the runs (points). If they disagree, the exponents are unreliable.",
    "optima": "The best LR against the size, interpolated between the LRs tried. A horizontal line means transfer.",
    "grid": "The best LR tried at each size. A row of one color means transfer.",
    "curves": "Training loss during the best run at each size.",
}


def format_difference(difference: dict | None) -> str:
    if not difference:
        return "-"
    error = difference["error"]
    return format_number(difference["loss"], ".3f") + (f" ± {error:.3f}" if error else "")


def format_optimum(summary: dict, size: str) -> str:
    return format_number(summary["optima"][size]) + "*" * (size in map(str, summary["on_edge"]))


def build_size_table(summary: dict) -> Table:
    table = [[summary["axis"], "best LR", "interpolated", summary["loss"], "± seeds", "gap %", "stable up to"]]
    for size in summary["optima"]:
        row = [
            size,
            format_optimum(summary, size).replace("*", " (edge)"),
            format_number(summary["interpolated_optima"][size], ".2g"),
            format_number(summary["best_losses"][size], ".4f"),
            format_number(summary["seed_spread"][size], ".4f"),
            format_number(summary["gaps_percent"].get(size), ".2f"),
            format_number(summary["largest_stable_lr"][size]),
        ]
        table.append(row)
    return table


def build_overview_table(groups: list[Group]) -> Table:
    """One row per group. Columns that are empty for every group are omitted."""
    rows = []
    for group in groups:
        summary = group.summary
        row = {
            "": group.title,
            "best LRs": " ".join(format_optimum(summary, size) for size in summary["optima"]),
            "shift": format_number(summary["shift"], ".2g"),
            "gap %": format_number(summary["gap_percent"], ".2f"),
            "verdict": summary["verdict"],
            "parameters": format_number([*summary["parameters"].values()][-1]),
            "FLOPs": format_number([*summary["flops"].values()][-1]),
            "last loss": format_number([*summary["best_losses"].values()][-1], ".3f"),
            "behind": format_difference(summary["behind"]),
        }
        rows.append(row | {symbol: format_number(summary["fit"][name], ".2g") for name, symbol in METRICS.items()})
    columns = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    return [columns, *([row[name] for name in columns] for row in rows)]


def build_model_table(groups: list[Group]) -> Table:
    """One row per model and size. Empty unless several models have the same training settings."""
    rows = []
    for group in groups:
        summary = group.summary
        for size, difference in summary["behind_best_model"].items():
            counts = [format_number(summary[x][size]) for x in ("parameters", "tokens", "flops")]
            loss = format_number(summary["best_losses"][size], ".4f")
            optimum = format_optimum(summary, size)
            rows.append([size, group.title, *counts, optimum, loss, format_difference(difference)])
    sizes = list(dict.fromkeys(row[0] for row in rows))
    header = [groups[0].summary["axis"], "model", "parameters", "tokens", "FLOPs", "best LR"]
    header += [groups[0].summary["loss"], "behind"]
    table = [header, *sorted(rows, key=lambda row: sizes.index(row[0]))] if rows else []
    has_tokens = any(row[3] != "-" for row in rows)
    return table if has_tokens else [row[:3] + row[4:] for row in table]


def build_compute_table(groups: list[Group]) -> Table:
    points = [(x.summary["at_equal_flops"], x.title) for x in groups if "at_equal_flops" in x.summary]
    points.sort(key=lambda item: (item[0]["flops"], item[0]["loss"]))
    rows = []
    for x, title in points:
        loss = f"{x['loss']:.4f} ± {x['error']:.4f}"
        rows.append([f"{x['flops']:.3g}", title, f"{x['tokens']:.3g}", loss, x["verdict"]])
    return [["FLOPs", "model", "tokens", groups[0].summary["loss"], ""], *rows] if rows else []


def build_comparison_tables(groups: list[Group]) -> list[tuple[Table, str]]:
    tables = [(build_overview_table(groups), OVERVIEW_CAPTION), (build_model_table(groups), MODELS_CAPTION)]
    tables.append((build_compute_table(groups), COMPUTE_CAPTION))
    return [(table, caption) for table, caption in tables if table and len(groups) > 1]


def format_findings(summary: dict) -> list[str]:
    fit = summary["fit"]
    lines = []

    def format_with_interval(name: str) -> str:
        if fit[name] is None:
            return "not identified"
        interval = fit["intervals"].get(name)
        return format_number(fit[name]) + (f" [{interval[0]:.2g}, {interval[1]:.2g}]" if interval else "")

    if summary.get("target"):
        lines.append(TARGET_LR_FORMAT.format(**summary["target"]))
    elif summary["recommended_lr"] and "target" not in summary:
        lines.append(f"validation loss recommends LR {summary['recommended_lr']:g}, over the sizes tried")
    if summary["divergence_rate"]:
        lines.append(f"{summary['divergence_rate']:.0%} of the runs diverged")
    if fit["E"] is not None:
        symbols = {"alpha": "α", "beta": "β", "gamma": "γ"} | METRICS
        lines.append("law: " + ", ".join(f"{symbol} {format_with_interval(name)}" for name, symbol in symbols.items()))
    if fit["predicted_lr"] and "target" not in summary:
        size = f"{summary['axis']} {fit['predicted_at']:g}"
        lines.append(f"the law's best LR at {size}: {format_with_interval('predicted_lr')}")
    return lines + [x for x in summary["notes"] if not x.startswith("no gap")]  # as in the verdict


def format_text(groups: list[Group]) -> str:
    lines = []
    for group in groups:
        lines.append(f"\n{group.title}: {group.summary['verdict'].upper()}. {group.summary['reason']}")
        details = format_table(build_size_table(group.summary)) + format_findings(group.summary)
        if group.summary.get("command"):
            details.append(group.summary["command"])
        lines += ["  " + line for line in details]
    for table, caption in build_comparison_tables(groups):
        lines += ["", *format_table(table), caption]
    return "\n".join(lines)


def format_scaling_laws(groups: list[Group]) -> str:
    lines = ["loss = E + (A / parameters^α + B / tokens^β)^γ, with 90% intervals"]
    symbols = {"alpha": "α", "beta": "β", "gamma": "γ"}
    for group in groups:
        summary = group.summary
        target = summary.get("target") or {}
        details = []
        for name, estimate in (summary["scaling_law"] or {}).items():
            details.append(f"{symbols.get(name, name)} " + "{value:.4g} [{low:.3g}, {high:.3g}]".format(**estimate))
        if "loss" in target:
            details.append(
                "loss at the target: {predicted:.4f} (from {low:.4f} to {high:.4f})".format(**target["loss"])
            )
        if "lr" in target:
            details.append(TARGET_LR_FORMAT.format(**target))
        lines += [f"\n{group.title}:", *(f"  {line}" for line in details + summary["notes"])]
    return "\n".join(lines)


def describe_runs(group: Group) -> str:
    finished = [run for run in group.runs if not math.isnan(run.loss)]
    lrs = sorted({run.lr for run in finished})
    sizes = ", ".join(map(str, group.curves))
    seeds = format_count(len({run.seed for run in finished}), "seed")
    return (
        f"{format_count(len(finished), 'run')}: {group.summary['axis']} {sizes}; "
        f"{format_count(len(lrs), 'LR')} from {lrs[0]:g} to {lrs[-1]:g}; up to {seeds}. "
        f"The verdict uses {group.summary['loss']}."
    )


def format_markdown_table(table: Table) -> str:
    header, *body = ("| " + " | ".join(map(escape_markdown, row)) + " |" for row in table)
    return "\n".join([header, "|--:" * len(table[0]) + "|", *body])


def format_markdown(groups: list[Group], source: list[str], figures: list[str]) -> str:
    """`source` is a list of unescaped paragraphs that describe the input."""
    paragraphs = [TITLE, INTRODUCTION, *map(escape_markdown, source)]
    for table, caption in build_comparison_tables(groups):
        paragraphs += [format_markdown_table(table), escape_markdown(caption)]
    for group in groups:
        summary = group.summary
        paragraphs.append(f"## {escape_markdown(group.title)}")
        paragraphs.append(f"**{summary['verdict']}**: {escape_markdown(summary['reason'])}.")
        paragraphs.append(escape_markdown(describe_runs(group)))
        paragraphs.append(format_markdown_table(build_size_table(summary)))
        if findings := format_findings(summary):
            paragraphs.append("\n".join(f"- {escape_markdown(line)}" for line in findings))
        if summary.get("command"):  # an indented code block needs no escaping
            paragraphs.append("Recommended, at the largest size tried:")
            paragraphs.append("    " + " ".join(summary["command"].splitlines()))
        elif summary["epochs"] is not None:
            paragraphs.append("No command is recommended. `tune.py` fits a drift, and gives the LR for a larger run.")
    paragraphs.append("## Figures")
    for name in figures:
        kind = re.split(r"[_.]", name)[0]
        paragraphs += [f"![{kind}]({name})", f"*{CAPTIONS[kind]}*"]
    return "\n\n".join(paragraphs) + "\n"
