"""Finds where a job's steps become slower or faster, and stay so.

The usual steps are the last few hundred. For each of a few sizes of change, a cumulative sum (CUSUM) counts the steps
that lie most of the way to it, each weighted by how seldom a usual step does. A step only ever counts as beyond or not,
so that one long pause is worth no more than one slow step, however heavy the tail of the noise is.

Steps are held back while a sum has been counting them. When a sum passes its limit, a change is suspected. It is
confirmed once it has lasted, and the held steps become the usual ones. A job whose steps scatter widely also wanders,
so a change that is not far beyond the scatter must last much longer. If the sums fall back, it was only a stall.

A drift is too slow for that. It shows when the usual steps differ from what they were after the last change.
"""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Floats, median
from rankwise.live.blame import NAMED
from rankwise.live.steps import Seconds, Step, lengths_of, typical_phases

_USUAL_STEPS = 200
_SIZES = (1.1, 1.3, 2.0, 1 / 1.1, 1 / 1.3)  # of the changes that are looked for
_WAYS = np.array([0.5, 0.6, 0.7])  # how far towards the new level a threshold may lie
_LEAST_LIKELIER = 1.5  # a change that makes a step beyond it no likelier than this is lost in the noise
# Chance reaches this about once in 100,000 steps. It takes three steps where the usual ones are steady.
_LIMIT = math.log(100_000)
# No usual steps are trusted to be steadier than this, since real noise comes in bursts.
_LEAST_CHANCE, _MOST_CHANCE = 0.02, 0.95

# A change is confirmed after this many steps, once it adds up to this long. Slow steps need fewer.
_LASTING_STEPS, _LASTING_CHANGE_S = 20, 0.5
_FEWEST_STEPS, _LONG_ENOUGH_S = 8, 60.0
# One of less than this many times the steps' scatter needs this many steps, and this long.
_CLEAR_OF_SCATTER, _DOUBTFUL_STEPS, _DOUBTFUL_S = 4.0, 100, 12.0
_LEAST_SCATTERS = 1.5
_MOST_OF_IT = 0.7
# A change of a tenth must not be missed for noise in measuring it. It must also be this many standard errors.
_LEAST_CHANGE, _LEAST_ERRORS = 0.07, 4.0
_LEAST_DRIFT = 0.1
# Packing and analysing a profile can slow a host whose cores are all busy, for about this long, and this much.
_AFTERMATH_S, _MOST_AFTERMATH = 5.0, 2.0
_HELD_IF_CALM, _MOST_HELD = 10, 400
_STEPS_TO_FIX_ANCHOR = 100
_MOST_TRAIL = 512

_LEAST_STALL, _LEAST_STALL_DEVIATIONS = 0.08, 4.0
_MAD_TO_DEVIATION = 1.4826


