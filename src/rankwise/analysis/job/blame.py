"""Follows each wait back to the rank that started it."""

import numpy as np

from rankwise.analysis.job.model import Job
from rankwise.core.arrays import Ints, groups, sum_by


def find_roots(job: Job) -> Ints:
    """By collective, the row of the rank to blame for the waiting in it.

    That is its last member, unless that member had itself waited longer than the others in other groups earlier in the
    step. Then the blame passes to whoever is to blame for the longest of those waits.
    """
    shares, collectives = job.shares, job.collectives
    root = shares.row[collectives.last]
    group = collectives.group[shares.collective]
    if not len(root) or (group == group[0]).all():
        return root
    cell = shares.row * (len(job.steps.number) + 1) + shares.step + 1
    members = dict(groups(cell))
    elsewhere = _earlier_waits(job, cell) - _earlier_waits(job, cell * len(job.groups) + group)
    size = np.bincount(shares.collective)
    own = elsewhere[collectives.last]
    others = (sum_by(shares.collective, elsewhere, len(root)) - own) / np.maximum(size - 1, 1)
    passed = np.flatnonzero((collectives.wait > 0) & (own - others >= collectives.wait / 4))
    for collective in passed[np.argsort(shares.start[collectives.last[passed]], kind="stable")].tolist():
        late = collectives.last[collective]
        earlier = members[int(cell[late])]
        earlier = earlier[(shares.end[earlier] <= shares.start[late]) & (group[earlier] != group[late])]
        if len(earlier):
            root[collective] = root[shares.collective[earlier[shares.wait[earlier].argmax()]]]
    return root


def _earlier_waits(job: Job, key: Ints) -> Ints:
    """For each share, the waiting in the shares with its key that had ended when it started."""
    shares, count = job.shares, len(key)
    keys, times = np.tile(key, 2), np.append(shares.end, shares.start)
    order = np.lexsort((times, keys))
    total = np.cumsum(np.append(shares.wait, np.zeros(count, np.int64))[order])
    before_key = np.append(0, total)[np.searchsorted(keys[order], keys[order])]
    result = np.empty(2 * count, np.int64)
    result[order] = total - before_key
    return result[count:]
