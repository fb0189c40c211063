"""A run as it stands. The watcher saves this, and the live view, the metrics and `analyze` all start from it."""

import time
from collections.abc import Iterator, Sized
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import msgspec
import numpy as np

from rankwise.analysis.results import ALL_CLEAR, Alert, Finding, WholeRun
from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.core.text import count, duration, numbered, percent
from rankwise.live.alerts import Found
from rankwise.live.chart import ChartData
from rankwise.live.findings import LEAST_SHARE, findings_of
from rankwise.live.follower import Follower
from rankwise.live.steps import END_LAG, by_phase_name
from rankwise.live.story import OTHER_STALLS, Story
from rankwise.records.run_folder import ALERTS, SNAPSHOT

_VERSION = 1
_LEAST_STEPS = 20  # for an all-clear
_MOST_BYTES = 256 << 20
_REQUEST = "While the job runs, rankwise request takes one."


@dataclass(frozen=True)
class Recent:
    """The last few steps that were not profiled. Lists are by rank, and times are means."""

    step: int | None  # the latest
    steps: int
    median_us: float
    longest_us: float
    usual_us: float  # before any slowdown that is open
    phases_us: dict[str, list[int]]
    lateness_us: list[int]
    records: list[int]  # how many steps each rank has recorded in this attempt
    heartbeat_age_s: list[float | None]  # None for a rank that has ended, or has no records
    activity: str  # what the watcher is doing


@dataclass(frozen=True)
class Snapshot:
    version: int
    saved_s: float
    is_final: bool
    world_size: int
    hosts: dict[int, str]
    steps: int
    step_us: float | None
    verdict: str
    conclusive: bool
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    lateness_us: list[float]  # by rank, in all
    run: WholeRun
    recent: Recent
    chart: ChartData

    def __post_init__(self) -> None:
        """So that a damaged file is refused as it is read."""
        recent, chart = self.recent, self.chart
        by_rank: tuple[Sized, ...] = (
            recent.lateness_us,
            recent.records,
            recent.heartbeat_age_s,
            *recent.phases_us.values(),
        )
        by_bin: tuple[Sized, ...] = (chart.start_s, chart.end_s, chart.mean_us, chart.longest_us, *chart.late_us)
        if {len(values) for values in by_rank} != {self.world_size} or {*map(len, by_bin)} != {len(chart.step)}:
            raise ValueError("its lists differ in length")
        _check_times(self.run.started, *(profile.time for profile in self.run.profiles))
        for alert in self.run.alerts:
            _check_times(alert.time, alert.end_time)


def _check_times(*times: str | None) -> None:
    if not all(text is None or datetime.fromisoformat(text).tzinfo for text in times):
        raise ValueError("a time has no zone")


def take_snapshot(follower: Follower, found: list[Found], activity: str = "") -> Snapshot:
    story = follower.story
    run = story.whole_run([item.alert for item in found], follower.state)
    findings = findings_of(story, run, found)
    doubt = _doubt(story, run, findings)
    warnings = [*follower.warnings(), *_notes(story, run, findings)]
    verdict = findings[0].summary if findings else doubt or ALL_CLEAR
    if run.state == "failed" and not findings and "KeyboardInterrupt" not in (error := follower.first_error()):
        verdict = f"The job failed after {count(story.steps, 'step')}. {error} Until then: {verdict}"
    return Snapshot(
        version=_VERSION,
        saved_s=time.time(),
        is_final=follower.is_finished,
        world_size=story.world_size,
        hosts=story.hosts,
        steps=story.steps,
        step_us=story.step_us,
        verdict=verdict,
        conclusive=doubt is None or any(not finding.upper_bound for finding in findings),
        findings=(*findings, *_costs(story, run, findings)),
        warnings=tuple([doubt, *warnings] if doubt and all(item.upper_bound for item in findings) else warnings),
        lateness_us=(story.lateness_s * 1e6).round().tolist(),
        run=run,
        recent=_recent(follower, activity),
        chart=story.chart.data(),
    )


def _doubt(story: Story, run: WholeRun, findings: list[Finding]) -> str | None:
    """Why finding no late rank does not rule one out."""
    if story.steps < _LEAST_STEPS:
        return f"Too little evidence to name a late rank: the job has taken {count(story.steps, 'step')}."
    if missing := sorted(set(range(story.world_size)) - set(story.hosts)):
        return f"No rank holds the job back among those compared. Nothing can be said of {numbered('rank', missing)}."
    stalled = next((item.share for item in run.lost if item.cause == OTHER_STALLS), 0)
    if stalled >= 2 * LEAST_SHARE and not findings:
        return f"No one rank holds the job back, but stalls with no pattern take {percent(stalled)} of the run."
    if story.world_size == 1:
        return None
    diagnoses = [story.diagnoses[profile.name] for profile in run.profiles]
    step_s = (story.step_us or 0) / 1e6
    late_s = story.lateness_s / max(story.detection.count if story.detection else 0, 1)
    is_pipeline = any(diagnosis.is_pipeline for diagnosis in diagnoses)
    if len(late_s) and late_s.max() - np.median(late_s) >= 2 * LEAST_SHARE * step_s and not is_pipeline:
        return (
            f"Rank {late_s.argmax()} reaches its passes {duration(late_s.max() * 1e6)} a step after the median rank, "
            f"but no profile shows that the job waits for it. {_REQUEST}"
        )
    if not any(diagnosis.conclusive for diagnosis in diagnoses):
        return f"Too little evidence to rule out a rank that was slow from the start: that takes a profile. {_REQUEST}"
    return None


