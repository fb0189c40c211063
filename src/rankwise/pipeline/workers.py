"""Reads and summarises files, several at a time."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rankwise.analysis.rank.summary import RankSummary, UnusableTraceError, summarise
from rankwise.core.errors import RankwiseError
from rankwise.pipeline.discover import Candidate
from rankwise.traces.reader import read_trace
from rankwise.traces.splitter import NotATraceError

Progress = Callable[[int, int], None]

# Starting a pool costs about 80 ms, in which one process reads this much gzip.
_WORTH_A_POOL_BYTES = 500_000
_MOST_WORKERS = 32


class Failure(NamedTuple):
    reason: str
    is_trace: bool


def summarise_file(path: Path) -> RankSummary | Failure:
    try:
        return summarise(read_trace(path))
    except NotATraceError as error:
        return Failure(str(error), is_trace=False)
    except UnusableTraceError as error:
        return Failure(str(error), is_trace=True)
    except OSError as error:
        return Failure((error.strerror or str(error)).lower(), is_trace=False)
    except MemoryError:
        return Failure("there is not enough memory to read it", is_trace=True)


def summarise_all(
    candidates: list[Candidate], workers: int | None, progress: Progress | None
) -> list[RankSummary | Failure]:
    if workers is not None and workers < 1:
        raise RankwiseError(f"The number of workers must be 1 or more, not {workers}.")
    if workers is None:
        small = sum(candidate.size_bytes for candidate in candidates) < _WORTH_A_POOL_BYTES
        workers = 1 if small else min(_usable_cores(), _MOST_WORKERS)
    paths = [candidate.path for candidate in candidates]
    workers = 1 if multiprocessing.current_process().daemon else min(workers, len(paths))
    results = []
    for result in _in_pool(paths, workers) if workers > 1 else map(summarise_file, paths):
        results.append(result)
        if progress:
            progress(len(results), len(paths))
    return results


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _in_pool(paths: list[Path], workers: int) -> Iterator[RankSummary | Failure]:
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    # Forked workers start at once and need no `__main__` guard. They use nothing that a parent's threads may hold.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    # On Ctrl-C the workers die silently, and the parent alone reports it.
    pool = ProcessPoolExecutor(workers, context, signal.signal, (signal.SIGINT, signal.SIG_DFL))
    try:
        yield from pool.map(summarise_file, paths)
    except BrokenProcessPool:
        raise RankwiseError(
            "A worker process died while reading the traces, most likely for lack of memory. Try --workers 1."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
