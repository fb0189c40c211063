"""Array operations on runs of equal values, and on the marked items among them."""

import numpy as np

from rankwise.core.arrays import Ints, Mask, changes


def last_of_each_run(values: Ints) -> Mask:
    """True at the last item of each run of equal values."""
    return changes(values[::-1])[::-1]


def previous_marked(marked: Mask) -> Ints:
    """For each item, the position of the nearest marked one at or before it, or -1."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))


def next_marked(marked: Mask) -> Ints:
    """For each item, the position of the nearest marked one at or after it, or the length."""
    return np.minimum.accumulate(np.where(marked, np.arange(len(marked)), len(marked))[::-1])[::-1]


def sorted_by(positions: Ints, key: Ints) -> Ints:
    """The positions in the order of their keys. Those with equal keys keep their order."""
    return positions[np.argsort(key[positions], kind="stable")]
