"""Sets the profiled windows against the rest of the run, as its collective records show it.

A window of eight steps can miss where the time goes: a save in every hundredth step, a rollout before every sixteenth,
or a slowdown that began later. Its traces then say nothing about most of the loss, and must not clear the job.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankwise.analysis.results import ALL_CLEAR, AnalysisData, Finding, RestOfRun
from rankwise.analysis.study import Study
from rankwise.core.arrays import Mask
from rankwise.core.text import capitalised, count, duration, numbered, percent
from rankwise.live.collectives.summary import StepTimes

_WARM_UP_STEPS = 5  # they compile and fill caches
_FEWEST_OTHER_STEPS = 10
# A step is unlike any in the windows if it takes this many times their longest.
_FAR_LONGER = 2.0
# The windows missed where the time goes if such steps add this share of the run, or if all the others add the second.
_LEAST_SHARE_OF_LONG_STEPS, _LEAST_SHARE_OF_ALL_STEPS = 0.1, 0.2
# The profiler can double a step of tiny operators. A window that is slower still caught something like warm-up.
_FAR_SLOWER_WINDOW = 4.0
_LEAST_SHARE_OF_A_RANK = 0.03  # of the run, for a late rank that the windows missed

_REQUEST = "While a job runs, rankwise request records a window at any time."


class Coverage(NamedTuple):
    figures: RestOfRun
    sentence: str | None  # set where the windows are unlike the rest
    last_step: int  # that is in a window


def compare_with_run(study: Study, run: StepTimes, rank: int) -> Coverage | None:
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
    return Coverage(figures, sentence, last_step=int(study.job.steps.number.max()))


def _outside(run: StepTimes, spans: list[tuple[int, int]]) -> Mask:
    """The steps whose length is known, and that neither the profiler nor the job's start or end has touched."""
    outside = np.append(False, np.diff(run.number) == 1)
    outside[:_WARM_UP_STEPS] = outside[-1] = False
    for start_ns, end_ns in spans:
        first, last = np.searchsorted(run.end_ns, (start_ns, end_ns))
        # The profiler is prepared in the step before a window, and its trace is exported in the step after.
        outside[max(first - 2, 0) : last + 2] = False
    return outside


def with_rest_of_run(
    result: AnalysisData, coverage: Coverage, of_run: list[Finding], doubt: str | None = None
) -> AnalysisData:
    """The analysis of the traces, with a verdict that holds for the whole run.

    `of_run` are the long view's findings, and `doubt` is why it would give no all-clear even without them.
    """
    blaming = [finding for finding in result.findings if not finding.upper_bound]
    unseen = [finding for finding in of_run if _is_unseen(finding, blaming, coverage)]
    late = [finding for finding in unseen if not finding.upper_bound]
    sentences = [coverage.sentence, _has_passed(blaming, of_run, coverage)]
    if not coverage.sentence:
        sentences += [finding.summary for finding in unseen if finding.upper_bound][:1]
    if not (unseen or blaming):
        sentences.append(doubt)
    if not (late or any(sentences)):
        return replace(result, rest_of_run=coverage.figures)

    # A finding of the traces is a share of the steps that they saw, and those are only a part of the run.
    seen_share = max((finding.overall_share for finding in blaming), default=0) * (1 - coverage.figures.missed_share)
    first = [finding for finding in late if finding.overall_share > seen_share or sentences[1]]
    if first:
        sentences = [first[0].summary, coverage.sentence]
    elif blaming:
        sentences = [result.verdict, *sentences, *(finding.summary for finding in late[:1])]
    else:
        sentences.append(result.verdict.replace(ALL_CLEAR, "No rank stands out in the recorded steps."))
    advice = f"Record more steps, or make a whole iteration one step with --step-function. {_REQUEST}"
    notes = (coverage.sentence, coverage.sentence and advice, _has_passed(blaming, of_run, coverage))
    return replace(
        result,
        verdict=" ".join(filter(None, sentences)),
        conclusive=False,
        findings=(*first, *result.findings, *(finding for finding in unseen if finding not in first)),
        warnings=(*filter(None, notes), *result.warnings),
        rest_of_run=replace(coverage.figures, like_windows=False),
    )


def _is_unseen(finding: Finding, blaming: list[Finding], coverage: Coverage) -> bool:
    """Whether the traces could not have shown it, or show only a small part of it."""
    if finding.overall_share < (_LEAST_SHARE_OF_LONG_STEPS if finding.upper_bound else _LEAST_SHARE_OF_A_RANK):
        return False
    began = finding.began
    is_steady = began is not None and not finding.steps
    if began and is_steady and (began.step or 0) <= coverage.last_step and not coverage.sentence:
        return False
    seen_share = sum(seen.overall_share for seen in blaming if set(seen.ranks) & set(finding.ranks))
    return seen_share < finding.overall_share / 2


def _has_passed(blaming: list[Finding], of_run: list[Finding], coverage: Coverage) -> str | None:
    """Set if the late rank of the traces recovered while most of the run was still to come."""
    for finding in of_run if blaming else ():
        until = finding.began and finding.began.until_step
        if until and finding.ranks == blaming[0].ranks and finding.overall_share < finding.gain_share / 2:
            return (
                f"{capitalised(numbered('rank', finding.ranks))} recovered after step {until:,}, so this costs only "
                f"{percent(finding.overall_share)} of the whole run, whose other steps took "
                f"{duration(coverage.figures.step_us)}."
            )
    return None
