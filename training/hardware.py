"""The machine: its device, dtype and threads, a job's CPU and memory limits, and known GPUs."""

import ctypes
import math
import os
import platform
import re
import shutil
import subprocess
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

import parallel
from config import UserError
from ops import layout

TORCH_THREAD_COUNT = torch.get_num_threads()  # torch's default, which follows OMP_NUM_THREADS
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
ASSUMED_MFU = 0.35  # model FLOPs utilization. Published hybrids reach 0.3 to 0.4
GPUS_PER_NODE = 8  # assumed in a plan


def select_device(name: str) -> Any:
    """`auto` never selects mps: it has no kernels, so the same machine's CPU is faster."""
    if name == "cpu" or (name == "mps" and torch.backends.mps.is_available() and parallel.get_world_size() == 1):
        return name
    if name != "mps":
        if error := find_gpu_error():
            raise UserError(f"torch cannot use this machine's GPU ({error}): fix the setup, or pass --device cpu")
        if torch.cuda.is_available():
            return "cuda"
    if name == "auto":
        return "cpu"
    raise UserError(f"--device {name} is not available on this machine or in this build of torch")


@cache  # torch emits its warning only on the first call
def find_gpu_error() -> str | None:
    """Why an installed GPU is unusable, or None. It prevents a silent fallback to the CPU."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if is_available:
        dependency = "cuda" in layout.KERNEL_DEVICES and find_missing_compile_dependency("cuda")
        return f"Triton needs {dependency} to build its kernels" if dependency else None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if caught_warnings:
        return str(caught_warnings[0].message).split(" (Triggered")[0]
    if smi_output := query_nvidia_smi():
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        return f"nvidia-smi reports {smi_output!r}, and torch {torch.__version__} is built {build}"
    return None


def query_nvidia_smi() -> str | None:
    """The first line of `nvidia-smi -L`, if it lists a GPU or reports a driver mismatch."""
    if not shutil.which("nvidia-smi"):
        return None
    output = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.strip()
    return output.splitlines()[0].split(" (UUID")[0] if output.startswith("GPU") or "mismatch" in output else None


def find_missing_compile_dependency(device: str) -> str | None:
    """The dependency that Triton or torch.compile lacks to build code for `device`, or None."""
    if device == "mps":
        return None
    if device not in layout.KERNEL_DEVICES:
        return "Triton"
    variable, compilers = ("CC", ("gcc", "clang")) if device == "cuda" else ("CXX", ("g++",))
    if not any(map(shutil.which, [os.environ[variable]] if variable in os.environ else compilers)):
        return f"a compiler ({compilers[0]})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h (the package python3-dev)"
    return None


def select_dtype(device: str) -> Any:
    """bfloat16 only with hardware support: emulated, it is slower than float32."""
    if device == "cuda":
        is_native = torch.cuda.get_device_capability()[0] >= 8
    else:
        is_native = device == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return "bfloat16" if is_native else "float32"


def describe_hardware(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} {device}"
    return name if parallel.get_world_size() == 1 else f"{parallel.get_world_size()} × {name}"


def select_thread_count() -> int:
    return min(TORCH_THREAD_COUNT, get_cpu_limit())


@contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def tune_allocator() -> None:
    """Stop glibc from returning large blocks to the system: every step would fault them in again.

    With several ranks, memory matters more, so large blocks are always returned.
    This affects the whole process, so only commands and workers call it.
    """
    if platform.libc_ver()[0] == "glibc":
        M_TRIM_THRESHOLD = -1
        M_MMAP_THRESHOLD = -3
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30 if parallel.get_world_size() == 1 else 2**20)


def get_cpu_limit() -> int:
    """The physical cores available to this rank. Hyperthreads do not speed up matmuls."""
    host_core_count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host_core_count
    slurm_cpu_count = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or affinity_count
    rank_count = parallel.get_local_world_size()
    # Under srun each rank is a task with its own CPUs. Under torchrun the ranks share one task.
    is_task_per_rank = "SLURM_CPUS_PER_TASK" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ
    ranks_per_task = 1 if is_task_per_rank else rank_count
    limits = [host_core_count / rank_count, min(affinity_count, int(slurm_cpu_count)) / ranks_per_task]
    for directory in iterate_cgroup_directories("cpu"):
        # The quota and the period, in microseconds: one file in cgroup v2, and two in v1.
        values = read_fields(*(directory / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")))
        if len(values) == 2 and values[0].isdigit():
            limits.append(int(values[0]) / int(values[1]) / ranks_per_task)
    return max(1, math.floor(min(limits)))


def get_memory_limit() -> int:
    """The bytes available to this rank."""
    limits = [psutil.virtual_memory().total]
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        limits.append(megabytes * 2**20)
    if megabytes := int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0)):
        limits.append(megabytes * 2**20)
    for directory in iterate_cgroup_directories("memory"):
        values = read_fields(directory / "memory.max", directory / "memory.limit_in_bytes")
        limits += [int(value) for value in values if value.isdigit()]
    return min(limits) // parallel.get_local_world_size()


def iterate_cgroup_directories(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, any of which may set a limit."""
    for line in read_fields(CGROUP_MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers == "" or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / ancestor for ancestor in (path, *path.parents))


def read_fields(*paths: Path) -> list[str]:
    fields = []
    for path in paths:
        with suppress(OSError):
            fields += path.read_text().split()
    return fields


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
    """The current CUDA device's entry. None for another variant of a GPU, or a MIG slice."""
    name = torch.cuda.get_device_name().removeprefix("NVIDIA ")
    return next((gpu for gpu in GPUS if re.fullmatch(gpu.cuda_name, name)), None)
