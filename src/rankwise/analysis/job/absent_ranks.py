"""Finds the time that collectives spend waiting for members that have no trace.

Matching tells a wait from a transfer by the last arrival that it can see. Where a member has no trace, waiting for it
passes as transfer. It shows as an excess over like collectives: those at the same place on the rank's peers or, failing
that, the quicker ones of the same kind and size.
"""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.layout import Layout
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import Change
from rankwise.analysis.results import GroupPurpose
from rankwise.core.arrays import Floats, Ints, Mask, ordinals, quantile_by, row_numbers
from rankwise.core.collectives import Kind, Members

# Up to these multiples of the usual time, a collective is all transfer: where the usual time is other groups', and
# where it is only that of the quicker places in its own group.
_LIKE_OTHER_GROUPS, _LIKE_ITS_OWN, _LIKE_ITS_OWN_ONCE = 1.2, 1.25, 2.0
_QUICKER = 0.2
_LEAST_ON_A_CPU = 0.2  # of the step, in one collective


class AbsentWaits(NamedTuple):
    """By share."""

    wait: Floats
    held_up: Floats  # the part of it that the layout does not call for, as a pipeline does for its bubble
    late: Floats  # the part of that which cannot be a late start
    has_no_like: Mask  # no other group shows its usual time, so that the rest of its transfer may be waiting too
    unchecked: Mask  # nor does any group that has all its traces

    def removed(self, job: Job) -> Change:
        return Change(job.by_node(self.wait))


def find_absent_waits(job: Job, layout: Layout) -> AbsentWaits:
    parts, collectives = job.parts, job.collectives
    inside = (parts.step >= 0) & ~collectives.partial[parts.collective]
    complete = collectives.complete[parts.collective]
    lacking = inside & ~complete
    if not 1 < len(job.ranks) < job.world_size or not lacking.any():
        none = np.zeros(len(inside))
        return AbsentWaits(wait=none, held_up=none, late=none, has_no_like=none > 0, unchecked=none > 0)

    group, group_size = collectives.group[parts.collective], collectives.group_size[parts.collective]
    size = np.nan_to_num(collectives.size_bytes[parts.collective], nan=-1).astype(np.int64)
    ordinal = ordinals(row_numbers(parts.row, parts.step, parts.kind))
    place = row_numbers(np.array(layout.role)[parts.row], parts.step, parts.kind, ordinal)
    # Groups whose members are equally far apart cross the same kind of network.
    strides = np.array([_stride(each.members or ()) for each in job.groups])
    shape = row_numbers(
        collectives.kind[parts.collective], group_size, strides[group], size, np.where(size < 0, ordinal, 0)
    )

    transfer = parts.transfer.astype(np.float64)
    in_pipeline = _between_stages(job, layout)[group]
    by_place = _usual(transfer, place, inside & complete)
    by_others = np.fmin(by_place, _usual(transfer, shape, inside & complete))
    unchecked = lacking & np.isnan(np.where(in_pipeline, by_place, by_others))
    by_others = np.where(np.isnan(by_others) & ~in_pipeline, _usual_elsewhere(job, transfer, place, inside), by_others)
    wait = np.where(transfer > _LIKE_OTHER_GROUPS * by_others, transfer - by_others, 0)

    # Within one group, a place in the step is slow if it is so in most steps, or far slower in this one.
    typical = _usual(transfer, row_numbers(shape, parts.row, ordinal), inside)
    by_own = np.fmax(quantile_by(shape, typical, inside, _QUICKER)[shape], _usual(transfer, shape, inside & complete))
    is_slow = (typical > _LIKE_ITS_OWN * by_own) | (transfer > _LIKE_ITS_OWN_ONCE * by_own)
    if not job.has_device:  # gloo's transfers compete with the ranks for cores, and differ severalfold by their place
        is_slow &= transfer - by_own > _LEAST_ON_A_CPU * job.steps.length[parts.step]
    wait = np.maximum(wait, np.where(is_slow & ~in_pipeline & (size >= 0), transfer - by_own, 0))
    wait[~lacking] = 0

    duration = (parts.end - parts.start).astype(np.float64)
    beyond_peers = np.nan_to_num(duration - _usual_elsewhere(job, duration, place, inside))
    held_up = np.where(in_pipeline, np.clip(beyond_peers, 0, wait), wait)
    # In a group's first collective of a run, the absent rank may only have started later.
    is_first = job.steps.opens[parts.step] & (ordinals(row_numbers(parts.row, parts.step, group)) == 0)
    has_no_like = lacking & np.isnan(by_others) & ~in_pipeline
    return AbsentWaits(wait, held_up, np.where(is_first, 0, held_up), has_no_like, unchecked)


def absent_members(job: Job, group: int) -> list[int]:
    """Where the traces do not give a group's members, any rank without a trace may be one."""
    present = set(job.ranks)
    return [rank for rank in job.groups[group].members or range(job.world_size) if rank not in present]


def _stride(members: Members) -> int:
    return members[1] - members[0] if len(members) > 1 else 0


def _between_stages(job: Job, layout: Layout) -> Mask:
    """By group: whether its members do different work, so that some of them wait in it by design."""
    is_pipelined = job.of_kind(Kind.SEND).any()
    return np.array(
        [
            group.point_to_point or (is_pipelined and purpose in (GroupPurpose.PIPELINE, GroupPurpose.OTHER))
            for group, purpose in zip(job.groups, layout.purposes, strict=True)
        ]
    )


def _usual(times: Floats, key: Ints, counted: Mask) -> Floats:
    return quantile_by(key, times, counted, 0.5)[key]


def _usual_elsewhere(job: Job, times: Floats, place: Ints, counted: Mask) -> Floats:
    """The lower median over the collectives at each share's place. NaN where there is only its own."""
    first = counted & (ordinals(row_numbers(place, job.parts.collective)) == 0)
    several = np.bincount(place[first], minlength=int(place.max()) + 1) > 1
    return np.where(several[place], _usual(times, place, first), np.nan)
