"""Warnings about what the traces lack, what that does to the answer, and how to record it."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.study import Study
from rankwise.core.arrays import Mask, median
from rankwise.core.text import capitalised, count, duration, numbered, percent, short_name

_FAR_CLOCK_NS = 10**10  # clocks further apart than this suggest traces from different runs
_ONE_STEP_TOLERANCE = 0.03  # an offset within this share of a whole step suggests misnumbered steps
# Beyond each of these, the answer is rough enough for a warning.
_MOST_UNKNOWN_SHARE = 0.05  # of a step, spent behind work that was not recorded
_MOST_REPLAY_ERROR = 0.02
_MOST_PROFILED_RATIO = 1.2  # of a profiled step to an unprofiled one

_PER_RANK_SUFFIXES = ("_FILE", "_PATH", "_DIR", "_HOSTID", "_IB_HCA", "_CU_MASK")  # settings that are meant to differ
_MOST_VALUES_SHOWN = 4  # of one setting
_MOST_ABSENT_PARTS = 20


def missing_ranks(study: Study) -> list[int]:
    present = {recording.rank for window in study.recordings for recording in window}
    return [rank for rank in range(study.job.world_size) if rank not in present]


def limits(study: Study) -> list[str]:
    """Those that change the answer most come first."""
    return [
        *study.warnings,
        *_ranks(study),
        *_lost_events(study),
        *_unrecorded_work(study),
        *_accuracy(study),
        *_clocks(study),
        *_recording(study),
        *_breaks(study),
        *study.repairs,
    ]


def _ranks(study: Study) -> Iterator[str]:
    if missing := missing_ranks(study):
        yield (
            f"No trace for {numbered('rank', missing)} of {study.job.world_size}. A missing rank may be the late one, "
            "and bandwidths in its groups are lower bounds."
        )
    reasons: dict[str, list[int]] = defaultdict(list)
    for recording, reason in study.set_aside:
        reasons[reason].append(recording.rank)
    for reason, ranks in reasons.items():
        yield f"Left out of the comparison: {numbered('rank', ranks)}, with {reason}."
    recordings = (recording for window in study.recordings for recording in window)
    if host_only := [recording.rank for recording in recordings if recording.summary.lost_device]:
        yield (
            f"On {numbered('rank', host_only)} the job used a device, but no device event is in the trace, so the "
            "figures describe the host alone. Record again, with device activity."
        )
    if not study.job.steps.marked:
        yield (
            "No steps are marked, so figures cover the whole trace. Call profiler.step() after each step, or name the "
            "annotation that spans one with --step-marker."
        )
    if (devices := max(summary.devices_driven for summary in study.summaries)) > 1:
        yield f"A process drives {devices} devices. They count as one rank, so a slow one among them is not found."
    yield from dict.fromkeys(note for summary in study.summaries for note in summary.header.notes)


def _lost_events(study: Study) -> Iterator[str]:
    job, steps = study.job, study.job.steps
    if partial := int(job.collectives.partial.sum()):
        yield f"{capitalised(count(partial, 'collective'))} could not be found on every member that has a trace."
    lost = steps.lost_collectives | steps.lost_kernels
    if lost.any():
        text = f"Kernels or collectives are missing on {numbered('rank', np.array(job.ranks)[lost.any(1)].tolist())}"
        sound = np.any([step_set.sound for step_set in study.step_sets], 0)
        left_out = steps.number[lost.any(0) & ~sound].tolist()
        if left_out:
            yield f"{text}, so gains leave out {numbered('step', left_out)}."
        else:
            yield f"{text}, so gains are rougher."


def _unrecorded_work(study: Study) -> Iterator[str]:
    job, steps = study.job, study.job.steps
    unknown = np.flatnonzero(job.pieces_with_cost(Cost.UNKNOWN))
    node = job.pieces.node[unknown]

    def worst_rank_ns(counted: Mask) -> float:
        time = np.where(counted, job.pieces.time[unknown], 0)
        return float(job.by_row_and_step(job.node_row[node], job.nodes.step[node], time).mean(1).max())

    worst = max(worst_rank_ns(job.node_on_host[node]), worst_rank_ns(~job.node_on_host[node]))
    # On a device that is never idle, a kernel that starts late was waiting for room beside the recorded ones.
    idle = max((summary.length_ns - summary.split.busy_ns) / len(summary.steps.number) for summary in study.summaries)
    if min(worst, idle) > _MOST_UNKNOWN_SHARE * steps.length.mean():
        yield (
            f"For {duration(worst / 1000)} {'a step' if steps.marked else 'of the trace'}, launched work waits "
            "behind work that was not recorded. That time is unknown and yields no gain. Synchronise the device before "
            "the profiler starts."
        )


def _accuracy(study: Study) -> Iterator[str]:
    if study.heavy_profiler:
        yield (
            f"The profiler's overhead is high: an operator that does no work takes "
            f"{duration((study.trivial_operator_ns or 0) / 1000)}, where under 2 us is normal. Host times are "
            "inflated. Before acting on them, record again without with_stack, record_shapes, profile_memory or an "
            "execution trace."
        )
    if study.replay_error > _MOST_REPLAY_ERROR:
        yield f"The replay of the unchanged job is off by {percent(study.replay_error)}, so gains may be as far off."


def _breaks(study: Study) -> Iterator[str]:
    steps = study.job.steps
    after_break = steps.opens[1:] & (np.diff(steps.number) == 1)
    if any(steps.annotated_kinds) and after_break.any():
        idle_us = (steps.begin[1:] - steps.end[:-1])[after_break].sum() / 1000
        yield (
            f"The server stood idle {count(int(after_break.sum()), 'time')}, for {duration(idle_us)} in all. That is "
            "taken for waiting for requests, and belongs to no step."
        )


def _clocks(study: Study) -> Iterator[str]:
    offsets, window = study.matchings[0].clocks.offset, study.windows[0]
    hosts = [recording.summary.header.host for recording in window.recordings]
    a_step_apart = np.abs(np.abs(offsets) / study.main_steps.step_ns - 1) < _ONE_STEP_TOLERANCE
    # Ranks on one host have one clock, so an offset of a whole step between them is no clock's.
    misnumbered = [
        rank
        for rank, host, apart in zip(window.ranks, hosts, a_step_apart, strict=True)
        if apart and host and host == hosts[0]
    ]
    if misnumbered:
        ranks = numbered("rank", misnumbered)
        yield f"The steps of {ranks} seem numbered one apart from the rest, which falsifies waits."
    unaligned, far = set(), 0
    for window, matching in zip(study.windows, study.matchings, strict=True):
        unaligned |= {rank for rank, aligned in zip(window.ranks, matching.clocks.aligned, strict=True) if not aligned}
        far = max(far, int(np.abs(matching.clocks.offset).max()))
    if unaligned:
        yield f"No collective ties {numbered('rank', unaligned)} to the lowest rank's clock, so the offset reads 0."
    if far > _FAR_CLOCK_NS:
        yield f"The ranks' clocks differ by up to {duration(far / 1000)}. Check that the traces are all from one run."


def _recording(study: Study) -> Iterator[str]:
    usual_us = median(study.job.steps.length) / 1000  # a step that saves or evaluates is no sign
    before_us = study.unprofiled_step_us
    if before_us and usual_us > _MOST_PROFILED_RATIO * before_us:
        yield (
            f"A profiled step takes {duration(usual_us)}, against {duration(before_us)} just before. If "
            "that is the profiler's cost, host times are inflated. Record with less detail to see."
        )
    recordings = study.windows[0].recordings
    yield from absent_parts({recording.rank: dict(recording.summary.header.absent) for recording in recordings})
    yield from unlike_setups({recording.rank: dict(recording.summary.header.setup) for recording in recordings})


def absent_parts(absent: dict[int, dict[str, str]]) -> Iterator[str]:
    """From what each rank could not record, with the reason."""
    ranks: dict[str, list[int]] = defaultdict(list)
    for rank, parts in absent.items():
        for part in list(parts)[:_MOST_ABSENT_PARTS]:
            ranks[part].append(rank)
    for part, lacking in list(ranks.items())[:_MOST_ABSENT_PARTS]:
        why = short_name(absent[lacking[0]][part], 300).rstrip(".")
        yield f"The recording of {numbered('rank', lacking)} lacks {short_name(part, 100)} ({why})."


def unlike_setups(setups: dict[int, dict[str, str]]) -> Iterator[str]:
    """Versions and settings that differ between ranks, other than those that are meant to."""
    setups = {rank: setup for rank, setup in setups.items() if setup}
    for name in sorted({name for setup in setups.values() for name in setup}):
        by_value: dict[str, list[int]] = defaultdict(list)
        for rank, setup in setups.items():
            by_value[short_name(setup.get(name, "unset"))].append(rank)
        if len(by_value) > 1 and not name.endswith(_PER_RANK_SUFFIXES):
            values = sorted(by_value, key=lambda value: len(by_value[value]))
            shown = [f"{value} on {numbered('rank', by_value[value])}" for value in values[:_MOST_VALUES_SHOWN]]
            yield f"The ranks differ in {short_name(name)}: {'; '.join(shown)}."
