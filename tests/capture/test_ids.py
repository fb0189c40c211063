"""The id of a collective is the same on all its members, and no other has it."""

import re
import time
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

import rankwise
from rankwise.bench.ranks.internals import all_gather_single, reduce_scatter_single
from tests.ranks import run_ranks
from tests.recorded import log_lines, named, trace

WORLD = 4
HAS_FSDP = torch.__version__ >= "2.7"  # on a CPU, 2.6 has no FSDP2


def functional_collective(name):
    """torch 2.13 renamed them."""
    return getattr(functional, f"{name}_single", None) or getattr(functional, f"{name}_tensor")


def plain_calls(rank, pair, odd):
    ones = torch.ones
    dist.all_reduce(ones(3))
    dist.all_reduce(ones(5), group=pair)
    dist.all_gather([ones(2) for _ in range(WORLD)], ones(2))
    all_gather_single(ones(7 * WORLD), ones(7))
    reduce_scatter_single(ones(9), ones(9 * WORLD))
    if torch.__version__ >= "2.8":  # gloo lacked it
        dist.reduce_scatter(ones(3), [ones(3) for _ in range(WORLD)])
    dist.all_to_all_single(ones(WORLD), ones(WORLD))
    dist.broadcast(ones(11), 2)
    dist.reduce(ones(13), 1)
    dist.gather(ones(2), [ones(2) for _ in range(WORLD)] if rank == 3 else None, 3)
    dist.scatter(ones(2), [ones(2) for _ in range(WORLD)] if rank == 0 else None, 0)
    if rank != 2:
        dist.all_reduce(ones(17), group=odd)
    with torch.inference_mode():
        dist.all_reduce(ones(19))
    with dist._coalescing_manager():
        dist.all_reduce(ones(1))
        dist.all_reduce(ones(22))
    dist.barrier()
    dist.monitored_barrier()
    # Many in flight at once, of sizes that finish out of order.
    works = [
        dist.all_reduce(ones(size), group=group, async_op=True) for size in (99_999, 29, 31) for group in (pair, None)
    ]
    for work in works:
        work.wait()


def messages(rank):
    ring = [
        dist.P2POp(dist.isend, torch.ones(40 + rank), (rank + 1) % WORLD),
        dist.P2POp(dist.irecv, torch.ones(40 + (rank - 1) % WORLD), (rank - 1) % WORLD),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    if rank == 0:
        assert {dist.recv(torch.ones(50)) for _ in range(3)} == {1, 2, 3}
        for tag in (8, 7):
            dist.recv(torch.ones(50 + tag), 1, tag=tag)
    else:
        time.sleep(0.002 * (WORLD - rank))
        dist.send(torch.ones(50), 0)
        for work in [dist.isend(torch.ones(50 + tag), 0, tag=tag) for tag in (7, 8) if rank == 1]:
            work.wait()
    dist.barrier()


def every_way(rank, folder):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    odd = dist.new_group([0, 1, 3])
    ddp = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 3)), bucket_cap_mb=0.001)
    fsdp = nn.Linear(6, 6)
    if HAS_FSDP:
        fully_shard(fsdp, mesh=mesh["dp"])

    def traced(values):
        summed = functional.all_reduce(values * 2, "sum", mesh["tp"])
        return functional_collective("reduce_scatter")(summed, "sum", 0, mesh["dp"]) + 1

    compiled = torch.compile(traced, backend="aot_eager", fullgraph=True)
    with rankwise.record_collectives(folder), rankwise.profile(folder, skip=1, steps=3, shapes=True) as profile:
        for step in range(4):
            plain_calls(rank, mesh["tp"].get_group(), odd)
            messages(rank)
            ddp(torch.ones(2, 64)).sum().backward()
            fsdp(torch.ones(2, 6)).sum().backward()
            assert functional_collective("all_gather")(torch.ones(61), 0, mesh["dp"]).sum() == 122
            # Only one rank compiles, and tracing must not count as calling.
            assert (compiled if rank == 0 or step > 1 else traced)(torch.ones(62)).tolist() == [9] * 31
            profile.step()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ids")
    run_ranks(every_way, WORLD, folder)
    return folder


