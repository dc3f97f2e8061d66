"""The wheel, in a project that has its own config.py, model.py and data/. The docs' examples run there unchanged."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from conftest import ROOT, copy_checkout, format_flags, make_squares_text, make_tiny_config, train_small_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="the examples need a POSIX shell")]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A new virtual environment. It shares our dependencies, but cannot import the checkout."""
    directory = tmp_path_factory.mktemp("installed")
    source = copy_checkout(directory / "source")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "venv"], check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", directory / "venv/bin/python", "install", "-q", "--no-deps", source],
        check=True,
    )
    (site,) = directory.glob("venv/lib/*/site-packages")
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"nanohybrid"}
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return os.environ | {
        "PATH": f"{directory / 'venv/bin'}:{os.environ['PATH']}",
        "HF_MODULES_CACHE": str(directory / "hf"),
    }


@pytest.fixture
def shell(environment, tmp_path):
    (tmp_path / "data").mkdir()
    for name in "config.py", "model.py", "param.py", "ops.py", "data/__init__.py":
        (tmp_path / name).write_text("raise SystemExit('the project\\'s own module was imported')")

    def run_script(script):
        process = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-3000:]
        return process.stdout

    return run_script


def read_code_blocks(page):
    return re.findall(r"```(bash|python)\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_python_interface_examples(shell, tmp_path):
    code = "\n".join(text for language, text in read_code_blocks("python.md") if language == "python")
    checks = """
    import sys
    assert sys.path == path_before and not {"config", "model", "data", "train", "ops"} & sys.modules.keys()
    assert logits.shape == (1, 4, 256) and y.shape == (2, 100, 32) and loss < 1
    """
    body = "import sys\npath_before = sys.path.copy()\n" + code + checks.replace("\n    ", "\n")
    (tmp_path / "example.py").write_text(
        'if __name__ == "__main__":\n    ' + body.replace("\n", "\n    "), encoding="utf-8"
    )
    assert "transfers" in shell("python example.py").splitlines()


def test_own_corpus_examples(shell, tmp_path):
    for directory, start in ("corpus", 0), ("letters", 5000):
        (tmp_path / directory).mkdir()
        for part in range(10):
            (tmp_path / directory / f"{part}.txt").write_text(make_squares_text(400, start + 400 * part))
    train_small_tokenizer(tmp_path / "tokenizer.json", "sentencepiece")
    for language, text in read_code_blocks("own-corpus.md"):
        (tmp_path / "page.py").write_text(text, encoding="utf-8")
        output = shell("python page.py" if language == "python" else text)
    assert re.search(r"The.*\d+ squared is \d+", output, re.DOTALL)
    assert json.loads((tmp_path / "my_model/config.json").read_text())["model_type"] == "nanohybrid"


def test_command_finds_experiments_and_runs_under_torchrun(shell):
    assert " runs" in shell("nanohybrid sweep experiments/demo.toml --dry-run")
    torchrun = f"{Path(sys.executable).parent}/torchrun --standalone --nproc-per-node=2 --no-python"
    flags = " ".join(format_flags(make_tiny_config(arch="T")))
    shell(f"{torchrun} nanohybrid sweep {flags} --width 32 48 --lr 0.3 1 --most-seeds 1 --out sweep")
    assert json.loads(shell("nanohybrid analyze sweep --json"))[0]["optima"].keys() == {"32", "48"}
