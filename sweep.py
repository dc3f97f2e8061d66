"""Train a grid of models, or search for the best LR, on every core or GPU; then analyze them.
Each setting accepts several values.

The implementation is in sweeps/.
"""

from support import cli
from sweeps import start_server_early

parser = cli.Parser("sweep", __doc__)
parser.add_switch("--search", "find the best LR on validation loss without a full grid")
parser.add_option("--target-width", cli.parse_positive_int, "N", "with --search: print the command for this width")
parser.add_option("--axis", str, "SETTING", "the axis of transfer (default: width, or depth if only that varies)")
parser.add_option("--most-seeds", cli.parse_positive_int, "N", "maximum seeds to resolve a verdict (default: 5)")
parser.add_switch("--estimate", "time each model, print the sweep's duration, and exit")
parser.add_switch("--keep-checkpoints", "keep the weights of finished runs")
parser.add_grid()  # an experiment file, and every setting
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help is immediate
    if not flags.dry_run:
        start_server_early()

import io
import math
import os
from argparse import Namespace
from collections.abc import Iterable
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import parallel
from analysis import findings, tables
from analysis.compare import Group
from analysis.curves import group_by_cell
from analysis.findings import select_default_axis
from analysis.verdict import decide_verdict
from config import Config, UserError
from support.directories import CHECKPOINT_NAME
from sweeps import grid, lr_search, results
from sweeps.directory import SweepDirectory, Task, build_language_model_task, open_sweep
from sweeps.scheduler import Scheduler, estimate_duration, map_in_threads, open_scheduler

MAX_SEEDS = 5
EXTRA_SEEDS = (123, 456, 789, *range(1000, 1100))


def sweep(file: str | os.PathLike | None = None, **options: Any) -> list[Group]:
    """The Python interface: sweep(arch="MH", width=[32, 64]). Returns the analysis."""
    flags = parser.parse_flags([])
    flags.file = file and Path(file)
    for name, value in options.items():
        is_setting = name in vars(Config())
        if not is_setting and name not in flags:
            raise UserError(f"{name} is not a setting")
        values = list(value) if isinstance(value, list | tuple | range) else [value]
        setattr(flags, name, values if is_setting else value)
    return main(flags)


def main(flags: Namespace, task: Task | None = None) -> list[Group]:
    if task and flags.keep_checkpoints:
        raise UserError(f"--keep-checkpoints is not supported by {task.script}")
    with redirect_stdout(io.StringIO()) if parallel.get_rank() > 0 else nullcontext():
        return run_sweep(flags, task or build_language_model_task(flags.keep_checkpoints))


def run_sweep(flags: Namespace, task: Task) -> list[Group]:
    # Build and validate the configs.
    design = grid.read_design(flags.file, cli.get_given_settings(flags), task.defaults, flags.laptop)
    if flags.target_width and not flags.search:
        raise UserError("--target-width needs --search")
    if flags.estimate and flags.search:
        raise UserError("--estimate needs a grid: --search selects each run from earlier results")
    requested = lr_search.add_second_width(design.configs) if flags.search else grid.fill_lr_grids(design.configs)
    if flags.target_width:
        lr_search.check_target_width(requested, flags.target_width, task)
    axis = select_axis(flags.axis, design.axis, grid.get_varied_settings(requested))
    configs = list(dict.fromkeys(map(task.fill_settings, requested)))
    if flags.dry_run:
        names = grid.get_varied_settings(configs) or ["lr"]
        print(*(grid.format_label(config, names) for config in configs), sep="\n")
        print(f"{len(configs)} {'proxies to tune, about 3 runs each' if flags.search else 'runs'}")
        return []

    # Train.
    suffix = "-laptop" if flags.laptop else ""
    name = (flags.file.stem if flags.file else "sweep-*") + suffix
    directory = open_sweep(design.out, name, configs, task)
    max_concurrent_runs = 3 * len(grid.group_by_family(requested)) if flags.search else len(configs)
    with open_scheduler(directory, configs, flags.workers, max_concurrent_runs) as scheduler:
        if flags.search:
            if flags.keep_checkpoints:  # a search may reuse any stored run
                check_checkpoints_exist(directory.stored_runs, directory)
            recommendations = run_searches(requested, flags.target_width, directory, scheduler)
        else:
            configs = list({config.out: config for config in map(directory.assign_directory, configs)}.values())
            if flags.estimate:
                print(estimate_duration(configs, scheduler))
                return []
            if flags.keep_checkpoints:
                check_checkpoints_exist(map(get_run_name, configs), directory)
            scheduler.run_grid(configs)
            max_seeds = flags.most_seeds or design.max_seeds or MAX_SEEDS
            add_seeds_until_conclusive(configs, directory, scheduler, axis, max_seeds)

    # Analyze. A search prints its recommendation, which is stricter than the verdict.
    groups = []
    if any(map(results.has_ended, results.refresh_results(directory.path).values())):
        with redirect_stdout(io.StringIO()) if flags.search else nullcontext():
            groups = results.run_analysis(directory.path, axis=axis)
    if flags.search:
        print(*recommendations, f"\nreport and figures: {directory.path / 'report.md'}", sep="\n")
    scheduler.raise_failures()
    return groups


