"""Decide whether the best LR transfers from the first size (the proxy) to the last (the target)."""

import math
from collections.abc import Callable
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from analysis.curves import (
    Cells,
    Curve,
    Run,
    compute_gap_percent,
    compute_mean_curve,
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
MIN_RELATIVE_RANGE = 0.002  # a curve whose gaps are all smaller has no identifiable optimum
MAX_GRID_RATIO = 5.5  # between an optimum and an adjacent LR; a coarser grid may miss a better LR
MIN_Z_SCORE = 1.85  # standard errors, to conclude that two curves have different optima
MIN_SIGNAL_TO_NOISE = 1.85
PRIOR_NOISE = 0.005
PRIOR_DOF = 1  # the prior's weight, in residuals
MAX_SINGLE_SEED_NOISE = 0.02  # larger residuals with one seed are attributed to lack of fit
MAX_STABLE_GAP = 0.3  # runs with a larger relative gap are unstable, and are excluded from the fits

Residuals = tuple[float, int]  # the sum of squared residuals, and its degrees of freedom


class Verdict(NamedTuple):
    label: str  # transfers, drifts or inconclusive
    reason: str
    unresolved_cells: tuple[tuple[Any, float], ...] = ()  # each (size, LR) that needs more seeds


def decide_verdict(runs: list[Run], axis: str) -> Verdict:
    """The first rule that applies decides."""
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
    lr_label = f"LR {proxy_lr:g}, the best at {axis} {proxy_size},"
    if proxy_lr not in target:
        return Verdict("inconclusive", f"{lr_label} was never run at {axis} {target_size}, or did not finish")
    gap = 100 * compute_relative_gap(target, proxy_lr)
    attempted_lrs = {size: [run.lr for run in runs if run.size == size] for size in curves}
    for lr in find_unfinished_neighbors(proxy, attempted_lrs[proxy_size]):
        # If that run is the proxy's optimum, and nearer to the target's, the gap is overestimated.
        if gap > 0 and (lr > proxy_lr) == (target_lr > proxy_lr):
            return Verdict("inconclusive", f"{lr_label} is next to LR {lr:g}, which did not finish: rerun it")
    if gap == math.inf:
        return Verdict("drifts", f"{lr_label} diverges at {axis} {target_size}")

    if has_interior_maximum(proxy) and has_interior_maximum(target):
        return Verdict("inconclusive", "the curves have an interior maximum, like a score: pass a loss to --loss")

    sigma = estimate_noise(cells)

    def compute_standard_error(*points: tuple[Any, float]) -> float:
        """Of a sum or difference of the mean losses at the (size, LR) `points`."""
        return sigma * math.sqrt(sum(1 / len(cells[size][lr]) for size, lr in points))

    if estimate_signal(cells) < MIN_SIGNAL_TO_NOISE * sigma:
        return Verdict("inconclusive", f"the effect of the LR on the loss is within the noise of about {sigma:.2%}")

    if gap > MAX_GAP_PERCENT:
        # Test the sum of both sizes' gaps at each other's optimum against the noise.
        compared_cells = [(target_size, proxy_lr), (target_size, target_lr)]
        gap_sum = gap / 100
        if target_lr in proxy:
            compared_cells += [(proxy_size, proxy_lr), (proxy_size, target_lr)]
            gap_sum += compute_relative_gap(proxy, target_lr)
        target_cells = cells[target_size]
        difference, paired_error = compute_paired_difference(target_cells[proxy_lr], target_cells[target_lr])
        seeds_disagree = difference is not None and paired_error is not None and difference < 2 * paired_error
        is_sum_within_noise = gap_sum < MIN_Z_SCORE * compute_standard_error(*compared_cells)
        is_gap_within_noise = gap / 100 < compute_standard_error(*compared_cells[:2])
        cost = f"{lr_label} costs {gap:.2f}% at {axis} {target_size}"
        if is_sum_within_noise or is_gap_within_noise or seeds_disagree:
            reason = f"{cost}, but the noise between runs could explain that"
            return Verdict("inconclusive", reason, tuple(compared_cells))
        return Verdict("drifts", f"{cost}, where {target_lr:g} is best")

    for size in proxy_size, target_size:
        if defect := find_grid_defect(curves[size], attempted_lrs[size]):
            return Verdict("inconclusive", f"the best LR at {axis} {size} {defect}")
    shift = compute_optimum_shift(proxy, target) or 1
    shift_ratio = max(shift, 1 / shift)
    if gap > 0 and shift_ratio >= MAX_SHIFT_RATIO:
        shift_label = f"the optimum moves {shift_ratio:.1f}×"
        if target_lr in proxy and gap / 100 + compute_relative_gap(proxy, target_lr) < MIN_Z_SCORE * 2 * sigma:
            return Verdict("inconclusive", f"{shift_label}, which is not significant on curves this flat")
        return Verdict("drifts", f"{shift_label} by {axis} {target_size}, though that costs only {gap:.2f}% so far")
    comparison = "also the best" if gap == 0 else f"within {gap:.2f}% of the best"
    return Verdict("transfers", f"{lr_label} is {comparison} at {axis} {target_size}")


def has_interior_maximum(curve: Curve) -> bool:
    losses = list(curve.values())
    return is_on_edge(curve) and max(losses[0], losses[-1]) < 0.9 * max(losses) < math.inf


def find_unfinished_neighbors(curve: Curve, attempted_lrs: list[float]) -> list[float]:
    """The attempted LRs with no result, and no finished LR between them and the optimum."""
    best_lr = min(curve, key=curve.__getitem__)
    lower_lr = max((lr for lr in curve if lr < best_lr), default=0)
    upper_lr = min((lr for lr in curve if lr > best_lr), default=math.inf)
    return [lr for lr in attempted_lrs if lower_lr < lr < upper_lr and lr != best_lr]


def find_grid_defect(curve: Curve, attempted_lrs: list[float]) -> str | None:
    """Why the grid may have missed a better LR than the curve's optimum, or None."""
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
    if any(len({frozenset(seeds) for seeds in x.values()}) > 1 for x in paired_cells):
        notes.append("some LRs have more seeds than others; the mean losses are corrected for each seed's offset")
    return {
        "axis": axis,
        "optima": map_curves(find_optimum),
        "interpolated_optima": map_curves(interpolate_optimum),
        "best_losses": map_curves(lambda curve: min(curve.values())),
        "on_edge": [size for size, curve in curves.items() if is_on_edge(curve)],
        "gap_percent": gap,
        "gaps_percent": {str(x): compute_gap_percent(proxy, curves[x]) for x in list(curves)[1:]},
        "shift": compute_optimum_shift(proxy, larger_curves[-1]) if larger_curves else None,
        "largest_stable_lr": map_curves(find_largest_stable_lr),
        "divergence_rate": fmean(math.isinf(run.loss) for run in runs if not math.isnan(run.loss)),
        "seed_spread": {str(size): compute_seed_std(size) for size in curves},
        "noise_percent": 100 * estimate_noise(cells),
        "verdict": verdict.label,
        "reason": verdict.reason,
        "notes": notes,
    }


def estimate_noise(cells: dict[Any, Cells]) -> float:
    """The standard deviation of a run's loss, as a fraction of the loss.

    It is estimated from the seeds, or with one seed from the residuals of smooth fits. A small
    table has few degrees of freedom (dof), so the estimate is shrunk toward a prior.
    """
    curves = {size: compute_mean_curve(size_cells) for size, size_cells in cells.items()}
    curves = {size: curve for size, curve in curves.items() if find_optimum(curve)}
    residuals = fit_seed_effects(cells, curves)
    if residuals[1] == 0:
        # Lack of fit inflates either model's residuals, so use the smaller ones.
        fits = [fit for fit in (fit_parabolas(curves), fit_shared_shape(curves)) if fit[1]]
        return min(shrink_to_prior(min(fits, key=shrink_to_prior, default=residuals)), MAX_SINGLE_SEED_NOISE)
    return shrink_to_prior(residuals)


def estimate_signal(cells: dict[Any, Cells]) -> float:
    """The standard deviation of the relative loss over LRs: the noise, if LRs have no effect."""
    sum_of_squares = 0.0
    dof = 0
    for size_cells in cells.values():
        curve = compute_mean_curve(size_cells)
        if find_optimum(curve):
            gaps = np.minimum([compute_relative_gap(curve, lr) for lr in curve], MAX_STABLE_GAP)
            seed_counts = [len(size_cells[lr]) for lr in curve]
            deviations = gaps - np.average(gaps, weights=seed_counts)
            sum_of_squares += (seed_counts * deviations**2).sum()
            dof += len(curve) - 1
    return math.sqrt(sum_of_squares / max(1, dof))


def shrink_to_prior(residuals: Residuals) -> float:
    sum_of_squares, dof = residuals
    return math.sqrt((sum_of_squares + PRIOR_DOF * PRIOR_NOISE**2) / (dof + PRIOR_DOF))


def select_stable_gaps(curve: Curve) -> dict[float, float]:
    """LR → relative gap, for the gaps below MAX_STABLE_GAP."""
    return {lr: gap for lr in curve if (gap := compute_relative_gap(curve, lr)) < MAX_STABLE_GAP}


def pool_residuals(fits: list[Residuals]) -> Residuals:
    return sum(sum_of_squares for sum_of_squares, _ in fits), sum(dof for _, dof in fits)


def fit_seed_effects(cells: dict[Any, Cells], curves: dict[Any, Curve]) -> Residuals:
    """Fit loss = LR effect + seed effect, on the three best LRs of each size."""
    fits = []
    for size, curve in curves.items():
        best_loss = abs(min(curve.values())) or 1
        is_paired = has_paired_seeds(cells[size])
        points = []
        for lr in sorted(select_stable_gaps(curve), key=curve.__getitem__)[:3]:
            points += [(lr, seed if is_paired else "", loss / best_loss) for seed, loss in cells[size][lr].items()]
        fits.append(fit_additive_effects(points))
    return pool_residuals(fits)


def fit_shared_shape(curves: dict[Any, Curve]) -> Residuals:
    """Fit relative gap = size effect + LR effect: one curve for all sizes, up to an offset."""
    points = [(x, lr, gap) for x in curves for lr, gap in select_stable_gaps(curves[x]).items()]
    return fit_additive_effects(points)


def fit_additive_effects(points: list[tuple[Any, Any, float]]) -> Residuals:
    """Fit value = effect of key 1 + effect of key 2, in time linear in key 2's levels."""
    if not points:
        return 0.0, 0
    first_keys, second_keys, values = zip(*points, strict=True)
    first_levels = dict.fromkeys(first_keys)
    indicators = [[key == level for level in first_levels] for key in first_keys]
    data = np.column_stack([indicators, values])
    # Subtracting the mean of each level of the second key fits that level's effect.
    _, level_indices, level_counts = np.unique(second_keys, return_inverse=True, return_counts=True)
    level_sums = np.zeros((len(level_counts), data.shape[1]))
    np.add.at(level_sums, level_indices, data)
    data -= (level_sums / level_counts[:, None])[level_indices]
    sum_of_squares, dof = fit_least_squares(data[:, :-1], data[:, -1])
    return sum_of_squares, dof - len(level_counts)


def fit_parabolas(curves: dict[Any, Curve]) -> Residuals:
    fits = []
    for gaps in map(select_stable_gaps, curves.values()):
        fits.append(fit_least_squares(np.vander(np.log(list(gaps)), 3), np.array(list(gaps.values()))))
    return pool_residuals(fits)


def fit_least_squares(design: np.ndarray, values: np.ndarray) -> Residuals:
    solution, _, rank, _ = np.linalg.lstsq(design, values, rcond=1e-10)
    return float(((values - design @ solution) ** 2).sum()), len(values) - int(rank)
