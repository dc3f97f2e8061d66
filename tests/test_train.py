"""Single-process runs: their files, exact resumption, divergence, error handling and the command line."""

import json
import math
import random
import re
import signal
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    build_command,
    format_flags,
    interrupt_at,
    make_resolved_config,
    make_tiny_config,
    read_curve,
    read_directory,
    read_log,
    read_log_without_times,
    wait_until,
)
from torch.distributed.run import get_args_parser

import batches
import data
import layers
import sweep
import train as train_module
import trainer
from batches import Corpus
from config import Config, UserError, format_flag
from install.__main__ import COMMANDS
from model import BLOCKS
from sample import load_model
from support import cli
from support.files import hold_lock
from train import train
from training.metrics import Metrics
from training.resolve import start_training
from training.run import Run

OPTIMIZERS = ["adamw", "sgd", "sophia", "muon"]


def raise_os_error(*arguments):
    raise OSError("mock failure")


@pytest.fixture
def interrupted_run(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 5)
        train(make_tiny_config(out=tmp_path), quiet=True)
    return tmp_path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_sigint_saves_a_checkpoint_that_resumes_exactly(tmp_path, monkeypatch, optimizer, device):
    micro_batch = 4 if device == "cpu" else None
    config = make_tiny_config(
        optimizer=optimizer, steps=25, switch_step=15, device=device, dtype="auto", micro_batch=micro_batch
    )
    train(replace(config, out=tmp_path / "uninterrupted"), quiet=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="step 10"):
        interrupt_at(patch, 10)
        train(replace(config, out=tmp_path / "resumed"), quiet=True)

    # The stored dtype and micro_batch take precedence over newly selected ones.
    stored_dtype = json.loads((tmp_path / "resumed" / "config.json").read_text())["dtype"]
    other_dtype = "bfloat16" if stored_dtype == "float32" else "float32"
    monkeypatch.setattr("training.resolve.select_dtype", lambda device: other_dtype)
    train(replace(config, out=tmp_path / "resumed", micro_batch=None), quiet=True)
    assert read_log_without_times(tmp_path / "resumed") == read_log_without_times(tmp_path / "uninterrupted")


@pytest.mark.slow
def test_run_resumes_exactly_after_sigkill(tmp_path):
    config = make_tiny_config(steps=100)
    expected = train(replace(config, out=tmp_path / "uninterrupted"), quiet=True)
    directory = tmp_path / "killed"
    command = build_command("train.py", *format_flags(replace(config, out=directory, save_every=0)))
    kill_conditions = [
        (directory / "log.jsonl").exists,  # before the first checkpoint
        lambda: (directory / "checkpoint.pt").exists() and (directory / "checkpoint.pt.partial").exists(),
    ]
    for condition in kill_conditions:
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            wait_until(condition, process)
            process.kill()
    assert not (directory / "result.json").exists()
    assert train(replace(config, out=directory), quiet=True)["val_loss"] == expected["val_loss"]
    assert read_log_without_times(directory) == read_log_without_times(tmp_path / "uninterrupted")


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGHUP")
def test_sighup_saves_a_checkpoint_unless_it_is_ignored(tmp_path, monkeypatch):
    previous_handler = signal.signal(signal.SIGHUP, lambda signal_number, frame: None)
    interrupt_at(monkeypatch, 4, signal.SIGHUP)
    with pytest.raises(KeyboardInterrupt, match="step 4"):
        train(make_tiny_config(out=tmp_path / "saved"), quiet=True)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    assert train(make_tiny_config(out=tmp_path / "ignored"), quiet=True)["steps"] == 12
    signal.signal(signal.SIGHUP, previous_handler)


