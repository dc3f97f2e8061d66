"""The tokens of a run from before the content rule, whose validation split was the end of its text.

They are found in the cache by their hash. A plain local corpus can also be rebuilt from its files.
"""

import hashlib
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from batches import Corpus, count_windows
from config import Config
from data import cache, validation
from data.sources import find_files, get_hub_dataset, is_local, list_source_names, parse_mixture
from data.tokens import get_tokenizer_id
from support.files import get_cache_directory, hash_repr, read_json
from support.identity import resolve_path

NOTE = "continuing with the stored run's tokens and validation split, which differ from a new run's"
HEAD_TOKENS = 2**24  # a hub dataset's first file; later tokens were shuffled in growing segments
MAX_VAL_TOKENS = 2**20


def load_sources(config: Config, record: dict) -> dict[str, Corpus]:
    """The sources of `config` that are also those of `record`, and have not changed, by name."""
    stored_names = list(parse_mixture(record["data"]))
    hashes: dict = dict(zip(stored_names, record.get("data_phase", {}).get("weights", []), strict=False))
    hashes = {resolve_path(name): x for name, x in (hashes or {record["data"]: record["data_hash"]}).items()}
    has_same_val = resolve_path(config.val_data) == resolve_path(record.get("val_data"))
    corpora = {}
    for name in list_source_names(config) if has_same_val else ():
        own_hashes = {hashes.get(resolve_path(name))}
        corpus = find_cached_corpus(config, "*", own_hashes, get_change_time(config, name))
        corpus = corpus or rebuild_corpus(config, name, set(hashes.values()))
        if corpus:
            corpora[name] = replace(corpus, val_split="position", notes=(NOTE,), warnings=(NOTE,))

    vals = [corpus.val for corpus in corpora.values()][: 1 if config.val_data else None]
    for name, corpus in corpora.items():
        for other_hash in hashes.values():  # other sources' validation spans were removed
            key = hash_repr([2, corpus.hash, len(corpus.train), other_hash], 16)
            corpus = replace(corpus, train=apply_filter(f"spans-{key}", corpus.train))
        corpora[name] = add_tail(config, name, corpus, vals) if get_hub_dataset(name) else corpus
    return corpora


def iterate_token_files(pattern: str) -> Iterator[tuple[np.ndarray, dict, float]]:
    """The tokens, metadata and modification time of each complete, non-empty token file."""
    for path in sorted(get_cache_directory().glob(f"{pattern}.bin")):
        with suppress(OSError, ValueError, KeyError):
            metadata = read_json(path.with_suffix(".json"))
            tokens = np.asarray(np.memmap(path, metadata["dtype"], "r"))
            if len(tokens) == metadata["tokens"]:
                yield tokens, metadata, path.stat().st_mtime


def list_hashes(config: Config, content_hash: str, train_count: int) -> tuple[str, str]:
    return content_hash, hash_repr((content_hash, train_count, get_tokenizer_id(config.tokenizer)), 16)


def find_cached_corpus(config: Config, pattern: str, data_hashes: set, min_time: float = 0) -> Corpus | None:
    for tokens, metadata, written_time in iterate_token_files(pattern):
        count = metadata["train"]
        for data_hash in data_hashes & {*list_hashes(config, metadata["hash"], count)}:
            if written_time >= min_time:
                bytes_per_token = metadata.get("val_bytes_per_token")
                return Corpus(tokens[:count], tokens[count:], data_hash, val_bytes_per_token=bytes_per_token)
    return None


def get_change_time(config: Config, name: str) -> float:
    """When a local file of the source or of --val-data was last edited, added or removed."""
    sources = filter(is_local, [name, config.val_data or name])
    paths = [path for source in sources for path in find_files(source, config.text_field)[0]]
    directories = {path.parent for path in paths if len(paths) > 1}
    return max((path.stat().st_ctime for path in (*paths, *directories)), default=0)


def rebuild_corpus(config: Config, name: str, data_hashes: set) -> Corpus | None:
    """From the files' content, which also names the cached results of the passes over it."""

    def read_tokens(source: str, max_tokens: int | None) -> np.ndarray:
        files, _ = cache.list_files(config, source, "--data")
        is_small = sum(file.size for file in files) < 2**30  # it is held in memory
        return validation.read_files(config, source, files if is_small else files[:1], max_tokens).tokens[:max_tokens]

    def hash_tokens(tokens: np.ndarray) -> str:
        return hashlib.sha256(tokens).hexdigest()[:16]

    if name == "recall" or any(map(get_hub_dataset, [name, config.val_data or ""])):
        return None
    tokens = read_tokens(name, config.max_tokens)
    val = read_tokens(config.val_data, None) if config.val_data else None
    count = len(tokens) - min(len(tokens) // 10, MAX_VAL_TOKENS)
    val_hash = None if val is None else hash_tokens(val)
    key = hash_repr((2, hash_tokens(tokens), count, val_hash, get_tokenizer_id(config.tokenizer)), 16)
    if corpus := find_cached_corpus(config, f"*-{key}", data_hashes):
        return corpus
    if val is not None:
        count = len(tokens)
        tokens = np.concatenate([tokens, val])
    for data_hash in data_hashes & {*list_hashes(config, hash_tokens(tokens), count)}:
        return Corpus(tokens[:count], tokens[count:], data_hash)
    return None


def apply_filter(file_name: str, tokens: np.ndarray) -> np.ndarray:
    """The cached result of a pass over `tokens`. A pass that removed nothing left an empty file."""
    return next((x[: info["train"]] for x, info, _ in iterate_token_files(file_name)), tokens)


def add_tail(config: Config, name: str, corpus: Corpus, vals: list[np.ndarray]) -> Corpus:
    files = [x for x in iterate_token_files("*") if x[1].get("data") == name and len(x[0]) > HEAD_TOKENS]
    if not files or len(corpus.train) + len(corpus.val) > HEAD_TOKENS or config.max_tokens:
        return corpus
    tokens, metadata, _ = max(files, key=lambda file: len(file[0]))
    key = hash_repr([2, metadata["hash"], hash_repr(np.concatenate(vals).tobytes(), 16)], 16)
    tail = apply_filter(f"spans-{key}", apply_filter(f"tail-{key}", tokens[HEAD_TOKENS:]))
    window_count = count_windows(len(corpus.train), config.seq_len)
    train = validation.concatenate_tokens([corpus.train[: window_count * config.seq_len], tail])
    starts = []
    while (window_count + 1) * config.seq_len < len(train):
        starts.append(window_count * config.seq_len + 1)
        window_count += math.ceil(window_count / 4)
    return replace(corpus, train=train, group_starts=tuple(starts))
