"""Predict the best LR and the loss of a run from small proxies of it. Takes train.py's flags.
With --flops or --gpu-hours, also choose the pattern, the size, the batch size and the steps.

The default recipe is `fast`, and --out is the directory for the proxies. sweeps/proxy_tuning.py has
the method, and sweeps/budget_tuning.py its extension to a budget.
"""

from support import cli
from sweeps import start_server_early

parser = cli.Parser("tune", __doc__)
parser.add_option("--flops", float, "X", "the run's FLOPs; --arch may then list several patterns")
parser.add_option("--gpu-hours", float, "X", "the run's time over all devices, instead of --flops")
parser.add_option("--gpu", str, "NAME", "the GPU of --gpu-hours, such as h100 (default: time this machine's device)")
budget_help = "for the proxies: a fraction of the run's FLOPs (default: 0.25)"
parser.add_option("--budget", float, "X", budget_help, default=0.25)
parser.add_option("--init-from", str, "RUN", "tune a run that starts from that run's weights")
parser.add_switch("--json", "print the result as one JSON object", dest="as_json")
parser.add_switch("--dry-run", "list the proxies and their cost, and exit")
parser.add_option("--workers", cli.parse_positive_int, "N", "concurrent runs (default: 1 per core, up to 4 per GPU)")
parser.add_settings(recipe="fast", list_names=["arch"])
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help is immediate
    if not flags.dry_run:
        start_server_early()

import io
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import data
import parallel
from analysis.extrapolate import Estimate, Law
from batches import Corpus
from config import AUTO, Config, UserError, format_flag
from support.files import hold_lock, to_json, write_json
from support.formatting import format_table
from sweeps import budget_tuning, lr_search, proxy_tuning, results
from sweeps.directory import build_language_model_task, open_sweep
from sweeps.lr_search import round_lr
from sweeps.scheduler import open_scheduler
from training.flops import count_run_flops, count_step_flops
from training.resolve import fill_derived_settings
from training.resume import build_requested_config

DEFAULT_PATTERNS = ["T", "MT", "MH"]
SIZE_NAMES = ["width", "depth", "batch_size", "steps"]


def tune(
    budget: float = 0.25,
    workers: int | None = None,
    dry_run: bool = False,
    flops: float | None = None,
    gpu_hours: float | None = None,
    gpu: str | None = None,
    init_from: str | os.PathLike | None = None,
    **settings: Any,
) -> dict:
    """The Python entry point: each flag is a keyword argument. Returns what --json prints."""
    for name, value in {"budget": budget, "flops": flops, "gpu_hours": gpu_hours}.items():
        if value is not None and not 0 < value < 1e30:
            raise UserError(f"{format_flag(name)} {value}: must be a positive number")
    if (flops and gpu_hours) or (gpu and not gpu_hours):
        raise UserError("give either --flops, or --gpu-hours with an optional --gpu")
    has_budget = bool(flops or gpu_hours)
    if has_budget and (names := settings.keys() & {"steps", "tokens_per_parameter", "horizon", "switch_step"}):
        raise UserError(f"--flops and --gpu-hours choose the run's length: remove {format_flag(min(names))}")
    patterns = settings.pop("arch", DEFAULT_PATTERNS if has_budget and not init_from else [])
    patterns = [patterns] if isinstance(patterns, str) else list(dict.fromkeys(patterns))
    if len(patterns) > 1 and (init_from or not has_budget):
        raise UserError("several patterns in --arch need --flops or --gpu-hours, not --init-from")
    if not init_from:
        settings.setdefault("recipe", "fast")

    def get_run_flops(config: Config, fixed_names: set[str]) -> tuple[float, list[str]]:
        if gpu_hours:
            run_flops, note = budget_tuning.convert_hours(config, gpu_hours, gpu, fixed_names)
            return run_flops, [note]
        return flops or 0, []

    if has_budget and not init_from:
        configs = [Config(arch=pattern, **settings) for pattern in patterns]
        for config in configs:
            budget_tuning.check_pattern(config)
        corpus = load_checked_corpus(replace(configs[0], steps=1, batch_size=1), dry_run)
        token_counts = data.count_unique_tokens(corpus) if corpus else data.UNLIMITED_TOKENS
        budgets = {replace(x, out=None): get_run_flops(x, set(settings)) for x in configs}
        run_flops = {config: x for config, (x, _) in budgets.items()}
        plan = budget_tuning.plan_search(run_flops, budget, set(settings), token_counts)
        notes = list(dict.fromkeys(note for _, notes in budgets.values() for note in notes))
        print(*format_budget_plan(plan), *(notes if dry_run else []), sep="\n", flush=True)
        return {} if dry_run else tune_budget(plan, configs[0].out, workers, notes)

    if patterns:
        settings["arch"] = patterns[0]
    requested, origin = build_requested_config(None, settings, None, init_from)
    notes = []
    if has_budget:  # the parent fixes the model, so the budget only sets the steps
        total_flops, notes = get_run_flops(requested, {"width", "depth", "head_dim", "batch_size"})
        settings["steps"] = max(1, int(total_flops / count_step_flops(requested)))
        requested = replace(requested, steps=settings["steps"])
    return tune_run(requested, origin, set(settings), budget, workers, dry_run, notes)


