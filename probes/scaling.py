"""check_scaling: whether each tensor's update affects the loss alike at every width, in any model.

To first order, an update ΔW lowers the loss by -⟨∂loss/∂W, ΔW⟩. That is the tensor's effect. An LR
transfers if no effect depends on the width, so each is fitted as width^exponent. A wrong LR rule
gives an exponent of ±1, and a wrong initialization or a missing 1/√width gives ±0.5.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import param
from config import Config, UserError
from layers import Recorder
from model import Model, get_block_letters
from ops.rng import fork_rngs, seed_rngs
from optim import make_optimizers
from roles import get_parent_module
from support.formatting import format_count, format_number, format_table
from sweeps.grid import get_min_depth
from training import model_checks
from training.flops import build_meta_model
from training.hardware import select_device, select_thread_count, use_threads
from training.model_checks import add_noise

DEFAULT_WIDTHS = (64, 128, 256, 512)
MAX_EXPONENT = 0.42  # below 0.5. Under `fast`, Muon's factor of width^-¼ alone gives up to ±0.25
ELEMENT_NOISE = 2.5  # a bound on the noise in the log effect of a tensor with one element
SEED_COUNT = 3  # at the narrowest width. A wider model averages over more weights, and needs fewer
CHECK_DEFAULTS: dict = dict(head_dim=16, batch_size=4, seq_len=32)


class TensorCheck(NamedTuple):
    role: str
    exponent: float | None  # of its effect in the width. None if that is zero or not finite
    passed: bool
    fix: str = ""


@dataclass
class Report:
    """True if every tensor passed. `tensors` maps each trained tensor's name to its result."""

    tensors: dict[str, TensorCheck]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.tensors.values())

    def __bool__(self) -> bool:
        return self.passed

    def __getitem__(self, name: str) -> TensorCheck:
        return self.tensors[name]

    def __str__(self) -> str:
        table = [["tensor", "role", "result", "exponent"]]
        for name, check in self.tensors.items():
            table.append([name, check.role, "pass" if check.passed else "FAIL", format_number(check.exponent, "+.2f")])
        fixes = ["", *(check.fix for check in self.tensors.values())]
        return "\n".join(f"{line}  {fix}".rstrip() for line, fix in zip(format_table(table, 3), fixes, strict=True))


class Measurement(NamedTuple):
    effects: dict[str, float]  # by tensor
    activations: dict[tuple[str, str], float]  # (module, "input" or "output") → RMS


def check_scaling(
    build_model: Callable[[int], nn.Module],
    compute_loss: Callable[[Any], Tensor],
    config: Config,
    widths: Sequence[int] = DEFAULT_WIDTHS,
) -> Report:
    """`build_model(width)` gives a new model, and `compute_loss(model)` its loss."""
    widths = sorted(set(widths))
    if widths[-1] < 4 * widths[0]:
        raise UserError(f"widths {widths} are too close to fit an exponent: they must span 4×")
    config = replace(config, lr=param.get_base_lr(replace(config, width=widths[0])), weight_decay=0, zero_out=False)

    with fork_rngs("cuda" if torch.cuda.is_initialized() else "cpu"), torch.enable_grad():
        narrow_model, next_model = build_model(widths[0]), build_model(widths[1])
        try:  # training needs `base_model` only if the roles cannot be inferred without it
            param.rules(narrow_model, replace(config, width=widths[0]))
            rules = param.rules(next_model, replace(config, width=widths[1]))
            base_models: list = [None] * len(widths)
        except UserError:
            rules = param.rules(next_model, replace(config, width=widths[1]), narrow_model)
            base_models = [next_model] + [narrow_model] * (len(widths) - 1)
        measurements = []
        for width, base_model in zip(widths, base_models, strict=True):
            measure = partial(measure_step, build_model, compute_loss, replace(config, width=width), base_model)
            seed_count = math.ceil(SEED_COUNT * widths[0] / width)
            measurements.append([measure(seed) for seed in range(seed_count)])

    effects = fit_exponents(widths, [[x.effects for x in seeds] for seeds in measurements])
    activations = fit_exponents(widths, [[x.activations for x in seeds] for seeds in measurements])
    growing_modules = find_growing_modules(activations)
    checks = {}
    for name, rule in rules.items():
        if rule.lr > 0:
            narrow_tensor = narrow_model.get_parameter(name)
            sizes = zip(narrow_tensor.shape, next_model.get_parameter(name).shape, strict=True)
            growing_count = sum(wide / narrow > (widths[1] / widths[0]) ** 0.6 for narrow, wide in sizes)
            is_table = not name.endswith("weight") or isinstance(get_parent_module(narrow_model, name), nn.Embedding)
            # A vector, a router or a low-rank projection may lose its effect: a scheme may lower
            # its LR, and at initialization its gradient is a sum of uncorrelated terms. That is
            # harmless, whereas growth is not.
            is_matrix = rule.role == "hidden" and (growing_count > 1 or is_table)
            has_lower_bound = is_matrix or rule.role in ("embedding", "head")
            noise = ELEMENT_NOISE / narrow_tensor.numel() ** 0.5
            max_exponent = MAX_EXPONENT + noise / math.log(widths[-1] / widths[0])
            is_in_range = (-max_exponent if has_lower_bound else -math.inf) < effects[name] <= max_exponent
            fix = diagnose_tensor(name, rule.role, effects[name], is_in_range, growing_count, growing_modules, config)
            exponent = effects[name] if math.isfinite(effects[name]) else None
            checks[name] = TensorCheck(rule.role, exponent, not fix, fix)
    return Report(checks)


