"""A stored result belongs to its source code and its tokens. test_edits.py tests this on edited files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, interrupt_at, make_squares_text, make_tiny_config
from torch import nn

import layers
import model
import param
from analyze import analyse
from config import UserError
from install.build import PACKAGE_DIRECTORIES, qualify_imports
from sample import load_model
from support import cli, identity
from support.identity import hash_syntax
from sweep import sweep
from sweeps.directory import SweepDirectory
from train import train

pytestmark = pytest.mark.usefixtures("temporary_cwd")


def test_hash_covers_the_core_one_run_and_loaded_modules_but_no_library():
    # In a new process: earlier tests may have loaded modules from outside the checkout.
    code = "import conftest, sweep; from support import identity; print(*identity.get_source_hashes())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    names = set(subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split())
    expected = [
        path for name in ("ops", "extra_layers", "training", "data", "support") for path in (ROOT / name).rglob("*.py")
    ]
    assert {path.relative_to(ROOT).as_posix() for path in expected} <= names
    assert {"trainer.py", "scan.py", "sample.py", "sweep.py", "tests/conftest.py"} <= names
    assert all((ROOT / name).exists() for name in names)
    assert not any(name.startswith(("torch/", "numpy/", "json/", ".venv/")) for name in names)
    top_level_names = {path.stem for path in ROOT.glob("*.py")} | set(PACKAGE_DIRECTORIES)
    assert top_level_names - {*identity.RUN_MODULES, *identity.TOOL_MODULES} == {"experiments"}


def test_file_edited_after_import_is_an_error_except_in_a_worker(monkeypatch):
    Path("my_gains.py").write_text("GAIN = 1")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "my_gains", __import__("my_gains"))
    monkeypatch.setattr(identity, "adopted_hashes", {})
    try:
        hashes = identity.get_source_hashes()
        Path("my_gains.py").write_text("GAIN = 2")
        with pytest.raises(UserError, match="my_gains.py was edited"):
            identity.get_source_hashes()
        with pytest.raises(UserError, match="my_gains.py was edited"):
            identity.adopt_source_hashes(hashes | {"my_gains.py": "another version"})
        identity.adopt_source_hashes(hashes)
        assert identity.get_source_hashes() == hashes
    finally:
        Path("my_gains.py").unlink()


def test_file_that_only_one_side_loaded_is_a_change_unless_it_is_a_tool():
    stored = {"model.py": "a", "sweep.py": "b", "analysis/plots.py": "c", "my_script.py": "d"}
    current = {"model.py": "a", "sweep.py": "x", "tune.py": "e", "my_layer.py": "f"}
    assert identity.list_changed_files(stored, current) == ["sweep.py", "my_layer.py", "my_script.py"]


def test_call_from_python_neither_reuses_nor_provides_a_default_directory(monkeypatch):
    config = make_tiny_config(recipe="fast")
    with monkeypatch.context() as patch:
        patch.setattr(param, "REFERENCE_STEPS", 4)
        patched = train(config, quiet=True)
    expected = train(config, quiet=True)
    monkeypatch.setattr(cli, "is_command", True)
    for _ in range(2):
        assert train(config, quiet=True)["val_loss"] == expected["val_loss"] != patched["val_loss"]
    assert len(list(Path("runs").iterdir())) == 3


def test_allow_code_change_resumes_and_records_the_change(monkeypatch, command_line):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 5)
        train(make_tiny_config(), quiet=True)
    monkeypatch.setattr(identity, "adopted_hashes", identity.get_source_hashes() | {"layers.py": "edited"})
    train(make_tiny_config(allow_code_change=True), quiet=True)
    (run,) = Path("runs").iterdir()
    (change,) = json.loads((run / "config.json").read_text())["source"]["changes"]
    assert change["files"] == ["layers.py"]


def test_hash_is_the_same_in_the_installed_package():
    modules = [*(path.stem for path in ROOT.glob("*.py")), *PACKAGE_DIRECTORIES]
    for name, path in identity.list_source_files().items():
        if name.startswith(("tests", "examples")):
            continue
        source = path.read_text(encoding="utf-8")
        assert hash_syntax(qualify_imports(source, modules)) == hash_syntax(source), path


def test_state_dict_mismatch_is_not_reported_as_corruption(monkeypatch):
    train(make_tiny_config(out="stored"), quiet=True)
    monkeypatch.setitem(model.BLOCKS, "M", [[layers.SwiGLU]])
    with pytest.raises(UserError, match="state_dict .* does not match the model"):
        load_model("stored")


class BatchNormLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm = nn.BatchNorm1d(config.width)

    def forward(self, x, context):
        self.norm(x.mT)  # updates the buffers. Its output is not causal
        return x * self.norm.weight


def test_buffers_are_saved_and_not_updated_by_validation(monkeypatch):
    monkeypatch.setitem(model.BLOCKS, "X", [[BatchNormLayer]])
    train(make_tiny_config(arch="X", eval_every=2, out="stored"), quiet=True)
    norm = load_model("stored").blocks[0].stages[0][0].norm
    assert norm.num_batches_tracked == 12 and norm.running_mean.any() and not norm.training


def test_corpus_is_identified_by_content(tmp_path, command_line):
    Path("a.txt").write_text(make_squares_text())
    shutil.copy("a.txt", "copy.txt")
    paths = ["a.txt", "./a.txt", tmp_path / "a.txt", "copy.txt"]
    results = [train(make_tiny_config(data=path), quiet=True) for path in paths]
    assert results == [results[0]] * 4 and len(list(Path("runs").iterdir())) == 1
    Path("a.txt").write_text(make_squares_text(start=5))
    assert train(make_tiny_config(data="a.txt"), quiet=True)["val_loss"] != results[0]["val_loss"]


@pytest.mark.slow
def test_sweep_rejects_a_corpus_that_changes_between_its_runs(monkeypatch):
    Path("a.txt").write_text(make_squares_text())
    settings = vars(make_tiny_config()) | {"data": ["a.txt", "./a.txt"], "lr": 1, "out": "sweep"}
    (group,) = sweep(**settings)
    assert len(group.runs) == 1

    def register_then_edit(manifest, config, register=SweepDirectory.register_run):
        register(manifest, config)
        Path("a.txt").write_text(make_squares_text(start=5))

    monkeypatch.setattr(SweepDirectory, "register_run", register_then_edit)
    for lr in 3, 10:  # detected by the run, and then by the sweep
        with pytest.raises(UserError, match="a.txt has changed"):
            sweep(**settings | {"lr": lr})
    assert len(analyse("sweep")[0].curves[32]) == 1


def test_loading_an_unfinished_run_reports_its_step(monkeypatch, capsys):
    interrupt_at(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        train(make_tiny_config(out="unfinished"), quiet=True)
    load_model("unfinished")
    assert "step 5 of 12" in capsys.readouterr().err


def test_module_that_is_imported_during_training_is_hashed(monkeypatch):
    def get_lr_multiplier(step, config):
        return __import__("my_schedule").SCALE

    def train_in_new_process(**settings):
        sys.modules.pop("my_schedule", None)
        return train(make_tiny_config(out="stored", **settings), quiet=True)

    Path("my_schedule.py").write_text("SCALE = 1.0")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("optim.get_lr_multiplier", get_lr_multiplier)
    assert train_in_new_process() == train_in_new_process()
    Path("my_schedule.py").write_text("SCALE = 0.01")
    train_in_new_process(allow_code_change=True)  # it is finished, so it keeps its hashes
    with pytest.raises(UserError, match=r"the code has changed \(my_schedule.py\)"):
        train_in_new_process()
