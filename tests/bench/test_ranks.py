from itertools import combinations, permutations

import pytest
import torch
import torch.distributed as dist

from rankwise.bench.plan import OPERATIONS, Case
from rankwise.bench.ranks import figures, pairwise
from rankwise.bench.ranks.operations import Trials
from rankwise.bench.ranks.runners import Eager, GraphRunner, Stopwatch, Timings, measure
from tests.gpus import needs_two_ranks, take_gpu
from tests.ranks import run_ranks


def spoilt(rank):
    """For each operation, the wrong elements found when the fourth call spoils one, and when it does nothing."""
    found = {}
    for name in [each for each in OPERATIONS if each != "barrier"]:
        trial, calls = (
            getattr(Trials(dist.group.WORLD, torch.bfloat16, torch.device("cpu"), 4000), name)(),
            iter(range(9)),
        )

        def spoiling(trial=trial, calls=calls):
            trial.call()
            trial.output[:1] += next(calls) == 3

        run = (Eager(), Stopwatch(torch.device("cpu")), dist.barrier, 1, 4)
        found[name] = [measure(trial._replace(call=call), *run).wrong or 0 for call in (spoiling, int)]
    return found


def test_one_wrong_element_in_one_iteration_is_caught_and_so_is_a_call_that_does_nothing():
    by_rank = run_ranks(spoilt, 2)
    for name in by_rank[0]:
        one, nothing = (max(found[name][index] for found in by_rank) for index in (0, 1))
        assert (name, one, nothing > 100) == (name, 1, True)


def measured(size_bytes, *times_by_rank, operation="all_reduce"):
    ranks = tuple(range(len(times_by_rank)))
    timings = [Timings(times, 0, size_bytes, None) for times in times_by_rank]
    return figures.measurement(Case(operation, "fp32", size_bytes, (ranks,)), ranks, timings, ["a"] * len(ranks))


def test_percentiles_are_over_iterations_so_that_a_tail_shows():
    row = measured(1000, [10] * 98 + [500] * 2, [10] * 98 + [300] * 2)
    assert (row.p50_us, row.p99_us, [each.p99_us for each in row.per_rank]) == (10, 400, [500, 300])
    assert measured(1000, [1], [9], operation="broadcast").p50_us == 9


def test_the_fit_recovers_latency_and_bandwidth_and_claims_none_from_small_sizes():
    rows = [
        measured(size, *[[(30 + size / 12_000) * (1 + 0.03 * (-1) ** power)]] * 2)
        for power in range(10)
        for size in [1000 * 4**power]
    ]
    (fit,) = figures.fits(rows)
    assert (fit.latency_us, fit.algorithm_gb_per_s) == (pytest.approx(30, 0.03), pytest.approx(12, 0.03))
    assert next(figures.fits(rows[:3])).algorithm_gb_per_s is None


def test_a_rank_that_stands_out_is_named():
    (warning,) = figures.unlike_ranks([measured(size, [10], [11], [30], [10]) for size in (1, 2, 3)])
    assert "rank 2 takes longer" in warning
    assert not list(figures.unlike_ranks([measured(size, [10], [11], [12]) for size in (1, 2, 3)]))


@pytest.mark.parametrize("world_size", [2, 3, 8, 13, 64])
def test_every_pair_meets_once_and_no_rank_twice_in_a_round(world_size):
    rounds = list(pairwise.rounds(world_size))
    assert sorted(tuple(sorted(pair)) for pairs in rounds for pair in pairs) == list(combinations(range(world_size), 2))
    assert all(len({rank for pair in pairs for rank in pair}) == 2 * len(pairs) for pairs in rounds)


@pytest.mark.parametrize(("slow_host", "expected"), [(None, []), ("c", [4, 5])])
def test_links_between_hosts_are_not_held_to_those_within_one(slow_host, expected):
    hosts = list("aabbccdd")
    speeds = {
        pair: (200 if len(ends) == 1 else 5 if slow_host in ends else 20, 1, 0)
        for pair in permutations(range(8), 2)
        for ends in [{hosts[rank] for rank in pair}]
    }
    ranks, verdict = pairwise.blame(pairwise.judge(speeds, hosts), hosts)
    assert (ranks, "(c)" in verdict) == (expected, bool(expected))


@pytest.mark.parametrize(("world_size", "expected"), [(4, []), (12, [1])])
def test_a_link_far_slower_than_its_ranks_others_is_named_as_a_link(world_size, expected):
    hosts = [f"host{rank}" for rank in range(world_size)]
    pairs = permutations(range(world_size), 2)
    speeds = {pair: (0.025 if pair == (1, 3) else 0.45 if pair[0] == 1 else 1, 1, 0) for pair in pairs}
    ranks, verdict = pairwise.blame(pairwise.judge(speeds, hosts), hosts)
    assert (ranks, "1 -> 3" in verdict) == (expected, True)


def on_gpus(rank):
    device = take_gpu(rank)
    trials = Trials(dist.new_group(backend="nccl"), torch.float32, device, 1 << 20)
    names = [name for name in OPERATIONS if name != "barrier"]
    runs = [
        measure(getattr(trials, name)(), runner, Stopwatch(device), int, 2, 5)
        for name in names
        for runner in (Eager(), GraphRunner())
    ]
    return {(each.wrong or 0, min(each.times_us) > 0) for each in runs}


@pytest.mark.gpu
@needs_two_ranks
def test_both_runners_on_gpus():
    assert run_ranks(on_gpus, 2) == [{(0, True)}] * 2
