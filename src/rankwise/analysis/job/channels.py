"""Sorts the parts into channels: sets within which every member does the same things in the same order."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.membership import Membership, Sides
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
    sides: Sides
    expected: list[int]  # the recordings that should have a part in each of its collectives
    by_seq: bool = False
    is_guess: bool = False  # its members are inferred from timing


class _Bundle(NamedTuple):
    """One rank's parts that share a description and a stream."""

    own: int
    spec: CommSpec
    lane: int
    rows: Ints


_Shape = tuple[Kind, int | None, int | None, int | None, str]


def find_channels(window: Window, ruled_out: dict[int, Members]) -> list[Channel]:
    membership = Membership(window, ruled_out)
    parts = window.parts
    lanes = int(parts.channel.max(initial=0)) + 2
    key = ((window.owner * len(window.specs) + parts.spec) * lanes + parts.channel + 1) * 2 + (parts.seq >= 0)
    bundles = [
        _Bundle(int(window.owner[rows[0]]), window.specs[parts.spec[rows[0]]], int(parts.channel[rows[0]]), rows)
        for _, rows in groups(key)
    ]
    bundles = [bundle for bundle in bundles if bundle.spec.group_size != 1 and window.world_size > 1]
    pairs = [bundle for bundle in bundles if bundle.spec.kind in POINT_TO_POINT]
    rest = [bundle for bundle in bundles if bundle.spec.kind not in POINT_TO_POINT]
    return [
        *_named(window, membership, [bundle for bundle in rest if bundle.spec.members]),
        *_unnamed(window, membership, [bundle for bundle in rest if not bundle.spec.members]),
        *_point_to_point(window, membership, pairs),
    ]


def _sides(bundles: list[_Bundle]) -> Sides:
    rows: dict[int, list[Ints]] = defaultdict(list)
    for bundle in bundles:
        rows[bundle.own].append(bundle.rows)
    return {own: np.sort(np.concatenate(rows[own])) for own in sorted(rows)}


def _shape(spec: CommSpec) -> _Shape:
    sizes = (None, None) if spec.kind in UNEVEN else (spec.size_bytes, spec.shard_bytes)
    return (spec.kind, *sizes, spec.group_size, spec.kernel if spec.kind is Kind.UNKNOWN else "")


def _named(window: Window, membership: Membership, bundles: list[_Bundle]) -> Iterator[Channel]:
    keyed: dict[tuple[JobGroup, _Shape | None], list[_Bundle]] = defaultdict(list)
    for bundle in bundles:
        has_seq = window.parts.seq[bundle.rows[0]] >= 0
        keyed[JobGroup(bundle.spec.members, bundle.spec.group), None if has_seq else _shape(bundle.spec)].append(bundle)
    for (group, shape), alike in keyed.items():
        sides = _sides(alike)
        by_seq = shape is None and (not alike[0].spec.stamped or _ids_meet(window, alike))
        yield Channel(group, sides, sorted({*membership.present(group.members or ()), *sides}), by_seq)


def _ids_meet(window: Window, bundles: list[_Bundle]) -> bool:
    """Ranks that began recording at different places in the program share no id, and are matched as if unstamped."""
    ids = [np.unique(window.parts.seq[rows]) for rows in _sides(bundles).values()]
    together = np.sort(np.concatenate(ids))
    return all((np.searchsorted(together, own, "right") - np.searchsorted(together, own) > 1).any() for own in ids)


def _unnamed(window: Window, membership: Membership, bundles: list[_Bundle]) -> Iterator[Channel]:
    keyed: dict[tuple[str | None, _Shape | None], list[_Bundle]] = defaultdict(list)
    for bundle in bundles:
        numbered = bundle.spec.group is not None and window.parts.seq[bundle.rows[0]] >= 0
        keyed[bundle.spec.group, None if numbered else _shape(bundle.spec)].append(bundle)
    for (name, shape), alike in keyed.items():
        sides, size = _sides(alike), alike[0].spec.group_size
        if name is not None and len(sides) <= (size or len(sides)):
            # Kineto writes no ranks for an unevenly spaced group. Whoever used its name is in it.
            members = tuple(window.recordings[own].rank for own in sides) if len(sides) == size else None
            yield Channel(JobGroup(members, name), sides, list(sides), by_seq=shape is None)
            continue
        for sides in _by_lane(alike, several_groups=len(membership.partitions) > 1):
            for found, own in membership.split(sides, size):
                yield Channel(
                    JobGroup(found, name),
                    {each: sides[each] for each in own},
                    own,
                    by_seq=shape is None,
                    is_guess=True,
                )


def _by_lane(bundles: list[_Bundle], several_groups: bool) -> list[Sides]:
    """Like collectives on two streams are two groups', if every rank has them on two."""
    lanes: dict[int, set[int]] = defaultdict(set)
    for bundle in bundles:
        lanes[bundle.own].add(bundle.lane)
    counts = {len(own) for own in lanes.values()}
    if not several_groups or len(counts) > 1:
        return [_sides(bundles)]
    order = {own: sorted(used) for own, used in lanes.items()}
    return [_sides([each for each in bundles if each.lane == order[each.own][index]]) for index in range(counts.pop())]


def _point_to_point(window: Window, membership: Membership, bundles: list[_Bundle]) -> Iterator[Channel]:
    local = [(bundle.own, bundle.spec, len(bundle.rows)) for bundle in bundles if bundle.spec.peer is None]
    resolved = iter(membership.resolve_peers(local) if local else ())
    ranks = window.ranks
    keyed: dict[tuple[str | None, int, int], list[_Bundle]] = defaultdict(list)
    for bundle in bundles:
        rank, peer = ranks[bundle.own], next(resolved) if bundle.spec.peer is None else bundle.spec.peer
        if peer is None and window.world_size == 2:
            peer = 1 - rank
        if peer is None or peer == rank:
            yield Channel(JobGroup(None, bundle.spec.group, True), {bundle.own: bundle.rows}, [bundle.own])
        else:
            ends = (rank, peer) if bundle.spec.kind is Kind.SEND else (peer, rank)
            keyed[bundle.spec.group, *ends].append(bundle)
    for (name, source, target), alike in keyed.items():
        members = (min(source, target), max(source, target))
        by_seq = all(bundle.spec.stamped for bundle in alike) and _ids_meet(window, alike)
        yield Channel(JobGroup(members, name, True), _sides(alike), membership.present(members), by_seq)
