"""export.py writes a directory with the trained model's logits and token ids, or writes nothing."""

import inspect
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import sysconfig
from unittest import mock

import pytest
import torch
from conftest import (
    copy_checkout,
    format_flags,
    get_tokenizer_or_skip,
    load_export,
    make_squares_text,
    make_tiny_config,
    train_small_tokenizer,
)
from transformers import AutoTokenizer

import export as export_command
import layers
from config import UserError
from data.tokens import get_tokenizer, read_chat_template
from export import export
from interop import wrapper, writer
from interop.writer import convert_tokenizer
from model import BLOCKS, Model
from sample import generate
from train import train
from training.checkpoint import load_model

WRAPPER = "Nanohybrid"
STOCK_CLASSES = {"T": "Mistral", "M": "Mamba", "N": "Mamba2", "P": "GPTNeoX"}
FULL_ATTENTION_CLASSES = ("GPTNeoX", "NemotronH", "FalconH1")
STOCK_SETTINGS = dict(key_shift=False, attention_gate=False, value_embedding=False, bigram_rows=0)  # as in the docs
OTHER_LETTERS = "".join(letter for letter in BLOCKS if letter not in STOCK_CLASSES)
CASES = [({"arch": letter}, class_prefix) for letter, class_prefix in STOCK_CLASSES.items()] + [
    ({"arch": OTHER_LETTERS, "depth": len(OTHER_LETTERS)}, WRAPPER),
    ({"arch": "nemotron-h", "depth": 4}, "NemotronH"),
    ({"arch": "H", "mamba": 2}, "FalconH1"),
    ({"arch": "T", "tie": True, "qk_norm": True, "attention_scale": "mup"}, "Qwen3"),
    ({"arch": "M", "tie": True}, "Mamba"),
    ({"arch": "M", "zoh": True}, WRAPPER),
    ({"arch": "MH", "mamba": 3, "tie": True}, WRAPPER),
    ({"arch": "PA", "key_shift": True, "value_embedding": True, "bigram_rows": 99}, WRAPPER),
]


def train_run(directory, **changes):
    settings = {"recipe": "fast", "head_dim": 8, "out": directory / "run"} | STOCK_SETTINGS
    train(make_tiny_config(**settings | changes), quiet=True)
    return directory / "run"


def assert_equal_logits(run, directory, length):
    tokens = torch.randint(256, (2, length), generator=torch.Generator().manual_seed(1))
    actual = load_export(directory)(tokens, use_cache=False).logits
    torch.testing.assert_close(actual, load_model(run, device="cpu").logits(tokens), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def transformer_run(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("transformer"), arch="T")


@pytest.mark.parametrize("changes, class_prefix", CASES, ids=str)
def test_export_matches_trained_model(tmp_path, changes, class_prefix):
    run = train_run(tmp_path, **changes)
    directory = tmp_path / "export"
    assert export(run, directory) == f"{class_prefix}ForCausalLM"
    assert any(directory.glob("*.py")) == (class_prefix == WRAPPER)
    assert len({path.stat().st_mode for path in directory.iterdir()}) == 1
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in directory.iterdir())

    has_window = class_prefix not in FULL_ATTENTION_CLASSES  # the training length is 32
    assert has_window == ("no sliding window" not in (directory / "README.md").read_text("utf-8"))
    assert_equal_logits(run, directory, 100 if has_window else 32)

    prompts = ["def café(x):", "i", "import os"]
    new_token_count = 28 if has_window else 12
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    sequences = load_export(directory).generate(**batch, max_new_tokens=new_token_count, eos_token_id=None)
    model = load_model(run, device="cpu")
    for prompt, sequence in zip(prompts, sequences.tolist(), strict=True):
        tokens = list(prompt.encode())
        expected = tokens + [x for (x,) in itertools.islice(generate(model, [tokens], temperature=0), new_token_count)]
        assert sequence[-len(expected) :] == expected
    assert tokenizer("Hi" + tokenizer.eos_token).input_ids == [72, 105, 0]


def extend_constructor(monkeypatch, module_class, extension):
    original_init = module_class.__init__

    def init_and_extend(self, *args, **kwargs):
        original_init(self, *args, **kwargs)
        extension(self)

    monkeypatch.setattr(module_class, "__init__", init_and_extend)


def transform_output(monkeypatch, module_class, transform, method="forward"):
    original = getattr(module_class, method)
    monkeypatch.setattr(module_class, method, lambda self, *args: transform(self, original(self, *args)))


def shorten_window(monkeypatch):
    extend_constructor(monkeypatch, layers.Attention, lambda self: setattr(self, "window", 150))


def add_buffer(monkeypatch):
    extend_constructor(monkeypatch, layers.SwiGLU, lambda self: self.register_buffer("scale", torch.rand(32), False))
    transform_output(monkeypatch, layers.SwiGLU, lambda self, y: y * self.scale)


def add_tensor_attribute(monkeypatch):
    extend_constructor(monkeypatch, layers.SwiGLU, lambda self: setattr(self, "scale", torch.rand(32)))
    transform_output(monkeypatch, layers.SwiGLU, lambda self, y: y * self.scale)


