"""The analysis of collective records, in the form that traces give."""

from collections.abc import Iterator

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.layout import purpose_of
from rankwise.analysis.long_run.arrivals import Arrivals, line_up
from rankwise.analysis.long_run.findings import late_ranks
from rankwise.analysis.long_run.stretches import LEAST_UNITS, find_spells, unit_starts
from rankwise.analysis.long_run.summary import RecordSummary
from rankwise.analysis.results import (
    SCHEMA,
    AnalysisData,
    Bandwidth,
    Collective,
    Collectives,
    CriticalPath,
    Group,
    GroupPurpose,
    Rank,
)
from rankwise.analysis.tables.limits import unlike_setups
from rankwise.analysis.tables.traffic import MOST_LISTED, bandwidth_row, by_size
from rankwise.core.arrays import groups as by_key
from rankwise.core.settings import communication_settings
from rankwise.core.text import count, numbered


def diagnose(summaries: list[RecordSummary], files: dict[int, tuple[str, ...]], warnings: list[str]) -> AnalysisData:
    world_size = max(max(each.header.world_size, each.header.rank + 1) for each in summaries)
    missing = sorted(set(range(world_size)) - {each.header.rank for each in summaries})
    groups, first = list(line_up(summaries)), summaries[0]
    findings = late_ranks(groups, bool(first.steps), {each.header.rank: each.header.host for each in summaries})
    doubt = None if findings else _doubt(summaries, groups, missing)
    verdict = findings[0].summary if findings else doubt or "No rank holds the job back."
    unmatched = sum(group.unmatched for group in groups)
    return AnalysisData(
        schema=SCHEMA,
        world_size=world_size,
        steps=first.steps,
        step_us=first.step_ns and round(first.step_ns) / 1000,
        step_kinds=(),
        verdict=verdict,
        conclusive=doubt is None,
        findings=tuple(findings),
        warnings=(*filter(None, [doubt]), *warnings, *_limits(summaries, groups, missing)),
        missing_ranks=tuple(missing),
        replay_error=0.0,
        profiler_overhead_us=None,
        critical_path=CriticalPath({}, {}, None, ()),
        collectives=Collectives(
            matched=sum(group.count for group in groups) - unmatched,
            unmatched=unmatched,
            groups=tuple(map(_group, groups)),
            bandwidth=tuple(sorted(_bandwidth(groups), key=lambda row: -row.transfer_us * row.count)),
            longest_waits=_longest_waits(groups, bool(first.steps)),
        ),
        ranks=tuple(_ranks(summaries, groups, files)),
        source="collectives",
    )


def _doubt(summaries: list[RecordSummary], groups: list[Arrivals], missing: list[int]) -> str | None:
    """Why finding no late rank does not rule one out."""
    profile = "Profile the job with rankwise record."
    if len(summaries) == 1:
        return f"Too little evidence to name a late rank: only rank {summaries[0].header.rank} has records."
    if not any(group.aligned and len(unit_starts(group)) >= LEAST_UNITS + 2 for group in groups):
        if any(each.peers for each in summaries):
            return f"Too little evidence to name a late rank: lateness in sends and recvs is not judged. {profile}"
        return f"Too little evidence to name a late rank: that takes {LEAST_UNITS + 2} steps that hold collectives."
    if missing:
        return f"No rank holds the job back among those compared. Nothing can be said of {numbered('rank', missing)}."
    if late := {group.ranks[spell.row] for group in groups for spell in find_spells(group, group.new_lateness)}:
        return f"The last to arrive is often {numbered('rank', late)}, after waiting elsewhere. {profile}"
    if any(each.peers for each in summaries):
        return f"No rank stands out in the collectives, but lateness in sends and recvs is not judged. {profile}"
    for group in groups:
        interval = np.median(group.calls.interval, 0)
        if group.own_lateness.max(0)[interval > 0][1:].sum() > 0.2 * interval[1:].sum() > 0:
            return f"No one rank holds the job back, but ranks take turns at being late. {profile}"
    return None


