"""Splitting a source's tokens into training and validation text.

A piece, which is a document or a part of a long one, is validation text if the hash of its content
is a multiple of 20. So its side depends on no source, mixture, order or earlier run.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from config import Config, UserError
from data import cache
from data.cache import SourceFile
from data.sources import get_hub_dataset

VAL_PERIOD = 20
MAX_IN_MEMORY_TOKENS = 2**24
SPAN_LENGTH = 128  # in tokens; long enough that a match is not a coincidence
MAX_MEASURED_TRAIN_TOKENS = 2**27
MAX_MEASURED_VAL_TOKENS = 2**18
BLOCK_SIZE = 2**17  # tokens hashed at a time
HASH_BASE = 0x9E3779B97F4A7C15


class TokenView:
    """Concatenated parts that stay on disk. `read_part(index, start, stop)` reads from one."""

    def __init__(self, lengths: Any, read_part: Callable, dtype: np.dtype):
        self.offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
        self.read_part = read_part
        self.dtype = dtype

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getitem__(self, key: slice) -> np.ndarray:
        start, stop, _ = key.indices(len(self))
        parts = [np.empty(0, self.dtype)]
        while start < stop:
            index = int(self.offsets.searchsorted(start, "right")) - 1
            offset, end = self.offsets[index : index + 2].tolist()
            parts.append(self.read_part(index, start - offset, min(stop, end) - offset))
            start = end
        return np.concatenate(parts)


def build_view(lengths: Any, read_part: Callable, dtype: np.dtype) -> Any:
    view = TokenView(lengths, read_part, dtype)
    return view[:] if len(view) <= MAX_IN_MEMORY_TOKENS else view


def concatenate_tokens(parts: list) -> Any:
    return build_view(list(map(len, parts)), lambda i, start, stop: parts[i][start:stop], parts[0].dtype)


class Text(NamedTuple):
    """Some files' tokens, and the index records of their pieces."""

    tokens: Any
    pieces: np.ndarray

    def select_tokens(self, mask: np.ndarray) -> Any:
        offsets = np.append(0, np.cumsum(self.pieces["token_count"], dtype=np.int64))
        starts, ends = offsets[np.flatnonzero(np.diff(mask, prepend=False, append=False))].reshape(-1, 2).T

        def read_part(index: int, start: int, stop: int) -> np.ndarray:
            return self.tokens[starts[index] + start : starts[index] + stop]

        return build_view(ends - starts, read_part, self.tokens.dtype)

    def count_tokens(self, mask: Any = slice(None)) -> int:
        return int(self.pieces["token_count"][mask].sum())

    def measure_bytes_per_token(self, mask: Any = slice(None)) -> float:
        return int(self.pieces["byte_count"][mask].sum()) / max(1, self.count_tokens(mask))

    def get_first_occurrences(self) -> np.ndarray:
        mask = np.zeros(len(self.pieces), bool)
        mask[np.unique(self.pieces["hash"], return_index=True)[1]] = True
        return mask

    def cut_at(self, token_index: int) -> tuple["Text", int]:
        """This text with a piece boundary at `token_index`, and the piece count before it."""
        ends = np.cumsum(self.pieces["token_count"], dtype=np.int64)
        index = int(ends.searchsorted(token_index))
        token_count, byte_count, content_hash = self.pieces[index].tolist()
        tail_count = int(ends[index]) - token_index
        if tail_count == 0:
            return self, index + 1
        tail_bytes = byte_count * tail_count // token_count
        pieces = np.insert(self.pieces, index + 1, (tail_count, tail_bytes, content_hash))
        pieces[index] = token_count - tail_count, byte_count - tail_bytes, content_hash
        return self._replace(pieces=pieces), index + 1


