"""Other libraries' implementations, for bench.py and the parity tests. Each is optional."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config
from layers import Context
from model import to_autocast_dtype
from ops.loss import pad_vocabulary
from trainer import capture_cuda_graph
from training.flops import build_meta_model
from training.resolve import start_training


def mambapy_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, dt_bias: Tensor
) -> Tensor:
    from mambapy.mamba import MambaBlock

    return MambaBlock.selective_scan(None, u.float(), F.softplus(dt + dt_bias), A, B.float(), C.float(), D) * F.silu(z)


def loop_scan(u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, dt_bias: Tensor) -> Tensor:
    """The fastest plain torch loop we found: channels innermost, and loop invariants hoisted."""
    delta = F.softplus(dt + dt_bias)
    A_transposed = A.T.contiguous()
    h = A.new_zeros(1)
    outputs = []
    sequences = [x.float()[:, :, None].unbind(1) for x in (delta, delta * u, B, C)]
    for delta_t, delta_u_t, B_t, C_t in zip(*sequences, strict=True):
        h = torch.addcmul(B_t.mT * delta_u_t, (delta_t * A_transposed).exp(), h)
        outputs.append(C_t @ h)
    return (torch.cat(outputs, 1) + D * u) * F.silu(z)


def torch_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = F.conv1d(x.mT, weight[:, None].to(x.dtype), bias.to(x.dtype), padding=3, groups=len(weight))
    return F.silu(y[..., : x.shape[1]]).mT


def plain_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight.to(hidden.dtype)).flatten(0, -2).float(), targets.flatten())


def fla_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(q, k, v, g=g, beta=beta.to(v.dtype), use_qk_l2norm_in_kernel=True)[0]


def build_transformers_model(config: Config, **options: Any) -> Any:
    """The same model in transformers, with a padded vocabulary. Jamba has more MLPs."""
    import transformers

    from interop import hf_conversion

    transformers.logging.set_verbosity_error()
    heads = config.width // config.head_dim
    if config.arch == "MT":
        settings = hf_conversion.convert_settings(replace(config, arch="T"), "llama")
        settings = {name: value for name, value in settings.items() if "rope" not in name}
        family, settings = "jamba", settings | dict(num_experts=1, attn_layer_period=2, attn_layer_offset=1)
    elif config.arch == "D":
        settings = hf_conversion.convert_settings(replace(config, arch="T"), "llama")
        head_dims = dict(linear_key_head_dim=config.head_dim, linear_value_head_dim=config.head_dim)
        head_counts = dict(linear_num_key_heads=heads, linear_num_value_heads=heads, linear_allow_neg_eigval=False)
        family, settings = "olmo_hybrid", settings | head_dims | head_counts
    else:
        family = str(hf_conversion.get_model_family(config))
        settings = hf_conversion.convert_settings(config, family)
    vocab_size = len(build_meta_model(config).head.weight)
    settings |= dict(vocab_size=vocab_size + -vocab_size % 64, pad_token_id=None, bos_token_id=None, eos_token_id=None)
    settings |= options
    hf_config = transformers.AutoConfig.for_model(family, **settings)
    if config.arch == "D":  # its constructor requires at least one attention layer
        hf_config.layer_types = ["linear_attention"] * config.depth
    return transformers.AutoModelForCausalLM.from_config(hf_config)


def build_standard_step(
    model: nn.Module, compute_loss: Callable[[Tensor], Tensor], config: Config
) -> Callable[[Tensor], dict]:
    """A conventional training step: autocast, clipping, fused AdamW."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=config.device == "cuda")

    def step(batch: Tensor) -> dict:
        optimizer.zero_grad()
        with torch.autocast(config.device, torch.bfloat16, config.dtype == "bfloat16", cache_enabled=False):
            loss = compute_loss(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return {"loss": loss.detach()}

    return step


def build_transformers_step(config: Config, compile: bool = False, **options: Any) -> Callable[[Tensor], dict]:
    model = build_transformers_model(config, **options).to(config.device).train()

    def compute_loss(batch: Tensor) -> Tensor:
        logits = model(batch[:, :-1], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())

    return build_standard_step(model, torch.compile(compute_loss, dynamic=False) if compile else compute_loss, config)


def run_mamba_ssm_block(block: Any, x: Tensor, context: Context) -> Tensor:
    """An M or H block without Block's loops, in which a graph break would stop compilation."""
    normalized = to_autocast_dtype(block.norms[0](x))
    x = x + block.stages[0][-1](normalized)
    if len(block.stages) == 1:
        return x
    x = x + block.stages[0][0](normalized, context)
    return x + block.stages[1][0](to_autocast_dtype(block.norms[1](x)), context)


def build_mamba_ssm_step(config: Config, cuda_graph: bool = False) -> Callable[[Tensor], dict]:
    """Our model, compiled, with mamba-ssm's fused layer, and all logits of a padded vocabulary."""
    import causal_conv1d  # noqa: F401  # without it, mamba-ssm silently leaves its fused path
    from mamba_ssm import Mamba

    model: Any = start_training(replace(config, compile=False))[0]
    model.head.weight = nn.Parameter(pad_vocabulary(model.head.weight.detach(), torch.float32).normal_(0, 0.02))
    run_block = torch.compile(run_mamba_ssm_block, dynamic=False)
    compiled_loss = torch.compile(plain_loss, dynamic=False)
    for block in model.blocks:
        mixer = block.stages[0][-1] = Mamba(config.width, device="cuda")
        mixer.forward = torch.compiler.disable(mixer.forward)  # its kernels cannot be traced
        block.forward = partial(run_block, block)

    def compute_loss(batch: Tensor) -> Tensor:
        return compiled_loss(model.compute_hidden(batch[:, :-1]), model.head.weight, batch[:, 1:])

    step = build_standard_step(model, compute_loss, config)
    return capture_cuda_graph(step) if cuda_graph else step
