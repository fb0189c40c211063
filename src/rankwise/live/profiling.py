"""Asks a running job for profiles within a budget, and has each analysed by a process of low priority."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import msgspec

from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.core.priority import give_way_to_the_job
from rankwise.live.alerts import Found
from rankwise.live.detection import PROFILING, Detection, Window
from rankwise.live.diagnoses import Diagnosis, diagnosis_path
from rankwise.live.follower import Follower
from rankwise.records.plan import DEFAULT_STEPS, VARIABLE, WindowRequest
from rankwise.records.run_folder import ANSWER, REQUEST, trace_path

# The budget is a share of the run so far, or of this long, so that a young job can be explained too.
_LEAST_RUN_S = 600.0
_WINDOW_S, _FEWEST_STEPS = 60.0, 4  # where steps are slow, a window holds fewer
# A suspected slowdown is profiled once it has lasted this long, so that the profile is ready when it is confirmed.
_SUSPECT_STEPS, _SUSPECT_S = 5, 1.0
_ANSWER_S = 15.0
_STEPS_OVERDUE = 5  # past a window's first step, with no sign of it
_RETRY_S = 300.0  # after a request that led to nothing
_TRACES_S = 120.0  # how long the ranks may take to finish their files
_ANALYSIS_S = 1800.0
_MOST_WINDOWS_KEPT = 16  # of those that the watcher has asked for. Their pages stay


class Profiling:
    def __init__(self, follower: Follower, budget: float) -> None:
        self._follower, self._folder, self._budget = follower, follower.folder, budget
        self._asked_at: float | None = None
        self._promised: tuple[Detection | None, int] | None = None  # the first step of a window that is to come
        self._retry_at = 0.0
        self._own: list[int] = []  # the first steps of the windows that it has asked for
        self._whole_at: dict[str, float] = {}
        self._analysis: tuple[Window, subprocess.Popen[bytes], float] | None = None

    @property
    def activity(self) -> str:
        """Empty unless a diagnosis is on its way."""
        detection = self._follower.story.detection
        if windows := self._follower.undiagnosed():
            return f"analysing the profile from step {windows[0].first:,}"
        if detection and detection.windows and not detection.windows[-1].is_whole:
            return "profiling"
        return "waiting for a profile" if self._asked_at or self._promised else ""

    def advance(self, found: list[Found]) -> None:
        self._follow_request()
        self.analyse()
        detection = self._follower.story.detection
        if detection and not self.activity and _wants_profile(detection, found) and self._may_ask(detection):
            self._ask(detection)

    def _may_ask(self, detection: Detection) -> bool:
        story = self._follower.story
        expected_s = detection.windows[-1].cost_s if detection.windows else 0.0
        allowed_s = self._budget * max(story.wall_s, _LEAST_RUN_S)
        is_affordable = story.booked_s()[PROFILING] + expected_s < allowed_s
        return is_affordable and self._follower.state == "running" and time.monotonic() >= self._retry_at

    def _ask(self, detection: Detection) -> None:
        assert detection.last
        steps = min(max(int(_WINDOW_S / detection.last.length_s), _FEWEST_STEPS), DEFAULT_STEPS)
        if (self._folder / REQUEST).exists():  # a user's, which will do as well
            return
        with suppress(OSError, RankwiseError):
            (self._folder / ANSWER).unlink(missing_ok=True)
            with atomic(self._folder / REQUEST) as file:
                file.write(json.dumps(asdict(WindowRequest(steps))).encode())
            self._asked_at = time.monotonic()

    def _follow_request(self) -> None:
        detection = self._follower.story.detection
        if asked_at := self._asked_at:
            try:
                first = int(json.loads((self._folder / ANSWER).read_bytes())["first_step"])
                self._asked_at, self._promised = None, (detection, first)
                self._own.append(first)
            except (OSError, ValueError, KeyError, TypeError):
                if time.monotonic() - asked_at > _ANSWER_S:
                    self.give_up()
        if self._promised:
            asked_of, first = self._promised
            if detection is None or detection is not asked_of or any(item.last >= first for item in detection.windows):
                self._promised = None
            elif detection.last and detection.last.number > first + _STEPS_OVERDUE:
                self.give_up()

    def give_up(self) -> None:
        if self._asked_at:
            with suppress(OSError):
                (self._folder / REQUEST).unlink()
        self._asked_at = self._promised = None
        self._retry_at = time.monotonic() + _RETRY_S

    def analyse(self) -> None:
        """One window at a time, the earliest first."""
        if self._analysis:
            window, process, started_at = self._analysis
            if process.poll() is None and time.monotonic() - started_at < _ANALYSIS_S:
                return
            process.kill()
            process.wait()
            self._analysis = None
            self._follower.load_diagnoses()
            if window.name not in self._follower.story.diagnoses:
                self._fail(window, "Its analysis did not finish.")
            self._remove_old_traces()
        for window in self._follower.undiagnosed()[:1]:
            attempt = self._follower.attempt
            assert attempt
            traces = trace_path(self._folder, window.first, 0).parent
            written = sum(1 for _ in traces.glob("rank*_trace.json*"))
            waited_s = time.monotonic() - self._whole_at.setdefault(window.name, time.monotonic())
            is_being_packed = any(traces.glob(".*"))
            patience_s = _TRACES_S if is_being_packed else _ANSWER_S
            if written >= len(attempt.logs) or (written and waited_s > patience_s):
                self._analysis = (window, _start_analysis(self._folder, window), time.monotonic())
            elif waited_s > patience_s:
                self._fail(window, "It left no traces.")

    def stop(self) -> None:
        self.give_up()
        if self._analysis:
            self._analysis[1].kill()
            self._analysis[1].wait()

    def _fail(self, window: Window, why: str) -> None:
        diagnosis = Diagnosis(f"The profile cannot be used. {why}")
        self._follower.story.add_diagnosis(window.name, diagnosis)
        with suppress(RankwiseError), atomic(diagnosis_path(self._folder, window.name)) as file:
            file.write(msgspec.json.encode(diagnosis))

    def _remove_old_traces(self) -> None:
        while len(self._own) > _MOST_WINDOWS_KEPT:
            shutil.rmtree(trace_path(self._folder, self._own.pop(0), 0).parent, ignore_errors=True)


def _wants_profile(detection: Detection, found: list[Found]) -> bool:
    if any(item.wants_profile for item in found):
        return True
    if not (detection.levels and detection.last):
        return False
    if since := detection.levels.slower_since:
        has_lasted = detection.last.number - since.number >= _SUSPECT_STEPS
        has_window = any(window.first >= since.number for window in detection.windows)
        return has_lasted and detection.last.end_s - since.start_s >= _SUSPECT_S and not has_window
    # The job takes its first profile by itself, but may have been warming up then.
    is_due = detection.last.number > detection.warm_from + 3 * DEFAULT_STEPS
    return is_due and not any(window.first >= detection.warm_from for window in detection.windows)


def _start_analysis(folder: Path, window: Window) -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "rankwise.pipeline.watched", str(folder), str(window.first), window.name],
        env={name: value for name, value in os.environ.items() if name != VARIABLE} | {"OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    give_way_to_the_job(process.pid)
    return process
