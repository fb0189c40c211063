"""Finds the time that collectives spend waiting for members that have no trace.

Matching tells a wait from a transfer by the last arrival that it can see. Where a member has no trace, waiting for it
passes as transfer. It shows as an excess over like collectives: those at the same place on the rank's peers or, failing
that, the quicker ones of the same kind and size.
"""

from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.layout import Layout, part_ordinals, part_places
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import NO_CHANGE, Change
from rankwise.analysis.results import GroupPurpose
from rankwise.core.arrays import Floats, Ints, Mask, ordinals, quantile_by, row_numbers
from rankwise.core.collectives import Kind, Members

# Up to these multiples of the usual time, a collective is all transfer.
_MOST_OVER_OTHER_GROUPS = 1.2  # where the usual time is other groups'
_MOST_OVER_OWN_GROUP = 1.25  # where it is only that of the quicker places in its own group
_MOST_OVER_OWN_GROUP_ONCE = 2.0  # the same, in a single step
_QUICKER_QUANTILE = 0.2  # stands for the quicker places
# Gloo's transfers compete with the ranks for cores, and differ severalfold by their place. So on a CPU, the excess in
# one collective must be this share of the step.
_LEAST_SHARE_ON_A_CPU = 0.2


class AbsentWaits(NamedTuple):
    """By part."""

    wait: Floats
    held_up: Floats  # that, less the waiting that the layout calls for, such as a pipeline's bubble
    late: Floats  # that, less what may be only a late start
    has_no_reference: Mask  # no other group shows its usual time, so that the rest of its transfer may be waiting too
    unchecked: Mask  # nor does any group that has all its traces

    def removed(self, job: Job) -> Change:
        return Change(saved=job.by_node(self.wait)) if self.wait.any() else NO_CHANGE


def find_absent_waits(job: Job, layout: Layout) -> AbsentWaits:
    parts, collectives = job.parts, job.collectives
    usable = (parts.step >= 0) & ~collectives.partial[parts.collective]
    complete = usable & collectives.complete[parts.collective]
    lacks_members = usable & ~complete
    if not 1 < len(job.ranks) < job.world_size or not lacks_members.any():
        zeros, nowhere = np.zeros(len(usable)), np.zeros(len(usable), bool)
        return AbsentWaits(wait=zeros, held_up=zeros, late=zeros, has_no_reference=nowhere, unchecked=nowhere)

    group, ordinal = collectives.group[parts.collective], part_ordinals(job)
    place, shape = part_places(job, layout, ordinal), _shapes(job, ordinal)
    in_pipeline = _between_stages(job, layout)[group]
    transfer = parts.transfer.astype(np.float64)

    # Against other groups: those that have all their traces or, failing that, any at the same place.
    complete_at_place, complete_of_shape = _usual(transfer, place, complete), _usual(transfer, shape, complete)
    in_other_groups = np.fmin(complete_at_place, complete_of_shape)
    unchecked = lacks_members & np.isnan(np.where(in_pipeline, complete_at_place, in_other_groups))
    any_at_place = _usual_elsewhere(job, transfer, place, usable)
    in_other_groups = np.where(np.isnan(in_other_groups) & ~in_pipeline, any_at_place, in_other_groups)
    wait = np.where(transfer > _MOST_OVER_OTHER_GROUPS * in_other_groups, transfer - in_other_groups, 0)

    # Within one group, a place in the step is slow if it is so in most steps, or far slower in this one.
    in_most_steps = _usual(transfer, row_numbers(shape, parts.row, ordinal), usable)
    quicker = np.fmax(quantile_by(shape, in_most_steps, usable, _QUICKER_QUANTILE)[shape], complete_of_shape)
    is_slow = (in_most_steps > _MOST_OVER_OWN_GROUP * quicker) | (transfer > _MOST_OVER_OWN_GROUP_ONCE * quicker)
    if not job.has_device:
        is_slow &= transfer - quicker > _LEAST_SHARE_ON_A_CPU * job.steps.length[parts.step]
    has_size = collectives.size_bytes[parts.collective] >= 0  # false for NaN
    wait = np.maximum(wait, np.where(is_slow & ~in_pipeline & has_size, transfer - quicker, 0))
    wait[~lacks_members] = 0

    duration = (parts.end - parts.start).astype(np.float64)
    beyond_peers = np.nan_to_num(duration - _usual_elsewhere(job, duration, place, usable))
    held_up = np.where(in_pipeline, np.clip(beyond_peers, 0, wait), wait)
    # In a group's first collective of a run, the absent rank may only have started later.
    is_first = job.steps.opens[parts.step] & (ordinals(row_numbers(parts.row, parts.step, group)) == 0)
    return AbsentWaits(
        wait=wait,
        held_up=held_up,
        late=np.where(is_first, 0, held_up),
        has_no_reference=lacks_members & np.isnan(in_other_groups) & ~in_pipeline,
        unchecked=unchecked,
    )


def absent_members(job: Job, group: int) -> list[int]:
    """Where the traces do not give a group's members, any rank without a trace may be one."""
    present = set(job.ranks)
    return [rank for rank in job.groups[group].members or range(job.world_size) if rank not in present]


def _shapes(job: Job, ordinal: Ints) -> Ints:
    """By part: a number that is the same for collectives that should take equally long.

    Those have one kind and size, in groups of one size and stride. Where the size is unknown, the ordinal stands in.
    """
    collectives, collective = job.collectives, job.parts.collective
    size = np.nan_to_num(collectives.size_bytes[collective], nan=-1).astype(np.int64)
    # Groups whose members are equally far apart cross the same kind of network.
    stride = np.array([_stride(group.members or ()) for group in job.groups])[collectives.group[collective]]
    kind, group_size = collectives.kind[collective], collectives.group_size[collective]
    return row_numbers(kind, group_size, stride, size, np.where(size < 0, ordinal, 0))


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
    """By part: the lower median of the counted times with its key. NaN where there are none."""
    return quantile_by(key, times, counted, share=0.5)[key]


def _usual_elsewhere(job: Job, times: Floats, place: Ints, counted: Mask) -> Floats:
    """The lower median over the collectives at each part's place. NaN where there is only its own."""
    one_per_collective = counted & (ordinals(row_numbers(place, job.parts.collective)) == 0)
    several = np.bincount(place[one_per_collective], minlength=int(place.max()) + 1) > 1
    return np.where(several[place], _usual(times, place, one_per_collective), np.nan)
