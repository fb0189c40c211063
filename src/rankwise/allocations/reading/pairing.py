"""Pairs each allocation with its free, which is the next event at its address."""

from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Ints, Mask


class Pairs(NamedTuple):
    """Events are given by their index among those that were paired."""

    births: Ints  # the allocations, in order
    ends: Ints  # by allocation: the event that ended it, or -1
    is_lost: Mask  # by allocation: it was never freed, and yet its address was allocated again
    early_frees: Ints  # the frees of blocks that were allocated before the first event


def pair(is_allocation: Mask, address: Ints) -> Pairs:
    order = np.argsort(address, kind="stable")
    by_address = address[order]
    is_followed = by_address[1:] == by_address[:-1]
    following = np.full(len(address), -1)
    following[order[:-1][is_followed]] = order[1:][is_followed]
    is_first = np.ones(len(address), bool)
    is_first[order[1:][is_followed]] = False

    births = np.flatnonzero(is_allocation)
    ends = following[births]
    return Pairs(births, ends, (ends >= 0) & is_allocation[ends], np.flatnonzero(is_first & ~is_allocation))
