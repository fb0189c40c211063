"""Marks analyses against known answers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import rankwise
from tests.simulator.cases import Case, blaming, innocents, is_right

COSTLY = 0.05  # of the step: a fault this large must never get an all-clear


@dataclass(frozen=True)
class Outcome:
    name: str
    case: Case
    right: bool
    all_clear: bool
    innocents: set[int]
    said: str
    gain_error: float | None  # as a share of the step; a missed fault counts as a predicted gain of 0
    replay_error: float


def outcome_of(name: str, case: Case, traces: Path) -> Outcome:
    result = rankwise.analyze(traces, workers=1, cache=False)
    found = [each for each in blaming(result) if case.step_kind in (None, each.step_kind)]
    said = "; ".join(f"{each.kind} {each.ranks} {each.cause} {each.gain_share:.1%}" for each in blaming(result)[:3])
    gain_us = (result.combined_gain_us if len(case.answers) > 1 else found[0].gain_us) if found else 0
    return Outcome(
        name=name,
        case=case,
        right=is_right(case, result),
        all_clear=result.conclusive and not blaming(result),
        innocents=innocents(case, result),
        said=said or result.verdict[-120:],
        gain_error=abs(gain_us - case.gain_us) / case.step_us if case.answers else None,
        replay_error=result.replay_error,
    )


def report(outcomes: list[Outcome]) -> None:
    faulty = [each for each in outcomes if each.case.answers]
    healthy = [each for each in outcomes if not each.case.answers]
    print("| Jobs | Right | Gain error, median | Gain error, p90 |\n|---|---|---|---|")
    for field in (None, "family", "layout"):
        for value in sorted({getattr(each.case, field) if field else "All" for each in faulty}):
            own = [each for each in faulty if not field or getattr(each.case, field) == value]
            median, p90 = np.quantile([each.gain_error for each in own], [0.5, 0.9])
            right = sum(each.right for each in own)
            print(f"| {value} | {right} of {len(own)} ({right / len(own):.1%}) | {median:.2%} | {p90:.2%} |")
    costly = [each for each in faulty if each.case.gain_us >= COSTLY * each.case.step_us]
    cleared = sum(each.all_clear for each in costly)
    print(f"\nAll-clears where a fault costs {COSTLY:.0%} or more: {cleared} of {len(costly)}")
    print(f"Faulty jobs with an innocent rank blamed: {sum(bool(each.innocents) for each in faulty)} of {len(faulty)}")
    print(f"Healthy jobs blamed: {sum(not each.right for each in healthy)} of {len(healthy)}")
    print(f"Healthy jobs given an all-clear: {sum(each.all_clear for each in healthy)} of {len(healthy)}")
    errors = [each.replay_error for each in outcomes]
    print(f"Replay error: median {np.median(errors):.3%}, largest {max(errors):.3%}")
    for each in outcomes:
        case = each.case
        fault = "Wrong" if not each.right else "Innocent" if each.innocents else "Gain off"
        if not each.right or each.innocents or (each.gain_error or 0) > 0.03:
            planted = "; ".join(" ".join(map(str, answer)) for answer in case.answers)
            planted = f"{planted} {case.gain_us / case.step_us:.1%}" if planted else "none"
            print(f"{fault}: {each.name}, {case.family}, {case.layout}: {planted}; said {each.said}")
