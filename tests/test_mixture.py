"""Weighted mixtures in --data."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import interrupt_at, make_squares_text, make_tiny_config, read_curve
from hypothesis import given
from hypothesis import strategies as st

import batches
import data
from batches import divide_sequences
from config import UserError
from data.sources import parse_mixture
from sample import load_model
from sweep import sweep
from train import train
from trainer import compute_val_loss

CONFIG = make_tiny_config(data="a.txt=3, b/=1", batch_size=6, seq_len=16, schedule="constant", warmup_steps=2)


@pytest.fixture(autouse=True)
def write_sources(temporary_cwd):
    rng = np.random.default_rng(0)
    Path("b").mkdir()
    for path, alphabet in ("a.txt", "abcd"), ("b/b.txt", "0123456789"), ("c.txt", "WXYZ"):
        Path(path).write_text("".join(rng.choice(list(alphabet), 3000)))


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=6), st.integers(0, 10**9))
def test_each_sequence_comes_from_one_source_in_proportion(weights, count):
    counts = np.array(divide_sequences(count, weights))
    assert sorted(divide_sequences(count + 1, weights) - counts) == [0] * (len(weights) - 1) + [1]
    assert counts == pytest.approx(count * np.array(weights) / sum(weights), abs=len(weights))


def test_percentages_are_weights_and_a_weight_of_zero_drops_its_source():
    assert (
        parse_mixture("web/=70%,code/=30 %,old/=0")
        == parse_mixture("web/=70%, code/=.3")
        == {"web/": 0.7, "code/": 0.3}
    )


def test_existing_path_wins_over_the_syntax():
    assert parse_mixture("a,1.txt=7,year=2020/*.txt=3") == {"a,1.txt": 0.7, "year=2020/*.txt": 0.3}
    Path("x=1").mkdir()
    Path("x=1/a.txt").touch()
    assert parse_mixture("x=1") == parse_mixture("x=1/*.txt") == {}


@pytest.mark.parametrize(
    "mixture, message",
    [
        *((f"a.txt=1,b={weight}", "the weight of b must be a number") for weight in ("-1", "nan", "inf", "x", "")),
        ("a.txt=0,b=0", "every weight is 0"),
        ("a.txt=1,b", "each source needs a weight"),
        ("a.txt=1,a.txt=2", "listed twice"),
        ("a.txt=1,./a.txt=2", "the same tokens"),
        ("a.txt=1,missing/=1", "missing/: no such file"),
        ("a.txt=1,short.txt=1", "short.txt is too short"),
    ],
)
def test_invalid_mixture_raises_before_training(mixture, message):
    Path("short.txt").write_text("too short")
    with pytest.raises(UserError, match=message):
        train(replace(CONFIG, data=mixture, out="run"))
    assert not Path("run").exists()


def test_run_reports_each_source_and_resumes_exactly(monkeypatch):
    result = train(replace(CONFIG, out="whole"), quiet=True)
    model = load_model("whole")
    losses = [compute_val_loss(model, model.config, data.load_corpus(replace(CONFIG, data=x))) for x in ("a.txt", "b")]
    assert result["val_loss_by_source"] == pytest.approx({"a.txt": losses[0], "b/": losses[1]})
    assert result["val_loss"] == pytest.approx(0.75 * losses[0] + 0.25 * losses[1])
    assert result["epochs_by_source"] == pytest.approx({"a.txt": 54 * 16 / 2701, "b/": 18 * 16 / 2701})

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 5)
        train(replace(CONFIG, out="resumed"), quiet=True)
    train(replace(CONFIG, out="resumed"), quiet=True)
    assert read_curve(Path("resumed")) == read_curve(Path("whole"))


def test_extension_with_another_mixture_continues_each_source_without_repeats(monkeypatch):
    windows = []

    def record_batch(*arguments, original=batches.get_train_batch):
        windows.extend(bytes(row.astype(np.uint8)).decode() for row in original(*arguments))
        return original(*arguments)

    monkeypatch.setattr(batches, "get_train_batch", record_batch)
    train(replace(CONFIG, data="a.txt", out="first"), quiet=True)
    train(extend="first", data="a.txt=1,b=2", steps=20, out="second", quiet=True)
    train(extend="second", steps=22, out="third", quiet=True)
    result = train(extend="third", data="c.txt=1,a.txt=1", steps=30, out="fourth", quiet=True)
    assert len(set(windows)) == len(windows) == 180
    assert [sum(window[0] in alphabet for window in windows) for alphabet in ("abcd", "WXYZ")] == [72 + 20 + 24, 24]
    assert result["epochs_by_source"]["a.txt"] == pytest.approx(116 * 16 / 2701)

    Path("b/b.txt").write_text(make_squares_text())
    with pytest.raises(UserError, match="is not the text"):
        train(extend="second", steps=24, out="edited")


def test_child_on_a_subdirectory_validates_on_unseen_text_or_is_refused():
    for name, start, count in ("large", 0, 400), ("other", 400, 400), ("tiny", 800, 1):
        Path("all", name).mkdir(parents=True)
        rows = [json.dumps({"text": make_squares_text(1 + 99 // count, i)}) for i in range(start, start + count)]
        Path("all", name, "a.jsonl").write_text("\n".join(rows))
    train(replace(CONFIG, data="all", out="parent"), quiet=True)
    train(extend="parent", data="all/large=1", steps=14, out="child", quiet=True)
    parent, child = (data.load_corpus(replace(CONFIG, data=name)) for name in ("all", "all/large"))
    assert set(bytes(child.val).split(b"\0")) < set(bytes(parent.val).split(b"\0"))
    with pytest.raises(UserError, match="a parent run trained on .* validation documents? of"):
        train(init_from="child", data="all/tiny", steps=2, out="grandchild")


@pytest.mark.slow
def test_sweep_takes_a_mixture():
    sweep(**vars(CONFIG) | {"out": "sweep", "lr": [1], "workers": 1})
    (path,) = Path("sweep").glob("runs/*/result.json")
    assert json.loads(path.read_text())["val_loss_by_source"].keys() == {"a.txt", "b/"}
