"""The structure of the code, and the docs that must match it."""

import ast
import graphlib
import re
import subprocess
import sys
from dataclasses import fields

from conftest import ROOT, copy_checkout, format_flags, make_squares_text, make_tiny_config

from config import Config, format_flag, parse_annotation
from install.__main__ import COMMANDS
from install.build import PACKAGE_DIRECTORIES
from support.cli import format_default

SOURCE_PATHS = [*ROOT.glob("*.py"), *(path for name in PACKAGE_DIRECTORIES for path in (ROOT / name).rglob("*.py"))]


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


def test_imports_are_acyclic_between_files_and_between_directories():
    def get_layer(module):
        return "ops" if module == "scan" else module.split(".")[0]  # scan.py holds kernels of ops/

    graph = build_import_graph()
    graphlib.TopologicalSorter(graph).prepare()
    layers = {}
    for module, imports in graph.items():
        layers.setdefault(get_layer(module), set()).update(set(map(get_layer, imports)) - {get_layer(module)})
    graphlib.TopologicalSorter(layers).prepare()
    assert layers["ops"] <= {"support"} and layers["analysis"] <= {"config", "support"}
    assert "analysis" not in layers["train"] | layers["training"]
    assert len(list(ROOT.glob("*.py"))) <= 17


def test_no_module_imports_a_command_script():
    importers = {module for module, imports in build_import_graph().items() if imports & COMMANDS.keys() - {"train"}}
    assert importers == {"examples.cnn", "examples.external_models"}  # sweep.py's command line for other models


def test_source_uses_no_private_torch_api():
    for path in SOURCE_PATHS:
        source = path.read_text(encoding="utf-8")
        private_names = re.findall(r"\btorch(?:\.[a-zA-Z]\w*)*\._(?!_|foreach_|dynamo\.config)\w+", source)
        assert not private_names, path


def format_flag_table():
    lines = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for field in fields(Config):
        choices = ", ".join(f"`{choice}`" for choice in parse_annotation(field.type)[1])
        meaning = field.metadata["help"] + (f". One of {choices}" if choices else "")
        lines.append(f"| `{format_flag(field.name)}` | {format_default(field)} | {meaning} |")
    return "\n".join(lines)


def test_reference_flag_table_matches_config():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert format_flag_table() + "\n\n" in reference, f"docs/reference.md needs this table:\n{format_flag_table()}"


def test_doc_links_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page.name, anchor)


def test_extending_snippets_run(tmp_path):
    checkout = copy_checkout(tmp_path / "checkout")
    layer, block, scheme, optimizer, dataset, setting = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL
    )
    insertions = [
        ("layers.py", "class Conv(", layer),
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
        new_flags = "--arch TE --scheme mup-random-head --optimizer rmsprop --mlp-ratio 2".split()
        return subprocess.check_output(
            [sys.executable, checkout / "train.py", *flags, *new_flags], cwd=tmp_path, text=True
        )

    (tmp_path / "squares.txt").write_text(make_squares_text())
    output = run_train(*format_flags(make_tiny_config(steps=60, data="squares.txt")))
    assert float(re.search(r"validation loss (\S+)", output)[1]) < 2  # the unigram entropy is 2.96
    assert re.search(r"head.weight +50257×256 +head +0.0625", run_train("--data", "tinystories", "--dry-run"))
