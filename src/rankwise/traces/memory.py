"""The peak of the allocator's totals, from the `[memory]` events that `profile_memory=True` records."""

from typing import Any, NamedTuple

import msgspec

from rankwise.traces.header import whole_number
from rankwise.traces.kineto.events import DECODE_ERRORS, INSTANT, NO_ARGS, decode_each
from rankwise.traces.kineto.splitter import EventBatch


class PeakMemory(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int


class _MemoryEvent(msgspec.Struct, gc=False):
    name: Any = None
    args: msgspec.Raw = NO_ARGS


class _Totals(msgspec.Struct, gc=False):
    device_type: Any = msgspec.field(default=0, name="Device Type")
    allocated: Any = msgspec.field(default=None, name="Total Allocated")
    reserved: Any = msgspec.field(default=None, name="Total Reserved")


_events, _totals = msgspec.json.Decoder(list[_MemoryEvent]), msgspec.json.Decoder(list[_Totals])


class MemoryWatch:
    def __init__(self) -> None:
        self._peaks: dict[bool, PeakMemory] = {}  # by whether it is a device's

    def add(self, batch: EventBatch) -> None:
        if INSTANT not in map(type, batch.events) or b"[memory]" not in batch.text:
            return
        try:
            texts = [event.args for event in _events.decode(batch.text) if event.name == "[memory]"]
        except DECODE_ERRORS:
            return
        for totals in decode_each(_totals, texts, _Totals()):
            if (allocated := whole_number(totals.allocated)) is not None:
                known = self._peaks.get(on_device := bool(totals.device_type), PeakMemory(0, 0))
                reserved = whole_number(totals.reserved) or 0
                self._peaks[on_device] = PeakMemory(max(known[0], allocated), max(known[1], reserved))

    @property
    def peak(self) -> PeakMemory | None:
        return self._peaks.get(True) or self._peaks.get(False)
