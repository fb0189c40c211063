"""Sorts the parts into channels: sets within which every member does the same things in the same order.

Parts with sequence numbers need one channel for each group. Parts without them are also kept apart by their kind and
size. Sends and recvs have a channel for each direction between two ranks. Where the traces do not give a group's
members or a send's peer, `membership` infers them.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.membership import LocalPeer, Membership, PartsByRecording
from rankwise.analysis.job.window import Window
from rankwise.core.arrays import Ints, groups
from rankwise.core.collectives import POINT_TO_POINT, UNEVEN, Kind, Members
from rankwise.traces.columns import CommSpec


class JobGroup(NamedTuple):
    members: Members | None  # None where the traces do not tell
    name: str | None = None
    point_to_point: bool = False  # then the members are the two ends, lower rank first


class Channel(NamedTuple):
    group: JobGroup
    parts_by_recording: PartsByRecording
    expected: list[int]  # the recordings that should have a part in each of its collectives
    by_seq: bool = False  # sequence numbers tell which parts belong together
    is_guess: bool = False  # its members are inferred from timing

    def all_parts(self) -> Ints:
        return np.concatenate(list(self.parts_by_recording.values()))


class _Bundle(NamedTuple):
    """One rank's parts that share a description and a stream."""

    recording: int
    spec: CommSpec
    lane: int
    has_seq: bool
    rows: Ints


class _CallSignature(NamedTuple):
    """What the members of one collective must agree on."""

    kind: Kind
    size_bytes: int | None
    shard_bytes: int | None
    group_size: int | None
    kernel: str


def find_channels(window: Window, ruled_out: dict[int, Members]) -> list[Channel]:
    membership = Membership(window, ruled_out)
    bundles = [bundle for bundle in _bundles(window) if bundle.spec.group_size != 1 and window.world_size > 1]
    sends_and_recvs = [bundle for bundle in bundles if bundle.spec.kind in POINT_TO_POINT]
    rest = [bundle for bundle in bundles if bundle.spec.kind not in POINT_TO_POINT]
    return [
        *_with_known_members(window, membership, [bundle for bundle in rest if bundle.spec.members]),
        *_with_unknown_members(window, membership, [bundle for bundle in rest if not bundle.spec.members]),
        *_point_to_point(window, membership, sends_and_recvs),
    ]


def _bundles(window: Window) -> Iterator[_Bundle]:
    parts = window.parts
    has_seq = parts.seq >= 0
    lanes = int(parts.channel.max(initial=0)) + 2  # they count from -1
    # The recording, the description, the lane and `has_seq` are packed into one number, which is quick to sort.
    key = ((window.owner * len(window.specs) + parts.spec) * lanes + parts.channel + 1) * 2 + has_seq
    for _, rows in groups(key):
        first = rows[0]
        yield _Bundle(
            recording=int(window.owner[first]),
            spec=window.specs[parts.spec[first]],
            lane=int(parts.channel[first]),
            has_seq=bool(has_seq[first]),
            rows=rows,
        )


def _by_recording(bundles: list[_Bundle]) -> PartsByRecording:
    rows: dict[int, list[Ints]] = defaultdict(list)
    for bundle in bundles:
        rows[bundle.recording].append(bundle.rows)
    return {recording: np.sort(np.concatenate(rows[recording])) for recording in sorted(rows)}


def _signature(spec: CommSpec) -> _CallSignature:
    sizes_agree = spec.kind not in UNEVEN
    return _CallSignature(
        kind=spec.kind,
        size_bytes=spec.size_bytes if sizes_agree else None,
        shard_bytes=spec.shard_bytes if sizes_agree else None,
        group_size=spec.group_size,
        kernel=spec.kernel if spec.kind is Kind.UNKNOWN else "",
    )


def _with_known_members(window: Window, membership: Membership, bundles: list[_Bundle]) -> Iterator[Channel]:
    keyed: dict[tuple[JobGroup, _CallSignature | None], list[_Bundle]] = defaultdict(list)
    for bundle in bundles:
        group = JobGroup(bundle.spec.members, bundle.spec.group)
        keyed[group, None if bundle.has_seq else _signature(bundle.spec)].append(bundle)
    for (group, signature), alike in keyed.items():
        parts = _by_recording(alike)
        expected = sorted({*membership.recordings_of(group.members or ()), *parts})
        by_seq = signature is None and (not alike[0].spec.stamped or _all_share_an_id(window, alike))
        yield Channel(group, parts, expected, by_seq=by_seq)


