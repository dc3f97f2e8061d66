"""Documents from files, which may be compressed. A table (JSON, JSON Lines, CSV, TSV, Parquet or
Arrow) has one document per row, and any other text file is one document.

JSON and CSV use the standard library's parsers. Those in pyarrow limit a row to one block, accept
an unclosed quote and turn a missing field into null.
"""

import codecs
import csv
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from config import UserError
from support.formatting import MAX_TITLE_LINES, find_header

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
COMPRESSION_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
Documents = Iterator[str | None]  # None for an empty cell
PARQUET_BUFFER_SIZE = 2**20  # in bytes; without it, pyarrow loads the column of a whole row group
LIST_MESSAGE = (
    "the field {!r} holds lists, not text. To fine-tune on chat messages, export the model "
    "and use TRL's SFTTrainer: see docs/export.md"
)


class Piece(NamedTuple):
    text: str
    is_first: bool  # of its document
    is_last: bool


def get_skip_reason(path: Path, text_field: str, is_only_file: bool) -> str | None:
    """Why the file is not corpus text, or None. A malformed one is kept, so reading raises."""
    suffix = get_format_suffix(path)
    # In a directory, these are often not corpus text: package.json, metrics, a test fixture.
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
    """The skip reason that the first chunk implies. `ctime_ns` invalidates the memo."""
    try:
        with open_binary(path) as file:
            prefix = file.read(CHUNK_SIZE)
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error})") from None
    if get_format_suffix(path) not in TABLE_SUFFIXES:
        return None if is_utf8_text(prefix) else "is neither UTF-8 text nor a supported table format"
    mentions_field = re.search(rb"\b%b\b" % re.escape(text_field.encode()), prefix, re.IGNORECASE)
    if mentions_field and not is_field_missing(path, text_field):
        return None
    return f"has no field {text_field!r}: set --text-field"


def is_utf8_text(prefix: bytes) -> bool:
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(prefix)
    except UnicodeError:
        return False


def is_table(path: Path, text_field: str) -> bool:
    """JSON Lines is also detected by content: shards have names such as wiki_00."""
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
        rows = filter(None, read_table(path, text_field))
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
    """The pieces do not depend on the chunks, so every file cuts a passage alike."""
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


class MissingFieldError(UserError):
    def __init__(self, location: object, text_field: str, fields: Iterable[str]):
        field_names = ", ".join(itertools.islice(fields, 12)) or "none"
        super().__init__(f"{location}: no text in field {text_field!r} (fields: {field_names}); set --text-field")


