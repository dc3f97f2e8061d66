"""Streaming the text column of a dataset on the Hugging Face hub."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from config import UserError
from data.files import get_cache_directory
from data.readers import TextStream, chunk_documents
from data.tables import MissingFieldError
from support.files import hash_repr, hold_lock, write_text

REQUEST_TIMEOUT = 5  # in seconds; `datasets` itself retries for minutes when offline


def fetch_revision(path: str) -> str:
    """The dataset's latest commit hash."""
    import huggingface_hub

    try:
        return str(huggingface_hub.dataset_info(path, timeout=REQUEST_TIMEOUT).sha)
    except Exception as error:  # the library's message distinguishes no network, 401, 404 and 429
        raise UserError(f"cannot load {path} from the Hugging Face hub ({format_exception(error)})") from None


@cache
def get_revision(path: str) -> str:
    """The latest revision. If the hub is unavailable, the last one fetched, whose tokens may be cached."""
    revision_path = get_cache_directory() / f"revision-{hash_repr(path, 16)}.txt"
    with hold_lock(revision_path.with_suffix(".lock")):
        try:
            write_text(revision_path, fetch_revision(path))
        except UserError as error:
            if not revision_path.exists():
                raise UserError(f"{error}; --data also accepts a directory of its files, or builtin") from None
        return revision_path.read_text()


def read_split(
    path: str, subset: str | None, revision: str, split: str, text_field: str, rows_are_lines: bool
) -> TextStream:
    fetch_revision(path)  # fails within REQUEST_TIMEOUT if the hub is unavailable
    try:
        for stream in open_streams(path, subset, revision, split, text_field):
            for batch in stream.decode(False).iter(batch_size=1024):  # leaves audio and images undecoded
                texts = batch.get(text_field)
                if texts is None or not all(isinstance(text, str | None) for text in texts):
                    raise MissingFieldError(path, text_field, batch)
                yield from ["".join(filter(None, texts))] if rows_are_lines else chunk_documents(texts)
    except UserError:
        raise
    except Exception as error:  # `datasets`, pyarrow and the HTTP client share no base class
        reason = format_exception(error)
        raise UserError(f"cannot read {path} ({reason}); hf:OWNER/NAME:SUBSET selects a subset") from None


def open_streams(path: str, subset: str | None, revision: str, split: str, text_field: str) -> Iterator[Any]:
    """Yield the split as one or more `datasets.IterableDataset`s."""
    import datasets

    builder = datasets.load_dataset_builder(path, subset, revision=revision)
    shards = builder.config.data_files
    if split == "train" and len(shards) == 1:
        (split,) = shards
    if split not in shards:
        raise UserError(f"{path} has no split named {split}, only {', '.join(shards)}")

    # `datasets` requires all shards to share the columns that it reads.
    if builder.name in ("json", "arrow"):
        for shard in shards[split]:
            yield datasets.load_dataset(builder.name, data_files=shard, split="train", streaming=True)
        return
    options = {}
    if builder.name == "parquet":
        features = builder.info.features or builder.as_streaming_dataset(split).features
        if text_field not in features:
            raise MissingFieldError(path, text_field, features)
        options["columns"] = [text_field]
    yield datasets.load_dataset(path, subset, revision=revision, split=split, streaming=True, **options)


def format_exception(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
