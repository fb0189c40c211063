"""What happened to one series: its changes of level, a failure, or its end."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from rankwise.core.arrays import Floats, median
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

_FALSE_ALARM = 0.02  # the chance of any in a whole check, however many series it has
_JUMP = 6  # times the noise, for the latest result or two to be worth a word


@dataclass(frozen=True)
class Judge:
    """What the whole store says about luck."""

    tested: int  # the number of series that could raise an alarm
    flakiness: float  # the share of all points that failed for a time
    stray_rates: Floats  # of the series that have points far from their level

    def chance_of_strays(self, one_level: int, other_level: int) -> float:
        """That a series with two-valued noise, like some in this store, falls into two runs of these lengths."""
        few, many = sorted((one_level, other_level))
        return 2 * float((self.stray_rates**few * (1 - self.stray_rates) ** many).sum()) / max(self.tested, 1)

    def confidence(self, chance: float) -> Confidence:
        overall = chance * self.tested
        return Confidence.HIGH if overall < 1e-4 else Confidence.MEDIUM if overall < _FALSE_ALARM else Confidence.LOW


class Story:
    """`open` is what stands now, and `fixed` the regressions that were undone. Low confidence marks a suspicion."""

    def __init__(self, points: Points, policy: Policy, index: int, at: np.ndarray) -> None:
        """`at` is the series' points on the branch."""
        self._points, self.index, self.at, self.series = points, index, at, points.series[index]
        self._numeric = at[~np.isnan(points.value[at])]
        self.values = points.value[self._numeric]
        self._threshold, self._worse = policy.threshold(self.series), policy.worse_sign(self.series)
        self.open: list[Event] = []
        self.fixed: list[Event] = []
        self._changes = changes(self.values)
        edges = [0, *(each.start for each in self._changes), len(self.values)]
        self.levels = [(start, median(self.values[start:end])) for start, end in pairwise(edges) if end]
        self._lengths = np.diff(edges).tolist()
        levels = np.repeat([level for _, level in self.levels] or [0.0], self._lengths)
        residuals = self.values - levels
        self.noise, self.residuals = spread(residuals), residuals[-HISTORY:].copy()
        far = np.maximum(_JUMP * self.noise, self._threshold * np.abs(levels))
        # The latest points may be the start of a real change, and a single stray tells no rate.
        strays = max(int((side * residuals[: 1 - SHORTEST] > far[: 1 - SHORTEST]).sum()) for side in (1, -1))
        self.stray_rate = strays / len(self.values) if strays > 1 else 0.0

    @property
    def latest_commit(self) -> int:
        return int(self._points.commit[self.at[-1]])

    def find_events(self, judge: Judge) -> None:
        if self.levels:
            self._follow_levels(judge)
            self.open += self._jump()
        self.open += self._failure(judge)

    def event(self, kind: EventKind, point: int, earlier: int | None, confidence: Confidence, **fields: Any) -> Event:
        commits = self._points.commits
        commit = commits[self._points.commit[point]].id
        before = None if earlier is None else commits[self._points.commit[earlier]].id
        if fields.get("before") is not None:
            fields["change_share"] = share_of(fields["before"], fields["after"])
        fields.setdefault("results_since", int((self.at >= point).sum()))
        return Event(digest([self.series.id, kind, commit], 8), kind, self.series, commit, before, confidence, **fields)

    def _follow_levels(self, judge: Judge) -> None:
        """Steps below the threshold add up, so each is set against the last level that was reported."""
        reference, since, chance = self.levels[0][1], None, 0.0
        owed: list[tuple[Event, float]] = []  # each open regression, with the level that would undo it
        for at, change in enumerate(self._changes):
            (_, before), (start, after) = self.levels[at : at + 2]
            if (after - before) * (before - reference) <= 0:
                since, chance = start, change.p_value
            since, chance = since or start, min(chance, change.p_value)
            confidence = judge.confidence(max(chance, judge.chance_of_strays(*self._lengths[at : at + 2])))
            span = (self._numeric[start], self._numeric[since - 1], confidence)
            sizes: dict[str, Any] = {"before": reference, "after": after, "now": self.levels[-1][1]}
            matters = abs(after - reference) > self._threshold * abs(reference)
            if moved := self._machine_change(start, abs(after - before)):
                if matters and confidence is not Confidence.LOW:
                    self.open.append(self.event(EventKind.MACHINE, *span, note=moved, **sizes))
                owed = [(event, level * after / before if before else level + after) for event, level in owed]
                reference = after
                continue
            undone = False
            while owed and self._worse * (after - owed[-1][1]) <= max(self._threshold * abs(owed[-1][1]), self.noise):
                event, sizes["before"] = owed.pop()
                self.fixed += [event] * (event.confidence is not Confidence.LOW)
                undone = True
            if undone:
                matters = self._worse * (sizes["before"] - after) > max(self._threshold * abs(after), self.noise)
            note = "gradual" if change.gradual else "in several steps" if since != start else ""
            if matters and self._worse * (after - reference) > 0:
                owed.append((self.event(EventKind.REGRESSION, *span, note=note, **sizes), reference))
            elif matters and confidence is not Confidence.LOW:
                self.open.append(
                    self.event(EventKind.IMPROVEMENT if self._worse else EventKind.CHANGE, *span, note=note, **sizes)
                )
            if matters or undone:
                reference = after
        self.open += [event for event, _ in owed]

    def _machine_change(self, start: int, size: float) -> str:
        """How the machine differs, if it changed with the level and did not take turns anyway."""
        machines, names = self._points.machine[self._numeric], self._points.machines
        slack = 0 if size > 5 * self.noise else 2  # a small change is not placed exactly
        for at in sorted(
            range(max(start - slack, 1), min(start + slack + 1, len(machines))), key=lambda at: abs(at - start)
        ):
            if machines[at - 1] != machines[at] and machines[at] not in machines[max(at - SHORTEST, 0) : at]:
                return machine_difference(names[machines[at - 1]], names[machines[at]])
        return ""

    def _jump(self) -> Iterator[Event]:
        start, level = self.levels[-1]
        for length in range(SHORTEST - 1, 0, -1):
            earlier, latest = self._worse * self.values[start:-length], self._worse * self.values[-length:]
            if len(earlier) < 2 * SHORTEST - 1 or latest.min() <= earlier.max():
                continue
            if latest.min() - self._worse * level > max(self._threshold * abs(level), _JUMP * self.noise):
                moved = self._machine_change(len(self.values) - length, np.inf)
                span = (self._numeric[-length], self._numeric[-length - 1], Confidence.LOW)
                note = moved or f"{count(length, 'result')} so far"
                after = median(self.values[-length:])
                yield self.event(
                    EventKind.MACHINE if moved else EventKind.REGRESSION,
                    *span,
                    before=level,
                    after=after,
                    now=after,
                    note=note,
                )
                return

    def _failure(self, judge: Judge) -> Iterator[Event]:
        """It has stopped passing, or some of its attempts have, as when they are of settings that have no name."""
        passed, failed = self._points.passed[self.at] > 0, self._points.failed[self.at] > 0
        sound = np.flatnonzero(~failed if passed[-1] else passed)
        streak = len(self.at) - 1 - sound[-1] if len(sound) else 0
        if streak < (SHORTEST if passed[-1] else 1):
            return
        earlier = self.at[:-streak]
        # A short record says little about its own flakiness, so the store's stands in for 20 points of it.
        rate = (np.count_nonzero(failed[:-streak]) + 20 * judge.flakiness) / (len(earlier) + 20)
        text = self._points.texts[self.index, self.latest_commit]
        note = f"some attempts at each commit: {text}" if passed[-1] else text
        yield self.event(
            EventKind.FAILURE, self.at[-streak], earlier[-1], judge.confidence(float(rate) ** streak), note=note
        )
