"""Grid sweeps: their results, worker processes, failures, signals and reports."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import mock_trainers
import numpy as np
import pytest
from conftest import (
    ROOT,
    build_command,
    format_flags,
    interrupt_at,
    make_squares_text,
    make_tiny_config,
    read_curve,
    read_log,
    run_script,
    wait_until,
)
from PIL import Image

import sweep
from analyze import analyse
from config import UserError
from sweeps import results, scheduler
from sweeps.directory import build_language_model_task
from sweeps.workers import WorkerPool
from train import train

pytestmark = pytest.mark.usefixtures("temporary_cwd")
SWEEP = Path("sweep")


def read_rows():
    with open(SWEEP / "results.csv") as file:
        return list(csv.DictReader(file))


def get_result_mtimes():
    return {path: path.stat().st_mtime_ns for path in SWEEP.glob("runs/*/result.json")}


def build_flags(flags, **changes):
    return [*format_flags(make_tiny_config(**changes)), f"--out={SWEEP}", "--workers=1", *flags.split()]


def run_sweep(flags, task=None, **changes):
    return sweep.main(sweep.parser.parse_flags(build_flags(flags, **changes)), task)


def start_sweep(flags, **changes):
    command = build_command("sweep.py", *build_flags(flags, **changes))
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def test_sweep_matches_single_runs_and_a_larger_grid_reuses_them(capsys):
    Path("a.txt").write_text(make_squares_text())
    settings = {"data": "a.txt", "scheme": "sp"}
    flags = "--most-seeds 1 --workers 2 --width 32 48 --lr"
    run_sweep(f"{flags} 0.01 1e6", **settings)
    assert "4 runs, 4 remaining, 2 workers" in capsys.readouterr().out
    first_mtimes = get_result_mtimes()
    run_sweep(f"{flags} 0.003 0.01 1e6", **settings)
    assert "6 runs, 2 remaining" in capsys.readouterr().out
    assert first_mtimes.items() < get_result_mtimes().items()
    assert not list(SWEEP.glob("runs/*/checkpoint.pt"))
    assert [row["status"] for row in read_rows()] == ["done", "done", "diverged"] * 2
    assert {"report.md", "transfer.png", "curves.png"} <= {path.name for path in SWEEP.iterdir()}
    for row in read_rows()[:2]:
        expected = train(make_tiny_config(lr=float(row["lr"]), **settings), quiet=True)
        assert json.loads((SWEEP / "runs" / row["run"] / "result.json").read_text())["val_loss"] == expected["val_loss"]

    Path("a.txt").write_text(make_squares_text(start=5000))
    with pytest.raises(UserError, match="--data a.txt has changed"):
        run_sweep(f"{flags} 0.03", **settings)


STATEFUL_LAYER = """
import layers

call_count = 0

class CountingMLP(layers.SwiGLU):
    def forward(self, x, context):
        global call_count
        call_count += 1
        return super().forward(x, context) * call_count
"""
STATEFUL_SWEEP = """
import model
from counting import CountingMLP
from sweep import sweep

model.BLOCKS["F"] = [[CountingMLP]]
if __name__ == "__main__":
    settings = dict(arch="F", width=32, depth=1, head_dim=16, steps=5, batch_size=2, seq_len=16, val_tokens=16, lr=1)
    sweep(**settings, seed=[1, 2], threads=1, workers=1, out="sweep")
    sweep(**settings, seed=[2], threads=1, workers=1, out="single")
