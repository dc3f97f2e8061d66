"""Loading --data as a Corpus: one source or a mixture, each read as far as the run needs.

The cache has a directory for each corpus. With its manifest, a run continues on the same files
after a new hub revision, another Python or other readers. With its record of each group of files, a
child run knows its parents' text.
"""

import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batches import Component, Corpus, list_components
from config import Config, UserError
from data import cache, recall, stored, validation
from data.cache import SourceFile
from data.sources import get_hub_dataset, get_tokenizer_name, is_local, list_candidates, parse_mixture
from data.tokens import get_tokenizer, get_tokenizer_id, is_custom, is_lossy
from data.validation import Text, concatenate_tokens, is_val_content
from support.files import get_cache_directory, hash_repr, hold_lock, open_atomic, read_json, write_json
from support.formatting import format_bytes, format_count

# A group of files ends once it has this many files and bytes, and a quarter of the earlier bytes.
# A hub dataset's shards are alike, whereas a directory may hold a few very different files.
MIN_GROUP_SIZES = {"local": (16, 2**28), "hub": (1, 2**25)}
MAX_OVERLAP = 0.1  # of the validation spans: tolerated as boilerplate, such as licenses


class Source(NamedTuple):
    name: str
    hash: str
    groups: list[list[SourceFile]]
    text: Text  # the first group's
    is_train: np.ndarray
    val_text: Text
    is_val: np.ndarray
    warnings: list[str]


def get_manifest_path(data_hash: str) -> Path:
    return get_cache_directory() / f"corpus-{data_hash}" / "files.json"


def read_manifest(data_hash: str) -> dict[str, list]:
    """The files of each of the corpus's sources."""
    return read_json(get_manifest_path(data_hash)) if get_manifest_path(data_hash).exists() else {}


def write_group_record(data_hash: str, name: str, hashes: np.ndarray, val: np.ndarray, train: Any) -> None:
    """Record the hashes of a group's training pieces, its validation pieces, and spans of `train`."""
    path = get_manifest_path(data_hash).with_name(f"{name}.npz")
    with hold_lock(path.with_suffix(".lock")):
        if not path.exists():
            with open_atomic(path) as file:
                np.savez(file, train=hashes, val=val, spans=validation.sample_spans(train))


def read_group_records(data_hash: str, key: str) -> Iterator[np.ndarray]:
    for path in get_manifest_path(data_hash).parent.glob("*.npz"):
        with np.load(path) as record:
            yield record[key]


def read_spans(data_hash: str) -> np.ndarray:
    return np.sort(np.concatenate([np.empty(0, np.uint64), *read_group_records(data_hash, "spans")]))


def describe_overlap(spans: np.ndarray, corpus: Corpus, name: str, training_name: str) -> list[str]:
    overlap = validation.measure_overlap(spans, corpus.val)
    message = f"{name}: {overlap:.1%} of {validation.SPAN_LENGTH}-token validation spans occur in {training_name}"
    return [message + ", so val_loss measures memorization" * (overlap > MAX_OVERLAP)] * (overlap >= 0.01)


def group_files(files: list[SourceFile], kind: str) -> list[list[SourceFile]]:
    min_count, min_bytes = MIN_GROUP_SIZES[kind]
    groups: list[list[SourceFile]] = [[]]
    earlier_bytes = group_bytes = 0
    for file in files:
        if len(groups[-1]) >= min_count and group_bytes >= max(min_bytes, earlier_bytes / 4):
            groups.append([])
            earlier_bytes += group_bytes
            group_bytes = 0
        groups[-1].append(file)
        group_bytes += file.size
    return groups


