"""Turns one rank's trace into its dependency graph.

The graph is built in four steps:

1. Each stream is cut into nodes. Kernels in a row share a node until one of them is waited for, or waits for something
   else. A collective gets two nodes: its arrival, and then the collective itself.
2. The host's timeline is cut into nodes: at each launch that opens a device node, at each wait, and at the steps' ends.
3. Edges join each node to the one before it, a launch to its kernel, one stream to another, and awaited work to the
   host node that goes on after it.
4. Each node's work is added up by label, as pieces, so that the replay can change one kind of work and keep the rest.

For a small worked example, see tests/analysis/test_graph_example.py.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.blocking import Blocking
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.graph import ORIGIN, Edges, Graph, Nodes, Pieces, edges, summed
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
from rankwise.analysis.rank.runs import last_of_each_run
from rankwise.analysis.rank.steps import OUTSIDE, Steps
from rankwise.analysis.rank.streams import LONG_GAP_FACTOR, Starts
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import NEVER, Ints, Mask, changes, covering, distinct, stacked, take
from rankwise.core.long_arrays import blocks
from rankwise.traces.columns import Events, Role

# A pause before a launch or a kernel opens a node if it is longer than a step divided by this.
_NODE_PAUSES_PER_STEP = 25
# In a trace with no launches, a gap counts as a pause of the device if it is longer than a step divided by this.
_DEVICE_PAUSES_PER_STEP = 50


@dataclass(frozen=True)
class Stretches:
    """The host's timeline with its waits cut out."""

    start: Ints
    end: Ints
    label: Ints
    calls: Mask  # whether a call begins with it


class _HostCuts(NamedTuple):
    """Where the host's timeline is cut into nodes."""

    ends: Ints  # of its nodes, in order
    wait_begins: Ints  # by wait: from when the host counts as blocked


