"""FLOP counts, the scaling law, and tune.py with a compute budget or with --init-from."""

import csv
import json
import math
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import get_shared_path, make_squares_text, make_tiny_config, run_script
from torch.utils.flop_counter import FlopCounterMode

import layers
import train
from analysis.extrapolate import discount_repeats
from analysis.tables import format_csv
from analyze import analyse, run_analysis
from config import Config, UserError
from support import cli
from support.directories import write_result
from sweeps import lr_search, sizing, tuning
from sweeps.results import build_rows
from sweeps.workers import WorkerPool
from training import flops
from training.flops import build_meta_model
from training.resolve import start_training
from tune import estimate_rates, tune


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"arch": "TMHNFAGDP", "depth": 9, "head_dim": 8}, {"recipe": "fast", "mamba": 3, "tie": True}],
)
def test_matmul_flops_match_torch(settings):
    config = make_tiny_config(**settings)
    model, _ = start_training(config)
    batch = torch.randint(256, (config.batch_size, config.seq_len + 1))
    model(batch[:, :-1], batch[:, 1:]).backward()  # verifies the kernels, which must not be counted
    with FlopCounterMode(display=False) as counter:
        model(batch[:, :-1], batch[:, 1:]).backward()
    counts = counter.get_flop_counts()["Global"]
    matmul_flops = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    assert matmul_flops == 6 * (flops.count_model_size(model) + model.head.weight.numel()) * config.tokens_per_step


