"""Across widths: test blocks (check), or measure activations (coords) or updates (updates).
For coords and updates, any setting takes multiple values.

The implementation is in probes/.
"""

from support import cli
from sweeps import start_server_early

parser = cli.Parser("probe", __doc__)
parser.add_argument("probe", choices=("check", "coords", "updates"))
parser.add_switch("--json", "check: print the result as one JSON object", dest="as_json")
window_help = "updates: the steps to average (default: the last three quarters)"
parser.add_option("--window", cli.parse_int, "STEP", window_help, nargs=2)
parser.add_grid()  # the experiment file, and every setting
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help is immediate
    if not flags.dry_run and flags.probe != "check":
        start_server_early()

import sys
from argparse import Namespace
from dataclasses import replace
from functools import partial

import data
import param
from analysis.tables import format_csv
from config import Config, UserError, format_flag
from probes import measurements, reporting
from probes.measurements import Measurements
from probes.scaling import check_blocks, check_scaling  # noqa: F401 (the Python API)
from support.files import hold_lock, to_json, write_text
from sweeps import grid
from sweeps.directory import build_language_model_task, open_sweep, train_and_store
from sweeps.scheduler import open_scheduler
from training.resolve import fill_derived_settings

# A probe is short, so its LR is constant. The file and the flags override these.
DEFAULTS: grid.Grid = {
    "width": [64, 128, 256],
    "seed": [42, 123],
    "batch_size": [16],
    "schedule": ["constant"],
    "warmup": [0.0],
}
DEFAULT_STEPS = {"coords": 10, "updates": 200}


def plan_runs(flags: Namespace) -> tuple[list[Config], grid.Design]:
    """The runs' configs, and the design that they come from."""
    defaults = DEFAULTS | {"steps": [DEFAULT_STEPS[flags.probe]]}
    design = grid.read_design(flags.file, cli.get_given_settings(flags), defaults, flags.laptop)
    configs = []
    for family in grid.group_by_family(design.configs):
        if len({config.width for config in family}) < 2:
            raise UserError("a probe compares widths: give --width at least two values")
        if flags.window and not 1 <= flags.window[0] <= flags.window[1] <= family[0].steps:
            raise UserError(f"--window takes two steps from 1 to {family[0].steps}, in order")
        # One η at every width: the probe measures the scheme's scaling, not the default LR's.
        lr = param.get_base_lr(min(family, key=lambda config: config.width))
        for config in family:
            configs.append(fill_derived_settings(replace(config, lr=lr, compile=False, cuda_graph=False, track=None)))
    return configs, design


def build_rows(results: dict[Config, Measurements], varied_names: list[str]) -> list[dict]:
    """One row for each run and each block or component."""
    if not set(varied_names) - {"width", "seed"}:  # a single group still needs a title
        varied_names = ["arch", "scheme", *varied_names]
    rows = []
    for config, measures in results.items():
        settings = {name: getattr(config, name) for name in varied_names}
        rows += [{**settings, "part": part, **values} for part, values in measures.items()]
    return rows


def run_check(flags: Namespace) -> None:
    if flags.file or flags.laptop or flags.dry_run or flags.window or flags.workers or "out" in flags:
        raise UserError("check takes only settings and --json: it has no workers or files")
    settings = cli.get_given_settings(flags)
    widths = settings.pop("width", None)
    for name, values in settings.items():
        if len(values) > 1:
            raise UserError(f"check takes one value for {format_flag(name)}, unlike --width")
    result, text = check_blocks({name: (values or [True])[0] for name, values in settings.items()}, widths)
    print(to_json(result, indent=1) if flags.as_json else text)
    sys.exit(0 if result["passed"] else 1)


def main(flags: Namespace) -> None:
    if flags.probe == "check":
        return run_check(flags)
    if flags.as_json:
        raise UserError(f"--json is for check: the measurements are in {flags.probe}.csv")
    configs, design = plan_runs(flags)
    varied_names = grid.get_varied_settings(configs)
    if flags.dry_run:
        labels = [grid.format_label(config, varied_names) for config in configs]
        print(*labels, f"{len(configs)} runs", sep="\n")
        return
    if any(config.tokens_per_parameter for config in configs):  # else each width is a group
        varied_names = [name for name in varied_names if name != "steps"]

    measure = partial(measurements.measure_run, flags.probe, flags.window)
    task = build_language_model_task()._replace(train=partial(train_and_store, data.open_corpus, measure))
    directory = open_sweep(design.out, f"{flags.probe}-*", configs, task, kind=flags.probe, window=flags.window)
    runs = {config: directory.assign_directory(config) for config in configs}
    with open_scheduler(directory, configs, flags.workers, len(configs)) as scheduler:
        scheduler.run_grid(list(dict.fromkeys(runs.values())))
    scheduler.raise_failures()

    results = {config: measurements.read_measurements(run) for config, run in runs.items()}
    table_path = directory.path / f"{flags.probe}.csv"
    with hold_lock(directory.path / ".lock"):
        write_text(table_path, format_csv(build_rows(results, varied_names)))
        reporting.report_probe(table_path, directory.path)
        measurements.report_exponents(results, varied_names, directory.path)


if __name__ == "__main__":
    cli.run_command(main, flags)
