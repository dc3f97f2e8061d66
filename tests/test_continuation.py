"""Runs that continue a parent run: --extend and --init-from."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import (
    interrupt_at,
    make_squares_text,
    make_tiny_config,
    read_curve,
    read_directory,
    read_log_without_times,
    train_small_tokenizer,
)

from config import UserError
from sample import load_model
from train import train

pytestmark = pytest.mark.usefixtures("temporary_cwd")
OPTIONS = {"threads": 1, "device": "cpu", "quiet": True}


def train_until_interrupted(monkeypatch, step, *arguments, **options):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, step)
        train(*arguments, **options | OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings, pinned_settings, branch_step",
    [
        ({"schedule": "wsd", "optimizer": "sophia"}, {"warmup_steps": 8}, 32),
        ({"schedule": "constant"}, {"warmup_steps": 2}, 40),
        ({"recipe": "fast"}, {"horizon": 40}, 12),
    ],
    ids=["wsd", "constant", "fast"],
)
def test_repeated_extension_equals_an_uninterrupted_run(settings, pinned_settings, branch_step):
    train(make_tiny_config(steps=40, out="40", **settings), quiet=True)
    parent_files = read_directory(Path("40"))
    train(extend="40", steps=41, out="41", **OPTIONS)  # under `fast`, the decay starts at step 12 in both
    train(extend="41", steps=50, out="50", **OPTIONS)
    result = train(extend="50", steps=60, out="60", **OPTIONS)
    expected = train(make_tiny_config(steps=60, out="uninterrupted", **settings, **pinned_settings), quiet=True)
    assert result["val_loss"] == expected["val_loss"]
    assert read_curve(Path("60")) == read_curve(Path("uninterrupted"))
    assert read_directory(Path("40")) == parent_files
    origin = json.loads(Path("41/config.json").read_text())["origin"]
    assert (Path(origin["run"]).name, origin["step"]) == ("40", branch_step)


def test_cosine_extension_keeps_the_optimizer_state_and_resumes_without_its_parent(monkeypatch):
    parent_result = train(make_tiny_config(steps=30, out="a"), quiet=True)
    assert train(extend="a", steps=90, out="b", **OPTIONS)["val_loss"] < parent_result["val_loss"] - 0.1
    assert read_curve(Path("b"))[:30] == read_curve(Path("a"))
    assert torch.load("b/checkpoint.pt")["optimizer"]["head.weight"]["step"] == 90
    train_until_interrupted(monkeypatch, 40, extend="a", steps=90, out="resumed")
    shutil.rmtree("a")
    train(extend="a", steps=90, out="resumed", **OPTIONS)
    assert read_log_without_times(Path("resumed")) == read_log_without_times(Path("b"))
    with pytest.raises(UserError, match="a/config.json"):  # `resumed` is not a fine-tuning run
        train(init_from="a", steps=90, out="resumed", **OPTIONS)


def test_fine_tuning_uses_the_parent_weights_and_stored_tokenizer():
    train_small_tokenizer(Path("tokenizer.json"), "sentencepiece")
    Path("first.txt").write_text(make_squares_text())
    Path("second.txt").write_text(make_squares_text(start=2000))
    config = make_tiny_config(recipe="fast", steps=60, data="first.txt", tokenizer="tokenizer.json", out="a")
    parent_result = train(config, quiet=True)
    parent_files = read_directory(Path("a"))
    Path("tokenizer.json").unlink()
    assert train(config) == parent_result

    train(init_from="a", data="second.txt", steps=5, out="b", **OPTIONS)
    assert read_curve(Path("b"))[0] < read_curve(Path("a"))[0] - 2
    assert read_directory(Path("a")) == parent_files
    assert len(read_curve(Path("b"))) == 5 and load_model("b").config.width == 32
    assert torch.load("b/branch.pt")["optimizer"]["head.weight"]["step"] == 1
    with pytest.raises(UserError, match="weights"):
        train(load_model("b").config, out="b", dtype="auto")


@pytest.mark.slow
@pytest.mark.parametrize("out", [None, "child"])
@pytest.mark.parametrize("is_child_finished", [False, True])
@pytest.mark.parametrize("is_parent_finished", [False, True])
def test_replaced_parent_gives_a_new_run_or_an_error(monkeypatch, is_parent_finished, is_child_finished, out):
    options = {"init_from": "parent", "steps": 4, "out": out}
    if is_parent_finished:
        train(make_tiny_config(out="parent"), quiet=True)
    else:
        train_until_interrupted(monkeypatch, 6, make_tiny_config(out="parent"))
    if is_child_finished:
        train(**options, **OPTIONS)
    else:
        train_until_interrupted(monkeypatch, 2, **options)

    # --init-from does not inherit `steps`, and `horizon` is 12 for both parents, so only the child's weights differ.
    shutil.rmtree("parent")
    train(make_tiny_config(out="parent", steps=20, horizon=12), quiet=True)
    if out:
        with pytest.raises(UserError, match="weights.*--out"):
            train(**options, **OPTIONS)
    else:
        expected = train(**options | {"out": "expected"}, **OPTIONS)
        assert train(**options, **OPTIONS)["val_loss"] == expected["val_loss"]
        assert len(list(Path("runs").iterdir())) == 2


def test_child_resumes_after_its_parent_has_trained_further(monkeypatch):
    train_until_interrupted(monkeypatch, 6, make_tiny_config(out="parent"))
    expected = train(init_from="parent", steps=4, out="expected", **OPTIONS)
    train_until_interrupted(monkeypatch, 2, init_from="parent", steps=4, out="child")
    train(make_tiny_config(out="parent"), quiet=True)
    assert train(init_from="parent", steps=4, out="child", **OPTIONS)["val_loss"] == expected["val_loss"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"extend": "a", "steps": 2}, "--steps above the 2"),
        ({"extend": "a", "steps": 20, "lr": 3}, "--lr 3.0 is invalid"),
        ({"extend": "a", "steps": 20, "data": "other.txt"}, "--data other.txt.*--init-from"),
        ({"extend": "a", "steps": 20, "out": "a"}, "--out must be outside a"),
        ({"extend": "a", "init_from": "a"}, "mutually exclusive"),
        ({"init_from": "a", "width": 64}, "--width 64 is invalid"),
        ({"init_from": "a", "tokenizer": "gpt2"}, "--tokenizer gpt2 differs"),
        ({"init_from": "a", "scheme": "mup-textbook"}, "changes the attention scale"),
        ({"init_from": "missing"}, "missing/config.json"),
    ],
    ids=str,
)
def test_settings_incompatible_with_the_parent_raise_user_error(options, message):
    Path("other.txt").write_text(make_squares_text())
    train(make_tiny_config(out="a", steps=2), quiet=True)
    with pytest.raises(UserError, match=message):
        train(**options)
    assert not Path("runs").exists()
