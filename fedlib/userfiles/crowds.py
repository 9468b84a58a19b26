"""Facts about a column that each come from a crowd of rows, so that they give no row away."""

import math

import numpy as np
import pandas as pd

CROWD = 10  # rows
_EITHER_SIDE = 3  # rows of a crowd that must lie above its mean, and below it
_MANY_SUBJECTS = 40


def once_a_subject(values: np.ndarray, subjects: np.ndarray | None) -> np.ndarray:
    """Without a subject's repeats, so that one patient's ten visits do not make her age common.

    Among few subjects hardly any value would then be common, so each may count several times.
    """
    if subjects is None or (count := len(pd.unique(subjects))) == len(subjects):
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
    crowds = np.array_split(rare, len(rare) // CROWD)
    means = [mean for crowd in crowds if _is_central(mean := _mean(crowd), crowd)]
    if len(means) < 2:  # one point would make no scale
        means = [_mean(rare) - rare.std(), _mean(rare) + rare.std()]
    return distinct[is_common], np.array(means)


def _mean(crowd: np.ndarray) -> float:
    return float(crowd.sum() / len(crowd))


def _is_central(mean: float, crowd: np.ndarray) -> bool:
    """Whether a mean lies well inside its sorted crowd. If not, it mostly tells of an outlier."""
    return bool(crowd[_EITHER_SIDE - 1] <= mean <= crowd[-_EITHER_SIDE])


def _without_outliers(ordered: np.ndarray) -> np.ndarray:
    """Without the values at either end that would drag the first or last crowd's mean away."""
    while len(ordered) >= CROWD:
        if _mean(ordered[:CROWD]) < ordered[_EITHER_SIDE - 1]:
            ordered = ordered[1:]
        elif _mean(ordered[-CROWD:]) > ordered[-_EITHER_SIDE]:
            ordered = ordered[:-1]
        else:
            break
    return ordered
