"""Real hangs and crashes, planted in real gloo ranks."""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.records.log_writer import CALLED, TAIL_SLOT
from tests.programs import wait_until
from tests.ranks import run_ranks, started
from tests.recorded import log_lines

ONES = torch.ones


def take_a_nap():
    time.sleep(100)


def step(rank, groups, fault):
    """Two stages of two replicas: a message, a pair's all-reduce, then three of the world's."""
    pair, twin = groups
    if fault == "asleep":
        take_a_nap()
    elif fault == "lock":
        ctypes.PyDLL(None).sleep(100)
    elif fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "raises":
        raise ValueError("bad batch")
    if dist.get_world_size() == 4 and not os.environ.get("NO_MESSAGES"):
        if rank >= 2:
            dist.recv(ONES(6), rank - 2)
        elif fault != "no_send":
            dist.send(ONES(6), rank + 2)
    dist.all_reduce(ONES(8), group=pair)
    for group in (twin, None) if fault == "order" else (None, twin):
        dist.all_reduce(
            ONES(1000 + 24 * (fault == "size"), dtype=torch.float64 if fault == "dtype" else None), group=group
        )
    dist.all_to_all_single(*(ONES(8 + 8 * (fault == "parts")) for _ in range(2)))
    if fault == "kind":
        dist.barrier()
    if fault != "skips":
        dist.broadcast(ONES(3), 0)


def job(rank, folder, culprit, fault):
    groups = dist.new_subgroups(2)[0], dist.new_group()
    with rankwise.record_collectives(folder):
        for number in range(8):
            step(rank, groups, fault if (rank, number) == (culprit, 5) else None)


def stuck_for_a_second(folder, rank):
    with suppress(OSError, EOFError, IndexError):
        state = log_lines(folder, rank, "state")[-1]
        return any(state["clock_ns"] - call["start_ns"] > 1.2e9 for call in state["open"])


def planted(folder, world_size, culprit, fault):
    """Runs until each other rank is dead, done or stuck, and then kills them all, as a scheduler would."""
    with started(job, world_size, folder, culprit, fault) as (processes, _):
        others = [rank for rank in range(world_size) if rank != culprit]
        wait_until(lambda: all(not processes[rank].is_alive() or stuck_for_a_second(folder, rank) for rank in others))
    return rankwise.hang(folder)


@pytest.mark.parametrize(
    ("culprit", "fault", "reason"),
    [
        (1, "asleep", "never_arrived"),
        (3, "lock", "never_arrived"),
        (2, "killed", "never_arrived"),
        (0, "raises", "never_arrived"),
        (2, "order", "wrong_order"),
        (3, "skips", "wrong_order"),
        (2, "kind", "kind_mismatch"),
        (1, "size", "size_mismatch"),
        (1, "parts", "size_mismatch"),
        (2, "dtype", "dtype_mismatch"),
    ],
)
def test_the_culprit_and_the_reason_among_four_ranks(tmp_path, culprit, fault, reason):
    result = planted(tmp_path, 4, culprit, fault)
    assert (result.culprits, result.causes[0].reason) == ((culprit,), reason), result
    if fault == "asleep":
        assert result.causes[0].stack[0].endswith("in take_a_nap")
        assert {each.ranks: each.waiting_for for each in result.waiting} == {(0,): (1,), (2,): (3,), (3,): (1,)}
    if fault == "killed":
        assert "records break off" in result.verdict
    if fault == "kind":
        assert {(each.ranks, each.collective.kind) for each in result.waiting} >= {((2,), "barrier")}
    if fault == "raises":
        assert "ValueError: bad batch" in result.verdict
        assert result.causes[0].stack[0].endswith("in step")


@pytest.mark.parametrize(("fault", "reason"), [("size", "size_mismatch"), ("order", "wrong_order")])
def test_between_two_ranks_the_one_that_left_its_routine_is_named(tmp_path, fault, reason):
    result = planted(tmp_path, 2, 0, fault)
    assert (result.culprits, result.causes[0].reason, result.causes[0].confidence) == ((0,), reason, "medium")


def test_a_skipped_send_shows_as_a_deadlock_that_holds_the_sender(tmp_path):
    result = planted(tmp_path, 4, 1, "no_send")
    assert (result.culprits, result.causes[0].reason) == ((1,), "wrong_order"), result


def saving(rank, folder):
    pair = dist.new_subgroups(2)[0]
    with rankwise.record_collectives(folder), suppress(RuntimeError):
        for number in range(4):
            time.sleep(3.5 * ((rank, number) == (3, 2)))
            dist.all_reduce(ONES(1), group=pair)
            dist.all_reduce(ONES(1))


def test_a_rank_that_comes_after_the_timeout_is_blamed_and_not_one_that_waited_for_it(tmp_path):
    run_ranks(saving, 4, tmp_path, timeout_s=2)
    result = rankwise.hang(tmp_path)
    assert (result.culprits, "had timed out" in result.verdict, "in saving" in result.causes[0].stack[0]) == (
        (3,),
        True,
        True,
    )


def test_a_healthy_job_has_no_culprit_finished_running_or_killed(cli, tmp_path):
    run_ranks(job, 4, tmp_path / "finished", None, None)
    assert cli("hang", tmp_path / "finished").stdout == "No hang: every rank ended by itself.\n"
    with started(for_ever, 4, tmp_path / "running") as (processes, _):
        wait_until(lambda: len(list(tmp_path.glob("running/collectives/*.gz"))) == 4)
        assert [rankwise.hang(tmp_path / "running").culprits for _ in range(10)] == [()] * 10
        for process in processes:
            os.kill(process.pid, signal.SIGSTOP)
    assert rankwise.hang(tmp_path / "running").verdict.startswith("No hang shows")


