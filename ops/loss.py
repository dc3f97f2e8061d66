"""The output projection and cross-entropy, fused and chunked, so the full logits never exist.

The loss's gradient with respect to a token's logits is softmax minus one-hot. It overwrites the
logits and is consumed in the forward pass, so the backward pass only scales the result.
`Model.compute_loss` has the definition.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ops import scan
from ops.layout import TILE, check_shapes, has_kernel, upcast_to_float32

IGNORE_INDEX = -100


def get_max_chunk_logits(device: torch.device, dtype: torch.dtype, vocab_size: int) -> int:
    """Large chunks keep the matmuls efficient, and each costs a pass over the weight's gradient."""
    if device.type == "cuda":
        return 2**29
    if dtype == torch.bfloat16:
        return 2**27
    return min(2**27, max(2**21, 512 * vocab_size))  # that pass is free in float32: fit the cache


def linear_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, sample: Sequence[Tensor] = ()) -> Tensor:
    """The mean of cross_entropy(hidden @ weight.T, targets), with the matmuls in hidden's dtype.

    As in F.cross_entropy, a target of -100 is ignored, and any other that is not a row of `weight`
    is an error. With a `sample` from `batches.sample_classes`, each token's Σ exp(logits) is
    estimated as  exp(its target's logit) + Σ over the other sampled classes of exp(logit + bias).
    """
    check_shapes(hidden, hidden.shape[:-1], targets=targets)
    hidden = hidden.flatten(0, -2)
    targets = targets.flatten()
    if not sample:
        return LinearCrossEntropy.apply(hidden, weight, targets, torch.is_grad_enabled(), None, None)

    classes, bias = sample
    is_ignored = targets == IGNORE_INDEX
    rows = F.embedding(torch.cat([classes, targets.masked_fill(is_ignored, 0)]), weight)
    class_rows, target_rows = rows.split([len(classes), len(targets)])
    target_logits = (hidden * target_rows).sum(1).to(hidden.dtype)
    # A target that was not sampled uses the last column, whose bias is -inf.
    columns = torch.searchsorted(classes[:-1], targets.contiguous())
    columns = torch.where(classes[columns] == targets, columns, len(classes) - 1)
    columns = columns.masked_fill(is_ignored, IGNORE_INDEX)
    return LinearCrossEntropy.apply(hidden, class_rows, columns, torch.is_grad_enabled(), bias, target_logits)


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, needs_gradients: bool, bias: Any, target_logits: Any
    ) -> Tensor:
        vocab_size = len(weight)
        is_ignored = targets == IGNORE_INDEX
        target_count = len(targets) - is_ignored.sum()
        targets = targets.masked_fill(is_ignored, 0).long()
        hidden = hidden.masked_fill(is_ignored[:, None], 0)  # it adds nothing to dweight
        weight = pad_vocabulary(weight, hidden.dtype)
        max_logit_count = get_max_chunk_logits(hidden.device, hidden.dtype, len(weight))
        chunk_count = math.ceil(len(hidden) * len(weight) / max_logit_count)
        chunk_size = math.ceil(len(hidden) / chunk_count)
        buffer = hidden.new_empty(chunk_size, len(weight))
        losses = []
        dhidden = torch.empty_like(hidden)
        dweight = None
        for start in range(0, len(hidden), chunk_size):
            rows = slice(start, start + chunk_size)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden[rows])])
            logits[:, vocab_size:] = -torch.inf
            if bias is not None:
                logits[:, :vocab_size].add_(bias).scatter_(1, targets[rows, None], target_logits[rows, None])
            # `logits` then holds their gradient.
            losses.append(cross_entropy_(logits, targets[rows], vocab_size))
            if bias is not None:  # that part of the gradient belongs to `target_logits`
                logits.scatter_(1, targets[rows, None], 0)
            if needs_gradients:
                torch.mm(logits, weight, out=dhidden[rows])
                dweight = accumulate_product(dweight, logits.T, hidden[rows])
        token_losses = torch.cat(losses).masked_fill_(is_ignored, 0)
        if dweight is not None:
            dhidden.masked_fill_(is_ignored[:, None], 0)
            ctx.save_for_backward(dhidden, dweight[:vocab_size], token_losses, target_count)
        return token_losses.sum() / target_count

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple:
        dhidden, dweight, token_losses, target_count = ctx.saved_tensors
        scale = dloss.view(1, 1) / target_count.clamp(min=1)  # 2-D, so it promotes to float32
        dtarget_logits = torch.expm1(-token_losses) * scale[0] if ctx.needs_input_grad[5] else None
        return dhidden * scale, dweight * scale, None, None, None, dtarget_logits


def accumulate_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """total + a @ b, in at least float32. Only CUDA has a bfloat16 matmul with a float32 output."""
    if total is not None and a.element_size() >= 4:
        return total.addmm_(a, b)
    product = torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda and a.dtype == torch.bfloat16 else a @ b
    return product if total is None else upcast_to_float32(total).add_(product)


def pad_vocabulary(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast to `dtype`, and add zero rows up to a multiple of TILE, which the kernels need."""
    if len(weight) % TILE == 0:
        return weight.to(dtype)
    padded = weight.new_empty(len(weight) + -len(weight) % TILE, weight.shape[1], dtype=dtype)
    padded[: len(weight)] = weight
    padded[len(weight) :] = 0
    return padded


def cross_entropy_(logits: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    """Return each token's loss, and overwrite the logits with their gradient."""
    # Unlike indexing, `gather` rejects a negative target.
    target_logits = logits[:, :vocab_size].gather(1, targets[:, None])
    losses = softmax_(logits) - target_logits[:, 0]
    # p - 1, rounded only once.
    logits.scatter_(1, targets[:, None], torch.expm1(-losses)[:, None].to(logits.dtype))
    return losses


def softmax_(logits: Tensor) -> Tensor:
    """In-place softmax. Returns each row's logsumexp."""
    if has_kernel(logits):
        return scan.import_kernels(logits).softmax_(logits)
    logsumexp = upcast_to_float32(logits).logsumexp(1)
    logits.copy_(F.softmax(logits, 1))
    return logsumexp
