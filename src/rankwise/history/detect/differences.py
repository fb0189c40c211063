"""Whether one series differs between the two sides of a comparison."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Floats, median
from rankwise.core.confidence import Confidence
from rankwise.core.statistics import t_quantile
from rankwise.core.text import percent
from rankwise.history.detect.changes import changes
from rankwise.history.results import TimeChange

HISTORY = 40  # commits up to the base, which tell each series' noise
_FALSE_ALARM = 0.05  # the chance of any in a whole comparison, if the noise is as it has been
_LEAST_HISTORY = 5
_WITHOUT_HISTORY = 0.05  # a smaller change is not worth a word when nothing tells the noise between runs
_BEYOND_ANY_NOISE = 1.25  # times; a benchmark that strays so far by itself needs history before it can gate anything
_MOST_PARTS = 5


class SideResults(NamedTuple):
    """One side's results for a series."""

    value: float
    attempts: Floats
    samples: Floats
    details: dict[str, dict[str, float]]


def judge(
    base: SideResults, head: SideResults, history: Floats, threshold: float | None, tested: int, is_scatter: bool
) -> tuple[Confidence, str] | None:
    """None if it is within the noise. `history` ends with the base, and `threshold` is one that the user set.

    A measure of scatter, such as a deviation, strays too far by itself to be judged without history.
    """
    tail, change = _FALSE_ALARM / tested / 2, head.value - base.value
    level, residuals = _level_and_residuals(history)
    if both := margins(residuals, tested):
        margin = both[change > 0]
        # The base may be an outlier, or have changed something itself, so the head must differ from both.
        if min(abs(change), (head.value - level) * np.sign(change)) <= margin:
            return None
        repeated = len(head.attempts) > 1 and ((head.attempts - level) * np.sign(change) > margin).all()
        noise = f"noise {percent(_scatter(_without_a_spike(residuals)) / abs(level))}" if level else ""
        return (Confidence.HIGH if repeated or not residuals.any() else Confidence.MEDIUM), noise
    if min(len(base.attempts), len(head.attempts)) >= 3:
        differ = _differ(base.attempts, head.attempts, tail) or _far_apart(base.attempts, head.attempts)
        return (Confidence.MEDIUM, "from repeated runs") if differ else None
    sampled = min(len(base.samples), len(head.samples)) >= 3
    if sampled and not _differ(base.samples, head.samples, 0.025) and not _far_apart(base.samples, head.samples):
        return None
    if threshold is not None:
        return Confidence.MEDIUM, f"over the threshold of {percent(threshold)}"
    if abs(change) <= _WITHOUT_HISTORY * abs(base.value):
        return None
    if not is_scatter and _far_apart(base.attempts, head.attempts):
        return Confidence.MEDIUM, "no history, but too large for noise"
    return Confidence.LOW, "beyond the scatter within a run" if sampled else "no history"


def _far_apart(one: Floats, other: Floats) -> bool:
    """Whether one side is well above the other, with no overlap. From 0, any step would be."""
    lower, upper = sorted((np.abs(one), np.abs(other)), key=median)
    return bool(upper.min() > lower.max() and median(upper) > _BEYOND_ANY_NOISE * median(lower) > 0)


def _level_and_residuals(history: Floats) -> tuple[float, Floats]:
    edges = [0, *(each.start for each in changes(history)), len(history)]
    residuals = np.concatenate([history[start:end] - median(history[start:end]) for start, end in pairwise(edges)])
    return median(history[edges[-2] :]), residuals


def margins(residuals: Floats, tested: int) -> tuple[float, float] | None:
    """How far down and up one more result may fall by chance. None with too little history."""
    if len(residuals) < _LEAST_HISTORY:
        return None
    own = _without_a_spike(residuals)
    margin = t_quantile(_FALSE_ALARM / tested / 2, len(own) - 1) * _scatter(own) * math.sqrt(1 + 1 / len(own))
    # Two-valued noise reaches further than its scatter says.
    return max(margin, -1.2 * float(own.min())), max(margin, 1.2 * float(own.max()))


def _without_a_spike(residuals: Floats) -> Floats:
    """One must not hide every later regression."""
    return np.delete(residuals, np.abs(residuals).argmax()) if len(residuals) >= 15 else residuals


def _scatter(values: Floats) -> float:
    largest = float(np.abs(values).max()) or 1.0
    return float((values / largest).std(ddof=1)) * largest


def _differ(one: Floats, other: Floats, tail: float) -> bool:
    """Welch's test."""
    errors = [_scatter(each) / math.sqrt(len(each)) for each in (one, other)]
    if not (total := math.hypot(*errors)):
        return True
    freedom = 1 / sum((error / total) ** 4 / (len(each) - 1) for error, each in zip(errors, (one, other), strict=True))
    return abs(float(other.mean() - one.mean())) > t_quantile(tail, freedom) * total


def parts(base: SideResults, head: SideResults) -> tuple[TimeChange, ...]:
    """What moved most with the step. An analysis lists only the largest, so an absent one may equal the least."""
    found = []
    for kind in base.details.keys() & head.details.keys():
        old, new = base.details[kind], head.details[kind]
        floors = [min(each.values()) if kind != "collective" and len(each) >= 10 else 0.0 for each in (old, new)]
        for name in old.keys() | new.keys():
            change = new.get(name, min(floors[1], old.get(name, 0))) - old.get(name, min(floors[0], new.get(name, 0)))
            found.append(TimeChange(kind, name, old.get(name), new.get(name), round(change, 1)))
    step = head.value - base.value
    found = [each for each in found if each.change_us * step > 0]
    found.sort(key=lambda each: (-abs(each.change_us), each.name))
    return tuple(each for each in found[:_MOST_PARTS] if abs(each.change_us) >= 0.03 * abs(step))
