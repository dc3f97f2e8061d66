"""Compare a fast implementation with its definition on a small input, once per process, before its first use.

If they differ, the definition was edited or the kernel is miscompiled. The caller then uses the definition.
A kernel is checked on its device and in its dtype. A chunked form in plain torch is checked on the CPU in float64.
"""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ops.layout import upcast_to_float32

LENGTH = 36  # of the test sequences: two whole chunks of the scan, and a partial one
# The largest relative error. Both results are rounded to the kernel's dtype first.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 4e-3}


def run_once(check: Callable[..., bool]) -> Callable[..., bool]:
    """Cache `check` per argument list. torch.compile takes its result as a constant."""
    results: dict[tuple, bool] = {}

    def get_result(*arguments: Any) -> bool:
        key = (torch.is_grad_enabled(), *arguments)
        if key not in results:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                results[key] = check(*arguments)
        return results[key]

    @wraps(check)
    def call_check(*arguments: Any) -> bool:
        if torch.compiler.is_compiling():
            from ops.constant_folding import call_while_tracing

            return call_while_tracing(get_result, *arguments)
        return get_result(*arguments)

    return call_check


def make_input(*shape: int, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> Tensor:
    """Normal samples with 2% of outliers, so that an edit such as a clamp changes the result."""
    values = torch.randn(shape, device="cpu")
    is_outlier = torch.rand(shape, device="cpu") < 0.02
    return torch.where(is_outlier, 8 * values, values).to(device, dtype)


def matches_definition(name: str, kernel: Callable, definition: Callable, inputs: Sequence[Tensor]) -> bool:
    """Whether the outputs agree and, if autograd is enabled, all gradients too. Prints a warning if not."""
    # Replace the caller's saved-tensor hooks: activation checkpointing must not record these tensors.
    no_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with no_hooks, torch.autocast(inputs[0].device.type, enabled=False):
        actual = compute_results(kernel, inputs)
        expected = compute_results(definition, [upcast_to_float32(x) if x.is_floating_point() else x for x in inputs])
    errors = [(upcast_to_float32(a) - b.to(a.dtype)).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]
    error = torch.stack(errors).max().item()
    if error <= TOLERANCES[inputs[0].dtype]:
        return True
    message = f"the {name} kernel differs from its definition (relative error {error:.2g})"
    print(f"{message}: using the definition, which is slower", file=sys.stderr)
    return False


def compute_results(function: Callable, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output and, if autograd is enabled, the gradient of each floating-point input."""
    leaves = [x.detach().requires_grad_(torch.is_grad_enabled() and x.is_floating_point()) for x in inputs]
    y = function(*leaves)
    y = y[0] if isinstance(y, tuple) else y  # a recurrence also returns its final state
    if not torch.is_grad_enabled():
        return [y]
    dy = torch.arange(y.numel(), device=y.device).view(y.shape) % 7 - 2.5  # exact in every dtype
    differentiable = [x for x in leaves if x.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, differentiable, dy.to(y.dtype), materialize_grads=True)]
