"""`Model` as a transformers base model: masks, packed sequences, caches and hidden states."""

import copy
from collections import defaultdict
from collections.abc import Callable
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
    def __init__(self, config: Config, vocab_size: int, has_linear_head: bool):
        super().__init__(config, vocab_size)
        self.has_linear_head = has_linear_head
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
        calls_compute_logits: bool = False,
        **unused_kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if not self.has_linear_head and not calls_compute_logits:
            raise ValueError(
                "this model's compute_logits was edited, so its logits are not hidden @ head.weight.T, as TRL's "
                "trainers assume: use transformers.Trainer, or call the whole model with output_hidden_states=True"
            )
        if input_ids is None:
            if inputs_embeds is None or self.value_embedding is not None or self.bigram_embedding is not None:
                raise ValueError("pass input_ids: beside inputs_embeds, the value and bigram embeddings need them too")
            input_ids = inputs_embeds.new_zeros(inputs_embeds.shape[:2], dtype=torch.long)
        if inputs_embeds is not None and inputs_embeds.shape[:2] != input_ids.shape:
            raise ValueError(f"inputs_embeds is {tuple(inputs_embeds.shape)}, and input_ids {tuple(input_ids.shape)}")
        mask = None
        if attention_mask is not None:
            if attention_mask.ndim != 2:
                raise ValueError(f"attention_mask has shape {tuple(attention_mask.shape)}; expected (batch, length)")
            mask = attention_mask[:, -input_ids.shape[1] :].bool()
            mask = None if mask.all() else mask

        is_checkpointing = self.gradient_checkpointing and self.training
        if cache is None and use_cache and not is_checkpointing:
            cache = DynamicCache()
        recompute = is_checkpointing and cache is None  # recomputation would update the cache twice
        if recompute != self.config.recompute:
            self.config = replace(self.config, recompute=recompute)

        def run_tokens(index: Tensor, layer_states: dict | None = None) -> Tensor:
            tokens = input_ids.flatten()[index]
            hidden_states = []
            with ExitStack() as hooks:
                for block in self.blocks if output_hidden_states else ():
                    hooks.enter_context(block.register_forward_pre_hook(lambda _, args: hidden_states.append(args[0])))
                if inputs_embeds is None:
                    hidden_states.append(self.compute_hidden(tokens, layer_states))
                else:
                    hidden_states.append(self.run_blocks(inputs_embeds.flatten(0, 1)[index], tokens, layer_states))
            return torch.stack(hidden_states, 2)

        index = torch.arange(input_ids.numel(), device=input_ids.device).view(input_ids.shape)
        if cache is None:
            states = run_without_cache(run_tokens, index, mask, position_ids).unbind(2)
        else:
            states = run_with_cache(run_tokens, index, mask, get_cache_layer(cache)).unbind(2)
        return BaseModelOutputWithPast(states[-1], cache, states if output_hidden_states else None)


def run_without_cache(run_tokens: Callable, index: Tensor, mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
    """Move each sequence to the start of its own row. By causality, right padding is inert.

    `index` numbers the input's tokens, (b, l). `run_tokens` maps any rows of those numbers to their
    hidden states, (b, l, states, d).
    """
    if mask is None and position_ids is None:
        return run_tokens(index)
    if mask is None:
        mask = torch.ones_like(index, dtype=torch.bool)
    is_first_token = mask.cumsum(1) == 1
    if position_ids is not None:  # in a packed row, each sequence starts at position 0
        is_first_token |= position_ids == 0
    lengths = torch.bincount(is_first_token[mask].cumsum(0) - 1)
    aligned_mask = torch.arange(int(lengths.max()), device=mask.device) < lengths[:, None]

    aligned_states = run_tokens(index.new_zeros(aligned_mask.shape).masked_scatter(aligned_mask, index[mask]))
    states = aligned_states.new_zeros(*mask.shape, *aligned_states.shape[2:])
    states[mask] = aligned_states[aligned_mask]
    return states


def run_with_cache(run_tokens: Callable, index: Tensor, mask: Tensor | None, cache: "GroupedCacheLayer") -> Tensor:
    """Run each group of rows as one batch, without its padding."""
    cache.advance(len(index), index.shape[1], mask)
    if mask is None and len(cache.groups) == 1:
        return run_tokens(index, cache.groups[0].states)

    group_indices = [index[x.rows] if mask is None else index[x.rows][:, mask[x.rows[0]]] for x in cache.groups]
    outputs = [
        (x, run_tokens(x, group.states)) for x, group in zip(group_indices, cache.groups, strict=True) if x.numel()
    ]
    if not outputs:
        raise ValueError("attention_mask masks every new token")
    states = outputs[0][1].new_zeros(index.numel(), *outputs[0][1].shape[2:])
    for group_index, group_states in outputs:
        states[group_index] = group_states
    return states.unflatten(0, index.shape)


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
