"""Whether new samples look like those that the models were trained on.

client_model.py is given a copy of this file, after that of `inputs`.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fedlib.userfiles.inputs import (
    encoded,
    magnitudes,
    peaks,
    places,
    read_array,
    read_columns,
    scaled,
)

_OTHER_SCALE = 50  # catches 0..255 for 0..1
_FEW_ROWS = 10  # fewer odd cells than this may be one unusual patient's, and are only counted
# Of the cells that were in order in training, the shares that may now be empty, or unknown.
_MORE_EMPTY, _MORE_UNKNOWN = 0.5, 0.1
_UNREMARKED = 0.05  # and the share that may be empty without a warning
_NAMED = 5  # findings in one warning
_PICKED = "If you picked these rows out of a larger table, give the whole table."


class Batch(NamedTuple):
    """Samples that are judged together, such as one client's.

    `usual` tells of such samples in training. For each column it has the share of "empty" cells,
    the share of "unknown" values among the rest, and how many categories or codes were "held".
    """

    whose: str  # for a message, such as " of client 'north'"
    members: np.ndarray  # their places among all the samples
    usual: Mapping[str, Any]


class Cells(NamedTuple):
    """One column, and what the models make of each cell."""

    values: np.ndarray
    empty: np.ndarray
    unknown: np.ndarray
    place: np.ndarray  # among the column's categories or codes, or -1

    def of(self, members: np.ndarray) -> "Cells":
        return Cells(*(each[members] for each in self))

    def held(self) -> int:
        """How many of the column's categories or codes occur."""
        return len(np.unique(self.place[(self.place >= 0) & ~self.empty]))


def checked_input(
    samples: Any,
    recipe: Mapping[str, Any],
    usual: Mapping[str, Any] | None = None,
    clients: Sequence[Batch] = (),
) -> torch.Tensor:
    """A batch of samples as float32, or a ValueError that says what is wrong with them.

    All samples are judged against `usual`, by default that of any client, and then each of
    `clients` against its own.
    """
    usual = usual or recipe.get("usual", {})
    if "columns" not in recipe:
        x = read_array(samples, recipe)
        reached = peaks(x)
        for batch in (Batch("", np.arange(len(x)), usual), *clients):
            _check_scale(reached[batch.members], recipe["peak"], batch.whose)
        return scaled(x, recipe)
    rows, values = read_columns(samples, recipe)
    everyone, remarks = Batch("", np.arange(len(rows)), usual), []
    for j, (given, column) in enumerate(zip(values, recipe["columns"], strict=True)):
        cells, name = judged(given, column), column["name"]
        for whose, members, own in (everyone, *clients):
            _check_unit(given[members], column, whose)
            expected = {kind: each[j] for kind, each in own.items()}
            _check_cells(name, cells.of(members), rows[members], expected, whose)
        if cells.unknown.any():
            remarks.append(_unknown_values(name, cells, rows, ""))
        if _exceeds(cells.empty, _allowed(usual["empty"][j], _UNREMARKED)):
            remarks.append(_empty_cells(name, cells, ""))
    if len(remarks) > _NAMED:
        remarks[_NAMED:] = [f"There are {len(remarks) - _NAMED:,} more such findings."]
    if remarks:
        warnings.warn(f"{' '.join(remarks)} Trust the answers for those rows less.", stacklevel=3)
    return encoded(values, recipe["columns"])


def judged(values: np.ndarray, column: Mapping[str, Any]) -> Cells:
    """A value is unknown if it is no category or code of the column's, or of an unheard-of size."""
    is_category = "categories" in column
    empty = values == "" if is_category else np.isnan(values)
    place = places(values, column)
    if is_category or column["codes"]:
        return Cells(values, empty, ~empty & (place < 0), place)
    unknown = _distances(values, column) > _reach(column, 1)
    if not column["quantiles"][0] <= 0 <= column["quantiles"][-1]:
        unknown[values == 0] = True  # as when zeros were written into empty cells
    return Cells(values, empty, unknown, place)


