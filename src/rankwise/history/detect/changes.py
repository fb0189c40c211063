"""Finds where a series moves to a new level: change-point detection.

A cut is an index at which a new level may start, and a segment is the run of points between two cuts.

1. Prepare. The values are scaled and rounded, so that those which differ only by floating-point error are equal. Most
   tests then use normal scores: the values that normal noise would have with the same ranks. That makes every kind of
   steady noise look alike, and gives an outlier little weight.
2. Propose cuts, generously. First come the plain jumps. Then each segment is split at its best step, or at both ends
   of its best bump (a level that comes and goes), and its parts are searched in turn. This is binary segmentation.
3. Place each cut where the points on either side agree best with that side's median.
4. Give each cut a p-value from its two neighbouring segments alone. So a change is judged by the noise around it, and
   a huge one elsewhere cannot hide it. The p-value allows for the search over many places, and for autocorrelation.
5. Prune. Drop each cut that is not significant and is weaker than its neighbours, and go back to 3 until all hold.
6. Describe. Leave out the steps that are small beside the noise, and mark as gradual those that a slope fits better.

tests/history/test_changes_example.py follows a small series through these steps. benchmarks/change_points.py measures
false alarms and misses, and is the check on any change to the constants here.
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
_MANTISSA_DECIMALS = 12  # values that agree this far differ only by floating-point error
_GOLDEN_FRACTION = 0.6180339887498949  # its multiples, modulo 1, spread evenly
_MAD_TO_SIGMA = 1.4826  # turns a median absolute deviation into a standard deviation, for normal noise
_EXACT_SCORES = 60  # at most, in each half of a segment's normal scores; the rest are interpolated

# Proposing. These only have to let every real change through, since pruning decides.
_JUMP_NOISE_QUANTILE = 0.7  # of the differences between neighbours
_JUMP_OVER_NOISE = 3
_STEP_Z_SQUARED = 9.0
_BUMP_Z_SQUARED = 17.0  # more than a step's, since both its ends are searched for
_BUMP_OVER_STEP = 1.5  # a bump is taken only if it explains this many times what the best step does
# On smoothed values, a step or bump must explain this many points' worth of the variance, or else this share of it.
_SMOOTH_STEP_POINTS, _SMOOTH_BUMP_POINTS, _SMOOTH_SHARE = 30, 50, 0.6
_PROPOSAL_SLACK = 10  # and its p-value must be within this many times `_ALPHA`
_AUTOCORRELATION_Z = 3.0  # a segment is cut anyway if its autocorrelation is this many standard errors over...
_AUTOCORRELATION_SLACK = 1.3  # ...this many times that of the series' noise

# Placing.
_LARGEST_VOTE = 0.6  # as a share of the step; a point right on a level votes 0.5
_CLEAR_STEP = 2  # times the noise; a smaller step is placed by ranks and not by votes

# Testing.
_ALPHA = 0.006  # the chance of a change in a steady series
_SHORTEST_NEAR_TEST = 10  # points on each side, for a cut to be tried again on its near points alone
_CLIP_QUANTILE, _CLIP_FACTOR = 0.95, 1.5  # residuals are clipped at this many times this quantile of their sizes
_SPIKE_DISTANCE = 1.5  # steps from midway between the levels, so a whole step beyond either
_LEAST_WITHOUT_SPIKES = 0.85  # the share of each side that must remain
_NO_OVERLAP_FACTOR = 2.5  # for the evidence from sides, where every point is on its own side

# Autocorrelation of the noise.
_DIFFERENCES_KEPT = 0.8  # the smallest ones; the others may be steps or spikes
_MOST_FROM_DIFFERENCES = 0.6
_MOST_AUTOCORRELATION = 0.8
_WEAK_AUTOCORRELATION = 0.25  # a smaller estimate may be luck, and loses a standard error

# Describing.
_SMALLEST_STEP = 0.75  # of the noise; every long real series wanders by less
_SLOPE_FITS_BETTER = 0.95  # a change is gradual if a line leaves under this share of the step's residuals


class ChangePoint(NamedTuple):
    start: int  # of the new level
    p_value: float  # the chance that a steady series shows one as clear
    gradual: bool  # a slope fits better than a step


class _CutStatistics(NamedTuple):
    """Three squares of z for one cut."""

    by_rank: float
    by_size: float  # of the step, against the scatter around the two levels
    by_side: float  # from which side of the midpoint between the levels each point is on


def change_points(values: Iterable[float | None]) -> list[int]:
    """The indices at which a new level starts. A steady drift has none, and None and NaN are passed over."""
    try:
        series = np.asarray(values if isinstance(values, np.ndarray) else list(values), float)
    except (TypeError, ValueError, OverflowError) as error:
        raise RankwiseError(f"change_points takes a sequence of numbers: {error}.") from None
    if series.ndim != 1 or len(series) > MOST_POINTS:
        raise RankwiseError(f"change_points takes one series of up to {MOST_POINTS:,} numbers, not {series.shape}.")
    known = np.flatnonzero(np.isfinite(series))
    return [int(known[change.start]) for change in changes(series[known]) if not change.gradual]


def changes(values: Floats) -> list[ChangePoint]:
    """Every change of level, gradual ones included. The values must be finite."""
    if _cannot_change(values):
        return []
    values = values / np.abs(values).max()
    mantissa, exponent = np.frexp(values)
    segmenter = Segmenter(np.ldexp(mantissa.round(_MANTISSA_DECIMALS), exponent))
    p_values = segmenter.prune(segmenter.propose())
    found = []
    for start, cut, end in _cuts_with_neighbours([0, *p_values, len(values)]):
        left, right = values[start:cut], values[cut:end]
        residuals = np.abs(np.concatenate([left - median(left), right - median(right)]))
        if abs(median(right) - median(left)) > _SMALLEST_STEP * _MAD_TO_SIGMA * median(residuals):
            gradual = np.abs(_residuals_from_line(values[start:end])).sum() < _SLOPE_FITS_BETTER * residuals.sum()
            found.append(ChangePoint(cut, p_values[cut], bool(gradual)))
    return found


class Segmenter:
    """Proposes, places and prunes the cuts of one series. It remembers its tests, since pruning repeats most of them.

    `edges` are the cuts with 0 before them and the series' length after them. A cut is given as `start, cut, end`, with
    the far ends of its two segments.
    """

    def __init__(self, values: Floats) -> None:
        self._values = values
        # Ties are broken evenly along the series, which gives every kind of steady noise the same ranks.
        tie_breakers = np.arange(len(values)) * _GOLDEN_FRACTION % 1
        self._ranks = np.empty(len(values), np.int64)
        self._ranks[np.lexsort((tie_breakers, values))] = np.arange(len(values))
        self._autocorrelation = _autocorrelation_from_differences(values)
        self._statistics: dict[tuple[int, int, int], _CutStatistics] = {}
        self._lag_products: dict[tuple[int, int], float] = {}

    def propose(self) -> list[int]:
        """Every cut that might hold, in order."""
        cuts = _jumps(self._values)
        segments = list(pairwise([0, *cuts, len(self._values)]))
        while segments:
            start, end = segments.pop()
            found = [start + offset for offset in self._propose_within(start, end)]
            if len(found) == 1:
                found = [self._place(start, found[0], end)]
            if found:
                cuts += found
                segments += pairwise([start, *found, end])
        return sorted(cuts)

    def prune(self, cuts: list[int]) -> dict[int, float]:
        """The cuts that hold, each with its p-value."""
        edges = [0, *cuts, len(self._values)]
        unsettled = set(cuts)
        while len(edges) > 2:
            self._place_again(edges, unsettled)
            inflation = self._variance_inflation(edges)
            p_values = [self._p_value(start, cut, end, inflation) for start, cut, end in _cuts_with_neighbours(edges)]
            weak = _weakest_among_neighbours(p_values)
            if not weak:
                return {
                    cut: self._cautious_p_value(start, cut, end, inflation)
                    for start, cut, end in _cuts_with_neighbours(edges)
                }
            unsettled = {edges[index + side] for index in weak for side in (-1, 1)}
            edges = [edge for index, edge in enumerate(edges) if index not in weak]
        return {}

    def _scores(self, start: int, end: int) -> Floats:
        """The segment as it would be with the same ranks and normal noise."""
        scores = np.empty(end - start)
        scores[self._ranks[start:end].argsort()] = _normal_scores(end - start)
        return scores

    def _propose_within(self, start: int, end: int) -> list[int]:
        """One cut for a step, two for a bump, or none. They count from `start`."""
        if _cannot_change(self._values[start:end]):
            return []
        scores = self._scores(start, end)
        step, step_z_squared = _best_step(scores)
        bump, bump_z_squared = _best_bump(scores)
        inflation = _inflation_from(self._autocorrelation)
        if bump_z_squared > max(_BUMP_Z_SQUARED * inflation, _BUMP_OVER_STEP * step_z_squared):
            return bump
        if step_z_squared > _STEP_Z_SQUARED * inflation:
            return [step]
        if cuts := self._propose_by_size(start, end):
            return cuts
        # Many levels in turn show no single step, but make each point resemble the last. Any cut starts the search.
        length = end - start
        autocorrelation = _lag_product(scores) / length
        by_luck = _AUTOCORRELATION_SLACK * self._autocorrelation + _AUTOCORRELATION_Z / math.sqrt(length)
        return [step] if autocorrelation > by_luck else []

    def _propose_by_size(self, start: int, end: int) -> list[int]:
        """Ranks say little about a short level, however far off it is, so the values themselves are searched too."""
        smooth = _median_of_three(self._values[start:end])
        smooth -= smooth.mean()
        squares = float(smooth @ smooth)

        def explains_enough(explained: float, points: int) -> bool:
            return explained > squares * min(_SMOOTH_SHARE, points / (end - start)) > 0

        step, explained = _best_step(smooth)
        if explains_enough(explained, _SMOOTH_STEP_POINTS) and self._may_hold(start, start + step, end):
            return [step]
        bump, explained = _best_bump(smooth)
        if explains_enough(explained, _SMOOTH_BUMP_POINTS) and self._may_hold(start, start + bump[0], start + bump[1]):
            return bump
        return []

    def _may_hold(self, start: int, cut: int, end: int) -> bool:
        return self._p_value_within(start, self._place(start, cut, end), end, inflation=1) < _PROPOSAL_SLACK * _ALPHA

    def _place(self, start: int, cut: int, end: int) -> int:
        """The best place for a cut between the two levels that it now divides."""
        values = self._values[start:end]
        before, after = median(self._values[start:cut]), median(self._values[cut:end])
        if before == after:
            return cut
        noise = median(np.abs(np.diff(values)))
        if abs(after - before) < _CLEAR_STEP * noise:
            return start + _best_step(self._scores(start, end))[0]
        # Each point votes for the level that it is nearer to, and an outlier has hardly more say than any other.
        # Votes for the earlier level are negative, so their running total is lowest where that level ends.
        votes = np.clip((values - (before + after) / 2) / (after - before), -_LARGEST_VOTE, _LARGEST_VOTE)
        totals = votes.cumsum()[SHORTEST - 1 : len(values) - SHORTEST]
        return start + SHORTEST + int(totals.argmin())

    def _place_again(self, edges: list[int], unsettled: set[int]) -> None:
        """Moves, in place, the cuts that are unsettled or next to one that is."""
        indices = [
            index for index in range(1, len(edges) - 1) if not unsettled.isdisjoint(edges[index - 1 : index + 2])
        ]
        for _ in range(2):  # a cut that moves changes its neighbours' segments
            for index in indices:
                edges[index] = self._place(edges[index - 1], edges[index], edges[index + 1])

    def _variance_inflation(self, edges: list[int]) -> float:
        """From the autocorrelation that remains within the segments, where the noise wanders or drifts."""
        for start, end in pairwise(edges):
            if (start, end) not in self._lag_products:
                varies = self._values[start:end].min() < self._values[start:end].max()
                self._lag_products[start, end] = _lag_product(self._scores(start, end)) if varies else 0.0
        length, levels = len(self._values), len(edges) - 1
        observed = sum(self._lag_products[segment] for segment in pairwise(edges)) / length
        # Fitting a level takes some autocorrelation away, which this gives back.
        autocorrelation = observed + (1 + 3 * max(observed, 0)) * levels / length
        if autocorrelation < _WEAK_AUTOCORRELATION:
            autocorrelation -= (1 - autocorrelation) / math.sqrt(length)
        return _inflation_from(min(max(autocorrelation, 0), _MOST_AUTOCORRELATION))

    def _cautious_p_value(self, start: int, cut: int, end: int, inflation: float) -> float:
        """Among thousands of short series, some wander more than they seem to. That decides the smallest p-values.

        So the inflation is raised by up to four standard errors, and each p-value is weighted by how likely that is.
        """
        standard_error = 2 / math.sqrt(len(self._values))  # of the inflation's logarithm
        return max(
            self._p_value(start, cut, end, inflation * math.exp(z * standard_error)) * math.exp(-(z**2) / 2)
            for z in (0, 1, 2, 3, 4)
        )

    def _p_value(self, start: int, cut: int, end: int, inflation: float) -> float:
        """The longer side may hide another level, so a cut that seems weak is also tried on its near points alone."""
        p_value = self._p_value_within(start, cut, end, inflation)
        shorter = min(cut - start, end - cut)
        if p_value <= _ALPHA or shorter < _SHORTEST_NEAR_TEST:
            return p_value
        return min(p_value, self._p_value_within(cut - shorter, cut, cut + shorter, inflation))

    def _p_value_within(self, start: int, cut: int, end: int, inflation: float) -> float:
        if (start, cut, end) not in self._statistics:
            self._statistics[start, cut, end] = self._measure(start, cut, end)
        by_rank, by_size, by_side = self._statistics[start, cut, end]
        # The size is a square of Student's t, which this turns into about the square of z with the same tail.
        freedom = end - start - 2.5
        by_size = freedom * math.log1p(by_size / inflation / freedom)
        # Size counts only as far as the points keep to their own sides, which two-valued noise does not.
        z_squared = max(by_rank / inflation, min(by_size, by_side))
        return math.erfc(math.sqrt(z_squared / 2)) * self._places_tried(start, cut, end, z_squared)

    def _places_tried(self, start: int, cut: int, end: int, z_squared: float) -> float:
        """The correction for multiple comparisons: the cut was the best of about this many independent ones."""
        length, left, right = len(self._values), cut - start, end - cut
        places = 1 + z_squared * math.log(length / SHORTEST - 1)
        # There were more where the shorter level's other end was searched for too, and is not an end of the series.
        if (left <= right and start > 0) or (right <= left and end < length):
            places *= 1 + length / min(left, right)
        return places

    def _measure(self, start: int, cut: int, end: int) -> _CutStatistics:
        left, right, length = self._values[start:cut], self._values[cut:end], end - start
        left_score = float(self._scores(start, end)[: len(left)].sum())
        by_rank = left_score**2 / _effective_size(left, right) * (length - 1) / length
        before, after = median(left), median(right)
        if before == after:
            return _CutStatistics(by_rank, by_size=0.0, by_side=0.0)
        left, right = _without_spikes(left, right, before, after)
        return _CutStatistics(
            by_rank,
            by_size=_size_statistic(left, right, before, after),
            by_side=_side_statistic(left, right, middle=(before + after) / 2),
        )


def _cannot_change(values: Floats) -> bool:
    return bool(len(values) < 2 * SHORTEST or values.min() == values.max())


def _cuts_with_neighbours(edges: list[int]) -> Iterable[tuple[int, int, int]]:
    return zip(edges, edges[1:], edges[2:], strict=False)


def _weakest_among_neighbours(p_values: list[float]) -> set[int]:
    """The positions, among the edges, of the cuts to drop.

    Of two neighbours only the weaker goes, since the other may be clear without it.
    """
    by_edge = [0.0, *p_values, 0.0]
    return {
        index
        for index in range(1, len(by_edge) - 1)
        if by_edge[index] > max(_ALPHA, by_edge[index - 1]) and by_edge[index] >= by_edge[index + 1]
    }


@lru_cache(maxsize=1024)
def _normal_scores(length: int) -> Floats:
    """What a sorted sample of normal noise is expected to be, by Blom's formula, with mean 0 and deviation 1."""
    # The exact ones lie closest together in the tail, where the curve bends most. The upper half mirrors the lower.
    lower_ranks = np.unique(np.geomspace(1, (length + 1) / 2, _EXACT_SCORES).round())
    lower_scores = np.array([NormalDist().inv_cdf((rank - 0.375) / (length + 0.25)) for rank in lower_ranks])
    exact_ranks = np.concatenate([lower_ranks, length + 1 - lower_ranks[::-1]])
    exact_scores = np.concatenate([lower_scores, -lower_scores[::-1]])
    exact_ranks, distinct = np.unique(exact_ranks, return_index=True)  # the middle may be in both halves
    scores = np.interp(np.arange(1, length + 1), exact_ranks, exact_scores[distinct])
    return (scores - scores.mean()) / scores.std()


