"""Runs, sweeps and probes that earlier releases wrote, and the tables behind docs/results.md."""

import csv
import json
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import ROOT, format_flags, interrupt_at, make_squares_text, make_tiny_config, read_directory

import probe
from analyze import analyse
from config import RECIPES, UserError, config_from_record
from data import sources
from export import export
from sample import load_model
from support import formats, identity
from sweep import sweep
from sweeps import grid
from train import train

CONFIG = make_tiny_config(
    width=8, head_dim=4, state_size=2, batch_size=2, seq_len=16, val_tokens=64, data="squares.txt"
)
CONFIG = replace(CONFIG, allow_code_change=True)  # the upgrade step
FAST_CONFIG = make_tiny_config(**vars(CONFIG) | dict.fromkeys(RECIPES["fast"]) | dict(recipe="fast", warmup_steps=2))
FAST_CONFIG_0_4 = replace(
    FAST_CONFIG, sampled_softmax=False, attention_gate=False, bigram_rows=16384, mimetic_init=True
)
EARLIER_FAST_CONFIG = replace(
    FAST_CONFIG_0_4, key_shift=False, value_embedding=False, bigram_rows=0, mimetic_init=False
)
SHARDED_CONFIG = replace(FAST_CONFIG_0_4, arch="M", depth=1, bigram_rows=8, out="sharded")
# The losses that those releases gave for uninterrupted runs.
VAL_LOSS = 1.719529
REPEATS_VAL_LOSS = 2.191738
FAST_VAL_LOSS = 1.451429
FAST_20_STEP_VAL_LOSS = 1.249009
MIXTURE_20_STEP_VAL_LOSS = 1.696066
SHARDED_VAL_LOSS = 1.824128
SHARDED_20_STEP_VAL_LOSS = 1.444392


