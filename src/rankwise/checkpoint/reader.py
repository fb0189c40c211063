"""Reads any part of any tensor of a checkpoint."""

import copy
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from rankwise.checkpoint.boxes import Box, flaw
from rankwise.checkpoint.errors import CheckpointError, CorruptCheckpointError
from rankwise.checkpoint.folder import Fill, Folder
from rankwise.checkpoint.index import Item, Place, read_index
from rankwise.checkpoint.records import CHUNK_BYTES, DamageError, Record, bytes_of, loads, stored_length

_MOST_OPEN, _MOST_THREADS = 64, 4


class Reader:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.items, self.verified = read_index(folder)
        self._stack = ExitStack()
        self._files: dict[str, tuple[Fill, int]] = {}
        self._covered: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self._files.clear()

    @contextmanager
    def record(self, name: str, place: Place) -> Iterator[Record]:
        try:
            if place.file not in self._files:
                if len(self._files) >= _MOST_OPEN:
                    self.__exit__()
                if (size := self.folder.size(place.file)) is None:
                    raise DamageError("the file is missing")
                self._files[place.file] = self._stack.enter_context(self.folder.reading(place.file)), size
            fill, size = self._files[place.file]
            if place.offset + stored_length(place) > size or sum((place.seal or (0, 0))[:2]) > place.length:
                raise DamageError("the file ends early")
            yield Record(fill, place)
        except DamageError as error:
            where = f"{self.folder.name}/{place.file}"
            raise CorruptCheckpointError(f"{where} is damaged at {name}: {error}. Use another checkpoint.") from None

    def value(self, name: str) -> Any:
        item = self.items[name]
        if item.dtype:
            return self.read(name, Box.whole(item.shape))
        with self.record(name, item.chunks[0][1]) as record:
            try:
                return loads(record.pickled())
            except CheckpointError as error:
                raise CheckpointError(
                    f"{name} in {self.folder.name} is refused: {error}. If you trust it, pass its class to "
                    "torch.serialization.add_safe_globals."
                ) from None

    def covered(self, name: str) -> Item:
        """PyTorch saves a tensor with a gap if one process does it."""
        item = self.items[name]
        if name not in self._covered and (found := flaw([box for box, _ in item.chunks], item.shape)):
            raise CorruptCheckpointError(
                f"{name}{found[0]} is in {len(found[1])} chunks of {self.folder.name}, and not in one."
            )
        self._covered.add(name)
        return item

    def read_all(self, wanted: list[tuple[str, Box, Tensor]]) -> None:
        """Large reads into the host's memory share torch's threads. Tensors that share memory stay on one."""
        lanes: list[list[tuple[str, Box, Tensor]]] = [[] for _ in range(min(torch.get_num_threads(), _MOST_THREADS))]
        chosen: dict[int, int] = {}
        for each in wanted:
            large = type(each[2]) is Tensor and each[2].is_cpu and each[2].untyped_storage().nbytes() >= 1 << 20
            lane = chosen.setdefault(each[2].untyped_storage().data_ptr(), len(chosen) % len(lanes)) if large else 0
            lanes[lane].append(each)
        inference = torch.is_inference_mode_enabled()

        def run(lane: list[tuple[str, Box, Tensor]]) -> None:
            own = copy.copy(self)
            own._stack, own._files = ExitStack(), {}  # noqa: SLF001 (a copy of this reader)
            with own, torch.inference_mode(inference):
                for each in lane:
                    own.read(*each)

        with ThreadPoolExecutor(len(lanes)) as pool:
            others = [pool.submit(run, lane) for lane in lanes[1:] if lane]
            run(lanes[0])
            for other in others:
                other.result()

    def read(self, name: str, wanted: Box, into: Tensor | None = None) -> Tensor:
        item = self.covered(name)
        dtype: Any = item.dtype
        into = torch.empty(wanted.sizes, dtype=dtype, device="cpu") if into is None else into
        for shared, box, place in item.overlapping(wanted):
            with self.record(name, place) as record:
                if (whole := record.unless_dense(dtype, box.sizes)) is not None:
                    into[shared.within(wanted)].copy_(whole[shared.within(box)])
                    continue
                strides = torch.empty(box.sizes, device="meta").stride()
                # A slab's values may be spread over many times their own bytes.
                for slab in (
                    shared.slabs(max(CHUNK_BYTES // dtype.itemsize * shared.elements // box.elements, 1))
                    if box.elements * dtype.itemsize > CHUNK_BYTES
                    else [shared]
                ):
                    first = sum((a - b) * step for a, b, step in zip(slab.offsets, box.offsets, strides, strict=True))
                    count = 1 + sum((size - 1) * step for size, step in zip(slab.sizes, strides, strict=True))
                    span, target = (first * dtype.itemsize, (first + count) * dtype.itemsize), into[slab.within(wanted)]
                    if count == slab.elements and _is_plain(target, dtype):
                        record.values(*span, bytes_of(target))
                    else:
                        target.copy_(
                            torch.frombuffer(record.values(*span), dtype=dtype).as_strided(slab.sizes, strides)
                        )
        torch.autograd.graph.increment_version(into)
        return into


def _is_plain(tensor: Tensor, dtype: torch.dtype) -> bool:
    flat = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return flat and type(tensor) is Tensor and tensor.is_cpu and tensor.dtype == dtype
