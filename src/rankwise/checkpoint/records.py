"""One chunk in a data file: what `torch.save` writes, and then a checksum for each block of that.

The blocks are the part before the values, each 256 KiB of them, and the part after. So part of a chunk can be read
straight into a tensor's memory, and checked.
"""

import io
import pickle
import re
import struct
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_digest

from rankwise.checkpoint.errors import CheckpointError
from rankwise.checkpoint.folder import Fill
from rankwise.checkpoint.index import Place

BLOCK, CHUNK_BYTES = 1 << 18, 8 << 20
_DIGEST = 8
_decoding = threading.RLock()  # torch's allow-list is global
_NUMPY: list[Any] = [np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
_NUMPY += list({type(np.dtype(code)) for code in "?bhilqBHILQefdFD"})


class DamageError(Exception):
    """Its message completes a sentence that names the file and the tensor."""


def bytes_of(tensor: Tensor) -> memoryview:
    """Of a contiguous CPU tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def dumps(value: Any) -> memoryview:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getbuffer()


def loads(data: bytes | bytearray | memoryview, device: str = "cpu") -> Any:
    with _allowing():
        return torch.load(io.BytesIO(data), device, weights_only=True)


@contextmanager
def _allowing() -> Iterator[None]:
    try:
        with _decoding, torch.serialization.safe_globals([*{*_NUMPY} - {*torch.serialization.get_safe_globals()}]):
            yield
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise CheckpointError(f"it holds the object {named[1]}, which is not allowed") from None
        raise DamageError(f"it cannot be decoded ({type(error).__name__})") from None


class Room(io.RawIOBase):
    """Memory that serves one chunk after another. New memory is slow to touch."""

    def __init__(self) -> None:
        self._bytes, self._used = np.empty(CHUNK_BYTES + BLOCK, np.uint8).data, 0

    def write(self, data: Any) -> int:
        self._bytes[self._used : self._used + len(data)] = data
        self._used += len(data)
        return len(data)

    def saved(self, tensor: Tensor) -> memoryview:
        self._used = 0
        torch.save(tensor, self)  # type: ignore[arg-type]
        return self._bytes[: self._used]


def dense_on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()


def write_tensor(file: BinaryIO, name: str, tensor: Tensor, room: Room) -> Place:
    dense = dense_on_host(tensor)
    # torch.save would write all of a view's storage.
    record = room.saved(torch.frombuffer(bytes_of(dense), dtype=dense.dtype).view(dense.shape))
    return write_record(file, name, record, _values_at(FileSlice(_from_memory(record), 0, len(record))), dense.nbytes)


def write_record(file: BinaryIO, name: str, record: memoryview, start: int = 0, length: int = 0) -> Place:
    values, offset = record[start : start + length], file.tell()
    blocks = [record[:start], *(values[at : at + BLOCK] for at in range(0, length, BLOCK)), record[start + length :]]
    table = b"".join(map(xxh3_64_digest, blocks))
    file.write(record)
    file.write(table)
    return Place(name, offset, len(record), (start, length, xxh3_64_digest(table)))


def stored_length(place: Place) -> int:
    return place.length + (_DIGEST * (2 - (-place.seal[1] // BLOCK)) if place.seal else 0)


def _from_memory(data: memoryview) -> Fill:
    def fill(offset: int, into: memoryview) -> bool:
        into[:] = data[offset : offset + len(into)]
        return True

    return fill


class FileSlice(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, fill: Fill, offset: int, length: int) -> None:
        self._fill, self._offset, self._length, self._at = fill, offset, length, 0

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer)[: max(self._length - self._at, 0)]
        if not self._fill(self._offset + self._at, into):
            raise DamageError("the file ends early")
        self._at += len(into)
        return len(into)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._length)[whence], 0)
        return self._at

    def readable(self) -> bool:
        return True

    seekable = readable


def _values_at(window: FileSlice) -> int:
    with zipfile.ZipFile(window) as archive:
        (member,) = (each for each in archive.infolist() if "/data/" in each.filename)
        window.seek(member.header_offset + 26)
        return member.header_offset + 30 + sum(struct.unpack("<HH", window.read(4) or b""))


class Record:
    def __init__(self, fill: Fill, place: Place) -> None:
        self._fill, self._place, self._table = fill, place, memoryview(b"")
        self._start, self._length, digest = place.seal or (0, 0, b"")
        if place.seal:
            after = place.length - self._start - self._length
            self._rest = self._read(place.length - after, stored_length(place) - place.length + after)
            self._rest, self._table = self._rest[:after], self._rest[after:]
            found = [*map(xxh3_64_digest, (self._table, self._read(0, self._start), self._rest))]
            if found != [digest, self._table[:_DIGEST], self._table[-_DIGEST:]]:
                raise DamageError("a checksum is wrong")

    def _read(self, offset: int, length: int, into: memoryview | None = None) -> memoryview:
        into = np.empty(length, np.uint8).data if into is None else into
        if not self._fill(self._place.offset + offset, into):
            raise DamageError("the file ends early")
        return into

    def pickled(self) -> memoryview:
        """A value that is not a tensor."""
        return self._rest if self._place.seal else self._read(0, self._place.length)

    def unless_dense(self, dtype: torch.dtype, sizes: tuple[int, ...]) -> Tensor | None:
        """None if `values` can read it. PyTorch also saves tensors with other strides, which are then read whole."""
        if self._place.seal:
            if self._length != dtype.itemsize * torch.Size(sizes).numel():
                raise DamageError("its size is not the metadata's")
            return None
        window = FileSlice(self._fill, self._place.offset, self._place.length)
        with _allowing():
            described = torch.load(window, "meta", weights_only=True)  # type: ignore[arg-type]
            self._start, self._length = _values_at(window), described.nbytes
        if (described.dtype, described.shape) != (dtype, sizes):
            raise DamageError("its shape or dtype is not the metadata's")
        self._start += described.storage_offset() * dtype.itemsize
        return None if described.is_contiguous() else loads(self.pickled())

    def values(self, start: int, end: int, into: memoryview | None = None) -> memoryview:
        first, last = start // BLOCK * BLOCK, min(-(-end // BLOCK) * BLOCK, self._length)
        direct = into is not None and (first, last) == (start, end)
        data = self._read(self._start + first, last - first, into if direct else None)
        if self._place.seal:
            found = b"".join([xxh3_64_digest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)])
            if found != self._table[_DIGEST * (1 + first // BLOCK) :][: len(found)]:
                raise DamageError("a checksum is wrong")
        if into is not None and not direct:
            into[:] = data[start - first : end - first]
        return data[start - first : end - first]
