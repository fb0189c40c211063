"""The store: rows of float32 on disk by id, with commits and snapshots."""

# ruff: noqa: SLF001 (a snapshot works on the private parts of its table)

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from rankwise.core.exits import at_exit, is_failing, is_failure
from rankwise.embedding.cache import DamagedRowError, RowCache
from rankwise.embedding.compiled import initialise
from rankwise.embedding.errors import TableError, damaged
from rankwise.embedding.files import ENTRY, Files
from rankwise.embedding.migration import migrate
from rankwise.embedding.slots import Slots

_RANGES = {
    "dim": (1, 1 << 20),
    "state_width": (0, 1 << 20),
    "seed": (0, 2**63 - 1),
    "init_scale": (0, 1e30),
    "cache_bytes": (0, 2**50),
}
_MOVED_BYTES = 8 << 20
_IN_PART_LOADED = "was loaded only in part. Load it again, or open it again to go on from its last commit"
_MOST_FREE = 0.4  # of the file, beyond which a commit shrinks it


def check_ids(ids: Tensor | np.ndarray) -> None:
    """An empty list has no dtype of its own."""
    if all(ids.shape) and not str(ids.dtype).removeprefix("torch.").startswith(("int", "uint", ">i", ">u")):
        raise TableError(f"Ids must be whole numbers of up to 64 bits, not {ids.dtype}.")


def as_ids(ids: Any) -> np.ndarray:
    """An unsigned id is the signed one with the same bits."""
    if isinstance(ids, list | tuple | range) and all(type(each) is int and -(2**63) <= each < 2**64 for each in ids):
        ids = np.array([each % 2**64 for each in ids], np.uint64)
    check_ids(ids := ids if isinstance(ids, Tensor) else np.asarray(ids))
    array = ids.detach().cpu().numpy() if isinstance(ids, Tensor) else ids
    return np.require(array.astype(np.int64, copy=False), requirements=("C", "W"))