def for_ever(rank, folder):
    groups = dist.new_subgroups(2)[0], dist.new_group()
    with rankwise.record_collectives(folder):
        while True:
            step(rank, groups, None)
            time.sleep(0.01)


def dumped(rank, folder, fault, as_json):
    """No recorder of ours: the ranks time out, and then dump gloo's flight recorder."""
    from datetime import timedelta

    os.environ["NO_MESSAGES"] = "1"
    limit = timedelta(seconds=3)
    groups = dist.new_subgroups(2, timeout=limit)[0], dist.new_group(timeout=limit)
    with suppress(RuntimeError):
        for number in range(8):
            if (rank, number) == (1, 5) and fault == "absent":
                time.sleep(4)
                break
            if rank % 2 == 0:  # a message moves the group's count on these ranks alone
                dist.recv(ONES(1), 0) if rank else dist.send(ONES(1), 2)
            step(rank, groups, fault if (rank, number) == (1, 5) else None)
    recorder = torch._C._distributed_c10d
    (folder / f"fr_{rank}").write_bytes(recorder._dump_fr_trace_json() if as_json else recorder._dump_fr_trace())


@pytest.mark.parametrize(
    ("fault", "as_json", "reason"), [("absent", False, "never_arrived"), ("order", True, "wrong_order")]
)
def test_gloos_own_flight_recorder(tmp_path, fault, as_json, reason):
    run_ranks(dumped, 4, tmp_path, fault, as_json, timeout_s=3)
    result = rankwise.hang(tmp_path)
    assert (result.culprits, result.causes[0].reason, result.source) == ((1,), reason, "flight_recorder"), result


def save_checkpoint():
    dist.barrier()


def with_extra_call(rank, folder, is_barrier):
    with rankwise.record_collectives(folder), suppress(RuntimeError):
        for _ in range(3 + (rank == 0 and not is_barrier)):
            dist.all_reduce(ONES(1000))
        if is_barrier:
            if rank == 0:
                save_checkpoint()
            dist.barrier()


@pytest.mark.parametrize(("world_size", "confidence"), [(2, "medium"), (4, "high")])
def test_an_extra_barrier_is_traced_to_its_line(tmp_path, world_size, confidence):
    run_ranks(with_extra_call, world_size, tmp_path, True, timeout_s=3)
    (cause,) = rankwise.hang(tmp_path).causes
    assert (cause.ranks, cause.reason, cause.confidence) == ((0,), "site_mismatch", confidence)
    assert "in save_checkpoint" in cause.summary


def test_a_rank_with_more_batches_is_blamed_and_not_those_that_finished(tmp_path):
    run_ranks(with_extra_call, 4, tmp_path, False, timeout_s=3)
    assert [(cause.ranks, cause.reason) for cause in rankwise.hang(tmp_path).causes] == [((0,), "extra_call")]


def log_metric():
    dist.all_reduce(ONES(1))


def with_lone_metric(rank, folder):
    with rankwise.record_collectives(folder), suppress(RuntimeError):
        if rank == 0:
            log_metric()
        dist.all_reduce(ONES(100))


def test_calls_that_differ_in_size_and_place_are_not_to_be_padded(tmp_path):
    with started(with_lone_metric, 3, tmp_path, timeout_s=3) as (processes, _):
        wait_until(lambda: not any(process.is_alive() for process in processes))
    (cause,) = rankwise.hang(tmp_path).causes
    assert (cause.ranks, cause.reason) == ((0,), "size_mismatch")
    assert "in log_metric, and the second from" in cause.summary
    assert cause.advice.startswith("A call was skipped")


def test_an_exception_that_a_launcher_turns_into_an_exit_is_kept(tmp_path):
    with started(exiting, 2, tmp_path) as (processes, _):
        wait_until(lambda: not any(process.is_alive() for process in processes))
    assert "Rank 1 had raised ValueError: bad batch" in rankwise.hang(tmp_path).verdict


def exiting(rank, folder):
    with rankwise.record_collectives(folder):
        try:
            if rank == 1:
                raise ValueError("bad batch")
            dist.barrier()
        except Exception:
            sys.exit(1)


def crashing(rank, folder):
    with rankwise.record_collectives(folder):
        for number in range(4):
            dist.all_reduce(ONES(1000), async_op=True).wait()
            if (rank, number) == (1, 2):
                os.kill(os.getpid(), signal.SIGKILL)


def test_a_rank_that_died_before_it_noted_a_calls_end_did_not_stall_in_that_call(tmp_path):
    with started(crashing, 2, tmp_path) as (processes, _):
        wait_until(lambda: not any(process.is_alive() for process in processes))
    tail = tmp_path / "collectives/rank1_collectives.tail"
    slots = bytearray(tail.read_bytes())
    last = max(range(0, len(slots), TAIL_SLOT.size), key=lambda at: TAIL_SLOT.unpack_from(slots, at)[1])
    slots[last] = CALLED
    tail.write_bytes(slots)
    (cause,) = rankwise.hang(tmp_path).causes
    assert (cause.ranks, cause.reason, cause.collective.seq) == ((1,), "never_arrived", 4)
    assert "PYTHONFAULTHANDLER" in cause.advice