def read_rows(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def build_fixture(name):
    @pytest.fixture(name=name)
    def copy_stored_work(tmp_path, monkeypatch):
        monkeypatch.chdir(shutil.copytree(ROOT / "tests" / name, tmp_path / "copy"))
        shutil.copy(ROOT / "tests" / "format1" / "squares.txt", ".")

    return copy_stored_work


format1_fixture, format2_fixture, format3_fixture = map(build_fixture, ("format1", "format2", "format3"))


def run_probe(*flags):
    config_flags = format_flags(replace(CONFIG, steps=2000))
    probe.main(probe.parser.parse_flags(["coords", *config_flags, "--width", "8", "16", "--seed", "1", *flags]))


def test_format_1_run_resumes(format1, capsys):
    first_lines = Path("stopped/log.jsonl").read_text()
    assert train(replace(CONFIG, out="stopped"))["val_loss"] == pytest.approx(VAL_LOSS, abs=1e-3)
    assert Path("stopped/log.jsonl").read_text().startswith(first_lines)
    assert capsys.readouterr().out.count("since nanohybrid 0.1.0 wrote") == 1


@pytest.mark.parametrize("delete_runs", [False, True])
def test_format_1_sweep_takes_new_runs(format1, capsys, delete_runs):
    if delete_runs:
        shutil.rmtree("sweep/runs")
    assert analyse("sweep")[0].summary["best_losses"] == {"8": VAL_LOSS}
    sweep(**vars(CONFIG) | {"out": "sweep", "lr": [1, 3], "data": "squares.txt" if delete_runs else "./squares.txt"})
    assert "2 runs, 1 remaining" in capsys.readouterr().out
    old, new = read_rows("sweep/results.csv")
    assert (float(old["val_loss"]), old["seconds"], old["version"]) == (VAL_LOSS, "", "0.1.0")
    assert new["version"] != "0.1.0" and "data" not in old and len(analyse("sweep")) == 1


def test_format_1_probe_resumes(format1, capsys):
    table = Path("probe/coords.csv").read_text()
    next(Path("probe/coords").glob("*-w16-*/result.json")).unlink()
    run_probe("--out", "probe")
    assert "2 runs, 1 remaining" in capsys.readouterr().out
    for old, new in zip(csv.DictReader(table.splitlines()), read_rows("probe/coords.csv"), strict=True):
        assert float(new["activation"]) == pytest.approx(float(old["activation"]), rel=1e-3)


def test_format_1_run_keeps_its_tokens(format1):
    """Its documents repeat, and a new run would drop the validation documents from training."""
    config = replace(CONFIG, data="repeats.jsonl")
    assert train(replace(config, out="repeats"), quiet=True)["val_loss"] == pytest.approx(REPEATS_VAL_LOSS, abs=1e-3)
    assert train(replace(config, out="new"), quiet=True)["val_loss"] != pytest.approx(REPEATS_VAL_LOSS, abs=1e-3)


def test_format_1_run_extends_fine_tunes_and_exports(format1):
    files = read_directory(Path("stopped"))
    assert load_model("stopped").logits(torch.tensor([[1, 2]])).shape == (1, 2, 256)
    assert train(extend="stopped", steps=20, allow_code_change=True, out="longer", quiet=True)["val_loss"] < VAL_LOSS
    assert read_directory(Path("stopped")) == files
    with pytest.raises(UserError, match="no optimizer state.*--init-from"):
        train(extend="finished", steps=20)
    assert train(init_from="finished", steps=12, out="tuned", quiet=True)["val_loss"] < VAL_LOSS
    assert export("finished", "exported") == "NanohybridForCausalLM"


def test_format_2_run_resumes_extends_and_exports(format2):
    (stopped,) = Path("runs").glob("MH-*")
    with pytest.raises(UserError, match="key_shift False stored, True requested"):
        train(replace(FAST_CONFIG, out=stopped))
    result = train(replace(EARLIER_FAST_CONFIG, out=stopped), quiet=True)
    assert result["val_loss"] == pytest.approx(FAST_VAL_LOSS, abs=1e-3)
    assert json.loads((stopped / "config.json").read_text())["version"] == "0.2.0"
    result = train(extend="finished", steps=20, threads=1, out="longer", allow_code_change=True, quiet=True)
    assert result["val_loss"] == pytest.approx(FAST_20_STEP_VAL_LOSS, abs=1e-3)
    assert export("finished", "exported") == "NanohybridForCausalLM"


def test_another_version_is_a_code_change(format2):
    config = replace(EARLIER_FAST_CONFIG, out="finished", allow_code_change=False)
    with pytest.raises(UserError, match="code has changed .* since nanohybrid 0.2.0 .*--allow-code-change"):
        train(config)
    assert train(config, allow_code_change=True)["val_loss"] == pytest.approx(FAST_VAL_LOSS, abs=1e-6)


@pytest.mark.parametrize(
    "fixture, sweep_path, probe_path",
    [("format2", "runs/sweep-91d167b3", "runs/coords-b2e5fe21"), ("format3", "sweep", "probe")],
)
def test_sweep_takes_new_runs_and_probe_resumes(fixture, sweep_path, probe_path, request, capsys):
    request.getfixturevalue(fixture)
    sweep(**vars(CONFIG) | {"lr": [1, 3], "out": sweep_path})
    assert "2 runs, 1 remaining" in capsys.readouterr().out
    assert float(read_rows(f"{sweep_path}/results.csv")[0]["val_loss"]) == pytest.approx(VAL_LOSS, abs=1e-3)
    next(Path(probe_path).glob("coords/*-w16-*/result.json")).unlink()
    run_probe("--out", probe_path)
    assert "2 runs, 1 remaining" in capsys.readouterr().out
    with pytest.raises(UserError, match="probe with other settings"):
        run_probe("--out", probe_path, "--clip", "2")


def test_format_3_sharded_run_opens_extends_and_exports(format3):
    assert train(SHARDED_CONFIG, quiet=True)["val_loss"] == pytest.approx(SHARDED_VAL_LOSS, abs=1e-6)
    result = train(extend="sharded", steps=20, threads=1, out="longer", allow_code_change=True, quiet=True)
    assert result["val_loss"] == pytest.approx(SHARDED_20_STEP_VAL_LOSS, abs=1e-4)
    assert export("sharded", "exported") == "NanohybridForCausalLM"
    for path in Path("sharded").glob("shards-*/*.distcp"):
        path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match="missing or incomplete"):
        train(SHARDED_CONFIG)


def test_format_3_shard_index_is_not_executed(format3):
    class Payload:
        def __reduce__(self):
            return open, ("executed", "w")

    checkpoint = torch.load("sharded/checkpoint.pt")
    Path("sharded", checkpoint["shards"], ".metadata").write_bytes(pickle.dumps(Payload()))
    torch.save(checkpoint | {"shard_checksums": {}}, "sharded/checkpoint.pt")
    with pytest.raises(UserError, match="is corrupt"):
        load_model("sharded")
    assert not Path("executed").exists()


