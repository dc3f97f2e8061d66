"""What probe.py measures in a run, with the real training step, and the exponents."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

import batches
import data
import param
import trainer
from analysis.tables import format_csv
from batches import Corpus
from config import Config
from layers import get_ssm_sizes
from model import Model
from parallel import to_device
from support.directories import read_result
from support.files import write_text
from support.formatting import format_number, format_table
from sweeps import grid
from trainer import evaluation_mode
from training.resolve import resolve_config, start_training

LAYER_COMPONENTS = {
    "Attention": "attention",
    "SwiGLU": "ffn",
    "SquaredReLU": "ffn",
    "MLP": "ffn",
    "GatedDeltaNet": "deltanet",
    "GatedLinearAttention": "gla",
}
SSM_COMPONENTS = {"in_x": "in_proj", "in_z": "in_proj", "out": "out_proj"}
Measurements = dict[str, dict[str, float]]  # block or component → metric → value
HEADINGS = {
    "update_rms_1": "update, step 1",
    "update_rms": "window",
    "lr_gradient_rms_1": "LR × gradient, step 1",
    "lr_gradient_rms": "window",
}
CAPTION = "α is the exponent in N_u of an RMS: 0 is width-invariant. Step 1 is the blocks' first nonzero gradient."


def measure_run(probe: str, window: list[int] | None, config: Config, corpus: Corpus) -> dict:
    config = resolve_config(config)
    corpus = data.read_for_run(corpus, config)
    measures = measure_coords(config, corpus) if probe == "coords" else measure_updates(config, corpus, window)
    return {"status": "done", "measures": measures}


def read_measurements(config: Config) -> Measurements:
    stored = read_result(Path(str(config.out)))["measures"]  # JSON has null for a non-finite value
    return {
        part: {name: math.inf if x is None else float(f"{x:.6g}") for name, x in values.items()}
        for part, values in stored.items()
    }


def measure_coords(config: Config, corpus: Corpus) -> Measurements:
    """Each block's mean |output| on validation text after training. Infinite if it diverged."""
    model, optimizers = start_training(config)
    for _ in trainer.run_steps(model, optimizers, config, corpus):
        pass
    magnitudes: list[Tensor] = []
    for block in model.blocks:
        block.register_forward_hook(lambda module, x, y: magnitudes.append(y.abs().mean()))
    with evaluation_mode(model):
        model.compute_hidden(to_device(batches.get_val_batch(corpus, config)[: config.batch_size, :-1], config.device))
    values = [magnitude.nan_to_num(math.inf, math.inf).item() for magnitude in magnitudes]
    return {f"block {index}": {"activation": value} for index, value in enumerate(values)}


def group_components(model: Model) -> dict[str, list[Tensor]]:
    """The trained tensors of all blocks, grouped by component."""
    components: dict[str, list[Tensor]] = defaultdict(list)
    rules = param.rules(model, model.config)
    for name, tensor in model.named_parameters():
        component = rules[name].role
        if component == "hidden":
            parent_name, _, projection_name = name.removesuffix(".weight").rpartition(".")
            class_name = type(model.get_submodule(parent_name)).__name__
            if class_name.startswith("Mamba"):
                component = SSM_COMPONENTS.get(projection_name, class_name)
            else:
                component = LAYER_COMPONENTS.get(class_name, class_name)
        if tensor.requires_grad:
            components["A_log" if component == "A" else component].append(tensor)
    return components


def compute_total_norm(tensors: Iterable[Any]) -> Tensor:
    # On a CPU, a float32 sum over millions of elements loses precision.
    return torch.stack([(x.double() if x.is_cpu else x).detach().norm() for x in tensors]).norm()


