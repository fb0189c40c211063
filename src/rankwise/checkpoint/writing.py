"""Writes a rank's data file, and commits a checkpoint."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import Tensor

from rankwise.checkpoint import index
from rankwise.checkpoint.boxes import Box
from rankwise.checkpoint.claims import Claim, remove_unclaimed
from rankwise.checkpoint.errors import CheckpointError
from rankwise.checkpoint.folder import Folder
from rankwise.checkpoint.index import Item, Place
from rankwise.checkpoint.records import BLOCK, CHUNK_BYTES, Room, write_record, write_tensor

# A name, its box, and either its pickle, or its dtype and a function that gives any part of the box.
Task = tuple[str, Box, memoryview | tuple[torch.dtype, Callable[[Box], Tensor]]]
Written = list[tuple[str, Box, Place]]


def file_name(token: str, rank: int) -> str:
    return f"{token}_{rank}.distcp"


def write_file(folder: Folder, name: str, tasks: Iterable[Task]) -> Written:
    written: Written = []
    if not (tasks := [each for each in tasks if each[1].elements]):
        return written
    room = Room()
    with folder.creating(name) as file:
        for key, box, source in tasks:
            if isinstance(source, memoryview):
                written.append((key, box, write_record(file, name, source)))
                continue
            for slab in box.slabs(CHUNK_BYTES // source[0].itemsize):
                written.append((key, slab, write_tensor(file, name, source[1](slab), room)))
                if written[-1][2].length > BLOCK:
                    folder.hurry(file)
    return written


def commit(folder: Folder, claim: Claim, items: dict[str, Item], written: Iterable[Written]) -> None:
    """Replacing the metadata is the one step from the old checkpoint to the new."""
    files = set()
    for name, box, place in (each for own in written for each in own):
        items[name].chunks.append((box, place))
        files.add(place.file)
    metadata = index.encode(items)
    claim.renew()
    if lost := sorted(files - set(folder.names())):
        raise CheckpointError(
            f"The first rank cannot see {lost[0]} in {folder.name}. All ranks must share that folder, and nothing else "
            "may remove its files."
        )
    folder.replace(index.NAME, metadata)
    with suppress(CheckpointError):  # the next save will try again
        remove_unclaimed(folder, claim, (metadata, files))
