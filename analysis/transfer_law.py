"""The embedding study's law for the loss against ν = log₂ LR and the width n, and its metrics.

    L(ν; n) = L∞ + A·n^-α + ½·C·n^γ·(ν - ν∞ - B·n^-β)²

E is the fit's mean squared residual, κ = α - 2β + γ indicates whether transfer is robust (κ ≤ 0),
and R(∞) is L∞ above the best of the schemes compared.

The fit writes each power law as a value and a slope at the reference width, and an exponent. That
is the same law, but it stays well posed at exponent 0: an optimum that decreases without bound, as
under `sp`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from analysis.curves import Curve

MAX_LOSS_RATIO = 1.35  # the law is quadratic, so it is fitted within this factor of the best loss
MIN_WIDTH_COUNT = 4  # each power law has three unknowns
MAX_STANDARD_ERROR = 0.5  # an exponent with a larger standard error is not identified
BOOTSTRAP_SAMPLE_COUNT = 200


class Theta(NamedTuple):
    """The law's parameters. Each is a number, or an array with one per bootstrap sample."""

    loss: Any  # the best loss at the reference width
    loss_slope: Any
    alpha: Any
    nu: Any  # the optimum at the reference width
    nu_slope: Any
    beta: Any
    log_curvature: Any
    gamma: Any


class Fit(NamedTuple):
    theta: Theta
    errors: Theta  # their standard errors
    resampled: Theta
    reference_width: float  # the geometric mean of the widths
    E: float


class Limit(NamedTuple):
    """The lowest L∞ among some schemes."""

    value: float
    resampled: np.ndarray
    includes_all: bool  # whether every scheme's L∞ is identified


def apply_box_cox(log_width: Any, exponent: Any) -> Any:
    """(1 - n^-exponent) / exponent, which is log n at exponent 0."""
    exponent = np.clip(exponent, -2, 6)
    exponent = np.where(abs(exponent) < 1e-12, 1e-12, exponent)
    return -np.expm1(-exponent * log_width) / exponent


def predict_best_nu(theta: Theta, log_width: Any) -> Any:
    return theta.nu + theta.nu_slope * apply_box_cox(log_width, theta.beta)


def predict_loss(theta: Theta, log_width: Any, nu: Any) -> Any:
    best_loss = theta.loss + theta.loss_slope * apply_box_cox(log_width, theta.alpha)
    curvature = np.exp(np.clip(theta.log_curvature + theta.gamma * log_width, -50, 50))
    return best_loss + curvature / 2 * (nu - predict_best_nu(theta, log_width)) ** 2


def select_fit_points(curves: dict[Any, Curve]) -> dict[float, Curve]:
    selected = {}
    for size, curve in curves.items():
        points = {lr: x for lr, x in curve.items() if x <= MAX_LOSS_RATIO * min(curve.values()) < math.inf}
        if not isinstance(size, str) and size > 0 and len(points) >= 3:
            selected[size] = points
    return selected


def estimate_initial_theta(curves: dict[float, Curve], log_widths: np.ndarray) -> np.ndarray:
    """Fit a parabola per width, then power laws to their minima and to their optima."""
    parabolas = []
    for curve in curves.values():
        nu = np.log2(list(curve))
        losses = list(curve.values())
        a, b, c = np.polyfit(nu, losses, 2)
        vertex = np.clip(-b / (2 * a), nu[0], nu[-1]) if a > 0 else nu[np.argmin(losses)]
        parabolas.append((a * vertex**2 + b * vertex + c, vertex, math.log(max(2 * a, 1e-4))))
    minima, optima, log_curvatures = np.array(parabolas).T

    def fit_power_law(values: np.ndarray) -> list[float]:
        """The value, slope and exponent of the best linear fit over a grid of exponents."""
        exponents = np.linspace(0, 3, 13)
        x = apply_box_cox(log_widths, exponents[:, None])
        centered = x - x.mean(1, keepdims=True)
        best = np.argmax((centered @ values) ** 2 / (centered**2).sum(1))
        slope, value = np.polyfit(x[best], values, 1)
        return [value, slope, exponents[best]]

    gamma, log_curvature = np.polyfit(log_widths, log_curvatures, 1)
    return np.array([*fit_power_law(minima), *fit_power_law(optima), log_curvature, gamma])