def _all_share_an_id(window: Window, bundles: list[_Bundle]) -> bool:
    """Whether every rank has an id that another has too.

    Ranks that began recording at different places in the program share no id, and are matched as if unstamped.
    """
    ids_by_rank = [np.unique(window.parts.seq[rows]) for rows in _by_recording(bundles).values()]
    all_ids = np.sort(np.concatenate(ids_by_rank))

    def ranks_with(ids: Ints) -> Ints:
        return np.searchsorted(all_ids, ids, "right") - np.searchsorted(all_ids, ids)

    return all((ranks_with(ids) > 1).any() for ids in ids_by_rank)


def _with_unknown_members(window: Window, membership: Membership, bundles: list[_Bundle]) -> Iterator[Channel]:
    keyed: dict[tuple[str | None, _CallSignature | None], list[_Bundle]] = defaultdict(list)
    for bundle in bundles:
        numbered = bundle.spec.group is not None and bundle.has_seq
        keyed[bundle.spec.group, None if numbered else _signature(bundle.spec)].append(bundle)
    for (name, signature), alike in keyed.items():
        parts, group_size, by_seq = _by_recording(alike), alike[0].spec.group_size, signature is None
        if name is not None and (not group_size or len(parts) <= group_size):
            # Kineto writes no ranks for an unevenly spaced group. Whoever used its name is in it.
            users = tuple(window.recordings[recording].rank for recording in parts)
            group = JobGroup(users if len(users) == group_size else None, name)
            yield Channel(group, parts, expected=list(parts), by_seq=by_seq)
            continue
        for lane_parts in _by_lane(alike, several_groups=len(membership.partitions) > 1):
            for members, recordings in membership.split(lane_parts, group_size):
                yield Channel(
                    group=JobGroup(members, name),
                    parts_by_recording={recording: lane_parts[recording] for recording in recordings},
                    expected=recordings,
                    by_seq=by_seq,
                    is_guess=True,
                )


def _by_lane(bundles: list[_Bundle], several_groups: bool) -> list[PartsByRecording]:
    """Like collectives on two streams are two groups', if every rank has them on two."""
    lanes: dict[int, set[int]] = defaultdict(set)
    for bundle in bundles:
        lanes[bundle.recording].add(bundle.lane)
    lane_counts = {len(used) for used in lanes.values()}
    if not several_groups or len(lane_counts) > 1:
        return [_by_recording(bundles)]
    # A stream's number may differ between ranks, so each rank's n-th lane goes with the others' n-th.
    ordered = {recording: sorted(used) for recording, used in lanes.items()}
    return [
        _by_recording([bundle for bundle in bundles if bundle.lane == ordered[bundle.recording][index]])
        for index in range(lane_counts.pop())
    ]


def _point_to_point(window: Window, membership: Membership, bundles: list[_Bundle]) -> Iterator[Channel]:
    local_peers = [
        LocalPeer(bundle.recording, bundle.spec, calls=len(bundle.rows))
        for bundle in bundles
        if bundle.spec.peer is None
    ]
    resolved = iter(membership.resolve_peers(local_peers) if local_peers else ())
    ranks = window.ranks
    keyed: dict[tuple[str | None, int, int], list[_Bundle]] = defaultdict(list)
    for bundle in bundles:
        rank = ranks[bundle.recording]
        peer = next(resolved) if bundle.spec.peer is None else bundle.spec.peer
        if peer is None and window.world_size == 2:
            peer = 1 - rank
        if peer is None or peer == rank:
            group = JobGroup(members=None, name=bundle.spec.group, point_to_point=True)
            yield Channel(group, {bundle.recording: bundle.rows}, expected=[bundle.recording])
        else:
            source, target = (rank, peer) if bundle.spec.kind is Kind.SEND else (peer, rank)
            keyed[bundle.spec.group, source, target].append(bundle)
    for (name, source, target), alike in keyed.items():
        members = (min(source, target), max(source, target))
        yield Channel(
            group=JobGroup(members, name, point_to_point=True),
            parts_by_recording=_by_recording(alike),
            expected=membership.recordings_of(members),
            by_seq=all(bundle.spec.stamped for bundle in alike) and _all_share_an_id(window, alike),
        )
