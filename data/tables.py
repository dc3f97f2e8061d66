"""Opening a file that may be compressed, and reading the text column of a table: JSON, JSON Lines, CSV, TSV, Parquet or Arrow.

JSON and CSV use the standard library's parsers. Those in pyarrow limit a row to one block, accept an unclosed quote
and turn a missing field into null.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from config import UserError
from support.formatting import MAX_TITLE_LINES, find_header

COMPRESSION_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
Documents = Iterator[str | None]  # None for an empty cell
PARQUET_BUFFER_SIZE = 2**20  # in bytes; without it, pyarrow loads the column of a whole row group
LIST_MESSAGE = (
    "the field {!r} holds lists, not text. To fine-tune on chat messages, export the model "
    "and use TRL's SFTTrainer: see docs/export.md"
)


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
        if isinstance(nested, dict) and all(map(str.isdigit, nested)):  # pandas keys a column by row index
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
                if row == header or not "".join(row).strip():  # concatenated files repeat the header
                    continue
                if len(row) <= column_index or any(row[len(header) :]):
                    raise csv.Error(f"the row has {len(row)} cells and the header has {len(header)}")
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
    header = find_header(lines, lambda cells: text_field.lower() in map(str.lower, cells), delimiters)
    # A full row above it is the real header, and the match is a value such as `text` in a column `type`.
    full_rows = [row for row in header.title_rows if sum(map(bool, row)) >= max(2, len(header.cells))]
    if header.delimiter is None or full_rows:
        raise MissingFieldError(path, text_field, (cell[:40] for cell in (full_rows or [header.cells])[0]))
    has_spaces = f"{header.delimiter} " in lines[header.line_count - 1]
    return header.line_count, header.cells, {"delimiter": header.delimiter, "skipinitialspace": has_spaces}


def has_literal_quotes(path: Path, skipped_count: int, dialect: dict, column_count: int) -> bool:
    """Whether quote characters are text, as in a TSV written with "\\t".join(), rather than CSV quoting.

    They are if every line has `column_count` cells, and CSV quoting would either fail or merge such lines.
    """
    with open_text(path) as file:
        lines = itertools.islice(file, skipped_count, None)
        if any(line.strip() and line.count(dialect["delimiter"]) != column_count - 1 for line in lines):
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
    """The schema and the record batches of a Parquet file, an Arrow file, or an Arrow stream as `datasets` saves."""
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
