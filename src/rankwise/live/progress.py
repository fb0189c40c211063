"""Tells from the heartbeats whether a job has stopped getting anywhere, and where its ranks are."""

import re
from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from rankwise.analysis.results import Alert, Cause, Confidence, FindingKind, StackGroup
from rankwise.core.text import capitalised, listing, numbered, seconds, short_name
from rankwise.live.alerts import closed, iso_time
from rankwise.live.detection import Detection
from rankwise.live.reading import Attempt, Status

SILENT_S = 10.0  # with no heartbeat. Hosts' clocks may differ by a few seconds
_LEAST_PATIENCE_S, _USUAL_STEPS, _LONGEST_STEPS = 30.0, 10, 2
# Start-up, and phases whose length the run may not have shown yet, get this many times as long.
_MORE_PATIENCE = 10
_SLOW_PHASES = ("save", "compile", "evaluation", "profiler")
_PHASE_CAUSES = {"loader": Cause.DATA_LOADING, "save": Cause.CHECKPOINT, "compile": Cause.COMPILE}
_MOST_GROUPS, _GROUPS_IN_SUMMARY = 16, 3

_OURS = re.compile(r"/rankwise/capture/")
_LIBRARY = re.compile(r"/(?:torch|lib/python[\d.]+(?!/(?:site|dist)-packages))/")
_WAITS = re.compile(
    r"/torch/(?:distributed/(?!checkpoint)|nn/parallel/|cuda/.* in synchronize)| in _engine_run_backward"
)
_ADVICE = (
    "Start with the ranks that are not waiting. To see which collective the others wait in, run rankwise hang on the "
    "dumps of PyTorch's flight recorder."
)


class Heartbeats(NamedTuple):
    attempt: Attempt
    heard_s: float  # when any rank was last heard from
    quiet_s: float  # how long ago that is

    def age_s(self, status: Status) -> float:
        return max(self.heard_s - status.time_ns / 1e9, 0) + self.quiet_s


def no_progress(beats: Heartbeats, number: int, detection: Detection | None, timeout_s: float | None) -> Alert | None:
    """`number` is the attempt's. By default the timeout follows from the steps so far."""
    attempt = beats.attempt
    running = [log.status for log in attempt.logs.values() if not log.status.ended]
    if not running:
        return None
    last = detection and detection.last
    idle_s = min(status.idle_s + beats.age_s(status) for status in running)
    stepless_s = beats.heard_s + beats.quiet_s - (last.end_s if last else attempt.started_s)
    patience_s = _patience_s(running, detection, timeout_s)
    # A rank that goes on calling its model and never ends a step is stuck too, though it may only be evaluating.
    if idle_s < patience_s and stepless_s < _MORE_PATIENCE * patience_s:
        return None
    groups = _groups(beats)
    states = {group.state for group in groups}
    if "ended" in states and states <= {"ended", "running"}:  # some ranks tidy up after the training
        return None
    culprits, confidence = _culprits(groups, attempt.world_size)
    phases = {attempt.logs[rank].status.phase for rank in culprits if rank in attempt.logs}
    phase = phases.pop() if len(phases) == 1 else None
    step = last.number + 1 if last else 0
    when = f"in step {step:,}" if last else "before its first step"
    places = listing([_place(group) for group in groups], _GROUPS_IN_SUMMARY + 1)
    return Alert(
        id=f"stuck-{number}-{step}",
        kind=FindingKind.NO_PROGRESS,
        ranks=culprits or tuple(range(attempt.world_size)),
        cause=_PHASE_CAUSES.get(phase or ""),
        step=step,
        time=iso_time(last.end_s if last else attempt.started_s),
        gain_us=0.0,
        summary=f"The job has made no progress for {seconds(stepless_s)}, {when}. {capitalised(places)}.",
        advice=_ADVICE,
        confidence=confidence,
        detected_step=step,
        attempt=number,
        phase=phase,
        lost_s=round(stepless_s, 3),
        stacks=tuple(groups[:_MOST_GROUPS]),
    )