def get_format_suffix(path: Path) -> str:
    """The lowercase suffix, ignoring compression: .jsonl for a.jsonl.gz."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSION_CODECS else path).suffix.lower()


def open_binary(path: Path) -> Any:
    if path.suffix.lower() not in COMPRESSION_CODECS:
        return open(path, "rb")
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), COMPRESSION_CODECS[path.suffix.lower()]))


def open_text(path: Path) -> TextIO:
    return io.TextIOWrapper(open_binary(path), encoding="utf-8-sig")


def read_table(path: Path, text_field: str) -> Documents:
    suffix = get_format_suffix(path)
    if suffix in (".parquet", ".arrow", ".feather"):
        return read_columnar(path, text_field)
    if suffix in (".csv", ".tsv"):
        return read_csv(path, text_field)
    return read_json_rows(path, text_field) if suffix == ".json" else read_json_lines(path, text_field)


def is_field_missing(path: Path, text_field: str) -> bool:
    try:
        if get_format_suffix(path) in (".csv", ".tsv"):
            read_header(path, text_field)
        else:
            next(read_table(path, text_field), None)
    except (UserError, UnicodeError) as error:  # read_files reports the other errors
        return isinstance(error, MissingFieldError)
    return False


def extract_text(row: Any, text_field: str, location: str) -> str | None:
    if isinstance(row, dict) and text_field not in row:
        raise MissingFieldError(location, text_field, row)
    text = row[text_field] if isinstance(row, dict) else row
    if text is None or text != text:  # pandas writes an empty cell as NaN
        return None
    if isinstance(text, list):
        raise UserError(f"{location}: {LIST_MESSAGE.format(text_field)}")
    if not isinstance(text, str):
        raise MissingFieldError(location, text_field, row if isinstance(row, dict) else [])
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise UserError(f"{location}: the text has a lone surrogate, which is invalid Unicode: fix or remove the row")
    return text


def read_json_lines(path: Path, text_field: str) -> Documents:
    with open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                row = json.loads(line)
            except ValueError as error:
                raise UserError(f"{path}, line {line_number}: expected one JSON object per line ({error})") from None
            del line  # lowers the peak memory for a very long row
            yield extract_text(row, text_field, f"{path}, line {line_number}")


def read_json_rows(path: Path, text_field: str) -> Documents:
    """A list of rows, an object that contains such a list, a single row, or JSON Lines as in C4."""
    with open_text(path) as file:
        lines = itertools.filterfalse(str.isspace, file)
        first_line = next(lines, "[]").strip()
        is_json_lines = first_line.startswith("{") and first_line.endswith("}") and next(lines, None)
    if is_json_lines:
        yield from read_json_lines(path, text_field)
        return
    with open_text(path) as file:
        try:
            rows = json.loads(file.read() or "[]")
        except json.JSONDecodeError as error:
            raise UserError(f"{path} is not valid JSON ({error})") from None
    if isinstance(rows, dict):
        nested = rows.get(text_field, rows.get("data"))
        if isinstance(nested, dict) and all(map(str.isdigit, nested)):  # as pandas writes it
            nested = list(nested.values())
        rows = nested if isinstance(nested, list) else rows
    for row_number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield extract_text(row, text_field, f"{path}, row {row_number}")


def read_csv(path: Path, text_field: str) -> Documents:
    header_line_number, header, dialect = read_header(path, text_field)
    with open_text(path) as file:
        column_index = [name.strip().lower() for name in header].index(text_field.lower())
        if len(header) == 1:
            dialect = {"delimiter": "\0"}  # with one column, commas and tabs are text
        if dialect["delimiter"] in "\t\0" and has_literal_quotes(path, header_line_number, dialect, len(header)):
            dialect["quoting"] = csv.QUOTE_NONE
        rows = csv.reader(itertools.islice(file, header_line_number, None), strict=True, **dialect)
        try:
            for row in rows:
                if row == header or not "".join(row).strip():  # joined files repeat the header
                    continue
                if len(row) <= column_index or any(row[len(header) :]):
                    raise csv.Error(f"the row has {len(row)} cells, the header {len(header)}")
                yield row[column_index]
        except csv.Error as error:
            line_number = header_line_number + rows.line_num
            raise UserError(f"{path}, line {line_number}: {error}; check the quoting of the text") from None


def read_header(path: Path, text_field: str) -> tuple[int, list[str], dict]:
    """The header's line number, its cells and the csv dialect."""
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as file:
        lines = list(itertools.islice(file, MAX_TITLE_LINES))
    delimiters = "\t,;|" if get_format_suffix(path) == ".tsv" else ",;\t|"
    header = find_header(lines, lambda x: text_field.lower() in map(str.lower, x), delimiters)
    # A full row above it is the real header, and the match is a value in some column.
    full_rows = [x for x in header.title_rows if sum(map(bool, x)) >= max(2, len(header.cells))]
    if header.delimiter is None or full_rows:
        raise MissingFieldError(path, text_field, (x[:40] for x in (full_rows or [header.cells])[0]))
    has_spaces = f"{header.delimiter} " in lines[header.line_count - 1]
    return header.line_count, header.cells, {"delimiter": header.delimiter, "skipinitialspace": has_spaces}


def has_literal_quotes(path: Path, skipped_count: int, dialect: dict, column_count: int) -> bool:
    """Whether quotes are text, as in a TSV written with "\\t".join(), rather than CSV quoting.

    They are if every line has `column_count` cells, and quoting would fail or merge lines.
    """
    with open_text(path) as file:
        lines = itertools.islice(file, skipped_count, None)
        if any(x.strip() and x.count(dialect["delimiter"]) != column_count - 1 for x in lines):
            return False
    with open_text(path) as file:
        rows = csv.reader(itertools.islice(file, skipped_count, None), strict=True, **dialect)
        try:
            row_count = sum(1 for _ in rows)
        except csv.Error:
            return True
    return column_count > 1 and row_count < rows.line_num


def read_columnar(path: Path, text_field: str) -> Documents:
    import pyarrow

    try:
        with open_binary(path) as file:
            schema, batches = open_record_batches(file, get_format_suffix(path), text_field)
            column_types = {column.name: str(column.type) for column in schema}
            if "list<" in column_types.get(text_field, ""):
                raise UserError(f"{path}: {LIST_MESSAGE.format(text_field)}")
            if not re.match(r"(dictionary<values=)?(large_)?string", column_types.get(text_field, "")):
                raise MissingFieldError(path, text_field, column_types)
            for batch in batches:
                yield from batch.column(text_field).to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a readable {get_format_suffix(path)} file ({error})") from None


def open_record_batches(file: Any, suffix: str, text_field: str) -> tuple[Any, Iterable]:
    """The schema and batches of a Parquet file, or an Arrow file or stream."""
    import pyarrow.parquet

    if suffix != ".parquet" and not file.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_stream(file)
        return reader.schema, reader
    if not file.seekable():  # compressed; both file formats keep their metadata in a footer
        file = io.BytesIO(file.read())
    if suffix == ".parquet":
        reader = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=PARQUET_BUFFER_SIZE)
        return reader.schema_arrow, reader.iter_batches(batch_size=256, columns=[text_field])
    reader = pyarrow.ipc.open_file(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
