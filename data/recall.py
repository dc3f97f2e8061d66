"""--data recall: a synthetic associative recall task.

Each sequence alternates random keys and their values. Each sequence has its own random mapping from
keys to values, so a value can be predicted only by retrieving an earlier occurrence of its key from
the context.
"""

import math
from functools import lru_cache

import numpy as np

from batches import Corpus
from config import Config, UserError
from support.files import hash_repr

MAX_KEY_COUNT = 128  # keys are the token ids below this, and values start here
VALUE_COUNT = 16
TRAIN_TOKENS = 2**25
VAL_TOKENS = 2**18


def count_keys(seq_len: int) -> int:
    """Chosen so that each key occurs twice per sequence on average."""
    return min(MAX_KEY_COUNT, seq_len // 4)


def generate_corpus(config: Config) -> Corpus:
    if config.seq_len % 2 or not 8 <= config.seq_len <= 2**16:
        raise UserError(f"--data recall needs an even --seq-len from 8 to 65,536: {config.seq_len}")
    if config.tokenizer not in (None, "bytes") or config.val_data or config.max_tokens:
        raise UserError("--data recall generates its own tokens: omit --tokenizer, --val-data and --max-tokens")
    train = generate_sequences(TRAIN_TOKENS, config.seq_len, 0)
    val = generate_sequences(VAL_TOKENS, config.seq_len, 1)
    with_recall, without_recall = compute_loss_bounds(config.seq_len)
    note = f"recall: the best possible loss is {with_recall:.4f}, or {without_recall:.4f} without retrieval"
    return Corpus(train, val, hash_repr(val.tobytes(), 16), notes=(note,))


@lru_cache(maxsize=2)
def generate_sequences(token_count: int, seq_len: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    sequence_count = token_count // seq_len
    keys = rng.integers(count_keys(seq_len), size=(sequence_count, seq_len // 2), dtype=np.uint8)
    mappings = MAX_KEY_COUNT + rng.integers(VALUE_COUNT, size=(sequence_count, count_keys(seq_len)), dtype=np.uint8)
    return np.stack([keys, np.take_along_axis(mappings, keys, 1)], 2).ravel()


def compute_loss_bounds(seq_len: int) -> tuple[float, float]:
    """The minimum loss with perfect retrieval, and without any."""
    key_count = count_keys(seq_len)
    pair_count = seq_len // 2
    # Of the keys, in expectation.
    unseen_fraction = key_count * (1 - (1 - 1 / key_count) ** pair_count) / pair_count
    key_entropy = math.log(key_count)
    value_entropy = math.log(VALUE_COUNT)
    return (key_entropy + unseen_fraction * value_entropy) / 2, (key_entropy + value_entropy) / 2
