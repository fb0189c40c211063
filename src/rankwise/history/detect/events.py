"""Turns the history of one series into events: regressions, improvements, changes of machine and failures.

The series' change points divide it into levels. These are followed in order, and each is compared with the last level
that was reported, so that small steps add up. A regression stays open until a later level undoes it. A step that comes
with a change of machine is put down to the machine. The latest point or two are too few to be a level, so a jump there
is only a suspicion. Failures are judged apart from values, by how long they have lasted and how flaky the series was.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Floats, Ints, median
from rankwise.core.confidence import Confidence
from rankwise.core.statistics import spread
from rankwise.core.text import count
from rankwise.history.detect.changes import SHORTEST, changes
from rankwise.history.detect.differences import HISTORY
from rankwise.history.detect.points import Points
from rankwise.history.detect.policy import Policy
from rankwise.history.render.naming import machine_difference, share_of
from rankwise.history.results import Event, EventKind
from rankwise.history.storage.rows import digest

# The chance of any false alarm in a whole check, however many series it has, that each confidence allows.
_FALSE_ALARM_AT_MEDIUM = 0.02
_FALSE_ALARM_AT_HIGH = 1e-4
_OUTLIER = 6  # times the noise; a point this far from its level is an outlier or, at the end, maybe a new level
_PLACED_EXACTLY = 5  # times the noise; a smaller step may be placed a few points off
_PLACING_SLACK = 2  # points
_PRIOR_POINTS = 20  # a short record says little about its own flakiness, so the store's stands in for this many points


@dataclass(frozen=True)
class FalseAlarmModel:
    """What the whole store says about luck."""

    tested: int  # the number of series that could raise an alarm
    flakiness: float  # the share of all points that failed for a time
    outlier_rates: Floats  # of the series that have points far from their level

    def chance_from_outliers(self, one_length: int, other_length: int) -> float:
        """That a series with two-valued noise, like some in this store, falls into two runs of these lengths."""
        few, many = sorted((one_length, other_length))
        return 2 * float((self.outlier_rates**few * (1 - self.outlier_rates) ** many).sum()) / max(self.tested, 1)

    def confidence(self, p_value: float) -> Confidence:
        in_any_series = p_value * self.tested  # Bonferroni's correction
        if in_any_series < _FALSE_ALARM_AT_HIGH:
            return Confidence.HIGH
        return Confidence.MEDIUM if in_any_series < _FALSE_ALARM_AT_MEDIUM else Confidence.LOW


class _OpenRegression(NamedTuple):
    event: Event
    good_level: float  # the one that would undo it


class SeriesHistory:
    """One series on one branch: its values, its levels and, after `find_events`, what happened to it."""

    def __init__(self, points: Points, policy: Policy, index: int, at: Ints) -> None:
        self._points = points
        self.index = index  # of the series, in `points.series`
        self.series = points.series[index]
        self.at = at  # its points on the branch, as positions in the columns of `points`
        self._numeric = at[~np.isnan(points.value[at])]  # those of them that have a value
        self.values = points.value[self._numeric]
        self._threshold = policy.threshold(self.series)
        self._worse_sign = policy.worse_sign(self.series)
        self.open: list[Event] = []  # what stands now; low confidence marks a suspicion
        self.fixed: list[Event] = []  # the regressions that were undone

        self._changes = changes(self.values)
        edges = [0, *(change.start for change in self._changes), len(self.values)]
        # Each level's first position in `values`, and its median. A series with no values has none.
        self.levels = [(start, median(self.values[start:end])) for start, end in pairwise(edges) if end]
        self._lengths = np.diff(edges).tolist()
        fitted = np.repeat([level for _, level in self.levels] or [0.0], self._lengths)
        residuals = self.values - fitted
        self.noise = spread(residuals)
        self.residuals = residuals[-HISTORY:].copy()
        self.outlier_rate = self._outlier_rate(fitted, residuals)

    def _outlier_rate(self, fitted: Floats, residuals: Floats) -> float:
        """The share of points that are far from their level, in whichever direction has more."""
        far = np.maximum(_OUTLIER * self.noise, self._threshold * np.abs(fitted))
        settled = slice(-(SHORTEST - 1))  # the latest points may be the start of a real change
        above = int((residuals[settled] > far[settled]).sum())
        below = int((-residuals[settled] > far[settled]).sum())
        outliers = max(above, below)
        return outliers / len(self.values) if outliers > 1 else 0.0  # a single one tells no rate

    @property
    def commits(self) -> Ints:
        """For each of its points, the commit's position in `points.commits`."""
        return self._points.commit[self.at]

    @property
    def first_commit(self) -> int:
        return int(self._points.commit[self.at[0]])

    @property
    def latest_commit(self) -> int:
        return int(self._points.commit[self.at[-1]])

    def find_events(self, false_alarms: FalseAlarmModel) -> None:
        if self.levels:
            self._follow_levels(false_alarms)
            self.open += self._latest_jump()
        self.open += self._failure(false_alarms)

    def event(
        self,
        kind: EventKind,
        *,
        point: int,
        point_before: int | None,
        confidence: Confidence,
        before: float | None = None,
        after: float | None = None,
        now: float | None = None,
        note: str = "",
        results_since: int | None = None,
    ) -> Event:
        """An event of this series that began after `point_before`, and no later than `point`."""
        commit = self._commit_id(point)
        return Event(
            id=digest([self.series.id, kind, commit], 8),
            kind=kind,
            series=self.series,
            commit=commit,
            last_commit_before=None if point_before is None else self._commit_id(point_before),
            confidence=confidence,
            before=before,
            after=after,
            change_share=None if before is None or after is None else share_of(before, after),
            now=now,
            results_since=int((self.at >= point).sum()) if results_since is None else results_since,
            note=note,
        )

    def _commit_id(self, point: int) -> str:
        return self._points.commits[self._points.commit[point]].id

    def _follow_levels(self, false_alarms: FalseAlarmModel) -> None:
        """Steps below the threshold add up, so each is set against the last level that was reported."""
        if not self._changes:
            return
        reference = self.levels[0][1]
        regressions: list[_OpenRegression] = []  # the latest last
        # Where the present run of steps in one direction began, and the smallest p-value among them.
        run_start, p_value = self._changes[0].start, 0.0
        for index, change in enumerate(self._changes):
            before, after = self.levels[index][1], self.levels[index + 1][1]
            if (after - before) * (before - reference) <= 0:  # it does not carry on away from the reference
                run_start, p_value = change.start, change.p_value
            p_value = min(p_value, change.p_value)
            from_outliers = false_alarms.chance_from_outliers(self._lengths[index], self._lengths[index + 1])
            confidence = false_alarms.confidence(max(p_value, from_outliers))
            is_sure = confidence is not Confidence.LOW
            event = partial(
                self.event,
                point=self._numeric[change.start],
                point_before=self._numeric[run_start - 1],
                confidence=confidence,
                after=after,
                now=self.levels[-1][1],
            )
            matters = abs(after - reference) > self._threshold * abs(reference)

            if machine_change := self._machine_change(change.start, abs(after - before)):
                if matters and is_sure:
                    self.open.append(event(EventKind.MACHINE, before=reference, note=machine_change))
                regressions = [_on_new_machine(regression, before, after) for regression in regressions]
                reference = after
                continue

            good_level = self._close_undone(regressions, after)
            if good_level is not None:  # only what it gains beyond undoing them is news
                matters = self._worse_sign * (good_level - after) > max(self._threshold * abs(after), self.noise)
            compared_with = reference if good_level is None else good_level
            note = _how_it_moved(change.gradual, in_one_step=run_start == change.start)
            if matters and self._worse_sign * (after - reference) > 0:
                regression = event(EventKind.REGRESSION, before=compared_with, note=note)
                regressions.append(_OpenRegression(regression, good_level=reference))
            elif matters and is_sure:
                kind = EventKind.IMPROVEMENT if self._worse_sign else EventKind.CHANGE
                self.open.append(event(kind, before=compared_with, note=note))
            if matters or good_level is not None:
                reference = after
        self.open += [regression.event for regression in regressions]

    def _close_undone(self, regressions: list[_OpenRegression], level: float) -> float | None:
        """Takes those that this level undoes off the list. Returns the level before the earliest, if there are any."""
        restored = None
        while regressions and self._is_no_worse(level, regressions[-1].good_level):
            event, restored = regressions.pop()
            if event.confidence is not Confidence.LOW:
                self.fixed.append(event)
        return restored

    def _is_no_worse(self, level: float, good_level: float) -> bool:
        return self._worse_sign * (level - good_level) <= max(self._threshold * abs(good_level), self.noise)

    def _machine_change(self, start: int, step_size: float) -> str:
        """How the machine differs, if it changed with the level and did not take turns anyway."""
        machines, descriptions = self._points.machine[self._numeric], self._points.machines
        slack = 0 if step_size > _PLACED_EXACTLY * self.noise else _PLACING_SLACK
        nearby = range(max(start - slack, 1), min(start + slack + 1, len(machines)))
        for position in sorted(nearby, key=lambda position: abs(position - start)):
            just_before = machines[max(position - SHORTEST, 0) : position]
            if machines[position] not in just_before:
                return machine_difference(descriptions[machines[position - 1]], descriptions[machines[position]])
        return ""

    def _latest_jump(self) -> Iterator[Event]:
        """The latest points, if they are too few to be a level but far worse than every other of the present one."""
        start, level = self.levels[-1]
        for length in range(SHORTEST - 1, 0, -1):
            # With these signs, more is worse.
            earlier = self._worse_sign * self.values[start:-length]
            latest = self._worse_sign * self.values[-length:]
            if len(earlier) < 2 * SHORTEST - 1 or latest.min() <= earlier.max():
                continue
            if latest.min() - self._worse_sign * level > max(self._threshold * abs(level), _OUTLIER * self.noise):
                machine_change = self._machine_change(len(self.values) - length, step_size=np.inf)
                after = median(self.values[-length:])
                yield self.event(
                    EventKind.MACHINE if machine_change else EventKind.REGRESSION,
                    point=self._numeric[-length],
                    point_before=self._numeric[-length - 1],
                    confidence=Confidence.LOW,
                    before=level,
                    after=after,
                    now=after,
                    note=machine_change or f"{count(length, 'result')} so far",
                )
                return

    def _failure(self, false_alarms: FalseAlarmModel) -> Iterator[Event]:
        """It has stopped passing, or some of its attempts have, as when they are of settings that have no name."""
        passed, failed = self._points.passed[self.at] > 0, self._points.failed[self.at] > 0
        still_passes = passed[-1]
        healthy = np.flatnonzero(~failed if still_passes else passed)
        streak = len(self.at) - 1 - healthy[-1] if len(healthy) else 0
        if streak < (SHORTEST if still_passes else 1):
            return
        earlier = self.at[:-streak]
        earlier_failures = np.count_nonzero(failed[:-streak])
        flake_rate = (earlier_failures + _PRIOR_POINTS * false_alarms.flakiness) / (len(earlier) + _PRIOR_POINTS)
        text = self._points.texts[self.index, self.latest_commit]
        yield self.event(
            EventKind.FAILURE,
            point=self.at[-streak],
            point_before=earlier[-1],
            confidence=false_alarms.confidence(float(flake_rate) ** streak),
            note=f"some attempts at each commit: {text}" if still_passes else text,
        )


def _on_new_machine(regression: _OpenRegression, before: float, after: float) -> _OpenRegression:
    """The level that would undo a regression moves as the series did when the machine changed."""
    level = regression.good_level
    return regression._replace(good_level=level * after / before if before else level + after)


def _how_it_moved(gradual: bool, in_one_step: bool) -> str:
    if gradual:
        return "gradual"
    return "" if in_one_step else "in several steps"
