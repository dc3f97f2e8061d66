"""A sweep's directory: selecting one whose runs are comparable with the new ones, and naming each run in it."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from config import Config, UserError
from support import formats
from support.directories import open_output_directory
from support.files import hash_repr, iterate_numbered_paths, write_json
from support.identity import config_from_record, format_run_name, get_run_identity
from support.locks import hold_lock
from sweeps import results
from sweeps.manifest import Manifest
from sweeps.task import Task

MANIFEST_NAME = "sweep.json"


class SweepDirectory:
    def __init__(self, path: Path, manifest: Manifest, stored_runs: dict[str, results.Entry]):
        self.path = path
        self.manifest = manifest
        self.stored_runs = stored_runs
        self.run_names: dict[str, str] = {}  # the hash of a run's identity → its directory's name
        for name, entry in stored_runs.items():
            with suppress(UserError, KeyError):  # the current code cannot build that run, or only its row remains
                record = entry["config"]
                self.run_names[hash_repr(get_run_identity(config_from_record(record), record["data_hash"]), 16)] = name

    def assign_directory(self, config: Config) -> Config:
        """`config` with its derived settings, dtype and `out`. Restores an ended run that was deleted."""
        config = self.manifest.task.fill_settings(self.manifest.apply_dtype(config))
        data_hash = self.manifest.get_text(config)["hash"]
        key = hash_repr(get_run_identity(config, data_hash), 16)
        if key not in self.run_names:
            candidates = iterate_numbered_paths(Path(format_run_name(config, data_hash)))
            self.run_names[key] = next(path.name for path in candidates if not self.has_ended(path.name))
        directory = self.path / "runs" / self.run_names[key]
        if self.has_ended(directory.name) and not (directory / "result.json").exists():
            with hold_lock(directory / ".lock"):
                write_json(directory / "config.json", self.stored_runs[directory.name]["config"])
                write_json(directory / "result.json", self.stored_runs[directory.name]["result"])
        return replace(config, out=str(directory))

    def has_ended(self, run_name: str) -> bool:
        return results.has_ended(self.stored_runs.get(run_name, {}))


def open_sweep(
    out: str | None, name: str, configs: list[Config], task: Task, name_configs: list[Config] | None = None
) -> SweepDirectory:
    """Open `out`, or else runs/`name`, where a hash of `name_configs` (by default, `configs`) replaces any `*`."""
    hashes = task.source.get_hashes()  # before the check, which may change a layer's module-level state
    task.check_models(configs)
    name_configs = name_configs or configs
    device = configs[0].device
    new_manifest = Manifest(task, None, device)
    manifests: dict[str, Manifest] = {}  # each loads its corpora once

    def get_manifest(record: dict | None) -> Manifest:
        return manifests.setdefault(hash_repr(record), Manifest(task, record, device)) if record else new_manifest

    def find_mismatch(directory: Path, record: dict | None) -> str | None:
        if (directory / "config.json").exists():
            return f"{directory} holds a single run, not a sweep"
        if record is None and (directory / "results.csv").exists():
            return f"{directory} has a results.csv that nanohybrid did not write"
        if record and record.get("weights") != task.weights_hash:
            return f"{directory} holds runs that started from other weights"
        return get_manifest(record).find_text_mismatch(directory, configs)

    def format_name(manifest: Manifest) -> str:
        run_names = [format_run_name(config, manifest.get_text(config)["hash"]) for config in name_configs]
        return name.replace("*", hash_repr(run_names))

    def has_earlier_name(directory: Path) -> bool:
        manifest = get_manifest(formats.read_record(directory / MANIFEST_NAME))
        return directory.name in (format_name(manifest), name.replace("*", formats.get_format_1_sweep_id(name_configs)))

    default_name = "" if out else format_name(new_manifest)
    candidates = [] if out else formats.list_earlier_directories(name, MANIFEST_NAME)
    earlier_directories = list(filter(has_earlier_name, candidates))
    allow_code_change = configs[0].allow_code_change
    with open_output_directory(
        out, default_name, MANIFEST_NAME, find_mismatch, hashes, allow_code_change, earlier_directories, wait=True
    ) as output:
        manifest = get_manifest(output.record)
        manifest.save(output.directory / MANIFEST_NAME, output, configs)
        planned = [asdict(manifest.apply_dtype(x)) | {"data_hash": manifest.get_text(x)["hash"]} for x in configs]
        stored_runs = results.read_runs(output.directory, planned)
        results.save_results(output.directory, stored_runs)
    return SweepDirectory(output.directory, manifest, stored_runs)
