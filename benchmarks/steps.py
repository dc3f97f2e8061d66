"""Benchmark cases for whole training steps and for sampling."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import batches
import data
import trainer
from batches import Corpus
from benchmarks import FAST_SETTINGS, Candidate, Rows, Workload, capture_on_gpu, peers
from benchmarks.kernels import make_sequence
from config import Config
from data.tokens import VOCAB_SIZES
from model import get_block_letters
from parallel import to_device
from sample import generate
from training.flops import build_meta_model, count_parameters, count_step_flops
from training.hardware import get_gpu
from training.resolve import resolve_config, start_training

EAGER_ATTENTION = {"attn_implementation": "eager"}
ATTENTION_VARIANTS = {name: {"attn_implementation": name} for name in ("sdpa", "eager")}
CHUNK_VARIANTS = {f"chunk {size}": {"chunk_size": size} for size in (16, 32)}
# For each architecture, transformers' fastest settings, by name.
PEER_VARIANTS: dict[str, dict[str, dict]] = {
    "M": {"mambapy": {"use_mambapy": True}},
    "MT": {"mambapy": {"use_mambapy": True} | EAGER_ATTENTION},
    "N": CHUNK_VARIANTS,
    "nemotron-h": {name: options | EAGER_ATTENTION for name, options in CHUNK_VARIANTS.items()},
    "T": ATTENTION_VARIANTS,
    "D": {"chunked": {}},
    "P": ATTENTION_VARIANTS,
}
TOKEN_COUNT = 400
PROMPT = [1] * 10


def make_random_corpus(config: Config) -> Corpus:
    tokens = np.random.default_rng(0).integers(VOCAB_SIZES[data.get_tokenizer_name(config)], size=2**20)
    return Corpus(tokens, tokens, "random")


def build_step(config: Config, step_count: int = 1, **changes: Any) -> Candidate:
    """train.py's own loop, including its batching and LR schedule."""

    def set_up() -> Workload:
        resolved = resolve_config(replace(config, steps=10**4, **changes))
        steps = trainer.run_steps(*start_training(resolved), resolved, make_random_corpus(resolved))
        return lambda: list(itertools.islice(steps, step_count))

    return set_up


def build_peer_step(build_step_function: Callable[..., Callable], config: Config, **options: Any) -> Candidate:
    batch = to_device(batches.get_train_batch(make_random_corpus(config), config, 0), config.device)
    return lambda: partial(build_step_function(config, **options), batch)


def build_matmul_bound(config: Config) -> Candidate:
    """Only the three matmuls of each weight matrix, into preallocated outputs."""

    def set_up() -> Workload:
        _, *weights = (x for name, x in build_meta_model(config).named_parameters() if name.endswith("weight"))
        products = []
        for shape, count in Counter(x.shape for x in weights if x.ndim == 2).items():
            y, x = (make_sequence(config, size + -size % 8).flatten(0, 1) for size in shape)
            weight = y.T @ x
            products += count * [(a, b, a @ b) for a, b in ((x, weight.T), (y, weight), (y.T, x))]
        return capture_on_gpu(lambda: [torch.mm(a, b, out=out) for a, b, out in products], config.device)

    return set_up


def build_step_rows(config: Config) -> Rows:
    if config.device != "cuda":
        yield from build_transformers_rows(config)
        return
    build_peer = partial(build_peer_step, peers.build_mamba_ssm_step, config)
    yield "step, MHMH", {"ours": build_step(config), "mamba-ssm, compiled": build_peer()}
    candidates = {"ours": build_step(config, cuda_graph=True), "mamba-ssm, compiled": build_peer(cuda_graph=True)}
    yield "step, MHMH, CUDA graph", candidates | {"bound: matmuls": build_matmul_bound(config)}


