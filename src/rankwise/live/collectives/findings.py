"""From stretches of lateness to findings."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.results import Confidence, Evidence, Finding, FindingKind, Onset
from rankwise.core.text import capitalised, duration, numbered, percent, short_name
from rankwise.live.collectives.arrivals import Arrivals
from rankwise.live.collectives.stretches import LEAST_UNITS, LateStretch, find_stretches, unit_starts

ADVICE = (
    "Collective records show who is late, not why. Profile the job while it lasts: under rankwise record, run "
    "rankwise request on its folder."
)
CAVEAT = "The gain is the time by which it arrives late, and has not been replayed."
# Two stretches coincide if they overlap for more than this share of the time that they span together.
_LEAST_OVERLAP = 0.8
_LEAST_AVERAGE_SHARE = 0.08


class _LateMember(NamedTuple):
    """A stretch, and the group that it is in."""

    group: Arrivals
    stretch: LateStretch

    @property
    def rank(self) -> int:
        return self.group.ranks[self.stretch.row]

    @property
    def span_ns(self) -> tuple[int, int]:
        """From the start of the collective before the stretch to the start of its last."""
        start, interval = self.group.calls.start[0], self.group.calls.interval[0]
        return int(start[self.stretch.first] - interval[self.stretch.first]), int(start[self.stretch.last])

    @property
    def cost_ns(self) -> float:
        first_ns, last_ns = self.span_ns
        return self.stretch.share * max(last_ns - first_ns, 1)


def late_ranks(groups: list[Arrivals], *, has_steps: bool, hosts: dict[int, str]) -> list[Finding]:
    """One finding for each rank that is late, or for each set that is late together. The costliest comes first."""
    worst_by_rank: dict[int, _LateMember] = {}
    for group in groups:
        for stretch in find_stretches(group, group.own_lateness):
            late = _LateMember(group, stretch)
            if late.rank not in worst_by_rank or late.cost_ns > worst_by_rank[late.rank].cost_ns:
                worst_by_rank[late.rank] = late
    if not worst_by_rank:
        return []

    # Ranks that are late together hide each other's cost, so they are one finding.
    late_sets: list[list[_LateMember]] = []
    for late in sorted(worst_by_rank.values(), key=lambda late: -late.cost_ns):
        for late_set in late_sets:
            if _coincide(late, late_set[0]):
                late_set.append(late)
                break
        else:
            late_sets.append([late])
    origin_ns = min(int(group.calls.start[0, 0]) for group in groups)
    return [_finding(late_set, has_steps=has_steps, origin_ns=origin_ns, hosts=hosts) for late_set in late_sets]


def late_on_average(groups: list[Arrivals]) -> str | None:
    """A sentence, if one rank is later than all the others in sum. It rules out an all-clear, and is no finding."""
    for group in groups:
        columns = unit_starts(group)
        if group.aligned and not group.mixed and len(columns) >= LEAST_UNITS:
            inner = slice(columns[1], columns[-1])
            shares = group.own_lateness[:, inner].sum(1) / max(group.calls.interval[:, inner].mean(0).sum(), 1)
            next_latest, latest = np.argsort(shares)[-2:]
            if shares[latest] - shares[next_latest] >= _LEAST_AVERAGE_SHARE:
                share = percent(min(shares[latest] - shares[next_latest], 1))
                return (
                    f"Over the whole run, rank {group.ranks[latest]} is later than the others by {share} of the time."
                )
    return None


def _coincide(one: _LateMember, other: _LateMember) -> bool:
    spans = np.array([one.span_ns, other.span_ns])
    overlap_ns = spans[:, 1].min() - spans[:, 0].max()
    return bool(overlap_ns > _LEAST_OVERLAP * (spans.max() - spans.min()))


def _finding(late_set: list[_LateMember], *, has_steps: bool, origin_ns: int, hosts: dict[int, str]) -> Finding:
    """The set's first member is its costliest, and gives the figures."""
    worst = late_set[0]
    group, stretch = worst
    ranks = sorted(late.rank for late in late_set)
    first_ns, last_ns = worst.span_ns
    first_step, last_step = int(group.calls.step[0, stretch.first]), int(group.calls.step[0, stretch.last])
    began = Onset(
        step=first_step if has_steps else None,
        after_s=round((first_ns - origin_ns) / 1e9, 3),
        time=datetime.fromtimestamp(first_ns / 1e9, UTC).isoformat(timespec="seconds"),
        from_start=stretch.from_start,
        until_step=last_step if has_steps and not stretch.to_end else None,
        until_s=None if stretch.to_end else round((last_ns - origin_ns) / 1e9, 3),
    )
    gain_us = worst.cost_ns / 1000
    if has_steps:
        gain_us /= last_step - first_step + 1
    hold, arrive = _verbs(plural=len(ranks) > 1, ongoing=stretch.to_end)
    amount = f"{duration(gain_us)} late a step" if has_steps else f"{duration(gain_us)} late in all"
    summary = f"{_who(ranks, hosts)} {hold} the job back {_when(began)}: {arrive} {amount}"
    return Finding(
        kind=FindingKind.STRAGGLER,
        ranks=tuple(ranks),
        cause=None,
        gain_us=round(gain_us, 3),
        confidence=Confidence.MEDIUM,
        summary=f"{summary} ({percent(stretch.share)}).",
        advice=ADVICE,
        gain_share=round(stretch.share, 6),
        overall_share=round(stretch.share, 6),
        upper_bound=False,
        gain_after_others_us=None,
        evidence=tuple(_evidence(group, stretch, has_steps)),
        differences=(),
        caveats=(CAVEAT,),
        began=began,
    )


