"""Finds the rows and cells that stand out in a matrix of times.

The matrix has a row for each of some things that should be alike, such as ranks or process groups, and a column for
each step. NaN marks a cell that is not known. Each cell is read as

    the level of its step + the effect of its row + noise

so a step that is slow on every row marks none of them. There are three tests:

    persistent           Rows that are above the typical row in nearly every step.
    above_the_quickest   Rows that are above the quickest rows in nearly every step, even if they are the majority.
    spikes               Single cells that are far above the rest of their step.

Levels are medians and the noise is measured with outliers left out or clipped, so that a fault does not hide itself by
raising the bar.

For a worked example, see tests/analysis/test_outliers_example.py.
"""

from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Floats, Ints, Mask, median, median_along, quantile
from rankwise.core.statistics import mean_along, t_quantile

# Any host is held up this long now and then: it is about one time slice of the operating system's scheduler.
HICCUP_NS = 5_000_000

# The chance that noise alone marks some row of one matrix.
_FALSE_ALARM = 0.002
# Fewer steps than this do not show the noise.
_LEAST_STEPS_FOR_NOISE = 3
# Up to this many rows, the low ones are too few to show how much healthy rows differ.
_FEW_ROWS = 4

# For rows.

# Residuals are clipped at this many times this quantile of their sizes, so that a spike does not pass for noise.
_CLIP_FACTOR = 3
_CLIP_QUANTILE = 0.8
# With few steps the t test wants the impossible. A gap of this many times the noise, in every step, is enough.
_DWARFS_THE_NOISE = 25
# Among more than a few rows, a high one must also be this many times as far from the middle as the low ones are.
_BEYOND_THE_LOW_ROWS = 5
# A high row is late in a step if it has its usual excess divided by this. It must be late in this share of the steps.
_LATE_DIVISOR = 3
_NEARLY_EVERY_STEP = 0.8
# With fewer rows than this, the quickest quarter is the same as the middle.
_LEAST_ROWS_FOR_QUICKEST = 3
# The quickest rows are partly quick by chance, so a gap to them must be this many times what chance allows.
_CHANCE_AGAINST_THE_QUICKEST = 2

# For cells.

# How many times the noise a spike is at least, and the same where both the rows and the steps are few.
_SPIKE_DEVIATIONS = 6
_DEVIATIONS_AMONG_FEW = 4
# In standard deviations, how far below the middle the lower half typically lies. For normal noise it is 0.67.
_LOWER_HALF_DEPTH = 0.6
# Two rows have no lower half. These scale the two stand-ins for it to a standard deviation.
_NOISE_PER_FLOOR_DEVIATION = 1.3
_NOISE_PER_GAP = 1.5
# As a share of the usual cell. Otherwise any difference at all would be a spike in a perfectly steady job.
_LEAST_NOISE = 0.002
# With fewer degrees of freedom, the t test's threshold is out of all proportion.
_LEAST_FREEDOM = 3
# Where step after step has a spike, a cell is one if it has this share of the usual spike.
_LIKE_THE_USUAL_SPIKE = 0.55


class Persistent(NamedTuple):
    high: Mask  # by row
    effect: Floats  # by row: its usual excess over the typical row


class Spikes(NamedTuple):
    high: Mask  # by cell
    excess: Floats  # by cell: how far it is above the middle of its step


class Noise(NamedTuple):
    deviation: float  # the standard deviation of one cell
    freedom: int  # the degrees of freedom behind that

    def by_chance(self, rows: int, steps: Floats | int) -> Floats:
        """How far noise alone may put the highest of so many rows above the rest, on average over so many steps."""
        standard_error = self.deviation * np.sqrt((1 + 1 / (rows - 1)) / np.maximum(steps, 1))
        by_t_test = t_quantile(_FALSE_ALARM / rows, self.freedom) * standard_error
        return np.minimum(by_t_test, _DWARFS_THE_NOISE * self.deviation)


