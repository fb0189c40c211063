"""Finds source lines whose live memory keeps growing from step to step.

A line's floor at a step is the least that it holds from then on. It leaks if its floor has risen again and again, in
every step or at longer gaps, up to the history's end and at a pace that does not fade, and if the total has grown with
it. A healthy job's optimiser and caches stop growing, and a list that is cleared now and then has shrunk before.
"""

from typing import NamedTuple

import numpy as np

from rankwise.allocations.history import History, Phase, Site, curve
from rankwise.core.arrays import Floats, Ints

LEAST_STEPS = 4
_MOST_STEPS = 2000  # of a longer history, every few are read
_MOST_LINES = 2000  # those that carry the most from one step to the next
_LEAST_RISES, _LEAST_LATE_RISES = 3, 5  # the second if their gaps differ, or they began in the history's later half
_LONGEST_GAP = 4  # times the usual one. Rises before a longer gap are the job's warm-up
_LONGEST_QUIET = 1.25  # times the longest gap. After that, growth has ended
_LEAST_NEW_BLOCKS = 0.75  # for each rise, or else one tensor is being replaced by a larger one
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


class _Growth(NamedTuple):
    first: int  # the bounds of its first and its last rise
    last: int
    rises: int
    size_bytes: float  # gained between those


def find_leak(history: History, peak_bytes: int) -> Leak | None:
    if history.step_count < LEAST_STEPS:
        return None
    stride = -(-history.step_count // _MOST_STEPS)
    bounds = history.step_starts[::-stride][::-1]
    names, sizes, counts, made = _live_by_line(history, bounds)
    floors, whole, lasting = _floor(sizes), _floor(sizes.sum(0)), _floor(_lasting_bytes(history, bounds))
    growths = {}
    for row in np.flatnonzero(floors[:, -1] > floors[:, 1]).tolist():
        if not (growth := _growth(sizes[row], floors[row])):
            continue
        has_more_blocks = counts[row, growth.last] - counts[row, growth.first] >= _LEAST_NEW_BLOCKS * (growth.rises - 1)
        is_extended = growth.rises >= _LEAST_LATE_RISES and _rest_is_steady(history, made, row, growth)
        end = min(growth.last, len(bounds) - 2)  # of the last step's blocks, it is not known which last
        total = lasting if has_more_blocks else whole
        gained, in_total = (floor[end] - floor[growth.first] for floor in (floors[row], total))
        if (has_more_blocks or is_extended) and in_total >= gained / 2:
            growths[row] = growth
    paces = {row: growth.size_bytes / (growth.last - growth.first) / stride for row, growth in growths.items()}
    if sum(paces.values()) < max(_LEAST_SHARE * peak_bytes, _LEAST_BYTES):
        return None
    order = sorted(paces, key=paces.__getitem__, reverse=True)
    return Leak(
        lines=tuple((names[row], round(paces[row])) for row in order),
        has_line=any(site.line == names[order[0]] for site in history.sites),
        bytes_per_step=round(sum(paces.values())),
        leaked_bytes=int(sizes[order, -1].sum()),
        steps=(len(bounds) - growths[order[0]].first) * stride,
    )


def _lasting_bytes(history: History, bounds: Ints) -> Floats:
    """By bound: the total, without what each step hands on to only the next, since that varies with the batch."""
    blocks = history.blocks
    born, died = np.searchsorted(bounds, blocks.born), np.searchsorted(bounds, blocks.died)
    lasts = (died - born > 1) | (died == len(bounds))
    total = curve(blocks.size[lasts], born[lasts], died[lasts], len(bounds))
    return total if history.unseen is None else total + history.unseen[bounds]


def _floor(levels: Floats) -> Floats:
    return np.minimum.accumulate(levels[..., ::-1], -1)[..., ::-1]


def _growth(levels: Floats, floor: Floats) -> _Growth | None:
    """The first step is left out, since it makes much that later ones only replace."""
    rises = np.flatnonzero(np.diff(floor[1:]) > 0) + 2
    if len(rises) < _LEAST_RISES:
        return None
    gaps = np.diff(rises)
    breaks = np.flatnonzero(gaps > _LONGEST_GAP * np.median(gaps))
    if len(breaks) and len(gaps) - breaks[-1] >= _LEAST_LATE_RISES:
        rises, gaps = rises[breaks[-1] + 1 :], gaps[breaks[-1] + 1 :]
    first, last, end = int(rises[0]), int(rises[-1]), len(floor) - 1
    gained = floor[last] - floor[first]
    is_doubtful = len(rises) < _LEAST_LATE_RISES and (first > max(end / 2, 2) or np.ptp(gaps) > 0)
    has_ended = end - last >= max(_LONGEST_QUIET * gaps.max() - 0.25, 1)
    has_shrunk = (levels[1:] - floor[1:]).max() > gained / 2
    if is_doubtful or has_ended or has_shrunk or _fades(np.diff(floor[rises]), gaps):
        return None
    return _Growth(first, last, len(rises), gained)


def _fades(amounts: Floats, gaps: Ints) -> bool:
    """A few rises differ by chance, so of those each must be slower than the one before."""
    third = max(len(gaps) // 3, 1)
    early, late = (amounts[part].sum() / gaps[part].sum() for part in (slice(third), slice(-third, None)))
    is_telling = third >= _LEAST_RISES or (np.diff(amounts / gaps) <= 0).all()
    return bool(is_telling and late < _LEAST_LATE_PACE * early)


def _rest_is_steady(history: History, made: Floats, row: int, growth: _Growth) -> bool:
    """A tensor that `torch.cat` extends in each step is a leak. A cache of keys while generating is not, and nor are
    the logits of ever longer batches, with which everything else grows too."""
    steps = slice(growth.first, growth.last + 1)
    rest = made[:, steps].sum(0) - made[row, steps]
    return any(site.phase is Phase.BACKWARD for site in history.sites) and np.ptp(rest) <= _STEADY * rest.max()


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
