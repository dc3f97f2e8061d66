"""Benchmark cases for whole training steps, sampling and tokenization."""

import importlib
import io
import itertools
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

import data
import train
from benchmarks import peers
from benchmarks.kernels import make_sequence
from benchmarks.timing import Candidate, Rows, Workload, capture_on_gpu
from config import RECIPES, Config
from data.cache import write_tokens
from data.readers import read_files
from data.sources import find_files
from data.tokens import VOCAB_SIZES, get_tokenizer
from model import get_block_letters
from optim import Muon
from training.distributed import to_device
from training.flops import count_step_flops
from training.generation import generate
from training.gpus import get_gpu
from training.resolve import resolve_config
from training.setup import build_meta_model, build_model_and_optimizers, count_parameters

EAGER_ATTENTION = {"attn_implementation": "eager"}
ATTENTION_VARIANTS = {name: {"attn_implementation": name} for name in ("sdpa", "eager")}
CHUNK_VARIANTS = {f"chunk {size}": {"chunk_size": size} for size in (16, 32)}
PEER_VARIANTS: dict[str, dict[str, dict]] = {  # an architecture → transformers' fastest settings for it, by name
    "M": {"mambapy": {"use_mambapy": True}},
    "MT": {"mambapy": {"use_mambapy": True} | EAGER_ATTENTION},
    "N": CHUNK_VARIANTS,
    "nemotron-h": {name: options | EAGER_ATTENTION for name, options in CHUNK_VARIANTS.items()},
    "T": ATTENTION_VARIANTS,
    "D": {"chunked": {}},
    "P": ATTENTION_VARIANTS,
}


def make_random_corpus(config: Config) -> data.Corpus:
    tokens = np.random.default_rng(0).integers(VOCAB_SIZES[data.get_tokenizer_name(config)], size=2**20)
    return data.Corpus(tokens, tokens, "random")


def build_step(config: Config, step_count: int = 1, **changes: Any) -> Candidate:
    """train.py's own loop, including its batching and LR schedule."""

    def set_up() -> Workload:
        resolved = resolve_config(replace(config, steps=10**4, **changes))
        steps = train.run_steps(*build_model_and_optimizers(resolved), resolved, make_random_corpus(resolved))
        return lambda: list(itertools.islice(steps, step_count))

    return set_up


def build_peer_step(build_step_function: Callable[..., Callable], config: Config, **options: Any) -> Candidate:
    batch = to_device(data.get_train_batch(make_random_corpus(config), config, 0), config.device)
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


def build_layer_rows(config: Config) -> Rows:
    for arch in "D", "P":
        yield from build_transformers_rows(replace(config, arch=arch))
    candidates = {}
    for name, version in ("ours", 2), ("ours, Mamba-3", 3):
        for suffix, compile in list_compile_modes(config).items():
            candidates[name + suffix] = build_step(config, arch="M", mamba=version, compile=compile)
    yield "step, Mamba-2", candidates


def build_recipe_rows(config: Config) -> Rows:
    for tokenizer in "bytes", "gpt2-4k":
        build = partial(build_step, config, tokenizer=tokenizer, compile=False)
        yield f"step, MHMH, {tokenizer}", {"ours": build(), "ours, --recipe fast": build(**RECIPES["fast"])}


def build_optimizer_rows(config: Config) -> Rows:
    config = replace(config, compile=False)
    others = {f"ours, {name}": build_step(config, 10, optimizer=name) for name in ("sophia", "muon")}
    yield "10 steps, MHMH", {"ours": build_step(config, 10)} | others

    def set_up_muon(build_optimizer: Callable[[list[dict]], Any]) -> Workload:
        _, (_, muon) = build_model_and_optimizers(replace(config, optimizer="muon"))
        groups = [{"params": group["params"], "lr": 1e-3, "weight_decay": 0.1} for group in muon.param_groups]
        for group in groups:
            for tensor in group["params"]:
                tensor.grad = torch.randn_like(tensor)
        return build_optimizer(groups).step

    optimizers: dict[str, Any] = {"ours": partial(Muon, dtype=torch.bfloat16), "torch": torch.optim.Muon}
    yield "Muon's update", {name: partial(set_up_muon, build) for name, build in optimizers.items()}


def build_narrow_rows(config: Config) -> Rows:
    """The demo's proxies. In a sweep each has one thread, as --threads 1 gives here."""
    config = replace(config, arch="MH", depth=2, head_dim=16, batch_size=8, seq_len=64, compile=False)
    for width in 16, 32, 64, 128:
        yield f"10 of the demo's steps at width {width}", {"ours": build_step(config, 10, width=width)}


def build_length_rows(config: Config) -> Rows:
    """Every step has 8,192 tokens, so a cost that is linear in the length gives equal times."""
    for arch in "MNG":
        build = partial(build_step, config, arch=arch, depth=2, compile=False)
        candidates = {"ours": build(seq_len=128, batch_size=64)}
        for length in 1024, 8192:
            candidates[f"ours, length {length}"] = build(seq_len=length, batch_size=8192 // length)
        yield f"step, 2 {arch} blocks, 8,192 tokens", candidates


def build_sampling_rows(config: Config) -> Rows:
    config = replace(config, arch="M", dtype="float32", compile=False)

    def set_up_ours(prompt_length: int) -> Workload:
        tokens = generate(build_model_and_optimizers(config)[0].eval(), [0] * prompt_length)
        return lambda: list(itertools.islice(tokens, 100))

    def set_up_transformers() -> Workload:
        model = peers.build_transformers_model(config).to(config.device).eval()
        prompt = torch.ones(1, 1, dtype=torch.long, device=config.device)
        return partial(model.generate, prompt, do_sample=True, top_k=0, min_new_tokens=100, max_new_tokens=100)

    candidates: dict = {"ours": partial(set_up_ours, 10), "ours, after 2,000 tokens": partial(set_up_ours, 2000)}
    yield "100 sampled tokens, M", candidates | {"transformers": set_up_transformers}


def build_tokenizer_rows(config: Config) -> Rows:
    files = 9 * find_files("builtin")[0]
    name = "cl100k_base"

    def set_up_ours() -> Workload:
        get_tokenizer(name)
        return lambda: write_tokens(io.BytesIO(), read_files(files, ""), name, np.dtype(np.uint32), None)

    def set_up_tiktoken() -> Workload:
        encoding = importlib.import_module("tiktoken").get_encoding(name)
        texts = [path.read_text(encoding="utf-8") for path in files]
        return partial(encoding.encode_ordinary_batch, texts, num_threads=os.cpu_count())

    megabytes = sum(path.stat().st_size for path in files) / 1e6
    yield f"tokenizing {megabytes:.0f} MB", {"ours": set_up_ours, "tiktoken's batch call": set_up_tiktoken}
