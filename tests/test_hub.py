"""Hub datasets. Local directories with the hub's layout replace the repositories, and metadata requests are mocked."""

import json
from types import SimpleNamespace

import httpx2
import pyarrow
import pyarrow.parquet
import pytest
from conftest import make_squares_text, make_tiny_config
from huggingface_hub.utils import hf_raise_for_status

import batches
import data
from config import UserError
from data import cache, hub, sources

DOCUMENTS = [make_squares_text(3, 3 * i) for i in range(40)]


@pytest.fixture(autouse=True)
def set_hub_response(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("NANOHYBRID_CACHE", str(tmp_path_factory.mktemp("cache")))

    def set_response(status_code=200, revision="first"):
        def get_dataset_info(path, timeout):
            request = httpx2.Request("GET", f"https://hub.invalid/api/datasets/{path}")
            hf_raise_for_status(httpx2.Response(status_code, request=request))
            return SimpleNamespace(sha=revision)

        monkeypatch.setattr("huggingface_hub.dataset_info", get_dataset_info)
        hub.get_revision.cache_clear()

    set_response()
    yield set_response
    hub.get_revision.cache_clear()


def write_shard(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.table(columns)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    else:
        path.write_text("\n".join(map(json.dumps, table.to_pylist())))


def load_documents(name, **settings):
    corpus = data.load_corpus(make_tiny_config(data=name, **settings))
    return (bytes(corpus.train) + bytes(corpus.val)).decode().split("\0")[:-1]


@pytest.mark.parametrize("name", sources.HUB)
def test_named_dataset_uses_its_subset_and_splits(tmp_path, monkeypatch, name):
    def make_lines(split, indices):
        return [f" = {split} {i:04} \n" for i in indices]

    dataset = sources.HUB[name]
    splits = ["train", "validation"] if dataset.validation else ["train"]
    for split in splits:
        rows = [row for line in make_lines(split, range(2000)) for row in ("", line)]
        write_shard(tmp_path / "shards" / f"{split}-00000-of-00001.parquet", text=rows)
    data_files = "".join(f"  - split: {split}\n    path: shards/{split}-*\n" for split in splits)
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: {dataset.name}\n  data_files:\n{data_files}---")
    monkeypatch.setitem(sources.HUB, name, dataset._replace(path=str(tmp_path)))

    max_tokens = None if dataset.validation else 1600
    corpus = data.load_corpus(make_tiny_config(data=name, tokenizer="bytes", max_tokens=max_tokens))
    if dataset.validation:
        expected = ["".join(make_lines(split, range(2000))) for split in splits]
    else:
        expected = ["\0".join(make_lines("train", indices)) + "\0" for indices in (range(90), range(90, 100))]
    assert [bytes(corpus.train).decode(), bytes(corpus.val).decode()] == expected


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_only_text_column_is_read(tmp_path, suffix):
    audio = [{"bytes": None, "path": "missing.wav"}] * 20
    write_shard(tmp_path / f"data/train-00000-of-00002.{suffix}", story=DOCUMENTS[:20], id=range(20), audio=audio)
    write_shard(tmp_path / f"data/train-00001-of-00002.{suffix}", story=DOCUMENTS[20:], id=["x"] * 20, url=["u"] * 20)
    dtypes = {"story": "string", "id": "int64", "audio": "audio"}
    features = "".join(f"  - name: {name}\n    dtype: {dtype}\n" for name, dtype in dtypes.items())
    (tmp_path / "README.md").write_text(f"---\ndataset_info:\n  features:\n{features}---\n")
    assert load_documents(f"hf:{tmp_path}", text_field="story") == DOCUMENTS
    with pytest.raises(UserError, match="fields: story, id"):
        load_documents(f"hf:{tmp_path}")


def test_cache_follows_revision_and_works_without_hub(tmp_path, set_hub_response):
    config = make_tiny_config(data=f"hf:{tmp_path}")
    write_shard(tmp_path / "train.parquet", text=DOCUMENTS)
    stored = data.load_corpus(config)
    write_shard(tmp_path / "train.parquet", text=DOCUMENTS[1:])
    set_hub_response(revision="second")
    assert load_documents(config.data) == DOCUMENTS[1:]
    set_hub_response(status_code=503)
    assert load_documents(config.data) == DOCUMENTS[1:]
    assert bytes(data.load_stored_corpus(config, stored.hash).train) == bytes(stored.train)


@pytest.mark.parametrize("status_code", [401, 404, 429])
def test_http_error_reports_status_code(set_hub_response, status_code):
    set_hub_response(status_code)
    assert str(status_code) in sources.find_hub_error("owner/name")
    with pytest.raises(UserError, match=f"Salesforce/wikitext.*{status_code}"):
        load_documents("wikitext2", tokenizer="bytes")


def test_dataset_is_read_as_far_as_the_run_needs_and_longer_runs_begin_alike(tmp_path, monkeypatch):
    documents = [f"{i:05} is the number of this document" for i in range(2000)]
    documents[700] = documents[100]  # one of the validation split
    write_shard(tmp_path / "train.parquet", text=documents)
    monkeypatch.setattr(cache, "FIRST_HUB_TOKENS", 3800)

    def load_run(steps):
        config = make_tiny_config(data=f"hf:{tmp_path}", steps=steps)
        corpus = data.load_corpus(config)
        windows = [
            bytes(row.astype("u1")) for step in range(steps) for row in batches.get_train_batch(corpus, config, step)
        ]
        return corpus, windows, data.count_epochs(corpus, config)

    (short, short_windows, _), (long, long_windows, epochs), (whole, _, whole_epochs) = map(load_run, (9, 200, 900))
    assert len(short.tail) == 0 and 200 * 6 * 32 < len(long.train) + len(long.tail) < 1.3 * 200 * 6 * 32
    assert short.hash == long.hash == whole.hash and long_windows[: len(short_windows)] == short_windows
    assert len(set(long_windows)) > 0.5 * len(long_windows) and epochs <= 1
    assert b"00100 is" in bytes(long.val) and b"00100 is" not in bytes(long.tail)
    assert long.revision == "first"
    assert not whole.is_partial and whole_epochs == pytest.approx(900 * 6 * 32 / (2000 * 37), rel=0.01)


def test_tail_loses_validation_spans_and_keeps_the_revision_of_its_run(tmp_path, monkeypatch, set_hub_response):
    documents = [make_squares_text(20, 20 * i) for i in range(200)]
    write_shard(tmp_path / "train.parquet", text=[*documents[:90], "copy: " + "".join(documents[:30]), *documents[90:]])
    monkeypatch.setattr(cache, "FIRST_HUB_TOKENS", 9000)
    config = make_tiny_config(data=f"hf:{tmp_path}", steps=400)
    corpus = data.load_corpus(config)
    assert bytes(corpus.val[300:400]) not in bytes(corpus.tail) and any("removed" in note for note in corpus.notes)

    write_shard(tmp_path / "train.parquet", text=documents[:40] + documents[:39:-1])
    set_hub_response(revision="second")
    resumed = data.apply_phase(data.load_without_tails(config), data.build_phase_record(corpus), config)
    assert bytes(resumed.tail) == bytes(corpus.tail) != bytes(data.load_corpus(config).tail)
