"""tune.py --flops: the pattern, size, batch size, steps and LR with the lowest loss in a budget.

Each pattern is trained at a few compute levels, a factor of 3 apart. At each level, three model
sizes spend the same FLOPs: an IsoFLOP curve, centered on the previous level's best tokens per
parameter. The middle size gets the LR search of lr_search.py, except at the top level. One scaling
law is fitted to all the runs, and evaluated at the budget.
"""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

import parallel
import param
import trainer
from analysis.extrapolate import Estimate, InsufficientDataError, Law, Point, discount_repeats, fit_scaling_law
from batches import Corpus
from config import AUTO, MAX_TOKENS_PER_STEP, Config, UserError, get_settings
from data import TokenCounts
from ops.rng import fork_rngs
from support.files import get_cache_directory, hash_repr, read_json, write_json
from support.identity import get_source_hashes
from sweeps.grid import get_min_depth
from sweeps.lr_search import MAX_EPOCHS, Evaluate, LRSearch
from sweeps.proxy_tuning import EXPECTED_TRIALS_PER_PROXY, MIN_TOKENS_PER_STEP
from sweeps.scheduler import map_in_threads
from training import hardware
from training.flops import build_meta_model, count_matmul_weights, count_run_flops, count_token_flops
from training.hardware import describe_hardware, select_device, use_threads
from training.memory import estimate_model_bytes, get_device_memory
from training.resolve import resolve_config, start_training

LEVEL_RATIO = 3
MAX_LEVEL_COUNT = 4
SIZE_RATIO = 2  # of the parameters, between the sizes of a level
SIZE_COUNT = 3
MIN_STEPS = 50
MIN_RUN_HEAD_DIM = 16  # only the narrowest proxies need smaller heads
MAX_WARMUP_STEPS = 20
INITIAL_TOKENS_PER_PARAMETER = 20
MIN_TOKENS_PER_PARAMETER = 0.5
MAX_RATIO_CHANGE = 3  # of the run's tokens per parameter, beyond those that the proxies tried
MIN_SHAPE_WIDTH = 16
MAX_SHAPE_WIDTH = 2**15
MIN_HEAD_DIM = 8
WARMUP_STEP_COUNT = 2
TIMED_STEP_COUNT = 3
MAX_MICRO_BATCH_COUNT = 2  # per timed step


class Shape(NamedTuple):
    config: Config
    parameter_count: int  # the weights that take part in matmuls
    token_flops: int

    def get_tokens_per_parameter(self, flops: float) -> float:
        return flops / self.token_flops / self.parameter_count


class Candidate(NamedTuple):
    flops: float  # the run's budget. Under a time budget it depends on the pattern
    shapes: list[Shape]  # that the run may have
    proxy_shapes: list[Shape]
    levels: list[float]  # the FLOPs of a proxy, in increasing order

    @property
    def arch(self) -> str:
        return self.shapes[0].config.arch


class Plan(NamedTuple):
    candidates: list[Candidate]
    proxy_flops: float  # the limit for each candidate
    token_counts: TokenCounts
    has_fixed_batch_size: bool


class Choice(NamedTuple):
    config: Config
    point: Point
    lr: Estimate
    val_loss: Estimate


class Result(NamedTuple):
    choices: list[Choice]  # each candidate's best run, from the best to the worst
    law: Law
    spent_flops: float
    max_proxy_flops: float


def check_pattern(config: Config) -> None:
    """Raise for an invalid pattern or scheme, which `iterate_shapes` takes for a bad size."""
    depth = get_min_depth(config.arch, config.expand)
    build_meta_model(replace(config, width=16 * config.head_dim, depth=depth))


def list_shapes(config: Config, flops: float, fixed_names: set[str]) -> list[Shape]:
    def has_enough_tokens(shape: Shape) -> bool:
        return shape.get_tokens_per_parameter(flops) >= MIN_TOKENS_PER_PARAMETER

    return list(itertools.takewhile(has_enough_tokens, iterate_shapes(config, fixed_names)))