def test_attention_flops_are_half_of_torchs_unmasked_count():
    layer = layers.Attention(make_tiny_config(seq_len=100))
    q, k, v = torch.randn(3, 1, 2, 100, 16, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        ((q @ k.mT).softmax(3) @ v).sum().backward()
    assert 3 * 100 * flops.count_mixing_flops(layer, 100) == counter.get_total_flops() / 2


def test_only_attention_costs_more_per_token_at_a_greater_length():
    def count_mixing_flops(arch, seq_len):
        config = Config(arch=arch, depth=2, seq_len=seq_len)
        return flops.count_token_flops(config) - 6 * (flops.count_model_size(build_meta_model(config)) + 256 * 256)

    assert count_mixing_flops("T", 4096) == 2 * 6 * 4096 * 256
    assert all(count_mixing_flops(arch, 4096) == count_mixing_flops(arch, 128) > 0 for arch in "MNGD")


def test_earlier_flop_counts_are_never_listed_beside_current_ones():
    record = vars(make_tiny_config())
    earlier = {"config": record, "result": {"status": "done", "parameters": 5, "weight_flops": 100}}
    current = {"config": record | {"width": 64}, "result": {"status": "done", "flops": 900, "tokens": 7}}
    assert [(row["flops"], row["tokens"]) for row in build_rows({"a": earlier})] == [(100, 12 * 6 * 32)]
    assert [row["flops"] for row in build_rows({"a": earlier, "b": current})] == [None, 900]


def test_models_are_compared_at_equal_compute(tmp_path):
    rows = [
        dict(arch=arch, width=width, lr=1, loss=9 * (cost * width) ** -0.1 / gain, flops=cost * width, tokens=50)
        for arch, cost, gain in [("T", 1e3, 1), ("MT", 3e3, 1.02)]
        for width in (32, 256)
    ]
    (tmp_path / "a.csv").write_text(format_csv(rows))
    points = [group.summary["at_equal_flops"] for group in analyse(tmp_path / "a.csv")]
    assert [x["flops"] for x in points] == [256e3] * 2 and points[0]["loss"] / points[1]["loss"] == pytest.approx(1.02)


def compute_chinchilla_loss(parameters, tokens):
    return 1.69 + 406.4 / parameters**0.34 + 410.7 / tokens**0.28


def write_law_table(path, noise=0.0, seed=0):
    rng = np.random.default_rng(seed)
    sizes = [(n, d) for n in (1e7, 3e7, 1e8, 3e8) for d in (2e8, 1e9, 5e9)]
    rows = [dict(params=n, tokens=d, loss=compute_chinchilla_loss(n, d) * rng.normal(1, noise)) for n, d in sizes]
    path.write_text(format_csv(rows))
    return path


TARGET = {"parameters": 1e9, "tokens": 2e10}


def test_law_recovers_known_coefficients_from_a_table_without_lrs(tmp_path):
    flags = "--scaling-law --target tokens=2e10 parameters=1b --json --out".split()
    (summary,) = json.loads(run_script("analyze.py", write_law_table(tmp_path / "a.csv"), *flags, tmp_path))
    law = summary["scaling_law"]
    for name, expected in {"E": 1.69, "A": 406.4, "B": 410.7, "alpha": 0.34, "beta": 0.28, "gamma": 1}.items():
        assert law[name]["low"] < expected < law[name]["high"], name
    assert summary["target"]["loss"]["predicted"] == pytest.approx(compute_chinchilla_loss(**TARGET), rel=0.002)
    assert (tmp_path / "isoflop.png").exists() and "loss at the target" in (tmp_path / "report.md").read_text("utf-8")


def test_law_keeps_the_report_of_its_sweep(tmp_path):
    write_law_table(tmp_path / "results.csv")
    (tmp_path / "report.md").write_text("# Learning-rate transfer")
    run_analysis(tmp_path, scaling_law=True)
    assert (tmp_path / "report.md").read_text() == "# Learning-rate transfer"
    assert "isoflop.png" in (tmp_path / "scaling_law.md").read_text("utf-8")


def test_law_interval_covers_the_true_loss_on_noisy_tables(tmp_path):
    paths = (write_law_table(tmp_path / "a.csv", 0.004, seed) for seed in range(20))
    losses = [analyse(path, scaling_law=True, target=TARGET)[0].summary["target"]["loss"] for path in paths]
    assert sum(x["low"] < compute_chinchilla_loss(**TARGET) < x["high"] for x in losses) >= 16
    assert max(x["high"] / x["low"] for x in losses) < 1.15


def test_law_resists_a_few_undertrained_runs(tmp_path):
    rng = np.random.default_rng(1)
    sizes = [(n, ratio * n) for n in np.geomspace(3e7, 5e8, 6) for ratio in np.geomspace(2, 200, 10)]
    rows = [dict(params=n, tokens=d, loss=compute_chinchilla_loss(n, d) * rng.normal(1, 0.004)) for n, d in sizes]
    for n, excess in (2e9, 1.08), (3e9, 1.15), (5e9, 1.3):
        rows.append(dict(params=n, tokens=n / 4, loss=excess * compute_chinchilla_loss(n, n / 4)))
    (tmp_path / "a.csv").write_text(format_csv(rows))
    (group,) = analyse(tmp_path / "a.csv", scaling_law=True, target={"parameters": 4e9, "tokens": 8e10})
    assert group.summary["target"]["loss"]["predicted"] == pytest.approx(compute_chinchilla_loss(4e9, 8e10), rel=0.01)


@pytest.mark.parametrize(
    "format_row",
    [
        lambda n, d: {"params": n, "tokens": d, "lr": ""},
        lambda n, d: {"params": n, "tokens": d, "max_iter": -1, "last_step": -1},
        lambda n, d: {"model": f"lm-{n / 1e6:.0f}m", "params": n, "tokens": d},
        lambda n, d: {"Params (M)": n / 1e6, "Tokens [millions]": f"{d / 1e6:,.0f}"},
        lambda n, d: {"N": n, "D": d, "D/N": round(d / n)},
        lambda n, d: {"params": n, "FLOPs": 6 * n * d},
    ],
)
def test_law_reads_tables_as_people_save_them(tmp_path, format_row):
    sizes = [(n, ratio * n) for n in (1e7, 3e7, 1e8, 3e8) for ratio in (5, 20, 80)]
    rows = [format_row(n, d) | {"loss": compute_chinchilla_loss(n, d)} for n, d in sizes]
    (tmp_path / "a.csv").write_text(format_csv(rows))
    (group,) = analyse(tmp_path / "a.csv", scaling_law=True, target=TARGET)
    assert group.summary["target"]["loss"]["predicted"] == pytest.approx(compute_chinchilla_loss(**TARGET), rel=0.003)


def test_law_refuses_a_target_in_other_units(tmp_path):
    rows = [dict(params=n, tokens=d, loss=2 + 1 / n + 1 / d) for n in (10, 30, 90) for d in (1, 5)]
    (tmp_path / "a.csv").write_text(format_csv(rows))
    with pytest.raises(UserError, match=r"parameters=1e\+09 .* nearest, 90.*Params \(M\)"):
        analyse(tmp_path / "a.csv", scaling_law=True, target=TARGET)


def test_law_of_a_sweep_excludes_the_lookup_tables(tmp_path):
    sizes = [(n, d) for n in (1e7, 3e7, 1e8, 3e8) for d in (2e8, 1e9, 5e9)]
    rows = [
        dict(lr=1, loss=9, val_loss=compute_chinchilla_loss(n, d), status="done", epochs=1, run="a", tokens=d)
        | dict(parameters=n + 3e8, model_size=n)
        for n, d in sizes
    ]
    (tmp_path / "a.csv").write_text(format_csv(rows))
    (group,) = analyse(tmp_path / "a.csv", scaling_law=True, target=TARGET)
    assert group.summary["target"]["loss"]["predicted"] == pytest.approx(compute_chinchilla_loss(**TARGET), rel=0.003)


def test_law_is_refused_for_one_token_count(tmp_path):
    (tmp_path / "a.csv").write_text("parameters,tokens,loss\n1m,9b,5\n2m,9b,4\n4m,9b,3.5\n8m,9b,3.2\n")
    (group,) = analyse(tmp_path / "a.csv", scaling_law=True, target=TARGET)
    assert group.summary["scaling_law"] is group.summary["target"] is None
    assert "the same tokens" in group.summary["notes"][-1]


def test_small_marin_models_predict_the_loss_of_the_largest(tmp_path):
    with open(get_shared_path("sweeps/marin_optimizers.csv")) as file:
        rows = [row for row in csv.DictReader(file) if row["ablation"].startswith(("Baseline", "learning_rate"))]
    sizes = {"130m": 130e6, "300m": 300e6, "520m": 520e6, "1.2b": 1.2e9}
    rows = [
        dict(
            optimizer=x["optimizer"],
            parameters=n,
            tokens=20 * n * int(x["chinchilla"]),
            lr=x["learning_rate"],
            loss=x["loss"],
        )
        for x in rows
        if x["loss"] and x["optimizer"] in ("adamw", "muon", "nadamw", "soape") and (n := sizes[x["size"]])
    ]
    (tmp_path / "a.csv").write_text(format_csv([row for row in rows if row["parameters"] < 1e9]))
    errors = []
    for tokens in 24e9, 48e9, 96e9, 192e9:
        for group in analyse(tmp_path / "a.csv", scaling_law=True, target={"parameters": 1.2e9, "tokens": tokens}):
            cells = group.summary["group"] | {"parameters": 1.2e9, "tokens": tokens}
            best_loss = np.nanmin([float(row["loss"]) for row in rows if cells.items() <= row.items()])
            errors.append(abs(group.summary["target"]["loss"]["predicted"] / best_loss - 1))
    assert len(errors) == 16 and np.mean(errors) < 0.005


def test_repeats_are_discounted_as_published():
    assert discount_repeats(5, 10) == 5 and discount_repeats(5, math.inf) == 5
    assert discount_repeats(4, 1) == pytest.approx(3.73, abs=0.01)


def compute_mock_loss(config):
    """MT is 3% better than T, and MH equals MT. The best LR is 2."""
    parameters = flops.count_model_size(build_meta_model(config))
    loss = compute_chinchilla_loss(parameters, config.steps * config.tokens_per_step)
    return loss * (1.03 if config.arch == "T" else 1) * (1 + 0.02 * math.log2(config.lr / 2) ** 2)


@pytest.mark.slow
def test_search_finds_the_best_run_of_a_known_law():
    configs = [Config(recipe="fast", arch=arch, tokenizer="gpt2", seq_len=2048) for arch in ("T", "MT")]
    plan = tuning.Plan([sizing.list_runs(config, 1e19, set()) for config in configs], 0.25e19, [(1, math.inf)])
    plan = plan._replace(levels=tuning.plan_levels(plan))
    trained = []
    result = tuning.run_proxies(plan, lambda runs: trained.extend(runs) or list(map(compute_mock_loss, runs)))
    best = replace(result.runs[0], lr=result.search.predict_lr(result.runs[0]).value)
    grid = [replace(sizing.build_run(x, 1e19, set(), width), lr=2) for x in configs for width in range(256, 2049, 128)]
    assert best.arch == "MT" and compute_mock_loss(best) < 1.005 * min(map(compute_mock_loss, grid))
    assert result.predict_loss(plan, best).value == pytest.approx(compute_mock_loss(best), rel=0.01)
    assert flops.count_run_flops(best) == pytest.approx(1e19, rel=1e-3)
    assert result.search.count_spent_flops() == sum(map(flops.count_run_flops, trained)) <= 0.25e19


def test_epoch_limit_holds_for_each_source(tmp_path, capsys):
    (tmp_path / "small.txt").write_text(make_squares_text(3000))
    options = dict(dry_run=True, arch="T", data=f"builtin=0.7,{tmp_path / 'small.txt'}=0.3")
    tune(flops=1e12, **options)
    assert 1 < float(re.search(r"small.txt: (\S+) of", capsys.readouterr().out)[1]) <= 4
    with pytest.raises(UserError, match=r"too little text.*epochs of \S+small.txt"):
        tune(flops=1e14, **options)


def parse_command(command):
    return train.parser.parse_flags(shlex.split(command)[2:])


@pytest.mark.slow
def test_tune_spends_the_flops_reports_ties_and_resumes(tmp_path, monkeypatch, capsys):
    trained = []

    def write_mock_result(pool, config):
        trained.append(config)
        loss = compute_mock_loss(replace(config, arch="MT")) / 10
        return write_result(tmp_path / config.out, dict(status="done", train_loss=loss, val_loss=loss, epochs=0.1))

    monkeypatch.setattr(WorkerPool, "run_in_worker", write_mock_result)
    options = dict(flops=2e13, arch=["MT", "TM"], seq_len=32, out=tmp_path, workers=1)
    result = tune(**options)
    assert flops.count_run_flops(Config(**cli.get_given_settings(parse_command(result["command"])))) == pytest.approx(
        2e13 / 1.25, rel=0.01
    )
    assert result["cost"] <= 0.2501 and not result["runners_up"][0]["is_distinguishable"]
    assert "cannot be told apart" in capsys.readouterr().out and (tmp_path / "tune.png").exists()
    run_count = len(trained)
    assert tune(**options) == result and len(trained) == run_count


@pytest.mark.slow
def test_dry_run_needs_no_corpus_and_states_its_throughput(capsys):
    assert tune(dry_run=True, data="missing/", arch="MH", width=512, steps=9000) == {}
    assert tune(dry_run=True, data="fineweb-edu", gpu_hours=24, gpu="h100", arch="T", seq_len=4096) == {}
    output = capsys.readouterr().out
    assert f"FLOPs: {19.2 * 3600 * 989e12 * 0.35:.3g}" in output and "35% of its peak" in output
    assert "hours: 19.2, and 4.8 for the proxies" in output
    assert all(output.index(text) < output.index("proxy") for text in ("in lookup tables", "warmup: ", "epochs: "))


def test_hours_on_this_device_use_a_cached_measurement(monkeypatch):
    config = Config(recipe="fast", arch="T", seq_len=32, device="cpu", threads=1)
    rates = estimate_rates([config], 1e-3, None, 0.25, set())
    assert 1e8 < min(rates[0]) < 1e13
    monkeypatch.setattr(sizing, "measure_flop_rate", None)
    assert estimate_rates([config], 1e-3, None, 0.25, set()) == rates


def test_model_that_does_not_fit_one_device_is_timed_at_a_smaller_width(monkeypatch):
    monkeypatch.setattr(sizing, "get_device_memory", lambda device: 10**8)
    monkeypatch.setattr(sizing, "measure_flop_rate", lambda config: config.width)
    config = Config(arch="T", width=4096, depth=2, seq_len=32, device="cpu", threads=1)
    assert 128 <= sizing.get_flop_rate(config) <= 384  # 24 width² weights, of 16 bytes each, in 50 MB


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(flops=1e15, steps=5), "remove --steps"),
        (dict(flops=1e15, gpu_hours=1), "either --flops"),
        (dict(flops=math.nan), "--flops nan"),
        (dict(flops=1e15, arch=["T", "X"]), "unknown block letter"),
        (dict(flops=1e30), r"--flops 1e\+30: .* at most 1e\+25"),
        (dict(flops=1e11, arch="T"), r"--budget 0.25 is too small.*they need"),
        (dict(arch=["T", "MT"]), "need --flops"),
    ],
)
def test_invalid_budget_raises_user_error(options, message):
    with pytest.raises(UserError, match=message):
        tune(dry_run=True, **options)


