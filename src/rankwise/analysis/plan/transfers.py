"""Gives each call the transfer time of its new size, on its new group and fabric.

A call keeps its own luck: its recorded time is multiplied by what the new message should take over what the recorded
one should have taken.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from rankwise.analysis.fabric import interpolated_us, nearest_benchmark
from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.replay import Change
from rankwise.analysis.plan.folding import Folded
from rankwise.analysis.plan.links import Link, bus_bytes, fit_link
from rankwise.analysis.plan.mesh import Mesh, find_hosts
from rankwise.analysis.plan.program import Call, Message, Program, UnsupportedError
from rankwise.analysis.study import Study
from rankwise.bench.results import Measurement
from rankwise.core.arrays import Mask, groups
from rankwise.core.collectives import Kind
from rankwise.core.text import count, numbered, size

# How far a job's transfers may be from a benchmark's or a stated rate, in the fast and the slow reading.
_STATED_DOUBT = (0.97, 1.0, 1.15)
# A benchmark says nothing of sizes this many times its largest, unless that one is large enough to fill the link.
_SIZE_REACH, _SHOWS_BANDWIDTH_BYTES = 4, 16 << 20
_SHOWS_LATENCY_BYTES = 64 << 10  # up to this size, a benchmark's time is that of any smaller one too


@dataclass(frozen=True)
class Network:
    """What a plan knows of the fabric, beyond the job's own transfers."""

    gb_per_s: Mapping[int, float]  # by group
    benchmarks: list[Measurement]

    def time_ns(self, link: Link, message: Message, *, spans_hosts: bool) -> float | None:
        """None where it says nothing of this message."""
        rate = self.gb_per_s.get(message.group)
        nearest = nearest_benchmark(self.benchmarks, message.kind, message.group_size, spans_hosts=spans_hosts)
        if rate is None and not nearest:
            return None
        if not link.sized:
            raise UnsupportedError("The traces do not give the collectives' sizes. Record with record_shapes=True.")
        doubt = _STATED_DOUBT[link.lean + 1]
        if rate is not None:
            return replace(link, ns_per_byte=doubt / rate).time_ns(message)
        more_latency = link.latency_growth(message.group_size) - link.latency_growth(len(nearest[0].ranks))
        return _benchmarked_ns(nearest, link, message) * doubt + link.latency_ns * max(more_latency, 0)


def _benchmarked_ns(nearest: list[Measurement], link: Link, message: Message) -> float:
    """That of the size which has the benchmark's members send as much."""
    operation = nearest[0].operation
    measured = Message(message.group, Kind.SEND if "send" in operation else Kind(operation), 1, len(nearest[0].ranks))
    size_bytes = max(bus_bytes(message, link.is_gloo) / bus_bytes(measured, link.is_gloo), 1)
    smallest, largest = (pick(row.size_bytes for row in nearest) for pick in (min, max))
    if size_bytes > _SIZE_REACH * largest and largest < _SHOWS_BANDWIDTH_BYTES:
        raise UnsupportedError(
            f"The benchmark stops at {size(largest)}, and the job's {message.kind} has {size(message.size_bytes)}. "
            "Run it up to that size, or run `rankwise bench --replay` on the traces."
        )
    time_ns = 1000 * interpolated_us(nearest, size_bytes)
    if smallest > max(size_bytes, _SHOWS_LATENCY_BYTES):
        return min(link.latency_ns + time_ns * size_bytes / smallest, time_ns)
    return time_ns


def bear_on_any_group(study: Study, benchmarks: list[Measurement], replicas: int | None) -> bool:
    """With other replicas, a group may come to lie on the other fabric."""
    job, hosts = study.job, find_hosts(study)
    pairs = np.unique(np.column_stack([job.collectives.group, job.collectives.kind]), axis=0).tolist()
    cases = {(KINDS[kind], hosts.are_crossed_by(list(job.groups[group].members or job.ranks))) for group, kind in pairs}
    cases |= {(kind, not crosses) for kind, crosses in cases if replicas}
    return any(nearest_benchmark(benchmarks, kind, 2, spans_hosts=crosses) for kind, crosses in cases)


