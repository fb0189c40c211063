"""Measures each link in each direction, and finds the slow links and nodes."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rankwise.bench.plan import BenchPlan
from rankwise.bench.ranks.operations import Trial
from rankwise.bench.ranks.runners import Eager, Stopwatch, measure
from rankwise.bench.results import Link
from rankwise.comms.fused.agreement import from_all
from rankwise.core.text import capitalised, count, listing, numbered

_SLOW = 0.5  # of the usual; healthy loopback links on two busy cores were seen down to 0.6
# Up to here links are measured one at a time. Beyond, pairs work at once, and those that seem slow get a turn alone.
_MOST_RANKS_IN_TURN, _MOST_ROUNDS, _MOST_REPEATED = 16, 63, 64
_RETRIES = 2
_ALIKE = 4  # one fault holds all of a rank's links to about one speed; those further apart have different causes

Pair = tuple[int, int]
Speeds = dict[Pair, tuple[float, float, int]]  # GB/s, latency and wrong elements, by sender and receiver


def rounds(world_size: int) -> Iterator[list[Pair]]:
    """A round-robin tournament. In a large world, rounds spread over it stand for all."""
    seats = world_size + world_size % 2 - 1
    for turn in sorted({index * seats // min(seats, _MOST_ROUNDS) for index in range(min(seats, _MOST_ROUNDS))}):
        pairs = [(turn, seats), *(((turn + step) % seats, (turn - step) % seats) for step in range(1, seats // 2 + 1))]
        yield [pair for pair in pairs if max(pair) < world_size]


def measure_links(plan: BenchPlan, device: torch.device, hosts: list[str]) -> tuple[list[Link], int]:
    """A collective. Returns the links, and the number of elements that arrived wrong."""
    together = [way for pairs in rounds(plan.world_size) for way in (pairs, [pair[::-1] for pair in pairs])]
    alone = [[pair] for pairs in together for pair in pairs]
    speeds = _measure(alone if plan.world_size <= _MOST_RANKS_IN_TURN else together, plan, device)
    for _ in range(_RETRIES):
        suspects = sorted((link for link in judge(speeds, hosts) if link.slow), key=lambda link: link.gb_per_s)
        turns = [[(each.source, each.target)] for each in suspects[:_MOST_REPEATED]]
        for pair, again in _measure(turns, plan, device).items():
            speeds[pair] = (max(speeds[pair][0], again[0]), again[1], speeds[pair][2] + again[2])
    return judge(speeds, hosts), sum(wrong for *_, wrong in speeds.values())


def _measure(turns: list[list[Pair]], plan: BenchPlan, device: torch.device) -> Speeds:
    rank, own = dist.get_rank(), {}
    data = (
        (torch.arange(251) % 101)
        .to(device, torch.int8)
        .repeat((plan.pairwise_bytes or 0) // 251 + 1)[: plan.pairwise_bytes]
    )
    for pairs in turns:
        dist.barrier()
        for pair in pairs:
            if rank in pair:
                (small_us, _), (large_us, wrong) = (_round_trip(pair, sent, plan) for sent in (data[:1], data))
                one_way_us = max(large_us - small_us / 2, large_us / 2)
                own[pair] = (len(data) / one_way_us / 1000, small_us / 2, wrong)
    by_rank = from_all(own, dist.group.WORLD)
    return {pair: (*by_rank[pair[0]][pair][:2], by_rank[pair[1]][pair][2]) for pairs in turns for pair in pairs}


def _round_trip(pair: Pair, data: torch.Tensor, plan: BenchPlan) -> tuple[float, int]:
    """The data one way and a byte back, since a send returns before it has arrived. It gives the lower quartile."""
    source, target = pair
    output, reply = torch.empty_like(data), data[:1].clone()
    steps: tuple[partial[Any], ...]
    if sends := dist.get_rank() == source:
        steps = (partial(dist.send, data, target), partial(dist.recv, reply, target))
    else:
        steps = (partial(dist.recv, output, source), partial(dist.send, reply, source))
    ready = partial(dist.recv, reply, target) if sends else partial(dist.send, reply, source)
    trial = Trial(lambda: [step() for step in steps], output, None, None if sends else data, len(data))
    timings = measure(trial, Eager(), Stopwatch(data.device), ready, min(plan.warmup, 2), plan.iterations)
    return float(np.percentile(timings.times_us, 25)), timings.wrong or 0


def judge(speeds: Speeds, hosts: list[str]) -> list[Link]:
    """A link is set against like ones. One slow node of three has two thirds of them, so the mark is a high one."""
    alike: dict[bool, list[float]] = defaultdict(list)
    for (source, target), (speed, *_) in speeds.items():
        alike[hosts[source] == hosts[target]].append(speed)
    usual = {local: float(np.percentile(own, 75, method="higher")) for local, own in alike.items()}
    return [
        Link(*pair, float(f"{speed:.4g}"), round(latency_us, 1), float(f"{mark:.4g}"), speed < _SLOW * mark)
        for pair, (speed, latency_us, _) in sorted(speeds.items())
        for mark in [usual[hosts[pair[0]] == hosts[pair[1]]]]
    ]


def _slow_alike(links: list[Link]) -> set[Link]:
    """The slow links of one rank that a fault of its own would explain."""
    typical = float(np.median([each.gb_per_s for each in links]))
    return {each for each in links if each.slow and each.gb_per_s * _ALIKE > typical}


def blame(links: list[Link], hosts: list[str]) -> tuple[list[int], str]:
    """The ranks that are slow to nearly all of their like peers, and a verdict."""
    ends: dict[tuple[int, str, bool], list[Link]] = defaultdict(list)
    for link in links:
        local = hosts[link.source] == hosts[link.target]
        ends[link.source, "from", local].append(link)
        ends[link.target, "to", local].append(link)
    slow = [link for link in links if link.slow]
    if not slow:
        two = " With only two ends, a link that is slow both ways cannot show." * (
            len(hosts) == 2 or len(set(hosts)) == 2
        )
        return (
            [],
            f"No link stands out among {len(links):,}: the slowest gives "
            f"{min(each.gb_per_s for each in links):.3g} GB/s.{two}",
        )
    # Fewest ranks first: a peer of two slow ranks has mostly slow links too.
    left, ranks = set(slow), set()
    explained = {key: _slow_alike(own) for key, own in ends.items()}
    suspects = [key for key, own in ends.items() if len(explained[key]) > 0.75 * len(own)]
    while (best := max(suspects, key=lambda key: len(left & explained[key]), default=None)) is not None:
        if len(left & explained[best]) < 2:
            break
        ranks.add(best[0])
        left -= explained[best]
    worst, sentences = min(slow, key=lambda link: link.gb_per_s / link.usual_gb_per_s), []
    if ranks:
        whole = sorted({hosts[rank] for rank in ranks} - {host for rank, host in enumerate(hosts) if rank not in ranks})
        sentences.append(
            f"{capitalised(numbered('rank', ranks))}{f' ({listing(whole)})' * bool(whole)} "
            f"{'is' if len(ranks) == 1 else 'are'} slow to nearly every peer."
        )
    if left:
        names = [f"{link.source} -> {link.target}" for link in slow if link in left]
        sentences.append(
            f"{count(len(names), 'link')} between ranks {'is' if len(names) == 1 else 'are'} slow: {listing(names)}."
        )
    sentences.append(
        f"The worst, from rank {worst.source} to rank {worst.target}, gives {worst.gb_per_s:.3g} GB/s against the "
        f"usual {worst.usual_gb_per_s:.3g}."
    )
    return sorted(ranks), " ".join(sentences)
