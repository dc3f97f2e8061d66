"""From tensors to a kernel: supported devices and dtypes, shape checks, padding, and autograd."""

import importlib.util
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The kernels' tile sizes. Inputs are padded to multiples of them.
CHUNK = 16  # time steps that the scan holds in registers
TILE = 64  # channels per program
TAPS = 4  # the causal conv's kernel size

KERNEL_DEVICES = [device for device, name in [("cpu", "numba"), ("cuda", "triton")] if importlib.util.find_spec(name)]
# A process may also load an export's copy of this file, whose operators need other names.
NAMESPACE = "nanohybrid" + re.sub(r"\W", "_", __name__.removesuffix("ops.layout"))
Kernel = Callable[..., list[Tensor]]


def upcast_to_float32(x: Tensor) -> Tensor:
    """float64 is returned unchanged."""
    return x if x.dtype == torch.float64 else x.float()


def has_kernel(first: Tensor, *others: Tensor | None) -> bool:
    dtypes = [torch.float32, torch.bfloat16]
    if first.is_cuda:
        dtypes.append(torch.float16)
    is_supported_device = first.is_meta or first.device.type in KERNEL_DEVICES
    return is_supported_device and all(x is None or x.dtype in dtypes for x in (first, *others))


def check_shapes(reference: Tensor, shape: tuple[int, ...], **tensors: Tensor | None) -> None:
    """Raise unless each tensor has `shape` and `reference`'s device: kernels check no bounds."""
    for name, x in tensors.items():
        if x is not None and (x.shape != shape or x.device != reference.device):
            raise ValueError(f"{name} is {tuple(x.shape)} on {x.device}; expected {tuple(shape)} on {reference.device}")


def pad(x: Tensor, row_multiple: int = CHUNK, column_multiple: int = TILE) -> Tensor:
    """Zero-pad the last two dimensions to these multiples, contiguously."""
    padding = (0, -x.shape[-1] % column_multiple, 0, -x.shape[-2] % row_multiple)
    return (F.pad(x, padding) if any(padding) else x).contiguous()


def unpad(y: Tensor, reference: Tensor) -> Tensor:
    return y if y.shape == reference.shape else y[:, : reference.shape[1], : reference.shape[2]]


def empty_like_each(first: Tensor, *others: Tensor | None) -> list[Tensor]:
    """An uninitialized, contiguous tensor of each argument's shape."""
    return [first.new_empty(0) if x is None else x.new_empty(x.shape) for x in (first, *others)]


def is_optional_tensor(x: Any) -> bool:
    return x is None or isinstance(x, Tensor)


def define_operator(
    name: str, forward: Kernel, backward: Kernel, allocate_outputs: Kernel | None = None
) -> Callable[..., Tensor]:
    """Combine two kernels into a function that supports autograd and torch.compile.

    Its inputs are tensors, followed by any scalars.

    forward(*inputs)                    returns [y, *residuals], the backward pass's inputs
    backward(*inputs, *residuals, dy)   returns a gradient for each tensor input
    allocate_outputs(*inputs)           returns empty outputs; by default, like the first input
    """

    def save_context(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
        ctx.scalars = [x for x in inputs if not is_optional_tensor(x)]
        ctx.tensor_count = len(inputs) - len(ctx.scalars)
        ctx.save_for_backward(*inputs[: ctx.tensor_count], *output[1:])

    def compute_gradients(kernel: Kernel, ctx: Any, dy: Tensor) -> tuple:
        saved = ctx.saved_tensors
        tensors = saved[: ctx.tensor_count]
        residuals = saved[ctx.tensor_count :]
        gradients = kernel(*tensors, *ctx.scalars, *residuals, dy.contiguous())
        tensor_gradients = [None if x is None else dx for x, dx in zip(tensors, gradients, strict=True)]
        return *tensor_gradients, *(None for _ in ctx.scalars)

    # torch.compile cannot trace a kernel, so it gets an operator and the results' shapes.
    def fake_forward(*inputs: Any) -> list[Tensor]:
        return allocate_outputs(*inputs) if allocate_outputs else empty_like_each(inputs[0])

    def fake_backward(*arguments: Any) -> list[Tensor]:
        return empty_like_each(*filter(is_optional_tensor, arguments[: forward.__code__.co_argcount]))

    backward_op = torch.library.custom_op(f"{NAMESPACE}::{name}_backward", backward, mutates_args=())
    backward_op.register_fake(fake_backward)
    forward_op = torch.library.custom_op(f"{NAMESPACE}::{name}", forward, mutates_args=())
    forward_op.register_fake(fake_forward)
    forward_op.register_autograd(
        lambda ctx, dys: compute_gradients(backward_op, ctx, dys[0]), setup_context=save_context
    )

    # Eager mode calls the kernels directly: dispatching takes longer than a small scan.
    class EagerFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Tensor:
            output = forward(*inputs)
            save_context(ctx, inputs, output)
            return output[0]

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> tuple:
            return compute_gradients(backward, ctx, dy)

    def call_operator(*inputs: Any) -> Tensor:
        if torch.compiler.is_compiling() or inputs[0].is_meta:
            return forward_op(*inputs)[0]
        return EagerFunction.apply(*inputs)

    return call_operator
