"""Reads the step records of a run as they are written, and sets the ranks' records of each step side by side."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rankwise.core.arrays import Ints, median_along
from rankwise.live.blame import NAMED
from rankwise.live.steps import COLUMNS, END_LAG, Seconds, Steps
from rankwise.records import step_log
from rankwise.records.step_log import DEVICE_TIMES, RECORDS_AT, STATUS_AT, Mark, Phase
from rankwise.records.step_reader import Status, StepHeader, header_in, status_in

_MOST_AT_ONCE = 100_000  # records, of all ranks together
# Ranks are waited for until they are this far behind in both steps and time.
_PATIENCE_STEPS, _PATIENCE_S = 3, 15.0
_LONGEST_PHASE_S = 1e7

_RECORD = np.dtype(
    [
        *(("position", "<u4"), ("step", "<u4"), ("unit", "<u2"), ("marks", "<u2"), ("end_ns", "<i8")),
        *(("phases", "<f4", len(Phase)), ("device", "<f4", DEVICE_TIMES), ("memory", "<f4", 2)),
    ]
)
_Records = NDArray[np.void]


class RankLog:
    """One process's file."""

    def __init__(self, path: str, header: StepHeader) -> None:
        self.path, self.header = path, header
        self.status = Status(time_ns=header.started_ns)
        self.position = self.read_from = 0  # of the next record to read, and of the first that was read last time
        self.overwritten = self.damaged = 0

    @property
    def has_unread(self) -> bool:
        return self.position < self.status.records

    def read(self, most: int) -> bytes:
        """Brings the status up to date, and returns the next records. What is being written is read next time."""
        try:
            handle = os.open(self.path, os.O_RDONLY)
        except OSError:
            self.position = self.status.records
            return b""
        try:
            self.status = status_in(os.pread(handle, RECORDS_AT - STATUS_AT, STATUS_AT)) or self.status
            capacity, count = self.header.capacity, self.status.records
            if count < self.position:  # the file was deleted, and the rank has begun it again
                self.position = 0
            if (oldest := count - capacity) > self.position:
                self.overwritten += oldest - self.position
                self.position = oldest
            self.read_from, slot = self.position, self.position % capacity
            wanted = min(count - self.position, most, capacity - slot)
            data = os.pread(handle, wanted * _RECORD.itemsize, RECORDS_AT + slot * _RECORD.itemsize) if wanted else b""
        except OSError:
            wanted, data = self.status.records - self.position, b""
        finally:
            os.close(handle)
        whole = len(data) // _RECORD.itemsize
        skipped = self.status.records - self.position - whole if whole < wanted else 0  # the file is cut short
        self.damaged += skipped
        self.position += whole + skipped
        return data[: whole * _RECORD.itemsize]