def open_corpus(config: Config, record: dict | None = None) -> Corpus:
    """The corpus with each source's first group of files. This run continues `record`."""
    config = replace(config, tokenizer=get_tokenizer_name(config))
    weights = parse_mixture(config.data) or {config.data: 1.0}
    for name in filter(is_local, weights):  # report a missing source before any other is tokenized
        list_candidates(name, "--data")
    if record and any(record[x] != getattr(config, x) for x in ("text_field", "max_tokens")):
        record = None
    stored_files = read_manifest(record["data_hash"]) if record else {}
    used_files = {}

    @functools.cache
    def list_files(name: str, flag: str, split: str = "train") -> tuple[list[SourceFile], list[str]]:
        key = f"{split} {get_tokenizer_id(config.tokenizer)} {name}"
        earlier = [SourceFile(*values) for values in stored_files.get(key, [])]
        if earlier and not is_local(name):  # the revision that the stored run read
            used_files[key] = earlier
            return earlier, []
        files, warnings = cache.list_files(config, name, flag, split)
        if [file.digest for file in files] == [file.digest for file in earlier]:
            files = [file._replace(key=x.key) for file, x in zip(files, earlier, strict=True)]
        used_files[key] = files
        return files, warnings

    corpora = stored.load_sources(config, record) if record and record["val_split"] != "content" else {}
    if "recall" in weights:
        corpora["recall"] = recall.generate_corpus(config)
    sources = [open_source(config, name, list_files) for name in weights if name not in corpora]
    hashes = {name: x.hash for name, x in corpora.items()} | {x.name: x.hash for x in sources}
    if len(set(hashes.values())) < len(hashes):
        raise UserError(f"--data {config.data}: two of its sources have the same tokens")
    is_mixture = config.data not in weights
    data_hash = hash_repr([(hashes[x], weights[x]) for x in weights], 16) if is_mixture else hashes[config.data]

    held_out = remove_val_text(sources)
    corpora |= {x.name: build_corpus(config, x, held_out, data_hash) for x in sources}
    with hold_lock(get_manifest_path(data_hash).with_suffix(".lock")):
        write_json(get_manifest_path(data_hash), read_manifest(data_hash) | used_files)
    for x in sources:
        hashes = x.text.pieces["hash"][x.is_train]
        write_group_record(data_hash, x.hash, hashes, x.val_text.pieces[x.is_val], corpora[x.name].train)
    spans = read_spans(data_hash)
    for x in sources:
        warnings = describe_overlap(spans, corpora[x.name], x.name, "the training data")
        notes = (*corpora[x.name].notes, *warnings)
        corpora[x.name] = replace(corpora[x.name], notes=notes, warnings=(*corpora[x.name].warnings, *warnings))
    if not is_mixture:
        return corpora[config.data]
    return Corpus(
        None,
        concatenate_tokens([corpora[name].val for name in weights][: 1 if config.val_data else None]),
        data_hash,
        max(corpus.val_split for corpus in corpora.values()),
        notes=tuple(dict.fromkeys(note for name in weights for note in corpora[name].notes)),
        warnings=tuple(dict.fromkeys(x for name in weights for x in corpora[name].warnings)),
        components=tuple(Component(name, weights[name], corpora[name]) for name in weights),
    )


def open_source(config: Config, name: str, list_files: Callable) -> Source:
    dataset = get_hub_dataset(name)
    files, warnings = list_files(name, "--data")
    groups = [files] if config.max_tokens else group_files(files, "hub" if dataset else "local")
    text = validation.read_files(config, name, groups[0], config.max_tokens)
    if text.count_tokens() == config.max_tokens:
        warnings = [*warnings, f"{name}: truncated at --max-tokens {config.max_tokens:,}"]
    val_name = config.val_data or (name if dataset and dataset.validation else None)
    text, is_train, is_val = validation.split_text(text, config.seq_len, needs_val=not val_name)
    val_text = text
    if val_name:
        val_files, val_warnings = list_files(val_name, "--val-data", get_val_split_name(val_name))
        warnings = [*warnings, *val_warnings]
        val_group = group_files(val_files, "hub")[0] if get_hub_dataset(val_name) else val_files
        val_text = validation.read_files(config, val_name, val_group)
        is_val = np.ones(len(val_text.pieces), bool)
    contents = [hashlib.sha256(x).hexdigest() for x in (text.pieces, val_text.pieces, is_val)]
    contents += [file.digest for group in groups[1:] for file in group]
    source_hash = hash_repr([get_tokenizer_id(config.tokenizer), contents], 16)
    return Source(name, source_hash, groups, text, is_train, val_text, is_val, warnings)


