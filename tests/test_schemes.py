"""Each tensor's initialization, LR and weight decay, against values derived independently from the two studies."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from conftest import make_tiny_config

import param
from config import SWITCHES, Config, UserError
from optim import get_lr_multiplier, set_lr
from roles import Role
from training.resolve import start_training

d = 128
N_u = 256
N_x = 16
HEAD_DIM = 32
FAN_IN_STD = d**-0.5


def collect_hyperparameters(step=0, **overrides):
    """name → (tensor, LR, decay), as the optimizers' parameter groups have them."""
    defaults = {"width": d, "head_dim": HEAD_DIM, "lr": 2.0, "schedule": "constant", "warmup": 0}
    config = make_tiny_config(**defaults | overrides)
    model, optimizers = start_training(config)
    set_lr(optimizers, config, step)
    tensor_groups = [
        (t, group) for optimizer in optimizers for group in optimizer.param_groups for t in group["params"]
    ]
    groups = dict(tensor_groups)
    assert len(groups) == len(tensor_groups), "a tensor is in two groups"
    tensors = {name: t for name, t in model.named_parameters() if t.requires_grad}
    return model, {name: (t, groups[t]["lr"] / 2, groups[t]["weight_decay"]) for name, t in tensors.items()}


def get_expected_role(name):
    suffix_roles = {
        "embedding.weight": "embedding",
        "head.weight": "head",
        "A_log": "A",
        ".B.weight": "B",
        ".C.weight": "C",
    }
    for suffix, role in suffix_roles.items():
        if name.endswith(suffix):
            return role
    if "norm" in name:
        return "norm"
    return "matrix" if name.endswith("weight") else "small"


def assert_scheme(expected, scale, **overrides):
    model, tensors = collect_hyperparameters(**overrides)
    assert model.attention_scale == pytest.approx(scale)
    for name, (tensor, lr, decay) in tensors.items():
        std, expected_lr, expected_decay = expected[get_expected_role(name)]
        assert (lr, decay) == pytest.approx((expected_lr, expected_decay)), name
        if std is not None:
            assert tensor.std().item() == pytest.approx(std, rel=0.08), name
        elif name.endswith("dt_bias"):
            assert 0.000999 < F.softplus(tensor).min() < 0.0015 and 0.07 < F.softplus(tensor).max() < 0.1001
        elif name.endswith("A_log"):
            assert torch.allclose(tensor.exp(), torch.arange(1.0, N_x + 1).expand(N_u, -1))
        elif name.endswith(("D", "weight")):
            assert tensor.eq(1).all(), name


MUP = {"embedding": (1, 1, 0), "head": (0, 1 / d, 0.1)} | dict.fromkeys(("matrix", "B", "C"), (FAN_IN_STD, 1 / d, 0.1))
MUP |= dict.fromkeys(("norm", "small", "A"), (None, 1 / d, 0))
SP = {role: (FAN_IN_STD if std is not None else None, 1, decay) for role, (std, _, decay) in MUP.items()}
B_STD = math.sqrt(N_x / N_u)
C_STD = 1 / math.sqrt(N_x * N_u)
BLOCKWISE = MUP | {"A": (None, 0.5, 0), "B": (B_STD, math.sqrt(2), 0), "C": (C_STD, math.sqrt(2) / 16, 0)}
APPROX = MUP | {"A": (None, 1 / 256, 0), "B": (B_STD, 4 / 256, 0), "C": (C_STD, 1 / 256, 0)}


@pytest.mark.parametrize(
    "scheme, expected",
    [
        ("sp", SP),
        ("mup", MUP),
        ("blockwise", BLOCKWISE),
        ("blockwise-approx", APPROX),
        ("blockwise-approx-large-a", APPROX | {"A": (None, 256, 0)}),
    ],
)
def test_hybrid_study_schemes(scheme, expected):
    assert_scheme(expected, HEAD_DIM**-0.5, scheme=scheme)


def test_blockwise_lrs_at_width_1024_match_paper():
    shapes = {"A_log": (2048, 16), "B.weight": (16, 2048), "C.weight": (16, 2048)}
    lrs = [
        param.get_rule(
            name, torch.empty(shape, requires_grad=True), Role(name[0]), Config(width=1024, scheme="blockwise")
        ).lr
        for name, shape in shapes.items()
    ]
    assert lrs == pytest.approx([4.0, 0.5, 0.031], abs=3e-4)


def get_switched_rules(embedding, norm, head, attention):
    rules = MUP | {
        "embedding": (1, 1 if embedding == "mup" else 1 / d, 0),
        "norm": (None, 1 / 64 if norm == "mup" else 1 / d, 0),
        "head": (1 / d if head == "mup" else FAN_IN_STD, 1 / d, 0.1),
    }
    attention_scale = 1 / HEAD_DIM if attention == "mup" else HEAD_DIM**-0.5
    return rules, attention_scale


