"""All ranks in one file of Chrome's Trace Event Format, for Perfetto.

Each rank becomes a process, and each of its threads and streams a track. Its events become slices, moved onto the job's
clock. Arrows ("flows") join a launch to its kernel, and the members of a collective in the order that they arrived.
Each piece of a finding's evidence gets a track of its own. Events are written in batches, one trace at a time.

In the format, "ph" is an event's type: "X" is a slice, "M" names a process or thread, and "s" and "f" are the start and
finish of a flow. Times in the file are in microseconds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count, islice, pairwise
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.job.window import Recording
from rankwise.analysis.results import AnalysisData
from rankwise.analysis.study import Study
from rankwise.analysis.tables.columns import event_steps
from rankwise.analysis.tables.placement import Placed, Placement
from rankwise.core.arrays import Ints, Mask, groups
from rankwise.traces.columns import DEVICE_ROLES, Role, Trace
from rankwise.traces.kineto.splitter import MERGED_MARK
from rankwise.traces.vocabulary import CATEGORIES

Event = dict[str, Any]

_EVENTS_AT_ONCE = 20_000
_MOST_OVERFLOW_TRACKS = 64
_TRACK_KINDS = ("thread", "stream", "Python, thread")
_STREAM, _PYTHON = 1, 2  # positions in `_TRACK_KINDS`
_EARLIEST_EVIDENCE_NS = -1000  # from the start of a trace; anything earlier belongs to another trace of the rank


class _Slice(NamedTuple):
    start: int
    end: int
    pid: int
    tid: int


def write_timeline(
    study: Study,
    result: AnalysisData,
    traces: Iterable[tuple[Recording, Trace]],
    steps: set[int] | None,
    file: BinaryIO,
) -> int:
    """Returns the number of slices written."""
    merger = _Merger(study, result, steps)
    encoder = msgspec.json.Encoder()
    events = merger.events(traces)
    file.write(b'{"displayTimeUnit":"ms",' + MERGED_MARK + b',"traceEvents":[')
    separator = b""
    while batch := list(islice(events, _EVENTS_AT_ONCE)):
        file.write(separator + encoder.encode(batch)[1:-1])  # without its brackets, so that the batches form one list
        separator = b",\n"
    file.write(b"]}\n")
    return merger.slices


def _metadata(name: str, pid: int, tid: int, /, **args: object) -> Event:
    return {"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args}


class _Merger:
    """Turns traces into events, and remembers what spans traces: the ids given out, and each collective's slices."""

    def __init__(self, study: Study, result: AnalysisData, steps: set[int] | None) -> None:
        self._study = study
        self._result = result
        self._steps = steps  # the numbers of those to keep, or None for all
        self._placement = Placement(study)
        self._threads: dict[tuple[int, str, int], int] = {}
        self._members: dict[int, list[_Slice]] = defaultdict(list)  # by collective
        self._flow_ids = count(1)
        self.slices = 0

    def events(self, traces: Iterable[tuple[Recording, Trace]]) -> Iterator[Event]:
        for recording, trace in traces:
            rank = recording.rank
            yield _metadata("process_name", self._pid(rank), 0, name=self._process_name(rank, trace.header.host))
            yield _metadata("process_sort_index", self._pid(rank), 0, sort_index=rank)
            placed = self._placement.place(recording, trace)
            yield from self._trace(recording, trace, placed)
            yield from self._findings(recording, placed)
        for collective, members in self._members.items():
            for source, target in pairwise(sorted(members)):
                yield from self._flow(f"collective {collective}", "collective", source, target)

    @staticmethod
    def _pid(rank: int) -> int:
        return rank + 1  # Perfetto keeps 0 for the kernel's idle task

    def _process_name(self, rank: int, host: str | None) -> str:
        name = f"rank {rank} on {host}" if host else f"rank {rank}"
        blamed_for = [
            str(finding.kind) for finding in self._result.findings if not finding.upper_bound and rank in finding.ranks
        ]
        if blamed_for:
            name += f" ({', '.join(dict.fromkeys(blamed_for))})"
        return name

    def _thread(self, rank: int, name: str, overflow: int) -> tuple[int, list[Event]]:
        """A track's thread id and, if it is new, the event that names it.

        Thread ids are unique in the file, and apart from every process id.
        """
        key = (rank, name, overflow)
        if key in self._threads:
            return self._threads[key], []
        tid = self._study.job.world_size + 1 + len(self._threads)
        self._threads[key] = tid
        title = f"{name} (overlapping)" if overflow else name
        return tid, [_metadata("thread_name", self._pid(rank), tid, name=title)]

    def _assign_threads(self, rank: int, trace: Trace, rows: Ints) -> tuple[Ints, list[Event]]:
        """A thread id for each event of the trace, set for these rows, and the events that name the new threads."""
        events = trace.events
        tids = np.zeros(len(events.start), np.int64)
        namings: list[Event] = []
        # One number for each pair of a lane and a kind of track.
        tracks = events.lane[rows] * len(_TRACK_KINDS)
        tracks[events.has_role(*DEVICE_ROLES)[rows]] += _STREAM
        tracks[events.role[rows] == Role.PYTHON] += _PYTHON
        for track, positions in groups(tracks):
            lane, kind = divmod(track, len(_TRACK_KINDS))
            name = f"{_TRACK_KINDS[kind]} {events.lanes[lane][1]}"
            track_rows = rows[positions]
            for overflow, members in groups(_nesting_tracks(events.start[track_rows], events.end[track_rows])):
                tid, naming = self._thread(rank, name, overflow)
                tids[track_rows[members]] = tid
                namings += naming
        return tids, namings

    def _trace(self, recording: Recording, trace: Trace, placed: Placed) -> Iterator[Event]:
        events, pid = trace.events, self._pid(recording.rank)
        if self._steps is None:
            kept = np.ones(len(events.start), bool)
        else:
            kept = np.isin(event_steps(recording, trace), list(self._steps))
        rows = np.flatnonzero(kept)
        tids, namings = self._assign_threads(recording.rank, trace, rows)
        yield from namings
        yield from self._slices(trace, placed, rows, pid, tids)
        self.slices += len(rows)

        def slice_of(row: int) -> _Slice:
            start, end = int(events.start[row]) + placed.shift_ns, int(events.end[row]) + placed.shift_ns
            return _Slice(start, end, pid, int(tids[row]))

        for row in _launched(events.launch, kept).tolist():
            yield from self._flow("launch", "launch", slice_of(int(events.launch[row])), slice_of(row))
        for row, part in zip(placed.rows.tolist(), placed.parts.tolist(), strict=True):
            if kept[row]:
                self._members[int(self._study.job.parts.collective[part])].append(slice_of(row))

    def _slices(self, trace: Trace, placed: Placed, rows: Ints, pid: int, tids: Ints) -> Iterator[Event]:
        events = trace.events
        collective_args = self._collective_args(placed)
        columns = (events.name, events.role, events.start, events.end, tids, events.inputs)
        for row, name_id, role, start, end, tid, inputs in _rows(rows, *columns):
            event: Event = {
                "ph": "X",
                "cat": CATEGORIES[role],
                "name": events.names[name_id],
                "pid": pid,
                "tid": tid,
                "ts": (start + placed.shift_ns) / 1000,
                "dur": (end - start) / 1000,
            }
            if row in collective_args:
                event["args"] = collective_args[row]
            elif inputs:
                event["args"] = {
                    "Input Dims": str(trace.inputs[inputs].shapes),
                    "Input type": str(trace.inputs[inputs].types),
                }
            yield event

    def _collective_args(self, placed: Placed) -> dict[int, Event]:
        """By row of the trace: what the analysis knows about each event that is a part of a collective."""
        job = self._study.job
        parts, collectives = job.parts, job.collectives
        by_row: dict[int, Event] = {}
        for row, part in zip(placed.rows.tolist(), placed.parts.tolist(), strict=True):
            collective = int(parts.collective[part])
            if row in by_row:  # a batch of sends and recvs
                by_row[row].setdefault("other_collective_ids", []).append(collective)
                continue
            args: Event = {
                "collective_id": collective,
                "collective": str(KINDS[parts.kind[part]]),
                "wait_us": int(parts.wait[part]) / 1000,
                "transfer_us": int(parts.transfer[part]) / 1000,
            }
            if not np.isnan(collectives.size_bytes[collective]):
                args["size_bytes"] = round(float(collectives.size_bytes[collective]))
            if collectives.matched[collective]:
                args["last_rank"] = job.ranks[parts.row[collectives.last[collective]]]
                args["blamed_rank"] = self._study.blame.rank_of(collective)
            by_row[row] = args
        return by_row

    def _flow(self, name: str, category: str, source: _Slice, target: _Slice) -> Iterator[Event]:
        """Each end binds to the slice that is open at its time, and the viewer must meet the start first."""
        last_inside_target = max(target.end - 1, target.start)
        arrival = min(max(target.start, source.start) + 1, last_inside_target)
        if arrival > source.start:
            shared = {"name": name, "cat": category, "id": next(self._flow_ids)}
            yield shared | {"ph": "s", "pid": source.pid, "tid": source.tid, "ts": source.start / 1000}
            yield shared | {"ph": "f", "bp": "e", "pid": target.pid, "tid": target.tid, "ts": arrival / 1000}

    def _findings(self, recording: Recording, placed: Placed) -> Iterator[Event]:
        for number, finding in enumerate(self._result.findings, 1):
            for index, evidence in enumerate(finding.evidence):
                start = round(evidence.time_us * 1000) - recording.summary.origin_ns
                if evidence.rank != recording.rank or not _EARLIEST_EVIDENCE_NS <= start <= recording.summary.length_ns:
                    continue
                if self._steps is not None and evidence.step not in self._steps:
                    continue
                tid, naming = self._thread(recording.rank, f"finding {number}, evidence {index + 1}", overflow=0)
                yield from naming
                yield {
                    "ph": "X",
                    "cat": "finding",
                    "name": f"finding: {finding.kind}",
                    "dur": evidence.duration_us,
                    "args": {
                        "summary": finding.summary,
                        "evidence": f"{evidence.event}: {evidence.note}",
                        "advice": finding.advice,
                    },
                    "pid": self._pid(recording.rank),
                    "tid": tid,
                    "ts": max(start + placed.shift_ns, 0) / 1000,
                }


