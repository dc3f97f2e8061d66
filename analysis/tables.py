"""CSV syntax: delimiters, headers, comments and numbers. trackers.py interprets the columns."""

import csv
import io
import itertools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from config import UserError
from support.formatting import MAX_TITLE_LINES, find_header

DIVERGED = re.compile(r"[-+]?(nan|inf(inity)?|∞)|div(erged)?|#num!|#div/0!", re.IGNORECASE)
THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.'\s]\d{3})+")
NUMBER = r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?"
UNITS = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
FOOTER_LABELS = ("total", "totals", "grand total", "sum", "average", "mean")

Record = tuple[int, list[str]]  # a line number and the cells on that line


class Row(NamedTuple):
    line: int
    cells: dict[str, str]


class Table(NamedTuple):
    path: Path
    rows: list[Row]
    declared: set[str]  # the columns that the tracker marks as settings
    metrics: set[str]  # the columns that the tracker marks as metrics
    notes: list[str]

    @property
    def names(self) -> list[str]:
        return list(self.rows[0].cells)

    def get_column(self, name: str) -> list[str]:
        return [row.cells[name] for row in self.rows]

    def has_columns(self, *names: str) -> bool:
        return all(name in self.rows[0].cells for name in names)

    def set_column(self, name: str, cells: list[str]) -> "Table":
        return self._replace(
            rows=[Row(x.line, x.cells | {name: cell}) for x, cell in zip(self.rows, cells, strict=True)]
        )

    def filter_rows(self, mask: list[bool]) -> "Table":
        return self._replace(rows=list(itertools.compress(self.rows, mask)))


class LabeledFloat(float):
    """A size such as 1.2b: it compares as a number, and prints as its original text."""

    label: str

    def __str__(self) -> str:
        return self.label

    def __format__(self, format_spec: str) -> str:
        return super().__format__(format_spec) if format_spec else self.label


def format_csv(rows: list[dict]) -> str:
    def escape_formula(value: Any) -> Any:
        return "'" + value if isinstance(value, str) and value.startswith(("=", "+", "-", "@")) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rows[0], *(map(escape_formula, row.values()) for row in rows)])
    return text.getvalue()


def read_csv(path: Path, text: str | None, is_header: Callable[[list[str]], bool]) -> tuple[list[str], list[Record]]:
    """The first line that satisfies `is_header` under any delimiter, and the records below it.

    `text` replaces the file's content. If no line matches, return the likeliest header and no
    records.
    """
    try:
        lines = list(io.StringIO(path.read_text(encoding="utf-8-sig") if text is None else text))
        header, line_count, delimiter, _ = find_header(lines[:MAX_TITLE_LINES], is_header)
        if delimiter is None:
            return header, []
        reader = csv.reader(lines[line_count:], delimiter=delimiter, skipinitialspace=True)
        records = ((line_count + reader.line_num, list(map(str.strip, line))) for line in reader)
        return header, [(line, cells) for line, cells in records if any(cells) and cells != header]
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from None
    except csv.Error as error:
        raise UserError(f"{path} is not a valid CSV file: {error}") from None


def select_data_records(path: Path, records: list[Record], column_count: int, required: list[int]) -> list[Record]:
    """Drop comments and a footer of totals, and pad each record. `required` are column indices."""
    selected = []
    for line, cells in records:
        cells = cells + [""] * (column_count - len(cells))
        if cells[0].startswith("#") and is_comment([cells[index] for index in required]):
            continue
        if any(cells[column_count:]):
            raise UserError(
                f"{path}, line {line}: more cells than the header has columns; quote numbers that contain a comma"
            )
        selected.append((line, cells))
    labels = [cells[0].lower() for _, cells in selected]
    if labels and labels[-1] in FOOTER_LABELS and labels.count(labels[-1]) == 1:
        selected.pop()
    if not selected:
        raise UserError(f"{path} has a header but no runs")
    return selected


def is_comment(required_cells: list[str]) -> bool:
    """A line that starts with # is a comment, unless it is a run named like `#7 rerun`."""
    is_commented_out = any(x.startswith("#") and not DIVERGED.fullmatch(x) for x in required_cells)
    return is_commented_out or not any(re.fullmatch(NUMBER, x.lower()) for x in required_cells)


def parse_numbers(table: Table, name: str, is_integer: bool = False, hint: str = "") -> list[float]:
    """A comma is the decimal separator, unless the column has points or `is_integer`."""
    decimal_separator = "." if any("." in cell for cell in table.get_column(name)) else ","
    values = []
    for row in table.rows:
        text = row.cells[name].replace("−", "-").lstrip("'")
        if is_integer and THOUSANDS.fullmatch(text):
            text = re.sub(r"\D", "", text)
        try:
            values.append(math.inf if DIVERGED.fullmatch(text) else float(text.replace(decimal_separator, ".")))
        except ValueError:
            message = f"{table.path}, line {row.line}: {name} is {row.cells[name]!r}, not a number{hint}"
            raise UserError(message) from None
    return values


def parse_quantity(text: str) -> float | None:
    """Parse a size such as 130m, 1.2B, pythia-70m, 4,096 or 2e10. None if `text` is not one."""
    normalized = text.strip().lower()
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+[kmbt]?", normalized):
        normalized = normalized.replace(",", "")
    normalized = re.sub(r"^[a-z].*[-_ ](?=[\d.]+[kmbt]$)", "", normalized)
    match = re.fullmatch(rf"(?P<number>{NUMBER})\s*(?P<unit>[kmbgt]?)", normalized)
    if match is None:
        return None
    value = LabeledFloat(round(float(match["number"].replace(",", ".")) * UNITS.get(match["unit"], 1), 12))
    value.label = text.strip()
    return value
