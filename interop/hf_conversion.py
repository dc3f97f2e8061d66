"""Converting our config and weights for a stock class: one built into transformers, as Llama is.

A family is the class's `model_type`.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from config import Config
from layers import get_ssm_sizes
from model import Model, get_block_letters, get_expand_factors

# The module names of each family's embedding, blocks and final norm.
MODULE_NAMES = {
    "llama": ("model.embed_tokens", "model.layers", "model.norm"),
    "mistral": ("model.embed_tokens", "model.layers", "model.norm"),
    "qwen3": ("model.embed_tokens", "model.layers", "model.norm"),
    "falcon_h1": ("model.embed_tokens", "model.layers", "model.final_layernorm"),
    "mamba": ("backbone.embeddings", "backbone.layers", "backbone.norm_f"),
    "mamba2": ("backbone.embeddings", "backbone.layers", "backbone.norm_f"),
    "nemotron_h": ("model.embeddings", "model.layers", "model.norm_f"),
    "gpt_neox": ("gpt_neox.embed_in", "gpt_neox.layers", "gpt_neox.final_layer_norm"),
}
# The module names of the norm and the layers in each stage of a block.
LLAMA_STAGE_NAMES = [("input_layernorm", ["self_attn"]), ("post_attention_layernorm", ["mlp"])]
STAGE_NAMES = dict.fromkeys(["llama", "mistral", "qwen3"], LLAMA_STAGE_NAMES)
STAGE_NAMES["falcon_h1"] = [("input_layernorm", ["self_attn", "mamba"]), ("pre_ff_layernorm", ["feed_forward"])]
MIXER_STAGE_NAMES = [("norm", ["mixer"])]
FULL_ATTENTION_FAMILIES = ("llama", "falcon_h1", "nemotron_h", "gpt_neox")  # no sliding window


def get_model_family(config: Config) -> str | None:
    """The family that has this pattern of blocks, or None."""
    letters = set(get_block_letters(config).replace("M", {1: "M", 2: "N", 3: "?"}[config.mamba]))
    has_other_attention = config.key_shift or config.attention_gate or config.value_embedding
    if config.bigram_rows != 0 or (letters & set("THAP") and has_other_attention):
        return None
    if len(set(get_expand_factors(config))) > 1 and letters & set("MNH"):
        return None
    if letters == {"H"} and config.mamba == 2:
        return "falcon_h1"
    if {"N", "A"} <= letters <= set("NFA"):
        return "nemotron_h"
    families = {"T": "qwen3" if config.qk_norm else "llama", "M": "mamba", "N": "mamba2", "P": "gpt_neox"}
    return families.get("".join(letters))


def convert_settings(config: Config, family: str) -> dict:
    d = config.width
    heads = d // config.head_dim
    expand = get_expand_factors(config)[0]
    N_u, N_x = get_ssm_sizes(replace(config, expand=str(expand)))
    common = dict(hidden_size=d, num_hidden_layers=config.depth, tie_word_embeddings=config.tie)
    if family in FULL_ATTENTION_FAMILIES:  # `generate` warns beyond this length
        common["max_position_embeddings"] = config.seq_len
    attention = dict(
        num_attention_heads=heads,
        num_key_value_heads=heads // (config.kv_ratio or (4 if family == "nemotron_h" else 1)),
        head_dim=config.head_dim,
    )
    llama = attention | dict(intermediate_size=round(2.75 * d), rms_norm_eps=1e-5, rope_theta=10000.0)
    mamba2 = dict(n_groups=1, chunk_size=32, expand=expand, head_dim=config.head_dim)
    layer_types = [{"F": "mlp", "A": "attention"}.get(letter, "mamba") for letter in get_block_letters(config)]
    ssm_heads = N_u // config.head_dim
    family_settings: dict[str, dict] = {
        "llama": llama,
        "mistral": llama | dict(sliding_window=config.seq_len),
        "qwen3": llama | dict(sliding_window=config.seq_len, use_sliding_window=True, max_window_layers=0),
        "mamba": dict(state_size=N_x, expand=expand),
        "mamba2": mamba2 | dict(state_size=N_x, num_heads=ssm_heads),
        "nemotron_h": attention | mamba2 | dict(
            layers_block_type=layer_types, intermediate_size=4 * d, ssm_state_size=N_x, mamba_num_heads=ssm_heads,
            mamba_head_dim=config.head_dim,
        ),
        "falcon_h1": llama | dict(
            mamba_d_ssm=N_u, mamba_expand=expand, mamba_n_heads=ssm_heads, mamba_d_head=config.head_dim,
            mamba_d_state=N_x, mamba_chunk_size=32, mamba_rms_norm=True, mamba_norm_before_gate=False,
        ),
        "gpt_neox": dict(num_attention_heads=heads, intermediate_size=4 * d),
    }  # fmt: skip
    return common | family_settings[family]


def convert_weights(model: Model, family: str) -> dict[str, Tensor]:
    embedding, blocks, final_norm = MODULE_NAMES[family]
    weights: dict[str, Tensor] = {f"{embedding}.weight": model.embedding.weight}
    if not model.config.tie:
        weights["lm_head.weight"] = model.head.weight
    # Fold logit_scale into the final norm, and attention_scale into q: no family has both.
    weights |= {name: x * model.logit_scale for name, x in model.norm.named_parameters(final_norm)}
    q_scale = model.attention_scale * model.config.head_dim**0.5

    for index, block in enumerate(model.blocks):
        if family == "gpt_neox":
            block_weights = convert_pythia_block(block, q_scale)
        else:
            block_weights = convert_block(block, family, q_scale)
        weights |= {f"{blocks}.{index}.{name}": x for name, x in block_weights.items()}
    return weights


def convert_block(block: Any, family: str, q_scale: float) -> dict[str, Tensor]:
    weights = {}
    stage_names = STAGE_NAMES.get(family, MIXER_STAGE_NAMES)
    for norm, stage, (norm_name, layer_names) in zip(block.norms, block.stages, stage_names, strict=True):
        weights[f"{norm_name}.weight"] = norm.weight
        for layer, layer_name in zip(stage, layer_names, strict=True):
            weights |= {f"{layer_name}.{name}": x for name, x in convert_layer(layer, q_scale).items()}
    return weights


def convert_layer(layer: Any, q_scale: float) -> dict[str, Tensor]:
    def concatenate_parameters(*names: str) -> Tensor:
        return torch.cat([layer.get_parameter(name) for name in names])

    class_name = type(layer).__name__
    if not class_name.startswith("Mamba"):  # attention or an MLP: q becomes q_proj, and so on
        weights = dict(layer.named_parameters())
        scaled_name = "q_norm.weight" if "q_norm.weight" in weights else "q.weight"
        if scaled_name in weights and abs(q_scale - 1) > 1e-9:
            weights[scaled_name] = weights[scaled_name] * q_scale
        return {
            name if "norm" in name else name.replace("out", "o").replace(".", "_proj."): x
            for name, x in weights.items()
        }
    shared = {"A_log": layer.A_log, "D": layer.D, "out_proj.weight": layer.out.weight}
    if class_name == "Mamba1":
        return shared | {
            "in_proj.weight": concatenate_parameters("in_x.weight", "in_z.weight"),
            "conv1d.weight": layer.conv.taps[:, None],
            "conv1d.bias": layer.conv.bias,
            "x_proj.weight": concatenate_parameters("dt_down.weight", "B.weight", "C.weight"),
            "dt_proj.weight": layer.dt_up.weight,
            "dt_proj.bias": layer.dt_bias,
        }
    return shared | {
        "in_proj.weight": concatenate_parameters("in_z.weight", "in_x.weight", "B.weight", "C.weight", "dt.weight"),
        "conv1d.weight": concatenate_parameters("conv.taps", "conv_BC.taps")[:, None],
        "conv1d.bias": concatenate_parameters("conv.bias", "conv_BC.bias"),
        "dt_bias": layer.dt_bias,
        "norm.weight": layer.norm.weight,
    }


def convert_pythia_block(block: Any, q_scale: float) -> dict[str, Tensor]:
    attention, mlp = block.stages[0]

    def interleave_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """GPT-NeoX orders the rows of its fused projection as (heads, 3, head_dim)."""
        return torch.stack([x.unflatten(0, (-1, attention.head_dim)) for x in (q * q_scale, k, v)], 1).flatten(0, 2)

    qkv_weight = interleave_heads(attention.q.weight, attention.k.weight, attention.v.weight)
    qkv_bias = interleave_heads(*attention.qkv_bias.chunk(3))
    weights = {"attention.query_key_value.weight": qkv_weight, "attention.query_key_value.bias": qkv_bias}
    modules = {
        "input_layernorm": attention.norm,
        "attention.dense": attention.out,
        "post_attention_layernorm": mlp.norm,
        "mlp.dense_h_to_4h": mlp.up,
        "mlp.dense_4h_to_h": mlp.down,
    }
    for prefix, module in modules.items():
        weights |= module.named_parameters(prefix)
    return weights
