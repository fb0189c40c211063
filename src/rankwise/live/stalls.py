"""Finds stalls that recur, and tells them from the long steps that noise brings now and then.

A stall is a step, or a run of steps, that is far longer than the usual. Stalls are alike if they are in the same phase
and of about the same size. Three or more become a series if they cost enough of the time, and if noise is unlikely to
have put them there. That takes less if they come at even gaps. How often noise brings such a stall is taken from the
run so far, and where that has shown none, from a heavy tail beyond the steps' usual scatter.
"""

import math
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

from rankwise.live.blame import NAMED, Blame
from rankwise.live.levels import Level
from rankwise.live.steps import Step

_ALIKE = 1.6  # the ratio of two sizes
# A series costs this share of the time. One that costs 2% must not be missed for noise in measuring it.
_LEAST_SHARE = 0.016
_FEWEST, _MOST_COMPARED = 3, 12
_GAP_TOLERANCE = 0.05  # for gaps in time. Gaps in steps must be equal
_MOST_CHANCE = 2e-6  # for each step
# A young run has not shown its noise yet. It is taken to stall by half a step this often, and by more as a tail allows.
_UNSEEN_RATE, _UNSEEN_RATE_IN_NAMED_PHASE = 0.002, 0.0001
_TAIL_SHARE, _TAIL_POWER = 0.1, 2
_CLASSES_PER_DOUBLING = 2
# A series has ended after this many of its gaps with no stall.
_GAPS_IF_EVEN, _GAPS_IF_UNEVEN = 2.5, 8.0
_MOST_STEPS_KEPT = 100


class Stall(NamedTuple):
    step: int
    start_s: float
    lost_s: float
    blame: Blame


@dataclass
class Series:
    first: Stall
    last: Stall
    detected_step: int
    is_even: bool
    count: int = 1
    lost_s: float = 0.0
    steps: list[int] = field(default_factory=list)  # the first few
    culprits: Counter[tuple[int, ...]] = field(default_factory=Counter)
    is_open: bool = True

    def add(self, stall: Stall) -> None:
        self.count += stall is not self.first
        self.last, self.lost_s = max(stall, self.last), self.lost_s + stall.lost_s
        self.culprits[stall.blame.ranks] += 1
        if len(self.steps) < _MOST_STEPS_KEPT:
            self.steps.append(stall.step)

    @property
    def size_s(self) -> float:
        return self.lost_s / self.count

    @property
    def period_s(self) -> float:
        return (self.last.start_s - self.first.start_s) / (self.count - 1)

    @property
    def period_steps(self) -> float:
        return (self.last.step - self.first.step) / (self.count - 1)

    @property
    def ranks(self) -> tuple[int, ...] | None:
        """None if they differ from one time to the next."""
        ranks, times = self.culprits.most_common(1)[0]
        return ranks if times >= 0.75 * self.count else None

    @property
    def takes_turns(self) -> bool:
        return self.ranks is None and self.culprits[()] < self.count / 4


def stalled_runs(steps: list[Step], level: Level) -> Iterator[list[Step]]:
    limit_s = level.stall_s
    for stalls, run in groupby(steps, key=lambda step: step.length_s > limit_s):
        if stalls:
            yield list(run)


