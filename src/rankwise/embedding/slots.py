"""Which slot holds each version of each row.

A slot lives from the epoch `born` until `died`. A snapshot or a commit pins its epoch and starts the next. A write to a
pinned row goes to a new slot, which points back to the old, so taking a snapshot copies nothing.
"""

from typing import Any

import numpy as np

from rankwise.embedding.compiled import compiled, mixed
from rankwise.embedding.errors import TableError

NONE, LIVE, MOST_SLOTS = -1, np.iinfo(np.int32).max, 2**31 - 2
# A free slot died at 0. The checksum is of the row as it was last written to the file.
_SLOT = np.dtype([("id", "i8"), ("born", "i4"), ("died", "i4"), ("previous", "i4"), ("checksum", "u4")])


class Slots:
    def __init__(self) -> None:
        self.of = np.zeros(1024, _SLOT)
        self._heads = np.full(2048, NONE, np.int32)  # open addressing; an entry's key is its slot's id
        self._free = np.zeros(0, np.int32)  # the lowest last
        self.used = self.rows = 0
        self.epoch = 1

    @property
    def checksums(self) -> np.ndarray:
        """A view, which must not be kept."""
        return self.of["checksum"]

    def find(self, ids: np.ndarray, epoch: int) -> np.ndarray:
        return _find(self._heads, self.of, ids, epoch)

    def alive(self, epoch: int, since: int = 0) -> np.ndarray:
        own = self.of[: self.used]
        return np.flatnonzero((own["born"] <= epoch) & (own["born"] > since) & (own["died"] > epoch))

    def _room(self, slots: int, rows: int) -> None:
        if slots > MOST_SLOTS:
            raise TableError(
                f"A table holds up to {MOST_SLOTS:,} rows, old versions included. Shard it over more ranks."
            )
        if slots > len(self.of):
            # In place, since a copy would double the memory. No view of it outlives a call.
            self.of.resize(max(slots, len(self.of) * 5 // 4), refcheck=False)
        if 3 * rows > 2 * len(self._heads):
            old, self._heads = self._heads, np.full(1 << (3 * rows // 2).bit_length(), NONE, np.int32)
            _rehash(old, self._heads, self.of)

    def for_writing(self, ids: np.ndarray, pinned: int) -> np.ndarray:
        """Slots that no epoch up to `pinned` can see."""
        self._room(self.used + len(ids), self.rows + len(ids))
        slots, left, self.used, new = _claim(self._heads, self.of, ids, self.epoch, pinned, self._free, self.used)
        self._free, self.rows = self._free[:left], self.rows + new
        return slots

    def place(self, ids: np.ndarray, slots: np.ndarray, checksums: np.ndarray) -> None:
        """From the journal, or from a move. There must be no older versions to keep."""
        self.used = max(self.used, int(slots.max(initial=NONE)) + 1)
        self._room(self.used, self.rows + len(ids))
        self.rows += _place(self._heads, self.of, ids, slots, checksums, self.epoch)

    def forget_all(self) -> None:
        self.of["died"][self.of["died"] == LIVE] = self.epoch
        self._heads.fill(NONE)
        self.rows = 0

    def reclaim(self, pins: list[int]) -> None:
        """Frees each old version that no pinned epoch can see."""
        _reclaim(self.of[: self.used], np.array([*sorted(pins), LIVE], np.int64))
        taken = self.of["died"][: self.used] != 0
        self.used = len(taken) - int(taken[::-1].argmax()) if taken.any() else 0
        self._free = np.flatnonzero(~taken[: self.used])[::-1].astype(np.int32)

    def moves(self) -> tuple[np.ndarray, np.ndarray]:
        """The slots past the number of rows, and free ones for them."""
        far = self.rows + np.flatnonzero(self.of["died"][self.rows : self.used] == LIVE)
        return far, self._free[::-1][: len(far)].astype(np.int64)


@compiled
def _probe(heads: Any, of: Any, key: int) -> int:
    at = np.int64(mixed(key) >> np.uint64(1)) & (len(heads) - 1)
    while heads[at] != NONE and of[heads[at]]["id"] != key:
        at = (at + 1) & (len(heads) - 1)
    return at  # type: ignore[return-value]


@compiled
def _find(heads: Any, of: Any, ids: Any, epoch: int) -> Any:
    slots = np.empty(len(ids), np.int64)
    for at in range(len(ids)):
        slot = heads[_probe(heads, of, ids[at])]
        while slot != NONE and of[slot]["born"] > epoch:
            slot = of[slot]["previous"]
        slots[at] = slot
    return slots


@compiled
def _rehash(old: Any, heads: Any, of: Any) -> None:
    for slot in old:
        if slot != NONE:
            heads[_probe(heads, of, of[slot]["id"])] = slot


@compiled
def _claim(heads: Any, of: Any, ids: Any, epoch: int, pinned: int, free: Any, used: int) -> Any:
    slots, left, new = np.empty(len(ids), np.int64), len(free), 0
    for at in range(len(ids)):
        entry = _probe(heads, of, ids[at])
        old = heads[entry]
        if old == NONE or of[old]["born"] <= pinned:
            heads[entry] = free[left - 1] if left else used
            left, used = (left - 1, used) if left else (left, used + 1)
            own = of[heads[entry]]
            own["id"], own["born"], own["died"], own["previous"] = ids[at], epoch, LIVE, old
            if old == NONE:
                new += 1
            else:
                of[old]["died"] = epoch
        slots[at] = heads[entry]
    return slots, left, used, new


@compiled
def _place(heads: Any, of: Any, ids: Any, slots: Any, checksums: Any, epoch: int) -> int:
    """A commit never reuses a slot that it frees, so the order within it does not matter."""
    new = 0
    for at in range(len(ids)):
        entry = _probe(heads, of, ids[at])
        if heads[entry] == NONE:
            new += 1
        else:
            of[heads[entry]]["died"] = 0
        heads[entry] = slots[at]
        own = of[slots[at]]
        own["id"], own["born"], own["died"], own["previous"] = ids[at], epoch, LIVE, NONE
        own["checksum"] = checksums[at]
    return new


@compiled
def _reclaim(of: Any, pins: Any) -> None:
    for own in of:
        if 0 < own["died"] < LIVE and pins[np.searchsorted(pins, own["born"])] >= own["died"]:
            own["died"] = 0
    for own in of:
        while own["died"] and own["previous"] != NONE and not of[own["previous"]]["died"]:
            own["previous"] = of[own["previous"]]["previous"]
