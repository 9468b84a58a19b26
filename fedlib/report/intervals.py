"""Uncertainty over seeds."""

from collections.abc import Iterable
from math import nan

import numpy as np
from scipy.special import stdtrit


def interval(values: Iterable[float]) -> tuple[float, float, float]:
    """The mean and its 95% Student's t interval, whose ends are NaN for a single value."""
    sample = np.array(list(values), dtype=float)
    sample = sample[~np.isnan(sample)]
    if len(sample) < 2:
        return float(sample[0]) if len(sample) else nan, nan, nan
    with np.errstate(invalid="ignore"):  # an infinite value has no spread
        mean, error = float(sample.mean()), sample.std(ddof=1) / np.sqrt(len(sample))
    half = float(stdtrit(len(sample) - 1, 0.975) * error)
    return mean, mean - half, mean + half
