"""Linear attention with decay: Mamba-2's SSD, Mamba-3 and gated linear attention (GLA).

    h ← exp(g)·h + k vᵀ        y = qᵀ h

q and k are (batch, length, heads, K), and v is (batch, length, heads, V). The log-decay g ≤ 0 has
one value per head (SSD) or one per key channel (GLA). The chunked form is masked attention within a
chunk and the recurrence between chunks, so its cost is linear in the length. It never divides by a
decay, so strong decay cannot overflow.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.layout import define_operator, upcast_to_float32
from ops.verify import LENGTH, make_input, matches_definition, run_once

CPU_CHUNK_SIZE = 32
GPU_CHUNK_SIZE = 64


def plain_linear_attention(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, h: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The definition, from the state h, (batch, heads, K, V). Returns y and the final state."""
    outputs = []
    for q_t, k_t, v_t, g_t in zip(*(upcast_to_float32(x).unbind(1) for x in (q, k, v, g)), strict=True):
        update = k_t[..., None] * v_t[..., None, :]
        h = update if h is None else torch.addcmul(update, g_t.exp()[..., None], h)
        outputs.append((q_t[..., None] * h).sum(2))
    assert h is not None
    return torch.stack(outputs, 1).to(v.dtype), h


def linear_attention(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    """q and k may have a single head, which is broadcast over v's heads."""
    if verify_chunked_form(g.shape[-1] == 1):
        return chunked_linear_attention(q, k, v, g)
    return plain_linear_attention(q, k, v, g)[0]


@run_once
def verify_chunked_form(has_scalar_decay: bool) -> bool:
    q, k, v = make_input(3, 1, 2 * LENGTH, 2, 8)
    g = -make_input(1, 2 * LENGTH, 2, 1 if has_scalar_decay else 8).square() / 16
    return matches_definition("linear_attention", chunked_linear_attention, plain_linear_attention, (q, k, v, g))


def chunked_linear_attention(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    length = v.shape[1]
    q, k, v, g = split_chunks(q, k, v, upcast_to_float32(g))
    apply_decay = apply_scalar_decay if g.shape[-1] == 1 else apply_channel_decay
    scores, decayed_q, decayed_k, chunk_decays = apply_decay(q, k, g)
    updates = decayed_k.to(v.dtype).mT @ v  # each chunk's contribution to the state
    states = pass_states(upcast_to_float32(updates), chunk_decays.mT, False)
    # A token attends to its own chunk directly, and to earlier chunks through the state.
    y = scores.to(v.dtype) @ v + decayed_q.to(v.dtype) @ states.to(v.dtype)
    return merge_chunks(y, length)


def split_chunks(*tensors: Tensor) -> list[Tensor]:
    """(batch, length, heads, ·) to (batch, chunks, heads, chunk_size, ·), zero-padded."""
    chunk_size = CPU_CHUNK_SIZE if tensors[0].is_cpu else GPU_CHUNK_SIZE
    padding = -tensors[0].shape[1] % chunk_size
    padded = [F.pad(x, (0, 0, 0, 0, 0, padding)) if padding else x for x in tensors]
    return [x.unflatten(1, (-1, chunk_size)).transpose(2, 3) for x in padded]


def merge_chunks(y: Tensor, length: int) -> Tensor:
    return y.transpose(2, 3).flatten(1, 2)[:, :length]


def compute_pairwise_decay(g: Tensor) -> Tensor:
    """[i, j] = exp(g[j+1] + … + g[i]) for j ≤ i. Subtracting cumsums would lose precision."""
    return g.expand(*g.shape[:-1], g.shape[-2]).tril(-1).cumsum(-2).exp()


def apply_scalar_decay(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Per chunk: the scores, q decayed from its start, k to its end, and its total decay."""
    pairwise_decay = compute_pairwise_decay(g)
    cumulative_decay = g.cumsum(-2).exp()
    scores = (q @ k.mT).tril() * pairwise_decay
    return scores, q * cumulative_decay, k * pairwise_decay[..., -1, :, None], cumulative_decay[..., -1:, :]


def apply_channel_decay(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The results of `apply_scalar_decay`, by merging blocks of 1, 2, 4, … steps in pairs.

    With q decayed from its block's start and k to its block's end, one matmul gives the scores
    between a pair's later block and its earlier block. Every j < i is such a case at exactly one
    block size.
    """
    dtype = q.dtype
    position = torch.arange(q.shape[-2], device=q.device)
    scores = torch.where(position[:, None] == position, (q * k).sum(-1, keepdim=True), 0)
    decay = g.exp()  # per block
    q = q * decay
    k = upcast_to_float32(k)
    for level in range(len(position).bit_length() - 1):
        block = position >> level
        scores = torch.where((block[:, None] == block + 1) & (block % 2 == 0), q.to(dtype) @ k.to(dtype).mT, scores)
        earlier, later = decay.unflatten(-2, (-1, 2, 1)).unbind(-3)
        # Merge each pair: the later q takes the earlier block's decay, and vice versa for k.
        one = torch.ones_like(earlier)
        pair_shape = (-1, 2, 2**level)
        q = (q.unflatten(-2, pair_shape) * torch.stack([one, earlier], -3)).flatten(-4, -2)
        k = (k.unflatten(-2, pair_shape) * torch.stack([later, one], -3)).flatten(-4, -2)
        decay = (earlier * later).squeeze(-2)
    return scores, q, k, decay


def run_recurrence(transitions: Tensor, updates: Tensor, is_dense: bool, reverse: bool) -> Tensor:
    """Each chunk's initial state under  S ← transition·S + update,  from zero at either end.

    `updates` is (batch, chunks, heads, K, V). `transitions` is (batch, chunks, heads, K, K) if
    `is_dense`, as in the delta rule, and otherwise holds decays that broadcast to the updates.
    """
    states = updates.new_zeros(updates.shape)
    chunks = range(updates.shape[1])
    with torch.autocast(updates.device.type, enabled=False):
        for chunk, next_chunk in pairwise(reversed(chunks) if reverse else chunks):
            transition = transitions[:, chunk]
            decayed = transition @ states[:, chunk] if is_dense else transition * states[:, chunk]
            torch.add(decayed, updates[:, chunk], out=states[:, next_chunk])
    return states


def allocate_outputs(updates: Tensor, transitions: Tensor, is_dense: bool) -> list[Tensor]:
    return [updates.new_empty(updates.shape), updates.new_empty(updates.shape)]


def run_forward(updates: Tensor, transitions: Tensor, is_dense: bool) -> list[Tensor]:
    states = run_recurrence(transitions, updates, is_dense, reverse=False)
    return [states, states.clone()]  # outputs must not alias, and backward needs the second


def run_backward(updates: Tensor, transitions: Tensor, is_dense: bool, states: Tensor, dstates: Tensor) -> list[Tensor]:
    """The gradient follows the transposed recurrence, from the last chunk to the first."""
    dupdates = run_recurrence(transitions.mT if is_dense else transitions, dstates, is_dense, reverse=True)
    dtransitions = dupdates @ states.mT if is_dense else (dupdates * states).sum_to_size(transitions.shape)
    return [dupdates, dtransitions.contiguous()]


# As an operator, its loop is not unrolled by torch.compile.
pass_states = define_operator("state_passing", run_forward, run_backward, allocate_outputs)
