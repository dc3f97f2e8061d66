import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():  # before torch's FLOP counter imports Triton
    os.environ["TRITON_INTERPRET"] = "1"

import batches
import trainer
from config import EXECUTION_SETTINGS, Config, UserError, get_non_default_settings, get_settings
from data import tokens
from support import cli, identity
from training import hardware
from training.resolve import resolve_config

ROOT = Path(__file__).parent.parent
SHARED_DATA_DIRECTORY = ROOT.parent / "shared" / "data"

os.environ["WANDB_MODE"] = "offline"
HF_MODULES_DIRECTORY = tempfile.TemporaryDirectory()  # transformers copies an export's source into it
os.environ["HF_MODULES_CACHE"] = HF_MODULES_DIRECTORY.name
if SHARED_DATA_DIRECTORY.exists():
    os.environ["TIKTOKEN_CACHE_DIR"] = str(SHARED_DATA_DIRECTORY / "tiktoken_cache")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already use every core
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# Tests resume in this process what a command started, so the modules that only pytest loads are treated as tools.
identity.TOOL_MODULES += ["tests", "install", "examples", "transformers_modules"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if error := hardware.find_gpu_error():  # a skip would hide the error
            pytest.fail(f"this machine has a GPU that torch cannot use: {error}")
        pytest.skip("no NVIDIA GPU")
    if item.get_closest_marker("triton") and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    if item.get_closest_marker("gpu"):
        trainer.configure_compiler()


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    os.environ["NANOHYBRID_CACHE"] = str(tmp_path_factory.mktemp("tokens"))


@pytest.fixture
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command_line(monkeypatch):
    """Calls reuse their default directories, as commands do."""
    monkeypatch.setattr(cli, "is_command", True)


def get_shared_path(path):
    if not (SHARED_DATA_DIRECTORY / path).exists():
        pytest.skip(f"the reference data ({path}) is not in {SHARED_DATA_DIRECTORY}")
    return SHARED_DATA_DIRECTORY / path


def make_tiny_config(**changes):
    defaults = {"arch": "MH", "width": 32, "depth": 2, "head_dim": 16, "steps": 12, "batch_size": 6, "seq_len": 32}
    return Config(**defaults | {"val_tokens": 256, "device": "cpu", "dtype": "float32", "threads": 1} | changes)


def format_flags(config):
    values = get_non_default_settings(get_settings(config))
    values |= {
        name: getattr(config, name) for name in EXECUTION_SETTINGS if getattr(config, name) != getattr(Config, name)
    }
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


def make_resolved_config(**changes):
    return resolve_config(make_tiny_config(**changes))


def read_log(directory):
    return [json.loads(line) for line in (directory / "log.jsonl").read_text().splitlines()]


def read_curve(directory, name="loss"):
    return [line[name] for line in read_log(directory)]


def read_log_without_times(directory):
    return [{k: x for k, x in line.items() if k not in ("seconds", "tokens_per_s")} for line in read_log(directory)]


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def interrupt_at(monkeypatch, step, signal_number=signal.SIGINT):
    """Raise a signal during a step."""

    def signal_then_get_batch(corpus, config, index, original=batches.get_train_batch):
        if index == step - 1:
            signal.raise_signal(signal_number)
        return original(corpus, config, index)

    monkeypatch.setattr(batches, "get_train_batch", signal_then_get_batch)


def make_squares_text(count=999, start=0):
    return "".join(f"{i} squared is {i * i}.\n" for i in range(start, start + count))


def copy_checkout(directory):
    """The copy includes the Numba cache, so that no kernel is recompiled."""
    ignored_patterns = shutil.ignore_patterns(".*", "runs", "results", "tests", "build")
    return Path(shutil.copytree(ROOT, directory, ignore=ignored_patterns))


def build_command(script, *flags, process_count=None):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={process_count}"]
    launcher = torchrun if process_count else []
    return [sys.executable, *launcher, str(ROOT / script), *map(str, flags)]


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, f"the process exited early, with code {process.returncode}"
        time.sleep(0.005)


def run_script(script, *flags, process_count=None):
    result = subprocess.run(
        build_command(script, *flags, process_count=process_count), capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def load_export(directory, **options):
    """Without the export's copy of the kernels, which would take half a minute to compile."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True, **options)
    package = type(model).__module__.rpartition(".")[0]
    if package.startswith("transformers_modules"):
        sys.modules[f"{package}.ops_layout"].KERNEL_DEVICES = []
    return model


def relative_error(actual, expected):
    return ((actual.double().cpu() - expected.cpu()).norm() / expected.norm().clamp(min=1e-30).cpu()).item()


def get_tokenizer_or_skip(name):
    try:
        return tokens.get_tokenizer(name)
    except UserError as error:
        pytest.skip(str(error))


def train_small_tokenizer(path, style):
    """Train a BPE, and save it with truncation and a BOS post-processor, as published tokenizers often have."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

    if style == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        fallback = []
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer, alphabet = Tokenizer(models.BPE(byte_fallback=True)), []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder, fallback = decoders.Sequence(steps), [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=["<s>", "</s>", *fallback], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([make_squares_text()], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(64)
    tokenizer_json = json.loads(tokenizer.to_str())
    tokenizer_json["added_tokens"] = tokenizer_json["added_tokens"][:2]  # the bytes are ordinary tokens
    path.write_text(json.dumps(tokenizer_json))
    return Tokenizer.from_file(str(path))
