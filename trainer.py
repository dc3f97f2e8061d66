"""Training, from a config and an array of tokens. It knows nothing of files, flags or logs.

`build_model_and_optimizers` starts a run, `train_step` is one update, `run_steps` iterates over
the updates, and `compute_val_loss` scores the model. examples/minimal.py calls them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import batches
import parallel
import param
from batches import Corpus
from config import Config, UserError
from layers import Context, Recorder
from model import Model
from ops.layout import upcast_to_float32
from ops.loss import IGNORE_INDEX
from ops.rng import fork_rngs, seed_rngs
from ops.verify import make_input, matches_definition
from optim import Muon, Sophia, make_optimizers, set_lr

MAX_CHUNK_LOGITS = 2**25  # at a time, where they are materialized
MIN_SAMPLED_CLASSES = 4096
GRAPH_WARMUP_STEPS = 2  # compilation and the optimizer's state must exist before the capture
StepMetrics = dict[str, Tensor]  # name → a scalar on the device


def train_step(model: Any, optimizers: list[Optimizer], config: Config, batch: Tensor, *sample: Tensor) -> StepMetrics:
    """One update from this rank's sequences, (b, l + 1). Returns their share of each metric."""
    for optimizer in optimizers:
        optimizer.zero_grad()

    # Forward and backward, accumulating the gradients over micro-batches.
    metrics: StepMetrics = {}
    micro_batches = parallel.split_batch(batch, config)
    for rows, weight in micro_batches:  # `weight` is the rows' fraction of the global batch
        recorder = Recorder()
        with parallel.maybe_no_sync(model, sync=rows is micro_batches[-1][0]):  # one all-reduce
            loss = model(rows[:, :-1], rows[:, 1:], recorder, sample)  # each target is the next token
            objective = (loss + recorder.sum_losses()) * weight
            (objective * parallel.get_world_size()).backward()  # DDP averages; we need the sum
        for name, value in {"loss": loss.detach(), **recorder.summarize()}.items():
            metrics[name] = metrics.get(name, 0) + value * weight

    # Clip the global gradient norm to `config.clip`.
    parameters = [x for optimizer in optimizers for group in optimizer.param_groups for x in group["params"]]
    grad_norm = nn.utils.get_total_norm([x.grad for x in parameters if x.grad is not None])
    if config.clip:
        nn.utils.clip_grads_with_norm_(parameters, config.clip, grad_norm)

    for optimizer in optimizers:
        optimizer.step()
    return metrics | {"grad_norm": parallel.to_plain_tensor(grad_norm)}


def run_steps(
    model: Model, optimizers: list[Optimizer], config: Config, corpus: Corpus, first_step: int = 0
) -> Iterator[StepMetrics]:
    """Yield each `train_step`'s result from `first_step` on. Nothing here waits for the GPU."""
    parallel_model = model if config.fsdp else parallel.wrap_ddp(model)
    run_step: Callable[..., StepMetrics] = partial(train_step, parallel_model, optimizers, config)
    if config.cuda_graph:
        run_step = capture_cuda_graph(run_step)
    class_count = count_sampled_classes(model, config) if model.use_fused_loss else 0
    if class_count:
        class_weights = batches.estimate_class_weights(corpus, config, len(model.head.weight))

    for step in range(first_step, config.steps):
        windows = batches.get_train_batch(corpus, config, step)
        batch = parallel.shard_batch(windows, config.device)
        sample = []
        if class_count:  # from the global batch, so that its split changes no result
            arrays = batches.sample_classes(class_weights, windows, class_count, [config.seed, step, 2])
            sample = [parallel.to_device(x, config.device) for x in arrays]
        set_lr(optimizers, config, step)
        if isinstance(optimizers[0], Sophia) and step % Sophia.HESSIAN_INTERVAL == 0:
            optimizers[0].update_hessian(compute_sampled_label_gradients(model, config, batch, step))
        yield run_step(batch, *sample)


