"""Turns changes of level into slowdowns, each with a beginning and perhaps an end."""

from dataclasses import dataclass

from rankwise.live.blame import Blame
from rankwise.live.levels import Change, Level
from rankwise.live.steps import Seconds, Step

# A slowdown has ended when no more than this share of it is left.
LEFT_WHEN_ENDED = 0.4
# A further rise is more of the same slowdown, unless it is sudden and this many times as large.
_NEW_IF_LARGER = 2.0
_SOON_STEPS = 200  # rises this close together are one, whichever phase grew most
_SAME_LEVEL = 1.05
_MOST_KEPT = 1000


@dataclass
class Slowdown:
    change: Change
    blame: Blame
    base_s: float  # what a step would take without it, and without any later slowdown
    increase_s: float
    is_gradual: bool
    last_rise: Change
    lost_s: float = 0.0
    end: tuple[int, float] | None = None  # its step and time

    @property
    def grown(self) -> Seconds:
        """By rank and column."""
        return self.last_rise.phases_after - self.change.phases_before

    def holds(self, first_step: int, last_step: int) -> bool:
        return self.change.step <= first_step and (self.end is None or last_step < self.end[0])


class Slowdowns:
    def __init__(self) -> None:
        self.all: list[Slowdown] = []
        self.open: list[Slowdown] = []
        self.recoveries: list[Change] = []
        self._dip: tuple[Change, int] | None = None  # a fall that ended no slowdown, and how many steps came before it

    def slower(self, change: Change, blame: Blame) -> None:
        dip, self._dip = self._dip, None
        if dip and change.after_s < _SAME_LEVEL * dip[0].before_s and change.step - dip[0].step < dip[1]:
            return  # a short spell of quick steps is over
        increase_s = change.after_s - change.before_s
        if same := next((slowdown for slowdown in reversed(self.open) if _continues(slowdown, change, blame)), None):
            same.increase_s, same.is_gradual, same.last_rise = same.increase_s + increase_s, True, change
        elif len(self.all) < _MOST_KEPT:
            slowdown = Slowdown(change, blame, change.before_s, increase_s, change.is_gradual, change)
            if change.is_gradual:
                slowdown.lost_s = increase_s * (change.detected_step - change.step) / 2
            self.all.append(slowdown)
            self.open.append(slowdown)

    def faster(self, change: Change, steps_before: int) -> None:
        if len(self.recoveries) < _MOST_KEPT:
            self.recoveries.append(change)
        self._dip = None if self.open else (change, steps_before)
        fall_s = change.before_s - change.after_s
        for slowdown in list(reversed(self.open)):
            # Of two slowdowns, the phases tell which has ended.
            cell = (list(slowdown.blame.ranks) or slice(None), slowdown.blame.column)
            left_s = (change.phases_after - slowdown.change.phases_before)[cell].mean()
            has_left_its_phase = left_s < LEFT_WHEN_ENDED * slowdown.grown[cell].mean()
            if has_left_its_phase and fall_s > (1 - LEFT_WHEN_ENDED) * slowdown.increase_s:
                self._close(slowdown, change.step, change.start_s)
        self._close_recovered(change.after_s, change.step, change.start_s)

    def settle(self, steps: list[Step], level: Level) -> None:
        if not self.open:
            return
        self._close_recovered(level.mean_s, steps[0].number, steps[0].start_s)
        if self.open:  # together they are the whole of the level's rise
            scale = (level.mean_s - self.open[0].base_s) / sum(slowdown.increase_s for slowdown in self.open)
            for slowdown in self.open if scale > 0 else ():
                slowdown.increase_s *= scale
        self.count_steps(len(steps))

    def count_steps(self, count: int) -> None:
        for slowdown in self.open:
            slowdown.lost_s += slowdown.increase_s * count

    def _close_recovered(self, level_s: float, step: int, time_s: float) -> None:
        for slowdown in list(reversed(self.open)):
            began = slowdown.change
            if level_s < slowdown.base_s + LEFT_WHEN_ENDED * (began.after_s - began.before_s):
                self._close(slowdown, step, time_s)

    def _close(self, slowdown: Slowdown, step: int, time_s: float) -> None:
        slowdown.end = (step, time_s)
        for other in self.open:
            other.base_s -= slowdown.increase_s if other.change.step > slowdown.change.step else 0
        self.open = [other for other in self.open if other is not slowdown]


def _continues(slowdown: Slowdown, change: Change, blame: Blame) -> bool:
    if blame.ranks != slowdown.blame.ranks:
        return False
    if change.is_gradual:
        return slowdown.is_gradual or blame == slowdown.blame
    is_soon = change.step - slowdown.last_rise.step <= _SOON_STEPS
    is_modest = change.after_s - change.before_s < _NEW_IF_LARGER * slowdown.increase_s
    return is_modest and (blame == slowdown.blame or (is_soon and slowdown.is_gradual))
