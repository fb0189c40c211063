"""Array types, and the few grouping and interval operations that NumPy lacks.

A table is a named tuple of equally long columns. An index of -1 means "none". In the functions named `*_by`, `keys`
gives each item's group, numbered from 0, and the result has one value for each of `size` groups.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from rankwise.core.long_arrays import BLOCK, blocks, fill_blocks

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]
_Table = TypeVar("_Table", bound=tuple[Any, ...])

# Stands for "no such time". It is far before any trace, and safe to add to and subtract from.
NEVER = -(2**61)
_DENSE = 4  # with at most this many possible keys for each item, a table of them all is quicker than a sort


def narrowest(magnitude: int) -> type[np.signedinteger[Any]]:
    """The smallest type, from 16 bits up, that holds the sum of two values of this size."""
    return np.int16 if magnitude < 2**14 else index_type(magnitude)


def index_type(magnitude: int) -> type[np.signedinteger[Any]]:
    """The same, from 32 bits up."""
    return np.int32 if magnitude < 2**30 else np.int64


def positions_of(mask: Mask) -> Ints:
    """As `np.flatnonzero`, in half the memory if the mask is long."""
    if len(mask) <= BLOCK:
        return np.flatnonzero(mask)
    positions, filled = np.empty(np.count_nonzero(mask), index_type(len(mask))), 0
    for block in blocks(len(mask)):
        found = np.flatnonzero(mask[block]) + block.start
        positions[filled : filled + len(found)] = found
        filled += len(found)
    return positions


def gathered(values: NDArray[Any], index: Ints) -> NDArray[Any]:
    """`values[index]`, which NumPy does slowly or with a wide copy of the index if that is long and narrow."""
    result = np.empty(len(index), values.dtype)

    def fill(block: slice) -> None:
        result[block] = values.take(index[block])

    fill_blocks(len(index), fill)
    return result


def take(values: Ints, index: Ints, missing: int) -> Ints:
    """`values[index]`, with `missing` wherever the index is -1."""
    if len(values) <= len(index):  # copying the values is cheaper, and -1 then picks the one appended
        return np.append(values, missing)[index]
    return np.where(index < 0, np.int64(missing), values[index])


def stacked(tables: list[_Table]) -> _Table:
    """Named tuples of columns, one below the other."""
    return type(tables[0])(*(np.concatenate(column) for column in zip(*tables, strict=True)))


def appended(table: _Table, rows: _Table) -> _Table:
    """A table of integers with more rows. A column becomes wider only if their values need that."""
    narrowed = (column.astype(narrowest(int(np.abs(column).max(initial=0)))) for column in rows)
    return type(table)(*(np.append(old, new) for old, new in zip(table, narrowed, strict=True)))


def changes(values: NDArray[Any]) -> Mask:
    """True at the first item of each run of equal values."""
    first = np.ones(len(values), bool)
    first[1:] = values[1:] != values[:-1]
    return first


def run_bounds(values: NDArray[Any]) -> list[int]:
    """Where each run of equal values begins, and then where the last one ends."""
    return [*np.flatnonzero(changes(values)).tolist(), len(values)]


def any_by_column(cells: Mask) -> Mask:
    """By column: whether it holds any of the cells."""
    return np.asarray(cells.any(0))


def distinct(values: Ints) -> Ints:
    """The sorted distinct values. On times, NumPy's hashing `unique` is several times slower than this sort."""
    ordered = np.sort(values, kind="stable")
    return ordered[changes(ordered)]