@pytest.mark.parametrize("switches", list(itertools.product(("sp", "mup"), repeat=4)))
@pytest.mark.parametrize("scheme", ["sp-scaled", "mup"])
def test_all_16_switch_settings(scheme, switches):
    assert_scheme(
        *get_switched_rules(*switches), scheme=scheme, base_width=64, **dict(zip(SWITCHES, switches, strict=True))
    )


@pytest.mark.parametrize(
    "scheme, switches",
    [
        ("sp-scaled", "sp sp sp sp"),
        ("mup-textbook", "mup mup mup mup"),
        ("sp-embd", "mup sp sp sp"),
        ("mup-no-embd", "sp mup mup mup"),
    ],
)
def test_embedding_study_named_schemes(scheme, switches):
    assert_scheme(*get_switched_rules(*switches.split()), scheme=scheme, base_width=64)


def test_unknown_scheme_key_raises_user_error(monkeypatch):
    table = param.schemes(Config())
    monkeypatch.setattr(param, "schemes", lambda *sizes: table | {"mine": table["mup"] | {"embeding_lr": 5}})
    with pytest.raises(UserError, match="embeding_lr"):
        param.get_scheme(Config(scheme="mine"))


def test_hidden_init_as_std():
    assert_scheme(MUP | dict.fromkeys(("matrix", "B", "C"), (1 / d, 1 / d, 0.1)), HEAD_DIM**-0.5, hidden_init="std")


def test_switch_step_and_freeze_embedding():
    for scheme, lrs in ("mup-textbook", [1, 1 / d]), ("sp-scaled", [1 / d, 1]):
        before, after = (collect_hyperparameters(step, scheme=scheme, switch_step=5)[1] for step in (4, 5))
        assert [before["embedding.weight"][1], after["embedding.weight"][1]] == lrs
        assert after["head.weight"][1] == 1 / d
    assert collect_hyperparameters()[1].keys() - collect_hyperparameters(freeze_embedding=True)[1].keys() == {
        "embedding.weight"
    }


@pytest.mark.parametrize("optimizer", ["adamw", "sophia", "muon", "sgd"])
@pytest.mark.parametrize("rule, width", [("coupled", 32), ("coupled", 64), ("independent", 32), ("independent", 64)])
def test_weight_decay_with_zero_gradients(optimizer, rule, width):
    config = make_tiny_config(
        width=width, optimizer=optimizer, decay_rule=rule, weight_decay=0.01, lr=2, head_init="sp", warmup=0
    )
    model, optimizers = start_training(config)
    before = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    for tensor in model.parameters():
        tensor.grad = torch.zeros_like(tensor)
    set_lr(optimizers, config, 0)
    for step_optimizer in optimizers:
        step_optimizer.step()
    for name, tensor in model.named_parameters():
        lr = (
            param.MUON_RATIO
            if optimizer == "muon" and get_expected_role(name) == "matrix" and "dt_" not in name
            else 1 / width
        )
        decays = optimizer != "sgd" and get_expected_role(name) in ("matrix", "B", "C", "head")
        decay_fraction = 2 * 0.01 * (lr if rule == "coupled" else 1) * decays
        assert torch.allclose(tensor, before[name] * (1 - decay_fraction), rtol=1e-6, atol=0), name


@pytest.mark.parametrize("recipe, tall, wide", [("study", 2.75**0.5, 1), ("transfer", 2.75**0.5, 2.75**-0.5)])
def test_muon_recipe_lrs(recipe, tall, wide):
    lrs = {name: lr for name, (_, lr, _) in collect_hyperparameters(optimizer="muon", muon_recipe=recipe)[1].items()}
    ratio = 1 if recipe == "study" else param.MUON_RATIO
    assert lrs["blocks.1.stages.1.0.up.weight"] == pytest.approx(ratio * tall)
    assert lrs["blocks.1.stages.1.0.down.weight"] == pytest.approx(ratio * wide)
    assert lrs["head.weight"] == 1 / d
    for name in "B", "C", "dt_up", "dt_down":
        assert lrs[f"blocks.0.stages.0.0.{name}.weight"] == 1 / d


