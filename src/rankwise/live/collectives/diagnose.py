"""The analysis of collective records, in the form that traces give."""

from collections.abc import Iterator

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.layout import purpose_of
from rankwise.analysis.results import (
    ALL_CLEAR,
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
from rankwise.analysis.tables.limits import absent_parts, unlike_setups
from rankwise.analysis.tables.traffic import MOST_LISTED, bandwidth_row, by_size
from rankwise.core.arrays import groups as by_key
from rankwise.core.settings import communication_settings
from rankwise.core.text import count, numbered
from rankwise.live.chart import ChartData
from rankwise.live.collectives.arrivals import Arrivals, line_up
from rankwise.live.collectives.findings import late_on_average
from rankwise.live.collectives.long_view import long_view
from rankwise.live.collectives.stretches import EDGE_UNITS, LEAST_UNITS, find_stretches, unit_starts
from rankwise.live.collectives.summary import RecordSummary

# Finding no late rank counts as evidence only from this many steps.
_LEAST_STEPS = LEAST_UNITS + EDGE_UNITS
# Ranks take turns at being late if the latest at each collective adds up to more than this share of the time.
_TAKING_TURNS_SHARE = 0.2
# A warning says that the records were thinned where less than this share of them is left.
_NEARLY_ALL_KEPT = 0.9


def diagnose(
    summaries: list[RecordSummary], files: dict[int, tuple[str, ...]], warnings: list[str]
) -> tuple[AnalysisData, ChartData | None]:
    hosts = {summary.header.rank: summary.header.host for summary in summaries}
    world_size = max(max(summary.header.world_size, summary.header.rank + 1) for summary in summaries)
    missing = sorted(set(range(world_size)) - set(hosts))
    groups = list(line_up(summaries))
    first = summaries[0]
    has_steps = bool(first.steps)
    findings, run, chart = long_view(summaries, groups, world_size)
    doubt = _doubt(summaries, groups, missing) if all(finding.upper_bound for finding in findings) else None
    verdict = findings[0].summary if findings else doubt or ALL_CLEAR
    if doubt:
        warnings = [doubt, *warnings]
    unmatched = sum(group.unmatched for group in groups)
    result = AnalysisData(
        schema=SCHEMA,
        world_size=world_size,
        steps=first.steps,
        step_us=first.step_ns and round(first.step_ns) / 1000,
        step_kinds=(),
        verdict=verdict,
        conclusive=doubt is None,
        findings=tuple(findings),
        warnings=(*warnings, *_limits(summaries, groups, missing)),
        missing_ranks=tuple(missing),
        replay_error=None,
        profiler_overhead_us=None,
        critical_path=CriticalPath({}, {}, None, ()),
        collectives=Collectives(
            matched=sum(group.count for group in groups) - unmatched,
            unmatched=unmatched,
            groups=tuple(map(_group, groups)),
            bandwidth=tuple(sorted(_bandwidth(groups), key=lambda row: -row.transfer_us * row.count)),
            longest_waits=_longest_waits(groups, has_steps),
        ),
        ranks=tuple(_ranks(summaries, groups, files)),
        source="collectives",
        run=run,
    )
    return result, chart


def _doubt(summaries: list[RecordSummary], groups: list[Arrivals], missing: list[int]) -> str | None:
    """Why finding no late rank does not rule one out."""
    profile = "Profile the job with rankwise record."
    if any("traces" in summary.absent or "steps" in summary.absent for summary in summaries):
        profile = "The warnings say why there are no traces."
    if len(summaries) == 1:
        return f"Too little evidence to name a late rank: only rank {summaries[0].header.rank} has records."
    if any(group.only_launched for group in groups):
        return (
            "Too little evidence to name a late rank: the records show when hosts launched their collectives, and not "
            "when devices reached them. Record with --device-times, or profile the job."
        )
    has_sends = any(summary.peers for summary in summaries)
    if not any(group.aligned and len(unit_starts(group)) >= _LEAST_STEPS for group in groups):
        if has_sends:
            return f"Too little evidence to name a late rank: lateness in sends and recvs is not judged. {profile}"
        return f"Too little evidence to name a late rank: that takes {_LEAST_STEPS} steps that hold collectives."
    if missing:
        return f"No rank holds the job back among those compared. Nothing can be said of {numbered('rank', missing)}."
    late = {group.ranks[stretch.row] for group in groups for stretch in find_stretches(group, group.new_lateness)}
    if late:
        return f"The last to arrive is often {numbered('rank', late)}, after waiting elsewhere. {profile}"
    if sentence := late_on_average(groups):
        return f"{sentence} {profile}"
    if has_sends:
        return f"No rank stands out in the collectives, but lateness in sends and recvs is not judged. {profile}"
    if any(_members_take_turns(group) for group in groups):
        return f"No one rank holds the job back, but ranks take turns at being late. {profile}"
    return None


def _members_take_turns(group: Arrivals) -> bool:
    interval = np.median(group.calls.interval, 0)
    late_ns = group.own_lateness.max(0)[interval > 0][1:].sum()
    run_ns = interval[1:].sum()
    return bool(run_ns > 0 and late_ns > _TAKING_TURNS_SHARE * run_ns)


def _limits(summaries: list[RecordSummary], groups: list[Arrivals], missing: list[int]) -> Iterator[str]:
    if missing:
        yield f"No records for {numbered('rank', missing)}. A missing rank may be the late one."
    if failed := [summary.header.rank for summary in summaries if summary.failed]:
        yield f"Collectives failed on {numbered('rank', failed)}. Run rankwise hang on the same folder."
    if dropping := [summary.header.rank for summary in summaries if summary.dropped]:
        lost = count(sum(summary.dropped for summary in summaries), "record")
        yield f"A full buffer or disk lost {lost} on {numbered('rank', dropping)}."
    if any(summary.restarted for summary in summaries):
        yield "The job started its recorder more than once. Only the last recording is analysed."
    kept = sum(group.arrival.shape[1] for group in groups)
    matched = sum(group.count - group.unmatched for group in groups)
    if kept < _NEARLY_ALL_KEPT * matched:
        yield f"To bound memory, the figures rest on {kept:,} collectives spread over the run."
    yield from absent_parts({summary.header.rank: summary.absent for summary in summaries})
    headers = [summary.header for summary in summaries]
    yield from unlike_setups(
        {header.rank: header.versions | communication_settings(header.settings) for header in headers}
    )


def _group(group: Arrivals) -> Group:
    label = group.label if group.label not in ("", "default_pg") else None
    return Group(
        ranks=tuple(group.key.members),
        name=group.key.name,
        purpose=purpose_of(label) or GroupPurpose.OTHER,
        collectives=group.count,
        label=label,
    )


def _bandwidth(groups: list[Arrivals]) -> Iterator[Bandwidth]:
    for index, group in enumerate(groups):
        sizes, transfer, wait = group.calls.size_bytes.mean(0), group.transfer, group.wait.max(0)
        group_size = len(group.key.members)
        waits_unknown = len(group.ranks) < group_size or not group.aligned
        for kind, of_kind in by_key(group.calls.kind[0].astype(np.int64)):
            ended = of_kind[group.calls.has_end[:, of_kind].all(0)]
            for alike in by_size(ended, sizes[ended]) if len(ended) else ():
                before_thinning = round(len(alike) * group.count / len(sizes))
                inexact = waits_unknown or not group.calls.exact_end[:, alike].all()
                yield bandwidth_row(
                    kind=KINDS[kind],
                    group=index,
                    group_size=group_size,
                    count=before_thinning,
                    sizes=sizes[alike],
                    waits=wait[alike],
                    transfers=transfer[alike],
                    lower_bound=inexact,
                )


def _longest_waits(groups: list[Arrivals], has_steps: bool) -> tuple[Collective, ...]:
    """The collectives with the longest waits, in the order in which they began."""
    found: list[tuple[int, Collective]] = []
    for index, group in enumerate(groups):
        if not group.aligned:
            continue
        wait, calls = group.wait.max(0), group.calls
        for at in np.argsort(-wait, kind="stable")[:MOST_LISTED].tolist():
            last_rank = group.ranks[group.arrival[:, at].argmax()]
            collective = Collective(
                kind=str(KINDS[calls.kind[0, at]]),
                group=index,
                step=int(calls.step[0, at]) if has_steps else None,
                size_bytes=int(calls.size_bytes[0, at]),
                wait_us=round(wait[at]) / 1000,
                transfer_us=round(group.transfer[at]) / 1000,
                last_rank=last_rank,
                blamed_rank=last_rank,
            )
            found.append((int(calls.start[0, at]), collective))
    longest = sorted(found, key=lambda pair: -pair[1].wait_us)[:MOST_LISTED]
    return tuple(collective for _start, collective in sorted(longest, key=lambda pair: pair[0]))


def _ranks(summaries: list[RecordSummary], groups: list[Arrivals], files: dict[int, tuple[str, ...]]) -> Iterator[Rank]:
    wait_us = {summary.header.rank: 0.0 for summary in summaries}
    caused_wait_us = wait_us.copy()
    for group in groups:
        scale = group.count / group.arrival.shape[1] / 1000  # makes up for the thinning, and turns ns into us
        caused = group.own_lateness * (len(group.ranks) - 1)  # every other member waits
        for rank, wait_ns, caused_ns in zip(group.ranks, group.wait.sum(1), caused.sum(1), strict=True):
            wait_us[rank] += wait_ns * scale
            caused_wait_us[rank] += caused_ns * scale
    for summary in summaries:
        rank = summary.header.rank
        yield Rank.untraced(rank, summary.header.host, files[rank], float(wait_us[rank]), float(caused_wait_us[rank]))
