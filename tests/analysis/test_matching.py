import pytest

import rankwise
from tests.handmade import collective, kernel, launch, load, save, save_ranks, span, step, verdicts
from tests.simulator import Fault, Job, Style, simulate, write_traces
from tests.simulator.kineto import clock_us

HYBRID = Job(dp=2, tp=2, pp=2, microbatches=3, layers=2, steps=4, ranks_per_host=2)


def collective_count(job):
    parts = [task.comm for tasks in simulate(job) for task in tasks if task.comm and task.step]
    return round(sum(1 / (2 if "peer" in part else len(part["members"])) for part in parts))


@pytest.mark.parametrize("metadata", ["seq", "groups", "none"])
def test_a_hybrid_job_on_skewed_clocks(tmp_path, metadata):
    style = Style(metadata, clock_skew_us=40_000, host_names=False)
    result = rankwise.analyze(write_traces(HYBRID, tmp_path, style))
    assert (result.collectives.matched, result.collectives.unmatched) == (collective_count(HYBRID), 0)
    truth = [clock_us(HYBRID, style, rank) - clock_us(HYBRID, style, 0) for rank in range(8)]
    assert [rank.clock_offset_us for rank in result.ranks] == pytest.approx(truth, abs=5)
    assert [rank.stage for rank in result.ranks] == [0, 0, 0, 0, 1, 1, 1, 1]
    purposes = {group.ranks: group.purpose for group in result.collectives.groups}
    assert (purposes[0, 1], purposes[0, 2], purposes[0, 4]) == ("tensor", "data", "pipeline")
    assert verdicts(result) == []


@pytest.mark.parametrize("metadata", ["seq", "groups", "none"])
def test_one_missing_kernel_shifts_nothing(tmp_path, metadata):
    job = Job(faults=(Fault("compute", 0.2, (3,)),))
    write_traces(job, tmp_path, Style(metadata, clock_skew_us=30_000))
    damaged = load(tmp_path, 1)
    damaged["traceEvents"].remove([event for event in damaged["traceEvents"] if "Kernel_" in event["name"]][9])
    save(tmp_path / "rank1_trace.json.gz", damaged)
    result = rankwise.analyze(tmp_path)
    assert (result.collectives.matched, result.collectives.unmatched) == (23, 1)
    assert {each.last_rank for each in result.collectives.longest_waits} == {3}
    assert any("leave out step 12" in warning for warning in result.warnings)
    assert verdicts(result) == [("straggler", (3,), "compute")]


def test_colliding_comms_ids_do_not_join_groups(tmp_path):
    def events(rank):
        pair = [rank // 2 * 2, rank // 2 * 2 + 1]
        return [collective(100 + 500 * (rank // 2), 50, pair, group=str(pair[0]), Seq=1, **{"Comms Id": 2**63 + 5})]

    result = rankwise.analyze(save_ranks(tmp_path, [events(rank) for rank in range(4)]))
    assert result.collectives.matched == 2
    assert [group.ranks for group in result.collectives.groups] == [(0, 1), (2, 3)]
    assert [rank.clock_aligned for rank in result.ranks] == [True, True, False, False]


def test_bandwidth_comes_from_the_transfer_alone(tmp_path):
    def events(rank):
        arrival = 900 if rank == 2 else 100
        return [collective(2000 * n + arrival, 1000 - arrival, range(4), floats=250_000, Seq=n + 1) for n in range(3)]

    folder = save_ranks(tmp_path, [events(rank) for rank in range(4)])
    (row,) = rankwise.analyze(folder).collectives.bandwidth
    assert (row.kind, row.size_bytes, row.count, row.wait_us, row.transfer_us) == ("all_reduce", 10**6, 3, 800, 100)
    assert (row.algorithm_gb_per_s, row.bus_gb_per_s, row.lower_bound) == (10, 15, False)
    (folder / "rank2.json").unlink()
    (row,) = rankwise.analyze(folder).collectives.bandwidth
    assert (row.algorithm_gb_per_s, row.lower_bound) == (pytest.approx(10 / 9, rel=1e-4), True)


def test_a_batch_of_sends_and_recvs_takes_its_arguments_from_the_records_before_it(tmp_path):
    def events(rank):
        found = [step(0, 0, 1000)]
        for at, kind in ((10, "send"), (20, "recv")):
            record = collective(0, 0, [0, 1], kind, Seq=1, **{"Dst Rank" if kind == "send" else "Src Rank": 1 - rank})
            found.append(span("cpu_op", "record_param_comms", at, 5, **record["args"]))
        found += [span("user_annotation", "nccl:coalesced", 30, 10), launch(32, 1)]
        return [*found, kernel("ncclDevKernel_SendRecv", 50 + 100 * rank, 200 - 100 * rank, correlation=1)]

    collectives = rankwise.analyze(save_ranks(tmp_path, [events(0), events(1)])).collectives
    assert (collectives.matched, collectives.unmatched) == (2, 0)
    assert {(each.size_bytes, each.last_rank, each.transfer_us) for each in collectives.longest_waits} == {
        (4000, 1, 100)
    }


def test_blame_passes_through_a_victim(tmp_path):
    """Rank 4 is late to its data group only because it waits for rank 5 in their tensor group."""
    job = Job(dp=4, tp=2, faults=(Fault("data_loading", 20_000, (5,)),))
    result = rankwise.analyze(write_traces(job, tmp_path))
    groups, waits = result.collectives.groups, result.collectives.longest_waits
    passed = [each for each in waits if groups[each.group].ranks == (0, 2, 4, 6) and each.wait_us > 10_000]
    assert {(each.last_rank, each.blamed_rank) for each in passed} == {(4, 5)}
    assert verdicts(result) == [("straggler", (5,), "data_loading")]
    assert next(iter(result.critical_path.by_rank)) in (4, 5)
    assert result.critical_path.by_kind["data_loading"] == pytest.approx(20_300 / result.step_us, rel=0.1)


def test_a_send_and_a_recv_that_have_the_same_times_by_chance_are_two_kernels(tmp_path):
    def events(rank):
        found = []
        for number in range(4):
            start, is_equal = 1000 * number, rank == 0 and number == 2
            found.append(step(number, start, 1000))
            for stream, kind in enumerate(("send", "recv")):
                correlation, length = 1 + 2 * number + stream, 200 if is_equal else 200 + stream
                args = {"Dst Rank" if kind == "send" else "Src Rank": 1 - rank, "correlation": correlation}
                found.append(launch(start + 10 * stream + 10, correlation))
                found.append(collective(start + 100, length, [0, 1], kind, stream=20 + stream, **args))
        return found

    result = rankwise.analyze(save_ranks(tmp_path, [events(0), events(1)]))
    assert result.collectives.matched == 8
    assert not any("missing" in warning for warning in result.warnings)


def test_a_replay_is_exact_though_the_clocks_are_decades_apart(tmp_path):
    job = Job(ranks_per_host=1, steps=4, faults=(Fault("compute", 0.4, (1,)),))
    result = rankwise.analyze(write_traces(job, tmp_path, Style(clock_skew_us=8e14, origin_us=1e15, metadata="none")))
    assert result.replay_error == 0
    assert verdicts(result) == [("straggler", (1,), "compute")]
