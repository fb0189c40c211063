"""A job's recordings, matched and ready to replay. Every question about the job starts from one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankwise.analysis.job.assembly import assemble
from rankwise.analysis.job.blame import find_roots
from rankwise.analysis.job.layout import Layout, infer_layout
from rankwise.analysis.job.matching import Matching, match_collectives
from rankwise.analysis.job.model import Job
from rankwise.analysis.job.replay import Replay
from rankwise.analysis.job.window import Recording, Window, comparable, line_up_steps, open_window
from rankwise.analysis.rank.summary import RankSummary
from rankwise.core.arrays import NEVER, Floats, Ints, median
from rankwise.core.statistics import mean_along

# aten::view takes 0.35 to 2 us in ordinary traces, and 16 to 23 under a heavy profiler. On the CPU, where other
# operators empty the cache before it, it takes 3 to 9.
_HEAVY_PROFILER_NS = 8_000


@dataclass(frozen=True)
class Study:
    recordings: list[list[Recording]]  # by window, including those set aside
    set_aside: list[tuple[Recording, str]]
    windows: list[Window]
    matchings: list[Matching]
    job: Job
    replay: Replay
    layout: Layout
    warnings: tuple[str, ...]  # from reading the files

    @cached_property
    def roots(self) -> Ints:
        return find_roots(self.job)

    @cached_property
    def summaries(self) -> list[RankSummary]:
        return [recording.summary for window in self.windows for recording in window.recordings]

    @property
    def first_summaries(self) -> list[RankSummary]:
        """The lowest compared rank's, window by window."""
        return [window.recordings[0].summary for window in self.windows]

    @cached_property
    def step_times_ns(self) -> list[Floats]:
        """By window: each step's length, averaged over the ranks that have it."""
        times = []
        for recordings in self.recordings:
            marked = [recording for recording in recordings if recording.summary.steps.marked]
            if marked and self.job.steps.marked:
                numbers, positions = line_up_steps(marked)
                lengths = np.full((len(marked), len(numbers)), np.nan)
                for row, recording in enumerate(marked):
                    lengths[row, positions[row]] = step_lengths_ns(recording.summary)
                times.append(mean_along(lengths, 0))
        return times

    @cached_property
    def step_ns(self) -> float:
        """The mean step, or with no steps the whole trace."""
        return (
            max(float(np.concatenate(self.step_times_ns).mean()), 1)
            if self.step_times_ns
            else self.replay.step_length_ns
        )

    @cached_property
    def period_ns(self) -> float:
        """What gains are shares of: the step, and with it any long stretch between one annotation and the next."""
        period = self.replay.step_length_ns
        return period if period > 1.2 * self.step_ns else self.step_ns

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
        return (self.trivial_operator_ns or 0) >= _HEAVY_PROFILER_NS * (1 if self.job.has_device else 2)


def study(recordings: list[list[Recording]], world_size: int, warnings: tuple[str, ...] = ()) -> Study:
    sorted_out = [comparable(window) for window in recordings]
    windows = [open_window(sound, world_size) for sound, _ in sorted_out]
    matchings = [match_collectives(window) for window in windows]
    job = assemble(windows, matchings)
    set_aside = [each for _, aside in sorted_out for each in aside]
    labels = {name: label for each in windows[0].recordings for name, label in each.summary.header.group_labels}
    return Study(recordings, set_aside, windows, matchings, job, Replay(job), infer_layout(job, labels), warnings)


def step_lengths_ns(summary: RankSummary) -> Floats:
    """The annotations' lengths or, where the device falls further behind with each step, its period."""
    steps, end = summary.steps, summary.device_end
    lengths = (steps.end - steps.start).astype(np.float64)
    follows = ~steps.opens_run & (end > NEVER) & (np.roll(end, 1) > NEVER)
    lagging = end > steps.end
    if follows.any():
        period = (end - np.roll(end, 1))[follows].astype(np.float64)
        if lagging[follows].mean() > 0.5 and period.mean() > 1.02 * lengths.mean():
            lengths[:] = period.mean()
            lengths[follows] = period
    elif lagging.any():
        lengths = np.maximum(lengths, summary.split.by_step[:, 0])
    return lengths
