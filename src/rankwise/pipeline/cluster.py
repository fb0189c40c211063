"""Runs the work on single ranks on a Dask cluster."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rankwise.core.errors import RankwiseError
from rankwise.core.extras import require
from rankwise.pipeline.cache import code_version
from rankwise.pipeline.sources import Source

_Result = TypeVar("_Result")

CONNECT_S = 10
# Long enough for a batch system to replace a worker. Start the first ones before the analysis.
WITHOUT_WORKERS_S = 120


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
        pending = {future.key: position for position, future in enumerate(futures)}
        finished = distributed.as_completed(futures, loop=client.loop)
        futures.clear()  # so that the cluster forgets each result once it is here
        staffed_at = checked_at = time.monotonic()
        while pending:
            if finished.has_ready():
                future = next(finished)
                yield pending.pop(future.key), _result(future, address)
                continue
            time.sleep(0.01)
            if time.monotonic() - checked_at > 1:
                checked_at = time.monotonic()
                staffed_at = checked_at if _has_workers(client, address) else staffed_at
                if checked_at - staffed_at > WITHOUT_WORKERS_S:
                    raise RankwiseError(
                        f"The cluster at {address} has had no workers for {WITHOUT_WORKERS_S} s. Start some."
                    )


def _task(read: Callable[[Source], _Result], sources: list[Source], version: str) -> _Result:
    if version != code_version():
        raise RankwiseError("its workers have another version of rankwise")
    return read(Source(*sources[0]))


def _result(future: Any, address: str) -> Any:
    try:
        return future.result()
    except Exception as error:  # whatever the worker raised, or Dask's word that it died
        raise RankwiseError(
            f"The cluster at {address} failed on a trace: {str(error)[:300] or type(error).__name__}. Its workers need "
            "this version of rankwise, and memory for one trace in each thread."
        ) from None


def _has_workers(client: Any, address: str) -> bool:
    try:
        return bool(client.nthreads())
    except Exception:  # each stage of a lost connection has its own error
        raise RankwiseError(
            f"The connection to the Dask scheduler at {address} was lost. Restart it, then try again."
        ) from None