@pytest.mark.parametrize("name", ["builtin", "builtin=1,squares.txt=1"])
def test_builtin_run_resumes_under_another_python_while_its_tokens_are_cached(name, format1, monkeypatch):
    monkeypatch.setenv("NANOHYBRID_CACHE", "cache")
    config = replace(CONFIG, data=name, out="run")
    source_hashes = identity.get_source_hashes()
    with monkeypatch.context() as patch:
        Path("stdlib").mkdir()
        Path("stdlib/squares.py").write_text(make_squares_text(99, 500))
        patch.setattr(sources.sysconfig, "get_path", lambda name: "stdlib")
        patch.setattr(identity, "adopted_hashes", source_hashes)
        patch.setattr("platform.python_version", lambda: "3.11.7")
        expected = train(replace(config, out="uninterrupted"), quiet=True)
        interrupt_at(patch, 5)
        with pytest.raises(KeyboardInterrupt):
            train(config, quiet=True)
    shutil.rmtree("stdlib")
    shutil.copytree("run", "copy")
    assert train(config, quiet=True)["val_loss"] == expected["val_loss"]
    assert json.loads(Path("run/config.json").read_text())["data_python"] == "3.11.7"

    shutil.rmtree("cache")
    with pytest.raises(UserError, match="standard library of Python 3.11.7"):
        train(replace(config, out="copy"))
    assert load_model("copy").config.width == 8


def test_format_3_mixture_extends_on_its_cached_tokens(format3, monkeypatch):
    """One source has duplicates, and one contains the other's validation text, so both were filtered."""
    monkeypatch.setenv("NANOHYBRID_CACHE", "cache")
    shutil.copy(ROOT / "tests" / "format1" / "repeats.jsonl", ".")
    Path("part.txt").write_text(Path("squares.txt").read_text()[:4000])
    options = dict(extend="mixture", steps=20, threads=1, allow_code_change=True, quiet=True)
    assert train(**options, out="longer")["val_loss"] == pytest.approx(MIXTURE_20_STEP_VAL_LOSS, abs=1e-3)
    Path("part.txt").write_text(make_squares_text(99, 999))
    os.utime("part.txt", (0, 0))  # as when an old file is moved here
    with pytest.raises(UserError, match="is not the text"):
        train(**options, out="edited")


def test_format_3_mixture_sweep_takes_new_runs(format3, monkeypatch):
    monkeypatch.setenv("NANOHYBRID_CACHE", "cache")
    shutil.copy(ROOT / "tests" / "format1" / "repeats.jsonl", ".")
    Path("part.txt").write_text(Path("squares.txt").read_text()[:4000])
    record = json.loads(Path("mixture/config.json").read_text())
    config = replace(config_from_record(record), allow_code_change=True, out="mixed", lr=3)
    shutil.copytree("mixture", "mixed/runs/first")
    manifest = json.loads(Path("sweep/sweep.json").read_text())
    manifest["texts"] = [identity.describe_text(config) | {"hash": record["data_hash"], "warnings": []}]
    Path("mixed/sweep.json").write_text(json.dumps(manifest))
    sweep(**vars(config))
    assert [(row["status"], row["val_split"]) for row in read_rows("mixed/results.csv")] == [("done", "position")] * 2


def test_format_3_fast_probe_keeps_its_run_names():
    manifest = formats.read_record(ROOT / "tests/format3/fast_coords.json")
    assert list(manifest["runs"]) == ["T-w8-d1-mup-tuned-lr1-522a329b", "T-w16-d1-mup-tuned-lr1-ded8bcbf"]


def test_table_never_mixes_the_two_validation_splits(format3):
    train(replace(CONFIG, lr=3, out="sweep/runs/added"), quiet=True)
    groups = analyse("sweep")
    assert {group.summary["group"]["val_split"] for group in groups} == {"position", "content"}
    assert [group.summary["behind"] for group in groups] == [None, None]


@pytest.mark.parametrize("design", sorted((ROOT / "results").glob("*.toml")), ids=lambda path: path.stem)
def test_committed_table_has_exactly_the_runs_of_its_design(design):
    configs = grid.read_design(design, {}, {}).configs
    (table,) = design.with_suffix("").glob("*.csv")
    names = [name for name in grid.get_varied_settings(configs) if name != "tokenizer"]
    stored = {tuple(row[name] or "None" for name in names) for row in read_rows(table)}
    assert stored == {tuple(str(getattr(config, name)) for name in names) for config in configs}