def _check_cells(
    name: str, cells: Cells, rows: np.ndarray, usual: Mapping[str, float], whose: str
) -> None:
    retrain = f"or train again without {name} or with rows like these"
    if _too_many(cells.empty, _allowed(usual["empty"], _MORE_EMPTY)):
        raise ValueError(f"{_empty_cells(name, cells, whose)} Fill it in, {retrain}. {_PICKED}")
    if not cells.unknown.any():
        return
    # If a known value went as an unknown one came, it was renamed, as when codes 1..4 become 0..3.
    leeway = 0 if cells.held() < round(usual["held"]) else _MORE_UNKNOWN
    if _too_many(cells.unknown[~cells.empty], _allowed(usual["unknown"], leeway)):
        found = _unknown_values(name, cells, rows, whose)
        raise ValueError(
            f"{found} Write its values as they were written in training, {retrain}. {_PICKED}"
        )


def _allowed(usual: float, leeway: float) -> float:
    """The share of cells that may be odd: the usual share, plus `leeway` of all the others."""
    return min(1, usual + leeway * (1 - usual))


def _too_many(marked: np.ndarray, share: float) -> bool:
    return bool(marked.sum() >= _FEW_ROWS) and _exceeds(marked, share)


def _exceeds(marked: np.ndarray, share: float) -> bool:
    """Whether more than this share of cells is marked, and by more than chance explains."""
    deviation = math.sqrt(len(marked) * share * (1 - share))
    return bool(marked.sum() > len(marked) * share + 3 * deviation)


def _empty_cells(name: str, cells: Cells, whose: str) -> str:
    count = f"{cells.empty.sum():,} of {len(cells.empty):,} rows{whose}"
    return f"{name} is empty in {count}, which is more often than in training."


def _unknown_values(name: str, cells: Cells, rows: np.ndarray, whose: str) -> str:
    count = f"{cells.unknown.sum():,} of {len(rows):,} rows{whose}"
    first = cells.unknown.argmax()
    value = cells.values[first]
    shown = f"{value!r:.40}" if isinstance(value, str) else f"{value:.7g}"
    return (
        f"{name} has a value that the models do not know in {count}, such as {shown} in row "
        f"{rows[first]}: it is new, or was too rare in training to be kept."
    )


def _distances(values: np.ndarray, column: Mapping[str, Any]) -> np.ndarray:
    """How many powers of 1.2 each value lies from the nearest usual size, or NaN."""
    usual, sizes = np.array(column["magnitudes"]), magnitudes(values)
    if not len(usual):
        return np.full(len(values), np.nan)
    nearest = np.searchsorted((usual[:-1] + usual[1:]) / 2, sizes)
    return np.abs(sizes - usual[nearest])


def _reach(column: Mapping[str, Any], count: int) -> float:
    """The distance that chance explains. It is longer for few values, and in a wide column."""
    return 1 + (20 + len(column["magnitudes"])) / count


def _check_unit(values: np.ndarray, column: Mapping[str, Any], whose: str) -> None:
    if not column.get("magnitudes"):
        return
    sized = values[np.abs(values) > 0]
    if len(sized) and np.median(_distances(sized, column)) > _reach(column, len(np.unique(sized))):
        raise ValueError(
            f"{column['name']} is typically {np.median(np.abs(sized)):.3g} in size in the "
            f"rows{whose or ' given'}, unlike any training rows. Give it in the same units."
        )


def _check_scale(reached: np.ndarray, usual: Sequence[float], whose: str) -> None:
    if not usual or not len(reached):
        return
    peak = np.median(reached)
    if peak == 0:  # blank samples show no scale
        return
    lowest, highest = usual
    if not lowest / _OTHER_SCALE < peak < highest * _OTHER_SCALE:
        raise ValueError(
            f"The samples{whose} typically reach {peak:.3g}, but those trained on about "
            f"{np.clip(peak, lowest, highest):.3g}. Put them on the same scale."
        )
