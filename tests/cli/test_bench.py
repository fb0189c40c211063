import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rankwise.bench.plan import OPERATIONS
from tests.hosts import WORLD, hosts
from tests.programs import free_ports
from tests.ranks import LOOPBACK

QUICK = ("--iterations", 3, "--warmup", 1)
EXAMPLE = Path(__file__).parents[2] / "examples" / "slow_loader"


def test_every_operation_is_right_in_each_dtype_with_nccl_tests_bandwidths(cli, tmp_path):
    options = ("--ops", "all", "--sizes", "7,3000,96K", "--dtypes", "fp32,bfloat16,int8", "--plot", tmp_path / "a.svg")
    result = cli("bench", "--ranks", 3, *options, *QUICK, "--json")
    printed = json.loads(result.stdout)
    assert (result.returncode, printed["clock"], printed["backend"], printed["inventory"]["cores"] > 0) == (
        0,
        "host",
        "gloo",
        True,
    )
    assert {(row["operation"], row["wrong"]) for row in printed["results"]} == {
        (name, None if name == "barrier" else 0) for name in OPERATIONS
    }
    factors = {
        "all_reduce": 4 / 3,
        "all_gather": 2 / 3,
        "reduce_scatter": 2 / 3,
        "all_to_all": 2 / 3,
        "broadcast": 1,
        "reduce": 1,
    }
    for row in [each for each in printed["results"] if each["operation"] in factors]:
        assert row["bus_gb_per_s"] == pytest.approx(
            row["size_bytes"] / row["p50_us"] / 1000 * factors[row["operation"]], rel=1e-4
        )
        assert (row["p50_us"] <= row["p99_us"], [each["rank"] for each in row["per_rank"]]) == (True, [0, 1, 2])
    assert max(row["size_bytes"] for row in printed["results"] if row["operation"] == "all_gather") == 96 << 10
    assert (len(printed["fits"]), "<svg" in (tmp_path / "a.svg").read_text()) == (36, True)


def test_under_torchrun_in_subgroups(tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=4",
        f"--master-port={free_ports(1)[0]}",
    ]
    options = [
        "--group-size=2",
        "--group-stride=2",
        "--sizes=1K",
        "--ops=broadcast",
        "--iterations=3",
        "-o",
        tmp_path / "a.json",
    ]
    result = subprocess.run(
        [*torchrun, "-m", "rankwise", "bench", *options], env=os.environ | LOOPBACK, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.count("timed by the host's clock")) == (0, 1), result.stderr
    assert [row["ranks"] for row in json.loads((tmp_path / "a.json").read_text())["results"]] == [[0, 2], [1, 3]]


def test_a_jobs_collectives_are_replayed_and_its_transfers_set_against_them(cli, tmp_path):
    assert "in the job" in cli("bench", "--replay", EXAMPLE, *QUICK, "-o", tmp_path / "a.json").stdout
    replayed = json.loads((tmp_path / "a.json").read_text())["results"]
    job = json.loads(cli("analyze", EXAMPLE, "--json", "--fabric", tmp_path / "a.json").stdout)
    assert sum(row["job_count"] for row in replayed) == job["collectives"]["matched"]
    expected = {row["size_bytes"]: pytest.approx(row["p50_us"], rel=1e-3) for row in replayed}
    assert {row["size_bytes"]: row["fabric_us"] for row in job["fabric"]["transfers"]} == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--sizes 4M:1K", "--sizes takes"),
        ("--ops allgater", "--ops takes"),
        ("--dtypes fp7", "--dtypes takes"),
        ("--plot a.bmp", ".png"),
        ("--ranks 4 --group-size 3", "cannot be split"),
        ("--backend gloo --graph", "needs NCCL"),
    ],
)
def test_mistakes_are_explained(cli, options, words):
    result = cli("bench", *options.split())
    assert (result.returncode, words in result.stderr) == (2, True)


@pytest.fixture
def four_hosts():
    with hosts(4) as inside:
        yield inside


@pytest.mark.parametrize("fault", ["link", "node"])
def test_pairwise_finds_what_is_throttled(four_hosts, fault):
    throttle = "tbf rate 200mbit burst 32k latency 200ms"
    link = [
        "qdisc add dev eth0 root handle 1: htb",
        "class add dev eth0 parent 1: classid 1:1 htb rate 40gbit quantum 60000",
        f"qdisc add dev eth0 parent 1:1 {throttle}",
        "filter add dev eth0 parent 1: protocol ip u32 match ip dst 10.77.0.4/32 flowid 1:1",
    ]
    for command in link if fault == "link" else [f"qdisc add dev eth0 root {throttle}"]:
        subprocess.run(four_hosts(1, f"tc {command}"), check=True)
    world = WORLD | {"WORLD_SIZE": "4"}
    command = [sys.executable, "-m", "rankwise", "bench", "--pairwise", "--sizes=2M", "--timeout=100", "--json"]
    ranks = [
        subprocess.Popen(
            [*four_hosts(rank, ""), *command], env=os.environ | world | {"RANK": str(rank)}, stdout=subprocess.PIPE
        )
        for rank in range(4)
    ]
    result, *others = [rank.communicate(timeout=150)[0] for rank in ranks]
    printed = json.loads(result)
    slow = {(each["source"], each["target"]): each["gb_per_s"] for each in printed["links"] if each["slow"]}
    pairs = [(1, 3)] if fault == "link" else [(1, 0), (1, 2), (1, 3)]
    # On a busy machine another link may be at half speed too, but none near the throttle's.
    assert {pair: speed for pair, speed in slow.items() if speed < 0.05} == dict.fromkeys(
        pairs, pytest.approx(0.025, rel=0.25)
    )
    assert 1 in printed["slow_ranks"] if fault == "node" else "1 -> 3" in printed["verdict"]
    assert others == [b""] * 3
