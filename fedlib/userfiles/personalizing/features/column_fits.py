"""How one column becomes inputs, fitted on its training values. `inputs.encoded` applies it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm

from fedlib.userfiles import inputs
from fedlib.userfiles.personalizing.features.crowds import CROWD, landmarks

_QUANTILES = 100  # at most
_CODES = 12  # at most; a column with more whole numbers is a count or a measurement
_SMALL_TABLE = 3 * CROWD  # rows; in a larger one, a column that makes no scale is not used
_FOR_A_UNIT = 30  # fewer numbers do not show which sizes are usual

Column = dict[str, Any]


def fit_number(name: str, values: np.ndarray) -> Column:
    """A column of numbers, with NaN for a missing one. Only plain values are kept, and no pickle.

    Keys:
        quantiles, ranks: The curve that takes a value to its rank, as a normal score.
        mean, std: What standardises the rank.
        fill, flag_missing: What stands for a missing value, and whether an input marks it.
        codes, other: The common values of a column of a few whole numbers. With `other`, they
            are also categories, as in `fit_category`.
        unit_ranks: A second curve, if clients seem to use several units.
        magnitudes: The usual sizes, by which `predict` notices another unit.
    """
    known = values[~np.isnan(values)]
    common, means = landmarks(known)
    points, distinct = np.union1d(common, means), np.unique(known)
    if len(points) >= 2:
        curve = _ranking(points, known)
    elif len(values) < _SMALL_TABLE and len(distinct) > 1:
        curve = _logarithmic()
    else:
        curve = {"quantiles": [0.0], "ranks": [0.0], "mean": 0.0, "std": 1.0, "fill": 0.0}
    all_whole = not (distinct % 1).any()
    are_codes = all_whole and len(common) >= 2 and len(distinct) <= _CODES
    codes = common.tolist() if are_codes else []
    counts = [int(np.sum(known == code)) for code in codes]
    missing = len(values) - len(known)
    return {
        "name": name,
        **curve,
        "flag_missing": missing >= CROWD and len(known) >= CROWD,
        "codes": codes,
        # Two codes need no inputs as categories, since their ranks already tell them apart.
        "other": _other(counts, len(known)) if len(codes) > 2 else [],
        "unit_ranks": [],
        "magnitudes": _magnitudes(known) if len(points) >= 2 and not codes else [],
    }


def _ranking(points: np.ndarray, known: np.ndarray) -> Column:
    """The curve from a value to its rank.

    Each point counts once. Otherwise a common value, such as 0, would squeeze the rest together.
    """
    picks = np.linspace(0, len(points) - 1, min(_QUANTILES, len(points))).round().astype(int)
    quantiles, ranks = points[picks], _normal_scores(len(picks))
    # Each row counts as its nearest point, so that its own value leaves no trace.
    nearest = np.searchsorted(quantiles[:-1] / 2 + quantiles[1:] / 2, known)
    return {
        "quantiles": quantiles.tolist(),
        "ranks": ranks.tolist(),
        "mean": float(ranks[nearest].mean()),
        "std": float(ranks[nearest].std()) or 1.0,
        "fill": float(quantiles[np.quantile(nearest, 0.5, method="lower")]),
    }


def _logarithmic() -> Column:
    """For a table too small to rank: asinh(value), which takes no number from any row."""
    ranks = np.arange(-20.0, 21.0)
    curve = {"quantiles": np.sinh(ranks).tolist(), "ranks": ranks.tolist()}
    return curve | {"mean": 0.0, "std": 2.0, "fill": 0.0}


def _normal_scores(count: int) -> np.ndarray:
    return norm.ppf((np.arange(count) + 0.5) / count)  # finite even for the extremes


def _magnitudes(known: np.ndarray) -> list[float]:
    """The size of each common value, and every size from the others' smallest to their largest."""
    sizes = np.abs(known[known != 0])
    if len(sizes) < _FOR_A_UNIT:
        return []
    common, means = (inputs.magnitudes(np.exp(logs)) for logs in landmarks(np.log(sizes)))
    between = np.arange(means.min(), means.max() + 1) if len(means) else np.empty(0)
    return np.union1d(common, between).tolist()


def unit_ranks(quantiles: Sequence[float], borders: Sequence[float]) -> list[float]:
    """Each quantile's rank among those of its own unit. `borders` are the sizes between units.

    So 5 mmol/l and 90 mg/dl get about the same rank. Empty unless each unit has a scale to rank on.
    """
    unit = np.searchsorted(borders, np.abs(quantiles))
    counts = np.bincount(unit, minlength=len(borders) + 1)
    if not borders or counts.min() < 2:
        return []
    ranks = np.empty(len(quantiles))
    for each, count in enumerate(counts):
        ranks[unit == each] = _normal_scores(count)
    return ranks.tolist()


def fit_category(name: str, words: np.ndarray) -> Column:
    """A column of words. A rare word gets no input, whose weights would tell of its few rows.

    Keys:
        categories: The digest of each word that a crowd shares.
        caseless: Whether capitals may be ignored, since they tell no two of those words apart.
        other: The inputs for any other word.
    """
    counts = pd.Series(words).value_counts().sort_index()
    common = counts[counts >= CROWD]
    column = {"name": name, "caseless": len(set(map(str.casefold, common.index))) == len(common)}
    categories = [inputs.digest(word, column) for word in common.index]
    return column | {"categories": categories, "other": _other(common.tolist(), len(words))}


def _other(counts: Sequence[int], rows: int) -> list[float]:
    """The inputs for a value that is not among the common ones, whose counts these are.

    If a crowd of rows had rare values, they all share one more input. Otherwise no model has
    learnt what such a value means, and it stands for an average row.
    """
    if rows - sum(counts) >= CROWD:
        return [0.0] * len(counts) + [1.0]
    return [count / sum(counts) for count in counts]


def width(column: Column) -> int:
    """How many inputs a column has."""
    if "categories" in column:
        return len(column["other"])
    count = 1  # its rank
    if column["flag_missing"]:
        count += 1
    if column["unit_ranks"]:
        count += 1
    return count + len(column["other"])


def is_used(column: Column) -> bool:
    """Whether a column's inputs can differ from row to row."""
    return width(column) > 1 or len(column.get("quantiles", ())) > 1
