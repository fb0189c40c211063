"""Tells a run's story from its collective records, with the detectors that step records go through.

These records have two phases: in a collective, and outside any. In return they show when each rank arrives, which names
a late rank more surely than phases can, and even one that was late from the start.
"""

from datetime import datetime
from functools import reduce
from typing import NamedTuple

import numpy as np

from rankwise.analysis.results import Alert, Finding, FindingKind, WholeRun
from rankwise.core.arrays import median_along
from rankwise.live.alerts import Found, closed
from rankwise.live.chart import ChartData
from rankwise.live.collectives.arrivals import Arrivals
from rankwise.live.collectives.findings import late_ranks
from rankwise.live.collectives.summary import RecordSummary
from rankwise.live.findings import findings_of
from rankwise.live.steps import COLUMNS, IN_COLLECTIVES, OUTSIDE_COLLECTIVES, Steps
from rankwise.live.story import Story, singles_out

_MOST_AT_ONCE = 100_000  # steps times ranks
_LEAST_STEPS = 3
_MOST_OF_IT = 0.5


class LongView(NamedTuple):
    findings: list[Finding]
    run: WholeRun | None = None  # this and the chart need steps
    chart: ChartData | None = None


def long_view(summaries: list[RecordSummary], groups: list[Arrivals], world_size: int) -> LongView:
    hosts = {summary.header.rank: summary.header.host for summary in summaries}
    late = late_ranks(groups, has_steps=bool(summaries[0].steps), hosts=hosts)
    story = _story(summaries, Story(world_size, hosts))
    if story is None:
        return LongView(late)
    found = _merged(story, late)
    run = story.whole_run(
        [item.alert for item in found], "failed" if any(item.failed for item in summaries) else "ended"
    )
    blamed = {rank for finding in late for rank in finding.ranks}
    findings = [
        finding
        for finding in findings_of(story, run, found)
        if finding.began or finding.upper_bound or not blamed.issuperset(finding.ranks)
    ]
    return LongView(findings, run, story.chart.data())


def _story(summaries: list[RecordSummary], story: Story) -> Story | None:
    """None if the records mark too few steps."""
    times = {summary.header.rank: summary.step_times for summary in summaries if summary.steps}
    # The last step holds whatever followed the training.
    numbers = reduce(np.intersect1d, (rank.number for rank in times.values()))[:-1] if times else np.zeros(0, np.int64)
    numbers = numbers[1:][np.diff(numbers) == 1]  # a step's length needs the end of the one before
    if len(numbers) < _LEAST_STEPS:
        return None
    profiled = {step for rank in times.values() for step in rank.profiled}
    has_sends = any(summary.peers for summary in summaries)
    for block in np.array_split(numbers, min(len(numbers) * story.world_size // _MOST_AT_ONCE + 1, len(numbers))):
        phases = np.full((len(block), story.world_size, COLUMNS), np.nan, np.float32)
        end_s = np.full(phases.shape[:2], np.nan)
        for rank, own in times.items():
            at = np.searchsorted(own.number, block)
            length_s = (own.end_ns[at] - own.end_ns[at - 1]) / 1e9
            outside_s = np.clip((own.outside_ns[at] - own.outside_ns[at - 1]) / 1e9, 0, length_s)
            phases[:, rank], end_s[:, rank] = 0, own.end_ns[at] / 1e9
            phases[:, rank, OUTSIDE_COLLECTIVES], phases[:, rank, IN_COLLECTIVES] = outside_s, length_s - outside_s
        unmarked = np.zeros(len(block), bool)
        is_profiled = np.array([number in profiled for number in block.tolist()])
        story.in_order = not has_sends
        story.add(Steps(0, block, median_along(end_s, 1), phases, is_profiled, unmarked, unmarked))
    story.finish()
    return story


def _merged(story: Story, late: list[Finding]) -> list[Found]:
    """Where both see a fault, the arrivals say more of a slowdown, and the steps say more of a stall that recurs."""
    from_steps = story.found()
    kept = []
    for finding in late:
        series = [
            item.alert
            for item in from_steps
            if item.alert.kind is FindingKind.PERIODIC_STALL and set(finding.ranks) <= set(item.alert.ranks)
        ]
        if sum(alert.gain_us for alert in series if _overlap(alert, finding)) < _MOST_OF_IT * finding.gain_us:
            kept.append(finding)
    found = [item for item in from_steps if not any(_explains(finding, item.alert, story) for finding in kept)]
    return sorted([*found, *(_as_found(finding, story) for finding in kept)], key=lambda item: item.alert.step)


def _overlap(alert: Alert, finding: Finding) -> bool:
    assert finding.began
    first, last = finding.began.step or 0, finding.began.until_step
    return (last is None or alert.step <= last) and (alert.end_step is None or first <= alert.end_step)


def _explains(finding: Finding, alert: Alert, story: Story) -> bool:
    assert finding.began
    if alert.kind is FindingKind.PERIODIC_STALL or not _overlap(alert, finding):
        return False
    if singles_out(alert, story.world_size) and set(alert.ranks) & set(finding.ranks):
        return True
    return not finding.began.from_start and finding.gain_us >= _MOST_OF_IT * alert.gain_us


def _as_found(finding: Finding, story: Story) -> Found:
    began, detection = finding.began, story.detection
    assert began and detection and detection.last
    first, last = began.step or 0, began.until_step or detection.last.number
    alert = Alert(
        id=f"late{finding.ranks[0]}-0-{first}",
        kind=finding.kind,
        ranks=finding.ranks,
        cause=None,
        step=first,
        time=began.time,
        gain_us=finding.gain_us,
        summary=finding.summary,
        advice=finding.advice,
        confidence=finding.confidence,
        detected_step=first,
        share=finding.gain_share,
        lost_s=round(finding.gain_us * max(last - first + 1, 1) / 1e6, 3),
    )
    end = None
    if began.until_s is not None:
        end = (last, datetime.fromisoformat(began.time).timestamp() + began.until_s - began.after_s)
    return Found(story.with_hosts(closed(alert, end)), finding, is_from_start=began.from_start)
