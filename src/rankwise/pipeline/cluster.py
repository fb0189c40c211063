"""Runs the work on single ranks on a Dask cluster."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rankwise.core.errors import RankwiseError
from rankwise.core.extras import require
from rankwise.inputs.sources import Source
from rankwise.pipeline.cache import code_version

_Result = TypeVar("_Result")

CONNECT_S = 10
# Long enough for a batch system to replace a worker. Start the first ones before the analysis.
WITHOUT_WORKERS_S = 120
_MOST_ERROR_CHARS = 300


def on_cluster(read: Callable[[Source], _Result], sources: list[Source], address: str) -> Iterator[tuple[int, _Result]]:
    """Each source's position and result, as they finish. Dask gives a dead worker's files to the others."""
    distributed = require("distributed", "dask", "A scheduler")
    try:
        client = distributed.Client(address, timeout=CONNECT_S, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise RankwiseError(f"No Dask scheduler answers at {address}: {error}. Check its address.") from None
    with client:
        version = code_version()
        futures = [client.submit(_task, read, [source], version, pure=False) for source in sources]
        positions = {future.key: position for position, future in enumerate(futures)}
        finished = distributed.as_completed(futures, loop=client.loop)
        futures.clear()  # so that the cluster forgets each result once it is here
        # Fetching a result that died with the last worker blocks for good, so another thread does it.
        results: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        threading.Thread(target=_collect, args=(finished, results), daemon=True).start()
        for _ in sources:
            key, result = _next_result(results, client, address)
            if isinstance(result, BaseException):
                reason = str(result)[:_MOST_ERROR_CHARS] or type(result).__name__
                raise RankwiseError(
                    f"The cluster at {address} failed on a trace: {reason}. Its "
                    "workers need this version of rankwise, and memory for one trace in each thread."
                )
            yield positions[key], result


def _collect(finished: Any, results: queue.SimpleQueue[tuple[Any, Any]]) -> None:
    try:
        for future in finished:
            results.put((future.key, future.result()))
    except BaseException as error:  # whatever the worker raised, or Dask's word that it died or was cancelled
        results.put((None, error))


def _next_result(results: queue.SimpleQueue[tuple[Any, Any]], client: Any, address: str) -> tuple[Any, Any]:
    workers_seen_at = time.monotonic()
    while time.monotonic() - workers_seen_at <= WITHOUT_WORKERS_S:
        try:
            return results.get(timeout=1)
        except queue.Empty:
            if _has_workers(client, address):
                workers_seen_at = time.monotonic()
    raise RankwiseError(f"The cluster at {address} has had no workers for {WITHOUT_WORKERS_S} s. Start some.")


def _task(read: Callable[[Source], _Result], sources: list[Source], version: str) -> _Result:
    if version != code_version():
        raise RankwiseError("its workers have another version of rankwise")
    return read(Source(*sources[0]))


def _has_workers(client: Any, address: str) -> bool:
    try:
        return bool(client.nthreads())
    except Exception:  # each stage of a lost connection has its own error
        raise RankwiseError(
            f"The connection to the Dask scheduler at {address} was lost. Restart it, then try again."
        ) from None
