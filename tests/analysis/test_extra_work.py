import pytest

import rankwise
from tests.handmade import finding, save, span, step, trace

SLOW_CORE = (0, 30, 28, 0, 29, 0, 30, 0)  # what rank 1's product loses, by step, in ms


def recorded(folder, own_work):
    """Each rank runs a product and then 30 ms of its own work, if it has any."""
    for rank, name in enumerate(own_work):
        events, start = [], 0
        for number, lost in enumerate(SLOW_CORE):
            products = (70_000, 70_000 + 1000 * lost)
            arrivals = [time + 30_000 * bool(own) for time, own in zip(products, own_work, strict=True)]
            length, arrival = max(arrivals) + 1000, arrivals[rank]
            events += [step(number, start, length), span("cpu_op", "aten::mm", start, products[rank])]
            events += [span("cpu_op", name, start + products[rank], 30_000)] * bool(name)
            events.append(span("cpu_op", "c10d::allreduce_", start + arrival, 20))
            transfer = span("user_annotation", "gloo:all_reduce", start + arrival + 30, length - arrival - 60)
            events.append(transfer | {"tid": 9})
            start += length
        whole = trace(events, rank, 2)
        whole["distributedInfo"]["backend"] = "gloo"
        save(folder / f"rank{rank}.json", whole)
    return rankwise.analyze(folder)


def test_work_that_one_rank_alone_runs_is_found_beside_a_peers_slow_core(tmp_path):
    found = finding(recorded(tmp_path, ("aten::sort", None)), "straggler")
    assert (found.ranks, "its peers do not run, led by aten::sort" in found.summary) == ((0,), True)
    assert found.gain_us == pytest.approx(1000 * (30 - sum(SLOW_CORE) / 8), rel=0.2)


def test_ranks_with_other_work_of_the_same_length_are_not_blamed_for_it(tmp_path):
    (found,) = [each for each in recorded(tmp_path, ("aten::sort", "aten::topk")).findings if not each.upper_bound]
    assert (found.ranks, "mostly in aten::mm" in found.summary) == ((1,), True)
