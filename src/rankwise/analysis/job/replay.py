"""Replays the job's graph with chosen durations changed.

A node is a stretch of work on one rank, and an edge says that one node cannot begin before another has ended. So

    end[node] = max(end[source] + delay, over the node's edges) + work[node]

which makes each end the longest path from the origin. The edges are sorted once, and a replay is one pass over them.
Waiting is no input, so a rank that becomes faster shortens the others' waits by just as much as their dependencies
allow. A change's gain is the step's length without it, less the step's length with it.

tests/analysis/test_replay_example.py works through a small example.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from rankwise.analysis.job.model import Job
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.graph import ORIGIN, Edges
from rankwise.core.arrays import NEVER, Floats, Ints, Mask, argmax_by, max_by, run_bounds, running_max, take

_MOST_ORDERING_PASSES = 200  # an edge that still points backward after these is taken to be in a loop
_ORDER_KEYS_PER_NS = 4  # leaves room to order nodes that were recorded as ending at the same time
_RANKS_TO_VECTORISE = 32  # from this many ranks, a NumPy call for each level beats a Python step for each edge
_DROPPED = NEVER // 2  # as an edge's weight: so low that the edge holds nothing back, and still safe to add
_UNREACHED = NEVER // 4  # a time below this came through a dropped edge, or through none


@dataclass(frozen=True)
class Change:
    """Nanoseconds taken off each node, and kinds of dependency dropped."""

    saved: Floats | float = 0.0
    dropped: frozenset[Dependency] = frozenset()
    instant_launches: bool = False
    held: Floats | float = 0.0  # by node: waiting for another rank that is to count as its own time instead
    delayed: Floats | float = 0.0  # by node: time added to it, whatever is taken off

    def __add__(self, other: "Change") -> "Change":
        return Change(
            saved=self.saved + other.saved,
            dropped=self.dropped | other.dropped,
            instant_launches=self.instant_launches or other.instant_launches,
            held=self.held + other.held,
            delayed=self.delayed + other.delayed,
        )


NO_CHANGE = Change()


class Replay:
    """`times` has each node's end and `step_ns` each step's length, with nothing changed."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._edges = _in_dependency_order(job)
        self._level_bounds: list[int] | None = None
        if len(job.ranks) >= _RANKS_TO_VECTORISE:
            self._edges, self._level_bounds = _in_levels(self._edges, nodes=len(job.work))
        self._nodes_in_steps = np.flatnonzero(job.nodes.step >= 0)
        self._run_of_step = np.cumsum(job.steps.opens) - 1
        # What a step lasts beyond its last node, as in a trace of the device alone, stays as it is.
        self._tail = job.steps.end - self._step_ends(job.nodes.end)
        work = self._work(NO_CHANGE)
        self.times = self._run(work, NO_CHANGE)
        self.step_ns = self._step_lengths(self.times)
        self._cache = {_cache_key(work, NO_CHANGE): self.step_ns}

    def step_lengths(self, change: Change) -> Floats:
        """By step: its length once the change is made."""
        work = self._work(change)
        key = _cache_key(work, change)
        if key not in self._cache:
            self._cache[key] = self._step_lengths(self._run(work, change))
        return self._cache[key]

    def outcome(self, change: Change) -> tuple[Ints, Ints]:
        """By node: its work and when it ends, once the change is made."""
        work = self._work(change)
        return work, self.times if change is NO_CHANGE else self._run(work, change)

    def gain_ns(self, steps: StepSet, change: Change, given: Change = NO_CHANGE, *, sporadic: bool = False) -> float:
        """What the change takes off the mean step of one kind, once `given` is done. It is at most that step.

        A change that bears on every step is measured on the steady ones, and credited to the rest as well. A
        `sporadic` one is measured on all of them, since how often it strikes is part of its worth.
        """
        length = steps.all_lengths_ns
        saving = np.minimum(self.step_lengths(given) - self.step_lengths(given + change), length)
        if not sporadic:
            saving = np.where(steps.steady, saving, np.minimum(saving[steps.steady].mean(), length))
        return float(saving[steps.whole].mean())

    def could_gain(self, steps: StepSet, change: Change, least_ns: float) -> bool:
        """A quick refusal: no change gains more than it takes off the critical path."""
        path = self.critical_edges
        if self._job.steps.opens[steps.steady].any():  # measured from another start, with another path
            return True
        if change.dropped and np.isin(path.link, list(change.dropped)).any():
            return True
        saved = np.broadcast_to(change.saved, self._job.work.shape)[path.target]
        return bool(np.maximum(saved, 0).sum() >= least_ns * steps.steady.sum() / 2)

    def binding_sources(self, times: Ints, wanted: Mask) -> Ints:
        """For the wanted nodes, the node of the same trace that held each back longest. Otherwise -1."""
        trace = self._job.node_trace
        source, target, delay, _ = (column[wanted[self._edges.target]] for column in self._edges)
        within = trace[source] == trace[target]
        source, target, ready = source[within], target[within], (times[source] + delay)[within]
        return take(source, argmax_by(target, ready, len(times)), -1)

    @cached_property
    def critical_edges(self) -> Edges:
        """The chain of dependencies that ends each run of steps, last first."""
        edges, job = self._edges, self._job
        # A node's critical edge is the first of those that let it begin no sooner than it does.
        ready = self.times[edges.source] + edges.delay
        binding = np.flatnonzero(ready == max_by(edges.target, ready, len(job.work))[edges.target])
        critical_edge = np.full(len(job.work), -1)
        critical_edge[edges.target[binding[::-1]]] = binding[::-1]  # reversed, since the last write to a node stays

        nodes = self._nodes_in_steps
        runs = int(self._run_of_step[-1]) + 1
        last_of_run = argmax_by(self._run_of_step[job.nodes.step[nodes]], self.times[nodes], runs)
        # Item by item, memoryviews are quicker than arrays.
        edge_into, source_of = critical_edge.data, np.ascontiguousarray(edges.source).data
        chain = []
        for node in nodes[last_of_run[last_of_run >= 0]].tolist():
            while (edge := edge_into[node]) >= 0:
                chain.append(edge)
                edge_into[node] = -1  # a later run's chain stops where it meets this one
                node = source_of[edge]
        return Edges(*(column[chain] for column in edges))

    def _work(self, change: Change) -> Ints:
        """What lies outside the steps stays as recorded, or the first step would be credited with its savings."""
        saved = np.where(self._job.nodes.step >= 0, change.saved, 0)
        return np.rint(np.maximum(self._job.work - saved, 0) + change.held + change.delayed).astype(np.int64)

    def _run(self, work: Ints, change: Change) -> Ints:
        """By node: when it ends."""
        edges = self._edges
        delay = np.where(edges.link == Dependency.LAUNCH, 0, edges.delay) if change.instant_launches else edges.delay
        weight = work[edges.target] + delay
        if change.dropped:
            weight[np.isin(edges.link, list(change.dropped))] = _DROPPED
        if isinstance(change.held, np.ndarray):
            weight[(edges.link == Dependency.UNRECORDED) & (change.held[edges.target] > 0)] = _DROPPED
        if self._level_bounds is None:
            return _longest_paths(edges, weight, len(work))
        times = np.full(len(work), NEVER)
        times[ORIGIN] = 0
        for low, high in pairwise(self._level_bounds):
            np.maximum.at(times, edges.target[low:high], times[edges.source[low:high]] + weight[low:high])
        return times

    def _step_ends(self, times: Ints) -> Ints:
        """A step ends when the last rank has finished all of it, and no sooner than the step before it."""
        steps, nodes = self._job.steps, self._nodes_in_steps
        end = max_by(self._job.nodes.step[nodes], times[nodes], len(steps.number))
        return running_max(np.where(steps.opens & (end < _UNREACHED), steps.begin, end), self._run_of_step)

    def _step_lengths(self, times: Ints) -> Floats:
        """A run's first step begins as recorded, and each later one where the step before it ends."""
        steps = self._job.steps
        end = self._step_ends(times) + self._tail
        end = running_max(np.where(steps.opens, np.maximum(end, steps.begin), end), self._run_of_step)
        begin = np.where(steps.opens, steps.begin, np.roll(end, 1))
        return (end - begin).astype(np.float64)


