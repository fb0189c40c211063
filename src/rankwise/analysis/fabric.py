"""Sets a job's transfers against what a benchmark got from the same kind of collective.

For each kind, group and size of collective in the job, it picks the benchmark's most similar group, and reads off the
time for that size by interpolating on logarithmic axes. Where the two groups differ, the result carries a caveat.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rankwise.analysis.results import AnalysisData, Bandwidth, Fabric, Shortfall
from rankwise.bench.results import Measurement
from rankwise.core.collectives import POINT_TO_POINT, Kind, bus_factor
from rankwise.core.text import count, duration, listing, percent

_SIZE_REACH = 2  # times; a size further than this beyond the benchmark's gets a caveat
_AS_FAST = 0.9  # of the benchmark's speed; only below this does the verdict say what time is lost
_LEAST_FOR_A_CAVEAT = 0.1  # of the job's transfer time, for a row's caveats to reach the verdict
_MOST_CAVEATS = 3


class _GroupDistance(NamedTuple):
    """How a benchmark's group differs from the job's. It sorts the nearest first, so the fields go by importance."""

    other_fabric: bool  # one is within a host, and the other spans several
    size_ratio: float  # its logarithm, without the sign
    other_ranks: bool


def against_fabric(analysis: AnalysisData, measurements: list[Measurement], warnings: list[str]) -> Fabric:
    host_of = {rank.rank: rank.host for rank in analysis.ranks}
    shortfalls = []
    unmeasured_kinds = set()
    incomplete = 0
    for row in analysis.collectives.bandwidth:
        members = analysis.collectives.groups[row.group].ranks
        if not (row.size_bytes and row.transfer_us and members and len(members) > 1):
            continue
        of_kind = _measurements_of(Kind(row.kind), measurements)
        if not of_kind:
            unmeasured_kinds.add(row.kind)
        elif row.lower_bound:
            incomplete += row.count
        else:
            hosts = {host_of.get(rank) for rank in members}
            shortfalls.append(_shortfall(row, members, len(hosts) if all(hosts) else None, of_kind))
    shortfalls.sort(key=lambda shortfall: -shortfall.excess_us)
    notes = []
    if unmeasured_kinds:
        notes.append(f"The benchmark has no {listing(sorted(unmeasured_kinds))}.")
    if incomplete:
        notes.append(
            f"{count(incomplete, 'collective')} with members missing may hold waiting, and so are not compared."
        )
    return Fabric(_verdict(analysis, shortfalls), tuple(shortfalls), (*warnings, *notes))


def _measurements_of(kind: Kind, measurements: list[Measurement]) -> list[Measurement]:
    """For a send or a recv, those of `send_recv` stand in where there are none of `send`."""
    operations = ("send", "send_recv") if kind in POINT_TO_POINT else (kind.value,)
    for operation in operations:
        if found := [measurement for measurement in measurements if measurement.operation == operation]:
            return found
    return []


def _distance(measurement: Measurement, members: tuple[int, ...], hosts: int | None) -> _GroupDistance:
    hosts_known = hosts is not None and measurement.hosts is not None
    return _GroupDistance(
        other_fabric=hosts_known and (hosts == 1) != (measurement.hosts == 1),
        size_ratio=abs(np.log(len(measurement.ranks) / len(members))),
        other_ranks=measurement.ranks != members,
    )


def _nearest(measurements: list[Measurement], members: tuple[int, ...], hosts: int | None) -> list[Measurement]:
    """Those from the groups that are most like the job's. They are all of one number of ranks."""
    least = min(_distance(measurement, members, hosts) for measurement in measurements)
    nearest = [measurement for measurement in measurements if _distance(measurement, members, hosts) == least]
    # A group of half the size and one of twice the size are equally near.
    return [measurement for measurement in nearest if len(measurement.ranks) == len(nearest[0].ranks)]


