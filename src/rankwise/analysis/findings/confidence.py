"""How far the traces can be trusted, and why not further."""

from collections.abc import Iterable

import numpy as np

from rankwise.analysis.findings.suspect import Caveat
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.results import Confidence
from rankwise.analysis.study import Study
from rankwise.core.collectives import Kind
from rankwise.core.text import count, percent
from rankwise.traces.vocabulary import is_send_recv


def confidence_of(caveats: Iterable[Caveat]) -> Confidence:
    return max((caveat.at_most for caveat in caveats), key=list(Confidence).index, default=Confidence.HIGH)


def why_not_comparable(study: Study) -> str | None:
    """Why ranks cannot be set against each other, and how to record so that they can."""
    job, collectives = study.job, study.job.collectives
    if len(job.ranks) == 1:
        if job.world_size == 1 and not len(collectives.kind):
            return "this is one process's trace"
        return f"only rank {job.ranks[0]} has a trace fit to compare. Record every rank over the same steps"
    if not len(collectives.kind):
        return "the traces hold no collectives. Record with both CPU and device activity, over steps that communicate"
    if any(summary.adrift for summary in study.summaries):
        return "the device lags behind the steps, and no launches tie the two. Record both CPU and device activity"
    guessed = np.array([group.name is None and group.members != range(job.world_size) for group in job.groups])
    nameless = any(
        spec.kind is Kind.UNKNOWN and is_send_recv(spec.kernel) for each in study.windows for spec in each.specs
    )
    if nameless and (guessed[collectives.group] & job.of_kind(Kind.UNKNOWN)).any():
        return "nothing tells sends from recvs, or who their peers are. Record both CPU and device activity"
    peerless = np.array([group.point_to_point and group.members is None for group in job.groups])
    if peerless[collectives.group].mean() > 0.2:
        return "the sends and recvs name no peers. Record with `rankwise record`, or with record_shapes=True"
    testable = collectives.matched | collectives.partial
    if not collectives.matched.any() or collectives.matched.sum() < 0.5 * testable.sum():
        return "too few collectives could be matched across the ranks. Record every rank over the same steps"
    if len(job.ranks) < 0.1 * job.world_size and len(job.ranks) < 8:
        return f"only {len(job.ranks)} of {job.world_size} ranks have traces. Record every rank over the same steps"
    return None


def replay_caveats(study: Study, steps: StepSet) -> list[Caveat]:
    job = study.job
    caveats = []
    if study.replay_error > 0.02:
        text = f"The replay of the unchanged job is off by {percent(study.replay_error)}."
        caveats.append(Caveat(Confidence.LOW if study.replay_error > 0.05 else Confidence.MEDIUM, text))
    if not job.steps.marked and len(job.steps.number) == 1:
        caveats.append(Caveat(Confidence.MEDIUM, "The traces mark no steps."))
    elif steps.all.sum() == 1:
        caveats.append(Caveat(Confidence.MEDIUM, f"There is only {_counted(steps)} to go by."))
    if (job.steps.lost_collectives.any(0) & steps.steady).any():
        caveats.append(Caveat(Confidence.MEDIUM, "Collectives are missing from the steps that the gain rests on."))
    return caveats


def comparison_caveats(study: Study, steps: StepSet) -> list[Caveat]:
    job = study.job
    caveats = []
    if (missing := job.world_size - len(job.ranks)) > 0:
        text = f"There is no usable trace for {count(missing, 'rank')}, where another fault could hide."
        # One rank of each host's eight still shows a delay in any of them.
        caveats.append(Caveat(Confidence.LOW if missing > 7 * len(job.ranks) else Confidence.MEDIUM, text))
    if 1 < steps.all.sum() < 4:
        caveats.append(Caveat(Confidence.MEDIUM, f"There are only {_counted(steps)} to go by."))
    return caveats


def host_caveats(study: Study, at_most: Confidence) -> tuple[Caveat, ...]:
    """For a finding about the host's time."""
    return (Caveat(at_most, "The profiler's own overhead slows the host here."),) if study.heavy_profiler else ()


def host_advice(study: Study, advice: str) -> str:
    if not study.heavy_profiler:
        return advice
    first = "Suspect the profiler's overhead first: record again more lightly before acting. If it remains,"
    return f"{first} {advice[0].lower()}{advice[1:]}"


def _counted(steps: StepSet) -> str:
    noun, number = f"{steps.kind} step" if steps.kind else "step", int(steps.all.sum())
    return f"one {noun}" if number == 1 else count(number, noun)
