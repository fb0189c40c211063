"""Finds the stretch of a run in which one member of a group is later than the rest.

The run is cut into units: its steps or, if it marks none, its collectives. The search has three stages:

1. Units are put into bins, at ever greater widths. A bin votes for a member whose lateness there stands out from the
   others' and from the noise, and otherwise against it. The run of bins with the most net votes is a rough stretch.
2. The stretch's ends are sharpened, unit by unit.
3. It is kept if the member costs enough of its time, and if it either lasts to the end or matters to the whole run.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Floats, Ints, changes, median, median_along, quantile
from rankwise.live.collectives.arrivals import Arrivals

# Of the time. Healthy ranks that share cores are also a little late.
LEAST_SHARE = 0.05
# A run with fewer units is not searched.
LEAST_UNITS = 10
# The first and last units hold the job's start-up and whatever followed its training, and are left out.
EDGE_UNITS = 2

# A stretch has at least this many units. If it ends before the run does, it costs at least this share of the run.
_LEAST_STRETCH_UNITS = 5
_LEAST_SHARE_OF_RUN = 0.02
_LEAST_SHARE_IN_A_SHORT_RUN = 0.3
_MOST_SHARE = 0.99  # that is reported
# Lateness is capped at this quantile, so that a few outliers do not make a stretch.
_CAP_QUANTILE = 0.99
# A stretch reaches the run's start or end if it comes within the run's length divided by this.
_MARGIN_DIVISOR = 50
# The run's opening is its length divided by this, and at least this many units.
_OPENING_DIVISOR = 10
_LEAST_OPENING_UNITS = 4
# The usual lateness is taken from at most this many other members.
_MOST_PEERS = 64

# The narrowest bins are at most this many, and each further pass has bins this many times as wide.
_MOST_BINS = 2048
_WIDENING = 3
# For normal noise, this times the median difference between neighbours is the standard deviation.
_DIFFERENCE_TO_DEVIATION = 1.05
# A bin votes for a member that exceeds the others by this share of the time, and by this many standard deviations.
_LEAST_BIN_SHARE = 0.6 * LEAST_SHARE
_LEAST_DEVIATIONS = 2.5
# A rough stretch needs this many net votes, and more where there are more bins and members for chance to pick from.
_LEAST_VOTES = 4
# A stretch from wider bins replaces one from narrower bins only if it is this many times as long.
_LONGER_FACTOR = 1.5


class LateStretch(NamedTuple):
    row: int  # the member
    first: int  # the collectives, as columns
    last: int
    share: float  # of the time in that stretch
    from_start: bool
    to_end: bool


def unit_starts(group: Arrivals) -> Ints:
    """Where each step begins or, with no steps, each collective."""
    step = group.calls.step[0]
    step_starts = np.flatnonzero(changes(step))
    return step_starts if len(step_starts) > EDGE_UNITS else np.arange(len(step))


def find_stretches(group: Arrivals, lateness: Floats) -> Iterator[LateStretch]:
    """At most one stretch for each member. `lateness` has a row for each member and a column for each collective."""
    starts = unit_starts(group)
    if not group.aligned or len(starts) < _LEAST_STRETCH_UNITS + EDGE_UNITS:
        return
    late_ns = np.add.reduceat(lateness, starts, 1)[:, 1:-1]
    unit_ns = np.maximum(np.add.reduceat(group.calls.interval.mean(0), starts)[1:-1], 1)
    if len(starts) < LEAST_UNITS:
        yield from () if group.mixed else _throughout(late_ns, unit_ns, starts)
        return
    if group.mixed:  # stages differ by design, so only a change counts
        opening = slice(max(len(unit_ns) // _OPENING_DIVISOR, _LEAST_OPENING_UNITS))
        opening_share = late_ns[:, opening].sum(1) / unit_ns[opening].sum()
        late_ns = late_ns - unit_ns * opening_share[:, None]

    margin = max(len(unit_ns) // _MARGIN_DIVISOR, 1)
    for row, rough in _rough_stretches(late_ns, unit_ns).items():
        excess_ns = late_ns[row] - _usual_lateness(late_ns, without=row)
        units = _sharpened(excess_ns, unit_ns, rough)
        cost_ns = np.minimum(excess_ns[units], quantile(excess_ns[units], _CAP_QUANTILE)).sum()
        share = float(cost_ns / unit_ns[units].sum())
        to_end = units.stop >= len(unit_ns) - margin
        matters = to_end or cost_ns >= _LEAST_SHARE_OF_RUN * unit_ns.sum()
        if share >= LEAST_SHARE and units.stop - units.start >= _LEAST_STRETCH_UNITS and matters:
            yield LateStretch(
                row=row,
                first=int(starts[units.start + 1]),  # `starts` still has the unit that was left out
                last=int(starts[units.stop + 1]) - 1,
                share=min(share, _MOST_SHARE),
                from_start=units.start <= margin,
                to_end=to_end,
            )


def _throughout(late_ns: Floats, unit_ns: Floats, starts: Ints) -> Iterator[LateStretch]:
    """A run that is too short to search still shows a member that is far behind in every unit."""
    for row in np.flatnonzero((late_ns > _LEAST_SHARE_IN_A_SHORT_RUN * unit_ns).all(1)).tolist():
        share = min(float(late_ns[row].sum() / unit_ns.sum()), _MOST_SHARE)
        yield LateStretch(row, int(starts[1]), int(starts[-1]) - 1, share, from_start=True, to_end=True)


def _usual_lateness(late_ns: Floats, *, without: int) -> Floats:
    return median_along(np.delete(late_ns, without, 0)[:_MOST_PEERS], 0, lower=True)


def _rough_stretches(late_ns: Floats, unit_ns: Floats) -> dict[int, slice]:
    """By member, its units. Looks at ever wider bins, since a small or occasional delay shows only in those."""
    found: dict[int, slice] = {}
    unit_count = len(unit_ns)
    width = math.ceil(unit_count / _MOST_BINS)
    while len(bin_starts := np.arange(0, unit_count, width)) >= LEAST_UNITS - EDGE_UNITS:
        shares = np.add.reduceat(late_ns, bin_starts, 1) / np.add.reduceat(unit_ns, bin_starts)
        # Each of two members is compared with the other, and each of more with their median.
        others = shares[::-1] if len(shares) == 2 else median_along(shares, 0, lower=True)
        least_votes = _LEAST_VOTES + np.log2(shares.size) / 2
        for row, excess in enumerate(shares - others):
            noise = _DIFFERENCE_TO_DEVIATION * median(np.abs(np.diff(excess)))  # a change of level leaves it alone
            stands_out = excess > max(_LEAST_BIN_SHARE, _LEAST_DEVIATIONS * noise)
            bins, votes = _best_run(np.where(stands_out, 1.0, -1.0))
            known = found.get(row, slice(0, 0))
            is_longer = (bins.stop - bins.start) * width > _LONGER_FACTOR * (known.stop - known.start)
            if votes >= least_votes and is_longer:
                found[row] = slice(bins.start * width, min(bins.stop * width, unit_count))
        width *= _WIDENING
    return found


def _sharpened(excess_ns: Floats, unit_ns: Floats, rough: slice) -> slice:
    """The stretch in which it is over half as late as in the rough one."""
    capped_ns = np.clip(excess_ns, 0, quantile(excess_ns[rough], _CAP_QUANTILE))
    half_as_late_ns = unit_ns * capped_ns[rough].sum() / unit_ns[rough].sum() / 2
    units, _ = _best_run(capped_ns - half_as_late_ns)
    return units


def _best_run(values: Floats) -> tuple[slice, float]:
    """The slice with the largest sum, and that sum. It is the running total's largest rise from an earlier low."""
    total = np.append(0, np.cumsum(values))
    rise = total - np.minimum.accumulate(total)
    stop = max(int(rise.argmax()), 1)
    return slice(int(total[:stop].argmin()), stop), float(rise[stop])
