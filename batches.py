"""A corpus of tokens, and its batches.

A window has seq_len + 1 tokens: the inputs, and the targets shifted by one.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from config import Config

IN_BATCH_FACTOR = 30  # a model predicts the tokens of its context, however rare they are elsewhere


@dataclass(frozen=True)
class Corpus:
    """`train` and `val` are arrays of token ids, or anything whose slices are."""

    train: Any
    val: Any
    hash: str = ""  # identifies the text, independently of its path
    val_split: str = "content"  # the rule that chose `val`. Two rules' losses are not comparable
    notes: tuple[str, ...] = ()  # log lines that say what was read and what was excluded
    warnings: tuple[str, ...] = ()  # the notes that affect how results are interpreted
    val_bytes_per_token: float | None = None  # measured on the text, for a lossy tokenizer only
    unique_token_count: float | None = None  # of training text, estimated for files not yet read

    # A large source is read in groups of files, and each group is shuffled on its own.
    # So a longer run, which reads more groups, begins with the same batches.
    group_starts: tuple[int, ...] = ()  # in `train`, of each group after the first
    read_next_group: Callable[[], "Corpus"] | None = None

    components: tuple["Component", ...] = ()  # the sources of a mixture, which have its tokens
    first_sequence: int = 0  # the number of sequences before the run changed to this mixture


class Component(NamedTuple):
    name: str
    weight: float  # its share of the sequences
    corpus: Corpus
    offset: int = 0  # how many of its sequences the run trained on before this mixture


def list_components(corpus: Corpus, name: str = "") -> tuple[Component, ...]:
    """A plain corpus is a mixture of one source."""
    return corpus.components or (Component(name, 1.0, corpus),)


def get_train_batch(corpus: Corpus, config: Config, step: int) -> np.ndarray:
    """(batch_size, seq_len + 1), a function of the seed and `step`. Epochs repeat no window."""
    starts = count_used_sequences(corpus, step * config.batch_size)
    ends = count_used_sequences(corpus, (step + 1) * config.batch_size)
    windows = []
    for component, start, end in zip(list_components(corpus), starts, ends, strict=True):
        windows += [get_train_window(component.corpus, config, i) for i in range(start, end)]
    return np.stack(windows).astype(np.int64)


def count_used_sequences(corpus: Corpus, sequence_count: int) -> list[int]:
    """For each source, how many of its sequences are among the run's first `sequence_count`."""
    components = list_components(corpus)
    counts = divide_sequences(max(0, sequence_count - corpus.first_sequence), [x.weight for x in components])
    return [component.offset + count for component, count in zip(components, counts, strict=True)]


def get_train_window(corpus: Corpus, config: Config, index: int) -> np.ndarray:
    window_count = count_windows(len(corpus.train), config.seq_len)
    epoch, position = divmod(index, window_count)
    bounds = [0, *(count_windows(x, config.seq_len) for x in corpus.group_starts), window_count]
    group = bisect_right(bounds, position) - 1
    start, end = bounds[group : group + 2]
    shuffled = start + get_permutation(end - start, config.seed, epoch)[position - start]
    return get_window(corpus.train, shuffled, config.seq_len)


def estimate_class_weights(corpus: Corpus, config: Config, vocab_size: int) -> np.ndarray:
    """For `sample_classes`: the square root of each token's count in the first training windows."""
    counts = np.full(vocab_size, 0.1)
    for _, weight, source, _ in list_components(corpus):
        for index in range(math.ceil(weight * 2**18 / config.seq_len)):
            np.add.at(counts, get_train_window(source, config, index), 1)
    return np.sqrt(counts)


def sample_classes(weights: np.ndarray, batch: np.ndarray, count: int, seed: list[int]) -> tuple[np.ndarray, ...]:
    """`count` classes for a softmax, each with the bias -log(its probability of being sampled).

    This is priority sampling (Duffield et al., 2007): the size is fixed, and sums are unbiased.
    """
    weights = weights * np.where(np.bincount(batch.ravel(), minlength=len(weights)), IN_BATCH_FACTOR, 1)
    priorities = weights / (1 - np.random.default_rng(seed).random(len(weights)))
    top = np.argpartition(-priorities, count - 1)[:count]  # the last one only sets the threshold
    top[:-1].sort()
    bias = np.log(np.maximum(1, priorities[top[-1]] / weights[top]), dtype=np.float32)
    bias[-1] = -np.inf
    return top, bias


def count_windows(token_count: int, seq_len: int) -> int:
    return max(0, token_count - 1) // seq_len


def get_val_batch(corpus: Corpus, config: Config) -> np.ndarray:
    """Evenly spaced windows of the validation split, independent of the seed."""
    window_count = count_windows(len(corpus.val), config.seq_len)
    sample_count = min(window_count, math.ceil(config.val_tokens / config.seq_len))
    return gather_windows(corpus.val, np.arange(sample_count) * window_count // sample_count, config.seq_len)


@lru_cache(maxsize=64)  # a mixture uses one or two for each source
def get_permutation(window_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(window_count)


def get_window(tokens: Any, index: int, seq_len: int) -> np.ndarray:
    return tokens[index * seq_len : (index + 1) * seq_len + 1]


def gather_windows(tokens: Any, indices: np.ndarray, seq_len: int) -> np.ndarray:
    return np.stack([get_window(tokens, index, seq_len) for index in indices]).astype(np.int64)


def divide_sequences(sequence_count: int, weights: Sequence[float]) -> list[int]:
    """Each source's share of the first `sequence_count` sequences. No share ever decreases."""
    counts = []
    for index, weight in enumerate(weights):
        counts.append(math.floor(sequence_count * (weight / sum(weights[index:])) + 0.5))
        sequence_count -= counts[-1]
    return counts
