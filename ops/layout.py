"""Preparing tensors for a kernel: device and dtype support, shape checks, and padding to whole tiles."""

import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.tiles import CHUNK, TILE

KERNEL_DEVICES = ("cpu", "cuda") if importlib.util.find_spec("triton") else ("cpu",)


def upcast_to_float32(x: Tensor) -> Tensor:
    """float64 is returned unchanged."""
    return x if x.dtype == torch.float64 else x.float()


def has_kernel(first: Tensor, *others: Tensor | None) -> bool:
    dtypes = [torch.float32, torch.bfloat16]
    if first.is_cuda:
        dtypes.append(torch.float16)
    is_supported_device = first.is_meta or first.device.type in KERNEL_DEVICES
    return is_supported_device and all(x is None or x.dtype in dtypes for x in (first, *others))


def import_scan_kernels(x: Tensor) -> Any:
    """The scan and conv kernels for x's device. Imported on use, because Triton is absent on most laptops."""
    if x.is_cuda:
        import scan as triton_kernels

        return triton_kernels
    from ops.cpu import scan as numba_kernels

    return numba_kernels


def check_shapes(reference: Tensor, shape: tuple[int, ...], **tensors: Tensor | None) -> None:
    """Raise unless each tensor has `shape` and is on the device of `reference`. The kernels check no bounds."""
    for name, x in tensors.items():
        if x is not None and (x.shape != shape or x.device != reference.device):
            raise ValueError(f"{name} is {tuple(x.shape)} on {x.device}; expected {tuple(shape)} on {reference.device}")


def pad(x: Tensor, row_multiple: int = CHUNK, column_multiple: int = TILE) -> Tensor:
    """Zero-pad the last two dimensions to multiples of `row_multiple` and `column_multiple`, contiguously."""
    padding = (0, -x.shape[-1] % column_multiple, 0, -x.shape[-2] % row_multiple)
    return (F.pad(x, padding) if any(padding) else x).contiguous()


def unpad(y: Tensor, reference: Tensor) -> Tensor:
    return y if y.shape == reference.shape else y[:, : reference.shape[1], : reference.shape[2]]