class Level(NamedTuple):
    median_s: float
    mean_s: float  # without the longest and the shortest tenth
    deviation_s: float  # of the bulk of the steps
    tail_s: float  # how far above the median a tenth of the steps are

    @property
    def stall_s(self) -> float:
        """A step stalls if it is longer than this."""
        return self.median_s + max(_LEAST_STALL * self.median_s, _LEAST_STALL_DEVIATIONS * self.deviation_s)

    @classmethod
    def of(cls, lengths: Floats) -> "Level":
        ordered = np.sort(lengths)
        tenth = max(len(lengths) // 10, min(len(lengths) // 4, 2))  # a few steps may hold a stall too
        middle = median(ordered)
        return cls(
            median_s=middle,
            mean_s=float(ordered[tenth : len(ordered) - tenth].mean()),
            deviation_s=_MAD_TO_DEVIATION * median(np.abs(ordered - middle)),
            tail_s=float(ordered[len(ordered) - 1 - tenth]) - middle,
        )


class Change(NamedTuple):
    step: int  # the first at the new level
    start_s: float
    detected_step: int
    before_s: float
    after_s: float
    phases_before: Seconds
    phases_after: Seconds
    is_gradual: bool


class Settled(NamedTuple):
    """Steps that are no longer held back, with the level that they belong to."""

    steps: list[Step]
    level: Level


@dataclass
class _Sum:
    direction: int  # 1 for slower
    threshold_s: float
    beyond: float  # what a step adds if it is beyond the threshold
    within: float
    score: float = 0.0
    steps: int = 0  # since it was last at zero
    passed_at: int | None = None  # the step at which it passed the limit


class Levels:
    def __init__(self, first_steps: list[Step]) -> None:
        self._held: list[Step] = []
        self._scatters: deque[float] = deque(maxlen=25)  # of the usual steps at each refresh, as shares of their length
        self._profiled_until_s = 0.0
        self._usual_phases: Seconds | None = None
        self._begin_level(first_steps)

    @property
    def slower_since(self) -> Step | None:
        """The first step of a slowdown that is suspected, and not yet confirmed."""
        return self._held[self._onset(1)] if self._suspected() == 1 else None

    @property
    def held(self) -> list[Step]:
        return self._held

    def usual_phases(self) -> Seconds:
        if self._usual_phases is None:
            self._usual_phases = typical_phases(list(self._usual))
        return self._usual_phases

    def saw_profile(self, end_s: float) -> None:
        self._profiled_until_s = end_s

    def add(self, step: Step) -> list[Settled | Change]:
        self._held.append(step)
        wanted, is_suspected = 0, False
        for total in self._sums.values():
            is_beyond = (step.length_s - total.threshold_s) * total.direction > 0
            score = total.score + (total.beyond if is_beyond else total.within)
            if score <= 0:
                total.score, total.steps, total.passed_at = 0.0, 0, None
                continue
            # The cap lets a sum fall back soon after the steps do.
            total.score, total.steps = min(score, 2 * _LIMIT), total.steps + 1
            if score >= _LIMIT:
                is_suspected, total.passed_at = True, total.passed_at or step.number
            wanted = max(
                wanted, min(total.steps, _MOST_HELD if score > _LIMIT / 2 or total.passed_at else _HELD_IF_CALM)
            )
        if is_suspected and (found := self._confirm(is_last=False)):
            return found
        return self._release(keep=wanted) if len(self._held) > wanted else []

    def finish(self) -> list[Settled | Change]:
        """At the end of the run, a change that is clear of the scatter need not last as long."""
        return self._confirm(is_last=True) or self._release(keep=0)

    def _suspected(self) -> int:
        """Its direction, or 0."""
        highest = max(self._sums.values(), key=lambda total: total.score, default=None)
        return highest.direction if highest and highest.score >= _LIMIT and self._held else 0

    def _onset(self, direction: int) -> int:
        """The held step from which on the steps are nearer to their latest level than to the usual one."""
        rise = direction * (lengths_of(self._held) - self.level.median_s)
        latest = max(median(rise[-_FEWEST_STEPS:]), 0.0)
        votes = np.clip(rise, 0, latest) - latest / 2
        return int(np.cumsum(votes[::-1])[::-1].argmax())

    def _confirm(self, is_last: bool) -> list[Settled | Change]:
        if len(self._held) < _FEWEST_STEPS or not (direction := self._suspected()):
            return []
        onset = self._onset(direction)
        earlier, since = self._held[:onset], self._held[onset:]
        before = [*self._usual, *earlier][-_USUAL_STEPS:]
        old, new = Level.of(lengths_of(before)) if earlier else self.level, Level.of(lengths_of(since))
        change_s = direction * (new.mean_s - old.mean_s)
        error_s = old.deviation_s * math.sqrt(1 / len(since) + 1 / len(before))
        share = change_s / min(old.mean_s, new.mean_s)
        is_large = share >= max(_LEAST_CHANGE, _LEAST_SCATTERS * self._scatter) and change_s >= _LEAST_ERRORS * error_s
        still_holds = direction * (median(lengths_of(since[-3:])) - old.median_s) > change_s / 3
        if not (is_large and still_holds and len(since) >= _FEWEST_STEPS):
            return []
        phases_before, phases_after = typical_phases(before), typical_phases(since)
        # A slow core or a busy host stretches the passes. It does not make a loader or a collection most of a change.
        is_named = np.nanmax(direction * (phases_after - phases_before)[:, NAMED], initial=0) >= _MOST_OF_IT * change_s
        if not self._has_lasted(since, direction * change_s, math.inf if is_named else share, is_last):
            return []
        passed = [total.passed_at for total in self._sums.values() if total.direction == direction and total.passed_at]
        change = Change(
            step=since[0].number,
            start_s=since[0].start_s,
            detected_step=min((step for step in passed if step >= since[0].number), default=since[0].number),
            before_s=old.mean_s,
            after_s=new.mean_s,
            phases_before=phases_before,
            phases_after=phases_after,
            is_gradual=False,
        )
        self._held = []
        self._begin_level(since)
        return [Settled(earlier, old), change, Settled(since, new)]

    def _has_lasted(self, steps: list[Step], change_s: float, share: float, is_last: bool) -> bool:
        count, time_s = len(steps), steps[-1].end_s - steps[0].start_s
        after_profile_s = steps[-1].end_s - self._profiled_until_s
        if change_s > 0 and after_profile_s < _AFTERMATH_S and 1 + share < _MOST_AFTERMATH:
            return is_last and count >= _LASTING_STEPS and share >= 2 * _CLEAR_OF_SCATTER * self._scatter
        if share < _CLEAR_OF_SCATTER * self._scatter:
            return (count >= _DOUBTFUL_STEPS and time_s >= _DOUBTFUL_S) or (
                count >= _LASTING_STEPS and time_s >= 5 * _LONG_ENOUGH_S
            )
        has_added_up = abs(change_s) * count >= _LASTING_CHANGE_S
        if is_last:
            return has_added_up or count >= _LASTING_STEPS
        return (has_added_up and count >= _LASTING_STEPS) or time_s >= _LONG_ENOUGH_S or count >= _MOST_HELD

    def _release(self, keep: int) -> list[Settled | Change]:
        steps = self._held[: len(self._held) - keep]
        del self._held[: len(steps)]
        found: list[Settled | Change] = [Settled(steps, self.level)]
        self._usual.extend(steps)
        self._since_refresh += len(steps)
        if 4 * self._since_refresh >= len(self._usual):
            self._refresh()
            found += self._drift()
        return found

    def _begin_level(self, steps: list[Step]) -> None:
        self._usual = deque(steps, maxlen=_USUAL_STEPS)
        self._sums: dict[float, _Sum] = {}  # by the size that each looks for
        self._refresh()
        self._set_anchor()

    def _set_anchor(self) -> None:
        self._anchor, self._anchor_phases = self.level, self.usual_phases()
        self._anchor_steps = len(self._usual)
        self._moved_at_s: float | None = None  # since when the usual steps have differed from the anchor
        self._trail: list[tuple[int, float, float]] = []  # the middle usual step's number and start, and their mean

    def _refresh(self) -> None:
        lengths = lengths_of(self._usual)
        self.level, self._since_refresh = Level.of(lengths), 0
        self._usual_phases = None
        self._scatters.append(self.level.deviation_s / self.level.median_s)
        self._scatter = fmean(self._scatters)
        earlier = self._sums
        self._sums = {size: total for size in _SIZES if (total := _sum_for(size, lengths, self.level.median_s))}
        for size in earlier.keys() & self._sums.keys():
            old, new = earlier[size], self._sums[size]
            new.score, new.steps, new.passed_at = old.score, old.steps, old.passed_at

    def _drift(self) -> list[Change]:
        anchor, level = self._anchor, self.level
        # A median alone jumps where steps alternate between two lengths, and a mean alone moves with stalls.
        ratios = (level.median_s / anchor.median_s, level.mean_s / anchor.mean_s)
        error_s = anchor.deviation_s * math.sqrt(1 / self._anchor_steps + 1 / len(self._usual))
        least = 1 + max(_LEAST_DRIFT, _LEAST_SCATTERS * self._scatter)
        has_moved = min(ratios) >= least or max(ratios) <= 1 / least
        if not (has_moved and abs(level.mean_s - anchor.mean_s) >= _LEAST_ERRORS * error_s):
            self._moved_at_s = None
            if self._anchor_steps < _STEPS_TO_FIX_ANCHOR:
                self._set_anchor()
            middle = self._usual[len(self._usual) // 2]
            if len(self._trail) >= _MOST_TRAIL:
                del self._trail[1::2]
            self._trail.append((middle.number, middle.start_s, level.mean_s))
            return []
        self._moved_at_s = self._moved_at_s or self._usual[-1].end_s
        is_clear = max(ratios[1], 1 / ratios[1]) - 1 >= _CLEAR_OF_SCATTER * self._scatter
        if not is_clear and self._usual[-1].end_s - self._moved_at_s < _DOUBTFUL_S:
            return []
        near_s = abs(level.mean_s - anchor.mean_s) / 10
        unmoved = [point for point in self._trail if abs(point[2] - anchor.mean_s) <= near_s]
        step, start_s, _ = unmoved[-1] if unmoved else (self._usual[0].number, self._usual[0].start_s, 0)
        change = Change(
            step=step,
            start_s=start_s,
            detected_step=self._usual[-1].number,
            before_s=anchor.mean_s,
            after_s=level.mean_s,
            phases_before=self._anchor_phases,
            phases_after=self.usual_phases(),
            is_gradual=True,
        )
        self._set_anchor()
        return [change]


def _sum_for(size: float, usual: Floats, median_s: float) -> _Sum | None:
    """The weights are the log of how much likelier a step's side of the threshold is after the change than before.

    Of a few thresholds on the way to the new level, it takes the one with which the sum would rise fastest.
    """
    direction, thresholds_s = (1 if size > 1 else -1), median_s * size**_WAYS

    def chances_beyond(lengths: Floats) -> Floats:
        beyond = ((lengths - thresholds_s[:, None]) * direction > 0).sum(1)
        return np.clip((beyond + 0.5) / (len(lengths) + 1), _LEAST_CHANCE, _MOST_CHANCE)

    before, after = chances_beyond(usual), chances_beyond(usual * size)
    if_beyond, if_within = np.log(after / before), np.log((1 - after) / (1 - before))
    best = int((after * if_beyond + (1 - after) * if_within).argmax())
    if after[best] < _LEAST_LIKELIER * before[best]:
        return None
    return _Sum(direction, float(thresholds_s[best]), float(if_beyond[best]), float(if_within[best]))
