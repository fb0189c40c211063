"""Summarises files: from the cache, in local processes or on a cluster."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rankwise.analysis.rank.labels import Label
from rankwise.analysis.rank.summary import RankSummary, UnusableTraceError, summarise
from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing, short_name
from rankwise.inputs.pool import locally, usable_workers
from rankwise.inputs.sources import Source
from rankwise.pipeline.cache import SummaryCache
from rankwise.traces.columns import Role, Trace
from rankwise.traces.errors import DamagedTraceError, why_unreadable
from rankwise.traces.markers import common_annotations, with_markers
from rankwise.traces.readers import reader_for

Progress = Callable[[int, int], None]


class ReadSettings(NamedTuple):
    """How to read the traces."""

    step_marker: str | None = None
    workers: int | None = None
    progress: Progress | None = None
    cache: bool = True
    scheduler: str | None = None


class ReadFailure(NamedTuple):
    reason: str  # a clause, such as "it is empty"
    is_trace: bool  # if it is not known to be one, the file is passed over in silence unless it is named like one
    lacks_step_marker: bool = False  # nothing in it matches the user's marker


_Results = Iterator[tuple[int, RankSummary | ReadFailure]]


def read_source(
    source: Source, step_marker: str | None, *, every_input: bool = False, processes: int = 1
) -> Trace | ReadFailure:
    every_frame = every_input or step_marker is not None  # the marker may be a Python frame, however short
    try:
        trace = reader_for(source).read(source, every_input=every_input, every_frame=every_frame, processes=processes)
        return with_markers(trace, step_marker)
    except MemoryError:
        return ReadFailure("there is not enough memory to read it", is_trace=True)
    except Exception as error:
        return ReadFailure(why_unreadable(source, error), is_trace=isinstance(error, DamagedTraceError))


def summarise_source(source: Source, step_marker: str | None, processes: int = 1) -> RankSummary | ReadFailure:
    trace = read_source(source, step_marker, processes=processes)
    if isinstance(trace, ReadFailure):
        return trace
    if step_marker is not None and not len(trace.events.rows(Role.STEP)):
        common = [short_name(name) for name in common_annotations(trace)]
        hint = f"its commonest annotations are {listing(common)}" if common else "it has no annotations"
        reason = f"no event matches the step marker {step_marker!r}; {hint}"
        return ReadFailure(reason, is_trace=True, lacks_step_marker=True)
    try:
        return summarise(trace)
    except UnusableTraceError as error:
        return ReadFailure(str(error), is_trace=True)
    except MemoryError:
        return ReadFailure("there is not enough memory to analyse it", is_trace=True)


def check_settings(reading: ReadSettings) -> None:
    if reading.step_marker is not None and not reading.step_marker.strip():
        raise RankwiseError("The step marker is empty. Give the name of the annotation that spans each step.")
    if reading.workers is not None and reading.workers < 1:
        raise RankwiseError(f"The number of workers must be 1 or more, not {reading.workers}.")


def summarise_all(sources: list[Source], reading: ReadSettings) -> list[RankSummary | ReadFailure]:
    """One result for each source, in their order."""
    cache = SummaryCache(reading.step_marker) if reading.cache else None
    results: dict[int, RankSummary | ReadFailure] = {}
    labels: dict[Label, Label] = {}
    for position, source in enumerate(sources):
        if cache and (summary := cache.get(source)):
            results[position] = _with_shared_labels(summary, labels)
    missing = [position for position in range(len(sources)) if position not in results]
    for index, result in _run([sources[position] for position in missing], reading):
        position = missing[index]
        results[position] = _with_shared_labels(result, labels) if isinstance(result, RankSummary) else result
        if cache and isinstance(result, RankSummary):
            cache.put(sources[position], result)
        if reading.progress:
            reading.progress(len(results), len(sources))
    if cache:
        cache.prune()
    return [results[position] for position in range(len(sources))]


def _with_shared_labels(summary: RankSummary, known: dict[Label, Label]) -> RankSummary:
    """Ranks run much the same kernels, whose names are long. One copy of each does for all."""
    return replace(summary, labels=[known.setdefault(label, label) for label in summary.labels])


def _run(sources: list[Source], reading: ReadSettings) -> _Results:
    """Each source's index and result, as they finish."""
    read = partial(summarise_source, step_marker=reading.step_marker)
    if reading.scheduler:
        from rankwise.pipeline.cluster import on_cluster

        return on_cluster(read, sources, reading.scheduler)
    if len(sources) == 1:
        read = partial(read, processes=usable_workers(reading.workers))
    return locally(read, sources, reading.workers)
