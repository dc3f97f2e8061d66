"""Data parallelism over torchrun's processes, one per GPU. With one process, these are no-ops."""

import atexit
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from config import Config, UserError

PROCESS_GROUP_TIMEOUT = timedelta(days=1)  # another node may still be tokenizing
tensor_group: Any = None  # for gradients. It keeps torch's timeout, to detect a failed rank


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def get_rank() -> int:
    return int(os.environ.get("RANK", 0))


def get_local_world_size() -> int:
    """The number of ranks on this node, or 1 if the launcher does not report it."""
    # Such as 4(x2).
    slurm_task_count = os.environ.get("SLURM_TASKS_PER_NODE") if get_world_size() > 1 else None
    value = os.environ.get("LOCAL_WORLD_SIZE") or slurm_task_count or "1"
    return int(re.split(r"\D", value)[0])


def get_local_rank() -> int:
    if get_world_size() == 1:
        return 0
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or get_rank())


def set_local_gpu() -> torch.device:
    gpu_count = torch.cuda.device_count()
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > gpu_count:
        raise UserError(f"--nproc-per-node {get_local_world_size()} exceeds this node's {gpu_count} GPUs")
    gpu = torch.device("cuda", get_local_rank() % gpu_count)
    torch.cuda.set_device(gpu)
    return gpu


@contextmanager
def init_process_group(device: str) -> Iterator[None]:
    global tensor_group
    if get_world_size() == 1:
        yield
        return
    gpu = set_local_gpu() if device == "cuda" else None
    if not dist.is_initialized():  # once: a second rendezvous would read the first's addresses
        try:
            dist.init_process_group("gloo", timeout=PROCESS_GROUP_TIMEOUT)
        except RuntimeError as error:
            raise UserError(
                f"the processes cannot connect ({error}). If a node's host name resolves to a loopback address, "
                "set GLOO_SOCKET_IFNAME to its network interface, such as eth0"
            ) from None
    tensor_group = create_tensor_group(gpu)
    atexit.unregister(dist.destroy_process_group)  # it could block on the other ranks
    yield
    tensor_group = None
    atexit.register(dist.destroy_process_group)


@cache  # for the life of the process, because DTensor's caches keep referring to the first group
def create_tensor_group(gpu: torch.device | None) -> Any:
    return dist.new_group(backend="nccl" if gpu else "gloo", device_id=gpu)


def wrap_ddp(model: nn.Module) -> nn.Module:
    if get_world_size() == 1:
        return model
    return DistributedDataParallel(model, process_group=tensor_group, gradient_as_bucket_view=True)


def maybe_no_sync(model: Any, sync: bool) -> AbstractContextManager:
    """FSDP reduces each micro-batch within a model copy: an unreduced gradient is unsharded."""
    if hasattr(model, "set_requires_all_reduce"):  # between the copies
        model.set_requires_all_reduce(sync)
    return model.no_sync() if isinstance(model, DistributedDataParallel) and not sync else nullcontext()


def split_batch(
    rows: Tensor, config: Config, size: int | None = None, batch_size: int | None = None
) -> list[tuple[Tensor, float]]:
    """This rank's micro-batches, each with its fraction of the global batch."""
    batch_size = batch_size or config.batch_size
    size = size or config.micro_batch or batch_size
    micro_batches = [(x, len(x) / batch_size) for x in rows.split(size) if len(x)]
    max_row_count = math.ceil(batch_size / get_world_size())
    if config.fsdp and len(micro_batches) < math.ceil(max_row_count / size):
        micro_batches.append((rows.new_zeros(1, rows.shape[1]), 0.0))  # every rank joins every pass
    return micro_batches


def is_sharded(x: Any) -> bool:
    return hasattr(x, "device_mesh")  # importing DTensor takes half a second


def to_plain_tensor(x: Any) -> Tensor:
    return x.full_tensor() if is_sharded(x) else x


def call_with_weights(model: Any, function: Callable[[], Tensor]) -> Tensor:
    """FSDP gathers the weights only for `forward`. This does so for any `function`."""
    return model.call_with_weights(function) if hasattr(model, "call_with_weights") else function()


def shard_batch(batch: np.ndarray, device: str) -> Tensor:
    """This rank's rows of the global batch."""
    return to_device(batch[get_rank() :: get_world_size()], device)


def to_device(array: np.ndarray, device: str) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device == "cuda" else tensor.to(device)


def all_reduce_sum(x: Tensor) -> Tensor:
    if get_world_size() > 1:
        dist.all_reduce(x, group=tensor_group)
    return x


def all_gather_objects(value: Any) -> list:
    """Every rank's `value`, in rank order."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def broadcast_from_rank0(function: Callable[[], Any]) -> Any:
    """Call `function` on rank 0. Every rank gets its result, UserError or OSError."""
    if get_world_size() == 1:
        return function()
    message: list[Any] = [None]
    if get_rank() == 0:
        try:
            message[0] = function()
        except (UserError, OSError) as error:
            message[0] = error
    dist.broadcast_object_list(message)
    if isinstance(message[0], Exception):
        raise message[0]
    return message[0]


def is_same_on_all_ranks(value: Any) -> bool:
    """False also if a rank does not call this within a minute, as when it is in a collective."""
    if get_world_size() > 1:
        try:
            dist.monitored_barrier(timeout=timedelta(minutes=1))
        except RuntimeError:
            return False
    return all(other == value for other in all_gather_objects(value))
