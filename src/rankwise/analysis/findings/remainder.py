"""The time of the job's pieces, less what has been taken out of it."""

import numpy as np

from rankwise.analysis.findings.suspect import Savings
from rankwise.analysis.job.model import Job
from rankwise.core.arrays import Floats, Ints, add_by, blocks, positions_of


class Remainder:
    """Most pieces keep all their time, so only the others are stored."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_changed = np.zeros(len(job.pieces.time), bool)
        self._changed: Ints = np.zeros(0, np.int32)
        self._changed_ns: Floats = np.zeros(0)

    def of(self, pieces: Ints) -> Floats:
        left_ns = np.empty(len(pieces))
        for block in blocks(len(pieces)):
            chosen, chosen_ns = pieces[block], left_ns[block]
            chosen_ns[:] = self._job.pieces.time.take(chosen)
            is_changed = self._is_changed.take(chosen)
            chosen_ns[is_changed] = self._changed_ns[self._position(chosen[is_changed])]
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
        return np.searchsorted(self._changed, pieces.astype(self._changed.dtype))  # or NumPy widens all of the table
