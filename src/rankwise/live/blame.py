"""Says where extra time in a step went, and whose fault that is, from the ranks' phases alone.

Ranks that work in step all take as long. The late one spends the extra time on its own work, and the others spend it
waiting at the next collective. So a phase in which no rank waits, such as the loader, names its ranks outright.
Otherwise the late ranks are those whose extra time comes first in the step, or that end the step after the others.
"""

from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Floats
from rankwise.live.steps import END_LAG, IN_COLLECTIVES, OUTSIDE_COLLECTIVES, Seconds
from rankwise.records.step_log import Phase

NAMED = (Phase.LOADER, Phase.GC, Phase.COMPILE, Phase.SAVE, Phase.EVALUATION)
_IN_ORDER = (
    *(Phase.BEFORE_FORWARD, Phase.FORWARD, Phase.BEFORE_BACKWARD, Phase.BACKWARD),
    *(Phase.BEFORE_OPTIMIZER, Phase.OPTIMIZER, OUTSIDE_COLLECTIVES, IN_COLLECTIVES),
)
_MOST_OF_IT = 0.5
# Slower compute stretches the forward pass by half as much as the backward pass, and then shows first in the former.
_SHOWS_IN_A_PHASE = 0.2


class Blame(NamedTuple):
    ranks: tuple[int, ...]  # none if all are alike, or if the phases do not tell
    column: int  # the phase that grew most on them


def blame(excess: Seconds, lost_s: float, in_order: bool = True) -> Blame:
    """`excess` is by rank and column. In a pipeline a stage may wait at any point, which `in_order=False` says."""
    present = np.flatnonzero(~np.isnan(excess[:, 0]))
    if not len(present):
        return Blame((), Phase.BEFORE_FORWARD)
    grown = excess[present].astype(np.float64)
    rows, column = _in_named_phase(grown, lost_s) or _by_order(grown, lost_s, in_order)
    return Blame(tuple(present[rows].tolist()) if len(rows) < len(present) else (), int(column))


def _in_named_phase(grown: Floats, lost_s: float) -> tuple[list[int], int] | None:
    largest = grown[:, NAMED].max(0)
    if largest.max() < _MOST_OF_IT * lost_s:
        return None
    column = NAMED[largest.argmax()]
    return np.flatnonzero(grown[:, column] >= _MOST_OF_IT * largest.max()).tolist(), column


def _by_order(grown: Floats, lost_s: float, in_order: bool) -> tuple[list[int], int]:
    ordered, half = grown[:, _IN_ORDER], len(grown) // 2
    late = np.zeros(len(grown), bool)
    if in_order and half:
        late = grown[:, END_LAG] - np.sort(grown[:, END_LAG])[half - 1] >= _MOST_OF_IT * lost_s
        if not late.any():
            so_far = ordered.cumsum(1)
            # At the first point where some ranks are well behind, the rest must not have lost their time yet.
            usual = np.sort(so_far, 0)[(len(grown) - 1) // 2]
            behind = (so_far - usual >= _SHOWS_IN_A_PHASE * lost_s) & (usual <= _MOST_OF_IT * (so_far - usual))
            if behind.any():
                late = behind[:, behind.any(0).argmax()]
    rows = np.flatnonzero(late).tolist()
    return rows, _IN_ORDER[(ordered[late] if rows else ordered).mean(0).argmax()]