def over(alert: Alert, end_s: float) -> Alert:
    """The alert, once the job has gone on or been restarted."""
    lost_s = max(end_s - datetime.fromisoformat(alert.time).timestamp(), 0)
    when_and_where = alert.summary.partition(", ")[2].replace(" is ", " was ").replace(" are ", " were ")
    summary = f"The job made no progress for {seconds(lost_s)}, {when_and_where}"
    return closed(replace(alert, summary=summary, lost_s=round(lost_s, 3)), (alert.step, end_s))


def _patience_s(running: list[Status], detection: Detection | None, timeout_s: float | None) -> float:
    least_s = timeout_s or _LEAST_PATIENCE_S
    if detection is None or detection.count < 2:
        return _MORE_PATIENCE * least_s
    if any(status.phase in _SLOW_PHASES for status in running):
        least_s *= _MORE_PATIENCE
    if timeout_s:
        return least_s
    usual_s = detection.levels.level.mean_s if detection.levels else detection.longest_s
    patience_s = max(least_s, _USUAL_STEPS * usual_s)
    return max(patience_s, min(_LONGEST_STEPS * detection.longest_s, _MORE_PATIENCE * patience_s))


def _groups(beats: Heartbeats) -> list[StackGroup]:
    """Those that do not wait come first, and then the smallest."""
    ranks: dict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for rank in range(beats.attempt.world_size):
        log = beats.attempt.logs.get(rank)
        stack: tuple[str, ...] = ()
        if log is None:
            state = "missing"
        elif log.status.ended:
            state = "failed" if log.status.error else "ended"
        elif beats.age_s(log.status) > SILENT_S:
            state = "silent"
        else:
            stack = tuple(frame for frame in log.status.stack if not _OURS.search(frame))
            state = "waiting" if stack and _WAITS.search(stack[0]) else "running"
        ranks[state, stack].append(rank)
    groups = [StackGroup(tuple(members), state, stack) for (state, stack), members in ranks.items()]
    return sorted(groups, key=lambda group: (group.state == "waiting", group.state == "running", len(group.ranks)))


def _culprits(groups: list[StackGroup], world_size: int) -> tuple[tuple[int, ...], Confidence]:
    def ranks_in(*states: str) -> tuple[int, ...]:
        return tuple(sorted(rank for group in groups if group.state in states for rank in group.ranks))

    if 0 < len(gone := ranks_in("failed", "silent", "ended")) < world_size:
        return gone, Confidence.HIGH
    # On a GPU, a rank may wait in any line that reads a tensor. So a majority in one place counts as waiting.
    if ranks_in("waiting") and 0 < len(running := ranks_in("running")) <= world_size / 2:
        return running, Confidence.HIGH
    if missing := ranks_in("missing"):
        return missing, Confidence.LOW  # their hosts may just not share the folder
    largest = max(groups, key=lambda group: len(group.ranks))
    if world_size / 2 < len(largest.ranks) < world_size:
        others = ranks_in("running") if largest.state == "waiting" else sorted({*range(world_size)} - {*largest.ranks})
        return tuple(others), Confidence.LOW
    return (), Confidence.MEDIUM


def _place(group: StackGroup) -> str:
    is_one = len(group.ranks) == 1
    has, is_ = ("has", "is") if is_one else ("have", "are")
    own = next((frame for frame in group.stack if not _LIBRARY.search(frame)), next(iter(group.stack), None))
    at = f" at {short_name(own.rpartition('/')[2], 100)}" if own else ""
    doing = {
        "missing": f"{has} no records",
        "ended": f"{has} ended",
        "failed": f"{has} ended with an error",
        "silent": f"{has} no heartbeat",
        "waiting": f"{is_} waiting{at}",
        "running": f"{is_}{at}" if at else f"{is_} busy",
    }
    return f"{numbered('rank', group.ranks)} {doing[group.state]}"
