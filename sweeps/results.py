"""A sweep's runs as a table. ended.json copies each ended run, so a row outlives its directory."""

import csv
import json
from contextlib import suppress
from pathlib import Path

from analysis.tables import format_csv
from config import SETTINGS, Config, get_non_default_settings, get_settings
from support import formats
from support.files import hold_lock, read_json, to_json, write_text

# The columns of results.csv after the settings → their keys in result.json.
RESULT_NAMES = "val_loss bits_per_byte status epochs parameters tokens flops seconds".split()
RESULT_KEYS = {"loss": "train_loss"} | {name: name for name in RESULT_NAMES}
Entry = dict[str, dict]  # a run's "config", and its "result" if it has ended or failed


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