def build_mfu_rows(config: Config) -> Rows:
    """Each bound's ratio to ours is the model FLOPs utilization (MFU) on a Hopper GPU."""
    attention_count = sum(letter in "THAP" for letter in get_block_letters(config))
    causal_flops = 6 * config.seq_len * config.width * attention_count * config.tokens_per_step
    flops = count_step_flops(config)
    peak_flops = get_gpu("h100").peak_flops
    candidates: dict = {
        "ours": build_step(config),
        "bound: Hopper's peak": flops / peak_flops,
        "the same, counting masked scores as nanochat does": (flops + causal_flops) / peak_flops,
    }
    yield f"step, {config.arch}, {count_parameters(build_meta_model(config)) / 1e9:.2f}B parameters", candidates


def list_compile_modes(config: Config) -> dict[str, bool]:
    """A candidate's name suffix → whether to compile."""
    return {"": False, ", compiled": True} if config.compile is None else {"": config.compile}


def build_transformers_rows(config: Config) -> Rows:
    config = replace(config, kv_ratio=1 if config.width % 256 else None)
    modes = list_compile_modes(config)
    candidates = {f"ours{suffix}": build_step(config, compile=compile) for suffix, compile in modes.items()}
    variants = PEER_VARIANTS.get(config.arch, {})
    for (name, options), (suffix, compile) in itertools.product(variants.items(), modes.items()):
        peer_step = build_peer_step(peers.build_transformers_step, config, compile=compile, **options)
        candidates[f"transformers, {name}{suffix}"] = peer_step
    title = f"step, {config.arch}, {data.get_tokenizer_name(config)}"
    yield title, candidates | {"bound: matmuls": build_matmul_bound(config)}


def build_recipe_rows(config: Config) -> Rows:
    for tokenizer in "bytes", "gpt2-4k":
        build = partial(build_step, config, tokenizer=tokenizer, compile=False)
        yield f"step, MHMH, {tokenizer}", {"ours": build(), "ours, --recipe fast": build(**FAST_SETTINGS)}


def build_narrow_rows(config: Config) -> Rows:
    """The demo's proxies. In a sweep each has one thread, as --threads 1 gives here."""
    config = replace(config, arch="MH", depth=2, head_dim=16, batch_size=8, seq_len=64, compile=False)
    for width in 16, 32, 64, 128:
        yield f"10 of the demo's steps at width {width}", {"ours": build_step(config, 10, width=width)}


def build_sampling_rows(config: Config) -> Rows:
    config = replace(config, arch="M", dtype="float32", compile=False)

    def set_up_nanohybrid(prompt_length: int) -> Workload:
        tokens = generate(start_training(config)[0].eval(), [[0] * prompt_length])
        return lambda: list(itertools.islice(tokens, 100))

    def set_up_transformers() -> Workload:
        model = peers.build_transformers_model(config).to(config.device).eval()
        prompt = torch.ones(1, 1, dtype=torch.long, device=config.device)
        return partial(model.generate, prompt, do_sample=True, top_k=0, min_new_tokens=100, max_new_tokens=100)

    candidates: dict = {
        "ours": partial(set_up_nanohybrid, 10),
        "ours, after 2,000 tokens": partial(set_up_nanohybrid, 2000),
    }
    yield "100 sampled tokens, M", candidates | {"transformers": set_up_transformers}


def build_generation_rows(config: Config) -> Rows:
    """An exported hybrid under transformers' `generate`, against sample.py's generator."""
    config = resolve_config(replace(config, arch="MH", dtype="float32", compile=False))
    model = start_training(config)[0].eval().requires_grad_(False)

    def set_up_nanohybrid() -> Workload:
        return lambda: list(itertools.islice(generate(model, [PROMPT]), TOKEN_COUNT))

    def set_up_exported() -> Workload:
        from transformers import AutoModelForCausalLM

        from interop.writer import write_model

        with tempfile.TemporaryDirectory() as directory:
            write_model(start_training(replace(config, device="cpu"))[0].eval(), Path(directory))
            exported = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True).to(config.device)
        prompt = torch.tensor([PROMPT], device=config.device)
        # With no EOS token, `generate` never stops early.
        options = dict(do_sample=True, top_k=0, eos_token_id=None, max_new_tokens=TOKEN_COUNT)
        return partial(exported.generate, prompt, **options)

    yield f"{TOKEN_COUNT} sampled tokens, MH", {"ours": set_up_nanohybrid, "exported, in transformers": set_up_exported}