def groups(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key in order, with the positions that hold it, also in order."""
    order = np.argsort(keys, kind="stable")
    for low, high in pairwise(run_bounds(keys[order])):
        yield int(keys[order[low]]), order[low:high]


def ordinals(keys: Ints) -> Ints:
    """For each item, how many earlier items have the same key."""
    order = np.argsort(keys, kind="stable")
    position = np.arange(len(keys))
    run_start = np.maximum.accumulate(np.where(changes(keys[order]), position, 0))
    result = np.empty(len(keys), np.int64)
    result[order] = position - run_start
    return result


class Numbering:
    """Numbers the distinct values among some keys from 0, in their order. No key may be negative."""

    def __init__(self, keys: Ints) -> None:
        span = int(keys.max(initial=0)) + 1
        self._distinct: Ints | None = None
        if span > max(_DENSE * len(keys), BLOCK):
            self._distinct = distinct(keys)
            self.count = len(self._distinct)
            return
        is_used = np.zeros(span + 1, bool)  # the last stands for all higher keys
        is_used[keys] = True
        self.count = int(np.count_nonzero(is_used))
        self._table = np.full(span + 1, -1, index_type(span))
        self._table[is_used] = np.arange(self.count, dtype=self._table.dtype)

    def of(self, keys: Ints) -> Ints:
        """Each key's number, or -1 if it was not among them."""
        if self._distinct is None:
            return gathered(
                self._table, np.minimum(keys, len(self._table) - 1, dtype=np.result_type(keys, self._table))
            )
        found = np.searchsorted(self._distinct, keys).clip(max=self.count - 1)
        return np.where(self._distinct[found] == keys, found, -1)


def numbered_from_zero(keys: Ints) -> Ints:
    """For keys that are not negative: each one's position among the distinct keys."""
    return Numbering(keys).of(keys)


def row_numbers(*columns: Ints) -> Ints:
    """Numbers the rows of a table from 0, so that equal rows have equal numbers. The last column sets the order."""
    if not len(columns[0]):
        return np.zeros(0, np.int64)
    spans = [int(column.max()) - int(column.min()) + 1 for column in columns]
    if math.prod(spans) <= _DENSE * len(columns[0]):  # each row is then one small number, and needs no sort
        key = np.zeros(len(columns[0]), np.int64)
        for column, span in zip(columns[::-1], spans[::-1], strict=True):
            key *= span
            key += column
            key -= column.min()
        return numbered_from_zero(key).astype(np.int64)
    order = np.lexsort(columns)
    is_new_row = np.any([changes(column[order]) for column in columns], 0)
    numbers = np.empty(len(order), np.int64)
    numbers[order] = np.cumsum(is_new_row) - 1
    return numbers


def firsts(keys: Ints) -> Ints:
    """1 at the first item with each key and 0 at the rest, so that a sum counts each key once."""
    first = np.zeros(len(keys), np.int64)
    first[np.unique(keys, return_index=True)[1]] = 1
    return first


def sum_by(keys: Ints, values: NDArray[Any], size: int) -> Floats:
    """For each key, the sum of its values. The result grows beyond `size` if the keys do."""
    if len(keys) <= BLOCK:
        return np.bincount(keys, values, size).astype(np.float64, copy=False)
    totals = np.zeros(max(size, int(keys.max()) + 1))
    for block in blocks(len(keys)):  # `bincount` would first copy both arrays at 64 bits
        add_by(totals, keys[block], values[block])
    return totals


def add_by(totals: Floats, keys: Ints, values: NDArray[Any]) -> None:
    """Adds each value to its key's total. NumPy is quick at this only if the types match."""
    np.add.at(totals, keys, values.astype(np.float64, copy=False))


def max_by(keys: Ints, values: Ints, size: int, missing: int = NEVER) -> Ints:
    """For each key, its largest value, and at least `missing`."""
    result = np.full(size, missing, np.int64)
    for block in blocks(len(keys)):
        np.maximum.at(result, keys[block], values[block].astype(np.int64, copy=False))
    return result


def min_by(keys: Ints, values: Ints, size: int) -> Ints:
    """For each key, its smallest value, or `-NEVER`."""
    return -max_by(keys, -values, size)


def argmax_by(keys: Ints, values: NDArray[Any], size: int) -> Ints:
    """For each key, the position of its largest value, the last if several are equal, or -1."""
    if values.dtype.kind == "i":
        largest = np.flatnonzero(values == max_by(keys, values, size, missing=np.iinfo(np.int64).min)[keys])
        return max_by(keys[largest], largest, size, missing=-1)
    order = np.argsort(values, kind="stable")
    last_in_order = max_by(keys[order], np.arange(len(order)), size, missing=-1)
    return take(order, last_in_order, missing=-1)


def quantile_by(keys: Ints, values: Floats, counted: Mask, share: float) -> Floats:
    """For each key, the counted value that `share` of the others lie below. NaN for a key with none."""
    count = np.bincount(keys[counted], minlength=int(keys.max(initial=-1)) + 1)
    ordered = np.append(values[counted][np.lexsort((values[counted], keys[counted]))], np.nan)
    first_of_key = np.cumsum(count) - count
    position = first_of_key + (share * (count - 1)).astype(np.int64)
    return ordered[np.where(count > 0, position, -1)]  # -1 picks the NaN


def running_max(values: Ints, key: Ints) -> Ints:
    """The largest value so far within each run of a sorted key."""
    result = values.copy()
    # A run whose values never fall is its own running maximum, so only the others are visited.
    falls = (values[1:] < values[:-1]) & (key[1:] == key[:-1])
    for run in np.unique(key[1:][falls]).tolist():
        span = slice(*np.searchsorted(key, [run, run + 1]))
        result[span] = np.maximum.accumulate(values[span])
    return result


def union(start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """The same time as sorted, disjoint intervals."""
    if not len(start):
        return start, end
    order = np.argsort(start, kind="stable")
    start, latest_end = start[order], np.maximum.accumulate(end[order])
    # A merged interval opens at each start that comes after all earlier ends.
    first = np.flatnonzero(np.append(True, start[1:] > latest_end[:-1]))
    last = np.append(first[1:], len(start)) - 1
    return start[first], latest_end[last]


def covering(start: Ints, end: Ints, times: Ints) -> Ints:
    """For each time, the sorted, disjoint interval [start, end) that holds it, or -1."""
    index = np.searchsorted(start, times, "right") - 1
    return np.where(take(end, index, NEVER) > times, index, -1)


def time_within(start: Ints, end: Ints, low: Ints, high: Ints) -> Ints:
    """How much of these sorted, disjoint intervals lies between each low and its high."""
    totals = np.append(0, np.cumsum(end - start))

    def time_before(times: Ints) -> Ints:
        begun = np.searchsorted(start, times, "right")
        still_to_run = np.maximum(take(end, begun - 1, NEVER) - times, 0)
        return totals[begun] - still_to_run

    return time_before(high) - time_before(low)


def parents(end: Ints) -> Ints:
    """For intervals sorted by start, longest first: the latest earlier one that ends no sooner, or -1."""
    reach = np.append(end, -NEVER)  # at index -1, a root that never ends
    # Each starts from the interval before it. While that ends too soon, it moves on to that one's parent.
    parent = np.arange(-1, len(end) - 1)
    climbing = np.flatnonzero(reach[parent] < end)
    while len(climbing):
        parent[climbing] = parent[parent[climbing]]
        climbing = climbing[reach[parent[climbing]] < end[climbing]]
    return parent


def innermost(start: Ints, end: Ints, times: Ints) -> Ints:
    """For intervals sorted by start, longest first: the latest to have begun that is open at each time, or -1.

    The intervals need not nest.
    """
    parent, reach = parents(end), np.append(end, -NEVER)
    found = np.searchsorted(start, times, "right")
    found -= 1
    for block in blocks(len(times)):
        # From the latest to have begun, climb to the first that has not ended. `index` is a view into `found`.
        index, block_times = found[block], times[block]
        climbing = np.flatnonzero(reach[index] <= block_times)
        while len(climbing):
            index[climbing] = parent[index[climbing]]
            climbing = climbing[reach[index[climbing]] <= block_times[climbing]]
    return found


def median(values: NDArray[Any], default: float = 0.0) -> float:
    """As `np.median`, without its fixed cost of 40 us a call, and defined for no values."""
    if not len(values):
        return default
    ordered = np.sort(values)
    return (float(ordered[(len(values) - 1) // 2]) + float(ordered[len(values) // 2])) / 2


def quantile(values: NDArray[Any], share: float, default: float = 0.0) -> float:
    """The value that `share` of the others lie below, never interpolated."""
    return float(np.sort(values)[int(share * (len(values) - 1))]) if len(values) else default


def median_along(matrix: Floats, axis: int, *, lower: bool = False) -> Floats:
    """Medians that pass over NaN, and are NaN where there is nothing else. `lower` picks the lower middle value."""
    ordered = np.sort(matrix, axis)  # NaN sorts last
    count = np.expand_dims((~np.isnan(matrix)).sum(axis), axis)
    low = np.take_along_axis(ordered, np.maximum(count - 1, 0) // 2, axis)
    high = low if lower else np.take_along_axis(ordered, count // 2, axis)
    middle: Floats = np.squeeze((low + high) / 2, axis)
    return middle
