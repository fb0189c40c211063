"""Finds the stretch of a run in which one member of a group is later than the rest."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.long_run.arrivals import Arrivals
from rankwise.core.arrays import Floats, changes, median, median_along, quantile

# Of the time. Healthy ranks that share cores are also a little late.
LEAST_SHARE = 0.05
LEAST_UNITS = 10
_MOST_BINS = 2048


class Spell(NamedTuple):
    row: int  # the member
    first: int  # the collectives, as columns
    last: int
    share: float  # of the time in that stretch
    from_start: bool
    to_end: bool


def unit_starts(group: Arrivals) -> np.ndarray:
    """Where each step begins or, with no steps, each collective."""
    step = group.calls.step[0]
    by_step = np.flatnonzero(changes(step))
    return by_step if len(by_step) > 2 else np.arange(len(step))


def find_spells(group: Arrivals, lateness: Floats) -> Iterator[Spell]:
    starts = unit_starts(group)
    if not group.aligned or len(starts) < LEAST_UNITS:
        return
    # The first and last units hold the job's start-up and whatever followed its training.
    own = np.add.reduceat(lateness, starts, 1)[:, 1:-1]
    time = np.maximum(np.add.reduceat(group.calls.interval.mean(0), starts)[1:-1], 1)
    if group.mixed:  # stages differ by design, so only a change counts
        opening = slice(max(len(time) // 10, 4))
        own = own - time * (own[:, opening].sum(1) / time[opening].sum())[:, None]
    for row, (first, last) in _candidates(own, time).items():
        excess = own[row] - _usual(own, row)
        first, last = _sharpened(excess, time, first, last)
        capped = np.minimum(excess[first:last], quantile(excess[first:last], 0.99))
        share = float(capped.sum() / time[first:last].sum())
        margin = max(len(time) // 50, 1)
        to_end = last >= len(time) - margin
        if share >= LEAST_SHARE and last - first >= 5 and (to_end or capped.sum() >= 0.02 * time.sum()):
            columns = int(starts[first + 1]), int(starts[last + 1]) - 1
            yield Spell(row, *columns, min(share, 0.99), first <= margin, to_end)


def _usual(own: Floats, row: int) -> Floats:
    return median_along(np.delete(own, row, 0)[:64], 0, lower=True)


def _candidates(own: Floats, time: Floats) -> dict[int, tuple[int, int]]:
    """Looks at ever wider bins, since a small or occasional delay shows only in those."""
    found: dict[int, tuple[int, int]] = {}
    width = -(-len(time) // _MOST_BINS)
    while len(edges := np.arange(0, len(time), width)) >= LEAST_UNITS - 2:
        shares = np.add.reduceat(own, edges, 1) / np.add.reduceat(time, edges)
        others = shares[::-1] if len(shares) == 2 else median_along(shares, 0, lower=True)
        for row, excess in enumerate(shares - others):
            noise = 1.05 * median(np.abs(np.diff(excess)))  # as a standard deviation; a change of level leaves it alone
            first, last, score = _best_run(np.where(excess > max(0.6 * LEAST_SHARE, 2.5 * noise), 1.0, -1.0))
            known = found.get(row, (0, 0))
            if score >= 4 + np.log2(shares.size) / 2 and (last - first) * width > 1.5 * (known[1] - known[0]):
                found[row] = (first * width, min(last * width, len(time)))
        width *= 3
    return found


def _sharpened(excess: Floats, time: Floats, first: int, last: int) -> tuple[int, int]:
    """The stretch in which it is over half as late as in the rough one."""
    capped = np.clip(excess, 0, quantile(excess[first:last], 0.99))
    return _best_run(capped - time * capped[first:last].sum() / time[first:last].sum() / 2)[:2]


def _best_run(values: Floats) -> tuple[int, int, float]:
    """The slice with the largest sum, and that sum."""
    total = np.append(0, np.cumsum(values))
    rise = total - np.minimum.accumulate(total)
    last = max(int(rise.argmax()), 1)
    return int(total[:last].argmin()), last, float(rise[last])
