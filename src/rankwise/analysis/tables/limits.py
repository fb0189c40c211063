"""Warnings about what the traces lack, what that does to the answer, and how to record it."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rankwise.analysis.rank.labels import Cost
from rankwise.analysis.study import Study
from rankwise.core.arrays import median
from rankwise.core.text import capitalised, count, duration, numbered, percent, short_name

_FAR_CLOCK_NS = 10**10
_OWN_TO_A_RANK = ("_FILE", "_PATH", "_DIR", "_HOSTID", "_IB_HCA", "_CU_MASK")


def missing_ranks(study: Study) -> list[int]:
    present = {recording.rank for window in study.recordings for recording in window}
    return [rank for rank in range(study.job.world_size) if rank not in present]


def limits(study: Study) -> list[str]:
    return [*study.warnings, *_ranks(study), *_events(study), *_clocks(study), *_recording(study)]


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
    if blind := [each.rank for window in study.recordings for each in window if each.summary.lost_device]:
        yield (
            f"On {numbered('rank', blind)} the job used a device, but no device event is in the trace, so the figures "
            "describe the host alone. Record again, with device activity."
        )
    if not study.job.steps.marked:
        yield "No steps are marked, so figures cover the whole trace. Call profiler.step() after each step."


def _events(study: Study) -> Iterator[str]:
    job, steps = study.job, study.job.steps
    if partial := int(job.collectives.partial.sum()):
        yield f"{capitalised(count(partial, 'collective'))} could not be found on every member that has a trace."
    lost = steps.lost_collectives | steps.lost_kernels
    if lost.any():
        text = f"Kernels or collectives are missing on {numbered('rank', np.array(job.ranks)[lost.any(1)].tolist())}"
        sound = np.any([each.sound for each in study.step_sets], 0)
        left_out = steps.number[lost.any(0) & ~sound].tolist()
        yield (
            f"{text}, so gains leave out {numbered('step', left_out)}."
            if left_out
            else f"{text}, so gains are rougher."
        )
    unknown = np.flatnonzero(job.costing(Cost.UNKNOWN))
    node = job.pieces.node[unknown]
    sides = (job.node_on_host[node], ~job.node_on_host[node])
    worst = max(
        job.by_row_and_step(job.node_row[node], job.nodes.step[node], job.pieces.time[unknown] * side).mean(1).max()
        for side in sides
    )
    # On a device that is never idle, a kernel that starts late was waiting for room beside the recorded ones.
    summaries = (recording.summary for window in study.windows for recording in window.recordings)
    idle = max((summary.length_ns - summary.split.busy_ns) / len(summary.steps.number) for summary in summaries)
    if min(worst, idle) > 0.05 * steps.length.mean():
        yield (
            f"For {duration(worst / 1000)} {'a step' if steps.marked else 'of the trace'}, launched work waits "
            "behind work that was not recorded. That time is unknown and yields no gain. Synchronise the device before "
            "the profiler starts."
        )
    if study.heavy_profiler:
        yield (
            f"The profiler's overhead is high: an operator that does no work takes "
            f"{duration((study.trivial_operator_ns or 0) / 1000)}, where under 2 us is normal. Host times are "
            "inflated. Before acting on them, record again without with_stack, record_shapes, profile_memory or an "
            "execution trace."
        )
    if study.replay_error > 0.02:
        yield f"The replay of the unchanged job is off by {percent(study.replay_error)}, so gains may be as far off."


def _clocks(study: Study) -> Iterator[str]:
    offsets, window = study.matchings[0].clocks.offset, study.windows[0]
    hosts = [recording.summary.header.host for recording in window.recordings]
    a_step_apart = np.abs(np.abs(offsets) / study.main_steps.step_ns - 1) < 0.03
    if ranks := [
        rank
        for rank, host, apart in zip(window.ranks, hosts, a_step_apart, strict=True)
        if apart and host and host == hosts[0]
    ]:
        yield f"The steps of {numbered('rank', ranks)} seem numbered one apart from the rest, which falsifies waits."
    adrift, far = set(), 0
    for window, matching in zip(study.windows, study.matchings, strict=True):
        adrift |= {rank for rank, aligned in zip(window.ranks, matching.clocks.aligned, strict=True) if not aligned}
        far = max(far, int(np.abs(matching.clocks.offset).max()))
    if adrift:
        yield f"No collective ties {numbered('rank', adrift)} to the lowest rank's clock, so the offset reads 0."
    if far > _FAR_CLOCK_NS:
        yield f"The ranks' clocks differ by up to {duration(far / 1000)}. Check that the traces are all from one run."


def _recording(study: Study) -> Iterator[str]:
    usual_us = median(study.job.steps.length) / 1000  # a step that saves or evaluates is no sign
    if (before_us := study.unprofiled_step_us) and usual_us > 1.2 * before_us:
        yield (
            f"A profiled step takes {duration(usual_us)}, against {duration(before_us)} just before. If "
            "that is the profiler's cost, host times are inflated. Record with less detail to see."
        )
    yield from unlike_setups({each.rank: dict(each.summary.header.setup) for each in study.windows[0].recordings})


def unlike_setups(setups: dict[int, dict[str, str]]) -> Iterator[str]:
    """Versions and settings that differ between ranks, other than those that are meant to."""
    setups = {rank: setup for rank, setup in setups.items() if setup}
    for name in sorted({name for setup in setups.values() for name in setup}):
        by_value: dict[str, list[int]] = defaultdict(list)
        for rank, setup in setups.items():
            by_value[short_name(setup.get(name, "unset"))].append(rank)
        if len(by_value) > 1 and not name.endswith(_OWN_TO_A_RANK):
            values = sorted(by_value, key=lambda value: len(by_value[value]))
            sides = [f"{value} on {numbered('rank', by_value[value])}" for value in values]
            yield f"The ranks differ in {short_name(name)}: {'; '.join(sides[:4])}."
