"""One profiling window: a trace per rank, with their steps lined up and their collectives in one table."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.summary import RankParts, RankSummary
from rankwise.core.arrays import NEVER, Ints, Mask, take
from rankwise.core.collectives import Kind
from rankwise.traces.columns import CommSpec


class Recording(NamedTuple):
    path: str
    rank: int
    epoch_ns: int  # the trace's time 0, by its host's clock
    summary: RankSummary


@dataclass(frozen=True)
class Window:
    recordings: list[Recording]  # by rank
    world_size: int
    marked: bool
    step_numbers: Ints
    step_index: list[Ints]  # by recording: the window's index for each of its steps
    shift: Ints  # by recording: what to add to its times to put them on the window's axis, before clock offsets
    specs: list[CommSpec]
    parts: RankParts
    owner: Ints  # by part: its recording

    @property
    def ranks(self) -> list[int]:
        return [recording.rank for recording in self.recordings]

    def has_kind(self, kinds: frozenset[Kind] | set[Kind]) -> Mask:
        return np.array([spec.kind in kinds for spec in self.specs], bool)[self.parts.spec]


def line_up_steps(recordings: list[Recording]) -> tuple[Ints, list[Ints]]:
    """All step numbers, and where each recording's steps are among them."""
    numbers = [recording.summary.steps.number for recording in recordings]
    usual = max(numbers, key=len)
    # A rank that shares no number with the rest has been counting from somewhere else.
    numbers = [own if own[0] <= usual[-1] and own[-1] >= usual[0] else own - own[0] + usual[0] for own in numbers]
    together = np.array(sorted({number for own in numbers for number in own.tolist()}))
    return together, [np.searchsorted(together, own) for own in numbers]


def open_window(recordings: list[Recording], world_size: int) -> Window:
    step_numbers, step_index = line_up_steps(recordings)
    earliest = min(recording.epoch_ns for recording in recordings)
    shift = np.array([recording.epoch_ns - earliest for recording in recordings])
    specs: dict[CommSpec, int] = {}
    tables = []
    for recording, index, moved in zip(recordings, step_index, shift.tolist(), strict=True):
        own = recording.summary.parts
        spec = np.array([specs.setdefault(spec, len(specs)) for spec in recording.summary.specs], np.int64)
        watched = np.where(own.watched_from > NEVER, own.watched_from + moved, NEVER)
        times = (own.called + moved, own.start + moved, own.end + moved, watched)
        table = RankParts(spec[own.spec], own.seq, own.channel, take(index, own.step, -1), *times, own.node)
        order = np.lexsort((table.start, table.called))
        tables.append(RankParts(*(column[order] for column in table)))
    parts = RankParts(*(np.concatenate(column) for column in zip(*tables, strict=True)))
    owner = np.repeat(np.arange(len(tables)), [len(table.spec) for table in tables])
    marked = recordings[0].summary.steps.marked
    return Window(recordings, world_size, marked, step_numbers, step_index, shift, list(specs), parts, owner)


def comparable(recordings: list[Recording]) -> tuple[list[Recording], list[tuple[Recording, str]]]:
    """Sets aside, with the reason, each trace that lacks what the others have. Its waits would look like work."""
    summaries = [recording.summary for recording in recordings]
    marked = Counter(summary.steps.marked for summary in summaries)
    usual_steps = sorted(len(summary.steps) for summary in summaries)[len(summaries) // 2]
    with_device = any(summary.has_device for summary in summaries)
    with_parts = any(len(summary.parts.spec) for summary in summaries)

    def flaw(summary: RankSummary) -> str | None:
        if with_device and not summary.has_device:
            return "no device events"
        if with_parts and not len(summary.parts.spec):
            return "no collectives"
        if summary.steps.marked != (marked[True] >= marked[False]):
            return "steps, where the others have none" if summary.steps.marked else "no steps"
        if len(summary.steps) < min(3, usual_steps - 1) and len(summaries) > 2:
            return "too few whole steps"
        if summary.damage.stopped and 2 * (summary.lost_work > 0).sum() >= len(summary.steps):
            return "kernels or collectives lost with the end of the file"
        if summary.lost_work.sum() > (summary.device_ops.sum() + len(summary.parts.spec)) / 3:
            return "over a quarter of the kernels or collectives missing"
        return None

    flaws = [flaw(summary) for summary in summaries]
    if all(flaws):
        return recordings[:1], [(other, str(why)) for other, why in zip(recordings[1:], flaws[1:], strict=True)]
    sound = [recording for recording, why in zip(recordings, flaws, strict=True) if not why]
    return sound, [(recording, why) for recording, why in zip(recordings, flaws, strict=True) if why]
