"""File selection, readers, token files, the validation split and batches."""

import csv
import gzip
import hashlib
import io
import json
import math
import os
import re
import sysconfig
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from conftest import make_squares_text, make_tiny_config
from hypothesis import given
from hypothesis import strategies as st

import batches
import data
from batches import Corpus
from config import UserError
from data import cache, readers, recall, sources
from support.files import hash_repr

TEXT = "".join(f"Line {i}: naïve café, 你好.\n\n" for i in range(60))
DOCUMENTS = [f'Story {i}: "naïve", he said;\n' + make_squares_text(3, 3 * i) for i in range(40)]
ROWS = [{"id": i, "text": text} for i, text in enumerate(DOCUMENTS)]


def load_corpus(path, **settings):
    return data.load_corpus(make_tiny_config(data=path, **settings))


def load_bytes(path, **settings):
    corpus = load_corpus(path, **settings)
    return bytes(corpus.train) + bytes(corpus.val)


def load_documents(path, **settings):
    return load_bytes(path, **settings).decode().split("\0")[:-1]


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)


def to_json_lines(texts):
    return "\n".join(json.dumps({"id": i, "text": text}) for i, text in enumerate(texts))


def to_csv(delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([["id", "Text"], *enumerate(DOCUMENTS)])
    return "\ufeff" + buffer.getvalue()


def to_arrow(writer=pyarrow.parquet.ParquetWriter, texts=DOCUMENTS, column="text"):
    table = pyarrow.table({"id": range(len(texts)), column: texts})
    buffer = io.BytesIO()
    with writer(buffer, table.schema) as file:
        file.write(table)
    return buffer.getvalue()


# File selection


@pytest.mark.parametrize("content", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n")], ids=["plain", "BOM", "CRLF"])
def test_directory_ignores_hidden_files_and_run_outputs(tmp_path, content):
    directory = tmp_path / "mes notes é"
    write_files(directory, {"A note.MD": content, "empty.txt": ""})
    write_files(directory, dict.fromkeys([".DS_Store", ".git/notes.txt", "._a.txt", "photo.jpg"], b"\xff\xfe\x00"))
    write_files(directory, dict.fromkeys(["run/config.json", "run/log.jsonl", "s/sweep.json", "s/report.md"], "{}"))
    assert load_documents(directory) == [TEXT]


def test_directory_reports_skipped_files(tmp_path):
    texts = {"README.md": "read me", "main.c": make_squares_text(30), "Makefile": "all:"}
    write_files(tmp_path, texts | {"package.json": '{"name": "x"}', "logo.png": b"\x89PNG" + bytes(99_996)})
    write_files(tmp_path, {"shard.jsonl.gz": gzip.compress(to_json_lines(DOCUMENTS).encode())})
    assert sorted(load_documents(tmp_path)) == sorted([*DOCUMENTS, *texts.values()])
    corpus = load_corpus(tmp_path)
    assert "read 4 files" in corpus.notes[0]
    assert "skipped 2 files (100.0 kB); logo.png" in corpus.warnings[0] and corpus.warnings[0] in corpus.notes

    write_files(tmp_path, {"the rest.7z": bytes(50_000)})
    with pytest.raises(UserError, match="the rest.7z is an unsupported archive.*only"):
        load_corpus(tmp_path)
    assert load_documents(tmp_path / "*.gz") == DOCUMENTS


@pytest.mark.parametrize(
    "train_names, held_out_names",
    [
        (["train.txt"], ["test.txt", "val.txt"]),
        (["train.csv"], ["Test.csv", "DEV.tsv"]),
        (["train.jsonl"], ["eval.jsonl", "other/test-00000.jsonl"]),
        (["wiki.train.raw"], ["wiki.valid.raw", "wiki.test.raw"]),
        (["TrainSet.txt", "latest.txt", "device.txt"], ["myTestSet.txt", "testset.txt", "held_out.md"]),
        (["Training/a.txt", "Training/b.py"], ["Validation/a.txt", "test/x/b.py", "test2024.txt"]),
        (["training_data/train.jsonl"], ["training_data/test.jsonl"]),
        (["train_test_split/train.txt"], ["train_test_split/test.txt"]),
        (["train.py", "test.py", "eval.py", "test/a.py", "tests/test_train.py"], []),
        (["training/loop.py", "tests/test_loop.py", "tests/test_input.txt"], []),
        (["notes.txt", "test.txt"], []),
    ],
)
def test_held_out_splits_are_excluded_and_listed(tmp_path, train_names, held_out_names):
    write_files(tmp_path, dict.fromkeys(train_names + held_out_names, "text\n"))
    for name in train_names:
        if name.endswith(".jsonl"):
            write_files(tmp_path, {name: to_json_lines(DOCUMENTS)})
    selection = sources.find_files(str(tmp_path))
    assert set(selection.files) == {tmp_path / name for name in train_names}
    assert len(selection.warnings) == bool(held_out_names)
    assert all(name.split("/")[0] in selection.warnings[0] for name in held_out_names)


def test_saved_dataset_directory_yields_train_split_once(tmp_path):
    import datasets

    splits = {"train": DOCUMENTS, "test": ["held out"]}
    dataset = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": splits[name]}) for name in splits})
    dataset.save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": row["text"].upper()})  # writes cache-*.arrow files
    assert load_documents(tmp_path) == DOCUMENTS


def test_symlinks_do_not_duplicate_files(tmp_path):
    write_files(tmp_path, {f"v2/{i}.txt": text for i, text in enumerate(DOCUMENTS)})
    expected = load_corpus(tmp_path)
    (tmp_path / "latest").symlink_to("v2")
    (tmp_path / "v2" / "self").symlink_to(".")
    (tmp_path / "0.txt").symlink_to("v2/0.txt")
    actual = load_corpus(tmp_path)
    assert (actual.hash, actual.notes) == (expected.hash, expected.notes)


def test_symlink_name_determines_format(tmp_path):
    write_files(tmp_path, {"ab12": to_arrow()})
    (tmp_path / "train.parquet").symlink_to("ab12")
    assert load_documents(tmp_path / "train.parquet") == load_documents(tmp_path / "*.parquet") == DOCUMENTS


def test_builtin_is_standard_library_without_tests():
    names = {path.name for path in sources.find_files("builtin").files}
    assert "argparse.py" in names and not {"test_os.py", "cp1252.py", "topics.py"} & names
    assert 7e6 < len(load_corpus("builtin").train) < 16e6


# Readers

TABLES = {
    **dict.fromkeys(["a.jsonl", "a.ndjson", "lines.json", "wiki_00"], to_json_lines(DOCUMENTS)),
    "pandas.json": json.dumps({"text": dict(enumerate(DOCUMENTS))}),
    "list.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"data": ROWS}),
    "a.csv": to_csv(","),
    "concatenated.csv": "\r\n" + to_csv(",")[1:] + "  \r\nid,Text\r\n",
    "semicolons.csv": to_csv(";"),
    "a.tsv": to_csv("\t"),
    "a.parquet": to_arrow(),
    "file.arrow": to_arrow(pyarrow.ipc.new_file),
    "stream.arrow": to_arrow(pyarrow.ipc.new_stream),
}


@pytest.mark.parametrize("compression_suffix", ["", ".gz", ".zst"])
@pytest.mark.parametrize("name", TABLES)
def test_table_yields_one_document_per_row(tmp_path, name, compression_suffix):
    path = tmp_path / (name + compression_suffix)
    with pyarrow.output_stream(path) as file:  # infers the compression from the suffix
        file.write(TABLES[name].encode() if isinstance(TABLES[name], str) else TABLES[name])
    write_files(tmp_path, {"dataset_info.json": '{"features": {"text": {"dtype": "string"}}}'})
    assert load_documents(path) == load_documents(tmp_path) == DOCUMENTS


@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("a.tsv", 'n\ttext\n1\t"Wait\n2\tno\n3\ta 12"\n', ['"Wait', "no", 'a 12"']),
        ("a.tsv", 'text\tn\n"Go," I said.\t1\n"Why?"\t2\n', ['"Go," I said.', '"Why?"']),
        ("a.tsv", 'n\ttext\n1\t"a ""b"""\n2\tc\n', ['a "b"', "c"]),
        ("a.csv", "text\none, two\nthree;\tfour\n", ["one, two", "three;\tfour"]),
        ("a.csv", 'text\n"one, two"\n"three\nfour"\n', ["one, two", "three\nfour"]),
        ("a.csv", 'text\n"Go," I said.\nfine\n', ['"Go," I said.', "fine"]),
    ],
)
def test_csv_quotes_and_delimiters_in_text(tmp_path, name, content, expected):
    write_files(tmp_path, {name: content})
    chunks = list(readers.read_files([tmp_path / name], "text"))
    assert chunks[::2] == expected and not any(chunks[1::2])