def select_shapes(
    shapes: list[Shape], flops: float, tokens_per_parameter: float, token_counts: TokenCounts
) -> list[Shape]:
    """Up to SIZE_COUNT shapes that can spend `flops`, nearest to `tokens_per_parameter` first."""
    usable = [
        shape
        for shape in shapes
        if build_run(shape, flops).steps >= MIN_STEPS
        and flops / shape.token_flops <= MAX_EPOCHS * token_counts.unique_token_count
    ]
    usable.sort(key=lambda x: abs(math.log(x.get_tokens_per_parameter(flops) / tokens_per_parameter)))
    selected: list[Shape] = []
    for shape in usable:
        ratios = [shape.parameter_count / other.parameter_count for other in selected]
        if all(abs(math.log(ratio)) > math.log(0.8 * SIZE_RATIO) for ratio in ratios):
            selected.append(shape)
    return selected[:SIZE_COUNT]


def count_planned_flops(levels: list[float]) -> float:
    return SIZE_COUNT * sum(levels) + (EXPECTED_TRIALS_PER_PROXY - 1) * sum(levels[:-1])


def plan_levels(shapes: list[Shape], proxy_flops: float, token_counts: TokenCounts) -> list[float]:
    """As many levels as have two sizes or more. Empty if there are not two such levels."""
    for level_count in range(MAX_LEVEL_COUNT, 1, -1):
        ratios: list[float] = [LEVEL_RATIO**exponent for exponent in range(level_count)]
        levels = [ratio * proxy_flops / count_planned_flops(ratios) for ratio in ratios]
        if all(len(select_shapes(shapes, x, INITIAL_TOKENS_PER_PARAMETER, token_counts)) > 1 for x in levels):
            return levels
    return []


def plan_search(
    run_flops: dict[Config, float], budget: float, fixed_names: set[str], token_counts: TokenCounts
) -> Plan:
    """`run_flops` has each candidate's config, and the FLOPs that its run may spend."""
    proxy_flops = budget * min(run_flops.values()) / len(run_flops)
    candidates = []
    for config, flops in run_flops.items():
        shapes = list_shapes(config, flops, fixed_names)
        shapes = [x for x in shapes if x.config.head_dim >= MIN_RUN_HEAD_DIM] or shapes
        if not shapes:
            raise UserError(f"{flops:.3g} FLOPs are too few for any {config.arch} model with these settings")
        min_tokens = flops / shapes[-1].token_flops
        max_tokens = MAX_EPOCHS * token_counts.unique_token_count
        shapes = [shape for shape in shapes if flops / shape.token_flops <= max_tokens]
        if not shapes:
            raise UserError(
                f"too little text for {flops:.3g} FLOPs: at {MAX_EPOCHS} epochs, they need "
                f"{math.ceil(min_tokens / MAX_EPOCHS):,} tokens, "
                f"and the corpus has {token_counts.unique_token_count:,.0f}"
            )
        # The proxies are small, so each runs on one device and selects its own micro-batch size.
        proxy_config = replace(config, micro_batch=AUTO, fsdp=AUTO, track=None, eval_every=2**40)
        if config.warmup_steps:  # a proxy must be able to finish its warmup
            proxy_config = replace(proxy_config, warmup_steps=min(config.warmup_steps, MAX_WARMUP_STEPS))
        proxy_shapes = list_shapes(proxy_config, max(flops, proxy_flops), set())
        levels = plan_levels(proxy_shapes, proxy_flops, token_counts)
        if not levels:
            factors = (1.5**exponent for exponent in range(1, 20))
            factor = next((x for x in factors if plan_levels(proxy_shapes, x * proxy_flops, token_counts)), None)
            hint = f"--budget {1.06 * budget * factor:.2g} is sufficient" if factor else "use sweep.py instead"
            raise UserError(f"--budget {budget:g} is too small for {config.arch} proxies: {hint}")
        candidates.append(Candidate(flops, shapes, proxy_shapes, levels))
    return Plan(candidates, proxy_flops, token_counts, "batch_size" in fixed_names)


