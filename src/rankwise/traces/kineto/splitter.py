"""Cuts a stream of trace text into batches of whole events, and keeps the text around the events array.

The text read so far is cut at the last place that looks like the gap between two events, and the front is decoded in
one call. If that works, the cut was right. If not, the array may end here, so the places that look like its end are
tried. Only text that still fails is walked event by event, and the events that are not valid JSON are mended.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from rankwise.core.compression import BrokenStreamError
from rankwise.traces.errors import NotATraceError
from rankwise.traces.kineto.events import DECODE_ERRORS, decode_events
from rankwise.traces.kineto.repair import mend

MOST_EVENT_BYTES = 16 << 20
MOST_HEADER_BYTES = 64 << 20
MERGED_MARK = b'"rankwiseTimeline":1'  # so that a merged timeline is not later taken for a rank

_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[')
_BARE_ARRAY = re.compile(rb'\s*\[\s*\{.{0,4000}?"ph"\s*:', re.DOTALL)
# The gap between two events, and the end of the last. Either may also match inside an event.
_BOUNDARY = re.compile(rb'\}\s*,[\s,]*(?=\{\s*"(?:ph|name|cat|args|pid|tid|ts|dur|id|bp)"\s*:)')
_CLOSING = re.compile(rb'\}[\s,]*\](?=\s*(?:,\s*"|,?\s*\}|\Z))')
_PHASE = re.compile(rb'"ph"\s*:\s*"."')
_SEPARATOR = re.compile(rb"[\s,]*")
_FOLLOWED = re.compile(rb"\s*[,\]]")
_ANY_JSON = json.JSONDecoder(strict=False, parse_int=lambda _: 0)  # only to find where a value ends

_LOOKAHEAD_BYTES = 1 << 16  # past the array's end, in the search for more events
_OPENING_OVERLAP_BYTES = 256  # searched again, as the opening may lie across two chunks
_LEADING_SPACE_BYTES = 4096  # in which the file's first character must come
_BARE_ARRAY_BYTES = 8192  # by which a file that is no object must have shown an event
_TAIL_BYTES = 2048  # searched for a boundary before the whole buffer is
_MOST_CLOSINGS_TRIED = 4  # each try decodes the buffer
_CUT_TOKEN_BYTES = 16  # a syntax error this near the buffer's end may be only a token that was cut in two
_SWALLOWED_PHASES = 3  # a stretch with this many "ph" keys is several events


class EventBatch:
    def __init__(self, text: bytes) -> None:
        """Decodes a JSON array of events."""
        self.text = text
        self.events = decode_events(text)


class Surroundings(NamedTuple):
    """All that a stream has found besides its events. The fields are those of `EventStream`."""

    before: bytes
    after: bytes
    closed: bool
    broken: str | None
    false_ends: int


class EventStream:
    """Iterate it once for the batches. After that, its attributes describe the rest of the file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self.before = b""  # the text before the events array
        self.after = b""  # the text after it
        self.closed = False  # whether the events array reached its end
        self.broken: str | None = None  # why reading stopped early, if not at the end of the file
        self.repairs: Counter[str] = Counter()  # events by fault, or under LOST
        self.false_ends = 0  # brackets that seemed to end the array, each of which cost an event

    @property
    def surroundings(self) -> Surroundings:
        return Surroundings(self.before, self.after, self.closed, self.broken, self.false_ends)

    def __iter__(self) -> Iterator[EventBatch]:
        buffer = self._skip_header()
        finished = False  # whether the file has no more chunks
        resumed = False  # whether the buffer holds events that followed a false end of the array
        while resumed or not (self.closed or finished):
            chunk = None if finished else self._read()
            finished = chunk is None
            batch, buffer = self.take(buffer + (chunk or b""), finished)
            yield batch
            if len(buffer) > MOST_EVENT_BYTES:
                self.broken = f"an event in it is over the limit of {MOST_EVENT_BYTES >> 20} MiB"
                return
            resumed = False
            if self.closed:
                buffer = self._filled(buffer, _LOOKAHEAD_BYTES)
                if (position := _more_events(buffer)) is not None:
                    self.closed, resumed = False, True
                    buffer = buffer[position:]
                    self.false_ends += 1
        rest = self._filled(buffer, MOST_HEADER_BYTES)
        self.after = rest if self.closed else b""

    def _filled(self, buffer: bytes, size: int) -> bytes:
        """The buffer with chunks added until it has this size, or the file ends."""
        text = bytearray(buffer)
        while len(text) < size and (chunk := self._read()) is not None:
            text += chunk
        return bytes(text)

    def _read(self) -> bytes | None:
        try:
            return next(self._chunks, None)
        except BrokenStreamError as error:
            self.broken = str(error)
            return None

    def _skip_header(self) -> bytes:
        """Reads up to the opening bracket of the events, and returns what was read beyond it."""
        text = bytearray()
        while len(text) < MOST_HEADER_BYTES and (chunk := self._read()) is not None:
            searched = max(len(text) - _OPENING_OVERLAP_BYTES, 0)
            text += chunk
            first = bytes(text[:_LEADING_SPACE_BYTES].lstrip()[:1])
            if first == b"[" and _BARE_ARRAY.match(text):
                return bytes(text[text.index(b"[") + 1 :])
            if first not in (b"{", b"[", b"") or (first != b"{" and len(text) > _BARE_ARRAY_BYTES):
                raise NotATraceError("it is not a JSON trace")
            if first == b"{" and (opening := _OPENING.search(text, searched)):
                self.before = bytes(text[: opening.start()])
                if MERGED_MARK in self.before:
                    raise NotATraceError("it is a merged timeline")
                return bytes(text[opening.end() :])
        raise NotATraceError(self.broken or ('it has no "traceEvents"' if text.strip() else "it is empty"))

    def take(self, buffer: bytes, finished: bool) -> tuple[EventBatch, bytes]:
        """The whole events at the front of the buffer, and what is left of it."""
        cut = last_boundary(buffer)
        if cut and not finished and (batch := _decode(buffer, cut.start() + 1)):
            return batch, buffer[cut.end() :]
        for closing in islice(_CLOSING.finditer(buffer), _MOST_CLOSINGS_TRIED):
            if batch := _decode(buffer, closing.start() + 1):
                self.closed = True
                return batch, buffer[closing.end() :]
        return self._walk(buffer, finished)

    def _walk(self, buffer: bytes, finished: bool) -> tuple[EventBatch, bytes]:
        """As `take`, but one event at a time, mending those that need it."""
        good: list[bytes] = []
        characters = buffer.decode("latin-1")  # one character a byte, so positions carry over
        position = _skip_separator(buffer, 0)
        while position < len(buffer):
            if buffer[position] == ord("]"):
                self.closed = True
                position += 1
                break
            end = _event_end(buffer, characters, position, finished)
            if end is None:
                break
            event = buffer[position:end]
            if _decode(event, len(event)):
                good.append(event)
            else:
                mended, fault = mend(event)
                self.repairs[fault] += 1
                if mended:
                    good.append(mended)
            position = _skip_separator(buffer, end)
        text = b"[" + b",".join(good) + b"]"
        return EventBatch(text), buffer[position:]