def _best_step(centred: Floats) -> tuple[int, float]:
    """The cut that explains the most of the sum of squares, and how much. For normal scores, that is z squared."""
    length = len(centred)
    left_lengths = np.arange(SHORTEST, length - SHORTEST + 1)
    left_sums = centred.cumsum()[SHORTEST - 1 : length - SHORTEST]
    explained = left_sums**2 * (length / (left_lengths * (length - left_lengths)))
    best = int(explained.argmax())
    return best + SHORTEST, float(explained[best])


def _best_bump(centred: Floats) -> tuple[list[int], float]:
    """The two ends of the run that stands out most from the rest, and how much of the sum of squares it explains."""
    length = len(centred)
    running = np.concatenate([[0], centred.cumsum()])
    best_cuts: list[int] = []
    most_explained = 0.0
    width = SHORTEST + 1
    while width <= min(length // 2, length - 2 * SHORTEST):
        # The sum of each window of this width that leaves room for a level on both sides.
        last_end = length - SHORTEST
        sums = np.abs(running[SHORTEST + width : last_end + 1] - running[SHORTEST : last_end + 1 - width])
        window = int(sums.argmax())
        explained = sums[window] ** 2 * length / (width * (length - width))
        if explained > most_explained:
            best_cuts, most_explained = [SHORTEST + window, SHORTEST + window + width], explained
        width += (width + 1) // 2  # rough widths will do, since each cut is placed again
    return best_cuts, most_explained


def _jumps(values: Floats) -> list[int]:
    """Where three points stand far from the three before. It finds a level that comes and goes, as ranks cannot."""
    usual_difference = np.sort(np.abs(np.diff(values)))[int(_JUMP_NOISE_QUANTILE * (len(values) - 1))]
    # Of each window of three points. The window [:-3] is followed directly by the window [3:].
    low = np.minimum(np.minimum(values[:-2], values[1:-1]), values[2:])
    high = np.maximum(np.maximum(values[:-2], values[1:-1]), values[2:])
    ranges = high - low
    gaps = np.maximum(low[3:] - high[:-3], low[:-3] - high[3:])
    noise = np.maximum(usual_difference, np.maximum(ranges[3:], ranges[:-3]))
    cuts: list[int] = []
    for cut in np.flatnonzero(gaps > _JUMP_OVER_NOISE * noise) + 3:
        if not cuts or cut >= cuts[-1] + SHORTEST:
            cuts.append(int(cut))
    return cuts


def _median_of_three(values: Floats) -> Floats:
    """A running median, which removes lone spikes and keeps steps sharp. Each end repeats its neighbour."""
    before, middle, after = values[:-2], values[1:-1], values[2:]
    medians = np.maximum(np.minimum(before, middle), np.minimum(np.maximum(before, middle), after))
    return np.concatenate([medians[:1], medians, medians[-1:]])


def _lag_product(scores: Floats) -> float:
    """Divided by their number, this is the autocorrelation of normal scores at lag 1."""
    return float(scores[1:] @ scores[:-1])


def _inflation_from(autocorrelation: float) -> float:
    """How many points it takes to say as much as one independent point."""
    return (1 + autocorrelation) / (1 - autocorrelation)


def _autocorrelation_from_differences(values: Floats) -> float:
    """A low estimate, for use before any cut is known. It comes from differences, which steps barely touch.

    With an autocorrelation of r, differences at lag 2 have 1 + r times the variance of those at lag 1.
    """
    kept = int(_DIFFERENCES_KEPT * (len(values) - 2))
    at_lag_1 = np.sort(np.abs(values[1:] - values[:-1]))[:kept]
    at_lag_2 = np.sort(np.abs(values[2:] - values[:-2]))[:kept]
    squares = float(at_lag_1 @ at_lag_1)
    if not squares:
        return 0.0
    estimate = float(at_lag_2 @ at_lag_2) / squares - 1
    by_luck = 2 / math.sqrt(len(values))
    return min(max(estimate - by_luck, 0), _MOST_FROM_DIFFERENCES)


def _without_spikes(left: Floats, right: Floats, before: float, after: float) -> tuple[Floats, Floats]:
    """A few points that are far from both levels, while the rest keep close, speak for neither."""
    middle, step = (before + after) / 2, abs(after - before)
    kept_left = left[np.abs(left - middle) < _SPIKE_DISTANCE * step]
    kept_right = right[np.abs(right - middle) < _SPIKE_DISTANCE * step]
    if len(kept_left) < _LEAST_WITHOUT_SPIKES * len(left) or len(kept_right) < _LEAST_WITHOUT_SPIKES * len(right):
        return left, right
    rest_keep_close = max(np.abs(kept_left - before).max(), np.abs(kept_right - after).max()) < step / 3
    return (kept_left, kept_right) if rest_keep_close else (left, right)


def _effective_size(left: Floats, right: Floats) -> float:
    """The difference of the two means is as precise as one mean of this many points."""
    return len(left) * len(right) / (len(left) + len(right))


def _size_statistic(left: Floats, right: Floats, before: float, after: float) -> float:
    """The square of Student's t for two samples, with outliers clipped. `before` and `after` are their medians."""
    length = len(left) + len(right)
    residuals = np.concatenate([left - before, right - after])
    bound = _CLIP_FACTOR * np.sort(np.abs(residuals))[int(_CLIP_QUANTILE * (length - 1) + 0.5)]
    residuals = residuals.clip(-bound, bound)
    left_mean, right_mean = float(residuals[: len(left)].mean()), float(residuals[len(left) :].mean())
    squares = float(residuals @ residuals) - len(left) * left_mean**2 - len(right) * right_mean**2
    # Between the medians or between the clipped means, whichever is less.
    step = min(abs(after - before), abs(after + right_mean - before - left_mean))
    variance = max(squares / (length - 2), 1e-30 * step**2, 1e-300)  # the floors keep a series with no noise finite
    return step**2 * _effective_size(left, right) / variance


def _side_statistic(left: Floats, right: Floats, middle: float) -> float:
    """How strongly being above `middle` goes with being on one side of the cut."""
    left_above, right_above = int((left > middle).sum()), int((right > middle).sum())
    statistic = _g_statistic(left_above, len(left) - left_above, right_above, len(right) - right_above)
    no_overlap = (left_above, right_above) in ((0, len(right)), (len(left), 0))
    return statistic * _NO_OVERLAP_FACTOR if no_overlap else statistic


def _g_statistic(a: int, b: int, c: int, d: int) -> float:
    """Of the G-test of independence, for the table of counts with the rows (a, b) and (c, d)."""
    cells_and_total = (a, b, c, d, a + b + c + d)
    margins = (a + b, c + d, a + c, b + d)
    terms = [number * math.log(number) for number in cells_and_total if number]
    terms += [-number * math.log(number) for number in margins if number]
    return 2 * sum(terms)


def _residuals_from_line(values: Floats) -> Floats:
    """What a least-squares line leaves."""
    positions = np.arange(len(values)) - (len(values) - 1) / 2
    return values - values.mean() - positions * (positions @ values) / (positions @ positions)
