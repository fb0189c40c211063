"""The file of rows behind a write-back cache of fixed size. A slot's line is its number modulo the lines.

Slots are dense, so a table that fits never evicts. The system's page cache lies behind it for the rest.
"""

import errno
import os
from typing import Any

import numpy as np
from numba import types

from rankwise.embedding.compiled import compiled

_SIGNATURE = types.int64(types.int32, types.uintp, types.int64, types.int64)
_pread, _pwrite = types.ExternalFunction("pread", _SIGNATURE), types.ExternalFunction("pwrite", _SIGNATURE)
_LONGEST_WRITE = 1 << 24


class Cache:
    def __init__(self, descriptor: int, width: int, size_bytes: int) -> None:
        lines = max(size_bytes // (4 * width + 5), 1)
        self._descriptor, self._rows = descriptor, np.empty((lines, width), np.float32)
        # Zeros, so that memory is taken only as it is used: a tag is a slot plus 1.
        self._state = (descriptor, self._rows, np.zeros(lines, np.int32), np.zeros(lines, np.bool_))

    def read(self, slots: np.ndarray, into: np.ndarray, keep: bool = True) -> None:
        """Passes over negative slots. Without `keep`, as for a scan, the cache stays as it is."""
        self._check(_read(*self._state, slots, into, keep))

    def write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        self._check(_write(*self._state, slots, rows))

    def flush(self, used: int) -> None:
        self._check(_flush(*self._state, used))

    def _check(self, line: int) -> None:
        """Numba cannot see errno, so a failed write is made again from here."""
        if line >= 0:
            _, rows, tags, dirty = self._state
            data, offset = rows[line].tobytes(), (int(tags[line]) - 1) * rows.strides[0]
            while dirty[line] and data:
                done = os.pwrite(self._descriptor, data, offset)
                data, offset = data[done:], offset + done
            raise OSError(errno.ENOSPC if dirty[line] else errno.EIO, "a row could not be written or read")


@compiled
def _read(file: int, rows: Any, tags: Any, dirty: Any, slots: Any, into: Any, keep: bool) -> int:
    """Like the next two, it returns the line that failed, or -1."""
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
                if dirty[line] and not _write_run(file, rows, tags, dirty, line, line + 1):
                    return line
                tags[line] = 0
            else:
                source = spare
            if _pread(np.int32(file), source.ctypes.data, size, slot * size) != size:
                return line
            if keep:
                tags[line] = slot + 1
        target = into[at]
        for column in range(width):
            target[column] = source[column]
    return -1


@compiled
def _write(file: int, rows: Any, tags: Any, dirty: Any, slots: Any, values: Any) -> int:
    for at in range(len(slots)):
        line = slots[at] % len(rows)
        if tags[line] != slots[at] + 1 and dirty[line]:
            # New rows take slots in order, so the lines after this one are usually next, and can go in the same call.
            ahead = 1
            while at + ahead < len(slots) and slots[at + ahead] == slots[at] + ahead:
                ahead += 1
            if not _write_run(file, rows, tags, dirty, line, min(line + ahead, len(rows))):
                return line
        source, target = values[at], rows[line]
        for column in range(len(target)):
            target[column] = source[column]
        tags[line], dirty[line] = slots[at] + 1, True
    return -1


@compiled
def _write_run(file: int, rows: Any, tags: Any, dirty: Any, line: int, last: int) -> bool:
    """The dirty lines from this one, for as long as their slots follow on."""
    size, end = rows.strides[0], line + 1
    while end < last and dirty[end] and tags[end] == tags[end - 1] + 1 and (end - line) * size < _LONGEST_WRITE:
        end += 1
    if (
        _pwrite(np.int32(file), rows[line].ctypes.data, (end - line) * size, (tags[line] - 1) * size)
        != (end - line) * size
    ):
        return False
    dirty[line:end] = False
    return True


@compiled
def _flush(file: int, rows: Any, tags: Any, dirty: Any, used: int) -> int:
    for line in range(len(rows)):
        if dirty[line] and tags[line] > used:  # it was freed
            tags[line], dirty[line] = 0, False
        elif dirty[line] and not _write_run(file, rows, tags, dirty, line, len(rows)):
            return line
    return -1
