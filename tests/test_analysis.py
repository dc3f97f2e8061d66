"""Verdicts against the published tables, and the fit against curves generated from the law."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT, get_shared_path, run_script
from hypothesis import given
from hypothesis import strategies as st

from analysis import transfer_law
from analysis import verdict as verdicts
from analysis.compare import Group, compute_differences_from_best
from analysis.curves import Run, compute_mean_curves, interpolate_optimum
from analysis.tables import format_csv
from analyze import analyse
from config import UserError
from sweeps.results import run_analysis

INF = math.inf


def write_csv(path, rows):
    path.write_text(format_csv(rows))


def get_summaries(path, **options):
    return [group.summary for group in analyse(path, intervals=False, **options)]


def test_verdicts_match_the_hybrid_study():
    result = json.loads(run_script("analyze.py", get_shared_path("sweeps/seo_hybrid_tables.csv"), "--json"))

    def find_summary(**settings):
        (match,) = (summary for summary in result if settings.items() <= summary["group"].items())
        return match

    for arch in "MHMH", "HHHH":
        fine_grid = find_summary(table="19", arch=arch)
        assert (fine_grid["optima"], fine_grid["gap_percent"], fine_grid["verdict"]) == (
            {"256": 1.5, "512": 1.5, "1024": 1.5},
            0,
            "transfers",
        )
        sgd = find_summary(table="33", arch=arch, optimizer="sgd")
        assert (sgd["on_edge"], sgd["gap_percent"], sgd["verdict"]) == ([256, 1024], None, "inconclusive")
    drifting = find_summary(table="21"), find_summary(table="22", arch="MHMH"), find_summary(table="22", arch="MTMT")
    assert [(round(summary["gap_percent"], 2), summary["verdict"]) for summary in drifting] == [
        (5.48, "drifts"),
        (13.24, "drifts"),
        (11.71, "drifts"),
    ]
    assert find_summary(table="33", arch="HHHH", optimizer="adamw")["largest_stable_lr"] == {"256": 3, "1024": 100}


def test_axis_and_between_options_select_the_sizes():
    result = get_summaries(get_shared_path("sweeps/seo_hybrid_tables.csv"), axis="depth")
    (by_depth,) = (
        summary
        for summary in result
        if {"table": "13", "arch": "MHMH", "width": "512"}.items() <= summary["group"].items()
    )
    assert by_depth["optima"] == {"8": 3, "16": 1, "32": 1} and by_depth["gap_percent"] == pytest.approx(
        100 * (4.305 - 4.205) / 4.205
    )
    path = get_shared_path("sweeps/microsoft_mup_mlp_cifar10_sgd.csv")
    assert {summary["group"]["scheme"]: summary["on_edge"] for summary in get_summaries(path)} == {
        "mup": [],
        "sp": [8192],
    }
    assert list(get_summaries(path, between=["512", "2048"])[0]["optima"]) == ["512", "1024", "2048"]


CLEAN_CSV = "scheme,width,lr,loss\n" + "".join(
    f"sp,{width},{lr},{loss}\n"
    for width, losses in ((256, "4.5 4.25 4.125 4.75"), (1024, "4.1 4.0 4.2 nan"))
    for lr, loss in zip((0.001, 0.003, 0.01, 0.03), losses.split(), strict=True)
)
SPREADSHEET_VARIANTS = {
    "semicolons and decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ",").replace("1024", "1.024"),
    "quoted decimal commas": "\n".join(
        ",".join(f'"{cell.replace(".", ",")}"' for cell in line.split(",")) for line in CLEAN_CSV.split()
    ),
    "tabs, BOM and CRLF": "\ufeff" + CLEAN_CSV.replace(",", "\t").replace("\n", "\r\n"),
    "letter case and other names": CLEAN_CSV.replace(
        "scheme,width,lr,loss", " Scheme, WIDTH ,Learning Rate,Loss"
    ).replace("nan", "DIV"),
    "title and empty rows": "My sweep,,,\n\n" + CLEAN_CSV.replace("sp,1024,0.001", ",,,\nsp,1024,1E-03") + "\n,,,\n",
    "thousands and inf": CLEAN_CSV.replace("1024", '"1,024"').replace("nan", "inf"),
    "decimal commas in one column": CLEAN_CSV.replace(",", ";").replace(";0.", ";0,"),
    "a loss above 20": CLEAN_CSV.replace("nan", "310.5"),
    "extra columns": "\n".join(
        f"{i or ''},{line},{'note' if i == 0 else 'odd' * (i == 3)},{line.split(',')[1].replace('width', 'params')}0"
        for i, line in enumerate(CLEAN_CSV.split())
    ),
}


@pytest.mark.parametrize("variant", SPREADSHEET_VARIANTS)
def test_spreadsheet_variants_give_the_same_result(tmp_path, variant):
    (tmp_path / "a.csv").write_bytes(SPREADSHEET_VARIANTS[variant].encode())
    (result,) = get_summaries(tmp_path / "a.csv")
    assert (result["optima"], result["gap_percent"], result["divergence_rate"]) == (
        {"256": 0.01, "1024": 0.003},
        pytest.approx(5),
        1 / 8,
    )


@pytest.mark.parametrize(
    "text, message",
    [
        (CLEAN_CSV.replace("nan", "oops"), "line 9: loss is 'oops'.*write div"),
        (CLEAN_CSV.replace("scheme,", "learning_rate,"), "both lr and learning_rate"),
        (CLEAN_CSV.replace("scheme,", "state,"), "known to have finished .sp."),
        (CLEAN_CSV.replace("0.03,4.75", "0,4.75"), "line 5: lr is '0'"),
        (CLEAN_CSV.replace("4.75", "4,75"), "line 5: more cells"),
        (CLEAN_CSV + "sp,256,0.01,4.3", "lines 4 and 10 have the same size, LR and seed"),
        (CLEAN_CSV.replace("4.75", '"4,750"'), "line 5: loss is '4,750'"),
        (CLEAN_CSV.replace("width", "size"), "no header with the columns"),
        ("width,lr,loss\n", "no runs"),
    ],
)
def test_ambiguous_table_raises_user_error(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        analyse(tmp_path / "a.csv")


def test_unknown_setting_splits_groups(tmp_path):
    other = CLEAN_CSV.replace("sp,", "new,").replace(",0.0", ",1.0").split("\n", 1)[1]
    (tmp_path / "a.csv").write_text(CLEAN_CSV.replace("scheme", "variant") + other)
    assert [summary["group"] for summary in get_summaries(tmp_path / "a.csv")] == [
        {"variant": "sp"},
        {"variant": "new"},
    ]


def test_step_count_of_a_diverged_seed_does_not_split_groups(tmp_path):
    rows = [f"{n},{lr},{seed},{3 + abs(lr - 2)},1000" for n in (1, 2) for lr in (1, 2, 3) for seed in (1, 2)]
    (tmp_path / "a.csv").write_text(
        "\n".join(["width,lr,seed,loss,steps", *rows]).replace("2,2,2,3,1000", "2,2,2,nan,41")
    )
    (result,) = get_summaries(tmp_path / "a.csv")
    assert result["verdict"] == "drifts" and result["divergence_rate"] == 1 / 12


def test_results_csv_outside_a_sweep_is_not_overwritten(tmp_path):
    (tmp_path / "results.csv").write_text(CLEAN_CSV)
    (tmp_path / "runs" / "a").mkdir(parents=True)
    for name in "config.json", "result.json":
        (tmp_path / "runs" / "a" / name).write_text("{}")
    run_analysis(tmp_path, as_json=True)
    assert (tmp_path / "results.csv").read_text() == CLEAN_CSV


def make_runs(proxy, target, seed=""):
    return [Run(size, 3.0**i, x, seed) for size, losses in ((1, proxy), (2, target)) for i, x in enumerate(losses) if x]


@pytest.mark.parametrize(
    "proxy, target, gap, verdict, reason",
    [
        ([3, 2, 3], [3, 2, 3], 0, "transfers", "also the best"),
        ([4, 3, 2, 3], [3, 2, 2, 2.001], 0, "transfers", "also the best"),
        ([3, 2, 1], [3, 2, 1], None, "inconclusive", "edge"),
        ([3, 2, 3], [3, 2, 2], None, "inconclusive", "edge"),
        ([3, 2, 3], [3, None, 2, 3], None, "inconclusive", "never run"),
        ([3, 2, 3], [INF] * 3, None, "inconclusive", "every LR diverged"),
        ([4, 3, 2, 3], [3, 2, INF, INF], INF, "drifts", "diverges"),
        ([3, 2, 3], [2, 3, 4], 50, "drifts", "costs 50"),
        ([2.3, 2.2, 2.1, 2, 2.1], [2.1, 2, 2.001, 2.002, 2.1], pytest.approx(0.1), "drifts", "optimum moves"),
        ([3, 2.0001, 2, 2.0001, 3], [2.0001, 2.0001, 2, 2.0001, 2.0001], 0, "inconclusive", "within 0.2%"),
        ([3, 2, 3], [], None, "inconclusive", "only one"),
    ],
)
def test_each_verdict_rule(proxy, target, gap, verdict, reason):
    result = verdicts.summarize_runs(make_runs(proxy, target), "width")
    assert (result["gap_percent"], result["verdict"]) == (gap, verdict) and reason in result["reason"]


def test_mean_over_seeds_includes_diverged_seeds():
    result = verdicts.summarize_runs(
        make_runs([4, 3, 1, 4], [4, 3, 3.5], "a") + make_runs([4, 3.2, INF, 4], [4, 3, 3.5], "b"), "width"
    )
    assert (result["optima"]["1"], result["best_losses"]["1"], result["seed_spread"]["1"]) == pytest.approx(
        (3, 3.1, 0.1 * 2**0.5)
    )
    noisy = make_runs([4, 3, 3.5, 4], [4, 3.3, 3, 4], "a") + make_runs([4, 3, 3.5, 4], [4, 2.9, 3, 4], "b")
    assert verdicts.decide_verdict(noisy, "width")[0] == "inconclusive"


@given(st.floats(-1.4, 1.4), st.floats(0.01, 1))
def test_interpolated_optimum_is_the_parabola_vertex(center, curvature):
    curve = {lr: 2 + curvature * (math.log(lr) - center) ** 2 for lr in (0.01, 0.1, 0.3, 1, 3, 10, 100)}
    assert interpolate_optimum(curve) == pytest.approx(math.exp(center))


def make_law_curves(alpha=0.5, beta=0.7, gamma=0.1, B=2.0, limit=3.0, noise=0.0, seed=0):
    rng = np.random.default_rng(seed)

    def compute_loss(n, nu):
        return limit + n**-alpha + 0.02 * n**gamma * (nu + 1 - B * n**-beta) ** 2 + noise * rng.normal()

    return {128 * n: {2.0**nu: compute_loss(n, nu) for nu in np.arange(-4, 4.1, 0.5)} for n in (1, 2, 4, 8, 16)}


def fit_and_summarize(curves, intervals=False, others=()):
    fit = transfer_law.fit_law(curves, intervals)
    return transfer_law.summarize_fit(fit, transfer_law.find_lowest_limit([fit, *others]), 8192)


@given(st.floats(0.2, 1.5), st.floats(0.1, 1.8), st.floats(-0.4, 0.5), st.sampled_from([-1.5, 2.0]))
def test_fit_recovers_known_exponents(alpha, beta, gamma, B):
    result, notes = fit_and_summarize(make_law_curves(alpha, beta, gamma, B))
    expected = {"alpha": alpha, "beta": beta, "gamma": gamma, "kappa": alpha - 2 * beta + gamma, "L_inf": 3, "E": 0}
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-3) and not notes
    assert result["predicted_lr"] == pytest.approx(2 ** (B * 64**-beta - 1), rel=1e-3)


@pytest.mark.slow
def test_bootstrap_intervals_have_nominal_coverage(monkeypatch):
    monkeypatch.setattr(transfer_law, "BOOTSTRAP_SAMPLE_COUNT", 100)
    expected = {"alpha": 0.5, "beta": 0.7, "gamma": 0.1, "kappa": -0.8, "L_inf": 3}
    trials = [fit_and_summarize(make_law_curves(noise=0.01, seed=seed), intervals=True)[0] for seed in range(60)]
    for name, value in expected.items():
        intervals = [trial["intervals"][name] for trial in trials]
        assert 0.78 <= np.mean([low <= value <= high for low, high in intervals]) <= 0.97, name
    assert np.mean([trial["E"] for trial in trials]) == pytest.approx(0.01**2, rel=0.2)


@pytest.mark.parametrize("noise", [0, 0.001, 0.02])
def test_constant_optimum_leaves_beta_unidentified(noise):
    for seed in range(20):
        result, notes = fit_and_summarize(make_law_curves(B=0, noise=noise, seed=seed))
        assert result["beta"] is None and result["kappa"] is None and "β is not identified" in notes[0]
        assert result["alpha"] == pytest.approx(0.5, abs=0.15)


def test_r_is_relative_to_the_lowest_limit_and_fit_requires_four_widths():
    assert fit_and_summarize(
        make_law_curves(limit=3.25), others=[transfer_law.fit_law(make_law_curves(alpha=0.8), False)]
    )[0]["R"] == pytest.approx(0.25, abs=1e-4)
    result, notes = fit_and_summarize(dict(list(make_law_curves().items())[:3]))
    assert result["E"] is None and "needs 4" in notes[0]


def test_report_has_figures_and_escapes_user_text(tmp_path):
    names = "=a|<b>$x^$", "plain"
    write_csv(
        tmp_path / "a.csv",
        [
            {"scheme": scheme, "width": n, "lr": lr, "loss": x}
            for scheme in names
            for n, curve in make_law_curves().items()
            for lr, x in curve.items()
        ],
    )
    assert "\n'=a" in (tmp_path / "a.csv").read_text()
    run_analysis(tmp_path / "a.csv", tmp_path / "out", intervals=False)
    assert r"a\|\<b\>\$x" in (tmp_path / "out" / "report.md").read_text(encoding="utf-8")
    assert {path.stem for path in (tmp_path / "out").glob("*.png")} == {"transfer", "fit", "optima", "grid"}


def test_native_sweep_uses_validation_loss_and_excludes_failed_runs(tmp_path):
    losses = {0.3: (3, 4.5), 1: (2, 4), 3: (1, 4.5), 10: (1.5, 5)}
    rows = [
        {"width": n, "lr": lr, "loss": a, "val_loss": b, "status": "done", "epochs": 7, "run": "x"}
        for n in (1, 2)
        for lr, (a, b) in losses.items()
    ]
    write_csv(
        tmp_path / "a.csv",
        [*rows, rows[0] | {"lr": 30, "loss": None, "val_loss": None, "status": "failed", "epochs": None}],
    )
    (default,), (on_training,) = get_summaries(tmp_path / "a.csv"), get_summaries(tmp_path / "a.csv", loss="loss")
    assert (
        default["optima"]["2"],
        on_training["optima"]["2"],
        on_training["recommended_lr"],
        default["divergence_rate"],
    ) == (1, 3, 1, 0)


def test_schemes_are_compared_on_paired_seeds_and_only_within_an_architecture(tmp_path, capsys):
    tuned_losses = {("MM", "a"): (2, 3, 4), ("MM", "b"): (2.1, 3.2, 4.3), ("TT", "a"): (1, 1, 1)}
    rows = [
        {"arch": arch, "scheme": scheme, "depth": depth, "width": 8, "seed": seed, "lr": 10**nu, "loss": x + nu**2}
        for (arch, scheme), losses in tuned_losses.items()
        for seed, x in enumerate(losses)
        for depth in (2, 4)
        for nu in (-1, 0, 1)
    ]
    write_csv(tmp_path / "a.csv", rows)
    best, worse, other_arch = (group.summary for group in run_analysis(tmp_path / "a.csv"))
    assert (best["axis"], best["behind"]["loss"], other_arch["behind"]) == ("depth", 0, None)
    assert worse["behind"] == pytest.approx({"loss": 0.2, "error": 0.1 / 3**0.5})
    assert "MM, b 1 1 1 0.00 transfers 3.200 0.200 ± 0.058" in " ".join(capsys.readouterr().out.split())


def test_analysis_imports_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, analyze, analysis.plots, sweeps.results; sys.exit('torch' in sys.modules)"],
        cwd=ROOT,
        check=True,
    )


def simulate_runs(rng, expected, width_count, noise):
    """One seed, five LRs a factor of 3 apart. The next LR costs 5%, which is also what the drift costs."""
    return [
        Run(
            2**index,
            3.0**i,
            3
            * (1 + (expected != "noise") * 0.05 * (i + (expected == "drift") * index / (width_count - 1)) ** 2)
            * (1 + noise * rng.normal()),
        )
        for index in range(width_count)
        for i in range(-2, 3)
    ]


@pytest.mark.parametrize("width_count", [2, 4])
@pytest.mark.parametrize("noise", [0.01, 0.015])
def test_verdict_error_rates_with_one_noisy_seed(width_count, noise):
    rng = np.random.default_rng(0)
    labels = {
        expected: [
            verdicts.decide_verdict(simulate_runs(rng, expected, width_count, noise), "width").label for _ in range(200)
        ]
        for expected in ("transfer", "drift", "noise")
    }
    assert labels["transfer"].count("transfers") >= 0.97 * 200 and labels["transfer"].count("drifts") <= 20
    assert labels["drift"].count("drifts") >= 0.87 * 200 and labels["drift"].count("transfers") <= 20
    assert labels["noise"].count("inconclusive") >= 0.91 * 200  # the rates in docs/transfer.md


def test_offset_of_an_extra_seed_does_not_move_the_optimum():
    runs = make_runs([3.2, 3.0, 3.05, 3.3], [], "a") + [Run(1, 9.0, 2.85, "b"), Run(1, 27.0, 3.1, "b")]
    assert list(compute_mean_curves(runs)[1].values()) == pytest.approx([3.1, 2.9, 2.95, 3.2])


def make_parabola(optimum, min_loss=3.0, lrs=(0.001, 0.002, 0.004, 0.008, 0.016)):
    return {lr: round(min_loss * (1 + 0.03 * math.log2(lr / optimum) ** 2), 4) for lr in lrs}


def format_lines(template, sizes):
    return [template.format(size=size, lr=lr, loss=loss) for size, curve in sizes.items() for lr, loss in curve.items()]


TRANSFER_CURVES, DRIFT_CURVES = (
    {64: make_parabola(0.004), 256: make_parabola(0.004, 2.5)},
    {64: make_parabola(0.008), 256: make_parabola(0.002, 2.5)},
)
SUFFIXED_SIZE_CURVES = {"1.5B": DRIFT_CURVES[256], "70M": DRIFT_CURVES[64], "400m": make_parabola(0.004)}
RAY_HEADER = "loss,training_iteration,done,trial_id,time_total_s,config/width,config/train_loop_config/lr,lr"
FOREIGN_TABLES = {
    "units": (
        ["size,lr,loss", *format_lines("{size},{lr},{loss}", SUFFIXED_SIZE_CURVES)],
        {"axis": "size"},
        "drifts",
        "70M, costs 12.00% at size 1.5B",
    ),
    "named sizes": (
        ["size,lr,loss", *format_lines("{size},{lr},{loss}", {"large": DRIFT_CURVES[256], "small": DRIFT_CURVES[64]})],
        {"axis": "size"},
        "drifts",
        "at size large",
    ),
    "rounded": (
        [
            "width,lr,loss",
            *format_lines("{size},{lr}003,{loss}", {64: DRIFT_CURVES[64]}),
            *format_lines("{size},{lr},{loss}", {256: DRIFT_CURVES[256]}),
        ],
        {},
        "drifts",
        "12.00%",
    ),
    "hash in a name": (
        ["name,width,lr,loss", "# a comment", *format_lines("#{loss} again,{size},{lr},{loss}", DRIFT_CURVES)],
        {},
        "drifts",
        "12.00%",
    ),
    "commented out": (
        ["width,lr,loss", "#256,0.005,1.0", *format_lines("{size},{lr},{loss}", TRANSFER_CURVES)],
        {},
        "transfers",
        "also the best",
    ),
    "perplexity": (
        [
            "width,lr,val/ppl",
            *format_lines(
                "{size},{lr},{loss}", {n: {lr: math.exp(x) for lr, x in c.items()} for n, c in DRIFT_CURVES.items()}
            ),
        ],
        {"loss": "val/ppl"},
        "drifts",
        "12.00%",
    ),
    "W&B": (
        [
            '"Name","State","Runtime","d_model","learning_rate","train/loss"',
            '"x","crashed","3","256","0.004","9.1"',
            '"y","failed","1","","",""',
            *format_lines('"run-{loss}","finished","60","{size}","{lr}","{loss}"', TRANSFER_CURVES),
        ],
        {},
        "transfers",
        "also the best",
    ),
    "an unknown state": (
        [
            "status,width,lr,loss",
            *(
                line.replace("done,256,0.004", "evicted,256,0.004")
                for line in format_lines("done,{size},{lr},{loss}", TRANSFER_CURVES)
            ),
        ],
        {},
        "inconclusive",
        "did not finish",
    ),
    "a failed neighbour": (
        [
            "width,lr,loss",
            *(
                line.split("0.002,")[0] + "0.002," if "256,0.002" in line else line
                for line in format_lines("{size},{lr},{loss}", TRANSFER_CURVES)
            ),
        ],
        {},
        "inconclusive",
        "next to LR 0.002",
    ),
    "a coarse grid": (
        [
            "width,lr,loss",
            *format_lines(
                "{size},{lr},{loss}",
                {n: make_parabola(best, lrs=(0.0004, 0.004, 0.04)) for n, best in ((64, 0.01), (256, 0.002))},
            ),
        ],
        {},
        "inconclusive",
        "10× from the next",
    ),
    "Optuna": (
        [
            ",number,value,datetime_start,duration,params_lr,params_width,state",
            "0,0,1.0,t,d,0.016,256,PRUNED",
            "1,1,2.5,t,d,0.004,256,COMPLETE",
            *format_lines("2,2,{loss},t{loss},0 days,{lr},{size},COMPLETE", TRANSFER_CURVES),
        ],
        {},
        "transfers",
        "also the best",
    ),
    "stopped early": (
        [
            "State,width,lr,loss,_step",
            *(
                f"{line},{99 if '256,0.004' in line else 999}"
                for line in format_lines("finished,{size},{lr},{loss}", TRANSFER_CURVES)
            ),
        ],
        {},
        "inconclusive",
        "did not finish",
    ),
    "a logged LR": (
        ["d_model,max_lr,lr,loss", *format_lines('"1,{size:03}",{lr},{lr}e-1,{loss}', DRIFT_CURVES)],
        {"axis": "d_model", "lr": "max_lr"},
        "drifts",
        "at d_model 1256",
    ),
    "a random search": (
        [
            "depth,lr,loss",
            *format_lines(
                "{size},{lr},{loss}",
                {
                    n: make_parabola(best, lrs=np.geomspace(5e-4 + n / 1e5, 0.03, 20))
                    for n, best in ((2, 0.008), (8, 0.002))
                },
            ),
        ],
        {},
        "drifts",
        "at depth 8",
    ),
    "a score": (
        [
            "width,lr,loss",
            *format_lines(
                "{size},{lr},{loss}", {n: {lr: 5 - x for lr, x in c.items()} for n, c in TRANSFER_CURVES.items()}
            ),
        ],
        {},
        "inconclusive",
        "score",
    ),
    "Ray Tune": (
        [
            RAY_HEADER,
            "1.0,2,True,z,1,256,0.032,0.03",
            *format_lines("{loss},10,False,t{loss},5.1,{size},{lr},0", TRANSFER_CURVES),
        ],
        {},
        "transfers",
        "also the best",
    ),
}


@pytest.mark.parametrize("case", FOREIGN_TABLES)
def test_foreign_tables_give_the_expected_verdict(tmp_path, case):
    table, options, expected_verdict, reason = FOREIGN_TABLES[case]
    (tmp_path / "a.csv").write_text("\n".join(table))
    (result,) = get_summaries(tmp_path / "a.csv", **options)
    assert (result["verdict"], result["divergence_rate"]) == (expected_verdict, 0) and reason in result["reason"]


def test_derived_column_does_not_split_groups(tmp_path):
    rows = [
        {"tokens": tokens, "iters": tokens // batch, "bs": batch, "lr": lr, "loss": loss}
        for tokens in (1024, 2048)
        for batch in (4, 8)
        for lr, loss in make_parabola(0.004).items()
    ]
    write_csv(tmp_path / "a.csv", rows)
    result = get_summaries(tmp_path / "a.csv", axis="tokens")
    assert [(summary["group"], summary["verdict"]) for summary in result] == [
        ({"bs": "4"}, "transfers"),
        ({"bs": "8"}, "transfers"),
    ]


def test_public_sweeps_are_read_unmodified():
    marin = get_summaries(get_shared_path("sweeps/marin_optimizers.csv"), axis="size")
    (adamw,) = (summary for summary in marin if summary["group"] == {"optimizer": "adamw", "chinchilla": "1"})
    assert (
        adamw["optima"] == {"130m": 0.008, "300m": 0.008, "520m": 0.004, "1.2b": 0.002} and adamw["verdict"] == "drifts"
    )
    schaipp = get_summaries(get_shared_path("sweeps/schaipp_runs.csv"), axis="steps")
    (linear,) = (
        summary
        for summary in schaipp
        if {"family": "ann124-0.2", "decay_type": "linear"}.items() <= summary["group"].items()
    )
    assert linear["optima"] == {"15000": 0.001, "25000": 0.001, "35000": 0.001, "50000": 0.001}


def test_predicted_lr_is_consistent_with_the_optima():
    summaries = get_summaries(ROOT / "results" / "widths", loss="loss")
    predictions = [x["fit"]["predicted_lr"] for x in summaries if set(x["optima"].values()) == {1}]
    predictions = [lr for lr in predictions if lr is not None]
    assert predictions and all(0.3 < lr < 4 for lr in predictions)


def test_report_is_self_contained_and_never_overwrites_a_foreign_file(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN_CSV)
    for _ in range(2):
        run_analysis(tmp_path / "a.csv", tmp_path)
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "8 runs: width 256, 1024; 4 LRs from 0.001 to 0.03" in text
    assert text.count("![") == text.count(".png)\n\n*") == 3
    (tmp_path / "report.md").write_text("user content")
    with pytest.raises(UserError, match="not written by analyze.py"):
        run_analysis(tmp_path / "a.csv", tmp_path)
    assert (tmp_path / "report.md").read_text() == "user content"


def test_models_are_compared_each_at_its_own_best_lr(tmp_path, capsys):
    tuned_losses = {"MH": (0.002, (3.0, 3.2, 3.4)), "DT": (0.008, (2.9, 3.0, 3.1))}
    rows = [
        {"arch": arch, "width": 8, "seed": seed, "lr": lr, "loss": loss, "parameters": 5000, "flops": 2e9}
        for arch, (best, min_losses) in tuned_losses.items()
        for seed, min_loss in enumerate(min_losses)
        for lr, loss in make_parabola(best, min_loss).items()
    ]
    write_csv(tmp_path / "a.csv", rows)
    worse, _ = run_analysis(tmp_path / "a.csv", tmp_path)
    assert worse.summary["behind_best_model"]["8"] == pytest.approx({"loss": 0.2, "error": 0.1 / 3**0.5})
    assert "8 MH 5e+03 2e+09 0.002 3.2000 0.200 ± 0.058" in " ".join(capsys.readouterr().out.split())
    assert (tmp_path / "compute.png").exists()


def test_models_with_unequal_seeds_share_one_reference():
    groups = []
    for losses in [1.0], [1.1, 1.3], [1.2, 1.4]:
        runs = [Run(64, 1.0, loss, str(seed)) for seed, loss in enumerate(losses)]
        groups.append(Group({}, runs, compute_mean_curves(runs), None, []))
    assert [x["loss"] for x in compute_differences_from_best(groups, 64)] == pytest.approx([0, 0.1, 0.2])


@pytest.mark.parametrize("difference, expected", [(0.005, ["tie", "tie"]), (0.1, ["best", "worse"])])
def test_verdict_at_equal_compute_allows_for_noise(tmp_path, difference, expected):
    lines = ["arch,width,lr,loss,flops,tokens"]
    lines += [f"{arch},64,1,{loss},1e12,1e6" for arch, loss in (("MT", 2), ("ME", 2 + difference))]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    assert [x["at_equal_flops"]["verdict"] for x in get_summaries(tmp_path / "a.csv")] == expected
