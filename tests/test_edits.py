"""Edits to a copy of the code: each one takes effect, and none gets a stored result."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import ROOT, copy_checkout, format_flags, make_squares_text, make_tiny_config, read_curve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch")

CONFIG = make_tiny_config(width=48, steps=32, batch_size=2, seq_len=24, data="squares.txt", val_tokens=96)
MLP_OUTPUT = "return self.down(F.silu(self.gate(x)) * self.up(x))"
MLP_INIT = "self.down = Linear(hidden_size, d)"
SET_LR = "        set_lr(optimizers, config, step)\n"


def edit_mlp(expression, init="", module_code=""):
    """Replace SwiGLU's output by an expression of y."""
    return [
        ("layers.py", MLP_OUTPUT, f"y = {MLP_OUTPUT.removeprefix('return ')}\n        return {expression}"),
        ("layers.py", MLP_INIT, f"{MLP_INIT}\n        {init}"),
        ("layers.py", "class Context(", f"{module_code}\nclass Context("),
    ]


DROPOUT = edit_mlp("F.dropout(y, 0.3, self.training)")
LAYER_DROP = edit_mlp("y * (not self.training or random.random() < 0.7)", module_code="import random")
NUMPY_NOISE = edit_mlp("y * (np.random.rand() if self.training else 0.5)", module_code="import numpy as np")
SLOTS_COUNTER = """
class Counter:
    __slots__ = ["count"]
    def get_factor(self):
        self.count = getattr(self, "count", 0) + 1
        return 1 if self.count < 10 else 0.1
"""
EDITS = {
    "activation": [("layers.py", "F.silu(self.gate(x))", "F.relu(self.gate(x))")],
    "width-dependent factor": edit_mlp("y * 32 / x.shape[2]"),
    "dropout": DROPOUT,
    "Python's random": LAYER_DROP,
    "NumPy's random": NUMPY_NOISE,
    "own generator": edit_mlp("y * torch.rand((), generator=self.generator)", "self.generator = torch.Generator()"),
    "buffer": edit_mlp("y * self.gain", "self.register_buffer('gain', torch.rand(d), persistent=False)"),
    "counter in __slots__": edit_mlp("y * self.counter.get_factor()", "self.counter = Counter()", SLOTS_COUNTER),
    "NumPy value set by the loop": [
        *edit_mlp("y * float(GAIN[0])", module_code="import numpy as np\nGAIN = np.ones(1)"),
        ("trainer.py", SET_LR, f"{SET_LR}        import layers\n        layers.GAIN[0] = 1 if step < 20 else 0.1\n"),
    ],
    "sliding window": [("layers.py", "self.window = config.seq_len", "self.window = min(config.seq_len, 16)")],
    "Linear.forward": [
        ("layers.py", "class RMSNorm(", "    def forward(self, x): return x @ self.weight.T / 2\nclass RMSNorm(")
    ],
    "logit soft cap": [("model.py", "return self.head(hidden)", "return 3 * torch.tanh(self.head(hidden) / 3)")],
    "label smoothing": [("model.py", "targets.flatten())", "targets.flatten(), label_smoothing=0.1)")],
    "clamp in the scan's definition": [("ops/scan.py", "dt + dt_bias)\n", "dt + dt_bias).clamp(max=0.02)\n")],
    "conv's definition": [("ops/conv.py", "F.silu(y)", "F.relu(y)")],
    "attention's definition": [("ops/attention.py", "scale=scale, enable_gqa", "scale=2 * scale, enable_gqa")],
    "late LR factor": [("optim.py", "(group, config, step)", "(group, config, step) * (0.1 if step > 20 else 1)")],
    "scheme": [("param.py", "embedding_init=1,", "embedding_init=0.5,")],
    "validation": [("trainer.py", "(loss).item()", "(loss).item() / 0.69")],
    "training set": [("data/loading.py", "select_tokens(is_train)", "select_tokens(is_train)[:500]")],
    "new version": [*edit_mlp("y * 0"), ("support/formats.py", 'VERSION = "', 'VERSION = "1')],
    "batch order": [("batches.py", "range(start, end)", "range(start + 1, end + 1)")],
}  # fmt: skip


