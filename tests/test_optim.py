"""Muon against torch.optim.Muon, Sophia against its equations, and every block against n-gram baselines."""

from functools import partial

import numpy as np
import pytest
import torch
from conftest import make_resolved_config, make_tiny_config, relative_error

import data
from config import UserError
from model import BLOCKS
from optim import Muon, Sophia, make_optimizers, normalize_rows, orthogonalize
from train import train
from trainer import compute_sampled_label_gradients, sample_labels
from training.resolve import start_training


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 0.01), (torch.float32, 0.03)])
def test_muon_matches_torch_muon(dtype, tolerance):
    torch.manual_seed(0)
    initial_weights = [torch.randn(shape) for shape in [(16, 48), (16, 48), (48, 16), (24, 24)]]
    actual, expected = ([x.clone().requires_grad_() for x in initial_weights] for _ in range(2))
    # torch scales a tall matrix's update by √(48/16), which param.py puts in the group's LR.
    groups = [
        {"params": [*actual[:2], actual[3]], "lr": 0.1, "weight_decay": 0.1},
        {"params": [actual[2]], "lr": 0.1 * 3**0.5, "weight_decay": 0.1 / 3**0.5},
    ]
    optimizers = Muon(groups, dtype), torch.optim.Muon(expected, lr=0.1, weight_decay=0.1)
    for _ in range(5):
        for a, b in zip(actual, expected, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b, x in zip(actual, expected, initial_weights, strict=True):
        decayed = x * 0.99**5
        assert relative_error(a - decayed, (b - decayed).double()) < tolerance


@pytest.mark.parametrize(
    "iteration_count, min_singular_value, bounds", [(5, 0.002, (0.68, 1.21)), (3, 0.005, (0.48, 1.52))]
)
@pytest.mark.parametrize("is_tall", [False, True])
def test_orthogonalize_keeps_singular_vectors_and_bounds_singular_values(
    iteration_count, min_singular_value, bounds, is_tall
):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(2, 7, dtype=torch.float64), full_matrices=False)
    smaller_values = torch.linspace(min_singular_value, 0.707, 500, dtype=torch.float64)
    x = left @ torch.stack([(1 - smaller_values**2).sqrt(), smaller_values], 1).diag_embed() @ right
    y = orthogonalize(x.mT, None, iteration_count).mT if is_tall else orthogonalize(x, None, iteration_count)
    projected = left.T @ y @ right.T
    singular_values = projected.diagonal(dim1=1, dim2=2)
    assert torch.allclose(projected, singular_values.diag_embed())
    assert bounds[0] < singular_values.min() and singular_values.max() < bounds[1]


def test_sophia_follows_its_equations():
    rng = np.random.default_rng(0)
    theta = rng.normal(size=40)
    m = np.zeros(40)
    h = np.zeros(40)
    clipped = []
    tensor = torch.tensor(theta, requires_grad=True)
    optimizer = Sophia([{"params": [tensor], "lr": 0.1, "weight_decay": 0.2}], tokens_per_step=512)
    for step in range(6):
        g, sampled = rng.normal(size=(2, 40))
        if step in (1, 4):
            h = 0.99 * h + 0.01 * sampled**2
            optimizer.update_hessian({tensor: torch.tensor(sampled)})
        m = 0.965 * m + 0.035 * g
        ratio = m / (0.04 * 512 * h + 1e-15)
        theta = theta * (1 - 0.1 * 0.2) - 0.1 * ratio.clip(-1, 1)
        clipped += list(abs(ratio) > 1)
        tensor.grad = torch.tensor(g)
        optimizer.step()
        assert tensor.detach().numpy() == pytest.approx(theta, rel=1e-9)
    assert 0.2 < np.mean(clipped) < 0.8


@pytest.mark.slow
def test_sophia_hessian_estimate_averages_to_gauss_newton_diagonal():
    config = make_tiny_config(arch="M", depth=1, width=4, scheme="sp", batch_size=2, seq_len=3, micro_batch=1)
    model = start_training(config)[0]
    batch = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
    tensors = [model.blocks[0].stages[0][0].out.weight, model.norm.weight]
    # The diagonal of Jᵀ(diag p - ppᵀ)J is the sum over labels of p × (the gradient of log p)².
    log_p = model.logits(batch[:, :-1]).log_softmax(2).flatten()
    expected = 0
    for entry in log_p:
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(entry, tensors, retain_graph=True)])
        expected = expected + entry.exp().item() * gradient**2 / 6
    samples = (compute_sampled_label_gradients(model, config, batch, step) for step in range(1000))
    estimate = 6 * torch.stack([torch.cat([sample[t].flatten() for t in tensors]) ** 2 for sample in samples]).mean(0)
    assert relative_error(estimate, expected.double()) < 0.1


