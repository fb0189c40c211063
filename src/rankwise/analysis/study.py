"""A job's recordings, matched and ready to replay. Every question about the job starts from one."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rankwise.analysis.job.absent_ranks import AbsentWaits, find_absent_waits
from rankwise.analysis.job.assembly import assemble
from rankwise.analysis.job.blame import Blame, find_blame
from rankwise.analysis.job.layout import Layout, infer_layout
from rankwise.analysis.job.matching import Matching, match_collectives
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import NO_CHANGE, Change, Replay
from rankwise.analysis.job.step_sets import StepSet, find_step_sets, head_starts, main_set
from rankwise.analysis.job.unrecorded_waits import UnrecordedWaits, with_unrecorded_waits
from rankwise.analysis.job.window import Recording, Window, comparable, open_window
from rankwise.analysis.rank.summary import RankSummary
from rankwise.core.arrays import Ints, Mask, median

# aten::view takes 0.35 to 2 us in ordinary traces, and 16 to 23 under a heavy profiler. On the CPU, where other
# operators empty the cache before it, it takes 3 to 9.
_HEAVY_PROFILER_NS = 8_000
_HEAVY_PROFILER_ON_A_CPU_NS = 16_000


@dataclass(frozen=True)
class Study:
    recordings: list[list[Recording]]  # by window, including those set aside
    set_aside: list[tuple[Recording, str]]  # each with the reason
    windows: list[Window]
    matchings: list[Matching]  # by window
    job: Job
    replay: Replay
    layout: Layout
    unrecorded_waits: UnrecordedWaits
    warnings: tuple[str, ...]  # from reading the files
    repairs: tuple[str, ...]  # likewise, of what changes little

    @cached_property
    def absent_waits(self) -> AbsentWaits:
        return find_absent_waits(self.job, self.layout)

    @cached_property
    def baseline(self) -> Change:
        """What gains are measured from. Ranks with no trace are taken to keep up with whatever the others gain."""
        return self.start_together + self.absent_waits.removed(self.job)

    @cached_property
    def blame(self) -> Blame:
        return find_blame(self.job, self.absent_waits, self.unrecorded_waits)

    @property
    def has_stacks(self) -> bool:
        return any(summary.has_stacks for summary in self.summaries)

    @property
    def has_shapes(self) -> bool:
        return any(summary.has_shapes for summary in self.summaries)

    @cached_property
    def compared(self) -> list[Recording]:
        """In the order of the job's traces."""
        return [recording for window in self.windows for recording in window.recordings]

    @cached_property
    def summaries(self) -> list[RankSummary]:
        """Those of the compared recordings."""
        return [recording.summary for recording in self.compared]

    @cached_property
    def step_sets(self) -> list[StepSet]:
        """A step that has no later one of its kind is measured as if the ranks had begun it together."""
        added_ns = self.replay.step_lengths(self.start_together) - self.replay.step_ns
        lengths_ns = np.where(self.job.steps.opens, added_ns, 0) + self._recorded_sets[0].all_lengths_ns
        return [replace(steps, all_lengths_ns=lengths_ns) for steps in self._recorded_sets]

    @cached_property
    def start_together(self) -> Change:
        delays = head_starts(self.job, self._recorded_sets)
        return Change(delayed=delays) if delays.any() else NO_CHANGE

    @cached_property
    def _recorded_sets(self) -> list[StepSet]:
        return find_step_sets(self.job)

    @cached_property
    def main_steps(self) -> StepSet:
        return main_set(self.step_sets)

    @cached_property
    def steady_steps(self) -> Mask:
        """Those of every kind."""
        return np.any([steps.steady for steps in self.step_sets], 0)

    @cached_property
    def replay_error(self) -> float:
        """How far the unchanged replay is from the recording, as a share of the step."""
        recorded = self.job.steps.length[self.steady_steps]
        return float(np.abs(self.replay.step_ns[self.steady_steps] - recorded).sum() / max(recorded.sum(), 1))

    def positions(self, recording: Recording) -> Ints:
        """For each of a recording's steps, its position among the job's, or -1."""
        return self._positions[recording.path]

    def kinds_of(self, recording: Recording) -> list[str | None]:
        """For each of a recording's steps, its kind."""
        return [
            annotated if position < 0 else self.kind_of_step[position]
            for position, annotated in zip(self.positions(recording), recording.summary.steps.kinds, strict=True)
        ]

    @cached_property
    def kind_of_step(self) -> list[str | None]:
        """For each of the job's steps."""
        positions = range(len(self.job.steps.number))
        return [next(steps.kind for steps in self.step_sets if steps.all[position]) for position in positions]

    @cached_property
    def _positions(self) -> dict[str, Ints]:
        positions, first = {}, 0
        for window, recordings in zip(self.windows, self.recordings, strict=True):
            known = {number: first + index for index, number in enumerate(window.step_numbers.tolist())}
            for recording in recordings:  # those that were set aside go by their numbers
                numbers = recording.summary.steps.number.tolist()
                positions[recording.path] = np.array([known.get(number, -1) for number in numbers], np.int64)
            for recording, index in zip(window.recordings, window.step_index, strict=True):
                positions[recording.path] = first + index
            first += len(window.step_numbers)
        return positions

    @cached_property
    def trivial_operator_ns(self) -> float | None:
        known = [summary.trivial_operator_ns for summary in self.summaries if summary.trivial_operator_ns is not None]
        return median(np.array(known)) if known else None

    @cached_property
    def unprofiled_step_us(self) -> float | None:
        known = [time for summary in self.summaries for time in summary.header.unprofiled_step_us]
        return median(np.array(known)) if known and self.job.steps.marked else None

    @property
    def heavy_profiler(self) -> bool:
        limit_ns = _HEAVY_PROFILER_NS if self.job.has_device else _HEAVY_PROFILER_ON_A_CPU_NS
        return (self.trivial_operator_ns or 0) >= limit_ns


def study(
    recordings: list[list[Recording]], world_size: int, warnings: tuple[str, ...] = (), repairs: tuple[str, ...] = ()
) -> Study:
    """`recordings` has a list for each profiling window, sorted by rank."""
    windows, set_aside = [], []
    for in_window in recordings:
        sound, flawed = comparable(in_window)
        windows.append(open_window(sound, world_size))
        set_aside += flawed
    matchings = [match_collectives(window) for window in windows]
    job = assemble(windows, matchings)
    labels = {
        name: label for recording in windows[0].recordings for name, label in recording.summary.header.group_labels
    }
    layout = infer_layout(job, labels)
    job, unrecorded_waits = with_unrecorded_waits(job, layout)
    replay = Replay(job)
    return Study(
        recordings=recordings,
        set_aside=set_aside,
        windows=windows,
        matchings=matchings,
        job=replay.job,
        replay=replay,
        layout=layout,
        unrecorded_waits=unrecorded_waits,
        warnings=warnings,
        repairs=repairs,
    )