def load_checked_corpus(config: Config, dry_run: bool) -> Corpus | None:
    """A dry run downloads nothing, so it gets None if the text is not on this machine."""
    if dry_run and not data.is_available_locally(config):
        print(f"--data {config.data} was not read, so the plan assumes that no text is repeated")
        return None
    corpus = data.open_corpus(config)
    if error := lr_search.find_corpus_error(corpus, config):
        raise UserError(error)
    for note in corpus.notes:
        if dry_run or note not in corpus.warnings:  # the sweep's manifest prints the warnings
            print(note)
    return corpus


@contextmanager
def open_search(
    out: str | None, runs: list[tuple[Config, float]], targets: list[Config], workers: int | None, origin: dict | None
) -> Iterator[tuple[Path, lr_search.Evaluate, int]]:
    """The directory, a function that trains there, and the worker count."""
    proxies = [fill_derived_settings(config) for config, _ in runs]
    task = build_language_model_task(origin=origin)
    directory = open_sweep(out, "tune-*", proxies, task, list(map(fill_derived_settings, targets)))
    with open_scheduler(directory, proxies, workers, 3 * len(proxies)) as scheduler:
        scheduler.label_names = ["arch", "width", "depth", "batch_size", "steps", "lr"]
        scheduler.start_progress_bar(sum(count * scheduler.estimate_cost(x) for x, count in runs))
        yield directory.path, scheduler.compute_val_losses, scheduler.pool.size
    with redirect_stdout(io.StringIO()):  # report.md has the curves and the warnings
        results.run_analysis(directory.path)


def tune_run(
    requested: Config,
    origin: dict | None,
    explicit_names: set[str],
    budget: float,
    workers: int | None,
    dry_run: bool,
    notes: list[str],
) -> dict:
    """Tune the LR of one run. The search starts from --lr, if it is given."""
    target = replace(fill_derived_settings(requested), lr=requested.lr, out=None)
    corpus = load_checked_corpus(target, dry_run)
    # The proxies are small, so each runs on one device and selects its own micro-batch size.
    proxy_target = replace(target, micro_batch=AUTO, fsdp=AUTO, track=None, eval_every=target.steps)
    plan = proxy_tuning.plan_proxies(proxy_target, budget, is_fine_tuning=bool(origin))
    print(*format_plan(plan), sep="\n", flush=True)
    if corpus is None or dry_run:
        return {}

    with open_search(requested.out, plan.list_expected_runs(), [target], workers, origin) as search:
        directory, evaluate, worker_count = search
        prediction = proxy_tuning.run_proxies(plan, evaluate, worker_count)
    notes = prediction.notes + notes
    token_counts = data.count_unique_tokens(corpus)
    if (epochs := target.steps * target.tokens_per_step / token_counts.unique_token_count) > 1:
        notes.append(f"{epochs:.2g} epochs over the training text lower the loss as much as unique text would")
    command = format_tuned_command(requested, prediction.lr, origin, explicit_names)
    recommendation = build_recommendation(
        command, prediction.lr, prediction.val_loss, prediction.cost, notes, directory
    )
    from analysis import plots  # slow to import, and the workers do not need it

    target_flops = count_run_flops(target)
    with hold_lock(directory / ".lock"):
        plots.plot_tuning(directory / "tune.png", prediction.curves, target_flops, prediction.lr, prediction.val_loss)
        write_json(directory / "tune.json", recommendation)
    for flops, curve in prediction.curves.items():
        print(f"1/{target_flops / flops:.0f} of the FLOPs: {lr_search.format_curve(curve)}")
    print(*format_recommendation(recommendation), sep="\n")
    return recommendation


def tune_budget(plan: budget_tuning.Plan, out: str | None, workers: int | None, notes: list[str]) -> dict:
    """Choose the whole run."""
    runs = budget_tuning.list_expected_runs(plan)
    with open_search(out, runs, [config for config, _ in runs], workers, None) as (directory, evaluate, _):
        result = budget_tuning.run_search(plan, evaluate)
    best, *runners_up = result.choices
    command = format_tuned_command(best.config, best.lr)
    cost = result.spent_flops / count_run_flops(best.config)
    notes = budget_tuning.list_assumptions(plan, result) + notes
    recommendation = build_recommendation(command, best.lr, best.val_loss, cost, notes, directory)
    recommendation["runners_up"] = [summarize_runner_up(x, best, result.law) for x in runners_up]
    from analysis import plots

    panels: dict = {x.config.arch: (result.law, x.point) for x in result.choices}
    with hold_lock(directory / ".lock"):
        plots.plot_isoflop(directory / "tune.png", panels)
        write_json(directory / "tune.json", recommendation)
    print(*format_choices(result), *format_recommendation(recommendation), sep="\n")
    return recommendation


