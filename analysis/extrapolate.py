"""Extrapolate the best LR and the final loss from small runs to a large one.

The best LR is modeled as a power law in each size, which is linear in log₂ units (octaves):

    log₂ LR = intercept + Σ slope_k · log₂(size_k / target_k)

At the target the sum is zero, so the prediction is the intercept.

The loss is modeled as a function of the parameters N and the tokens D:

    L = E + (A / N^α + B / D^β)^γ

With γ = 1 this is the law of Hoffmann et al. (2022), and with E = 0 that of Kaplan et al. (2020).
A few runs cannot identify six coefficients, so the fit is a maximum a posteriori estimate under
weak priors. All intervals have a nominal coverage of 90%.
"""

import math
from collections.abc import Callable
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

# For the law of the loss.
MIN_POINT_COUNT = 4
INITIAL_NOISE = 0.005  # of log L, before it is estimated from the residuals
MIN_NOISE = 0.0002
NOISE_EXPONENT = 0.15  # a run with 1/100 of the largest one's compute counts as twice as noisy
MODEL_ERROR = 0.002  # of log L, per doubling of N or D beyond the nearest run
DECREASE_ERROR = 0.2  # of the predicted decrease in log L
EARLY_TRAINING_FRACTION = 0.4  # an E below this fraction of the lowest loss: far from convergence
FAMILY_STD = 0.3  # of log A and log B between families of models, such as patterns of blocks
REPEAT_DECAY_EPOCHS = 15.4  # R* of Muennighoff et al. (2023)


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


class Point(NamedTuple):
    parameter_count: float
    token_count: float
    loss: float = math.nan
    family: int = 0  # families share E and the exponents, and have their own A and B


class Law(NamedTuple):
    """`theta` is E, the logs of A, B, α, β and γ, then each family's offsets to log A and log B.

    In it, N, D and L are in units of `reference`.
    """

    theta: np.ndarray
    covariance: np.ndarray
    noise: float
    reference: Point
    points: list[Point]

    def compute_log_loss(self, point: Point, theta: np.ndarray | None = None) -> float:
        theta = self.theta if theta is None else theta
        return compute_log_losses(theta, np.array([point]), self.reference)[0] + math.log(self.reference.loss)

    def compute_std(self, function: Callable[[np.ndarray], float]) -> float:
        from scipy.optimize import approx_fprime  # slow to import

        gradient = approx_fprime(self.theta, function, 1e-6)
        return math.sqrt(max(0.0, gradient @ self.covariance @ gradient))

    def compute_model_error(self, point: Point) -> float:
        distances = np.log2(np.array(self.points)[:, :2] / point[:2])
        return MODEL_ERROR * np.abs(distances).sum(1).min()

    def predict_loss(self, point: Point) -> Estimate:
        fit_error = self.compute_std(lambda theta: self.compute_log_loss(point, theta))
        log_loss = self.compute_log_loss(point)
        decrease = max(0.0, math.log(self.reference.loss) - log_loss)
        error = math.hypot(fit_error, self.noise, self.compute_model_error(point), DECREASE_ERROR * decrease)
        estimate = build_log_estimate(log_loss, error)
        if self.theta[0] < EARLY_TRAINING_FRACTION:  # the decrease may accelerate
            return estimate._replace(low=estimate.low * math.exp(-decrease / 2))
        return estimate

    def are_distinguishable(self, first: Point, second: Point) -> bool:
        def compute_difference(theta: np.ndarray) -> float:
            return self.compute_log_loss(first, theta) - self.compute_log_loss(second, theta)

        error = math.hypot(self.compute_std(compute_difference), self.noise, self.compute_model_error(first) / 2)
        return abs(compute_difference(self.theta)) > INTERVAL_Z_SCORE * error

    def summarize_coefficients(self) -> dict[str, dict[str, float]]:
        """Each coefficient and its interval: N in parameters, D in tokens, L as in the table."""
        parameters, tokens, loss, _ = self.reference
        log_functions: dict[str, Callable] = {
            "A": lambda x: x[1] + math.exp(x[3]) * math.log(parameters) + math.log(loss) / math.exp(x[5]),
            "B": lambda x: x[2] + math.exp(x[4]) * math.log(tokens) + math.log(loss) / math.exp(x[5]),
            "alpha": lambda x: x[3],
            "beta": lambda x: x[4],
            "gamma": lambda x: x[5],
        }
        margin = INTERVAL_Z_SCORE * self.compute_std(lambda x: x[0])
        fractions = np.clip([self.theta[0], self.theta[0] - margin, self.theta[0] + margin], 0, 1)
        estimates = {"E": Estimate(*(loss * fractions).tolist())}
        for name, function in log_functions.items():
            estimates[name] = build_log_estimate(function(self.theta), self.compute_std(function))
        return {name: estimate._asdict() for name, estimate in estimates.items()}


