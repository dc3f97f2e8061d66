"""The token cache. Each source file is tokenized once, on all cores, into an entry of its own.

An entry is KEY.bin, the file's tokens, and KEY.idx, a record for each of its pieces. The key hashes
everything that determines the tokens, so a stale entry is never found.
"""

import hashlib
import itertools
import os
import shutil
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from config import Config, UserError
from data import hub, readers
from data.readers import Piece
from data.sources import find_files, get_hub_dataset
from data.tokens import get_tokenizer, get_tokenizer_id, get_vocab_size, is_custom
from support.files import get_cache_directory, hash_repr, hold_lock, open_atomic, read_json, write_json
from support.identity import hash_syntax, resolve_path

PIECE_DTYPE = np.dtype([("token_count", "<u4"), ("byte_count", "<u4"), ("hash", "<u8")])
READER_PATHS = [Path(__file__).with_stem(name) for name in ("cache", "readers", "tokens")]
READER_HASH = hash_repr([hash_syntax(path.read_bytes()) for path in READER_PATHS])


class SourceFile(NamedTuple):
    location: str  # a path, or an hf:// URL
    size: int
    digest: str  # of its bytes
    key: str


def list_files(config: Config, name: str, flag: str, split: str = "train") -> tuple[list[SourceFile], list[str]]:
    """The files of the source `name` in reading order, and warnings about excluded ones."""
    dataset = get_hub_dataset(name)
    warnings: list[str] = []
    if dataset:
        entries = hub.list_split(dataset, split)
    else:
        paths, warnings = find_files(name, config.text_field, flag)
        entries = hash_files(name, paths)
    options = READER_HASH, get_tokenizer_id(config.tokenizer), config.text_field, dataset and dataset.rows_are_lines
    files = []
    for location, size, digest in entries:
        key = hash_repr([digest, Path(location).suffixes[-2:], options], 24)
        files.append(SourceFile(location, size, digest, key))
    return files, warnings


def hash_files(name: str, paths: list[Path]) -> list[tuple[str, int, str]]:
    """Each file's path, size and digest. It is read again only if its size or a time changes."""
    memo_path = get_cache_directory() / f"digests-{hash_repr(resolve_path(name), 16)}.json"
    stats = {path: path.stat() for path in paths}
    keys = {path: f"{path} {x.st_size} {x.st_mtime_ns} {x.st_ctime_ns}" for path, x in stats.items()}
    with hold_lock(memo_path.with_suffix(".lock")), ThreadPoolExecutor() as pool:
        memo = read_json(memo_path) if memo_path.exists() else {}
        if new_paths := [path for path in paths if keys[path] not in memo]:
            memo |= zip(map(keys.get, new_paths), pool.map(hash_file, new_paths), strict=True)
            write_json(memo_path, {key: memo[key] for key in keys.values()})
    return [(str(path), stats[path].st_size, memo[keys[path]]) for path in paths]


