"""Sets the profiled windows against the rest of the run, as its collective records show it.

A window of eight steps can miss where the time goes: a save in every hundredth step, a rollout before every sixteenth,
or a slowdown that began later. Its traces then say nothing about most of the loss, and must not clear the job.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankwise.analysis.job.collectives import KINDS
from rankwise.analysis.long_run.arrivals import Arrivals
from rankwise.analysis.long_run.findings import ADVICE, CAVEAT, late_ranks
from rankwise.analysis.long_run.summary import StepEnds
from rankwise.analysis.results import ALL_CLEAR, AnalysisData, Confidence, Evidence, Finding, FindingKind, RestOfRun
from rankwise.analysis.study import Study
from rankwise.core.arrays import Ints, Mask, sum_by
from rankwise.core.text import capitalised, count, duration, numbered, percent

_WARM_UP_STEPS = 5  # they compile and fill caches
_FEWEST_OTHER_STEPS = 10
# A step is unlike any in the windows if it takes this many times their longest.
_FAR_LONGER = 2.0
# The windows missed where the time goes if such steps add this share of the run, or if all the others add the second.
_LEAST_SHARE_OF_LONG_STEPS, _LEAST_SHARE_OF_ALL_STEPS = 0.1, 0.2
# The profiler can double a step of tiny operators. A window that is slower still caught something like warm-up.
_FAR_SLOWER_WINDOW = 4.0
# A rank is named if it is late by this share of the long steps, in most of them.
_LEAST_LATE_SHARE = 0.3
_MOST_STEPS_LISTED = 100

_REQUEST = "While a job runs, rankwise request records a window at any time."


class Coverage(NamedTuple):
    figures: RestOfRun
    long_steps: Ints  # their numbers
    long_share: float  # of the run's time
    sentence: str | None  # set where the windows are unlike the rest
    windows_end_ns: int


def compare_with_run(study: Study, run: StepEnds, rank: int) -> Coverage | None:
    """`run` is from that rank's records. None if they are of another run, or have few steps outside the windows."""
    recordings = [recording for window in study.recordings for recording in window if recording.rank == rank]
    if not recordings or not study.job.steps.marked or len(run.number) < _FEWEST_OTHER_STEPS:
        return None
    spans = [(trace.epoch_ns, trace.epoch_ns + trace.summary.length_ns) for trace in recordings]
    if not any(run.began_ns <= start_ns <= run.end_ns[-1] for start_ns, _ in spans):
        return None
    length, outside = np.diff(run.end_ns, prepend=run.end_ns[0]), _outside(run, spans)
    if outside.sum() < _FEWEST_OTHER_STEPS or not (run_ns := length[outside].sum()):
        return None

    in_windows = study.job.steps.length
    window_ns, others_ns = float(in_windows.mean()), float(length[outside].mean())
    is_long = outside & (length > _FAR_LONGER * in_windows.max())
    added_by_long, added_by_all = (length[is_long] - window_ns).sum() / run_ns, 1 - window_ns / others_ns
    windows = f"The recorded {'window' if len(study.recordings) == 1 else 'windows'}"
    others, usual = count(int(outside.sum()), "other step"), duration(window_ns / 1000)
    sentence = None
    if added_by_long >= _LEAST_SHARE_OF_LONG_STEPS or (is_long.any() and added_by_all >= _LEAST_SHARE_OF_ALL_STEPS):
        sentence = (
            f"{windows} missed where the time goes: {int(is_long.sum()):,} of the run's {others} took "
            f"{duration(length[is_long].mean() / 1000)}, against {usual} for a recorded step. The first was step "
            f"{run.number[is_long][0]:,}, and such steps add {percent(added_by_long)} of the run."
        )
    elif added_by_all >= _LEAST_SHARE_OF_ALL_STEPS:
        sentence = (
            f"{windows} missed where the time goes: the run's {others} took {duration(others_ns / 1000)} on average, "
            f"against {usual} for a recorded step."
        )
    elif in_windows.min() > _FAR_SLOWER_WINDOW * others_ns:
        sentence = (
            f"{windows} caught only slow steps: the run's {others} took {duration(others_ns / 1000)} on average, "
            f"against {usual} for a recorded step."
        )
    figures = RestOfRun(
        steps=int(outside.sum()),
        step_us=round(others_ns) / 1000,
        missed_share=round(float(max(added_by_long, added_by_all, 0)), 6),
        like_windows=sentence is None,
    )
    long_steps = run.number[is_long] if sentence else run.number[:0]
    return Coverage(figures, long_steps, float(length[is_long].sum() / run_ns), sentence, max(end for _, end in spans))