def _limits(summaries: list[RecordSummary], groups: list[Arrivals], missing: list[int]) -> Iterator[str]:
    if missing:
        yield f"No records for {numbered('rank', missing)}. A missing rank may be the late one."
    if failed := [each.header.rank for each in summaries if each.failed]:
        yield f"Collectives failed on {numbered('rank', failed)}. Run rankwise hang on the same folder."
    if dropping := [each for each in summaries if each.dropped]:
        lost = count(sum(each.dropped for each in dropping), "record")
        yield f"A full buffer or disk lost {lost} on {numbered('rank', (each.header.rank for each in dropping))}."
    if any(each.restarted for each in summaries):
        yield "The job started its recorder more than once. Only the last recording is analysed."
    kept, total = sum(group.arrival.shape[1] for group in groups), sum(each.count - each.unmatched for each in groups)
    if kept < 0.9 * total:
        yield f"To bound memory, the figures rest on {kept:,} collectives spread over the run."
    yield from unlike_setups(
        {each.header.rank: each.header.versions | communication_settings(each.header.settings) for each in summaries}
    )


def _group(group: Arrivals) -> Group:
    label = group.label if group.label not in ("", "default_pg") else None
    return Group(tuple(group.key[1]), group.key[0], purpose_of(label) or GroupPurpose.OTHER, group.count, label)


def _bandwidth(groups: list[Arrivals]) -> Iterator[Bandwidth]:
    for index, group in enumerate(groups):
        sizes, transfer, wait = group.calls.size_bytes.mean(0), group.transfer, group.wait.max(0)
        rough = len(group.ranks) < len(group.key[1]) or not group.aligned
        for kind, own in by_key(group.calls.kind[0].astype(np.int64)):
            for alike in by_size(own, sizes[own]):
                number = round(len(alike) * group.count / len(sizes))
                columns = (sizes[alike], wait[alike], transfer[alike])
                inexact = rough or not group.calls.exact_end[:, alike].all()
                yield bandwidth_row(KINDS[kind], index, len(group.key[1]), number, *columns, inexact)


def _longest_waits(groups: list[Arrivals], has_steps: bool) -> tuple[Collective, ...]:
    found = []
    for index, group in enumerate(groups):
        wait, transfer, calls = group.wait.max(0), group.transfer, group.calls
        for at in np.argsort(-wait, kind="stable")[: MOST_LISTED * group.aligned].tolist():
            last = group.ranks[group.arrival[:, at].argmax()]
            what = (str(KINDS[calls.kind[0, at]]), index, int(calls.step[0, at]) if has_steps else None)
            times = (round(wait[at]) / 1000, round(transfer[at]) / 1000)
            found.append((int(calls.start[0, at]), Collective(*what, int(calls.size_bytes[0, at]), *times, last, last)))
    longest = sorted(found, key=lambda each: -each[1].wait_us)[:MOST_LISTED]
    return tuple(collective for _, collective in sorted(longest, key=lambda each: each[0]))


def _ranks(summaries: list[RecordSummary], groups: list[Arrivals], files: dict[int, tuple[str, ...]]) -> Iterator[Rank]:
    totals = {each.header.rank: np.zeros(2) for each in summaries}
    for group in groups:
        scale, caused = group.count / group.arrival.shape[1] / 1000, group.own_lateness * (len(group.ranks) - 1)
        for rank, *times in zip(group.ranks, group.wait.sum(1), caused.sum(1), strict=True):
            totals[rank] += np.array(times) * scale
    for each in summaries:
        rank = each.header.rank
        wait_us, caused_us = totals[rank].round(3).tolist()
        yield Rank(
            rank,
            0.0,
            None,
            None,
            each.header.host,
            files[rank],
            False,
            None,
            wait_us,
            caused_us,
            None,
            None,
            (),
            (),
            (),
        )
