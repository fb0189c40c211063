"""Puts what the detectors and the profiles found into words, as alerts."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from rankwise.analysis.findings.detectors.late_ranks import ADVICE_BY_CAUSE, LOOK_AT_THE_HOST
from rankwise.analysis.findings.detectors.stalls import LOAD_AHEAD, LOADER_RESTARTS
from rankwise.analysis.results import Alert, Cause, Confidence, Finding, FindingKind
from rankwise.core.text import capitalised, count, duration, numbered, percent, seconds, short_name, size
from rankwise.live.blame import NAMED, Blame
from rankwise.live.detection import Detection, Window
from rankwise.live.diagnoses import Diagnosis, explaining, has_lasted, identity, largest_rise
from rankwise.live.memory import PLACES, Growth
from rankwise.live.slowdowns import LEFT_WHEN_ENDED, Slowdown
from rankwise.live.stalls import Series
from rankwise.live.steps import IN_COLLECTIVES, OUTSIDE_COLLECTIVES, PHASE_NAMES
from rankwise.records.step_log import Phase

# By column: where the time went, and the cause that this shows. A pass may be slow for many reasons.
_PLACES: dict[int, tuple[str, Cause | None]] = {
    Phase.BEFORE_FORWARD: ("the job's own code before the forward pass", Cause.HOST),
    Phase.LOADER: ("the data loader", Cause.DATA_LOADING),
    Phase.FORWARD: ("the forward pass", Cause.COMPUTE),
    Phase.BEFORE_BACKWARD: ("the job's own code before the backward pass", Cause.HOST),
    Phase.BACKWARD: ("the backward pass", None),
    Phase.BEFORE_OPTIMIZER: ("the job's own code before the optimiser", None),
    Phase.OPTIMIZER: ("the optimiser", Cause.COMPUTE),
    Phase.GC: ("garbage collection", Cause.GC),
    Phase.COMPILE: ("compiling", Cause.COMPILE),
    Phase.SAVE: ("saving a checkpoint", Cause.CHECKPOINT),
    Phase.EVALUATION: ("evaluation", Cause.COMPUTE),
    OUTSIDE_COLLECTIVES: ("work between collectives", None),
    IN_COLLECTIVES: ("collectives", None),
}
_KIND_CAUSES = {cause.value: cause for cause in Cause}
_KIND_NAMES = {"host": "time outside operators", "gc": "garbage collection", "unknown": "unrecorded work"}
_MOST_OF_IT = 0.5
_FORWARD_SHARE_OF_COMPUTE = 0.2  # if the forward pass has this much of a slowdown, the backward pass computes the rest

_BACK_THEN = "A profile of that time says:"
_PROFILE_IT = "Profile the job while it lasts: run rankwise request on its folder, with --stacks to name the code."
_WHAT_CHANGED = (
    "Find what changed at that step, such as the batch's size or length, a schedule, or another job on the same hosts "
    "or network. rankwise diff compares a profile from before it with one from after it."
)
_RECURS = (
    "Look for what the job or its hosts do that often, such as logging or a timed task. To name the code, profile such "
    "a step with rankwise request --stacks and enough --steps."
)
_COLLECT_RARELY = "Keep fewer Python objects alive, or call gc.freeze() after the job's set-up."
_LEAK = (
    "Look for something that keeps every step's tensors, such as a list of losses that were not detached. "
    "rankwise request --memory records the allocations, and rankwise memory then names the line."
)


class Found(NamedTuple):
    alert: Alert
    finding: Finding | None = None  # of the profile that explains it
    steps: tuple[int, ...] = ()  # that it strikes, if not all
    is_from_start: bool = False
    wants_profile: bool = False
    takes_turns: bool = False  # its ranks are at fault, even if they are all


def iso_time(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, UTC).isoformat(timespec="milliseconds")


def place_of(blame: Blame) -> tuple[str, Cause | None]:
    place, cause = _PLACES[blame.column]
    if blame.ranks and blame.column == Phase.BEFORE_OPTIMIZER:  # on all ranks, it may be a collective
        return place, Cause.HOST
    return place, cause


def alerts_of(detection: Detection, diagnoses: dict[str, Diagnosis]) -> Iterator[Found]:
    profiles = [(window, diagnoses[window.name]) for window in detection.windows if window.name in diagnoses]
    yield from _from_the_start(detection, profiles)
    for slowdown in detection.slowdowns.all:
        yield _slowdown(detection, slowdown, profiles)
    for series in detection.stalls.series:
        yield Found(_series(detection, series), steps=tuple(series.steps), takes_turns=series.takes_turns)
    for growth in detection.memory.growths:
        yield Found(_growth(detection, growth))


def closed(alert: Alert, end: tuple[int, float] | None) -> Alert:
    return alert if end is None else replace(alert, status="closed", end_step=end[0], end_time=iso_time(end[1]))


def _id(detection: Detection, family: str, step: int) -> str:
    return f"{family}-{detection.attempt}-{step}"


def _from_the_start(detection: Detection, profiles: list[tuple[Window, Diagnosis]]) -> Iterator[Found]:
    assert detection.first and detection.last
    known: set[tuple[object, ...]] = set()
    for window, diagnosis in profiles:
        if not window.after or any(slowdown.holds(window.last, window.first) for slowdown in detection.slowdowns.all):
            continue
        for finding in diagnosis.findings:
            if identity(finding) in known or not has_lasted(finding, diagnosis, window.after):
                continue
            gain_s, step_s = finding.gain_us / 1e6, window.after.step_s
            ends = (
                (change.step, change.start_s)
                for change in detection.slowdowns.recoveries
                if change.step > window.first and change.after_s < step_s - (1 - LEFT_WHEN_ENDED) * gain_s
            )
            end = next(ends, None)
            if end and end[0] <= detection.warm_from:
                continue
            first = detection.first
            summary = f"{finding.summary} The job has been like this from the start."
            if end:
                until = f"from the start until step {end[0]:,}"
                summary = f"{_held_back(finding, detection)} {until}. {_BACK_THEN} {finding.summary}"
            alert = Alert(
                id=_id(detection, f"start{len(known)}", window.first),
                kind=finding.kind,
                ranks=finding.ranks,
                cause=finding.cause,
                step=0,
                time=iso_time(first.start_s),
                gain_us=finding.gain_us,
                summary=summary,
                advice=finding.advice,
                confidence=finding.confidence,
                detected_step=window.last,
                attempt=detection.attempt,
                share=round(min(gain_s / step_s, 1), 6),
                lost_s=round(gain_s * ((end[0] if end else detection.last.number + 1) - first.number), 3),
                profile=window.name,
            )
            known.add(identity(finding))
            yield Found(closed(alert, end), finding, is_from_start=True)


def _slowdown(detection: Detection, slowdown: Slowdown, profiles: list[tuple[Window, Diagnosis]]) -> Found:
    change, blame, increase_s = slowdown.change, slowdown.blame, slowdown.increase_s
    # A profile from before the last rise of a drift holds less of it, and one from before its detection very little.
    since = change.detected_step if change.is_gradual else change.step
    during = [
        (window, found)
        for window, found in profiles
        if window.first >= since and slowdown.holds(window.first, window.last)
    ]
    earlier = next((found for window, found in reversed(profiles) if window.last < change.step), None)
    window, diagnosis = during[0] if during else (None, None)
    finding = None
    if window and diagnosis and _is_largest_new(slowdown, detection, window, profiles):
        finding = explaining(diagnosis, earlier, change.after_s - change.before_s)
    elif diagnosis:
        earlier = None  # what has changed since is another slowdown's
    if diagnosis and not finding and diagnosis.is_pipeline and blame.column not in NAMED:
        blame = blame._replace(ranks=())

    place, cause = place_of(blame)
    grown_s = np.nanmean(slowdown.grown[list(blame.ranks) or slice(None)], 0)
    if blame.column == Phase.BACKWARD and grown_s[Phase.FORWARD] >= _FORWARD_SHARE_OF_COMPUTE * increase_s:
        place, cause = "the forward and backward passes", Cause.COMPUTE
    paces = _paces(slowdown)
    alert = Alert(
        id=_id(detection, "slowdown", change.step),
        kind=FindingKind.SLOWDOWN,
        ranks=tuple(range(detection.world_size)),
        cause=cause,
        step=change.step,
        time=iso_time(change.start_s),
        gain_us=round(increase_s * 1e6, 3),
        summary="",
        advice=_WHAT_CHANGED,
        confidence=Confidence.HIGH if diagnosis or blame.column in NAMED else Confidence.MEDIUM,
        detected_step=change.detected_step,
        attempt=detection.attempt,
        phase=PHASE_NAMES[blame.column],
        share=round(increase_s / (slowdown.base_s + increase_s), 6),
        lost_s=round(slowdown.lost_s, 3),
        profile=window.name if window else None,
    )
    if finding:
        summary = f"{finding.summary} {capitalised(_span(slowdown))}, {paces}."
        if slowdown.end:
            summary = f"{_held_back(finding, detection)} {_span(slowdown)}: {paces}. {_BACK_THEN} {finding.summary}"
        confidence = finding.confidence
        if blame.ranks and diagnosis and not diagnosis.is_pipeline and set(blame.ranks).isdisjoint(finding.ranks):
            summary += f" When it began, the step records pointed to {numbered('rank', blame.ranks)}, so it may move."
            confidence = Confidence.MEDIUM if confidence is Confidence.HIGH else confidence
        alert = replace(
            alert,
            kind=finding.kind,
            ranks=finding.ranks,
            cause=finding.cause,
            gain_us=finding.gain_us,
            summary=summary,
            advice=finding.advice,
            confidence=confidence,
        )
    elif blame.ranks:
        holds = "held" if slowdown.end else "holds" if len(blame.ranks) == 1 else "hold"
        alert = replace(
            alert,
            kind=FindingKind.STRAGGLER,
            ranks=blame.ranks,
            summary=(
                f"{capitalised(numbered('rank', blame.ranks))} {holds} the job back {_span(slowdown)}: {paces}. "
                f"The extra time is in {place}."
            ),
            advice=advice_for(blame, otherwise=_PROFILE_IT),
            confidence=confidence_of(blame, contradicted=diagnosis is not None),
        )
    else:
        verb = "was" if slowdown.end else "is"
        whose = ", on every rank" if detection.world_size > 1 else ""
        # Under FSDP or tensor parallelism, ranks wait in the forward pass too.
        may_wait = (cause is None and blame.column != OUTSIDE_COLLECTIVES) or blame.column == Phase.FORWARD
        if is_open_question := bool(whose) and may_wait and not diagnosis:
            whose = ". Ranks may also wait for each other there, so it takes a profile to tell whether one is late"
        otherwise = f"{_WHAT_CHANGED} {_PROFILE_IT}" if is_open_question else _WHAT_CHANGED
        since_profile, profiled_cause = _since_profile(earlier, diagnosis, increase_s)
        alert = replace(
            alert,
            cause=cause if blame.column in NAMED else profiled_cause or cause,
            summary=(
                f"The job {verb} slower {_span(slowdown)}: {paces}. Most of the extra time is in {place}"
                f"{whose}.{since_profile}"
            ),
            advice=LOAD_AHEAD if cause is Cause.DATA_LOADING else advice_for(blame, otherwise),
        )
    return Found(closed(alert, slowdown.end), finding, wants_profile=diagnosis is None and slowdown.end is None)


def _is_largest_new(
    slowdown: Slowdown, detection: Detection, window: Window, profiles: list[tuple[Window, Diagnosis]]
) -> bool:
    """Of those that began since the profile before this one, and have the same ranks or none."""
    since = max((earlier.first for earlier, _ in profiles if earlier.last < window.first), default=-1)
    return not any(
        other.increase_s > slowdown.increase_s and other.change.step > since and other.holds(window.first, window.last)
        for other in detection.slowdowns.all
        if not (other.blame.ranks and slowdown.blame.ranks) or other.blame.ranks == slowdown.blame.ranks
    )


def _held_back(finding: Finding, detection: Detection) -> str:
    if finding.upper_bound or len(finding.ranks) == detection.world_size:
        return "The job was slower"
    return f"{capitalised(numbered('rank', finding.ranks))} held the job back"


def _span(slowdown: Slowdown) -> str:
    first = f"from {'about ' if slowdown.change.is_gradual else ''}step {slowdown.change.step:,}"
    return f"{first} until step {slowdown.end[0]:,}" if slowdown.end else f"{first} on"


def _paces(slowdown: Slowdown) -> str:
    before_s, increase_s = slowdown.base_s, slowdown.increase_s
    before, after = duration(before_s * 1e6), duration((before_s + increase_s) * 1e6)
    more = percent(increase_s / before_s)
    if slowdown.is_gradual:
        return f"a step {'grew' if slowdown.end else 'has grown'} bit by bit from {before} to {after} ({more} longer)"
    return f"a step {'took' if slowdown.end else 'takes'} {after}, up from {before} ({more} longer)"


def _since_profile(before: Diagnosis | None, after: Diagnosis | None, increase_s: float) -> tuple[str, Cause | None]:
    """What two profiles show to have changed, if that is most of the slowdown."""
    kind = before and after and largest_rise(before.kinds_us, after.kinds_us)
    if not (before and after and kind) or kind[1] < _MOST_OF_IT * increase_s * 1e6:
        return "", None
    name = _KIND_NAMES.get(kind[0], kind[0].replace("_", " "))
    text = f" Against the earlier profile, {name} takes {duration(kind[1])} more"
    work = largest_rise(before.work_us, after.work_us)
    if kind[0] == Cause.COMPUTE and work and work[1] >= _FORWARD_SHARE_OF_COMPUTE * kind[1]:
        text += f", of which {short_name(work[0])} has {duration(min(work[1], kind[1]))}"
    return f"{text}.", _KIND_CAUSES.get(kind[0])


def advice_for(blame: Blame, otherwise: str) -> str:
    cause = place_of(blame)[1]
    if not blame.ranks and cause in (Cause.DATA_LOADING, Cause.GC):
        return LOADER_RESTARTS if cause is Cause.DATA_LOADING else _COLLECT_RARELY
    if cause is Cause.HOST and blame.ranks:
        return f"{LOOK_AT_THE_HOST} {otherwise}"
    return ADVICE_BY_CAUSE.get(cause, otherwise) if cause else otherwise


def confidence_of(blame: Blame, contradicted: bool = False) -> Confidence:
    """A rank that is named only by the order of its phases could be one that waits in an unusual place."""
    if blame.column in NAMED:
        return Confidence.MEDIUM if contradicted else Confidence.HIGH
    return Confidence.LOW if contradicted else Confidence.MEDIUM


def _series(detection: Detection, series: Series) -> Alert:
    blame = Blame(series.ranks or (), series.first.blame.column)
    place, cause = place_of(blame)
    share = min(series.size_s / series.period_s, 1)
    ranks = blame.ranks or tuple(range(detection.world_size))
    if series.takes_turns:
        ranks = tuple(sorted({rank for culprits in series.culprits for rank in culprits}))
        who = f"{capitalised(numbered('rank', ranks))} take turns to stall the job"
    elif blame.ranks:
        who = f"{capitalised(numbered('rank', ranks))} {'stalls' if len(ranks) == 1 else 'stall'} the job"
    else:
        who = "The job stalls"
    every = f"{'every' if series.is_even else 'about every'} {count(round(series.period_steps), 'step')}"
    span = f"from step {series.first.step:,} {'on' if series.is_open else f'until step {series.last.step:,}'}"
    alert = Alert(
        id=_id(detection, "stall", series.first.step),
        kind=FindingKind.PERIODIC_STALL,
        ranks=ranks,
        cause=cause,
        step=series.first.step,
        time=iso_time(series.first.start_s),
        gain_us=round(series.size_s / series.period_steps * 1e6, 3),
        summary=(
            f"{who} {every} ({seconds(series.period_s)}): {seconds(series.size_s)} in {place}, which is "
            f"{percent(share)} of the run {span}."
        ),
        advice=advice_for(blame, otherwise=_RECURS),
        confidence=confidence_of(blame),
        detected_step=series.detected_step,
        attempt=detection.attempt,
        phase=PHASE_NAMES[blame.column],
        share=round(share, 6),
        lost_s=round(series.lost_s, 3),
        period_steps=round(series.period_steps, 1),
        period_s=round(series.period_s, 3),
    )
    return closed(alert, None if series.is_open else (series.last.step, series.last.start_s + series.last.lost_s))


def _growth(detection: Detection, growth: Growth) -> Alert:
    ranks = tuple(np.flatnonzero(growth.rows).tolist())
    who = "every rank" if len(ranks) == detection.world_size > 1 else numbered("rank", ranks)
    grows = f"grew until about step {growth.end[0]:,}" if growth.end else "keeps growing"
    alert = Alert(
        id=_id(detection, f"{PLACES[growth.place]}-memory", growth.step),
        kind=FindingKind.MEMORY_GROWTH,
        ranks=ranks,
        cause=None,
        step=growth.step,
        time=iso_time(growth.start_s),
        gain_us=0.0,
        summary=(
            f"The {PLACES[growth.place]} memory of {who} {grows}: by {size(growth.bytes_per_step)} a step, or "
            f"{size(growth.bytes_per_s * 3600)} an hour. It has gone from {size(growth.from_bytes)} at step "
            f"{growth.step:,} to {size(growth.to_bytes)}."
        ),
        advice=_LEAK,
        confidence=Confidence.MEDIUM,
        detected_step=growth.detected_step,
        attempt=detection.attempt,
    )
    return closed(alert, growth.end)