"""


@pytest.mark.slow
def test_module_level_state_does_not_carry_over_between_runs():
    Path("counting.py").write_text(STATEFUL_LAYER)
    Path("script.py").write_text(STATEFUL_SWEEP)
    subprocess.run([sys.executable, "script.py"], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=300)
    assert read_curve(SWEEP / "runs" / read_rows()[1]["run"]) == read_curve(next(Path("single/runs").iterdir()))


def test_main_script_that_fails_in_a_worker_raises_user_error(monkeypatch):
    Path("script.py").write_text("raise RuntimeError")  # as multiprocessing does if the script has no main guard
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__spec__=None, __file__=os.path.abspath("script.py")))
    with pytest.raises(UserError, match='__name__ == "__main__"'):
        WorkerPool(mock_trainers.fail_by_seed, [None]).run_in_worker(make_tiny_config(out="marker"))


def test_estimate_extrapolates_trials_to_the_remaining_runs():
    def run_trials(configs):  # 1,000 tokens per second at width 32, and 500 at width 64
        return [{"tokens_per_s": 32_000 / config.width} for config in configs]

    mock_scheduler = Mock(pool=SimpleNamespace(size=2), run_configs=Mock(side_effect=run_trials))
    base = make_tiny_config(steps=100, batch_size=5, seq_len=20, val_tokens=3000, track="wandb")
    configs = [replace(base, width=width, lr=lr, out=f"{width}-{lr}") for width in (32, 64) for lr in (1, 2, 3, 4)]
    Path("32-1").mkdir()
    Path("32-1/result.json").write_text("{}")
    # A run counts as 10,000 + 3,000 / 3 tokens: (3 × 11 s + 4 × 22 s) / 2 workers.
    assert scheduler.estimate_duration(configs, mock_scheduler) == "8 runs, 7 remaining: about 01:00 with 2 workers"
    (trials,) = mock_scheduler.run_configs.call_args.args
    assert [(x.width, x.steps, x.track) for x in trials] == [(width, scheduler.TRIAL_STEPS, None) for width in (32, 64)]


def test_estimate_stores_no_run(capsys):
    run_sweep("--estimate", steps=10**6, lr=1)
    assert "1 remaining: about" in capsys.readouterr().out
    assert not (SWEEP / "runs").exists()


@pytest.mark.slow
def test_sweep_resumes_the_run_of_a_killed_sweep_in_the_same_directory(monkeypatch):
    def kill_other_sweep_if_busy(pool, config, run_in_worker=WorkerPool.run_in_worker):
        result = run_in_worker(pool, config)
        if result["status"] == "busy":
            other_sweep.kill()
        return result

    WorkerPool(mock_trainers.fail_by_seed, [None]).run_in_worker(make_tiny_config(out="marker"))  # starts the server
    monkeypatch.setattr(WorkerPool, "run_in_worker", kill_other_sweep_if_busy)
    with start_sweep("--lr 1 3", steps=300, save_every=0.1) as other_sweep:
        wait_until(lambda: list(SWEEP.glob("runs/*/checkpoint.pt")), other_sweep)
        run_sweep("--lr 1 3", steps=300, allow_code_change=True)  # this process has loaded the tests too
    assert other_sweep.returncode == -signal.SIGKILL
    assert [(row["lr"], row["status"]) for row in read_rows()] == [("1.0", "done"), ("3.0", "done")]
    for run in SWEEP.glob("runs/*"):
        assert read_curve(run, "step") == list(range(1, 301))


def test_scheduler_retries_a_busy_run_without_a_timeout(monkeypatch):
    pool = Mock(size=1, run_in_worker=Mock(side_effect=[{"status": "busy"}] * 3000 + [{"status": "done"}]))
    directory = SimpleNamespace(task=SimpleNamespace(count_flops=lambda config: 1), register_run=lambda config: None)
    monkeypatch.setattr(scheduler.time, "sleep", lambda seconds: None)
    results = scheduler.Scheduler(pool, directory, [], quiet=True).run_configs([make_tiny_config(out="run")])
    assert results == [{"status": "done"}]


@pytest.mark.slow
@pytest.mark.parametrize("is_training", [False, True], ids=["during startup", "during training"])
def test_sigterm_stops_the_sweep_and_saves_its_run(is_training):
    with start_sweep("", steps=10**6, lr=1) as process:
        next(line for line in process.stdout if "remaining" in str(line))
        if is_training:
            wait_until(lambda: any(log.stat().st_size for log in SWEEP.glob("runs/*/log.jsonl")), process)
        process.terminate()
        try:
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert len(list(SWEEP.glob("runs/*/checkpoint.pt"))) == is_training


def test_worker_error_is_a_failure_and_a_killed_worker_is_retried_once():
    pool = WorkerPool(mock_trainers.fail_by_seed, [None])
    results = [pool.run_in_worker(make_tiny_config(seed=seed, out=f"marker-{seed}")) for seed in (1, 2, 3, 4)]
    assert [result["status"] for result in results] == ["failed", "failed", "done", "failed"]
    assert "--micro-batch" in results[0]["error"] and "killed" in results[1]["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_run_that_failed_on_a_full_disk_resumes_in_its_directory(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # in this process, to stop at step 5
        patch.setattr(WorkerPool, "run_in_worker", lambda pool, config: pool.trainer(config))
        patch.setattr(scheduler.Scheduler, "run_configs", lambda self, configs: self.run_config(*configs))
        interrupt_at(patch, 5)
        run_sweep("", lr=1)
    (run,) = SWEEP.glob("runs/*")
    saved_lines = read_log(run)

    (run / "checkpoint.pt.partial").symlink_to("/dev/full")
    with pytest.raises(UserError, match="1 run failed.*No space left"):
        run_sweep("", lr=1, save_every=0, eval_every=1)
    assert [row["status"] for row in read_rows()] == ["failed"]

    run_sweep("", lr=1)
    assert [(row["run"], row["status"]) for row in read_rows()] == [(run.name, "done")]
    assert read_log(run)[:5] == saved_lines  # their times are unchanged, so those steps were not repeated
    assert list(SWEEP.glob("runs/*")) == [run] and not (run / "failure.json").exists()


@pytest.mark.slow
def test_finished_sweep_accepts_track_and_rejects_keep_checkpoints():
    run_sweep("", lr=1)
    run_sweep("--track tensorboard", lr=1)
    assert len(list(SWEEP.glob("runs/*/tensorboard/events.*"))) == 1
    for flags in "--keep-checkpoints", "--keep-checkpoints --search":
        with pytest.raises(UserError, match="--keep-checkpoints.*--out"):
            run_sweep(flags, lr=1)
    with pytest.raises(UserError, match="--keep-checkpoints.*cnn.py"):
        run_sweep("--keep-checkpoints", build_language_model_task()._replace(script="cnn.py"))
    run_sweep("--keep-checkpoints", lr=3)
    assert len(list(SWEEP.glob("runs/*/checkpoint.pt"))) == 1


def test_corpus_warnings_are_in_the_output_and_the_report(capsys):
    Path("corpus").mkdir()
    Path("corpus/a.txt").write_text(make_squares_text(50) * 100)
    Path("corpus/image.png").write_bytes(b"\x89PNG\0" * 10)
    for _ in range(2):  # the second sweep reads cached tokens and a stored result
        run_sweep("", lr=1, data="corpus", max_tokens=50_000)
        for text in capsys.readouterr().out, (SWEEP / "report.md").read_text(encoding="utf-8"):
            assert "image.png" in text and "--max-tokens 50,000" in text and "memorization" in text


def test_inconclusive_verdict_gets_seeds_only_at_the_deciding_lrs(monkeypatch):
    monkeypatch.setattr(WorkerPool, "run_in_worker", lambda pool, config: mock_trainers.write_tied_losses(config))
    flags = "--width 32 64 --lr 0.1 0.3 1 3 10 30 --clip 1 2"
    groups = run_sweep(f"{flags} --most-seeds 1")
    assert [group.summary["verdict"] for group in groups] == ["inconclusive"] * 2 and len(read_rows()) == 24
    assert [group.summary["verdict"] for group in run_sweep(flags)] == ["transfers", "drifts"]
    assert {row["lr"] for row in read_rows() if row["seed"] != "42"} == {"1.0", "3.0"}


@pytest.mark.slow
def test_rows_survive_deleted_runs_truncated_logs_and_a_read_only_directory(monkeypatch, capsys):
    flags = "--width 32 48 --most-seeds 1 --lr"
    run_sweep(f"{flags} 0.3 1")
    rows = read_rows()
    for log in SWEEP.glob("runs/*/log.jsonl"):
        log.write_text(log.read_text()[:-9])
    shutil.rmtree(SWEEP / "runs" / rows[0]["run"])
    results.run_analysis(SWEEP)
    assert read_rows() == rows

    shutil.rmtree(SWEEP / "runs")
    run_sweep(f"{flags} 1 3")
    assert "4 runs, 2 remaining" in capsys.readouterr().out
    assert len(read_rows()) == 6 and all(row in read_rows() for row in rows)

    # A mock, because root ignores file permissions.
    monkeypatch.setattr("filelock.FileLock.acquire", Mock(side_effect=PermissionError(13, "Permission denied")))
    assert len(results.run_analysis(SWEEP)[0].runs) == len(analyse(SWEEP)[0].runs) == 6
    assert "Permission denied" in capsys.readouterr().out


@pytest.mark.slow
def test_cnn_example_trains_on_local_images():
    rng = np.random.default_rng(0)
    for index in range(90):
        directory = Path("images", f"class {index % 3}")
        directory.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(128, size=(20, 20, 3)) + 100 * np.eye(3)[index % 3]
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    flags = "--scheme sp-scaled mup-textbook --width 8 16 --lr 0.3 --steps 40 --batch-size 16 --workers 1 --threads 1"
    run_script("examples/cnn.py", *flags.split(), "--data", "images", "--out", SWEEP)
    assert [float(row["val_loss"]) < 0.2 for row in read_rows()] == [True] * 4


@pytest.mark.slow
def test_best_lr_transfers_under_mup_and_drifts_under_sp():
    """The README's main claim, from width 16 to 128. The `fast` recipe also reaches the lowest loss."""
    settings = dict(arch="MH", depth=2, head_dim=8, steps=120, batch_size=8, seq_len=32, warmup=0.1, val_tokens=4096)
    grids = "[[grid]]\nscheme = 'sp'\nlr = [0.003, 0.01, 0.03, 0.1]\n"
    grids += "[[grid]]\nscheme = 'mup'\nlr = [0.3, 1, 3, 10]\n"
    grids += "[[grid]]\nrecipe = 'fast'\nlr = [0.3, 1, 3]"
    Path("a.toml").write_text(grids)
    groups = sweep.sweep("a.toml", width=[16, 128], dtype="float32", threads=1, workers=1, most_seeds=1, **settings)
    summaries = {group.summary["group"]["scheme"]: group.summary for group in groups}
    assert summaries["sp"]["verdict"] == "drifts" and summaries["sp"]["gap_percent"] > 5
    assert summaries["mup"]["gap_percent"] < 1 and summaries["mup-tuned"]["gap_percent"] < 1
    assert min(summaries, key=lambda scheme: summaries[scheme]["best_losses"]["128"]) == "mup-tuned"
