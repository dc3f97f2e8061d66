"""Decide whether the best LR transfers from the first size (the proxy) to the last (the target)."""

import math
from collections.abc import Callable
from statistics import fmean, stdev
from typing import Any, NamedTuple

from analysis import noise
from analysis.curves import (
    Curve,
    Run,
    compute_gap_percent,
    compute_mean_curves,
    compute_optimum_shift,
    compute_paired_difference,
    compute_relative_gap,
    find_largest_stable_lr,
    find_optimum,
    get_neighborhood,
    group_by_cell,
    has_paired_seeds,
    interpolate_optimum,
    is_on_edge,
)

MAX_GAP_PERCENT = 1.0
MAX_SHIFT_RATIO = 3.0  # between the two optima
MIN_RELATIVE_RANGE = 0.002  # a curve whose relative gaps are all smaller has no identifiable optimum
MAX_GRID_RATIO = 5.5  # between an optimum and an adjacent LR; a coarser grid may miss a better LR
MIN_Z_SCORE = 1.85  # standard errors, to conclude that two curves have different optima
MIN_SIGNAL_TO_NOISE = 1.85


class Verdict(NamedTuple):
    label: str  # transfers, drifts or inconclusive
    reason: str
    deciding: tuple[tuple[Any, float], ...] = ()  # the (size, LR) cells that need more seeds for a conclusive verdict


def decide_verdict(runs: list[Run], axis: str) -> Verdict:
    """The first rule that applies decides. docs/transfer.md has them as a table."""
    cells = group_by_cell(runs)
    curves = compute_mean_curves(runs)
    if len(curves) < 2:
        return Verdict("inconclusive", f"only one {axis} was run")
    if len({run.lr for run in runs}) < 2:
        return Verdict("inconclusive", "only one LR was run")
    proxy_size, *_, target_size = curves
    proxy, target = curves[proxy_size], curves[target_size]
    proxy_lr, target_lr = find_optimum(proxy), find_optimum(target)
    if proxy_lr is None or target_lr is None:
        return Verdict("inconclusive", f"every LR diverged at {axis} {proxy_size if proxy_lr is None else target_size}")
    subject = f"LR {proxy_lr:g}, the best at {axis} {proxy_size},"
    if proxy_lr not in target:
        return Verdict("inconclusive", f"{subject} was never run at {axis} {target_size}, or did not finish")
    gap = 100 * compute_relative_gap(target, proxy_lr)
    attempted_lrs = {size: [run.lr for run in runs if run.size == size] for size in (proxy_size, target_size)}
    for lr in find_unfinished_neighbors(proxy, attempted_lrs[proxy_size]):
        # If the unfinished run is the proxy's true optimum, and nearer to the target's, the gap is overestimated.
        if gap > 0 and (lr > proxy_lr) == (target_lr > proxy_lr):
            return Verdict("inconclusive", f"{subject} is next to LR {lr:g}, which did not finish: rerun it")
    if gap == math.inf:
        return Verdict("drifts", f"{subject} diverges at {axis} {target_size}")

    if has_interior_maximum(proxy) and has_interior_maximum(target):
        return Verdict("inconclusive", "the curves have an interior maximum, like a score: pass a loss to --loss")

    sigma = noise.estimate_noise(cells)

    def compute_standard_error(*points: tuple[Any, float]) -> float:
        """The standard error of a sum or difference of the mean losses at the (size, LR) `points`."""
        return sigma * math.sqrt(sum(1 / len(cells[size][lr]) for size, lr in points))

    if noise.estimate_signal(cells) < MIN_SIGNAL_TO_NOISE * sigma:
        return Verdict("inconclusive", f"the effect of the LR on the loss is within the noise of about {sigma:.2%}")

    if gap > MAX_GAP_PERCENT:
        # Test the sum of both sizes' gaps at each other's optimum against the noise.
        deciding = [(target_size, proxy_lr), (target_size, target_lr)]
        gap_sum = gap / 100
        if target_lr in proxy:
            deciding += [(proxy_size, proxy_lr), (proxy_size, target_lr)]
            gap_sum += compute_relative_gap(proxy, target_lr)
        target_cells = cells[target_size]
        difference, paired_error = compute_paired_difference(target_cells[proxy_lr], target_cells[target_lr])
        seeds_disagree = difference is not None and paired_error is not None and difference < 2 * paired_error
        is_sum_within_noise = gap_sum < MIN_Z_SCORE * compute_standard_error(*deciding)
        is_gap_within_noise = gap / 100 < compute_standard_error(*deciding[:2])
        cost = f"{subject} costs {gap:.2f}% at {axis} {target_size}"
        if is_sum_within_noise or is_gap_within_noise or seeds_disagree:
            return Verdict("inconclusive", f"{cost}, but the noise between runs could explain that", tuple(deciding))
        return Verdict("drifts", f"{cost}, where {target_lr:g} is best")

    for size in proxy_size, target_size:
        if defect := find_grid_defect(curves[size], attempted_lrs[size]):
            return Verdict("inconclusive", f"the best LR at {axis} {size} {defect}")
    shift = compute_optimum_shift(proxy, target) or 1
    shift_ratio = max(shift, 1 / shift)
    if gap > 0 and shift_ratio >= MAX_SHIFT_RATIO:
        movement = f"the optimum moves {shift_ratio:.1f}×"
        if target_lr in proxy and gap / 100 + compute_relative_gap(proxy, target_lr) < MIN_Z_SCORE * 2 * sigma:
            return Verdict("inconclusive", f"{movement}, which is not significant on curves this flat")
        return Verdict("drifts", f"{movement} by {axis} {target_size}, though that costs only {gap:.2f}% so far")
    comparison = "also the best" if gap == 0 else f"within {gap:.2f}% of the best"
    return Verdict("transfers", f"{subject} is {comparison} at {axis} {target_size}")


