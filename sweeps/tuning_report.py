"""What tune.py prints: its plan, and its recommendation."""

import shlex
from dataclasses import replace
from pathlib import Path

from analysis.extrapolate import Estimate
from analysis.scaling_law import Law
from config import Config
from support.formatting import format_table
from sweeps import budget_tuning, proxy_tuning, report
from sweeps.lr_search import round_lr
from training.flops import count_run_flops

SIZE_NAMES = ["width", "depth", "batch_size", "steps"]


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
    """A fine-tuning run inherits its parent's settings, so its command has only `names`, the ones that were given."""
    config = replace(config, lr=round_lr(lr))
    if origin:
        return f"{report.format_command(config, names={*(names or ()), 'lr'})} --init-from {shlex.quote(origin['run'])}"
    return report.format_command(config)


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
        table.append(
            [
                config.arch,
                *(str(getattr(config, name)) for name in SIZE_NAMES),
                f"{config.steps * config.tokens_per_step:.3g}",
                f"{round_lr(choice.lr):g}",
                "{:.3f} [{:.3f}, {:.3f}]".format(*choice.val_loss),
                "best" if choice is best else "worse" if is_worse else "cannot be told apart from the best",
            ]
        )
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
