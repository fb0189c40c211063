"""A run from its first step to its latest, through any restarts."""

from collections import defaultdict, deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankwise.analysis.results import Alert, FindingKind, LostTime, ProfileTaken, WholeRun
from rankwise.core.arrays import Floats
from rankwise.live.alerts import Found, alerts_of, closed, iso_time
from rankwise.live.chart import Chart
from rankwise.live.detection import PROFILING, WARM_UP, Detection
from rankwise.live.diagnoses import Diagnosis
from rankwise.live.steps import END_LAG, Steps, by_phase_name

OTHER_STALLS, RESTART = "other_stalls", "restart"
RECENT_STEPS = 50
_SHORTEST_RUN_S = 0.001  # results round to this, and shares divide by it
_LEAST_LOST_SHARE = 0.0005
_MOST_HOSTS = 64


class RecentStep(NamedTuple):
    length_s: float
    phases: Floats  # by rank and column
    lateness_s: Floats  # by rank


class Story:
    def __init__(self, world_size: int = 1, hosts: dict[int, str] | None = None) -> None:
        self.world_size, self.hosts = world_size, hosts or {}  # of the latest attempt. The hosts are by rank
        self.attempt = 0
        self.in_order = True  # see `blame`
        self.detection: Detection | None = None  # of the latest attempt
        self.diagnoses: dict[str, Diagnosis] = {}  # by the name of their window
        self.stuck: dict[str, Alert] = {}  # by id. The watcher finds these in the heartbeats
        self.chart = Chart()
        self.recent: deque[RecentStep] = deque(maxlen=RECENT_STEPS)
        self.started_s: float | None = None
        self.ended_s = 0.0  # the latest step
        self.steps = 0
        self.lateness_s: Floats = np.zeros(0)  # by rank, in all of the latest attempt
        self._step_s, self._timed_steps = 0.0, 0
        self._phases_s: Floats = np.zeros(END_LAG)
        self._is_restarting = False
        # What is kept of earlier attempts.
        self._past_found: list[Found] = []
        self._past_profiles: list[ProfileTaken] = []
        self._past_lost: dict[str, float] = defaultdict(float)

    @property
    def step_us(self) -> float | None:
        return round(self._step_s / self._timed_steps * 1e6, 3) if self._timed_steps else None

    @property
    def wall_s(self) -> float:
        """Never less than its steps took, although the clock may have been set back."""
        return max(self.ended_s - (self.started_s or self.ended_s), self._step_s, _SHORTEST_RUN_S)

    def restart(self) -> None:
        """An attempt that took no step was only a part of the start."""
        if self.detection:
            self._put_away()
            self.attempt += 1
            self._is_restarting = True

    def add(self, steps: Steps) -> None:
        length_s, lateness_s = steps.length_s(), steps.lateness_s()
        if self.detection and self.detection.unit != steps.unit:
            self._count_afresh(self.detection, int(steps.number[0]))
        if self.detection is None:
            self._begin(steps, start_s=float(steps.end_s[0] - length_s[0]))
        assert self.detection
        self.detection.in_order = self.in_order
        self.detection.add(steps)
        self.chart.add(steps, length_s, lateness_s)
        self.ended_s, self.steps = float(steps.end_s[-1]), self.steps + len(length_s)
        timed = steps.number > 0  # the first holds the job's start-up
        self._step_s += float(length_s[timed].sum())
        self._timed_steps += int(timed.sum())
        self._phases_s += np.nanmean(steps.phases[timed, :, :END_LAG], 1).sum(0, dtype=np.float64)
        self.lateness_s += lateness_s[timed].sum(0)
        for row in np.flatnonzero(timed & ~steps.profiled)[-RECENT_STEPS:]:
            self.recent.append(RecentStep(float(length_s[row]), steps.phases[row].astype(np.float64), lateness_s[row]))

    def add_diagnosis(self, name: str, diagnosis: Diagnosis) -> None:
        self.diagnoses[name] = diagnosis
        self.in_order &= not diagnosis.is_pipeline

    def finish(self) -> None:
        if self.detection:
            self.detection.finish()

    def _begin(self, steps: Steps, start_s: float) -> None:
        world_size = steps.phases.shape[1]
        self.detection = Detection(self.attempt, steps.unit, world_size)
        self.started_s = self.started_s or start_s
        if self._is_restarting:
            self._past_lost[RESTART] += max(start_s - self.ended_s, 0)
        self._is_restarting = False
        self.lateness_s = np.zeros(world_size)
        self.recent.clear()
        self.chart.break_here()

    def _count_afresh(self, detection: Detection, first_number: int) -> None:
        """What were taken for steps so far were parts of steps, or came before the training."""
        self.steps += first_number - detection.count
        for cause, lost_s in self._booked(detection).items():
            self._past_lost[cause] += lost_s if cause in (WARM_UP, RESTART, PROFILING) else 0
        self.detection = None
        if self.attempt == 0:
            self.chart, self._phases_s = Chart(), np.zeros(END_LAG)
            self._step_s, self._timed_steps = 0.0, 0

    def _put_away(self) -> None:
        detection = self.detection
        assert detection
        detection.finish()
        end = detection.last and (detection.last.number, detection.last.end_s)
        self._past_found += [
            found._replace(alert=closed(found.alert, None if found.alert.end_time else end), wants_profile=False)
            for found in self._current_found()
        ]
        self._past_profiles = self.profiles()
        self._past_lost = defaultdict(float, self.booked_s())
        self.detection = None

    def _current_found(self) -> list[Found]:
        if not (self.detection and self.detection.last):
            return []
        return [
            found._replace(alert=self.with_hosts(found.alert)) for found in alerts_of(self.detection, self.diagnoses)
        ]

    def with_hosts(self, alert: Alert) -> Alert:
        if not singles_out(alert, self.world_size):
            return alert
        hosts = sorted({self.hosts[rank] for rank in alert.ranks if rank in self.hosts})
        return replace(alert, hosts=tuple(hosts[:_MOST_HOSTS]))

    def found(self) -> list[Found]:
        """In the order in which they began."""
        found = [*self._past_found, *self._current_found(), *map(Found, self.stuck.values())]
        return sorted(found, key=lambda item: item.alert.time)

    def profiles(self) -> list[ProfileTaken]:
        return self._past_profiles + [
            ProfileTaken(
                name=window.name,
                attempt=self.attempt,
                first_step=window.first,
                steps=window.last - window.first + 1,
                time=iso_time(window.start_s),
                verdict=self.diagnoses[window.name].verdict,
            )
            for window in (self.detection.windows if self.detection else ())
            if window.name in self.diagnoses
        ]

    def _booked(self, detection: Detection) -> dict[str, float]:
        booked = detection.lost_s()
        if self.attempt:
            booked[RESTART] = booked.pop(WARM_UP, 0.0)
        return booked

    def booked_s(self) -> dict[str, float]:
        """The lost time that is in no alert, by cause."""
        booked = defaultdict(float, self._past_lost)
        if detection := self.detection:
            for cause, lost_s in self._booked(detection).items():
                booked[cause] += lost_s
            booked[OTHER_STALLS] += detection.stalled_s - sum(series.lost_s for series in detection.stalls.series)
        return booked

    def whole_run(self, alerts: list[Alert], state: str) -> WholeRun:
        lost_s, wall_s = self.booked_s(), self.wall_s
        by_alert = []
        for alert in alerts:
            if alert.kind is FindingKind.NO_PROGRESS:
                if alert.status == "open":
                    wall_s += alert.lost_s
                elif lost_s[OTHER_STALLS] >= alert.lost_s / 2:  # its step has since been booked as a stall
                    lost_s[OTHER_STALLS] = max(lost_s[OTHER_STALLS] - alert.lost_s, 0)
                else:  # or as something that says more, such as a restart
                    continue
            by_alert.append(alert)
        lost = [LostTime(cause, round(time_s, 3), round(time_s / wall_s, 6)) for cause, time_s in lost_s.items()]
        lost += [
            LostTime(
                cause=alert.kind.value,
                time_s=alert.lost_s,
                share=round(alert.lost_s / wall_s, 6),
                ranks=alert.ranks if singles_out(alert, self.world_size) else (),
                alert=alert.id,
            )
            for alert in by_alert
        ]
        phases_us = by_phase_name(self._phases_s * 1e6 / max(self._timed_steps, 1))
        return WholeRun(
            started=iso_time(self.started_s or 0),
            wall_s=round(wall_s, 3),
            state=state,
            restarts=self.attempt,
            phases_us={name: round(float(time_us), 1) for name, time_us in phases_us.items() if time_us},
            lost=tuple(
                sorted((item for item in lost if item.share >= _LEAST_LOST_SHARE), key=lambda item: -item.share)
            ),
            alerts=tuple(alerts),
            profiles=tuple(self.profiles()),
        )


def singles_out(alert: Alert, world_size: int) -> bool:
    if alert.kind in (FindingKind.SLOWDOWN, FindingKind.INPUT_BOUND):
        return False
    return len(alert.ranks) < world_size
