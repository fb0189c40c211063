"""Writes one rank's collective log: gzipped JSON lines, and beside them a tail that outlives a sudden death.

docs/formats.md gives the format.
"""

import json
import mmap
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankwise.records.run_folder import older_log_path, tail_path

try:
    from isal.igzip import compress  # several times quicker
except ImportError:
    from gzip import compress  # type: ignore[assignment]

FORMAT, VERSION = "rankwise collectives", 1
# A full log becomes the older one, so a rank keeps between one and two times this.
MOST_LOG_BYTES = 128 << 20

# A slot of the tail: the call's state, its `seq`, its start, and the start of its line in the log.
TAIL_SLOT = struct.Struct("<Bqq239s")
TAIL_SLOTS = 128
CALLED, AWAITED, FINISHED, FAILED = 1, 2, 3, 4
# Elsewhere a write to a mapped file can fail, and that kills the process: a lost server, or no room to copy on write.
_SAFE_TO_MAP = frozenset({"ext2", "ext3", "ext4", "xfs", "tmpfs", "overlay"})


class Clock:
    """What a call's `start_ns` and `end_ns` stand for."""

    HOST = "host"  # the call, and the end of its transfer on the host
    DEVICE = "device"  # when the device reached it, and finished it
    ARRIVAL = "arrival"  # both are when the device reached it
    LAUNCH = "launch"  # the call and its return. The device may carry it out much later
    WITH_END = (HOST, DEVICE)


def line(kind: str, /, **fields: Any) -> str:
    return json.dumps({"type": kind, **fields}, separators=(",", ":")) + "\n"


def call_prefix(**fields: Any) -> str:
    """The part of a call's line that like calls share. The fields that differ follow it."""
    return line("call", **{key: value for key, value in fields.items() if value is not None})[:-2]


class LogWriter:
    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self._path = path
        self._opening = [line("header", format=FORMAT, version=VERSION, **header)]
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)
        self._append(self._opening[0])

    def write(self, definitions: list[str], text: str) -> None:
        """Adds one gzip member, whole or not at all. Definitions, of groups and sites, are repeated in a new file."""
        if self._file.tell() > MOST_LOG_BYTES:
            self._path.replace(older_log_path(self._path))
            self._file.close()
            self._file = self._path.open("ab", buffering=0)
        opening = self._opening if self._file.tell() == 0 else []
        self._append("".join([*opening, *definitions, text]))
        self._opening += definitions

    def _append(self, text: str) -> None:
        data, size = memoryview(compress(text.encode(), 1, mtime=0)), self._file.tell()
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError:
            with suppress(OSError):
                self._file.truncate(size)
                self._file.seek(size)
            raise

    def open_tail(self) -> mmap.mmap | None:
        """Memory that the kernel writes to a file even if the process is killed. None where that is not safe."""
        if _file_system(self._path) not in _SAFE_TO_MAP:
            return None
        with suppress(OSError), tail_path(self._path).open("w+b") as file:
            file.write(bytes(TAIL_SLOT.size * TAIL_SLOTS))
            file.flush()
            return mmap.mmap(file.fileno(), 0)
        return None

    def close(self, complete: bool) -> None:
        with suppress(OSError):
            self._file.close()
            if complete:
                tail_path(self._path).unlink(missing_ok=True)


def _file_system(path: Path) -> str | None:
    with suppress(OSError):
        mounts = [each.split() for each in Path("/proc/self/mounts").read_text(errors="replace").splitlines()]
        real = Path(os.path.realpath(path))
        holding = [mount for mount in reversed(mounts) if real.is_relative_to(mount[1].replace("\\040", " "))]
        return max(holding, key=lambda mount: len(mount[1]))[2] if holding else None
    return None
