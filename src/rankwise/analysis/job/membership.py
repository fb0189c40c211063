"""Works out which group ran collectives that do not say: gloo's, old NCCL's, custom kernels, CUDA graphs.

The candidates are the groups in the traces' headers or, with none there, every even split of the world. They are
gathered into partitions, such as "all the tensor-parallel groups". The members of a real group end each collective
together, so each partition is scored by how steady the distance between its members' ends is. The largest groups that
score about as well as any are chosen.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.window import Window
from rankwise.core.arrays import Floats, Ints, median, median_along, ordinals
from rankwise.core.collectives import Kind, Members, mesh_shapes
from rankwise.traces.columns import CommSpec

PartsByRecording = dict[int, Ints]  # each recording's parts, in the order they were called
Partition = dict[int, Members]  # by recording: its group

# Members of one NCCL collective end 1 to 7 us apart on V100s. Ends that stray this little need no second opinion.
_TOGETHER_NS = 4_000
_SLACK_NS = 20_000  # a member must end this long before another begins, beyond the scatter, for that to be impossible
_MOST_IMPOSSIBLE_SHARE = 0.1  # groups with more impossible cases are taken only for want of others
_TIE_RATIO = 2  # a scatter within this ratio of the least is about as good
_STARTS_TO_ENDS = 8  # members whose starts stray this many times more than their ends are held together by something
_SCATTER_KEPT_SHARE = 0.95  # the scatter leaves out the largest deviations
_MOST_PARTS_PER_STEP = 256  # compared on each rank, which bounds the matrices
_MOST_DROPPED_SHARE = 0.25  # how far the members' numbers of parts may differ, since the profiler drops kernels


class LocalPeer(NamedTuple):
    """A rank's sends or recvs that give their peer only by its position in a group."""

    recording: int
    spec: CommSpec
    calls: int


class _PartTimes(NamedTuple):
    """A row for each recording, and a column for each position in each step. NaN in steps with an unusual count."""

    start: Floats
    end: Floats
    usual_count: dict[int, int]  # by recording: its parts in a step


class _Fit(NamedTuple):
    groups: dict[Members, list[int]]  # with their recordings
    scatter_ns: float = 0.0  # how far the members' ends stray from a constant clock offset
    start_scatter_ns: float = 0.0
    impossible: float = 0.0  # the share of cases in which one member ended before another began


