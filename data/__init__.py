"""From text to batches.

sources.py and hub.py list a source's files, readers.py extracts their documents,
tokens.py and cache.py tokenize them, validation.py splits them, and loading.py builds the corpus.
This file reads as much of it as a run needs, and counts what the run uses.
"""

import math
from dataclasses import replace

from batches import (
    Component,
    Corpus,
    count_used_sequences,
    count_windows,
    divide_sequences,
    get_val_batch,
    list_components,
)
from config import Config, UserError
from data.loading import open_corpus
from data.sources import get_hub_dataset, get_tokenizer_name, is_local, list_candidates, list_source_names
from data.tokens import count_predicted_bytes, get_tokenizer


def load_corpus(config: Config) -> Corpus:
    return read_for_run(open_corpus(config), config)


def read_for_run(corpus: Corpus, config: Config, phase: dict | None = None) -> Corpus:
    """Read each source until the run repeats none of it. `phase` is from config.json."""
    phase = phase or build_phase_record(corpus)
    offsets = phase["used_counts"]
    components = list(list_components(corpus, config.data))
    components = [x._replace(offset=offsets.get(x.corpus.hash, 0)) for x in components]
    mixture = replace(corpus, components=tuple(components), first_sequence=phase["first_sequence"])
    for index, count in enumerate(count_used_sequences(mixture, config.steps * config.batch_size)):
        source = components[index].corpus
        while source.read_next_group and count_windows(len(source.train), config.seq_len) < count:
            source = source.read_next_group()
        components[index] = components[index]._replace(corpus=source)
    if not corpus.components and not phase["first_sequence"]:
        return components[0].corpus
    return replace(mixture, components=tuple(components))


def is_available_locally(config: Config) -> bool:
    """Whether every source exists, and needs no download."""
    names = list_source_names(config)
    try:
        return all(list_candidates(x, "--data") if is_local(x) else not get_hub_dataset(x) for x in names)
    except UserError:
        return False


def list_val_components(corpus: Corpus, config: Config) -> tuple[Component, ...]:
    """The sources to validate on. Under --val-data, all sources have the same split."""
    components = list_components(corpus, config.data)
    return (components[0]._replace(weight=1.0),) if config.val_data else components


def count_epochs_by_source(corpus: Corpus, config: Config) -> dict[str, float]:
    """The passes over each source's training tokens. Duplicates count as further passes."""
    sequence_counts = count_used_sequences(corpus, config.steps * config.batch_size)
    return {
        x.name: count * config.seq_len / count_unique_tokens(x.corpus)
        for x, count in zip(list_components(corpus, config.data), sequence_counts, strict=True)
    }


def count_epochs(corpus: Corpus, config: Config) -> float:
    """For a mixture, those of the source that is repeated most."""
    return max(count_epochs_by_source(corpus, config).values())


def count_unique_tokens(source: Corpus) -> float:
    return source.unique_token_count or len(source.train)


def list_source_sizes(corpus: Corpus) -> list[tuple[float, float]]:
    """Each source's weight, and its number of unique tokens."""
    return [(x.weight, count_unique_tokens(x.corpus)) for x in list_components(corpus)]


def build_phase_record(corpus: Corpus, previous_phase: dict | None = None, sequence_count: int = 0) -> dict:
    """For config.json: the mixture, and each source's share of `sequence_count` sequences.

    With that, a run that changes its mixture continues each source where it stopped.
    """
    used_counts = {}
    if previous_phase:
        used_counts = dict(previous_phase["used_counts"])
        weights = previous_phase["weights"]
        phase_length = max(0, sequence_count - previous_phase["first_sequence"])
        for key, count in zip(weights, divide_sequences(phase_length, list(weights.values())), strict=True):
            used_counts[key] = used_counts.get(key, 0) + count
    weights = {component.corpus.hash: component.weight for component in list_components(corpus)}
    return {"weights": weights, "first_sequence": sequence_count, "used_counts": used_counts}


def compute_bits_per_byte(val_loss: float, corpus: Corpus, config: Config) -> float:
    """Convert nats per token to bits per byte of text, which is comparable across tokenizers."""
    components = list_val_components(corpus, config)
    bytes_per_token = sum(x.weight * measure_bytes_per_token(x.corpus, config) for x in components)
    return val_loss / bytes_per_token / math.log(2)


def measure_bytes_per_token(corpus: Corpus, config: Config) -> float:
    if corpus.val_bytes_per_token is not None:
        return corpus.val_bytes_per_token
    tokenizer = get_tokenizer(get_tokenizer_name(config))
    windows = get_val_batch(corpus, config).tolist()
    byte_count = sum(count_predicted_bytes(tokenizer, window) for window in windows)
    return max(1, byte_count) / (len(windows) * config.seq_len)
