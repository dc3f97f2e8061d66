"""Loss as a function of the LR at each size, and the statistics of such a curve."""

import math
from collections import defaultdict
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np


class Run(NamedTuple):
    size: Any  # the value of the axis column, by default the width
    lr: float
    loss: float  # infinite if the run diverged, and NaN if it did not finish
    seed: str = ""


Curve = dict[float, float]  # LR → loss, in ascending order of LR
Cells = dict[float, dict[str, float]]  # LR → seed → loss
REPEAT_PREFIX = "repeat "  # of a seed that is only an index within its cell


def group_by_cell(runs: list[Run]) -> dict[Any, Cells]:
    """Index the finished runs by size. Numeric sizes are sorted, and strings keep their order."""
    finished = [run for run in runs if not math.isnan(run.loss)]
    cells: dict = {run.size: defaultdict(dict) for run in finished}
    for run in sorted(finished, key=lambda run: run.lr):
        cells[run.size][run.lr][run.seed] = run.loss
    return cells if isinstance(runs[0].size, str) else dict(sorted(cells.items()))


def has_paired_seeds(cells: Cells) -> bool:
    """Whether some seed was run at more than one LR, so that its offset can be estimated."""
    seeds = [seed for x in cells.values() for seed in x if not seed.startswith(REPEAT_PREFIX)]
    return len(set(seeds)) < len(seeds)


def estimate_seed_offsets(cells: Cells) -> dict[str, float]:
    """Each seed's mean deviation from the mean loss, over the LRs that have every seed."""
    seeds = {seed for losses in cells.values() for seed in losses}
    shared = [x for x in cells.values() if len(x) == len(seeds) and math.inf not in x.values()]
    shared = sorted(shared, key=lambda x: fmean(x.values()))[:3]  # these have the least variance
    means = [(losses, fmean(losses.values())) for losses in shared]
    return {seed: fmean([losses[seed] - mean for losses, mean in means] or [0]) for seed in seeds}


def compute_mean_curve(cells: Cells) -> Curve:
    """Means over seeds. One diverged seed makes the mean infinite: it is never dropped.

    An LR that lacks some seeds is corrected by the mean offset of the seeds that it has.
    """
    offsets = estimate_seed_offsets(cells) if has_paired_seeds(cells) else {}
    curve = {}
    for lr, losses in cells.items():
        curve[lr] = fmean(losses.values())
        if len(losses) < len(offsets):
            curve[lr] -= fmean(offsets[seed] for seed in losses)
    return curve


def compute_mean_curves(runs: list[Run]) -> dict[Any, Curve]:
    return {size: compute_mean_curve(cells) for size, cells in group_by_cell(runs).items()}


def find_optimum(curve: Curve) -> float | None:
    """The best LR on the grid; of tied ones, the lowest."""
    best = min(curve, key=curve.__getitem__)
    return best if math.isfinite(curve[best]) else None


def is_on_edge(curve: Curve) -> bool:
    best = min(curve.values())
    return math.isfinite(best) and best in (curve[min(curve)], curve[max(curve)])


def get_neighborhood(curve: Curve, lr: float) -> list[float]:
    """`lr` and the adjacent LRs on the grid."""
    lrs = list(curve)
    return lrs[max(0, lrs.index(lr) - 1) : lrs.index(lr) + 2]


def interpolate_optimum(curve: Curve) -> float | None:
    """The vertex of the parabola, in log LR, through the best point and its two neighbors."""
    best = find_optimum(curve)
    if best is None or is_on_edge(curve):
        return None
    lrs = get_neighborhood(curve, best)
    if not all(math.isfinite(curve[lr]) for lr in lrs):
        return None
    a, b, _ = np.polyfit(np.log(np.array(lrs) / best), [curve[lr] for lr in lrs], 2)
    return best * math.exp(-b / (2 * a))


def find_largest_stable_lr(curve: Curve) -> float | None:
    """The highest LR below the first divergence."""
    first_diverged = min((lr for lr, loss in curve.items() if math.isinf(loss)), default=math.inf)
    return max((lr for lr in curve if lr < first_diverged), default=None)


def compute_relative_gap(curve: Curve, lr: float) -> float:
    """The loss at `lr` minus the curve's minimum, as a fraction of the minimum."""
    best = min(curve.values())
    return (curve[lr] - best) / (abs(best) or 1)


def compute_gap_percent(proxy: Curve, target: Curve) -> float | None:
    """The hybrid study's Eq. 1: the target's gap at the proxy's best LR; inf if that diverges."""
    proxy_lr = find_optimum(proxy)
    if proxy_lr is None or proxy_lr not in target or find_optimum(target) is None:
        return None
    gap = 100 * compute_relative_gap(target, proxy_lr)
    # An optimum on the grid's edge only bounds the true one, so a gap of 0 is not evidence.
    return None if gap == 0 and (is_on_edge(proxy) or is_on_edge(target)) else gap


def compute_optimum_shift(proxy: Curve, target: Curve) -> float | None:
    """The ratio of the target's optimum to the proxy's, interpolated where possible."""
    proxy_lr = interpolate_optimum(proxy) or find_optimum(proxy)
    target_lr = interpolate_optimum(target) or find_optimum(target)
    return target_lr / proxy_lr if proxy_lr and target_lr else None


def compute_paired_difference(
    losses: dict[str, float], other_losses: dict[str, float]
) -> tuple[float | None, float | None]:
    """The mean and standard error over the shared seeds. Pairing cancels each seed's offset."""
    differences = [losses[seed] - other_losses[seed] for seed in losses if seed in other_losses]
    mean = fmean(differences) if differences else None
    return mean, stdev(differences) / math.sqrt(len(differences)) if len(differences) > 1 else None
