"""Analyze a sweep or a CSV, print the result, and write report.md. No torch is imported."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

from analysis import findings, tables
from analysis.compare import Group
from analysis.curves import find_optimum
from analysis.report import TITLE, format_markdown, format_scaling_laws, format_text
from config import (
    EXECUTION_SETTINGS,
    SETTINGS,
    Config,
    UserError,
    config_from_record,
    format_flag,
    get_non_default_settings,
    get_settings,
)
from support.files import hold_lock, read_json, to_json, write_text
from sweeps import results

REPORTED_SETTINGS = "arch depth steps batch_size seq_len data tokenizer recipe scheme optimizer schedule dtype".split()


def analyse(path: str | os.PathLike, **options: Any) -> list[Group]:
    """A Group per experiment in a sweep or a CSV. `options` are analyze.py's flags."""
    path = Path(path).expanduser()
    if not (path / "sweep.json").exists():
        table_path = path / "results.csv" if path.is_dir() else path
        if not table_path.exists():
            raise UserError(f"{table_path} does not exist: pass a sweep directory or a CSV file")
        return findings.analyze_table(table_path, **options)

    runs = results.refresh_results(path)  # results.csv is stale if the sweep was killed
    rows = results.build_rows(runs)
    if not rows:
        raise UserError(f"no run in {path} has ended yet")
    groups = findings.analyze_table(path / "results.csv", tables.format_csv(rows), **options)
    for group in [] if options.get("scaling_law") else groups:
        row = group.find_row(list(group.curves)[-1], group.summary["recommended_lr"])
        record = runs[row["run"]]["config"] if row else {}
        has_command = "data_hash" in record and "target" not in group.summary
        group.summary["command"] = format_train_command(record) if has_command else None
    return groups


def format_command(config: Config, script: str = "train.py", names: set[str] | None = None) -> str:
    """The shell command for `config`, with the settings in `names`, or the non-default ones."""
    values = {"recipe": None, "arch": config.arch, "width": config.width}
    values |= get_non_default_settings(get_settings(config))
    values |= {x: getattr(config, x) for x in EXECUTION_SETTINGS if getattr(config, x) != getattr(Config, x)}
    if names is not None:
        values = {name: value for name, value in vars(config).items() if name in names}
    values |= {"out": None, "allow_code_change": None}
    arguments = ["python", script]
    for name, value in values.items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if value is not None:
            arguments += [f"{format_flag(name)}={text}"] if text.startswith("-") else [format_flag(name), text]
    return shlex.join(arguments)


def format_train_command(record: dict) -> str | None:
    """The command for a stored config, without dtype and seed. None if Config rejects it."""
    settings = {x: record[x] for x in SETTINGS if x in record and x not in ("dtype", "seed")}
    try:
        config = config_from_record(settings)
    except UserError:
        return None
    return format_command(config, record.get("script", "train.py"))


def describe_source(path: Path) -> list[str]:
    """Unescaped paragraphs for report.md: the path, and a sweep's shared settings and corpora."""
    paragraphs = [f"The runs are from {path}."]
    if not (path / "sweep.json").exists():
        return paragraphs
    records = [run["config"] for run in results.read_runs(path).values()]
    shared_settings = []
    for name in REPORTED_SETTINGS:
        values = {record.get(name) for record in records} - {None}
        if len(values) == 1:
            shared_settings.append(f"{name} {values.pop()}")
    if shared_settings:
        paragraphs.append(f"All have {', '.join(shared_settings)}.")
    for corpus in read_json(path / "sweep.json").get("texts", []):
        if version := corpus.get("python"):
            paragraphs.append(f"The built-in corpus is the standard library of Python {version}.")
        paragraphs += [f"Warning for --data {corpus['spelt']}: {warning}" for warning in corpus.get("warnings", [])]
    return list(dict.fromkeys(paragraphs))


def write_report(groups: list[Group], path: Path, output_directory: Path) -> None:
    from analysis import plots  # slow import, not needed for --json

    logs = []
    for group in groups:
        best_runs = {size: group.find_row(size, find_optimum(curve)).get("run") for size, curve in group.curves.items()}
        logs.append({size: results.read_loss_curve(path / "runs" / name) for size, name in best_runs.items() if name})
    with hold_lock(output_directory / ".lock"):
        figure_names = plots.plot_transfer_figures(groups, logs, output_directory)
        write_text(output_directory / "report.md", format_markdown(groups, describe_source(path), figure_names))


def write_isoflop_figure(groups: list[Group], output_directory: Path) -> str:
    from analysis import plots

    panels = {group.title: group.scaling_law for group in groups if group.scaling_law}
    if not panels:
        return "no figure, because no group has a law"
    with hold_lock(output_directory / ".lock"):
        plots.plot_isoflop(output_directory / "isoflop.png", panels)
    return f"figure: {output_directory / 'isoflop.png'}"


def run_analysis(path: Path, out: Path | None = None, as_json: bool = False, **options: Any) -> list[Group]:
    """Print the analysis. The report goes to `out`, or without `as_json` into `path`."""
    output_directory = out or (path if path.is_dir() and not as_json else None)
    report_path = (output_directory or path) / "report.md"
    if output_directory and report_path.exists() and not report_path.read_bytes().startswith(TITLE.encode()):
        raise UserError(f"{report_path} was not written by analyze.py: move it, or choose another --out")
    groups = analyse(path, **options)
    has_law = options.get("scaling_law")
    text = format_scaling_laws(groups) if has_law else format_text(groups)
    print(to_json([group.summary for group in groups], indent=1) if as_json else text)
    if output_directory:
        try:
            message = f"report and figures: {report_path}"
            if has_law:
                message = write_isoflop_figure(groups, output_directory)
            else:
                write_report(groups, path, output_directory)
            print(f"\n{message}", file=sys.stderr if as_json else sys.stdout)
        except OSError as error:
            if out:
                raise
            print(f"\nno report, because {path} is not writable ({error.strerror}): pass --out")
    return groups
