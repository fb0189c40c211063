"""Finds source lines whose live memory keeps growing from step to step.

Only the later steps count, since a healthy job's optimiser and caches grow at first. They are put into a few stretches,
each with its lowest reading, so that a leak in every tenth step shows too, and a tensor kept for a while does not. A
line leaks if nearly every stretch is above the one before, by amounts that do not fade, and the total grows with it.
"""

from typing import NamedTuple

import numpy as np

from rankwise.allocations.history import History, Phase, Site
from rankwise.core.arrays import Floats, Ints, Mask

LEAST_STEPS = 4
_MOST_STRETCHES = 8
_MOST_STEPS = 2000  # of a longer history, every few are read
_MOST_LINES = 2000  # those that carry the most from one step to the next
_LEAST_RISING = 0.75  # of the stretches
_LEAST_LATE_PACE = 0.6  # the last rises, against the first
# A step's growth, as a share of the peak and in bytes. A list of losses as tensors does no harm.
_LEAST_SHARE, _LEAST_BYTES = 1e-4, 4096
_STEADY = 0.01  # the most that steps' allocations may grow, for a tensor that is replaced by a larger one to count
_UNSEEN = "threads that were not profiled"


class Leak(NamedTuple):
    lines: tuple[tuple[str, int], ...]  # each with its bytes a step, the largest first
    has_line: bool  # otherwise the first is only a description
    bytes_per_step: int
    leaked_bytes: int  # as far as the history shows
    steps: int  # over which it was seen to grow


def find_leak(history: History, peak_bytes: int) -> Leak | None:
    if history.step_count < LEAST_STEPS:
        return None
    stride = -(-history.step_count // _MOST_STEPS)
    bounds = history.step_starts[::-stride][::-1]
    names, sizes, counts, made = _live_by_line(history, bounds)
    judged = max(len(bounds) // 2, min(len(bounds) - 1, _MOST_STRETCHES))
    width = -(-judged // _MOST_STRETCHES)
    judged -= judged % width

    def floors(readings: Floats) -> Floats:
        return readings[:, -judged:].reshape(len(readings), -1, width).min(2)

    levels = floors(sizes)
    rises = np.diff(levels)
    is_growing = _keeps_rising(rises)
    has_more_blocks = np.diff(floors(counts)).sum(1) >= _LEAST_RISING * rises.shape[1]
    if not _only_replacements_grow(history, made[:, -judged + 1 :], is_growing & ~has_more_blocks):
        is_growing &= has_more_blocks
    pace = np.where(is_growing, rises.mean(1), 0) / (width * stride)
    total_pace = np.diff(floors(sizes.sum(0, keepdims=True))).mean() / (width * stride)
    if pace.sum() < max(_LEAST_SHARE * peak_bytes, _LEAST_BYTES) or total_pace < pace.sum() / 2:
        return None
    order = np.argsort(-pace)[: is_growing.sum()].tolist()
    return Leak(
        lines=tuple((names[row], round(pace[row])) for row in order),
        has_line=any(site.line == names[order[0]] for site in history.sites),
        bytes_per_step=round(pace.sum()),
        leaked_bytes=int(sizes[is_growing, -1].sum()),
        steps=(judged - 1) * stride,
    )


def _keeps_rising(rises: Floats) -> Mask:
    third = max(rises.shape[1] // 3, 1)
    is_steady = rises[:, -third:].mean(1) >= _LEAST_LATE_PACE * rises[:, :third].mean(1)
    return ((rises > 0).mean(1) >= _LEAST_RISING) & (rises[:, -1] > 0) & is_steady & (rises.sum(1) > 0)


def _only_replacements_grow(history: History, made: Floats, is_replaced: Mask) -> bool:
    """A tensor that `torch.cat` extends in each step is a leak. A cache of keys while generating is not, and nor are
    the logits of ever longer batches, with which everything else grows too."""
    rest = made[~is_replaced].sum(0)
    is_training = any(site.phase is Phase.BACKWARD for site in history.sites)
    return is_training and len(rest) >= LEAST_STEPS and np.ptp(rest) <= _STEADY * rest.max()


def _live_by_line(history: History, bounds: Ints) -> tuple[list[str], Floats, Floats, Floats]:
    """By line and bound: the bytes and the blocks that are live there, and the bytes made since the bound before."""
    blocks = history.blocks
    numbers: dict[str, int] = {}
    line = np.array([numbers.setdefault(_name(site), len(numbers)) for site in history.sites])[blocks.site]
    born, died = np.searchsorted(bounds, blocks.born), np.searchsorted(bounds, blocks.died)
    carried = np.bincount(line, blocks.size * (died - born), len(numbers))
    chosen = np.argsort(-carried)[:_MOST_LINES]
    row = np.full(len(numbers), len(chosen))  # the rest share a last row, with what is in no block
    row[chosen] = np.arange(len(chosen))
    width = len(bounds) + 1
    first_cell = row[line] * width

    def table(column: Ints, weights: Ints | None) -> Floats:
        cells = np.bincount(first_cell + column, weights, (len(chosen) + 1) * width)
        return cells.reshape(-1, width)[:, :-1].astype(float)

    made = table(born, blocks.size)
    sizes = (made - table(died, blocks.size)).cumsum(1)
    counts = (table(born, None) - table(died, None)).cumsum(1)
    if history.unseen is not None:
        sizes[-1] += history.unseen[bounds] - history.unseen[bounds].min()
        counts[-1] = np.arange(len(bounds))
    names = list(numbers)
    return [*(names[number] for number in chosen.tolist()), _UNSEEN], sizes, counts, made


def _name(site: Site) -> str:
    where = "" if site.phase is Phase.NONE else f" in the {site.phase.name.lower()} pass"
    return site.line or f"{site.operator or 'an unknown place'}{where}"
