"""Grids from flags and TOML files, and every file in experiments/."""

import math
import re
from dataclasses import replace

import pytest
import torch
from conftest import ROOT

import data
import probe
import sweep
import trainer
from config import UserError
from support import cli
from sweeps import grid
from training.resolve import fill_derived_settings, resolve_config, start_training

EXPERIMENT_DOCS = (ROOT / "docs/experiments.md").read_text(encoding="utf-8")
DOCUMENTED_RUN_COUNTS = dict(re.findall(r"\| (\w+) \| ([\d,]+) \|", EXPERIMENT_DOCS)) | {"demo": "52"}
PAPER_RUN_COUNTS = {
    "blockwise": 33,
    "depth_and_width": 54,
    "width_2048": 20,
    "gla": 9,
    "billion": 53,
    "fine_grid": 24,
    "seeds": 36,
    "batch_size": 112,
    "sequence_length": 90,
    "parallel_ratio": 252,
    "serial_ratio": 504,
    "clipping": 24,
    "stability": 195 * 7,
    "depth_transfer": 128 * 4,
    "update_exponents": 108 * 2,
    "optimizers": 413 - 10,
    "mamba2": 14 + 10,
    "sp_baseline": 20,
}


def read_configs(*arguments, script="sweep"):
    arguments = list(map(str, arguments))
    if script == "probe":
        return probe.plan_runs(probe.parser.parse_flags(arguments))[0]
    flags = sweep.parser.parse_flags(arguments)
    return grid.read_design(flags.file, cli.get_given_settings(flags), {}, flags.laptop).configs


def test_default_lr_grid_is_the_same_at_every_width():
    configs = grid.fill_lr_grids(grid.expand_grids([{"scheme": ["sp", "mup"], "width": [256, 1024]}]))
    for scheme, lrs in ("mup", [0.1, 0.3, 1, 3, 10]), ("sp", [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03]):
        assert [config.lr for config in configs if config.scheme == scheme] == lrs * 2


def test_flags_override_the_experiment_file():
    path = ROOT / "experiments/demo.toml"
    assert {(x.width, x.steps, x.zoh) for x in read_configs(path, "--width", 48, "--zoh")} == {(48, 250, True)}
    expected = {("mup", lr) for lr in (0.1, 0.3, 1, 3, 10)}
    assert {(config.scheme, config.lr) for config in read_configs(path, "--scheme", "mup")} == expected
    assert {config.lr for config in read_configs(path, "--scheme", "blockwise")} == {None}
    assert {config.lr for config in read_configs(path, "--optimizer", "sophia")} == {None}


def test_toml_integers_may_use_scientific_notation(tmp_path):
    (tmp_path / "a.toml").write_text("max_tokens = 5e8\nsteps = [1e3, 2e3]")
    values = [(config.max_tokens, config.steps) for config in read_configs(tmp_path / "a.toml")]
    assert repr(values) == "[(500000000, 1000), (500000000, 2000)]"


@pytest.mark.parametrize(
    "text, message",
    [
        ("widht = 3", "widht"),
        ("width = [", "a.toml.*TOML"),
        ("lr = 'big'", "--lr 'big'"),
        ("steps = 1.5", "--steps 1.5"),
        ("[grid]", r"\[\[grid\]\]"),
    ],
)
def test_invalid_experiment_file_raises_user_error(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        sweep.sweep(tmp_path / "a.toml")


def test_repeated_data_flag_is_rejected_by_sweep(capsys):
    with pytest.raises(SystemExit):
        read_configs("--data", "a", "--data", "b")
    assert "--data" in capsys.readouterr().err
    assert [config.data for config in read_configs("--data", "a", "b")] == ["a", "b"]


def test_documented_run_counts_are_those_of_the_papers():
    assert {name: int(DOCUMENTED_RUN_COUNTS[name].replace(",", "")) for name in PAPER_RUN_COUNTS} == PAPER_RUN_COUNTS


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "experiments").glob("*.toml")), ids=lambda path: path.stem)
def test_experiment_has_the_documented_run_count_and_trains(path):
    script, arguments = re.search(r"#   python (\w+)\.py (.*)", path.read_text(encoding="utf-8")).groups()
    configs = read_configs(*arguments.split(), script=script)
    laptop_configs = read_configs(*arguments.split(), "--laptop", script=script)
    assert len(configs) == int(DOCUMENTED_RUN_COUNTS[path.stem].replace(",", ""))
    assert len(laptop_configs) == len(configs) - (path.stem == "downstream")  # two runs differ only in the tokenizer

    sampled_configs = [*configs[:: len(configs) // 3], *laptop_configs]
    for config in {(x.arch, x.depth, x.width, x.expand): x for x in sampled_configs}.values():
        fill_derived_settings(config)  # raises for an invalid model
    for config in laptop_configs[0], laptop_configs[-1]:
        config = resolve_config(replace(config, device="cpu", dtype="float32", batch_size=2, compile=False))
        model, optimizers = start_training(config)
        initial_parameters = [tensor.detach().clone() for tensor in model.parameters()]
        steps = trainer.run_steps(model, optimizers, config, data.load_corpus(config))
        next(steps)  # if the head starts at zero, the blocks get no gradient in step 1
        assert math.isfinite(sum(next(steps).values()))
        assert any(tensor.grad is not None and tensor.grad.any() for tensor in model.blocks[0].parameters())
        assert not all(map(torch.equal, initial_parameters, model.parameters()))