def _outside(run: StepEnds, spans: list[tuple[int, int]]) -> Mask:
    """The steps whose length is known, and that neither the profiler nor the job's start or end has touched."""
    outside = np.append(False, np.diff(run.number) == 1)
    outside[:_WARM_UP_STEPS] = outside[-1] = False
    for start_ns, end_ns in spans:
        first, last = np.searchsorted(run.end_ns, (start_ns, end_ns))
        # The profiler is prepared in the step before a window, and its trace is exported in the step after.
        outside[max(first - 2, 0) : last + 2] = False
    return outside


def findings_outside(coverage: Coverage, groups: list[Arrivals], hosts: dict[int, str]) -> list[Finding]:
    """The late ranks that the traces could not show."""
    later_s = (coverage.windows_end_ns - min((int(group.calls.start[0, 0]) for group in groups), default=0)) / 1e9
    stretches = [
        finding
        for finding in late_ranks(groups, has_steps=True, hosts=hosts)
        if coverage.sentence or (finding.began and not finding.began.from_start and finding.began.after_s > later_s)
    ]
    candidates = filter(None, (_late_in_long_steps(coverage, group) for group in groups))
    return stretches or sorted(candidates, key=lambda finding: -finding.overall_share)[:1]


def _late_in_long_steps(coverage: Coverage, group: Arrivals) -> Finding | None:
    columns = np.flatnonzero(np.isin(group.calls.step[0], coverage.long_steps))
    if group.mixed or not group.aligned or len(np.unique(group.calls.step[0, columns])) < 2:
        return None
    steps, position = np.unique(group.calls.step[0, columns], return_inverse=True)
    late_ns = np.stack([sum_by(position, row, len(steps)) for row in group.own_lateness[:, columns]])
    # The late rank's time since its collective before holds the whole pause, and its peers' time does not.
    length_ns = sum_by(position, group.calls.interval[:, columns].max(0), len(steps))
    rows = np.flatnonzero((late_ns > _LEAST_LATE_SHARE * length_ns).mean(1) > 0.5)
    if not len(rows):
        return None
    ranks, worst_ns = tuple(group.ranks[row] for row in rows), late_ns[rows].max(0)
    share = min(float(worst_ns.sum() / length_ns.sum()), 1) * coverage.long_share
    row = rows[late_ns[rows].sum(1).argmax()]
    at = columns[group.own_lateness[row, columns].argmax()]
    calls = group.calls
    evidence = Evidence(
        rank=group.ranks[row],
        step=int(calls.step[row, at]),
        event=f"{KINDS[calls.kind[row, at]]} {calls.seq[row, at]} of group {group.key.name}",
        time_us=int(calls.start[row, at]) / 1000,
        duration_us=int(calls.end[row, at] - calls.start[row, at]) / 1000,
        note=f"{duration(group.arrival[row, at] / 1000)} after the first member",
    )
    holds, arrives = ("holds", "it arrives") if len(ranks) == 1 else ("hold", "they arrive")
    return Finding(
        kind=FindingKind.STRAGGLER,
        ranks=ranks,
        cause=None,
        gain_us=round(share * coverage.figures.step_us, 3),
        confidence=Confidence.MEDIUM,
        summary=(
            f"{capitalised(numbered('rank', ranks))} {holds} the job back in {len(coverage.long_steps):,} steps that "
            f"were not recorded: {arrives} {duration(worst_ns.mean() / 1000)} late in them "
            f"({percent(share)} of the run)."
        ),
        advice=ADVICE,
        gain_share=round(share, 6),
        overall_share=round(share, 6),
        upper_bound=False,
        gain_after_others_us=None,
        evidence=(evidence,),
        differences=(),
        caveats=(CAVEAT,),
        steps=tuple(coverage.long_steps[:_MOST_STEPS_LISTED].tolist()),
    )


def with_rest_of_run(result: AnalysisData, coverage: Coverage, outside: list[Finding]) -> AnalysisData:
    """The analysis of the traces, with a verdict that holds for the whole run."""
    result = replace(result, rest_of_run=coverage.figures)
    blaming = [finding for finding in result.findings if not finding.upper_bound]
    # A finding of the traces is a share of the steps that they saw, and those are only a part of the run.
    seen_share = max((finding.overall_share for finding in blaming), default=0) * (1 - coverage.figures.missed_share)
    first = [finding for finding in outside if finding.overall_share > seen_share]
    if not (coverage.sentence or first):
        return result
    warnings = result.warnings
    if coverage.sentence:
        advice = "Record more steps, or make a whole iteration one step with --step-function."
        warnings = (coverage.sentence, f"{advice} {_REQUEST}", *warnings)
    if first:
        sentences = [first[0].summary, coverage.sentence]
    elif blaming:
        sentences = [result.verdict, coverage.sentence]
    else:
        sentences = [coverage.sentence, result.verdict.replace(ALL_CLEAR, "No rank stands out in the recorded steps.")]
    return replace(
        result,
        verdict=" ".join(filter(None, sentences)),
        conclusive=False,
        findings=(*first, *result.findings, *(finding for finding in outside if finding not in first)),
        warnings=warnings,
    )
