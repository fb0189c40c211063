"""Reads the header and the status of a file of step records."""

import zlib
from typing import Annotated

import msgspec

from rankwise.core.errors import RankwiseError
from rankwise.records.step_log import CAPACITY, FORMAT, STATUS_AT, STATUS_PREFIX, VERSION

MOST_RANKS = 1 << 17
_Time = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class StepHeader(msgspec.Struct):
    format: str
    version: int
    rank: Annotated[int, msgspec.Meta(ge=0, lt=MOST_RANKS)] = 0
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MOST_RANKS)] = 1
    capacity: Annotated[int, msgspec.Meta(ge=1, le=1 << 32)] = CAPACITY
    host: str = ""
    started_ns: _Time = 0


class Status(msgspec.Struct):
    time_ns: _Time = 0
    records: Annotated[int, msgspec.Meta(ge=0, le=1 << 32)] = 0
    idle_s: Annotated[float, msgspec.Meta(ge=-1, le=1e9)] = 0.0  # since it last got anywhere
    phase: str | None = None
    stack: list[str] = []
    absent: dict[str, str] = {}
    ended: bool = False
    error: str | None = None


_decode_status = msgspec.json.Decoder(Status).decode


def header_in(start: bytes, name: str) -> StepHeader | None:
    """From the first bytes of the file `name`. None if it is damaged or of another kind."""
    try:
        header = msgspec.json.decode(start[:STATUS_AT].partition(b"\n")[0], type=StepHeader)
    except ValueError:
        return None
    if header.format != FORMAT or header.rank >= header.world_size:
        return None
    if header.version > VERSION:
        raise RankwiseError(f"{name} was written by a later rankwise. Upgrade rankwise to read it.")
    return header


def status_in(data: bytes) -> Status | None:
    """From the bytes at `STATUS_AT`. None if it is damaged, or is being written."""
    if len(data) < STATUS_PREFIX.size:
        return None
    length, checksum = STATUS_PREFIX.unpack_from(data)
    text = data[STATUS_PREFIX.size : STATUS_PREFIX.size + length]
    try:
        return _decode_status(text) if length and zlib.crc32(text) == checksum else None
    except ValueError:
        return None
