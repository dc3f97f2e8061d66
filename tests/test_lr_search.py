"""sweep.py --search, on synthetic loss curves and on real runs."""

import math
import re
import shlex

import numpy as np
import pytest
from conftest import format_flags, make_squares_text, make_tiny_config

import sweep
import train
from config import Config
from support import cli
from sweeps import lr_search
from sweeps.directory import build_language_model_task


def make_loss_curve(rng):
    """Grid index → loss, with its optimum near 0. The loss saturates on both sides, and diverges at high LRs."""
    optimum = rng.uniform(-0.4, 0.4)
    left_curvature = rng.uniform(0.04, 0.3)
    right_curvature = rng.uniform(0.04, 0.6)
    divergence_index = rng.integers(1, 9)
    curve = dict.fromkeys(range(-40, 41), math.inf)
    for index in range(-40, divergence_index):
        excess = (left_curvature if index < optimum else right_curvature) * (index - optimum) ** 2
        curve[index] = (3 + 3 * math.tanh(excess / 3)) * (1 + 0.003 * rng.normal())
    return curve


def search_curve(curve, start_index, default_index):
    return lr_search.bracket_optimum(lambda indices: [curve[index] for index in indices], start_index, default_index)


def run_search(config, flags, output_directory):
    arguments = [*format_flags(config), *flags.split(), "--search", "--workers=1", f"--out={output_directory}"]
    sweep.main(sweep.parser.parse_flags(arguments))


@pytest.mark.parametrize("offset", [-4, -1, 0, 1, 4])
def test_search_finds_the_grid_optimum(offset):
    rng = np.random.default_rng(0)
    for _ in range(1000):
        curve = make_loss_curve(rng)
        expected_index = min(range(-3, 4), key=curve.get)
        losses = search_curve(curve, expected_index + offset, expected_index + offset)
        assert min(losses, key=losses.get) == expected_index
        assert len(losses) <= (4 if abs(offset) <= 1 else 12)


@pytest.mark.parametrize(
    "first_index, losses, default_index",
    [(-2, [3.9, 3.566, 3.518, 3.616, 4.018, 9.909, 5.445, 11.0], 4), (-1, [2.33, 2.26, 2.84, 2.55, 3.05, 3.98], 0)],
    ids=["the hybrid study's Table 33", "only the default LR is better"],
)
def test_search_escapes_a_local_minimum_among_unstable_runs(first_index, losses, default_index):
    searched_losses = search_curve(dict(enumerate(losses, first_index)), 4, default_index)
    assert min(searched_losses, key=searched_losses.get) == 0


@pytest.mark.parametrize("drift_exponent", [0, -2])
def test_search_recommends_a_command_only_without_drift(drift_exponent):
    def compute_val_losses(configs):
        return [3 + 0.3 * math.log(config.lr / (config.width / 128) ** drift_exponent) ** 2 for config in configs]

    configs = [Config(width=width, data="my notes; rm") for width in (128, 256)]
    trials = lr_search.search_widths(configs, compute_val_losses)
    task = build_language_model_task()._replace(count_flops=lambda config: config.width**2)
    text = "\n".join(lr_search.format_width_recommendation(trials, 1024, task))
    if drift_exponent == 0:
        assert "python train.py --arch MHMH --width 1024 --lr 1.0 --data 'my notes; rm'" in text
        assert f"{1 - (3 / 64 + 3 / 16 + 1) / 7:.0%} less" in text
    else:
        assert "the optimum drifts" in text and "train.py" not in text


@pytest.mark.slow
def test_search_on_real_runs_recovers_from_an_lr_100_times_too_high(tmp_path, capsys):
    config = make_tiny_config(steps=150, batch_size=8, warmup=0.1, val_tokens=4096, lr=100)
    run_search(config, "--width 32 64 --target-width 96", tmp_path)
    arguments = shlex.split(re.search(r"python train.py (.*)", capsys.readouterr().out)[1])
    target = Config(**cli.get_given_settings(train.parser.parse_flags(arguments)))
    assert target.lr in (1, 3) and (target.width, target.steps) == (96, 150)


@pytest.mark.slow
def test_search_on_too_little_text_recommends_no_command(tmp_path, capsys):
    (tmp_path / "a.txt").write_text(make_squares_text(21))
    run_search(make_tiny_config(data=tmp_path / "a.txt", seq_len=16), "--target-width 128", tmp_path / "sweep")
    output = capsys.readouterr().out
    assert "too little text" in output and "81,920 tokens" in output and "train.py" not in output
