"""Finds where a series moves to a new level.

Cuts are proposed generously, and then the weakest is dropped until each that remains tells its two neighbouring
stretches apart. So a change is judged by the noise around it, and a huge one elsewhere cannot hide it.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Floats, median
from rankwise.core.errors import RankwiseError

SHORTEST = 3  # a level has at least this many points; fewer are outliers
MOST_POINTS = 1_000_000
_ALARM = 0.006  # the chance of a change in a steady series
# What makes a stretch worth cutting: the square of z for a step and for a bump, and z for its points' dependence.
_STEP, _BUMP, _DEPENDENCE = 9.0, 17.0, 3.0
_MOST_DEPENDENCE = 0.8
_SMALLEST_STEP = 0.75  # of the noise; every long real series wanders by less


class ChangePoint(NamedTuple):
    start: int  # of the new level
    chance: float  # that a steady series shows one as clear
    gradual: bool  # a slope fits better than a step


def change_points(values: Iterable[float | None]) -> list[int]:
    """The indices at which a new level starts. A steady drift has none, and None and NaN are passed over."""
    try:
        series = np.asarray(values if isinstance(values, np.ndarray) else list(values), float)
    except (TypeError, ValueError, OverflowError) as error:
        raise RankwiseError(f"change_points takes a sequence of numbers: {error}.") from None
    if series.ndim != 1 or len(series) > MOST_POINTS:
        raise RankwiseError(f"change_points takes one series of up to {MOST_POINTS:,} numbers, not {series.shape}.")
    known = np.flatnonzero(np.isfinite(series))
    return [int(known[each.start]) for each in changes(series[known]) if not each.gradual]


def changes(values: Floats) -> list[ChangePoint]:
    if len(values) < 2 * SHORTEST or values.min() == values.max():
        return []
    values = values / np.abs(values).max()
    # Values that differ only by rounding are equal.
    mantissa, exponent = np.frexp(values)
    series = _Series(np.ldexp(mantissa.round(12), exponent))
    kept = series.prune(series.propose())
    edges = [0, *kept, len(values)]
    found = (_described(values[start:end], start, cut, kept[cut]) for start, cut, end in _threes(edges))
    return [each for each in found if each]


def _threes(edges: list[int]) -> Iterable[tuple[int, int, int]]:
    return zip(edges, edges[1:], edges[2:], strict=False)


def _described(values: Floats, start: int, cut: int, chance: float) -> ChangePoint | None:
    left, right = values[: cut - start], values[cut - start :]
    errors = np.abs(np.concatenate([left - median(left), right - median(right)]))
    if abs(median(right) - median(left)) <= _SMALLEST_STEP * 1.4826 * median(errors):
        return None
    places = np.arange(len(values)) - (len(values) - 1) / 2
    off_line = values - values.mean() - places * (places @ values) / (places @ places)
    return ChangePoint(cut, chance, bool(np.abs(off_line).sum() < 0.95 * errors.sum()))


@lru_cache(maxsize=1024)
def _normal_scores(length: int) -> Floats:
    places = np.unique(np.geomspace(1, (length + 1) / 2, 60).round())
    scores = np.array([NormalDist().inv_cdf((place - 0.375) / (length + 0.25)) for place in places])
    knots = np.concatenate([places, length + 1 - places[::-1]])
    knots, first = np.unique(knots, return_index=True)
    full = np.interp(np.arange(1, length + 1), knots, np.concatenate([scores, -scores[::-1]])[first])
    return (full - full.mean()) / full.std()


def _best_step(centred: Floats) -> tuple[int, float]:
    """The cut that explains the most squares, and how many."""
    length = len(centred)
    left = np.arange(SHORTEST, length - SHORTEST + 1)
    gain = centred.cumsum()[SHORTEST - 1 : length - SHORTEST] ** 2 * (length / (left * (length - left)))
    best = int(gain.argmax())
    return best + SHORTEST, float(gain[best])


def _best_bump(scores: Floats) -> tuple[list[int], float]:
    """The stretch that stands out most from the rest on both sides."""
    length, sums = len(scores), np.concatenate([[0], scores.cumsum()])
    best: tuple[list[int], float] = ([], 0.0)
    width = SHORTEST + 1
    while width <= min(length // 2, length - 2 * SHORTEST):
        inside = np.abs(sums[SHORTEST + width : length - SHORTEST + 1] - sums[SHORTEST : length - SHORTEST + 1 - width])
        start = int(inside.argmax())
        if (gain := inside[start] ** 2 * length / (width * (length - width))) > best[1]:
            best = ([start + SHORTEST, start + SHORTEST + width], gain)
        width += (width + 1) // 2
    return best


def _jumps(values: Floats) -> list[int]:
    """Where three points stand far from the three before. It finds a level that comes and goes, as ranks cannot."""
    usual = np.sort(np.abs(np.diff(values)))[int(0.7 * (len(values) - 1))]
    low, high = (end(end(values[:-2], values[1:-1]), values[2:]) for end in (np.minimum, np.maximum))
    gaps = np.maximum(low[3:] - high[:-3], low[:-3] - high[3:])
    cuts: list[int] = []
    for cut in np.flatnonzero(gaps > 3 * np.maximum(usual, np.maximum((high - low)[3:], (high - low)[:-3]))) + 3:
        if not cuts or cut >= cuts[-1] + SHORTEST:
            cuts.append(int(cut))
    return cuts


def _wander(values: Floats) -> float:
    """A low estimate of how far each point follows the last. It comes from differences, which steps barely touch."""
    near, far = (np.sort(np.abs(values[lag:] - values[:-lag]))[: int(0.8 * (len(values) - 2))] for lag in (1, 2))
    if not (squares := float(near @ near)):
        return 0.0
    return min(max(float(far @ far) / squares - 1 - 2 / math.sqrt(len(values)), 0), 0.6)


def _without_spikes(left: Floats, right: Floats, before: float, after: float) -> tuple[Floats, Floats]:
    """A few points that are far from both levels, while the rest keep close, speak for neither."""
    middle, step = (before + after) / 2, abs(after - before)
    kept = [side[np.abs(side - middle) < 1.5 * step] for side in (left, right)]
    if any(len(own) < 0.85 * len(side) for own, side in zip(kept, (left, right), strict=True)):
        return left, right
    close = max(np.abs(kept[0] - before).max(), np.abs(kept[1] - after).max()) < step / 3
    return (kept[0], kept[1]) if close else (left, right)


def _table_evidence(*cells: int) -> float:
    """The G statistic of a table of two by two."""
    a, b, c, d = cells
    signed = ((1, (a, b, c, d, a + b + c + d)), (-1, (a + b, c + d, a + c, b + d)))
    return 2 * sum(sign * each * math.log(each) for sign, group in signed for each in group if each)


class _Series:
    def __init__(self, values: Floats) -> None:
        self.values = values
        # Ties are broken evenly along the series, which gives every kind of steady noise the same ranks.
        order = np.lexsort((np.arange(len(values)) * 0.6180339887498949 % 1, values))
        self.ranks = np.empty(len(values), np.int64)
        self.ranks[order] = np.arange(len(values))
        self._wander = _wander(values)
        self._measured: dict[tuple[int, int, int], tuple[float, float, float]] = {}
        self._lagged: dict[tuple[int, int], float] = {}

    def scores(self, start: int, end: int) -> Floats:
        """The stretch as it would be with the same ranks and normal noise."""
        scores = np.empty(end - start)
        scores[self.ranks[start:end].argsort()] = _normal_scores(end - start)
        return scores

    def propose(self) -> list[int]:
        cuts = _jumps(self.values)
        stretches = list(pairwise([0, *cuts, len(self.values)]))
        while stretches:
            start, end = stretches.pop()
            if found := [start + each for each in self._cuts_within(start, end)]:
                if len(found) == 1:
                    found = [self.locate(start, found[0], end)]
                cuts += found
                stretches += pairwise([start, *found, end])
        return sorted(cuts)

    def _cuts_within(self, start: int, end: int) -> list[int]:
        values, length = self.values[start:end], end - start
        if length < 2 * SHORTEST or values.min() == values.max():
            return []
        scores = self.scores(start, end)
        (step, step_gain), (bump, bump_gain) = _best_step(scores), _best_bump(scores)
        inflation = (1 + self._wander) / (1 - self._wander)
        if bump_gain > max(_BUMP * inflation, 1.5 * step_gain):
            return bump
        if step_gain > _STEP * inflation:
            return [step]
        # Ranks say little about a short level, however far off it is, or about many levels in turn.
        before, own, after = values[:-2], values[1:-1], values[2:]
        smooth = np.maximum(np.minimum(before, own), np.minimum(np.maximum(before, own), after))
        smooth = np.concatenate([smooth[:1], smooth, smooth[-1:]])
        smooth -= smooth.mean()
        cut, gain = _best_step(smooth)
        squares = float(smooth @ smooth)
        if gain > squares * min(0.6, 30 / length) > 0 and self._may_hold(start, start + cut, end):
            return [cut]
        bump, gain = _best_bump(smooth)
        if gain > squares * min(0.6, 50 / length) > 0 and self._may_hold(start, start + bump[0], start + bump[1]):
            return bump
        dependence = float(scores[1:] @ scores[:-1]) / length
        return [step] if dependence > 1.3 * self._wander + _DEPENDENCE / math.sqrt(length) else []

    def _may_hold(self, start: int, cut: int, end: int) -> bool:
        return self._chance_within(start, self.locate(start, cut, end), end, 1) < 10 * _ALARM

    def locate(self, start: int, cut: int, end: int) -> int:
        """Each point votes for the level that it is nearer to, and an outlier has no more say than any other."""
        before, after = median(self.values[start:cut]), median(self.values[cut:end])
        if before == after:
            return cut
        votes = np.clip((self.values[start:end] - (before + after) / 2) / (after - before), -0.6, 0.6)
        noise = median(np.abs(np.diff(self.values[start:end])))
        if abs(after - before) < 2 * noise:
            return start + _best_step(self.scores(start, end))[0]
        return start + SHORTEST + int(votes.cumsum()[SHORTEST - 1 : end - start - SHORTEST].argmin())

    def prune(self, cuts: list[int]) -> dict[int, float]:
        """The cuts that hold, each with its chance."""
        edges = [0, *cuts, len(self.values)]
        moved = set(cuts)
        while len(edges) > 2:
            for at in [at for at in range(1, len(edges) - 1) if not moved.isdisjoint(edges[at - 1 : at + 2])] * 2:
                edges[at] = self.locate(*edges[at - 1 : at + 2])
            inflation = self._inflation(edges)
            chances = [0.0, *(self._chance(*three, inflation) for three in _threes(edges)), 0.0]
            # Of neighbours only the weaker goes, since the other may be clear without it.
            weak = {
                at
                for at in range(1, len(edges) - 1)
                if chances[at] > max(_ALARM, chances[at - 1]) and chances[at] >= chances[at + 1]
            }
            if not weak:
                return {three[1]: self._cautious_chance(*three, inflation) for three in _threes(edges)}
            moved = {edges[at + side] for at in weak for side in (-1, 1)}
            edges = [edge for at, edge in enumerate(edges) if at not in weak]
        return {}

    def _inflation(self, edges: list[int]) -> float:
        """How many points it takes to say as much as one independent point, where noise wanders or drifts."""
        for start, end in pairwise(edges):
            if (start, end) not in self._lagged:
                scores = self.scores(start, end)
                varies = self.values[start:end].min() < self.values[start:end].max()
                self._lagged[start, end] = float(scores[1:] @ scores[:-1]) if varies else 0.0
        length, levels = len(self.values), len(edges) - 1
        seen = sum(self._lagged[each] for each in pairwise(edges)) / length
        unbiased = seen + (1 + 3 * max(seen, 0)) * levels / length  # fitting a level takes dependence away
        doubt = max(0.0, 1 - unbiased) / math.sqrt(length)
        dependence = min(max(unbiased - doubt * (unbiased < 0.25), 0), _MOST_DEPENDENCE)
        return (1 + dependence) / (1 - dependence)

    def _cautious_chance(self, start: int, cut: int, end: int, inflation: float) -> float:
        """Among thousands of short series, some wander more than they seem to. That decides the smallest chances."""
        doubt = 2 / math.sqrt(len(self.values))  # the standard error of the inflation's logarithm
        return max(
            self._chance(start, cut, end, inflation * math.exp(errors * doubt)) * math.exp(-(errors**2) / 2)
            for errors in (0, 1, 2, 3, 4)
        )

    def _chance(self, start: int, cut: int, end: int, inflation: float) -> float:
        """The longer side may hide another level, so a cut that seems weak is also tried on its near part alone."""
        whole, reach = self._chance_within(start, cut, end, inflation), min(cut - start, end - cut)
        if whole <= _ALARM or reach < 10:
            return whole
        return min(whole, self._chance_within(cut - reach, cut, cut + reach, inflation))

    def _chance_within(self, start: int, cut: int, end: int, inflation: float) -> float:
        if (start, cut, end) not in self._measured:
            self._measured[start, cut, end] = self._measure(start, cut, end)
        by_rank, by_size, by_side = self._measured[start, cut, end]
        freedom = end - start - 2.5
        # Size counts only as far as the points keep to their own sides, which two-valued noise does not.
        evidence = max(by_rank / inflation, min(freedom * math.log1p(by_size / inflation / freedom), by_side))
        length = len(self.values)
        # It was the best of many places, and more so where the shorter level's other end was free as well.
        free = (start > 0 and cut - start <= end - cut) or (end < length and end - cut <= cut - start)
        places = 1 + evidence * math.log(length / SHORTEST - 1)
        places *= 1 + free * length / min(cut - start, end - cut)
        return math.erfc(math.sqrt(evidence / 2)) * places

    def _measure(self, start: int, cut: int, end: int) -> tuple[float, float, float]:
        """Three squares of z for a cut: from ranks, from the step's size, and from which side each point is on."""
        left, right, length = self.values[start:cut], self.values[cut:end], end - start
        weight = len(left) * len(right) / length
        by_rank = float(self.scores(start, end)[: len(left)].sum()) ** 2 / weight * (length - 1) / length
        before, after = median(left), median(right)
        if before == after:
            return by_rank, 0.0, 0.0
        left, right = _without_spikes(left, right, before, after)
        length = len(left) + len(right)
        weight = len(left) * len(right) / length
        errors = np.concatenate([left - before, right - after])
        bound = 1.5 * np.sort(np.abs(errors))[int(0.95 * (length - 1) + 0.5)]
        errors = errors.clip(-bound, bound)
        means = float(errors[: len(left)].mean()), float(errors[len(left) :].mean())
        squares = float(errors @ errors) - len(left) * means[0] ** 2 - len(right) * means[1] ** 2
        step = min(abs(after - before), abs(after + means[1] - before - means[0]))
        by_size = step**2 * weight / max(squares / (length - 2), 1e-30 * step**2, 1e-300)
        middle = (before + after) / 2
        above = int((left > middle).sum()), int((right > middle).sum())
        by_side = _table_evidence(above[0], len(left) - above[0], above[1], len(right) - above[1])
        apart = above in ((0, len(right)), (len(left), 0))
        return by_rank, by_size, by_side * (1 + 1.5 * apart)
