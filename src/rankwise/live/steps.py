"""One step of a whole job, whichever records it came from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.core.arrays import Floats, Ints, Mask, median_along
from rankwise.records.step_log import Phase

# Columns beyond the phases that a rank records. Collective records know only the first two.
OUTSIDE_COLLECTIVES, IN_COLLECTIVES = len(Phase), len(Phase) + 1
END_LAG = len(Phase) + 2  # no part of the step: how long after the other ranks' steps this rank's ended
COLUMNS = END_LAG + 1

_OWN_CODE = (Phase.BEFORE_FORWARD, Phase.BEFORE_BACKWARD, Phase.BEFORE_OPTIMIZER, OUTSIDE_COLLECTIVES)
# By column, the name that users see.
PHASE_NAMES = (
    *("other" if phase in _OWN_CODE else phase.name.lower() for phase in Phase),
    "other",
    "collectives",
)
# What a rank does before its forward pass, and then before its backward pass. Ranks usually wait in those two.
_BEFORE_FORWARD = [
    *(Phase.BEFORE_FORWARD, Phase.LOADER, Phase.GC, Phase.COMPILE, Phase.SAVE, Phase.EVALUATION),
    OUTSIDE_COLLECTIVES,
]
_BEFORE_BACKWARD = [*_BEFORE_FORWARD, Phase.FORWARD, Phase.BEFORE_BACKWARD]

Seconds = NDArray[np.float32]


class Step(NamedTuple):
    number: int
    end_s: float  # since the epoch
    length_s: float  # on the median rank
    phases: Seconds  # by rank and column. NaN for a rank with no record of it

    @property
    def start_s(self) -> float:
        return self.end_s - self.length_s


@dataclass(frozen=True)
class Steps:
    """A run of steps. Each array's first axis is the step, and its second, if it has one, the rank."""

    unit: int  # what counts as a step. When it changes, the numbers start again
    number: Ints
    end_s: Floats
    phases: Seconds
    profiled: Mask
    traced: Mask
    no_grad: Mask  # every rank called a model with no gradients
    memory: Seconds | None = None  # bytes on the host and on the device

    def length_s(self) -> Floats:
        return median_along(self.phases[:, :, :END_LAG].sum(2, dtype=np.float64), 1)

    def lateness_s(self) -> Floats:
        """By step and rank: how long after the median rank it reached its forward or its backward pass."""
        reached = [
            self.phases[:, :, columns].sum(2, dtype=np.float64) for columns in (_BEFORE_FORWARD, _BEFORE_BACKWARD)
        ]
        behind = [times - median_along(times, 1, lower=True)[:, None] for times in reached]
        return np.maximum(np.nan_to_num(np.maximum(*behind)), 0)

    def __iter__(self) -> Iterator[Step]:
        return map(Step, self.number.tolist(), self.end_s.tolist(), self.length_s().tolist(), self.phases)


def lengths_of(steps: Iterable[Step]) -> Floats:
    return np.array([step.length_s for step in steps])


def typical_phases(steps: Sequence[Step], most: int = 32) -> Seconds:
    """By rank and column, the mean of the last steps without their longest quarter, which may hold stalls."""
    by_length = sorted(steps[-most:], key=lambda step: step.length_s)
    phases = np.stack([step.phases for step in by_length[: len(by_length) - len(by_length) // 4]])
    present = ~np.isnan(phases[:, :, :1])
    with np.errstate(invalid="ignore"):
        return (np.where(present, phases, 0).sum(0) / present.sum(0)).astype(np.float32)


def by_phase_name(seconds: Floats) -> dict[str, Floats]:
    """Sums the last axis, which is of columns, into the phases that users see."""
    totals: dict[str, Floats] = {}
    for column, name in enumerate(PHASE_NAMES):
        totals[name] = totals.get(name, 0) + seconds[..., column]
    return totals
