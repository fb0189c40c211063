"""Tests on a matrix of like things by steps: which rows are always higher, and which cells now and then."""

from typing import NamedTuple

import numpy as np

from rankwise.core.arrays import Floats, Mask, median, median_along, quantile
from rankwise.core.statistics import mean_along, t_quantile

# The chance that noise alone marks some row of one matrix.
_FALSE_ALARM = 0.002


class Persistent(NamedTuple):
    high: Mask  # by row
    effect: Floats  # by row: its usual excess over the typical row
    noise: float


class Spikes(NamedTuple):
    high: Mask  # by cell
    excess: Floats
    noise: float


def persistent(matrix: Floats, opens: Mask) -> Persistent:
    """Rows that exceed the others in nearly every step, by more than chance and than the others differ.

    Up to half of the rows may be high. A window's first step need not agree, and cannot convict on its own.
    """
    centred = matrix - median_along(matrix, 0)
    level = median_along(centred, 1)
    seen = ~np.isnan(centred) & ((~np.isnan(matrix)).sum(0) > 1)
    steps, usable = seen.sum(1), ~np.isnan(level)
    freedom = int(seen.sum() - seen.any(0).sum() - seen.any(1).sum() + 1)
    if usable.sum() < 2 or freedom < 1:
        return Persistent(np.zeros(len(matrix), bool), np.zeros(len(matrix)), 0.0)
    residual = np.where(seen, centred - level[:, None], np.nan)
    reach = 3 * quantile(np.abs(residual[seen]), 0.8)
    residual = np.clip(residual, -reach, reach)
    residual -= mean_along(residual, 0)
    residual -= mean_along(residual, 1)[:, None]
    noise = float(np.sqrt(np.nansum(residual**2) / freedom))

    typical = quantile(level[usable], 0.5)
    effect = np.nan_to_num(level - typical)
    rows = int(usable.sum())
    chance = t_quantile(_FALSE_ALARM / rows, freedom) * noise * np.sqrt((1 + 1 / (rows - 1)) / np.maximum(steps, 1))
    natural = 5 * median(-effect[effect < 0]) if rows > 4 else 0.0
    # With few steps the t test wants the impossible. A gap that dwarfs the noise in every step is enough.
    high = (effect > np.minimum(chance, 25 * noise)) & (effect > max(noise, natural)) & (steps > 1)
    others = median_along(matrix[usable & ~high], 0)
    late, judged = matrix - others > effect[:, None] / 3, seen & ~np.isnan(others)
    judged &= late | ~opens
    steady = (late.sum(1) >= 0.8 * judged.sum(1)) & (late.sum(1) > 1) & (late & ~opens).any(1)
    return Persistent(high & steady, effect, noise)


def spikes(matrix: Floats) -> Spikes:
    """Cells far above the rest of their step. The noise is read from the low side, where the spikes are not."""
    floor = np.where((~np.isnan(matrix)).sum(0) > 1, median_along(matrix, 0, lower=True), np.nan)
    excess = np.nan_to_num(matrix - floor)
    if len(matrix) > 2:
        ordered = np.sort(matrix, 0)
        below = (floor - ordered)[np.arange(len(matrix))[:, None] < ((~np.isnan(matrix)).sum(0) - 1) // 2]
        noise, freedom = median(below) / 0.6, len(below) // 2
    else:
        lows, gaps = floor[~np.isnan(floor)], np.abs(matrix[0] - matrix[1])
        over_time = 1.3 * float(lows.std(ddof=1)) if len(lows) > 1 else np.inf
        noise, freedom = min(over_time, 1.5 * median(gaps[~np.isnan(gaps)])), len(lows) - 1
    noise = max(noise, 0.002 * median(floor[~np.isnan(floor)]))
    threshold = max(6, t_quantile(_FALSE_ALARM / 2, max(freedom, 3))) * noise
    # Smaller spikes show when step after step has one, beyond the largest that so many rows would draw by chance.
    tops = excess.max(0)[~np.isnan(floor)]
    if (
        len(tops) >= 4
        and median(tops) > (np.sqrt(2 * np.log(len(matrix))) + 1) * (1 + 2 / np.sqrt(max(freedom, 1))) * noise
    ):
        threshold = min(threshold, 0.55 * median(tops))
    return Spikes(excess > threshold, excess, noise)
