"""probe.py: the coordinate check against the hybrid study's Table 31, and update sizes against saved weights."""

import csv
import re
from dataclasses import replace

import pytest
import torch
from conftest import format_flags, make_resolved_config, make_tiny_config, run_script

import data
import probe
from config import UserError
from probes import measurements, reporting
from train import train


def run_probe(*arguments):
    probe.main(probe.parser.parse_flags([*map(str, arguments), "--threads=1", "--workers=1"]))


def measure_updates(config):
    return measurements.measure_updates(config, data.load_corpus(config))


def concatenate_weights(state_dict, pattern):
    return torch.cat([tensor.flatten() for name, tensor in state_dict.items() if re.search(pattern, name)])


@pytest.mark.slow
def test_coordinate_check_separates_mup_from_sp(tmp_path, capsys):
    flags = "--arch TT MHMH --scheme sp mup --width 64 640 --depth 4 --seed 1 --batch-size 4 --seq-len 32".split()
    run_probe("coords", *flags, "--out", tmp_path)
    output = capsys.readouterr().out
    matches = re.findall(r"arch=(\w+) scheme=(\w+).*: spread (\S+)", output)
    spreads = {(arch, scheme): float(spread) for arch, scheme, spread in matches}
    assert all(spreads[arch, "mup"] < 3 and spreads[arch, "sp"] > 100 for arch in ("TT", "MHMH")), spreads
    assert "does not rule out transfer" in output and (tmp_path / "activation.png").exists()

    expected_table = (tmp_path / "coords.csv").read_text()
    min(tmp_path.glob("coords/*w64*/result.json")).unlink()
    run_probe("coords", *flags, "--out", tmp_path)
    assert "8 runs, 1 remaining" in capsys.readouterr().out
    assert (tmp_path / "coords.csv").read_text() == expected_table
    analysis = run_script("analyze.py", tmp_path, "--out", tmp_path / "analysis")
    assert analysis.split("figures:")[0] in output and (tmp_path / "analysis" / "activation.png").exists()


@pytest.mark.slow
def test_update_sizes_match_the_difference_of_two_checkpoints(tmp_path):
    config = make_tiny_config(schedule="constant", warmup=0, steps=6, lr=1)
    flags = [*format_flags(config), "--width", 32, 64, "--seed", 42, "--workers", 1]
    output = run_script("probe.py", "updates", *flags, "--window", 6, 6, "--out", tmp_path)
    with open(tmp_path / "updates.csv") as file:
        rows = {(int(row["width"]), row["part"]): row for row in csv.DictReader(file)}
    betas = []
    for width in 32, 64:
        for steps in 5, 6:
            train(replace(config, width=width, steps=steps, out=tmp_path / f"{width}-{steps}"), quiet=True)
        state_dicts = [torch.load(tmp_path / f"{width}-{steps}" / "checkpoint.pt")["model"] for steps in (5, 6)]
        update_norms = {}
        for part, pattern in ("A_log", "A_log"), ("ffn", r"\.(gate|up|down)\."), ("in_proj", "in_[xz]"):
            before, after = (concatenate_weights(state_dict, pattern) for state_dict in state_dicts)
            update_norms[part] = (after - before).norm().item()
            assert float(rows[width, part]["rho"]) == pytest.approx(update_norms[part] / before.norm().item(), rel=1e-3)
        betas.append(update_norms["A_log"] / update_norms["ffn"])
        assert float(rows[width, "A_log"]["beta"]) == pytest.approx(betas[-1], rel=1e-3)
    printed_change = next(line for line in output.splitlines() if "A_log" in line).split()[-2]
    assert float(printed_change) == pytest.approx(100 * abs(betas[1] / betas[0] - 1), abs=0.6)


def test_table_with_missing_rows_raises_user_error(tmp_path):
    (tmp_path / "coords.csv").write_text("width,part,activation\n8,block 0,1\n16,block 0,2\n8,block 1,3\n")
    with pytest.raises(UserError, match="incomplete"):
        reporting.report_probe(tmp_path / "coords.csv", tmp_path)


def test_gradient_rms_is_measured_before_clipping():
    clipped, unclipped = (measure_updates(make_resolved_config(steps=1, scheme="sp", clip=clip)) for clip in (0.01, 0))
    assert clipped["ffn"]["gradient_rms"] == pytest.approx(unclipped["ffn"]["gradient_rms"], rel=1e-3)


def test_exponent_fit_separates_inner_width_from_width_and_state_size():
    configs = [make_tiny_config(width=d, expand=e, state_size=n) for d in (32, 64) for e in (1, 4) for n in (8, 16)]
    values = [3 * (int(x.expand) * x.width) ** 0.7 / x.width * x.state_size**2 for x in configs]
    assert measurements.fit_exponent(configs, values) == pytest.approx(0.7)


@pytest.mark.parametrize("changes", [{"arch": "DP"}, {"mamba": 3, "tie": True}, {"recipe": "fast"}], ids=str)
def test_update_sizes_are_finite_for_other_blocks_and_recipes(tmp_path, changes):
    configs = [make_resolved_config(width=width, **changes) for width in (32, 64)]
    results = {config: measure_updates(config) for config in configs}
    measurements.report_exponents(results, ["width"], tmp_path)  # D has an A_log, but no B or C
    assert all(0 < part["update_rms"] < 1 for parts in results.values() for part in parts.values())
