"""Reads every byte of a checkpoint, to find damage."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rankwise.checkpoint.background import finish_saving
from rankwise.checkpoint.errors import CorruptCheckpointError
from rankwise.checkpoint.folder import Folder, Location
from rankwise.checkpoint.ranks import Ranks
from rankwise.checkpoint.reader import Reader
from rankwise.checkpoint.records import CHUNK_BYTES, stored_length


def verify(path: Location, *, group: Any = None, alone: bool = False) -> bool:
    """Read every byte, each rank a share, and raise on damage. False means that it is whole, but has no checksums."""
    ranks = Ranks(group, alone)

    def share() -> bool:
        finish_saving()
        with Reader(Folder(path)) as reader:
            for error in damage(reader, ranks.rank, ranks.size):
                raise error
            return reader.verified

    return ranks.each(share)


def damage(reader: Reader, share: int = 0, shares: int = 1) -> Iterator[CorruptCheckpointError]:
    chunks = [(name, *chunk) for name, item in reader.items.items() for chunk in item.chunks]
    for name, box, place in chunks[share::shares]:
        try:
            with reader.record(name, place) as record:
                dtype = reader.covered(name).dtype
                if dtype and record.unless_dense(dtype, box.sizes) is None:
                    for start in range(0, length := box.elements * dtype.itemsize, CHUNK_BYTES):
                        record.values(start, min(start + CHUNK_BYTES, length))
        except CorruptCheckpointError as error:
            yield error
    ends: dict[str, int] = defaultdict(int)
    for _, _, place in chunks if reader.verified else ():
        ends[place.file] = max(ends[place.file], place.offset + stored_length(place))
    for file, end in sorted(ends.items())[share::shares]:
        if (reader.folder.size(file) or 0) > end:
            yield CorruptCheckpointError(f"{reader.folder.name}/{file} is damaged: something was added to its end.")
