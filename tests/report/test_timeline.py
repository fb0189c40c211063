import gzip
import json
from collections import defaultdict

import pytest

import rankwise
from tests.handmade import kernel, save, trace, verdicts
from tests.simulator import Fault, Job, Style, write_traces


def merged(cli, traces, output, *options):
    assert cli("timeline", traces, "-o", output, *options).returncode == 0
    return json.loads(gzip.decompress(output.read_bytes()))["traceEvents"]


def process_names(events):
    return [event["args"]["name"] for event in events if event["name"] == "process_name"]


def assert_well_formed(events):
    """By the Trace Event Format: slices on a thread nest, and each end of a flow lies in a slice of its thread."""
    slices, flows = defaultdict(list), defaultdict(dict)
    for event in events:
        if event["ph"] == "X":
            slices[event["pid"], event["tid"]].append(
                (round(event["ts"] * 1000), round((event["ts"] + event["dur"]) * 1000))
            )
        elif event["ph"] in "sf":
            assert flows[event["id"]].setdefault(event["ph"], event) is event
    for spans in slices.values():
        open_ends = []
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            open_ends = [each for each in open_ends if each > start]
            assert start >= 0
            assert all(end <= each for each in open_ends)
            open_ends.append(end)
    for ends in flows.values():
        assert ends["s"]["ts"] < ends["f"]["ts"]
        for end in ends.values():
            assert any(low <= round(end["ts"] * 1000) <= high for low, high in slices[end["pid"], end["tid"]])


def test_ranks_share_a_clock_and_collectives_are_joined(cli, tmp_path):
    job = Job(dp=2, pp=2, microbatches=2, layers=2, ranks_per_host=1, faults=(Fault("compute", 0.5, (1,)),))
    write_traces(job, tmp_path, Style(clock_skew_us=50_000))
    events = merged(cli, tmp_path, tmp_path / "rank9_trace.json.gz")
    assert_well_formed(events)
    assert process_names(events) == [
        "rank 0 on node0",
        "rank 1 on node1 (straggler)",
        "rank 2 on node2",
        "rank 3 on node3",
    ]
    ends = defaultdict(list)
    for event in events:
        if "collective_id" in event.get("args", ()):
            ends[event["args"]["collective_id"]].append(event["ts"] + event["dur"])
    result = rankwise.analyze(tmp_path)
    assert (len(result.ranks), verdicts(result)) == (4, [("straggler", (1,), "compute")])
    assert len(ends) == result.collectives.matched == sum(e["ph"] == "f" and e["cat"] == "collective" for e in events)
    assert all(len(own) == 2 and max(own) - min(own) < 10 for own in ends.values())
    mark = next(event for event in events if event["name"] == "finding: straggler")
    assert any(
        event.get("cat") == "kernel" and (event["pid"], event["ts"]) == (mark["pid"], mark["ts"]) for event in events
    )


def test_ranks_and_steps_cut_it_down(cli, slow_loader, tmp_path):
    events = merged(cli, slow_loader, tmp_path / "cut.json.gz", "--ranks", "0,2", "--steps", "11-12")
    assert_well_formed(events)
    assert len(process_names(events)) == 2
    assert {event["name"] for event in events if "Step" in event["name"]} == {"ProfilerStep#11", "ProfilerStep#12"}
    assert sum(event["name"] == "layer_norm_kernel" for event in events) == 2 * 2 * 4


def test_a_large_job_keeps_its_culprit_and_a_few_peers(tmp_path, monkeypatch):
    monkeypatch.setattr("rankwise.pipeline.selection._MOST_EVENTS", 800)
    result = rankwise.analyze(write_traces(Job(dp=40, layers=1, faults=(Fault("gc", 5000, (23,)),)), tmp_path / "job"))
    written = result.write_timeline(tmp_path / "plain.json")
    assert 23 in written.ranks
    assert 3 <= len(written.ranks) <= 10
    assert result.findings[0].evidence[0].step in written.steps
    assert len(written.steps) < 6
    assert len(process_names(json.loads((tmp_path / "plain.json").read_text())["traceEvents"])) == len(written.ranks)


def test_overlapping_kernels_all_stay_visible(cli, tmp_path):
    path = save(tmp_path / "trace.json", trace([kernel(f'k"{index}', 10 * index, 25) for index in range(9)]))
    events = merged(cli, path, tmp_path / "out.gz")
    assert_well_formed(events)
    assert sum(event.get("cat") == "kernel" for event in events) == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--ranks 7", "Choose among ranks 0-3"),
        ("--steps 99", "steps 10-15"),
        ("-o TRACE", "one of the traces"),
        ("-o TRACE/x", "Cannot write"),
    ],
)
def test_a_bad_request_writes_nothing(cli, healthy, tmp_path, options, message):
    result = cli(
        "timeline", healthy, *options.replace("TRACE", str(healthy / "rank0_trace.json.gz")).split(), cwd=tmp_path
    )
    assert (result.returncode, message in result.stderr, list(tmp_path.iterdir())) == (2, True, [])
