"""Extrapolate the best LR and the final loss from small runs to a large one.

The best LR is modeled as a power law in each size, which is linear in log₂ units (octaves):

    log₂ LR = intercept + Σ slope_k · log₂(size_k / target_k)

At the target the sum is zero, so the prediction is the intercept. Intervals have a nominal coverage
of 90%.
"""

import math
from statistics import median
from typing import NamedTuple

import numpy as np

from analysis.curves import Curve, compute_relative_gap, find_optimum, get_neighborhood, is_on_edge

INTERVAL_Z_SCORE = 1.7  # standard errors
OPTIMUM_STD = 0.25  # octaves: the prior standard deviation of a curve's optimum about the line
EXTRAPOLATION_STD = 0.12  # octaves of model error per octave between the target and the nearest run
UNSTABLE_GAP = 0.25  # a run with this relative gap or more is unstable
SAFETY_MARGIN = 0.75  # standard errors subtracted from a prediction near an instability
MAX_INTERVAL_RATIO = 100  # high / low; a wider interval raises InsufficientDataError


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class InsufficientDataError(Exception):
    """The runs do not support a prediction. The message gives the reason."""


def fit_parabola(curve: Curve) -> tuple[float, float] | None:
    """The vertex, in log₂ LR, and the curvature. None unless the optimum is inside the grid."""
    best_lr = find_optimum(curve)
    if best_lr is None or is_on_edge(curve):
        return None
    neighborhood = get_neighborhood(curve, best_lr)
    gaps = {lr: compute_relative_gap(curve, lr) for lr in curve}
    stable_lrs = [lr for lr in curve if gaps[lr] < UNSTABLE_GAP]
    fit_lrs = sorted({*neighborhood, *(x for x in stable_lrs if best_lr / 2.9 < x < best_lr * 2.9)})
    # Clamped, an unstable run moves the vertex to the stable side without dominating the fit.
    max_gap = max(0.03, 4 * max(gaps[lr] for lr in fit_lrs if lr in stable_lrs))
    a, b, _ = np.polyfit(np.log2(fit_lrs), [min(gaps[lr], max_gap) for lr in fit_lrs], 2)
    vertex = -b / (2 * a) if a > 0 else math.log2(best_lr)
    return float(np.clip(vertex, math.log2(fit_lrs[0]), math.log2(fit_lrs[-1]))), max(a, 1e-6)


def estimate_edge_curvature(curve: Curve) -> float | None:
    """The curvature at an optimum on the edge, if the vertex is within one grid step of it."""
    lrs = list(curve)[:3] if find_optimum(curve) == min(curve) else list(curve)[:-4:-1]
    if len(lrs) < 3 or max(compute_relative_gap(curve, lr) for lr in lrs) >= UNSTABLE_GAP:
        return None
    edge, adjacent, _ = log_lrs = np.log2(lrs)
    a, b, _ = np.polyfit(log_lrs, [compute_relative_gap(curve, lr) for lr in lrs], 2)
    return a if a > 0 and abs(-b / (2 * a) - edge) < abs(adjacent - edge) else None


def is_unstable_near_optimum(curve: Curve) -> bool:
    best_lr = min(curve, key=curve.__getitem__)
    return any(best_lr < lr <= 4.1 * best_lr and compute_relative_gap(curve, lr) >= 2 * UNSTABLE_GAP for lr in curve)


def extrapolate_edge_optimum(curve: Curve, curvature: float) -> float:
    """The vertex, in log₂ LR, of a curve with that `curvature` and its optimum on the edge."""
    best_lr = min(curve, key=curve.__getitem__)
    adjacent_lr = next(lr for lr in get_neighborhood(curve, best_lr) if lr != best_lr)
    step = math.log2(adjacent_lr / best_lr)
    adjacent_gap = compute_relative_gap(curve, adjacent_lr)
    vertex = step / 2 - min(adjacent_gap, 0.03) / (2 * curvature * step)
    if adjacent_gap >= UNSTABLE_GAP:  # only the vertex's direction is known
        vertex = -step / 2
    return math.log2(best_lr) + float(np.clip(vertex, -abs(step), abs(step)))


