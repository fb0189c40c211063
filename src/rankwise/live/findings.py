"""A run's alerts as findings of `analyze`, and the losses that are worth a finding though they raised no alert."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

import numpy as np

from rankwise.analysis.findings.detectors.late_ranks import SAVE_IN_THE_BACKGROUND
from rankwise.analysis.results import Cause, Confidence, Finding, FindingKind, Onset, WholeRun
from rankwise.core.text import capitalised, numbered, percent, seconds
from rankwise.live.alerts import Found, advice_for, confidence_of, place_of
from rankwise.live.blame import NAMED, Blame
from rankwise.live.detection import SAVING, Detection, Tally
from rankwise.live.story import Story, singles_out

LEAST_SHARE = 0.05  # of the run, for a loss that raised no alert
_NOT_REPLAYED = "The gain is the time that the steps have lost, and has not been replayed."
_BY_ORDER = "The rank is named by where in the step its extra time falls, and no profile confirms it."
_SHARE_OUT = "Give every rank as much to evaluate, or run the evaluation outside the job."
_FIND_THE_STALL = (
    "See what the job's log and its hosts show at those steps. If it goes on, rankwise watch raises an alert."
)
_KINDS_OF_COMMON_STALLS = {
    Cause.DATA_LOADING: FindingKind.INPUT_BOUND,
    Cause.COMPILE: FindingKind.RECOMPILE,
    Cause.CHECKPOINT: FindingKind.CHECKPOINT_STALL,
}


def findings_of(story: Story, run: WholeRun, found: list[Found]) -> list[Finding]:
    """Whatever has cost most comes first. But a hang goes before that, and in a running job so does what is open."""
    ranked = []
    for item in found:
        is_open = item.alert.status == "open"
        urgency = 2 if is_open and item.alert.stacks else 1 if is_open and run.state == "running" else 0
        ranked.append((urgency, _of_alert(item, run, story.world_size)))
    if story.detection and story.step_us:
        ranked += [(0, finding) for finding in _without_alert(story, story.detection, run)]
    return [finding for _, finding in sorted(ranked, key=lambda pair: (-pair[0], -pair[1].overall_share))]


def _of_alert(found: Found, run: WholeRun, world_size: int) -> Finding:
    alert, started = found.alert, datetime.fromisoformat(run.started)

    def after_s(time: str) -> float:
        return round((datetime.fromisoformat(time) - started).total_seconds(), 3)

    began = Onset(
        step=alert.step,
        after_s=after_s(alert.time),
        time=alert.time,
        from_start=found.is_from_start,
        until_step=alert.end_step,
        until_s=after_s(alert.end_time) if alert.end_time else None,
    )
    overall_share = round(min(alert.lost_s / run.wall_s, 1), 6)
    if found.finding:
        return replace(
            found.finding, summary=alert.summary, began=found.finding.began or began, overall_share=overall_share
        )
    blames = singles_out(alert, world_size) or found.takes_turns
    caveats = [_NOT_REPLAYED] if alert.gain_us else []
    if blames and alert.gain_us and alert.confidence is not Confidence.HIGH:
        caveats.append(_BY_ORDER)
    finding = _finding(alert.kind, alert.ranks, alert.summary, alert.advice, alert.gain_us, alert.share)
    return replace(
        finding,
        cause=alert.cause,
        confidence=alert.confidence,
        upper_bound=not blames and alert.kind is not FindingKind.MEMORY_GROWTH,
        caveats=tuple(caveats),
        began=began,
        steps=found.steps,
        overall_share=overall_share,
    )


def _finding(
    kind: FindingKind, ranks: tuple[int, ...], summary: str, advice: str, gain_us: float, share: float
) -> Finding:
    return Finding(
        kind=kind,
        ranks=ranks,
        cause=None,
        gain_us=round(gain_us, 3),
        confidence=Confidence.MEDIUM,
        summary=summary,
        advice=advice,
        gain_share=round(share, 6),
        overall_share=round(share, 6),
        upper_bound=False,
        gain_after_others_us=None,
        evidence=(),
        differences=(),
        caveats=(_NOT_REPLAYED,),
    )


def _without_alert(story: Story, detection: Detection, run: WholeRun) -> Iterator[Finding]:
    everyone, steps = tuple(range(detection.world_size)), max(story.steps, 1)
    if (saving_s := story.booked_s()[SAVING]) >= LEAST_SHARE * run.wall_s:
        share = saving_s / run.wall_s
        summary = f"Saving checkpoints takes {percent(share)} of the run: {seconds(saving_s)} on every rank."
        finding = _finding(
            FindingKind.CHECKPOINT_STALL, everyone, summary, SAVE_IN_THE_BACKGROUND, saving_s / steps * 1e6, share
        )
        yield replace(finding, cause=Cause.CHECKPOINT, confidence=Confidence.HIGH, upper_bound=True)

    evaluation_s = detection.evaluation_s
    if (uneven_s := float(evaluation_s.max() - evaluation_s.mean())) >= LEAST_SHARE * run.wall_s:
        ranks = tuple(np.flatnonzero(evaluation_s - evaluation_s.mean() > uneven_s / 2).tolist())
        summary = (
            f"The job waits for {numbered('rank', ranks)} to evaluate or sample: that takes "
            f"{seconds(evaluation_s.max())} there, against {seconds(evaluation_s.min())} on the quickest rank. "
            f"Sharing it evenly would save {percent(uneven_s / run.wall_s)} of the run."
        )
        finding = _finding(
            FindingKind.STRAGGLER, ranks, summary, _SHARE_OUT, uneven_s / steps * 1e6, uneven_s / run.wall_s
        )
        yield replace(finding, cause=Cause.COMPUTE)

    in_series = {
        Blame(ranks, series.first.blame.column) for series in detection.stalls.series for ranks in series.culprits
    }
    for blame, tally in detection.tallies.items():
        if tally.lost_s >= LEAST_SHARE * run.wall_s and blame not in in_series and not _is_a_hang(tally, run):
            yield _stalls(blame, tally, everyone, steps, run.wall_s)


def _is_a_hang(tally: Tally, run: WholeRun) -> bool:
    hangs = {alert.step for alert in run.alerts if alert.kind is FindingKind.NO_PROGRESS}
    return sum(stall.lost_s for stall in tally.stalls if stall.step in hangs) > tally.lost_s / 2


def _stalls(blame: Blame, tally: Tally, everyone: tuple[int, ...], steps: int, wall_s: float) -> Finding:
    place, cause = place_of(blame)
    share = tally.lost_s / wall_s
    longest_s = max(stall.lost_s for stall in tally.stalls)
    struck = [stall.step for stall in tally.stalls if stall.lost_s >= longest_s / 10]
    times = f"{'in' if tally.count == len(tally.stalls) else 'often, as in'} {numbered('step', struck)}"
    who = f"{capitalised(numbered('rank', blame.ranks))} stalled the job" if blame.ranks else "The job stalled"
    summary = f"{who} {times}: {seconds(tally.lost_s)} in {place}, which is {percent(share)} of the run."
    kind = (
        FindingKind.STRAGGLER if blame.ranks else _KINDS_OF_COMMON_STALLS.get(cause or Cause.HOST, FindingKind.SLOWDOWN)
    )
    advice = advice_for(blame, otherwise=_FIND_THE_STALL)
    return replace(
        _finding(kind, blame.ranks or everyone, summary, advice, tally.lost_s / steps * 1e6, share),
        cause=cause,
        confidence=confidence_of(blame),
        upper_bound=not blame.ranks,
        caveats=(_NOT_REPLAYED, _BY_ORDER) if blame.ranks and blame.column not in NAMED else (_NOT_REPLAYED,),
        steps=tuple(struck),
    )
