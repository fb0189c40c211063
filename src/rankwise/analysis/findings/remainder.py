"""The time of the job's pieces, less what has been taken out of it."""

import numpy as np

from rankwise.analysis.findings.suspect import Savings
from rankwise.analysis.job.model import Job
from rankwise.core.arrays import Floats, Ints, add_by, positions_of
from rankwise.core.long_arrays import blocks, fill_blocks


class Remainder:
    """Most pieces keep all their time, so only the others are stored."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_changed = np.zeros(len(job.pieces.time), bool)
        self._changed: Ints = np.zeros(0, np.int32)
        self._changed_ns: Floats = np.zeros(0)

    def of(self, pieces: Ints) -> Floats:
        left_ns = np.empty(len(pieces))

        def fill(block: slice) -> None:
            chosen, chosen_ns = pieces[block], left_ns[block]
            chosen_ns[:] = self._job.pieces.time.take(chosen)
            if not len(self._changed):
                return
            is_changed = self._is_changed.take(chosen)
            chosen_ns[is_changed] = self._changed_ns[self._position(chosen[is_changed])]

        fill_blocks(len(pieces), fill)
        return left_ns

    def take_out(self, savings: Savings) -> None:
        """It writes to no array that it had, so a shallow copy is independent."""
        if not len(savings.pieces):
            return
        is_changed = self._is_changed.copy()
        is_changed[savings.pieces] = True
        changed = positions_of(is_changed)
        self._changed_ns = self.of(changed)
        self._is_changed, self._changed = is_changed, changed
        for block in blocks(len(savings.pieces)):
            add_by(self._changed_ns, self._position(savings.pieces[block]), -savings.amount[block])

    def _position(self, pieces: Ints) -> Ints:
        if not len(pieces):
            return pieces
        wanted = pieces.astype(self._changed.dtype)  # or NumPy widens all of the table
        # A block's pieces lie close together, and often are a stretch of the table as it is.
        first, last = np.searchsorted(self._changed, np.array([wanted.min(), wanted.max()])).tolist()
        near = self._changed[first : last + 1]
        return np.arange(first, last + 1) if np.array_equal(near, wanted) else first + np.searchsorted(near, wanted)
