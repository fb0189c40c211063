"""Work on arrays of tens of millions of items: a block at a time, and on several cores.

NumPy releases the interpreter's lock while it copies or computes, so threads do run side by side here.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")

BLOCK = 1 << 16  # items in each of `blocks`
_WORTH_A_THREAD = 1 << 19  # items, which take a few times as long as it takes to start one
_MOST_THREADS = 4  # since each needs the lock between its calls of NumPy


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def blocks(length: int) -> Iterator[slice]:
    """Slices that cover a long array, so that what is computed from it on the way stays small."""
    return (slice(first, first + BLOCK) for first in range(0, max(length, 1), BLOCK))


def fill_blocks(length: int, fill: Callable[[slice], None]) -> None:
    """Calls `fill` for each of `blocks`. It must write only to its own block."""
    if length <= BLOCK:
        fill(slice(0, length))
    else:
        side_by_side(fill, list(blocks(length)), size=length)


def side_by_side(work: Callable[[_Item], None], items: Sequence[_Item], *, size: int) -> None:
    """Does the work on each item, in no set order. `size` is the length of all the arrays that this fills.

    No thread outlives the call, so the process may fork afterwards.
    """

    def work_on(share: Sequence[_Item]) -> None:
        for item in share:
            work(item)

    threads = min(size // _WORTH_A_THREAD, _MOST_THREADS, usable_cores())
    if threads <= 1:
        work_on(items)
        return
    from concurrent.futures import ThreadPoolExecutor

    length = -(-len(items) // threads)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work_on, (items[first : first + length] for first in range(0, len(items), length))))
