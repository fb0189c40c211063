"""Tests on a matrix of like things by steps: which rows are always higher, and which cells now and then."""

from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Floats, Mask, median, median_along, quantile
from rankwise.core.statistics import mean_along, t_quantile

# The chance that noise alone marks some row of one matrix.
_FALSE_ALARM = 0.002
# With few steps the t test wants the impossible. A gap of this many times the noise, in every step, is enough.
_DWARFS_THE_NOISE = 25
# Among more than a few rows, a high one must also be this many times as far from the middle as the low ones are.
_BEYOND_THE_LOW_ROWS, _FEW_ROWS = 5, 4
_NEARLY_EVERY_STEP = 0.8
_SPIKE_DEVIATIONS = 6
_LEAST_STEPS_FOR_NOISE = 3
_DEVIATIONS_AMONG_FEW = 4

# Any host is held up this long now and then: it is about one time slice of the operating system's scheduler.
HICCUP_NS = 5_000_000


class Persistent(NamedTuple):
    high: Mask  # by row
    effect: Floats  # by row: its usual excess over the typical row


class Spikes(NamedTuple):
    high: Mask  # by cell
    excess: Floats


class Noise(NamedTuple):
    deviation: float
    freedom: int

    def by_chance(self, rows: int, steps: Floats | int) -> Floats:
        """How far noise alone may put the highest of so many rows above the rest, on average over so many steps."""
        error = self.deviation * np.sqrt((1 + 1 / (rows - 1)) / np.maximum(steps, 1))
        return np.minimum(t_quantile(_FALSE_ALARM / rows, self.freedom) * error, _DWARFS_THE_NOISE * self.deviation)


def noise_of(matrix: Floats) -> Noise | None:
    """What is left in the cells once each step's and each row's level is taken out, with outliers clipped."""
    centred = matrix - median_along(matrix, 0)
    seen = ~np.isnan(centred) & ((~np.isnan(matrix)).sum(0) > 1)
    freedom = int(seen.sum() - seen.any(0).sum() - seen.any(1).sum() + 1)
    if seen.any(1).sum() < 2 or freedom < 1:
        return None
    residual = np.where(seen, centred - median_along(centred, 1)[:, None], np.nan)
    reach = 3 * quantile(np.abs(residual[seen]), 0.8)
    residual = np.clip(residual, -reach, reach)
    residual -= mean_along(residual, 0)
    residual -= mean_along(residual, 1)[:, None]
    return Noise(float(np.sqrt(np.nansum(residual**2) / freedom)), freedom)


def persistent(matrix: Floats, opens: Mask) -> Persistent:
    """Rows that exceed the others in nearly every step, by more than chance and than the others differ.

    Up to half of the rows may be high. The first step of a run need not agree, and cannot convict on its own.
    """
    if (noise := noise_of(matrix)) is None:
        return Persistent(np.zeros(len(matrix), bool), np.zeros(len(matrix)))
    seen = ~np.isnan(matrix) & ((~np.isnan(matrix)).sum(0) > 1)
    level = median_along(matrix - median_along(matrix, 0), 1)
    steps, usable = seen.sum(1), ~np.isnan(level)
    effect = np.nan_to_num(level - quantile(level[usable], 0.5))
    rows = int(usable.sum())
    natural = _BEYOND_THE_LOW_ROWS * median(-effect[effect < 0]) if rows > _FEW_ROWS else 0.0
    stands_out = (effect > natural) | _set_apart(effect, usable)
    high = stands_out & (effect > noise.by_chance(rows, steps)) & (effect > noise.deviation) & (steps > 1)

    others = median_along(matrix[usable & ~high], 0)
    late = matrix - others > effect[:, None] / 3
    judged = seen & ~np.isnan(others) & (late | ~opens)
    steady = (late.sum(1) >= _NEARLY_EVERY_STEP * judged.sum(1)) & (late.sum(1) > 1) & (late & ~opens).any(1)
    return Persistent(high & steady, effect)


