"""DeDES step 1: drop the models whose score is an outlier on the low side."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fedlib.errors import choose

Rule = Literal["code", "supplement"]


def threshold(
    scores: ArrayLike, p_low: float = 0.25, p_high: float = 0.75, s: float = 1, rule: Rule = "code"
) -> float:
    """The score delta below which a model is dropped.

    The margin is `s` times the gap between the scores' quantiles `p_low` and `p_high`. The authors'
    code adds it to the lowest score. Their 2022 supplement subtracts it from the lower quantile,
    like a box plot's whisker.
    """
    lowest, low, high = np.quantile(np.asarray(scores, float), [0, p_low, p_high])
    margin = s * (high - low)
    rules = {"code": lowest + margin, "supplement": low - margin}
    return float(choose("threshold rule", rule, rules))


def passing(scores: np.ndarray, delta: float) -> np.ndarray:
    """The ids of the models that reach the threshold."""
    # Allow for rounding, so that a score equal to delta passes whether it is written 0.7 or 70.
    return np.flatnonzero(scores >= delta - 1e-12 * abs(delta))


def top(values: np.ndarray, K: int) -> np.ndarray:
    """The ids of the K largest values, in order of id. Ties go to the lowest id."""
    return np.sort(np.argsort(-values, kind="stable")[:K])