def _who(ranks: list[int], hosts: dict[int, str]) -> str:
    """The ranks, and their host if they share one of several."""
    who = capitalised(numbered("rank", ranks))
    late_hosts = {hosts[rank] for rank in ranks}
    if len(late_hosts) == 1 and len(set(hosts.values())) > 1:
        return f"{who}, on {short_name(late_hosts.pop())},"
    return who


def _verbs(*, plural: bool, ongoing: bool) -> tuple[str, str]:
    if ongoing:
        return ("hold", "they arrive") if plural else ("holds", "it arrives")
    return "held", "they arrived" if plural else "it arrived"


def _when(began: Onset) -> str:
    moment = f"{began.after_s:,.1f} s into the run, at {datetime.fromisoformat(began.time):%H:%M:%S} UTC"
    if began.from_start:
        since = "the start"
    elif began.step is None:
        since = moment
    else:
        since = f"step {began.step:,} ({moment})"
    if began.until_s is None:
        return f"from {since} on"
    until = f"step {began.until_step:,}" if began.until_step else f"{began.until_s:,.1f} s"
    return f"from {since} until {until}"


def _evidence(group: Arrivals, stretch: LateStretch, has_steps: bool) -> Iterator[Evidence]:
    """The member's latest arrival in the stretch's first unit, and in all of it."""
    calls, row, starts = group.calls, stretch.row, unit_starts(group)
    lateness = group.own_lateness[row]
    second_unit = starts[np.searchsorted(starts, stretch.first, "right")]
    worst = stretch.first + int(lateness[stretch.first : stretch.last + 1].argmax())
    outset = stretch.first + int(lateness[stretch.first : second_unit].argmax())
    notes = {worst: "the worst", outset: "at the outset"}  # where they are the same, it is given once
    for at, which in sorted(notes.items()):
        yield Evidence(
            rank=group.ranks[row],
            step=int(calls.step[row, at]) if has_steps else None,
            event=f"{KINDS[calls.kind[row, at]]} {calls.seq[row, at]} of group {group.key.name}",
            time_us=int(calls.start[row, at]) / 1000,
            duration_us=int(calls.end[row, at] - calls.start[row, at]) / 1000,
            note=f"{duration(group.arrival[row, at] / 1000)} after the first member ({which})",
        )
