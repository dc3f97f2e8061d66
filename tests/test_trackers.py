"""Tables exported by experiment trackers: unfinished runs, NaN losses, sampled settings and duplicate columns."""

import json
import math
import sys

import numpy as np
import optuna
import pytest
from conftest import ROOT

from analysis import verdict
from analysis.tables import format_csv
from analyze import analyse
from config import UserError
from sweeps.results import run_analysis

LRS = (0.001, 0.002, 0.004, 0.008, 0.016)


def compute_loss(width, lr, best_lr=0.004):
    return (3 if width == 64 else 2.5) * (1 + 0.03 * math.log2(lr / best_lr) ** 2)


def make_rows(**extra_columns):
    """A grid whose best LR is 0.004 at both widths. Rows 2 and 7 are the optima."""
    return [
        {"width": width, "lr": lr, "loss": compute_loss(width, lr)} | extra_columns for width in (64, 256) for lr in LRS
    ]


@pytest.fixture
def summarize_table(tmp_path):
    def summarize_rows(rows, **options):
        path = tmp_path / "runs.csv"
        path.write_text(rows if isinstance(rows, str) else format_csv(rows), encoding="utf-8")
        return [group.summary for group in analyse(path, intervals=False, **options)]

    return summarize_rows


def has_note(summary, text):
    return any(text in note for note in summary["notes"])


@pytest.mark.parametrize("index", [2, 7], ids=["proxy", "target"])
@pytest.mark.parametrize(
    "counter", ["trainer/global_step", "_step", "Epoch", "epochs", "steps", "num_updates", "tokens_seen", "n"]
)
def test_early_stopped_run_makes_the_verdict_inconclusive(summarize_table, counter, index):
    rows = make_rows(State="finished", **{counter: 200})
    rows[index] |= {counter: 170, "loss": 3.6}
    (summary,) = summarize_table(rows)
    assert summary["verdict"] == "inconclusive" and "did not finish" in summary["reason"]


def test_unfinished_proxy_run_away_from_the_target_optimum_does_not_hide_a_drift(summarize_table):
    rows = make_rows()
    for row in rows[5:]:
        row["loss"] = compute_loss(256, row["lr"], best_lr=0.002)
    rows[3]["loss"] = None
    assert summarize_table(rows)[0]["verdict"] == "drifts"


def test_early_stopped_run_with_an_exploded_loss_is_diverged(summarize_table):
    rows = make_rows(step=200)
    rows[7] |= {"step": 15, "loss": 412.0}
    assert "diverges at width 256" in summarize_table(rows)[0]["reason"]


def test_per_step_metric_and_ablated_setting_are_not_step_counters(summarize_table):
    rows = [row | {"grad_norm_step": 1 / row["lr"] + 0.5} for row in make_rows(ramp=500)]
    (summary,) = summarize_table([*rows, rows[7] | {"ramp": 100, "loss": 1.0}])
    assert summary["verdict"] == "transfers" and summary["best_losses"] == {"64": 3, "256": 2.5}
    assert not has_note(summary, "progress")


@pytest.mark.parametrize("extra_columns, expected", [({}, True), ({"state": "finished"}, False), ({"step": 9}, False)])
def test_completion_assumption_is_reported_without_state_and_step_columns(summarize_table, extra_columns, expected):
    assert has_note(summarize_table(make_rows(**extra_columns))[0], "assumed to have finished") == expected


def test_optuna_nan_trial_is_reported_as_possibly_diverged(summarize_table):
    def compute_objective(trial):
        width = trial.suggest_categorical("d_model", [64, 256])
        lr = trial.suggest_categorical("learning_rate", LRS)
        return math.nan if width == 256 and lr >= 0.004 else compute_loss(width, lr)

    sampler = optuna.samplers.GridSampler({"d_model": [64, 256], "learning_rate": LRS}, seed=0)
    study = optuna.create_study(sampler=sampler)
    study.optimize(compute_objective)
    (summary,) = summarize_table(study.trials_dataframe().to_csv())
    assert summary["verdict"] == "inconclusive" and has_note(summary, "may have diverged")
    assert summary["divergence_rate"] == 0  # a failed trial is unfinished, and its loss is unknown


@pytest.mark.parametrize("has_lr_grid", [False, True])
def test_optuna_sampled_settings_do_not_split_groups(summarize_table, has_lr_grid):
    def compute_objective(trial):
        width = trial.suggest_categorical("width", [64, 256])
        lr = trial.suggest_categorical("lr", LRS) if has_lr_grid else trial.suggest_float("lr", 4e-4, 0.04, log=True)
        trial.suggest_categorical("batch_size", [32, 64])
        trial.suggest_float("weight_decay", 0, 0.1)
        return compute_loss(width, lr) + 2e-5 * trial.suggest_int("warmup_steps", 0, 300)

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    study.optimize(compute_objective, n_trials=160)
    summaries = summarize_table(study.trials_dataframe().to_csv())
    assert sorted(summary["group"]["batch_size"] for summary in summaries) == ["32", "64"]
    for summary in summaries:
        assert summary["verdict"] == "transfers" and summary["optima"]["256"] == pytest.approx(0.004, rel=0.03)


@pytest.mark.parametrize("iteration, expected", [(10, "drifts"), (3, "inconclusive")])
def test_ray_trial_with_an_empty_loss_is_diverged_only_at_full_length(summarize_table, iteration, expected):
    rows = make_rows(training_iteration=10)
    rows[7] |= {"loss": None, "training_iteration": iteration}
    (summary,) = summarize_table(format_csv(rows).replace("width,lr", "config/width,config/lr"))
    assert summary["verdict"] == expected


