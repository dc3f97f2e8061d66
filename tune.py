"""Predict the best LR and the loss of a run from small proxies of it. Takes train.py's flags.
With --flops or --gpu-hours, also choose the pattern, the size, the batch size and the steps.

The default recipe is `fast`, and --out is the directory for the proxies. sweeps/tuning.py has the
method, and sweeps/sizing.py the sizes.
"""

from support import cli
from sweeps import start_server_early

parser = cli.Parser("tune", __doc__)
parser.add_option("--flops", float, "X", "the FLOPs of the run and its proxies; --arch may then list several patterns")
parser.add_option("--gpu-hours", float, "X", "their time over all devices, instead of --flops")
parser.add_option("--gpu", str, "NAME", "the GPU of the hours, such as h100 (default: time this machine's device)")
budget_help = "for the proxies: a fraction of the run's FLOPs (default: 0.25)"
parser.add_option("--budget", float, "X", budget_help, default=0.25)
parser.add_option("--init-from", str, "RUN", "tune a run that starts from that run's weights")
parser.add_switch("--json", "print the result as one JSON object", dest="as_json")
parser.add_switch("--dry-run", "print the provisional run, its hours and its proxies, and exit")
parser.add_option("--workers", cli.parse_positive_int, "N", "concurrent runs (default: 1 per core, up to 4 per GPU)")
parser.add_settings(recipe="fast", list_names=["arch"])
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help is immediate
    if not flags.dry_run:
        start_server_early()

import io
import math
import os
import shlex
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import data
import parallel
import param
from analysis.curves import is_on_edge
from analysis.extrapolate import Estimate
from batches import Corpus
from config import Config, UserError, format_flag
from support.directories import read_log
from support.files import hold_lock, to_json, write_json
from support.formatting import format_table
from sweeps import lr_search, results, sizing, tuning
from sweeps.directory import build_language_model_task, open_sweep
from sweeps.lr_search import round_lr
from sweeps.scheduler import open_scheduler
from training import hardware
from training.dry_run import summarize_run
from training.flops import count_run_flops
from training.resolve import fill_derived_settings
from training.resume import build_requested_config

DEFAULT_PATTERNS = ["T", "MT", "MH"]
SIZE_NAMES = ["width", "depth", "batch_size", "steps"]
LIMITS = {"budget": 100, "flops": 1e25, "gpu_hours": 1e7}
PROXY_EFFICIENCY = 0.5  # assumed: the proxies' FLOP/s on a named GPU, as a fraction of the run's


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
    # 1. One config per pattern.
    for name, value in {"budget": budget, "flops": flops, "gpu_hours": gpu_hours}.items():
        if value is not None and not 0 < value <= LIMITS[name]:
            raise UserError(f"{format_flag(name)} {value:g}: must be above 0 and at most {LIMITS[name]:g}")
    if flops and gpu_hours:
        raise UserError("give either --flops or --gpu-hours")
    has_total = bool(flops or gpu_hours)
    if has_total and (names := settings.keys() & {"steps", "tokens_per_parameter", "horizon", "switch_step"}):
        raise UserError(f"--flops and --gpu-hours choose the run's length: remove {format_flag(min(names))}")
    patterns = settings.pop("arch", DEFAULT_PATTERNS if has_total and not init_from else [])
    patterns = [patterns] if isinstance(patterns, str) else list(dict.fromkeys(patterns))
    if len(patterns) > 1 and (init_from or not has_total):
        raise UserError("several patterns in --arch need --flops or --gpu-hours, not --init-from")
    if not init_from:
        settings.setdefault("recipe", "fast")
    out = settings.pop("out", None)
    configs = []
    for pattern in [{"arch": x} for x in patterns] or [{}]:
        config, origin = build_requested_config(None, settings | pattern | {"out": out}, None, init_from)
        configs.append(replace(config, out=None))

    # 2. The runs to choose from, and the proxies.
    fixed_names = {"width", "depth", "head_dim", "batch_size"} if init_from else set(settings)
    corpus = load_corpus(configs[0], dry_run)
    rates = estimate_rates(configs, gpu_hours, gpu, budget, fixed_names)
    total = flops or 3600 * (gpu_hours or 0)  # FLOPs or seconds
    candidates = []
    for config, (run_rate, _) in zip(configs, rates, strict=True):
        if has_total:
            runs = sizing.list_runs(config, total / (1 + budget) * (run_rate if gpu_hours else 1), fixed_names)
        else:
            runs = [replace(config, steps=fill_derived_settings(config).steps)]
        candidates.append([run for run in runs if not (corpus and lr_search.find_corpus_error(corpus, run))])
        if corpus and not candidates[-1]:
            raise UserError(lr_search.find_corpus_error(corpus, runs[-1]))
    proxy_flops = budget * count_run_flops(candidates[0][0])
    if gpu_hours:
        proxy_flops = total * budget / (1 + budget) * min(proxy_rate for _, proxy_rate in rates)
    sources = data.list_source_sizes(corpus) if corpus else [(1.0, math.inf)]
    plan = add_levels(tuning.Plan(candidates, proxy_flops, sources, bool(origin)), budget)
    hardware_name = "this device, as timed" if gpu_hours and not gpu else describe_assumed_gpu(gpu)
    print(*format_plan(plan, rates[0], hardware_name, dry_run), sep="\n", flush=True)
    if dry_run:
        return {}

    # 3. Train the proxies.
    proxies = {fill_derived_settings(x): count for x, count in plan.list_expected_proxies().items()}
    task = build_language_model_task(origin=origin)
    directory = open_sweep(out, "tune-*", list(proxies), task, [*map(fill_derived_settings, plan.list_initial_runs())])
    with open_scheduler(directory, list(proxies), workers, max(3, plan.count_alternatives())) as scheduler:
        scheduler.label_names = ["arch", *SIZE_NAMES, "lr"]
        scheduler.start_progress_bar(sum(count * scheduler.estimate_cost(x) for x, count in proxies.items()))
        result = tuning.run_proxies(plan, scheduler.compute_val_losses)
    with redirect_stdout(io.StringIO()):  # report.md has the curves and the warnings
        results.run_analysis(directory.path)

    # 4. Recommend.
    curve = []
    if result.top_proxy:
        (top_lr,) = result.search.curves[result.top_proxy]
        curve = read_val_curve(Path(str(directory.assign_directory(replace(result.top_proxy, lr=top_lr)).out)))
    best, *runners_up = (summarize_choice(plan, result, x, curve, origin, set(settings)) for x in result.runs)
    cost = result.search.count_spent_flops() / count_run_flops(result.runs[0])
    notes = list_assumptions(plan, result) + [f"the hours are those of {hardware_name}"] * bool(gpu_hours)
    recommendation = best | dict(cost=cost, notes=notes, figure=str(directory.path / "tune.png"), runners_up=runners_up)
    from analysis import plots  # slow to import, and the workers do not need it

    curves: dict = {
        count_run_flops(x): c for x, c in result.search.curves.items() if len(c) > 1 or x == result.top_proxy
    }
    estimates = result.search.predict_lr(result.runs[0]), result.predict_loss(plan, result.runs[0])
    with hold_lock(directory.path / ".lock"):
        plots.plot_tuning(directory.path / "tune.png", curves, count_run_flops(result.runs[0]), *estimates)
        write_json(directory.path / "tune.json", recommendation)
    print(*format_result(result, recommendation), sep="\n")
    return recommendation


