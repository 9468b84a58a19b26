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
# Of the cells that were in order in training, the share that may now be empty, or unknown.
_LEEWAY = {"empty": 0.5, "unknown": 0.1}


class Batch(NamedTuple):
    """Samples that are judged together, such as one client's."""

    whose: str  # for a message, such as " of client 'north'"
    members: np.ndarray  # their places among all the samples
    usual: Mapping[str, Any]  # each column's shares of "empty" and "unknown" cells in training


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
    everyone, counted = Batch("", np.arange(len(rows)), usual), []
    for j, (given, column) in enumerate(zip(values, recipe["columns"], strict=True)):
        odd = odd_cells(given, column)
        for batch in (everyone, *clients):
            _check_unit(given[batch.members], column, batch.whose)
            for kind, marked in odd.items():
                if _too_many(marked[batch.members], batch.usual[kind][j], _LEEWAY[kind]):
                    found = _found(kind, column["name"], marked, batch, rows, given)
                    raise ValueError(f"{found}. {_remedy(kind, column['name'])}")
        if odd["unknown"].any():
            counted.append(_found("unknown", column["name"], odd["unknown"], everyone, rows, given))
        if odd["empty"].any() and odd["empty"].mean() > _allowed(
            usual["empty"][j], _LEEWAY["empty"]
        ):
            counted.append(_found("empty", column["name"], odd["empty"], everyone, rows, given))
    if counted:
        more = [f"So it is in {len(counted) - 5:,} more columns"] if len(counted) > 5 else []
        advice = "Trust the answers for those rows less."
        warnings.warn(". ".join([*counted[:5], *more, advice]), stacklevel=3)
    return encoded(values, recipe["columns"])


def odd_cells(values: np.ndarray, column: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Which cells are "empty", and which hold a value that is "unknown" to the models."""
    if "categories" in column:
        empty = values == ""
        return {"empty": empty, "unknown": ~empty & (places(values, column) < 0)}
    empty = np.isnan(values)
    if column["codes"]:
        return {"empty": empty, "unknown": ~empty & (places(values, column) < 0)}
    unknown = _distances(values, column) > _reach(column, 1)
    if not column["quantiles"][0] <= 0 <= column["quantiles"][-1]:
        unknown |= values == 0  # as when zeros were written into empty cells
    return {"empty": empty, "unknown": unknown}


def _allowed(usual: float, leeway: float) -> float:
    return usual + leeway * (1 - usual)


def _too_many(marked: np.ndarray, usual: float, leeway: float) -> bool:
    """Whether more cells are marked than is allowed, and by more than chance explains."""
    share, count = _allowed(usual, leeway), marked.sum()
    deviation = math.sqrt(len(marked) * share * (1 - share))
    return bool(count >= _FEW_ROWS and count > len(marked) * share + 3 * deviation)


def _found(
    kind: str, name: str, marked: np.ndarray, batch: Batch, rows: np.ndarray, values: np.ndarray
) -> str:
    odd = batch.members[marked[batch.members]]
    count = f"{len(odd):,} of {len(batch.members):,} rows{batch.whose}"
    if kind == "empty":
        return f"{name} is empty in {count}, which is far more often than in training"
    first = values[odd[0]]
    shown = f"{first!r:.40}" if isinstance(first, str) else f"{first:g}"
    return (
        f"{name} has a value that the models do not know in {count}, such as {shown} in row "
        f"{rows[odd[0]]}"
    )


def _remedy(kind: str, name: str) -> str:
    mend = "Fill it in" if kind == "empty" else "Write its values as they were written in training"
    return f"{mend}, or train again without {name} or with rows like these."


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
    if not usual or not len(reached) or not (peak := np.median(reached)):
        return
    lowest, highest = usual
    if not lowest / _OTHER_SCALE < peak < highest * _OTHER_SCALE:
        raise ValueError(
            f"The samples{whose} typically reach {peak:.3g}, but those trained on about "
            f"{np.clip(peak, lowest, highest):.3g}. Put them on the same scale."
        )
