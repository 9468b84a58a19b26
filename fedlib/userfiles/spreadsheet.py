"""Reading a CSV file as people and their spreadsheets write it."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from charset_normalizer import from_bytes

from fedlib.errors import InputError

MAX_CELLS = 20_000_000

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DELIMITERS = ",;\t|"
_TITLE_LINES = 100
_PADDING = " \t\n\xa0\ufeff\u200b\x1a"


def read_cells(path: Path, required: Sequence[str], max_bytes: int) -> tuple[pd.DataFrame, str]:
    """The cells as text, under their header and indexed by row number, and the delimiter.

    The header is the first line that names the `required` columns. Any title above it, blank
    rows and repeats of the header are left out.
    """
    lines = io.StringIO(_text(path, max_bytes), newline=None).readlines()
    start, delimiter = _header(path, lines, required)
    width = 1 + max(line.count(delimiter) for line in lines[start:])
    if width * (len(lines) - start) > MAX_CELLS:
        raise InputError(f"{path} is beyond the limit of {MAX_CELLS:,} cells. Shorten it.")
    try:
        cells = pd.read_csv(
            io.StringIO("\n" * start + "".join(lines[start:])),  # so that errors count rows rightly
            sep=delimiter,
            names=range(width),
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise InputError(f"{path}: {str(error).strip()}. Check its quotes.") from None
    cells = cells[start:].fillna("").apply(lambda column: column.str.strip(_PADDING))
    cells.index += 1
    header, rows = cells.iloc[0], cells.iloc[1:]
    repeated = (rows.apply(lambda column: column.str.lower()) == header.str.lower()).all(axis=1)
    rows = rows[(rows != "").any(axis=1) & ~repeated]
    named = 1 + header[header != ""].index[-1]
    for row in rows.index[(rows.iloc[:, named:] != "").any(axis=1)]:
        raise InputError(
            f"{path}, row {row}: it has more cells than the header. Quote any value that holds "
            f"{delimiter!r}, such as a number with a decimal comma."
        )
    return rows.iloc[:, :named].set_axis(header[:named].tolist(), axis=1), delimiter


def heading(cell: str) -> str:
    """A column's name without its case, punctuation, or a unit in brackets."""
    cell = unicodedata.normalize("NFKC", cell[:200]).casefold()
    return re.sub(r"\(.*?\)|\[.*?\]|[\W_]", "", cell) or cell


def _text(path: Path, max_bytes: int) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is beyond the limit of {max_bytes >> 20} MiB. Shorten it.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    # Tables do not look like prose, so take the first encoding that fits, and not the likeliest.
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    text = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if text is None or "\0" in str(text):
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as CSV UTF-8.")
    return str(text)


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
            closest = min(closest, (missing, found), key=lambda c: (len(c[0]), -len(c[1])))
    missing, found = closest
    raise InputError(
        f"{path} has no column called {' or '.join(missing)} (found: "
        f"{', '.join(found) or 'none':.300}). Save it as CSV, with a header that names "
        f"{', '.join(required)}."
    )
