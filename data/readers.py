"""Documents from files. A table has one document per row, and any other text file is one document."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from config import UserError
from data.files import get_format_suffix, open_binary, open_text

TextStream = Iterator[str | None]  # chunks of text, with None after each document
CHUNK_SIZE = 2**18  # in characters; bounds the memory needed for a large document
PROSE_SUFFIXES = (".txt", ".md")
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather")
UNSUPPORTED_FORMATS = {
    r"\.(bin|npy|npz|idx)": "contains token ids or other numeric data: pass the source text",
    r"\.(zip|tar|tgz|7z|rar|xz|lz4)": "is an unsupported archive: extract it",
    r"\.(pdf|docx?|odt|epub|xlsx?|pptx?)": "is not plain text: export its text",
}


def get_skip_reason(path: Path, text_field: str, is_only_file: bool) -> str | None:
    """Why the file is not corpus text, or None. A malformed corpus file is kept, so that reading it raises."""
    suffix = get_format_suffix(path)
    # In a directory, these are often not corpus text: package.json, a table of metrics, a test fixture.
    is_small_jsonl = suffix in (".jsonl", ".ndjson") and path.stat().st_size < CHUNK_SIZE
    is_ambiguous = not is_only_file and (suffix in (".json", ".csv", ".tsv") or is_small_jsonl)
    if suffix in PROSE_SUFFIXES or (suffix in TABLE_SUFFIXES and not is_ambiguous):
        return None
    for pattern, reason in UNSUPPORTED_FORMATS.items():
        if re.fullmatch(pattern, suffix):
            return reason
    return inspect_content(path, text_field, path.stat().st_ctime_ns)


@cache
def inspect_content(path: Path, text_field: str, ctime_ns: int) -> str | None:
    """The skip reason that the first chunk implies. `ctime_ns` only invalidates the memoized result."""
    try:
        with open_binary(path) as file:
            prefix = file.read(CHUNK_SIZE)
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error})") from None
    if get_format_suffix(path) not in TABLE_SUFFIXES:
        return None if is_utf8_text(prefix) else "is neither UTF-8 text nor a supported table format"
    from data import tables

    mentions_field = re.search(rb"\b%b\b" % re.escape(text_field.encode()), prefix, re.IGNORECASE)
    if mentions_field and not tables.is_field_missing(path, text_field):
        return None
    return f"has no field {text_field!r}: set --text-field"


def is_utf8_text(prefix: bytes) -> bool:
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(prefix)
    except UnicodeError:
        return False


def is_table(path: Path, text_field: str) -> bool:
    """JSON Lines is also detected by content, because shards have names such as wiki_00 or part-0000.gz."""
    if get_format_suffix(path) in (*TABLE_SUFFIXES, *PROSE_SUFFIXES):
        return get_format_suffix(path) in TABLE_SUFFIXES
    with open_text(path) as file:
        first_line = file.readline(CHUNK_SIZE)
    return bool(re.match(rf'\{{(.*[,\s])?"{re.escape(text_field)}": ?"', first_line))


def read_files(files: list[Path], text_field: str) -> TextStream:
    for path in files:
        try:
            if is_table(path, text_field):
                from data import tables

                yield from chunk_documents(tables.read_table(path, text_field))
            else:
                yield from read_text(path)
        except UnicodeError:
            raise UserError(f"{path} is not UTF-8 text: convert it to UTF-8, or remove it from --data") from None
        except OSError as error:  # such as a truncated compressed file
            raise UserError(f"{path} cannot be read ({error})") from None


def read_text(path: Path) -> TextStream:
    with open_text(path) as file:
        for chunk in align_chunks_to_words(iter(lambda: file.read(CHUNK_SIZE), "")):
            if chunk and "\0" in chunk:  # NUL is valid UTF-8, but indicates UTF-16 or binary data
                raise UnicodeError
            yield chunk


def chunk_documents(documents: Iterable[str | None]) -> TextStream:
    for text in filter(None, documents):
        if len(text) <= CHUNK_SIZE:
            yield from (text, None)
        else:
            yield from align_chunks_to_words(text[i : i + CHUNK_SIZE] for i in range(0, len(text), CHUNK_SIZE))


def align_chunks_to_words(chunks: Iterable[str]) -> TextStream:
    """Move one document's chunk boundaries to spaces between words, where tokenizers start a new token anyway."""
    remainder = None
    for chunk in chunks:
        last_word = re.match(r"(?s).*\w(?= \w)", chunk)
        boundary = last_word.end() if last_word else len(chunk)
        yield (remainder or "") + chunk[:boundary]
        remainder = chunk[boundary:]
    if remainder is not None:
        yield from (remainder, None)
