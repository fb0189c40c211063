"""Real jobs that stop where no collective shows it."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

import rankwise
from tests.programs import wait_until
from tests.ranks import LOOPBACK

JOB = """
import ctypes, sys, torch, torch.distributed as dist, os
from torch.utils.file_baton import FileBaton

def build_extension():
    FileBaton(__file__).wait()

def fault(moment):
    if moment == sys.argv[1] and os.environ["RANK"] in sys.argv[2]:
        build_extension()

fault("start")
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    fault("training")
fault("midway")
if sys.argv[1] == "crash" and dist.get_rank() == 1:
    ctypes.string_at(0)
dist.new_group()
dist.barrier()
"""


@contextmanager
def running(folder, verb, *arguments):
    (folder / "job.py").write_text(JOB)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [sys.executable, "-m", "rankwise", verb, "-o", folder / "run", "--", *launcher, folder / "job.py"]
    process = subprocess.Popen(
        [*command, *arguments], env=os.environ | LOOPBACK, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        yield process
    finally:
        process.terminate()
        process.communicate()


def once_stuck(folder, ranks_in_the_lock):
    def answer():
        with suppress(rankwise.RankwiseError):
            result = rankwise.hang(folder / "run")
            in_lock = [group.ranks for group in result.stacks if "file_baton.py" in "".join(group.stack[:1])]
            is_settled = all(group.state == "waiting" for group in result.stacks if group.ranks != ranks_in_the_lock)
            answers.append(result)
            return in_lock == [ranks_in_the_lock] and is_settled

    answers = []
    wait_until(answer, 120)
    return answers[-1]


@pytest.mark.parametrize(
    ("verb", "moment", "words"),
    [
        ("record", "midway", "stuck outside any collective"),
        ("record", "start", "stuck before its process group exists"),
        ("watch", "midway", "has made no progress"),
    ],
)
def test_all_ranks_stuck_on_a_lock_also_after_ctrl_c(cli, tmp_path, verb, moment, words):
    with running(tmp_path, verb, moment, "01") as process:
        result = once_stuck(tmp_path, (0, 1))
        os.killpg(process.pid, signal.SIGINT)
        process.wait()
    for answer in (result, rankwise.hang(tmp_path / "run")):
        assert words in answer.verdict
        assert "Ranks 0 and 1 are at job.py:6 in build_extension (inside file_baton.py" in answer.verdict
        assert answer.culprits == ()
    assert "job.py:10 in fault" in cli("hang", tmp_path / "run").stdout


@pytest.mark.parametrize(("verb", "moment"), [("record", "start"), ("record", "midway"), ("watch", "training")])
def test_the_rank_that_others_wait_for_is_blamed_also_after_ctrl_c(tmp_path, verb, moment):
    with running(tmp_path, verb, moment, "1") as process:
        result = once_stuck(tmp_path, (1,))
        os.killpg(process.pid, signal.SIGINT)
        process.wait()
    for answer in (result, rankwise.hang(tmp_path / "run")):
        assert [(cause.ranks, cause.reason) for cause in answer.causes] == [((1,), "stuck_outside")]


SPAWNED = """
import sys, time, torch.distributed as dist, torch.multiprocessing as mp

def rank_main(rank, store):
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    if rank == 1 and sys.argv[1] == "raises":
        raise ValueError("bad batch")
    if rank == 1:
        time.sleep(100)
    dist.barrier()

if __name__ == "__main__":
    mp.spawn(rank_main, (f"file://{__file__}.store",), 2)
"""


@pytest.mark.parametrize("fault", ["raises", "sleeps"])
def test_mp_spawn_hides_neither_an_exception_nor_ctrl_c(tmp_path, fault):
    def is_blamed():
        with suppress(rankwise.RankwiseError):
            result = rankwise.hang(tmp_path / "run")
            return result.culprits == (1,) and "in rank_main" in "".join(result.causes[0].stack[:1])

    (tmp_path / "job.py").write_text(SPAWNED)
    command = [sys.executable, "-m", "rankwise", "watch", "-o", "run", "--", sys.executable, "job.py", fault]
    with subprocess.Popen(command, env=os.environ | LOOPBACK, cwd=tmp_path, start_new_session=True) as process:
        if fault == "sleeps":
            wait_until(is_blamed, 120)
            os.killpg(process.pid, signal.SIGINT)
    assert is_blamed()
    assert rankwise.analyze(tmp_path / "run").run.state == "failed"


def test_a_later_run_is_judged_and_a_healthy_one_leaves_no_heartbeats(tmp_path):
    def run_well():
        with running(tmp_path, "record", "never", "") as process:
            assert process.wait() == 0
        assert rankwise.hang(tmp_path / "run").verdict == "No hang: every rank ended by itself."
        assert not (tmp_path / "run/startup").exists()

    run_well()
    with running(tmp_path, "record", "start", "01"):
        assert once_stuck(tmp_path, (0, 1)).source == "heartbeats"
    run_well()


def test_a_segmentation_fault_is_put_down_to_the_process(tmp_path):
    with running(tmp_path, "record", "crash", "") as process:
        process.wait()
    result = rankwise.hang(tmp_path / "run")
    assert 0 not in result.culprits
    assert "device" not in result.verdict + "".join(cause.advice for cause in result.causes)
