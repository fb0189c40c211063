"""Keeps a run's story up to date with the files in its folder."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rankwise.analysis.results import Alert, FindingKind
from rankwise.analysis.tables.limits import absent_parts
from rankwise.core.text import count, listing, numbered
from rankwise.live.alerts import Found, closed, iso_time
from rankwise.live.detection import Window
from rankwise.live.diagnoses import read_diagnosis
from rankwise.live.progress import SILENT_S, Heartbeats, no_progress, over, still_stuck
from rankwise.live.reading import Attempt, RunReader
from rankwise.live.story import Story

_CLOCKS_DIFFER_S = 60.0  # this host's clock is trusted to be within this of the job's
_LEAST_STEPS_LEFT_OUT = 5  # ranks that are killed stop a step or two apart
_MOST_NAMES = 3


class Follower:
    def __init__(self, folder: Path, stall_timeout_s: float | None = None) -> None:
        self.folder, self.story = folder, Story()
        self.is_finished = False
        self._reader = RunReader(folder)
        self._stall_timeout_s = stall_timeout_s
        self._position = 0  # of the attempt that is being read
        self._heard_s, self._heard_at = 0.0, time.monotonic()
        self._has_seen_life = False

    @property
    def attempt(self) -> Attempt | None:
        return self._reader.attempts[self._position] if self._reader.attempts else None

    @property
    def heartbeats(self) -> Heartbeats | None:
        if (attempt := self.attempt) is None:
            return None
        heard_s = attempt.heard_s
        return Heartbeats(
            attempt, heard_s, max(time.monotonic() - self._heard_at, time.time() - heard_s - _CLOCKS_DIFFER_S)
        )

    @property
    def state(self) -> str:
        if (beats := self.heartbeats) is None:
            return "silent" if self.is_finished else "running"
        has_failed = any(log.status.error for log in beats.attempt.logs.values())
        if beats.attempt.has_ended or self.is_finished or beats.quiet_s > SILENT_S:
            return "failed" if has_failed else "ended" if beats.attempt.has_ended else "silent"
        return "running"

    def catch_up(self, keep_alive: Callable[[], object] = bool) -> None:
        """It calls `keep_alive` about once a second, if there is much to read."""
        self._reader.look_for_files()
        while attempt := self.attempt:
            is_over = self._position + 1 < len(self._reader.attempts)
            self._read(attempt, is_last=is_over, keep_alive=keep_alive)
            if not is_over:
                self._check_progress(attempt)
                return
            self._end_stuck(attempt.heard_s)
            self.story.restart()
            self._position += 1

    def finish(self) -> None:
        """No more records will come."""
        self.catch_up()
        if self.attempt:
            self._read(self.attempt, is_last=True)
        self.story.finish()
        self.is_finished = True

    def _read(self, attempt: Attempt, is_last: bool, keep_alive: Callable[[], object] = bool) -> None:
        alive_at = time.monotonic()
        if len(self.story.hosts) != len(attempt.logs) or self.story.detection is None:
            self.story.hosts = {rank: log.header.host for rank, log in attempt.logs.items()}
        self.story.world_size = attempt.world_size
        for steps in attempt.read(is_last):
            if self.story.stuck:
                self._end_stuck(float(steps.end_s[0]))
            self.story.add(steps)
            self.load_diagnoses()
            if time.monotonic() - alive_at > 1:
                alive_at = time.monotonic()
                keep_alive()
        self.load_diagnoses()

    def load_diagnoses(self) -> None:
        for window in self.undiagnosed():
            if diagnosis := read_diagnosis(self.folder, window.name):
                self.story.add_diagnosis(window.name, diagnosis)

    def undiagnosed(self) -> list[Window]:
        windows = self.story.detection.windows if self.story.detection else []
        return [window for window in windows if window.is_whole and window.name not in self.story.diagnoses]

    def _check_progress(self, attempt: Attempt) -> None:
        if attempt.heard_s != self._heard_s:
            self._has_seen_life |= self._heard_s > 0
            self._heard_s, self._heard_at = attempt.heard_s, time.monotonic()
        beats = self.heartbeats
        assert beats
        if not self._has_seen_life:  # what a job that is long gone last said of itself still counts
            beats = beats._replace(quiet_s=0.0)
        alert = no_progress(beats, self.story.attempt, self.story.detection, self._stall_timeout_s)
        if alert is None:
            return
        known = self.story.stuck.get(alert.id)
        # Where the ranks were at first says more than where a launcher's signals later leave them.
        self.story.stuck[alert.id] = still_stuck(known, alert) if known else self.story.with_hosts(alert)

    def _end_stuck(self, time_s: float) -> None:
        for name, alert in self.story.stuck.items():
            if alert.status == "open":
                self.story.stuck[name] = over(alert, time_s)

    def found(self, earlier: list[Alert]) -> list[Found]:
        """`earlier` are the alerts that have been raised. Those that the records no longer show are kept, as closed."""
        found = self.story.found()
        known, last = {item.alert.id for item in found}, self.story.detection and self.story.detection.last
        for alert in earlier:
            if alert.id not in known:
                is_still_stuck = alert.kind is FindingKind.NO_PROGRESS and alert.time >= iso_time(self.story.ended_s)
                end = None if alert.end_time or is_still_stuck or not last else (last.number, last.end_s)
                found.append(Found(closed(alert, end)))
        return sorted(found, key=lambda item: item.alert.time)

    def first_error(self) -> str:
        logs = self.attempt.logs if self.attempt else {}
        for rank, log in sorted(logs.items(), key=lambda pair: pair[1].status.time_ns):
            if log.status.error:
                return f"Rank {rank} was the first to end with an error: {log.status.error.rstrip('.')}."
        return ""

    def warnings(self) -> Iterator[str]:
        if names := self._reader.unreadable:
            yield f"{count(len(names), 'file')} of step records cannot be read: {listing(sorted(names), _MOST_NAMES)}."
        if (attempt := self.attempt) is None:
            return
        logs = attempt.logs
        if missing := [rank for rank in range(attempt.world_size) if rank not in logs]:
            yield (
                f"No records for {numbered('rank', missing)}. A missing rank may be the late one. Every host must run "
                "the job under rankwise watch, with a folder that all of them share."
            )
        if behind := [rank for rank in logs if attempt.left_out[rank] >= _LEAST_STEPS_LEFT_OUT]:
            steps = count(int(attempt.left_out[behind].max()), "step")
            yield f"Up to {steps} lack the records of {numbered('rank', behind)}, which came too late or not at all."
        if damaged := [rank for rank, log in logs.items() if log.damaged]:
            lost = count(sum(log.damaged for log in logs.values()), "record")
            yield f"Left out as damaged: {lost} of {numbered('rank', damaged)}."
        if overwritten := max(log.overwritten for log in logs.values()):
            yield (
                f"The records of {count(overwritten, 'step')} were overwritten before a watcher had read them, so the "
                "figures leave those out."
            )
        if error := self.first_error():
            yield error
        yield from absent_parts({rank: log.status.absent for rank, log in logs.items()})
