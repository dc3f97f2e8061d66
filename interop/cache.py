"""Our layers' generation state, stored in a transformers `Cache`.

Our layers take no attention mask, so rows with different padding cannot run in one batch. The rows are therefore
partitioned into groups with equal padding, and each group has its own `Context.cache`.
"""

import copy
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer


class LayerStates(dict):
    """Under a `device_map`, accelerate copies a dict argument, which would discard updates, unless it has `to`."""

    def to(self, *args: Any, **kwargs: Any) -> "LayerStates":
        return self  # each layer's state is already on that layer's device


class Group(NamedTuple):
    rows: list[int]  # indices into the batch, in increasing order
    states: dict  # the `cache` argument of `Model.compute_hidden`


class GroupedCacheLayer(DynamicLayer):
    """The only layer of the `Cache`, which delegates its methods to it. It holds the state of every block."""

    is_croppable = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.groups: list[Group] = []
        self.batch_size = 0
        self.length = 0  # including padding

    def get_seq_length(self) -> int:
        return self.length

    def advance(self, batch_size: int, length: int, mask: Tensor | None) -> None:
        """Count `length` new tokens, and split each group whose rows differ in `mask`, (batch_size, length)."""
        if not self.groups:
            self.groups = [Group(list(range(batch_size)), LayerStates())]
            self.batch_size = batch_size
        if batch_size != self.batch_size:
            raise ValueError(f"the input has batch size {batch_size}, but the cache has {self.batch_size}")
        self.length += length
        if mask is not None:
            self.groups = [part for group in self.groups for part in split_group(group, mask)]

    def batch_select_indices(self, indices: Tensor) -> None:
        """Row i takes the state of row indices[i]."""
        source_rows = torch.arange(self.batch_size)[torch.as_tensor(indices).cpu()].tolist()
        groups = []
        for group in self.groups:
            rows = [row for row, source_row in enumerate(source_rows) if source_row in group.rows]
            if rows:
                state_indices = [group.rows.index(source_rows[row]) for row in rows]
                groups.append(Group(rows, select_rows(group.states, state_indices)))
        self.groups = groups
        self.batch_size = len(source_rows)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))

    def crop(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("a recurrent state cannot be cropped: pass a copy.deepcopy of the earlier cache instead")

    def __deepcopy__(self, memo: dict) -> "GroupedCacheLayer":
        """The keys of `states` are the model's modules, which must not be copied."""
        duplicate = copy.copy(self)
        duplicate.batch_select_indices(torch.arange(self.batch_size))
        return duplicate


def get_cache_layer(cache: Cache) -> GroupedCacheLayer:
    """An empty cache is converted in place, so that the caller can pass the same object again."""
    if cache.layers and isinstance(cache.layers[0], GroupedCacheLayer):
        return cache.layers[0]
    if cache.get_seq_length():
        raise ValueError("the cache holds another model's keys and values: pass an empty DynamicCache")
    layer = GroupedCacheLayer()
    cache.layers = [layer]
    return layer


def split_group(group: Group, mask: Tensor) -> list[Group]:
    indices_by_mask = defaultdict(list)
    for index, row_mask in enumerate(mask[group.rows].tolist()):
        indices_by_mask[tuple(row_mask)].append(index)
    return [
        Group([group.rows[index] for index in indices], select_rows(group.states, indices))
        for indices in indices_by_mask.values()
    ]


def select_rows(state: Any, indices: list[int]) -> Any:
    """A copy of a nested `state`, in which each tensor is indexed along its batch dimension."""
    if isinstance(state, dict):
        return type(state)({key: select_rows(value, indices) for key, value in state.items()})
    if isinstance(state, tuple | list):
        return type(state)(select_rows(value, indices) for value in state)
    return state[indices] if isinstance(state, Tensor) else state