def measure_step(
    build_model: Callable, compute_loss: Callable, config: Config, base_model: nn.Module | None, seed: int
) -> Measurement:
    """One real optimizer step, from an initialization at which every tensor has a gradient."""
    seed_rngs(seed, "cuda" if torch.cuda.is_initialized() else "cpu")
    model = build_model(config.width)
    param.initialise(model, config, base_model)
    tensors = dict(model.named_parameters())
    for name, rule in param.rules(model, config, base_model).items():
        if rule.role == "head":  # as after training: logits of order 1 for aligned features
            nn.init.normal_(tensors[name], 0, 1 / config.width)
    add_noise(tensor for tensor in tensors.values() if not tensor.any())

    activations: dict[tuple[str, str], float] = {}
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record_activations, activations, name)))
        compute_loss(model).backward()

    previous = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    for optimizer in make_optimizers(model, config, base_model):
        for group in optimizer.param_groups:
            group["lr"] += config.lr * group["factor"]
        optimizer.step()
    effects = dict.fromkeys(tensors, 0.0)
    for name, tensor in tensors.items():
        if tensor.grad is not None:
            effects[name] = abs((tensor.grad * (previous[name] - tensor.detach())).sum().item())
    return Measurement(average_over_experts(model, effects), activations)


def average_over_experts(model: nn.Module, effects: dict[str, float]) -> dict[str, float]:
    """Within a block, a list of equal modules shares one mean: each sees few tokens, so is noisy."""
    siblings = defaultdict(list)
    for name in effects:
        match = re.fullmatch(r"(.*\.\d+\..*)\.\d+\.(.*)", name)
        modules = list(model.get_submodule(match[1]).children()) if match else []
        is_expert = len(modules) > 2 and len(set(map(repr, modules))) == 1
        siblings[match.groups() if match and is_expert else name].append(name)
    return {name: fmean(effects[x] for x in names) for names in siblings.values() for name in names}


def record_activations(activations: dict, name: str, module: nn.Module, inputs: tuple, output: Any) -> None:
    for kind, values in ("input", inputs), ("output", output if isinstance(output, tuple) else (output,)):
        if values and isinstance(values[0], Tensor) and values[0].is_floating_point() and values[0].numel():
            activations[name, kind] = values[0].detach().float().square().mean().sqrt().item()


def fit_exponents(widths: list[int], values: list[list[dict]]) -> dict:
    """`values` has a dict per width and seed. A 0 gives -inf, and a non-finite value NaN."""
    means = defaultdict(list)
    for seeds in values:
        for key in values[0][0]:
            means[key].append(fmean(seed.get(key, 0.0) for seed in seeds))
    exponents = {}
    for key, series in means.items():
        if not all(map(math.isfinite, series)):
            exponents[key] = math.nan
        else:
            exponents[key] = float(np.polyfit(np.log(widths), np.log(series), 1)[0]) if all(series) else -math.inf
    return exponents


def find_growing_modules(exponents: dict[tuple[str, str], float]) -> dict[str, float]:
    """The innermost modules whose output grows with the width faster than their input does."""
    growing = {}
    for (name, kind), exponent in exponents.items():
        growth = exponent - max(0, exponents.get((name, "input"), 0))
        if name and kind == "output" and growth > MAX_EXPONENT:
            growing[name] = growth
    return {name: x for name, x in growing.items() if not any(other.startswith(f"{name}.") for other in growing)}