def test_sampled_labels_follow_the_softmax():
    model, _ = start_training(make_tiny_config())
    logits = torch.full((256,), -100.0)
    logits[:3] = torch.tensor([0.1, 0.6, 0.3]).log()
    model.head.weight.data[:] = logits[:, None] / 32
    uniforms = (torch.arange(1000)[None] + 0.5) / 1000
    labels = sample_labels(model, torch.ones(1, 1000, 32), uniforms)
    assert labels.flatten().bincount().tolist() == [100, 600, 300]


@pytest.mark.parametrize(
    "build_optimizer", [partial(Muon, dtype=None), partial(Sophia, tokens_per_step=512)], ids=["Muon", "Sophia"]
)
def test_parameters_without_gradient_are_skipped(build_optimizer):
    torch.manual_seed(0)
    initial, gradient = torch.randn(2, 8, 4)
    used, unused, unused_in_own_group, reference = (initial.clone().requires_grad_() for _ in range(4))
    used.grad = gradient.clone()
    reference.grad = gradient.clone()
    options = {"lr": 0.1, "weight_decay": 0.1}
    optimizer = build_optimizer([{"params": [unused, used], **options}, {"params": [unused_in_own_group], **options}])
    optimizer.step()
    build_optimizer([{"params": [reference], **options}]).step()
    assert torch.equal(used, reference) and not torch.equal(used, initial)
    for tensor in unused, unused_in_own_group:
        assert torch.equal(tensor, initial) and tensor not in optimizer.state


def compute_baseline_losses(corpus):
    """The validation cross-entropy of a unigram and a bigram model, with additive smoothing."""
    bigram_counts = np.full((256, 256), 0.01)
    np.add.at(bigram_counts, (corpus.train[:-1], corpus.train[1:]), 1)
    unigram = bigram_counts.sum(0) / bigram_counts.sum()
    bigram = bigram_counts / bigram_counts.sum(1, keepdims=True)
    return -np.log(unigram[corpus.val]).mean(), -np.log(bigram[corpus.val[:-1], corpus.val[1:]]).mean()


MODEL_SETTINGS = [{"arch": letter} for letter in BLOCKS if letter != "F"] + [{"arch": "M", "mamba": 3}]
MODEL_SETTINGS += [{"arch": "T", "tie": True, "qk_norm": True}]
# Every block under both recipes, and the other optimizers on the block that has attention, Mamba and an MLP.
TRAINING_CASES = [(settings, {"recipe": recipe}) for settings in MODEL_SETTINGS for recipe in ("paper", "fast")]
TRAINING_CASES += [({"arch": "H"}, {"optimizer": name}) for name in ("sophia", "muon", "sgd")]


@pytest.fixture(scope="module")
def baselines():
    return compute_baseline_losses(data.load_corpus(make_tiny_config(max_tokens=10**6)))


@pytest.mark.slow
@pytest.mark.parametrize("model_settings, optimizer_settings", TRAINING_CASES, ids=str)
def test_every_block_learns_at_its_default_lr(tmp_path, baselines, model_settings, optimizer_settings):
    """A loss below the bigram's requires using earlier tokens. SGD only has to be below the unigram's."""
    is_sgd = optimizer_settings.get("optimizer") == "sgd"
    # Without RoPE, word order is slow to learn.
    is_slow = model_settings["arch"] == "A" or optimizer_settings.get("optimizer") == "sophia"
    is_attention_only = model_settings["arch"] in "TP" and optimizer_settings == {"recipe": "paper"}
    steps = 60 if is_sgd else 400 if is_slow or is_attention_only else 150
    sizes = {"width": 64, "depth": 1 + (model_settings["arch"] == "A"), "steps": steps, "batch_size": 16, "seq_len": 16}
    config = make_tiny_config(
        max_tokens=10**6, val_tokens=2**15, out=tmp_path, **sizes, **model_settings, **optimizer_settings
    )
    assert train(config, quiet=True)["val_loss"] < baselines[0 if is_sgd else 1]


def test_normalize_rows_keeps_row_directions_and_total_norm():
    torch.manual_seed(0)
    tall = torch.randn(3, 12, 4) * torch.rand(3, 12, 1)
    normalized = normalize_rows(tall)
    assert torch.allclose(normalized.norm(dim=2), (tall.norm(dim=(1, 2)) / 12**0.5)[:, None].expand(3, 12))
    assert torch.allclose(torch.cosine_similarity(normalized, tall, dim=2), torch.ones(3, 12))
    assert torch.allclose(normalize_rows(tall.mT), normalized.mT)


def test_unimplemented_optimizer_raises_user_error():
    config = make_resolved_config()
    model, _ = start_training(config)
    object.__setattr__(config, "optimizer", "lion")  # as if it had been added to config.py's choices
    with pytest.raises(UserError, match="lion is not implemented"):
        make_optimizers(model, config)
