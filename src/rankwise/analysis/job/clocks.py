"""Clock offsets from collectives, whose members all finish at about the same moment."""

import heapq
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.window import Window
from rankwise.core.arrays import Floats, Ints, Mask, groups, median
from rankwise.core.collectives import SYNCHRONISING, Kind

SLACK_NS = 50_000  # how far two aligned clocks may disagree without its meaning anything


class Clocks(NamedTuple):
    offset: Ints  # by recording: how far its clock runs ahead of the first one's
    scatter: Floats  # how far single collectives disagree with that
    aligned: Mask  # whether any chain of collectives ties it to the first one


class _ClockLink(NamedTuple):
    doubt: tuple[bool, float]
    other: int
    offset: float
    scatter: float


def estimate_clocks(window: Window, first: Ints, second: Ints) -> Clocks:
    """From pairs of parts that belong to one collective. Each rank is tied in by its most consistent link.

    Collectives are trusted over sends and recvs, unless that has effects come before their causes: the members of a
    tree all-reduce can end a steady millisecond apart.
    """
    size = len(window.recordings)
    swap = window.owner[first] > window.owner[second]
    first, second = np.where(swap, second, first), np.where(swap, first, second)
    together = window.has_kind(SYNCHRONISING)[first]
    links: dict[int, list[_ClockLink]] = defaultdict(list)
    for key, rows in groups((window.owner[first] * size + window.owner[second]) * 2 + together):
        low, high = divmod(key // 2, size)
        offset, scatter = _pair_offset(window, first[rows], second[rows], bool(key % 2))
        doubt = (not key % 2, (scatter + 5_000) / np.sqrt(len(rows)))
        links[low].append(_ClockLink(doubt, high, offset, scatter))
        links[high].append(_ClockLink(doubt, low, -offset, scatter))
    clocks = _spanning(links, size)
    if together.all() or not (faults := _paradoxes(window, clocks, first, second)):
        return clocks
    reversed_trust = {
        own: [link._replace(doubt=(not link.doubt[0], link.doubt[1])) for link in each] for own, each in links.items()
    }
    other = _spanning(reversed_trust, size)
    return other if _paradoxes(window, other, first, second) < faults / 2 else clocks


def _spanning(links: dict[int, list[_ClockLink]], size: int) -> Clocks:
    clocks = Clocks(np.zeros(size, np.int64), np.zeros(size), np.zeros(size, bool))
    placed: set[int] = set()
    for root in range(size):
        frontier = [_ClockLink((False, 0.0), root, 0.0, 0.0)]
        while frontier:
            _, own, offset, scatter = heapq.heappop(frontier)
            if own in placed:
                continue
            placed.add(own)
            clocks.offset[own], clocks.scatter[own], clocks.aligned[own] = round(offset), scatter, root == 0
            for link in links.get(own, ()):
                heapq.heappush(frontier, link._replace(offset=offset + link.offset, scatter=max(scatter, link.scatter)))
    return clocks


def _paradoxes(window: Window, clocks: Clocks, first: Ints, second: Ints) -> int:
    """How often a part ends before one that it needs has begun."""
    parts, offset = window.parts, clocks.offset[window.owner]
    own, other = np.append(first, second), np.append(second, first)
    early = (parts.end - offset)[own] + SLACK_NS < (parts.start - offset)[other]
    return int((early & window.has_kind(SYNCHRONISING | {Kind.RECV})[own]).sum())


def _pair_offset(window: Window, first: Ints, second: Ints, synchronising: bool) -> tuple[float, float]:
    parts = window.parts
    apart = parts.end[second] - parts.end[first]
    # A sender or a root can finish long before the other end, so only the tightest of those ends count.
    offset = median(apart) if synchronising else densest(apart, 0.3)[0]
    scatter = median(np.abs(apart - offset)) if synchronising else densest(apart, 0.5)[1] / 2
    least, most = (parts.start[second] - parts.end[first]).max(), (parts.end[second] - parts.start[first]).min()
    hosts = [window.recordings[window.owner[side[0]]].summary.header.host for side in (first, second)]
    # Gloo's members end up to milliseconds apart. On one host, that is no reason to believe in two clocks.
    if (
        hosts[0] is not None
        and hosts[0] == hosts[1]
        and (abs(offset) <= 4 * scatter or (not synchronising and least <= 0 <= most))
    ):
        return 0.0, scatter
    return float(np.clip(offset, least, most)) if synchronising and least <= most else offset, scatter


def densest(values: Ints, share: float) -> tuple[float, float]:
    """The middle and the width of the narrowest range that holds this share of the values."""
    ordered = np.sort(values)
    span = min(max(int(share * len(values)), 1), len(values) - 1)
    widths = ordered[span:] - ordered[: len(values) - span]
    best = int(widths.argmin())
    return median(ordered[best : best + span + 1]), float(widths[best])


def slide(window: Window, first: Ints, second: Ints) -> tuple[Ints, Ints]:
    """Pairs two ranks' parts where no steps or numbers do: by the shift under which their ends keep the same distance.

    A job's small irregularities are shared by its ranks, and tell the right shift from the others. Where they do not,
    the shift that needs the smallest clock offset wins.
    """
    end = window.parts.end
    least = min(len(first), len(second))
    reach = min(abs(len(first) - len(second)) + 32, 512)
    options = []
    for shift in range(-min(reach, len(first) - 1), min(reach, len(second) - 1) + 1):
        own, other = first[max(-shift, 0) :][:512], second[max(shift, 0) :][:512]
        size = min(len(own), len(other))
        if size >= min(0.6 * least, 256):
            offset, width = densest(end[other[:size]] - end[own[:size]], 0.4)
            options.append((width if least >= 6 else 0, offset, own[:size], other[:size]))
    best = min(width for width, *_ in options)
    close = [option for option in options if option[0] <= 2 * best + 1_000]
    width, offset, own, other = min(close, key=lambda option: abs(option[1]))
    agree = np.abs(end[other] - end[own] - offset) <= (4 * width + 20_000 if least >= 6 else np.inf)
    return own[agree], other[agree]
