"""Tells from the heartbeats whether a job has stopped getting anywhere, and where its ranks are."""

from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from rankwise.analysis.results import Alert, Cause, FindingKind
from rankwise.core.stacks import (
    Stack,
    culprits_among,
    grouped,
    is_tidying_up,
    state_of_live_rank,
    whereabouts,
    without_rankwise,
)
from rankwise.core.text import seconds
from rankwise.live.alerts import closed, iso_time
from rankwise.live.detection import Detection
from rankwise.live.reading import Attempt
from rankwise.records.step_reader import Status

SILENT_S = 10.0  # with no heartbeat. Hosts' clocks may differ by a few seconds
_LEAST_PATIENCE_S, _USUAL_STEPS, _LONGEST_STEPS = 30.0, 10, 2
# Start-up, and phases whose length the run may not have shown yet, get this many times as long.
_MORE_PATIENCE = 10
_SLOW_PHASES = ("save", "compile", "evaluation", "profiler")
_PHASE_CAUSES = {"loader": Cause.DATA_LOADING, "save": Cause.CHECKPOINT, "compile": Cause.COMPILE}
_MOST_GROUPS = 16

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
    groups = grouped(_place(beats, rank) for rank in range(attempt.world_size))
    if is_tidying_up(groups):
        return None
    culprits, confidence = culprits_among(groups)
    phases = {attempt.logs[rank].status.phase for rank in culprits if rank in attempt.logs}
    phase = phases.pop() if len(phases) == 1 else None
    step = last.number + 1 if last else 0
    when = f"in step {step:,}" if last else "before its first step"
    return Alert(
        id=f"stuck-{number}-{step}",
        kind=FindingKind.NO_PROGRESS,
        ranks=culprits or tuple(range(attempt.world_size)),
        cause=_PHASE_CAUSES.get(phase or ""),
        step=step,
        time=iso_time(last.end_s if last else attempt.started_s),
        gain_us=0.0,
        summary=f"The job has made no progress for {seconds(stepless_s)}, {when}. {whereabouts(groups)}",
        advice=_ADVICE,
        confidence=confidence,
        detected_step=step,
        attempt=number,
        phase=phase,
        lost_s=round(stepless_s, 3),
        stacks=tuple(groups[:_MOST_GROUPS]),
    )


def still_stuck(first: Alert, latest: Alert) -> Alert:
    """How long it has lasted by now, with where the ranks were at first."""
    summary = f"{latest.summary.partition(', ')[0]}, {first.summary.partition(', ')[2]}"
    return replace(first, summary=summary, lost_s=latest.lost_s)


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


def _place(beats: Heartbeats, rank: int) -> tuple[str, Stack]:
    if (log := beats.attempt.logs.get(rank)) is None:
        return "missing", ()
    if log.status.ended:
        return "failed" if log.status.error else "ended", ()
    if beats.age_s(log.status) > SILENT_S:
        return "silent", ()
    stack = without_rankwise(log.status.stack)
    return state_of_live_rank(stack), stack