def noise_of(matrix: Floats) -> Noise | None:
    """What is left in the cells once each step's and each row's level is taken out. None if the cells are too few."""
    centred = matrix - median_along(matrix, 0)
    compared = ~np.isnan(centred) & (_known_by_step(matrix) > 1)
    step_count, row_count = compared.any(0).sum(), compared.any(1).sum()
    freedom = int(compared.sum() - step_count - row_count + 1)
    if row_count < 2 or freedom < 1:
        return None
    residual = np.where(compared, centred - median_along(centred, 1)[:, None], np.nan)
    limit = _CLIP_FACTOR * quantile(np.abs(residual[compared]), _CLIP_QUANTILE)
    residual = np.clip(residual, -limit, limit)
    residual -= mean_along(residual, 0)
    residual -= mean_along(residual, 1)[:, None]
    return Noise(float(np.sqrt(np.nansum(residual**2) / freedom)), freedom)


def persistent(matrix: Floats, opens: Mask) -> Persistent:
    """Rows that exceed the others in nearly every step, by more than chance and than the others differ.

    Up to half of the rows may be high. `opens` marks the first step of each run, which need not agree, and cannot
    convict on its own.
    """
    noise = noise_of(matrix)
    if noise is None:
        return _no_high_rows(matrix)
    compared = ~np.isnan(matrix) & (_known_by_step(matrix) > 1)
    step_counts = compared.sum(1)
    level = _row_levels(matrix)
    usable = ~np.isnan(level)
    row_count = int(usable.sum())
    effect = np.nan_to_num(level - quantile(level[usable], 0.5))

    # Healthy rows differ for good too. The rows below the middle show by how much.
    natural_gap = _BEYOND_THE_LOW_ROWS * median(-effect[effect < 0]) if row_count > _FEW_ROWS else 0.0
    stands_out = (effect > natural_gap) | _set_apart(effect, usable)
    beyond_noise = (effect > noise.by_chance(row_count, step_counts)) & (effect > noise.deviation)
    high = stands_out & beyond_noise & (step_counts > 1)

    others = median_along(matrix[usable & ~high], 0)
    late = _late_cells(matrix, others, effect)
    late_counts = late.sum(1)
    judged = compared & ~np.isnan(others) & (late | ~opens)
    nearly_always = late_counts >= _NEARLY_EVERY_STEP * judged.sum(1)
    recurs = (late_counts > 1) & (late & ~opens).any(1)
    return Persistent(high & nearly_always & recurs, effect)


