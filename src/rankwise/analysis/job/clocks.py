"""Estimates how far each rank's clock is from the first rank's.

The members of a collective start at different times, but they all finish at about the same moment. So the usual
difference between two ranks' end times is the offset between their clocks. Every two ranks with matched parts give one
such link. Starting from the first rank, the most consistent links are then chosen until all ranks are reached (a
minimum spanning tree), and the offsets are added up along the way.

tests/analysis/test_clocks_example.py works through a small example.
"""

import heapq
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.window import Window
from rankwise.core.arrays import Floats, Ints, Mask, groups, median
from rankwise.core.collectives import SYNCHRONISING, Kind

SLACK_NS = 50_000  # how far two aligned clocks may disagree without its meaning anything
SCATTER_MARGIN = 4  # a difference within this many times the scatter is noise

_SCATTER_FLOOR_NS = 5_000  # added to a link's scatter, or a link of one collective, which has none, would seem perfect
# A sender or a root can finish long before the other end, so only these shares of the tightest ends count.
_SHARE_FOR_OFFSET = 0.3
_SHARE_FOR_SCATTER = 0.5

# For pairing by shift. The first three bound its cost.
_EXTRA_SHIFTS = 32  # tried beyond the difference between the two ranks' numbers of parts
_MOST_SHIFTS = 512  # in either direction
_MOST_PAIRS = 512  # compared under one shift
# A few pairs can agree by chance. A shift must pair this share of the shorter side, or else this many parts.
_LEAST_PAIRED_SHARE = 0.6
_ENOUGH_PAIRS = 256
_SHARE_FOR_SHIFT = 0.4  # a shift is judged by this share of its pairs, those that agree best
_FEWEST_PARTS_TO_JUDGE = 6  # with fewer, every shift counts as equally good
_TIE_RATIO, _TIE_NS = 2, 1_000  # a shift whose width is within this ratio of the best, plus this time, is as good
_PAIR_SLACK_NS = 20_000  # how far a pair may be from the chosen offset, beyond the scatter's margin


class Clocks(NamedTuple):
    offset: Ints  # by recording: how far its clock runs ahead of the first one's
    scatter: Floats  # how far single collectives disagree with that
    aligned: Mask  # whether any chain of collectives ties it to the first one


class _ClockLink(NamedTuple):
    """The offset to another recording. Links sort by their fields, so the best comes first."""

    last_resort: bool
    error: float
    recording: int
    offset: float
    scatter: float


class _Shift(NamedTuple):
    """One way to pair two ranks' parts in order."""

    width: float  # how much the distance between the pairs' ends varies
    offset: float
    first: Ints
    second: Ints


def estimate_clocks(window: Window, first: Ints, second: Ints) -> Clocks:
    """From pairs of parts: `first[i]` and `second[i]` belong to one collective.

    Collectives are trusted over sends and recvs, unless that has effects come before their causes: the members of a
    tree all-reduce can end a steady millisecond apart.
    """
    recordings = len(window.recordings)
    swap = window.owner[first] > window.owner[second]
    first, second = np.where(swap, second, first), np.where(swap, first, second)
    synchronising = window.has_kind(SYNCHRONISING)[first]
    links = _links(window, first, second, synchronising)
    clocks = _along_best_links(links, recordings)
    if synchronising.all():
        return clocks
    violations = _causality_violations(window, clocks, first, second)
    if not violations:
        return clocks
    sends_first = {
        recording: [link._replace(last_resort=not link.last_resort) for link in its_links]
        for recording, its_links in links.items()
    }
    by_sends = _along_best_links(sends_first, recordings)
    return by_sends if _causality_violations(window, by_sends, first, second) < violations / 2 else clocks


def _links(window: Window, first: Ints, second: Ints, synchronising: Mask) -> dict[int, list[_ClockLink]]:
    """By recording. Two recordings have one link from their synchronising collectives, and one from the rest."""
    links: dict[int, list[_ClockLink]] = defaultdict(list)
    two_recordings = window.owner[first] * len(window.recordings) + window.owner[second]
    for _, pairs in groups(two_recordings * 2 + synchronising):
        low, high = int(window.owner[first[pairs[0]]]), int(window.owner[second[pairs[0]]])
        ends_together = bool(synchronising[pairs[0]])
        offset, scatter = _pair_offset(window, first[pairs], second[pairs], synchronising=ends_together)
        error = (scatter + _SCATTER_FLOOR_NS) / np.sqrt(len(pairs))
        link = _ClockLink(last_resort=not ends_together, error=error, recording=high, offset=offset, scatter=scatter)
        links[low].append(link)
        links[high].append(link._replace(recording=low, offset=-offset))
    return links


def _along_best_links(links: dict[int, list[_ClockLink]], recordings: int) -> Clocks:
    """Prim's algorithm. Recordings that no link ties to the first one are still aligned among themselves."""
    clocks = Clocks(
        offset=np.zeros(recordings, np.int64), scatter=np.zeros(recordings), aligned=np.zeros(recordings, bool)
    )
    reached: set[int] = set()
    for root in range(recordings):
        # On the frontier, a link's offset and scatter are those of the whole chain from the root.
        frontier = [_ClockLink(last_resort=False, error=0.0, recording=root, offset=0.0, scatter=0.0)]
        while frontier:
            best = heapq.heappop(frontier)
            if best.recording in reached:
                continue
            reached.add(best.recording)
            clocks.offset[best.recording] = round(best.offset)
            clocks.scatter[best.recording] = best.scatter
            clocks.aligned[best.recording] = root == 0
            for link in links.get(best.recording, ()):
                onward = link._replace(offset=best.offset + link.offset, scatter=max(best.scatter, link.scatter))
                heapq.heappush(frontier, onward)
    return clocks