def add_parameter(monkeypatch):
    extend_constructor(monkeypatch, layers.SwiGLU, lambda self: setattr(self, "norm", layers.RMSNorm(32)))
    transform_output(monkeypatch, layers.SwiGLU, lambda self, y: y + self.norm(y + 1))


def cap_logits(monkeypatch):
    transform_output(monkeypatch, Model, lambda self, logits: 3 * (logits / 3).tanh(), "compute_logits")


def sum_over_time(monkeypatch):
    transform_output(monkeypatch, layers.SwiGLU, lambda self, y: y.cumsum(1))


def edit_source(monkeypatch, directory, apply_edit):
    """Apply an edit in this process, and at the end of the model.py that an export carries."""
    apply_edit(monkeypatch)
    paths = wrapper.list_source_files()
    parts = [paths["model.py"].read_text("utf-8"), "import pytest"]
    parts += [*map(inspect.getsource, [extend_constructor, transform_output, apply_edit])]
    (directory / "model.py").write_text("\n".join([*parts, f"{apply_edit.__name__}(pytest.MonkeyPatch())"]), "utf-8")
    monkeypatch.setattr(wrapper, "list_source_files", lambda: paths | {"model.py": directory / "model.py"})


@pytest.mark.parametrize("apply_edit", [shorten_window, add_buffer, add_tensor_attribute, add_parameter, cap_logits])
def test_edited_model_exports_as_the_wrapper_with_its_edit(tmp_path, monkeypatch, apply_edit):
    tokens = torch.randint(256, (2, 200), generator=torch.Generator().manual_seed(1))
    with monkeypatch.context() as patch:
        edit_source(patch, tmp_path, apply_edit)
        run = train_run(tmp_path, arch="T", seq_len=200, batch_size=1)
        assert export(run, tmp_path / "export") == "NanohybridForCausalLM"
        expected = load_model(run, device="cpu").logits(tokens)
    load_export(tmp_path / "export").save_pretrained(tmp_path / "saved")
    for name in "export", "saved":
        torch.testing.assert_close(load_export(tmp_path / name)(tokens).logits, expected, atol=1e-4, rtol=0)


def test_edited_head_exports_with_a_flag_and_is_never_bypassed(transformer_run, tmp_path, monkeypatch):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    edit_source(monkeypatch, tmp_path, cap_logits)
    arguments = [str(transformer_run), str(tmp_path / "export")]
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(UserError, match="--allow-code-change"):
        export_command.main(export_command.parser.parse_flags(arguments))
    export_command.main(export_command.parser.parse_flags([*arguments, "--allow-code-change"]))
    exported = load_export(tmp_path / "export")
    assert exported(torch.tensor([[1, 2]])).logits.abs().max() < 3

    options = SFTConfig(tmp_path / "sft", max_steps=1, use_cpu=True, report_to="none")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export", trust_remote_code=False)
    dataset = Dataset.from_dict({"text": ["a b"]})
    with pytest.raises(ValueError, match="compute_logits was edited"):
        SFTTrainer(exported, options, train_dataset=dataset, processing_class=tokenizer).train()


def test_mismatch_after_reload_writes_nothing(tmp_path, monkeypatch):
    cap_logits(monkeypatch)  # in memory only
    run = train_run(tmp_path, arch="T")
    with pytest.raises(UserError, match="nothing was exported.*logits differ.*no patch"):
        export(run, tmp_path / "export")
    assert list(tmp_path.iterdir()) == [run]


def test_layer_without_cache_support_generates_without_cache(tmp_path, monkeypatch):
    edit_source(monkeypatch, tmp_path, sum_over_time)
    run = train_run(tmp_path, arch="T")
    export(run, tmp_path / "export")
    exported = load_export(tmp_path / "export")
    output = exported.generate(
        torch.tensor([[1, 2]]), max_new_tokens=5, output_logits=True, return_dict_in_generate=True
    )
    expected = load_model(run, device="cpu").logits(output.sequences)[:, 1:-1]
    torch.testing.assert_close(torch.stack(output.logits, 1), expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="use_cache=False"):
        exported(output.sequences, use_cache=True)


def test_comparison_computes_logits_in_chunks():
    hidden = torch.ones(1, 1000, 4)
    perturbed = hidden.clone()
    perturbed[0, -1] *= 1.5

    def apply_head(chunk):
        assert chunk.shape[1] <= 64
        return chunk

    assert writer.measure_logit_error(apply_head, perturbed, apply_head, hidden) == pytest.approx(0.5)


def test_non_empty_output_directory_is_rejected(transformer_run, tmp_path):
    (tmp_path / "notes.txt").write_text("content")
    with pytest.raises(UserError, match="not empty"):
        export(transformer_run, tmp_path)


