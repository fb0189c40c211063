"""Whether one series differs between the base and the head of a comparison.

That depends on the noise between runs, and the best source for it that there is decides:

1. The base's history. The head must fall outside a prediction interval from the scatter around the history's levels.
2. Repeated attempts on both sides, by Welch's test.
3. Neither. The change must exceed the series' own threshold, or be too large for any noise. Failing that it is reported
   with low confidence. Samples within a run understate the noise, so they can only rule a change out.
"""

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
_LEAST_REPEATS = 3  # attempts or samples on each side, for Welch's test
_SAMPLES_TAIL = 0.025  # a test at 95%
_BEYOND_EXTREMES = 1.2  # times the furthest residual; two-valued noise reaches further than its scatter says
_LEAST_TO_DROP_A_SPIKE = 15  # residuals
_MOST_PARTS = 5
_LEAST_PART = 0.03  # of the change in the step
_LISTED = 10  # an analysis keeps this many of the largest kernels and operators


class Readings(NamedTuple):
    """The base's or the head's results for one series."""

    value: float  # the median of the attempts
    attempts: Floats
    samples: Floats  # from within the attempts
    details: dict[str, dict[str, float]]  # from `analyze`: microseconds a step, by kind and name


def judge(
    base: Readings, head: Readings, history: Floats, *, threshold: float | None, tested: int, is_scatter: bool
) -> tuple[Confidence, str] | None:
    """The confidence in a difference and a note on its basis, or None if it is within the noise.

    `history` ends with the base, `threshold` is one that the user set, and `tested` is the number of series compared.
    A measure of scatter, such as a deviation, strays too far by itself to be judged without history.
    """
    level, residuals = _level_and_residuals(history)
    if down_and_up := margins(residuals, tested):
        down, up = down_and_up
        margin = up if head.value > base.value else down
        return _judge_by_history(base, head, level=level, residuals=residuals, margin=margin)
    if min(len(base.attempts), len(head.attempts)) >= _LEAST_REPEATS:
        differ = _differ(base.attempts, head.attempts, _tail(tested))
        return (Confidence.MEDIUM, "from repeated runs") if differ else None
    sampled = min(len(base.samples), len(head.samples)) >= _LEAST_REPEATS
    if sampled and not _differ(base.samples, head.samples, _SAMPLES_TAIL):
        return None
    if threshold is not None:
        return Confidence.MEDIUM, f"over the threshold of {percent(threshold)}"
    if abs(head.value - base.value) <= _WITHOUT_HISTORY * abs(base.value):
        return None
    if not is_scatter and _far_apart(base.attempts, head.attempts):
        return Confidence.MEDIUM, "no history, but too large for noise"
    return Confidence.LOW, ("beyond the scatter within a run" if sampled else "no history")


def _judge_by_history(
    base: Readings, head: Readings, *, level: float, residuals: Floats, margin: float
) -> tuple[Confidence, str] | None:
    change = head.value - base.value
    direction = np.sign(change)
    # The base may be an outlier, or have changed something itself, so the head must differ from it and from the level.
    if min(abs(change), (head.value - level) * direction) <= margin:
        return None
    repeated = len(head.attempts) > 1 and ((head.attempts - level) * direction > margin).all()
    confidence = Confidence.HIGH if repeated or not residuals.any() else Confidence.MEDIUM
    note = f"noise {percent(_deviation(_without_a_spike(residuals)) / abs(level))}" if level else ""
    return confidence, note


def _tail(tested: int) -> float:
    """The chance of a false alarm that is left for one direction of one series."""
    return _FALSE_ALARM / tested / 2


def _level_and_residuals(history: Floats) -> tuple[float, Floats]:
    """The latest level, and how far each point is from the level of its time."""
    edges = [0, *(change.start for change in changes(history)), len(history)]
    residuals = np.concatenate([history[start:end] - median(history[start:end]) for start, end in pairwise(edges)])
    return median(history[edges[-2] :]), residuals


def margins(residuals: Floats, tested: int) -> tuple[float, float] | None:
    """How far down and up one more result may fall by chance. None with too little history."""
    if len(residuals) < _LEAST_HISTORY:
        return None
    usual = _without_a_spike(residuals)
    margin = t_quantile(_tail(tested), len(usual) - 1) * _deviation(usual) * math.sqrt(1 + 1 / len(usual))
    return max(margin, -_BEYOND_EXTREMES * float(usual.min())), max(margin, _BEYOND_EXTREMES * float(usual.max()))


def _without_a_spike(residuals: Floats) -> Floats:
    """One spike must not hide every later regression."""
    if len(residuals) < _LEAST_TO_DROP_A_SPIKE:
        return residuals
    return np.delete(residuals, np.abs(residuals).argmax())


def _deviation(values: Floats) -> float:
    """The standard deviation. The values are scaled first, so that their squares cannot overflow."""
    largest = float(np.abs(values).max()) or 1.0
    return float((values / largest).std(ddof=1)) * largest


def _differ(one: Floats, other: Floats, tail: float) -> bool:
    return _welch_test(one, other, tail) or _far_apart(one, other)


def _welch_test(one: Floats, other: Floats, tail: float) -> bool:
    """Whether the means differ."""
    one_error = _deviation(one) / math.sqrt(len(one))
    other_error = _deviation(other) / math.sqrt(len(other))
    error = math.hypot(one_error, other_error)
    if not error:
        return True
    freedom = 1 / ((one_error / error) ** 4 / (len(one) - 1) + (other_error / error) ** 4 / (len(other) - 1))
    return abs(float(other.mean() - one.mean())) > t_quantile(tail, freedom) * error


def _far_apart(one: Floats, other: Floats) -> bool:
    """Whether one side is well above the other, with no overlap. From 0, any step would be."""
    lower, upper = sorted((np.abs(one), np.abs(other)), key=median)
    return bool(upper.min() > lower.max() and median(upper) > _BEYOND_ANY_NOISE * median(lower) > 0)


def largest_time_changes(base: Readings, head: Readings) -> tuple[TimeChange, ...]:
    """The kernels, operators, collectives and findings that moved most in the same direction as the step."""
    found = []
    for kind in base.details.keys() & head.details.keys():
        old, new = base.details[kind], head.details[kind]
        old_limit, new_limit = _most_if_unlisted(kind, old), _most_if_unlisted(kind, new)
        for name in old.keys() | new.keys():
            # Where one side does not list it, take the least change that is possible.
            old_us = old[name] if name in old else min(old_limit, new[name])
            new_us = new[name] if name in new else min(new_limit, old[name])
            found.append(
                TimeChange(
                    kind, name, base_us=old.get(name), head_us=new.get(name), change_us=round(new_us - old_us, 1)
                )
            )
    step_change = head.value - base.value
    found = [change for change in found if change.change_us * step_change > 0]
    found.sort(key=lambda change: (-abs(change.change_us), change.name))
    return tuple(change for change in found[:_MOST_PARTS] if abs(change.change_us) >= _LEAST_PART * abs(step_change))


def _most_if_unlisted(kind: str, times_us: dict[str, float]) -> float:
    """An analysis lists every collective but only the largest of the rest, so an absent one may equal the least."""
    return min(times_us.values()) if kind != "collective" and len(times_us) >= _LISTED else 0.0