def test_sp_prediction_follows_the_width_despite_noisy_proxies():
    def build_curve(best_lr):
        return {lr: 3 + 0.05 * math.log2(lr / best_lr) ** 2 for lr in (0.008, 0.016, 0.032, 0.064)}

    narrow, wider, target = (Config(scheme="sp", width=width, head_dim=16) for width in (48, 64, 256))
    search = lr_search.LRSearch(compute_val_losses=None)
    search.curves = {narrow: build_curve(0.022), wider: build_curve(0.032)}
    lr = search.predict_lr(target)
    assert 0.022 * 48 / 256 < lr.value < 1.1 * 0.032 * 64 / 256


@pytest.mark.slow
def test_tune_fine_tunes_every_proxy_from_the_parent(tmp_path):
    (tmp_path / "a.txt").write_text(make_squares_text(30000))
    parent = make_tiny_config(
        arch="T", depth=1, width=16, head_dim=8, steps=60, data=tmp_path / "a.txt", out=tmp_path / "parent"
    )
    parent_loss = train.train(parent, quiet=True)["val_loss"]
    settings = dict(steps=400, batch_size=64, val_tokens=2048, threads=1, workers=1)
    result = tune(init_from=parent.out, budget=0.16, out=tmp_path / "tune", **settings)
    flags = parse_command(result["command"])
    assert (flags.init_from, flags.lr, flags.steps) == (parent.out, result["lr"], 400)
    first_losses = [json.loads(x.read_text().splitlines()[0])["loss"] for x in tmp_path.glob("tune/runs/*/log.jsonl")]
    assert len(first_losses) >= 6 and max(first_losses) < 1.3 * parent_loss
    with pytest.raises(UserError, match="started from other weights"):
        tune(**vars(parent) | settings | {"steps": 800, "width": 128, "out": tmp_path / "tune"})
