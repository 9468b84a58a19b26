"""The rows of market.csv: each model's file, score and size."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from fedlib.errors import InputError, naming
from fedlib.userfiles.inputs import digits
from fedlib.userfiles.spreadsheet import heading, read_cells

REQUIRED = ("file", "score", "size")
COLUMNS = (*REQUIRED, "architecture")
MAX_MODELS = 20_000  # DeDES holds the distance between every pair
MAX_BYTES = 16 << 20
MAX_SIZE = 10**12

_WEIGHTS = ((".safetensors",), (".bin", ".pt", ".pth", ".ckpt", ".tar"))


class Entry(NamedTuple):
    """One model of a market."""

    file: str  # as it is listed
    listed: Path  # that file or folder
    path: Path  # the file of its weights
    score: float  # 0..1
    size: int
    architecture: str


def read_market_csv(market: Path) -> list[Entry]:
    """The models that a market's folder lists, each with a checkpoint that exists."""
    source = market if market.is_file() and market.suffix == ".csv" else market / "market.csv"
    if not source.is_file():
        raise InputError(
            f"{source.absolute()} is missing. Give the folder of your checkpoints, with a "
            f"market.csv with the columns {', '.join(REQUIRED)}."
        )
    cells, delimiter = read_cells(source, REQUIRED, MAX_BYTES, short_rows=True)
    rows = cells.rename(columns=heading)
    for name in COLUMNS:
        if list(rows).count(name) > 1:
            raise InputError(f"{source} has two columns called {name}. Remove one.")
    if len(rows) > MAX_MODELS:
        raise InputError(f"{source} lists more than the limit of {MAX_MODELS:,} models. Split it.")
    if rows.empty:
        raise InputError(f"{source} lists no models. Add a row for each checkpoint.")
    places = [_place(source, line, file) for line, file in rows["file"].items()]
    mark = _decimal_mark(rows["score"], delimiter)
    listed, paths, sizes, seen = [], [], [], dict[Path, object]()
    for place, (line, row) in zip(places, rows.iterrows(), strict=True):
        with naming(place):
            named, path = _checkpoint(source.parent, row["file"])
            listed.append(named)
            paths.append(path)
            first = seen.setdefault(path.resolve(), line)
            if first != line:
                raise InputError(f"this checkpoint is a duplicate of row {first}. List it once.")
            sizes.append(_size(row["size"], mark))
    # Scores are judged together, so only once each row is known to be a model, and not a total.
    percent = "%" in cells.columns[list(rows).index("score")]
    scores = _scores(dict(zip(places, rows["score"], strict=True)), percent)
    architectures = rows.get("architecture", [""] * len(rows))
    return list(map(Entry, rows["file"], listed, paths, scores, sizes, architectures))


def _place(source: Path, line: object, file: str) -> str:
    """How a message names a row."""
    return f"{source}, row {line} ({file:.200})" if file else f"{source}, row {line}"


def _decimal_mark(scores: Iterable[str], delimiter: str) -> str | None:
    """What settles whether this file's "1.000" is one or a thousand, if anything does."""
    marks = set("".join(scores)) & set(".,")
    if len(marks) == 1:
        return marks.pop()
    return "." if delimiter == "," else None


def _number(text: str, mark: str | None) -> Decimal | None:
    plain = digits(text, mark)
    return None if plain is None else Decimal(plain)


def _scores(texts: dict[str, str], percent: bool) -> list[float]:
    """Each place's score as a fraction. Decimals make 0.93, 93 and 93% the very same float."""
    fractions, percentages = {}, {}
    for place, text in texts.items():
        value = _number(text.removesuffix("%").strip(), "," if "," in text else ".")
        if value is None or not 0 <= value <= 100:
            raise InputError(
                f"{place}: the score is {text!r:.40}. Give the model's validation accuracy as "
                "0.93, 93 or 93%."
            )
        if percent or text.endswith("%") or value > 1:
            percentages[place] = value.scaleb(-2)
        else:
            fractions[place] = value
    # A bare number among percentages is accepted only if it is plainly a spreadsheet's cell that
    # lacks the percent format. Then it has as many decimals as the others: 71% is 0.71, so 0.93
    # passes. 0.9 is refused, since it may mean 0.9%.
    signed = all(texts[place].endswith("%") for place in percentages)
    for place, value in fractions.items():
        unformatted = signed and all(map(value.same_quantum, percentages.values()))
        if value and not unformatted:
            raise InputError(
                f"{place}: other scores are percentages, so {value} is unclear. Write {value}% or "
                f"{value.scaleb(2):f}%."
            )
    values = fractions | percentages
    return [float(values[place]) for place in texts]


def _size(text: str, mark: str | None) -> int:
    if mark is None and re.fullmatch(r"\+?[1-9][0-9]{0,2}[.,]000", text):
        raise InputError(f"the size {text!r} can be read two ways. Write it in digits only.")
    value = _number(text, mark)
    if value is None or not 0 < value <= MAX_SIZE or value != int(value):
        raise InputError(
            f"the size is {text!r:.40}. Give the model's number of training samples, a positive "
            f"whole number up to {MAX_SIZE:.0e}."
        )
    return int(value)


def _checkpoint(market: Path, name: str) -> tuple[Path, Path]:
    """The file or folder that a row names, and the file of its weights."""
    if not name:
        raise InputError("the file is blank. Name the checkpoint, or remove the row.")
    # Windows writes backslashes, and macOS splits accents from their letters.
    slashed = name.replace("\\", "/")
    accents = unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)
    for spelling in (name, slashed, *accents):
        path = market / spelling
        try:
            if path.is_file():
                return path, path
            if path.is_dir():
                return path, _only_weights(path)
        except OSError:
            break
    raise InputError(f"this checkpoint is missing from {market}. Put it there, or remove the row.")


def _weights_files(folder: Path) -> list[Path]:
    """The files that could be weights. The top level comes first, and .safetensors within each."""
    others = ("optimizer", "scheduler", "rng_state", "scaler", "training_args", ".")
    for pattern in ("*", "**/*"):
        paths = [path for path in sorted(folder.glob(pattern)) if not path.name.startswith(others)]
        for suffixes in _WEIGHTS:
            found = [path for path in paths if path.suffix in suffixes]
            if found:
                return found
    return []


def _only_weights(folder: Path) -> Path:
    """The weights in a model's folder, as Hugging Face or a trainer saves one."""
    found = _weights_files(folder)
    if len(found) != 1:
        listed = ", ".join(path.relative_to(folder).as_posix() for path in found[:12])
        raise InputError(
            f"this folder holds {len(found)} weights files ({listed or 'none'}). Name one of them "
            "in the row. Save a sharded model again as one file."
        )
    return found[0]
