"""A corpus of tokens, and its batches.

A window has seq_len + 1 tokens: the inputs, and the targets shifted by one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from config import Config

SEGMENT_GROWTH = 0.25  # each segment of a hub dataset's tail has this fraction of the windows before it


@dataclass(frozen=True)
class Corpus:
    train: np.ndarray  # empty in a mixture, whose `components` have the training tokens
    val: np.ndarray  # shares no document with `train`
    hash: str = ""  # of the tokens, so independent of the source's path
    unique_fraction: float = 1.0  # of `train`, after removing duplicate documents
    notes: tuple[str, ...] = ()  # log lines that say what was read and what was excluded
    warnings: tuple[str, ...] = ()  # the notes that affect how results are interpreted; reports repeat them
    val_bytes_per_token: float | None = None  # measured on the source text, for a lossy tokenizer only

    # A hub dataset is read as far as the run needs: `train` is its beginning, and `tail` the tokens after that.
    tail: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    is_partial: bool = False  # the dataset continues after `tail`
    revision: str | None = None  # of the dataset, at which `tail` is read

    components: tuple["Component", ...] = ()  # the sources of a mixture
    first_sequence: int = 0  # the number of sequences that the run trained on before it changed to this mixture


class Component(NamedTuple):
    name: str
    weight: float  # its share of the sequences
    corpus: Corpus
    offset: int = 0  # the number of its sequences that the run trained on before it changed to this mixture


def list_components(corpus: Corpus, name: str = "") -> tuple[Component, ...]:
    """A plain corpus is a mixture of one source."""
    return corpus.components or (Component(name, 1.0, corpus),)


def get_train_batch(corpus: Corpus, config: Config, step: int) -> np.ndarray:
    """(batch_size, seq_len + 1), a function of `config.seed` and `step`. Each epoch visits each window once."""
    starts = count_used_sequences(corpus, step * config.batch_size)
    ends = count_used_sequences(corpus, (step + 1) * config.batch_size)
    windows = []
    for component, start, end in zip(list_components(corpus), starts, ends, strict=True):
        windows += [get_train_window(component.corpus, config, index) for index in range(start, end)]
    return np.stack(windows).astype(np.int64)


def count_used_sequences(corpus: Corpus, sequence_count: int) -> list[int]:
    """For each source, how many of its sequences are among the run's first `sequence_count`."""
    components = list_components(corpus)
    counts = divide_sequences(max(0, sequence_count - corpus.first_sequence), [x.weight for x in components])
    return [component.offset + count for component, count in zip(components, counts, strict=True)]


def get_train_window(corpus: Corpus, config: Config, index: int) -> np.ndarray:
    """`train` is shuffled as a whole, and `tail` in segments, so reading further changes no earlier window."""
    train_count = count_windows(corpus.train, config.seq_len)
    window_count = train_count + count_windows(corpus.tail, config.seq_len)
    epoch, position = divmod(index, window_count)
    start, end = find_segment(train_count, position)
    shuffled = start + get_permutation(min(end, window_count) - start, config.seed, epoch)[position - start]
    tokens, window_index = (corpus.tail, shuffled - train_count) if start else (corpus.train, shuffled)
    return tokens[window_index * config.seq_len :][: config.seq_len + 1]


def find_segment(train_count: int, position: int) -> tuple[int, int]:
    """The range of window indices within which `position` is shuffled."""
    start, end = 0, train_count
    while position >= end:
        start, end = end, end + math.ceil(SEGMENT_GROWTH * end)
    return start, end


def count_windows(tokens: np.ndarray, seq_len: int) -> int:
    return max(0, len(tokens) - 1) // seq_len


def get_val_batch(corpus: Corpus, config: Config) -> np.ndarray:
    """Evenly spaced windows of the validation split, independent of the seed."""
    window_count = count_windows(corpus.val, config.seq_len)
    sample_count = min(window_count, math.ceil(config.val_tokens / config.seq_len))
    return gather_windows(corpus.val, np.arange(sample_count) * window_count // sample_count, config.seq_len)


@lru_cache(maxsize=64)  # a mixture uses one or two for each source
def get_permutation(window_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(window_count)


def gather_windows(tokens: np.ndarray, window_indices: np.ndarray, seq_len: int) -> np.ndarray:
    return tokens[window_indices[:, None] * seq_len + np.arange(seq_len + 1)].astype(np.int64)


def divide_sequences(sequence_count: int, weights: Sequence[float]) -> list[int]:
    """How many of the first `sequence_count` sequences come from each source. No count falls as that number rises."""
    counts = []
    for index, weight in enumerate(weights):
        counts.append(math.floor(sequence_count * (weight / sum(weights[index:])) + 0.5))
        sequence_count -= counts[-1]
    return counts