def load_corpus(config: Config, dry_run: bool) -> Corpus | None:
    """A dry run downloads nothing, so it gets None if the text is not on this machine."""
    if dry_run and not data.is_available_locally(config):
        return None
    return data.open_corpus(replace(config, steps=1, batch_size=1))


def describe_assumed_gpu(name: str | None) -> str:
    mfu = hardware.ASSUMED_MFU
    return f"one {name or 'h100'}, assumed at {mfu:.0%} of its peak, and {PROXY_EFFICIENCY * mfu:.0%} in proxies"


def estimate_rates(
    configs: list[Config], hours: float | None, gpu: str | None, budget: float, fixed_names: set[str]
) -> list[tuple[float, float]]:
    """For each pattern, the FLOP/s of its run and of its proxies, on one device."""
    if gpu or not hours:
        rate = hardware.get_gpu(gpu or "h100").peak_flops * hardware.ASSUMED_MFU
        return [(rate, PROXY_EFFICIENCY * rate)] * len(configs)
    if parallel.get_world_size() > 1:
        raise UserError("--gpu-hours times one process: run it without torchrun, or pass --gpu or --flops")
    rates = []
    for config in configs:
        rate = 2e13 if hardware.select_device(config.device) == "cuda" else 3e10  # only selects the first size
        for _ in range(2):  # the rate depends on the size, and the size on the rate
            runs = sizing.list_runs(config, 3600 * hours * rate / (1 + budget), fixed_names)
            run = min(runs, key=tuning.get_distance_from_prior)
            rate = sizing.get_flop_rate(run)
        typical_proxy = sizing.build_proxy(run, budget * count_run_flops(run) / 12, False)
        rates.append((rate, sizing.get_flop_rate(typical_proxy) if typical_proxy else rate))
    return rates


def add_levels(plan: tuning.Plan, budget: float) -> tuning.Plan:
    if levels := tuning.plan_levels(plan):
        return plan._replace(levels=levels)
    factors = (1.3**exponent for exponent in range(1, 30))
    factor = next((x for x in factors if tuning.plan_levels(plan._replace(budget=x * plan.budget))), None)
    if factor is None:
        raise UserError("this run is too small for proxies at any --budget: pass its flags to sweep.py instead")
    raise UserError(f"--budget {budget:g} is too small for two sizes of proxy: they need {1.06 * budget * factor:.2g}")