def select_axis(flag_value: str | None, file_value: str | None, varied_names: list[str]) -> str:
    axis = str(flag_value or file_value).replace("-", "_")
    if flag_value and axis not in varied_names:
        raise UserError(f"--axis {flag_value}: the settings that vary are {', '.join(varied_names) or 'none'}")
    return axis if axis in varied_names else select_default_axis(varied_names)


def check_checkpoints_exist(run_names: Iterable[str], directory: SweepDirectory) -> None:
    for name in run_names:
        run_directory = directory.path / "runs" / name
        status = directory.stored_runs.get(name, {}).get("result", {}).get("status")
        if status == "done" and not (run_directory / CHECKPOINT_NAME).exists():
            raise UserError(f"--keep-checkpoints: {run_directory} finished without a checkpoint: choose another --out")


def run_searches(
    configs: list[Config], target_width: int | None, directory: SweepDirectory, scheduler: Scheduler
) -> list[str]:
    """One concurrent search per family of configs. Returns the lines of the recommendations."""
    task = directory.task
    names = [name for name in grid.get_varied_settings(configs) if name not in ("lr", "seed")]

    def compute_and_print_losses(configs: list[Config]) -> list[float]:
        losses = scheduler.compute_val_losses(configs)
        for config, loss in zip(configs, losses, strict=True):
            loss_text = f"{loss:.4f}" if math.isfinite(loss) else "diverged"
            print(f"{grid.format_label(config, [*names, 'lr'])}: {loss_text}", flush=True)
        return losses

    def search_family(family: list[Config]) -> list[str]:
        title = grid.format_label(family[0], [x for x in names if x != "width"] or ["arch", "scheme"])
        try:
            trials = lr_search.search_widths(family, compute_and_print_losses)
        except UserError as error:
            return ["", title, f"No recommendation: {error}"]
        widest, _ = trials[-1]
        target = task.fill_settings(replace(widest, width=target_width or widest.width))
        is_language_model = task.script == "train.py"
        corpus_error = lr_search.find_corpus_error(task.load_data(target, None), target) if is_language_model else None
        return ["", title, *lr_search.format_width_recommendation(trials, target_width, task, corpus_error)]

    print(f"searching on validation loss: about {3 * len(configs)} runs", flush=True)
    recommendations = map_in_threads(search_family, grid.group_by_family(configs), scheduler.pool.size)
    return [line for lines in recommendations for line in lines]


def add_seeds_until_conclusive(
    configs: list[Config], directory: SweepDirectory, scheduler: Scheduler, axis: str, max_seeds: int
) -> None:
    """Add two seeds at a time where they decide an inconclusive verdict, up to `max_seeds`."""
    configs_by_name = {get_run_name(config): config for config in configs}
    while max_seeds > 1 and not scheduler.failures:
        groups = analyze_groups(directory.path, axis)
        requested = [x for group in groups for x in find_extra_runs(group, configs_by_name, max_seeds)]
        assigned = map(directory.assign_directory, requested)
        extra_configs = [x for x in assigned if get_run_name(x) not in configs_by_name]
        if not extra_configs:
            return
        print(f"a verdict is inconclusive: adding seeds at the LRs that determine it (--most-seeds {max_seeds})")
        scheduler.run_grid(extra_configs)
        configs_by_name |= {get_run_name(config): config for config in extra_configs}


def get_run_name(config: Config) -> str:
    return Path(str(config.out)).name


def analyze_groups(directory: Path, axis: str) -> list[Group]:
    rows = results.build_rows(results.refresh_results(directory))
    if not rows or axis not in rows[0]:
        return []
    return findings.analyze_table(directory, tables.format_csv(rows), axis=axis, intervals=False)


def find_extra_runs(group: Group, configs_by_name: dict, max_seeds: int) -> list[Config]:
    unresolved_cells = decide_verdict(group.runs, group.summary["axis"]).unresolved_cells
    templates = {}  # (size, LR) → one of this command's configs in that cell
    for run, row in zip(group.runs, group.rows, strict=True):
        if row["run"] in configs_by_name:
            templates[run.size, run.lr] = configs_by_name[row["run"]]
    if not unresolved_cells or not set(unresolved_cells) <= templates.keys():
        return []

    losses = group_by_cell(group.runs)
    cell_seeds = {
        (size, lr): {int(seed or templates[size, lr].seed) for seed in losses[size][lr]}
        for size, lr in unresolved_cells
    }
    seed_count = min(max_seeds, min(map(len, cell_seeds.values())) + 2)
    used_seeds = sorted(set.union(*cell_seeds.values()))
    seeds = list(dict.fromkeys([*used_seeds, *EXTRA_SEEDS]))[:seed_count]  # the same in every cell
    cells = [cell for cell in unresolved_cells if len(cell_seeds[cell]) < seed_count]
    return [replace(templates[cell], seed=seed) for cell in cells for seed in seeds if seed not in cell_seeds[cell]]


if __name__ == "__main__":
    cli.run_command(main, flags)