def predict_best_lr(curves: dict[tuple, Curve], target: dict[str, float], prior_std: float | None = None) -> Estimate:
    """`curves` are keyed by their sizes, in the order of `target`.

    Each slope has the Gaussian prior 0 ± `prior_std`. Without `prior_std` the prior is weak.
    """
    curves = {sizes: x for sizes, x in curves.items() if len(x) > 1 and find_optimum(x)}
    parabolas = {sizes: x for sizes, curve in curves.items() if (x := fit_parabola(curve))}
    curvatures = [a for _, a in parabolas.values()] or [a for a in map(estimate_edge_curvature, curves.values()) if a]
    if not curvatures:
        raise InsufficientDataError("no size has its best LR inside the grid, or just beyond it: widen the grid")
    if max(compute_relative_gap(curve, lr) for curve in curves.values() for lr in curve) < 0.001:
        raise InsufficientDataError("the loss varies by less than 0.1% across the LRs")
    if min(min(sizes) for sizes in curves) <= 0:
        raise InsufficientDataError("a power law requires positive sizes")
    curvature = median(curvatures)
    optima = [
        parabolas[sizes][0] if sizes in parabolas else extrapolate_edge_optimum(curves[sizes], curvature)
        for sizes in curves
    ]
    weights = np.array([1 if sizes in parabolas else 0.6 for sizes in curves])
    distances = np.log2(np.array(list(curves), float) / list(target.values()))  # (curves, sizes)
    if prior_std is None:
        require_coverage(distances, list(target))

    # Ridge regression: one extra row per slope encodes the prior.
    column_count = len(target)
    design = np.column_stack([np.ones(len(curves)), distances]) * weights[:, None]
    prior_weight = OPTIMUM_STD / (prior_std or 2.0)
    rows = np.vstack([design, prior_weight * np.eye(column_count + 1)[1:]])
    values = np.concatenate([optima * weights, np.zeros(column_count)])
    solution = np.linalg.lstsq(rows, values, rcond=None)[0]

    sum_of_squares = ((rows @ solution - values) ** 2).sum()
    variance = (sum_of_squares + 2 * OPTIMUM_STD**2) / (len(curves) - 1 + 2)  # the prior has 2 dof
    extrapolation_distance = np.linalg.norm(distances, axis=1).min()
    prediction_variance = variance * (1 + np.linalg.inv(rows.T @ rows)[0, 0])
    error = math.sqrt(prediction_variance + (EXTRAPOLATION_STD * extrapolation_distance) ** 2)
    if 2 ** min(99, 2 * INTERVAL_Z_SCORE * error) > MAX_INTERVAL_RATIO:
        raise InsufficientDataError(
            f"the prediction interval exceeds {MAX_INTERVAL_RATIO}×: add runs nearer to the target, or further apart"
        )
    # Near an instability, too high an LR costs far more than too low a one, so bias it down.
    margin = SAFETY_MARGIN if any(map(is_unstable_near_optimum, curves.values())) else 0
    z_scores = -margin, -INTERVAL_Z_SCORE, INTERVAL_Z_SCORE
    return Estimate(*(float(2 ** (solution[0] + z_score * error)) for z_score in z_scores))


def require_coverage(distances: np.ndarray, names: list[str]) -> None:
    """Raise unless the target lies in the affine span of the runs' log sizes."""
    center = distances.mean(0)
    for name, column in zip(names, distances.T, strict=True):
        if np.ptp(column) < 1e-6 and abs(column[0]) > 0.05:
            raise InsufficientDataError(f"all curves have the same {name}: its effect is unknown")
    _, singular_values, directions = np.linalg.svd(distances - center, full_matrices=False)
    spanned = directions[singular_values > 0.05]
    if np.linalg.norm(center - center @ spanned.T @ spanned) > 0.3:
        raise InsufficientDataError(
            f"{' and '.join(names)} are collinear in these runs, and the target is outside their affine span"
        )


def predict_final_loss(sizes: list[float], losses: list[float], target_size: float) -> Estimate:
    """Extrapolate  loss = floor + A · size^-α  to `target_size`, which is typically in FLOPs.

    A few points do not identify the floor, so average over a grid of floors, weighted by
    likelihood.
    """
    x = np.log(np.array(sizes) / target_size)
    weights = np.exp(0.35 * (x - x.max()))  # larger weights near the target
    predictions = []
    squared_errors = []
    floor_fractions = np.linspace(0.0, 0.92, 47)  # of the lowest loss
    for floor in min(losses) * floor_fractions:
        excess_losses = np.array(losses) - floor
        slope, intercept = np.polyfit(x, np.log(excess_losses), 1, w=weights * excess_losses)
        fitted = floor + np.exp(intercept + slope * x)
        predictions.append(floor + excess_losses[x.argmax()] * math.exp(-min(slope, 0) * x.max()))
        squared_errors.append(((weights * (fitted / losses - 1)) ** 2).sum())
    likelihoods = np.exp(-(np.array(squared_errors) - min(squared_errors)) / (2 * 0.004**2 + 2 * min(squared_errors)))
    value = float(np.average(predictions, weights=likelihoods))
    floor_variance = np.average((np.array(predictions) - value) ** 2, weights=likelihoods)
    # Add a model error of 20% of the predicted decrease, and a seed noise of 0.5%.
    error = math.sqrt(floor_variance + (0.2 * (min(losses) - value)) ** 2 + (0.005 * value) ** 2)
    # With a low floor the decrease may accelerate, as when induction heads form.
    lower_margin = 0.5 * (min(losses) - value) if np.average(floor_fractions, weights=likelihoods) < 0.3 else 0
    return Estimate(value, value - INTERVAL_Z_SCORE * error - lower_margin, value + INTERVAL_Z_SCORE * error)
