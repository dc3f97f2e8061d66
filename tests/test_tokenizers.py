"""Tokenizers, their cached vocabularies, and bits per byte."""

import json
import math
import os
import shutil

import pytest
from conftest import get_shared_path, get_tokenizer_or_skip, make_squares_text, make_tiny_config, train_small_tokenizer

import data
from config import UserError
from data import cache, readers, tokens, validation

TEXT = "".join(f"Line {i}: naïve café, 你好.\n\n" for i in range(60))


def load_tokens(path, tokenizer):
    config = make_tiny_config(data=path, tokenizer=tokenizer)
    files, _ = cache.list_files(config, config.data, "--data")
    return validation.read_files(config, config.data, files).tokens[:].tolist()


def train_bpe_without_decoder(path, dropout=None):
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE(unk_token="[UNK]", dropout=dropout))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator([make_squares_text()], trainers.BpeTrainer(vocab_size=60, special_tokens=["[UNK]"]))
    tokenizer.save(str(path))
    tokenizer.model.dropout = None
    return tokenizer


@pytest.mark.parametrize("name, token_count", [("gpt2", 249_887), ("cl100k_base", 253_103)])
def test_chunked_file_matches_tiktoken(monkeypatch, name, token_count):
    import tiktoken

    path = get_shared_path("text/wiki.valid.raw")
    monkeypatch.setattr(readers, "CHUNK_SIZE", 1000)
    encoding = tiktoken.get_encoding(name)
    actual = load_tokens(path, name)
    assert actual == [*encoding.encode_ordinary(path.read_text(encoding="utf-8")), encoding.eot_token]
    assert len(actual) == token_count + 1 and tokens.VOCAB_SIZES[name] == encoding.n_vocab
    assert name == "gpt2" or max(actual[:-1]) > 65535


def test_gpt2_4k_splits_only_tokens_outside_its_vocabulary():
    text = TEXT + json.__doc__
    small = get_tokenizer_or_skip("gpt2-4k")
    full = get_tokenizer_or_skip("gpt2")
    small_tokens = small.encode(text).tolist()
    remaining = iter(small_tokens)
    for token in full.encode(text).tolist():  # later merges only combine the results of earlier ones
        group = [next(remaining)]
        while len(full.decode(group)) < len(full.decode([token])):
            group.append(next(remaining))
        assert small.decode(group) == full.decode([token])
        assert (group == [token]) == (token < 4095)
    assert max(small_tokens) < small.end_of_text == 4095 and not list(remaining)


@pytest.mark.parametrize("name", ["gpt2-4k", "gpt2", "cl100k_base", "gpt-neox", "openai-community/gpt2"])
def test_special_token_text_is_encoded_as_text(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tokens, "NEOX_REPOSITORY", "openai-community/gpt2")  # the same file format
    tokenizer = get_tokenizer_or_skip(name)
    text = TEXT + "<|endoftext|> more"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    *text_tokens, last_token = load_tokens(tmp_path, name)
    assert tokenizer.decode(text_tokens).decode() == text
    assert last_token == tokenizer.end_of_text and last_token not in text_tokens


def test_row_of_million_spaces_round_trips(tmp_path):
    tokenizer = get_tokenizer_or_skip("cl100k_base")
    text = "a" + " " * 10**6 + "b " + make_squares_text()
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    assert tokenizer.decode(load_tokens(tmp_path, "cl100k_base")).decode() == text + "\n"


def test_copied_cache_provides_vocabulary_offline(tmp_path, monkeypatch):
    def download_offline():
        raise ConnectionError

    def load_from_cache(directory):
        monkeypatch.setenv("NANOHYBRID_CACHE", str(tmp_path / directory))
        environment = dict(os.environ)
        encoding = tokens.load_tiktoken_encoding.__wrapped__("gpt2")  # bypasses the in-memory cache
        assert os.environ == environment
        return encoding

    ranks = {bytes([byte]): byte for byte in range(256)} | {b"\xc3\xa9": 256}
    arguments = {"pat_str": ".", "mergeable_ranks": ranks, "special_tokens": {"<|endoftext|>": 257}}
    monkeypatch.setattr("tiktoken_ext.openai_public.ENCODING_CONSTRUCTORS", {"gpt2": lambda: arguments})
    load_from_cache("online")
    shutil.copytree(tmp_path / "online", tmp_path / "copy")
    monkeypatch.setattr("tiktoken_ext.openai_public.ENCODING_CONSTRUCTORS", {"gpt2": download_offline})
    assert load_from_cache("copy").encode("aé") == [97, 256]
    with pytest.raises(UserError, match="cannot download the gpt2 vocabulary"):
        load_from_cache("empty")


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
def test_chunked_file_matches_tokenizer_json(tmp_path, monkeypatch, style):
    reference = train_small_tokenizer(tmp_path / "tokenizer.json", style)
    reference.no_truncation()
    text = make_squares_text(400) + " naïve 你好"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    monkeypatch.setattr(readers, "MAX_UNCUT_LENGTH", 500)
    monkeypatch.setattr(readers, "MEAN_PIECE_LENGTH", 200)
    config = make_tiny_config(data=tmp_path / "a.txt", tokenizer=tmp_path / "tokenizer.json", val_tokens=10**6)
    *text_tokens, last_token = load_tokens(config.data, config.tokenizer)
    assert text_tokens == reference.encode(text, add_special_tokens=False).ids
    assert reference.id_to_token(last_token) == "</s>"

    corpus = data.load_corpus(config)
    targets = corpus.val[1 : 1 + (len(corpus.val) - 1) // 32 * 32].tolist()
    tokens_per_byte = len(targets) / len(reference.decode(targets).encode())
    assert data.compute_bits_per_byte(math.log(2), corpus, config) == pytest.approx(tokens_per_byte, rel=0.01)


@pytest.mark.parametrize("max_tokens", [None, 15_000])
def test_bits_per_byte_counts_source_bytes_without_decoder(tmp_path, max_tokens):
    reference = train_bpe_without_decoder(tmp_path / "tokenizer.json")
    documents = [make_squares_text(3, 3 * i) for i in range(400)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in documents))
    config = make_tiny_config(data=tmp_path / "a.jsonl", tokenizer=tmp_path / "tokenizer.json", max_tokens=max_tokens)
    corpus = data.load_corpus(config)
    val_ids = ",".join(map(str, corpus.val))
    val_documents = [text for text in documents if ",".join(map(str, reference.encode(text).ids)) in val_ids]
    tokens_per_byte = len(corpus.val) / sum(len(text) + 1 for text in val_documents)
    assert data.compute_bits_per_byte(math.log(2), corpus, config) == pytest.approx(tokens_per_byte, rel=0.005)


def test_bpe_dropout_is_disabled(tmp_path):
    reference = train_bpe_without_decoder(tmp_path / "tokenizer.json", dropout=0.5)
    (tmp_path / "a.txt").write_text(make_squares_text())
    assert (
        load_tokens(tmp_path / "a.txt", tmp_path / "tokenizer.json")[:-1] == reference.encode(make_squares_text()).ids
    )