def format_plan(plan: tuning.Plan, rates: tuple[float, float], hardware_name: str, with_notes: bool) -> list[str]:
    run = plan.list_initial_runs()[0]
    run_flops = count_run_flops(run)
    table = [["proxy", "width", "depth", "batch", "steps", "FLOPs each", "runs"]]
    for config, count in plan.list_expected_proxies().items():
        sizes = [str(getattr(config, name)) for name in SIZE_NAMES]
        table.append([config.arch, *sizes, f"{count_run_flops(config):.2g}", "1" if count == 1 else "3 or more"])
    return [
        "The provisional run, which the proxies may change:" if plan.count_alternatives() else "The run:",
        *(f"  {line}" for line in summarize_run(fill_derived_settings(run), with_notes)),
        f"  FLOPs: {run_flops:.3g}, and at most {plan.budget:.3g} for the proxies",
        f"  hours: {run_flops / rates[0] / 3600:.3g}, and {plan.budget / rates[1] / 3600:.3g} for the proxies, "
        f"on {hardware_name}",
        "",
        *format_table(table, left_column_count=1),
    ]


def read_val_curve(directory: Path) -> list[float]:
    """Empty if the run's log was deleted."""
    log = read_log(directory) if (directory / "log.jsonl").exists() else []
    return [line["val_loss"] for line in log if "val_loss" in line]


def summarize_choice(
    plan: tuning.Plan, result: tuning.Result, run: Config, curve: list[float], origin: dict | None, names: set[str]
) -> dict:
    lr = result.search.predict_lr(run)
    loss = result.predict_loss(plan, run) or Estimate(None, None, None)  # type: ignore[arg-type]
    # The run should have the shape of the top proxy's loss curve, and end at the predicted loss.
    forecast = ",".join(f"{x * loss.value / curve[-1]:.4g}" for x in curve)
    config = replace(run, lr=round_lr(lr), forecast=forecast or None)
    command = results.format_command(config)
    if origin:  # it inherits its parent's other settings
        command = results.format_command(config, names={*names, "steps", "lr", "forecast"})
        command += f" --init-from {shlex.quote(origin['run'])}"
    return {
        "command": command,
        "lr": round_lr(lr),
        "lr_range": {"low": lr.low, "high": lr.high},
        "val_loss": {"predicted": loss.value, "low": loss.low, "high": loss.high},
        "is_distinguishable": bool(result.law.are_distinguishable(*map(plan.build_point, (result.runs[0], run)))),
    }


def list_assumptions(plan: tuning.Plan, result: tuning.Result) -> list[str]:
    run = result.runs[0]
    ratio = count_run_flops(run) / max(map(count_run_flops, result.search.curves))
    notes = [
        f"the loss and the best LR follow their trends up to {ratio:.0f}× the largest proxy's FLOPs",
        f"the proxies had one seed each, and no other setting was tuned, such as the weight decay {run.weight_decay:g}",
    ]
    if plan.count_alternatives():
        notes.append("the depth follows from the width, and the batch size from the tokens, unless they were given")
    if any(config.head_dim != run.head_dim for config in result.search.curves):
        notes.append(f"the proxies' other head sizes behave like head_dim {run.head_dim}")
    if any(len(curve) > 1 and is_on_edge(curve) for curve in result.search.curves.values()):
        notes.append("a proxy's best LR lies just outside the range that the budget allowed")
    if (fraction := plan.build_point(run).token_count / sizing.count_tokens(run)) < 0.999:
        notes.append(f"some text is repeated, so the run's tokens are equivalent to {fraction:.0%} as many unique ones")
    if param.get_scheme(run)["lr"] == 1:
        notes.append(f"under {run.scheme}, the best LR is inversely proportional to the width")
    return notes


def format_result(result: tuning.Result, recommendation: dict) -> list[str]:
    lines = [""]
    for config, curve in result.search.curves.items():
        lines.append(f"{config.arch}, width {config.width}, {config.steps} steps: {lr_search.format_curve(curve)}")
    for choice in recommendation["runners_up"]:
        verdict = "worse" if choice["is_distinguishable"] else "cannot be told apart from the best"
        lines += ["", f"{verdict}: {choice['command']}", format_loss(choice["val_loss"])]
    return [
        *lines,
        "",
        f"    {recommendation['command']}",
        "",
        "LR {lr:g}; the best should lie from {lr_range[low]:.2g} to {lr_range[high]:.2g}".format(**recommendation),
        format_loss(recommendation["val_loss"]),
        f"the proxies cost {recommendation['cost']:.2g} of that run's FLOPs; figure: {recommendation['figure']}",
        "assumed, and not tested:",
        *(f"  - {note}" for note in recommendation["notes"]),
    ]


def format_loss(loss: dict) -> str:
    if loss["predicted"] is None:
        return "no forecast of the loss: within this --budget, no proxy is trained for long enough to resemble the run"
    text = "expected validation loss {predicted:.3f}, from {low:.3f} to {high:.3f}".format(**loss)
    return text + "; the run revises this after its first fifth"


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