def fit_links(study: Study, folded: Folded, lean: int) -> dict[int, Link]:
    """By group."""
    transfers: dict[int, list[tuple[Message, float]]] = defaultdict(list)
    for program in folded.programs:
        for call in program.calls:
            if call.message.kind is not Kind.SEND:
                transfers[call.message.group].append((call.message, float(call.transfer.mean())))
    is_gloo = not study.job.has_device
    return {group: fit_link(found, is_gloo=is_gloo, lean=lean) for group, found in transfers.items()}


def with_transfers(
    programs: list[Program], study: Study, mesh: Mesh, links: dict[int, Link], network: Network, replicas: int
) -> list[Program]:
    @cache
    def factor(recorded: Message, message: Message) -> float:
        link, ranks = links[message.group], list(study.job.groups[message.group].members or ())
        if mesh.grows(ranks):
            group_size, left_over = divmod(message.group_size * replicas, mesh.replicas)
            if left_over or not group_size:
                shards = mesh.replicas // message.group_size
                raise UnsupportedError(
                    f"Every {shards} replicas share one copy of the weights. Use a multiple of {shards}."
                )
            message = message._replace(group_size=group_size)
        if message.group_size == 1:
            return 0.0
        would_span = mesh.would_span_hosts(ranks, replicas)
        time_ns = network.time_ns(link, message, spans_hosts=would_span)
        if time_ns is None and would_span != mesh.hosts.are_crossed_by(ranks):
            raise _unmeasured(study, message.group, replicas, would_span, network)
        return (time_ns or link.time_ns(message)) / max(link.time_ns(recorded), 1)

    def timed(call: Call) -> Call:
        if call.message.kind is Kind.SEND:
            return call
        by = factor(call.recorded, call.message)
        return call if by == 1 else call._replace(transfer=call.transfer * by)

    return [replace(program, calls=tuple(map(timed, program.calls))) for program in programs]


def _unmeasured(study: Study, group: int, replicas: int, spans_hosts: bool, network: Network) -> UnsupportedError:
    ranks, purpose = numbered("rank", study.job.groups[group].members or ()), study.layout.purposes[group]
    would, measured, where = (
        ("cross hosts", "within one", "two hosts or more")
        if spans_hosts
        else ("fit in one host", "between hosts", "one host")
    )
    sources = "the traces and the benchmark" if network.benchmarks else "the traces"
    return UnsupportedError(
        f"With {count(replicas, 'data-parallel rank')}, the {purpose} group of {ranks} would {would}, and {sources} "
        f"show its transfers only {measured}. Run `rankwise bench --json` or nccl-tests on {where} and give the "
        f"results with --fabric, or give a rate with --bandwidth {purpose}=RATE."
    )


def transfers_on(study: Study, network: Network, chosen: Mask, lean: int) -> Change:
    """For groups that no program holds: the change to the replay that puts the chosen ones on the network."""
    job, collectives = study.job, study.job.collectives
    saved_share, hosts = np.zeros(len(collectives.kind)), find_hosts(study)
    wanted = np.flatnonzero(chosen[collectives.group] & (collectives.group_size > 1))
    for group, positions in groups(collectives.group[wanted]):
        found = wanted[positions]
        crosses = hosts.are_crossed_by(list(job.groups[group].members or job.ranks))
        columns = (collectives.kind[found], collectives.size_bytes[found], collectives.group_size[found])
        messages = [Message(group, KINDS[kind], size, members) for kind, size, members in zip(*columns, strict=True)]
        transfers = list(zip(messages, collectives.transfer[found].tolist(), strict=True))
        link = fit_link(transfers, is_gloo=not job.has_device, lean=lean)
        times = {message: network.time_ns(link, message, spans_hosts=crosses) for message in set(messages)}
        if any(times.values()) and not collectives.complete[found].all():
            raise UnsupportedError(
                "Without every member's trace, waiting cannot be told from transfer. Record every rank over the same "
                "steps."
            )
        saved_share[found] = [
            1 - (times[message] or link.time_ns(message)) / max(link.time_ns(message), 1) for message in messages
        ]
    saved = job.parts.transfer * saved_share[job.parts.collective]
    return Change(job.by_node(np.maximum(saved, 0)) - job.by_node(np.maximum(-saved, 0)))
