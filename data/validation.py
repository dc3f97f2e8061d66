"""Splitting tokens into training and validation data without leakage.

The validation split is the end of the source, or --val-data. Two passes follow. The first removes duplicate documents
that would be in both splits. The second finds validation spans inside other training documents.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

import numpy as np

from batches import Corpus
from data.cache import TokenFile, ensure_token_file, get_train_size
from data.sources import format_file_total, format_paths
from data.tokens import get_tokenizer, get_tokenizer_id, is_custom
from support.files import hash_repr
from support.formatting import format_count

SPLIT_VERSION = 2  # part of the cache key: increment it when the split or its metadata changes
BLOCK_SIZE = 2**17  # tokens processed at a time
SPAN_LENGTH = 128  # in tokens; long enough that a match is not a coincidence
MAX_OVERLAP = 0.1  # the fraction of validation spans tolerated as boilerplate, such as license headers
MIN_WARNING_FRACTION = 0.01  # of overlapping spans, or of duplicate tokens
MIN_PREFIX_LENGTH = 32  # a truncated document with fewer tokens may match another by coincidence


def build_corpus(source: TokenFile, val_source: TokenFile | None, tokenizer_name: str) -> Corpus:
    split = split_tokens(source, val_source, tokenizer_name)
    metadata = split.metadata
    notes = [
        f"{token_file.metadata['data']}: read {format_file_total(token_file.selection.files)}"
        for token_file in (source, val_source)
        if token_file and token_file.selection
    ]
    if source.selection and len(source.selection.files) > 1 and not val_source:
        # Map the validation split's first and last documents to the files that contain them.
        first, last = np.searchsorted(np.cumsum(source.metadata["document_counts"]), metadata["val_documents"], "right")
        names = format_paths(source.selection.root, source.selection.files[first : last + 1])
        notes.append(f"the validation split is the last {len(split.val):,} tokens, from {names}")

    warnings = [*source.warnings, *(val_source.warnings if val_source else ()), *metadata["warnings"]]
    if 1 - metadata["distinct"] >= MIN_WARNING_FRACTION:
        warnings.append(f"{1 - metadata['distinct']:.1%} of the training tokens are in duplicate documents")
    if overlap := metadata["overlap"]:
        message = f"{overlap:.1%} of {SPAN_LENGTH}-token validation spans occur in the training data"
        message += ", so val_loss measures memorization" if overlap > MAX_OVERLAP else ""
        (warnings if overlap >= MIN_WARNING_FRACTION else notes).append(message)

    return Corpus(
        split.train,
        split.val,
        metadata["hash"],
        unique_fraction=metadata["distinct"],
        notes=(*notes, *warnings),
        warnings=tuple(warnings),
        val_bytes_per_token=(
            val_source.metadata.get("bytes_per_token") if val_source else source.metadata.get("val_bytes_per_token")
        ),
    )


def split_tokens(source: TokenFile, val_source: TokenFile | None, tokenizer_name: str) -> TokenFile:
    def write_deduplicated(file: BinaryIO) -> dict:
        end_of_text = get_tokenizer(tokenizer_name).end_of_text
        if val_source:
            train = source.train if "own_val" in source.metadata else source.tokens
            return remove_val_documents(train, val_source.tokens, end_of_text, file)
        return deduplicate_documents(source, end_of_text, file)

    tokenizer_id = get_tokenizer_id(tokenizer_name)
    val_hash = val_source.metadata["hash"] if val_source else None
    key = hash_repr((SPLIT_VERSION, source.metadata["hash"], source.metadata["train"], val_hash, tokenizer_id), 16)
    split = apply_cached_pass(source, f"documents-{key}", write_deduplicated)
    split = apply_cached_pass(
        split, f"spans-{key}", partial(remove_overlapping_spans, split.train, split.val, split.metadata)
    )
    if val_source or is_custom(tokenizer_name):  # then the tokens alone do not identify the data
        split.metadata["hash"] = hash_repr((split.metadata["hash"], split.metadata["train"], tokenizer_id), 16)
    return split


def apply_cached_pass(source: TokenFile, name: str, write: Callable[[BinaryIO], dict]) -> TokenFile:
    """A pass that changes no token writes an empty file, so that `source` is not copied."""
    result = ensure_token_file(source.path.with_name(f"{name}.bin"), source.tokens.dtype, write)
    if len(result.tokens):
        return result
    return TokenFile(source.path, source.tokens, result.metadata | {"hash": source.metadata["hash"]})


def deduplicate_documents(source: TokenFile, end_of_text: int, file: BinaryIO) -> dict:
    """If a document is in both splits, keep only the first occurrence of every document and split again."""
    offsets, first_indices = find_first_occurrences(source.tokens, end_of_text)
    lengths = np.diff(offsets)
    train_size = len(source.train)
    is_duplicate = first_indices != np.arange(len(first_indices))
    is_val = offsets[1:] > train_size
    if (is_duplicate & is_val & (offsets[first_indices] < train_size)).any():
        train_size = get_train_size(write_documents(file, source.tokens, offsets, ~is_duplicate))
        is_val = ~is_duplicate & (np.cumsum(lengths * ~is_duplicate) > train_size)
        count = format_count(int(is_duplicate.sum()), "duplicate document")
        metadata: dict = {"distinct": 1.0, "warnings": [f"removed {count}, since some were in both splits"]}
    else:
        duplicate_fraction = lengths[is_duplicate & ~is_val].sum() / max(1, train_size)
        metadata = {"distinct": float(1 - duplicate_fraction), "warnings": []}
    val_documents = [int(is_val.argmax()), int(len(is_val) - 1 - is_val[::-1].argmax())]  # the first and last index
    return metadata | {"train": train_size, "val_documents": val_documents}


def remove_val_documents(
    train: np.ndarray, val: np.ndarray, end_of_text: int, file: BinaryIO, must_write: bool = True
) -> dict:
    offsets = find_document_offsets(train, end_of_text)
    hashes = hash_documents(train, offsets)
    keep_mask = ~np.isin(hashes, hash_documents(val, find_document_offsets(val, end_of_text)))
    if keep_mask.all() and not must_write:
        return {}
    train_size = write_documents(file, train, offsets, keep_mask)
    file.write(val.data)
    unique_indices = np.unique(hashes[keep_mask], return_index=True)[1]
    unique_fraction = np.diff(offsets)[keep_mask][unique_indices].sum() / max(1, train_size)
    warning = f"removed {format_count(int((~keep_mask).sum()), 'training document')} that --val-data also contains"
    return {"train": train_size, "distinct": float(unique_fraction), "warnings": [] if keep_mask.all() else [warning]}


def find_first_occurrences(tokens: np.ndarray, end_of_text: int) -> tuple[np.ndarray, np.ndarray]:
    """The document offsets, and for each document the index of the first identical one."""
    offsets = find_document_offsets(tokens, end_of_text)
    _, unique_indices, inverse = np.unique(hash_documents(tokens, offsets), return_index=True, return_inverse=True)
    first_indices = unique_indices[inverse]
    last_document = tokens[offsets[-2] :]
    # If --max-tokens truncated the last document, it may be a prefix of an earlier one.
    if last_document[-1] != end_of_text and len(last_document) >= MIN_PREFIX_LENGTH:
        for index in np.flatnonzero(np.diff(offsets)[:-1] >= len(last_document)):
            prefix = tokens[offsets[index] : offsets[index] + len(last_document)]
            if prefix[-1] == last_document[-1] and np.array_equal(prefix, last_document):
                first_indices[-1] = first_indices[index]
                break
    return offsets, first_indices


def find_document_offsets(tokens: np.ndarray, end_of_text: int) -> np.ndarray:
    """Document i is tokens[offsets[i] : offsets[i + 1]]."""
    ends = [np.flatnonzero(block == end_of_text) + start + 1 for start, block in iterate_blocks(tokens)]
    return np.unique(np.concatenate([[0, len(tokens)], *ends]))


def hash_documents(tokens: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    view = tokens.data
    hashes = (hashlib.sha1(view[start:end]).digest()[:12] for start, end in itertools.pairwise(offsets))
    return np.fromiter(hashes, "S12", len(offsets) - 1)


def write_documents(file: BinaryIO, tokens: np.ndarray, offsets: np.ndarray, keep_mask: np.ndarray) -> int:
    """Write the documents that `keep_mask` selects, and return their token count."""
    range_bounds = np.flatnonzero(np.diff(keep_mask, prepend=False, append=False))
    for start, end in offsets[range_bounds].reshape(-1, 2):
        file.writelines(block.data for _, block in iterate_blocks(tokens[start:end]))
    return int(np.diff(offsets)[keep_mask].sum())


def iterate_blocks(tokens: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, len(tokens), BLOCK_SIZE):
        yield start, tokens[start : start + BLOCK_SIZE]


def remove_overlapping_spans(train: np.ndarray, val: np.ndarray, metadata: dict, file: BinaryIO) -> dict:
    """Handles partial duplicates, such as a book that is present both as one file and as chapters."""
    overlap, is_leaked = measure_overlap(train, val)
    # A match can extend two segments past the one where it starts, and unsampled text one segment before it.
    keep_mask = np.convolve(is_leaked, np.ones(4, bool))[1 : len(is_leaked) + 1] == 0
    if overlap <= MAX_OVERLAP or keep_mask.mean() < 0.5:
        return metadata | {"overlap": overlap}
    offsets = np.append(np.arange(len(keep_mask)) * SPAN_LENGTH, len(train))
    train_size = write_documents(file, train, offsets, keep_mask)
    file.write(val.data)
    removed_count = len(train) - train_size
    warning = f"removed {removed_count:,} training tokens that matched {overlap:.1%} of validation spans"
    return metadata | {"train": train_size, "overlap": 0.0, "warnings": [*metadata["warnings"], warning]}


def measure_overlap(train: np.ndarray, val: np.ndarray) -> tuple[float, np.ndarray]:
    """The fraction of `val` spans found in `train`, and a mask of the `train` segments in which a match starts.

    A segment has SPAN_LENGTH tokens.
    """
    val_starts = range(0, len(val) + 1, BLOCK_SIZE)
    val_hashes = np.concatenate([hash_spans(val, start)[::SPAN_LENGTH] for start in val_starts])
    bloom_filter = np.zeros(2**22, bool)  # indexed by a hash's top 22 bits
    bloom_filter[val_hashes >> 42] = True
    is_found = np.zeros(len(val_hashes), bool)
    is_leaked = np.zeros(len(train) // SPAN_LENGTH + 1, bool)
    for start in range(0, len(train), BLOCK_SIZE):
        hashes = hash_spans(train, start)
        indices = np.flatnonzero(bloom_filter[hashes >> 42])
        indices = indices[np.isin(hashes[indices], val_hashes)]
        is_found |= np.isin(val_hashes, hashes[indices])
        is_leaked[(start + indices) // SPAN_LENGTH] = True
    return int(is_found.sum()) / max(1, len(is_found)), is_leaked


def hash_spans(tokens: np.ndarray, start: int) -> np.ndarray:
    """The polynomial hash of the span at each of BLOCK_SIZE offsets from `start`, computed by doubling the length."""
    hashes = tokens[start : start + BLOCK_SIZE + SPAN_LENGTH - 1].astype(np.uint64)
    length = 1
    while length < SPAN_LENGTH:
        hashes = hashes[:-length] * np.uint64(pow(0x9E3779B97F4A7C15, length, 2**64)) + hashes[length:]
        length *= 2
    return hashes
