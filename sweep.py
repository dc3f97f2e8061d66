"""Train a grid of models, or search for the best LR, on every core or GPU; then analyze the results.
Each setting accepts several values.

The implementation is in sweeps/.
"""

from support import cli
from sweeps import server

parser = cli.Parser("sweep", __doc__)
parser.add_switch("--search", "find the best LR on validation loss without a full grid")
parser.add_option("--target-width", cli.parse_positive_int, "N", "with --search: print the command for this width")
parser.add_option("--axis", str, "SETTING", "the axis of transfer (default: width, or depth if only that varies)")
parser.add_option("--most-seeds", cli.parse_positive_int, "N", "maximum seeds to resolve a verdict (default: 5)")
parser.add_switch("--estimate", "time a few steps of each model, print the sweep's duration, and exit")
parser.add_switch("--keep-checkpoints", "keep the weights of finished runs")
parser.add_grid()  # an experiment file, and every setting
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help and invalid flags return immediately
    if not flags.dry_run:
        server.start_server_early()

import io
import math
import os
from argparse import Namespace
from collections.abc import Iterable
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from analysis.findings import select_default_axis
from analysis.group import Group
from config import Config, UserError
from sweeps import adaptive_seeds, grid, lr_search, report, results, width_transfer
from sweeps.directory import SweepDirectory, open_sweep
from sweeps.scheduler import Scheduler, estimate_duration, map_in_threads, open_scheduler
from sweeps.task import Task, build_language_model_task
from training import distributed
from training.run_directory import CHECKPOINT_NAME


def sweep(file: str | os.PathLike | None = None, **options: Any) -> list[Group]:
    """The Python interface: sweep(arch="MH", width=[32, 64], out="runs/a"). Returns the analysis."""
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
    with redirect_stdout(io.StringIO()) if distributed.get_rank() > 0 else nullcontext():  # only rank 0 prints
        return run_sweep(flags, task or build_language_model_task(flags.keep_checkpoints))


def run_sweep(flags: Namespace, task: Task) -> list[Group]:
    # Build and validate the configs.
    design = grid.read_design(flags.file, cli.get_settings(flags), task.defaults, flags.laptop)
    if flags.target_width and not flags.search:
        raise UserError("--target-width needs --search")
    if flags.estimate and flags.search:
        raise UserError("--estimate needs a grid: --search selects each run from the previous results")
    requested = width_transfer.add_second_width(design.configs) if flags.search else grid.fill_lr_grids(design.configs)
    if flags.target_width:
        width_transfer.check_target_width(requested, flags.target_width, task)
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
    configs = [directory.manifest.apply_previous_defaults(config, design.explicit_names) for config in configs]
    requested = [directory.manifest.apply_previous_defaults(config, design.explicit_names) for config in requested]
    max_concurrent_runs = 3 * len(grid.group_by_family(requested)) if flags.search else len(configs)
    with open_scheduler(directory.manifest, configs, flags.workers, max_concurrent_runs) as scheduler:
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
                check_checkpoints_exist(map(adaptive_seeds.get_run_name, configs), directory)
            scheduler.run_grid(configs)
            max_seeds = flags.most_seeds or design.max_seeds or adaptive_seeds.MAX_SEEDS
            adaptive_seeds.add_seeds_until_conclusive(configs, directory, scheduler, axis, max_seeds)

    # Analyze. A search prints its recommendation instead of the verdict on its proxies, which is less strict.
    groups = []
    if any(map(results.has_ended, results.refresh_results(directory.path).values())):
        with redirect_stdout(io.StringIO()) if flags.search else nullcontext():
            groups = report.run_analysis(directory.path, axis=axis)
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
    """Run one search per family of configs, concurrently. Returns the lines of their recommendations."""
    task = directory.manifest.task
    names = [name for name in grid.get_varied_settings(configs) if name not in ("lr", "seed")]
    compute_val_losses = lr_search.build_evaluator(directory, scheduler)

    def compute_and_print_losses(configs: list[Config]) -> list[float]:
        losses = compute_val_losses(configs)
        for config, loss in zip(configs, losses, strict=True):
            loss_text = f"{loss:.4f}" if math.isfinite(loss) else "diverged"
            print(f"{grid.format_label(config, [*names, 'lr'])}: {loss_text}", flush=True)
        return losses

    def search_family(family: list[Config]) -> list[str]:
        title = grid.format_label(family[0], [name for name in names if name != "width"] or ["arch", "scheme"])
        try:
            trials = width_transfer.search_widths(family, compute_and_print_losses)
        except UserError as error:
            return ["", title, f"No recommendation: {error}"]
        widest_config, _ = trials[-1]
        target = task.fill_settings(replace(widest_config, width=target_width or widest_config.width))
        is_language_model = task.script == "train.py"
        corpus_error = lr_search.find_corpus_error(task.load_data(target, None), target) if is_language_model else None
        return ["", title, *width_transfer.format_recommendation(trials, target_width, task, corpus_error)]

    print(f"searching on validation loss: about {3 * len(configs)} runs", flush=True)
    recommendations = map_in_threads(search_family, grid.group_by_family(configs), scheduler.pool.size)
    return [line for lines in recommendations for line in lines]


if __name__ == "__main__":
    cli.run_command(main, flags)
