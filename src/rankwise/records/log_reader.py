"""Reads one rank's collective log, as far as it is whole."""

from collections.abc import Iterator
from typing import Annotated, BinaryIO

import msgspec

from rankwise.core.collectives import MOST_RANKS, Kind
from rankwise.core.compression import BrokenStreamError, text_chunks, whole_lines
from rankwise.core.errors import RankwiseError
from rankwise.records.log_writer import AWAITED, FAILED, FINISHED, FORMAT, TAIL_SLOT, TAIL_SLOTS, VERSION

_LONGEST_LINE = 16 << 20
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Rank = Annotated[int, msgspec.Meta(ge=0, lt=MOST_RANKS)]


class _Line(msgspec.Struct, tag_field="type", gc=False):
    pass


class LogHeader(_Line, tag="header"):
    format: str
    version: int
    rank: _Rank
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MOST_RANKS)]
    started_ns: _Count
    epoch_ns: int = 0  # what was added to the monotonic clock
    host: str = ""
    launch: str = ""
    versions: dict[str, str] = msgspec.field(default_factory=dict)
    settings: dict[str, str] = msgspec.field(default_factory=dict)


class GroupLine(_Line, tag="group"):
    name: str
    ranks: Annotated[list[_Rank], msgspec.Meta(min_length=1)]
    description: str = ""


class SiteLine(_Line, tag="site"):
    number: _Count
    stack: list[str]


class CallLine(_Line, tag="call"):
    kind: Kind
    group: str
    size_bytes: _Count
    seq: _Count = 0
    step: _Count = 0
    start_ns: _Count = 0
    end_ns: _Count = 0  # 0 while it is open
    dtype: str | None = None
    peer: _Rank | None = None  # the other end, or the root
    tag: int = 0
    clock: str = "host"
    is_async: bool = False
    ends_at_wait: bool = False
    even: bool = False
    awaited: bool = False
    site: int | None = None
    error: str | None = None


class State(_Line, tag="state"):
    time_ns: _Count
    clock_ns: _Count  # the same moment on the calls' clock, which no change of the system's time moves
    issued: dict[str, _Count]
    open: list[CallLine]
    dropped: _Count = 0
    stack: list[str] = msgspec.field(default_factory=list)
    closed: bool = False
    error: str | None = None
    blind: bool = False  # the recorder gave up, and the job went on
    absent: dict[str, str] = msgspec.field(default_factory=dict)  # what could not be recorded, and why
    profiled: list[tuple[int, int]] = []  # the first and last steps that recent windows have slowed


Line = LogHeader | GroupLine | SiteLine | CallLine | State
_decoder: msgspec.json.Decoder[Line] = msgspec.json.Decoder(Line)
_decode_call = msgspec.json.Decoder(CallLine).decode


class LogStream:
    """Iterate it for lists of lines. Afterwards `damaged` counts those that could not be read."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self.damaged = 0

    def __iter__(self) -> Iterator[list[Line]]:
        try:
            for index, block in enumerate(whole_lines(text_chunks(self._file), 1 << 20, _LONGEST_LINE)):
                if index == 0:
                    self._check_version(block)
                yield self._decode(block)
        except BrokenStreamError:
            self.damaged += 1

    def _check_version(self, block: bytes) -> None:
        try:
            first = msgspec.json.decode(block.lstrip().partition(b"\n")[0], type=dict)
        except (ValueError, msgspec.MsgspecError, RecursionError):
            return
        if first.get("format") == FORMAT and type(first.get("version")) is int and first["version"] > VERSION:
            raise RankwiseError(f"{self._name} was written by a later rankwise. Upgrade to read it.")

    def _decode(self, block: bytes) -> list[Line]:
        try:
            return _decoder.decode_lines(block)
        except (ValueError, msgspec.MsgspecError, RecursionError):
            middle = block.find(b"\n", len(block) // 2, -1) + 1 or block.rfind(b"\n", 0, -1) + 1
            self.damaged += not middle
            return self._decode(block[:middle]) + self._decode(block[middle:]) if middle else []


def read_tail(file: BinaryIO, epoch_ns: int) -> list[CallLine]:
    """The last calls, oldest first. It keeps no ends, so a finished call gets its start as one."""
    data, calls = file.read(TAIL_SLOT.size * TAIL_SLOTS), []
    for state, seq, start_ns, prefix in TAIL_SLOT.iter_unpack(data[: len(data) - len(data) % TAIL_SLOT.size]):
        try:
            call = _decode_call(prefix.rstrip(b"\0") + b"}")
        except (ValueError, msgspec.MsgspecError):
            continue
        call.seq, call.start_ns, call.awaited = seq, start_ns + epoch_ns, state == AWAITED
        call.end_ns = call.start_ns if state in (FINISHED, FAILED) else 0
        call.error = "it failed" if state == FAILED else None
        calls.append(call)
    return sorted(calls, key=lambda call: call.start_ns)