def hash_file(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_token_dtype(tokenizer_name: str) -> np.dtype:
    return np.min_scalar_type(get_vocab_size(tokenizer_name) - 1)


def get_entry_path(file: SourceFile, suffix: str) -> Path:
    return get_cache_directory() / "tokens" / f"{file.key}{suffix}"


def read_index(file: SourceFile, dtype: np.dtype) -> np.ndarray | None:
    """None if the entry is missing or incomplete."""
    with suppress(FileNotFoundError):
        pieces = np.fromfile(get_entry_path(file, ".idx"), PIECE_DTYPE)
        if get_entry_path(file, ".bin").stat().st_size == pieces["token_count"].sum() * dtype.itemsize:
            return pieces
    return None


def tokenize_files(config: Config, name: str, files: list[SourceFile]) -> list[np.ndarray]:
    """Each file's index, after creating the missing entries. An error keeps finished ones."""
    dtype = get_token_dtype(config.tokenizer)
    indexes: dict = {file.key: read_index(file, dtype) for file in files}
    download_directory = get_cache_directory() / f"download-{hash_repr([x.key for x in files], 16)}"
    if any(index is None for index in indexes.values()):
        with hold_lock(download_directory.with_suffix(".lock")):  # the other ranks wait here
            missing = {file.key: file for file in files if read_index(file, dtype) is None}
            batches = (x for file in missing.values() for x in read_batches(config, name, file, download_directory))
            write_entries(list(missing.values()), encode_in_parallel(batches, config.tokenizer))
        indexes = {file.key: read_index(file, dtype) for file in files}
    return [indexes[file.key] for file in files]


def read_batches(config: Config, name: str, file: SourceFile, download_directory: Path) -> Iterator[list[Piece]]:
    """The file's pieces in batches, and then an empty batch."""
    dataset = get_hub_dataset(name)
    path = hub.download_file(file.location, download_directory) if dataset else Path(file.location)
    if not dataset and not (path.exists() and hash_file(path) == file.digest):
        raise UserError(f"{path} has changed, and its earlier tokens are not in the cache")
    batch = []
    character_count = 0
    for piece in readers.read_documents(path, config.text_field, bool(dataset and dataset.rows_are_lines)):
        batch.append(piece)
        character_count += len(piece.text)
        if character_count >= readers.CHUNK_SIZE:
            yield batch
            batch = []
            character_count = 0
    yield from [batch, []] if batch else [[]]
    shutil.rmtree(download_directory, ignore_errors=True)


def encode_in_parallel(batches: Iterator[list[Piece]], tokenizer_name: str) -> Iterator[tuple[bytes, bytes]]:
    """Each batch's tokens and index records, in order. The tokenizers release the GIL."""
    tokenizer = get_tokenizer(tokenizer_name)
    dtype = get_token_dtype(tokenizer_name)
    end_of_text = np.array([tokenizer.end_of_text], dtype).tobytes()

    def encode_batch(pieces: list[Piece]) -> tuple[bytes, bytes]:
        encoded = []
        records = []
        for text, is_first, is_last in pieces:
            # SentencePiece prepends a space to its input, which would be wrong inside a document.
            # So such a piece is encoded after a prefix, whose tokens are dropped.
            prefix = "" if is_first or not is_custom(tokenizer_name) else "a" if text[0] == " " else "a\n"
            tokens = tokenizer.encode(prefix + text)[len(tokenizer.encode(prefix)) if prefix else 0 :]
            encoded.append(tokens.astype(dtype).tobytes() + end_of_text * is_last)
            content = text.encode()
            content_hash = int.from_bytes(hashlib.sha1(content.strip()).digest()[:8])
            records.append((len(tokens) + is_last, len(content) + is_last, content_hash))
        return b"".join(encoded), np.array(records, PIECE_DTYPE).tobytes()

    thread_count = os.cpu_count() or 1
    with ThreadPoolExecutor(thread_count) as pool:
        futures: deque[Future] = deque()
        try:
            for batch in batches:
                futures.append(pool.submit(encode_batch, batch))
                if len(futures) > 4 * thread_count:
                    yield futures.popleft().result()
        except UserError:  # the earlier files are complete, so they are written first
            yield from (future.result() for future in futures)
            raise
        yield from (future.result() for future in futures)


def write_entries(files: list[SourceFile], results: Iterator[tuple[bytes, bytes]]) -> None:
    interval = 0.5 if sys.stderr.isatty() else 30  # seconds; a job's log keeps every update
    with tqdm(unit="B", unit_scale=True, delay=1, mininterval=interval, leave=False) as progress:
        for number, file in enumerate(files, 1):
            progress.set_description_str(f"tokenizing file {number} of {len(files)}", refresh=False)
            with (
                hold_lock(get_entry_path(file, ".lock")),  # another source may have the same file
                open_atomic(get_entry_path(file, ".idx")) as index_file,
                open_atomic(get_entry_path(file, ".bin")) as token_file,
            ):
                for tokens, records in itertools.takewhile(any, results):
                    token_file.write(tokens)
                    index_file.write(records)
                    progress.update(int(np.frombuffer(records, PIECE_DTYPE)["byte_count"].sum()))
        next(results, None)  # removes the last download
