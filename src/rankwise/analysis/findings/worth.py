"""Asks the replay what each suspect is worth, and keeps those that matter.

A fault is kept if its gain reaches its least share of the step and stands above the scatter of the job's steps. Two
faults can hide each other, so each is also replayed with the others fixed. A cost that all ranks share is kept if its
gain reaches its least share, under whatever conditions its suspect sets.
"""

from collections.abc import Iterator
from typing import NamedTuple

from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Suspect
from rankwise.analysis.job.replay import NO_CHANGE, Change
from rankwise.core.statistics import spread

# A fault must stand above the scatter of the job's steps, but steps that vary widely do not hide a large one.
_MOST_SCATTER_SHARE = 0.04
_LEAST_STEPS_FOR_SCATTER = 3


class Worth(NamedTuple):
    suspect: Suspect
    gain_ns: float
    after_others_ns: float | None = None  # where other faults hide part of it


def upheld(ledger: Ledger) -> list[Worth]:
    """The ledger's suspects that are worth reporting, faults first."""
    return [*_faults(ledger), *_shared_costs(ledger)]


def may_matter(ledger: Ledger, suspect: Suspect) -> bool:
    """Most shared costs are too small to report. Unless one explains time, nothing is lost by dropping it at once."""
    if suspect.blames or suspect.if_hidden or len(suspect.explains.pieces):
        return True
    return _could_gain(ledger, suspect)


def _could_gain(ledger: Ledger, suspect: Suspect) -> bool:
    return ledger.study.replay.could_gain(ledger.steps, suspect.change, suspect.least_share * ledger.step_ns)


def gain_of(ledger: Ledger, suspect: Suspect, given: Change = NO_CHANGE, change: Change | None = None) -> float:
    """The gain of the suspect's change, or of another in its place, once the `given` change is made."""
    baseline = ledger.study.baseline if suspect.baseline is None else suspect.baseline
    return ledger.study.replay.gain_ns(
        ledger.steps, change or suspect.change, baseline + given, sporadic=suspect.sporadic
    )


def combined_gain_ns(ledger: Ledger, worths: list[Worth]) -> float:
    """Of making all these fixes at once."""
    if not worths:
        return 0.0
    suspects = [worth.suspect for worth in worths]
    baselines = (suspect.baseline for suspect in suspects if suspect.baseline is not None)
    baseline = next(baselines, ledger.study.baseline)
    change = sum((suspect.change for suspect in suspects), NO_CHANGE)
    sporadic = any(suspect.sporadic for suspect in suspects)
    together_ns = ledger.study.replay.gain_ns(ledger.steps, change, baseline, sporadic=sporadic)
    # Work that one change levels out and another removes can leave the sum of the two below either.
    return max(together_ns, *(worth.gain_ns for worth in worths))


def _faults(ledger: Ledger) -> Iterator[Worth]:
    """One fault can hide another, so each is also weighed with the others fixed."""
    suspects = [suspect for suspect in ledger.suspects if suspect.blames]
    if not suspects:
        return
    scatter_ns = _scatter_ns(ledger)
    for suspect in suspects:
        least_ns = max(suspect.least_share * ledger.step_ns, scatter_ns)
        others = sum((other.change for other in suspects if other is not suspect and other.hides_others), NO_CHANGE)
        gain_ns = max(gain_of(ledger, suspect), 0)
        after_others_ns = gain_of(ledger, suspect, given=others)
        if gain_ns >= least_ns or (after_others_ns >= least_ns and suspect.counts_if_hidden):
            is_partly_hidden = after_others_ns > gain_ns + ledger.least_ns / 2
            yield Worth(suspect, gain_ns, after_others_ns if is_partly_hidden else None)


def _scatter_ns(ledger: Ledger) -> float:
    """The standard error of the step's length, once every fault is fixed."""
    lengths_ns = ledger.study.replay.step_lengths(ledger.study.baseline + ledger.blamed_so_far)[ledger.steps.steady]
    error_ns = spread(lengths_ns) / len(lengths_ns) ** 0.5 if len(lengths_ns) >= _LEAST_STEPS_FOR_SCATTER else 0
    return min(error_ns, _MOST_SCATTER_SHARE * ledger.step_ns)


def _shared_costs(ledger: Ledger) -> Iterator[Worth]:
    for suspect in ledger.suspects:
        least_ns = suspect.least_share * ledger.step_ns
        if suspect.blames or not _could_gain(ledger, suspect):
            continue
        gain_ns = gain_of(ledger, suspect)
        if gain_ns >= least_ns and suspect.net_of is not None:
            gain_ns = min(gain_ns, gain_of(ledger, suspect, suspect.net_of))
        if gain_ns >= least_ns and (suspect.worth_if is None or gain_of(ledger, suspect, suspect.worth_if) >= least_ns):
            yield Worth(suspect, gain_ns)
