"""What real devices and their libraries put in a trace, in small made-up copies."""

import pytest

import rankwise
from tests.handmade import collective, finding, kernel, launch, save, save_ranks, span, step, trace


def analyse(folder, events, **header):
    return rankwise.analyze(save(folder / "trace.json", trace(events, **header)))


def test_a_dependent_launch_behind_a_collective_is_waiting_and_not_compute(tmp_path):
    events = [kernel("all_reduce_one_shot", 100, 3000), kernel("rms_norm", 102, 3003), kernel("gemm", 3105, 50)]
    device = analyse(tmp_path, events).ranks[0].device
    assert device.compute_us == 55
    assert device.exposed_comm_us == 3000
    assert {each.name: each.device_us for each in rankwise.ops(tmp_path).operators}["rms_norm"] == 5


def test_a_kernel_on_another_branch_of_a_graph_overlaps_the_collective(tmp_path):
    device = analyse(tmp_path, [kernel("all_reduce_one_shot", 100, 90), kernel("gemm", 110, 45)]).ranks[0].device
    assert device.overlap == 0.5


def test_a_collective_that_is_launched_early_arrives_when_its_input_is_ready(tmp_path):
    def rank(gemm_us):
        events = []
        for number in range(3):
            start = 5000 * number
            events += [step(number, start, 5000), kernel("gemm", start, gemm_us)]
            events.append(collective(start + 5, 4005, [0, 1], stream=7))
        return events

    waits = rankwise.analyze(save_ranks(tmp_path, [rank(1000), rank(4000)])).collectives.longest_waits
    assert [(each.last_rank, each.wait_us, each.transfer_us) for each in waits] == [(1, 3000, 10)] * 3


@pytest.mark.parametrize("tie", ["annotation", "sequence number"])
def test_a_collective_of_several_kernels_is_one(tmp_path, tie):
    events = []
    for number in range(2):
        start = 10_000 * number
        numbered = {"Seq": number} if tie == "sequence number" else {}
        if tie == "annotation":
            events.append(span("user_annotation", "nccl:_all_gather_base", start, 50))
        for index, (offset, length) in enumerate([(100, 20), (130, 1500), (2700, 100)]):
            link = 3 * number + index
            events.append(launch(start + 10 * index + 1, link, "hipStreamBatchMemOp"))
            events.append(collective(start + offset, length, range(8), "_allgather_base", correlation=link, **numbered))
    (row,) = analyse(tmp_path, events, rank=0, world_size=8).collectives.bandwidth
    assert row.count == 2
    assert row.transfer_us == 2700


@pytest.mark.parametrize("with_original", [True, False])
def test_sglangs_copy_for_perfetto_is_the_same_job(tmp_path, with_original):
    events = [kernel("all_reduce_one_shot", 100, 3000), kernel("rms_norm", 102, 3003)]
    moved = trace([events[0], events[1] | {"tid": "7_hack"}])
    if with_original:
        save(tmp_path / "run-TP-0.trace.json.gz", trace(events))
    save(tmp_path / "perfetto-compatible-run-TP-0.trace.json.gz", moved)
    save(tmp_path / "perfetto-compatible-merged-run.trace.json.gz", moved)
    (rank,) = rankwise.analyze(tmp_path).ranks
    assert ["perfetto" in name.rpartition("/")[2] for name in rank.files] == [not with_original]
    assert rank.device.compute_us == 5


@pytest.mark.parametrize("category", ["user_annotation", "cpu_op"])
def test_a_host_that_polls_for_a_kernel_inside_an_operator_is_waiting(tmp_path, category):
    events = [step(0, 0, 60_000)]
    for index in range(3):
        start, link = 20_000 * index, 3 * index
        events += [launch(start + 10, link), kernel("gemm", start + 20, 19_990, correlation=link)]
        events += [span(category, "ep::dispatch", start + 50, 19_940), launch(start + 60, link + 1)]
        events.append(kernel("count_tokens", start + 70, 19_880, stream=9, correlation=link + 1))
        events += [launch(start + 19_965, link + 2), kernel("send", start + 19_975, 5, stream=9, correlation=link + 2)]
    assert analyse(tmp_path, events).critical_path.by_kind["compute"] > 0.98


def test_the_stacks_name_a_pause(tmp_path):
    events = [span("python_function", "app/server.py(9): event_loop", 0, 40_000)]
    for number in range(4):
        start = 10_000 * number
        events += [step(number, start, 10_000), launch(start + 10, number)]
        events.append(kernel("gemm", start + 20, 1000, correlation=number))
        events.append(span("python_function", "app/output.py(40): process_results", start + 30, 9900))
        events.append(span("python_function", "app/output.py(77): detokenise", start + 5000, 4000))
    found = finding(analyse(tmp_path, events), "launch_bound")
    assert found.evidence[0].event == "a pause in process_results (output.py:40)"


def test_frees_that_wait_for_the_device_are_the_allocators_stall(tmp_path):
    events = []
    for index in range(50):
        start = 10_000 * index
        events += [span("cpu_op", "aten::mm", start, 9990), launch(start + 10, 2 * index)]
        events.append(kernel("gemm", start + 20, 1000, correlation=2 * index))
        events.append(launch(start + 30, 2 * index + 1, "hipFree", length=9900))
    result = analyse(tmp_path, events)
    assert [each.kind for each in result.findings] == ["allocator_stall"]
    assert result.findings[0].gain_share == pytest.approx(0.89, abs=0.02)
    assert "50 calls of hipFree" in result.verdict
    assert not [warning for warning in result.warnings if "not recorded" in warning]


@pytest.mark.parametrize("has_stacks", [True, False])
def test_stacks_are_asked_for_only_where_the_trace_has_none(tmp_path, has_stacks):
    events = [span("python_function", "app/server.py(9): event_loop", 0, 40_000)] if has_stacks else []
    for number in range(4):
        start = 10_000 * number
        events += [step(number, start, 10_000), launch(start + 10, number)]
        events.append(kernel("gemm", start + 20, 1000, correlation=number))
    assert ("stack" in finding(analyse(tmp_path, events), "launch_bound").advice) != has_stacks