def remove_val_text(sources: list[Source]) -> np.ndarray:
    """Remove each source's validation pieces from the others, and return all their hashes."""
    val_sets = [set(x.val_text.pieces["hash"][x.is_val].tolist()) for x in sources]
    source_counts = Counter(content_hash for val_set in val_sets for content_hash in val_set)
    for source, val_set in zip(sources, val_sets, strict=True):
        own_hashes = val_set if source.val_text is source.text else set()  # already removed
        hashes = source.text.pieces["hash"].tolist()
        source.is_train[[source_counts[x] > (x in own_hashes) for x in hashes]] = False
    return np.array(list(source_counts), np.uint64)


def get_val_split_name(name: str) -> str:
    dataset = get_hub_dataset(name)
    return (dataset and dataset.validation) or "train"


def build_corpus(config: Config, source: Source, held_out: np.ndarray, data_hash: str) -> Corpus:
    name, source_hash, groups, text, is_train, val_text, is_val, warnings = source
    train = text.select_tokens(is_train)
    val = val_text.select_tokens(is_val)
    sizes = [sum(file.size for file in group) for group in groups]
    notes = [f"{name}: {format_count(sum(map(len, groups)), 'file')} ({format_bytes(sum(sizes))})"]
    if min(len(train), len(val)) <= config.seq_len:
        raise UserError(
            f"--data {name} is too short: it has {len(train):,} training and {len(val):,} validation tokens, "
            f"and each split needs more than --seq-len {config.seq_len} ({'; '.join([*notes, *warnings])})"
        )

    is_val_by_content = is_val_content(text.pieces["hash"])
    if val_text is text and np.where(is_val_by_content, is_train, is_val).any():
        notes.append(f"{name} is too small to be split by content, so its end is held out")
    unique_count = text.count_tokens(is_train & text.get_first_occurrences())
    if unique_count <= 0.99 * len(train):
        warnings = [*warnings, f"{name}: {1 - unique_count / len(train):.1%} of the tokens are in duplicate documents"]
    corpus = Corpus(train, val, source_hash, notes=(*notes, *warnings), warnings=tuple(warnings))
    corpus = replace(corpus, unique_token_count=unique_count * sum(sizes) / sizes[0])
    if is_custom(config.tokenizer) and is_lossy(get_tokenizer(config.tokenizer)):
        corpus = replace(corpus, val_bytes_per_token=val_text.measure_bytes_per_token(is_val))

    def add_groups(trains: list) -> Corpus:
        def read_next_group() -> Corpus:
            group = validation.read_files(config, name, groups[len(trains)])
            hashes = group.pieces["hash"]
            is_excluded = is_val_content(hashes) | np.isin(hashes, held_out)
            record_name = f"{source_hash}-{len(trains)}"
            write_group_record(data_hash, record_name, hashes[~is_excluded], group.pieces[:0], hashes[:0])
            return add_groups([*trains, group.select_tokens(~is_excluded)])

        return replace(
            corpus,
            train=concatenate_tokens(trains) if len(trains) > 1 else train,
            group_starts=tuple(itertools.accumulate(map(len, trains[:-1]))),
            read_next_group=read_next_group if len(trains) < len(groups) else None,
        )

    return add_groups([train])


def require_unseen_validation(config: Config, corpus: Corpus, parent_hashes: list) -> list[str]:
    """Raise if a parent trained on a validation piece of this run. Returns other warnings."""
    val_pieces = {x for val in read_group_records(corpus.hash, "val") for x in val.tolist()}
    warnings = []
    for parent in sorted(set(parent_hashes) - {corpus.hash}):
        if not any(True for _ in read_group_records(parent, "val")):
            warnings.append("a parent run's split is unknown, so it may have trained on this validation text")
        # The two parts of a cut piece have one hash, so an equal cut is no match.
        parent_pieces = {x for val in read_group_records(parent, "val") for x in val.tolist()}
        hashes = np.array([content_hash for *_, content_hash in val_pieces - parent_pieces], np.uint64)
        for train_hashes in read_group_records(parent, "train"):
            if count := len(np.intersect1d(hashes, train_hashes)):
                raise UserError(
                    f"a parent run trained on {format_count(count, 'validation document')} of "
                    f"{config.val_data or config.data}: pass --val-data with text that no parent has seen"
                )
        spans = read_spans(parent)
        for name, _, source, _ in list_components(corpus, config.data):
            warnings += describe_overlap(spans, source, name, "a parent run's training data")
    return warnings