class GraphBuilder:
    """After `build`, `node` gives each queued operation's node. A collective's arrival is the node before its own."""

    def __init__(self, events: Events, steps: Steps, work: Work, starts: Starts, labels: Labels) -> None:
        self._events = events
        self._steps = steps
        self._work = work
        self._starts = starts
        self._labels = labels
        self._collectives_issued = np.sort(work.issued[work.is_comm])
        self.node = np.zeros(0, np.int64)

    def build(self, host: HostTimeline, blocking: Blocking) -> tuple[Graph, list[Stretches]]:
        """The graph and, on a CPU-only job, the stretches."""
        work, labels = self._work, self._labels
        # Without launches nothing ties the host to the device, and the device's gaps stand for it.
        uses_host = bool(work.launched.any()) or not len(work)
        cpu_only = not work.on_device.any()

        slot = self._slots(work.issued, work.step)
        opens = self._opens_node(slot, awaited=blocking.waits.source[blocking.waits.source >= 0])
        # A collective takes a second node, for its arrival. `entry` is the node at which an operation's edges come in.
        self.node = np.cumsum(opens.astype(np.int64) + work.is_comm)
        entry = self.node - work.is_comm
        nodes = self._stream_nodes(entry, slot)
        first_host_node = len(nodes.end)

        launching = np.flatnonzero(opens & work.launched)
        cuts = self._cut_host(host, blocking, launching)
        edge_tables = self._stream_edges(opens, entry)
        pieces = [summed([self._kernel_pieces()], len(labels)), self._gap_pieces(entry, host, uses_host)]
        kept_stretches = []
        for stretches in self._stretches(host, blocking, cuts):
            if cpu_only:
                kept_stretches.append(stretches)
            if uses_host:
                node = first_host_node + np.searchsorted(cuts.ends, stretches.start, "right")
                pieces.append(summed([_host_pieces(node, stretches)], len(labels)))
        if uses_host:
            nodes = stacked([nodes, self._host_nodes(cuts)])
            edge_tables += self._host_edges(first_host_node, cuts, blocking, launching=launching, entry=entry)
        main = work.on_main_stream
        graph = Graph(
            nodes=nodes,
            edges=stacked(edge_tables),
            pieces=summed(pieces, len(labels)),
            host_nodes=len(nodes.end) - first_host_node,
            main_lane=range(entry[main[0]], self.node[main[-1]] + 1)
            if len(main)
            else range(first_host_node, len(nodes.end)),
        )
        return graph, kept_stretches

    # Nodes

    def _slots(self, times: Ints, step: Ints) -> Ints:
        """For each time, how many collectives its step had issued before it."""
        before_step = np.searchsorted(self._collectives_issued, self._steps.reach)
        return np.maximum(np.searchsorted(self._collectives_issued, times) - before_step[step], 0)

    def _opens_node(self, slot: Ints, awaited: Ints) -> Mask:
        """By operation: whether it begins a new node. `awaited` has the operations that the host waits for."""
        work, starts = self._work, self._starts
        closes = work.is_comm.copy()
        closes[starts.source] = True
        closes[awaited] = True
        follows_a_close = np.roll(closes, 1)
        opens = changes(work.stream) | changes(work.step) | changes(slot) | work.is_comm | follows_a_close
        opens[starts.target] = True

        # Of a run's launches the replay needs only some: the last that held it up, and any after a long host pause.
        held_by_launch = np.flatnonzero(starts.launch_bound)
        run = np.cumsum(opens, dtype=np.int64)[held_by_launch]
        opens[held_by_launch[last_of_each_run(run)]] = True
        long_pause_ns = self._steps.typical_ns / _NODE_PAUSES_PER_STEP
        after_host_pause = work.launched & (np.diff(work.launch, prepend=NEVER) > long_pause_ns)
        after_device_pause = starts.begin - starts.ready > long_pause_ns
        return opens | after_host_pause | after_device_pause

    def _stream_nodes(self, entry: Ints, slot: Ints) -> Nodes:
        """The origin and the streams' nodes."""
        count = int(self.node.max(initial=0)) + 1
        nodes = Nodes(end=np.zeros(count, np.int64), step=np.full(count, OUTSIDE), slot=np.zeros(count, np.int64))
        # The last write to a node stays. So an arrival ends as its collective begins, and any other node with its last
        # operation.
        for index, end in ((entry, self._starts.begin), (self.node, self._starts.finish)):
            nodes.end[index] = end
            nodes.step[index] = self._work.step
            nodes.slot[index] = slot
        return nodes

    def _cut_host(self, host: HostTimeline, blocking: Blocking, launching: Ints) -> _HostCuts:
        """`launching` has the operations whose launch ends a host node."""
        steps, waits = self._steps, blocking.waits
        cuts = distinct(np.concatenate([self._work.launch[launching], steps.reach, steps.end, host.bounds[[0, -1]]]))
        # Each wait starts a node. It cannot reach back past another wait, or past a launch from another thread.
        latest_cut = take(cuts, np.searchsorted(cuts, waits.end) - 1, NEVER)
        previous_wait_end = np.append(NEVER, waits.end)[:-1]
        wait_begins = np.maximum.reduce([waits.begin, latest_cut, previous_wait_end])
        last = max(int(cuts[-1]), int(waits.end.max(initial=0)) + 1)
        return _HostCuts(distinct(np.concatenate([cuts, wait_begins[waits.source >= 0], [last]])), wait_begins)

    def _host_nodes(self, cuts: _HostCuts) -> Nodes:
        begin = np.append(cuts.ends[0] - 1, cuts.ends[:-1])
        step = self._steps.locate(begin)
        # A collective that is launched just as the node begins counts as before it.
        return Nodes(end=cuts.ends, step=step, slot=self._slots(begin + 1, step))

    # Edges

    def _stream_edges(self, opens: Mask, entry: Ints) -> list[Edges]:
        work, starts = self._work, self._starts
        first_on_stream = changes(work.stream)
        queued = np.flatnonzero(opens & ~first_on_stream)
        parts = np.flatnonzero(work.is_comm)
        pinned = self._pinned(first_on_stream)
        overlap = np.minimum(starts.ready[starts.target] - starts.finish[starts.source], 0)

        from_origin = edges(ORIGIN, entry[pinned], starts.ready[pinned], Dependency.ORDER)
        along_streams = edges(self.node[queued - 1], entry[queued], 0, Dependency.ORDER)
        from_arrivals = edges(entry[parts], self.node[parts], 0, Dependency.ORDER)
        across_streams = edges(self.node[starts.source], entry[starts.target], overlap, Dependency.ORDER)
        return [from_origin, along_streams, from_arrivals, across_streams]

    def _pinned(self, first_on_stream: Mask) -> Ints:
        """The streams' first operations that keep their recorded time, since nothing in the trace explains it."""
        work, starts = self._work, self._starts
        no_cause = ~work.launched & (starts.ready == starts.begin)
        # What the first operation of all waited behind was not recorded, so no change can bring it forward.
        before_any_finished = work.on_device & (starts.begin <= starts.finish[work.on_device].min(initial=-NEVER))
        behind_unknown = before_any_finished & (starts.begin - starts.ready > LONG_GAP_FACTOR * starts.usual_gap_ns)
        pinned = np.flatnonzero(first_on_stream & (no_cause | behind_unknown))
        return pinned[~np.isin(pinned, starts.target)]

    def _host_edges(
        self, first_host_node: int, cuts: _HostCuts, blocking: Blocking, *, launching: Ints, entry: Ints
    ) -> list[Edges]:
        steps, starts, waits = self._steps, self._starts, blocking.waits
        host_node = first_host_node + np.arange(len(cuts.ends))
        from_origin = edges(ORIGIN, host_node[:1], cuts.ends[:1], Dependency.ORDER)
        along_host = edges(host_node[:-1], host_node[1:], 0, Dependency.ORDER)

        # No change brings forward what follows a break.
        break_ends = steps.reach[1:][steps.opens_run[1:]]
        after_break = host_node[np.minimum(np.searchsorted(cuts.ends, break_ends) + 1, len(cuts.ends) - 1)]
        after_breaks = edges(ORIGIN, after_break, break_ends, Dependency.ORDER)

        launcher = host_node[np.searchsorted(cuts.ends, self._work.launch[launching])]
        launches = edges(launcher, entry[launching], starts.launch_delay[launching], Dependency.LAUNCH)

        has_source = waits.source >= 0
        awaited = waits.source[has_source]
        after_wait = host_node[np.searchsorted(cuts.ends, cuts.wait_begins[has_source]) + 1]
        resumed_at = np.maximum(waits.end, cuts.wait_begins)[has_source]
        overlap = np.minimum(resumed_at - starts.finish[awaited], 0)
        after_waits = edges(self.node[awaited], after_wait, overlap, waits.link[has_source])
        return [from_origin, after_breaks, along_host, launches, after_waits]

    # Pieces

    def _kernel_pieces(self) -> Pieces:
        work, events = self._work, self._events
        kernels = np.flatnonzero(~work.is_comm)
        # One integer holds a name and whether it is a memory operation, so that each pair is labelled only once.
        key = events.name[work.row[kernels]] * 2 + (work.role[kernels] == Role.MEMORY)
        label_of_key = np.zeros(2 * len(events.names), np.int64)
        for used_key in np.flatnonzero(np.bincount(key)).tolist():
            name, is_memory = divmod(used_key, 2)
            cost = Cost.MEMORY if is_memory else Cost.COMPUTE
            label_of_key[used_key] = self._labels[Label(cost, events.names[name], is_event=True)]
        time = (self._starts.finish - self._starts.begin)[kernels]
        return Pieces(
            node=self.node[kernels],
            label=label_of_key[key],
            time=time,
            calls=np.ones_like(kernels),
            at=work.start[kernels],
            longest=time,
        )

    def _gap_pieces(self, entry: Ints, host: HostTimeline, uses_host: bool) -> Pieces:
        """The time from when each operation was ready until it began."""
        work, starts, labels = self._work, self._starts, self._labels
        delayed = np.flatnonzero(starts.begin > starts.ready)
        gap = (starts.begin - starts.ready)[delayed]
        label = np.full(len(delayed), labels[KERNEL_GAPS])
        is_long = (gap > LONG_GAP_FACTOR * starts.usual_gap_ns) & work.on_device[delayed]
        if uses_host:
            label[is_long] = labels[UNRECORDED]
        else:
            label[gap > starts.usual_gap_ns] = labels[IDLE_DEVICE]
            label[gap > self._steps.typical_ns / _DEVICE_PAUSES_PER_STEP] = labels[DEVICE_PAUSE]
            # A long gap goes to the activity, such as loading data, that the host was in at its middle.
            host_label = take(host.label, host.stretch_at(starts.begin[delayed] - gap // 2), -1)
            in_activity = np.append(self._is_activity(), False)[host_label]
            label = np.where(is_long & in_activity, host_label, label)
        return Pieces(
            node=entry[delayed], label=label, time=gap, calls=np.zeros_like(gap), at=starts.ready[delayed], longest=gap
        )

    def _is_activity(self) -> Mask:
        """By label so far: whether it is a named activity's."""
        return np.array([label.cost in ACTIVITY_COSTS for label in self._labels], bool)

    def _stretches(self, host: HostTimeline, blocking: Blocking, cuts: _HostCuts) -> Iterator[Stretches]:
        """The host's stretches, split where its nodes end and without its waits. They come a block at a time."""
        took_time = blocking.waits.end > cuts.wait_begins
        blocked = (cuts.wait_begins[took_time], blocking.waits.end[took_time])
        bounds = distinct(np.concatenate([host.bounds, cuts.ends, *blocked, *blocking.unknown]))
        untraced, unrecorded = self._labels[UNTRACED], self._labels[UNRECORDED]
        is_activity = self._is_activity()
        previous_label = -1
        for block in blocks(len(bounds) - 1):
            start, end = bounds[:-1][block], bounds[1:][block]
            stretch = host.stretch_at(start)
            label = take(host.label, stretch, untraced)
            label[covering(*blocking.unknown, start) >= 0] = unrecorded

            # An activity is one call, however many events it holds.
            opens_event = take(self._events.start, take(host.row, stretch, -1), NEVER) == start
            opens_label = np.diff(label, prepend=previous_label) != 0
            calls = np.where(is_activity[label], opens_label, opens_event)
            if len(label):
                previous_label = int(label[-1])

            keep = covering(*blocked, start) < 0
            yield Stretches(start[keep], end[keep], label[keep], calls[keep])


def _host_pieces(node: Ints, stretches: Stretches) -> Pieces:
    """A loader's call is many stretches in a row, and goes as one."""
    after_gap = stretches.start != np.roll(stretches.end, 1)
    first = np.flatnonzero(changes(node) | changes(stretches.label) | after_gap)
    time = np.add.reduceat(stretches.end - stretches.start, first)
    return Pieces(
        node=node[first],
        label=stretches.label[first],
        time=time,
        calls=np.add.reduceat(stretches.calls.astype(np.int64), first),
        at=stretches.start[first],
        longest=time,
    )
