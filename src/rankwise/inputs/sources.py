"""A file that may be a trace, on this machine or at a URL."""

from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

_BLOCK_BYTES = 16 << 20


class Source(NamedTuple):
    path: Path  # tells its rank and its window; for a URL it is only that
    name: str  # as shown to the user
    address: str  # absolute, so that a worker elsewhere finds it
    size_bytes: int
    stamp: str | None  # changes when the content does; None where nothing is known to
    expected: bool  # named by the user or like a trace, so that failing to read it is worth a warning
    filesystem: Any = None  # fsspec's, for a URL
    part: Any = None  # in a file that may hold several ranks, what its reader needs to find this one

    def open(self) -> BinaryIO:
        if self.filesystem is None:
            return Path(self.address).open("rb")
        return self.filesystem.open(self.address, "rb", block_size=_BLOCK_BYTES)