def build_log_estimate(log_value: float, error: float) -> Estimate:
    return Estimate(*(math.exp(min(700, log_value + z_score * INTERVAL_Z_SCORE * error)) for z_score in (0, -1, 1)))


def compute_log_losses(theta: np.ndarray, points: np.ndarray, reference: Point) -> np.ndarray:
    alpha, beta, gamma = np.exp(theta[3:6])
    log_A, log_B = (theta[1:3] + theta[6:].reshape(-1, 2)[points[:, 3].astype(int)]).T
    size_term = log_A - alpha * np.log(points[:, 0] / reference.parameter_count)
    data_term = log_B - beta * np.log(points[:, 1] / reference.token_count)
    return np.log(theta[0] + np.exp(gamma * np.logaddexp(size_term, data_term)))


def compute_prior_residuals(theta: np.ndarray) -> np.ndarray:
    irreducible_loss, log_A, log_B, log_alpha, log_beta, log_gamma = theta[:6]
    residuals = [
        (irreducible_loss - 0.3) / 0.3,  # as a fraction of the lowest loss
        (log_A - log_B) / 3,
        (log_alpha - log_beta) / 0.1,  # compute-optimal tokens per parameter are about constant
        (log_alpha + log_gamma - math.log(0.3)) / 0.6,
        (log_gamma - math.log(0.6)) / 0.5,
    ]
    return np.concatenate([residuals, theta[6:] / (FAMILY_STD if len(theta) > 8 else 1e-3)])


def require_identifiable_law(points: list[Point]) -> None:
    """tune.py needs no such check: its proxies lie on a line to its target."""
    if len(points) < MIN_POINT_COUNT:
        raise InsufficientDataError(f"it needs {MIN_POINT_COUNT} sizes with a finite loss, and has {len(points)}")
    array = np.array(points)
    if array[:, :3].min() <= 0:
        raise InsufficientDataError("parameters, tokens and losses must be positive")
    for index, name in enumerate(("parameters", "tokens")):
        if array[:, index].max() < 1.2 * array[:, index].min():
            raise InsufficientDataError(f"all runs have the same {name} to within 20%, so their effect is unknown")


def fit_scaling_law(points: list[Point], family_count: int = 1) -> Law:
    """`points` has the best loss of each size."""
    from scipy.optimize import least_squares

    array = np.array(points)
    reference = min(points, key=lambda point: point.loss)
    log_losses = np.log(array[:, 2] / reference.loss)
    compute = array[:, 0] * array[:, 1]
    weights = (compute / compute.max()) ** NOISE_EXPONENT

    def compute_errors(theta: np.ndarray) -> np.ndarray:
        return weights * (log_losses - compute_log_losses(theta, array, reference))

    def compute_residuals(theta: np.ndarray, noise: float, mask: np.ndarray) -> np.ndarray:
        z = compute_errors(theta)[mask] / noise
        robust_z = z * np.sqrt(2 / (1 + np.sqrt(1 + z**2 / 2)))  # pseudo-Huber: linear in outliers
        return np.concatenate([robust_z, compute_prior_residuals(theta)])

    offsets = [0.0] * 2 * family_count
    theta = np.array([0.6, -2.2, -2.2, math.log(0.5), math.log(0.5), math.log(0.6), *offsets])
    bounds = [0, -99, -99, -4, -4, -3] + [-9] * len(offsets), [1, 99, 99, 2, 2, 2] + [9] * len(offsets)
    noise = INITIAL_NOISE
    # Undertrained runs would bend the law. So the tenth with the fewest tokens per parameter are
    # left out at first, and each is admitted unless it lies far above the others' law.
    tokens_per_parameter = array[:, 1] / array[:, 0]
    mask = tokens_per_parameter >= np.quantile(tokens_per_parameter, 0.1, method="lower")
    for _ in range(4):  # alternate between the coefficients and the noise
        fit = least_squares(compute_residuals, theta, bounds=bounds, args=(noise, mask))
        theta = fit.x
        fitted_noise = noise
        degrees_of_freedom = max(0, mask.sum() - 2 - len(offsets))
        squared_error = noise**2 * (fit.fun[: mask.sum()] ** 2).sum()
        prior_weight = 2 / (1 + degrees_of_freedom)  # with few runs, small residuals prove little
        variance = (squared_error + prior_weight * INITIAL_NOISE**2) / (degrees_of_freedom + prior_weight)
        noise = max(MIN_NOISE, math.sqrt(variance))
        mask = mask | (compute_errors(theta) < 3 * noise)
    return Law(theta, np.linalg.pinv(fit.jac.T @ fit.jac), fitted_noise, reference, points)


def discount_repeats(tokens: float, unique_tokens: float) -> float:
    """The number of unique tokens that is as useful as `tokens` drawn from `unique_tokens`."""
    repeat_count = max(0.0, tokens / unique_tokens - 1)
    return min(tokens, unique_tokens) * (1 - REPEAT_DECAY_EPOCHS * math.expm1(-repeat_count / REPEAT_DECAY_EPOCHS))
