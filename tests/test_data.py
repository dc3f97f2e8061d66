"""File selection, readers, token files, the validation split and batches."""

import csv
import gzip
import hashlib
import io
import json
import math
import os
import re
import shutil
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from conftest import make_squares_text, make_tiny_config
from hypothesis import given, settings
from hypothesis import strategies as st

import batches
import data
from batches import Corpus
from config import UserError
from data import cache, loading, readers, recall, sources, validation

TEXT = "".join(f"Line {i}: naïve café, 你好.\n\n" for i in range(60))
DOCUMENTS = [f'Story {i}: "naïve", he said;\n' + make_squares_text(3, 3 * i) for i in range(40)]
ROWS = [{"id": i, "text": text} for i, text in enumerate(DOCUMENTS)]


def load_corpus(path, **settings):
    return data.load_corpus(make_tiny_config(data=path, **settings))


def load_bytes(path, **settings):
    """All the tokens of a source, in reading order."""
    config = make_tiny_config(data=path, tokenizer="bytes", **settings)
    files, _ = cache.list_files(config, config.data, "--data")
    return bytes(validation.read_files(config, config.data, files).tokens[:])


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
    assert "4 files" in corpus.notes[0]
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
    files, warnings = sources.find_files(str(tmp_path))
    assert set(files) == {tmp_path / name for name in train_names}
    assert len(warnings) == bool(held_out_names)
    assert all(name.split("/")[0] in warnings[0] for name in held_out_names)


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
    names = {path.name for path in sources.find_files("builtin")[0]}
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
    assert [piece.text for piece in readers.read_documents(tmp_path / name, "text")] == expected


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
        ("a.jsonl", '{"text": [{"role": "user"}]}', "line 1: the field 'text' holds lists.*TRL"),
        ("a.parquet", to_arrow(texts=[["a"]]), "holds lists.*TRL"),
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
        for _ in readers.read_documents(path, "text")
    )
    tracemalloc.stop()
    assert peak_bytes < 10e6


# Token files