def list_expected_runs(plan: Plan) -> list[tuple[Config, float]]:
    """Each proxy and its expected run count, if INITIAL_TOKENS_PER_PARAMETER is always best."""
    runs = []
    for candidate in plan.candidates:
        for flops in candidate.levels:
            shapes = select_shapes(candidate.proxy_shapes, flops, INITIAL_TOKENS_PER_PARAMETER, plan.token_counts)
            for shape in sorted(shapes, key=lambda shape: shape.parameter_count):
                has_search = shape is shapes[0] and flops < candidate.levels[-1]
                runs.append((build_run(shape, flops), EXPECTED_TRIALS_PER_PROXY if has_search else 1))
    return runs


def run_candidate(candidate: Candidate, plan: Plan, evaluate: Evaluate) -> LRSearch:
    search = LRSearch(evaluate)
    tokens_per_parameter: float = INITIAL_TOKENS_PER_PARAMETER
    for index, flops in enumerate(candidate.levels):
        remaining_flops = plan.proxy_flops - search.count_spent_flops()
        is_top_level = flops == candidate.levels[-1]
        if is_top_level:
            flops = remaining_flops / SIZE_COUNT
        shapes = select_shapes(candidate.proxy_shapes, flops, tokens_per_parameter, plan.token_counts)
        runs = {build_run(shape, flops): shape for shape in shapes}
        if not runs:
            continue

        if not is_top_level:  # further trials may take half of the later levels' FLOPs
            spare_flops = remaining_flops - count_planned_flops(candidate.levels[index + 1 :]) / 2
            search.tune_proxies({next(iter(runs)): int(spare_flops / flops) - SIZE_COUNT + 1})
        search.train_proxies([config for config in runs if config not in search.curves])
        best_config = min(runs, key=lambda config: min(search.curves[config].values()))
        tokens_per_parameter = runs[best_config].get_tokens_per_parameter(flops)
    return search


def build_point(shape: Shape, config: Config, family: int, token_counts: TokenCounts, loss: float = math.nan) -> Point:
    token_count = config.steps * config.tokens_per_step
    effective_count = sum(discount_repeats(weight * token_count, size) for weight, size in token_counts.sources)
    return Point(shape.parameter_count, effective_count, loss, family)


def run_search(plan: Plan, evaluate: Evaluate) -> Result:
    searches = map_in_threads(lambda x: run_candidate(x, plan, evaluate), plan.candidates)
    points = []
    for family, (candidate, search) in enumerate(zip(plan.candidates, searches, strict=True)):
        shapes = {shape.config.width: shape for shape in candidate.proxy_shapes}
        for config, curve in search.curves.items():
            if math.isfinite(loss := min(curve.values())):
                points.append(build_point(shapes[config.width], config, family, plan.token_counts, loss))
    try:
        law = fit_scaling_law(points)
    except InsufficientDataError as error:
        raise UserError(f"the proxies give no scaling law ({error}): raise --budget") from None

    choices = [choose_run(plan, family, law, search) for family, search in enumerate(searches)]
    choices.sort(key=lambda choice: choice.val_loss.value)
    max_proxy_flops = max(count_run_flops(x) for search in searches for x in search.curves)
    return Result(choices, law, sum(x.count_spent_flops() for x in searches), max_proxy_flops)


