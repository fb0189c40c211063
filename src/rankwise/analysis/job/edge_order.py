"""Puts the job's edges into an order in which one pass replays the job: each after all that lead to its source.

The recorded times are nearly such an order. Overlaps and clock errors are pushed forward until they are one, and an
edge that never settles is part of a loop of wrong guesses, and goes.
"""

import numpy as np

from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.graph import ORIGIN
from rankwise.core.arrays import NEVER, Ints, distinct, gathered, index_type, narrowest, positions_of, run_bounds
from rankwise.core.long_arrays import fill_blocks

_MOST_ORDERING_PASSES = 200  # an edge that still points backward after these is taken to be in a loop
_ORDER_KEYS_PER_NS = 4  # leaves room to order nodes that were recorded as ending at the same time


def in_order_of_time(job: Job) -> Ints:
    """The positions of the edges to replay."""
    key, kept = _settled(job)
    position = np.empty(len(key), np.int64)  # by node: its place in the order
    position[np.argsort(key, kind="stable")] = np.arange(len(key))
    return kept[np.argsort(position[job.edges.target[kept]], kind="stable")]


def in_levels(job: Job) -> tuple[Ints, list[int]]:
    """The same by the depth of their targets, and where each depth begins and ends.

    Edges whose targets are equally deep do not depend on each other, and can be taken together.
    """
    kept = _settled(job)[1]
    targets = gathered(job.edges.target, kept)
    depths = _depths(gathered(job.edges.source, kept), targets, len(job.work))
    edge_depth = gathered(depths.astype(narrowest(int(depths.max()))), targets)  # 16 bits sort in linear time
    by_depth = np.argsort(edge_depth, kind="stable")
    return gathered(kept, by_depth), run_bounds(gathered(edge_depth, by_depth))


def _settled(job: Job) -> tuple[Ints, Ints]:
    """A key for each node, and the edges that lead from a lower key to a higher one."""
    edges = job.edges
    key = job.nodes.end * _ORDER_KEYS_PER_NS
    key[ORIGIN] = NEVER
    points_backward = np.empty(len(edges.link), bool)

    def fill(block: slice) -> None:
        points_backward[block] = key.take(edges.source[block]) >= key.take(edges.target[block])

    fill_blocks(len(points_backward), fill)
    backward = np.flatnonzero(points_backward)
    for _ in range(_MOST_ORDERING_PASSES):
        if not len(backward):
            break
        np.maximum.at(key, edges.target[backward], key[edges.source[backward]] + 1)
        # Only an edge from a node that has just moved can point backward now.
        has_moved = np.zeros(len(key), bool)
        has_moved[edges.target[backward]] = True
        candidates = np.flatnonzero(gathered(has_moved, edges.source))
        backward = candidates[key[edges.source[candidates]] >= key[edges.target[candidates]]]
    is_kept = np.ones(len(edges.link), bool)
    is_kept[backward] = False
    return key, positions_of(is_kept)


def _depths(sources: Ints, targets: Ints, nodes: int) -> Ints:
    """By node: the most edges on any path to it. Each round takes the nodes whose sources have all been taken."""
    untaken = np.bincount(targets, minlength=nodes)  # by node: how many of its sources
    first_out = np.append(0, np.cumsum(np.bincount(sources, minlength=nodes)))
    targets_by_source = gathered(targets, np.argsort(sources, kind="stable"))
    depths = np.zeros(nodes, index_type(nodes))
    level, depth = np.flatnonzero(untaken == 0), 0
    while len(level):
        depths[level] = depth
        first, count = first_out[level], first_out[level + 1] - first_out[level]
        ends = np.cumsum(count)
        reached = targets_by_source[np.repeat(first - ends + count, count) + np.arange(ends[-1])].astype(np.intp)
        np.subtract.at(untaken, reached, 1)
        level, depth = distinct(reached[untaken[reached] == 0]), depth + 1
    return depths
