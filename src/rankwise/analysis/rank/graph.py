"""One rank's dependency graph.

A node is a run of host or device work between two points where something else depends on it, or it on something
else. It ends at `max(source's end + delay) + work` over its edges. Waiting is in no node: the replay produces it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.blocking import Blocking
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.host import HostTimeline
from rankwise.analysis.rank.labels import (
    ACTIVITY_COSTS,
    DEVICE_PAUSE,
    IDLE_DEVICE,
    KERNEL_GAPS,
    UNRECORDED,
    UNTRACED,
    Cost,
    Label,
    Labels,
)
from rankwise.analysis.rank.steps import OUTSIDE, Steps
from rankwise.analysis.rank.streams import Starts
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import NEVER, Ints, Mask, blocks, changes, covering, distinct, stacked, take
from rankwise.traces.columns import Events, Role

ORIGIN = 0  # the node that ends at time 0, and holds in place whatever nothing else explains


class Nodes(NamedTuple):
    end: Ints  # as recorded
    step: Ints
    slot: Ints  # how many of its step's collectives were launched before it


class Edges(NamedTuple):
    source: Ints
    target: Ints
    delay: Ints
    link: Ints


class Pieces(NamedTuple):
    """The nodes' work by label. A collective's own time is not here, since only matching tells it from waiting."""

    node: Ints
    label: Ints
    time: Ints
    calls: Ints
    at: Ints  # when the longest single stretch of it began
    longest: Ints


@dataclass(frozen=True)
class Graph:
    nodes: Nodes
    edges: Edges
    pieces: Pieces
    host_nodes: int  # how many of the nodes, at the end, are the host's


@dataclass(frozen=True)
class Stretches:
    """The host's timeline with its waits cut out."""

    start: Ints
    end: Ints
    label: Ints
    calls: Mask


def edges(source: Ints | int, target: Ints, delay: Ints | int, link: Ints | Dependency) -> Edges:
    return Edges(
        *(np.broadcast_to(np.asarray(column, np.int64), target.shape) for column in (source, target, delay, link))
    )


