"""Reads and summarises files, several at a time."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rankwise.analysis.rank.summary import RankSummary, UnusableTraceError, summarise
from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing, short_name
from rankwise.pipeline.discover import Candidate
from rankwise.traces.columns import Role
from rankwise.traces.markers import common_annotations, with_markers
from rankwise.traces.reader import read_trace
from rankwise.traces.splitter import NotATraceError

Progress = Callable[[int, int], None]

# Starting a pool costs about 80 ms, in which one process reads this much gzip.
_WORTH_A_POOL_BYTES = 500_000
_MOST_WORKERS = 32


class Reading(NamedTuple):
    """How to read the traces."""

    step_marker: str | None = None
    workers: int | None = None
    progress: Progress | None = None


class Failure(NamedTuple):
    reason: str
    is_trace: bool


def summarise_file(path: Path, step_marker: str | None) -> RankSummary | Failure:
    try:
        trace = with_markers(read_trace(path), step_marker)
        if step_marker is not None and not len(trace.events.rows(Role.STEP)):
            common = [short_name(name) for name in common_annotations(trace)]
            hint = f"its commonest annotations are {listing(common)}" if common else "it has no annotations"
            return Failure(f"no event matches the step marker {step_marker!r}; {hint}", is_trace=True)
        return summarise(trace)
    except NotATraceError as error:
        return Failure(str(error), is_trace=False)
    except UnusableTraceError as error:
        return Failure(str(error), is_trace=True)
    except OSError as error:
        return Failure((error.strerror or str(error)).lower(), is_trace=False)
    except MemoryError:
        return Failure("there is not enough memory to read it", is_trace=True)


def summarise_all(candidates: list[Candidate], reading: Reading) -> list[RankSummary | Failure]:
    step_marker, workers, progress = reading
    if step_marker is not None and not step_marker.strip():
        raise RankwiseError("The step marker is empty. Give the name of the annotation that spans each step.")
    if workers is not None and workers < 1:
        raise RankwiseError(f"The number of workers must be 1 or more, not {workers}.")
    if workers is None:
        small = sum(candidate.size_bytes for candidate in candidates) < _WORTH_A_POOL_BYTES
        workers = 1 if small else min(_usable_cores(), _MOST_WORKERS)
    paths = [candidate.path for candidate in candidates]
    workers = 1 if multiprocessing.current_process().daemon else min(workers, len(paths))
    results = []
    read = partial(summarise_file, step_marker=step_marker)
    for result in _in_pool(read, paths, workers) if workers > 1 else map(read, paths):
        results.append(result)
        if progress:
            progress(len(results), len(paths))
    return results


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _in_pool(
    read: Callable[[Path], RankSummary | Failure], paths: list[Path], workers: int
) -> Iterator[RankSummary | Failure]:
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    # Forked workers start at once and need no `__main__` guard. They use nothing that a parent's threads may hold.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    # On Ctrl-C the workers die silently, and the parent alone reports it.
    pool = ProcessPoolExecutor(workers, context, signal.signal, (signal.SIGINT, signal.SIG_DFL))
    try:
        yield from pool.map(read, paths)
    except BrokenProcessPool:
        raise RankwiseError(
            "A worker process died while reading the traces, most likely for lack of memory. Try --workers 1."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
