"""export.py writes a directory with the trained model's logits and token ids, or writes nothing."""

import itertools
import json
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
from conftest import get_tokenizer_or_skip, make_squares_text, make_tiny_config, train_small_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import export as export_command
import layers
from config import UserError
from data.tokens import get_tokenizer
from export import export
from interop import writer
from interop.writer import convert_tokenizer
from model import BLOCKS, Model
from sample import generate
from train import train
from training.checkpoint import load_model

WRAPPER = "Nanohybrid"
STOCK_CLASSES = {"T": "Mistral", "M": "Mamba", "N": "Mamba2", "P": "GPTNeoX"}
FULL_ATTENTION_CLASSES = ("GPTNeoX", "NemotronH", "FalconH1")
STOCK_SETTINGS = {"key_shift": False, "value_embedding": False, "bigram_rows": 0}  # as in the changelog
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


def load_export(directory, **options):
    return AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=False, **options)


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
        expected = tokens + list(itertools.islice(generate(model, tokens, temperature=0), new_token_count))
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


@pytest.mark.parametrize("apply_edit", [shorten_window, add_buffer, add_tensor_attribute, add_parameter, cap_logits])
def test_edited_model_uses_wrapper_and_requires_edited_code(tmp_path, monkeypatch, apply_edit):
    with monkeypatch.context() as patch:
        apply_edit(patch)
        run = train_run(tmp_path, arch="T", seq_len=200, batch_size=1)
        assert export(run, tmp_path / "export") == "NanohybridForCausalLM"
        assert_equal_logits(run, tmp_path / "export", 200)
        load_export(tmp_path / "export", dtype=torch.bfloat16).save_pretrained(tmp_path / "saved")
    for name, dtype in ("export", torch.float32), ("export", torch.bfloat16), ("saved", torch.bfloat16):
        with pytest.raises(UserError, match="the code has changed.*pip install"):
            load_export(tmp_path / name, dtype=dtype)
    load_export(tmp_path / "export", allow_code_change=True)


def test_export_after_code_change_requires_flag(transformer_run, tmp_path, monkeypatch):
    cap_logits(monkeypatch)
    arguments = [str(transformer_run), str(tmp_path / "export")]
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with pytest.raises(UserError, match="--allow-code-change"):
        export_command.main(export_command.parser.parse_flags(arguments))
    export_command.main(export_command.parser.parse_flags([*arguments, "--allow-code-change"]))
    assert load_export(tmp_path / "export")(torch.tensor([[1, 2]])).logits.abs().max() < 3


def test_mismatch_after_reload_writes_nothing(tmp_path, monkeypatch):
    counter = itertools.count(1)  # each instance gets another scale
    extend_constructor(monkeypatch, layers.SwiGLU, lambda self: setattr(self, "scale", next(counter)))
    transform_output(monkeypatch, layers.SwiGLU, lambda self, y: y * self.scale)
    run = train_run(tmp_path, arch="T")
    with pytest.raises(UserError, match="nothing was exported.*logits differ"):
        export(run, tmp_path / "export", allow_code_change=True)
    assert list(tmp_path.iterdir()) == [run]


def test_layer_without_cache_support_generates_without_cache(tmp_path, monkeypatch):
    transform_output(monkeypatch, layers.SwiGLU, lambda self, y: y.cumsum(1))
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


def test_loader_without_package_reports_install_command(tmp_path):
    writer.NanohybridConfig().save_pretrained(tmp_path)
    command = [sys.executable, "-I", "-S", tmp_path / "modeling_nanohybrid.py"]  # -S hides site-packages
    assert (
        "run `pip install .` in the source checkout" in subprocess.run(command, capture_output=True, text=True).stderr
    )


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