def fit_law(curves: dict[Any, Curve], intervals: bool = True) -> Fit | None:
    """Least squares over all widths, with a residual bootstrap. None with too few widths."""
    curves = select_fit_points(curves)
    if len(curves) < MIN_WIDTH_COUNT:
        return None
    from scipy.optimize import least_squares  # slow import, not needed for fewer widths

    reference_width = math.exp(np.log(list(curves)).mean())
    points = [(math.log(n / reference_width), math.log2(lr), loss) for n in curves for lr, loss in curves[n].items()]
    log_width, nu, losses = np.array(points).T

    def compute_jacobian(vector: np.ndarray) -> np.ndarray:
        """Central differences, vectorized over the eight parameters."""
        thetas = (Theta(*(vector[:, None] + step * np.eye(8))) for step in (1e-5, -1e-5))
        plus, minus = (predict_loss(theta, log_width[:, None], nu[:, None]) for theta in thetas)
        return (plus - minus) / 2e-5

    def solve_least_squares(start: np.ndarray, observed: np.ndarray) -> np.ndarray:
        def compute_residuals(vector: np.ndarray) -> np.ndarray:
            return predict_loss(Theta(*vector), log_width, nu) - observed

        return least_squares(compute_residuals, start, compute_jacobian, method="lm", x_scale=1.0, max_nfev=50).x

    best = solve_least_squares(estimate_initial_theta(curves, np.log(np.array(list(curves)) / reference_width)), losses)
    fitted = predict_loss(Theta(*best), log_width, nu)
    residuals = (losses - fitted) * math.sqrt(len(losses) / (len(losses) - len(best)))  # unbiased
    noise = max(math.sqrt(np.mean(residuals**2)), 1e-6)  # exact data must not identify everything
    _, singular_values, directions = np.linalg.svd(compute_jacobian(best), full_matrices=False)
    errors = noise * np.sqrt(((directions / np.maximum(singular_values, 1e-12)[:, None]) ** 2).sum(0))
    draws = np.random.default_rng(0).choice(residuals, (BOOTSTRAP_SAMPLE_COUNT if intervals else 0, len(losses)))
    resampled = np.array([solve_least_squares(best, fitted + draw) for draw in draws]).reshape(-1, 8).T
    return Fit(Theta(*best), Theta(*errors), Theta(*resampled), reference_width, float(np.mean((losses - fitted) ** 2)))


def compute_limit_loss(theta: Theta) -> Any:
    return theta.loss + theta.loss_slope / np.maximum(theta.alpha, 1e-9)


def has_limit(law: Fit) -> bool:
    """L∞ exists only if the best loss converges, which requires α to be significantly above 0."""
    return bool(law.errors.alpha < MAX_STANDARD_ERROR and law.theta.alpha > 2 * law.errors.alpha)


def find_lowest_limit(fits: list[Fit | None]) -> Limit | None:
    with_limit = [law for law in fits if law and has_limit(law)]
    if not with_limit:
        return None
    value = min(compute_limit_loss(law.theta) for law in with_limit)
    resampled = np.min([compute_limit_loss(law.resampled) for law in with_limit], 0)
    return Limit(value, resampled, len(with_limit) == len(fits))


def summarize_fit(law: Fit | None, lowest_limit: Limit | None, prediction_size: float) -> tuple[dict, list[str]]:
    """The metrics, their 90% intervals, and a note for each that the data does not identify."""
    values: dict = dict.fromkeys("alpha beta gamma kappa E R L_inf predicted_lr".split())
    if law is None:
        note = f"no fitted law: it needs {MIN_WIDTH_COUNT} sizes, with 3 LRs near each best loss"
        return values | {"intervals": {}}, [note]
    identified = [x for x in ("alpha", "beta", "gamma") if getattr(law.errors, x) < MAX_STANDARD_ERROR]

    def compute_metrics(theta: Theta, lowest_loss: Any) -> dict[str, Any]:
        metrics = {name: getattr(theta, name) for name in identified}
        if len(identified) == 3:
            metrics["kappa"] = theta.alpha - 2 * theta.beta + theta.gamma
        if has_limit(law):
            metrics["L_inf"] = compute_limit_loss(theta)
            metrics["R"] = compute_limit_loss(theta) - lowest_loss
        best_nu = predict_best_nu(theta, math.log(prediction_size / law.reference_width))
        metrics["predicted_lr"] = 2 ** np.clip(best_nu, -99, 99)
        return metrics

    values |= {name: float(x) for name, x in compute_metrics(law.theta, lowest_limit and lowest_limit.value).items()}
    samples = compute_metrics(law.resampled, lowest_limit and lowest_limit.resampled)
    intervals = {name: np.percentile(x, [5, 95]).tolist() for name, x in samples.items() if len(x)}

    missing_notes = {
        "alpha": "α is not identified, nor κ: the best losses are too noisy to estimate their rate of convergence",
        "beta": "β is not identified, nor κ: the optimum's movement is too small or too noisy to estimate its rate",
        "gamma": "γ is not identified, nor κ: the curvatures are too noisy",
        "L_inf": "L∞ and R(∞) are not identified: α is not significantly above 0",
    }
    notes = [note for name, note in missing_notes.items() if values[name] is None]
    if has_limit(law) and lowest_limit and not lowest_limit.includes_all:
        notes.append("R(∞) excludes the schemes whose L∞ is not identified")
    return values | {"E": law.E, "predicted_at": prediction_size, "intervals": intervals}, notes
