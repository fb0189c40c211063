"""Asks the replay what each suspect is worth, and keeps those that matter."""

from collections.abc import Iterator
from typing import NamedTuple

from rankwise.analysis.findings.ledger import Ledger
from rankwise.analysis.findings.suspect import Suspect
from rankwise.analysis.job.replay import NO_CHANGE, Change
from rankwise.core.statistics import spread

# A fault must stand above the scatter of the job's steps, but steps that vary widely do not hide a large one.
_MOST_SCATTER_SHARE = 0.04


class Worth(NamedTuple):
    suspect: Suspect
    gain_ns: float
    after_others_ns: float | None = None  # where other faults hide part of it


def upheld(ledger: Ledger) -> list[Worth]:
    return [*_faults(ledger), *_shared_costs(ledger)]


def gain_of(ledger: Ledger, suspect: Suspect, given: Change = NO_CHANGE, change: Change | None = None) -> float:
    baseline = ledger.study.baseline if suspect.baseline is None else suspect.baseline
    return ledger.study.replay.gain_ns(
        ledger.steps, change or suspect.change, baseline + given, sporadic=suspect.sporadic
    )


def combined_gain_ns(ledger: Ledger, worths: list[Worth]) -> float:
    """Of making all these fixes at once."""
    if not worths:
        return 0.0
    suspects = [worth.suspect for worth in worths]
    baseline = next((each.baseline for each in suspects if each.baseline is not None), ledger.study.baseline)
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
    mended = ledger.study.replay.step_lengths(ledger.study.baseline + ledger.blamed_so_far)[ledger.steps.steady]
    scatter_ns = min(
        spread(mended) / len(mended) ** 0.5 if len(mended) > 2 else 0, _MOST_SCATTER_SHARE * ledger.step_ns
    )
    for suspect in suspects:
        least_ns = max(suspect.least_share * ledger.step_ns, scatter_ns)
        rivals = sum((other.change for other in suspects if other is not suspect and other.hides_others), NO_CHANGE)
        gain_ns, after_ns = max(gain_of(ledger, suspect), 0), gain_of(ledger, suspect, rivals)
        if gain_ns >= least_ns or (after_ns >= least_ns and suspect.counts_if_hidden):
            yield Worth(suspect, gain_ns, after_ns if after_ns > gain_ns + ledger.least_ns / 2 else None)


def _shared_costs(ledger: Ledger) -> Iterator[Worth]:
    for suspect in ledger.suspects:
        least_ns = suspect.least_share * ledger.step_ns
        if suspect.blames or not ledger.study.replay.could_gain(ledger.steps, suspect.change, least_ns):
            continue
        gain_ns = gain_of(ledger, suspect)
        if gain_ns >= least_ns and suspect.net_of is not None:
            gain_ns = min(gain_ns, gain_of(ledger, suspect, suspect.net_of))
        if gain_ns >= least_ns and (suspect.worth_if is None or gain_of(ledger, suspect, suspect.worth_if) >= least_ns):
            yield Worth(suspect, gain_ns)