def _rows(rows: Ints, *columns: Ints) -> Iterator[tuple[int, ...]]:
    """Each row's number and values as Python integers, converted in batches to bound the memory."""
    for first in range(0, len(rows), _EVENTS_AT_ONCE):
        batch = rows[first : first + _EVENTS_AT_ONCE]
        yield from zip(batch.tolist(), *(column[batch].tolist() for column in columns), strict=True)


def _launched(launch: Ints, kept: Mask) -> Ints:
    """The rows that are kept, and whose launches are kept too."""
    return np.flatnonzero(kept & (launch >= 0) & kept[launch])


def _nesting_tracks(start: Ints, end: Ints) -> Ints:
    """Perfetto drops a slice that overlaps another without nesting in it, so such slices go to further tracks."""
    stacks: list[list[int]] = [[] for _ in range(_MOST_OVERFLOW_TRACKS)]
    tracks = []
    for begin, finish in zip(start.tolist(), end.tolist(), strict=True):
        for track, open_ends in enumerate(stacks):  # noqa: B007 (the last track takes what fits no other)
            while open_ends and open_ends[-1] <= begin:
                open_ends.pop()
            if not open_ends or finish <= open_ends[-1]:
                break
        open_ends.append(finish)
        tracks.append(track)
    return np.array(tracks, np.int64)
