"""The job's collectives: how many matched, their bandwidth, and who came last."""

from collections.abc import Iterator

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.model import Job
from rankwise.analysis.results import Bandwidth, Collective, Collectives, Group
from rankwise.analysis.study import Study
from rankwise.core.arrays import Ints, groups, median
from rankwise.core.collectives import bus_factor

_MOST_SIZES = 24  # in one group and kind; more are gathered by powers of two
_MOST_LISTED = 200


def traffic(study: Study) -> Collectives:
    job, collectives = study.job, study.job.collectives
    counts = np.bincount(collectives.group, minlength=len(job.groups)).tolist()
    return Collectives(
        matched=int(collectives.matched.sum()),
        unmatched=int((~collectives.matched).sum()),
        groups=tuple(
            Group(None if group.members is None else tuple(group.members), group.name, purpose, number)
            for group, purpose, number in zip(job.groups, study.layout.purposes, counts, strict=True)
        ),
        bandwidth=tuple(sorted(_bandwidth(job), key=lambda row: -row.transfer_us * row.count)),
        longest_waits=tuple(_longest_waits(study)),
    )


def _size(size_bytes: float) -> int | None:
    return None if np.isnan(size_bytes) else round(size_bytes)


def _bandwidth(job: Job) -> Iterator[Bandwidth]:
    collectives = job.collectives
    for _, own in groups(collectives.group * len(KINDS) + collectives.kind):
        sizes = np.nan_to_num(collectives.size_bytes[own], nan=-1).astype(np.int64)
        if len(set(sizes.tolist())) > _MOST_SIZES:
            sizes = np.where(sizes < 0, -1, np.frexp(sizes)[1])
        yield from (_row(job, own[alike]) for _, alike in groups(sizes))


def _row(job: Job, alike: Ints) -> Bandwidth:
    collectives = job.collectives
    complete = collectives.complete[alike]
    timed = alike[complete] if complete.any() else alike
    kind, sizes, transfers = (
        KINDS[collectives.kind[alike[0]]],
        collectives.size_bytes[timed],
        collectives.transfer[timed],
    )
    moving = (sizes > 0) & (transfers > 0)
    rate = median(sizes[moving] / transfers[moving]) if moving.any() else None  # bytes a nanosecond are GB/s
    factor = bus_factor(kind, int(collectives.group_size[alike[0]]))
    return Bandwidth(
        kind=str(kind),
        group=int(collectives.group[alike[0]]),
        size_bytes=_size(median(sizes)),
        count=len(alike),
        wait_us=round(median(collectives.wait[timed])) / 1000,
        transfer_us=round(median(transfers)) / 1000,
        algorithm_gb_per_s=rate and float(f"{rate:.5g}"),
        bus_gb_per_s=rate and float(f"{rate * factor:.5g}"),
        lower_bound=not complete.any(),
    )


def _longest_waits(study: Study) -> Iterator[Collective]:
    job, collectives, shares = study.job, study.job.collectives, study.job.shares
    matched = np.flatnonzero(collectives.matched)
    chosen = matched[np.argsort(-collectives.wait[matched], kind="stable")[:_MOST_LISTED]]
    for own in chosen[np.lexsort((shares.start[collectives.last[chosen]], collectives.step[chosen]))].tolist():
        yield Collective(
            kind=str(KINDS[collectives.kind[own]]),
            group=int(collectives.group[own]),
            step=job.step_number(int(collectives.step[own])),
            size_bytes=_size(collectives.size_bytes[own]),
            wait_us=int(collectives.wait[own]) / 1000,
            transfer_us=round(collectives.transfer[own]) / 1000,
            last_rank=job.ranks[shares.row[collectives.last[own]]],
            blamed_rank=job.ranks[study.roots[own]],
        )
