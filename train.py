"""Train one model. Rerunning the same command resumes the run.

`train_step` is one update, `run_steps` iterates over the updates, `train_loop` adds validation, logging and
checkpoints, and `train` is the whole run.
"""

from support import cli

parser = cli.Parser("train", __doc__)
parser.add_switch("--dry-run", "print each tensor's shape, init, LR and decay, and the run's cost; then exit")
parser.add_option("--gpu", str, "NAME", "with --dry-run: plan for this GPU, such as h100")
parser.add_option("--gpu-count", cli.parse_positive_int, "N", "with --dry-run: plan for this many of them")
parser.add_option("--extend", str, "RUN", "continue that run up to --steps, in a new directory")
parser.add_option("--init-from", str, "RUN", "start from that run's weights, with a new optimizer state")
parser.add_settings()  # a flag for each field of Config
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help and invalid flags return immediately

import gc
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import data
from config import Config, UserError
from model import Model
from optim import Sophia, set_lr
from training import checkpoint, distributed
from training.cuda_graph import capture_cuda_graph
from training.device import tune_allocator
from training.hessian import compute_sampled_label_gradients
from training.metrics import Metrics
from training.resume import build_requested_config
from training.run import Run, finish_run, halve_micro_batch, open_run
from training.setup import build_model_and_optimizers, evaluation_mode
from training.source_hash import Source

SOURCE = Source(__file__)  # this file and its imports. A stored result is keyed by their hashes


def train_step(model: Any, optimizers: list[Optimizer], config: Config, batch: Tensor) -> Tensor:
    """One update from this rank's sequences, (b, l + 1). Returns their term of the loss, and the gradient norm."""
    for optimizer in optimizers:
        optimizer.zero_grad()

    # Forward and backward, accumulating the gradients over micro-batches.
    loss = torch.zeros((), device=batch.device)
    micro_batches = distributed.split_batch(batch, config.micro_batch, config.batch_size, config.fsdp)
    for rows, weight in micro_batches:  # `weight` is the rows' fraction of the global batch
        inputs = rows[:, :-1]
        targets = rows[:, 1:]  # the next token at each position
        with distributed.maybe_no_sync(model, sync=rows is micro_batches[-1][0]):  # all-reduce only on the last one
            weighted_loss = model(inputs, targets) * weight
            (weighted_loss * distributed.get_world_size()).backward()  # DDP averages over ranks, and we need the sum
        loss += weighted_loss.detach()

    # Clip the global gradient norm to `config.clip`.
    parameters = [x for optimizer in optimizers for group in optimizer.param_groups for x in group["params"]]
    grad_norm = nn.utils.get_total_norm([x.grad for x in parameters if x.grad is not None])
    if config.clip:
        nn.utils.clip_grads_with_norm_(parameters, config.clip, grad_norm)

    for optimizer in optimizers:
        optimizer.step()
    return torch.stack([loss, distributed.to_plain_tensor(grad_norm)])


def run_steps(
    model: Model, optimizers: list[Optimizer], config: Config, corpus: data.Corpus, first_step: int = 0
) -> Iterator[Tensor]:
    """Yield the result of each `train_step` from `first_step` on. Nothing here synchronizes with the GPU."""
    parallel_model = model if config.fsdp else distributed.wrap_ddp(model)
    run_step: Callable[[Tensor], Tensor] = partial(train_step, parallel_model, optimizers, config)
    if config.cuda_graph:
        run_step = capture_cuda_graph(run_step)

    for step in range(first_step, config.steps):
        batch = distributed.shard_batch(data.get_train_batch(corpus, config, step), config.device)
        set_lr(optimizers, config, step)
        if isinstance(optimizers[0], Sophia) and step % Sophia.HESSIAN_INTERVAL == 0:
            optimizers[0].update_hessian(compute_sampled_label_gradients(model, config, batch, step))
        yield run_step(batch)


def compute_val_loss(model: Model, config: Config, corpus: data.Corpus) -> float:
    """The mean loss on the validation tokens."""
    windows = data.get_val_batch(corpus, config)
    loss = torch.zeros((), device=config.device)
    batch_size = max(config.micro_batch, 2048 // config.seq_len)  # no activations are saved, so more sequences fit
    local_windows = distributed.shard_batch(windows, config.device)
    with evaluation_mode(model):  # model.eval() and torch.no_grad(), then model.train() again
        for rows, weight in distributed.split_batch(local_windows, batch_size, len(windows), config.fsdp):
            loss += model(rows[:, :-1], rows[:, 1:]) * weight
    return distributed.all_reduce_sum(loss).item()


def train_loop(run: Run) -> None:
    config = run.config
    model, optimizers = build_model_and_optimizers(config)
    saved_metrics = checkpoint.restore_run(run, model, optimizers)  # empty for a new run

    with Metrics(run, saved_metrics) as metrics:  # from here on, Ctrl-C takes effect at the end of a step
        checkpoint.save_if_due(run, model, optimizers, metrics)
        for loss_and_norm in run_steps(model, optimizers, config, run.corpus, metrics.step):
            metrics.add_step(loss_and_norm)
            if metrics.has_pending_metrics:  # reading a loss synchronizes with the GPU, so reads are batched
                continue
            if metrics.diverged or metrics.step == config.steps:
                break
            if metrics.step % config.eval_every == 0:
                metrics.add_validation(partial(compute_val_loss, model, config))
            metrics.write_log()
            checkpoint.save_if_due(run, model, optimizers, metrics)
            if metrics.interrupted:
                raise KeyboardInterrupt(f"stopped and saved at step {metrics.step}: the same command resumes")

        if not metrics.diverged:
            checkpoint.save_final(run, model, optimizers, metrics)  # first, so that no later error loses the weights
            metrics.add_validation(partial(compute_val_loss, model, config))
        metrics.write_log()
        finish_run(run, metrics.build_result())


def train(
    config: Config | None = None,
    quiet: bool = False,
    keep_checkpoint: bool = True,
    extend: str | os.PathLike | None = None,
    init_from: str | os.PathLike | None = None,
    **settings: Any,
) -> dict:
    """Start, resume or look up a run: train(arch="MH", width=64), or train(Config(…)). Returns its result.json."""
    config, origin = build_requested_config(config, settings, extend, init_from)
    with open_run(config, origin, SOURCE, quiet, keep_checkpoint) as run:
        while not run.result:
            try:
                train_loop(run)
            except torch.OutOfMemoryError as error:
                if config.micro_batch or not halve_micro_batch(run, error):
                    raise
            if not run.result:
                gc.collect()  # frees the model and the activations of the failed attempt
    return run.result


def main(flags: Namespace) -> None:
    settings = cli.get_settings(flags)
    if flags.dry_run:
        from training.dry_run import print_dry_run

        config, _ = build_requested_config(None, settings, flags.extend, flags.init_from)
        print_dry_run(config, flags.gpu, flags.gpu_count)
    elif flags.gpu or flags.gpu_count:
        raise UserError("--gpu and --gpu-count only plan a run: add --dry-run")
    else:
        tune_allocator()
        train(extend=flags.extend, init_from=flags.init_from, **settings)


if __name__ == "__main__":
    cli.run_command(main, flags)
