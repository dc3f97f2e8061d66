"""--fsdp on two, three and four gloo ranks, compared with one process."""

import json
import shutil
import subprocess
from dataclasses import asdict, replace

import pytest
import torch
from conftest import build_command, interrupt_at, make_tiny_config, read_curve, read_log
from sharded_runs import compute_first_gradients

from config import Config, UserError
from export import export
from sample import load_model
from train import train
from training import hardware
from training.dry_run import print_dry_run
from training.flops import count_token_flops
from training.metrics import Metrics
from training.run import Run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharding")]  # only one worker launches the ranks

# No world size divides the batch of 7, and with one sequence per pass the ranks differ in their number of passes.
# 3 does not divide the width, and with two heads some ranks get an empty shard.
BASE = make_tiny_config(batch_size=7, micro_batch=1, steps=4, seq_len=16, val_tokens=48, head_init="sp", fsdp=True)
FAST = make_tiny_config(recipe="fast", batch_size=7, steps=12, seq_len=16, val_tokens=48, bigram_rows=50, fsdp=True)
FAST = replace(FAST, warmup_steps=2, eval_every=3)
CONFIGS = {
    2: {"adamw": replace(BASE, tie=True), "blocks": replace(FAST, arch="TNFAGDPE", depth=8, head_dim=8, steps=3)},
    3: {"sgd": replace(BASE, optimizer="sgd", clip=0), "sophia": replace(BASE, optimizer="sophia"), "fast": FAST},
    4: {"muon": replace(BASE, optimizer="muon", mamba=3, recompute=True, tie=True, micro_batch=2)},
}
CONFIGS[4]["replicated"] = replace(BASE, optimizer="muon", shard_count=2)
BFLOAT16_CONFIG = replace(FAST, arch="HNGDPE", depth=6, head_dim=8, dtype="bfloat16", steps=3)
RUN_CONFIGS = CONFIGS[2] | CONFIGS[3] | CONFIGS[4] | dict.fromkeys(["moved", "from-plain", "retried"], FAST)
GRADIENT_CONFIG = replace(BASE, optimizer="muon", tie=True, clip=0)


def launch_ranks(runs_directory, world_size, jobs):
    settings = [(job, asdict(replace(config, out=runs_directory / name))) for job, name, config in jobs]
    (runs_directory / "jobs.json").write_text(json.dumps(settings))
    command = build_command("tests/sharded_runs.py", runs_directory / "jobs.json", process_count=world_size)
    return subprocess.run(command, capture_output=True, text=True, timeout=400)


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    """`moved` trains on three ranks, then on two, where one is killed while saving, and then on four."""
    runs_directory = tmp_path_factory.mktemp("sharded")
    jobs = {size: [("train", name, config) for name, config in CONFIGS[size].items()] for size in CONFIGS}
    for size in jobs:
        jobs[size].append(("gradients", f"gradients-{size}", GRADIENT_CONFIG))
    saving_config = replace(FAST, save_every=0)
    jobs[3] += [("interrupt", "moved", saving_config), ("full disk", "full", saving_config)]
    jobs[3].append(("gradients", "ddp-3", replace(GRADIENT_CONFIG, fsdp=False)))
    jobs[2] += [("train", "from-plain", replace(FAST, allow_code_change=True)), ("kill", "moved", saving_config)]
    jobs[2][:0] = [("gather dtypes", "bfloat16", BFLOAT16_CONFIG), ("out of memory", "retried", FAST)]
    jobs[4].append(("train", "moved", FAST))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 5)
        train(replace(FAST, out=runs_directory / "from-plain"), quiet=True)
    for size in 3, 2, 4:
        process = launch_ranks(runs_directory, size, jobs[size])
        assert (process.returncode != 0) == (size == 2), process.stderr
        if size == 2:
            shutil.copytree(runs_directory / "moved", runs_directory / "killed")
    return runs_directory


