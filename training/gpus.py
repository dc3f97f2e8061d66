"""GPUs that a run can be planned for, with the figures of their data sheets."""

from typing import NamedTuple

import torch

from config import UserError

ASSUMED_MFU = 0.35  # model FLOPs utilization. Published hybrids reach 0.3 to 0.4


class GPU(NamedTuple):
    name: str
    memory: float  # usable bytes
    peak_flops: float  # per second, in dense bfloat16


GPUS = [
    GPU("a100-40gb", 42e9, 312e12),
    GPU("a100", 85e9, 312e12),
    GPU("h100-pcie", 85e9, 756e12),
    GPU("h100-nvl", 99e9, 835e12),
    GPU("h100", 85e9, 989e12),
    GPU("h200", 150e9, 989e12),
    GPU("b200", 191e9, 2250e12),
    GPU("l4", 23e9, 121e12),
    GPU("l40s", 47e9, 362e12),
    GPU("rtx-3090", 25e9, 71e12),
    GPU("rtx-4090", 25e9, 165e12),
]


def get_gpu(name: str) -> GPU:
    for gpu in GPUS:
        if gpu.name == name.lower():
            return gpu
    raise UserError(f"--gpu {name}: choose from {', '.join(sorted(gpu.name for gpu in GPUS))}")


def identify_gpu() -> GPU | None:
    """The current CUDA device's entry, by the words of its name: NVIDIA A100-SXM4-40GB is a100-40gb."""
    words = set(torch.cuda.get_device_name().lower().replace("-", " ").split())
    return next((gpu for gpu in GPUS if words >= set(gpu.name.split("-")) and "laptop" not in words), None)