def test_sigint_during_imports_prints_no_traceback(tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", "--out", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "torch" in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == -signal.SIGINT


def test_validation_and_recompute_do_not_change_training(tmp_path):
    train(make_tiny_config(out=tmp_path / "default"), quiet=True)
    train(make_tiny_config(out=tmp_path / "other", eval_every=3, recompute=True), quiet=True)
    assert read_curve(tmp_path / "other") == read_curve(tmp_path / "default")
    assert [line["step"] for line in read_log(tmp_path / "other") if "val_loss" in line] == [3, 6, 9, 12]


def test_finished_run_has_the_documented_files_and_is_never_overwritten(tmp_path):
    config = make_tiny_config(out=tmp_path, steps=40)
    result = train(config)
    expected_files = read_directory(tmp_path)
    contents = {path.name: content for path, content in expected_files.items()}
    assert contents.keys() == {"config.json", "log.jsonl", "result.json", "checkpoint.pt", "loss.png"}
    assert json.loads(contents["result.json"]) == result
    assert result["train_loss"] == pytest.approx(sum(read_curve(tmp_path)[-2:]) / 2)
    assert {"format", "data_hash", "versions", "device", "commit", "lr"} <= json.loads(contents["config.json"]).keys()

    assert train(config) == result
    with pytest.raises(UserError, match=r"lr 1\.0.*3\.0.*steps 40.*12"):
        train(make_tiny_config(out=tmp_path, lr=3))
    with hold_lock(tmp_path / ".lock"), pytest.raises(UserError, match="in use"):
        train(config)
    assert read_directory(tmp_path) == expected_files

    (tmp_path / "checkpoint.pt").unlink()
    with pytest.raises(UserError, match="checkpoint.pt is missing"):
        train(config)


def test_log_and_result_count_tokens_seconds_bits_and_flops(tmp_path):
    result = train(make_tiny_config(), out=str(tmp_path), quiet=True)
    assert read_curve(tmp_path, "tokens") == [192 * step for step in range(1, 13)]
    assert read_curve(tmp_path, "seconds") == sorted(read_curve(tmp_path, "seconds"))
    assert min(read_curve(tmp_path, "tokens_per_s")) > 0
    assert result["bits_per_byte"] == pytest.approx(result["val_loss"] / math.log(2))
    mamba_weights = 3 * 32 * 64 + 2 * 64 * 2 + 2 * 64 * 16
    weights = 2 * mamba_weights + 4 * 32**2 + 3 * 32 * 88 + 32 * 256
    mixing_flops = 6 * 32 * 32 + 2 * (21 * 64 * 16 + 6 * 64 * 4)  # attention, and two scans with their convs
    assert (result["tokens"], result["flops"]) == (12 * 192, (6 * weights + mixing_flops) * 12 * 192)


@pytest.mark.parametrize("name", ["checkpoint.pt", "branch.pt", "log.jsonl", "loss.png", "wandb_id.txt"])
def test_output_directory_with_a_foreign_file_is_rejected(tmp_path, name):
    (tmp_path / name).write_text("foreign")
    with pytest.raises(UserError, match=name):
        train(make_tiny_config(out=tmp_path))
    assert read_directory(tmp_path) == {tmp_path / name: b"foreign"}


@pytest.mark.parametrize("corruption", ["truncated", "bit flip", "empty"])
def test_corrupt_checkpoint_is_rejected_and_not_overwritten(interrupted_run, corruption):
    path = interrupted_run / "checkpoint.pt"
    content = bytearray(path.read_bytes())
    weights = torch.load(path)["model"]["embedding.weight"].numpy().tobytes()
    content[content.index(weights) + 100] ^= 1
    path.write_bytes({"truncated": content[:5000], "bit flip": content, "empty": b""}[corruption])
    expected_files = read_directory(interrupted_run)
    with pytest.raises(UserError, match="checkpoint.pt is corrupt"):
        train(make_tiny_config(out=interrupted_run))
    assert read_directory(interrupted_run) == expected_files


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("name", ["checkpoint.pt", "log.jsonl"])
def test_full_disk_preserves_the_checkpoint_and_the_signal_handlers(interrupted_run, name):
    expected_checkpoint = (interrupted_run / "checkpoint.pt").read_bytes()
    expected_handler = signal.getsignal(signal.SIGINT)
    (interrupted_run / f"{name}.partial").symlink_to("/dev/full")
    with pytest.raises((UserError, OSError), match="No space left") as error_info:
        train(make_tiny_config(out=interrupted_run), quiet=True)
    assert cli.format_user_error(error_info.value)
    assert signal.getsignal(signal.SIGINT) is expected_handler
    assert (interrupted_run / "checkpoint.pt").read_bytes() == expected_checkpoint
    assert train(make_tiny_config(out=interrupted_run), quiet=True)["status"] == "done"


def test_unavailable_vocabulary_fails_before_the_first_step(tmp_path, monkeypatch):
    train(make_tiny_config(out=tmp_path / "online"), quiet=True)  # caches the tokens
    monkeypatch.setattr(data, "get_tokenizer", raise_os_error)
    with pytest.raises(OSError, match="mock failure"):
        train(make_tiny_config(out=tmp_path / "offline"), quiet=True)
    assert not (tmp_path / "offline" / "log.jsonl").exists()


@pytest.mark.parametrize("function", ["training.run.write_result", "matplotlib.figure.Figure.savefig"])
def test_error_after_the_last_step_does_not_lose_the_weights(tmp_path, monkeypatch, function):
    expected = train(make_tiny_config(out=tmp_path / "expected"), quiet=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="mock failure"):
        patch.setattr(function, lambda *arguments, **options: raise_os_error())
        train(make_tiny_config(out=tmp_path / "failed"))
    monkeypatch.setattr(batches, "get_train_batch", raise_os_error)  # no step may be repeated
    assert train(make_tiny_config(out=tmp_path / "failed"), quiet=True)["val_loss"] == expected["val_loss"]
    assert read_log_without_times(tmp_path / "failed") == read_log_without_times(tmp_path / "expected")


def test_train_and_load_model_preserve_the_thread_count_and_rng_states(tmp_path):
    def get_process_state():
        numpy_state = np.random.get_state()
        rng_states = [random.getstate(), numpy_state[1].tolist(), numpy_state[2:], torch.get_rng_state().tolist()]
        return torch.get_num_threads(), rng_states, torch.is_grad_enabled(), signal.getsignal(signal.SIGINT)

    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        expected = get_process_state()
        for _ in range(2):  # the second call returns the stored result
            train(make_tiny_config(out=tmp_path), quiet=True)
            assert get_process_state() == expected
        load_model(tmp_path)
        assert get_process_state() == expected
    finally:
        torch.set_num_threads(previous_thread_count)


@pytest.mark.parametrize(
    "losses, expected_stop_step, expected_status",
    [
        ([3] + [99] * 49 + [3] * 50, None, "done"),
        ([3] * 9 + [21] * 91, 59, "diverged"),
        ([3] * 90 + [21] * 10, None, "diverged"),
        ([3, math.nan] + [3] * 98, 2, "diverged"),
    ],
)
def test_divergence_requires_a_nan_or_a_sustained_high_loss(losses, expected_stop_step, expected_status, monkeypatch):
    monkeypatch.setattr("training.metrics.compute_val_loss", lambda *arguments: 3.0)
    metrics = Metrics(Run(make_resolved_config(steps=100), Corpus(None, None, "")), {})
    for loss in losses:
        if not metrics.diverged:
            metrics.add_step({"loss": torch.tensor(float(loss)), "grad_norm": torch.tensor(1.0)})
    if not metrics.diverged:
        metrics.add_validation(model=None)
    assert (metrics.step if metrics.diverged else None) == expected_stop_step
    assert metrics.build_result()["status"] == expected_status


def test_zero_gradient_after_norm_overflow_is_divergence(tmp_path, monkeypatch):
    class OverflowingMLP(layers.SwiGLU):
        def forward(self, x, context):
            return super().forward(x, context) + 1e25

    monkeypatch.setitem(BLOCKS, "X", [[OverflowingMLP]])
    result = train(make_tiny_config(arch="X", depth=1, scheme="sp", out=tmp_path), quiet=True)
    assert (result["status"], result["steps"]) == ("diverged", 1)
    last_line = read_log(tmp_path)[-1]
    assert (last_line["loss"], last_line["grad_norm"]) == (pytest.approx(math.log(256)), 0)


def test_tokens_per_parameter_sets_the_step_count(tmp_path):
    result = train(make_tiny_config(tokens_per_parameter=0.05, out=tmp_path), quiet=True)
    assert result["steps"] == math.ceil(0.05 * result["parameters"] / (6 * 32)) != 12


def test_dry_run_describes_a_model_that_exceeds_memory(capsys):
    train_module.main(train_module.parser.parse_flags("--width 65536 --depth 4 --dry-run".split()))
    output = capsys.readouterr().out
    values = dict(line.split(": ", 1) for line in output.splitlines() if ": " in line)
    parameter_count = int(values["parameters"])
    token_count = 2000 * 64 * 128
    epochs = token_count / len(data.load_corpus(make_tiny_config()).train)
    assert parameter_count > 10**11 and "blocks.3.stages.0.1.A_log" in output
    assert int(values["tokens"]) == token_count
    assert float(values["FLOPs"]) == pytest.approx(6 * parameter_count * token_count, rel=0.01)
    assert float(values["epochs"].split()[0]) == pytest.approx(epochs, rel=0.01)
    required_gib = re.search(r"cannot run.*?([\d,.]+) GiB", values["memory"])[1]
    assert float(required_gib.replace(",", "")) > 16 * parameter_count / 2**30


@pytest.mark.usefixtures("temporary_cwd")
@pytest.mark.parametrize(
    "flags, expected_text",
    [
        ("--arch MQ", "'Q'"),
        ("--width 100", "--head-dim"),
        ("--width 65536", "GiB"),
        ("--lr fast", "--lr"),
        ("--widht 3", "--width"),
        ("--batch-size 1e30", "--batch-size"),
        ("--threads 1e10", "--threads"),
        ("--data missing.txt", "missing.txt"),
        ("--data a --data b", "directory"),  # the way to train on several files
        ("--val-data a --val-data b", "--val-data"),
    ],
)
def test_invalid_flag_exits_with_a_one_line_error(capsys, flags, expected_text):
    with pytest.raises(SystemExit) as exit_info:
        cli.run_command(train_module.main, train_module.parser.parse_flags(["--out", "run", *flags.split()]))
    message = capsys.readouterr().err.strip() or exit_info.value.code
    assert exit_info.value.code and expected_text in message and "\n" not in message
    assert not Path("run").exists()


def test_torchrun_forwards_every_flag():
    names = [field.name for field in fields(Config)]
    names += [
        *vars(train_module.parser.parse_flags([])),
        *vars(sweep.parser.parse_flags([])),
        "budget",
        "json",
        "window",
    ]
    for flag in map(format_flag, names):
        assert get_args_parser().parse_args(["train.py", flag, "1"]).training_script_args == [flag, "1"]


@pytest.mark.parametrize("script", COMMANDS)
def test_help_imports_neither_numpy_nor_torch(script):
    command = [sys.executable, "-X", "importtime", ROOT / f"{script}.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "usage:" in result.stdout and " numpy" not in result.stderr and " torch" not in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_cuda_graph_matches_eager_losses(tmp_path, optimizer):
    config = make_tiny_config(arch="HNG", depth=3, optimizer=optimizer, steps=25, device="cuda", switch_step=9)
    train(replace(config, out=tmp_path / "eager"), quiet=True)
    train(replace(config, out=tmp_path / "graph", cuda_graph=True), quiet=True)
    assert read_curve(tmp_path / "graph") == pytest.approx(read_curve(tmp_path / "eager"), abs=1e-4)
    assert read_curve(tmp_path / "graph")[-1] < 4.8


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_compiled_bfloat16_run_trains_without_synchronizing(cuda_graph):
    sizes = {"width": 128, "head_dim": 64, "seq_len": 128, "batch_size": 32, "steps": 200}
    config = make_resolved_config(device="cuda", dtype="bfloat16", compile=True, cuda_graph=cuda_graph, **sizes)
    steps = trainer.run_steps(*start_training(config), config, data.load_corpus(config))
    step_metrics = [next(steps) for _ in range(4)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        step_metrics += steps
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step_metrics[-1]["loss"] < 2.2