def test_text_field_selects_column_and_empty_rows_are_dropped(tmp_path):
    texts = [TEXT, "", None, "two\u2028lines"]
    json_lines = "\ufeff" + "\r\n\r\n".join(json.dumps({"body": text}, ensure_ascii=False) for text in texts)
    write_files(tmp_path, {"a.jsonl": json_lines, "a.parquet": to_arrow(texts=texts, column="body")})
    for name in "a.jsonl", "a.parquet":
        assert load_documents(tmp_path / name, text_field="body") == [TEXT, "two\u2028lines"]
        with pytest.raises(UserError, match=f"{name}.*--text-field"):
            load_corpus(tmp_path / name)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", TEXT.encode("utf-16"), "a.txt is not UTF-8"),
        ("a.txt", ("plain " * 200).encode("utf-16-le"), "a.txt is not UTF-8"),
        ("a.txt", "", "is empty"),
        ("a.txt", "a few words", "too short"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "a.jsonl, line 2"),
        ("a.jsonl", '{"text": 5}', "line 1: no text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}', "line 2: the text has a lone surrogate"),
        ("a.json", '[{"text": "a"},', "not valid JSON"),
        ("a.csv", "id,text\n1,one, two", "line 2: the row has 3 cells"),
        ("a.csv", 'id,text\n1,"unclosed\n2,two', "line 3: unexpected end"),
        ("a.csv", "id,body\n1,text", "fields: id, body"),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:-30], "a.txt.gz cannot be read"),
        ("a.bin", bytes(range(1, 99)) * 9, "contains token ids"),
        ("a.tar.gz", "", "extract it"),
        ("a.parquet", "not parquet", "a.parquet is not a readable"),
        ("a.docx", "", "not plain text"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_invalid_file_raises_user_error(tmp_path, name, content, message):
    write_files(tmp_path, {name: content})
    with pytest.raises(UserError, match=message):
        load_corpus(tmp_path)


def test_parquet_memory_is_independent_of_row_group_size(tmp_path):
    path = tmp_path / "a.parquet"
    texts = [f"{i:1000}" for i in range(30_000)]  # 30 MB in one row group
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, compression="none")
    baseline = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    peak_bytes = max(
        pyarrow.total_allocated_bytes() - baseline + tracemalloc.get_traced_memory()[0]
        for _ in readers.read_files([path], "text")
    )
    tracemalloc.stop()
    assert peak_bytes < 10e6