def above_the_quickest(matrix: Floats, opens: Mask, least_gap: float) -> Persistent:
    """Rows that lastingly exceed the quickest quarter of the rows by the gap, and by more than chance.

    Where most rows are slow, or each is slower than the next, none stands out from the middle, and this finds them.
    """
    level = _row_levels(matrix)
    usable = ~np.isnan(level)
    row_count = int(usable.sum())
    noise = noise_of(matrix)
    if noise is None or row_count < _LEAST_ROWS_FOR_QUICKEST or (~opens).sum() < _LEAST_STEPS_FOR_NOISE:
        return _no_high_rows(matrix)
    lower_quartile = np.sort(level[usable])[(row_count - 1) // 4]
    effect = np.nan_to_num(level - lower_quartile)
    judged = ~np.isnan(matrix) & ~opens
    step_counts = judged.sum(1)
    high = effect > np.maximum(least_gap, _CHANCE_AGAINST_THE_QUICKEST * noise.by_chance(row_count, step_counts))

    quickest = median_along(matrix[level <= lower_quartile], 0)
    late = _late_cells(matrix, quickest, effect) & judged
    nearly_always = late.sum(1) >= _NEARLY_EVERY_STEP * step_counts
    return Persistent(high & nearly_always, effect)


def _no_high_rows(matrix: Floats) -> Persistent:
    return Persistent(high=np.zeros(len(matrix), bool), effect=np.zeros(len(matrix)))


def _known_by_step(matrix: Floats) -> Ints:
    return (~np.isnan(matrix)).sum(0)


def _row_levels(matrix: Floats) -> Floats:
    """By row: how far it usually is above the middle of its step."""
    return median_along(matrix - median_along(matrix, 0), 1)


def _late_cells(matrix: Floats, reference: Floats, effect: Floats) -> Mask:
    """The cells that exceed their step's reference by a fair part of their row's effect."""
    return matrix - reference > effect[:, None] / _LATE_DIVISOR


def _set_apart(effect: Floats, usable: Mask) -> Mask:
    """The rows above a gap that is wider than the whole range of those below it, as when a whole host is slow."""
    ordered = np.sort(effect[usable])
    range_below = ordered[:-1] - ordered[0]
    wide_gaps = np.flatnonzero(np.diff(ordered) > range_below)  # each by the position of the row just below it
    rows_below = wide_gaps + 1
    wide_gaps = wide_gaps[2 * rows_below >= len(ordered)]
    highest_below = ordered[wide_gaps[0]] if len(wide_gaps) else np.inf
    return effect > highest_below


def spikes(matrix: Floats, beyond_any_noise: float) -> Spikes:
    """Cells far above the rest of their step.

    A few steps do not show the noise. Then a cell must be `beyond_any_noise` above the rest.
    """
    compared = _known_by_step(matrix) > 1  # by step
    floor = np.where(compared, median_along(matrix, 0, lower=True), np.nan)
    excess = np.nan_to_num(matrix - floor)
    noise = _noise_below(matrix, floor, compared)
    if compared.sum() < _LEAST_STEPS_FOR_NOISE:
        threshold = _threshold_in_few_steps(excess, noise, beyond_any_noise)
    else:
        threshold = _threshold_in_many_steps(excess, compared, noise, beyond_any_noise)
    return Spikes(excess > threshold, excess)


def _noise_below(matrix: Floats, floor: Floats, compared: Mask) -> Noise:
    """The noise as read from the low side of each step, where the spikes are not. `floor` is each step's middle."""
    floors = floor[compared]
    if len(matrix) > 2:
        # Sorting puts NaN last, so the cells below a step's middle are the first of its column.
        is_below = np.arange(len(matrix))[:, None] < (_known_by_step(matrix) - 1) // 2
        depths = (floor - np.sort(matrix, 0))[is_below]
        deviation = median(depths) / _LOWER_HALF_DEPTH
        freedom = len(depths) // 2
    else:
        # Changes in the work inflate the first measure, and frequent spikes the second, so the smaller is taken.
        over_time = _NOISE_PER_FLOOR_DEVIATION * float(floors.std(ddof=1)) if len(floors) > 1 else 0.0
        between_rows = _NOISE_PER_GAP * median(np.abs(matrix[0] - matrix[1])[compared])
        deviation = min(over_time, between_rows)
        freedom = len(floors) - 1
    return Noise(max(deviation, _LEAST_NOISE * median(floors)), freedom)


def _threshold_in_few_steps(excess: Floats, noise: Noise, beyond_any_noise: float) -> float:
    if 2 < len(excess) <= _FEW_ROWS:  # one low value is a poor measure, so all but the highest count
        all_but_highest = np.sort(excess, 0)[:-1]
        by_noise = _DEVIATIONS_AMONG_FEW * float(all_but_highest.std(0, ddof=1).mean())
    else:
        by_noise = _SPIKE_DEVIATIONS * noise.deviation
    return max(beyond_any_noise, by_noise)


def _threshold_in_many_steps(excess: Floats, compared: Mask, noise: Noise, beyond_any_noise: float) -> float:
    # The less is known of the noise, the more the t test asks for. It may not ask for more than `beyond_any_noise`.
    deviations = max(_SPIKE_DEVIATIONS, t_quantile(_FALSE_ALARM / 2, max(noise.freedom, _LEAST_FREEDOM)))
    threshold = min(deviations * noise.deviation, max(beyond_any_noise, _SPIKE_DEVIATIONS * noise.deviation))

    # Smaller spikes show when step after step has one, beyond the largest that so many rows would draw by chance.
    # The largest of n normal values is about sqrt(2 ln n) deviations up.
    largest_by_step = excess.max(0)[compared]
    largest_in_deviations = np.sqrt(2 * np.log(len(excess))) + 1
    margin = 1 + 2 / np.sqrt(max(noise.freedom, 1))  # for the error in the measure of the noise
    largest_by_chance = largest_in_deviations * margin * noise.deviation
    if len(largest_by_step) > _LEAST_STEPS_FOR_NOISE and median(largest_by_step) > largest_by_chance:
        return min(threshold, _LIKE_THE_USUAL_SPIKE * median(largest_by_step))
    return threshold


def on_one_level(matrix: Floats) -> Floats:
    """Rows with different jobs, moved to a common level so that only their changes from step to step remain."""
    levels = median_along(matrix, 1, lower=True)
    return matrix - levels[:, None] + median(levels[~np.isnan(levels)])
