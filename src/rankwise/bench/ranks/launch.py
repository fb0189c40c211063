"""Runs a benchmark in a launcher's ranks, or in local ones of its own."""

import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from typing import Any

from rankwise.bench.plan import BenchPlan
from rankwise.bench.ranks.run import choose_backend, device_count, run_rank
from rankwise.bench.results import Benchmark
from rankwise.capture.notices import reason
from rankwise.core.errors import RankwiseError
from rankwise.core.text import count

MOST_LOCAL_RANKS = 256


@contextmanager
def _explained(rank: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError, OSError) as error:
        raise RankwiseError(
            f"The benchmark failed on rank {rank}: {reason(error)}\nTry smaller --sizes if memory ran out, a "
            "longer --timeout if time did, or rankwise doctor."
        ) from None


@contextmanager
def _keeping_stdout_clear() -> Iterator[None]:
    """NCCL's debug lines, and gloo's greetings in some releases, would stand amid the JSON."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def in_launched_rank(plan: BenchPlan) -> Benchmark | None:
    rank = int(os.environ["RANK"])
    with _explained(rank), _keeping_stdout_clear():
        return run_rank(plan, rank, int(os.environ.get("LOCAL_RANK", 0)), "env://")


def in_local_ranks(plan: BenchPlan) -> Benchmark:
    backend = choose_backend(plan)
    if plan.world_size > (most := MOST_LOCAL_RANKS if backend == "gloo" else device_count(backend)):
        raise RankwiseError(
            f"This host can run {count(most, 'rank')} on {backend}, not {plan.world_size}. For several hosts, use "
            "torchrun."
        )
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    context: Any = multiprocessing.get_context("fork" if backend == "gloo" and loopback == "lo" else "spawn")
    processes, pipes, result = [], {}, None
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for rank in range(plan.world_size):
                ours, theirs = context.Pipe(duplex=False)
                processes.append(
                    context.Process(
                        target=_local_rank, args=(plan, rank, f"file://{scratch}/store", theirs), daemon=True
                    )
                )
                processes[-1].start()
                theirs.close()
                pipes[ours] = rank
            while pipes:
                for pipe in wait(list(pipes)):
                    result = _outcome(pipe, pipes.pop(pipe)) or result
        finally:
            for process in processes:
                process.kill()
                process.join()
    assert result
    return result


def _outcome(pipe: Any, rank: int) -> Benchmark | None:
    try:
        outcome = pipe.recv()
    except EOFError:
        raise RankwiseError(f"Rank {rank} died, most likely for lack of memory. Try smaller --sizes.") from None
    if isinstance(outcome, RankwiseError):
        raise outcome
    return outcome


def _local_rank(plan: BenchPlan, rank: int, rendezvous: str, pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent alone reports Ctrl-C
    try:
        with _explained(rank), _keeping_stdout_clear():
            pipe.send(run_rank(plan, rank, rank, rendezvous))
    except RankwiseError as error:
        pipe.send(RankwiseError(str(error)))
