"""The roles that param.rules gives the tensors of other people's models."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import param
from config import Config, UserError
from examples.external_models import MODEL_NAMES, build_external_model
from model import BLOCKS, Model
from optim import make_optimizers, set_lr

d = 64


def build_language_model(layer, width=d):
    return nn.ModuleDict({"table": nn.Embedding(99, width), "layer": layer, "decoder": nn.Linear(width, 99)})


def build_bare_layer(**shapes):
    layer = nn.Module()
    for name, shape in shapes.items():
        layer.register_parameter(name, nn.Parameter(torch.randn(shape)))
    return layer


def get_roles(model, base_model=None, **settings):
    return {name: rule.role for name, rule in param.rules(model, Config(width=d, **settings), base_model).items()}


@pytest.mark.parametrize(
    "layer, expected",
    [
        (nn.MultiheadAttention(d, 4, add_bias_kv=True), "hidden small small small hidden small"),
        (nn.MultiheadAttention(d, 4, kdim=2 * d, bias=False), "hidden hidden hidden hidden"),
        (nn.LSTM(d, 96, proj_size=d), "hidden hidden small small hidden"),
        (nn.GRUCell(d, d), "hidden hidden small small"),
        (nn.Conv1d(d, d, 4, groups=d), "small small"),
        (nn.Conv2d(d, d, 3), "hidden small"),
        (nn.utils.parametrizations.weight_norm(nn.Conv1d(d, d, 3)), "small small hidden"),
        (nn.ModuleDict({"roles": nn.Embedding(3, d)}), "embedding"),
        (nn.LayerNorm([4, 16]), "norm small"),
        (nn.Embedding(128, d), "embedding"),
        (build_bare_layer(mix=(d, d), stack=(8, d, 4 * d), gain=(1, 1, d)), "hidden hidden small"),
        (build_bare_layer(pos_embed=(1, 128, d)), "embedding"),
    ],
)
def test_roles_of_torch_modules(layer, expected):
    roles = get_roles(build_language_model(layer))
    assert " ".join(roles.values()) == f"embedding {expected} head small"


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_external_models_have_one_head_and_zero_initialized_output_projections(name):
    model = build_external_model(name, d, 32)
    rules = param.rules(model, Config(recipe="fast", width=d, depth=2))
    roles = [rule.role for rule in rules.values()]
    assert (roles.count("head"), roles.count("embedding")) == (1, 2 if name in ("gpt2", "encoder") else 1)
    outputs_per_block = {"mamba2": 1, "qwen3-next": 3}.get(name, 2)  # Qwen3-Next also has a shared expert
    assert sum(rule.std == 0 for rule in rules.values()) == 2 * outputs_per_block
    for tensor_name, tensor in model.named_parameters():  # every tensor that is large in two dimensions is scaled
        if sorted(tensor.shape)[-2:][0] >= d and tensor.ndim > 1:
            assert rules[tensor_name].role in ("hidden", "embedding", "head"), tensor_name


def test_transposed_weights_get_the_same_muon_lr_as_linear_ones():
    config = Config(recipe="fast", width=d, depth=2)
    gpt2 = param.rules(build_external_model("gpt2", d, 32), config)
    encoder = param.rules(build_external_model("encoder", d, 32), config)
    assert gpt2["transformer.h.0.mlp.c_fc.weight"] == encoder["encoder.layers.0.linear1.weight"]
    assert gpt2["transformer.h.0.mlp.c_proj.weight"] == encoder["encoder.layers.0.linear2.weight"]


def test_stacked_experts_get_the_updates_of_separate_matrices():
    stacked = build_bare_layer(experts=(3, 2 * d, d))
    separate = nn.ModuleList(nn.Linear(d, 2 * d, bias=False) for _ in range(3))
    gradients = torch.randn(3, 2 * d, d)
    for layer, layer_gradients in (stacked, [gradients]), (separate, gradients):
        for tensor, gradient in zip(layer.parameters(), layer_gradients, strict=True):
            nn.init.zeros_(tensor)
            tensor.grad = gradient.clone()
        config = Config(width=d, optimizer="muon")
        optimizers = make_optimizers(build_language_model(layer), config)
        set_lr(optimizers, config, 100)
        optimizers[1].step()
    assert stacked.experts.any()
    torch.testing.assert_close(stacked.experts, torch.stack(list(separate.parameters())))


@given(st.integers(2, 40), st.booleans(), st.booleans())
def test_base_model_settles_a_tensor_by_the_dimensions_that_grow(size, rows_grow, columns_grow):
    def get_role(is_bare):
        def build_model(width):
            shape = (3 * width // 2 if rows_grow else size, 3 * width // 2 if columns_grow else size)
            layer = build_bare_layer(odd=shape) if is_bare else nn.Linear(*shape[::-1], bias=False)
            return build_language_model(nn.ModuleList([nn.ModuleList([layer])]), width)

        return list(get_roles(build_model(d), build_model(d // 2)).values())[1]

    expected = "hidden" if columns_grow else "embedding" if rows_grow else "small"
    assert get_role(is_bare=False) == expected
    if rows_grow == columns_grow:
        assert get_role(is_bare=True) == expected
    else:  # it may be used as x @ W or as x @ W.T
        with pytest.raises(UserError, match="layer.0.0.odd.*layout is unknown"):
            get_role(is_bare=True)


def test_low_rank_layer_in_our_model_gets_its_rule_without_a_base_model(monkeypatch):
    def build_layer(config):
        return nn.ModuleDict(
            {
                "a": nn.Linear(config.width, 4),
                "b": nn.Linear(4, config.width),
                "out": nn.Linear(config.width, config.width),
            }
        )

    monkeypatch.setitem(BLOCKS, "X", [[build_layer]])
    config = Config(arch="MX", width=d, depth=2)
    assert param.rules(Model(config, 99), config)["blocks.1.stages.0.0.b.weight"].lr == 4**-0.5


def test_compiled_model_has_the_same_rules():
    config = Config(recipe="fast", arch="T", width=d, depth=1)
    model = Model(config, 99)
    assert list(param.rules(torch.compile(model), config).values()) == list(param.rules(model, config).values())


def test_base_model_finds_the_input_layer_and_the_head_of_an_mlp():
    def build_model(width):
        return nn.Sequential(nn.Linear(100, width, False), nn.Linear(width, width, False), nn.Linear(width, 10, False))

    with pytest.raises(UserError, match="0.weight is an input layer"):
        get_roles(build_model(d))
    rules = param.rules(build_model(d), Config(width=d), build_model(16))
    assert [rule[:3] for rule in rules.values()] == [
        ("embedding", 0.1, 0.1),
        ("hidden", 1 / 8, 1 / d),
        ("head", 0, 1 / d),
    ]
    with pytest.raises(UserError, match="same shapes"):
        get_roles(build_model(d), build_model(d))


def test_declared_roles_take_a_module_a_tensor_or_a_glob():
    model = build_language_model(nn.ModuleList(build_bare_layer(odd=(7, d)) for _ in range(3)))
    model.roles = {"layer.*.odd": "embedding", "layer.1.odd": "hidden", "decoder": "head"}
    assert " ".join(get_roles(model).values()) == "embedding embedding hidden embedding head small"
    for roles, message in ({"layer.*.typo": "hidden"}, "matches no tensor"), ({"table": "matrix"}, "choose from"):
        model.roles = roles
        with pytest.raises(UserError, match=message):
            get_roles(model)


def test_unidentified_output_projection_is_an_error_only_for_rules_that_need_it():
    model = build_language_model(nn.ModuleDict({"a": nn.Linear(d, 2 * d), "b": nn.Linear(2 * d, d)}))
    assert get_roles(model)["layer.b.weight"] == "hidden"
    with pytest.raises(UserError, match="layer.b.weight"):
        get_roles(model, recipe="fast")
    model.roles = {"layer.b": "output"}
    assert param.rules(model, Config(recipe="fast", width=d))["layer.b.weight"].std == 0


def test_wrong_width_and_undeclared_tie_raise_user_error():
    model = build_language_model(nn.Linear(d, d))
    with pytest.raises(UserError, match="width 256 does not match the model"):
        param.rules(model, Config())
    model["decoder"].weight = model["table"].weight
    with pytest.raises(UserError, match="tied"):
        get_roles(model)
    assert get_roles(model, tie=True)["table.weight"] == "embedding"


@pytest.mark.parametrize("has_base_model", [False, True])
def test_head_is_found_when_it_is_not_last_and_the_vocabulary_equals_the_width(has_base_model):
    def build_model(width):
        mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width, False), "fc2": nn.Linear(4 * width, width, False)})
        decoder = nn.Linear(width, d, False)
        return nn.ModuleDict({"table": nn.Embedding(d, width), "decoder": decoder, "blocks": nn.ModuleList([mlp])})

    roles = get_roles(build_model(d), build_model(16) if has_base_model else None, recipe="fast")
    assert " ".join(roles.values()) == "embedding head hidden hidden"


def test_patch_embedding_beside_learned_positions_is_not_taken_for_a_hidden_matrix():
    def build_model(width):
        patches = nn.ModuleDict({"proj": nn.Conv2d(3, width, 4, 4, bias=False)})
        positions = build_bare_layer(pos_embed=(1, 9, width))
        return nn.ModuleDict({"patches": patches, "positions": positions, "head": nn.Linear(width, 10, False)})

    with pytest.raises(UserError, match="patches.proj.weight.*pass base_model"):
        get_roles(build_model(d))
    assert " ".join(get_roles(build_model(d), build_model(16)).values()) == "embedding embedding head"


def test_bert_has_two_output_projections_per_layer():
    import transformers

    sizes = dict(hidden_size=d, intermediate_size=4 * d, num_hidden_layers=1, num_attention_heads=2, vocab_size=99)
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, tie_word_embeddings=False))
    rules = param.rules(model, Config(recipe="fast", width=d))
    names = [name.removeprefix("bert.encoder.layer.0.") for name, rule in rules.items() if rule.std == 0]
    assert names == ["attention.output.dense.weight", "output.dense.weight"]


def test_zero_init_is_refused_where_it_would_give_nan_or_no_gradient():
    def build_model(width):
        bottleneck = nn.ModuleDict({"down": nn.Linear(width, width // 4), "up": nn.Linear(width // 4, width)})
        return build_language_model(bottleneck, width)

    with pytest.raises(UserError, match="If that is layer.up.weight"):
        get_roles(build_model(d), build_model(2 * d), recipe="fast")
    model = build_language_model(nn.Linear(d, d))
    nn.utils.parametrizations.weight_norm(model["decoder"])
    with pytest.raises(UserError, match="decoder.*must start at zero"):
        get_roles(model)
