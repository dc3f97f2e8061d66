"""tune.py's method: train small proxies of a run, and extrapolate its best LR and its loss.

The proxies shrink in width, depth, batch size and steps together, along one straight line in log
space that ends at the target. So any drift of the best LR under a scheme, from any of the four, is
a single slope along that line. Each proxy gets an LR search. One larger proxy trains only at its
predicted LR, to constrain the loss fit.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from analysis import extrapolate
from analysis.curves import Curve, find_optimum, is_on_edge
from analysis.extrapolate import Estimate
from config import Config, UserError
from model import get_block_letters
from sweeps import lr_search
from sweeps.grid import get_min_depth
from training.flops import build_meta_model, count_run_flops

# Each size scales as FLOPs to this power: 1/1000 of the FLOPs has 1/4 of the width.
SHRINK_EXPONENTS = {"width": 0.2, "depth": 0.12, "batch_size": 0.2, "steps": 0.28}
MIN_WIDTH = 32
MIN_STEPS = 100
MIN_FINE_TUNING_STEPS = 25
MIN_TOKENS_PER_STEP = 256
PROXY_FLOPS_RATIO = 4  # between consecutive proxies
EXPECTED_TRIALS_PER_PROXY = 3.5  # three LRs, and often one more


class Plan(NamedTuple):
    target: Config
    proxies: list[Config]  # from small to large
    largest_proxy: Config | None
    budget: float  # FLOPs

    def list_expected_runs(self) -> list[tuple[Config, float]]:
        """Each config, and its expected number of runs."""
        runs = [(config, EXPECTED_TRIALS_PER_PROXY) for config in self.proxies]
        return [*runs, (self.largest_proxy, 1)] if self.largest_proxy else runs


class Prediction(NamedTuple):
    lr: Estimate
    val_loss: Estimate
    curves: dict[float, Curve]  # by FLOPs
    cost: float  # as a fraction of the target's FLOPs
    notes: list[str]


def get_min_sizes(target: Config, is_fine_tuning: bool = False) -> dict[str, float]:
    min_sizes = {
        "width": MIN_WIDTH,
        "depth": max(2, get_min_depth(target.arch, target.expand)),
        "batch_size": math.ceil(MIN_TOKENS_PER_STEP / target.seq_len),
        "steps": MIN_STEPS,
    }
    if is_fine_tuning:  # the weights fix the model
        min_sizes |= {"width": target.width, "depth": target.depth, "steps": MIN_FINE_TUNING_STEPS}
    return {name: min(min_size, getattr(target, name)) for name, min_size in min_sizes.items()}


def resize_config(target: Config, sizes: dict[str, float]) -> Config:
    """The valid config nearest to `sizes`."""
    period = 2 if target.arch == "nemotron-h" else get_min_depth(target.arch, "2")
    depth = max(period * round(sizes["depth"] / period), int(get_min_sizes(target)["depth"]))
    depth = target.depth if sizes["depth"] >= target.depth else min(depth, target.depth)
    steps = round(sizes["steps"])
    config = replace(target, depth=depth, batch_size=round(sizes["batch_size"]), steps=steps)

    # Settings that count steps shrink with the run, but the warmup keeps at least 20.
    for name, min_count in ("horizon", 1), ("switch_step", 1), ("warmup_steps", 20):
        if count := getattr(target, name):
            config = replace(config, **{name: min(count, max(min_count, count * steps // target.steps))})
    return resize_width(replace(config, tokens_per_parameter=None), sizes["width"])


def resize_width(config: Config, target_width: float) -> Config:
    """The valid width nearest to `target_width`. head_dim is halved if too few heads would fit."""
    min_heads = max(2, config.kv_ratio or (4 if "A" in get_block_letters(config) else 1))
    head_dim = config.head_dim
    while head_dim % 16 == 0 and head_dim * min_heads > 1.2 * target_width:
        head_dim //= 2
    widths = [*range(head_dim, config.width, head_dim), config.width]
    for width in sorted(widths, key=lambda width: abs(math.log(width / target_width))):
        if width == config.width:
            break
        with suppress(UserError):
            narrower = replace(config, width=width, head_dim=head_dim)
            build_meta_model(narrower)
            return narrower
    return config


def shrink_sizes(target: Config, min_sizes: dict, flops_ratio: float) -> dict[str, float]:
    return {
        name: max(min_sizes[name], getattr(target, name) * flops_ratio**exponent)
        for name, exponent in SHRINK_EXPONENTS.items()
    }


def build_proxy_config(target: Config, base_sizes: dict[str, float], flops: float) -> Config:
    """The largest config within `flops` on the line from `base_sizes` to the target."""

    def interpolate_config(fraction: float) -> Config:
        sizes = {name: x * (getattr(target, name) / x) ** fraction for name, x in base_sizes.items()}
        return resize_config(target, sizes)

    low, high = 0.0, 1.0
    for _ in range(7):
        middle = (low + high) / 2
        if count_run_flops(interpolate_config(middle)) <= flops:
            low = middle
        else:
            high = middle
    return interpolate_config(low)


def get_effective_compute(config: Config) -> float:
    """The x-axis of the loss fit: like FLOPs, but tokens count more than parameters.

    Widths and depths are coarsely quantized, so the proxies lie slightly off the line. In a small
    run, that changes the loss less than it changes the FLOPs.
    """
    tokens = config.steps * config.tokens_per_step
    return tokens**1.5 * (count_run_flops(config) / tokens) ** 0.5


def plan_proxies(target: Config, budget: float, is_fine_tuning: bool = False) -> Plan:
    """Allocate about 55% of the budget to the LR searches, and the rest to the largest proxy."""
    target_flops = count_run_flops(target)
    min_sizes = get_min_sizes(target, is_fine_tuning)
    min_flops = count_run_flops(resize_config(target, min_sizes))
    # Measuring a drift takes at least two proxies, and both must be much smaller than the target.
    min_budget = (EXPECTED_TRIALS_PER_PROXY + 0.5) * (1 + PROXY_FLOPS_RATIO) * min_flops / target_flops
    if target_flops < 2 * PROXY_FLOPS_RATIO * min_flops:
        raise UserError("this run is too small for proxies at any --budget: pass its flags to sweep.py instead")
    if budget < min_budget:
        raise UserError(
            f"--budget {budget:g} is too small: the smallest useful proxy takes {min_flops / target_flops:.2g} of this "
            f"run's FLOPs. --budget {1.06 * min_budget:.2g} is sufficient"
        )

    max_flops = min(0.55 * budget / EXPECTED_TRIALS_PER_PROXY * (1 - 1 / PROXY_FLOPS_RATIO), 0.25) * target_flops
    max_flops = max(max_flops, PROXY_FLOPS_RATIO * min_flops)
    candidate_flops = [max_flops / PROXY_FLOPS_RATIO**exponent for exponent in (3, 2, 1, 0)]
    proxy_flops = [flops for flops in candidate_flops if flops >= 0.99 * min_flops]
    flops_ratio = 1.0  # halved until the line's smallest config fits the first proxy's FLOPs
    base_sizes = shrink_sizes(target, min_sizes, flops_ratio)
    while flops_ratio > 1e-30 and count_run_flops(resize_config(target, base_sizes)) > proxy_flops[0]:
        flops_ratio /= 2
        base_sizes = shrink_sizes(target, min_sizes, flops_ratio)
    proxies = list(dict.fromkeys(build_proxy_config(target, base_sizes, x) for x in proxy_flops))

    search_flops = EXPECTED_TRIALS_PER_PROXY * sum(map(count_run_flops, proxies))
    remaining_flops = min(budget * target_flops - search_flops, target_flops / 2)
    largest_proxy = None
    if remaining_flops > 1.5 * count_run_flops(proxies[-1]):
        largest_proxy = build_proxy_config(target, base_sizes, 0.98 * remaining_flops)
    return Plan(target, proxies, largest_proxy, budget * target_flops)


def run_proxies(plan: Plan, evaluate: lr_search.Evaluate, worker_count: int = 1) -> Prediction:
    search = lr_search.LRSearch(evaluate)
    curves = search.curves
    while remaining := plan.proxies[len(curves) :]:
        # A proxy occupies three workers. With more, the later proxies are tuned concurrently.
        configs = remaining if curves and worker_count > 3 else remaining[:1]
        spare_flops = plan.budget - search.count_spent_flops() - 3 * sum(map(count_run_flops, remaining))
        search.tune_proxies({x: 3 + int(spare_flops / len(configs) / count_run_flops(x)) for x in configs})
    lr = search.predict_lr(plan.target)
    notes = list_assumptions(plan, curves)

    if largest_proxy := fit_largest_proxy_to_budget(plan, plan.budget - search.count_spent_flops()):
        search.train_proxies([largest_proxy])
        if min(curves[largest_proxy].values()) > 1.05 * min(curves[plan.proxies[-1]].values()):
            raise UserError("the largest proxy has a worse loss than a smaller one: raise --budget")

    best_losses = {x: min(curve.values()) for x, curve in curves.items() if find_optimum(curve)}
    if len(best_losses) < 2:
        raise UserError("all but one of the proxies diverged: pass a lower initial --lr")
    computes = [get_effective_compute(config) for config in best_losses]
    val_loss = extrapolate.predict_final_loss(computes, list(best_losses.values()), get_effective_compute(plan.target))
    target_flops = count_run_flops(plan.target)
    extrapolation_ratio = target_flops / max(map(count_run_flops, best_losses))
    notes.append(f"the loss follows the same power law up to {extrapolation_ratio:.2g}× the largest proxy's FLOPs")
    curves_by_flops: dict[float, Curve] = {count_run_flops(x): curves[x] for x in curves}
    return Prediction(lr, val_loss, curves_by_flops, search.count_spent_flops() / target_flops, notes)


def fit_largest_proxy_to_budget(plan: Plan, remaining_flops: float) -> Config | None:
    """The largest proxy, shortened to `remaining_flops`. None if that is too small to inform."""
    if plan.largest_proxy is None:
        return None
    sizes = {name: getattr(plan.largest_proxy, name) for name in SHRINK_EXPONENTS}
    fraction = min(1, remaining_flops / count_run_flops(plan.largest_proxy))
    sizes["steps"] = int(plan.largest_proxy.steps * fraction)
    if sizes["steps"] < min(MIN_STEPS, plan.proxies[0].steps):
        return None
    proxy = resize_config(plan.target, sizes)
    is_useful = 1.5 * count_run_flops(plan.proxies[-1]) < count_run_flops(proxy) <= remaining_flops
    return proxy if is_useful else None


def list_assumptions(plan: Plan, curves: dict[Config, Curve]) -> list[str]:
    target = plan.target
    largest_tuned = plan.proxies[-1]
    ratios = [
        f"{getattr(target, name) / getattr(largest_tuned, name):.2g}× the {name.replace('_', ' ')}"
        for name in SHRINK_EXPONENTS
        if getattr(largest_tuned, name) < getattr(target, name)
    ]
    notes = [
        f"the best LR follows its trend beyond the largest tuned proxy, to {', '.join(ratios)}",
        "only the LR was tuned, on one seed: the batch size, the weight decay and all other settings are as given",
    ]
    if any(config.head_dim != target.head_dim for config in plan.proxies):
        notes.append(f"the proxies' smaller head_dim behaves like head_dim {target.head_dim}")
    if any(map(is_on_edge, curves.values())):
        notes.append("a proxy's best LR lies just outside the range that the budget allowed")
    return notes