def test_each_id_is_on_every_member_and_nowhere_else(folder):
    by_id, groups = defaultdict(dict), {}
    for rank in range(WORLD):
        groups |= {line["name"]: line["ranks"] for line in log_lines(folder, rank, "group")}
        for call in log_lines(folder, rank):
            assert re.fullmatch("[0-9a-f]{16}", call["comms_id"])
            assert by_id[call["comms_id"]].setdefault(rank, call) is call
        assert log_lines(folder, rank, "state")[-1]["open"] == []
    for parts in by_id.values():
        first = next(iter(parts.values()))
        assert len({(call["size_bytes"], call["step"], call.get("tag")) for call in parts.values()}) == 1
        if first["kind"] in ("send", "recv"):
            assert sorted(call["kind"] for call in parts.values()) == ["recv", "send"]
            assert all(call["peer"] in parts and call["peer"] != rank for rank, call in parts.items())
        else:
            assert sorted(parts) == groups[first["group"]]
            assert len({call["kind"] for call in parts.values()}) == 1
    sizes = {(call["kind"], call["size_bytes"] // 4) for parts in by_id.values() for call in parts.values()}
    assert sizes >= {("all_reduce", 19), ("all_reduce", 23), ("all_gather", 122), ("reduce_scatter", 62), ("recv", 50)}
    assert sizes >= {("all_reduce", 67 * 65), ("gather", 8)}
    assert sizes >= {("all_gather", 42), ("reduce_scatter", 42)} or not HAS_FSDP


def test_the_trace_has_the_ids_on_calls_and_on_the_right_transfers(folder):
    for rank in range(WORLD):
        loaded = trace(folder, rank)
        logged = sorted((each for each in log_lines(folder, rank) if each["step"]), key=lambda each: each["start_ns"])
        assert [call["args"]["comms_id"] for call in named(loaded, "c10d::")] == [each["comms_id"] for each in logged]
        transfers = named(loaded, "gloo:")
        assert all("comms_id" in each["args"] for each in transfers)
        checked = [each["args"] for each in transfers if each["name"] in ("gloo:all_reduce", "gloo:send")]
        checked = [
            args for args in checked if len(args["Input Dims"]) == 1 and args["comms_size_bytes"] not in (0, 23 * 4)
        ]
        assert len(checked) > (50 if HAS_FSDP else 40)
        # The shapes are the profiler's own account, and the sizes come with the stamp.
        assert [torch.Size(args["Input Dims"][0]).numel() * 4 for args in checked] == [
            args["comms_size_bytes"] for args in checked
        ]
        assert not named(loaded, "rankwise")


def test_the_analysis_matches_by_them_and_knows_the_mesh(folder):
    collectives = rankwise.analyze(folder).collectives
    assert collectives.unmatched == 0
    labelled = {(group.ranks, group.label, group.purpose) for group in collectives.groups}
    assert labelled >= {((0, 1), "tp", "tensor"), ((1, 3), "dp", "data")}
    assert (0, 1, 3) in {group.ranks for group in collectives.groups}


def out_of_step(rank, folder):
    if rank == 0:
        with rankwise.record_collectives():
            pass
    with rankwise.profile(folder, skip=1, steps=6) as profile:
        for _ in range(7):
            time.sleep(0.01 + 0.06 * rank)
            dist.all_reduce(torch.ones(3))
            profile.step()


def test_ranks_that_count_from_different_places_are_matched_without_ids(tmp_path):
    run_ranks(out_of_step, 2, tmp_path)
    ids = [{call["args"]["comms_id"] for call in named(trace(tmp_path, rank), "c10d::")} for rank in range(2)]
    assert ids[0].isdisjoint(ids[1])
    result = rankwise.analyze(tmp_path)
    assert (result.collectives.matched, result.findings[0].ranks) == (6, (1,))
