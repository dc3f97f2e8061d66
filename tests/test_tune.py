"""Extrapolating the best LR from proxies: on synthetic power laws, on public tables, and on real runs."""

import csv
import json
import math
import re
import shlex
from dataclasses import replace

import mock_trainers
import numpy as np
import pytest
from conftest import get_shared_path, make_squares_text, make_tiny_config, read_log, run_script
from hypothesis import given, settings
from hypothesis import strategies as st

import train
from analysis import extrapolate
from analysis.tables import format_csv
from analyze import analyse
from config import Config, UserError
from support import cli
from sweeps import results, tuning
from sweeps.workers import WorkerPool
from training.flops import count_run_flops
from training.resolve import fill_derived_settings
from tune import tune

LRS = [2.0**i for i in range(-14, -3)]


def write_table(path, sizes, noise=0.0, lrs=LRS, seed=0):
    rng = np.random.default_rng(seed)
    rows = [
        {
            "params": n,
            "tokens": d,
            "lr": lr,
            "loss": 3 * (1 + 0.02 * math.log2(lr / get_best_lr(n, d)) ** 2 + noise * rng.normal()),
        }
        for n, d in sizes
        for lr in lrs
    ]
    path.write_text(format_csv(rows))
    return path


def get_best_lr(params, tokens):
    return 0.004 * (params / 1e7) ** -0.4 * (tokens / 1e8) ** 0.15


SIZES = [(n, d) for n in (10**7, 3 * 10**7, 10**8) for d in (10**8, 10**9)]
TARGET = {"params": 1e9, "tokens": 2e10}


def test_target_lr_is_extrapolated_over_two_size_columns(tmp_path):
    path = write_table(tmp_path / "a.csv", SIZES)
    (summary,) = json.loads(run_script("analyze.py", path, "--target", "params=1b", "tokens=2e10", "--json"))
    assert summary["target"]["lr"] == pytest.approx(get_best_lr(**TARGET), rel=0.02)


def test_interval_covers_the_true_lr_on_noisy_tables(tmp_path):
    groups = [
        analyse(write_table(tmp_path / "a.csv", SIZES, 0.01, seed=seed), target=TARGET, intervals=False)[0]
        for seed in range(40)
    ]
    intervals = [group.summary["target"] for group in groups]
    assert sum(x["low"] < get_best_lr(**TARGET) < x["high"] for x in intervals) >= 36
    assert max(x["high"] / x["low"] for x in intervals) < 12


@pytest.mark.parametrize(
    "sizes, lrs, reason",
    [
        (SIZES[::2], LRS, "the same tokens"),
        ([(10**7, 10**7), (10**8, 10**8)], LRS, "are collinear"),
        (SIZES, LRS[:3], "widen the grid"),
        ([(1000, 1000), (1000, 1100), (1100, 1000)], [2.0**i for i in range(-8, 0)], "interval exceeds"),
    ],
)
def test_insufficient_data_gives_a_reason_instead_of_a_prediction(tmp_path, sizes, lrs, reason):
    (group,) = analyse(write_table(tmp_path / "a.csv", sizes, lrs=lrs), target=TARGET)
    assert group.summary["target"] is None and any(reason in note for note in group.summary["notes"])


def test_prediction_stays_below_an_unstable_lr():
    curves = {(n,): {0.002: 3.03, 0.004: 3.01, 0.008: 3.0, 0.016: 7.7} for n in (1, 2)}
    assert 0.004 < extrapolate.predict_best_lr(curves, {"n": 4}).value < 0.008


def test_small_marin_models_predict_the_lr_of_the_large_model(tmp_path):
    with open(get_shared_path("sweeps/marin_optimizers.csv")) as file:
        rows = [row for row in csv.DictReader(file) if row["ablation"].startswith(("Baseline", "learning_rate"))]
    (tmp_path / "a.csv").write_text(format_csv([row for row in rows if row["size"] in ("130m", "300m")]))
    loss_gaps = []
    for chinchilla in 1, 2, 4, 8:
        target = {"size": 520e6, "chinchilla": chinchilla}
        for group in analyse(tmp_path / "a.csv", target=target, group=["optimizer"], intervals=False):
            target_cells = {
                "optimizer": group.summary["group"]["optimizer"],
                "size": "520m",
                "chinchilla": str(chinchilla),
            }
            losses = {
                float(row["learning_rate"]): float(row["loss"].replace("NaN", "inf"))
                for row in rows
                if target_cells.items() <= row.items() and row["loss"]
            }
            if len(losses) > 1 and group.summary["target"]:
                selected_lr = min(losses, key=lambda lr: abs(math.log(lr / group.summary["target"]["lr"])))
                loss_gaps.append(losses[selected_lr] / min(losses.values()) - 1)
    assert len(loss_gaps) > 35 and np.mean(loss_gaps) < 0.001


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.sampled_from(["MHMH", "T", "jamba", "nemotron-h", "DDDT", "P"]),
    st.sampled_from([256, 768, 2048]),
    st.sampled_from([8, 16, 24]),
    st.sampled_from(["bytes", "gpt2"]),
    st.sampled_from([0.05, 0.25, 2.0]),
    st.sampled_from([-0.5, 0, 0.3]),
)
def test_proxies_stay_within_the_budget_and_follow_a_drift(arch, width, depth, tokenizer, budget, drift):
    sizes = {"width": width, "depth": depth, "batch_size": 128, "steps": 20000}
    target = replace(fill_derived_settings(Config(recipe="paper", arch=arch, tokenizer=tokenizer, **sizes)), lr=None)
    run_flops = []

    def get_optimal_lr(config):
        return (config.steps / 100) ** drift

    def compute_loss(config, lr):
        min_loss = 2 + 4 * (count_run_flops(config) / 1e12) ** -0.15
        return min_loss * (1 + 0.02 * math.log2(lr / get_optimal_lr(config)) ** 2)

    def compute_val_losses(configs):
        run_flops.extend(map(count_run_flops, configs))
        assert all(getattr(config, name) <= size for config in configs for name, size in sizes.items())
        return [compute_loss(config, config.lr) for config in configs]

    plan = tuning.Plan([[target]], budget * count_run_flops(target), [(1, math.inf)])
    plan = plan._replace(levels=tuning.plan_levels(plan))
    result = tuning.run_proxies(plan, compute_val_losses)
    actual_loss = compute_loss(target, result.search.predict_lr(target).value)
    loss = result.predict_loss(plan, target)
    assert result.search.count_spent_flops() == pytest.approx(sum(run_flops)) and sum(run_flops) <= plan.budget
    assert actual_loss < 1.01 * compute_loss(target, get_optimal_lr(target))
    assert loss.low < actual_loss < loss.high
    assert budget < 0.25 or loss.value == pytest.approx(actual_loss, rel=0.03)


