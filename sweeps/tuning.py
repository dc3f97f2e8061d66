"""tune.py's method: train proxies of a run, and extrapolate its best LR, its sizes and its loss.

The proxies have a few levels of compute, a factor of 4 apart. Each lower level has an LR search on
a proxy of the best run so far. If there is a choice of runs, the level also trains a larger and a
smaller model and the other patterns, and a scaling law of all the proxies ranks the runs again.
The top level is one proxy of the best run, whose loss curve the run's own is compared with.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from analysis.extrapolate import Estimate, Law, Point, discount_repeats, fit_scaling_law
from config import Config, UserError
from sweeps import sizing
from sweeps.lr_search import Evaluate, LRSearch
from sweeps.sizing import count_tokens, get_tokens_per_parameter
from training.flops import count_run_flops

LEVEL_RATIO = 4
MAX_LEVEL_COUNT = 4
EXPECTED_TRIAL_COUNT = 3.5  # of an LR search: three LRs, and often one more
TOKEN_FACTORS = (1 / 4, 4)  # of the tokens per parameter, for half and twice the parameters
CURVE_POINT_COUNT = 5  # validations of the top proxy, and of the tuned run


class Plan(NamedTuple):
    candidates: list[list[Config]]  # for each pattern, the runs that may be chosen
    budget: float  # FLOPs, for all the proxies
    sources: list[tuple[float, float]]  # each one's weight and number of unique tokens
    is_fine_tuning: bool = False
    levels: list[float] = []  # the FLOPs of one proxy, in increasing order

    def list_initial_runs(self) -> list[Config]:
        """Each pattern's provisional run."""
        return [min(runs, key=get_distance_from_prior) for runs in self.candidates]

    def list_token_factors(self) -> tuple[float, ...]:
        return TOKEN_FACTORS if max(map(len, self.candidates)) > 1 else ()

    def list_alternatives(self, runs: list[Config], flops: float) -> list[Config]:
        """The proxies that a lower level trains once each: other sizes of runs[0], and the other runs."""
        proxies = [sizing.build_proxy(runs[0], flops, self.is_fine_tuning, x) for x in self.list_token_factors()]
        proxies += [sizing.build_proxy(run, flops, self.is_fine_tuning) for run in runs[1:]]
        return list(dict.fromkeys(filter(None, proxies)))

    def count_alternatives(self) -> int:
        return len(self.list_token_factors()) + len(self.candidates) - 1

    def list_expected_proxies(self) -> dict[Config, float]:
        """Each proxy's expected number of runs, if the first provisional run stays the best."""
        runs = self.list_initial_runs()
        counts: dict = {}
        for flops in self.levels:
            is_top = flops == self.levels[-1]
            counts |= dict.fromkeys([] if is_top else self.list_alternatives(runs, flops), 1)
            counts[sizing.build_proxy(runs[0], flops, self.is_fine_tuning)] = 1 if is_top else EXPECTED_TRIAL_COUNT
        return counts

    def build_point(self, config: Config, loss: float = math.nan) -> Point:
        token_count = count_tokens(config)
        effective_count = sum(discount_repeats(weight * token_count, size) for weight, size in self.sources)
        family = [runs[0].arch for runs in self.candidates].index(config.arch)
        return Point(token_count / get_tokens_per_parameter(config), effective_count, loss, family)


class Result(NamedTuple):
    runs: list[Config]  # each pattern's best, from the best to the worst
    search: LRSearch
    law: Law
    top_proxy: Config | None  # None if there is no proxy from which the loss can be forecast

    def predict_loss(self, plan: Plan, run: Config) -> Estimate | None:
        return self.law.predict_loss(plan.build_point(run)) if self.top_proxy else None


def get_distance_from_prior(run: Config) -> float:
    return abs(math.log(get_tokens_per_parameter(run) / sizing.INITIAL_TOKENS_PER_PARAMETER))


def plan_levels(plan: Plan) -> list[float]:
    """As many levels as have proxies of enough steps. Empty if there are not two."""
    runs = plan.list_initial_runs()
    for level_count in range(MAX_LEVEL_COUNT, 1, -1):
        ratios = [LEVEL_RATIO**exponent for exponent in range(1 - level_count, 1)]
        top_flops = plan.budget / (1 + (EXPECTED_TRIAL_COUNT + plan.count_alternatives()) * sum(ratios[:-1]))
        levels = [ratio * min(top_flops, count_run_flops(runs[0]) / 2) for ratio in ratios]
        if all(sizing.build_proxy(run, levels[0], plan.is_fine_tuning) for run in runs):
            return levels
    return []


def run_proxies(plan: Plan, evaluate: Evaluate) -> Result:
    search = LRSearch(evaluate)
    runs = plan.list_initial_runs()
    alternative_count = plan.count_alternatives()
    *lower_levels, top_flops = plan.levels
    for index, flops in enumerate(lower_levels):
        proxy = sizing.build_proxy(runs[0], flops, plan.is_fine_tuning)
        if proxy is None:
            continue
        # Further LRs may take the top level's FLOPs, but none of the other levels'.
        reserved_flops = (3 + alternative_count) * sum(lower_levels[index + 1 :]) + alternative_count * flops
        search.tune_proxy(proxy, int((plan.budget - search.count_spent_flops() - reserved_flops) / flops))
        search.train_proxies([x for x in plan.list_alternatives(runs, flops) if x != proxy])
        runs, law = choose_runs(plan, search)

    top_flops = min(1.2 * top_flops, plan.budget - search.count_spent_flops())
    top_proxy = sizing.build_proxy(runs[0], top_flops, plan.is_fine_tuning)
    if top_proxy is None or top_flops < 1.5 * lower_levels[-1]:
        return Result(runs, search, law, None)
    interval = max(1, top_proxy.steps // CURVE_POINT_COUNT)
    top_proxy = replace(top_proxy, steps=interval * CURVE_POINT_COUNT, eval_every=interval)
    lowest_loss = min(min(curve.values()) for curve in search.curves.values())
    search.train_proxies([top_proxy])
    if min(search.curves[top_proxy].values()) > 1.05 * lowest_loss:
        raise UserError("the largest proxy has a worse loss than a smaller one: raise --budget")

    # A proxy of the minimum width may be undertrained, and then says little about the run's loss.
    token_ratio = get_tokens_per_parameter(top_proxy) / get_tokens_per_parameter(runs[0])
    can_forecast = plan.is_fine_tuning or token_ratio > TOKEN_FACTORS[0]
    runs, law = choose_runs(plan, search)
    return Result(runs, search, law, top_proxy if can_forecast else None)


def choose_runs(plan: Plan, search: LRSearch) -> tuple[list[Config], Law]:
    """Each pattern's run with the lowest predicted loss, the best first; and the law."""
    losses = {x: min(curve.values()) for x, curve in search.curves.items() if math.isfinite(min(curve.values()))}
    law = fit_scaling_law([plan.build_point(x, loss) for x, loss in losses.items()], len(plan.candidates))
    ratios = [get_tokens_per_parameter(config) for config in losses]

    def predict_log_loss(run: Config) -> float:
        return law.compute_log_loss(plan.build_point(run))

    best_runs = []
    for runs, initial_run in zip(plan.candidates, plan.list_initial_runs(), strict=True):
        supported = [x for x in runs if min(ratios) / 1.5 <= get_tokens_per_parameter(x) <= max(ratios) * 1.5]
        if any(config.arch == initial_run.arch for config in losses):  # else every proxy of it diverged
            best_runs.append(min([initial_run, *supported], key=predict_log_loss))
    return sorted(best_runs, key=predict_log_loss), law
