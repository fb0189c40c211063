"""Works out which group ran collectives that do not say: gloo's, old NCCL's, custom kernels, CUDA graphs.

The candidates are the groups in the traces' headers or, with none there, every even split of the world.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.window import Window
from rankwise.core.arrays import Floats, Ints, median, median_along, ordinals
from rankwise.core.collectives import Kind, Members
from rankwise.traces.columns import CommSpec

Sides = dict[int, Ints]  # by recording: its parts, in the order they were called
Partition = dict[int, Members]  # by recording: its group

# Members of one NCCL collective end 1 to 7 us apart on V100s. Ends that stray this little need no second opinion.
_TOGETHER_NS = 4_000
_SLACK_NS = 20_000


class _Fit(NamedTuple):
    groups: dict[Members, list[int]]
    scatter_ns: float  # how far the members' ends stray from a constant clock offset
    start_scatter_ns: float
    impossible: float  # the share of cases in which one member ended before another began


class Membership:
    def __init__(self, window: Window, ruled_out: dict[int, Members]) -> None:
        """`ruled_out` has earlier guesses that failed: by the first part of each, the group that it is not."""
        self._ruled_out = ruled_out
        self._window = window
        self._index = {rank: index for index, rank in enumerate(window.ranks)}
        self._present: dict[Members, list[int]] = {}

    def present(self, members: Members) -> list[int]:
        """The recordings of a group's ranks."""
        if members not in self._present:
            self._present[members] = [self._index[rank] for rank in members if rank in self._index]
        return self._present[members]

    @cached_property
    def partitions(self) -> list[Partition]:
        """Largest groups first, so the world comes first."""
        window = self._window
        world = range(window.world_size)
        declared = dict.fromkeys(members for rec in window.recordings for _, members in rec.summary.header.groups)
        families: dict[tuple[int, int], list[Partition]] = {}
        for members in dict.fromkeys([world, *(declared or _even_splits(window.world_size))]):
            if len(members) < 2 or not (own := self.present(members)):
                continue
            family = families.setdefault((-len(members), members[1] - members[0]), [])
            partition = next((partition for partition in family if partition.keys().isdisjoint(own)), None)
            if partition is None:
                family.append(partition := {})
            partition.update(dict.fromkeys(own, members))
        return [partition for key in sorted(families) for partition in families[key]]

    def split(self, sides: Sides, group_size: int | None) -> Iterator[tuple[Members | None, list[int]]]:
        """Divide the ranks that have one kind of collective among the groups that ran it."""
        usual, start, end = self._matrices(sides)
        left = set(sides)
        wrong = {self._ruled_out.get(int(rows[0])) for rows in sides.values()}

        def may_be(members: Members) -> bool:
            own = self.present(members)
            if len(own) < 2 or members in wrong or group_size not in (None, len(members)) or not left.issuperset(own):
                return False
            counts = ([usual[each] for each in own], [len(sides[each]) for each in own])
            return not self._window.marked or any(map(_alike, counts))

        while left and (fit := self._best_fit(left, may_be, start, end)):
            yield from fit.groups.items()
            left -= {own for members in fit.groups.values() for own in members}
        yield from ((None, [own]) for own in sorted(left))

    def _best_fit(self, left: set[int], may_be: Callable[[Members], bool], start: Floats, end: Floats) -> _Fit | None:
        fits = []
        for partition in self.partitions:
            candidates = dict.fromkeys(partition[own] for own in left if own in partition)
            groups = {members: self.present(members) for members in candidates if may_be(members)}
            if groups:
                fits.append(_measure(groups, start, end))
                if len(fits) == 1 and fits[0].scatter_ns <= _TOGETHER_NS and not fits[0].impossible:
                    break
        possible = [fit for fit in fits if fit.impossible <= 0.1] or sorted(fits, key=lambda fit: fit.impossible)[:1]
        least = min((fit.scatter_ns for fit in possible), default=0)
        # The largest groups win that end about as closely as any, or far more closely than they begin.
        closest = 2 * least + _TOGETHER_NS
        return next((fit for fit in possible if fit.scatter_ns <= max(closest, fit.start_scatter_ns / 8)), None)

    def _matrices(self, sides: Sides) -> tuple[dict[int, int], Floats, Floats]:
        """Each rank's usual count in a step, and its starts and ends by position, NaN in steps with another count."""
        window, parts = self._window, self._window.parts
        inside = {own: rows[parts.step[rows] >= 0] for own, rows in sides.items()}
        counts = {own: np.bincount(parts.step[rows]) for own, rows in inside.items()}
        usual = {own: int(np.ceil(median(count[count > 0]))) for own, count in counts.items()}
        width = min(max(usual.values()), 256)
        start, end = np.full((2, len(window.recordings), len(window.step_numbers) * width), np.nan)
        if window.marked or len(set(usual.values())) == 1:
            for own, rows in inside.items():
                step, position = parts.step[rows], ordinals(parts.step[rows])
                keep = (counts[own][step] == usual[own]) & (position < width)
                column = (step * width + position)[keep]
                start[own, column], end[own, column] = parts.start[rows[keep]], parts.end[rows[keep]]
        return usual, start, end

    def resolve_peers(self, sides: list[tuple[int, CommSpec, int]]) -> list[int | None]:
        """Global peers for sends and recvs that count within an unnamed group, given each one's recording and count.

        The right split is the one under which the sends and the recvs pair off.
        """
        ranks = self._window.ranks

        def peers(partition: Partition) -> list[int | None]:
            return [_peer(ranks[own], spec, spec.members or partition.get(own)) for own, spec, _ in sides]

        def paired(found: list[int | None]) -> float:
            flows: Counter[tuple[Kind, int, int]] = Counter()
            for (own, spec, count), peer in zip(sides, found, strict=True):
                if peer is not None:
                    flows[
                        (spec.kind, ranks[own], peer) if spec.kind is Kind.SEND else (spec.kind, peer, ranks[own])
                    ] += count
            other = {Kind.SEND: Kind.RECV, Kind.RECV: Kind.SEND}
            return sum(
                min(count, flows[other[kind], source, target]) if {source, target} <= self._index.keys() else count / 2
                for (kind, source, target), count in flows.items()
            )

        return max(map(peers, self.partitions or [{}]), key=paired)


