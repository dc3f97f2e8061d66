"""probe.py check and check_scaling, on planted faults and on correct models; and the checks of the other commands."""

import itertools
import json
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import build_command, make_resolved_config, make_tiny_config
from torch import nn

import evaluate
import model as model_module
import sweep
from config import Config, UserError
from examples.external_models import MODEL_NAMES, build_external_model
from layers import Linear
from ops.attention import causal_attention, plain_attention
from probes.scaling import check_blocks, check_scaling
from sample import generate
from train import train
from training import model_checks
from training.flops import build_cached_meta_model
from training.resolve import start_training

WIDTHS = [32, 128]


class FaultyLayer(nn.Module):
    """An MLP with one fault."""

    def __init__(self, config, fault):
        super().__init__()
        d = config.width
        self.fault = fault
        self.up = Linear(d, d)
        self.out = Linear(d, d)
        if fault in ("looks ahead", "ignores the cache"):
            self.conv = nn.Conv1d(d, d, 4, groups=d)
        if fault == "looks ahead":  # the identity, so that only training would make it read the next token
            self.conv.weight.data = torch.tensor([0.0, 0, 1, 0]).repeat(d, 1, 1)
        if fault == "normalizes over the length":
            self.norm = nn.BatchNorm1d(d)
        if fault == "has an unused tensor":
            self.unused = nn.Parameter(torch.ones(d))
        if fault == "has a matrix with a vector's LR":
            self.matrix = nn.Parameter(torch.randn(d, d) / d**0.5)
            self.roles = {"matrix": "small"}
        if fault == "has a table with a matrix's LR":
            self.table = nn.Parameter(torch.randn(32, d))
            self.roles = {"table": "hidden"}

    def forward(self, x, context):
        h = self.up(x)
        d = x.shape[2]
        faults = {
            "looks ahead": lambda: self.conv(F.pad(h.mT, (2, 1))).mT,
            "ignores the cache": lambda: self.conv(F.pad(h.mT, (3, 0))).mT,
            "normalizes over the length": lambda: self.norm(h.mT).mT,
            "detaches": h.detach,
            "has a matrix with a vector's LR": lambda: h @ self.matrix,
            "has a table with a matrix's LR": lambda: h + self.table[torch.arange(h.shape[1]) % 32],
            "sums over the width": lambda: h * x.square().sum(2, keepdim=True),
            "multiplies by the width's root": lambda: h * d**0.5,
            "divides by the width": lambda: h / d,
            "takes a negative number's root": lambda: torch.where(h > 0, h.sqrt(), h),
        }
        return self.out(F.gelu(faults.get(self.fault, lambda: h)()))


@pytest.fixture
def inject_fault(monkeypatch):
    def add_block(fault):
        monkeypatch.setitem(model_module.BLOCKS, "R", [[lambda config: FaultyLayer(config, fault)]])
        build_cached_meta_model.cache_clear()

    return add_block


def list_failures(result):
    checks = {name: result[name] for name in ("causality", "cache")} | result["tensors"]
    return {name.removeprefix("blocks.1.stages.0.0."): x["fix"] for name, x in checks.items() if not x["passed"]}


@pytest.mark.parametrize(
    "fault, name, fix",
    [
        ("looks ahead", "causality", "FaultyLayer in block R"),
        ("normalizes over the length", "causality", "FaultyLayer in block R"),
        ("ignores the cache", "cache", "FaultyLayer in block R"),
        ("has an unused tensor", "unused", "no gradient"),
        ("detaches", "up.weight", "no gradient"),
        ("takes a negative number's root", "up.weight", "not finite"),
        ("has a matrix with a vector's LR", "matrix", "the role hidden"),
        ("sums over the width", "out.weight", "grows"),
        ("multiplies by the width's root", "out.weight", "grows"),
        ("divides by the width", "out.weight", "vanishes"),
    ],
)
@pytest.mark.parametrize("settings", [{"recipe": "fast"}, {"scheme": "mup-textbook"}])
def test_check_finds_planted_fault(inject_fault, fault, name, fix, settings):
    if fault == "has a matrix with a vector's LR" and "scheme" in settings:
        fault, name, fix = "has a table with a matrix's LR", "table", "the role embedding"  # there, vectors get η/d too
    inject_fault(fault)
    result, _ = check_blocks({"arch": "FR", "device": "cpu"} | settings, WIDTHS)
    assert not result["passed"] and fix in list_failures(result)[name]


