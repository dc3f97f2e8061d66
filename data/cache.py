"""Token files. Text is tokenized once, in parallel and in bounded memory, and memory-mapped afterwards."""

import hashlib
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

from config import UserError
from data.files import get_cache_directory
from data.readers import CHUNK_SIZE, TextStream, read_files
from data.sources import FileSelection, find_files, get_hub_dataset
from data.tokens import get_tokenizer, get_tokenizer_id, get_vocab_size, is_custom, is_lossy
from support.files import hash_repr, hold_lock, open_atomic, write_json
from support.identity import hash_syntax

MAX_VAL_TOKENS = 2**20  # caps the validation split, which is otherwise the last tenth
FIRST_HUB_TOKENS = 2**24  # of a streamed dataset. They identify it, and end in its validation split
# Part of the cache key, so that an edit to the code that produces tokens takes effect.
READER_MODULES = "cache files hub readers tables tokens validation".split()
READER_HASH = hash_repr([hash_syntax(Path(__file__).with_stem(name).read_bytes()) for name in READER_MODULES])
SEGMENT_PATTERN = re.compile(r"(?s).{256,}?\w(?= \w)|.+")  # about 256 characters, ending between two words


class TokenFile(NamedTuple):
    path: Path
    tokens: np.ndarray
    metadata: dict  # the content of its .json sidecar
    selection: FileSelection | None = None  # the local files that it was made from
    warnings: tuple[str, ...] = ()

    @property
    def train(self) -> np.ndarray:
        return self.tokens[: self.metadata["train"]]

    @property
    def val(self) -> np.ndarray:
        return self.tokens[self.metadata["train"] :]


def tokenize_source(
    data: str,
    tokenizer_name: str,
    text_field: str,
    max_tokens: int | None,
    flag: str = "--data",
    revision: str | None = None,
) -> TokenFile:
    """Tokenize the source `data`, or open its cached tokens."""
    val_stream = None
    selection = None
    limit = max_tokens
    if dataset := get_hub_dataset(data):
        from data import hub

        limit = max_tokens or (FIRST_HUB_TOKENS if dataset.is_streamed else None)
        version = (dataset.path, dataset.name, revision or hub.get_revision(dataset.path))
        source_key: tuple = (READER_HASH, version, dataset.rows_are_lines, dataset.validation)
        streams = [hub.read_split(*version, "train", text_field, dataset.rows_are_lines)]
        if dataset.validation:
            val_stream = hub.read_split(*version, dataset.validation, text_field, dataset.rows_are_lines)
    else:
        selection = find_files(data, text_field, flag)
        source_key = (READER_HASH, get_file_stats(selection.files))
        streams = [read_files([path], text_field) for path in selection.files]

    path = get_token_path(source_key, tokenizer_name, limit, text_field)
    token_file = tokenize_streams(path, data, tokenizer_name, limit, streams, val_stream)
    warnings = selection.warnings if selection else []
    if max_tokens == len(token_file.train if val_stream else token_file.tokens):
        warnings = [*warnings, f"{data}: truncated at --max-tokens {max_tokens:,}"]
    metadata = token_file.metadata | {"data": data}  # the cached value may spell the path differently
    return TokenFile(path, token_file.tokens, metadata, selection, tuple(warnings))


def get_file_stats(files: list[Path]) -> list[tuple]:
    """Detects a modified file without reading it."""
    stats = {path: path.stat() for path in files}
    return [(str(path), stats[path].st_size, stats[path].st_mtime_ns, stats[path].st_ctime_ns) for path in stats]


def get_token_path(source_key: tuple, tokenizer_name: str, max_tokens: int | None, text_field: str) -> Path:
    """The file name hashes every input that determines the tokens, so a stale file is never found."""
    tokenizer_id = get_tokenizer_id(tokenizer_name)
    key = hash_repr((*source_key, tokenizer_id, max_tokens, text_field), 16)
    return get_cache_directory() / f"{tokenizer_id}-{key}.bin"


def get_token_dtype(tokenizer_name: str) -> np.dtype:
    return np.min_scalar_type(get_vocab_size(tokenizer_name) - 1)


