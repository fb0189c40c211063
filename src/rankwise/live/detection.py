"""Passes an unbroken run of steps through the detectors, and books the time that is lost."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Floats, Mask, median
from rankwise.live.blame import Blame, blame
from rankwise.live.levels import Change, Level, Levels, Settled
from rankwise.live.memory import Memory
from rankwise.live.slowdowns import Slowdowns
from rankwise.live.stalls import Stall, Stalls, stalled_runs
from rankwise.live.steps import Seconds, Step, Steps, lengths_of, typical_phases
from rankwise.records.step_log import Phase

WARM_UP, EVALUATION, SAVING, PROFILING = "warm_up", "evaluation", "saving", "profiling"

# The first level comes from this many steps. Those of the first half that are slower than the rest are warm-up.
_FIRST_STEPS, _WARMING = 9, 1.1
_LONGEST_WARM_UP = 500  # steps. A job that becomes faster before then was still warming up
_STEPS_AFTER_A_WINDOW = 20  # that show whether what it found has lasted
_LEAST_PROFILER_SHARE = 0.05  # of a step, for the step to count as lengthened by the profiler's start or end
_MOST_SLOWED_BY_PACKING = 2.5  # the steps just after a profile, on a host with no core to spare
_MOST_TALLIES, _MOST_STEPS_IN_A_TALLY = 1000, 100


class Usual(NamedTuple):
    step_s: float
    phases: Seconds


@dataclass
class Window:
    """Steps that are in a trace."""

    first: int
    last: int
    start_s: float
    is_whole: bool = False  # the job has gone past it
    cost_s: float = 0.0
    after: Usual | None = None  # the unprofiled steps around it

    @property
    def name(self) -> str:
        return f"step{self.first}_{int(self.start_s)}"


@dataclass
class Tally:
    """The stalls that have the same blame."""

    stalls: list[Stall] = field(default_factory=list)  # the first few
    count: int = 0
    lost_s: float = 0.0


class Detection:
    def __init__(self, attempt: int, unit: int, world_size: int) -> None:
        self.attempt, self.unit, self.world_size = attempt, unit, world_size
        self.in_order = True  # see `blame`
        self.levels: Levels | None = None
        self.slowdowns, self.stalls, self.memory = Slowdowns(), Stalls(), Memory()
        self.windows: list[Window] = []
        self.first: Step | None = None
        self.last: Step | None = None
        self.count = 0
        self.longest_s = 0.0  # of the steps after the first
        self.warm_from = 0  # the step from which on the job was warm, as far as is known
        self.tallies: dict[Blame, Tally] = {}
        self.stalled_s = 0.0  # in all stalls, whether in a series or not
        self.evaluation_s: Floats = np.zeros(world_size)  # by rank
        self._lost: dict[str, float] = defaultdict(float)
        self._first_steps: list[Step] = []
        self._profiled: list[Step] = []
        self._last_profiled: list[Step] = []
        self._settled: Step | None = None
        self._were_special = (False, False)

    def add(self, steps: Steps) -> None:
        self.memory.add(steps)
        evaluates, saves = self._routine(steps)
        for step, is_profiled, is_traced, does_evaluate, does_save in zip(
            steps, steps.profiled.tolist(), steps.traced.tolist(), evaluates.tolist(), saves.tolist(), strict=True
        ):
            if step.length_s <= 0:
                continue
            self.longest_s = max(self.longest_s, step.length_s if self.first else 0.0)
            self.first, self.last, self.count = self.first or step, step, self.count + 1
            if is_traced:
                self._trace(step)
            elif self.windows:
                self.windows[-1].is_whole = True
            if self._profiled and not is_profiled:
                self._end_profiled()
            if self.levels and (does_evaluate or does_save):
                self._book_routine(step, self.levels, does_evaluate, does_save)
            elif is_profiled:
                self._profiled.append(step)
            elif self.levels:
                self._handle(self.levels.add(step))
            else:
                self._warm_up(step)
        if self.last:
            self.stalls.close_ended(self.last)

    def finish(self) -> None:
        traced = self._profiled
        self._end_profiled()
        if self.levels:
            self._handle(self.levels.finish())
        for window in self.windows:
            window.is_whole = True
            window.after = window.after or self._usual(traced or self._last_profiled)

    def lost_s(self) -> dict[str, float]:
        lost = dict(self._lost)
        if self.levels is None and self.first and self.first.number == 0:
            lost[WARM_UP] = max(self.first.length_s - median(lengths_of(self._first_steps[1:])), 0)
        return lost

    def _usual(self, otherwise: list[Step]) -> Usual | None:
        if self.levels:
            return Usual(self.levels.level.mean_s, self.levels.usual_phases())
        steps = [step for step in self._first_steps + otherwise if step.number]
        return Usual(median(lengths_of(steps)), typical_phases(steps)) if steps else None

    def _routine(self, steps: Steps) -> tuple[Mask, Mask]:
        """The steps that evaluate, and those in which every rank saves. What each step does is just part of a step."""
        evaluates = steps.no_grad | (np.fmax.reduce(steps.phases[:, :, Phase.EVALUATION], 1) > 0)
        saves = np.fmin.reduce(steps.phases[:, :, Phase.SAVE], 1) > 0
        before, self._were_special = self._were_special, (bool(evaluates[-1]), bool(saves[-1]))
        return evaluates & ~np.append(before[0], evaluates[:-1]), saves & ~np.append(before[1], saves[:-1])

    def _book_routine(self, step: Step, levels: Levels, evaluates: bool, saves: bool) -> None:
        excess = np.nan_to_num(step.phases - levels.usual_phases())
        profiler_s = float(excess[:, Phase.PROFILER].max())
        lost_s = max(step.length_s - self._pace_s(levels) - profiler_s, 0)
        saving_s = min(float(excess[:, Phase.SAVE].max()), lost_s) if evaluates else lost_s
        self._lost[PROFILING] += profiler_s
        if evaluates:
            self._lost[EVALUATION] += lost_s - saving_s
            self.evaluation_s += np.maximum(excess[:, [Phase.EVALUATION, Phase.FORWARD]].sum(1), 0)
        if saves:
            self._lost[SAVING] += saving_s
        elif saving_s > levels.level.median_s / 10:  # by some ranks only, after an evaluation
            savers = np.flatnonzero(excess[:, Phase.SAVE] > saving_s / 2).tolist()
            self._add_stall(Stall(step.number, step.start_s, saving_s, Blame(tuple(savers), Phase.SAVE)), levels.level)

    @staticmethod
    def _pace_s(levels: Levels) -> float:
        """What a step takes now, which during a suspected slowdown is more than the usual."""
        return median(lengths_of(levels.held[-5:])) if levels.slower_since else levels.level.median_s

    def _warm_up(self, step: Step) -> None:
        steps = self._first_steps
        steps.append(step)
        if len(steps) < _FIRST_STEPS:
            return
        half = len(steps) // 2
        usual_s = median(lengths_of(steps[half:]))
        warming = 1 + max(index for index in range(half) if not index or steps[index].length_s > _WARMING * usual_s)
        self._lost[WARM_UP] += max(float(lengths_of(steps[:warming]).sum()) - warming * usual_s, 0)
        self.levels, self.warm_from = Levels(steps[warming:]), steps[warming].number
        self._first_steps = []
        self._settle(Settled(steps[warming:], self.levels.level))

    def _trace(self, step: Step) -> None:
        if self.windows and not self.windows[-1].is_whole:
            self.windows[-1].last = step.number
        else:
            self.windows.append(Window(step.number, step.number, step.start_s))

    def _end_profiled(self) -> None:
        """The profiler slows its steps, so they are judged only against each other."""
        steps, self._profiled = self._profiled, []
        if not steps:
            return
        profiler_s = [float(np.nanmax(step.phases[:, Phase.PROFILER])) for step in steps]
        plain = [
            step for step, own_s in zip(steps, profiler_s, strict=True) if own_s < _LEAST_PROFILER_SHARE * step.length_s
        ]
        cost_s = sum(profiler_s)
        if self.levels and len(plain) > 2:
            level, pace_s = Level.of(lengths_of(plain)), self._pace_s(self.levels)
            cost_s += min(max(level.median_s - pace_s, 0), pace_s) * len(steps)
            self._find_stalls(plain, level, typical_phases(plain), before=None)
        self._lost[PROFILING] += cost_s
        if self.windows:
            self.windows[-1].cost_s = cost_s
        if self.levels:
            self.levels.saw_profile(steps[-1].end_s)
        self.slowdowns.count_steps(len(steps))
        self._last_profiled = steps

    def _handle(self, events: list[Settled | Change]) -> None:
        for event in events:
            if isinstance(event, Change):
                self._change(self._from_inside_the_window(event))
            elif event.steps:
                self._settle(event)

    def _from_inside_the_window(self, change: Change) -> Change:
        """A slowdown that is first seen just after a profile may have begun during it."""
        profiled, halfway_s = self._last_profiled, (change.before_s + change.after_s) / 2
        if not profiled or change.step != profiled[-1].number + 1 or change.after_s < change.before_s:
            return change
        is_slow = [step.length_s - np.nanmax(step.phases[:, Phase.PROFILER]) > halfway_s for step in profiled]
        if all(is_slow) and change.after_s < 1.5 * change.before_s:  # the profiler alone may do that
            return change
        first = max((index + 1 for index, slow in enumerate(is_slow) if not slow), default=0)
        if first == len(profiled):
            return change
        return change._replace(step=profiled[first].number, start_s=profiled[first].start_s)

    def _change(self, change: Change) -> None:
        for window in self._windows_without_usual():
            if window.first < change.step:
                window.after = Usual(change.before_s, change.phases_before)
        if change.after_s > change.before_s:
            found = blame(change.phases_after - change.phases_before, change.after_s - change.before_s, self.in_order)
            if not any(series.is_open and series.first.blame == found for series in self.stalls.series):
                self.slowdowns.slower(change, found)
            return
        if not self.slowdowns.all and self.first and change.step - self.first.number <= _LONGEST_WARM_UP:
            is_brief = change.step - self.first.number <= _STEPS_AFTER_A_WINDOW * 2
            if (
                is_brief
                or not blame(change.phases_before - change.phases_after, change.before_s - change.after_s).ranks
            ):
                self._lost[WARM_UP] += (change.before_s - change.after_s) * (change.step - self.first.number)
                self.warm_from = change.step
        self.slowdowns.faster(change, steps_before=change.step - (self.first.number if self.first else 0))

    def _windows_without_usual(self) -> Iterator[Window]:
        return (window for window in self.windows[-2:] if window.after is None)

    def _settle(self, settled: Settled) -> None:
        assert self.levels
        steps = settled.steps
        if max(step.length_s for step in steps) > settled.level.stall_s:
            self._find_stalls(steps, settled.level, self.levels.usual_phases(), self._settled)
        self._settled = steps[-1]
        self.slowdowns.settle(steps, settled.level)
        for window in self._windows_without_usual():
            if window.is_whole and steps[-1].number >= window.last + _STEPS_AFTER_A_WINDOW:
                window.after = self._usual([])

    def _find_stalls(self, steps: list[Step], level: Level, usual: Seconds, before: Step | None) -> None:
        by_number = {step.number: step for step in ([before] if before else []) + steps}
        for run in stalled_runs(steps, level):
            lost_s = float(lengths_of(run).sum()) - len(run) * level.median_s
            is_after_profile = bool(self._last_profiled) and run[0].number == self._last_profiled[-1].number + 1
            if is_after_profile and max(step.length_s for step in run) < _MOST_SLOWED_BY_PACKING * level.median_s:
                self._lost[PROFILING] += lost_s
                continue
            # A rank that stalls at the end of one step keeps the others waiting in the next.
            earlier = by_number.get(run[0].number - 1)
            excess = np.sum([step.phases - usual for step in ([earlier] if earlier else []) + run], 0)
            halfway_s = (level.median_s + max(step.length_s for step in run)) / 2
            first = next(step for step in run if step.length_s >= halfway_s)  # and not a slow step that came before it
            self._add_stall(Stall(first.number, first.start_s, lost_s, blame(excess, lost_s, self.in_order)), level)

    def _add_stall(self, stall: Stall, level: Level) -> None:
        self.stalled_s += stall.lost_s
        self.stalls.add(stall, level, self.count)
        if stall.blame in self.tallies or len(self.tallies) < _MOST_TALLIES:
            tally = self.tallies.setdefault(stall.blame, Tally())
            tally.count, tally.lost_s = tally.count + 1, tally.lost_s + stall.lost_s
            if len(tally.stalls) < _MOST_STEPS_IN_A_TALLY:
                tally.stalls.append(stall)