@pytest.mark.parametrize("max_file_size", [100, 3_000, 20_000], ids=["config", "tokenizer", "weights"])
def test_write_failure_raises_user_error_and_leaves_no_files(transformer_run, tmp_path, max_file_size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match="cannot write the export.*File too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, limits[1]))
            export(transformer_run, tmp_path / "export")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_sigterm_leaves_no_files(transformer_run, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(writer, "compare_with_reloaded", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        export_command.main(export_command.parser.parse_flags([str(transformer_run), str(tmp_path / "export")]))
    assert not list(tmp_path.iterdir())


def test_retry_removes_staging_directory_of_killed_export(transformer_run, tmp_path):
    (tmp_path / ".export.partial/model").mkdir(parents=True)
    (tmp_path / ".export.partial/model/stale.json").touch()
    export(transformer_run, tmp_path / "export")
    assert list(tmp_path.iterdir()) == [tmp_path / "export"]
    assert not (tmp_path / "export/stale.json").exists()


USE_EXPORT = """
import sys
sys.modules |= dict.fromkeys(sys.argv[1:])  # importing one of these now fails
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("export", trust_remote_code=True)
tokens, expected = torch.load("logits.pt")
torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=0)
assert model.generate(tokens, max_new_tokens=1)[0, -1] == expected[0, -1].argmax()
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
losses = []
for _ in range(5):
    losses.append(model(tokens, labels=tokens).loss)
    losses[-1].backward()
    optimizer.step()
    optimizer.zero_grad()
assert losses[-1] < losses[0] - 0.1
print(any(name.endswith(".ops_cpu_scan") for name in sys.modules))
"""


@pytest.mark.slow
def test_export_of_a_fork_needs_only_torch_transformers_and_peft(tmp_path):
    def run_python(*arguments, cwd=tmp_path):  # -S, so that an editable install cannot supply a module
        environment = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
        return subprocess.check_output([sys.executable, "-S", *arguments], cwd=cwd, env=environment, text=True)

    fork = copy_checkout(tmp_path / "fork")
    (fork / "extra_layers/activation.py").write_text("from .moe import torch\n\nactivate = torch.tanh\n")
    source = (fork / "layers.py").read_text("utf-8").replace("F.relu(", "activate(")
    source = source.replace(
        "        return self.down(act",
        "        from extra_layers.activation import activate\n\n        return self.down(act",
    )
    (fork / "layers.py").write_text(source, "utf-8")
    config = make_tiny_config(recipe="fast", arch="".join(BLOCKS), depth=len(BLOCKS), head_dim=8, out="../run")
    run_python("train.py", *format_flags(config), cwd=fork)
    run_python("export.py", "../run", "../export", cwd=fork)
    script = "import sample, torch; x = torch.arange(40)[None]; "
    script += "torch.save([x, sample.load_model('../run', device='cpu').logits(x)], '../logits.pt')"
    run_python("-c", script, cwd=fork)
    fork.rename(tmp_path / "moved")

    absent = "nanohybrid numba llvmlite triton scipy tiktoken datasets platformdirs matplotlib".split()
    assert run_python("-c", USE_EXPORT, *absent, "sklearn").strip() == "False"
    assert run_python("-c", USE_EXPORT, "nanohybrid").strip() == "True"  # the Numba kernels


def test_chat_template_is_kept(tmp_path):
    source = tmp_path / "tokenizer"
    source.mkdir()
    train_small_tokenizer(source / "tokenizer.json", "byte-level")
    template = "{% for x in messages %}[{{ x.content }}]{% endfor %}"
    (source / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    (tmp_path / "a.txt").write_text(make_squares_text())
    run = train_run(tmp_path, arch="T", tokenizer=source, data=tmp_path / "a.txt")
    source.rename(tmp_path / "moved")
    train(extend=run, steps=14, out=tmp_path / "extended", quiet=True)
    export(tmp_path / "extended", tmp_path / "export")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "[hi]"


def test_chat_template_of_a_hub_tokenizer_is_downloaded_once(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    with mock.patch("huggingface_hub.snapshot_download", return_value=tmp_path) as download:
        assert [read_chat_template("mock/tokenizer") for _ in range(2)] == ["{{ messages }}"] * 2
    assert download.call_count == 1


@pytest.mark.parametrize(
    "name", ["bytes", "gpt2-4k", "gpt2", "cl100k_base", "openai-community/gpt2", "byte-level", "sentencepiece"]
)
def test_exported_tokenizer_produces_training_ids(tmp_path, name):
    if name in ("byte-level", "sentencepiece"):
        train_small_tokenizer(tmp_path / "tokenizer.json", name)
        name = str(tmp_path / "tokenizer.json")
    get_tokenizer_or_skip(name)
    convert_tokenizer(name).save_pretrained(tmp_path / "saved")
    exported = AutoTokenizer.from_pretrained(tmp_path / "saved")
    text = f"It's 1234567 Ā 你好 🙂  \n\n\t x \r\n{json.__doc__}{make_squares_text(30)} WE'LL  \n "
    expected = get_tokenizer(name).encode(text).tolist()
    assert exported(text).input_ids == expected
    assert exported.decode(expected) == text
    assert exported(text + exported.eos_token).input_ids == [*expected, get_tokenizer(name).end_of_text]
