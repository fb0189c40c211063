"""A real Dask scheduler and workers, as separate processes on loopback."""

import subprocess
import sys

import pytest
from distributed import Client

import rankwise
from tests.programs import free_ports
from tests.simulator import Fault, Job, write_traces


@pytest.fixture
def cluster(tmp_path):
    (port,) = free_ports(1)
    address, dask = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [[*dask, "scheduler", "--port", str(port), *local]]
    commands += [[*dask, "worker", address, "--nthreads", "1", "--no-nanny", *local]] * 2
    processes = [subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) for command in commands]
    try:
        with Client(address, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
        yield address, processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_traces(Job(dp=32, faults=(Fault("gc", 9000, (5,)),)), tmp_path_factory.mktemp("job"))


def test_the_result_is_the_same_though_a_worker_is_killed_midway(cluster, job, monkeypatch):
    address, processes = cluster
    monkeypatch.chdir(job.parent)  # the workers are elsewhere
    expected = rankwise.analyze(job.name, cache=False)
    monkeypatch.setattr("rankwise.pipeline.workers.reader_for", None)  # nothing is read in this process
    result = rankwise.analyze(job.name, scheduler=address, progress=lambda done, _: done == 3 and processes[1].kill())
    assert processes[1].wait() < 0
    assert result == expected


@pytest.mark.parametrize(("killed", "message"), [((1, 2), "no workers"), ((0,), "cluster|connection")])
def test_a_cluster_that_dies_ends_in_a_message(cluster, job, monkeypatch, killed, message):
    address, processes = cluster
    monkeypatch.setattr("rankwise.pipeline.cluster.WITHOUT_WORKERS_S", 1)
    with pytest.raises(rankwise.RankwiseError, match=message):
        rankwise.analyze(job, scheduler=address, progress=lambda *_: [processes[index].kill() for index in killed])


def test_no_scheduler(healthy, monkeypatch):
    monkeypatch.setattr("rankwise.pipeline.cluster.CONNECT_S", 1)
    with pytest.raises(rankwise.RankwiseError, match="No Dask scheduler answers"):
        rankwise.analyze(healthy, scheduler=f"127.0.0.1:{free_ports(1)[0]}")
