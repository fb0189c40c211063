"""A table or a snapshot where a tensor is expected."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankwise.checkpoint.boxes import Box
from rankwise.checkpoint.errors import CheckpointError
from rankwise.checkpoint.reader import Reader
from rankwise.checkpoint.records import CHUNK_BYTES
from rankwise.checkpoint.shards import Streamed, StreamedRows
from rankwise.embedding.compiled import unordered_digest
from rankwise.embedding.errors import TableError
from rankwise.embedding.table import Snapshot, Table, as_ids

_VERSION = 1


def owners(ids: Any, shards: int) -> Tensor:
    return torch.from_numpy((as_ids(ids).view(np.uint64) % np.uint64(shards)).astype(np.int64))


def _fingerprint(snapshot: Snapshot) -> bytes:
    step, total = max(CHUNK_BYTES // (4 * (snapshot.dim + snapshot.state_width)), 1), 0
    for start in range(0, len(snapshot), step):
        ids, rows = snapshot.ids(start, start + step), snapshot.rows(start, start + step)
        total += int(unordered_digest(ids.numpy(), rows.numpy()))
    return (total % 2**64).to_bytes(8)


class KVTensor(Streamed):
    """Row `i` is the row of id `i`. What is read is a copy; assign to write.

    With `num_rows` it is checkpointed as that dense tensor. Without, it spans every id, and is checkpointed as the
    stored ids with their rows and state. `shard` is then which of how many shards the table is.
    """

    dtype, device, ndim, requires_grad = torch.float32, torch.device("cpu"), 2, False

    def __init__(
        self, source: Table | Snapshot, num_rows: int | None = None, *, shard: tuple[int, int] = (0, 1)
    ) -> None:
        if not 0 <= shard[0] < shard[1] or (num_rows is not None and (num_rows < 0 or shard[1] > 1)):
            raise TableError(f"KVTensor takes a number of rows or a shard such as (0, 2), not {num_rows} and {shard}.")
        self.source, self._num_rows, self._shard = source, num_rows, shard
        self.shape = torch.Size((2**63 - 1 if num_rows is None else num_rows, source.dim))

    def __repr__(self) -> str:
        return f"KVTensor({len(self.source):,} stored rows of {self.shape[1]})"

    def __len__(self) -> int:
        return self.shape[0]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 2

    def numel(self) -> int:
        return self.shape[0] * self.shape[1]

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        start += self.shape[dim] * (start < 0)
        if not 0 <= start <= start + length <= self.shape[dim]:
            raise IndexError(f"{length} from {start} is outside a dimension of {self.shape[dim]}.")
        return self[(slice(None),) * (dim % 2) + (slice(start, start + length),)]

    def _ids(self, index: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
        """The ids to read, and the index into their rows that gives what `index` asks for."""
        rows, *rest = index if isinstance(index, tuple) else (index,)
        if rows is Ellipsis and len(rest) < 2:
            rows = slice(None)
        if isinstance(rows, slice):
            if rows.stop is None and self._num_rows is None:
                raise TableError("This KVTensor spans every id. Give the range an end, or the KVTensor num_rows.")
            return np.arange(*rows.indices(len(self)), dtype=np.int64), (slice(None), *rest)
        ids = as_ids(rows)
        if self._num_rows is not None:
            if ids.size and not -len(self) <= ids.min() <= ids.max() < len(self):
                raise IndexError(f"An id is outside the {len(self):,} rows.")
            ids = np.where(ids < 0, ids + len(self), ids)
        if not rest:
            return ids, (...,)
        distinct, places = np.unique(ids, return_inverse=True)
        return distinct, (torch.from_numpy(places.reshape(ids.shape)), *rest)

    def __getitem__(self, index: Any) -> Tensor:
        ids, within = self._ids(index)
        return self.source.get(ids)[within]

    def __setitem__(self, index: Any, values: Tensor | float) -> None:
        ids, within = self._ids(index)
        rows = self.source.get(ids, with_state=True)
        rows[..., : self.shape[1]][within] = (
            values.detach().to("cpu", torch.float32) if isinstance(values, Tensor) else values
        )
        self._table().put(ids, rows)

    def set_range(self, start: int, rows: Tensor) -> None:
        self.narrow(0, start + len(rows), 0)
        self[start : start + len(rows)] = rows

    def _table(self) -> Table:
        if isinstance(self.source, Snapshot):
            raise TableError("A snapshot cannot be written to. Use a KVTensor of its table.")
        return self.source

    def frozen(self) -> tuple[dict[str, Any] | StreamedRows, Callable[[], None]]:
        own = self.source if isinstance(self.source, Snapshot) else self.source.snapshot()
        release = own.release if own is not self.source else lambda: None
        if self._num_rows is not None:
            return StreamedRows(
                self.dtype, tuple(self.shape), lambda start, end: own.get(np.arange(start, end))
            ), release
        width = own.dim + own.state_width
        return {
            # The rows' fingerprint covers the ids.
            "ids": StreamedRows(torch.int64, (len(own),), own.ids, self._shard, fingerprint=bytes),
            "rows": StreamedRows(self.dtype, (len(own), width), own.rows, self._shard, partial(_fingerprint, own)),
            "settings": (_VERSION, own.dim, *own.table.initial),
        }, release

    def check(self, reader: Reader, name: str) -> None:
        table, dense = self._table(), name in reader.items
        names = [name] if dense else [f"{name}.{each}" for each in ("rows", "ids", "settings")]
        if not reader.items.keys() >= {*names} or len(reader.items[names[0]].shape) != 2:
            raise CheckpointError(f"{name} in {reader.folder.name} is neither a table nor a matrix. Check the name.")
        count, width = reader.items[names[0]].shape
        version, dim = (_VERSION, width) if dense else reader.value(f"{name}.settings")[:2]
        if version > _VERSION:
            raise CheckpointError(f"{name} was saved by a later rankwise. Upgrade to read it.")
        if dense and self._num_rows not in (None, count):
            raise CheckpointError(f"{name} has {count:,} rows in {reader.folder.name}, and {self._num_rows:,} here.")
        if dim != table.dim or width - dim not in (0, table.state_width):
            raise CheckpointError(
                f"{name} was saved with dim={dim} and state_width={width - dim}, which do not fit a table of "
                f"dim={table.dim} and state_width={table.state_width}. Make the table like the saved one."
            )

    def restore(self, reader: Reader, name: str) -> None:
        table, dense = self._table(), name in reader.items
        rows = name if dense else f"{name}.rows"
        seed, scale = table.initial if dense else reader.value(f"{name}.settings")[2:]
        count, width = reader.items[rows].shape
        step = max(CHUNK_BYTES // (4 * width), 1)
        with table.replacing((int(seed), float(scale))):
            for start in range(0, count, step):
                end = min(start + step, count)
                ids = torch.arange(start, end) if dense else reader.read(f"{name}.ids", Box((start,), (end - start,)))
                if len(mine := (owners(ids, self._shard[1]) == self._shard[0]).nonzero()[:, 0]):
                    first, last = int(mine[0]), int(mine[-1]) + 1
                    values = reader.read(rows, Box((start + first, 0), (last - first, width)))
                    table.put(ids[mine], values[mine - first])
