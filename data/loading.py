"""Loading --data as a Corpus: one source or a mixture, with hub datasets read as far as the run needs."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

import batches
from batches import Component, Corpus, list_components
from config import Config, UserError
from data import cache, validation
from data.mixture import parse_mixture
from data.sources import get_hub_dataset, is_local, list_candidates
from data.tokens import get_tokenizer
from support.files import hash_repr


def list_source_names(config: Config) -> list[str]:
    return list(parse_mixture(config.data)) or [config.data]


def get_tokenizer_name(config: Config) -> str:
    if config.tokenizer:
        return config.tokenizer
    datasets = filter(None, map(get_hub_dataset, list_source_names(config)))
    return next((dataset.tokenizer for dataset in datasets if dataset.tokenizer != "bytes"), "bytes")


def is_available_locally(config: Config) -> bool:
    """Whether every source exists, and needs no download."""
    try:
        for name in list_source_names(config):
            if get_hub_dataset(name) or (is_local(name) and not list_candidates(name, "--data")):
                return False
    except UserError:
        return False
    return True


def load_corpus(config: Config) -> Corpus:
    return read_tails(load_without_tails(config), config)


def load_without_tails(config: Config) -> Corpus:
    weights = parse_mixture(config.data)
    if not weights:
        return load_source(config)
    for name in filter(is_local, weights):  # report a missing source before any other is tokenized
        list_candidates(name, "--data")
    config = replace(config, tokenizer=get_tokenizer_name(config))
    components = [Component(name, weight, load_source(replace(config, data=name))) for name, weight in weights.items()]
    if len({component.corpus.hash for component in components}) < len(components):
        raise UserError(f"--data {config.data}: two of its sources have the same tokens")
    if not config.val_data:
        components = [remove_other_val_spans(component, components, config) for component in components]

    corpora = [component.corpus for component in components]
    return Corpus(
        train=corpora[0].train[:0],
        val=corpora[0].val if config.val_data else np.concatenate([corpus.val for corpus in corpora]),
        hash=hash_repr([(x.corpus.hash, x.weight) for x in components], 16),
        notes=tuple(dict.fromkeys(note for corpus in corpora for note in corpus.notes)),
        warnings=tuple(dict.fromkeys(warning for corpus in corpora for warning in corpus.warnings)),
        components=tuple(components),
    )


def load_source(config: Config) -> Corpus:
    if config.data == "recall":
        from data import recall

        return recall.generate_corpus(config)
    tokenizer_name = get_tokenizer_name(config)
    source = cache.tokenize_source(config.data, tokenizer_name, config.text_field, config.max_tokens)
    val_source = None
    if config.val_data:
        val_source = cache.tokenize_source(config.val_data, tokenizer_name, config.text_field, None, "--val-data")
    corpus = validation.build_corpus(source, val_source, tokenizer_name)
    require_windows(corpus, config.data, config.seq_len)
    dataset = get_hub_dataset(config.data)
    if not dataset or not dataset.is_streamed or config.max_tokens or len(source.tokens) < cache.FIRST_HUB_TOKENS:
        return corpus
    from data import hub

    return replace(corpus, is_partial=True, revision=hub.get_revision(dataset.path))


def require_windows(corpus: Corpus, name: str, seq_len: int) -> None:
    if min(len(corpus.train), len(corpus.val)) <= seq_len:
        raise UserError(
            f"--data {name} is too short: it has {len(corpus.train):,} training and {len(corpus.val):,} "
            f"validation tokens, and each split needs more than --seq-len {seq_len} ({'; '.join(corpus.notes)})"
        )


def remove_other_val_spans(component: Component, components: list[Component], config: Config) -> Component:
    """Sources may overlap, as when one is a subdirectory of another. No source may train on another's held-out text."""
    corpus = component.corpus
    for other in components:
        if other.name != component.name:
            key = hash_repr([validation.SPLIT_VERSION, corpus.hash, len(corpus.train), other.corpus.hash], 16)
            train, warnings = remove_val_spans(corpus.train, other.corpus.val, key, component.name, other.name)
            corpus = replace(
                corpus, train=train, notes=(*corpus.notes, *warnings), warnings=(*corpus.warnings, *warnings)
            )
    require_windows(corpus, component.name, config.seq_len)
    return component._replace(corpus=corpus)


def read_tails(corpus: Corpus, config: Config) -> Corpus:
    """Read each hub dataset until it has every window that the run will use, or until it ends."""
    sequence_counts = batches.count_used_sequences(corpus, config.steps * config.batch_size)
    components = []
    for component, sequence_count in zip(list_components(corpus, config.data), sequence_counts, strict=True):
        source = component.corpus
        train_count = batches.count_windows(source.train, config.seq_len)
        _, window_count = batches.find_segment(train_count, sequence_count - 1)
        token_count = 1 + (window_count - train_count) * config.seq_len
        margin = 1.01  # for the documents that the validation split also has
        while source.is_partial and max(1, len(source.tail)) < token_count:
            source = read_tail(source, component.name, config, math.ceil(margin * token_count), corpus.val)
            margin *= 1.5
        components.append(component._replace(corpus=source))
    if not corpus.components:
        return components[0].corpus
    notes = dict.fromkeys([*corpus.notes, *(note for component in components for note in component.corpus.notes)])
    return replace(corpus, components=tuple(components), notes=tuple(notes))


def read_tail(source: Corpus, name: str, config: Config, token_count: int, val: np.ndarray) -> Corpus:
    tokenizer_name = get_tokenizer_name(config)
    limit = cache.FIRST_HUB_TOKENS + token_count
    token_file = cache.tokenize_source(name, tokenizer_name, config.text_field, limit, revision=source.revision)
    tail = token_file.tokens[cache.FIRST_HUB_TOKENS :]
    end_of_text = get_tokenizer(tokenizer_name).end_of_text
    key = hash_repr([validation.SPLIT_VERSION, token_file.metadata["hash"], hash_repr(val.tobytes(), 16)], 16)
    write = partial(validation.remove_val_documents, tail, val, end_of_text, must_write=False)
    result = cache.ensure_token_file(token_file.path.with_name(f"tail-{key}.bin"), tail.dtype, write)
    tail = result.train if len(result.tokens) else tail
    source = replace(source, is_partial=len(token_file.tokens) == limit)
    tail, warnings = remove_val_spans(tail, val, key, name, "the run")
    return replace(source, tail=tail, notes=(*source.notes, *warnings))


def remove_val_spans(
    train: np.ndarray, val: np.ndarray, key: str, train_name: str, val_name: str
) -> tuple[np.ndarray, list[str]]:
    """Apply the rules of validation.py for overlapping spans. `key` identifies both arrays, for the cache."""
    write = partial(validation.remove_overlapping_spans, train, val, {"train": len(train), "warnings": []})
    result = cache.ensure_token_file(cache.get_cache_directory() / f"spans-{key}.bin", train.dtype, write)
    warnings = [f"{train_name}: {warning} of {val_name}" for warning in result.metadata["warnings"]]
    if (overlap := result.metadata["overlap"]) >= validation.MIN_WARNING_FRACTION:
        warnings.append(f"{overlap:.1%} of the validation spans of {val_name} occur in {train_name}")
    return result.train if len(result.tokens) else train, warnings
