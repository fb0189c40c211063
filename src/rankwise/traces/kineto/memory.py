"""The peak of the allocator's totals, from the `[memory]` events that `profile_memory=True` records."""

from typing import Any

import msgspec

from rankwise.traces.kineto.events import Instant, decode_each
from rankwise.traces.memory import PeakMemory
from rankwise.traces.values import whole_number


class _Totals(msgspec.Struct, gc=False):
    device_type: Any = msgspec.field(default=0, name="Device Type")  # 0 is the host
    allocated: Any = msgspec.field(default=None, name="Total Allocated")
    reserved: Any = msgspec.field(default=None, name="Total Reserved")


_totals_decoder = msgspec.json.Decoder(list[_Totals])


class MemoryWatch:
    """Add every batch's instant events, and then ask for the peak."""

    def __init__(self) -> None:
        self.device_peak: PeakMemory | None = None
        self.host_peak: PeakMemory | None = None

    def add(self, instants: list[Instant]) -> None:
        texts = [event.args for event in instants if event.name == "[memory]"]
        for totals in decode_each(_totals_decoder, texts, _Totals()):
            allocated = whole_number(totals.allocated)
            if allocated is None:
                continue
            reserved = whole_number(totals.reserved) or 0
            if totals.device_type:
                self.device_peak = _raised(self.device_peak, allocated, reserved)
            else:
                self.host_peak = _raised(self.host_peak, allocated, reserved)

    def include(self, other: "MemoryWatch") -> None:
        """Takes in what another has seen of the same file."""
        if other.device_peak:
            self.device_peak = _raised(self.device_peak, *other.device_peak)
        if other.host_peak:
            self.host_peak = _raised(self.host_peak, *other.host_peak)

    @property
    def peak(self) -> PeakMemory | None:
        return self.device_peak or self.host_peak


def _raised(peak: PeakMemory | None, allocated_bytes: int, reserved_bytes: int) -> PeakMemory:
    if peak is None:
        return PeakMemory(allocated_bytes, reserved_bytes)
    return PeakMemory(max(peak.allocated_bytes, allocated_bytes), max(peak.reserved_bytes, reserved_bytes))