SETTINGS = {"arch": "MH", "width": 128, "depth": 4, "head_dim": 16, "batch_size": 16, "seq_len": 32, "steps": 400}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"budget": 0.01}, r"--budget 0\.01.*they need 0\.\d+"),
        ({"width": 32, "depth": 2, "steps": 100}, "sweep.py"),
        ({"data": "short.txt"}, r"too little text.*51,200 tokens, or --steps 1\d\d"),
        ({"budget": -1}, "--budget -1"),
    ],
)
def test_insufficient_budget_or_corpus_raises_an_error_with_the_minimum(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text(make_squares_text(1100))
    with pytest.raises(UserError, match=message) as error_info:
        tune(**SETTINGS | changes)
    if changes.get("budget") == 0.01:
        min_budget = float(re.findall(r"need (0\.\d+)", str(error_info.value))[-1])
        assert tune(**SETTINGS, budget=min_budget, dry_run=True) == {}


@pytest.mark.slow
def test_tune_recommends_a_command_and_reuses_its_runs(tmp_path, capsys):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    result = json.loads(
        run_script("tune.py", *flags, "--val-tokens", 2048, "--threads", 1, "--workers", 1, "--json", "--out", tmp_path)
    )
    target = Config(**cli.get_given_settings(train.parser.parse_flags(shlex.split(result["command"])[2:])))
    expected_losses = [float(text) for text in target.forecast.split(",")]
    assert len(expected_losses) == 5 and expected_losses == sorted(expected_losses, reverse=True)
    assert expected_losses[-1] == pytest.approx(result["val_loss"]["predicted"], rel=1e-3)
    assert replace(target, forecast=None) == Config(
        recipe="fast", lr=result["lr"], val_tokens=2048, threads=1, **SETTINGS
    )
    assert 0.4 < result["lr"] < 3 and result["cost"] <= 0.25 and result["notes"] and (tmp_path / "tune.png").exists()
    with open(tmp_path / "results.csv") as file:
        assert result["val_loss"]["predicted"] < min(float(row["val_loss"]) for row in csv.DictReader(file))

    mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/result.json")}
    assert tune(**SETTINGS, val_tokens=2048, threads=1, workers=1, out=tmp_path) == result
    assert result["command"] in capsys.readouterr().out
    assert mtimes == {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/result.json")}


def test_corpus_warnings_are_in_the_output_and_the_report(tmp_path, monkeypatch, capsys):
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    (corpus / "a.txt").write_text("".join(f"{i}\n{make_squares_text(50)}" for i in range(100)))
    (corpus / "image.png").write_bytes(b"\x89PNG\0" * 10)
    monkeypatch.setattr(WorkerPool, "run_in_worker", lambda pool, config: mock_trainers.write_power_law_loss(config))
    for dry_run in True, False:
        tune(**SETTINGS, data=corpus, max_tokens=80_000, workers=1, dry_run=dry_run, out=tmp_path / "tune")
        output = capsys.readouterr().out
        assert [output.count(text) for text in ("image.png", "--max-tokens 80,000", "memorization")] == [1, 1, 1]
    results.run_analysis(tmp_path / "tune")
    markdown = (tmp_path / "tune" / "report.md").read_text(encoding="utf-8")
    assert "image.png" in markdown and "--max-tokens 80,000" in markdown and "memorization" in markdown


def test_run_revises_its_forecast_from_its_own_validation_loss(tmp_path, capsys):
    train.train(make_tiny_config(steps=20, forecast="8,6,5,4", out=tmp_path))
    lines = [line for line in read_log(tmp_path) if "forecast" in line]
    assert [line["step"] for line in lines] == [5, 10, 15]
    for line, factor in zip(lines, [4 / 8, 4 / 6, 4 / 5], strict=True):
        assert line["forecast_range"][0] < line["forecast"] == pytest.approx(factor * line["val_loss"])
    assert f"forecast {lines[-1]['forecast']:.3f} [" in capsys.readouterr().err
    with pytest.raises(UserError, match="--forecast 3,0"):
        train.train(make_tiny_config(forecast="3,0"))


def test_no_point_forecast_from_undertrained_proxies(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(WorkerPool, "run_in_worker", lambda pool, config: mock_trainers.write_power_law_loss(config))
    result = tune(**SETTINGS | {"width": 32, "depth": 2, "steps": 9000}, workers=1, out=tmp_path)
    assert result["val_loss"]["predicted"] is None and "--forecast" not in result["command"]
    assert result["lr"] == pytest.approx(1, rel=0.1) and "no forecast" in capsys.readouterr().out