def _alike(counts: list[int]) -> bool:
    """Equal, but for kernels that were dropped."""
    return max(counts) - min(counts) <= max(counts) // 4


def _peer(rank: int, spec: CommSpec, members: Members | None) -> int | None:
    if not members or spec.local_peer is None or max(spec.local_peer, spec.local_rank or 0) >= len(members):
        return None
    fits = members[spec.local_peer] != rank and (spec.local_rank is None or members[spec.local_rank] == rank)
    return members[spec.local_peer] if fits else None


def _even_splits(world_size: int) -> Iterator[Members]:
    divisors = [number for number in range(1, world_size + 1) if world_size % number == 0]
    for size in divisors[1:]:
        for stride in divisors:
            if world_size % (size * stride) == 0:
                for block in range(0, world_size, size * stride):
                    yield from (range(first, first + size * stride, stride) for first in range(block, block + stride))


def _measure(groups: dict[Members, list[int]], start: Floats, end: Floats) -> _Fit:
    others = [own for members in groups.values() for own in members[1:]]
    leaders = [members[0] for members in groups.values() for _ in members[1:]]
    apart = end[others] - end[leaders]
    known = ~np.isnan(apart)
    if not known.any():
        return _Fit(groups, 0.0, 0.0, 0.0)
    offset = median_along(apart, 1)[:, None]
    late = np.maximum(start[others] - offset - end[leaders], start[leaders] - end[others] + offset)
    began = start[others] - start[leaders]
    strays = [np.sort(np.abs(gap - median_along(gap, 1)[:, None])[known]) for gap in (apart, began)]
    scatter, start_scatter = (float(stray[: max(int(0.95 * len(stray)), 1)].mean()) for stray in strays)
    return _Fit(groups, scatter, start_scatter, float((late[known] > _SLACK_NS + median(strays[0])).mean()))
