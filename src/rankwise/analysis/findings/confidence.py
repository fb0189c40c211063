"""How far the traces can be trusted, and why not further."""

from collections.abc import Iterable

import numpy as np

from rankwise.analysis.findings.suspect import Caveat
from rankwise.analysis.job.step_sets import StepSet
from rankwise.analysis.results import Confidence
from rankwise.analysis.study import Study
from rankwise.core.collectives import Kind
from rankwise.core.text import count, numbered, percent
from rankwise.traces.vocabulary import is_send_recv

# Ranks cannot be compared if more than this share of the collectives are sends and recvs with no peer,
_MOST_PEERLESS = 0.2
# or if less than this share of those that could be matched were,
_LEAST_MATCHED = 0.5
# or if the ranks with traces are below both this share of the job and this number.
_LEAST_TRACED_SHARE = 0.1
_LEAST_TRACED_RANKS = 8
# How far the unchanged replay may be from the recording, as a share of the step, for high and for medium confidence.
_MOST_ERROR_FOR_HIGH = 0.02
_MOST_ERROR_FOR_MEDIUM = 0.05
# For each rank with a trace. One rank of each host's eight still shows a delay in any of them.
_MOST_MISSING_FOR_MEDIUM = 7
# Fewer steps than this do not give high confidence in a difference between ranks, or in how often it strikes.
LEAST_STEPS_FOR_HIGH = 4


def confidence_of(caveats: Iterable[Caveat]) -> Confidence:
    """The lowest that any of the caveats allows."""
    limits = {caveat.at_most for caveat in caveats}
    if Confidence.LOW in limits:
        return Confidence.LOW
    if Confidence.MEDIUM in limits:
        return Confidence.MEDIUM
    return Confidence.HIGH


def why_not_comparable(study: Study) -> str | None:
    """Why ranks cannot be set against each other, and how to record so that they can."""
    job, collectives = study.job, study.job.collectives
    if len(job.ranks) == 1:
        if job.world_size == 1 and not len(collectives.kind):
            return "this is one process's trace"
        return f"only rank {job.ranks[0]} has a trace fit to compare. Record every rank over the same steps"
    if obstacles := [summary.header.obstacle for summary in study.summaries if summary.header.obstacle]:
        return obstacles[0]
    if not len(collectives.kind):
        return "the traces hold no collectives. Record with both CPU and device activity, over steps that communicate"
    if any(summary.device_ignores_steps for summary in study.summaries):
        return "the device lags behind the steps, and no launches tie the two. Record both CPU and device activity"
    if _has_nameless_sends(study):
        return (
            "nothing tells sends from recvs, or who their peers are. Record both CPU and device activity or, with "
            "Nsight Systems, export NCCL's payloads"
        )
    if _guessed_groups_fall_apart(study):
        return (
            "the collectives name no groups, and those that were inferred do not join all the ranks. Record with "
            "`rankwise record` or, with Nsight Systems, export NCCL's payloads"
        )
    peerless = np.array([group.point_to_point and group.members is None for group in job.groups])
    if peerless[collectives.group].mean() > _MOST_PEERLESS:
        return "the sends and recvs name no peers. Record with `rankwise record`, or with record_shapes=True"
    testable = collectives.matched | collectives.partial
    if not collectives.matched.any() or collectives.matched.sum() < _LEAST_MATCHED * testable.sum():
        return "too few collectives could be matched across the ranks. Record every rank over the same steps"
    if len(job.ranks) < _LEAST_TRACED_SHARE * job.world_size and len(job.ranks) < _LEAST_TRACED_RANKS:
        return f"only {len(job.ranks)} of {job.world_size} ranks have traces. Record every rank over the same steps"
    return None


def why_not_cleared(study: Study) -> str | None:
    """Why a late rank may have gone unseen, although the ranks were compared."""
    job = study.job
    if job.steps.idled_alone.any():
        idle = numbered("rank", np.array(job.ranks)[job.steps.idled_alone.any(1)].tolist())
        steps = numbered("step", job.steps.number[job.steps.idled_alone.any(0)].tolist())
        return (
            f"{idle} stood idle before {steps} as if for lack of requests, and the others did not. "
            "See `rankwise timeline`"
        )
    if any(summary.devices_driven > 1 for summary in study.summaries):
        return "the devices that one process drives are not compared. Run a process for each device"
    return next((summary.header.doubt for summary in study.summaries if summary.header.doubt), None)


def _guessed_groups_fall_apart(study: Study) -> bool:
    """Like collectives of two groups on one stream pass for one group's, and what joins those groups is then lost.

    A server's replicas are apart by design.
    """
    return not any(study.job.steps.annotated_kinds) and any(
        len(window.recordings) == window.world_size
        and not matching.clocks.aligned.all()
        and any(channel.is_guess for channel in matching.channels)
        for window, matching in zip(study.windows, study.matchings, strict=True)
    )


def _has_nameless_sends(study: Study) -> bool:
    """Whether there are send/recv kernels of unknown kind, and collectives of unknown kind in a guessed group."""
    job = study.job
    specs = (spec for window in study.windows for spec in window.specs)
    if not any(spec.kind is Kind.UNKNOWN and is_send_recv(spec.kernel) for spec in specs):
        return False
    guessed = np.array([group.name is None and group.members != range(job.world_size) for group in job.groups])
    return bool((guessed[job.collectives.group] & job.of_kind(Kind.UNKNOWN)).any())


def replay_caveats(study: Study, steps: StepSet) -> list[Caveat]:
    """For any gain that the replay predicts."""
    job = study.job
    caveats = []
    if study.replay_error > _MOST_ERROR_FOR_HIGH:
        text = f"The replay of the unchanged job is off by {percent(study.replay_error)}."
        at_most = Confidence.LOW if study.replay_error > _MOST_ERROR_FOR_MEDIUM else Confidence.MEDIUM
        caveats.append(Caveat(at_most, text))
    if not job.steps.marked and len(job.steps.number) == 1:
        caveats.append(Caveat(Confidence.MEDIUM, "The traces mark no steps."))
    elif steps.all.sum() == 1:
        caveats.append(Caveat(Confidence.MEDIUM, f"There is only {_counted(steps)} to go by."))
    if (job.steps.lost_collectives.any(0) & steps.steady).any():
        caveats.append(Caveat(Confidence.MEDIUM, "Collectives are missing from the steps that the gain rests on."))
    return caveats


def comparison_caveats(study: Study, steps: StepSet) -> list[Caveat]:
    """For a claim that rests on comparing ranks."""
    job = study.job
    caveats = []
    if (missing := job.world_size - len(job.ranks)) > 0:
        text = f"There is no usable trace for {count(missing, 'rank')}, where another fault could hide."
        at_most = Confidence.LOW if missing > _MOST_MISSING_FOR_MEDIUM * len(job.ranks) else Confidence.MEDIUM
        caveats.append(Caveat(at_most, text))
    if 1 < steps.all.sum() < LEAST_STEPS_FOR_HIGH:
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
    noun = f"{steps.kind} step" if steps.kind else "step"
    number = int(steps.all.sum())
    return f"one {noun}" if number == 1 else count(number, noun)