def has_interior_maximum(curve: Curve) -> bool:
    losses = list(curve.values())
    return is_on_edge(curve) and max(losses[0], losses[-1]) < 0.9 * max(losses) < math.inf


def find_unfinished_neighbors(curve: Curve, attempted_lrs: list[float]) -> list[float]:
    """The attempted LRs that have no result, and no finished LR between them and the curve's optimum."""
    best_lr = min(curve, key=curve.__getitem__)
    lower_lr = max((lr for lr in curve if lr < best_lr), default=0)
    upper_lr = min((lr for lr in curve if lr > best_lr), default=math.inf)
    return [lr for lr in attempted_lrs if lower_lr < lr < upper_lr and lr != best_lr]


def find_grid_defect(curve: Curve, attempted_lrs: list[float]) -> str | None:
    """The reason why the grid may have missed a better LR than the curve's optimum, if there is one."""
    if max(compute_relative_gap(curve, lr) for lr in curve) < MIN_RELATIVE_RANGE:
        return f"is within {MIN_RELATIVE_RANGE:.1%} of every other LR's loss: widen the grid"
    if unfinished_lrs := find_unfinished_neighbors(curve, attempted_lrs):
        return f"is next to LR {unfinished_lrs[0]:g}, which did not finish: rerun it"
    if is_on_edge(curve):
        return "is on the grid's edge: widen the grid"
    lower_lr, best_lr, upper_lr = get_neighborhood(curve, min(curve, key=curve.__getitem__))
    grid_ratio = max(best_lr / lower_lr, upper_lr / best_lr)
    if grid_ratio > MAX_GRID_RATIO and not best_lr / 1.4 < (interpolate_optimum(curve) or 0) < best_lr * 1.4:
        return f"is {grid_ratio:.3g}× from the next one tried, so a better one may lie between: use steps of 2× or 3×"
    return None


def summarize_runs(runs: list[Run], axis: str) -> dict:
    """The entries of a group's summary that do not depend on other groups."""
    cells = group_by_cell(runs)
    curves = compute_mean_curves(runs)
    proxy, *larger_curves = curves.values()
    verdict = decide_verdict(runs, axis)

    def map_curves(measure: Callable[[Curve], Any]) -> dict:
        return {str(size): measure(curve) for size, curve in curves.items()}

    def compute_seed_std(size: Any) -> float | None:
        losses = list(cells[size].get(find_optimum(curves[size]) or 0, {}).values())
        return stdev(losses) if len(losses) > 1 else None

    gap = compute_gap_percent(proxy, larger_curves[-1]) if larger_curves else None
    notes = [f"no gap: {verdict.reason}"] if gap is None or math.isinf(gap) else []
    if unfinished_count := sum(math.isnan(run.loss) for run in runs):
        notes.append(f"failed or unfinished runs excluded: {unfinished_count}")
    paired_cells = filter(has_paired_seeds, cells.values())
    if any(len({frozenset(seeds) for seeds in size_cells.values()}) > 1 for size_cells in paired_cells):
        notes.append("some LRs have more seeds than others; the mean losses are corrected for each seed's offset")
    return {
        "axis": axis,
        "optima": map_curves(find_optimum),
        "interpolated_optima": map_curves(interpolate_optimum),
        "best_losses": map_curves(lambda curve: min(curve.values())),
        "on_edge": [size for size, curve in curves.items() if is_on_edge(curve)],
        "gap_percent": gap,
        "gaps_percent": {str(size): compute_gap_percent(proxy, curves[size]) for size in list(curves)[1:]},
        "shift": compute_optimum_shift(proxy, larger_curves[-1]) if larger_curves else None,
        "largest_stable_lr": map_curves(find_largest_stable_lr),
        "divergence_rate": fmean(math.isinf(run.loss) for run in runs if not math.isnan(run.loss)),
        "seed_spread": {str(size): compute_seed_std(size) for size in curves},
        "noise_percent": 100 * noise.estimate_noise(cells),
        "verdict": verdict.label,
        "reason": verdict.reason,
        "notes": notes,
    }
