"""The model against the hybrid study's parameter counts, against transformers, and with and without a cache."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from conftest import make_tiny_config, relative_error
from torch import nn

import param
from config import Config, UserError
from extra_layers.deltanet import GatedDeltaNet
from extra_layers.mamba3 import Mamba3
from interop import hf_conversion
from layers import Context, Mamba1
from model import BLOCKS, Model, get_block_letters, get_expand_factors, hash_bigrams
from trainer import configure_compiler
from training.flops import build_meta_model, count_parameters
from training.resolve import start_training

# The hybrid study's sizes: (depth, width) → millions of parameters.
PARAMETER_COUNTS = {
    "HHHH": {
        (16, 256): 71.2, (16, 512): 181.2, (16, 1024): 517.6, (16, 2048): 1655.9,
        (8, 256): 61.3, (32, 1024): 829.8,
    },
    "MHMH": {
        (16, 1024): 414.8, (16, 2048): 1244.9, (8, 256): 58.1, (32, 1024): 624.3,
        (48, 1024): 833.7, (64, 1024): 1043.1, (96, 1024): 1462.0, (128, 1024): 1880.9,
    },
    "GTGT": {(16, 256): 59.9, (16, 512): 136.9, (16, 1024): 341.9},
}  # fmt: skip


@pytest.fixture(autouse=True)
def fail_on_kernel_mismatch(capsys):
    """A kernel that differs from its definition is replaced by it, which would hide the fault from these tests."""
    yield
    assert "differs from its definition" not in capsys.readouterr().err


@pytest.mark.parametrize("arch", PARAMETER_COUNTS)
def test_parameter_counts_match_hybrid_study(arch):
    for (depth, width), millions in PARAMETER_COUNTS[arch].items():
        model = build_meta_model(Config(arch=arch, depth=depth, width=width, data="wikitext103"))
        assert round(count_parameters(model) / 1e6, 1) == millions, (depth, width)


def test_parameter_counts_with_neox_tokenizer_and_of_one_mamba_layer():
    assert round(count_parameters(build_meta_model(Config(width=1024, tokenizer="gpt-neox"))) / 1e6, 1) == 312.5
    counts = [count_parameters(Mamba1(Config(width=512, expand=factor))) for factor in (1, 2, 4)]
    assert counts == [847_360, 1_694_720, 3_389_440]


def test_named_layouts_and_expand_patterns():
    assert get_block_letters(Config(arch="nemotron-h")) == "NFNFNFNFAFNFNFNF"
    assert get_block_letters(Config(arch="nemotron-h", depth=32)) == "NFNFNFNFNFNFNFNFAFNFNFNFNFNFNFNF"
    assert get_block_letters(Config(arch="jamba")) == "MMMMMMMTMMMMMMMT"
    patterns = {
        "alternating": [1, 4, 1, 4, 1, 4],
        "tapering": [1, 1, 2, 2, 4, 4],
        "reverse": [4, 4, 2, 2, 1, 1],
        "3,1,2": [3, 1, 2] * 2,
    }
    for name, factors in patterns.items():
        config = Config(arch="M", depth=6, expand=name, grow_state=True)
        assert get_expand_factors(config) == factors
        shapes = [block.stages[0][0].A_log.shape for block in build_meta_model(config).blocks]
        assert shapes == [(256 * factor, 16 * factor) for factor in factors]


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"arch": "MXH"}, "unknown block letter 'X'"),
        ({"arch": "MHMH", "depth": 2}, "shorter than the pattern"),
        ({"width": 100}, "100 is not a multiple of 64"),
        ({"arch": "A", "width": 128}, "--kv-ratio"),
        ({"arch": "nemotron-h", "depth": 5}, "even --depth"),
        ({"arch": "N", "zoh": True}, "no meaning"),
        ({"mamba": 2, "scheme": "blockwise"}, "no meaning"),
        ({"mamba": 3, "scheme": "blockwise"}, "no meaning"),
        ({"arch": "D", "scheme": "blockwise"}, "no meaning"),
        ({"mamba": 3, "zoh": True}, "no meaning"),
        ({"mamba": 3, "state_size": 6}, "4 divides"),
        ({"arch": "P", "head_dim": 4}, "8 divides"),
        ({"batch_size": 10**8}, "--batch-size"),
        ({"batch_size": 10**6, "seq_len": 10**4}, "tokens per step"),
        ({"threads": 10**10}, "--threads"),
        ({"freeze_embedding": True, "switch_step": 5}, "no meaning"),
        ({"grow_state": True, "width": 4096}, "limit is 256"),
        ({"scheme": "muP"}, "choose from sp, mup"),
        ({"lr": float("nan")}, "--lr nan"),
        ({"width": 2.5}, "--width 2.5"),
    ],
)
def test_invalid_settings_raise_user_error(overrides, message):
    with pytest.raises(UserError, match=message):
        config = Config(**overrides)
        param.rules(build_meta_model(config), config)


def test_replacing_the_recipe_raises_user_error():
    with pytest.raises(UserError, match="recipe='fast'"):
        replace(Config(), recipe="fast")
    assert replace(Config(recipe="fast"), width=64) == Config(recipe="fast", width=64)


def build_random_model(config):
    """Adds noise to every parameter, so that swapping any two of them changes the output."""
    torch.manual_seed(0)
    model = Model(config, 256)
    param.initialise(model, config)
    for tensor in model.parameters():
        tensor.data += 0.05 * torch.randn_like(tensor)
    return model


def test_baseline_parameter_counts_match_published_models():
    pythia = Config(arch="P", width=1024, depth=24, tokenizer="gpt-neox")
    assert count_parameters(build_meta_model(pythia)) == 405_334_016
    # Mamba-370M pads its vocabulary to 50,280, and ours is padded to Pythia's 50,304.
    mamba = Config(arch="M", width=1024, depth=48, tokenizer="gpt-neox", tie=True)
    assert count_parameters(build_meta_model(mamba)) - 24 * 1024 == 371_516_416


@pytest.mark.parametrize(
    "overrides",
    [
        {"arch": "M", "tie": True, "scheme": "mup"},
        {"arch": "T"},
        {"arch": "T", "kv_ratio": 2, "scheme": "mup-textbook"},
        {"arch": "T", "qk_norm": True, "scheme": "mup-textbook"},
        {"arch": "N"},
        {"arch": "H", "mamba": 2},
        {"arch": "P"},
        {"arch": "nemotron-h", "depth": 6},
    ],
    ids=str,
)
def test_outputs_and_gradients_match_transformers(overrides):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = build_random_model(make_tiny_config(**{"width": 64, "scheme": "sp", "seq_len": 45} | overrides))
    family = hf_conversion.get_model_family(model.config)
    settings = hf_conversion.convert_settings(model.config, family)
    settings |= {"vocab_size": len(model.head.weight), "pad_token_id": None}
    hf_model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    weights = hf_conversion.convert_weights(model, family)
    assert weights.keys() == dict(hf_model.named_parameters()).keys()

    batch = torch.randint(256, (3, 46))
    logits = torch.func.functional_call(hf_model, weights, batch[:, :-1], {"use_cache": False}).logits
    assert relative_error(model.logits(batch[:, :-1]), logits.double()) < 1e-5
    losses = (
        model(batch[:, :-1], batch[:, 1:]),
        F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()),
    )
    for a, b in zip(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses), strict=True):
        assert relative_error(a, b.double()) < 1e-4


CACHE_CASES = [{"arch": letter} for letter in BLOCKS] + [{"zoh": True}, {"mamba": 2}, {"mamba": 3}, {"kv_ratio": 2}]
CACHE_CASES += [{"arch": "TP", "qk_norm": True, "tie": True}]


@pytest.mark.parametrize("overrides", CACHE_CASES + [{"scheme": scheme} for scheme in param.schemes(Config())], ids=str)
@torch.no_grad()
def test_cached_decoding_matches_full_forward_beyond_training_length(overrides):
    model = build_random_model(make_tiny_config(width=64, seq_len=16, **overrides))
    tokens = torch.randint(256, (2, 40))
    cache = {}
    chunks = tokens.split([1, 6, *[1] * 13, 18, 1, 1], 1)
    cached_logits = torch.cat([model.logits(chunk, cache) for chunk in chunks], 1)
    logits = model.logits(tokens)
    assert relative_error(cached_logits, logits.double()) < 1e-5
    expected_loss = F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:]).item()
    assert model(tokens[:, :-1], tokens[:, 1:]).item() == pytest.approx(expected_loss, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", ["compiled", "bfloat16", "recomputed"])
@pytest.mark.parametrize("mamba", [1, 3])
def test_execution_modes_match_float64_gradients(device, mode, mamba):
    config = make_tiny_config(arch="HNGFADPM", depth=8, width=64, qk_norm=True, tie=True)
    config = replace(config, mamba=3, arch="M", depth=1) if mamba == 3 else config
    overrides = {"bfloat16": {"dtype": "bfloat16"}, "recomputed": {"recompute": True}}.get(mode, {})
    reference = build_random_model(config).double()
    model = build_random_model(replace(config, **overrides)).to(device)
    configure_compiler()
    # Under aot_eager, torch infers wrong strides for softplus_backward in Mamba-3. Inductor decomposes that operator.
    cpu_backend = "aot_eager_decomp_partition" if mamba == 3 else "aot_eager"
    for block in model.blocks if mode == "compiled" else ():  # fullgraph makes a graph break an error
        block.compile(fullgraph=True, dynamic=False, backend="inductor" if device == "cuda" else cpu_backend)
    batch = torch.randint(256, (3, 33))
    reference(batch[:, :-1], batch[:, 1:]).backward()
    model(batch[:, :-1].to(device), batch[:, 1:].to(device)).backward()
    for (name, a), b in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert relative_error(a.grad, b.grad) < (0.1 if mode == "bfloat16" else 1e-4), name


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recompute", [False, True])
def test_torch_linear_and_conv1d_work_in_bfloat16(device, recompute, monkeypatch):
    output_dtypes = set()

    class TorchLayer(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.up = nn.Linear(config.width, 16)
            self.conv = nn.Conv1d(16, config.width, 3)

        def forward(self, x, context):
            hidden = self.up(x)
            y = self.conv(F.pad(hidden.mT, (2, 0))).mT
            output_dtypes.update([hidden.dtype, y.dtype])
            return y

    monkeypatch.setitem(BLOCKS, "X", [[TorchLayer]])
    config = make_tiny_config(arch="XM", scheme="sp")
    model = build_random_model(replace(config, dtype="bfloat16", recompute=recompute)).to(device)
    reference = build_random_model(config).double()
    batch = torch.randint(256, (3, 33))
    model(batch[:, :-1].to(device), batch[:, 1:].to(device)).backward()
    assert output_dtypes == {torch.bfloat16}
    reference(batch[:, :-1], batch[:, 1:]).backward()
    for (name, actual), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert actual.grad.dtype == torch.float32
        assert relative_error(actual.grad, expected.grad) < 0.1, name


def test_gated_deltanet_matches_olmo_hybrid():
    from transformers import OlmoHybridConfig
    from transformers.models.olmo_hybrid.modeling_olmo_hybrid import OlmoHybridGatedDeltaNet

    layer = build_random_model(make_tiny_config(arch="D", depth=1, scheme="sp")).blocks[0].stages[0][0]
    assert isinstance(layer, GatedDeltaNet)
    sizes = {f"linear_{name}": 16 for name in ("key_head_dim", "value_head_dim")}
    sizes |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
    hf_config = OlmoHybridConfig(hidden_size=32, num_attention_heads=2, linear_allow_neg_eigval=False, **sizes)
    names = {"q": "q", "k": "k", "v": "v", "dt": "a", "beta": "b", "gate": "g", "out": "o"}
    weights = {f"{hf_name}_proj.weight": getattr(layer, name).weight for name, hf_name in names.items()}
    weights |= {"conv1d.weight": layer.conv.taps[:, None], "o_norm.weight": layer.norm.weight}
    weights |= {"A_log": layer.A_log, "dt_bias": layer.dt_bias}

    x, dy = torch.randn(2, 2, 75, 32)
    expected = torch.func.functional_call(OlmoHybridGatedDeltaNet(hf_config, 0), weights, x, strict=True)
    y = layer(x, Context(None, None, 1, None))
    assert relative_error(y, expected.double()) < 1e-5
    for a, b in zip(*(torch.autograd.grad(out, list(layer.parameters()), dy) for out in (y, expected)), strict=True):
        assert relative_error(a, b.double()) < 1e-4


@torch.no_grad()
def test_mamba3_matches_complex_recurrence():
    """This recurrence rotates the state, whereas the layer rotates q and k by the cumulative angle."""
    model = build_random_model(make_tiny_config(arch="M", mamba=3, depth=1, state_size=8, scheme="sp")).double()
    layer = model.blocks[0].stages[0][0]
    assert isinstance(layer, Mamba3)
    x = torch.randn(40, 32, dtype=torch.float64)
    state = previous_update = torch.zeros(4, 4, 16, dtype=torch.complex128)  # (heads, N_x / 2, head_dim)
    outputs = []
    for token in x:
        delta = torch.log1p((layer.dt(token) + layer.dt_bias).exp())
        rate = layer.rate(token)
        A = -torch.where(rate >= 0, 1 + rate, 1 / (1 - rate)).clamp(min=1e-4)
        angles = torch.cat([torch.pi * layer.angles(token).tanh(), torch.zeros(2)])
        transition = torch.exp(delta[:, None] * (A[:, None] - 1j * angles))[..., None]
        k = torch.view_as_complex((layer.B_norm(layer.B(token)) + layer.B_bias).view(4, 4, 2))
        q = torch.view_as_complex((layer.C_norm(layer.C(token)) + layer.C_bias).view(4, 4, 2))
        u = layer.in_x(token).view(4, 16)
        blend = layer.blend(token).sigmoid()[:, None, None]
        step_size = delta[:, None, None]
        update = k[..., None] * u[:, None]
        state = transition * (state + (1 - blend) * step_size * previous_update) + blend * step_size * update
        previous_update = update
        y = (q.conj()[..., None] * state).real.sum(1) + layer.D[:, None] * u
        outputs.append(layer.out(y.flatten() * F.silu(layer.in_z(token))))
    assert relative_error(layer(x[None], Context(None, None, 1, None))[0], torch.stack(outputs)) < 1e-10


def test_fast_attention_matches_its_equations_in_float64():
    config = make_tiny_config(recipe="fast", arch="A", depth=1, head_dim=4, kv_ratio=2, zero_out=False)
    model = start_training(replace(config, mimetic_init=True))[0].double()
    layer = model.blocks[0].stages[0][0]
    assert torch.equal(layer.k.weight.view(4, 4, 32), layer.q.weight.view(8, 4, 32)[::2])  # the mimetic init
    torch.nn.init.uniform_(layer.key_shift)
    torch.nn.init.normal_(model.bigram_embedding.weight)
    tokens = torch.tensor([5, 9, 7, 5, 9, 9, 5])

    rows = hash_bigrams(tokens[None], None)[0] % 16384
    assert rows[1] == rows[4] and len(set(rows.tolist())) == 6  # only the pair 5 9 repeats
    x = model.embedding.weight[tokens] + model.bigram_embedding.weight[rows]
    h = model.blocks[0].norms[0](x)
    q, k = layer.q(h).view(7, 8, 4), layer.k(h).view(7, 4, 4)
    v = (layer.v(h) + model.value_embedding.weight[tokens, :16]).view(7, 4, 4)
    k = torch.stack([(1 - layer.key_shift) * k[t] + (layer.key_shift * k[t - 1] if t else 0) for t in range(7)])
    y = [(k[: t + 1, i // 2] @ q[t, i] / 2).softmax(0) @ v[: t + 1, i // 2] for t in range(7) for i in range(8)]
    gates = 2 / (1 + (-h @ layer.gate.weight.T).exp())
    expected = model.head(model.norm(x + layer.out((gates.view(56, 1) * torch.stack(y)).view(7, 32))))
    torch.testing.assert_close(model.logits(tokens[None])[0], expected)
    cache = {}
    torch.testing.assert_close(torch.cat([model.logits(token[None, None], cache)[0] for token in tokens]), expected)


def test_cache_holds_no_view_of_the_input():
    model = build_random_model(make_tiny_config(recipe="fast"))
    tokens = torch.randint(256, (1, 8))
    buffer = torch.empty(1, 1, dtype=torch.long)
    cache = {}
    cached_logits = torch.cat([model.logits(buffer.copy_(token), cache) for token in tokens.split(1, 1)], 1)
    assert relative_error(cached_logits, model.logits(tokens).double()) < 1e-5
