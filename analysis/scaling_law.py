"""The loss as a function of parameters N and tokens D, fitted to small runs:

    L = E + (A / N^α + B / D^β)^γ

With γ = 1 this is the law of Hoffmann et al. (2022), and with E = 0 that of Kaplan et al. (2020). A
few runs cannot identify six coefficients, so the fit is a maximum a posteriori estimate under weak
priors, and the intervals come from the curvature at that estimate. They have a nominal coverage of
90%.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from analysis.extrapolate import INTERVAL_Z_SCORE, Estimate, InsufficientDataError

MIN_POINT_COUNT = 4
INITIAL_NOISE = 0.005  # of log L, before it is estimated from the residuals
MIN_NOISE = 0.0002
NOISE_EXPONENT = 0.15  # a run with 1/100 of the largest one's compute counts as twice as noisy
MODEL_ERROR = 0.002  # of log L, per doubling of N or D beyond the nearest run
DECREASE_ERROR = 0.2  # of the predicted decrease in log L
EARLY_TRAINING_FRACTION = 0.4  # an E below this fraction of the lowest loss: far from convergence
FAMILY_STD = 0.3  # of log A and log B between families of models, such as patterns of blocks
REPEAT_DECAY_EPOCHS = 15.4  # R* of Muennighoff et al. (2023)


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


def fit_scaling_law(points: list[Point]) -> Law:
    """`points` has the best loss of each size."""
    from scipy.optimize import least_squares

    if len(points) < MIN_POINT_COUNT:
        raise InsufficientDataError(f"it needs {MIN_POINT_COUNT} sizes with a finite loss, and has {len(points)}")
    array = np.array(points)
    if array[:, :3].min() <= 0:
        raise InsufficientDataError("parameters, tokens and losses must be positive")
    for index, name in enumerate(("parameters", "tokens")):
        if array[:, index].max() < 1.2 * array[:, index].min():
            raise InsufficientDataError(f"all runs have the same {name} to within 20%, so their effect is unknown")

    reference = min(points, key=lambda point: point.loss)
    log_losses = np.log(array[:, 2] / reference.loss)
    compute = array[:, 0] * array[:, 1]
    weights = (compute / compute.max()) ** NOISE_EXPONENT

    def compute_errors(theta: np.ndarray) -> np.ndarray:
        return weights * (compute_log_losses(theta, array, reference) - log_losses)

    def compute_residuals(theta: np.ndarray, noise: float) -> np.ndarray:
        z = compute_errors(theta) / noise
        robust_z = z * np.sqrt(2 / (1 + np.sqrt(1 + z**2 / 2)))  # pseudo-Huber: linear in outliers
        return np.concatenate([robust_z, compute_prior_residuals(theta)])

    offsets = [0.0] * 2 * (int(array[:, 3].max()) + 1)
    theta = np.array([0.6, -2.2, -2.2, math.log(0.5), math.log(0.5), math.log(0.6), *offsets])
    bounds = [0, -99, -99, -4, -4, -3] + [-9] * len(offsets), [1, 99, 99, 2, 2, 2] + [9] * len(offsets)
    noise = INITIAL_NOISE
    for _ in range(4):  # alternate between the coefficients and the noise
        fit = least_squares(compute_residuals, theta, bounds=bounds, args=(noise,))
        theta = fit.x
        fitted_noise = noise
        degrees_of_freedom = max(0, len(points) - 2 - len(offsets))
        squared_error = noise**2 * (fit.fun[: len(points)] ** 2).sum()
        prior_weight = 2 / (1 + degrees_of_freedom)  # with few runs, small residuals prove little
        variance = (squared_error + prior_weight * INITIAL_NOISE**2) / (degrees_of_freedom + prior_weight)
        noise = max(MIN_NOISE, math.sqrt(variance))
    return Law(theta, np.linalg.pinv(fit.jac.T @ fit.jac), fitted_noise, reference, points)


def discount_repeats(tokens: float, unique_tokens: float) -> float:
    """The number of unique tokens that is as useful as `tokens` drawn from `unique_tokens`."""
    repeat_count = max(0.0, tokens / unique_tokens - 1)
    return min(tokens, unique_tokens) * (1 - REPEAT_DECAY_EPOCHS * math.expm1(-repeat_count / REPEAT_DECAY_EPOCHS))
