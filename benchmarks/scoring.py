"""Marks analyses against known answers."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

import rankwise
from tests.simulator.cases import FOUR_KINDS, Case, is_right


@dataclass(frozen=True)
class Outcome:
    name: str
    case: Case
    right: bool
    said: str
    gain_error: float | None  # as a share of the step; a missed fault counts as a predicted gain of 0
    replay_error: float


def outcome_of(name: str, case: Case, traces: Path) -> Outcome:
    result = rankwise.analyze(traces, workers=1, cache=False)
    first = next((asdict(each) for each in result.findings[:1] if each.kind in FOUR_KINDS), None)
    said = f"{first['kind']} {first['ranks']} {first['cause']} {first['gain_share']:.1%}" if first else result.verdict
    if case.kind is None:
        return Outcome(name, case, first is None, said, None, result.replay_error)
    error = abs((first["gain_us"] if first else 0) - case.gain_us) / case.step_us
    return Outcome(name, case, is_right(case, first), said, error, result.replay_error)


def report(outcomes: list[Outcome]) -> None:
    faulty = [each for each in outcomes if each.case.kind]
    print("| Jobs | Right first finding | Gain error, median | Gain error, p90 |\n|---|---|---|---|")
    for field in (None, "kind", "layout"):
        for value in sorted({getattr(each.case, field) if field else "All" for each in faulty}):
            own = [each for each in faulty if not field or getattr(each.case, field) == value]
            median, p90 = np.quantile([each.gain_error for each in own], [0.5, 0.9])
            right = sum(each.right for each in own)
            print(f"| {value} | {right} of {len(own)} ({right / len(own):.1%}) | {median:.2%} | {p90:.2%} |")
    healthy = [each for each in outcomes if not each.case.kind]
    print(f"\nHealthy jobs given one of the four kinds: {sum(not each.right for each in healthy)} of {len(healthy)}")
    errors = [each.replay_error for each in outcomes]
    print(f"Replay error: median {np.median(errors):.3%}, largest {max(errors):.3%}")
    for each in outcomes:
        case = each.case
        if not each.right or (each.gain_error or 0) > 0.03:
            planted = (
                f"{case.kind} {case.ranks} {case.cause} {case.gain_us / case.step_us:.1%}" if case.kind else "none"
            )
            print(f"{'Gain off' if each.right else 'Wrong'}: {each.name}, {case.layout}: {planted}; said {each.said}")
