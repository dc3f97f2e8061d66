"""Finding a stored run's tokens when the current readers, Python version or hub revision would yield others.

A token file's name hashes the list of source files with their sizes and timestamps. Rebuilding that list as an earlier
release selected it finds the file, and only if no source file has changed.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from batches import Corpus
from config import Config, UserError
from data import cache, readers, sources
from data.cache import TokenFile
from data.files import get_cache_directory, get_format_suffix
from data.tokens import get_tokenizer, get_tokenizer_id, is_custom
from data.validation import build_corpus

FORMAT_1_SUFFIXES = (".txt", ".md", ".jsonl", ".parquet")
EARLIER_HUB_TOKENS = 500_000_000  # the default --max-tokens before 0.4.0
STORED_TOKENS_NOTE = "continuing with the tokens that the stored run used; a new run would read --data differently"


def find_corpus(config: Config, tokenizer_name: str, data_hash: str) -> Corpus | None:
    with suppress(UserError, UnicodeError, FileNotFoundError):  # the source is missing or unreadable
        for corpus in iterate_corpora(config, tokenizer_name):
            if corpus.hash == data_hash:
                notes = (*corpus.notes, STORED_TOKENS_NOTE)
                return replace(corpus, notes=notes, warnings=(*corpus.warnings, STORED_TOKENS_NOTE))
    return None


def iterate_corpora(config: Config, tokenizer_name: str) -> Iterator[Corpus]:
    """Yield each corpus that `config` may have produced, the cheapest first."""
    if config.data == "recall":
        return
    has_format_1_settings = not config.val_data and not is_custom(tokenizer_name)
    val_sources: list = [None]
    if config.val_data:
        val_sources = list(iterate_token_files(config.val_data, tokenizer_name, config.text_field, None))
    for source in iterate_token_files(config.data, tokenizer_name, config.text_field, config.max_tokens):
        for val_source in val_sources:
            yield build_corpus(source, val_source, tokenizer_name)
        if has_format_1_settings:  # format 1 did not deduplicate
            yield Corpus(source.train, source.val, source.metadata["hash"])
    if has_format_1_settings:
        source = tokenize_as_format_1(config, tokenizer_name)
        yield Corpus(source.train, source.val, source.metadata["hash"])


def iterate_token_files(data: str, tokenizer_name: str, text_field: str, max_tokens: int | None) -> Iterator[TokenFile]:
    """Yield the cached token files of the source `data`."""
    dtype = cache.get_token_dtype(tokenizer_name)
    if sources.is_local(data):
        files = list_format_2_files(data, text_field)
        reader_version = 1 if all(path.suffix.lower() in FORMAT_1_SUFFIXES for path in files) else 2
        key = (reader_version, None, cache.get_file_stats(files))
        path = cache.get_token_path(key, tokenizer_name, max_tokens, text_field)
        if token_file := cache.open_token_file(path, dtype):
            yield token_file
        with suppress(UserError):  # the current tokens: only one of --data and --val-data may differ
            yield cache.tokenize_source(data, tokenizer_name, text_field, max_tokens)
        return

    # Another Python's files and another hub revision are unknown, so the sidecars are searched instead.
    dataset = sources.get_hub_dataset(data)
    earlier_limit = EARLIER_HUB_TOKENS if dataset and dataset.is_streamed else None
    token_limit = max_tokens or earlier_limit or math.inf
    end_of_text = None if dataset and dataset.rows_are_lines else get_tokenizer(tokenizer_name).end_of_text
    for path in sorted(get_cache_directory().glob(f"{get_tokenizer_id(tokenizer_name)}-*.bin")):
        token_file = cache.open_token_file(path, dtype)
        if token_file and token_file.metadata["data"] == data:
            tokens = token_file.train if dataset and dataset.validation else token_file.tokens
            is_untruncated = len(tokens) < token_limit and end_of_text in (None, tokens[-1])
            if is_untruncated or len(tokens) == token_limit:
                yield token_file
    if earlier_limit and not max_tokens:
        yield cache.tokenize_source(data, tokenizer_name, text_field, earlier_limit)


def list_format_2_files(data: str, text_field: str) -> list[Path]:
    """Release 0.2.0 recognized fewer held-out splits."""
    root, candidates = sources.list_candidates(data, "--data")

    def is_named_split(path: Path, pattern: str) -> bool:
        is_match = re.search(rf"(\b|_)({pattern})(\b|_)", path.relative_to(root).as_posix())
        return bool(is_match) and get_format_suffix(path) in readers.TABLE_SUFFIXES

    excluded = set(sources.find_generated_files(candidates))
    train_files = {path for path in candidates if is_named_split(path, "train")}
    if train_files:
        excluded |= {path for path in candidates if is_named_split(path, "val|valid|validation|dev|test")} - train_files
    is_only_file = len(candidates) == 1
    files = [path for path in set(candidates) - excluded if not readers.get_skip_reason(path, text_field, is_only_file)]
    return sources.sort_by_path_hash(root, files)


def tokenize_as_format_1(config: Config, tokenizer_name: str) -> TokenFile:
    """Open the token file of release 0.1.0, or rebuild it."""
    if not sources.is_local(config.data):
        return cache.tokenize_source(config.data, tokenizer_name, config.text_field, config.max_tokens)
    root = Path(config.data).expanduser().resolve()
    files = [root] if root.is_file() else sources.sort_by_path_hash(root, list_format_1_files(root))
    streams = [
        readers.read_files([path], config.text_field)
        if path.suffix.lower() in FORMAT_1_SUFFIXES
        else readers.read_text(path)
        for path in files
    ]
    key = (1, None, cache.get_file_stats(files))
    token_path = cache.get_token_path(key, tokenizer_name, config.max_tokens, config.text_field)
    return cache.tokenize_streams(token_path, config.data, tokenizer_name, config.max_tokens, streams)


def list_format_1_files(root: Path) -> Iterator[Path]:
    """Release 0.1.0 read only FORMAT_1_SUFFIXES, and followed every symlink."""
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        if directory != str(root) and ({"config.json", "log.jsonl"} <= set(names) or "sweep.json" in names):
            subdirectories.clear()
            continue
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        for name in names:
            if not name.startswith(".") and name.lower().endswith(FORMAT_1_SUFFIXES):
                yield Path(directory, name)
