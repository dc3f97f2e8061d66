"""Two checks of a fast implementation against its definition, on a small input, before first use.

1. Was the definition edited? Compared at the kernel's highest precision, with a narrow tolerance.
2. Is the kernel right on this device? Compared in the run's dtype, with a wide tolerance.

If either check fails, a message is printed and the caller uses the definition.
"""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

LENGTH = 36  # of the test sequences: two whole chunks of the scan, and a partial one
# The largest relative error of an output or gradient. A correct kernel's is under a quarter of it.
EDIT_TOLERANCES = {torch.float64: 1e-11, torch.float32: 1e-5}
KERNEL_TOLERANCE = 3e-2
CPU = torch.device("cpu")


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


def make_input(*shape: int) -> Tensor:
    """Normal samples in float64, with 2% of outliers, so that a clamp changes the result."""
    values = torch.randn(shape, dtype=torch.float64, device=CPU)
    is_outlier = torch.rand(shape, device=CPU) < 0.02
    return torch.where(is_outlier, 8 * values, values)


def matches_definition(
    name: str,
    kernel: Callable,
    definition: Callable,
    inputs: Sequence[Tensor],
    device: torch.device = CPU,
    dtype: torch.dtype = torch.float64,
    highest_dtype: torch.dtype = torch.float64,
) -> bool:
    """Whether `kernel` passes both checks. The run has `device` and `dtype`."""
    if device.type == "meta" and highest_dtype != torch.float64:  # a memory plan compiles nothing
        return True
    try:
        compute_results(definition, inputs)
    except Exception as error:
        return report_fallback(f"the definition of {name} was edited (the test input raises {error!r})")

    # A pass on the GPU saves compiling the CPU's kernel. After a failure, the CPU decides.
    tolerance = EDIT_TOLERANCES[highest_dtype]
    first_device = device if highest_dtype == torch.float32 else CPU
    error_size = measure_error(kernel, definition, inputs, first_device, highest_dtype)
    if not error_size <= tolerance and first_device != CPU:
        error_size = measure_error(kernel, definition, inputs, CPU, highest_dtype)
    if not error_size <= tolerance:
        return report_fallback(f"the definition of {name} was edited (its kernel differs by {error_size:.2g})")

    if device.type == "meta" or dtype == torch.float64:
        return True
    error_size = measure_error(kernel, definition, inputs, device, dtype)
    if not error_size <= KERNEL_TOLERANCE:
        return report_fallback(f"the kernel of {name} is wrong on {device} in {dtype} (it differs by {error_size:.2g})")
    return True


def report_fallback(reason: str) -> bool:
    print(f"{reason}: using the definition, which takes more time and memory", file=sys.stderr)
    return False


def measure_error(
    kernel: Callable, definition: Callable, inputs: Sequence[Tensor], device: torch.device, dtype: torch.dtype
) -> float:
    """The kernel's largest relative error, against the definition in float64 on equal inputs."""
    weight_dtype = torch.promote_types(dtype, torch.float32)
    kernel_inputs = [x.to(device, dtype if x.ndim > 2 else weight_dtype) for x in inputs]
    actual = compute_results(kernel, kernel_inputs)
    expected = compute_results(definition, [x.cpu().double() for x in kernel_inputs])
    errors = [(a.cpu() - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def compute_results(function: Callable, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output and, if autograd is enabled, the gradient of each input."""
    leaves = [nn.Parameter(x.detach(), torch.is_grad_enabled()) for x in inputs]
    # Replace the caller's saved-tensor hooks, so that checkpointing does not record these.
    no_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with no_hooks, torch.autocast(leaves[0].device.type, enabled=False):
        y = function(*leaves)
        y = y[0] if isinstance(y, tuple) else y  # a recurrence also returns its final state
        if not torch.is_grad_enabled():
            return [y]
        dy = torch.arange(y.numel(), device=y.device).view(y.shape) % 7 - 2.5  # exact in any dtype
        return [y.detach(), *torch.autograd.grad(y, leaves, dy.to(y.dtype), materialize_grads=True)]
