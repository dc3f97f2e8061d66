"""Train one model. Rerunning the same command resumes the run.

`train` reads from top to bottom, and `train_loop` adds validation, a log and checkpoints to the
steps of trainer.py.
"""

from support import cli

parser = cli.Parser("train", __doc__)
parser.add_switch("--dry-run", "print each tensor's init, LR and decay, and the run's cost")
parser.add_switch("--prepare", "download and tokenize what the run needs, on all cores; then exit")
parser.add_option("--gpu", str, "NAME", "with --dry-run: plan for this GPU, such as h100")
parser.add_option("--gpu-count", cli.parse_positive_int, "N", "with --gpu: plan for this many")
parser.add_option("--extend", str, "RUN", "continue that run up to --steps, in a new directory")
parser.add_option("--init-from", str, "RUN", "start from that run's weights, with a new optimizer")
parser.add_settings()  # a flag for each field of Config
if __name__ == "__main__":
    flags = parser.parse_flags()  # before importing torch, so that --help is immediate

import gc
import os
from argparse import Namespace
from typing import Any

import torch

import data
import parallel
from config import Config, UserError
from data.tokens import get_vocab_size
from ops.rng import fork_rngs
from support.directories import BRANCH_NAME, CHECKPOINT_NAME
from trainer import (
    build_model_and_optimizers,
    run_steps,
)
from training.checkpoint import restore_run
from training.dry_run import print_dry_run
from training.hardware import tune_allocator, use_threads
from training.metrics import Metrics
from training.model_checks import require_causal_model
from training.resolve import resolve_config
from training.resume import build_requested_config
from training.run import Run, finish_run, halve_micro_batch, open_run, prepare_corpus, read_previous_record


def train(
    config: Config | None = None,
    quiet: bool = False,
    keep_checkpoint: bool = True,
    extend: str | os.PathLike | None = None,
    init_from: str | os.PathLike | None = None,
    **settings: Any,
) -> dict:
    """Train a run: train(arch="MH", width=64), or train(Config(…)). Returns its result.json."""
    # 1. Resolve the config. An invalid or oversized model is refused before any text is read.
    requested, origin = build_requested_config(config, settings, extend, init_from)
    config = resolve_config(requested)
    with use_threads(config.threads):
        require_causal_model(config)

    with parallel.init_process_group(config.device), fork_rngs(config.device):
        # 2. Load the corpus.
        corpus = data.open_corpus(config, read_previous_record(config, origin))

        # 3. Open the directory. It may hold a checkpoint, or already a result.
        with open_run(requested, config, corpus, origin, quiet, keep_checkpoint) as run:
            while not run.result:
                try:
                    with use_threads(run.config.threads):
                        train_loop(run)
                    break
                except torch.OutOfMemoryError as error:
                    if requested.micro_batch or not halve_micro_batch(run, error):
                        raise
                gc.collect()  # frees the model and the activations of the failed attempt
    return run.result


def train_loop(run: Run) -> None:
    # 4. Build the model, and restore it if the run resumes or has a parent.
    config = run.config
    model, optimizers = build_model_and_optimizers(config, get_vocab_size(config.tokenizer))
    progress = restore_run(run.directory, run.origin, model, optimizers)

    # 5. Loop. From here on, Ctrl-C takes effect at the end of a step.
    with Metrics(run, progress) as metrics:
        if metrics.step == metrics.branch_step:
            metrics.save_checkpoint(BRANCH_NAME, model, optimizers)
        for step_metrics in run_steps(model, optimizers, config, run.corpus, metrics.step):
            metrics.add_step(step_metrics)
            if metrics.has_pending_metrics:  # a read waits for the GPU, so reads are batched
                continue
            if metrics.diverged or metrics.step == config.steps:
                break
            if metrics.is_validation_due:
                metrics.add_validation(model)
            metrics.write_log()
            if metrics.step == metrics.branch_step:
                metrics.save_checkpoint(BRANCH_NAME, model, optimizers)
            if metrics.is_save_due:
                metrics.save_checkpoint(CHECKPOINT_NAME, model, optimizers)
            if metrics.interrupted:
                raise KeyboardInterrupt(f"stopped and saved at step {metrics.step}: the same command resumes")

        # 6. Finish. The weights are saved first, so that no later error loses them.
        if not metrics.diverged:
            if run.keep_checkpoint:  # --extend needs the optimizer's state only once
                has_branch = (run.directory / BRANCH_NAME).exists()
                metrics.save_checkpoint(CHECKPOINT_NAME, model, [] if has_branch else optimizers)
            metrics.add_validation(model)
        metrics.write_log()
        finish_run(run, metrics.build_result())


def main(flags: Namespace) -> None:
    settings = cli.get_given_settings(flags)
    if flags.dry_run:
        config, _ = build_requested_config(None, settings, flags.extend, flags.init_from)
        print_dry_run(config, flags.gpu, flags.gpu_count)
    elif flags.prepare:
        prepare_corpus(*build_requested_config(None, settings, flags.extend, flags.init_from))
    elif flags.gpu or flags.gpu_count:
        raise UserError("--gpu and --gpu-count only plan a run: add --dry-run")
    else:
        tune_allocator()
        train(extend=flags.extend, init_from=flags.init_from, **settings)


if __name__ == "__main__":
    cli.run_command(main, flags)
