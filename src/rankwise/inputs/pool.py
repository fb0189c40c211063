"""Local worker processes that can be stopped at any moment.

Each has a pipe of its own. `concurrent.futures` shares one, and hangs if a worker is killed while writing to it.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from rankwise.core.errors import RankwiseError
from rankwise.core.long_arrays import usable_cores
from rankwise.inputs.sources import Source

# Starting a pool costs about 30 ms, in which one process reads this much gzip.
_WORTH_A_POOL_BYTES = 200_000
_MOST_WORKERS = 32
_Result = TypeVar("_Result")


def in_pool(read: Callable[[Source], _Result], sources: list[Source], workers: int) -> Iterator[tuple[int, _Result]]:
    """Each source's position and result, as they finish."""
    # Forked workers start at once and need no `__main__` guard.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    waiting = sorted(range(len(sources)), key=lambda position: sources[position].size_bytes)  # the largest goes first
    busy: dict[Any, int] = {}
    processes = []
    try:
        for _ in range(workers):
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=_work, args=(read, theirs, os.getpid()), daemon=True))
            processes[-1].start()
            theirs.close()
            busy[ours] = waiting.pop()
            ours.send(sources[busy[ours]])
        while busy:
            for pipe in wait(list(busy)):
                position = busy.pop(pipe)
                result = _exchange(pipe, sources[position], sources[waiting[-1]] if waiting else None)
                if waiting:
                    busy[pipe] = waiting.pop()
                yield position, result
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                process.join()


def _exchange(pipe: Any, done: Source, following: Source | None) -> Any:
    try:
        result = pipe.recv()
        if following:
            pipe.send(following)
    except (EOFError, OSError):
        raise RankwiseError(
            f"A worker process died while reading {done.name}, most likely for lack of memory. Try --workers 1."
        ) from None
    if isinstance(result, Exception):
        raise result
    return result


def _work(read: Callable[[Source], object], pipe: Connection, parent: int) -> None:
    def leave_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent alone reports Ctrl-C
    threading.Thread(target=leave_with_parent, daemon=True).start()
    try:
        while True:
            source = pipe.recv()
            try:
                result = read(source)
            except Exception as error:
                result = error
            pipe.send(result)
    except (EOFError, OSError):
        return


def locally(
    read: Callable[[Source], _Result], sources: list[Source], workers: int | None = None
) -> Iterator[tuple[int, _Result]]:
    """Each source's position and result, from a pool if that is worth starting."""
    small = sum(source.size_bytes for source in sources) < _WORTH_A_POOL_BYTES and len(sources) < 50
    workers = min(usable_workers(workers or (1 if small else None)), len(sources))
    if workers <= 1:
        return enumerate(map(read, sources))
    return in_pool(read, sources, workers)


def usable_workers(wanted: int | None) -> int:
    """By default one for each core. A worker can start none of its own."""
    if multiprocessing.current_process().daemon:
        return 1
    return wanted or min(usable_cores(), _MOST_WORKERS)
