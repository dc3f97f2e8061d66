"""GPUs that a run can be planned for, with the figures of their data sheets."""

import re
from typing import NamedTuple

import torch

from config import UserError

ASSUMED_MFU = 0.35  # model FLOPs utilization. Published hybrids reach 0.3 to 0.4
GPUS_PER_NODE = 8  # assumed in a plan


class GPU(NamedTuple):
    name: str
    memory: float  # usable bytes
    peak_flops: float  # per second, in dense bfloat16
    cuda_name: str  # a pattern for the whole name that CUDA reports, after "NVIDIA "


GPUS = [
    GPU("a100-40gb", 42e9, 312e12, "A100-(SXM4|PCIE)-40GB"),
    GPU("a100", 85e9, 312e12, "A100-SXM4-80GB|A100 80GB PCIe"),
    GPU("h100-pcie", 85e9, 756e12, "H100 PCIe"),
    GPU("h100-nvl", 99e9, 835e12, "H100 NVL"),
    GPU("h100", 85e9, 989e12, "H100 80GB HBM3"),
    GPU("h200-nvl", 150e9, 835e12, "H200 NVL"),
    GPU("h200", 150e9, 989e12, "H200"),
    GPU("b200", 191e9, 2250e12, "B200"),
    GPU("l4", 23e9, 121e12, "L4"),
    GPU("l40s", 47e9, 362e12, "L40S"),
    GPU("rtx-3090", 25e9, 71e12, "GeForce RTX 3090"),
    GPU("rtx-4090", 25e9, 165e12, "GeForce RTX 4090"),
]


def get_gpu(name: str) -> GPU:
    for gpu in GPUS:
        if gpu.name == name.lower():
            return gpu
    raise UserError(f"--gpu {name}: choose from {', '.join(sorted(gpu.name for gpu in GPUS))}")


def identify_gpu() -> GPU | None:
    """The current CUDA device's entry. Another variant of a GPU, or a MIG slice, has another name, and gives None."""
    name = torch.cuda.get_device_name().removeprefix("NVIDIA ")
    return next((gpu for gpu in GPUS if re.fullmatch(gpu.cuda_name, name)), None)