def _checked(**settings: Any) -> dict[str, Any]:
    """Those that were given, as Python's own numbers."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in given.items():
        whole, (least, most) = name != "init_scale", _RANGES[name]
        if not (isinstance(value, Integral if whole else Real) and least <= settings[name] <= most):
            raise TableError(f"{name} must be a {'whole ' * whole}number from {least} to {most:,}, not {value!r}.")
        given[name] = int(settings[name]) if whole else float(settings[name])
    return given


class Table:
    """Opens the table in `folder`, or makes one of `dim` columns. Only what was committed outlives a kill.

    An id that was never put reads as values within `init_scale` of 0, which depend on it and `seed` alone. Each row
    may have `state_width` more columns for an optimiser.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        dim: int | None = None,
        *,
        state_width: int | None = None,
        seed: int | None = None,
        init_scale: float | None = None,
        cache_bytes: int = 256 << 20,
    ) -> None:
        given = _checked(dim=dim, state_width=state_width, seed=seed, init_scale=init_scale, cache_bytes=cache_bytes)
        cache_bytes = given.pop("cache_bytes", 0)
        self.folder = Path(folder).expanduser().absolute()  # the job may change its working folder
        self._slots, self._lock, self._process = Slots(), threading.RLock(), os.getpid()
        self._pins: set[int] = set()
        self._unpinned = self._cleared = False
        self._written = False  # until then no file is changed
        self._unusable = ""
        with self._explained():
            self._files = Files(self.folder, given)
            settings = self._files.manifest
            self.dim, self.state_width = settings.dim, settings.state_width
            self._width, self._initial = self.dim + self.state_width, (settings.seed, settings.init_scale)
            try:
                self._read_journal()
                self._cache = RowCache(self._files.rows.fileno(), self._width, cache_bytes)
            except BaseException:
                self._files.close()
                raise
        self._cancel_exit = at_exit(partial(_commit_at_exit, weakref.ref(self)))

    def _read_journal(self) -> None:
        if self._files.manifest.version == 1:
            migrate(self._files)
        for entries in self._files.entries():
            self._slots.place(entries["id"].copy(), entries["slot"].astype(np.int64), entries["checksum"].copy())
        self._seal()
        if self.size_bytes < 4 * self._width * self._slots.used:
            raise damaged(self.folder / "rows", "it ends early")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except DamagedRowError as error:
            id = self._slots.of["id"][error.slot]
            raise damaged(self.folder / "rows", f"the row of id {id} has a wrong checksum") from None
        except OSError as error:
            self._unusable = "has failed. Open it again to go on from its last commit"
            raise TableError(
                f"The table in {self.folder} failed: {error.strerror}. Its last commit is whole."
            ) from None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._process != os.getpid():
            raise TableError(f"The table in {self.folder} belongs to the process that opened it.")
        with self._lock, self._explained():
            if self._unusable:
                raise TableError(f"The table in {self.folder} {self._unusable}.")
            if self._unpinned:
                self._unpinned = False
                self._slots.reclaim([self._committed, *self._pins.copy()])
            yield

    def __len__(self) -> int:
        return self._slots.rows

    def __contains__(self, id: int) -> bool:
        with self._turn():
            return bool(self._slots.find(as_ids([id]), self._slots.epoch)[0] >= 0)

    def __reduce__(self) -> NoReturn:
        raise TableError(f"The table in {self.folder} cannot be copied or pickled. Save it with rankwise.checkpoint.")

    @property
    def size_bytes(self) -> int:
        """Of the file of rows."""
        return os.fstat(self._files.rows.fileno()).st_size

    @property
    def initial(self) -> tuple[int, float]:
        """The seed and the scale."""
        return self._initial

    def get(self, ids: Any, *, with_state: bool = False) -> Tensor:
        """A row for each id, in the shape of `ids`."""
        return self._get(ids, with_state, None)

    def _get(self, ids: Any, with_state: bool, epoch: int | None) -> Tensor:
        keys = as_ids(ids)
        rows = torch.empty(keys.size, self._width if with_state else self.dim, dtype=torch.float32, device="cpu")
        with self._turn():
            slots = self._slots.find(keys.ravel(), epoch or self._slots.epoch)
            self._cache.read(slots, rows.numpy(), self._slots.checksums)
            if slots.min(initial=0) < 0:
                initialise(rows.numpy(), keys.ravel(), slots, self.dim, *self.initial)
        return rows.view(*keys.shape, rows.shape[1])

    def put(self, ids: Any, rows: Any) -> None:
        """Of a repeated id, the last row counts. Rows may have their state's columns too; if not, the state is kept."""
        keys, values = as_ids(ids), torch.as_tensor(rows).detach().to("cpu", torch.float32)
        if values.shape not in ((*keys.shape, self.dim), (*keys.shape, self._width)):
            raise TableError(
                f"The rows for these ids must have the shape {(*keys.shape, self.dim)}, not {tuple(values.shape)}."
            )
        with self._turn():
            if values.shape[-1] < self._width:
                values = torch.cat([values, self.get(keys, with_state=True)[..., self.dim :]], -1)
            dense = values.reshape(keys.size, self._width).contiguous().numpy()
            self._unusable = "was interrupted in a write. Open it again to go on from its last commit"
            slots = self._slots.for_writing(keys.ravel(), max([self._committed, *self._pins.copy()]))
            self._cache.write(slots, dense, self._slots.checksums)
            self._unusable, self._written = "", True

    def ids(self) -> Tensor:
        """Of the rows that have been put, in no order."""
        with self._turn():
            return torch.from_numpy(self._slots.of["id"][self._slots.alive(self._slots.epoch)])

    def snapshot(self) -> "Snapshot":
        with self._lock:
            if self._unusable:
                raise TableError(f"The table in {self.folder} {self._unusable}.")
            self._pins.add(epoch := self._slots.epoch)
            self._slots.epoch += 1
            return Snapshot(self, epoch)

    def _unpin(self, epoch: int) -> None:
        """The garbage collector may call this at any moment, so the freeing is left for the next turn."""
        self._pins.discard(epoch)
        self._unpinned = True

    def _seal(self) -> None:
        self._committed, self._cleared = self._slots.epoch, False
        self._slots.epoch += 1
        self._slots.reclaim([self._committed, *self._pins.copy()])

    def commit(self) -> None:
        """Make every put so far outlive a kill or a power cut."""
        with self._turn():
            if not self._written:
                return
            self._commit()
            if not self._pins and self._slots.rows < (1 - _MOST_FREE) * self._slots.used:
                self.compact()

    def _commit(self) -> None:
        slots = self._slots
        changed = slots.alive(slots.epoch, self._committed)
        whole = self._cleared or self._files.entry_count + len(changed) > 3 * slots.rows + 1024
        self._unusable = "was interrupted in a commit. Open it again to go on from its last whole one"
        if whole or len(changed):
            self._cache.flush(slots.used, slots.checksums)
        if whole:
            self._files.rewrite(self._entries(slots.alive(slots.epoch)), self._initial)
        elif len(changed):
            self._files.append(self._entries(changed))
        self._seal()
        self._unusable = ""
        if self.size_bytes > 4 * self._width * slots.used:
            self._files.rows.truncate(4 * self._width * slots.used)

    def _entries(self, slots: np.ndarray) -> np.ndarray:
        entries = np.empty(len(slots), ENTRY)
        entries["id"], entries["slot"] = self._slots.of["id"][slots], slots
        entries["checksum"] = self._slots.checksums[slots]
        return entries

    def compact(self) -> None:
        """Commit, and shrink the file to its rows. No snapshot may be open."""
        with self._turn():
            self._refuse_with_snapshots("compacted")
            self._commit()
            (far, near), step = self._slots.moves(), max(_MOVED_BYTES // (4 * self._width), 1)
            for at in range(0, len(far), step):
                rows = np.empty((len(far[at : at + step]), self._width), np.float32)
                self._cache.read(far[at : at + step], rows, self._slots.checksums, keep=False)
                self._cache.write(near[at : at + step], rows, self._slots.checksums)
            self._slots.place(self._slots.of["id"][far], near, self._slots.checksums[far])
            self._commit()

    def clear(self) -> None:
        """Forget every row, as of the next commit."""
        with self._turn():
            self._refuse_with_snapshots("cleared or loaded")
            self._slots.forget_all()
            self._cleared = self._unpinned = self._written = True

    @contextmanager
    def replacing(self, initial: tuple[int, float]) -> Iterator[None]:
        """The block puts all of the new rows. If it fails, they are never committed over the old ones."""
        with self._lock:
            self._unusable = "" if self._unusable == _IN_PART_LOADED else self._unusable
            self.clear()
            try:
                yield
            except BaseException:
                self._unusable = self._unusable or _IN_PART_LOADED
                raise
            self._initial = initial
            self.commit()

    def _refuse_with_snapshots(self, done: str) -> None:
        if self._pins:
            raise TableError(
                f"The table in {self.folder} cannot be {done} while it has a snapshot. Release that first."
            )

    def close(self, *, commit: bool = True) -> None:
        with self._lock:
            try:
                if commit and not self._unusable:
                    self.commit()
            finally:
                self._unusable = "is closed"
                self._cancel_exit()
                self._files.close()
                vars(self).pop("_cache", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """It commits unless the block raised."""
        self.close(commit=not is_failure(error))

    def __del__(self) -> None:
        """Like a file, a table that is dropped is closed."""
        if hasattr(self, "_cancel_exit") and self._process == os.getpid() and not sys.is_finalizing():
            has_no_caller = sys._getframe().f_back is None  # the end of the process is dropping it
            self.close(commit=not (has_no_caller and is_failing()))


def _commit_at_exit(reference: "weakref.ref[Table]") -> None:
    """As at the end of a `with`. The table stays open, since other exit handlers may read it."""
    table = reference()
    if table is None or table._unusable:
        return
    if is_failing():
        table.close(commit=False)
    else:
        table.commit()


class Snapshot:
    """A table as it was, whatever is written later. Its space is free again once it is released or dropped."""

    def __init__(self, table: Table, epoch: int) -> None:
        self.table, self.dim, self.state_width = table, table.dim, table.state_width
        self._epoch, self._rows = epoch, len(table)
        self._finalizer = weakref.finalize(self, table._unpin, epoch)
        self._slots: np.ndarray | None = None

    def __len__(self) -> int:
        return self._rows

    def _check(self) -> None:
        if not self._finalizer.alive:
            raise TableError("This snapshot has been released. Take another.")

    def get(self, ids: Any, *, with_state: bool = False) -> Tensor:
        with self.table._lock:
            self._check()
            return self.table._get(ids, with_state, self._epoch)

    def ids(self, start: int = 0, end: int | None = None) -> Tensor:
        """Of its rows, in the order of `rows`."""
        with self.table._turn():
            return torch.from_numpy(self.table._slots.of["id"][self._in_order()[start:end]])

    def rows(self, start: int, end: int) -> Tensor:
        """A stretch of all its rows, with their state, in the order that is fastest to read."""
        with self.table._turn():
            slots = self._in_order()[start:end]
            rows = np.empty((len(slots), self.table._width), np.float32)
            self.table._cache.read(slots, rows, self.table._slots.checksums, keep=False)
        return torch.from_numpy(rows)

    def _in_order(self) -> np.ndarray:
        self._check()
        self._slots = self.table._slots.alive(self._epoch) if self._slots is None else self._slots
        return self._slots

    def release(self) -> None:
        with self.table._lock:
            self._finalizer()
            self._slots = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
