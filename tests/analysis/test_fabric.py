import os
from pathlib import Path

import pytest

import rankwise
from rankwise.bench.nccl_tests import read_nccl_tests
from tests.handmade import collective, kernel, save_ranks, step

PUBLIC = (
    Path(os.environ.get("RANKWISE_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")) / "collective-benchmarks"
)


def output(ranks=4, redop="sum", root=-1, sharded=False, factor=1.5, wrong="0", in_place="0", prefix=""):
    """A test that takes 10 us and then moves 100 GB/s, as recent versions print it."""
    lines = [
        "# nThread 1 nGpus 1",
        *(f"#  Rank  {rank} Group  0 Pid 7 on  node0 device  {rank} [0x07] H100" for rank in range(ranks)),
    ]
    lines += [
        "#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong",
        "n:1:1 [0] NCCL INFO 1 2",
    ]
    for size in (0, 10**5, 10**6, 10**7, 10**8):
        timing = f"{10 + size / 1e5:.1f} {size / (1e4 + size / 100):.2f} {factor * size / (1e4 + size / 100):.2f}"
        lines.append(
            f" {size} {size // 4 // (ranks if sharded else 1)} float {redop} {root} {timing} {wrong} {timing} "
            f"{in_place}"
        )
    return "".join(f"{prefix}{line}\r\n" for line in lines)


@pytest.mark.parametrize(
    ("options", "operation"),
    [
        ({"prefix": " 0: "}, "all_reduce"),
        ({"ranks": 2, "factor": 1, "prefix": "[1,0]<stdout>:"}, "all_reduce"),
        ({"factor": 1, "in_place": "N/A"}, "send_recv"),
        ({"sharded": True}, "reduce_scatter"),
        ({"sharded": True, "redop": "none"}, "all_gather"),
        ({"sharded": True, "redop": "none", "in_place": "N/A"}, "all_to_all"),
        ({"root": 0}, "reduce"),
        ({"root": 0, "redop": "none"}, "broadcast"),
    ],
)
def test_the_test_is_told_from_its_columns(options, operation):
    rows = read_nccl_tests(output(**options), "out.log")
    assert [(row.operation, row.size_bytes, row.p50_us) for row in rows[::3]] == [
        (operation, 10**5, 11),
        (operation, 10**8, 1010),
    ]


def test_an_ambiguous_test_needs_its_name():
    text = output(sharded=True, redop="none", wrong="N/A", in_place="N/A")
    with pytest.raises(rankwise.RankwiseError, match="all_gather or all_to_all"):
        read_nccl_tests(text, "out.log")
    assert read_nccl_tests(text, "runs/AllToAll.log")[0].operation == "all_to_all"
    both = "".join(f"# Collective test starting: {name}_perf\n{text}" for name in ("alltoall", "all_gather"))
    assert [row.operation for row in read_nccl_tests(both, "out.log")[::4]] == ["all_to_all", "all_gather"]


@pytest.fixture
def job(tmp_path):
    """Its all-reduce of 40 MB takes 1,640 us, where the fabric needs 410. Rank 0's being late is no transfer."""

    def events(rank):
        for number in range(6):
            at, late = number * 10_000, 3000 * (rank == 0)
            yield from (step(number, at, 10_000), kernel("gemm", at, 1000 + late))
            yield collective(at + 1000 + late, 4640 - late, range(4), floats=10**7, Seq=number + 1)

    return save_ranks(tmp_path / "job", [list(events(rank)) for rank in range(4)])


def test_how_far_the_transfers_fall_below_the_fabric(cli, job, tmp_path):
    (path := tmp_path / "out.log").write_text(output())
    fabric = rankwise.analyze(job, fabric=path).fabric
    (row,) = fabric.transfers
    assert (row.share, row.excess_us, row.caveats) == (
        pytest.approx(0.25, abs=0.005),
        pytest.approx(6 * 1230, rel=0.01),
        (),
    )
    assert (
        "run at 25% of the benchmark's speed. They take 1.2 ms a step longer"
        in cli("analyze", job, "--fabric", path).stdout
    )


def test_an_unlike_benchmark_is_scaled_and_called_rough_and_a_useless_one_refused(job, tmp_path):
    (path := tmp_path / "out.log").write_text(output(ranks=2, factor=1, wrong="3"))
    fabric = rankwise.analyze(job, fabric=path).fabric
    assert fabric.transfers[0].fabric_bus_gb_per_s == pytest.approx(98, abs=1)
    assert ("rough: the job's group has 4 ranks" in fabric.verdict, "wrong results" in fabric.warnings[0]) == (
        True,
        True,
    )
    path.write_text(output(root=0))
    assert rankwise.analyze(job, fabric=path).fabric.warnings == ("The benchmark has no all_reduce.",)
    path.write_text("nothing")
    with pytest.raises(rankwise.RankwiseError, match="No measurement"):
        rankwise.analyze(job, fabric=path)


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="set RANKWISE_TEST_DATA to a folder of public samples")
@pytest.mark.parametrize(
    ("name", "operation", "ranks", "hosts", "best"),
    [
        ("nccl-tests-efa-16", "all_reduce", 16, 2, 43.81),
        ("nccl_allreduce", "all_reduce", 8, 1, 235.26),
        ("nccl_allgather", "all_gather", 8, 1, 230.07),
        ("nccl_alltoall", "all_to_all", 8, 1, 226.16),
        ("nccl_broadcast", "broadcast", 8, 1, 234.70),
        ("nccl_reduce", "reduce", 8, 1, 228.83),
        ("nccl_reducescatter", "reduce_scatter", 8, 1, 231.52),
    ],
)
def test_published_output_without_its_name(name, operation, ranks, hosts, best):
    rows = read_nccl_tests((PUBLIC / f"{name}.log").read_text(), "out.log")
    assert {(row.operation, len(row.ranks), row.hosts) for row in rows} == {(operation, ranks, hosts)}
    assert (rows[-1].bus_gb_per_s, len(rows) > 25) == (best, True)
