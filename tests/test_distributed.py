"""Runs on two gloo ranks, compared with the same runs in one process."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import torch
from conftest import (
    ROOT,
    build_command,
    format_flags,
    make_tiny_config,
    read_curve,
    read_log,
    read_log_without_times,
    run_script,
    wait_until,
)
from torch.distributed.run import get_args_parser

from train import train

OPTIMIZERS = ["adamw", "sgd", "sophia", "muon"]
CONFIGS = {
    # Neither the world size nor the micro-batch size divides a batch of 7.
    **{name: make_tiny_config(optimizer=name, batch_size=7, micro_batch=3, head_init="sp") for name in OPTIMIZERS},
    "diverged": make_tiny_config(scheme="sp", lr=1e6, steps=5000),
    "uninterrupted": make_tiny_config(arch="MT", steps=24, eval_every=5),  # T has dropout in two_rank_runs.py
    "resumed": make_tiny_config(arch="MT", steps=24, eval_every=5),
}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def two_rank_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two-ranks")
    settings = {name: asdict(replace(config, out=directory / name)) for name, config in CONFIGS.items()}
    (directory / "settings.json").write_text(json.dumps(settings))
    run_script("tests/two_rank_runs.py", directory, process_count=2)
    return directory


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_accumulation_and_two_ranks_match_one_batch(tmp_path, two_rank_directory, optimizer):
    single = tmp_path / "single"
    expected = train(replace(CONFIGS[optimizer], out=single, micro_batch=7), quiet=True)
    train(replace(CONFIGS[optimizer], out=tmp_path / "accumulated"), quiet=True)
    for directory in tmp_path / "accumulated", two_rank_directory / optimizer:
        assert read_curve(directory) == pytest.approx(read_curve(single), abs=1e-4)
        assert read_curve(directory, "grad_norm") == pytest.approx(read_curve(single, "grad_norm"), rel=1e-3)
        assert read_log(directory)[-1]["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)
    assert expected["train_loss"] < read_curve(single)[0] - 0.3


def test_dropout_resumes_exactly_with_different_masks_per_rank(two_rank_directory):
    resumed, uninterrupted = two_rank_directory / "resumed", two_rank_directory / "uninterrupted"
    assert read_log_without_times(resumed) == read_log_without_times(uninterrupted)
    weights = [torch.load(directory / "checkpoint.pt")["model"] for directory in (resumed, uninterrupted)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    mask_0, mask_1 = (torch.load(two_rank_directory / f"mask-{rank}.pt") for rank in range(2))
    assert (mask_0 != mask_1).float().mean().item() == pytest.approx(0.5, abs=0.05)


def test_divergence_stops_every_rank_and_writes_strict_json(two_rank_directory):
    result = json.loads((two_rank_directory / "diverged" / "result.json").read_text())
    assert (result["status"], result["train_loss"], result["val_loss"]) == ("diverged", None, None)
    assert result["steps"] < 100
    assert "NaN" not in (two_rank_directory / "diverged" / "log.jsonl").read_text()


def test_sigterm_to_torchrun_saves_a_checkpoint(tmp_path):
    command = build_command("train.py", *format_flags(make_tiny_config(steps=10**6, out=tmp_path)), process_count=2)
    log_path = tmp_path / "log.jsonl"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: log_path.exists() and log_path.stat().st_size, process)
        process.terminate()
    assert torch.load(tmp_path / "checkpoint.pt")["step"] == len(read_log(tmp_path))


def test_documented_torchrun_commands_set_a_shutdown_timeout():
    lines = (ROOT / "docs/cluster.md").read_text(encoding="utf-8").splitlines()
    commands = [line.split()[1:] for line in lines if line.startswith("torchrun --")]
    assert {get_args_parser().parse_args(command).shutdown_timeout for command in commands} == {300}


def test_two_nodes_with_separate_token_caches_match_one_process(tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    command = [sys.executable, ROOT / "train.py", *format_flags(make_tiny_config(out=tmp_path / "two"))]
    # The minimum that a launcher must set. Rank 0 finds the tokens in its cache, and waits while rank 1 tokenizes.
    environment = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    train(make_tiny_config(out=tmp_path / "one"), quiet=True)
    nodes = [
        subprocess.Popen(command, env=environment | {"RANK": "0"}),
        subprocess.Popen(command, env=environment | {"RANK": "1", "NANOHYBRID_CACHE": str(tmp_path / "cache")}),
    ]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert read_curve(tmp_path / "two") == pytest.approx(read_curve(tmp_path / "one"), abs=1e-4)
    assert json.loads((tmp_path / "two" / "config.json").read_text())["hardware"].startswith("2 ×")