class Membership:
    def __init__(self, window: Window, ruled_out: dict[int, Members]) -> None:
        """`ruled_out` has earlier guesses that failed: by the first part of each, the group that it is not."""
        self._ruled_out = ruled_out
        self._window = window
        self._recording_of = {rank: index for index, rank in enumerate(window.ranks)}
        self._known_recordings: dict[Members, list[int]] = {}

    def recordings_of(self, members: Members) -> list[int]:
        """The recordings of those of a group's ranks that have one."""
        if members not in self._known_recordings:
            recording_of = self._recording_of
            self._known_recordings[members] = [recording_of[rank] for rank in members if rank in recording_of]
        return self._known_recordings[members]

    @cached_property
    def partitions(self) -> list[Partition]:
        """Sets of disjoint groups with one size and stride. Largest groups first, so the world comes first."""
        window = self._window
        world = range(window.world_size)
        declared = dict.fromkeys(
            members for recording in window.recordings for _, members in recording.summary.header.groups
        )
        by_size_and_stride: dict[tuple[int, int], list[Partition]] = {}
        for members in dict.fromkeys([world, *(declared or _even_splits(window.world_size))]):
            recordings = self.recordings_of(members)
            if len(members) < 2 or not recordings:
                continue
            alike = by_size_and_stride.setdefault((-len(members), members[1] - members[0]), [])
            partition = next((partition for partition in alike if partition.keys().isdisjoint(recordings)), None)
            if partition is None:
                partition = {}
                alike.append(partition)
            partition.update(dict.fromkeys(recordings, members))
        return [partition for key in sorted(by_size_and_stride) for partition in by_size_and_stride[key]]

    def split(self, parts: PartsByRecording, group_size: int | None) -> Iterator[tuple[Members | None, list[int]]]:
        """Divides the recordings that have one kind of collective among the groups that ran it.

        Gives each group's members and recordings. A recording that fits no group comes alone, with None.
        """
        times = self._part_times(parts)
        unplaced = set(parts)
        ruled_out = {self._ruled_out.get(int(rows[0])) for rows in parts.values()}

        def is_candidate(members: Members) -> bool:
            recordings = self.recordings_of(members)
            if len(recordings) < 2 or members in ruled_out or group_size not in (None, len(members)):
                return False
            if not unplaced.issuperset(recordings):
                return False
            if not self._window.marked:
                return True
            counts_in_a_step = [times.usual_count[recording] for recording in recordings]
            counts_in_all = [len(parts[recording]) for recording in recordings]
            return _nearly_equal(counts_in_a_step) or _nearly_equal(counts_in_all)

        while unplaced:
            fit = self._best_fit(unplaced, is_candidate, times)
            if fit is None:
                break
            yield from fit.groups.items()
            unplaced -= {recording for recordings in fit.groups.values() for recording in recordings}
        for recording in sorted(unplaced):
            yield None, [recording]

    def _best_fit(self, unplaced: set[int], is_candidate: Callable[[Members], bool], times: _PartTimes) -> _Fit | None:
        fits = []
        for partition in self.partitions:
            in_partition = dict.fromkeys(partition[recording] for recording in unplaced if recording in partition)
            groups = {members: self.recordings_of(members) for members in in_partition if is_candidate(members)}
            if groups:
                fits.append(_measure(groups, times))
                if len(fits) == 1 and fits[0].scatter_ns <= _TOGETHER_NS and not fits[0].impossible:
                    break
        if not fits:
            return None
        possible = [fit for fit in fits if fit.impossible <= _MOST_IMPOSSIBLE_SHARE]
        if not possible:
            possible = [min(fits, key=lambda fit: fit.impossible)]
        # The largest groups win that end about as closely as any, or far more closely than they begin.
        close_ns = _TIE_RATIO * min(fit.scatter_ns for fit in possible) + _TOGETHER_NS
        return next(
            (fit for fit in possible if fit.scatter_ns <= max(close_ns, fit.start_scatter_ns / _STARTS_TO_ENDS)), None
        )

    def _part_times(self, parts_by_recording: PartsByRecording) -> _PartTimes:
        window, parts, steps = self._window, self._window.parts, len(self._window.step_numbers)
        rows = np.concatenate(list(parts_by_recording.values()))
        rows = rows[parts.step[rows] >= 0]
        owner, step = window.owner[rows], parts.step[rows]
        counts = np.bincount(owner * steps + step, minlength=len(window.recordings) * steps).reshape(-1, steps)
        usual_counts = np.ceil(np.nan_to_num(median_along(np.where(counts > 0, counts, np.nan), 1))).astype(np.int64)
        usual = {recording: int(usual_counts[recording]) for recording in parts_by_recording}
        width = min(max(usual.values()), _MOST_PARTS_PER_STEP)
        start, end = np.full((2, len(window.recordings), steps * width), np.nan)
        if window.marked or len(set(usual.values())) == 1:
            position = ordinals(owner * steps + step)
            keep = (counts[owner, step] == usual_counts[owner]) & (position < width)
            cells = (owner[keep], (step * width + position)[keep])
            start[cells], end[cells] = parts.start[rows[keep]], parts.end[rows[keep]]
        return _PartTimes(start, end, usual)

    def resolve_peers(self, local_peers: list[LocalPeer]) -> list[int | None]:
        """The global rank of each of these peers.

        The right partition is the one under which the sends and the recvs pair off.
        """
        ranks = self._window.ranks

        def peers_under(partition: Partition) -> list[int | None]:
            return [
                _global_peer(ranks[recording], spec, spec.members or partition.get(recording))
                for recording, spec, _ in local_peers
            ]

        def paired_calls(peers: list[int | None]) -> float:
            calls: Counter[tuple[Kind, int, int]] = Counter()
            for local, peer in zip(local_peers, peers, strict=True):
                if peer is not None:
                    rank = ranks[local.recording]
                    source, target = (rank, peer) if local.spec.kind is Kind.SEND else (peer, rank)
                    calls[local.spec.kind, source, target] += local.calls
            paired = 0.0
            for (kind, source, target), count in calls.items():
                if source in self._recording_of and target in self._recording_of:
                    opposite = Kind.RECV if kind is Kind.SEND else Kind.SEND
                    paired += min(count, calls[opposite, source, target])
                else:  # the other end has no trace, so these may or may not pair off
                    paired += count / 2
            return paired

        return max(map(peers_under, self.partitions or [{}]), key=paired_calls)


def _nearly_equal(counts: list[int]) -> bool:
    return max(counts) - min(counts) <= _MOST_DROPPED_SHARE * max(counts)


def _global_peer(rank: int, spec: CommSpec, members: Members | None) -> int | None:
    """The peer, if the rank's call was in this group. None if it cannot have been."""
    if not members or spec.local_peer is None or max(spec.local_peer, spec.local_rank or 0) >= len(members):
        return None
    fits = members[spec.local_peer] != rank and (spec.local_rank is None or members[spec.local_rank] == rank)
    return members[spec.local_peer] if fits else None


def _even_splits(world_size: int) -> Iterator[Members]:
    """Every group that a device mesh over this many ranks can have."""
    for size, stride in mesh_shapes(world_size):
        for block in range(0, world_size, size * stride):
            yield from (range(first, first + size * stride, stride) for first in range(block, block + stride))


def _measure(groups: dict[Members, list[int]], times: _PartTimes) -> _Fit:
    """Sets every other member of each group against its first one."""
    start, end = times.start, times.end
    others = [recording for recordings in groups.values() for recording in recordings[1:]]
    firsts = [recordings[0] for recordings in groups.values() for _ in recordings[1:]]
    ends_apart = end[others] - end[firsts]
    known = ~np.isnan(ends_apart)
    if not known.any():
        return _Fit(groups)

    def sorted_deviations(apart: Floats) -> Floats:
        return np.sort(np.abs(apart - median_along(apart, 1)[:, None])[known])

    def scatter(deviations: Floats) -> float:
        return float(deviations[: max(int(_SCATTER_KEPT_SHARE * len(deviations)), 1)].mean())

    offset = median_along(ends_apart, 1)[:, None]
    # From the end of one member's part to the start of the other's. It is negative where they overlap, as they must.
    gap = np.maximum(start[others] - offset - end[firsts], start[firsts] - end[others] + offset)
    end_deviations = sorted_deviations(ends_apart)
    return _Fit(
        groups=groups,
        scatter_ns=scatter(end_deviations),
        start_scatter_ns=scatter(sorted_deviations(start[others] - start[firsts])),
        impossible=float((gap[known] > _SLACK_NS + median(end_deviations)).mean()),
    )
