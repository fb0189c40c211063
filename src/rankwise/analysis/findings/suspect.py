"""A possible finding, before the replay has said what it is worth."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.replay import Change
from rankwise.analysis.results import Cause, Confidence, Difference, Evidence, FindingKind, Load
from rankwise.core.arrays import Floats, Ints

# Below this share of the step, a gain is not worth reporting.
LEAST_SHARE = 0.02


class Caveat(NamedTuple):
    """A reason for doubt, and the highest confidence that it leaves."""

    at_most: Confidence
    text: str


class Fix(NamedTuple):
    """One of rankwise's own remedies."""

    code: str  # the line to add to the job
    extra: str  # the package's extra that it needs
    upper_bound: bool = False  # the suspect's gain is the most that it could win, not a prediction
    cost_ns: float = 0  # what it adds to a step, beyond the suspect's change


class Savings(NamedTuple):
    """Nanoseconds taken off some of the job's pieces. Where work moves, the pieces that take it on are negative."""

    pieces: Ints
    amount: Floats


NO_SAVINGS = Savings(np.zeros(0, np.int32), np.zeros(0))


@dataclass(frozen=True, eq=False)
class Suspect:
    """All that the judge knows of a detector's claim. It treats every kind alike, by these fields."""

    kind: FindingKind
    ranks: list[int]
    cause: Cause | None
    claim: str  # the summary, without the gain
    advice: str
    evidence: tuple[Evidence, ...]
    change: Change  # what fixing it does to the replay
    blames: bool  # it holds its ranks to blame. Otherwise it is a cost of all ranks alike, and its gain is a bound

    explains: Savings = NO_SAVINGS  # the time that later detectors are not to explain again
    differences: tuple[Difference, ...] = ()
    loads: tuple[Load, ...] = ()
    caveats: tuple[Caveat, ...] = ()
    fix: Fix | None = None
    steps: tuple[int, ...] = ()  # the numbers of the steps that it strikes, if not all

    # How its gain is measured.
    sporadic: bool = False  # how often it strikes is part of its worth, so every step counts
    least_share: float = LEAST_SHARE
    baseline: Change | None = None  # what it is measured from, if not the study's
    at_best: Change | None = None  # another reading of the evidence, which gains more
    net_of: Change | None = None  # it counts only for what it still gains once this is done
    worth_if: Change | None = None  # it is reported only if it would still matter once this is done
    attainable: float = 1.0  # the share of its gain that a fix can be expected to win, which decides what leads
    counts_if_hidden: bool = True  # it is a finding even if it would matter only once others are fixed
    hides_others: bool = True  # a fault that would matter once this is fixed is a finding too
    if_hidden: str | None = None  # a note for when it turns out to cost little
