"""Reads the traces of graphs' captures, for `ops` to see inside one rank's graphs."""

from collections.abc import Iterator

from rankwise.core.errors import RankwiseError
from rankwise.inputs.discover import Paths
from rankwise.inputs.sources import Source
from rankwise.pipeline.load import LoadedJob, find_files
from rankwise.pipeline.workers import ReadFailure, read_source
from rankwise.traces.captures import find_captures
from rankwise.traces.columns import Trace
from rankwise.traces.readers import split_into_ranks


def capture_traces(loaded: LoadedJob, rank: int, named: Paths | None = None) -> Iterator[Trace]:
    """One at a time: those that the user named, or else those beside the job's traces, and of them the rank's own."""
    if named is not None:
        return _named_captures(named, loaded.workers)
    own = [name for name, owner in loaded.captures.items() if owner == rank]
    traces = (_read(loaded.sources[name]) for name in own or loaded.captures)
    return (trace for trace in traces if isinstance(trace, Trace))


def _read(source: Source) -> Trace | ReadFailure:
    return read_source(source, step_marker=None, every_input=True)


def _named_captures(paths: Paths, workers: int | None) -> Iterator[Trace]:
    files = find_files(paths)
    sources, problems = split_into_ranks(files.candidates, workers)
    has_capture = False
    for source in sources:
        trace = _read(source)
        if isinstance(trace, ReadFailure):
            if trace.is_trace or source.expected:
                problems.append(f"{source.name} cannot be read: {trace.reason}.")
        elif find_captures(trace.events):
            has_capture = True
            yield trace
    if problems:
        raise RankwiseError(f"{problems[0]} Name only the sound captures with --capture.")
    if not has_capture:
        raise RankwiseError(
            f"No trace in {files.label} shows a graph's capture from its start to its end. Profile the code that "
            "captures the graphs, with CPU and device activity."
        )
