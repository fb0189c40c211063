"""The job's collectives: how many matched, their bandwidth, and who came last."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.model import Job
from rankwise.analysis.results import Bandwidth, Collective, Collectives, Group
from rankwise.analysis.study import Study
from rankwise.core.arrays import Floats, Ints, groups, median
from rankwise.core.collectives import Kind, bus_factor

_MOST_SIZES = 24  # in one group and kind; more are gathered by powers of two
MOST_LISTED = 200  # collectives, those with the longest waits


def traffic(study: Study) -> Collectives:
    job, collectives, layout = study.job, study.job.collectives, study.layout
    counts = np.bincount(collectives.group, minlength=len(job.groups)).tolist()
    return Collectives(
        matched=int(collectives.matched.sum()),
        unmatched=int((~collectives.matched).sum()),
        groups=tuple(
            Group(
                ranks=None if group.members is None else tuple(group.members),
                name=group.name,
                purpose=purpose,
                collectives=number,
                label=label,
            )
            for group, purpose, number, label in zip(job.groups, layout.purposes, counts, layout.labels, strict=True)
        ),
        bandwidth=tuple(sorted(_bandwidth(job), key=lambda row: -row.transfer_us * row.count)),
        longest_waits=tuple(_longest_waits(study)),
    )


def _size(size_bytes: float) -> int | None:
    return None if np.isnan(size_bytes) else round(size_bytes)


def _bandwidth(job: Job) -> Iterator[Bandwidth]:
    collectives = job.collectives
    for _, of_group_and_kind in groups(collectives.group * len(KINDS) + collectives.kind):
        for alike in by_size(of_group_and_kind, collectives.size_bytes[of_group_and_kind]):
            # Where a member has no trace, waiting for it passes as transfer. Those count only for want of others.
            complete, first = collectives.complete[alike], alike[0]
            timed = alike[complete] if complete.any() else alike
            row = bandwidth_row(
                kind=KINDS[collectives.kind[first]],
                group=int(collectives.group[first]),
                group_size=int(collectives.group_size[first]),
                count=len(alike),
                sizes=collectives.size_bytes[timed],
                waits=collectives.wait[timed],
                transfers=collectives.transfer[timed],
                lower_bound=not complete.any(),
            )
            lengths_us = (collectives.wait[alike] + collectives.transfer[alike]) / 1000
            matched = alike[collectives.matched[alike]]
            last_rows, times = np.unique(job.parts.row[collectives.last[matched]], return_counts=True)
            yield replace(
                row,
                total_us=round(float(lengths_us.sum()), 3),
                longest_us=round(float(lengths_us.max()), 3),
                matched=len(matched),
                last_rank=job.ranks[last_rows[times.argmax()]] if len(matched) else None,
                last_rank_count=int(times.max()) if len(matched) else None,
            )


def by_size(rows: Ints, size_bytes: Floats) -> Iterator[Ints]:
    """Divides the rows among their sizes, of which `size_bytes` has one for each."""
    sizes = np.nan_to_num(size_bytes, nan=-1).astype(np.int64)
    if len(set(sizes.tolist())) > _MOST_SIZES:
        _, power_of_two = np.frexp(sizes)
        sizes = np.where(sizes < 0, -1, power_of_two)
    return (rows[alike] for _, alike in groups(sizes))


def bandwidth_row(
    kind: Kind,
    group: int,
    group_size: int,
    count: int,
    sizes: Floats,
    waits: Ints | Floats,
    transfers: Floats,
    lower_bound: bool,
) -> Bandwidth:
    moving = (sizes > 0) & (transfers > 0)
    rate = median(sizes[moving] / transfers[moving]) if moving.any() else None  # bytes a nanosecond are GB/s
    return Bandwidth(
        kind=str(kind),
        group=group,
        size_bytes=_size(median(sizes)),
        count=count,
        wait_us=round(median(waits)) / 1000,
        transfer_us=round(median(transfers)) / 1000,
        algorithm_gb_per_s=rate and float(f"{rate:.5g}"),
        bus_gb_per_s=rate and float(f"{rate * bus_factor(kind, group_size):.5g}"),
        lower_bound=lower_bound,
    )


def _longest_waits(study: Study) -> Iterator[Collective]:
    job, collectives, parts = study.job, study.job.collectives, study.job.parts
    matched = np.flatnonzero(collectives.matched)
    chosen = matched[np.argsort(-collectives.wait[matched], kind="stable")[:MOST_LISTED]]
    in_time_order = chosen[np.lexsort((parts.start[collectives.last[chosen]], collectives.step[chosen]))]
    for index in in_time_order.tolist():
        yield Collective(
            kind=str(KINDS[collectives.kind[index]]),
            group=int(collectives.group[index]),
            step=job.step_number(int(collectives.step[index])),
            size_bytes=_size(collectives.size_bytes[index]),
            wait_us=int(collectives.wait[index]) / 1000,
            transfer_us=round(collectives.transfer[index]) / 1000,
            last_rank=job.ranks[parts.row[collectives.last[index]]],
            blamed_rank=study.blame.rank_of(index),
        )
