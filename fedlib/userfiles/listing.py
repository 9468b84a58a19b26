"""The rows of market.csv: each model's file, score and size."""

import re
import unicodedata
import warnings
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from fedlib.errors import InputError
from fedlib.userfiles.inputs import digits
from fedlib.userfiles.spreadsheet import heading, read_cells

REQUIRED = ("file", "score", "size")
COLUMNS = (*REQUIRED, "architecture")
MAX_MODELS = 20_000  # DeDES holds the distance between every pair
MAX_BYTES = 16 << 20
MAX_SIZE = 10**12

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "*.pt", "*.pth")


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
    delimiter, percent, rows = _rows(source)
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


def _rows(source: Path) -> tuple[str, bool, list[_Row]]:
    """The delimiter, whether the header says that scores are percentages, and the rows."""
    if not source.is_file():
        raise InputError(
            f"{source} is missing. Give the folder of your checkpoints, and put in it a "
            f"market.csv with the columns {', '.join(REQUIRED)}."
        )
    cells, delimiter = read_cells(source, REQUIRED, MAX_BYTES)
    names = list(map(heading, cells.columns))
    for name in COLUMNS:
        if names.count(name) > 1:
            raise InputError(f"{source} has two columns called {name}. Remove one.")
    if len(cells) > MAX_MODELS:
        raise InputError(f"{source} lists more than the limit of {MAX_MODELS:,} models. Split it.")
    rows = [
        _Row(source, line, dict(zip(names, values, strict=True)))
        for line, *values in cells.itertuples(name=None)
    ]
    return delimiter, "%" in cells.columns[names.index("score")], rows


def _number(text: str, mark: str | None) -> Decimal | None:
    plain = digits(text, mark)
    return None if plain is None else Decimal(plain)


def _scores(rows: list[_Row], percent: bool) -> list[float]:
    """Each score as a fraction. Decimals make 0.93, 93 and 93% the very same float."""
    scores, bare_percentages, fractions = [], False, []
    for row in rows:
        text = row.cells["score"]
        value = _number(text.removesuffix("%").strip(), "," if "," in text else ".")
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
    text = row.cells["size"]
    if mark is None and re.fullmatch(r"\+?[1-9][0-9]{0,2}[.,]000", text):
        raise row.error(f"the size {text!r} can be read two ways. Write it in digits only.")
    value = _number(text, mark)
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
            if path.is_dir():
                return _only_weights(row, path)
        except OSError:
            break
    raise row.error(
        f"this checkpoint is missing from {row.source.parent}. Put it there, or remove the row."
    )


def _only_weights(row: _Row, folder: Path) -> Path:
    """The weights in a model's folder, as Hugging Face saves one."""
    others = ("optimizer", "scheduler", "rng_state", "scaler", ".")
    kinds = (
        [p for p in sorted(folder.glob(kind)) if not p.name.startswith(others)] for kind in _WEIGHTS
    )
    found = next(filter(None, kinds), [])
    if len(found) != 1:
        raise row.error(
            f"this folder holds {len(found)} weights files. Name one file, and save a sharded "
            "model again as one."
        )
    return found[0]
