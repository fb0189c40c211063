"""Sets a job's transfers against what a benchmark got from the same kind of collective."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from rankwise.analysis.results import AnalysisData, Bandwidth, Fabric, Shortfall
from rankwise.bench.results import Measurement
from rankwise.core.collectives import POINT_TO_POINT, Kind, bus_factor
from rankwise.core.text import count, duration, listing, percent


def against_fabric(analysis: AnalysisData, measurements: list[Measurement], warnings: list[str]) -> Fabric:
    hosts = {rank.rank: rank.host for rank in analysis.ranks}
    rows, uncovered, rough = [], set(), 0
    for each in analysis.collectives.bandwidth:
        kind, members = Kind(each.kind), analysis.collectives.groups[each.group].ranks
        names = ("send", "send_recv") if kind in POINT_TO_POINT else (kind.value,)
        alike = next(filter(None, ([one for one in measurements if one.operation == name] for name in names)), [])
        if not (each.size_bytes and each.transfer_us and members and len(members) > 1):
            continue
        if not alike:
            uncovered.add(each.kind)
        elif each.lower_bound:
            rough += each.count
        else:
            spanned = len({hosts[rank] for rank in members}) if all(map(hosts.get, members)) else None
            rows.append(_shortfall(each, members, spanned, alike))
    rows.sort(key=lambda row: -row.excess_us)
    notes = [f"The benchmark has no {listing(sorted(uncovered))}."] if uncovered else []
    notes += [f"{count(rough, 'collective')} with members missing may hold waiting, and so are not compared."] * bool(
        rough
    )
    return Fabric(_verdict(analysis, rows), tuple(rows), (*warnings, *notes))


def _shortfall(job: Bandwidth, members: tuple[int, ...], hosts: int | None, alike: list[Measurement]) -> Shortfall:
    def distance(one: Measurement) -> tuple[bool, float, bool]:
        other_fabric = None not in (hosts, one.hosts) and (hosts == 1) != (one.hosts == 1)
        return other_fabric, abs(np.log(len(one.ranks) / len(members))), one.ranks != members

    nearest = min(map(distance, alike))
    chosen = [one for one in alike if distance(one) == nearest]
    chosen = [one for one in chosen if len(one.ranks) == len(chosen[0].ranks)]
    by_size: dict[int, list[float]] = defaultdict(list)
    for one in chosen:
        by_size[one.size_bytes].append(one.p50_us)
    sizes, kind, ranks = sorted(by_size), Kind(job.kind), len(chosen[0].ranks)
    # At the same bus bandwidth, a group of another size moves this much.
    size = (job.size_bytes or 0) * bus_factor(kind, len(members)) / (bus_factor(kind, ranks) or 1)
    times = [float(np.median(by_size[each])) for each in sizes]
    fabric_us = float(np.exp(np.interp(np.log(size), np.log(sizes), np.log(times)))) * max(size / sizes[-1], 1)
    caveats = []
    if nearest[0]:
        caveats.append(f"the job's group is on {count(hosts or 0, 'host')}, and the benchmark's on {chosen[0].hosts}")
    if ranks != len(members) and kind not in POINT_TO_POINT:
        caveats.append(f"the job's group has {len(members)} ranks, and the benchmark's {ranks}")
    if not sizes[0] / 2 <= size <= 2 * sizes[-1]:
        caveats.append("the size is beyond those of the benchmark")
    share = fabric_us / job.transfer_us
    row = Shortfall(
        job.kind,
        job.group,
        job.size_bytes or 0,
        job.count,
        job.transfer_us,
        round(fabric_us, 3),
        job.bus_gb_per_s or 0,
        0,
        round(share, 4),
        0,
        tuple(caveats),
    )
    excess_us = round((job.transfer_us - fabric_us) * job.count, 3)
    return replace(row, fabric_bus_gb_per_s=float(f"{row.bus_gb_per_s / share:.5g}"), excess_us=excess_us)


def _verdict(analysis: AnalysisData, rows: list[Shortfall]) -> str:
    if not rows:
        return "None of the job's transfers can be set against this benchmark."
    job_us, fabric_us = (sum(getattr(row, name) * row.count for row in rows) for name in ("transfer_us", "fabric_us"))
    groups = len({row.group for row in rows})
    text = f"The job's transfers run at {percent(fabric_us / job_us)} of the benchmark's speed."
    if fabric_us < 0.9 * job_us:
        per = "a step" if analysis.steps else "in all"
        text += f" They take {duration((job_us - fabric_us) / max(analysis.steps, 1))} {per} longer"
        text += f"{f', summed over {groups} groups' * (groups > 1)}. Time hidden behind compute counts too."
    caveats = dict.fromkeys(
        caveat for row in rows if row.transfer_us * row.count > 0.1 * job_us for caveat in row.caveats
    )
    return text + (f" That is rough: {'; '.join(list(caveats)[:3])}." if caveats else "")
