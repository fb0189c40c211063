"""What the table's compiled loops share. Changing this does not clear Numba's cache of the files that use it."""

from typing import Any, TypeVar

import numpy as np
from numba import njit

_Function = TypeVar("_Function")


def compiled(function: _Function) -> _Function:
    try:
        return njit(nogil=True, cache=True, error_model="numpy")(function)
    except RuntimeError:  # there is nowhere to keep it
        return njit(nogil=True, error_model="numpy")(function)


@compiled
def mixed(value: Any) -> Any:
    """SplitMix64. Initial values come from it, so it is part of the stored format."""
    bits = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compiled
def initialise(rows: Any, ids: Any, slots: Any, dim: int, seed: int, scale: float) -> None:
    """Where there is no slot: uniform within the scale, from the seed, the id and the column. State starts at 0."""
    for at in range(len(ids)):
        if slots[at] < 0:
            start = mixed(mixed(seed) ^ np.uint64(ids[at]))
            for column in range(dim):
                rows[at, column] = (np.int64(mixed(start + np.uint64(column)) >> np.uint64(40)) / 2**23 - 1) * scale
            rows[at, dim:] = 0


@compiled
def checksum(row: Any) -> Any:
    """32 bits of FNV-1a over a row's 32-bit words, mixed. It is part of the stored format."""
    bits = np.uint64(0xCBF29CE484222325)
    for word in row.view(np.uint32):
        bits = (bits ^ np.uint64(word)) * np.uint64(0x100000001B3)
    return np.uint32(mixed(bits) >> np.uint64(32))


@compiled
def checksums(rows: Any) -> Any:
    found = np.empty(len(rows), np.uint32)
    for at in range(len(rows)):
        found[at] = checksum(rows[at])
    return found


@compiled
def unordered_digest(ids: Any, rows: Any) -> Any:
    total = np.uint64(0)
    for at in range(len(ids)):
        total += mixed(mixed(ids[at]) ^ np.uint64(checksum(rows[at])))
    return total
