"""From spells of lateness to findings."""

from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.long_run.arrivals import Arrivals
from rankwise.analysis.long_run.stretches import Spell, find_spells, unit_starts
from rankwise.analysis.results import Confidence, Evidence, Finding, FindingKind, Onset
from rankwise.core.text import capitalised, duration, numbered, percent, short_name

_ADVICE = (
    "Collective records show who is late, not why. Profile the job while it lasts: rankwise record, with --on-request "
    "to choose the moment."
)
_CAVEAT = "The gain is the time by which it arrives late, and has not been replayed."


def late_ranks(groups: list[Arrivals], has_steps: bool, hosts: dict[int, str]) -> list[Finding]:
    worst: dict[int, tuple[float, Arrivals, Spell]] = {}
    for group in groups:
        for spell in find_spells(group, group.own_lateness):
            rank, cost = group.ranks[spell.row], spell.share * _length_ns(group, spell)
            if cost > worst.get(rank, (0,))[0]:
                worst[rank] = (cost, group, spell)
    if not worst:
        return []
    origin_ns = min(int(group.calls.start[0, 0]) for group in groups)
    # Ranks that are late together hide each other's cost, so they are one finding.
    together: list[tuple[Arrivals, Spell, list[int]]] = []
    for rank, (_, group, spell) in sorted(worst.items(), key=lambda item: -item[1][0]):
        if same := next((ranks for *other, ranks in together if _coincide(group, spell, *other)), None):  # type: ignore[arg-type]
            same.append(rank)
        else:
            together.append((group, spell, [rank]))
    return [_finding(group, spell, sorted(ranks), has_steps, origin_ns, hosts) for group, spell, ranks in together]


def _span_ns(group: Arrivals, spell: Spell) -> tuple[int, int]:
    start, interval = group.calls.start[0], group.calls.interval[0]
    return int(start[spell.first] - interval[spell.first]), int(start[spell.last])


def _length_ns(group: Arrivals, spell: Spell) -> int:
    first_ns, last_ns = _span_ns(group, spell)
    return max(last_ns - first_ns, 1)


def _coincide(group: Arrivals, spell: Spell, other_group: Arrivals, other: Spell) -> bool:
    spans = np.array([_span_ns(group, spell), _span_ns(other_group, other)])
    return bool(spans[:, 1].min() - spans[:, 0].max() > 0.8 * (spans.max() - spans.min()))


def _finding(
    group: Arrivals, spell: Spell, ranks: list[int], has_steps: bool, origin_ns: int, hosts: dict[int, str]
) -> Finding:
    first_ns, last_ns = _span_ns(group, spell)
    first_step, last_step = (int(group.calls.step[0, at]) for at in (spell.first, spell.last))
    began = Onset(
        step=first_step if has_steps else None,
        after_s=round((first_ns - origin_ns) / 1e9, 3),
        time=datetime.fromtimestamp(first_ns / 1e9, UTC).isoformat(timespec="seconds"),
        from_start=spell.from_start,
        until_step=last_step if has_steps and not spell.to_end else None,
        until_s=None if spell.to_end else round((last_ns - origin_ns) / 1e9, 3),
    )
    gain_us = spell.share * _length_ns(group, spell) / 1000 / (last_step - first_step + 1 if has_steps else 1)
    own_hosts = {hosts[rank] for rank in ranks}
    on = f", on {short_name(min(own_hosts))}," if len(own_hosts) == 1 and len(set(hosts.values())) > 1 else ""
    many = len(ranks) > 1
    verb = ("hold" if many else "holds") if spell.to_end else "held"
    arrive = ("they arrive" if many else "it arrives") if spell.to_end else ("they arrived" if many else "it arrived")
    amount = f"{duration(gain_us)} late a step" if has_steps else f"{duration(gain_us)} late in all"
    summary = f"{capitalised(numbered('rank', ranks))}{on} {verb} the job back {_when(began)}: {arrive} {amount}"
    return Finding(
        kind=FindingKind.STRAGGLER,
        ranks=tuple(ranks),
        cause=None,
        gain_us=round(gain_us, 3),
        confidence=Confidence.MEDIUM,
        summary=f"{summary} ({percent(spell.share)}).",
        advice=_ADVICE,
        gain_share=round(spell.share, 6),
        overall_share=round(spell.share, 6),
        upper_bound=False,
        gain_after_others_us=None,
        evidence=tuple(_evidence(group, spell, has_steps)),
        differences=(),
        caveats=(_CAVEAT,),
        began=began,
    )


def _when(began: Onset) -> str:
    moment = f"{began.after_s:,.1f} s into the run, at {began.time[11:19]} UTC"
    since = "the start" if began.from_start else moment if began.step is None else f"step {began.step:,} ({moment})"
    if began.until_s is None:
        return f"from {since} on"
    return f"from {since} until " + (f"step {began.until_step:,}" if began.until_step else f"{began.until_s:,.1f} s")


def _evidence(group: Arrivals, spell: Spell, has_steps: bool) -> Iterator[Evidence]:
    calls, row, starts = group.calls, spell.row, unit_starts(group)
    own = group.own_lateness[row]
    stop = starts[np.searchsorted(starts, spell.first, "right")]
    picks = {
        spell.first + int(own[spell.first : spell.last + 1].argmax()): "the worst",
        spell.first + int(own[spell.first : stop].argmax()): "at the outset",
    }
    for at, which in sorted(picks.items()):
        yield Evidence(
            rank=group.ranks[row],
            step=int(calls.step[row, at]) if has_steps else None,
            event=f"{KINDS[calls.kind[row, at]]} {calls.seq[row, at]} of group {group.key[0]}",
            time_us=int(calls.start[row, at]) / 1000,
            duration_us=int(calls.end[row, at] - calls.start[row, at]) / 1000,
            note=f"{duration(group.arrival[row, at] / 1000)} after the first member ({which})",
        )
