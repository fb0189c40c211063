"""A checkpoint's metadata: PyTorch's pickle, and after it a version and a checksum that PyTorch does not read."""

import io
import pickle
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_digest

from rankwise.checkpoint import internals
from rankwise.checkpoint.boxes import Box
from rankwise.checkpoint.errors import CheckpointError, CorruptCheckpointError
from rankwise.checkpoint.folder import Folder

NAME, VERSION, MOST_BYTES = ".metadata", 1, 4 << 30
# The first is inside the pickle too, so that losing the end does not make it pass for PyTorch's own.
_DCP_VERSION = "1.0.0"  # of the layout that is written here, whatever PyTorch is installed
_OURS, _END = "rankwise-checkpoint-with-checksums", b"rankwise"
_DCP = "torch.distributed.checkpoint."
_RECORDS = (
    "Metadata TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata TensorProperties MetadataIndex "
    "StorageMeta _MEM_FORMAT_ENCODING"
)
_ALLOWED = {
    *((f"{_DCP}metadata", name) for name in _RECORDS.split()),
    *(
        (module, name)
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath", "PurePosixPath")
    ),
    (f"{_DCP}filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
}
Path = tuple[str | int, ...]


class DictKey(str):
    """A dict's key that is not a string. PyTorch's format has only its text, so ours keeps the key beside that."""

    original: Any  # a list of its type's name, where only its text could be kept

    @classmethod
    def of(cls, text: object, original: Any) -> "DictKey":
        key = cls(text)
        key.original = original
        return key


class Place(NamedTuple):
    file: str
    offset: int
    length: int  # of what torch.save wrote
    seal: tuple[int, int, bytes] | None  # where the values start in it, their length, and the checksum of its checksums


@dataclass
class Item:
    """A tensor, or with no dtype any other value."""

    path: Path
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()
    chunks: list[tuple[Box, Place]] = field(default_factory=list)

    @cached_property
    def _by_row(self) -> tuple[list[tuple[Box, Place]], list[int], list[int]]:
        chunks = sorted(self.chunks, key=lambda each: each[0])
        return (
            chunks,
            [box.offsets[0] for box, _ in chunks],
            list(accumulate((box.offsets[0] + box.sizes[0] for box, _ in chunks), max)),
        )

    def overlapping(self, wanted: Box) -> Iterator[tuple[Box, Box, Place]]:
        chunks = self.chunks
        if self.shape:
            chunks, starts, ends = self._by_row
            chunks = chunks[
                bisect_right(ends, wanted.offsets[0]) : bisect_left(starts, wanted.offsets[0] + wanted.sizes[0])
            ]
        return ((shared, box, place) for box, place in chunks if (shared := box.overlap(wanted)) is not None)


class Index(NamedTuple):
    items: dict[str, Item]
    verified: bool


def encode(items: dict[str, Item]) -> bytes:
    from torch.distributed.checkpoint import metadata as dcp

    described: dict[str, Any] = {}
    places = {}
    for name, item in items.items():
        chunks = [dcp.ChunkStorageMetadata(*map(torch.Size, box)) for box, _ in item.chunks]
        described[name] = (
            dcp.TensorStorageMetadata(dcp.TensorProperties(item.dtype), torch.Size(item.shape), chunks)
            if item.dtype
            else dcp.BytesStorageMetadata()
        )
        for box, place in item.chunks:
            places[dcp.MetadataIndex(name, box.offsets if item.dtype else None)] = info = internals.storage_info(
                *place[:3]
            )
            vars(info)["seal"] = place.seal
    paths = {name: tuple(str(key) if type(key) is DictKey else key for key in own.path) for name, own in items.items()}
    metadata = dcp.Metadata(described, paths, places, dcp.StorageMeta(save_id=_OURS))
    vars(metadata)["version"] = _DCP_VERSION  # a field only from torch 2.9
    vars(metadata)["original_keys"] = {
        (name, depth): key.original
        for name, item in items.items()
        for depth, key in enumerate(item.path)
        if isinstance(key, DictKey)
    }
    body = pickle.dumps(metadata, 4) + struct.pack("<I", VERSION)
    return body + xxh3_64_digest(body) + _END


class _MetadataUnpickler(pickle.Unpickler):
    """It builds none of the classes that it allows: each becomes an inert record of its state."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) in (("torch", "Size"), ("collections", "OrderedDict")):
            return tuple if name == "Size" else dict
        if (module, name) not in _ALLOWED:
            raise CheckpointError(f"it holds the object {module}.{name}, which is not allowed. Nothing of it was run")
        methods = {"__init__": lambda *_: None, "__setstate__": lambda own, state: setattr(own, "state", state)}
        return type("Record", (), methods)


def is_current(folder: Folder, metadata: bytes) -> bool:
    """Whether the folder still has this metadata, by the checksum at its end."""
    if folder.size(NAME) != len(metadata):
        return False
    with folder.reading(NAME) as fill:
        return fill(len(metadata) - 16, memoryview(end := bytearray(16))) and end == metadata[-16:]


def read_index(folder: Folder) -> Index:
    size, where = folder.size(NAME), f"{folder.name}/{NAME}"
    if size is None:
        raise CheckpointError(
            f"There is no checkpoint at {folder.name}: it has no {NAME}. Name a folder that a save finished."
        )
    if size > MOST_BYTES:
        raise CheckpointError(f"{where} is over the limit of {MOST_BYTES >> 30} GiB.")
    with folder.reading(NAME) as fill:
        fill(0, memoryview(data := bytearray(size)))
    ours = data.endswith(_END) or _OURS.encode() in data
    if ours and data[-16:] != xxh3_64_digest(memoryview(data)[:-16]) + _END:
        raise CorruptCheckpointError(f"{where} is damaged: its checksum is wrong. Use another checkpoint.")
    if ours and struct.unpack("<I", data[-20:-16])[0] > VERSION:
        raise CheckpointError(f"{folder.name} was saved by a later rankwise. Upgrade to read it.")
    try:
        return Index(_items(_MetadataUnpickler(io.BytesIO(data)).load().state, ours), ours)
    except CheckpointError as error:
        raise CheckpointError(f"{where} is refused: {error}.") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise CorruptCheckpointError(f"{where} is damaged ({type(error).__name__}). Use another checkpoint.") from None


def _items(metadata: dict[str, Any], sealed: bool) -> dict[str, Item]:
    places = {}
    for key, info in metadata["storage_data"].items():
        own = info.state
        if own.get("transform_descriptors"):
            raise CheckpointError("its data is compressed by an extension. Save it without that")
        if own["relative_path"] in ("", "..") or {"/", "\\", "\0"} & set(own["relative_path"]):
            raise CheckpointError(f"it points outside its folder, to {own['relative_path']!r}")
        seal = (*_naturals(own["seal"][:2]), bytes(memoryview(own["seal"][2]))) if sealed else None
        span: Any = (*_naturals((own["offset"], own["length"])), seal)
        places[key.state["fqn"], key.state.get("offset") or ()] = Place(own["relative_path"], *span)
    items, originals = {}, metadata.get("original_keys", {})
    for name, described in metadata["state_dict_metadata"].items():
        path = enumerate((metadata.get("planner_data") or {}).get(name, (name,)))
        items[str(name)] = item = Item(
            tuple(DictKey.of(key, originals[name, at]) if (name, at) in originals else key for at, key in path)
        )
        if own := getattr(described, "state", None):
            properties = own["properties"].state
            item.dtype, item.shape = (
                properties["dtype"] if isinstance(properties, dict) else properties[0],
                _naturals(own["size"]),
            )
            boxes = [Box(_naturals(each.state["offsets"]), _naturals(each.state["sizes"])) for each in own["chunks"]]
            item.chunks = [(box, places[name, box.offsets]) for box in boxes if box.elements]
            if not isinstance(item.dtype, torch.dtype) or any(
                box.overlap(Box.whole(item.shape)) != box for box, _ in item.chunks
            ):
                raise ValueError
        else:
            item.chunks = [(Box((), ()), places[name, ()])]
    return items


def _naturals(values: Any) -> tuple[int, ...]:
    if len(values) > 64 or not all(type(each) is int and 0 <= each < 2**63 for each in values):
        raise ValueError
    return tuple(values)