class GraphBuilder:
    """After `build`, `node` gives each queued operation's node. A collective's arrival is the node before its own."""

    def __init__(self, events: Events, steps: Steps, work: Work, starts: Starts, labels: Labels) -> None:
        self._events, self._steps, self._work, self._starts, self._labels = events, steps, work, starts, labels
        self._comm_order = np.sort(work.issued[work.is_comm])
        self.node = np.zeros(0, np.int64)

    def build(self, host: HostTimeline, blocking: Blocking) -> tuple[Graph, list[Stretches]]:
        """The graph and, on a CPU-only job, the stretches."""
        work, starts = self._work, self._starts
        # Without launches nothing ties the host to the device, and the device's gaps stand for it.
        uses_host = bool(work.launched.any()) or not len(work)
        awaited = blocking.waits.source[blocking.waits.source >= 0]
        slot = self._slots(work.issued, work.step)
        opens = self._openings(slot, awaited)
        self.node = np.cumsum(opens.astype(np.int64) + work.is_comm)
        entry = self.node - work.is_comm
        count = int(self.node.max(initial=0)) + 1
        nodes = Nodes(np.zeros(count, np.int64), np.full(count, OUTSIDE), np.zeros(count, np.int64))
        for index, end in ((entry, starts.begin), (self.node, starts.finish)):
            nodes.end[index], nodes.step[index], nodes.slot[index] = end, work.step, slot

        launching = np.flatnonzero(opens & work.launched)
        cuts = distinct(
            np.concatenate([work.launch[launching], self._steps.reach, self._steps.end, host.bounds[[0, -1]]])
        )
        cuts, anchor = _with_anchors(cuts, blocking)
        links = self._stream_edges(opens, entry)
        pieces = [summed([self._kernel_pieces()], len(self._labels)), self._gap_pieces(entry, host, uses_host)]
        kept = []
        for stretches in self._stretches(host, blocking, cuts, anchor):
            kept += [stretches] * (not work.on_device.any())
            if uses_host:
                node = count + np.searchsorted(cuts, stretches.start, "right")
                pieces.append(summed([_host_pieces(node, stretches)], len(self._labels)))
        if uses_host:
            begin = np.append(cuts[0] - 1, cuts[:-1])
            step = self._steps.locate(begin)
            host_nodes = Nodes(cuts, step, self._slots(begin + 1, step))
            nodes = Nodes(*(np.append(*pair) for pair in zip(nodes, host_nodes, strict=True)))
            links += self._host_edges(count, cuts, launching, entry, blocking, anchor)
        return Graph(nodes, stacked(links), summed(pieces, len(self._labels)), len(cuts) * uses_host), kept

    def _slots(self, times: Ints, step: Ints) -> Ints:
        earlier = np.searchsorted(self._comm_order, self._steps.reach)
        return np.maximum(np.searchsorted(self._comm_order, times) - earlier[step], 0)

    def _openings(self, slot: Ints, awaited: Ints) -> Mask:
        """The operations that begin a new node."""
        work, starts = self._work, self._starts
        closes = work.is_comm.copy()
        closes[starts.source] = closes[awaited] = True
        opens = changes(work.stream) | changes(work.step) | changes(slot) | work.is_comm | np.roll(closes, 1)
        opens[starts.target] = True
        # Of a run's launches the replay needs only some: the last that held it up, and any after a long host pause.
        bound = np.flatnonzero(starts.launch_bound)
        opens[bound[changes(np.cumsum(opens)[bound][::-1])[::-1]]] = True
        pause = np.diff(work.launch, prepend=NEVER) > self._steps.typical_ns / 25
        opens |= (pause & work.launched) | (starts.begin - starts.ready > self._steps.typical_ns / 25)
        return opens

    def _stream_edges(self, opens: Mask, entry: Ints) -> list[Edges]:
        work, starts = self._work, self._starts
        first = changes(work.stream)
        queued, comms = np.flatnonzero(opens & ~first), np.flatnonzero(work.is_comm)
        # What the first operation of all waited behind was not recorded, so no change can bring it forward.
        opening = work.on_device & (starts.begin <= starts.finish[work.on_device].min(initial=-NEVER))
        behind_unknown = opening & (starts.begin - starts.ready > 5 * starts.usual_gap_ns)
        pinned = np.flatnonzero(first & ((~work.launched & (starts.ready == starts.begin)) | behind_unknown))
        pinned = pinned[~np.isin(pinned, starts.target)]
        overlap = np.minimum(starts.ready[starts.target] - starts.finish[starts.source], 0)
        return [
            edges(ORIGIN, entry[pinned], starts.ready[pinned], Dependency.ORDER),
            edges(self.node[queued - 1], entry[queued], 0, Dependency.ORDER),
            edges(entry[comms], self.node[comms], 0, Dependency.ORDER),
            edges(self.node[starts.source], entry[starts.target], overlap, Dependency.ORDER),
        ]

    def _host_edges(
        self, first: int, cuts: Ints, launching: Ints, entry: Ints, blocking: Blocking, anchor: Ints
    ) -> list[Edges]:
        work, waits = self._work, blocking.waits
        own = first + np.arange(len(cuts))
        launcher = own[np.searchsorted(cuts, work.launch[launching])]
        tied = waits.source >= 0
        source = waits.source[tied]
        resumed = own[np.searchsorted(cuts, anchor[tied]) + 1]
        overlap = np.minimum(np.maximum(waits.end, anchor)[tied] - self._starts.finish[source], 0)
        resumes = self._steps.reach[1:][self._steps.opens_run[1:]]  # no change brings forward what follows a break
        return [
            edges(ORIGIN, own[:1], cuts[:1], Dependency.ORDER),
            edges(
                ORIGIN, own[np.minimum(np.searchsorted(cuts, resumes) + 1, len(cuts) - 1)], resumes, Dependency.ORDER
            ),
            edges(own[:-1], own[1:], 0, Dependency.ORDER),
            edges(launcher, entry[launching], self._starts.launch_delay[launching], Dependency.LAUNCH),
            edges(self.node[source], resumed, overlap, waits.link[tied]),
        ]

    def _kernel_pieces(self) -> Pieces:
        work, events = self._work, self._events
        index = np.flatnonzero(~work.is_comm)
        key = events.name[work.row[index]] * 2 + (work.role[index] == Role.MEMORY)
        table = np.zeros(2 * len(events.names), np.int64)
        for known in np.flatnonzero(np.bincount(key)).tolist():
            cost = Cost.MEMORY if known % 2 else Cost.COMPUTE
            table[known] = self._labels[Label(cost, events.names[known // 2], is_event=True)]
        time = (self._starts.finish - self._starts.begin)[index]
        return Pieces(self.node[index], table[key], time, np.ones_like(index), work.start[index], time)

    def _gap_pieces(self, entry: Ints, host: HostTimeline, uses_host: bool) -> Pieces:
        work, starts, labels = self._work, self._starts, self._labels
        index = np.flatnonzero(starts.begin > starts.ready)
        gap = (starts.begin - starts.ready)[index]
        label = np.full(len(index), labels[KERNEL_GAPS])
        long = (gap > 5 * starts.usual_gap_ns) & work.on_device[index]
        if uses_host:
            label[long] = labels[UNRECORDED]
        else:
            label[gap > starts.usual_gap_ns] = labels[IDLE_DEVICE]
            label[gap > self._steps.typical_ns / 50] = labels[DEVICE_PAUSE]
            stretch = covering(host.bounds[:-1], host.bounds[1:], starts.begin[index] - gap // 2)
            meanwhile = take(host.label, stretch, -1)
            named = np.array([known.cost in ACTIVITY_COSTS for known in labels] + [False])
            label = np.where(long & named[meanwhile], meanwhile, label)
        return Pieces(entry[index], label, gap, gap * 0, starts.ready[index], gap)

    def _stretches(self, host: HostTimeline, blocking: Blocking, cuts: Ints, anchor: Ints) -> Iterator[Stretches]:
        waits = blocking.waits
        blocked = waits.end > anchor
        sides = (anchor[blocked], waits.end[blocked])
        bounds = distinct(np.concatenate([host.bounds, cuts, *sides, *blocking.unknown]))
        untraced, unrecorded = self._labels[UNTRACED], self._labels[UNRECORDED]
        is_activity = np.array([known.cost in ACTIVITY_COSTS for known in self._labels], bool)
        previous = -1
        for block in blocks(len(bounds) - 1):
            start, end = bounds[:-1][block], bounds[1:][block]
            stretch = covering(host.bounds[:-1], host.bounds[1:], start)
            label = take(host.label, stretch, untraced)
            label[covering(*blocking.unknown, start) >= 0] = unrecorded
            calls = take(self._events.start, take(host.row, stretch, -1), NEVER) == start
            calls = np.where(is_activity[label], np.diff(label, prepend=previous) != 0, calls)
            keep, previous = covering(*sides, start) < 0, int(np.append(previous, label)[-1])
            yield Stretches(start[keep], end[keep], label[keep], calls[keep])


def _with_anchors(cuts: Ints, blocking: Blocking) -> tuple[Ints, Ints]:
    """Each wait starts a node. It cannot reach back past another wait, or past a launch from another thread."""
    waits = blocking.waits
    latest_cut = take(cuts, np.searchsorted(cuts, waits.end) - 1, NEVER)
    anchor = np.maximum.reduce([waits.begin, latest_cut, np.append(NEVER, waits.end[:-1])[: len(waits.end)]])
    last = max(int(cuts[-1]), int(waits.end.max(initial=0)) + 1)
    return distinct(np.concatenate([cuts, anchor[waits.source >= 0], [last]])), anchor


def _host_pieces(node: Ints, stretches: Stretches) -> Pieces:
    """A loader's call is many stretches in a row, and goes as one."""
    first = np.flatnonzero(changes(node) | changes(stretches.label) | (stretches.start != np.roll(stretches.end, 1)))
    time = np.add.reduceat(stretches.end - stretches.start, first)
    calls = np.add.reduceat(stretches.calls.astype(np.int64), first)
    return Pieces(node[first], stretches.label[first], time, calls, stretches.start[first], time)


def summed(tables: list[Pieces], label_count: int) -> Pieces:
    def column(index: int) -> Ints:
        return np.concatenate([table[index] for table in tables])

    order = np.argsort(key := column(0).astype(np.int64) * label_count + column(1), kind="stable")
    opens = changes(key[order])
    del key
    first, piece, single = np.flatnonzero(opens), np.cumsum(opens, dtype=np.int32) - 1, column(5)[order]
    longest = np.maximum.reduceat(single, first)
    tops = np.flatnonzero(single == longest[piece])
    top = order[tops[changes(piece[tops])]]
    del single, piece, tops
    time, calls = (np.add.reduceat(column(index)[order], first) for index in (2, 3))
    node, label = (column(index)[top].astype(np.int32) for index in (0, 1))
    return Pieces(node, label, time, calls.astype(np.int32), column(4)[top], longest)