@pytest.mark.parametrize("blocks", [{"arch": "TMHNFAGDP"}, {"arch": "MT", "mamba": 3, "tie": True}])
@pytest.mark.parametrize("settings", [{"recipe": "fast"}, {"scheme": "mup-textbook"}])
def test_check_passes_our_blocks(blocks, settings):
    result, _ = check_blocks(blocks | settings | {"device": "cpu", "head_dim": 8}, WIDTHS)
    assert list_failures(result) == {}


@pytest.mark.slow
def test_check_command_exits_with_1_under_sp():
    command = build_command("probe.py", *"check --arch T --scheme sp --width 32 128 --json".split())
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert "does not scale its LR" in list_failures(json.loads(process.stdout))["blocks.0.stages.1.0.up.weight"]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_check_scaling_passes_external_models(name):
    batch = torch.randint(256, (4, 33), generator=torch.Generator().manual_seed(0))

    def compute_loss(model):
        return F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())

    config = Config(recipe="fast", depth=2)
    report = check_scaling(lambda width: build_external_model(name, width, 32), compute_loss, config, WIDTHS)
    assert report, report


@pytest.mark.parametrize("recipe", ["paper", "fast"])  # under `fast`, the output projection starts at zero
def test_train_and_sweep_refuse_a_noncausal_layer(inject_fault, tmp_path, recipe):
    inject_fault("looks ahead")
    with pytest.raises(UserError, match=r"FaultyLayer in block R \(blocks.1.stages.0.0\) is not causal"):
        train(make_tiny_config(arch="MR", recipe=recipe, out=tmp_path / "run"))
    with pytest.raises(UserError, match="FaultyLayer"):
        sweep.sweep(arch=["MT", "MR"], recipe=recipe, depth=2, width=[64, 128], out=tmp_path / "sweep")
    assert not list(tmp_path.iterdir())


def test_generation_without_a_consistent_cache_equals_the_full_forward_pass(inject_fault, capsys):
    inject_fault("ignores the cache")
    model = start_training(make_resolved_config(arch="MR", scheme="sp"))[0].eval()
    assert "FaultyLayer" in model_checks.find_inconsistent_cache(model)
    expected = [1, 2, 3]
    for _ in range(8):
        expected.append(int(model.logits(torch.tensor([expected]))[0, -1].argmax()))
    assert [x for x, _ in itertools.islice(generate(model, [[1, 2, 3], [4]], temperature=0), 8)] == expected[3:]
    assert "full forward pass" in capsys.readouterr().err


class RunningMean(nn.Module):
    """Its cache has a window, and its full forward pass has none."""

    def __init__(self, config):
        super().__init__()
        self.window = config.seq_len

    def forward(self, x, context):
        length = x.shape[1]
        if context.cache is not None:
            x = torch.cat([context.cache.get(self, x[:, :0]), x], 1)
            context.cache[self] = x[:, -self.window :]
        return (x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None])[:, -length:]


def test_cache_is_checked_beyond_the_training_length(monkeypatch):
    monkeypatch.setitem(model_module.BLOCKS, "W", [[RunningMean]])
    model, _ = start_training(make_resolved_config(arch="W"))
    assert "RunningMean" in model_checks.find_inconsistent_cache(model)


def test_position_losses_equal_cached_decoding_past_the_training_length():
    model = start_training(make_resolved_config(scheme="sp", seq_len=16))[0].eval()
    tokens = np.random.default_rng(0).integers(256, size=125)
    losses = evaluate.compute_position_losses(model, tokens, 40)
    cache = {}
    second = torch.tensor(tokens[40:81])
    logits = torch.cat([model.logits(token[None, None], cache)[0] for token in second[:-1]])
    assert losses.shape == (3, 40)
    assert losses[1] == pytest.approx(F.cross_entropy(logits, second[1:], reduction="none").tolist(), abs=1e-4)
    rows = [line.split() for line in evaluate.format_position_losses(losses, 16)]
    assert [row[0] for row in rows[1:-1]] == ["1-1", "2-2", "3-4", "5-8", "9-16", "17-32", "33-40"]
    assert rows[-2][1] == f"{losses[:, 32:].mean():.4f}" and "past" in rows[-3] and "past" not in rows[-4]
    with pytest.raises(UserError, match="the text has 125"):
        evaluate.compute_position_losses(model, tokens, 125)


@pytest.mark.parametrize("past_count", [0, 70])
def test_blockwise_attention_equals_its_definition(past_count):
    q, k, v = torch.randn(3, 1, 2100 + past_count, 1, 4, dtype=torch.float64)
    q = q[:, past_count:]
    torch.testing.assert_close(causal_attention(q, k, v, 0.5, 100), plain_attention(q, k, v, 0.5, 100))
