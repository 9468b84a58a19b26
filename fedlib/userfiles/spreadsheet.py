"""Reading a CSV file as people and their spreadsheets write it."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

import pandas as pd

from fedlib.errors import InputError

MAX_CELLS = 20_000_000

_DELIMITERS = ",;\t|"
_TITLE_LINES = 100
_PADDING = " \t\n\xa0\ufeff\u200b\x1a"


def read_cells(
    path: Path, required: Sequence[str], max_bytes: int, short_rows: bool = False
) -> tuple[pd.DataFrame, str]:
    """The cells as text, under their header and indexed by row number, and the delimiter.

    The header is the first line that names the `required` columns. Any title above it, blank
    rows and repeats of the header are left out. `short_rows` lets a row end early.
    """
    lines = _lines(path, max_bytes)
    start, delimiter = _header(path, lines, required)
    padded = lines[start].count(delimiter)  # a short row is filled up to the header's length
    if sum(1 + max(padded, line.count(delimiter)) for line in lines) > MAX_CELLS:
        raise InputError(f"{path} is beyond the limit of {MAX_CELLS:,} cells. Shorten it.")
    records: list[list[str]] = []
    try:
        for record in csv.reader(
            [*lines[start:], "\n"], delimiter=delimiter, skipinitialspace=True
        ):
            records.append([cell.strip(_PADDING) for cell in record])
    except csv.Error as error:
        row = start + len(records) + 1
        raise InputError(f"{path}, row {row}: {error}. Check its quotes.") from None
    if records[-1]:  # the blank line that was added fell inside a cell
        raise InputError(f"{path}, row {start + len(records)}: a quote is never closed. Close it.")
    width = 1 + max(i for i, name in enumerate(records[0]) if name)
    header = records[0][:width]
    header_text = "".join(records[0]).lower()
    rows = {}
    for row, cells in enumerate(records[1:], start + 2):
        repeats_header = "".join(cells).lower() == header_text
        if any(cells) and not repeats_header:
            rows[row] = cells
    if not short_rows and _start_with_row_names(rows.values(), len(records[0])):
        header, width = ["", *header], width + 1
    for row, cells in rows.items():
        if any(cells[width:]):
            raise InputError(
                f"{path}, row {row}: it has more cells than the header. Quote any value that holds "
                f"{delimiter!r}, such as a number with a decimal comma."
            )
        too_short = len(cells) < width and not short_rows
        # A stray quote puts all the rows down to the next quote into one cell.
        holds_other_rows = cells[-1].count(delimiter) >= 2 * width
        if too_short or holds_other_rows:
            raise InputError(
                f"{path}, row {row}: it has too few cells ({len(cells)} of {width}), or a quote "
                "that is never closed. Complete it, with empty cells where a value is missing."
            )
        rows[row] = (cells + [""] * width)[:width]
    return pd.DataFrame(list(rows.values()), list(rows), header, dtype=object), delimiter


def _start_with_row_names(rows: Collection[list[str]], columns: int) -> bool:
    """R writes a name of its own before each row, and no cell for those in the header."""
    if not all(len(cells) == columns + 1 for cells in rows):
        return False
    only_a_final_delimiter = not any(cells[-1] for cells in rows)
    return not only_a_final_delimiter and len({cells[0] for cells in rows}) == len(rows)


def heading(cell: str) -> str:
    """A column's name without its case, punctuation, or a unit in brackets."""
    cell = unicodedata.normalize("NFKC", cell[:200]).casefold()
    return re.sub(r"\(.*?\)|\[.*?\]|[\W_]", "", cell) or cell


def _lines(path: Path, max_bytes: int) -> list[str]:
    from bs4 import UnicodeDammit  # here, so that a machine without Jupyter can train on arrays

    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is beyond the limit of {max_bytes >> 20} MiB. Shorten it.")
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    lines = io.StringIO(text, newline=None).readlines()
    for row, line in enumerate(lines, 1):
        if "\0" in line:
            raise InputError(f"{path}, row {row}: it holds a NUL byte. Remove it, and save as CSV.")
    return lines


def _header(path: Path, lines: list[str], required: Sequence[str]) -> tuple[int, str]:
    """The header's line, counted from 0, and its delimiter."""
    closest: tuple[list[str], list[str]] = (list(required), [])
    for number, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:  # a long line, without this delimiter
                continue
            found = [cell.strip(_PADDING) for cell in cells if cell.strip(_PADDING)]
            headings = set(map(heading, found))
            missing = [name for name in required if heading(name) not in headings]
            if not missing:
                return number, delimiter
            # The error shows the line that lacks the fewest names and, of those, has most cells.
            closest = min(closest, (missing, found), key=lambda c: (len(c[0]), -len(c[1])))
    missing, found = closest
    raise InputError(
        f"{path} has no column called {' or '.join(missing)} (found: "
        f"{', '.join(found) or 'none':.300}). Check the spelling, and that it is a CSV file "
        f"with a header that names {', '.join(required)}."
    )