def choose_run(plan: Plan, family: int, law: Law, search: LRSearch) -> Choice:
    """The candidate's run with the lowest predicted loss."""
    candidate = plan.candidates[family]
    points = {}
    for shape in candidate.shapes:
        config = build_run(shape, candidate.flops, plan.has_fixed_batch_size)
        points[config] = build_point(shape, config, family, plan.token_counts)
    ratios = [x.token_count / x.parameter_count for x in law.points if x.family == family]
    low = min(ratios) / MAX_RATIO_CHANGE
    high = max(ratios) * MAX_RATIO_CHANGE
    supported = [run for run, x in points.items() if low <= x.token_count / x.parameter_count <= high]
    config = min(supported or points, key=lambda config: law.compute_log_loss(points[config]))
    return Choice(config, points[config], search.predict_lr(config), law.predict_loss(points[config]))


def list_assumptions(plan: Plan, result: Result) -> list[str]:
    best, *runners_up = result.choices
    config = best.config
    notes = [
        f"the loss follows the fitted law, and the best LR its trend, up to "
        f"{count_run_flops(config) / result.max_proxy_flops:.0f}× the largest proxy's FLOPs",
        "the depth follows from the width, and the batch size from the tokens, by fixed rules unless they were given",
        f"the proxies had one seed each, and all other settings, such as the weight decay {config.weight_decay:g}, "
        "are as given",
    ]
    if (fraction := best.point.token_count / (config.steps * config.tokens_per_step)) < 0.999:
        notes.append(f"some text is repeated, so the run's tokens are equivalent to {fraction:.0%} as many unique ones")
    if param.get_scheme(config)["lr"] == 1:
        notes.append(f"under {config.scheme}, the best LR is inversely proportional to the width")
    if ties := [x.config.arch for x in runners_up if not result.law.are_distinguishable(best.point, x.point)]:
        notes.append(f"{config.arch} is the best, although the proxies cannot tell it apart from {', '.join(ties)}")
    return notes


def get_depth(config: Config, width: int) -> int:
    """Assumed: 4 blocks at width 128, 13 at 768 and 25 at 2,048, rounded to whole patterns."""
    period = 2 if config.arch == "nemotron-h" else get_min_depth(config.arch, "2")
    return max(2, get_min_depth(config.arch, config.expand), period * round((width / 16) ** (2 / 3) / period))


def get_batch_size(tokens: float, seq_len: int) -> int:
    """Assumed: 1,024 tokens per step for a million tokens, and 260,000 for ten billion."""
    tokens_per_step = min(MAX_TOKENS_PER_STEP, max(MIN_TOKENS_PER_STEP, 1024 * (tokens / 1e6) ** 0.6))
    batch_size = max(1, int(tokens_per_step / seq_len + 0.5))
    return batch_size - batch_size % 2 ** max(0, batch_size.bit_length() - 3)  # divides among GPUs


def build_shape(config: Config, width: int, fixed_names: set[str]) -> Shape | None:
    """With the largest head_dim, up to that of `config`, that gives two heads or more."""
    depth = config.depth if "depth" in fixed_names else get_depth(config, width)
    head_dim = config.head_dim
    while head_dim >= min(MIN_HEAD_DIM, config.head_dim):
        is_fixed = "head_dim" in fixed_names
        if width % head_dim == 0 and (width >= 2 * head_dim or is_fixed):
            with suppress(UserError):
                sized = replace(config, width=width, depth=depth, head_dim=head_dim)
                return Shape(sized, count_matmul_weights(build_meta_model(sized)), count_token_flops(sized))
        if is_fixed or head_dim % 4 or width >= 4 * config.head_dim:
            break
        head_dim //= 2
    return None


def iterate_shapes(config: Config, fixed_names: set[str]) -> Iterator[Shape]:
    """From small to large, four widths per doubling. `fixed_names` keep their values."""
    odd_factor = config.head_dim // math.gcd(config.head_dim, 2**20)
    widths = [odd_factor * factor * 2**exponent for exponent in range(14) for factor in (4, 5, 6, 7)]
    for width in [config.width] if "width" in fixed_names else widths:
        if MIN_SHAPE_WIDTH <= width <= MAX_SHAPE_WIDTH and (shape := build_shape(config, width, fixed_names)):
            yield shape


