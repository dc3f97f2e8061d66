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
MAX_MEASURED_TOKENS = 2**25  # of each split, when looking for shared spans
BLOCK_SIZE = 2**17  # tokens hashed at a time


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

    If the content rule leaves a split without one window, the last tenth is held out.
    """
    is_val = is_val_content(text.pieces["hash"])
    if text.count_tokens(~is_val) <= seq_len:
        is_val[:] = False
    if not needs_val or text.count_tokens(is_val & text.get_first_occurrences()) > seq_len:
        return text, ~is_val, is_val & text.get_first_occurrences()

    total = text.count_tokens()
    cut_text, piece_count = text.cut_at(total - total // 10)
    val_hashes = np.append(cut_text.pieces["hash"][piece_count:], text.pieces["hash"][is_val])
    is_val = np.isin(text.pieces["hash"], val_hashes)
    if text.count_tokens(is_val) <= total / 3:  # whole pieces, if they are short enough
        return text, ~is_val, is_val & text.get_first_occurrences()
    is_val = np.arange(len(cut_text.pieces)) >= piece_count
    is_train = ~np.isin(cut_text.pieces["hash"], val_hashes)
    if len(cut_text.pieces) > len(text.pieces):  # the beginning of the piece that was cut
        is_train[piece_count - 1] = val_hashes.tolist().count(val_hashes[0]) == 1
    return cut_text, is_train, is_val


def measure_overlap(train: Any, val: Any) -> float:
    """The fraction of `val`'s spans that occur in `train`: near-duplicates and boilerplate."""
    val_starts = range(0, min(len(val), MAX_MEASURED_TOKENS) + 1, BLOCK_SIZE)
    val_hashes = np.concatenate([hash_spans(val, start)[::SPAN_LENGTH] for start in val_starts])
    val_hashes, counts = np.unique(val_hashes, return_counts=True)
    bloom_filter = np.zeros(2**22, bool)  # indexed by a hash's top 22 bits
    bloom_filter[val_hashes >> 42] = True
    is_found = np.zeros(len(val_hashes), bool)
    for start in range(0, min(len(train), MAX_MEASURED_TOKENS), BLOCK_SIZE):
        hashes = hash_spans(train, start)
        hashes = hashes[bloom_filter[hashes >> 42]]
        indices = val_hashes.searchsorted(hashes).clip(max=len(val_hashes) - 1)
        is_found[indices[val_hashes[indices] == hashes]] = True
    return int(counts[is_found].sum()) / max(1, int(counts.sum()))


def hash_spans(tokens: Any, start: int) -> np.ndarray:
    """The polynomial hash of the span at each of BLOCK_SIZE offsets, by doubling the length."""
    hashes = tokens[start : start + BLOCK_SIZE + SPAN_LENGTH - 1].astype(np.uint64)
    length = 1
    while length < SPAN_LENGTH:
        hashes = hashes[:-length] * np.uint64(pow(0x9E3779B97F4A7C15, length, 2**64)) + hashes[length:]
        length *= 2
    return hashes