def read_files(config: Config, name: str, files: list[SourceFile], max_tokens: int | None = None) -> Text:
    """Tokenize `files`, or with `max_tokens` the first ones, doubling their number as needed."""
    file_count = 1 if max_tokens else len(files)
    while True:
        indexes = cache.tokenize_files(config, name, files[:file_count])
        lengths = [int(index["token_count"].sum()) for index in indexes]
        if file_count >= len(files) or sum(lengths) >= (max_tokens or 0):
            break
        file_count *= 2
    if sum(lengths) == 0 and not get_hub_dataset(name):
        raise UserError(f"{name} is empty: it contains no text")
    dtype = cache.get_token_dtype(config.tokenizer)
    paths = [cache.get_entry_path(file, ".bin") for file in files[:file_count]]

    def read_part(index: int, start: int, stop: int) -> np.ndarray:
        return np.fromfile(paths[index], dtype, stop - start, offset=start * dtype.itemsize)

    text = Text(build_view(lengths, read_part, dtype), np.concatenate(indexes))
    if not max_tokens or max_tokens >= sum(lengths):
        return text
    text, piece_count = text.cut_at(max_tokens)
    return text._replace(pieces=text.pieces[:piece_count])


def is_val_content(hashes: Any) -> Any:
    return hashes % VAL_PERIOD == 0


def split_text(text: Text, seq_len: int, needs_val: bool) -> tuple[Text, np.ndarray, np.ndarray]:
    """The text, and the masks of its training and its validation pieces.

    If the content rule gives less than a window or 1% of the text, the last tenth is held out.
    """
    is_val = is_val_content(text.pieces["hash"])
    if text.count_tokens(~is_val) <= seq_len:
        is_val[:] = False
    is_first = text.get_first_occurrences()
    min_val_count = max(seq_len, text.count_tokens(is_first) / 100)
    if not needs_val or text.count_tokens(is_val & is_first) > min_val_count:
        return text, ~is_val, is_val & is_first

    total = text.count_tokens()
    cut_text, piece_count = text.cut_at(total - total // 10)
    val_hashes = np.append(cut_text.pieces["hash"][piece_count:], text.pieces["hash"][is_val])
    is_val = np.isin(text.pieces["hash"], val_hashes)
    if text.count_tokens(is_val) <= total / 3:  # whole pieces, if they are short enough
        return text, ~is_val, is_val & is_first
    is_val = np.arange(len(cut_text.pieces)) >= piece_count
    is_train = ~np.isin(cut_text.pieces["hash"], val_hashes)
    if len(cut_text.pieces) > len(text.pieces):  # the beginning of the piece that was cut
        is_train[piece_count - 1] = val_hashes.tolist().count(val_hashes[0]) == 1
    return cut_text, is_train, is_val


def sample_spans(tokens: Any) -> np.ndarray:
    """The polynomial hash of each consecutive span of a training split."""
    powers = np.array([pow(HASH_BASE, x, 2**64) for x in reversed(range(SPAN_LENGTH))], np.uint64)
    stop = min(len(tokens), MAX_MEASURED_TRAIN_TOKENS) // SPAN_LENGTH * SPAN_LENGTH
    blocks = (tokens[start : min(stop, start + BLOCK_SIZE)] for start in range(0, stop + 1, BLOCK_SIZE))
    return np.concatenate([x.astype(np.uint64).reshape(-1, SPAN_LENGTH) @ powers for x in blocks])


def measure_overlap(sorted_spans: np.ndarray, val: Any) -> float:
    """The fraction of `val` that is in the sampled text, as near-duplicates and boilerplate are."""
    hashes = val[:MAX_MEASURED_VAL_TOKENS].astype(np.uint64)
    for length in (2**x for x in range(SPAN_LENGTH.bit_length() - 1)):  # a span at every offset
        hashes = hashes[:-length] * np.uint64(pow(HASH_BASE, length, 2**64)) + hashes[length:]
    if len(hashes) < SPAN_LENGTH or len(sorted_spans) == 0:
        return 0.0
    hashes = hashes[: len(hashes) // SPAN_LENGTH * SPAN_LENGTH].reshape(-1, SPAN_LENGTH)
    is_found = sorted_spans.take(sorted_spans.searchsorted(hashes), mode="clip") == hashes
    return float(is_found.any(1).mean())  # in a copy, one offset in SPAN_LENGTH was sampled
