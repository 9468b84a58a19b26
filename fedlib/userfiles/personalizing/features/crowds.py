"""Facts about a column that each come from a crowd of rows, so that they give no row away."""

import math

import numpy as np
import pandas as pd

CROWD = 10  # rows
_EITHER_SIDE = 3  # rows of a crowd that must lie above its mean, and below it
_MANY_SUBJECTS = 40


def once_a_subject(values: np.ndarray, subjects: np.ndarray | None) -> np.ndarray:
    """The values without a subject's repeats, so that one patient's visits make no age common.

    Among few subjects hardly any value would then be common, so each may count several times.
    """
    if subjects is None:
        return values
    count = len(pd.unique(subjects))
    if count == len(subjects):  # no subject has two rows
        return values
    repeats = pd.Series(values).groupby([subjects, values], dropna=False, sort=False).cumcount()
    return values[repeats.to_numpy() < math.ceil(_MANY_SUBJECTS / count)]


def landmarks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values that a crowd shares; and the means of the others, taken in order, ten at a time.

    No row is in two crowds, so subtracting one landmark from another reveals no row either.
    """
    distinct, counts = np.unique(values, return_counts=True)
    is_common = counts >= CROWD
    rare = _without_outliers(np.repeat(distinct[~is_common], counts[~is_common]))
    if len(rare) < CROWD:
        return distinct[is_common], np.empty(0)
    edges = np.linspace(0, len(rare), len(rare) // CROWD + 1).round().astype(int)
    starts, ends = edges[:-1], edges[1:]
    means = np.add.reduceat(rare, starts) / (ends - starts)
    # A mean that does not lie well inside its crowd mostly tells of one outlier.
    central = (rare[starts + _EITHER_SIDE - 1] <= means) & (means <= rare[ends - _EITHER_SIDE])
    if central.sum() < 2:  # one point would make no scale
        return distinct[is_common], rare.mean() + rare.std() * np.array([-1, 1])
    return distinct[is_common], means[central]


def _without_outliers(ordered: np.ndarray) -> np.ndarray:
    """Without the values at either end that would drag the first or last crowd's mean away."""
    while len(ordered) >= CROWD:
        if ordered[:CROWD].mean() < ordered[_EITHER_SIDE - 1]:
            ordered = ordered[1:]
        elif ordered[-CROWD:].mean() > ordered[-_EITHER_SIDE]:
            ordered = ordered[:-1]
        else:
            break
    return ordered
