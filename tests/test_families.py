"""The schemes on families of models from transformers, built from their configs."""

import pytest
import torch
import transformers
from torch import nn

import param
from config import Config, UserError
from probes.scaling import check_scaling

TOKENS = torch.randint(3, 300, (4, 32), generator=torch.Generator().manual_seed(0))
EXPERTS = dict(num_experts=4, num_local_experts=4, n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1)
LATENT = dict(kv_lora_rank=24, q_lora_rank=40, qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=16)
# A family → its settings beyond the common ones, at a width.
FAMILIES = {
    "llama": lambda d: {},
    "qwen3": lambda d: {},
    "phi": lambda d: {},
    "gpt2": lambda d: dict(n_inner=3 * d),
    "gpt_neox": lambda d: {},
    "opt": lambda d: dict(ffn_dim=3 * d, word_embed_proj_dim=d),
    "cohere": lambda d: dict(use_qk_norm=True),
    "gemma3_text": lambda d: {},
    "olmo2": lambda d: {},
    "mixtral": lambda d: EXPERTS,
    "qwen3_moe": lambda d: EXPERTS | dict(moe_intermediate_size=d // 2),
    "deepseek_v3": lambda d: EXPERTS | LATENT | dict(first_k_dense_replace=1, moe_intermediate_size=d, head_dim=8),
    "mamba": lambda d: dict(intermediate_size=2 * d),
    "mamba2": lambda d: dict(num_heads=d // 8, state_size=16, n_groups=1, chunk_size=16),
    "jamba": lambda d: EXPERTS | dict(attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False),
    # These five were chosen after roles.py and check_scaling were written.
    "olmoe": lambda d: EXPERTS,
    "falcon_mamba": lambda d: dict(intermediate_size=2 * d),
    "starcoder2": lambda d: {},
    "glm4": lambda d: {},
    "gptj": lambda d: dict(rotary_dim=8),
}


def build_model(family, d, **changes):
    settings = dict(vocab_size=300, hidden_size=d, intermediate_size=3 * d, num_hidden_layers=2, head_dim=16)
    settings |= dict(num_attention_heads=d // 16, num_key_value_heads=d // 16, max_position_embeddings=32)
    settings |= dict(tie_word_embeddings=False, use_cache=False, pad_token_id=0, bos_token_id=1, eos_token_id=1)
    settings |= FAMILIES.get(family, lambda d: {})(d) | changes
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))


def make_config(width=64, **settings):
    return Config(width=width, depth=2, head_dim=16, seq_len=32, batch_size=4, **settings)


def check_family(family, **settings):
    def compute_loss(model):
        return model.eval()(TOKENS, labels=TOKENS).loss

    return check_scaling(lambda d: build_model(family, d), compute_loss, make_config(**settings))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["paper", "fast"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_passes_or_is_refused_with_advice_that_works(family, recipe):
    settings = {"recipe": recipe}
    if recipe == "fast" and family in ("gemma3_text", "olmo2", "glm4"):
        with pytest.raises(UserError, match="a norm follows .*_proj.weight.*zero_out=False and depth_power=0"):
            check_family(family, **settings)
        settings |= dict(zero_out=False, depth_power=0)
    report = check_family(family, **settings)
    assert report.passed, str(report)


def test_frozen_tensors_the_padding_row_and_gains_keep_their_values():
    model = build_model("cohere", 128)
    frozen = model.model.layers[0].mlp.up_proj.weight.requires_grad_(False)
    expected = frozen.clone()
    param.initialise(model, make_config(128))
    assert torch.equal(frozen, expected) and not frozen.requires_grad
    table = model.get_input_embeddings().weight
    assert not table[0].any() and table[1:].std().item() == pytest.approx(1, abs=0.02)
    assert model.model.layers[0].self_attn.q_norm.weight.eq(1).all()


@pytest.mark.parametrize("width", [64, 256])
def test_scaled_embedding_has_the_outputs_and_updates_of_a_plain_one(width):
    model = build_model("gemma3_text", width)
    param.initialise(model, make_config(width))
    assert model.get_input_embeddings()(TOKENS).std().item() == pytest.approx(1, abs=0.05)
    assert param.rules(model, make_config(width))["model.embed_tokens.weight"].lr == pytest.approx(width**-0.5)


def test_fixed_rank_needs_a_base_model():
    model = build_model("deepseek_v3", 128)
    with pytest.raises(UserError, match="q_b_proj.weight.*pass base_model"):
        param.rules(model, make_config(128))
    rules = param.rules(model, make_config(128), build_model("deepseek_v3", 64))
    assert rules["model.layers.0.self_attn.kv_b_proj.weight"].lr == pytest.approx(24**-0.5)


def test_advice_for_a_head_that_transformers_always_ties_works():
    sizes = dict(vocab_size=300, d_model=64, d_ff=128, num_layers=1, num_heads=4, d_kv=16)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))
    with pytest.raises(UserError, match="untie it with") as error:
        param.rules(model, make_config())
    exec(str(error.value).partition("untie it with ")[2].partition(", or ")[0], {"model": model, "nn": nn})
    assert param.rules(model, make_config())["lm_head.weight"].role == "head"


def test_class_token_is_an_embedding():
    def build_vit(d):
        sizes = dict(hidden_size=d, intermediate_size=2 * d, num_hidden_layers=1, num_attention_heads=2)
        return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=32))

    rules = param.rules(build_vit(64), make_config(), build_vit(32))
    assert (rules["vit.embeddings.cls_token"].role, rules["classifier.weight"].role) == ("embedding", "head")
