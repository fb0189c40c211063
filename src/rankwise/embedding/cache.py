"""The file of rows behind a write-back cache of fixed size. A slot's line is its number modulo the lines.

Slots are dense, so a table that fits never evicts. The system's page cache lies behind it for the rest. A row's
checksum is made when it goes to the file, and checked when it comes from there.

A disk serves many reads at once far faster than one after another. So when the first rows of a batch come slowly, the
system is asked to fetch all the others meanwhile.
"""

import errno
import mmap
import os
import time
from typing import Any, NamedTuple

import numpy as np
from numba import types

from rankwise.embedding.compiled import checksum, compiled

_SIGNATURE = types.int64(types.int32, types.uintp, types.int64, types.int64)
_pread, _pwrite = types.ExternalFunction("pread", _SIGNATURE), types.ExternalFunction("pwrite", _SIGNATURE)
_advise = types.ExternalFunction("posix_fadvise", types.int32(types.int32, types.int64, types.int64, types.int32))
_WILL_NEED = getattr(os, "POSIX_FADV_WILLNEED", None)  # macOS has none
# A row took about 2 us from the page cache, and 40 to 70 us from a virtual machine's disk.
_TIMED_ROWS, _FROM_DISK_NS = 64, 6_000
_MOST_BYTES_AHEAD = 64 << 20  # of pages, so that they are still in memory when they are read
_LONGEST_WRITE = 1 << 24
_NONE = -1


class DamagedRowError(Exception):
    def __init__(self, slot: int) -> None:
        self.slot = slot


class _Lines(NamedTuple):
    file: int
    rows: np.ndarray
    tags: np.ndarray  # a slot plus 1, so that they start as zeros, which take no memory
    dirty: np.ndarray


class RowCache:
    def __init__(self, descriptor: int, width: int, size_bytes: int) -> None:
        count = max(size_bytes // (4 * width + 5), 1)
        self._lines = _Lines(
            descriptor, np.empty((count, width), np.float32), np.zeros(count, np.int32), np.zeros(count, np.bool_)
        )

    # `checksums` has one for each slot.

    def read(self, slots: np.ndarray, into: np.ndarray, checksums: np.ndarray, keep: bool = True) -> None:
        """Passes over negative slots. Without `keep`, as for a scan, the cache stays as it is."""
        began = time.perf_counter_ns()
        self._read(slots[:_TIMED_ROWS], into[:_TIMED_ROWS], checksums, keep)
        from_disk = time.perf_counter_ns() - began > _TIMED_ROWS * _FROM_DISK_NS
        file, rows, tags, _ = self._lines
        at_once = max(_MOST_BYTES_AHEAD // (rows.strides[0] + mmap.PAGESIZE), 1)
        for first in range(_TIMED_ROWS, len(slots), at_once):
            block = slice(first, first + at_once)
            if from_disk and _WILL_NEED is not None:
                _ask_ahead(file, rows.strides[0], tags, slots[block], _WILL_NEED)
            self._read(slots[block], into[block], checksums, keep)

    def _read(self, slots: np.ndarray, into: np.ndarray, checksums: np.ndarray, keep: bool) -> None:
        failed_line, damaged_slot = _read(*self._lines, checksums, slots, into, keep)
        self._check(failed_line)
        if damaged_slot != _NONE:
            raise DamagedRowError(damaged_slot)

    def write(self, slots: np.ndarray, rows: np.ndarray, checksums: np.ndarray) -> None:
        self._check(_write(*self._lines, checksums, slots, rows))

    def flush(self, used: int, checksums: np.ndarray) -> None:
        self._check(_flush(*self._lines, checksums, used))

    def _check(self, line: int) -> None:
        """Numba cannot see errno, so a failed write is made again from here."""
        if line != _NONE:
            file, rows, tags, dirty = self._lines
            data, offset = rows[line].tobytes(), (int(tags[line]) - 1) * rows.strides[0]
            while dirty[line] and data:
                done = os.pwrite(file, data, offset)
                data, offset = data[done:], offset + done
            raise OSError(errno.ENOSPC if dirty[line] else errno.EIO, "a row could not be written or read")


@compiled
def _ask_ahead(file: int, size: int, tags: Any, slots: Any, advice: int) -> None:
    """It is only advice, so a failure changes nothing."""
    for slot in slots:
        if slot >= 0 and tags[slot % len(tags)] != slot + 1:
            _advise(np.int32(file), slot * size, size, np.int32(advice))


@compiled
def _read(
    file: int, rows: Any, tags: Any, dirty: Any, checksums: Any, slots: Any, into: Any, keep: bool
) -> tuple[int, int]:
    """Returns the line that failed and the slot that is damaged."""
    size, width = rows.strides[0], into.shape[1]
    spare = np.empty(rows.shape[1], np.float32)
    for at in range(len(slots)):
        slot = slots[at]
        if slot < 0:
            continue
        line = slot % len(rows)
        source = rows[line]
        if tags[line] != slot + 1:
            if keep:
                if dirty[line] and not _write_run(file, rows, tags, dirty, checksums, line, line + 1):
                    return line, _NONE
                tags[line] = 0
            else:
                source = spare
            if _pread(np.int32(file), source.ctypes.data, size, slot * size) != size:
                return line, _NONE
            if checksum(source) != checksums[slot]:
                return _NONE, slot
            if keep:
                tags[line] = slot + 1
        target = into[at]
        for column in range(width):
            target[column] = source[column]
    return _NONE, _NONE


@compiled
def _write(file: int, rows: Any, tags: Any, dirty: Any, checksums: Any, slots: Any, values: Any) -> int:
    """Like `_flush`, it returns the line that failed."""
    for at in range(len(slots)):
        line = slots[at] % len(rows)
        if tags[line] != slots[at] + 1 and dirty[line]:
            # New rows take slots in order, so the lines after this one are usually next, and can go in the same call.
            ahead = 1
            while at + ahead < len(slots) and slots[at + ahead] == slots[at] + ahead:
                ahead += 1
            if not _write_run(file, rows, tags, dirty, checksums, line, min(line + ahead, len(rows))):
                return line
        source, target = values[at], rows[line]
        for column in range(len(target)):
            target[column] = source[column]
        tags[line], dirty[line] = slots[at] + 1, True
    return _NONE


@compiled
def _write_run(file: int, rows: Any, tags: Any, dirty: Any, checksums: Any, line: int, last: int) -> bool:
    """The dirty lines from this one, for as long as their slots follow on."""
    size, end = rows.strides[0], line + 1
    while end < last and dirty[end] and tags[end] == tags[end - 1] + 1 and (end - line) * size < _LONGEST_WRITE:
        end += 1
    if (
        _pwrite(np.int32(file), rows[line].ctypes.data, (end - line) * size, (tags[line] - 1) * size)
        != (end - line) * size
    ):
        return False
    for written in range(line, end):
        checksums[tags[written] - 1], dirty[written] = checksum(rows[written]), False
    return True


@compiled
def _flush(file: int, rows: Any, tags: Any, dirty: Any, checksums: Any, used: int) -> int:
    for line in range(len(rows)):
        if dirty[line] and tags[line] > used:  # it was freed
            tags[line], dirty[line] = 0, False
        elif dirty[line] and not _write_run(file, rows, tags, dirty, checksums, line, len(rows)):
            return line
    return _NONE