class Stalls:
    def __init__(self) -> None:
        self.series: list[Series] = []
        self._open: list[Series] = []
        self._recent: list[Stall] = []  # that are in no series, and could still begin one
        # Every stall in no series, by its size's class: for each phase, and for each phase and first rank.
        self._seen: dict[tuple[int, ...], Counter[int]] = {}

    def add(self, stall: Stall, level: Level, steps_so_far: int) -> None:
        for series in self._open:
            if _belongs(stall, series):
                series.add(stall)
                return
        # One that is too old to make a series with its like today is too old for good.
        self._recent = [
            earlier
            for earlier in self._recent
            if stall.start_s - earlier.start_s < _MOST_COMPARED * earlier.lost_s / _LEAST_SHARE
        ]
        insort(self._recent, stall)  # those of profiled steps come a little early
        self._count(stall, 1)
        for members, is_even in self._candidates(stall):
            if _share(members) >= _LEAST_SHARE and self._chance(members, is_even, level, steps_so_far) < _MOST_CHANCE:
                self._begin(members, is_even)
                return

    def close_ended(self, now: Step) -> None:
        for series in self._open:
            gaps = _GAPS_IF_EVEN if series.is_even else _GAPS_IF_UNEVEN
            is_overdue = now.end_s - series.last.start_s > gaps * series.period_s
            series.is_open = not (is_overdue and now.number - series.last.step > gaps * series.period_steps)
        self._open = [series for series in self._open if series.is_open]

    def _begin(self, members: list[Stall], is_even: bool) -> None:
        series = Series(first=members[0], last=members[0], detected_step=members[-1].step, is_even=is_even)
        for member in members:
            series.add(member)
            self._recent.remove(member)
            self._count(member, -1)
        self.series.append(series)
        self._open.append(series)

    def _count(self, stall: Stall, change: int) -> None:
        for key in {_key(stall, by_rank=False), _key(stall, by_rank=True)}:
            self._seen.setdefault(key, Counter())[_size_class(stall.lost_s)] += change

    def _candidates(self, newest: Stall) -> Iterator[tuple[list[Stall], bool]]:
        """Sets of alike stalls that end with the newest, each with whether its gaps are even."""
        alike = [stall for stall in self._recent if _is_alike(stall, newest.blame.column, newest.lost_s)]
        if len(alike) < _FEWEST:
            return
        same_ranks = [stall for stall in alike if stall.blame.ranks == newest.blame.ranks]
        for stalls in (same_ranks, alike):
            for chain in _even_chains(stalls[-3 * _MOST_COMPARED :]):
                yield chain, True
        # With uneven gaps, a different rank each time is how noise looks, unless the phase gives the cause.
        stalls = alike if newest.blame.column in NAMED else same_ranks
        for number in range(min(len(stalls), _MOST_COMPARED), _FEWEST - 1, -1):
            yield stalls[-number:], False

    def _chance(self, members: list[Stall], is_even: bool, level: Level, steps_so_far: int) -> float:
        """That noise ends such a set of stalls at any one step."""
        rate, others = self._noise_rate(members, level, steps_so_far), len(members) - 1
        # Each size allows gaps up to this, and any of them would have been taken.
        longest_gap = fmean(stall.lost_s for stall in members) / _LEAST_SHARE / level.mean_s
        if not is_even:
            span = max(members[-1].step - members[0].step, others * longest_gap / 4)
            return rate * (rate * span) ** others / math.factorial(others)
        gaps = [later.step - earlier.step for earlier, later in pairwise(members)]
        width = 1 if len(set(gaps)) == 1 else 2 * _GAP_TOLERANCE * max(gaps) + 1
        return rate * (rate * longest_gap) * (rate * width) ** (others - 1)

    def _noise_rate(self, members: list[Stall], level: Level, steps_so_far: int) -> float:
        """For each step, of stalls like these or larger."""
        size_s = min(stall.lost_s for stall in members)
        by_rank = len({stall.blame.ranks for stall in members}) == 1
        least_class = _size_class(size_s / _ALIKE)
        sizes = self._seen[_key(members[-1], by_rank)]
        seen = sum(times for size_class, times in sizes.items() if size_class >= least_class) - len(members)
        unseen = _UNSEEN_RATE_IN_NAMED_PHASE if members[-1].blame.column in NAMED else _UNSEEN_RATE
        return max(
            seen / steps_so_far,
            unseen * (level.median_s / 2 / size_s) ** _TAIL_POWER if size_s > level.median_s / 2 else unseen,
            _TAIL_SHARE * (level.tail_s / size_s) ** _TAIL_POWER,
        )


def _key(stall: Stall, by_rank: bool) -> tuple[int, ...]:
    return (stall.blame.column, *(stall.blame.ranks or (-1,))[:by_rank])


def _size_class(seconds: float) -> int:
    return math.floor(_CLASSES_PER_DOUBLING * math.log2(seconds))


def _is_alike(stall: Stall, column: int, size_s: float, ratio: float = _ALIKE) -> bool:
    return stall.blame.column == column and 1 / ratio < stall.lost_s / size_s < ratio


def _belongs(stall: Stall, series: Series) -> bool:
    """A stall in the same phase joins if it has the series' ranks, or comes just when the next is due."""
    if not _is_alike(stall, series.first.blame.column, series.size_s, 2 * _ALIKE):
        return False
    is_due = abs(stall.step - series.last.step - series.period_steps) <= _GAP_TOLERANCE * series.period_steps
    has_its_ranks = series.ranks in (None, stall.blame.ranks)
    if series.is_even and stall.step - series.last.step < series.period_steps / 2:
        return has_its_ranks and _is_alike(stall, series.first.blame.column, series.size_s)
    return has_its_ranks or (series.is_even and is_due)


def _share(members: list[Stall]) -> float:
    period_s = (members[-1].start_s - members[0].start_s) / (len(members) - 1)
    return fmean(stall.lost_s for stall in members) / period_s if period_s > 0 else 0.0


def _even_chains(stalls: list[Stall]) -> Iterator[list[Stall]]:
    """For each gap back from the last stall, those that continue it. Others may lie between them."""
    for position in range(len(stalls) - 2, 0, -1):
        chain = [stalls[position], stalls[-1]]
        gap_steps, gap_s = chain[1].step - chain[0].step, chain[1].start_s - chain[0].start_s
        for earlier in reversed(stalls[:position]):
            is_on_time = abs(chain[0].start_s - earlier.start_s - gap_s) <= _GAP_TOLERANCE * gap_s
            if chain[0].step - earlier.step == gap_steps or is_on_time:
                chain.insert(0, earlier)
        if len(chain) >= _FEWEST:
            yield chain
