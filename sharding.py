"""--fsdp: each rank holds a slice of every weight, gradient and optimizer state, through FSDP2.

A unit's weights are gathered just before it runs, and freed afterwards. The units are the blocks
and the lookup tables. The head and the final norm form the root unit, which stays gathered during a
step. `config.shard_count` consecutive ranks hold one copy of the model, and the copies average
their gradients.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.nn.utils.parametrize import register_parametrization

import parallel
import param
from config import Config, UserError
from model import Model


def initialize_and_shard(model: Model, config: Config) -> None:
    """Draw `param.initialise`'s random numbers, but shard each unit before the next is written.

    Until then a matrix is `torch.empty`, which occupies no memory.
    """
    tables = [x for x in model.children() if isinstance(x, nn.Embedding) and x.weight is not model.head.weight]
    names = {tensor: name for name, tensor in model.named_parameters()}
    if scalar_names := [name for tensor, name in names.items() if tensor.ndim == 0]:
        raise UserError(f"--fsdp cannot shard the scalar {scalar_names[0]}: give it the shape (1,)")
    units = [unit for unit in (*tables, *model.blocks) if list(unit.parameters())]
    unit_by_last_name = {names[list(unit.parameters())[-1]]: unit for unit in units}
    del names  # it would keep every unsharded tensor alive

    mesh = create_mesh(config.device, config.shard_count)
    for name, rule in param.rules(model, config).items():
        param.initialize_tensor(model, name, rule, config)
        if name in unit_by_last_name:
            unit = unit_by_last_name[name]
            fully_shard(unit, mesh=mesh, mp_policy=build_precision_policy(unit, config))
    fully_shard(model, mesh=mesh, mp_policy=build_precision_policy(model, config))
    model.call_with_weights = lambda function: function()  # type: ignore[assignment]
    register_fsdp_forward_method(model, "call_with_weights")


@cache  # for the life of the process, because DTensor's caches keep referring to the first groups
def create_mesh(device: str, shard_count: int) -> DeviceMesh:
    if shard_count == parallel.get_world_size():
        return DeviceMesh.from_group(parallel.tensor_group, device)
    ranks = torch.arange(parallel.get_world_size()).view(-1, shard_count)  # a row for each copy
    backend = dist.get_backend(parallel.tensor_group)
    groups: list = [dist.new_subgroups_by_enumeration(x.tolist(), backend=backend)[0] for x in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, device, ranks, mesh_dim_names=("replicate", "shard"))


def build_precision_policy(unit: nn.Module, config: Config) -> MixedPrecisionPolicy:
    """Gather in bfloat16 the weights that autocast would round. The others stay in float32."""
    if config.dtype != "bfloat16":
        return MixedPrecisionPolicy()
    linear_ids = {id(x.weight) for x in unit.modules() if isinstance(x, nn.Linear)}
    table_ids = {id(x.weight) for x in unit.modules() if isinstance(x, nn.Embedding)}
    matmul_ids = linear_ids - table_ids
    return MixedPrecisionPolicy(
        param_dtype=torch.bfloat16,
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,
        param_dtype_override_fn=lambda tensor: None if id(tensor) in matmul_ids else tensor.dtype,
    )


class Gather(nn.Module):
    def forward(self, x: DTensor) -> Tensor:
        return x.full_tensor()


def link_weights(copy: Model, model: Model) -> None:
    """Make the unsharded `copy` gather a weight of `model`, in float32, whenever it reads one."""
    copy.load_state_dict(model.state_dict(), assign=True)
    for module in list(copy.to(model.config.device).modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            register_parametrization(module, name, Gather(), unsafe=True)


def map_on_owners(function: Callable[[Tensor], Tensor], matrices: list[Any]) -> None:
    """Replace the matrices, which have one shape, by `function` of them, each on one rank."""
    is_sharded = isinstance(matrices[0], DTensor)
    group = matrices[0].device_mesh.get_all_groups()[-1] if is_sharded else parallel.tensor_group
    world_size = group.size()
    rank = group.rank()
    row_count, *other_sizes = matrices[0].shape
    shard_size = -(-row_count // world_size) if is_sharded else row_count
    # Matrix i is in slot i // world_size of rank i % world_size.
    slot_count = -(-len(matrices) // world_size)
    owned_count = len(matrices[rank::world_size])

    local_tensors = [x.to_local() if is_sharded else x for x in matrices]
    # The collectives need equal sizes.
    buffer = local_tensors[0].new_zeros(world_size, slot_count, shard_size, *other_sizes)
    slots = [buffer[index % world_size, index // world_size, : len(x)] for index, x in enumerate(local_tensors)]
    torch._foreach_copy_(slots, local_tensors)
    if is_sharded:
        received = torch.empty_like(buffer)
        dist.all_to_all_single(received, buffer, group=group)
        owned = received.transpose(0, 1).flatten(1, 2)  # (slot_count, padded rows, …)
    else:
        owned = buffer[rank].clone()
    if owned_count:
        owned[:owned_count, :row_count] = function(owned[:owned_count, :row_count].contiguous())
    if is_sharded:
        shards = owned.unflatten(1, (world_size, shard_size)).transpose(0, 1).contiguous()
        dist.all_to_all_single(buffer, shards, group=group)
    else:
        dist.all_gather(list(buffer), owned, group=group)
    torch._foreach_copy_(local_tensors, slots)
