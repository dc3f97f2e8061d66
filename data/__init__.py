"""From text to batches.

sources.py selects the files, readers.py and tables.py extract their documents, tokens.py tokenizes them,
cache.py stores the tokens, validation.py splits them, loading.py mixes the sources, and batches.py samples batches.
hub.py, recall.py, stored.py and tables.py are imported only by the runs that need them.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from batches import Component, Corpus, count_used_sequences, divide_sequences, get_val_batch, list_components
from config import Config
from data.loading import get_tokenizer_name, is_available_locally, load_corpus, load_without_tails, read_tails  # noqa: F401
from data.sources import get_known_token_count
from data.tokens import count_predicted_bytes, get_tokenizer


def load_stored_corpus(config: Config, data_hash: str) -> Corpus | None:
    """Load the corpus with `data_hash` from the cache, for a stored run that `load_corpus` no longer matches.

    Return None if the cache lacks it, or if the local files were modified after they were tokenized.
    """
    from data import stored

    return stored.find_corpus(config, get_tokenizer_name(config), data_hash)


def list_val_components(corpus: Corpus, config: Config) -> tuple[Component, ...]:
    """The sources to validate on. Under --val-data, all of a mixture's sources have the same validation split."""
    components = list_components(corpus, config.data)
    return (components[0]._replace(weight=1.0),) if config.val_data else components


def count_epochs_by_source(corpus: Corpus, config: Config) -> dict[str, float]:
    """The number of passes over each source's training tokens. Duplicate documents count as additional passes."""
    sequence_counts = count_used_sequences(corpus, config.steps * config.batch_size)
    epochs = {}
    for (name, _, source, _), sequence_count in zip(list_components(corpus, config.data), sequence_counts, strict=True):
        token_count = len(source.train) + len(source.tail)
        epochs[name] = sequence_count * config.seq_len / (token_count * source.unique_fraction)
    return epochs


def count_epochs(corpus: Corpus, config: Config) -> float:
    """For a mixture, those of the source that is repeated most."""
    return max(count_epochs_by_source(corpus, config).values())


class TokenCounts(NamedTuple):
    """How much text a run can draw on."""

    sources: list[tuple[float, float]]  # each one's weight, and its number of unique tokens

    @property
    def unique_token_count(self) -> float:
        """A run of this many tokens takes one epoch over the sources that make up half of the weight."""
        total_weight = 0.0
        for weight, token_count in sorted(self.sources, key=lambda source: source[1] / source[0]):
            total_weight += weight
            if total_weight >= 0.5:
                return token_count / weight
        return math.inf


UNLIMITED_TOKENS = TokenCounts([(1.0, math.inf)])


def count_unique_tokens(corpus: Corpus, config: Config) -> TokenCounts:
    """A partly read hub dataset of unknown size is treated as infinite."""
    sources = []
    for name, weight, source, _ in list_components(corpus, config.data):
        token_count = (len(source.train) + len(source.tail)) * source.unique_fraction
        if source.is_partial:
            token_count = get_known_token_count(name, get_tokenizer_name(config)) or math.inf
        sources.append((weight, token_count))
    return TokenCounts(sources)


def build_phase_record(corpus: Corpus, previous_phase: dict | None = None, sequence_count: int = 0) -> dict:
    """For config.json: the mixture, and how much of each source the run used in its first `sequence_count` sequences.

    With that, a run that changes its mixture continues each source where it stopped, and so repeats none of it.
    """
    used_counts = {}
    if previous_phase:
        used_counts = dict(previous_phase["used_counts"])
        weights = previous_phase["weights"]
        new_counts = divide_sequences(max(0, sequence_count - previous_phase["first_sequence"]), list(weights.values()))
        used_counts |= {key: used_counts.get(key, 0) + count for key, count in zip(weights, new_counts, strict=True)}
    weights = {component.corpus.hash: component.weight for component in list_components(corpus)}
    revisions = {x.corpus.hash: x.corpus.revision for x in list_components(corpus) if x.corpus.revision}
    revisions |= (previous_phase or {}).get("revisions", {})
    return {"weights": weights, "first_sequence": sequence_count, "used_counts": used_counts, "revisions": revisions}


def apply_phase(corpus: Corpus, phase: dict, config: Config) -> Corpus:
    """Complete the result of `load_without_tails`, for the run whose config.json has `phase`."""
    components = []
    for component in list_components(corpus, config.data):
        source = replace(component.corpus, revision=phase["revisions"].get(component.corpus.hash))
        components.append(component._replace(corpus=source, offset=phase["used_counts"].get(source.hash, 0)))
    if not corpus.components and not phase["first_sequence"]:
        return read_tails(components[0].corpus, config)
    return read_tails(replace(corpus, components=tuple(components), first_sequence=phase["first_sequence"]), config)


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