class Attempt:
    """The processes that were started together. An elastic restart begins another."""

    def __init__(self, first: RankLog) -> None:
        self.world_size = first.header.world_size
        self.logs: dict[int, RankLog] = {}
        self.left_out = np.zeros(self.world_size, np.int64)  # by rank: the steps that were told without it
        self._waiting: _Records = np.zeros(0, _RECORD)
        self._waiting_rank: Ints = np.zeros(0, np.int64)
        self._newest_key = np.full(self.world_size, -1)  # by rank
        self._told_key = -1

    @property
    def started_s(self) -> float:
        return min(log.header.started_ns for log in self.logs.values()) / 1e9

    @property
    def heard_s(self) -> float:
        """The time of the latest heartbeat."""
        return max(log.status.time_ns for log in self.logs.values()) / 1e9

    @property
    def has_ended(self) -> bool:
        return all(log.status.ended for log in self.logs.values())

    def read(self, is_last: bool) -> Iterator[Steps]:
        """The steps that have become whole. With `is_last`, no rank is waited for."""
        most = max(_MOST_AT_ONCE // self.world_size, 8)
        while True:
            self._read_some(most)
            yield from self._take_whole(is_last)
            if not any(log.has_unread for log in self.logs.values()):
                return

    def _read_some(self, most: int) -> None:
        is_ahead = (np.bincount(self._waiting_rank, minlength=self.world_size) > most).tolist()
        has_backlog = any(log.has_unread and not is_ahead[rank] for rank, log in self.logs.items())
        parts, first_positions = [], []
        for rank, log in self.logs.items():
            parts.append(log.read(0 if has_backlog and is_ahead[rank] else most))
            first_positions.append(log.read_from)
        counts = np.array([len(part) // _RECORD.itemsize for part in parts])
        records, rank_of = np.frombuffer(b"".join(parts), _RECORD), np.repeat(list(self.logs), counts)
        expected = np.arange(len(records)) + np.repeat(first_positions - (np.cumsum(counts) - counts), counts)
        times = np.hstack([records["phases"], records["device"]])
        is_sound = (records["position"] == expected) & (records["end_ns"] > 0)
        is_sound &= (np.abs(times) < _LONGEST_PHASE_S).all(1) & np.isfinite(records["memory"]).all(1)
        for rank in rank_of[~is_sound].tolist():
            self.logs[rank].damaged += 1
        records, rank_of = records[is_sound], rank_of[is_sound]
        self._newest_key[rank_of] = _keys(records)
        self._waiting = np.concatenate([self._waiting, records])
        self._waiting_rank = np.concatenate([self._waiting_rank, rank_of])

    def _take_whole(self, is_last: bool) -> Iterator[Steps]:
        if not len(self._waiting):
            return
        keys = _keys(self._waiting)
        is_whole = keys <= self._last_whole_key(keys, is_last)
        is_new = is_whole & (keys > self._told_key)
        records, rank_of, keys = self._waiting[is_new], self._waiting_rank[is_new], keys[is_new]
        self._waiting, self._waiting_rank = self._waiting[~is_whole], self._waiting_rank[~is_whole]
        for unit in np.unique(records["unit"]).tolist():
            of_unit = records["unit"] == unit
            steps = _side_by_side(records[of_unit], rank_of[of_unit], self.world_size)
            self.left_out += np.isnan(steps.phases[:, :, 0]).sum(0)
            self._told_key = int(keys[of_unit].max())
            yield steps

    def _last_whole_key(self, keys: Ints, is_last: bool) -> int:
        """Up to here, every rank that is still worth waiting for has its records."""
        newest, end_ns = int(keys.max()), self._waiting["end_ns"]
        is_awaited = np.full(self.world_size, not is_last)
        is_awaited[[rank for rank, log in self.logs.items() if log.status.ended]] = False
        is_overdue = (keys <= newest - _PATIENCE_STEPS) & (end_ns <= end_ns.max() - _PATIENCE_S * 1e9)
        whole = max(self._newest_key[is_awaited].min(initial=newest), keys[is_overdue].max(initial=-1))
        unread = [rank for rank, log in self.logs.items() if log.has_unread]
        return int(self._newest_key[unread].min(initial=whole))


class RunReader:
    """Finds the files as they appear, and sorts them into attempts."""

    def __init__(self, folder: Path) -> None:
        self.attempts: list[Attempt] = []
        self.unreadable: list[str] = []
        self._folder = folder / step_log.STEPS
        self._known: set[str] = set()

    def look_for_files(self) -> None:
        try:
            names = [name for name in os.listdir(self._folder) if name not in self._known]  # noqa: PTH208 (speed)
        except OSError:
            return
        self._known.update(names)
        logs = [log for name in names if step_log.NAME.fullmatch(name) and (log := self._open(name))]
        for log in sorted(logs, key=lambda log: log.header.started_ns):
            latest = self.attempts[-1] if self.attempts else None
            if latest is None or log.header.rank in latest.logs or log.header.world_size != latest.world_size:
                self.attempts.append(latest := Attempt(log))
            latest.logs[log.header.rank] = log

    def _open(self, name: str) -> RankLog | None:
        path = self._folder / name
        try:
            with path.open("rb") as file:
                header = header_in(file.read(STATUS_AT), str(path))
        except OSError:
            header = None
        if header is None:
            self.unreadable.append(name)
            return None
        return RankLog(str(path), header)


def _keys(records: _Records) -> Ints:
    """They rise through a run, even where the steps are counted afresh."""
    return records["unit"].astype(np.int64) << 32 | records["step"]


def _side_by_side(records: _Records, rank_of: Ints, world_size: int) -> Steps:
    number, row = np.unique(records["step"].astype(np.int64), return_inverse=True)
    shape, marks = (len(number), world_size), records["marks"]
    phases, memory = np.full((*shape, COLUMNS), np.nan, np.float32), np.full((*shape, 2), np.nan, np.float32)
    end_s = np.full(shape, np.nan)
    phases[row, rank_of], memory[row, rank_of] = _columns(records), records["memory"]
    end_s[row, rank_of] = records["end_ns"] / 1e9
    middle_s = median_along(end_s, 1)
    if not (marks & Mark.DEVICE).any():  # a host's clock says little of when its device ends a step
        phases[:, :, END_LAG] = end_s - middle_s[:, None]

    def ranks_with(mark: Mark) -> Ints:
        return np.bincount(row[(marks & mark) != 0], minlength=len(number))

    return Steps(
        unit=int(records["unit"][0]),
        number=number,
        end_s=np.maximum.accumulate(middle_s),
        phases=phases,
        profiled=ranks_with(Mark.PROFILED) > 0,
        traced=ranks_with(Mark.TRACED) > 0,
        no_grad=ranks_with(Mark.NO_GRAD) == np.bincount(row),
        memory=memory,
    )


def _columns(records: _Records) -> Seconds:
    """With a device, the host's passes only launch work, and the host waits wherever the queue happens to be full."""
    columns = np.zeros((len(records), COLUMNS), np.float32)
    columns[:, : len(Phase)] = np.maximum(records["phases"], 0)
    rows = np.flatnonzero(records["marks"] & Mark.DEVICE)
    if len(rows):
        device = np.maximum(records["device"][rows], 0)
        pauses = [*NAMED, Phase.PROFILER]
        paused = columns[rows[:, None], pauses]
        # A pause on the host costs only what the device was kept waiting, which is before its first pass if anywhere.
        costly = np.minimum(paused.sum(1), device[:, 0])
        columns[rows] = 0
        columns[rows[:, None], pauses] = paused * (costly / np.maximum(paused.sum(1), 1e-9))[:, None]
        device[:, 0] -= costly
        columns[rows[:, None], [Phase.BEFORE_FORWARD, Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER]] = device
    return columns
