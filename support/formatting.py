"""Numbers and tables as text, for the terminal and for Markdown."""

import math
import re

Table = list[list[str]]  # the first row is the header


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
    """The table's lines. The first `left_column_count` columns are left-aligned, and the others right-aligned."""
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
