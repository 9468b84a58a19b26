"""Uncertainty over seeds."""

from collections.abc import Iterable
from math import nan
from typing import Any

import numpy as np
from scipy.special import stdtrit


def interval(values: Iterable[float]) -> tuple[float, float, float]:
    """The mean and its 95% Student's t interval, whose ends are NaN for a single value."""
    sample = np.array(list(values), dtype=float)
    sample = sample[~np.isnan(sample)]
    if len(sample) == 0:
        return nan, nan, nan
    if len(sample) == 1:
        return float(sample[0]), nan, nan
    with np.errstate(invalid="ignore"):  # an infinite value has no spread
        mean = float(sample.mean())
        half = float(half_width(sample.std(ddof=1), len(sample)))
    return mean, mean - half, mean + half


def half_width(deviation: Any, count: Any) -> Any:
    """Half of that interval, from sample deviations and sizes."""
    return stdtrit(count - 1, 0.975) * (deviation / np.sqrt(count))
