"""A sweep's runs as a table, and the analysis and report.md of any table. No torch is imported.

ended.json has a copy of each ended run's record, so that a row outlives its directory.
"""

import csv
import json
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from analysis import findings
from analysis.compare import Group
from analysis.curves import find_optimum
from analysis.report import LAW_TITLE, TITLE, format_markdown, format_scaling_laws, format_text
from analysis.tables import format_csv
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
from support import formats
from support.files import hold_lock, read_json, to_json, write_text
from support.formatting import escape_markdown

# The columns of results.csv after the settings → their keys in result.json.
RESULT_NAMES = "val_loss bits_per_byte status epochs parameters model_size tokens flops seconds".split()
RESULT_KEYS = {"loss": "train_loss"} | {name: name for name in RESULT_NAMES}
Entry = dict[str, dict]  # a run's "config", and its "result" if it has ended or failed
REPORTED_SETTINGS = "arch depth steps batch_size seq_len data tokenizer recipe scheme optimizer schedule dtype".split()


def has_ended(entry: Entry) -> bool:
    return entry.get("result", {}).get("status") in ("done", "diverged")


def has_all_settings(record: dict) -> bool:
    """A record that was recovered from a row of results.csv may not."""
    return "arch" in record and "dtype" in record


def read_runs(sweep: Path, planned: list[dict] | None = None) -> dict[str, Entry]:
    """Run name → entry. `planned` records give the settings of a run that has only a row."""
    runs = read_json(sweep / "ended.json") if (sweep / "ended.json").exists() else {}
    for directory in sorted(sweep.glob("runs/*")):
        record_paths = [x for x in (directory / "config.json", directory / "failure.json") if x.exists()]
        has_result = (directory / "result.json").exists()
        if record_paths and (has_result or directory.name not in runs):
            entry = runs[directory.name] = {"config": read_json(record_paths[0])}
            if has_result:
                entry["result"] = read_json(directory / "result.json")
            elif (directory / "failure.json").exists():
                entry["result"] = {"status": "failed"}
    for entry in runs.values():
        entry["config"] = formats.upgrade_run_record(entry["config"])
        if "result" in entry:
            entry["result"] = formats.upgrade_result(entry["result"])

    if (sweep / "results.csv").exists():
        candidates = [entry["config"] for entry in runs.values() if has_all_settings(entry["config"])] + (planned or [])
        with open(sweep / "results.csv", encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                entry = runs.get(row.get("run", ""), {})
                is_complete = has_ended(entry) and "data_hash" in entry["config"]
                if row.get("status") in ("done", "diverged") and not is_complete:
                    runs[row["run"]] = formats.recover_run(row, RESULT_KEYS, candidates)
    return runs


def build_rows(runs: dict[str, Entry]) -> list[dict]:
    """A row for each run that has a result, with the settings in which the runs differ."""
    paths_by_hash: dict[str, dict] = {}  # one corpus gets one name, however its path was written
    rows = []
    non_default = {"width", "lr", "recipe"}
    has_flops = any("flops" in entry.get("result", {}) for entry in runs.values())
    for name, entry in runs.items():
        if "result" not in entry:
            continue
        record = entry["config"]
        settings = dict.fromkeys(SETTINGS)
        if has_all_settings(record):
            settings = get_settings(Config(recipe=record.get("recipe", "paper")))
        settings |= {setting: record[setting] for setting in SETTINGS if setting in record}
        if "data_hash" in record:
            paths = {setting: settings[setting] for setting in ("data", "val_data", "tokenizer")}
            settings |= paths_by_hash.setdefault(record["data_hash"], paths)
        if settings["tokens_per_parameter"]:
            settings["steps"] = None
        non_default |= get_non_default_settings(settings).keys() if settings["recipe"] else record.keys()
        result = {column: entry["result"].get(key) for column, key in RESULT_KEYS.items()}
        if not has_flops:  # the two counts are never mixed
            result["flops"] = entry["result"].get("weight_flops")
        if result["parameters"] and has_all_settings(record):  # as planned, even if it diverged
            result["tokens"] = record["steps"] * record["batch_size"] * record["seq_len"]
        result = {key: round(x, 6) if isinstance(x, float) else x for key, x in result.items()}
        rows.append(settings | result | {name: record.get(name) for name in ("val_split", "version")} | {"run": name})

    # A setting that only follows from the recipe gets no column.
    varied = [name for name in SETTINGS if name == "width" or len({row[name] for row in rows}) > 1]
    columns = [name for name in varied if name in non_default and name != "lr"] + ["lr"]
    rows.sort(key=lambda row: [row["recipe"] != "paper", *((row[name] is None, row[name]) for name in columns)])
    return [{name: row[name] for name in (*columns, *RESULT_KEYS, "val_split", "version", "run")} for row in rows]


def save_results(sweep: Path, runs: dict[str, Entry]) -> None:
    write_text(sweep / "ended.json", to_json({name: entry for name, entry in runs.items() if has_ended(entry)}))
    if rows := build_rows(runs):
        write_text(sweep / "results.csv", format_csv(rows))


def refresh_results(sweep: Path) -> dict[str, Entry]:
    """Read the runs, and update ended.json and results.csv if the directory is writable."""
    with suppress(OSError), hold_lock(sweep / ".lock"):
        runs = read_runs(sweep)
        save_results(sweep, runs)
        return runs
    return read_runs(sweep)


def read_loss_curve(run: Path) -> list[float]:
    """The losses in a run's log, up to the first missing or truncated line."""
    losses = []
    with suppress(OSError, ValueError, KeyError), open(run / "log.jsonl") as file:
        for line in file:
            losses.append(json.loads(line)["loss"])
    return [loss for loss in losses if loss is not None]


def analyse(path: str | os.PathLike, **options: Any) -> list[Group]:
    """A Group per experiment in a sweep or a CSV. `options` are analyze.py's flags."""
    path = Path(path).expanduser()
    if not (path / "sweep.json").exists():
        table_path = path / "results.csv" if path.is_dir() else path
        if not table_path.exists():
            raise UserError(f"{table_path} does not exist: pass a sweep directory or a CSV file")
        return findings.analyze_table(table_path, **options)

    runs = refresh_results(path)  # results.csv is stale if the sweep was killed
    rows = build_rows(runs)
    if not rows:
        raise UserError(f"no run in {path} has ended yet")
    groups = findings.analyze_table(path / "results.csv", format_csv(rows), **options)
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
    records = [run["config"] for run in read_runs(path).values()]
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


def write_report(groups: list[Group], path: Path, report_path: Path) -> None:
    from analysis import plots  # slow import, not needed for --json

    logs = []
    for group in groups:
        best_runs = {size: group.find_row(size, find_optimum(curve)).get("run") for size, curve in group.curves.items()}
        logs.append({size: read_loss_curve(path / "runs" / name) for size, name in best_runs.items() if name})
    with hold_lock(report_path.with_name(".lock")):
        figure_names = plots.plot_transfer_figures(groups, logs, report_path.parent)
        write_text(report_path, format_markdown(groups, describe_source(path), figure_names))


def write_law_report(groups: list[Group], path: Path, report_path: Path) -> None:
    from analysis import plots

    panels = {group.title: group.scaling_law for group in groups if group.scaling_law}
    paragraphs = [LAW_TITLE, *map(escape_markdown, describe_source(path))]
    paragraphs.append("\n".join(f"    {line}" for line in format_scaling_laws(groups).splitlines()))
    with hold_lock(report_path.with_name(".lock")):
        if panels:
            plots.plot_isoflop(report_path.with_name("isoflop.png"), panels)
            paragraphs.append("![The runs and the law, along lines of equal compute](isoflop.png)")
        write_text(report_path, "\n\n".join(paragraphs) + "\n")


def run_analysis(path: Path, out: Path | None = None, as_json: bool = False, **options: Any) -> list[Group]:
    """Print the analysis. The report goes to `out`, or without `as_json` into `path`."""
    output_directory = out or (path if path.is_dir() and not as_json else None)
    has_law = options.get("scaling_law")
    is_second_report = has_law and not out  # the sweep has its own report.md
    report_path = (output_directory or path) / ("scaling_law.md" if is_second_report else "report.md")
    titles = TITLE.encode(), LAW_TITLE.encode()
    if output_directory and report_path.exists() and not report_path.read_bytes().startswith(titles):
        raise UserError(f"{report_path} was not written by analyze.py: move it, or choose another --out")
    groups = analyse(path, **options)
    text = format_scaling_laws(groups) if has_law else format_text(groups)
    print(to_json([group.summary for group in groups], indent=1) if as_json else text)
    if output_directory:
        try:
            (write_law_report if has_law else write_report)(groups, path, report_path)
            print(f"\nreport and figures: {report_path}", file=sys.stderr if as_json else sys.stdout)
        except OSError as error:
            if out:
                raise
            print(f"\nno report, because {path} is not writable ({error.strerror}): pass --out")
    return groups