def build_run(shape: Shape, flops: float, has_fixed_batch_size: bool = False) -> Config:
    """The run of that shape which spends at most `flops`, or has one step."""
    config = shape.config
    tokens = flops / shape.token_flops
    batch_size = config.batch_size if has_fixed_batch_size else get_batch_size(tokens, config.seq_len)
    return replace(config, batch_size=batch_size, steps=max(1, int(tokens / batch_size / config.seq_len)))


def convert_hours(config: Config, hours: float, gpu_name: str | None, fixed_names: set[str]) -> tuple[float, str]:
    """The FLOPs that `config.arch` can spend in `hours` on one device, and a note on how."""
    device = select_device(config.device)
    gpu = hardware.get_gpu(gpu_name) if gpu_name else None
    if parallel.get_world_size() > 1 and not gpu:
        raise UserError("--gpu-hours times one process: run it without torchrun, or pass --gpu or --flops")
    if gpu and (device != "cuda" or hardware.identify_gpu() != gpu or parallel.get_world_size() > 1):
        flops = 3600 * hours * gpu.peak_flops * hardware.ASSUMED_MFU
        return flops, f"the {gpu.name} sustains {hardware.ASSUMED_MFU:.0%} of its peak FLOPs on every pattern"

    rate = 2e13 if device == "cuda" else 3e10  # FLOP/s: it only selects the first size to time
    for _ in range(2):  # the rate depends on the size, and the size on the rate
        flops = 3600 * hours * rate
        run = build_run(find_typical_shape(config, flops, fixed_names), flops, "batch_size" in fixed_names)
        rate = get_flop_rate(run)
    note = f"{run.arch} sustains {rate:.2g} FLOP/s, as timed at width {run.width} on {describe_hardware(device)}"
    return 3600 * hours * rate, note


def find_typical_shape(config: Config, flops: float, fixed_names: set[str]) -> Shape:
    """The shape with about INITIAL_TOKENS_PER_PARAMETER, or the largest that fits a device."""
    device = select_device(config.device)
    typical = None
    for shape in iterate_shapes(config, fixed_names):
        if estimate_model_bytes(replace(shape.config, device=device)) > 0.7 * get_device_memory(device):
            break
        typical = shape
        if shape.get_tokens_per_parameter(flops) <= INITIAL_TOKENS_PER_PARAMETER:
            break
    if typical is None:
        raise UserError(f"no {config.arch} model with the given sizes can be timed on this {device}: pass --flops")
    return typical


def get_flop_rate(config: Config) -> float:
    """It is cached, so that repeating the command plans the same proxies, and resumes them."""
    config = resolve_config(config)
    key = [get_settings(config), config.threads, describe_hardware(config.device), get_source_hashes()]
    path = get_cache_directory() / f"throughput-{hash_repr(key, 16)}.json"
    if not path.exists():
        print(f"timing {config.arch} at width {config.width}", flush=True)
        write_json(path, {"flops_per_second": measure_flop_rate(config)})
    return read_json(path)["flops_per_second"]


def measure_flop_rate(config: Config) -> float:
    batch_size = min(config.batch_size, MAX_MICRO_BATCH_COUNT * config.micro_batch)
    config = replace(config, batch_size=batch_size, steps=WARMUP_STEP_COUNT + TIMED_STEP_COUNT)
    tokens = np.random.default_rng(0).integers(256, size=config.tokens_per_step + 1)
    end_times = []
    with use_threads(config.threads), fork_rngs(config.device):
        for metrics in trainer.run_steps(*start_training(config), config, Corpus(tokens, tokens, "")):
            metrics["grad_norm"].item()  # waits for the GPU
            end_times.append(time.perf_counter())
    torch.cuda.empty_cache()
    seconds = float(np.median(np.diff(end_times[WARMUP_STEP_COUNT - 1 :])))
    return count_token_flops(config) * config.tokens_per_step / seconds
