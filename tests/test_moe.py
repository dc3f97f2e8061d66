"""Block E, and the FLOPs of layers that have no formula."""

import copy

import pytest
import torch
import torch.nn.functional as F
from conftest import make_resolved_config, make_tiny_config, read_curve, relative_error
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import layers
from config import UserError
from extra_layers.moe import MoE
from model import BLOCKS
from probes.scaling import check_blocks
from train import train
from training.flops import count_token_flops


def run_each_token(layer, x):
    outputs = []
    for token in x.flatten(0, 1):
        scores = (layer.router.weight @ token).sigmoid()
        scores = scores / scores.mean() / 2
        y = layer.shared(token, None)
        for e in (scores + layer.bias).argsort(descending=True)[: layer.k]:
            y = y + scores[e] * (layer.down[e] @ (F.silu(layer.gate[e] @ token) * (layer.up[e] @ token)))
        outputs.append(y)
    return torch.stack(outputs).view_as(x)


@given(st.integers(1, 3), st.integers(0, 6), st.integers(1, 9), st.sampled_from([8, 24]), st.integers(0, 9))
@example(2, 6, 9, 24, 0)
def test_experts_equal_a_loop_in_float64(active_count, spare_count, length, width, empty_index):
    torch.manual_seed(length)
    expert_count = active_count + spare_count
    layer = MoE(make_tiny_config(width=width, experts=expert_count, active_experts=active_count))
    for tensor in layer.parameters():
        nn.init.normal_(tensor, 0, 0.2)
    layer.bias.data[empty_index % expert_count] = -9
    reference = copy.deepcopy(layer).double()
    x = torch.randn(2, length, width, requires_grad=True)
    exact_x = x.detach().double().requires_grad_()
    y, expected = layer(x, layers.Context()), run_each_token(reference, exact_x)
    dy = torch.randn_like(y)
    y.backward(dy)
    expected.backward(dy.double())
    assert relative_error(y, expected) < 1e-5 and relative_error(x.grad, exact_x.grad) < 1e-5
    for (name, tensor), exact in zip(layer.named_parameters(), reference.parameters(), strict=True):
        if name == "router.weight" and expert_count == 1:  # the score of a single expert is the constant ½
            assert not tensor.grad.any()
        else:
            assert name == "bias" or relative_error(tensor.grad, exact.grad) < 1e-5, name
    assert layer.up.grad[empty_index % expert_count].any() == (spare_count == 0)


@pytest.mark.parametrize("settings", [{"recipe": "fast"}, {"optimizer": "sgd"}, {"optimizer": "sophia"}, {}], ids=str)
def test_biases_balance_the_load(tmp_path, settings):
    train(make_tiny_config(arch="E", depth=1, steps=200, batch_size=8, out=tmp_path, **settings), quiet=True)
    assert sum(read_curve(tmp_path, "max_load")[-20:]) / 20 < 2.5  # 4 if every token chose the same two


@pytest.mark.parametrize("settings, message", [(dict(active_experts=9), "exceeds"), (dict(width=36, head_dim=4), "8")])
def test_invalid_sizes_are_errors(settings, message):
    with pytest.raises(UserError, match=message):
        MoE(make_tiny_config(**settings))


class LoopMoE(nn.Module):
    """It reads its tensors' values, so it cannot run on the meta device."""

    def __init__(self, config):
        super().__init__()
        self.router = layers.Linear(config.width, config.experts)
        self.experts = nn.ModuleList(layers.SwiGLU(config) for _ in range(config.experts))

    def forward(self, x, context):
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(1).topk(2)
        y = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(choices == index)
            y.index_add_(0, rows, expert(tokens[rows], context) * weights[rows, slots, None])
        return y.view_as(x)


class OwnAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.qkv = layers.Linear(config.width, 3 * config.width)
        self.out = layers.Linear(config.width, config.width)

    def forward(self, x, context):
        return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, 2), is_causal=True))


def build_windowed_attention(config):
    layer = layers.Attention(config)
    layer.window = 16
    return layer


@pytest.mark.parametrize("expert_count", [2, 8, 64])
def test_flops_are_those_that_are_executed(monkeypatch, expert_count):
    def count_block_flops(arch, layer=None):
        if layer:
            monkeypatch.setitem(BLOCKS, arch, [[layer]])
        config = make_tiny_config(arch=arch, width=64, depth=1, seq_len=128, experts=expert_count)
        return count_token_flops(config) - 6 * 64 * 256

    router_flops = 6 * 64 * expert_count
    assert count_block_flops("E") == count_block_flops("T") + router_flops
    assert count_block_flops("X", LoopMoE) == 2 * 6 * 3 * 64 * 176 + router_flops
    assert count_block_flops("X", OwnAttention) == count_block_flops("X", layers.Attention)
    mean_key_count = sum(min(position + 0.5, 16) for position in range(128)) / 128
    assert count_block_flops("X", build_windowed_attention) == 6 * 4 * 64**2 + 12 * 64 * mean_key_count


def test_builtin_layer_inside_another_counts_once_per_call(monkeypatch):
    class Repeated(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.layers = nn.ModuleList([layers.Attention(config), layers.Mamba1(config), layers.Mamba1(config)])
            self.scale = (config.depth - 1) ** -0.5

        def forward(self, x, context):
            for layer in self.layers[0], self.layers[0], self.layers[1]:
                x = layer(x, context)
            return x * self.scale

    monkeypatch.setitem(BLOCKS, "X", [[Repeated]])
    monkeypatch.setitem(BLOCKS, "Y", [[layers.Attention], [layers.Attention], [layers.Mamba1]])
    assert count_token_flops(make_tiny_config(arch="X")) == count_token_flops(make_tiny_config(arch="Y"))
    make_resolved_config(arch="X")  # the memory plan also builds it at its true depth


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["ME", "MX"])
@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_experts_pass_the_check(monkeypatch, arch, recipe):
    monkeypatch.setitem(BLOCKS, "X", [[layers.Attention], [LoopMoE]])
    result, text = check_blocks({"arch": arch, "recipe": recipe}, [64, 128, 256])
    assert result["passed"], text
