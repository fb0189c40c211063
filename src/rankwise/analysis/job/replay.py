"""Replays the job's graph with chosen durations changed.

A node is a stretch of work on one rank, and an edge says that one node cannot begin before another has ended. So

    end[node] = max(end[source] + delay, over the node's edges) + work[node]

which makes each end the longest path from the origin. The edges are sorted once, and a replay is one pass over them.
Waiting is no input, so a rank that becomes faster shortens the others' waits by just as much as their dependencies
allow. A change's gain is the step's length without it, less the step's length with it.

tests/analysis/test_replay_example.py works through a small example.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from isal.isal_zlib import crc32

from rankwise.analysis.job.longest_paths import longest_paths_of
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.rank.dependencies import Dependency
from rankwise.analysis.rank.graph import Edges
from rankwise.core.arrays import (
    NEVER,
    Floats,
    Ints,
    Mask,
    argmax_by,
    gathered,
    index_type,
    max_by,
    positions_of,
    running_max,
    take,
)
from rankwise.core.long_arrays import blocks, fill_blocks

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
            saved=_sum(self.saved, other.saved),
            dropped=self.dropped | other.dropped,
            instant_launches=self.instant_launches or other.instant_launches,
            held=_sum(self.held, other.held),
            delayed=_sum(self.delayed, other.delayed),
        )


NO_CHANGE = Change()


def _sum(one: Floats | float, other: Floats | float) -> Floats | float:
    """Most changes leave most fields at 0, and adding that need not copy a value for each node."""
    if isinstance(one, float) and not one:
        return other
    return one if isinstance(other, float) and not other else one + other


class Replay:
    """`times` has each node's end and `step_ns` each step's length, with nothing changed.

    `job` is the job with its edges in the order that they are replayed. Using that one saves a copy of them.
    """

    def __init__(self, job: Job) -> None:
        self._paths = longest_paths_of(job)
        self.job = replace(job, edges=self._paths.edges)
        self._run_of_step = np.cumsum(job.steps.opens) - 1
        # What a step lasts beyond its last node, as in a trace of the device alone, stays as it is.
        self._tail = job.steps.end - self._step_ends(job.nodes.end)
        self.times = self._run(self._work(NO_CHANGE), NO_CHANGE)
        self.step_ns = self._step_lengths(self.times)
        self._cache = {_cache_key(NO_CHANGE): self.step_ns}

    def step_lengths(self, change: Change) -> Floats:
        """By step: its length once the change is made."""
        key = _cache_key(change)
        if key not in self._cache:
            self._cache[key] = self._step_lengths(self._run(self._work(change), change))
        return self._cache[key]

    def outcome(self, change: Change) -> tuple[Ints, Ints]:
        """By node: its work and when it ends, once the change is made."""
        work = self._work(change)
        return work, self.times if change is NO_CHANGE else self._run(work.copy(), change)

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
        if self.job.steps.opens[steps.steady].any():  # measured from another start, with another path
            return True
        if change.dropped and np.isin(path.link, list(change.dropped)).any():
            return True
        saved = np.broadcast_to(change.saved, self.job.work.shape)[path.target]
        return bool(np.maximum(saved, 0).sum() >= least_ns * steps.steady.sum() / 2)

    def binding_sources(self, times: Ints, wanted: Mask) -> Ints:
        """For the wanted nodes, the node of the same trace that held each back longest. Otherwise -1."""
        trace = self.job.node_trace
        source, target, delay, _ = (column[wanted[self.job.edges.target]] for column in self.job.edges)
        within = trace[source] == trace[target]
        source, target, ready = source[within], target[within], (times[source] + delay)[within]
        return take(source, argmax_by(target, ready, len(times)), -1)

    @cached_property
    def critical_edges(self) -> Edges:
        """The chain of dependencies that ends each run of steps, last first."""
        edges, job = self.job.edges, self.job

        def ready(block: slice) -> Ints:
            return self.times.take(edges.source[block]) + edges.delay[block]

        # A node's critical edge is the first of those that let it begin no sooner than it does.
        begins = np.full(len(job.work), NEVER)
        for block in blocks(len(edges.link)):
            np.maximum.at(begins, edges.target[block], ready(block))
        critical_edge = np.full(len(job.work), -1, index_type(len(edges.link)))
        for block in reversed(list(blocks(len(edges.link)))):  # backward, since the last write to a node stays
            is_binding = ready(block) == begins.take(edges.target[block])
            binding = block.start + np.flatnonzero(is_binding)[::-1]
            critical_edge[edges.target[binding]] = binding
        del begins

        nodes = positions_of(job.nodes.step >= 0)
        runs = int(self._run_of_step[-1]) + 1
        last_of_run = argmax_by(
            gathered(self._run_of_step, gathered(job.nodes.step, nodes)), gathered(self.times, nodes), runs
        )
        # Item by item, memoryviews are quicker than arrays.
        edge_into, source_of = critical_edge.data, edges.source.data
        chain = []
        for node in nodes[last_of_run[last_of_run >= 0]].tolist():
            while (edge := edge_into[node]) >= 0:
                chain.append(edge)
                edge_into[node] = -1  # a later run's chain stops where it meets this one
                node = source_of[edge]
        return Edges(*(column[chain] for column in edges))

    def _work(self, change: Change) -> Ints:
        """What lies outside the steps stays as recorded, or the first step would be credited with its savings."""
        job, work = self.job, np.empty(len(self.job.work), np.int64)
        saved, held, delayed = (np.broadcast_to(ns, work.shape) for ns in (change.saved, change.held, change.delayed))

        def fill(block: slice) -> None:
            left = np.maximum(job.work[block] - np.where(job.nodes.step[block] >= 0, saved[block], 0), 0)
            work[block] = np.rint(left + held[block] + delayed[block])

        fill_blocks(len(work), fill)
        return work

    def _run(self, work: Ints, change: Change) -> Ints:
        """By node: when it ends. It may write over `work`."""
        return self._paths.times(work, partial(_weights, change=change))

    def _step_ends(self, times: Ints) -> Ints:
        """A step ends when the last rank has finished all of it, and no sooner than the step before it."""
        steps = self.job.steps
        end = max_by(self.job.nodes.step, times, len(steps.number) + 1)[:-1]  # the last is for step -1
        return running_max(np.where(steps.opens & (end < _UNREACHED), steps.begin, end), self._run_of_step)

    def _step_lengths(self, times: Ints) -> Floats:
        """A run's first step begins as recorded, and each later one where the step before it ends."""
        steps = self.job.steps
        end = self._step_ends(times) + self._tail
        end = running_max(np.where(steps.opens, np.maximum(end, steps.begin), end), self._run_of_step)
        begin = np.where(steps.opens, steps.begin, np.roll(end, 1))
        return (end - begin).astype(np.float64)


def _weights(edges: Edges, work: Ints, change: Change) -> Ints:
    """By edge: from its source's end until its target can end."""
    delay = np.where(edges.link == Dependency.LAUNCH.value, 0, edges.delay) if change.instant_launches else edges.delay
    weight = work.take(edges.target) + delay
    for link in change.dropped:
        weight[edges.link == link.value] = _DROPPED
    if isinstance(change.held, np.ndarray):
        weight[(edges.link == Dependency.UNRECORDED.value) & (change.held[edges.target] > 0)] = _DROPPED
    return weight


def _cache_key(change: Change) -> tuple[object, ...]:
    times = (change.saved, change.held, change.delayed)
    digests = ((float(np.sum(ns)), crc32(np.ascontiguousarray(ns).data)) for ns in times)
    return *digests, change.dropped, change.instant_launches