def measure_updates(config: Config, corpus: Corpus, window: list | None = None) -> Measurements:
    """Each component's mean metrics over `window`. Those ending in _1 are of the first update."""
    model, optimizers = start_training(config)
    components = group_components(model)
    candidates = [name for name in ("ffn", "out_proj", "attention", "gla") if name in components]
    reference = candidates[0] if candidates else list(components)[-1]
    sqrt_numel = {name: math.sqrt(sum(t.numel() for t in x)) for name, x in components.items()}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    group_by_tensor = {t: group for group in groups for t in group["params"]}
    previous = {t: t.detach().clone() for t in group_by_tensor}

    history = []
    for training_metrics in trainer.run_steps(model, optimizers, config, corpus):
        # The step clipped the gradients in place. This factor restores their scale.
        unclip_factor = (training_metrics["grad_norm"] / config.clip).clamp(min=1) if config.clip else 1
        update_norms = {name: compute_total_norm(t - previous[t] for t in components[name]) for name in components}
        step_metrics = {}
        for name, tensors in components.items():
            beta = update_norms[name] / update_norms[reference]
            scaled_gradient_norm = compute_total_norm(group_by_tensor[t]["lr"] * t.grad for t in tensors)
            metrics = {
                "rho": update_norms[name] / compute_total_norm(previous[t] for t in tensors),
                "beta": beta,
                "beta_per_element": beta * sqrt_numel[reference] / sqrt_numel[name],
                "update_rms": update_norms[name] / sqrt_numel[name],
                "gradient_rms": unclip_factor * compute_total_norm(t.grad for t in tensors) / sqrt_numel[name],
                "lr_gradient_rms": unclip_factor * scaled_gradient_norm / sqrt_numel[name],
            }
            step_metrics[name] = {metric: value.item() for metric, value in metrics.items()}
        history.append(step_metrics)
        previous = {t: t.detach().clone() for t in group_by_tensor}

    first_step, last_step = window or (config.steps // 4 + 1, config.steps)
    first_metrics = next((x for x in history if x[reference]["gradient_rms"] > 0), history[0])
    window_history = history[first_step - 1 : last_step]
    results = {}
    for name, initial in first_metrics.items():
        results[name] = {key: fmean(step[name][key] for step in window_history) for key in initial}
        results[name] |= {f"{key}_1": initial[key] for key in ("update_rms", "lr_gradient_rms")}
    return results


def fit_exponent(configs: list[Config], values: list[float]) -> float | None:
    """α in value ∝ N_u^α·d^γ·N_x^δ. A collinear regressor is dropped, and α absorbs its effect."""
    if not all(0 < value < math.inf for value in values):
        return None
    N_u, N_x = np.log([get_ssm_sizes(config) for config in configs]).T
    d = np.log([config.width for config in configs])
    columns = [np.ones(len(configs)), N_u]
    for size in d, N_x:
        if np.linalg.matrix_rank(np.column_stack([*columns, size]), 1e-8) > len(columns):
            columns.append(size)
    _, alpha, *_ = np.linalg.lstsq(np.column_stack(columns), np.log(values), rcond=None)[0]
    return float(alpha)


def report_exponents(results: dict[Config, Measurements], varied: list[str], output_directory: Path) -> None:
    """The hybrid study's Table 6: α for each group of runs that differ only in sizes and seeds."""
    names = [name for name in varied if name not in ("width", "seed", "expand", "state_size")]
    groups = defaultdict(list)
    for config, measures in results.items():
        if {"A_log", "B", "C"} <= measures.keys() and config.expand.isdigit():
            groups[grid.format_label(config, names)].append(config)
    rows = []
    table = [["α(N_u)", "", *HEADINGS.values()]]
    for (title, configs), part in itertools.product(groups.items(), ("A_log", "B", "C")):
        alphas = {name: fit_exponent(configs, [results[config][part][name] for config in configs]) for name in HEADINGS}
        rows.append({"group": title, "component": part, **alphas})
        table.append([title, part, *(format_number(alpha, "+.2f") for alpha in alphas.values())])
    if rows:
        write_text(output_directory / "exponents.csv", format_csv(rows))
        print("", *format_table(table), CAPTION, sep="\n")