def get_train_size(token_count: int) -> int:
    return token_count - min(token_count // 10, MAX_VAL_TOKENS)


def tokenize_streams(
    path: Path,
    data: str,
    tokenizer_name: str,
    max_tokens: int | None,
    streams: list[TextStream],
    val_stream: TextStream | None = None,
) -> TokenFile:
    """Open the token file at `path`. The streams are consumed only if it has to be created."""
    dtype = get_token_dtype(tokenizer_name)
    document_counts = [0] * len(streams)

    def concatenate_streams() -> TextStream:
        for index, stream in enumerate(streams):
            for chunk in stream:
                if chunk is None:
                    document_counts[index] += 1
                elif tokenizer_name == "bytes":  # which encodes NUL as end-of-text
                    document_counts[index] += chunk.count("\0")
                yield chunk

    def write_streams(file: BinaryIO) -> dict:
        chunk_sizes: list | None = [] if is_custom(tokenizer_name) and is_lossy(get_tokenizer(tokenizer_name)) else None
        token_count = write_tokens(file, concatenate_streams(), tokenizer_name, dtype, max_tokens, chunk_sizes)
        if token_count == 0:
            raise UserError(f"{data} is empty: it contains no text")
        metadata: dict = {"data": data, "train": get_train_size(token_count), "document_counts": document_counts}
        if val_stream:
            metadata |= {"train": token_count, "own_val": True}
            token_count += write_tokens(file, val_stream, tokenizer_name, dtype, None, chunk_sizes)
        if chunk_sizes:
            token_offsets, byte_offsets = np.concatenate([[(0, 0)], *chunk_sizes]).cumsum(0).T
            train_bytes, total_bytes = np.interp([metadata["train"], token_count], token_offsets, byte_offsets).tolist()
            metadata["bytes_per_token"] = total_bytes / token_count
            metadata["val_bytes_per_token"] = (total_bytes - train_bytes) / max(1, token_count - metadata["train"])
        return metadata

    return ensure_token_file(path, dtype, write_streams)


def ensure_token_file(path: Path, dtype: np.dtype, write: Callable[[BinaryIO], dict]) -> TokenFile:
    """Open a token file. If it is missing or incomplete, `write` first writes the tokens and returns metadata."""
    with hold_lock(path.with_suffix(".lock")):  # one process writes while the others wait
        if token_file := open_token_file(path, dtype):
            return token_file
        with open_atomic(path) as file:
            metadata = write(file)
        with open(path, "rb") as file:
            content_hash = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        token_count = path.stat().st_size // dtype.itemsize
        metadata |= {"format": 1, "dtype": dtype.name, "tokens": token_count, "hash": content_hash}
        write_json(path.with_suffix(".json"), metadata)
    return TokenFile(path, map_tokens(path, dtype), metadata)


def open_token_file(path: Path, dtype: np.dtype) -> TokenFile | None:
    """None if the file or its sidecar is missing or incomplete."""
    try:
        metadata = json.loads(path.with_suffix(".json").read_bytes())
        is_complete = path.stat().st_size == metadata["tokens"] * dtype.itemsize
    except (FileNotFoundError, ValueError):
        return None
    return TokenFile(path, map_tokens(path, dtype), metadata) if is_complete else None


def map_tokens(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def write_tokens(
    file: BinaryIO,
    stream: TextStream,
    tokenizer_name: str,
    dtype: np.dtype,
    max_tokens: int | None,
    chunk_sizes: list[np.ndarray] | None = None,
) -> int:
    """Return the number of tokens written.

    If `chunk_sizes` is given, arrays of (token count, byte count) for short chunks of the text are appended to it.
    """
    if chunk_sizes is not None:
        stream = split_into_segments(stream)
    token_count = 0
    with tqdm(desc="tokenizing", total=max_tokens, unit=" tokens", unit_scale=True, delay=1, leave=False) as progress:
        for chunks, encoded in encode_in_parallel(stream, tokenizer_name):
            tokens = np.concatenate(encoded)[: None if max_tokens is None else max_tokens - token_count]
            file.write(tokens.astype(dtype).data)
            token_count += len(tokens)
            progress.update(len(tokens))
            if chunk_sizes is not None:
                byte_counts = [1 if chunk is None else len(chunk.encode()) for chunk in chunks]
                sizes = np.column_stack([list(map(len, encoded)), byte_counts])
                chunk_sizes.append(sizes[sizes[:, 0].cumsum() - sizes[:, 0] < len(tokens)])
            if token_count == max_tokens:
                break
    return token_count


def split_into_segments(stream: TextStream) -> TextStream:
    for chunk in stream:
        yield from SEGMENT_PATTERN.findall(chunk) if chunk else [chunk]


def encode_in_parallel(stream: TextStream, tokenizer_name: str) -> Iterator[tuple[list, list[np.ndarray]]]:
    """Yield batches of chunks with each chunk's tokens, in order. The tokenizers release the GIL."""
    tokenizer = get_tokenizer(tokenizer_name)
    thread_count = min(32, os.cpu_count() or 1)
    end_of_text = np.array([tokenizer.end_of_text], np.uint32)
    # SentencePiece prepends a space to its input. To avoid that in the middle of a document,
    # encode the chunk after a dummy word and drop that word's tokens.
    prefix = "a" if is_custom(tokenizer_name) else ""
    prefix_length = len(tokenizer.encode(prefix))

    def encode_chunk(previous: str | None, chunk: str | None) -> np.ndarray:
        if chunk is None:
            return end_of_text
        if previous is not None and chunk.startswith(" "):
            return tokenizer.encode(prefix + chunk)[prefix_length:]
        return tokenizer.encode(chunk)

    def encode_batch(previous: str | None, chunks: list[str | None]) -> tuple[list, list[np.ndarray]]:
        return chunks, list(map(encode_chunk, [previous, *chunks], chunks))

    with ThreadPoolExecutor(thread_count) as pool:
        futures: deque[Future] = deque()
        batch: list[str | None] = []
        previous = None  # the chunk before `batch`
        character_count = 0
        for chunk in stream:
            batch.append(chunk)
            character_count += len(chunk or "")
            if character_count >= CHUNK_SIZE:
                futures.append(pool.submit(encode_batch, previous, batch))
                batch, previous, character_count = [], chunk, 0
            if len(futures) > 2 * thread_count:
                yield futures.popleft().result()
        if batch:
            futures.append(pool.submit(encode_batch, previous, batch))
        yield from (future.result() for future in futures)
