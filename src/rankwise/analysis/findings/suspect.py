"""A possible finding, before the replay has said what it is worth."""

from dataclasses import dataclass
from typing import NamedTuple

from rankwise.analysis.job.replay import Change
from rankwise.analysis.results import Cause, Confidence, Difference, Evidence, FindingKind

# Below this share of the step, a gain is not worth reporting.
LEAST_SHARE = 0.02


class Caveat(NamedTuple):
    at_most: Confidence
    text: str


class Fix(NamedTuple):
    code: str
    extra: str
    upper_bound: bool = False
    cost_ns: float = 0  # what it adds to a step, beyond the suspect's change


@dataclass(frozen=True)
class Suspect:
    kind: FindingKind
    rows: list[int]
    cause: Cause | None
    change: Change
    claim: str  # the summary, without the gain
    advice: str
    evidence: tuple[Evidence, ...]
    differences: tuple[Difference, ...] = ()
    caveats: tuple[Caveat, ...] = ()
    sporadic: bool = False  # it strikes some steps only, so a window's first step counts too
    burden: float = 1  # how many times the usual gain it must show
    wait_deficit_ns: float | None = None  # how much less than its peers it waits, per step
    given: Change | None = None  # it counts only for what it still gains once this is done
    worth_if: Change | None = None  # it is reported only if it would still matter once this is done
    fix: Fix | None = None
