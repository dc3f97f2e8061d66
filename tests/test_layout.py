"""The structure of the code, and the docs that must match it."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from conftest import ROOT, copy_checkout, format_flags, make_squares_text, make_tiny_config, read_log

from install.__main__ import COMMANDS
from install.build import PACKAGE_DIRECTORIES
from support.cli import Parser
from support.identity import RUN_MODULES

SOURCE_PATHS = [*ROOT.glob("*.py"), *(path for name in PACKAGE_DIRECTORIES for path in (ROOT / name).rglob("*.py"))]
CORE = RUN_MODULES[: RUN_MODULES.index("train")]


def iterate_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = ROOT / node.module.replace(".", "/") / alias.name
                is_submodule = submodule.with_suffix(".py").exists() or submodule.is_dir()
                yield f"{node.module}.{alias.name}" if is_submodule else node.module


def build_import_graph():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in SOURCE_PATHS
    }
    return {module: set(iterate_imports(path)) & paths.keys() for module, path in paths.items()}


def test_imports_are_acyclic_and_go_only_to_earlier_layers():
    def get_layer(module):
        name = module.split(".")[0]
        return 0 if name in CORE else 1 if name in RUN_MODULES else 2

    graph = build_import_graph()
    graphlib.TopologicalSorter(graph).prepare()
    assert not [(module, x) for module, imports in graph.items() for x in imports if get_layer(x) > get_layer(module)]
    assert {get_layer(x) for x in graph["examples.minimal"]} == {0}


@pytest.mark.slow
def test_each_layer_works_with_the_later_ones_deleted(tmp_path):
    def keep_only(names):
        for path in checkout.iterdir():
            if path.stem not in names:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def run_python(*arguments):  # -S and PYTHONPATH, so that an editable install cannot supply a deleted module
        environment = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
        return subprocess.check_output([sys.executable, "-S", *arguments], cwd=checkout, env=environment, text=True)

    checkout = copy_checkout(tmp_path / "checkout")
    keep_only([*RUN_MODULES, "examples"])
    (tmp_path / "a.txt").write_text(make_squares_text(600))
    flags = "--recipe fast --arch MT --width 32 --depth 2 --head-dim 16 --steps 100 --batch-size 8 --seq-len 64"
    run_python("train.py", *flags.split(), "--device=cpu", "--dtype=float32", "--data=../a.txt", "--out=../run")
    assert run_python("sample.py", "../run", "--tokens", "5")

    keep_only([*CORE, "examples"])
    losses = re.findall(r"loss (\d\.\d+)", run_python("examples/minimal.py"))
    log = read_log(tmp_path / "run")
    assert losses == [f"{x:.6f}" for x in (*(line["loss"] for line in log[19::20]), log[-1]["val_loss"])]
    code = "import sys, trainer; print(*(getattr(x, '__file__', '') for x in list(sys.modules.values())), sep='\\n')"
    paths = [Path(line) for line in run_python("-c", code).splitlines() if line.startswith(str(checkout))]
    assert 2000 < sum(len(path.read_text().splitlines()) for path in paths) <= 3600


def test_setting_named_like_an_argument_is_an_error_that_names_it(capsys):
    parser = Parser("probe", "")
    parser.add_switch("--zoh", "")
    with pytest.raises(SystemExit):
        parser.add_settings()
    assert "the setting zoh in config.py has the name of an argument of probe.py" in capsys.readouterr().err


def test_no_module_imports_a_command_script():
    importers = {
        module for module, imports in build_import_graph().items() if imports & COMMANDS.keys() - {"train", "sample"}
    }
    assert importers == {"examples.cnn", "examples.external_models"}  # sweep.py's command line for other models


def test_source_uses_no_private_torch_api():
    for path in SOURCE_PATHS:
        source = path.read_text(encoding="utf-8")
        private_names = re.findall(r"\btorch(?:\.[a-zA-Z]\w*)*\._(?!_|foreach_|dynamo\.config)\w+", source)
        assert not private_names, path


def test_doc_links_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page.name, anchor)


@pytest.mark.slow
def test_extending_snippets_run(tmp_path):
    checkout = copy_checkout(tmp_path / "checkout")
    layer, block, balance, z_loss, scheme, optimizer, dataset, setting = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL
    )
    assert balance in (ROOT / "extra_layers/moe.py").read_text("utf-8")
    insertions = [
        ("model.py", "        return F.cross_entropy(logits", z_loss),
        ("model.py", "def build_mamba(", layer),
        ("model.py", '    "M": [[build_mamba]],', block),
        ("param.py", '        "mup": mup,', scheme),
        ("optim.py", '    if config.optimizer == "sgd":', optimizer),
        ("data/sources.py", '    "wikitext2": ', dataset),
        ("config.py", "    zoh: bool", setting),
        ("config.py", '"sophia", "muon"]', '"rmsprop", '),
        ("param.py", '"sgd": (30.0', '"rmsprop": (0.3, 0.001), '),
    ]
    for name, anchor, text in insertions:
        source = (checkout / name).read_text(encoding="utf-8")
        assert source.count(anchor) == 1
        (checkout / name).write_text(source.replace(anchor, text + anchor), encoding="utf-8")

    def run_train(*flags):
        new_flags = "--arch TX --scheme mup-random-head --optimizer rmsprop --mlp-ratio 2".split()
        return subprocess.check_output(
            [sys.executable, checkout / "train.py", *flags, *new_flags], cwd=tmp_path, text=True
        )

    (tmp_path / "squares.txt").write_text(make_squares_text())
    output = run_train(*format_flags(make_tiny_config(steps=60, data="squares.txt")))
    assert float(re.search(r"validation loss (\S+)", output)[1]) < 2  # the unigram entropy is 2.96
    script = "import config; print(config.LAYER_SETTINGS)"
    assert "mlp_ratio" in subprocess.check_output([sys.executable, "-c", script], cwd=checkout, text=True)
    assert re.search(r"head.weight +50257×256 +head +0.0625", run_train("--data", "tinystories", "--dry-run"))