# Token files


def test_stale_or_truncated_token_file_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOHYBRID_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "a.txt"
    path.write_text("a" * 999)
    assert load_documents(path) == ["a" * 999]
    (token_path,) = (tmp_path / "cache").glob("bytes-*.bin")
    token_path.write_bytes(b"x" * 500)
    assert load_documents(path) == ["a" * 999]
    stat = path.stat()
    time.sleep(0.02)  # exceeds the resolution of file timestamps
    path.write_text("b" * 999)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load_documents(path) == ["b" * 999]


def test_concurrent_loaders_tokenize_once(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.txt": TEXT})
    calls = []

    def read_files_slowly(*arguments):
        calls.append(arguments)
        time.sleep(0.2)
        yield from readers.read_files(*arguments)

    monkeypatch.setattr(cache, "read_files", read_files_slowly)
    with ThreadPoolExecutor(4) as pool:
        hashes = set(pool.map(lambda _: load_corpus(tmp_path).hash, range(4)))
    assert len(hashes) == len(calls) == 1


def test_memory_is_independent_of_text_size(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    write_files(tmp_path, {"a.txt": "word " * 5_000_000})
    tracemalloc.start()
    load_corpus(tmp_path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6


def test_max_tokens_warns_only_if_reached(tmp_path):
    write_files(tmp_path, {"a.txt": make_squares_text(100)})
    assert load_corpus(tmp_path, max_tokens=1000).warnings == (f"{tmp_path}: truncated at --max-tokens 1,000",)
    assert load_corpus(tmp_path, max_tokens=10**6).warnings == ()


# Stored runs


def write_released_token_file(config, reader_version, files, tokens):
    """Write a token file as releases 0.1.0 and 0.2.0 did, and return its hash."""
    stats = [(str(path), path.stat().st_size, path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in files]
    key = hash_repr((reader_version, None, stats, "bytes", config.max_tokens, "text"), 16)
    data_hash = hash_repr(tokens, 16)
    metadata = {"data": config.data, "tokens": len(tokens), "train": len(tokens) - len(tokens) // 10, "hash": data_hash}
    write_files(cache.get_cache_directory(), {f"bytes-{key}.bin": tokens, f"bytes-{key}.json": json.dumps(metadata)})
    return data_hash


def test_csv_title_rows_are_skipped_but_a_value_is_not_a_header(tmp_path):
    rows = "".join(f"{index};text;{line}\n" for index, line in enumerate(TEXT.splitlines()))
    write_files(tmp_path, {"titled.csv": f"Export;;\n\nid;type;Text\n{rows}", "other.csv": f"id;type;body\n{rows}"})
    assert load_documents(tmp_path / "titled.csv") == [line for line in TEXT.splitlines() if line]
    with pytest.raises(UserError, match="fields: id, type, body"):
        load_documents(tmp_path / "other.csv")


@pytest.mark.parametrize("reader_version, names", [(1, ["test.txt", "train.txt"]), (2, ["train.txt", "eval.csv"])])
def test_stored_corpus_loads_until_source_changes(tmp_path, reader_version, names):
    write_files(tmp_path, {name: f"A title\ntext\n{name}" + TEXT * (name == "train.txt") for name in names})
    config = make_tiny_config(data=tmp_path)
    files = sources.sort_by_path_hash(tmp_path, tmp_path.iterdir())
    tokens = make_squares_text(90 + reader_version).encode() + b"\0"
    data_hash = write_released_token_file(config, reader_version, files, tokens)

    corpus = data.load_stored_corpus(config, data_hash)
    assert bytes(corpus.train) + bytes(corpus.val) == tokens and corpus.hash == data_hash
    assert "the stored run" in corpus.notes[-1]
    assert load_documents(tmp_path) == ["A title\ntext\ntrain.txt" + TEXT]
    assert data.load_stored_corpus(config, "another hash") is None
    write_files(tmp_path, {"train.txt": TEXT})
    assert data.load_stored_corpus(config, data_hash) is None


def test_new_run_ignores_released_token_file_of_same_files(tmp_path):
    write_files(tmp_path, {"a.tsv": to_csv("\t")})
    write_released_token_file(make_tiny_config(data=tmp_path), 2, [tmp_path / "a.tsv"], b"misread " * 99)
    assert load_documents(tmp_path) == DOCUMENTS


def test_stored_corpus_is_rebuilt_for_format_1(tmp_path):
    write_files(tmp_path, {"a.jsonl": to_json_lines(DOCUMENTS * 2), "ignored.py": "pass"})
    tokens = "".join(text + "\0" for text in DOCUMENTS * 2).encode()
    corpus = data.load_stored_corpus(make_tiny_config(data=tmp_path), hashlib.sha256(tokens).hexdigest()[:16])
    assert bytes(corpus.train) + bytes(corpus.val) == tokens


def test_stored_builtin_corpus_survives_python_upgrade(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOHYBRID_CACHE", str(tmp_path / "cache"))
    write_files(tmp_path, {"old/os.py": make_squares_text(99), "new/os.py": make_squares_text(99, 1)})
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path / "old")
    stored = load_corpus("builtin")
    truncated = load_corpus("builtin", max_tokens=999)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path / "new")
    assert load_corpus("builtin").hash != stored.hash
    assert bytes(data.load_stored_corpus(make_tiny_config(), stored.hash).train) == bytes(stored.train)
    assert data.load_stored_corpus(make_tiny_config(max_tokens=999), truncated.hash).hash == truncated.hash
    assert data.load_stored_corpus(make_tiny_config(), truncated.hash) is None
    assert data.load_stored_corpus(make_tiny_config(max_tokens=999), stored.hash) is None


# The validation split


@given(
    st.lists(st.integers(0, 39), max_size=120),
    st.one_of(st.none(), st.integers(2500, 9000)),
    st.randoms(use_true_random=False),
)
def test_duplicates_do_not_leak_and_count_as_epochs(tmp_path_factory, duplicate_indices, max_tokens, random):
    texts = DOCUMENTS + [DOCUMENTS[i] for i in duplicate_indices]
    random.shuffle(texts)
    path = tmp_path_factory.mktemp("duplicates") / "a.jsonl"
    path.write_text(to_json_lines(texts))
    config = make_tiny_config(data=path, seq_len=4, max_tokens=max_tokens)
    corpus = data.load_corpus(config)
    train_bytes = bytes(corpus.train)
    val_documents = [text for text in bytes(corpus.val).split(b"\0") if text.startswith(b"Story") and len(text) >= 32]
    assert not any(text in train_bytes for text in val_documents)
    unique_token_count = len(b"\0".join(set(train_bytes.split(b"\0"))))
    assert data.count_epochs(corpus, config) == pytest.approx(12 * 6 * 4 / unique_token_count, rel=0.01)
    if not max_tokens:
        assert set(load_documents(path, seq_len=4)) == set(DOCUMENTS)
        assert any("duplicate" in warning for warning in corpus.warnings) == bool(duplicate_indices)


def test_val_data_is_removed_from_training(tmp_path):
    write_files(tmp_path, {"a.parquet": to_arrow(texts=DOCUMENTS[:35]), "b/a.parquet": to_arrow(texts=DOCUMENTS[30:])})
    corpus = load_corpus(tmp_path, val_data=tmp_path / "b")
    assert bytes(corpus.train).decode().split("\0")[:-1] == DOCUMENTS[:30]
    assert bytes(corpus.val).decode().split("\0")[:-1] == DOCUMENTS[30:]


@pytest.mark.parametrize("duplicate_count", [0, 20])
def test_notes_name_the_validation_files(tmp_path, duplicate_count):
    for i in range(12):
        texts = [f"{text} <{i}.jsonl>" for text in DOCUMENTS[:5]] + DOCUMENTS[:duplicate_count]
        write_files(tmp_path, {f"{i}.jsonl": to_json_lines(texts)})
    corpus = load_corpus(tmp_path)
    assert set(re.findall(r"\d+\.jsonl", corpus.notes[1])) == set(re.findall(r"\d+\.jsonl", bytes(corpus.val).decode()))


def test_small_overlap_is_measured_and_reported(tmp_path):
    val_text = bytes(np.random.default_rng(0).integers(97, 123, 100 * 128, np.uint8))
    write_files(tmp_path, {"a.txt": make_squares_text().encode() + val_text[: 9 * 128], "b.txt": val_text})
    corpus = load_corpus(tmp_path / "a.txt", val_data=tmp_path / "b.txt")
    assert corpus.warnings == ("9.0% of 128-token validation spans occur in the training data",)


def test_large_overlap_is_removed_from_training(tmp_path):
    write_files(tmp_path, {f"chapter {i}.txt": make_squares_text(500, 500 * i) for i in range(4)})
    write_files(tmp_path, {"book.txt": make_squares_text(2000)})
    corpus = load_corpus(tmp_path)
    assert not any(b"\n" + line in bytes(corpus.train) for line in bytes(corpus.val).splitlines()[1:-1])
    assert len(corpus.train) > 7.5 * len(corpus.val) and "removed" in corpus.warnings[-1]


def test_periodic_text_warns_of_memorization(tmp_path):
    write_files(tmp_path, {"a.txt": make_squares_text(20) * 99})
    assert re.match("100.0% .* measures memorization", load_corpus(tmp_path).warnings[-1])


# Batches


@given(st.integers(1, 9), st.integers(1, 7), st.integers(0, 99))
def test_epoch_visits_each_training_window_once(seq_len, batch_size, seed):
    corpus = Corpus(np.arange(200), np.arange(200, 230), "")
    config = make_tiny_config(seq_len=seq_len, batch_size=batch_size, seed=seed)
    window_count = 199 // seq_len
    step_count = 2 * window_count // batch_size + 1
    windows = np.concatenate([batches.get_train_batch(corpus, config, step) for step in range(step_count)])
    assert (np.diff(windows) == 1).all() and windows.max() < 200 <= batches.get_val_batch(corpus, config).min()
    first_epoch, second_epoch = windows[: 2 * window_count, 0].reshape(2, -1).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(0, window_count * seq_len, seq_len))
    assert first_epoch != second_epoch


def test_recall_loss_bound_matches_perfect_retrieval():
    config = make_tiny_config(data="recall", seq_len=64, val_tokens=10**6)
    losses = []
    for window in batches.get_val_batch(data.load_corpus(config), config).tolist():
        mapping = {}
        for key, value in zip(window[0::2], window[1::2], strict=False):
            losses += [math.log(16), 0 if key in mapping else math.log(16)]
            assert mapping.setdefault(key, value) == value
    assert np.mean(losses) == pytest.approx(recall.compute_loss_bounds(64)[0], rel=0.003)
