"""Replays the job's graph with chosen durations changed."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from rankwise.analysis.job.model import Job
from rankwise.analysis.rank.dependencies import Link
from rankwise.analysis.rank.graph import ORIGIN, Edges
from rankwise.core.arrays import NEVER, Floats, Ints, Mask, changes, max_by

_EDGES_AT_ONCE = 1 << 16
_MOST_ORDERING_PASSES = 200
_WIDE = 32  # from this many ranks, a NumPy call for each level beats a Python step for each edge


@dataclass(frozen=True)
class Change:
    """Nanoseconds taken off each node, and kinds of dependency dropped."""

    saved: Floats | float = 0.0
    dropped: frozenset[Link] = frozenset()
    instant_launches: bool = False

    def __add__(self, other: "Change") -> "Change":
        return Change(
            self.saved + other.saved, self.dropped | other.dropped, self.instant_launches or other.instant_launches
        )


class Replay:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._edges = _in_order(job)
        self._levels: list[int] | None = None
        if len(job.ranks) >= _WIDE:
            # Edges whose targets are equally deep do not depend on each other, and can be taken together.
            edges = self._edges
            depth = _longest_paths(edges, np.ones_like(edges.delay), len(job.work), start=0)[edges.target]
            order = np.argsort(depth, kind="stable")
            self._edges = Edges(*(column[order] for column in edges))
            self._levels = [*np.flatnonzero(changes(depth[order])).tolist(), len(order)]
        self._inside = np.flatnonzero(job.nodes.step >= 0)
        self.times = self._run(Change())
        self.step_ns = self._step_lengths(self.times)
        self.recorded_step_ns = self._step_lengths(job.nodes.end)

    def step_lengths(self, change: Change) -> Floats:
        return self._step_lengths(self._run(change))

    @cached_property
    def sound_steps(self) -> Mask:
        """The steps to measure on: those in which no rank lost anything, if there are enough of them."""
        steps = self._job.steps
        common = steps.present.sum(0) == steps.present.sum(0)[self._window_peaks]
        whole = common & ~steps.lost_collectives.any(0)
        clean = whole & ~steps.lost_kernels.any(0)
        enough = min(2, int((~steps.opens).sum()))
        return next(
            (own for own in (clean, whole, common) if own.any() and (own & ~steps.opens).sum() >= enough), common
        )

    @cached_property
    def steady_steps(self) -> Mask:
        """Sound steps that follow a sound step, so that nothing carries over into them."""
        sound, opens = self.sound_steps, self._job.steps.opens
        options = ((sound & ~opens & np.roll(sound, 1), 2), (sound & ~opens, 1))
        return next((own for own, least in options if own.sum() >= least), sound)

    @cached_property
    def step_length_ns(self) -> float:
        return max(float(self.step_ns[self.steady_steps].mean()), 1.0)

    @cached_property
    def error(self) -> float:
        """How far the unchanged replay is from the recording, as a share of the step."""
        steps = self.steady_steps
        return float(
            np.abs(self.step_ns - self.recorded_step_ns)[steps].sum() / max(self.recorded_step_ns[steps].sum(), 1)
        )

    @cached_property
    def critical_edges(self) -> Edges:
        """The chain of dependencies that ends each window, last first."""
        edges, job = self._edges, self._job
        arrival = self.times[edges.source] + edges.delay
        binding = np.flatnonzero(arrival == max_by(edges.target, arrival, len(job.work))[edges.target])
        parent = np.full(len(job.work), -1)
        parent[edges.target[binding[::-1]]] = binding[::-1]
        edge_of, source = parent.data, np.ascontiguousarray(edges.source).data
        window = np.cumsum(job.steps.opens)[job.nodes.step[self._inside]]
        chain = []
        for index in range(1, int(job.steps.opens.sum()) + 1):
            nodes = self._inside[window == index]
            node = int(nodes[self.times[nodes].argmax()]) if len(nodes) else ORIGIN
            while (edge := edge_of[node]) >= 0:
                chain.append(edge)
                node = source[edge]
        return Edges(*(column[chain] for column in edges))

    def could_gain(self, change: Change, least_ns: float) -> bool:
        """A quick refusal: no change gains more than it takes off the critical path."""
        path = self.critical_edges
        if change.dropped:
            return bool(np.isin(path.link, list(change.dropped)).any())
        saved = np.broadcast_to(change.saved, self._job.work.shape)[path.target]
        return bool(np.maximum(saved, 0).sum() >= least_ns * self.steady_steps.sum() / 2)

    @cached_property
    def _window_peaks(self) -> Ints:
        """For each step, the step of its window that the most ranks have."""
        window, present = np.cumsum(self._job.steps.opens), self._job.steps.present.sum(0)
        return np.array([np.where(window == own, present, -1).argmax() for own in np.unique(window)])[window - 1]

    def _run(self, change: Change) -> Ints:
        edges = self._edges
        work = np.rint(np.maximum(self._job.work - change.saved, 0)).astype(np.int64)
        weight = work[edges.target] + edges.delay * ((edges.link != Link.LAUNCH) if change.instant_launches else 1)
        if change.dropped:
            weight[np.isin(edges.link, list(change.dropped))] = NEVER // 2
        if self._levels is None:
            return _longest_paths(edges, weight, len(work))
        times = np.full(len(work), NEVER)
        times[ORIGIN] = 0
        for low, high in pairwise(self._levels):
            np.maximum.at(times, edges.target[low:high], times[edges.source[low:high]] + weight[low:high])
        return times

    def _step_lengths(self, times: Ints) -> Floats:
        """A step ends when the last rank has finished all of it, on the host and on the device."""
        steps = self._job.steps
        end = max_by(self._job.nodes.step[self._inside], times[self._inside], len(steps.number))
        known = np.maximum.accumulate(np.where((end > NEVER // 4) | steps.opens, np.arange(len(end)), 0))
        end = np.where(end > NEVER // 4, end, steps.start)[known]
        return (end - np.where(steps.opens, steps.start, np.roll(end, 1))).astype(np.float64)


def _longest_paths(edges: Edges, weight: Ints, nodes: int, start: int = NEVER) -> Ints:
    times = [start] * nodes
    times[ORIGIN] = 0
    for first in range(0, len(weight), _EDGES_AT_ONCE):
        batch = (column[first : first + _EDGES_AT_ONCE].tolist() for column in (edges.source, edges.target, weight))
        for source, target, length in zip(*batch, strict=True):
            if (time := times[source] + length) > times[target]:
                times[target] = time
    return np.array(times)


def _in_order(job: Job) -> Edges:
    """The edges, each after all that lead to its source.

    The recorded times are nearly such an order. Overlaps and clock errors are pushed forward until they are one, and an
    edge that never settles is part of a loop of wrong guesses, and goes.
    """
    edges = job.edges
    key = job.nodes.end * 4
    key[ORIGIN] = NEVER
    for _ in range(_MOST_ORDERING_PASSES):
        backward = np.flatnonzero(key[edges.source] >= key[edges.target])
        if not len(backward):
            break
        np.maximum.at(key, edges.target[backward], key[edges.source[backward]] + 1)
    keep = np.flatnonzero(key[edges.source] < key[edges.target])
    position = np.empty(len(key), np.int64)
    position[np.argsort(key, kind="stable")] = np.arange(len(key))
    keep = keep[np.argsort(position[edges.target[keep]], kind="stable")]
    return Edges(*(column[keep] for column in edges))
