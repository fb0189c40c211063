"""One profiling window: a trace per rank, with their steps lined up and their collectives in one table."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.summary import RankParts, RankSummary
from rankwise.core.arrays import NEVER, Ints, Mask, stacked, take
from rankwise.core.collectives import Kind
from rankwise.traces.columns import CommSpec

_ENOUGH_STEPS = 3  # a trace with this many is compared, however many more the others have
_RECORDED_PER_LOST = 3  # with fewer kernels and collectives than this for each lost one, over a quarter are missing


class Recording(NamedTuple):
    path: str
    rank: int
    epoch_ns: int  # the trace's time 0, by its host's clock
    summary: RankSummary


@dataclass(frozen=True)
class Window:
    recordings: list[Recording]  # by rank
    world_size: int
    marked: bool  # the traces mark their steps
    step_numbers: Ints
    step_index: list[Ints]  # by recording: the window's index for each of its steps
    shift: Ints  # by recording: what to add to its times to put them on the window's axis, before clock offsets
    specs: list[CommSpec]
    parts: RankParts
    owner: Ints  # by part: its recording

    @property
    def ranks(self) -> list[int]:
        return [recording.rank for recording in self.recordings]

    @cached_property
    def is_recv(self) -> Mask:
        """By part."""
        return self.has_kind({Kind.RECV})

    def has_kind(self, kinds: frozenset[Kind] | set[Kind]) -> Mask:
        """By part."""
        return np.array([spec.kind in kinds for spec in self.specs], bool)[self.parts.spec]


def shift_known(times: Ints, shift: Ints | int) -> Ints:
    """Moves the times, and leaves `NEVER` as it is."""
    return np.where(times > NEVER, times + shift, NEVER)


def line_up_steps(recordings: list[Recording]) -> tuple[Ints, list[Ints]]:
    """All step numbers, and where each recording's steps are among them."""
    longest = max((recording.summary.steps.number for recording in recordings), key=len)
    by_recording = []
    for recording in recordings:
        numbers = recording.summary.steps.number
        # A rank that shares no number with the rest has been counting from somewhere else.
        if numbers[0] > longest[-1] or numbers[-1] < longest[0]:
            numbers = numbers - numbers[0] + longest[0]
        by_recording.append(numbers)
    all_numbers = np.array(sorted({number for numbers in by_recording for number in numbers.tolist()}))
    return all_numbers, [np.searchsorted(all_numbers, numbers) for numbers in by_recording]


def open_window(recordings: list[Recording], world_size: int) -> Window:
    step_numbers, step_index = line_up_steps(recordings)
    earliest = min(recording.epoch_ns for recording in recordings)
    shifts = [recording.epoch_ns - earliest for recording in recordings]
    spec_numbers: dict[CommSpec, int] = {}
    tables = [
        _parts_in_window(recording.summary, spec_numbers, step_index=index, shift=shift)
        for recording, index, shift in zip(recordings, step_index, shifts, strict=True)
    ]
    return Window(
        recordings=recordings,
        world_size=world_size,
        marked=recordings[0].summary.steps.marked,
        step_numbers=step_numbers,
        step_index=step_index,
        shift=np.array(shifts),
        specs=list(spec_numbers),
        parts=stacked(tables),
        owner=np.repeat(np.arange(len(tables)), [len(table.spec) for table in tables]),
    )


def _parts_in_window(
    summary: RankSummary, spec_numbers: dict[CommSpec, int], *, step_index: Ints, shift: int
) -> RankParts:
    """A rank's parts in the order they were called, with the window's specs, steps and time axis."""
    parts = summary.parts
    window_spec = np.array([spec_numbers.setdefault(spec, len(spec_numbers)) for spec in summary.specs], np.int64)
    parts = parts._replace(
        spec=window_spec[parts.spec],
        step=take(step_index, parts.step, missing=-1),
        called=parts.called + shift,
        start=parts.start + shift,
        end=parts.end + shift,
        watched_from=shift_known(parts.watched_from, shift),
    )
    order = np.lexsort((parts.start, parts.called))
    return RankParts(*(column[order] for column in parts))


def comparable(recordings: list[Recording]) -> tuple[list[Recording], list[tuple[Recording, str]]]:
    """Sets aside, with the reason, each trace that lacks what the others have. Its waits would look like work."""
    summaries = [recording.summary for recording in recordings]
    usually_marked = sum(summary.steps.marked for summary in summaries) >= len(summaries) / 2
    usual_steps = sorted(len(summary.steps) for summary in summaries)[len(summaries) // 2]
    with_device = any(summary.has_device for summary in summaries)
    with_parts = any(len(summary.parts.spec) for summary in summaries)

    def flaw(summary: RankSummary) -> str | None:
        if with_device and not summary.has_device:
            return "no device events"
        if with_parts and not len(summary.parts.spec):
            return "no collectives"
        if summary.steps.marked != usually_marked:
            return "steps, where the others have none" if summary.steps.marked else "no steps"
        if len(summary.steps) < min(_ENOUGH_STEPS, usual_steps - 1) and len(summaries) > 2:
            return "too few whole steps"
        if summary.damage.stopped and (summary.lost_work > 0).sum() >= len(summary.steps) / 2:
            return "kernels or collectives lost with the end of the file"
        if summary.lost_work.sum() > (summary.device_ops.sum() + len(summary.parts.spec)) / _RECORDED_PER_LOST:
            return "over a quarter of the kernels or collectives missing"
        return None

    flaws = [flaw(summary) for summary in summaries]
    if all(flaws):  # the first is then analysed alone
        flaws[0] = None
    sound = [recording for recording, why in zip(recordings, flaws, strict=True) if not why]
    return sound, [(recording, why) for recording, why in zip(recordings, flaws, strict=True) if why]
