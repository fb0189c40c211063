"""The little statistics that verdicts rest on. SciPy would triple the start-up time."""

import math
from statistics import NormalDist

import numpy as np

from rankwise.core.arrays import Floats, median

# Times a median absolute deviation, this gives the standard deviation of normal noise.
MAD_TO_DEVIATION = 1.4826


def t_quantile(tail: float, freedom: float) -> float:
    """The value that Student's t exceeds with probability `tail`. Exact below 3 degrees, within 5% from there."""
    if freedom < 2:
        return 1 / math.tan(math.pi * tail)
    if freedom < 3:
        return (1 - 2 * tail) / math.sqrt(2 * tail * (1 - tail))
    z = -NormalDist().inv_cdf(tail)
    shrink = (8 * freedom + 3) / (8 * freedom + 1)  # Wallace's bound, with his correction for the far tail
    rough = math.sqrt(freedom * math.expm1((z * shrink) ** 2 / freedom))
    fade = 0.184 * (8 * freedom + 3) / (freedom * math.sqrt(math.log1p(rough**2 / freedom)))
    shrink = 1 / (1 - 2 * math.sqrt(-math.expm1(-(fade**2))) / (8 * freedom + 3))
    return math.sqrt(freedom * math.expm1((z * shrink) ** 2 / freedom))


def spread(values: Floats) -> float:
    """A standard deviation that outliers do not move."""
    return MAD_TO_DEVIATION * median(np.abs(values - median(values)))


def mean_along(matrix: Floats, axis: int) -> Floats:
    """Means that pass over NaN, and are NaN where there is nothing else."""
    count = (~np.isnan(matrix)).sum(axis)
    return np.where(count > 0, np.nansum(matrix, axis) / np.maximum(count, 1), np.nan)
