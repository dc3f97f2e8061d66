"""Numbers and tables as text, for the terminal and Markdown; and finding a CSV's header."""

import csv
import math
import re
from collections.abc import Callable
from typing import NamedTuple

Table = list[list[str]]  # the first row is the header
MAX_TITLE_LINES = 100


def format_number(value: float | None, format_spec: str = ".3g") -> str:
    if value is None:
        return "-"
    return "diverges" if math.isinf(value) else format(value, format_spec)


def format_bytes(byte_count: float) -> str:
    for unit, unit_size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if byte_count >= unit_size:
            return f"{byte_count / unit_size:.1f} {unit}"
    return f"{byte_count:.0f} bytes"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def format_table(table: Table, left_column_count: int = 0) -> list[str]:
    """The table's lines. The first `left_column_count` columns are left-aligned."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        cells = [
            cell.ljust(widths[i]) if i < left_column_count else cell.rjust(widths[i]) for i, cell in enumerate(row)
        ]
        lines.append("  ".join(cells))
    return lines


def escape_markdown(text: str) -> str:
    """Escape Markdown's special characters, and collapse whitespace."""
    return re.sub(r"([\\`*_\[\]<>|&#$~])", r"\\\1", " ".join(text.split()))


class Header(NamedTuple):
    cells: list[str]
    line_count: int  # up to and including the header
    delimiter: str | None  # None if no row matched; `cells` is then the likeliest header
    title_rows: list[list[str]]


def find_header(lines: list[str], is_header: Callable[[list[str]], bool], delimiters: str = ",;\t|") -> Header:
    """The first row of `lines` that satisfies `is_header`, under the first delimiter with one."""
    widest_row: list[str] = []
    for delimiter in delimiters:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        title_rows: list[list[str]] = []
        for row in reader:
            cells = [cell.strip() for cell in row]
            if is_header(cells):
                return Header(cells, reader.line_num, delimiter, title_rows)
            title_rows.append(cells)
        widest_row = max([widest_row, *title_rows], key=len)
    return Header(widest_row, 0, None, [])