@pytest.mark.slow
@pytest.mark.parametrize("width, sp_norm", [(128, 0.6), (256, 0.9), (512, 1.2)])
def test_initial_gradient_norm_matches_table_32(width, sp_norm):
    """The norm barely depends on the vocabulary size, so this uses a small vocabulary."""
    for scheme, expected, tolerance in ("mup", math.sqrt(width / 8192), 0.02), ("sp", sp_norm, 0.1):
        sizes = {"width": width, "head_dim": 64, "seq_len": 128}
        config = make_tiny_config(arch="MT", scheme=scheme, tokenizer="gpt2-4k", **sizes)
        model, _ = start_training(config)
        batch = torch.randint(len(model.head.weight), (64, 129))
        model(batch[:, :-1], batch[:, 1:]).backward()
        gradient_norm = math.sqrt(sum(t.grad.double().square().sum() for t in model.parameters()))
        assert gradient_norm == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(
    "schedule, expected",
    [
        ("cosine", {0: 0.02, 24: 0.5, 49: 1, 50: 1, 525: 0.5, 999: 0}),
        ("wsd", {99: 0.5, 199: 1, 500: 1, 800: 1, 900: 0.5, 999: 0.005}),
    ],
)
def test_lr_schedules(schedule, expected):
    config = Config(steps=1000, schedule=schedule)
    assert {step: get_lr_multiplier(step, config) for step in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("steps, cooldown_steps", [(20, 14), (30, 21)])
def test_wsd_is_continuous_and_decays_when_warmup_overlaps_cooldown(steps, cooldown_steps):
    config = Config(recipe="fast", steps=steps)
    multipliers = [get_lr_multiplier(step, config) for step in range(steps)]
    max_slope = max(1 / 20, 1 / cooldown_steps)
    assert all(abs(b - a) <= max_slope + 1e-12 for a, b in itertools.pairwise([0, *multipliers, 0]))
    assert multipliers[:5] == pytest.approx([step / 20 for step in (1, 2, 3, 4, 5)])
    assert multipliers[-5:] == pytest.approx([remaining / cooldown_steps for remaining in (5, 4, 3, 2, 1)])


def test_fast_recipe_rules():
    sizes = {"recipe": "fast", "depth": 8, "batch_size": 256, "seq_len": 128, "steps": 100}
    run_factor = (32 * 4) ** 0.2  # 32 times the reference's batch, and a quarter of its steps
    tensors = collect_hyperparameters(**sizes)[1]
    muon = 0.065 / 2**0.25 * run_factor
    expected = {  # the std, the LR, and whether it decays
        "embedding.weight": (1, 0.33 * run_factor, False),
        "head.weight": (FAN_IN_STD, 2 / d * run_factor, False),
        "value_embedding.weight": (1, 0.33 * run_factor, False),
        "bigram_embedding.weight": (0, 0.3 * 0.33 * run_factor, False),
        "blocks.1.stages.0.0.key_shift": (0, 0.02 * run_factor, False),
        "norm.weight": (0, 0.02 * run_factor, False),
        "blocks.0.stages.0.0.D": (0, 0.02 * run_factor, False),
        "blocks.0.stages.0.0.B.weight": (FAN_IN_STD, run_factor / d, True),
        "blocks.1.stages.0.0.q.weight": (FAN_IN_STD, muon, True),
        "blocks.1.stages.0.0.out.weight": (0, muon / 2, True),
        "blocks.1.stages.1.0.down.weight": (0, muon / 2 / 2.75**0.5, True),
    }
    for name, (std, lr, decays) in expected.items():
        tensor, actual_lr, decay = tensors[name]
        assert (tensor.std().item(), actual_lr) == (pytest.approx(std, rel=0.08), pytest.approx(lr)), name
        assert 2 * actual_lr * decay == pytest.approx(decays / 100), name  # by a factor of e over the 100 steps
    fast = Config(recipe="fast", steps=1000)
    assert [get_lr_multiplier(step, fast) for step in (9, 19, 300, 650)] == pytest.approx([0.5, 1, 1, 0.5])


def test_explicit_settings_override_recipe():
    config = Config(recipe="fast", optimizer="adamw", warmup=0.5, zero_out=False, steps=100)
    assert (config.optimizer, config.zero_out, config.beta2) == ("adamw", False, 0.99)
    assert get_lr_multiplier(24, config) == 0.5


@pytest.mark.parametrize("scheme, scale, lr", [("sp", 1, 1), ("mup", 1 / d, 1), ("sp-scaled", 1 / d, 1 / d)])
def test_tied_head_uses_embedding_rules_and_scaled_logits(scheme, scale, lr):
    model, tensors = collect_hyperparameters(tie=True, scheme=scheme)
    assert "head.weight" not in tensors and tensors["embedding.weight"][1:] == (lr, 0)
    features = model.compute_hidden(torch.arange(8)[None])
    assert features.square().mean().sqrt().item() == pytest.approx(scale, rel=0.01)