class Checkout:
    """A copy of the code, and a working directory with one finished run in runs/ and one in stored/."""

    def __init__(self, directory, runner):
        self.code = copy_checkout(directory / "code")
        self.directory = directory
        self.runner = runner
        (directory / "squares.txt").write_text(make_squares_text())

    def run(self, script, *flags):
        print(json.dumps([str(self.directory), str(self.code / script), *flags]), file=self.runner.stdin, flush=True)
        return int(self.runner.stdout.readline()), (self.directory / "output.txt").read_text()

    def train(self, *flags, script="train.py"):
        """The run's directory, its validation loss, and the output."""
        exit_code, output = self.run(script, *format_flags(CONFIG), *flags)
        assert exit_code == 0, output
        directory = self.directory / re.search(r"^(\S+)( \(stored on .*\))?: done", output, re.MULTILINE)[1]
        return directory, json.loads((directory / "result.json").read_text())["val_loss"], output

    @contextmanager
    def apply_edit(self, replacements):
        originals = {name: (self.code / name).read_text(encoding="utf-8") for name, _, _ in replacements}
        try:
            for name, old, new in replacements:
                source = (self.code / name).read_text(encoding="utf-8")
                assert source.count(old) == 1, (name, old)
                (self.code / name).write_text(source.replace(old, new), encoding="utf-8")
            yield
        finally:
            for name, source in originals.items():
                (self.code / name).write_text(source, encoding="utf-8")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    command = [sys.executable, ROOT / "tests" / "fork_runner.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as runner:
        checkout = Checkout(tmp_path_factory.mktemp("edits"), runner)
        directory, checkout.val_loss, _ = checkout.train()
        shutil.copytree(directory, checkout.directory / "stored")
        yield checkout


@pytest.mark.slow
@pytest.mark.parametrize("name", EDITS)
def test_edit_changes_loss_and_gets_no_stored_result(checkout, name):
    with checkout.apply_edit(EDITS[name]):
        _, val_loss, output = checkout.train()
    assert abs(val_loss - checkout.val_loss) > 1e-4 and "stored on" not in output
    assert ("was edited" in output) == bool(re.search("scan's|conv's|Linear|cap|smoothing", name))


@pytest.mark.slow
def test_class_constant_edit_changes_loss(checkout):
    _, original_loss, _ = checkout.train("--optimizer", "sophia")
    with checkout.apply_edit([("optim.py", "HESSIAN_INTERVAL = 10", "HESSIAN_INTERVAL = 3")]):
        assert checkout.train("--optimizer", "sophia")[1] != original_loss


def test_tokenizer_edit_invalidates_token_cache(checkout):
    with checkout.apply_edit([("data/tokens.py", "frombuffer(text.", "frombuffer(text.replace(' ', '').")]):
        assert checkout.train()[1] != checkout.val_loss


@pytest.mark.slow
def test_edit_to_imported_user_module_or_script_copy_changes_loss(checkout):
    losses = []
    with checkout.apply_edit(edit_mlp("y * my_settings.GAIN", module_code="import my_settings")):
        for gain in 2, 3:
            (checkout.code / "my_settings.py").write_text(f"GAIN = {gain}")
            losses.append(checkout.train()[1])
    shutil.copy(checkout.code / "train.py", checkout.code / "my_train.py")
    with checkout.apply_edit(
        [("my_train.py", "        # 2. Load", "        parallel.all_reduce_sum = lambda x: 2 * x\n        # 2. Load")]
    ):
        losses.append(checkout.train(script="my_train.py")[1])
    assert len({checkout.val_loss, *losses}) == 4


@pytest.mark.slow
def test_comment_docstring_or_unloaded_tool_edit_keeps_stored_result(checkout):
    comments = [
        ("layers.py", "class SwiGLU", "# A comment.\n\n\nclass SwiGLU"),
        ("model.py", '"""The language', '"""A'),
    ]
    with checkout.apply_edit([*comments, ("analysis/plots.py", "import math", "import math\nimport json")]):
        _, val_loss, output = checkout.train()
    assert val_loss == checkout.val_loss and re.search(r"stored on \d{4}-\d\d-\d\d", output)


@pytest.mark.slow
def test_edit_under_out_or_extend_names_file_and_flag(checkout):
    extend = "--extend", "stored", "--steps", "36", "--out", "extended"
    with checkout.apply_edit(EDITS["late LR factor"]):
        for flags in [*format_flags(CONFIG), "--out", "stored"], extend:
            exit_code, output = checkout.run("train.py", *flags)
            assert exit_code == 1 and re.fullmatch(r"error: .*\(optim.py\).*--allow-code-change\n", output)
        assert not (checkout.directory / "extended").exists()
        assert checkout.run("sample.py", "stored", "--tokens", "1")[0] == 0  # the weights are still valid
        assert checkout.run("train.py", *extend, "--allow-code-change")[0] == 0
        assert "stored on" in checkout.run("train.py", *extend)[1]
    (change,) = json.loads((checkout.directory / "extended" / "config.json").read_text())["source"]["changes"]
    assert change["files"] == ["optim.py"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["activation", "sliding window", "conv's definition"])
def test_weights_load_only_if_their_output_is_reproduced(checkout, name):
    with checkout.apply_edit(EDITS[name]):
        exit_code, output = checkout.run("sample.py", "stored", "--tokens", "1")
        assert exit_code == 1 and "--allow-code-change" in output
        assert checkout.run("sample.py", "stored", "--tokens", "1", "--allow-code-change")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dropout", "Python's random", "NumPy's random"])
def test_random_layer_is_consistent_across_recompute_validation_and_resume(checkout, name):
    def train(label, *flags):
        return checkout.train("--schedule", "constant", "--warmup-steps", "2", "--out", f"{name[:4]}-{label}", *flags)

    with checkout.apply_edit(EDITS[name]):
        uninterrupted, val_loss, _ = train("uninterrupted")
        first_half, _, _ = train("half", "--steps", "16", "--recompute", "--eval-every", "3")
        extended = checkout.directory / f"{name[:4]}-extended"
        flags = "--extend", str(first_half), "--steps", "32", "--threads", "1", "--out", str(extended)
        assert checkout.run("train.py", *flags)[0] == 0
        assert read_curve(extended) == read_curve(uninterrupted)
        # Evaluation is deterministic only in eval mode.
        outputs = [checkout.run("evaluate.py", str(uninterrupted), "--text", "squares.txt") for _ in range(2)]
    assert outputs[0] == outputs[1] and outputs[0][0] == 0


@pytest.mark.slow
def test_simd_edit_recompiles_kernels_and_is_detected(checkout):
    flags = "--arch", "F", "--depth", "1"  # the only kernel is the loss's softmax
    _, original_loss, _ = checkout.train(*flags)
    with checkout.apply_edit([("ops/cpu/simd.py", "LOG2E = math.log2(math.e)", "LOG2E = 1.0")]):
        _, val_loss, output = checkout.train(*flags)
    assert "the kernel of the loss is wrong" in output
    assert val_loss == pytest.approx(original_loss, abs=1e-4)


@pytest.mark.slow
def test_sweep_never_mixes_two_versions_of_the_code(checkout):
    def run_sweep(*flags):
        command = [sys.executable, checkout.code / "sweep.py", *format_flags(CONFIG), "--lr", "1", *flags]
        return subprocess.run(command, cwd=checkout.directory, capture_output=True, text=True)

    assert run_sweep("--out", "sweep").returncode == 0
    with checkout.apply_edit(EDITS["late LR factor"]):
        process = run_sweep("--out", "sweep", "--width", "64")  # even at a width that has no run yet
    assert process.returncode == 1 and re.fullmatch(r"error: .*\(optim.py\).*--allow-code-change\n", process.stderr)
    assert len(list(Path(checkout.directory, "sweep", "runs").iterdir())) == 1
