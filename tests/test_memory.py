"""The memory plan against the traced peak of a real step, and the retry after running out of memory."""

import json
import weakref
from dataclasses import replace

import pytest
import torch
from conftest import make_tiny_config, read_curve
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import layers
from config import Config, UserError
from extra_layers import mamba2
from model import BLOCKS, Model
from train import train
from training import memory
from training.memory import GiB, measure_sequence_bytes, plan_memory
from training.resolve import start_training

LARGE = dict(arch="MT", tokenizer="gpt2", seq_len=2048, batch_size=256, depth=24, head_dim=128, device="cuda")
VARIANTS = [dict(arch=letter) for letter in "TFAGDP"]
for state_size in 16, 128:
    VARIANTS += [dict(arch=letter, state_size=state_size) for letter in "MHN"]
    VARIANTS.append(dict(arch="M", mamba=3, state_size=state_size))
VARIANTS.append(dict(arch="M", recompute=True))


class PeakTracer(TorchDispatchMode):
    """The peak size of the storages that operators create."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()
        self.peak_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.storages.update(x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x))
        self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self.storages))
        return result


def trace_sequence_bytes(config):
    """How much the peak of a forward and backward pass grows with each sequence."""
    model, _ = start_training(config)
    peaks = []
    for row_count in 1, 2, 4:  # the first pass verifies the kernels
        tokens = torch.randint(256, (row_count, config.seq_len), device=config.device)
        model.zero_grad()
        with PeakTracer() as tracer:
            model(tokens, tokens).backward()
        peaks.append(tracer.peak_bytes)
    return (peaks[2] - peaks[1]) / 2


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_plan_bounds_the_traced_peak(settings, device):
    dtype = "float32" if device == "cpu" else "bfloat16"
    config = make_tiny_config(width=128, head_dim=32, depth=4, seq_len=256, device=device, dtype=dtype, **settings)
    assert 0.5 <= trace_sequence_bytes(config) / measure_sequence_bytes(config, device) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_plan_without_a_gpu_bounds_the_peak_of_its_operations_in_bfloat16(settings, monkeypatch):
    monkeypatch.setattr(mamba2, "MAX_SCAN_STATE_SIZE", 0)
    monkeypatch.setattr("ops.linear_attention.CPU_CHUNK_SIZE", 64)
    monkeypatch.setattr("ops.delta_rule.has_kernel", lambda *tensors: False)
    config = make_tiny_config(width=128, head_dim=32, depth=4, seq_len=256, dtype="bfloat16", **settings)
    assert 0.5 <= trace_sequence_bytes(config) / measure_sequence_bytes(config, "meta") <= 1


class QuadraticLayer(nn.Module):
    """It has few weights and large activations, and it reads a tensor's values, which a meta tensor lacks."""

    def __init__(self, config):
        super().__init__()
        self.out = layers.Linear(config.width, config.width)

    def forward(self, x, context):
        scores = (x @ x.mT).tril().tanh().sigmoid() if x.isfinite().all() else 0
        return self.out(scores @ x)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_plan_counts_a_layer_of_the_user(device, monkeypatch):
    monkeypatch.setitem(BLOCKS, "X", [[QuadraticLayer]])
    config = make_tiny_config(arch="X", depth=4, seq_len=512)
    assert 0.5 <= trace_sequence_bytes(config) / measure_sequence_bytes(config, device) <= 1


def test_plan_counts_the_logits_of_an_edited_loss(monkeypatch):
    def compute_loss(model, hidden, targets, context, original=Model.compute_loss):
        z_loss = 0 if model.use_fused_loss else model.compute_logits(hidden).logsumexp(2).square().mean()
        return original(model, hidden, targets) + 1e-5 * z_loss

    monkeypatch.setattr(Model, "compute_loss", compute_loss)
    config = make_tiny_config(arch="F", tokenizer="gpt2-4k")
    assert 0.5 <= trace_sequence_bytes(config) / measure_sequence_bytes(config) <= 1


@pytest.mark.parametrize(
    "width, world_size, fsdp, shard_count",
    [(2048, 8, None, 1), (2048, 1, True, 1), (2048, 16, True, 8), (5120, 64, None, 8), (8192, 64, None, 64)],
)
def test_model_is_sharded_over_the_fewest_ranks(width, world_size, fsdp, shard_count):
    config = Config(**LARGE, width=width, dtype="bfloat16", fsdp=fsdp)
    config, peak_bytes = plan_memory(config, world_size, min(8, world_size), 80 * GiB)
    assert (config.shard_count, config.fsdp) == (shard_count, shard_count > 1) and peak_bytes < 80 * GiB


def test_impossible_plans_are_refused():
    with pytest.raises(UserError, match="--fsdp"):
        plan_memory(Config(**LARGE, width=5120, fsdp=False), 8, 8, 80 * GiB)
    with pytest.raises(UserError, match="--shard-count 3 does not divide"):
        plan_memory(Config(**LARGE, shard_count=3), 8, 8, 80 * GiB)
    with pytest.raises(UserError, match="--recompute"):
        plan_memory(Config(**LARGE | dict(seq_len=2**19), width=1024), 1, 1, 80 * GiB)


def test_estimate_counts_the_ddp_buckets():
    config = make_tiny_config()
    parameter_count = sum(x.numel() for x in Model(config, 256).parameters())
    assert memory.estimate_model_bytes(config, 2) - memory.estimate_model_bytes(config) == 4 * parameter_count


def test_micro_batch_is_halved_until_it_fits(tmp_path, monkeypatch):
    config = make_tiny_config(batch_size=8)
    train(replace(config, out=tmp_path / "expected", micro_batch=2), quiet=True)
    call_count = 0

    def forward(model, tokens, targets, recorder=None, sample=(), original=Model.forward):
        """Eight rows never fit, and four fit only until the optimizer has its state."""
        nonlocal call_count
        call_count += 1
        if model.training and (len(tokens) == 8 or (len(tokens) == 4 and call_count > 3)):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(model, tokens, targets)

    monkeypatch.setattr(Model, "forward", forward)
    train(replace(config, out=tmp_path / "retried"), quiet=True)
    assert read_curve(tmp_path / "retried") == read_curve(tmp_path / "expected")
    assert json.loads((tmp_path / "retried" / "config.json").read_text())["micro_batch"] == 2
    with pytest.raises(torch.OutOfMemoryError):  # an explicit value is not overridden
        train(replace(config, out=tmp_path / "explicit", micro_batch=8), quiet=True)


@pytest.mark.gpu
@pytest.mark.large_memory
def test_run_recovers_from_a_full_gpu(tmp_path):
    config = Config(arch="T", width=512, depth=4, batch_size=128, seq_len=1024, steps=3, device="cuda", out=tmp_path)
    torch.cuda.empty_cache()
    other_process = torch.empty(torch.cuda.mem_get_info()[0] - 5 * GiB, dtype=torch.uint8, device="cuda")
    assert train(config, quiet=True)["status"] == "done"
    assert json.loads((tmp_path / "config.json").read_text())["micro_batch"] < 128
    del other_process
    torch.cuda.empty_cache()
