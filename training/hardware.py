"""What suits this machine: the device, the precision, the micro-batch and compilation."""

import ctypes
import math
import os
import platform
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from config import AUTO, Config, UserError
from model import get_block_letters
from ops import layout
from ops.loss import get_max_chunk_logits
from training import distributed, resources, threads
from training.setup import build_meta_model, count_parameters, count_run_flops

GiB = 2**30
CPU_PASS_BYTES = 2 * GiB  # of activations: a CPU gains nothing from larger passes
HAVE_CPU_KERNELS = set("TMHNFADP")  # the blocks that torch.compile does not speed up on a CPU
CHOICES = ("dtype", "micro_batch", "compile", "threads")  # made once, stored, and kept on resume


def select_device(name: str) -> Any:
    """An Apple GPU is never chosen: it has no kernels here, and the CPU beside it has."""
    if name == "cpu" or (name == "mps" and torch.backends.mps.is_available() and distributed.get_world_size() == 1):
        return name
    if name != "mps":
        if problem := find_gpu_error():
            raise UserError(f"torch cannot use this machine's GPU ({problem}): mend that, or pass --device cpu")
        if torch.cuda.is_available():
            return "cuda"
    if name == "auto":
        return "cpu"
    raise UserError(f"--device {name}: this machine, or this build of torch, has none")


@cache  # torch gives its warning only the first time
def find_gpu_error() -> str | None:
    """Why a GPU that is there cannot be used. Training on the CPU instead would waste the user's day."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if available:
        missing = "cuda" in layout.KERNEL_DEVICES and resources.find_missing_build_tool("cuda")
        return f"Triton needs {missing} to build its kernels" if missing else None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return None
    if caught:
        return str(caught[0].message).split(" (Triggered")[0]
    if report := resources.query_nvidia_smi():
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        return f"nvidia-smi says {report!r}, and torch {torch.__version__} is built {build}"
    return None


def select_dtype(device: str) -> Any:
    """bfloat16 only where the hardware multiplies it natively: emulated, it is slower than float32."""
    if device == "cuda":
        native = torch.cuda.get_device_capability()[0] >= 8
    else:
        native = device == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"


def choose_device(config: Config) -> Config:
    """The device and the precision: all that using a model needs."""
    device = select_device(config.device)
    dtype = select_dtype(device) if config.dtype == "auto" else config.dtype
    return replace(config, device=device, dtype=dtype)


def describe_hardware(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} {device}"
    return name if distributed.get_world_size() == 1 else f"{distributed.get_world_size()} × {name}"


def estimate_memory(config: Config) -> tuple[int, int]:
    """Bytes for the weights, gradients, optimizer and logits; and, generously, bytes per sequence in a pass."""
    model = build_meta_model(config)
    size = 2 if config.dtype == "bfloat16" else 4
    logits = min(get_max_chunk_logits(torch.device(config.device)), config.tokens_per_step * len(model.head.weight))
    fixed = 18 * count_parameters(model) + size * logits

    per_block = []  # for each token: a few copies of each matrix's inputs and outputs, and the scan's saved states
    for block in model.blocks:
        matrices = {name: tensor for name, tensor in block.named_parameters() if tensor.ndim == 2}
        needs = [t.numel() // 4 if name.endswith("A_log") else 3 * size * sum(t.shape) for name, t in matrices.items()]
        per_block.append(sum(needs))
    kept = 4 * config.width * config.depth if config.recompute else sum(per_block)
    return fixed, (max(per_block) + kept) * config.seq_len


def get_device_memory(device: str) -> int:
    if device == "cuda":
        return torch.cuda.get_device_properties().total_memory
    return resources.get_memory_limit() // distributed.get_local_world_size()


def select_micro_batch(config: Config) -> int:
    """Split this process's sequences into equal passes that fit. Refuses a run that cannot fit at all."""
    if config.batch_size < distributed.get_world_size():
        raise UserError(
            f"--batch-size {config.batch_size} leaves some of the {distributed.get_world_size()} processes without a sequence"  # noqa: E501
        )
    fixed, per_sequence = estimate_memory(config)
    memory = get_device_memory(config.device)
    if fixed + per_sequence // 2 > memory:
        advice = "lower --width or --depth" if fixed > memory else "try --recompute, or lower --seq-len"
        raise UserError(
            f"this model needs about {(fixed + per_sequence) / GiB:,.1f} GiB, "
            f"and the {config.device} has {memory / GiB:.1f}: {advice}"
        )
    room = int(0.7 * (memory - fixed)) if config.device == "cuda" else min(CPU_PASS_BYTES, (memory - fixed) // 2)
    rows = math.ceil(config.batch_size / distributed.get_world_size())
    passes = math.ceil(rows / max(1, room // per_sequence))
    return min(rows, config.micro_batch or math.ceil(rows / passes))


def check_fits(config: Config) -> str:
    """Refuse a run that is too large for this machine. Returns the device."""
    config = choose_device(config)
    select_micro_batch(config)
    return config.device


def with_dtype(config: Config, dtype: str) -> Config:
    """A precision that was chosen earlier takes the place of `auto`."""
    return replace(config, dtype=dtype) if config.dtype == "auto" else config  # type: ignore[arg-type]


def find_missing_compile_dependency(device: str) -> str | None:
    if device == "cuda" and "cuda" not in layout.KERNEL_DEVICES:
        return "Triton"
    return None if device == "mps" else resources.find_missing_build_tool(device)


def choose(config: Config, record: dict | None = None) -> Config:
    """Settle whatever was left automatic. A run that resumes keeps the choices in its `record`."""
    device = select_device(config.device)
    missing = find_missing_compile_dependency(device)
    if config.compile and missing:
        raise UserError(f"--compile needs {missing}")
    if config.cuda_graph and (device != "cuda" or distributed.get_world_size() > 1):
        raise UserError("--cuda-graph needs a run on exactly one GPU")

    if record:
        kept = CHOICES if record["hardware"] == describe_hardware(device) else ("dtype",)
        config = replace(config, **{name: record[name] for name in kept if getattr(config, name) in (AUTO, "auto")})
    config = choose_device(config)
    if device == "cuda":
        repays = config.steps >= 1000 or count_run_flops(config) > 5e16
    else:
        repays = (
            device == "cpu"
            and count_run_flops(config) > 2e14
            and bool(set(get_block_letters(config)) - HAVE_CPU_KERNELS)
        )
    wanted = repays if config.compile is AUTO else config.compile
    return replace(config, micro_batch=select_micro_batch(config), compile=wanted and not missing)


def prepare(config: Config) -> None:
    """Set this process up for a config that has been through `choose_device`."""
    if config.threads:
        torch.set_num_threads(config.threads)
    else:
        threads.follow_load(at_once=True)
    if config.device == "cpu" and platform.libc_ver()[0] == "glibc":
        # glibc hands large blocks back to the system, and every step then faults the same pages in again.
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, GiB)


def uncompiled(config: Config) -> AbstractContextManager:
    return torch.compiler.set_stance("force_eager") if config.compile else nullcontext()