def interpolated_us(measurements: list[Measurement], size_bytes: float) -> float:
    """Below the smallest size measured the time stays the same, and above the largest the bandwidth does."""
    by_size: dict[int, list[float]] = defaultdict(list)
    for measurement in measurements:
        by_size[measurement.size_bytes].append(measurement.p50_us)
    sizes = sorted(by_size)
    times_us = [float(np.median(by_size[size])) for size in sizes]
    interpolated_us = float(np.exp(np.interp(np.log(size_bytes), np.log(sizes), np.log(times_us))))
    return interpolated_us * max(size_bytes / sizes[-1], 1)


def nearest_benchmark(
    measurements: list[Measurement], kind: Kind, group_size: int, *, spans_hosts: bool
) -> list[Measurement]:
    """Those of one operation and group size, from the same fabric: within a host, or between hosts.

    Where there are none of this kind, those of a collective that fills the links in the same way stand in.
    """
    on_fabric = [row for row in measurements if row.hosts is None or (row.hosts > 1) == spans_hosts]
    for measured_kind in (kind, Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.REDUCE_SCATTER):
        if of_kind := [row for row in _measurements_of(measured_kind, on_fabric) if len(row.ranks) > 1]:
            return _nearest(of_kind, tuple(range(group_size)), None)
    return []


def _shortfall(row: Bandwidth, members: tuple[int, ...], hosts: int | None, of_kind: list[Measurement]) -> Shortfall:
    """`hosts` is the number that the members span, if that is known."""
    nearest = _nearest(of_kind, members, hosts)
    kind, benchmark_ranks = Kind(row.kind), len(nearest[0].ranks)
    # At the same bus bandwidth, a group of another size moves this much.
    size_bytes = (row.size_bytes or 0) * bus_factor(kind, len(members)) / (bus_factor(kind, benchmark_ranks) or 1)
    fabric_us = interpolated_us(nearest, size_bytes)

    caveats = []
    if _distance(nearest[0], members, hosts).other_fabric:
        caveats.append(f"the job's group is on {count(hosts or 0, 'host')}, and the benchmark's on {nearest[0].hosts}")
    if benchmark_ranks != len(members) and kind not in POINT_TO_POINT:
        caveats.append(f"the job's group has {len(members)} ranks, and the benchmark's {benchmark_ranks}")
    measured_sizes = [measurement.size_bytes for measurement in nearest]
    if not min(measured_sizes) / _SIZE_REACH <= size_bytes <= _SIZE_REACH * max(measured_sizes):
        caveats.append("the size is beyond those of the benchmark")

    share = fabric_us / row.transfer_us
    bus_gb_per_s = row.bus_gb_per_s or 0
    return Shortfall(
        kind=row.kind,
        group=row.group,
        size_bytes=row.size_bytes or 0,
        count=row.count,
        transfer_us=row.transfer_us,
        fabric_us=round(fabric_us, 3),
        bus_gb_per_s=bus_gb_per_s,
        fabric_bus_gb_per_s=float(f"{bus_gb_per_s / share:.5g}"),
        share=round(share, 4),
        excess_us=round((row.transfer_us - fabric_us) * row.count, 3),
        caveats=tuple(caveats),
    )


def _verdict(analysis: AnalysisData, rows: list[Shortfall]) -> str:
    if not rows:
        return "None of the job's transfers can be set against this benchmark."
    job_us = sum(row.transfer_us * row.count for row in rows)
    fabric_us = sum(row.fabric_us * row.count for row in rows)
    sentences = [f"The job's transfers run at {percent(fabric_us / job_us)} of the benchmark's speed."]
    if fabric_us < _AS_FAST * job_us:
        lost = duration((job_us - fabric_us) / max(analysis.steps, 1))
        per_step = "a step" if analysis.steps else "in all"
        groups = len({row.group for row in rows})
        summed = f", summed over {groups} groups" if groups > 1 else ""
        sentences.append(f"They take {lost} {per_step} longer{summed}. Time hidden behind compute counts too.")
    large = [row for row in rows if row.transfer_us * row.count > _LEAST_FOR_A_CAVEAT * job_us]
    if caveats := list(dict.fromkeys(caveat for row in large for caveat in row.caveats)):
        sentences.append(f"That is rough: {'; '.join(caveats[:_MOST_CAVEATS])}.")
    return " ".join(sentences)
