"""Memory from the records of `rankwise watch`, which have a reading between steps and nothing of what holds it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from rankwise.allocations.detectors import WHO, steps_left
from rankwise.allocations.peak import Chart
from rankwise.allocations.results import FindingKind, MemoryFinding, RankMemory
from rankwise.allocations.summary import DeviceSummary
from rankwise.core.confidence import Confidence
from rankwise.core.text import size
from rankwise.live.memory import PLACES, Growth, Memory
from rankwise.live.reading import RunReader
from rankwise.records.memory_notes import Category

_HOST, _DEVICE = PLACES.index("host"), PLACES.index("device")
_MOST_POINTS = 800
_LEAST_S = 15.0  # growth is judged over ten readings
_LONG_GROWTH = 5  # times the steps that it took to find
_RECORD_MEMORY = "While the job runs, rankwise request --memory records the allocations, which give the line."
_BETWEEN_STEPS = (
    "The records of watch have a reading between steps, which is lower than the peak within one, and do not say what "
    "holds the memory. rankwise request --memory records that in a running job."
)


def read_watched(folder: Path, capacity_bytes: int | None) -> dict[int, DeviceSummary]:
    """By rank, for the job's latest start."""
    reader = RunReader(folder)
    reader.look_for_files()
    if not reader.attempts:
        return {}
    attempt, memory = reader.attempts[-1], Memory()
    highest = np.zeros((attempt.world_size, len(PLACES)))
    times_s, readings, step_count, stride = [], [], 0, 1
    for steps in attempt.read(is_last=True):
        assert steps.memory is not None
        memory.add(steps)
        highest = np.fmax(highest, np.fmax.reduce(steps.memory))
        times_s += steps.end_s[-step_count % stride :: stride].tolist()
        readings += list(np.nan_to_num(steps.memory[-step_count % stride :: stride]))
        step_count, last_step = step_count + len(steps.number), int(steps.number[-1])
        while len(times_s) > _MOST_POINTS:
            times_s, readings, stride = times_s[::2], readings[::2], 2 * stride
    if not highest.any():
        return {}
    place = _DEVICE if highest[:, _DEVICE].any() else _HOST
    levels = np.stack(readings)[:, :, place].astype(np.int64)
    time_us = [(time_s - times_s[0]) * 1e6 for time_s in times_s]

    summaries = {}
    for rank, log in attempt.logs.items():
        peak_bytes = int(highest[rank, place])
        row = RankMemory(
            rank, PLACES[place], "steps", log.path, peak_bytes, capacity_bytes=capacity_bytes, steps=step_count
        )
        findings = [
            _leak(growth, last_step, highest[rank, growth.place], capacity_bytes if growth.place == place else None)
            for growth in memory.growths
            if growth.rows[rank] and not growth.end
        ]
        summaries[rank] = DeviceSummary(
            row=replace(row, unattributed_bytes=peak_bytes, by_category={Category.UNATTRIBUTED: peak_bytes}),
            findings=tuple(findings),
            chart=Chart(time_us, {Category.UNATTRIBUTED: levels[:, rank].tolist()}, None, [], []),
            could_show_leak=times_s[-1] - times_s[0] >= _LEAST_S,
            warnings=(_BETWEEN_STEPS,),
        )
    return summaries


def _leak(growth: Growth, last_step: int, highest_bytes: float, capacity_bytes: int | None) -> MemoryFinding:
    pace = growth.bytes_per_step  # of the latest readings, which is the better measure only while there are few
    if (steps := last_step - growth.step) > _LONG_GROWTH * (growth.detected_step - growth.step):
        pace = (growth.to_bytes - growth.from_bytes) / steps
    left, until_full = steps_left(pace, highest_bytes, capacity_bytes)
    return MemoryFinding(
        kind=FindingKind.LEAK,
        ranks=(),
        summary=(f"The {PLACES[growth.place]}'s memory leaks on {WHO}, by {size(pace)} a step. {until_full}"),
        advice=_RECORD_MEMORY,
        confidence=Confidence.MEDIUM,
        size_bytes=int(growth.to_bytes - growth.from_bytes),
        device=PLACES[growth.place],
        evidence=(f"It has gone from {size(growth.from_bytes)} at step {growth.step:,} to {size(growth.to_bytes)}.",),
        bytes_per_step=round(pace),
        steps_left=left,
    )
