"""What a trace says of the allocator's memory."""

from typing import NamedTuple


class PeakMemory(NamedTuple):
    """The device's peaks, or the host's where the trace has none for a device."""

    allocated_bytes: int
    reserved_bytes: int
