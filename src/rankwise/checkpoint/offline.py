"""Rewrites a checkpoint in one process, a chunk at a time: for other ranks, or as safetensors."""

import json
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch

from rankwise.checkpoint.boxes import Box
from rankwise.checkpoint.claims import claimed
from rankwise.checkpoint.errors import CheckpointError
from rankwise.checkpoint.folder import Folder
from rankwise.checkpoint.index import Item
from rankwise.checkpoint.reader import Reader
from rankwise.checkpoint.records import CHUNK_BYTES, bytes_of
from rankwise.checkpoint.writing import Task, commit, file_name, write_file
from rankwise.core.files import atomic

_SAFETENSORS = {
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"float16": "F16", "float32": "F32", "float64": "F64", "bfloat16": "BF16", "bool": "BOOL", "complex64": "C64"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"},
}


def reshard(reader: Reader, target: Folder, ranks: int, dim: int) -> None:
    """One file for each rank, cut as DTensor's Shard(dim) cuts. A tensor without that dimension stays whole."""

    def tasks(rank: int) -> Iterator[Task]:
        for name, item in reader.items.items():
            if item.dtype and -len(item.shape) <= dim < len(item.shape):
                offsets, sizes = map(list, Box.whole(item.shape))
                step = -(-sizes[dim] // ranks)
                offsets[dim], sizes[dim] = rank * step, max(min(step, sizes[dim] - rank * step), 0)
                yield name, Box(tuple(offsets), tuple(sizes)), (item.dtype, partial(reader.read, name))
            elif item.dtype and rank == 0:
                yield name, Box.whole(item.shape), (item.dtype, partial(reader.read, name))
            elif rank == 0:
                with reader.record(name, item.chunks[0][1]) as record:
                    yield name, Box((), ()), record.pickled()

    with claimed(target) as claim:
        try:
            written = [write_file(target, file_name(claim.token, rank), tasks(rank)) for rank in range(ranks)]
        except BaseException:
            with suppress(CheckpointError):
                for rank in range(ranks):
                    target.remove(file_name(claim.token, rank))
            raise
        items = {name: Item(item.path, item.dtype, item.shape) for name, item in reader.items.items()}
        commit(target, claim, items, written)


def export(reader: Reader, path: str, prefix: str) -> dict[str, str]:
    """Writes the tensors under `prefix`, without it. Returns their new names by their old."""
    start = f"{prefix.rstrip('.')}." if prefix else ""
    dtypes: dict[str, torch.dtype] = {
        name: item.dtype for name, item in reader.items.items() if item.dtype and name.startswith(start)
    }
    if not dtypes:
        raise CheckpointError(
            f"{reader.folder.name} has no tensor{f' under {prefix}' * bool(prefix)}. See rankwise checkpoint inspect."
        )
    names = sorted(dtypes, key=lambda name: -dtypes[name].itemsize)  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        shape, kind = reader.covered(name).shape, _SAFETENSORS.get(str(dtypes[name]).removeprefix("torch."))
        if kind is None or name.removeprefix(start) in header:
            raise CheckpointError(f"safetensors cannot hold {name}, of {dtypes[name]}. Leave it out with --prefix.")
        end = offset + Box.whole(shape).elements * dtypes[name].itemsize
        header[name.removeprefix(start)], offset = {"dtype": kind, "shape": shape, "data_offsets": [offset, end]}, end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic(path) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            for slab in Box.whole(reader.items[name].shape).slabs(CHUNK_BYTES // dtypes[name].itemsize):
                file.write(bytes_of(reader.read(name, slab)))
    return {name: name.removeprefix(start) for name in names}
