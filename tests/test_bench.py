"""The benchmarks compare equal work, and `make gpu-check` reports every check. No test here asserts a duration."""

import shlex

import psutil
import pytest
import torch
from conftest import relative_error, run_script

import bench
from benchmarks import gpu_check, peers, time_candidates
from benchmarks.gpu_check import Check
from ops import causal_conv1d, selective_scan


def test_peers_compute_the_same_function():
    torch.manual_seed(0)
    u, dt, z = torch.randn(3, 2, 20, 8)
    B, C = torch.randn(2, 2, 20, 4)
    D, bias = torch.randn(2, 8)
    inputs = u, dt, -torch.rand(8, 4), B, C, D, z, bias
    for peer in peers.mambapy_scan, peers.loop_scan:
        assert relative_error(selective_scan(*inputs), peer(*inputs).double()) < 1e-5
    inputs = u, torch.randn(8, 4), bias
    assert relative_error(causal_conv1d(*inputs), peers.torch_conv(*inputs).double()) < 1e-5


@pytest.mark.slow
def test_table_has_each_candidate_and_its_ratio():
    flags = "--device cpu --width 32 --batch-size 2 --seq-len 16".split()
    output = run_script("bench.py", "scan", "nanochat", "conv", *flags)
    rows = [[cell.strip() for cell in line.split("|")[3:6]] for line in output.splitlines()[4:]]
    assert [row[0] for row in rows] == ["ours", "mambapy", "torch loop"] * 2 + ["nanochat", "ours", "torch conv1d"]
    assert rows[6][1] == "not installed"
    assert float(rows[-1][2]) == pytest.approx(float(rows[-1][1]) / float(rows[-2][1]), rel=0.01, abs=0.01)


def test_peer_with_an_import_error_is_reported_as_failed():
    def build_failing_candidate(error):
        def set_up():
            raise error

        return set_up

    symbol = "selective_scan_cuda.so: undefined symbol: " + "_ZN3c104cuda" * 12
    errors = ModuleNotFoundError(name="mamba_ssm"), ImportError(symbol), ModuleNotFoundError("No einops", name="einops")
    results = time_candidates({str(index): build_failing_candidate(error) for index, error in enumerate(errors)})
    assert results["0"] == "not installed" and symbol in results["1"] and "einops" in results["2"]


def build_check(title, code, timeout=60):
    return Check(title, shlex.join(["-c", code]), timeout)


def test_gpu_check_continues_after_a_failure_and_a_timeout(tmp_path):
    report = tmp_path / "report.md"
    report.write_text(gpu_check.describe_environment())
    spawn_child = "import subprocess, time; print(subprocess.Popen(['sleep', '99']).pid); time.sleep(99)"
    timed = [
        build_check("Hangs", spawn_child, timeout=2),
        build_check("Reads", f"print('| earlier sections |', open({str(report)!r}).read().count('## '), '|')"),
    ]
    crash = build_check("Crashes", "raise MemoryError('out of memory')")
    outcomes = gpu_check.run_checks([crash], [build_check("Warmup", "1 / 0")], timed, report, time_limit=100)
    assert [outcome.status for outcome in outcomes] == ["failed", "timed out", "passed"]

    text = report.read_text()
    assert "MemoryError: out of memory" in text and "Warmup" not in text and "- torch: 2." in text
    assert "\n| earlier sections | 2 |\n" in text  # each section is written before the next check starts
    child_pid = int(outcomes[1].output)
    assert not psutil.pid_exists(child_pid) or psutil.Process(child_pid).status() == psutil.STATUS_ZOMBIE


def test_gpu_check_skips_checks_after_its_time_limit(tmp_path):
    checks = [build_check("First", "import time; time.sleep(99)")], [], [build_check("Second", "pass")]
    outcomes = gpu_check.run_checks(*checks, tmp_path / "report.md", time_limit=0.5)
    assert [outcome.status for outcome in outcomes] == ["timed out", "skipped"]


def test_gpu_check_uses_only_valid_bench_arguments(tmp_path):
    _, warmups, timed = gpu_check.plan_checks(str(tmp_path), tmp_path / "nano chat", on_cpu=False)
    for check in warmups + timed[1:]:
        script, *arguments = shlex.split(check.arguments)
        flags = bench.parser.parse_flags(arguments)
        assert script == "bench.py" and flags.cases and set(flags.cases) <= bench.CASES.keys()
