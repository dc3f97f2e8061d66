"""A stored result belongs to its source code and its tokens. test_edits.py tests this on edited files."""

import json
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from conftest import ROOT, interrupt_at, make_squares_text, make_tiny_config
from torch import nn

import layers
import model
import optim
import param
import train as train_module
from analyze import analyse
from config import UserError
from install.build import PACKAGE_DIRECTORIES, qualify_imports
from sample import load_model
from support.syntax import hash_syntax
from sweep import sweep
from sweeps.manifest import Manifest
from train import train
from training.source_hash import Source

pytestmark = pytest.mark.usefixtures("temporary_cwd")


def test_hash_covers_the_computation_and_no_infrastructure():
    names = train_module.SOURCE.get_hashes().keys()
    expected = [path for pattern in ("ops/**/*.py", "extra_layers/*.py") for path in ROOT.glob(pattern)]
    assert {path.relative_to(ROOT).as_posix() for path in expected} <= names
    assert {f"{name}.py" for name in "config model layers param optim train scan data/batches".split()} <= names
    assert not [name for name in names if name.startswith(("analysis/", "sweeps/", "support/cli", "training/run"))]


def test_hash_is_the_same_in_the_installed_package():
    modules = [*(path.stem for path in ROOT.glob("*.py")), *PACKAGE_DIRECTORIES]
    for path in train_module.SOURCE.paths.values():
        source = path.read_text(encoding="utf-8")
        assert hash_syntax(qualify_imports(source, modules)) == hash_syntax(source), path


def test_file_edited_after_import_raises_unless_pinned(monkeypatch):
    Path("my_package").mkdir()
    Path("my_package/__init__.py").write_text("from . import gains")
    Path("my_package/gains.py").write_text("GAIN = 1")
    Path("script.py").write_text("import json, numpy, my_package")
    monkeypatch.syspath_prepend(Path.cwd())
    __import__("my_package")
    source = Source("script.py")
    hashes = source.get_hashes()
    assert {"script.py", "my_package/__init__.py", "my_package/gains.py"} <= hashes.keys()

    Path("my_package/gains.py").write_text("GAIN = 2")
    with pytest.raises(UserError, match="my_package/gains.py was edited"):
        source.get_hashes()
    source.pin_imported_files()
    assert source.get_hashes() == hashes


class ScaledMLP(layers.SwiGLU):
    def forward(self, x, context):
        return MLP_SCALE * super().forward(x, context)


MLP_SCALE = 2


def test_layer_defined_in_a_script_is_part_of_the_hash(monkeypatch):
    monkeypatch.setitem(model.BLOCKS, "E", [[ScaledMLP]])
    results = [train(make_tiny_config(arch="E"), quiet=True)]
    assert train(make_tiny_config(arch="E"), quiet=True) == results[0]
    monkeypatch.setitem(globals(), "MLP_SCALE", 3)
    results.append(train(make_tiny_config(arch="E"), quiet=True))
    monkeypatch.setattr(layers.SwiGLU, "forward", lambda self, x, context: self.down(self.gate(x) * self.up(x)))
    results.append(train(make_tiny_config(arch="E"), quiet=True))
    assert len({result["val_loss"] for result in results}) == 3


def hash_script(source):
    """The hashes after a notebook cell has put `layer_builders` into BLOCKS."""
    namespace = {"__name__": "__main__", "layers": layers, "partial": partial}
    exec(source, namespace)
    with mock.patch.dict(model.BLOCKS, E=[namespace["layer_builders"]]):
        return train_module.SOURCE.get_hashes()


@pytest.mark.parametrize(
    "template",
    [
        "layer_builders = [lambda config: 0, lambda config: VALUE]",
        "class Layer: scale = VALUE\nlayer_builders = [Layer]",
        "class Base:\n def forward(self): return VALUE\nclass Layer(Base): pass\nlayer_builders = [Layer]",
        "layer_builders = [partial(layers.SwiGLU, ratio=VALUE)]",
        "layer_builders = [lambda config, *, ratio=VALUE: ratio]",
        "GAINS = {'mlp': [VALUE]}\nlayer_builders = [lambda config: lambda: GAINS]",
        "class Layer:\n @property\n def scale(self): return VALUE\nlayer_builders = [Layer]",
    ],
    ids=["second lambda", "class attribute", "base class", "partial", "keyword default", "nested", "property"],
)
def test_edit_in_a_notebook_changes_the_hash(template):
    first, repeated, edited = (hash_script(template.replace("VALUE", value)) for value in "112")
    assert first == repeated != edited


def test_constant_assigned_at_run_time_changes_the_hash(monkeypatch):
    hashes = train_module.SOURCE.get_hashes()
    monkeypatch.setattr(param, "MUON_RATIO", 1.0)
    monkeypatch.setattr(optim.Sophia, "HESSIAN_INTERVAL", 3)
    assert train_module.SOURCE.get_hashes().keys() - hashes.keys() == {"param.MUON_RATIO", "Sophia.HESSIAN_INTERVAL"}


def test_hash_ignores_the_iteration_order_of_a_set_literal():
    """The order of strings differs between processes. That of 0 and 8, which collide, follows the literal."""
    first, second = (hash_script(f"layer_builders = [lambda x: x in {x}]") for x in ("{3, 0, 8}", "{3, 8, 0}"))
    assert first == second


def test_allow_code_change_resumes_and_records_the_change(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 5)
        train(make_tiny_config(), quiet=True)
    monkeypatch.setattr(layers.SwiGLU, "forward", lambda self, x, context: self.down(self.gate(x) * self.up(x)))
    train(make_tiny_config(allow_code_change=True), quiet=True)
    (run,) = Path("runs").iterdir()
    assert len(json.loads((run / "config.json").read_text())["source"]["changes"]) == 1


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
    monkeypatch.setitem(model.BLOCKS, "E", [[BatchNormLayer]])
    train(make_tiny_config(arch="E", eval_every=2, out="stored"), quiet=True)
    norm = load_model("stored").blocks[0].stages[0][0].norm
    assert norm.num_batches_tracked == 12 and norm.running_mean.any() and not norm.training


def test_corpus_is_identified_by_content(tmp_path):
    Path("a.txt").write_text(make_squares_text())
    shutil.copy("a.txt", "copy.txt")
    paths = ["a.txt", "./a.txt", tmp_path / "a.txt", "copy.txt"]
    results = [train(make_tiny_config(data=path), quiet=True) for path in paths]
    assert results == [results[0]] * 4 and len(list(Path("runs").iterdir())) == 1
    Path("a.txt").write_text(make_squares_text(start=5))
    assert train(make_tiny_config(data="a.txt"), quiet=True)["val_loss"] != results[0]["val_loss"]


def test_sweep_rejects_a_corpus_that_changes_between_its_runs(monkeypatch):
    Path("a.txt").write_text(make_squares_text())
    settings = vars(make_tiny_config()) | {"data": ["a.txt", "./a.txt"], "lr": 1, "out": "sweep"}
    (group,) = sweep(**settings)
    assert len(group.runs) == 1

    def register_then_edit(manifest, config, register=Manifest.register_run):
        register(manifest, config)
        Path("a.txt").write_text(make_squares_text(start=5))

    monkeypatch.setattr(Manifest, "register_run", register_then_edit)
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