def test_stale_or_truncated_token_file_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOHYBRID_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "a.txt"
    path.write_text("a" * 999)
    assert load_documents(path) == ["a" * 999]
    (token_path,) = (tmp_path / "cache").glob("tokens/*.bin")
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

    def read_slowly(*arguments, read_documents=readers.read_documents):
        calls.append(arguments)
        time.sleep(0.2)
        yield from read_documents(*arguments)

    monkeypatch.setenv("NANOHYBRID_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(readers, "read_documents", read_slowly)
    with ThreadPoolExecutor(4) as pool:
        hashes = set(pool.map(lambda _: load_corpus(tmp_path).hash, range(4)))
    assert len(hashes) == len(calls) == 1


def test_memory_is_independent_of_text_size(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    write_files(tmp_path, {"a.txt": make_squares_text(800_000)})
    monkeypatch.setattr(validation, "MAX_IN_MEMORY_TOKENS", 1000)
    monkeypatch.setattr(validation, "MAX_MEASURED_TRAIN_TOKENS", 10**6)
    tracemalloc.start()
    load_corpus(tmp_path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6


def test_max_tokens_warns_only_if_reached(tmp_path):
    write_files(tmp_path, {"a.txt": make_squares_text(100)})
    assert load_corpus(tmp_path, max_tokens=1000).warnings == (f"{tmp_path}: truncated at --max-tokens 1,000",)
    assert load_corpus(tmp_path, max_tokens=10**6).warnings == ()


def test_csv_title_rows_are_skipped_but_a_value_is_not_a_header(tmp_path):
    rows = "".join(f"{index};text;{line}\n" for index, line in enumerate(TEXT.splitlines()))
    write_files(tmp_path, {"titled.csv": f"Export;;\n\nid;type;Text\n{rows}", "other.csv": f"id;type;body\n{rows}"})
    assert load_documents(tmp_path / "titled.csv") == [line for line in TEXT.splitlines() if line]
    with pytest.raises(UserError, match="fields: id, type, body"):
        load_documents(tmp_path / "other.csv")


def test_only_new_files_are_tokenized_and_an_error_keeps_the_finished_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOHYBRID_CACHE", str(tmp_path / "cache"))
    write_files(tmp_path / "a", {f"{i}.txt": text for i, text in enumerate(DOCUMENTS)})
    last_file = sources.find_files(str(tmp_path / "a"))[0][-1]
    last_file.write_bytes(b"\xff")
    with pytest.raises(UserError, match="not UTF-8"):
        load_corpus(tmp_path / "a")
    last_file.write_text("repaired")
    spy = Mock(wraps=readers.read_documents)
    monkeypatch.setattr(readers, "read_documents", spy)
    corpus = load_corpus(tmp_path / "a")
    assert load_corpus((tmp_path / "a").rename(tmp_path / "moved")).hash == corpus.hash
    assert spy.call_count == 1
    assert sum(x.stat().st_size for x in tmp_path.glob("cache/**/*.bin")) == len(load_bytes(tmp_path / "moved"))


@given(st.integers(1, 40_000), st.sampled_from([" ", "\n", ""]), st.integers(0, 999))
def test_cuts_depend_only_on_the_content(chunk_size, separator, start):
    text = make_squares_text(5000).replace("\n", separator)
    chunk_size = max(chunk_size, 500)
    pieces = list(readers.split_document(text[i : i + chunk_size] for i in range(0, len(text), chunk_size)))
    assert pieces == list(readers.split_document([text])) and "".join(x.text for x in pieces) == text
    assert [x.is_last for x in pieces] == [x.is_first for x in pieces][::-1] == [False] * (len(pieces) - 1) + [True]
    if separator == "\n":
        later_pieces = list(readers.split_document([text[start:]]))
        assert len(pieces) > 8 and later_pieces[-6:] == pieces[-6:]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.integers(0, 60), st.integers(0, 60))
def test_token_view_slices_like_the_concatenation(lengths, start, stop):
    parts = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    view = validation.TokenView(lengths, lambda i, start, stop: parts[i][start:stop], parts[0].dtype)
    assert view[start:stop].tolist() == list(range(sum(lengths)))[start:stop]


def test_large_directory_is_read_as_far_as_the_run_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOHYBRID_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setitem(loading.MIN_GROUP_SIZES, "local", (2, 1))
    monkeypatch.setattr(validation, "MAX_IN_MEMORY_TOKENS", 100)
    write_files(tmp_path, {f"{i}.jsonl": to_json_lines(make_documents(100 * i, 100)) for i in range(20)})

    def load_run(steps):
        config = make_tiny_config(data=tmp_path, steps=steps)
        corpus = data.load_corpus(config)
        windows = [bytes(row) for step in range(steps) for row in batches.get_train_batch(corpus, config, step)]
        return corpus.hash, windows, len(list(tmp_path.glob(".cache/tokens/*.bin"))), data.count_epochs(corpus, config)

    short, long, whole = map(load_run, (9, 200, 900))
    assert short[0] == long[0] == whole[0] and whole[1][: len(long[1])] == long[1]
    assert len(set(long[1])) == len(long[1]) and (short[2], long[2], whole[2]) == (2, 10, 20)
    assert whole[3] == pytest.approx(900 * 6 * 32 / (0.95 * 2000 * 48), rel=0.05)
    sources.find_files(str(tmp_path))[0][-1].write_text(to_json_lines(make_documents(5000, 100)))
    assert load_corpus(tmp_path).hash != short[0]


# The validation split


def make_documents(start, count):
    return [f"<{i:05}> is the number of this document, [{i:05}]" for i in range(start, start + count)]


def list_documents(tokens):
    return re.findall(r"<\d+>[^\0]*\]", bytes(tokens[:]).decode())


DOCUMENT_RANGES = st.tuples(st.integers(0, 300), st.sampled_from([12, 30, 200]), st.sampled_from([1, 3]))
RUNS = st.tuples(st.sets(st.integers(0, 3), min_size=1, max_size=3), st.sampled_from([None, None, None, 0]))


@settings(max_examples=100)
@given(st.lists(DOCUMENT_RANGES, min_size=4, max_size=4, unique=True), st.lists(RUNS, min_size=1, max_size=4))
def test_no_validation_document_is_trained_on_by_a_run_or_its_parents(tmp_path_factory, ranges, chain):
    directory = tmp_path_factory.mktemp("overlapping")
    for index, (start, count, stride) in enumerate(ranges):
        documents = make_documents(start, count * stride)[::stride]
        write_files(directory, {f"{index}.jsonl": to_json_lines(documents + documents[:3])})
    trained = set()
    parent_hashes = []
    for indices, val_index in chain:
        mixture = ",".join(f"{directory}/{index}.jsonl=1" for index in indices)
        val_data = None if val_index is None else directory / f"{val_index}.jsonl"
        config = make_tiny_config(data=mixture, val_data=val_data, seq_len=8, tokenizer="bytes")
        try:
            corpus = data.load_corpus(config)
            loading.require_unseen_validation(config, corpus, parent_hashes)
        except UserError as error:  # only where the content rule does not apply
            assert val_data or any(ranges[index][1] < 200 for run, _ in chain for index in run), error
            continue
        trained |= {x for component in corpus.components for x in list_documents(component.corpus.train)}
        validated = {x for component in corpus.components for x in list_documents(component.corpus.val)}
        assert validated and trained and not validated & trained
        parent_hashes.append(corpus.hash)


def test_directory_of_two_corpora_is_validated_in_proportion(tmp_path):
    write_files(
        tmp_path,
        {"a.jsonl": to_json_lines(make_documents(0, 6000)), "b.jsonl": to_json_lines(make_documents(10000, 2000))},
    )
    documents = list_documents(load_corpus(tmp_path).val)
    assert len(documents) == pytest.approx(400, rel=0.15)
    assert sum(x < "<1" for x in documents) / len(documents) == pytest.approx(0.75, abs=0.06)


def test_duplicates_count_as_epochs(tmp_path):
    write_files(tmp_path, {"a.jsonl": to_json_lines(make_documents(0, 500) * 2)})
    corpus = load_corpus(tmp_path)
    assert data.count_epochs(corpus, make_tiny_config()) == pytest.approx(12 * 6 * 32 / (len(corpus.train) / 2))
    assert "50.0% of the tokens are in duplicate documents" in corpus.warnings[0]


@given(st.integers(0, 9999))
def test_one_short_document_of_any_hash_holds_out_its_last_tenth(tmp_path_factory, start):
    path = tmp_path_factory.mktemp("short") / "a.txt"
    path.write_text(make_squares_text(100, start))
    tokens = path.read_bytes() + b"\0"
    corpus = load_corpus(path)
    assert (bytes(corpus.train) + bytes(corpus.val), len(corpus.val)) == (tokens, len(tokens) // 10)
    assert "too small to be split by content" in corpus.notes[1]


def test_val_data_is_removed_from_training(tmp_path):
    write_files(tmp_path, {"a.parquet": to_arrow(texts=DOCUMENTS[:35]), "b/a.parquet": to_arrow(texts=DOCUMENTS[30:])})
    corpus = load_corpus(tmp_path, val_data=tmp_path / "b")
    trained = set(bytes(corpus.train).decode().split("\0")[:-1])
    assert trained <= set(DOCUMENTS[:30]) and len(trained) > 24
    assert bytes(corpus.val).decode().split("\0")[:-1] == DOCUMENTS[30:]


def test_overlap_of_near_duplicates_is_measured_and_reported(tmp_path):
    val_text = bytes(np.random.default_rng(0).integers(97, 123, 100 * 128, np.uint8))
    write_files(tmp_path, {"a.txt": make_squares_text(99).encode() + val_text[: 9 * 128], "b.txt": val_text})
    (warning,) = load_corpus(tmp_path / "a.txt", val_data=tmp_path / "b.txt").warnings
    percentage = re.search(r": (\S+)% of 128-token validation spans occur in the training data$", warning)[1]
    assert float(percentage) == pytest.approx(9, abs=1)


def test_book_and_its_chapters_hold_out_the_same_passages(tmp_path):
    write_files(tmp_path, {f"chapter {i}.txt": make_squares_text(10_000, 10_000 * i) for i in range(4)})
    write_files(tmp_path, {"book.txt": make_squares_text(40_000)})
    corpus = load_corpus(tmp_path)
    val_numbers, train_numbers = (
        set(map(int, re.findall(rb"(?m)^\d+(?= squared is \d+\.)", bytes(x)))) for x in (corpus.val, corpus.train)
    )
    assert len(val_numbers - train_numbers) > 1500
    # Only the first and the last piece of a chapter are cut differently in the book.
    assert all(min(x % 10_000, -x % 10_000) < 1000 for x in val_numbers & train_numbers)


def test_periodic_text_warns_of_memorization(tmp_path):
    write_files(tmp_path, {"a.txt": make_squares_text(20) * 30})
    assert re.search("100.0% .* measures memorization", load_corpus(tmp_path).warnings[-1])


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


def test_text_that_another_source_or_a_parent_cuts_differently_gets_a_warning(tmp_path):
    write_files(tmp_path, {f"chapters/{i}.txt": make_squares_text(200, 200 * i) for i in range(100)})
    write_files(tmp_path, {"book.txt": make_squares_text(20_000)})
    mixture = load_corpus(f"{tmp_path}/book.txt=1,{tmp_path}/chapters=1")
    assert sum("measures memorization" in warning for warning in mixture.warnings) == 2
    config = make_tiny_config(data=tmp_path / "chapters")
    (warning,) = loading.require_unseen_validation(
        config, data.load_corpus(config), [load_corpus(tmp_path / "book.txt").hash]
    )
    assert re.search(r"9\d.\d% .* a parent run's training data", warning)


def test_parent_check_is_exact_for_cut_documents_and_needs_no_tokens(tmp_path, monkeypatch):
    def check(parent, **settings):
        config = make_tiny_config(**settings)
        return loading.require_unseen_validation(config, data.load_corpus(config), [parent.hash])

    monkeypatch.setenv("NANOHYBRID_CACHE", str(tmp_path / "cache"))
    write_files(tmp_path, {"small.txt": make_squares_text(500), "other.txt": make_squares_text(500, 7000)})
    small, other = tmp_path / "small.txt", tmp_path / "other.txt"
    parent = load_corpus(small)
    shutil.rmtree(tmp_path / "cache" / "tokens")
    assert check(parent, data=f"{small}=1,{other}=1") == []
    for changes in dict(data=other, val_data=small), dict(data=small, max_tokens=6000):
        with pytest.raises(UserError, match="a parent run trained on 1 validation document"):
            check(parent, **changes)


def test_one_tiny_validation_document_is_not_the_whole_split(tmp_path):
    readme = next(x for x in map(make_squares_text, [3] * 999, range(999)) if hash_document(x) % 20 == 0)
    texts = [x for x in map(make_squares_text, [400] * 20, range(0, 8000, 400)) if hash_document(x) % 20]
    write_files(tmp_path, {f"{i}.txt": text for i, text in enumerate([readme, *texts[:10]])})
    assert len(load_corpus(tmp_path).val) > 5000


def hash_document(text):
    return int.from_bytes(hashlib.sha1(text.strip().encode()).digest()[:8])
