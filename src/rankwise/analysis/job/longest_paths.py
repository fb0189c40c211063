"""Two ways to find the longest path from the origin to every node of the job's graph. Both give the same times.

Each prepares once for a graph, and then takes any weights. `InPairs` runs a Python loop, and suits a job of few ranks,
whose graph is long and narrow. `InLevels` makes a few NumPy calls for each depth of the graph, and suits a wide one.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np

from rankwise.analysis.job.edge_order import in_levels, in_order_of_time
from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.graph import ORIGIN, Edges
from rankwise.core.arrays import NEVER, Ints, changes, gathered, sum_by
from rankwise.core.long_arrays import BLOCK

# From some edges and every node's work, the time from each edge's source's end until its target can end.
Weigh = Callable[[Edges, Ints], Ints]

_RANKS_FOR_LEVELS = 32  # from this many ranks, the NumPy calls for each level beat a Python step for each pair
_EXACT_AS_FLOAT_NS = 2**51  # 26 days. A job spans more if a host's clock was never set
_MOST_PAIRS_IN_LISTS = 500_000  # at 80 bytes each

# `InPairs` keeps its times in a list. These two come first, and each pair then adds one.
_ORIGIN_SLOT, _UNREACHED_SLOT, _FIRST_PAIR_SLOT = range(3)


class LongestPaths(Protocol):
    edges: Edges  # those that are replayed, each after all that lead to its source

    def times(self, work: Ints, weigh: Weigh) -> Ints:
        """By node: when it ends, or about NEVER if no path leads to it. It may write over `work`."""
        ...


def longest_paths_of(job: Job) -> LongestPaths:
    fits_floats = max(job.nodes.end.max(), -job.nodes.end.min()) < _EXACT_AS_FLOAT_NS
    return InPairs(job) if len(job.ranks) < _RANKS_FOR_LEVELS and fits_floats else InLevels(job)


class InPairs:
    """Leaves to Python only the choices between two paths, which are about half as many as the edges.

    A node whose only edge comes from the node before it needs no choice. It ends a known time after its *anchor*, the
    latest node that does need one, and its own edges start from there. The edges into an anchor are compared in pairs:
    the first with the second, the winner with the third, and so on.

    Say that node 5 has edges from nodes 2, 3 and 4, and node 6 only one, from node 5. The first pair sets the path
    through 2 against that through 3. The second sets its winner against the path through 4, which gives node 5's time.
    Node 6 is in no pair: its anchor is node 5.
    """

    def __init__(self, job: Job) -> None:
        self.edges = edges = _in_order(job.edges, in_order_of_time(job))
        nodes = len(job.work)
        is_only_edge = np.bincount(edges.target, minlength=nodes)[edges.target] == 1
        # No change drops an edge of the kind ORDER.
        is_chained = is_only_edge & (edges.source == edges.target - 1) & (edges.link == Dependency.ORDER)
        self._chained = np.flatnonzero(is_chained)
        anchor = np.arange(nodes)
        anchor[edges.target[self._chained]] = ORIGIN
        self._anchor = np.maximum.accumulate(anchor)

        # Each edge after a node's first is the second of a pair. An only edge is paired with itself.
        opens_node = changes(edges.target)
        self._second = second = np.flatnonzero(~is_chained & (~opens_node | is_only_edge))
        first = np.where(is_only_edge[second], second, second - 1)
        continues = ~opens_node[first]  # the first of such a pair is the winner of the pair before it
        self._first = np.where(continues, -1, first)

        pair_slots = _FIRST_PAIR_SLOT + np.arange(len(second))
        slot = np.full(nodes, _UNREACHED_SLOT)
        slot[edges.target[second]] = pair_slots  # the last write to a node stays
        slot[ORIGIN] = _ORIGIN_SLOT
        self._slot = slot[self._anchor]
        self._first_slots = _for_looping(np.where(continues, pair_slots - 1, self._slot[edges.source[first]]))
        self._second_slots = _for_looping(self._slot[edges.source[second]])

    def times(self, work: Ints, weigh: Weigh) -> Ints:
        edges = self.edges
        weight = weigh(edges, work)
        after_anchor = np.zeros(len(work), np.int64)
        after_anchor[edges.target[self._chained]] = weight[self._chained]
        np.cumsum(after_anchor, out=after_anchor)
        after_anchor -= after_anchor.take(self._anchor)
        # Python adds floats faster than large integers. The 0 at the end is for a winner that goes on to the next pair.
        length = np.append(weight + after_anchor.take(edges.source), 0.0)

        slots = [0.0, float(NEVER)]
        first_lengths, second_lengths = length.take(self._first).data, length.take(self._second).data
        for first, first_length, second, second_length in zip(
            self._first_slots, first_lengths, self._second_slots, second_lengths, strict=True
        ):
            by_first, by_second = slots[first] + first_length, slots[second] + second_length
            slots.append(by_first if by_first > by_second else by_second)  # `max` would double the loop's time
        anchor_times = np.maximum(np.fromiter(slots, np.float64, len(slots)), NEVER).astype(np.int64)
        return anchor_times.take(self._slot) + after_anchor


class InLevels:
    """Takes together all the edges whose targets are equally deep."""

    def __init__(self, job: Job) -> None:
        order, level_bounds = in_levels(job)
        self.edges = _in_order(job.edges, order)
        self._batches = _in_batches(level_bounds)
        self._unreached = np.flatnonzero(sum_by(self.edges.target, np.broadcast_to(1, len(order)), len(job.work)) == 0)

    def times(self, work: Ints, weigh: Weigh) -> Ints:
        # Each node's time takes the place of its work, so that it is fetched from memory just once.
        times = work
        times[self._unreached] = NEVER
        times[ORIGIN] = 0
        for bounds in self._batches:
            batch = Edges(*(column[bounds[0] : bounds[-1]] for column in self.edges))
            source, target = batch.source.astype(np.intp), batch.target.astype(np.intp)
            weight = weigh(batch._replace(target=target), times)
            times[target] = NEVER
            for low, high in pairwise(bound - bounds[0] for bound in bounds):
                np.maximum.at(times, target[low:high], times.take(source[low:high]) + weight[low:high])
        return times


def _in_order(edges: Edges, order: Ints) -> Edges:
    return Edges(*(gathered(column, order) for column in edges))


def _for_looping(slots: Ints) -> Sequence[int]:
    """A list is the quickest to go through, and a view takes no more memory."""
    return slots.tolist() if len(slots) <= _MOST_PAIRS_IN_LISTS else slots.data


def _in_batches(level_bounds: list[int]) -> list[list[int]]:
    """The bounds of some levels in a row, for each batch.

    Weights are worked out for a batch at a time, so that they take neither many calls nor much memory.
    """
    batches = [level_bounds[:1]]
    for bound in level_bounds[1:]:
        batches[-1].append(bound)
        if bound - batches[-1][0] >= BLOCK:
            batches.append([bound])
    return batches