def format_runs(runs: list[tuple[Config, float]], titles: list[str]) -> list[str]:
    table = [["", "width", "depth", "batch", "steps", "FLOPs each", "runs"]]
    for title, (config, run_count) in zip(titles, runs, strict=True):
        sizes = [str(getattr(config, name)) for name in SIZE_NAMES]
        table.append([title, *sizes, f"{count_run_flops(config):.2g}", "1" if run_count == 1 else "3 or more"])
    return format_table(table, left_column_count=1)


def format_cost(runs: list[tuple[Config, float]], max_flops: float, run_flops: float) -> str:
    expected_flops = sum(run_count * count_run_flops(config) for config, run_count in runs)
    return (
        f"The proxies will cost about {expected_flops / run_flops:.2g} of your run's FLOPs, "
        f"and at most {max_flops / run_flops:.2g}."
    )


def format_plan(plan: proxy_tuning.Plan) -> list[str]:
    runs = plan.list_expected_runs()
    table = format_runs([*runs, (plan.target, 1)], ["proxy"] * len(runs) + ["your run"])
    return [*table, format_cost(runs, plan.budget, count_run_flops(plan.target))]


def format_budget_plan(plan: budget_tuning.Plan) -> list[str]:
    runs = budget_tuning.list_expected_runs(plan)
    run_flops = min(candidate.flops for candidate in plan.candidates)
    return [
        *format_runs(runs, [f"{config.arch} proxy" for config, _ in runs]),
        format_cost(runs, plan.proxy_flops * len(plan.candidates), run_flops),
        f"Your run has {run_flops:.3g} FLOPs. The later proxies' sizes will follow the earlier ones' results.",
    ]


def format_tuned_command(
    config: Config, lr: Estimate, origin: dict | None = None, names: set[str] | None = None
) -> str:
    """A fine-tuning run inherits its parent's settings, so its command has only `names`."""
    config = replace(config, lr=round_lr(lr))
    if origin:
        return (
            f"{results.format_command(config, names={*(names or ()), 'lr'})} --init-from {shlex.quote(origin['run'])}"
        )
    return results.format_command(config)


def summarize_loss(loss: Estimate) -> dict:
    return {"predicted": loss.value, "low": loss.low, "high": loss.high}


def build_recommendation(
    command: str, lr: Estimate, val_loss: Estimate, cost: float, notes: list[str], directory: Path
) -> dict:
    return {
        "command": command,
        "lr": round_lr(lr),
        "lr_range": {"low": lr.low, "high": lr.high},
        "val_loss": summarize_loss(val_loss),
        "cost": cost,
        "notes": notes,
        "figure": str(directory / "tune.png"),
    }


def summarize_runner_up(choice: budget_tuning.Choice, best: budget_tuning.Choice, law: Law) -> dict:
    return {
        "command": format_tuned_command(choice.config, choice.lr),
        "val_loss": summarize_loss(choice.val_loss),
        "is_distinguishable": bool(law.are_distinguishable(best.point, choice.point)),
    }


def format_choices(result: budget_tuning.Result) -> list[str]:
    best = result.choices[0]
    table = [["pattern", "width", "depth", "batch", "steps", "tokens", "LR", "predicted loss", ""]]
    for choice in result.choices:
        config = choice.config
        is_worse = result.law.are_distinguishable(best.point, choice.point)
        remark = "worse" if is_worse else "cannot be told apart from the best"
        row = [config.arch, *(str(getattr(config, name)) for name in SIZE_NAMES)]
        row += [f"{config.steps * config.tokens_per_step:.3g}", f"{round_lr(choice.lr):g}"]
        row += ["{:.3f} [{:.3f}, {:.3f}]".format(*choice.val_loss)]
        table.append([*row, "best" if choice is best else remark])
    return ["", *format_table(table, left_column_count=1)]


def format_recommendation(recommendation: dict) -> list[str]:
    return [
        "",
        f"    {recommendation['command']}",
        "",
        "LR {lr:g}; the best should lie from {lr_range[low]:.2g} to {lr_range[high]:.2g}".format(**recommendation),
        "expected validation loss {predicted:.3f}, from {low:.3f} to {high:.3f}".format(**recommendation["val_loss"]),
        f"the proxies cost {recommendation['cost']:.2g} of that run's FLOPs; figure: {recommendation['figure']}",
        "assumed, and not tested:",
        *(f"  - {note}" for note in recommendation["notes"]),
    ]


def main(flags: Namespace) -> None:
    is_rank0 = parallel.get_rank() == 0  # under torchrun, only rank 0 prints
    log_stream = sys.stderr if flags.as_json else sys.stdout
    options = {name: getattr(flags, name) for name in "budget workers dry_run flops gpu_hours gpu init_from".split()}
    with redirect_stdout(log_stream if is_rank0 else io.StringIO()):
        recommendation = tune(**options, **cli.get_given_settings(flags))
    if flags.as_json and is_rank0:
        print(to_json(recommendation, indent=1))


if __name__ == "__main__":
    cli.run_command(main, flags)
