"""`Model` as a transformers base model: masks, packed sequences, caches and hidden states."""

import copy
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

from config import Config
from extra_layers.moe import MoE
from model import Model


class Backbone(Model):
    """`run_*` take ids (b, l) or embeddings (b, l, d), and return (b, l, state_count, d).

    `state_count` is 1 for the last hidden state alone, or depth + 1 to include each block's input.
    """

    def __init__(self, config: Config, vocab_size: int):
        super().__init__(config, vocab_size)
        self.gradient_checkpointing = False  # transformers sets this
        # from_pretrained leaves a non-persistent buffer uninitialized, so make all persistent.
        for module in self.modules():
            if isinstance(module, MoE):  # only `context.add_loss` trains it, so here it is fixed
                bias = module.bias.detach()
                del module.bias
                module.register_buffer("bias", bias)
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer)

    def autocast(self) -> Any:
        """The weights' dtype and the caller's autocast set the precision, as in transformers."""
        return nullcontext()

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **unused_kwargs: Any,
    ) -> BaseModelOutputWithPast:
        inputs = input_ids if inputs_embeds is None else inputs_embeds
        if inputs is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        mask = None
        if attention_mask is not None:
            if attention_mask.ndim != 2:
                raise ValueError(f"attention_mask has shape {tuple(attention_mask.shape)}; expected (batch, length)")
            mask = attention_mask[:, -inputs.shape[1] :].bool()
            mask = None if mask.all() else mask

        is_checkpointing = self.gradient_checkpointing and self.training
        if cache is None and use_cache and not is_checkpointing:
            cache = DynamicCache()
        recompute = is_checkpointing and cache is None  # recomputation would update the cache twice
        if recompute != self.config.recompute:
            self.config = replace(self.config, recompute=recompute)

        state_count = len(self.blocks) + 1 if output_hidden_states else 1
        if cache is None:
            states = self.run_without_cache(inputs, state_count, mask, position_ids).unbind(2)
        else:
            states = self.run_with_cache(inputs, state_count, mask, get_cache_layer(cache)).unbind(2)
        return BaseModelOutputWithPast(states[-1], cache, states if output_hidden_states else None)

    def run_without_cache(
        self, inputs: Tensor, state_count: int, mask: Tensor | None, position_ids: Tensor | None
    ) -> Tensor:
        """Move each sequence to the start of its own row. By causality, right padding is inert."""
        if mask is None and position_ids is None:
            return self.run_batch(inputs, state_count)
        if mask is None:
            mask = inputs.new_ones(inputs.shape[:2], dtype=torch.bool)
        is_first_token = mask.cumsum(1) == 1
        if position_ids is not None:  # in a packed row, each sequence starts at position 0
            is_first_token |= position_ids == 0
        lengths = torch.bincount(is_first_token[mask].cumsum(0) - 1)
        aligned_mask = torch.arange(int(lengths.max()), device=mask.device) < lengths[:, None]

        aligned_inputs = inputs.new_zeros(*aligned_mask.shape, *inputs.shape[2:])
        aligned_inputs[aligned_mask] = inputs[mask]
        aligned_states = self.run_batch(aligned_inputs, state_count)
        states = aligned_states.new_zeros(*mask.shape, *aligned_states.shape[2:])
        states[mask] = aligned_states[aligned_mask]
        return states

    def run_with_cache(
        self, inputs: Tensor, state_count: int, mask: Tensor | None, cache: "GroupedCacheLayer"
    ) -> Tensor:
        """Run each group of rows as one batch, without its padding."""
        batch_size, length = inputs.shape[:2]
        cache.advance(batch_size, length, mask)
        if mask is None and len(cache.groups) == 1:
            return self.run_batch(inputs, state_count, cache.groups[0].states)

        states = next(self.parameters()).new_zeros(batch_size, length, state_count, self.config.width)
        for group in cache.groups:
            columns = torch.arange(length, device=inputs.device)
            if mask is not None:
                columns = columns[mask[group.rows[0]]]
            if len(columns):
                index = torch.tensor(group.rows, device=inputs.device)[:, None], columns
                states[index] = self.run_batch(inputs[index], state_count, group.states).to(states.dtype)
        return states

    def run_on_embeddings(self, embeddings: Tensor, cache: dict | None) -> Tensor:
        """The value and bigram embeddings need ids, so each embedding gets the nearest token's."""
        tokens = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.long)
        if self.value_embedding is not None or self.bigram_embedding is not None:
            with torch.no_grad(), torch.autocast(embeddings.device.type, enabled=False):
                table = self.embedding.weight.float()
                chunks = embeddings.float().flatten(0, 1).split(256)
                tokens = torch.cat([torch.cdist(chunk, table).argmin(1) for chunk in chunks]).view_as(tokens)
        return self.run_blocks(embeddings, tokens, cache)

    def run_batch(self, inputs: Tensor, state_count: int, cache: dict | None = None) -> Tensor:
        run_model = self.run_on_embeddings if inputs.is_floating_point() else self.compute_hidden
        if state_count == 1:
            return run_model(inputs, cache)[:, :, None]
        block_inputs = []
        with ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_pre_hook(lambda _, args: block_inputs.append(args[0])))
            last_hidden_state = run_model(inputs, cache)
        return torch.stack([*block_inputs, last_hidden_state], 2)


class LayerStates(dict):
    """Under a `device_map`, accelerate copies a dict, losing its updates, unless it has `to`."""

    def to(self, *args: Any, **kwargs: Any) -> "LayerStates":
        return self  # each layer's state is already on that layer's device


class RowGroup(NamedTuple):
    rows: list[int]  # indices into the batch, in increasing order
    states: dict  # the `cache` argument of `Model.compute_hidden`


class GroupedCacheLayer(DynamicLayer):
    """The only layer of the `Cache`, which delegates to it. It holds the state of every block.

    Our layers take no attention mask, so rows with different padding cannot run in one batch. They
    are partitioned into groups with equal padding, and each group has its own `Context.cache`.
    """

    is_croppable = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.groups: list[RowGroup] = []
        self.batch_size = 0
        self.length = 0  # including padding

    def get_seq_length(self) -> int:
        return self.length

    def advance(self, batch_size: int, length: int, mask: Tensor | None) -> None:
        """Count `length` new tokens, and split each group whose rows differ in `mask`, (b, l)."""
        if not self.groups:
            self.groups = [RowGroup(list(range(batch_size)), LayerStates())]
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
                groups.append(RowGroup(rows, select_rows(group.states, state_indices)))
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
        raise ValueError("the cache holds another model's state: pass an empty DynamicCache")
    layer = GroupedCacheLayer()
    cache.layers = [layer]
    return layer


def split_group(group: RowGroup, mask: Tensor) -> list[RowGroup]:
    indices_by_mask = defaultdict(list)
    for index, row_mask in enumerate(mask[group.rows].tolist()):
        indices_by_mask[tuple(row_mask)].append(index)
    return [
        RowGroup([group.rows[index] for index in indices], select_rows(group.states, indices))
        for indices in indices_by_mask.values()
    ]


def select_rows(state: Any, indices: list[int]) -> Any:
    """A copy of a nested `state`, in which each tensor is indexed along its batch dimension."""
    if isinstance(state, dict):
        return type(state)({key: select_rows(value, indices) for key, value in state.items()})
    if isinstance(state, tuple | list):
        return type(state)(select_rows(value, indices) for value in state)
    return state[indices] if isinstance(state, Tensor) else state
