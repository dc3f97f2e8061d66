"""--fsdp: each rank holds a slice of every weight, gradient and optimizer state, through torch's FSDP2.

A unit's weights are gathered just before it runs, and freed afterwards. The units are the blocks and the lookup
tables. The head and the final norm form the root unit, which stays gathered during a step.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

import param
from config import Config, UserError
from model import Model
from training import distributed


def initialize_and_shard(model: Model, config: Config) -> None:
    """Draw the random numbers that `param.initialise` draws, but shard each unit before the next one is written to.

    Until then a matrix is `torch.empty`, which occupies no memory.
    """
    mesh = DeviceMesh.from_group(distributed.tensor_group, config.device)
    tables = [x for x in model.children() if isinstance(x, nn.Embedding) and x.weight is not model.head.weight]
    names = {tensor: name for name, tensor in model.named_parameters()}
    if scalar_names := [name for tensor, name in names.items() if tensor.ndim == 0]:
        raise UserError(f"--fsdp cannot shard the scalar {scalar_names[0]}: give it the shape (1,)")
    units = [unit for unit in (*tables, *model.blocks) if list(unit.parameters())]
    unit_by_last_name = {names[list(unit.parameters())[-1]]: unit for unit in units}
    del names  # it would keep every unsharded tensor alive

    for name, rule in param.rules(model, config).items():
        param.initialize_tensor(model, name, rule, config)
        if name in unit_by_last_name:
            fully_shard(unit_by_last_name[name], mesh=mesh)
    fully_shard(model, mesh=mesh)
    model.call_with_weights = lambda function: function()  # type: ignore[assignment]
    register_fsdp_forward_method(model, "call_with_weights")


def shard_like(tensor: Tensor, reference: Any) -> Tensor:
    """A copy of the unsharded `tensor`, of which this rank keeps the slice that it has of `reference`."""
    if tensor.shape != reference.shape:
        return tensor.to(reference.device, copy=True)
    return distribute_tensor(tensor, reference.device_mesh, reference.placements, src_data_rank=None).clone()


def map_on_owners(function: Callable[[Tensor], Tensor], matrices: list[Any]) -> None:
    """Replace the matrices, which have one shape, by `function` of them. Each is processed by one rank, its owner."""
    world_size = distributed.get_world_size()
    rank = distributed.get_rank()
    is_sharded = isinstance(matrices[0], DTensor)
    row_count, *other_sizes = matrices[0].shape
    shard_size = -(-row_count // world_size) if is_sharded else row_count
    slot_count = -(-len(matrices) // world_size)  # per rank: matrix i is in slot i // world_size of rank i % world_size
    owned_count = len(matrices[rank::world_size])

    local_tensors = [x.to_local() if is_sharded else x for x in matrices]
    buffer = local_tensors[0].new_zeros(
        world_size, slot_count, shard_size, *other_sizes
    )  # the collectives need equal sizes
    slots = [buffer[index % world_size, index // world_size, : len(x)] for index, x in enumerate(local_tensors)]
    torch._foreach_copy_(slots, local_tensors)
    if is_sharded:
        received = torch.empty_like(buffer)
        dist.all_to_all_single(received, buffer, group=distributed.tensor_group)
        owned = received.transpose(0, 1).flatten(1, 2)  # (slot_count, padded rows, …)
    else:
        owned = buffer[rank].clone()
    if owned_count:
        owned[:owned_count, :row_count] = function(owned[:owned_count, :row_count].contiguous())
    if is_sharded:
        shards = owned.unflatten(1, (world_size, shard_size)).transpose(0, 1).contiguous()
        dist.all_to_all_single(buffer, shards, group=distributed.tensor_group)
    else:
        dist.all_gather(list(buffer), owned, group=distributed.tensor_group)
    torch._foreach_copy_(local_tensors, slots)