def _notes(story: Story, run: WholeRun, findings: list[Finding]) -> Iterator[str]:
    if run.state == "silent" and story.steps:
        yield "The records stop with no ending, as they do when a job is killed."
    blamed = {finding.ranks for finding in findings}
    for profile in run.profiles[-1:]:
        for finding in story.diagnoses[profile.name].findings[:1]:
            if not finding.upper_bound and finding.ranks not in blamed and finding.gain_share >= LEAST_SHARE:
                yield (
                    f"The profile from step {profile.first_step:,} names {numbered('rank', finding.ranks)}, for "
                    f"{percent(finding.gain_share)} of its steps. That is too little, or too brief, for an alert."
                )


def _costs(story: Story, run: WholeRun, findings: list[Finding]) -> Iterator[Finding]:
    """What the latest profile found to cost all ranks alike. One of a fault that has ended does not count."""
    kinds = {finding.kind for finding in findings}
    of_past_faults = {alert.profile for alert in run.alerts if alert.status == "closed"}
    for profile in [profile for profile in run.profiles if profile.name not in of_past_faults][-1:]:
        for finding in story.diagnoses[profile.name].findings:
            if finding.upper_bound and finding.kind not in kinds:
                yield replace(finding, summary=f"In the profile from step {profile.first_step:,}: {finding.summary}")


def _recent(follower: Follower, activity: str) -> Recent:
    story, beats = follower.story, follower.heartbeats
    detection, steps = story.detection, story.recent
    lengths_us = np.array([step.length_s for step in steps] or [0.0]) * 1e6
    phases_s, lateness_s = np.zeros((story.world_size, END_LAG)), np.zeros(story.world_size)
    if steps and len(steps[-1].lateness_s) == story.world_size:
        phases_s = np.nan_to_num(sum(step.phases[:, :END_LAG] for step in steps) / len(steps))
        lateness_s = np.mean([step.lateness_s for step in steps], 0)
    usual_s = 0.0
    if detection and detection.levels:
        slowdowns = detection.slowdowns.open
        usual_s = slowdowns[0].base_s if slowdowns else detection.levels.level.mean_s
    logs = [beats.attempt.logs.get(rank) if beats else None for rank in range(story.world_size)]
    return Recent(
        step=detection.last.number if detection and detection.last else None,
        steps=len(steps),
        median_us=round(float(np.median(lengths_us)), 1),
        longest_us=round(float(lengths_us.max()), 1),
        usual_us=round(usual_s * 1e6, 1),
        phases_us={
            name: (time_s * 1e6).astype(np.int64).tolist()
            for name, time_s in by_phase_name(phases_s).items()
            if time_s.any()
        },
        lateness_us=(lateness_s * 1e6).astype(np.int64).tolist(),
        records=[log.status.records if log else 0 for log in logs],
        heartbeat_age_s=[
            round(beats.age_s(log.status), 1) if beats and log and not log.status.ended else None for log in logs
        ],
        activity=activity,
    )


def save_snapshot(folder: Path, snapshot: Snapshot) -> None:
    with atomic(folder / SNAPSHOT) as file:
        file.write(msgspec.json.encode(snapshot))


def read_snapshot(folder: Path) -> Snapshot | None:
    """None if there is none that can be used. It can be made again from the records."""
    try:
        with (folder / SNAPSHOT).open("rb") as file:
            snapshot = msgspec.json.decode(file.read(_MOST_BYTES), type=Snapshot)
    except (OSError, ValueError, RecursionError):
        return None
    if snapshot.version > _VERSION:
        raise RankwiseError(f"{folder / SNAPSHOT} was written by a later rankwise. Upgrade rankwise to read it.")
    return snapshot


def alert_line(alert: Alert) -> bytes:
    return msgspec.json.encode(alert) + b"\n"


def save_alerts(folder: Path, alerts: list[Alert]) -> None:
    with atomic(folder / ALERTS) as file:
        file.write(b"".join(map(alert_line, alerts)))


def read_alerts(folder: Path) -> list[Alert]:
    """Lines that are not alerts are passed over."""
    alerts = []
    try:
        with (folder / ALERTS).open("rb") as file:
            lines = file.read(_MOST_BYTES).splitlines()
    except OSError:
        return []
    for line in lines:
        try:
            alert = msgspec.json.decode(line, type=Alert)
            _check_times(alert.time, alert.end_time)
            alerts.append(alert)
        except (ValueError, RecursionError):
            continue
    return alerts
