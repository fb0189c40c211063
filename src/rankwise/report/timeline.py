"""All ranks in one file of Chrome's Trace Event Format, for Perfetto."""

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
    merger, encode = _Merger(study, result, steps), msgspec.json.Encoder().encode
    events = merger.events(traces)
    file.write(b'{"displayTimeUnit":"ms",' + MERGED_MARK + b',"traceEvents":[')
    for index in count():
        if not (batch := list(islice(events, _EVENTS_AT_ONCE))):
            break
        file.write(b",\n" * bool(index) + encode(batch)[1:-1])
    file.write(b"]}\n")
    return merger.slices


def _metadata(name: str, pid: int, tid: int, /, **args: object) -> Event:
    return {"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args}


class _Merger:
    def __init__(self, study: Study, result: AnalysisData, steps: set[int] | None) -> None:
        self._study, self._result, self._steps = study, result, steps
        self._placement = Placement(study)
        self._threads: dict[tuple[int, str, int], int] = {}
        self._members: dict[int, list[_Slice]] = defaultdict(list)
        self._flow_ids = count(1)
        self.slices = 0

    def events(self, traces: Iterable[tuple[Recording, Trace]]) -> Iterator[Event]:
        for recording, trace in traces:
            rank, host = recording.rank, trace.header.host
            kinds = [str(each.kind) for each in self._result.findings if not each.upper_bound and rank in each.ranks]
            name = (
                f"rank {rank}"
                + (f" on {host}" if host else "")
                + (f" ({', '.join(dict.fromkeys(kinds))})" if kinds else "")
            )
            yield _metadata("process_name", self._pid(rank), 0, name=name)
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

    def _thread(self, rank: int, name: str, overflow: int) -> tuple[int, list[Event]]:
        """Thread ids are unique in the file, and apart from every process id."""
        if (key := (rank, name, overflow)) in self._threads:
            return self._threads[key], []
        tid = self._threads[key] = self._study.job.world_size + 1 + len(self._threads)
        return tid, [_metadata("thread_name", self._pid(rank), tid, name=name + " (overlapping)" * bool(overflow))]

    def _trace(self, recording: Recording, trace: Trace, placed: Placed) -> Iterator[Event]:
        events, rank, pid = trace.events, recording.rank, self._pid(recording.rank)
        kept = np.ones(len(events.start), bool)
        if self._steps is not None:
            kept = np.isin(event_steps(recording, trace), list(self._steps))
        on_device, rows = events.has_role(*DEVICE_ROLES), np.flatnonzero(kept)
        described = self._describe(placed)
        tids = np.zeros(len(kept), np.int64)
        for track, positions in groups(
            events.lane[rows] * 3 + on_device[rows] + 2 * (events.role[rows] == Role.PYTHON)
        ):
            own = rows[positions]
            name = f"{('thread', 'stream', 'Python, thread')[track % 3]} {events.lanes[track // 3][1]}"
            for overflow, members in groups(_nesting_tracks(events.start[own], events.end[own])):
                tids[own[members]], naming = self._thread(rank, name, overflow)
                yield from naming

        def slice_of(row: int) -> _Slice:
            return _Slice(
                int(events.start[row]) + placed.shift_ns, int(events.end[row]) + placed.shift_ns, pid, int(tids[row])
            )

        for row, name_id, role, start, end, tid, inputs in _rows(
            rows, events.name, events.role, events.start, events.end, tids, events.inputs
        ):
            event: Event = {"ph": "X", "cat": CATEGORIES[role], "name": events.names[name_id], "pid": pid, "tid": tid}
            event["ts"], event["dur"] = (start + placed.shift_ns) / 1000, (end - start) / 1000
            if row in described:
                event["args"] = described[row]
            elif inputs:
                event["args"] = {
                    "Input Dims": str(trace.inputs[inputs].shapes),
                    "Input type": str(trace.inputs[inputs].types),
                }
            yield event
        self.slices += len(rows)
        for row in _launched(events.launch, kept).tolist():
            yield from self._flow("launch", "launch", slice_of(int(events.launch[row])), slice_of(row))
        for row, share in zip(placed.rows.tolist(), placed.parts.tolist(), strict=True):
            if kept[row]:
                self._members[int(self._study.job.parts.collective[share])].append(slice_of(row))

    def _describe(self, placed: Placed) -> dict[int, Event]:
        job, parts, collectives = self._study.job, self._study.job.parts, self._study.job.collectives
        described: dict[int, Event] = {}
        for row, share in zip(placed.rows.tolist(), placed.parts.tolist(), strict=True):
            own = int(parts.collective[share])
            if row in described:  # a batch of sends and recvs
                described[row].setdefault("other_collective_ids", []).append(own)
                continue
            args = described[row] = {"collective_id": own, "collective": str(KINDS[parts.kind[share]])}
            args |= {"wait_us": int(parts.wait[share]) / 1000, "transfer_us": int(parts.transfer[share]) / 1000}
            if not np.isnan(collectives.size_bytes[own]):
                args["size_bytes"] = round(float(collectives.size_bytes[own]))
            if collectives.matched[own]:
                args["last_rank"] = job.ranks[parts.row[collectives.last[own]]]
                args["blamed_rank"] = self._study.blame.rank_of(own)
        return described

    def _flow(self, name: str, category: str, source: _Slice, target: _Slice) -> Iterator[Event]:
        """Each end binds to the slice that is open at its time, and the viewer must meet the start first."""
        arrival = min(max(target.start, source.start) + 1, max(target.end - 1, target.start))
        if arrival > source.start:
            shared = {"name": name, "cat": category, "id": next(self._flow_ids)}
            yield shared | {"ph": "s", "pid": source.pid, "tid": source.tid, "ts": source.start / 1000}
            yield shared | {"ph": "f", "bp": "e", "pid": target.pid, "tid": target.tid, "ts": arrival / 1000}

    def _findings(self, recording: Recording, placed: Placed) -> Iterator[Event]:
        for number, finding in enumerate(self._result.findings, 1):
            for index, evidence in enumerate(finding.evidence):
                start = round(evidence.time_us * 1000) - recording.summary.origin_ns
                here = evidence.rank == recording.rank and -1000 <= start <= recording.summary.length_ns
                if here and (self._steps is None or evidence.step in self._steps):
                    tid, naming = self._thread(recording.rank, f"finding {number}, evidence {index + 1}", 0)
                    yield from naming
                    args = {
                        "summary": finding.summary,
                        "evidence": f"{evidence.event}: {evidence.note}",
                        "advice": finding.advice,
                    }
                    place = {"pid": self._pid(recording.rank), "tid": tid, "ts": max(start + placed.shift_ns, 0) / 1000}
                    yield {
                        "ph": "X",
                        "cat": "finding",
                        "name": f"finding: {finding.kind}",
                        "dur": evidence.duration_us,
                        "args": args,
                    } | place


def _rows(rows: Ints, *columns: Ints) -> Iterator[tuple[int, ...]]:
    for first in range(0, len(rows), _EVENTS_AT_ONCE):
        own = rows[first : first + _EVENTS_AT_ONCE]
        yield from zip(own.tolist(), *(column[own].tolist() for column in columns), strict=True)


def _launched(launch: Ints, kept: Mask) -> Ints:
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
