"""Documents from files. A table has one document per row, and any other text file is one document."""

import codecs
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from config import UserError
from data import tables
from data.tables import get_format_suffix, open_binary, open_text

CHUNK_SIZE = 2**18  # in characters; bounds the memory needed for a large document
MAX_UNCUT_LENGTH = 2**14
MEAN_PIECE_LENGTH = 2**13
LINE_PATTERN = re.compile(r"[^\n]{0,255}+[\s\S]")  # up to 256 characters
BOUNDARY_PATTERN = re.compile(r"(?<=\S\n)(?=\S)|(?<=\w)(?= \w)")  # every tokenizer splits there
PROSE_SUFFIXES = (".txt", ".md")
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather")
UNSUPPORTED_FORMATS = {
    r"\.(bin|npy|npz|idx)": "contains token ids or other numeric data: pass the source text",
    r"\.(zip|tar|tgz|7z|rar|xz|lz4)": "is an unsupported archive: extract it",
    r"\.(pdf|docx?|odt|epub|xlsx?|pptx?)": "is not plain text: export its text",
}


class Piece(NamedTuple):
    text: str
    is_first: bool  # of its document
    is_last: bool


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


def read_documents(path: Path, text_field: str, rows_are_lines: bool = False) -> Iterator[Piece]:
    """Each document in pieces. Only a long one has several."""
    try:
        if not is_table(path, text_field):
            yield from split_document(read_text(path))
            return
        rows = filter(None, tables.read_table(path, text_field))
        for chunks in [rows] if rows_are_lines else ([row] for row in rows):
            yield from split_document(chunks)
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text: convert it, or remove it from --data") from None
    except OSError as error:  # such as a truncated compressed file
        raise UserError(f"{path} cannot be read ({error})") from None


def read_text(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while chunk := file.read(CHUNK_SIZE):
            if "\0" in chunk:  # NUL is valid UTF-8, but indicates UTF-16 or binary data
                raise UnicodeError
            yield chunk


def split_document(chunks: Iterable[str]) -> Iterator[Piece]:
    """The pieces do not depend on the chunks, so a passage is cut alike in every file that has it."""
    text = ""
    is_first = True
    for chunk in chunks:
        text += chunk
        if len(text) <= MAX_UNCUT_LENGTH and is_first:
            continue
        start = 0
        while end := find_cut(text, start):
            yield Piece(text[start:end], is_first, False)
            start = end
            is_first = False
        text = text[start:]
    if text:
        yield Piece(text, is_first, True)


def find_cut(text: str, start: int) -> int | None:
    """The first token boundary after a line that its hash selects. None if that needs more text."""
    for line in LINE_PATTERN.finditer(text, start):
        is_selected = zlib.crc32(line[0].encode()) % MEAN_PIECE_LENGTH < len(line[0])
        if is_selected or line.end() - start > CHUNK_SIZE:
            limit = line.end() + MEAN_PIECE_LENGTH
            boundary = BOUNDARY_PATTERN.search(text, line.end(), limit)
            return boundary.end() if boundary else line.end() if limit <= len(text) else None
    return None