def diagnose_tensor(
    name: str,
    role: str,
    exponent: float,
    is_in_range: bool,
    growing_count: int,
    growing_modules: dict[str, float],
    config: Config,
) -> str:
    """The likely fix, or "" for a pass. `growing_count` dimensions grow with the width."""
    if math.isnan(exponent):
        return "its gradient is not finite: look for a division by zero, or a log or root of a negative value"
    if exponent == -math.inf:
        return "it gets no gradient: use it in forward, with no detach, or make it a buffer"
    for module_name, growth in growing_modules.items():
        if name.startswith(f"{module_name}."):
            return f"the output of {module_name} grows as width^{growth:.1f}: divide it by that factor, or fix its init"
    if is_in_range:
        return ""
    if growing_modules:
        return f"its effect depends on the width: fix {next(iter(growing_modules))} first"
    if exponent > 0 and param.get_scheme(config)["lr"] == 1:
        return f"its effect grows, because the scheme {config.scheme} does not scale its LR: use mup or recipe fast"
    if exponent > 0 and role != "hidden" and growing_count > (role == "head"):
        return f"its effect grows: if it sums over the width, give it the role hidden in model.roles, not {role}"
    if exponent < 0 and role == "hidden" and growing_count < 2:
        return "its effect vanishes: if it is a table or an input layer, give it the role embedding in model.roles"
    if exponent < 0 and role == "embedding" and param.get_scheme(config).get("embedding_lr", 1) < 0.1:
        return f"its effect vanishes, because the scheme {config.scheme} divides its LR by the width: use mup"
    change = "grows" if exponent > 0 else "vanishes"
    return f"its effect {change}: look for a factor of about width^{exponent:.1f} between it and the loss"


def check_blocks(settings: dict, widths: list[int] | None) -> tuple[dict, str]:
    """probe.py check: causality, cache, gradients and scaling. Returns a dict, and text."""
    config = Config(**CHECK_DEFAULTS | settings)
    depth = settings.get("depth") or get_min_depth(config.arch, config.expand)
    widths = widths or list(DEFAULT_WIDTHS)
    config = replace(config, width=min(widths), depth=depth, dtype="float32", device=select_device(config.device))
    for width in widths:
        build_meta_model(replace(config, width=width))
    generator = torch.Generator().manual_seed(config.seed)
    batch = torch.randint(model_checks.VOCAB_SIZE, (config.batch_size, config.seq_len + 1), generator=generator)
    batch = batch.to(config.device)

    def build_model(width: int) -> Model:
        return Model(replace(config, width=width), model_checks.VOCAB_SIZE).to(config.device)

    def compute_loss(model: Model) -> Tensor:
        recorder = Recorder()
        return model(batch[:, :-1], batch[:, 1:], recorder) + recorder.sum_losses()

    with use_threads(config.threads or select_thread_count()):
        model = model_checks.build_test_model(replace(config, seq_len=settings.get("seq_len", Config.seq_len)))
        noncausal_layer = model_checks.find_noncausal_layer(model)
        uncached_layer = model_checks.find_inconsistent_cache(model)
        report = check_scaling(build_model, compute_loss, config, widths)

    fixes = {
        "causality": noncausal_layer and f"{noncausal_layer} is not causal: pad on the left only, or add a mask",
        "cache": uncached_layer and f"{uncached_layer} differs with a cache: keep its state in context.cache[self]",
    }
    failure_count = sum(map(bool, fixes.values())) + sum(not check.passed for check in report.tensors.values())
    result = {"passed": not failure_count, "arch": get_block_letters(config), "widths": sorted(widths)}
    result |= {name: {"passed": not fix, "fix": fix or ""} for name, fix in fixes.items()}
    result["tensors"] = {name: check._asdict() for name, check in report.tensors.items()}
    lines = [
        str(report),
        f"The exponent is that of the width, in one update's effect on the loss, under {config.scheme}. 0 is ideal.",
        "",
        *(f"{name}: " + (f"FAIL. {fix}" if fix else "pass") for name, fix in fixes.items()),
        f"FAIL: {format_count(failure_count, 'check')} failed" if failure_count else "pass: no check failed",
    ]
    return result, "\n".join(lines)
