"""Reading market.csv as people and their spreadsheets write it."""

import codecs
import csv
import io
import re
import unicodedata
import warnings
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from fedlib.errors import InputError

REQUIRED = ("file", "score", "size")
COLUMNS = (*REQUIRED, "architecture")
MAX_MODELS = 20_000  # DeDES holds the distance between every pair
MAX_BYTES = 16 << 20
MAX_SIZE = 10**12

_DELIMITERS = ",;\t|"
_TITLE_LINES = 100
_DECIMAL = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,3})?")
_GROUPED = re.compile(r"\+?[1-9][0-9]{0,2}([.,\s'’_])[0-9]{3}(?:\1[0-9]{3})*([.,]0+)?")


@dataclass(frozen=True)
class Entry:
    """One model of a market."""

    file: str  # as it is listed
    path: Path
    score: float  # 0..1
    size: int
    architecture: str


@dataclass(frozen=True)
class _Row:
    source: Path
    line: int
    cells: dict[str, str]

    def error(self, problem: str) -> InputError:
        file = f" ({self.cells['file']:.200})" if self.cells["file"] else ""
        return InputError(f"{self.source}, row {self.line}{file}: {problem}")


def read_listing(market: Path) -> list[Entry]:
    """The models that a market's folder lists, each with a checkpoint that exists."""
    source = market if market.is_file() and market.suffix == ".csv" else market / "market.csv"
    text = _text(source)
    delimiter, percent, rows = _rows(source, text)
    if not rows:
        raise InputError(f"{source} lists no models. Add a row for each checkpoint.")
    # The scores show whether this file's "1.000" is one or a thousand.
    marks = {mark for row in rows for mark in ".," if mark in row.cells["score"]}
    mark = marks.pop() if len(marks) == 1 else "." if delimiter == "," else None
    entries, seen = [], dict[Path, int]()
    for row, score in zip(rows, _scores(rows, percent), strict=True):
        path = _checkpoint(row)
        if (first := seen.setdefault(path.resolve(), row.line)) != row.line:
            raise row.error(f"this checkpoint is a duplicate of row {first}. List it once.")
        architecture = row.cells.get("architecture", "")
        entries.append(Entry(row.cells["file"], path, score, _size(row, mark), architecture))
    return entries


def _text(source: Path) -> str:
    if not source.is_file():
        raise InputError(
            f"{source} is missing. Give the folder of your checkpoints, and put in it a "
            f"market.csv with the columns {', '.join(REQUIRED)}."
        )
    if source.stat().st_size > MAX_BYTES:
        raise InputError(f"{source} is beyond the limit of {MAX_BYTES >> 20} MiB. Shorten it.")
    try:
        data = source.read_bytes()
    except OSError as error:
        raise InputError(f"{source} cannot be read ({error}). Check its permissions.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _rows(source: Path, text: str) -> tuple[str, bool, list[_Row]]:
    """The delimiter, whether the header says that scores are percentages, and the rows."""
    lines = io.StringIO(text, newline=None).readlines()
    start, delimiter, header = _header(source, lines)
    names = [_column(cell) for cell in header]
    for name in COLUMNS:
        if names.count(name) > 1:
            raise InputError(f"{source} has two columns called {name}. Remove one.")
    rows: list[_Row] = []
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [cell.strip(" \t\n\xa0\ufeff\u200b\x1a") for cell in raw]
            if not any(cells) or [_column(cell) for cell in cells] == names:
                continue
            found = dict(zip(names, cells + [""] * len(names), strict=False))
            row = _Row(source, start + 1 + reader.line_num, found)
            if any(cells[max(i for i, name in enumerate(names) if name) + 1 :]):
                raise row.error(
                    "it has more cells than the header. Quote any value that holds "
                    f"{delimiter!r}, such as a number with a decimal comma."
                )
            rows.append(row)
            if len(rows) > MAX_MODELS:
                raise InputError(
                    f"{source} lists more than the limit of {MAX_MODELS:,} models. Split it."
                )
    except csv.Error as error:
        line = start + 1 + reader.line_num
        raise InputError(f"{source}, row {line}: {error}. Check its quotes.") from None
    return delimiter, "%" in header[names.index("score")], rows


def _header(source: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names the columns, below any title, and its delimiter and cells."""
    missing = list(REQUIRED)
    for number, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            names = {_column(cell) for cell in cells}
            missing = min(missing, [name for name in REQUIRED if name not in names], key=len)
            if not missing:
                return number, delimiter, cells
    raise InputError(
        f"{source} has no column called {' or '.join(missing)}. Save it as CSV, with a header "
        f"that names {', '.join(REQUIRED)} and, if you like, architecture."
    )


def _column(cell: str) -> str:
    return re.sub(r"\(.*?\)|\[.*?\]|[\W_]", "", cell[:100]).lower()


def _number(text: str) -> Decimal | None:
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    return (
        Decimal(text.replace(",", ".")) if len(text) <= 100 and _DECIMAL.fullmatch(text) else None
    )


def _scores(rows: list[_Row], percent: bool) -> list[float]:
    """Each score as a fraction. Decimals make 0.93, 93 and 93% the very same float."""
    scores, bare_percentages, fractions = [], False, []
    for row in rows:
        text = row.cells["score"]
        value = _number(text.removesuffix("%").strip())
        if value is None or not 0 <= value <= 100:
            raise row.error(
                f"the score is {text!r:.40}. Give the model's validation accuracy as 0.93, 93 "
                "or 93%."
            )
        marked = percent or text.endswith("%")
        bare_percentages |= not marked and value > 1
        if not marked and 0 < value <= 1:
            fractions.append((row, value))
        scores.append(float(value / 100 if marked or value > 1 else value))
    if bare_percentages and fractions:
        for row, value in fractions:
            if value == 1:
                raise row.error("other scores are percentages, so 1 is unclear. Write 1% or 100%.")
        row, value = fractions[0]
        more = f", and {len(fractions) - 1} more likewise" if len(fractions) > 1 else ""
        doubt = row.error(
            f"other scores are percentages, but {value} was read as {float(value):.1%}{more}. "
            f"If you meant {value}%, write the % sign."
        )
        warnings.warn(str(doubt), stacklevel=2)
    return scores


def _size(row: _Row, mark: str | None) -> int:
    text = digits = row.cells["size"]
    if (grouped := _GROUPED.fullmatch(text)) and grouped[1] != mark:
        separator, decimals = grouped.groups()
        if mark is None and re.fullmatch(r"\+?[0-9]+[.,]000", text):
            raise row.error(f"the size {text!r} can be read two ways. Write it in digits only.")
        digits = text.removesuffix(decimals or "").replace(separator, "")
    value = _number(digits)
    if value is None or not 0 < value <= MAX_SIZE or value != int(value):
        raise row.error(
            f"the size is {text!r:.40}. Give the model's number of training samples, a positive "
            f"whole number up to {MAX_SIZE:.0e}."
        )
    return int(value)


def _checkpoint(row: _Row) -> Path:
    name = row.cells["file"]
    if not name:
        raise row.error("the file is blank. Name the checkpoint, or remove the row.")
    # Windows writes backslashes, and macOS splits accents from their letters.
    slashed = name.replace("\\", "/")
    accents = unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)
    for spelling in (name, slashed, *accents):
        try:
            if (path := row.source.parent / spelling).is_file():
                return path
        except OSError:
            break
    raise row.error(
        f"this checkpoint is missing from {row.source.parent}. Put it there, or remove the row."
    )
