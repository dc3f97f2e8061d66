"""The measurements that probe.py takes in one run, using the real training step."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import data
import param
import train
from config import Config
from model import Model
from training.distributed import to_device
from training.setup import build_model_and_optimizers, evaluation_mode
from training.source_hash import Source

SOURCE = Source(__file__)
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


def measure_coords(config: Config, corpus: data.Corpus) -> Measurements:
    """Each block's mean |output| on validation text, after `config.steps` steps. Infinite if the run diverged."""
    model, optimizers = build_model_and_optimizers(config)
    for _ in train.run_steps(model, optimizers, config, corpus):
        pass
    magnitudes: list[Tensor] = []
    for block in model.blocks:
        block.register_forward_hook(lambda module, inputs, output: magnitudes.append(output.abs().mean()))
    with evaluation_mode(model):
        model.compute_hidden(to_device(data.get_val_batch(corpus, config)[: config.batch_size, :-1], config.device))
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


def measure_updates(config: Config, corpus: data.Corpus, window: list[int] | None = None) -> Measurements:
    """Each component's metrics, averaged over the steps in `window`. Those ending in _1 are from the first update."""
    model, optimizers = build_model_and_optimizers(config)
    components = group_components(model)
    candidates = [name for name in ("ffn", "out_proj", "attention", "gla") if name in components]
    reference = candidates[0] if candidates else list(components)[-1]
    sqrt_numel = {name: math.sqrt(sum(t.numel() for t in tensors)) for name, tensors in components.items()}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    group_by_tensor = {t: group for group in groups for t in group["params"]}
    previous = {t: t.detach().clone() for t in group_by_tensor}

    history = []
    for _, grad_norm in train.run_steps(model, optimizers, config, corpus):
        # The training step clipped the gradients in place. This factor restores their original scale.
        unclip_factor = (grad_norm / config.clip).clamp(min=1) if config.clip else 1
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
    first_metrics = next((step for step in history if step[reference]["gradient_rms"] > 0), history[0])
    window_history = history[first_step - 1 : last_step]
    results = {}
    for name, initial in first_metrics.items():
        results[name] = {metric: fmean(step[name][metric] for step in window_history) for metric in initial}
        results[name] |= {f"{metric}_1": initial[metric] for metric in ("update_rms", "lr_gradient_rms")}
    return results
