"""The sampled softmax of `fast`: its estimator, its gradients, and when it is used."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import get_tokenizer_or_skip, make_squares_text, make_tiny_config, read_curve, read_log, relative_error
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import batches
import trainer
from model import Model
from ops.loss import linear_cross_entropy
from train import train
from training import flops

VOCAB_SIZE = 10_000


def compute_reference_loss(hidden, weight, targets, classes, bias):
    """One token at a time, from all of its logits."""
    losses = []
    for logits, target in zip(hidden @ weight.T, targets.tolist(), strict=True):
        if target != -100:
            others = (logits[classes] + bias)[classes != target]
            losses.append(torch.cat([logits[target, None], others]).logsumexp(0) - logits[target])
    return torch.stack(losses).mean()


def compare_with_reference(seed, class_count, device, dtype):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    hidden = torch.randn(40, 16).to(dtype).double().requires_grad_()
    weight = (torch.randn(300, 16) / 4).to(dtype).double().requires_grad_()
    targets = torch.randint(300, (40,))
    targets[::7] = -100
    arrays = batches.sample_classes(rng.random(300) + 0.1, targets.clamp(min=0).numpy(), class_count, [seed])
    sample = [torch.from_numpy(x) for x in arrays]
    expected = compute_reference_loss(hidden, weight, targets, *sample)

    inputs = hidden.to(device, dtype), weight.to(device, torch.promote_types(dtype, torch.float32))
    actual = linear_cross_entropy(*inputs, targets.to(device), [x.to(device) for x in sample])
    results = [[loss, *torch.autograd.grad(loss, [hidden, weight])] for loss in (actual, expected)]
    return max(map(relative_error, *results))


@given(st.integers(0, 999), st.sampled_from([2, 9, 64, 299]))  # few classes leave targets unsampled
def test_loss_and_gradients_equal_float64_reference(seed, class_count):
    assert compare_with_reference(seed, class_count, "cpu", torch.float64) < 1e-12


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_kernel_equals_float64_reference(device, dtype, tolerance):
    assert compare_with_reference(0, 33, device, dtype) < tolerance


def test_sample_has_a_fixed_size_and_estimates_sums_without_bias():
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(1, 201) ** 0.5
    values = rng.random(200)
    estimates = []
    for seed in range(4000):
        classes, bias = batches.sample_classes(weights, rng.integers(200, size=3), 32, [seed])
        assert len(set(classes)) == 32
        estimates.append(np.exp(bias) @ values[classes])
    assert np.std(estimates) / math.sqrt(4000) < 0.005 * values.sum()
    assert np.mean(estimates) == pytest.approx(values.sum(), rel=0.015)


def run_steps(**changes):
    config = make_tiny_config(**{"recipe": "fast", "arch": "T", "steps": 6, "bigram_rows": 64} | changes)
    tokens = np.random.default_rng(0).zipf(1.2, 5000) % VOCAB_SIZE
    corpus = batches.Corpus(tokens, tokens)
    model, optimizers = trainer.build_model_and_optimizers(config, VOCAB_SIZE)
    losses = [metrics["loss"].item() for metrics in trainer.run_steps(model, optimizers, config, corpus)]
    return losses, model, corpus


def test_estimate_is_near_the_full_loss_and_validation_is_exact():
    losses, model, corpus = run_steps()
    full_losses, _, _ = run_steps(sampled_softmax=False)
    assert losses != full_losses
    assert losses[0] == pytest.approx(full_losses[0], rel=0.002)  # at equal weights
    assert run_steps(micro_batch=2)[0] == pytest.approx(losses, rel=1e-5)

    windows = torch.from_numpy(batches.get_val_batch(corpus, model.config))
    expected = F.cross_entropy(model.logits(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
    assert trainer.compute_val_loss(model, model.config, corpus) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.gpu
def test_cuda_graph_replays_each_steps_own_sample():
    assert run_steps(device="cuda", cuda_graph=True)[0] == pytest.approx(run_steps()[0], rel=1e-3)


def cap_logits(self, hidden):
    return 5 * torch.tanh(self.head(hidden) / 5)


def compute_smoothed_loss(self, hidden, targets, context=None):
    return F.cross_entropy(self.compute_logits(hidden).flatten(0, 1), targets.flatten(), label_smoothing=0.1)


@pytest.mark.parametrize(("name", "edit"), [("compute_logits", cap_logits), ("compute_loss", compute_smoothed_loss)])
def test_edited_head_or_loss_trains_on_all_classes(monkeypatch, name, edit):
    monkeypatch.setattr(Model, name, edit)
    assert run_steps()[0] == run_steps(sampled_softmax=False)[0]
    flops.build_cached_meta_model.cache_clear()
    assert flops.count_sampled_classes(make_tiny_config(recipe="fast", tokenizer="gpt2")) == 0
    flops.build_cached_meta_model.cache_clear()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 4096),
        ({"recipe": "paper"}, 0),
        ({"tokenizer": "gpt2-4k"}, 0),
        ({"batch_size": 1024}, 8192),
        ({"width": 2048, "depth": 24}, 0),
    ],
)
def test_sampling_is_used_where_it_saves_flops(settings, expected):
    config = make_tiny_config(**{"recipe": "fast", "tokenizer": "gpt2"} | settings)
    assert flops.count_sampled_classes(config) == expected


def test_flops_are_those_executed():
    config = make_tiny_config(recipe="fast", arch="F", optimizer="adamw", tokenizer="gpt2", steps=1)
    model, optimizers = trainer.build_model_and_optimizers(config, 50257)
    tokens = np.arange(999)
    with FlopCounterMode(display=False) as counter:
        list(trainer.run_steps(model, optimizers, config, batches.Corpus(tokens, tokens)))
    assert flops.count_step_flops(config) == counter.get_total_flops()


@pytest.mark.slow
def test_log_marks_the_estimate_and_an_extension_equals_the_longer_run(tmp_path):
    get_tokenizer_or_skip("gpt2")
    (tmp_path / "a.txt").write_text(make_squares_text())
    config = make_tiny_config(recipe="fast", tokenizer="gpt2", data=tmp_path / "a.txt", horizon=12, warmup_steps=2)
    train(config, steps=6, out=tmp_path / "short")
    train(extend=tmp_path / "short", steps=12, out=tmp_path / "extended")
    train(config, out=tmp_path / "long")
    assert read_curve(tmp_path / "extended") == read_curve(tmp_path / "long")
    assert {line["sampled_classes"] for line in read_log(tmp_path / "long")} == {4096}