def count_sampled_classes(model: Model, config: Config) -> int:
    """The size of training's sampled softmax, or 0 if it would not halve the head's FLOPs."""
    # A larger sample is more accurate, so let the head cost a quarter of what the blocks cost.
    weights_per_channel = sum(x.numel() for x in model.blocks.parameters()) // config.width
    count = max(MIN_SAMPLED_CLASSES, weights_per_channel // 4, config.tokens_per_step // 4) // 1024 * 1024
    return count if config.sampled_softmax and 2 * count <= len(model.head.weight) else 0


def compute_val_loss(model: Model, config: Config, corpus: Corpus) -> float:
    """The mean loss on the validation tokens."""
    windows = batches.get_val_batch(corpus, config)
    loss = torch.zeros((), device=config.device)
    # No activations are saved, so more sequences fit in a pass.
    micro_batch = max(config.micro_batch or config.batch_size, 2048 // config.seq_len)
    local_windows = parallel.shard_batch(windows, config.device)
    with evaluation_mode(model):  # model.eval() and torch.no_grad(), then model.train() again
        for rows, weight in parallel.split_batch(local_windows, config, micro_batch, len(windows)):
            loss += model(rows[:, :-1], rows[:, 1:]) * weight
    return parallel.all_reduce_sum(loss).item()


def build_model(config: Config, vocab_size: int) -> Model:
    """Seed the generators, and build on the CPU, so that every device gets the same weights."""
    seed_rngs(config.seed, config.device)
    with torch.device("cpu"):
        return Model(config, vocab_size)


def build_model_and_optimizers(config: Config, vocab_size: int) -> tuple[Model, list[Optimizer]]:
    """An initialized model and its optimizers."""
    if config.device == "auto":
        raise UserError("the config needs a device, such as cpu: only train.py resolves auto")
    model = build_model(config, vocab_size)
    model.use_fused_loss = verify_fused_loss(model, config.device)
    if config.fsdp:
        import sharding  # slow to import

        sharding.initialize_and_shard(model, config)
    else:
        param.initialise(model, config)
        model.to(config.device)
    if parallel.get_rank() > 0:  # each rank needs its own dropout masks
        seed_rngs(config.seed + parallel.get_rank() * 2**20, config.device)
    if config.compile:
        configure_compiler()
        for block in model.blocks:  # blocks of one type share their compiled code
            block.compile(dynamic=False)
    optimizers = make_optimizers(model, config)
    if parallel.tensor_group is not None and isinstance(optimizers[-1], Muon):
        import sharding

        optimizers[-1].map_matrices = sharding.map_on_owners  # type: ignore[method-assign]
    return model, optimizers


def verify_fused_loss(model: Model, device: str) -> bool:
    """Whether `Model.compute_loss`'s two branches agree. An edited head or loss does not."""
    head_weight = model.head.weight
    vocab_size = len(head_weight)
    was_training = model.training
    was_fused = model.use_fused_loss
    # The first and last ids include every end-of-text token, which an edit might mask.
    targets = torch.arange(-24, 8).view(2, 16) % vocab_size
    targets[1, -1] = IGNORE_INDEX

    def compute_loss(hidden: Tensor, weight: nn.Parameter, use_fused_loss: bool, sample: tuple = ()) -> Tensor:
        model.head.weight = weight
        model.use_fused_loss = use_fused_loss
        totals = []
        for recorder in Recorder(), None:  # training, and validation
            context = Context(recorder=recorder, sample=sample)
            loss = model.train(bool(recorder)).compute_loss(hidden, targets.to(hidden.device), context)
            extras = recorder.losses + recorder.metrics if recorder else []
            totals.append(loss + sum(1 + value for _, value in extras))  # a value of 0 counts too
        return torch.stack(totals)

    # The real head may be zero, which would hide an edit. In bfloat16 these inputs round to small
    # integers, so the logits are exact.
    with fork_rngs("cpu"):
        seed_rngs(0, "cpu")
        hidden = (2 * make_input(2, 16, 8)).round().clamp(-15, 15) + 1e-6 * make_input(2, 16, 8)
        weight = torch.randint(-2, 3, (vocab_size, 8)).double()
        fused = partial(compute_loss, use_fused_loss=True)
        unfused = partial(compute_loss, use_fused_loss=False)
        dtype = getattr(torch, model.config.dtype)
        is_match = matches_definition("the loss", fused, unfused, (hidden, weight), torch.device(device), dtype)
        if is_match and model.config.sampled_softmax:  # a replaced `compute_loss` may ignore a sample
            inputs = hidden, nn.Parameter(weight)
            is_match = not fused(*inputs).equal(fused(*inputs, sample=(torch.arange(2), torch.zeros(2))))
    model.head.weight = head_weight
    model.use_fused_loss = was_fused
    model.train(was_training)
    return is_match


def configure_compiler() -> None:
    torch._dynamo.config.recompile_limit = 64  # each type and shape of block counts as one
    torch._dynamo.config.optimize_ddp = False  # keep each block one graph under DDP


@contextmanager
def evaluation_mode(model: Model) -> Iterator[None]:
    """Eval mode without gradients. It uses none of training's random numbers or compiled code."""
    was_training = model.training
    eager = torch.compiler.set_stance("force_eager") if model.config.compile else nullcontext()
    model.eval()
    try:
        with torch.no_grad(), fork_rngs(model.head.weight.device.type), eager:
            yield
    finally:
        model.train(was_training)
        if hasattr(model, "reshard"):  # FSDP frees the root unit's weights only in a backward pass
            model.reshard()  # type: ignore[operator]


def compute_sampled_label_gradients(model: Model, config: Config, batch: Tensor, step: int) -> dict[Tensor, Tensor]:
    """For Sophia: the global batch's gradient, with labels sampled from the model."""
    # One uniform sample per token of the global batch, so that its split changes no label.
    rng = np.random.default_rng([config.seed, step, 1])
    uniforms = parallel.shard_batch(rng.random((config.batch_size, config.seq_len), np.float32), config.device)
    uniform_batches = parallel.split_batch(uniforms, config)
    micro_batches = parallel.split_batch(batch, config)

    def compute_loss(rows: Tensor, row_uniforms: Tensor) -> Tensor:
        hidden = model.compute_hidden(rows[:, :-1])
        return model.compute_loss(hidden, sample_labels(model, hidden, row_uniforms))

    model.zero_grad()
    for (rows, weight), (row_uniforms, _) in zip(micro_batches, uniform_batches, strict=True):
        loss = parallel.call_with_weights(model, partial(compute_loss, rows, row_uniforms))
        # FSDP averages over the ranks.
        (loss * weight * (parallel.get_world_size() if config.fsdp else 1)).backward()
    gradients: dict = {
        x: torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters() if x.requires_grad
    }
    model.zero_grad()
    return gradients if config.fsdp else {x: parallel.all_reduce_sum(gradient) for x, gradient in gradients.items()}


@torch.no_grad()
def sample_labels(model: Model, hidden: Tensor, uniforms: Tensor) -> Tensor:
    """Inverse transform sampling from each token's softmax, given `uniforms` in [0, 1)."""
    vocab_size = len(model.head.weight)
    chunk_size = max(1, MAX_CHUNK_LOGITS // vocab_size)
    labels = []
    hidden_chunks = hidden.flatten(0, 1).split(chunk_size)
    for rows, samples in zip(hidden_chunks, uniforms.view(-1, 1).split(chunk_size), strict=True):
        cumulative = upcast_to_float32(model.compute_logits(rows)).softmax(1).cumsum_(1)
        labels.append(torch.searchsorted(cumulative, samples * cumulative[:, -1:]))
    return torch.cat(labels).clamp(max=vocab_size - 1).view(uniforms.shape)


def capture_cuda_graph(function: Callable[..., StepMetrics]) -> Callable[..., StepMetrics]:
    """Record a step's kernels once and replay them, without running its Python again."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    call_count = 0
    static_inputs: list[Tensor] = []
    static_output: StepMetrics = {}

    def call_graph(*inputs: Tensor) -> StepMetrics:
        nonlocal call_count, static_inputs, static_output
        call_count += 1
        if call_count <= GRAPH_WARMUP_STEPS:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # autograd binds each parameter to its first stream
                output = function(*inputs)
            torch.cuda.current_stream().wait_stream(stream)
            return {name: value.clone() for name, value in output.items()}
        if call_count == GRAPH_WARMUP_STEPS + 1:
            static_inputs = [torch.empty_like(x) for x in inputs]
            with torch.cuda.graph(graph, stream=stream):
                static_output = function(*static_inputs)
        torch._foreach_copy_(static_inputs, inputs)
        graph.replay()
        return {name: value.clone() for name, value in static_output.items()}

    return call_graph