def above_the_quickest(matrix: Floats, opens: Mask, least_gap: float) -> Persistent:
    """Rows that lastingly exceed the quickest quarter of the rows by the gap, and by more than chance.

    Where most rows are slow, or each is slower than the next, none stands out from the middle, and this finds them.
    """
    level = median_along(matrix - median_along(matrix, 0), 1)
    usable = ~np.isnan(level)
    if (noise := noise_of(matrix)) is None or usable.sum() < 3 or (~opens).sum() < _LEAST_STEPS_FOR_NOISE:
        return Persistent(np.zeros(len(matrix), bool), np.zeros(len(matrix)))
    quick = np.sort(level[usable])[(usable.sum() - 1) // 4]
    effect, seen = np.nan_to_num(level - quick), ~np.isnan(matrix) & ~opens
    high = effect > np.maximum(least_gap, 2 * noise.by_chance(int(usable.sum()), seen.sum(1)))
    late = (matrix - median_along(matrix[level <= quick], 0) > effect[:, None] / 3) & seen
    return Persistent(high & (late.sum(1) >= _NEARLY_EVERY_STEP * seen.sum(1)), effect)


def _set_apart(effect: Floats, usable: Mask) -> Mask:
    """The rows above a gap that is wider than the whole range of those below it, as when a whole host is slow."""
    ordered = np.sort(effect[usable])
    gaps = np.flatnonzero(np.diff(ordered) > ordered[:-1] - ordered[0])
    gaps = gaps[2 * (gaps + 1) >= len(ordered)]
    return effect > (ordered[gaps[0]] if len(gaps) else np.inf)


def spikes(matrix: Floats, beyond_any_noise: float) -> Spikes:
    """Cells far above the rest of their step. The noise is read from the low side, where the spikes are not.

    A few steps do not show the noise. Then a cell must be `beyond_any_noise` above the rest.
    """
    counts = (~np.isnan(matrix)).sum(0)
    floor = np.where(counts > 1, median_along(matrix, 0, lower=True), np.nan)
    excess, lows = np.nan_to_num(matrix - floor), floor[counts > 1]
    if len(matrix) > 2:
        below = (floor - np.sort(matrix, 0))[np.arange(len(matrix))[:, None] < (counts - 1) // 2]
        noise, freedom = median(below) / 0.6, len(below) // 2  # the median of a normal's lower half is 0.67 down
    else:
        gaps = np.abs(matrix[0] - matrix[1])[counts > 1]
        over_time = 1.3 * float(lows.std(ddof=1)) if len(lows) > 1 else 0.0
        noise, freedom = min(over_time, 1.5 * median(gaps)), len(lows) - 1
    noise = max(noise, 0.002 * median(lows))
    if len(lows) < _LEAST_STEPS_FOR_NOISE:
        by_noise = _SPIKE_DEVIATIONS * noise
        if 2 < len(matrix) <= _FEW_ROWS:  # one low value is a poor measure, so all but the highest count
            rest = np.sort(excess, 0)[:-1]
            by_noise = _DEVIATIONS_AMONG_FEW * float(rest.std(0, ddof=1).mean())
        return Spikes(excess > max(beyond_any_noise, by_noise), excess)

    threshold = max(_SPIKE_DEVIATIONS, t_quantile(_FALSE_ALARM / 2, max(freedom, 3))) * noise
    threshold = min(threshold, max(beyond_any_noise, _SPIKE_DEVIATIONS * noise))
    # Smaller spikes show when step after step has one, beyond the largest that so many rows would draw by chance.
    tops = excess.max(0)[counts > 1]
    largest_by_chance = (np.sqrt(2 * np.log(len(matrix))) + 1) * (1 + 2 / np.sqrt(max(freedom, 1))) * noise
    if len(tops) > _LEAST_STEPS_FOR_NOISE and median(tops) > largest_by_chance:
        threshold = min(threshold, 0.55 * median(tops))
    return Spikes(excess > threshold, excess)


def on_one_level(matrix: Floats) -> Floats:
    """Rows with different jobs, moved to a common level so that only their changes from step to step remain."""
    levels = median_along(matrix, 1, lower=True)
    return matrix - levels[:, None] + median(levels[~np.isnan(levels)])