def _causality_violations(window: Window, clocks: Clocks, first: Ints, second: Ints) -> int:
    """How often a part ends before one that it needs has begun."""
    parts, offset = window.parts, clocks.offset[window.owner]
    part, partner = np.append(first, second), np.append(second, first)
    ends_early = (parts.end - offset)[part] + SLACK_NS < (parts.start - offset)[partner]
    needs_partner = window.has_kind(SYNCHRONISING | {Kind.RECV})[part]
    return int((ends_early & needs_partner).sum())


def _pair_offset(window: Window, first: Ints, second: Ints, *, synchronising: bool) -> tuple[float, float]:
    """How far the second recording's clock runs ahead of the first's, and the scatter around that."""
    parts = window.parts
    ends_apart = parts.end[second] - parts.end[first]
    if synchronising:
        offset = median(ends_apart)
        scatter = median(np.abs(ends_apart - offset))
    else:
        offset, _ = _densest_range(ends_apart, _SHARE_FOR_OFFSET)
        _, width = _densest_range(ends_apart, _SHARE_FOR_SCATTER)
        scatter = width / 2
        offset = _with_sends_first(window, first, second, offset)
    # The offsets between these two make the parts of every pair overlap.
    least = (parts.start[second] - parts.end[first]).max()
    most = (parts.end[second] - parts.start[first]).min()

    # Gloo's members end up to milliseconds apart. On one host, that is no reason to believe in two clocks.
    host, other_host = (window.recordings[window.owner[side[0]]].summary.header.host for side in (first, second))
    zero_fits = abs(offset) <= SCATTER_MARGIN * scatter or (not synchronising and least <= 0 <= most)
    if host is not None and host == other_host and zero_fits:
        return 0.0, scatter
    if synchronising and least <= most:
        offset = float(np.clip(offset, least, most))
    return offset, scatter


def _with_sends_first(window: Window, first: Ints, second: Ints, offset: float) -> float:
    """The offset, checked against this: no recv ends before its send begins.

    Traffic in both directions so bounds the offset from both sides. The ends of gloo's sends say little: one ends once
    its data is in the socket or, if that is later, when it is waited for. So where a recv in each direction was already
    waiting, the two transfers are taken to be equally long, which puts the offset midway.
    """
    parts, is_recv = window.parts, window.is_recv
    to_first, to_second = np.flatnonzero(is_recv[first]), np.flatnonzero(is_recv[second])
    if not (len(to_first) and len(to_second)):
        return offset
    lower_bounds, upper_bounds = parts.start[second] - parts.end[first], parts.end[second] - parts.start[first]
    lowest, highest = to_first[lower_bounds[to_first].argmax()], to_second[upper_bounds[to_second].argmin()]
    least, most = float(lower_bounds[lowest]), float(upper_bounds[highest])
    if least > most:
        return offset
    midway, starts_apart = (least + most) / 2, parts.start[second] - parts.start[first]
    both_waited = starts_apart[highest] < midway < starts_apart[lowest]
    if both_waited and not window.recordings[window.owner[first[0]]].summary.has_device:
        return midway
    return offset if least - SLACK_NS <= offset <= most + SLACK_NS else midway


def _densest_range(values: Ints, share: float) -> tuple[float, float]:
    """The middle and the width of the narrowest range that holds this share of the values."""
    ordered = np.sort(values)
    span = min(max(int(share * len(values)), 1), len(values) - 1)
    widths = ordered[span:] - ordered[: len(values) - span]
    best = int(widths.argmin())
    return median(ordered[best : best + span + 1]), float(widths[best])


def pair_by_best_shift(window: Window, first: Ints, second: Ints) -> tuple[Ints, Ints]:
    """Pairs two ranks' parts where no steps or numbers do: by the shift under which their ends keep the same distance.

    A job's small irregularities are shared by its ranks, and tell the right shift from the others. Where they do not,
    the shift that needs the smallest clock offset wins.
    """
    end = window.parts.end
    shorter = min(len(first), len(second))
    can_judge = shorter >= _FEWEST_PARTS_TO_JUDGE
    reach = min(abs(len(first) - len(second)) + _EXTRA_SHIFTS, _MOST_SHIFTS)
    shifts = []
    for by in range(-min(reach, len(first) - 1), min(reach, len(second) - 1) + 1):
        left, right = first[max(-by, 0) :], second[max(by, 0) :]
        pairs = min(len(left), len(right), _MOST_PAIRS)
        if pairs >= min(_LEAST_PAIRED_SHARE * shorter, _ENOUGH_PAIRS):
            left, right = left[:pairs], right[:pairs]
            offset, width = _densest_range(end[right] - end[left], _SHARE_FOR_SHIFT)
            shifts.append(_Shift(width=width if can_judge else 0, offset=offset, first=left, second=right))

    narrowest = min(shift.width for shift in shifts)
    tied = [shift for shift in shifts if shift.width <= _TIE_RATIO * narrowest + _TIE_NS]
    best = min(tied, key=lambda shift: abs(shift.offset))
    if not can_judge:
        return best.first, best.second
    agrees = np.abs(end[best.second] - end[best.first] - best.offset) <= SCATTER_MARGIN * best.width + _PAIR_SLACK_NS
    return best.first[agrees], best.second[agrees]