def _cache_key(work: Ints, change: Change) -> tuple[bytes, frozenset[Dependency], bool]:
    return hashlib.sha256(work.data).digest(), change.dropped, change.instant_launches


def _longest_paths(edges: Edges, weight: Ints, nodes: int, start: int = NEVER) -> Ints:
    """By node: the longest path to it from the origin. The edges must be in dependency order."""
    times = [start] * nodes
    times[ORIGIN] = 0
    for source, target, length in zip(edges.source.data, edges.target.data, weight.data, strict=True):
        time = times[source] + length
        if time > times[target]:
            times[target] = time
    return np.array(times, np.int64)


def _in_levels(edges: Edges, nodes: int) -> tuple[Edges, list[int]]:
    """The edges by the depth of their targets, and where each depth begins and ends.

    Edges whose targets are equally deep do not depend on each other, and can be taken together.
    """
    depth = _longest_paths(edges, np.ones_like(edges.delay), nodes, start=0)[edges.target]
    order = np.argsort(depth, kind="stable")
    return Edges(*(column[order] for column in edges)), run_bounds(depth[order])


def _in_dependency_order(job: Job) -> Edges:
    """The edges, each after all that lead to its source.

    The recorded times are nearly such an order. Overlaps and clock errors are pushed forward until they are one, and an
    edge that never settles is part of a loop of wrong guesses, and goes.
    """
    edges = job.edges
    key = job.nodes.end * _ORDER_KEYS_PER_NS
    key[ORIGIN] = NEVER
    for _ in range(_MOST_ORDERING_PASSES):
        backward = np.flatnonzero(key[edges.source] >= key[edges.target])
        if not len(backward):
            break
        np.maximum.at(key, edges.target[backward], key[edges.source[backward]] + 1)
    keep = np.flatnonzero(key[edges.source] < key[edges.target])
    position = np.empty(len(key), np.int64)  # by node: its place in the order
    position[np.argsort(key, kind="stable")] = np.arange(len(key))
    keep = keep[np.argsort(position[edges.target[keep]], kind="stable")]
    return Edges(*(column[keep] for column in edges))
