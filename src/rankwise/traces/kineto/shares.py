"""Reads one large file on several cores.

Compressed text cannot be entered in the middle, and unpacking is a small part of the work. So every process unpacks all
of the file, and they take turns to decode it. Where it is not its turn, a process takes the last thing that looks like
the gap between two events for one. The process whose turn it is finds out whether that holds. If it does not, as some
kinds of damage can cause, the file is read again by one process. So the result never depends on their number.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import NamedTuple

from rankwise.core.compression import text_chunks
from rankwise.inputs.pool import in_pool
from rankwise.inputs.sources import Source
from rankwise.traces.kineto.batches import BatchReader, SpanBatch
from rankwise.traces.kineto.memory import MemoryWatch
from rankwise.traces.kineto.splitter import EventBatch, EventStream, Surroundings, last_boundary

_NO_EVENTS = EventBatch(b"[]")


class Share(NamedTuple):
    """What one process has read."""

    batches: dict[int, SpanBatch]  # by their places in the file
    event_count: int
    repairs: Counter[str]
    memory: MemoryWatch
    has_unpadded_times: bool | None
    surroundings: Surroundings  # the same for all


class _OutOfStepError(Exception):
    """The other processes have cut the text in a wrong place."""


class _SharedStream(EventStream):
    """Gives an empty batch wherever it is another's turn."""

    def __init__(self, chunks: Iterator[bytes], turn: int, turns: int) -> None:
        super().__init__(chunks)
        self._is_ours = cycle(other == turn for other in range(turns))

    def take(self, buffer: bytes, finished: bool) -> tuple[EventBatch, bytes]:
        cut, is_ours = None if finished else last_boundary(buffer), next(self._is_ours)
        if cut and not is_ours:
            return _NO_EVENTS, buffer[cut.end() :]
        repairs = self.repairs.copy()
        batch, rest = super().take(buffer, finished)
        if cut and (self.closed or len(rest) != len(buffer) - cut.end()):
            raise _OutOfStepError
        if not is_ours:
            batch, self.repairs = _NO_EVENTS, repairs
        return batch, rest


def read_shares(source: Source, processes: int, *, every_input: bool, every_frame: bool) -> list[Share] | None:
    """None if the file has to be read by one process after all."""
    read = partial(_read_share, turns=processes, every_input=every_input, every_frame=every_frame)
    try:
        shares = [
            share for _, share in in_pool(read, [source._replace(part=turn) for turn in range(processes)], processes)
        ]
    except _OutOfStepError:
        return None
    return None if len({bool(share.has_unpadded_times) for share in shares}) > 1 else shares


def _read_share(source: Source, turns: int, *, every_input: bool, every_frame: bool) -> Share:
    reader = BatchReader(every_input=every_input, every_frame=every_frame)
    batches = {}
    with source.open() as file:
        stream = _SharedStream(text_chunks(file), source.part, turns)
        for place, batch in enumerate(stream):
            if spans := reader.read(batch):
                batches[place] = spans
            if reader.reads_launched_kernels:  # the others have not seen the capture begin
                raise _OutOfStepError
    return Share(batches, reader.event_count, stream.repairs, reader.memory, reader.times.unpadded, stream.surroundings)