def assert_matches_one_process(run_directory, config, tmp_path):
    expected = train(replace(config, out=tmp_path / "single", micro_batch=7), quiet=True)
    assert read_curve(run_directory) == pytest.approx(read_curve(tmp_path / "single"), abs=1e-4)
    assert read_log(run_directory)[-1]["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)


@pytest.mark.parametrize("name", RUN_CONFIGS)
def test_sharded_run_matches_one_process(runs_directory, name, tmp_path):
    assert_matches_one_process(runs_directory / name, RUN_CONFIGS[name], tmp_path)
    checkpoint = torch.load(runs_directory / name / "checkpoint.pt")
    assert len(list((runs_directory / name / checkpoint["shards"]).iterdir())) == checkpoint["shard_count"] > 1
    tokens = torch.arange(16)[None]
    logits = [load_model(path).logits(tokens) for path in (runs_directory / name, tmp_path / "single")]
    torch.testing.assert_close(*logits, rtol=0, atol=5e-3)


def test_replaced_shards_are_deleted(runs_directory):
    assert len(list((runs_directory / "moved").glob("shards-*"))) == 2  # those of checkpoint.pt and of branch.pt


def test_ranks_halve_the_micro_batch_together(runs_directory):
    assert json.loads((runs_directory / "retried" / "config.json").read_text())["micro_batch"] == 2


def test_only_matmul_weights_are_gathered_in_bfloat16(runs_directory, tmp_path):
    dtypes = json.loads((runs_directory / "bfloat16-0.json").read_text())
    assert dtypes == {"Linear": "torch.bfloat16", "RMSNorm": "torch.float32", "Embedding": "torch.float32"}
    train(replace(BFLOAT16_CONFIG, out=tmp_path), quiet=True)
    assert read_curve(runs_directory / "bfloat16") == pytest.approx(read_curve(tmp_path), abs=5e-3)
    load_model(runs_directory / "bfloat16")  # raises unless the reference logits were computed in float32


@pytest.mark.parametrize("name", ["gradients-2", "gradients-3", "gradients-4", "ddp-3"])
def test_gradients_match_and_each_matrix_has_one_owner(runs_directory, name):
    expected_gradients, matrix_count = compute_first_gradients(asdict(GRADIENT_CONFIG))
    results = [torch.load(runs_directory / f"{name}-{rank}.pt") for rank in range(int(name[-1]))]
    torch.testing.assert_close(results[0][0], expected_gradients, rtol=1e-4, atol=1e-7)
    assert sum(count for _, count in results) == matrix_count > results[0][1]


@pytest.mark.parametrize("name", ["full", "killed"])
def test_failed_save_loses_only_the_steps_since_the_last_checkpoint(runs_directory, name, tmp_path):
    assert all("No space left" in (runs_directory / f"full-{rank}.txt").read_text() for rank in range(3))
    assert torch.load(runs_directory / name / "checkpoint.pt")["step"] == 6
    train(replace(FAST, out=runs_directory / name), quiet=True)
    assert_matches_one_process(runs_directory / name, FAST, tmp_path)


def test_damaged_shards_are_errors(runs_directory, tmp_path):
    config = replace(CONFIGS[3]["sgd"], out=shutil.copytree(runs_directory / "sgd", tmp_path / "copy"))
    shard_path = max(tmp_path.glob("copy/shards-*/*.pt"))
    content = shard_path.read_bytes()
    shard_path.write_bytes(content[:20000] + bytes(1000) + content[21000:])
    with pytest.raises(UserError, match="is corrupt"):
        load_model(config.out)
    for damage in lambda: shard_path.write_bytes(content[:-100]), shard_path.unlink:
        damage()
        with pytest.raises(UserError, match="missing or incomplete"):
            train(config)


def test_sharded_run_exports_extends_and_fine_tunes(runs_directory, tmp_path):
    parents = runs_directory / "fast", tmp_path / "single"
    train(replace(FAST, out=parents[1]), quiet=True)
    assert export(parents[0], tmp_path / "exported") == "NanohybridForCausalLM"
    for kind in "extend", "init_from":
        options = dict(steps=16, threads=1, quiet=True)
        results = [train(**{kind: x}, out=tmp_path / f"{kind}-{x.name}", **options) for x in parents]
        assert results[0]["val_loss"] == pytest.approx(results[1]["val_loss"], abs=1e-3)


LARGE = dict(arch="MT", tokenizer="gpt2", seq_len=2048, batch_size=256, depth=24, head_dim=128)


def test_dry_run_plans_for_named_gpus(capsys):
    print_dry_run(Config(**LARGE, recipe="fast", width=5120, steps=40000, data="fineweb-edu"), "H100", 8)
    lines = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines() if ": " in line)
    assert (
        lines["sharding"] == "FSDP over 8 devices"
        and "8 × h100" in lines["memory"]
        and lines["epochs"].startswith("2.1 ")
    )
    assert float(lines["time"].split()[0]) == pytest.approx(float(lines["FLOPs"]) / 8 / 989e12 / 0.35 / 3600, rel=0.01)
    assert "width 5,120 > 256" in lines["beyond what the recipe fast was measured on"]
    with pytest.raises(UserError, match="choose from a100"):
        print_dry_run(Config(), "h1000")


def test_gpu_run_logs_its_mfu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H200")
    config = make_tiny_config(device="cuda", dtype="bfloat16", lr=1, steps=1)
    metrics = Metrics(Run(config, None), {})
    metrics.add_step({"loss": torch.tensor(3.0), "grad_norm": torch.tensor(1.0)})
    result = metrics.build_result()
    assert result["mfu"] == pytest.approx(result["tokens_per_s"] * count_token_flops(config) / 989e12)
    assert metrics.log[0]["mfu"] == round(result["mfu"], 4)


@pytest.mark.parametrize(
    "device_name, expected",
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA GeForce RTX 4090 D", None),
        ("NVIDIA L40", None),
    ],
)
def test_gpu_is_identified_by_its_name(monkeypatch, device_name, expected):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: device_name)
    assert getattr(hardware.identify_gpu(), "name", None) == expected