def _more_events(rest: bytes) -> int | None:
    """Where the events go on, if the bracket that seemed to end them was damage inside one."""
    phase = _PHASE.search(rest, 0, _LOOKAHEAD_BYTES)
    if not phase or _OPENING.search(rest, 0, phase.start()):
        return None
    boundary = _BOUNDARY.search(rest)
    return boundary.end() if boundary else None


def _decode(buffer: bytes, end: int) -> EventBatch | None:
    text = b"".join((b"[", memoryview(buffer)[:end], b"]"))
    try:
        return EventBatch(text)
    except DECODE_ERRORS:
        return None


def _skip_separator(buffer: bytes, position: int) -> int:
    separator = _SEPARATOR.match(buffer, position)
    return separator.end() if separator else position


def last_boundary(buffer: bytes) -> re.Match[bytes] | None:
    for reach in (_TAIL_BYTES, len(buffer)):
        if found := list(_BOUNDARY.finditer(buffer, max(len(buffer) - reach, 0))):
            return found[-1]
    return None


def _event_end(buffer: bytes, characters: str, position: int, finished: bool) -> int | None:
    """Where the event that starts here ends, or None if its end has not been read yet."""
    try:
        end = _ANY_JSON.raw_decode(characters, position)[1]
        ends = _FOLLOWED.match(buffer, end) or (finished and not buffer[end:].strip())
        if ends and not _swallows_events(buffer, position, end):
            return end
    except json.JSONDecodeError as error:
        ran_out = error.pos >= len(buffer) - _CUT_TOKEN_BYTES or error.msg.startswith("Unterminated")
        unfinished = (ran_out and not finished) or error.pos >= len(buffer)
        if unfinished and not _swallows_events(buffer, position, len(buffer)):
            return None
    except RecursionError:
        pass
    return _damaged_event_end(buffer, position, finished)


def _damaged_event_end(buffer: bytes, position: int, finished: bool) -> int | None:
    """An event that does not parse runs to the next boundary, or to the end of the array if that comes first."""
    boundary = _BOUNDARY.search(buffer, position)
    if boundary is None:
        closing = _CLOSING.search(buffer, position)
        return closing.start() + 1 if closing and finished else None
    closing = _CLOSING.search(buffer, position, boundary.end() + 1)
    if closing and not _inside_args(buffer, position, closing):
        return closing.start() + 1
    return boundary.start() + 1


def _swallows_events(buffer: bytes, start: int, end: int) -> bool:
    """A stray opening bracket makes the events after it parse as part of one."""
    phases = islice(_PHASE.finditer(buffer, start, end), _SWALLOWED_PHASES)
    return len(list(phases)) == _SWALLOWED_PHASES


def _inside_args(buffer: bytes, position: int, closing: re.Match[bytes]) -> bool:
    """Whether this `}]` ends a list within the event, or sits in its name, rather than ending the events."""
    text = buffer[position : closing.start() + 1]
    return text.count(b"{") != text.count(b"}") or b'"ts"' not in text
