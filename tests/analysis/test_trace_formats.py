"""One simulated job, written for PyTorch's profiler and for Nsight Systems, gets one answer."""

import gzip
import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

import rankwise
from tests.handmade import verdicts
from tests.simulator import Fault, Job, Style, write_traces
from tests.simulator.cases import FAMILIES, faulty_case, healthy_case
from tests.simulator.nsight import write_exports

# `python -m benchmarks.trace_formats agreement` has these too.
SLOW_TO_SIMULATE = ("uneven lengths", "slow link", "rotating pauses", "host runs ahead", "stalls")


def assert_same_answer(job, style, folder, **options):
    # NVTX has no sequence numbers, and an export is never cut short as a JSON file is.
    style = replace(style, metadata="groups", missing=(*style.missing, *style.truncated), truncated=(), host_names=True)
    kineto = rankwise.analyze(write_traces(job, folder / "kineto", style))
    nsight = rankwise.analyze(write_exports(job, folder / "nsight", style, **options))
    assert verdicts(nsight) == verdicts(kineto)
    assert nsight.conclusive == kineto.conclusive
    assert nsight.step_us == pytest.approx(kineto.step_us, rel=1e-4)
    blaming = [
        [finding.gain_us for finding in result.findings if not finding.upper_bound] for result in (nsight, kineto)
    ]
    assert blaming[0] == pytest.approx(blaming[1], rel=1e-3)
    return kineto, nsight


@pytest.mark.parametrize(
    ("seed", "family"), [(seed, family) for seed, family in enumerate(FAMILIES) if family not in SLOW_TO_SIMULATE]
)
def test_a_fault_gets_the_same_verdict_and_gain(tmp_path, seed, family):
    case = faulty_case(seed, family)
    assert_same_answer(case.job, case.style, tmp_path, by_rank=seed % 2)


@pytest.mark.parametrize("seed", range(4))
def test_so_does_a_healthy_job(tmp_path, seed):
    case = healthy_case(seed)
    assert_same_answer(case.job, case.style, tmp_path, by_rank=seed % 2)


def test_payloads_give_the_same_groups_and_bandwidths(tmp_path):
    job = Job(dp=2, tp=2, pp=2, microbatches=2, layers=1, fsdp=True, faults=(Fault("compute", 0.3, (5,)),))
    results = assert_same_answer(job, Style(), tmp_path)
    kineto, nsight = (
        {
            (row.kind, result.collectives.groups[row.group].ranks, row.size_bytes): row.bus_gb_per_s
            for row in result.collectives.bandwidth
        }
        for result in results
    )
    assert nsight == pytest.approx(kineto, rel=1e-3)
    assert results[1].verdict == results[0].verdict


def test_without_payloads_the_late_rank_is_still_found(tmp_path):
    job = Job(dp=4, tp=2, faults=(Fault("compute", 0.3, (5,)),))
    assert verdicts(rankwise.analyze(write_exports(job, tmp_path, payloads=False))) == [("straggler", (5,), "compute")]


def test_graphs_that_were_recorded_whole_blame_and_clear_no_rank(tmp_path):
    """The ranks that wait inside such a graph seem to compute for longer."""
    job = Job(dp=1, tp=4, serves=True, kernel_us=80, prefill_steps=(2,), faults=(Fault("host", 3000, (1,)),))
    result = rankwise.analyze(write_exports(job, tmp_path, whole_graphs=True))
    assert verdicts(result) == []
    assert not result.conclusive
    assert "--cuda-graph-trace=node" in result.verdict


def test_groups_that_cannot_be_told_apart_clear_no_rank(tmp_path):
    """With no payloads, the tensor and the data groups' all-reduces look alike if they share a stream."""
    job = Job(dp=2, tp=4, layers=2, ranks_per_host=8, faults=(Fault("compute", 0.3, (5,)),))
    path = write_exports(job, tmp_path, payloads=False) / "node0.sqlite"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET streamId = 20 WHERE streamId != 7")
    result = rankwise.analyze(path)
    assert "Too little evidence" in result.verdict or verdicts(result) == [("straggler", (5,), "compute")]


def assert_no_all_clear(result, doubt):
    assert result.verdict.startswith("Too little evidence to rule out a late rank")
    assert doubt in result.verdict
    assert not result.conclusive


def test_there_is_no_all_clear_where_the_jobs_size_is_a_guess(tmp_path):
    path = write_exports(Job(dp=2, layers=2), tmp_path) / "node0.sqlite"
    assert rankwise.analyze(path).verdict.endswith("No rank holds the job back.")
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DROP TABLE META_DATA_CAPTURE")
    assert_no_all_clear(rankwise.analyze(path), "no export says that the job has no others")


def test_there_is_no_all_clear_where_a_process_drives_several_devices(tmp_path):
    job = Job(dp=2, layers=2)
    export = write_exports(job, tmp_path / "nsight") / "node0.sqlite"
    with closing(sqlite3.connect(export)) as database, database:
        database.execute("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET deviceId = 5 WHERE streamId = 7 AND rowid % 3 = 0")
    path = min(write_traces(job, tmp_path / "kineto").iterdir())
    trace = json.loads(gzip.decompress(path.read_bytes()))
    for kernel in [event for event in trace["traceEvents"] if event.get("cat") == "kernel" and event["tid"] == 7][::3]:
        kernel["pid"] = 5
    path.write_bytes(gzip.compress(json.dumps(trace).encode()))
    for traces in (export, path.parent):
        assert_no_all_clear(rankwise.analyze(traces), "the devices that one process drives are not compared")
