"""The training time that `--recipe fast` and nanochat need for the same validation loss.

nanochat is not a package, so `bench.py --nanochat` names a checkout. Both sides get the same
batches and model size. Each time is a step count times the median step time. The steps are timed
interleaved, after all the training runs.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import batches
import data
import trainer
from batches import Corpus
from benchmarks import FAST_SETTINGS, Rows, time_candidates
from benchmarks.steps import build_step
from config import AUTO, Config
from data.tokens import get_vocab_size
from parallel import to_device
from training.flops import build_meta_model, count_model_size, count_parameters
from training.resolve import resolve_config, start_training

# nanochat's defaults. It scales them by √(tokens per step / NANOCHAT_BATCH_TOKENS).
NANOCHAT_LRS = {"embedding_lr": 0.3, "unembedding_lr": 0.008, "matrix_lr": 0.02, "scalar_lr": 0.5}
NANOCHAT_BATCH_TOKENS = 2**19
MAX_SEARCH_STEPS = 4


def build_time_to_loss_rows(config: Config) -> Rows:
    import nanochat  # noqa: F401  # fail before any training if the checkout is missing

    config = resolve_config(replace(config, **FAST_SETTINGS, lr=AUTO))
    corpus = data.load_corpus(config)

    # Tune nanochat: double or halve its LRs until the best factor has a neighbor on each side.
    first_factor = 16.0 if config.steps < 1000 else 4.0
    peer_losses = {x: train_nanochat(config, corpus, x) for x in (first_factor, 2 * first_factor)}
    for _ in range(MAX_SEARCH_STEPS):
        best_factor = min(peer_losses, key=peer_losses.__getitem__)
        for factor in {best_factor / 2, best_factor * 2} - peer_losses.keys():
            peer_losses[factor] = train_nanochat(config, corpus, factor)
    best_factor = min(peer_losses, key=peer_losses.__getitem__)
    target_loss = peer_losses[best_factor]
    step_count = find_step_count(config, corpus, target_loss)

    take_step, peer = build_nanochat(config, corpus, best_factor)
    seconds: dict = time_candidates({"ours": build_step(config), "peer": lambda: partial(take_step, 0)})
    model = build_meta_model(config)
    sizes = (
        f"{count_parameters(model):,} parameters against {count_parameters(peer):,}, "
        f"in matmuls {count_model_size(model) + model.head.weight.numel():,} against {peer.num_matmul_params():,}"
    )
    peer_name = f"nanochat, compiled, LRs × {best_factor:g}"
    if best_factor in (min(peer_losses), max(peer_losses)):
        peer_name += ", which is on the edge of the search"
    yield f"one step of {config.arch}: {sizes}", {"ours": seconds["ours"], peer_name: seconds["peer"]}
    steps = f"{step_count:.0f} steps against {config.steps}, a lead of {config.steps / step_count:.2f}×"
    totals = {"ours": step_count * seconds["ours"], peer_name: config.steps * seconds["peer"]}
    yield f"to val_loss {target_loss:.3f}: {steps}", totals


def find_step_count(config: Config, corpus: Corpus, target_loss: float) -> float:
    """Ours, untuned: change the steps until two runs bracket `target_loss`, and interpolate."""
    steps = config.steps // 2
    loss = train_nanohybrid(replace(config, steps=steps), corpus)
    factor = 0.75 if loss < target_loss else 1.5
    for _ in range(MAX_SEARCH_STEPS):
        next_steps = max(1, round(steps * factor))
        next_loss = train_nanohybrid(replace(config, steps=next_steps), corpus)
        if (next_loss < target_loss) != (loss < target_loss):
            return steps * (next_steps / steps) ** ((target_loss - loss) / (next_loss - loss))
        steps, loss = next_steps, next_loss
    return math.nan


def train_nanohybrid(config: Config, corpus: Corpus) -> float:
    model, optimizers = start_training(config)
    for _ in trainer.run_steps(model, optimizers, config, corpus):
        pass
    return trainer.compute_val_loss(model, config, corpus)


def train_nanochat(config: Config, corpus: Corpus, lr_factor: float) -> float:
    take_step, model = build_nanochat(config, corpus, lr_factor)
    for step in range(config.steps):
        take_step(step)
    with torch.no_grad():
        val_batches = to_device(batches.get_val_batch(corpus, config), config.device).split(config.batch_size)
        loss = sum(compute_loss(model, batch).item() * len(batch) for batch in val_batches) / sum(map(len, val_batches))
    return loss if math.isfinite(loss) else math.inf


def compute_loss(model: Callable, batch: Tensor) -> Tensor:
    return model(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())


def build_nanochat(config: Config, corpus: Corpus, lr_factor: float) -> tuple[Callable[[int], None], Any]:
    """A function that takes a step with nanochat's optimizer and schedule, and its model."""
    from nanochat.gpt import GPT, GPTConfig

    heads = config.width // config.head_dim
    torch.manual_seed(config.seed)
    sizes = GPTConfig(config.seq_len, get_vocab_size(config.tokenizer), config.depth, heads, heads, config.width, "L")
    model = GPT(sizes).to(config.device)
    model.init_weights()
    scale = lr_factor * (config.tokens_per_step / NANOCHAT_BATCH_TOKENS) ** 0.5
    optimizer = model.setup_optimizer(**{name: scale * lr for name, lr in NANOCHAT_LRS.items()})
    compiled_model = torch.compile(model, dynamic=False)

    def take_step(step: int) -> None:
        warmup = (step + 1) / 40
        decay = 0.05 + 0.95 * (config.steps - step) / (0.65 * config.steps)
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min(warmup, 1, decay)
            if group["kind"] == "muon":
                group["momentum"] = 0.85 + 0.12 * min(step / 400, 1)
        compute_loss(compiled_model, to_device(batches.get_train_batch(corpus, config, step), config.device)).backward()
        optimizer.step()
        model.zero_grad()

    return take_step, model