@pytest.mark.parametrize("convert_case", [str, str.upper])
def test_mlflow_export_is_read_without_flags(summarize_table, convert_case):
    """The fixture is mlflow.search_runs().to_csv() from MLflow 3.19, with one NaN, one failed and one killed run."""
    (summary,) = summarize_table(convert_case((ROOT / "tests" / "tables" / "mlflow_runs.csv").read_text()))
    assert summary["optima"] == {"64": 0.008, "256": 0.002}
    assert summary["gap_percent"] == pytest.approx(100 * (2.9 - 2.6) / 2.6)
    assert summary["divergence_rate"] == 0.1


def test_columns_with_the_same_normalized_name_are_read(summarize_table):
    rows = []
    for index, row in enumerate(make_rows()):
        loss = row.pop("loss")
        rows.append(row | {"Name": f"run-{index}", "name": "gpt", "train_loss": loss + 1, "train/loss": loss})
    assert summarize_table(rows)[0]["best_losses"] == {"64": 3, "256": 2.5}
    assert summarize_table(rows, loss="train_loss")[0]["best_losses"] == {"64": 4, "256": 3.5}


def test_complementary_columns_are_merged_and_identical_headings_are_rejected(summarize_table):
    rows = make_rows(Loss=None)
    rows[7] |= {"loss": None, "Loss": 2.5}
    assert summarize_table(rows)[0]["verdict"] == "transfers"
    with pytest.raises(UserError, match="two columns named loss"):
        summarize_table(format_csv(make_rows(Loss=7)).replace("Loss", "loss"))


def test_equivalent_spellings_and_a_totals_row_do_not_change_the_result(summarize_table):
    rows = [{"name": "run"} | row for row in make_rows(model="café", weight_decay="0.1")]
    rows[7] |= {"model": "Cafe\u0301", "weight_decay": "1e-1"}
    footer = dict.fromkeys(rows[0]) | {"name": "Total", "width": 1600, "lr": 0.062, "loss": 19.5}
    (summary,) = summarize_table([*rows, footer])
    assert summary["optima"] == {"64": 0.004, "256": 0.004}


def make_random_search(row_count):
    rng = np.random.default_rng(0)
    rows = []
    for width, lr in zip(rng.choice([64, 256], row_count), 0.004 * 2 ** rng.uniform(-2, 2, row_count), strict=True):
        loss = compute_loss(width, lr) + 0.01 * rng.normal()
        rows.append({"params_width": width, "params_lr": lr, "params_warmup": rng.integers(500), "value": loss})
    return rows


def test_random_search_call_count_is_linear_in_the_row_count(summarize_table):
    def count_calls(rows):
        call_count = 0

        def record_event(frame, event, argument):
            nonlocal call_count
            call_count += 1

        sys.setprofile(record_event)
        try:
            summarize_table(rows, target={"width": 1024})
        finally:
            sys.setprofile(None)
        return call_count

    assert count_calls(make_random_search(2000)) < 4.4 * count_calls(make_random_search(500))


def test_additive_fit_matches_dense_least_squares():
    rng = np.random.default_rng(0)
    points = [(lr, seed, rng.normal()) for lr in range(3) for seed in range(6) if rng.random() < 0.7]
    design = np.array([[*np.eye(3)[lr], *np.eye(6)[seed]] for lr, seed, _ in points])
    values = np.array([value for _, _, value in points])
    residuals = values - design @ np.linalg.pinv(design) @ values
    expected = (residuals @ residuals, len(points) - np.linalg.matrix_rank(design))
    assert verdict.fit_additive_effects(points) == pytest.approx(expected)


def test_unpaired_repeats_are_averaged_without_seed_offsets(summarize_table):
    rows = make_rows()
    rows.append(rows[2] | {"loss": 3.1})
    (summary,) = summarize_table(format_csv(rows).replace("width,lr", "params_width,params_lr"))
    assert summary["best_losses"]["64"] == pytest.approx(3.05)
    assert summary["noise_percent"] == pytest.approx(100 * math.sqrt((2 * (0.05 / 3.05) ** 2 + 0.005**2) / 2))


def test_version_column_splits_groups_only_in_foreign_tables(summarize_table):
    native_rows = [row | {"val_loss": row["loss"]} for row in make_rows(status="done", epochs=0.1, run="name")]
    rows = [row | {"seed": seed, "version": f"v0.{seed}"} for seed in (2, 3) for row in native_rows]
    (summary,) = summarize_table(rows)
    assert has_note(summary, "several nanohybrid versions: v0.2, v0.3")
    assert not has_note(summarize_table(rows[:10])[0], "versions")
    assert len(summarize_table(make_rows(version="v1") + make_rows(version="v2"))) == 2


def test_report_has_escaped_corpus_warnings_and_the_python_version(tmp_path, monkeypatch):
    corpus = {"spelt": "builtin", "warnings": ["skipped <b>*a*.txt\n# heading"], "python": "3.15"}
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 2, "texts": [corpus]}))
    result = {"status": "done", "train_loss": 2.0, "val_loss": 2.0, "epochs": 0.1}
    config = {"arch": "MH", "dtype": "float32", "width": 64, "lr": 1.0}
    (tmp_path / "ended.json").write_text(json.dumps({"name": {"config": config, "result": result}}))
    monkeypatch.setattr("analysis.plots.plot_transfer_figures", lambda *arguments: [])
    run_analysis(tmp_path)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert r"skipped \<b\>\*a\*.txt \# heading" in report and "standard library of Python 3.15" in report
