"""The file in which one process keeps a small record of each step, and its heartbeat.

It has three parts at fixed places: a header, a status that is overwritten every second, and a ring of records.
"""

import json
import os
import re
import struct
import zlib
from enum import IntEnum, IntFlag
from pathlib import Path
from typing import Any

STEPS = "steps"  # the folder, inside a run's
NAME = re.compile(r"rank(\d{1,7})_(\d{1,20})\.steps")
FORMAT, VERSION = "rankwise steps", 1

STATUS_AT, RECORDS_AT = 1024, 8192
CAPACITY = 1 << 17  # records, which take 12 MB
STATUS_PREFIX = struct.Struct("<II")  # the length and the CRC-32 of the JSON that follows


class Phase(IntEnum):
    """What a rank spends time on. The first seven are in the order that a step passes through them."""

    BEFORE_FORWARD = 0  # the job's own code, named by what follows it
    LOADER = 1
    FORWARD = 2
    BEFORE_BACKWARD = 3
    BACKWARD = 4
    BEFORE_OPTIMIZER = 5
    OPTIMIZER = 6
    GC = 7
    COMPILE = 8
    SAVE = 9
    EVALUATION = 10
    PROFILER = 11  # starting and stopping it, and exporting its trace


class Mark(IntFlag):
    PROFILED = 1  # the profiler was warming up, running or exporting
    TRACED = 2  # the step is in a trace
    NO_GRAD = 4  # a model was called with no gradients
    DEVICE = 8  # the device's times are known


# A device's times: until the first forward pass, until the last backward pass, in that pass, and after it.
DEVICE_TIMES = 4
# Its position in the file's sequence, the step, what counts as a step, marks, and the end in ns since the epoch. Then
# seconds in each phase, the device's seconds, and the bytes in use on the host and on the device.
RECORD = struct.Struct(f"<IIHHq{len(Phase)}f{DEVICE_TIMES}f2f")


def has_group_records(folder: Path) -> bool:
    """Whether ranks of a group have recorded here. A lone process is then their parent or a helper, and not the job."""
    return any((folder / STEPS).glob("rank1_*.steps"))


def header_and_status(path: Path) -> tuple[Any, Any]:
    """Unchecked, for code that has only the standard library. Raises ValueError for a damaged file."""
    with path.open("rb") as file:
        data = file.read(RECORDS_AT).ljust(RECORDS_AT, b"\0")
    length, _ = STATUS_PREFIX.unpack_from(data, STATUS_AT)
    status = data[STATUS_AT + STATUS_PREFIX.size :][:length]
    return json.loads(data[:STATUS_AT].rstrip(b"\0")), json.loads(status or b"{}")


class StepLogWriter:
    """Each write opens the file afresh, since NFS shows other hosts what was written only when a file is closed."""

    def __init__(self, folder: Path, header: dict[str, Any], capacity: int = CAPACITY) -> None:
        self.path = folder / STEPS / f"rank{header['rank']}_{header['started_ns'] // 10**6}.steps"
        self._name = str(self.path)
        self._header = json.dumps({"format": FORMAT, "version": VERSION, "capacity": capacity, **header}).encode()
        self._capacity = capacity
        self._count = 0

    def write(self, records: list[tuple[Any, ...]], status: dict[str, Any]) -> None:
        """Each record has every field of `RECORD` but the first. If this raises, none of them counts as written."""
        handle = self._open()
        try:
            count = self._count
            while records:
                slot = count % self._capacity
                batch, records = records[: self._capacity - slot], records[self._capacity - slot :]
                data = b"".join([RECORD.pack(count + offset, *record) for offset, record in enumerate(batch)])
                _write_all(handle, data, RECORDS_AT + slot * RECORD.size)
                count += len(batch)
            self._count = count
        finally:
            try:
                _write_all(handle, _packed({**status, "records": self._count}), STATUS_AT)
            finally:
                os.close(handle)

    def _open(self) -> int:
        try:
            return os.open(self._name, os.O_WRONLY)
        except FileNotFoundError:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial = self.path.with_name(f".{self.path.name}.partial")
            partial.write_bytes((self._header + b"\n").ljust(RECORDS_AT, b"\0"))
            partial.replace(self.path)
            self._count = 0
            return os.open(self._name, os.O_WRONLY)


def _packed(status: dict[str, Any]) -> bytes:
    """A stack that is too long for its place loses its outer frames."""
    room = RECORDS_AT - STATUS_AT - STATUS_PREFIX.size
    while len(text := json.dumps(status).encode()) > room:
        stack = status.get("stack")
        status = {**status, "stack": stack[:-1]} if stack else {**status, "absent": {}, "error": None}
    return STATUS_PREFIX.pack(len(text), zlib.crc32(text)) + text


def _write_all(handle: int, data: bytes, offset: int) -> None:
    while data:  # a nearly full disk takes a part, and raises on the rest
        written = os.pwrite(handle, data, offset)
        data, offset = data[written:], offset + written
