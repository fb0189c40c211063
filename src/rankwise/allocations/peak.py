"""What is live at the peak, and the charts of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rankwise.allocations.categories import CATEGORIES, CODES
from rankwise.allocations.history import History, Phase, Site
from rankwise.allocations.results import Share
from rankwise.core.arrays import Floats, Ints
from rankwise.records.memory_notes import Category

_MOST_SHARES = 40
_MOST_PASSED_OVER = 8
_CHART_POINTS = 800
_MOST_FLAME_STACKS, _MOST_FLAME_DEPTH = 600, 24


class Holder(NamedTuple):
    site: Site
    category: Category
    size_bytes: int


class Chart(NamedTuple):
    time_us: list[float]
    by_category: dict[Category, list[int]]
    reserved: list[int] | None
    step_starts_us: list[float]
    flame: list[tuple[tuple[str, ...], int]]  # each path begins with its category


def holders_at(history: History, category: Ints, position: int) -> list[Holder]:
    """The largest first."""
    live = history.live_at(position)
    keys, inverse = np.unique(history.blocks.site[live] * len(CATEGORIES) + category[live], return_inverse=True)
    sizes = np.bincount(inverse, history.blocks.size[live], len(keys))
    holders = [
        Holder(history.sites[key // len(CATEGORIES)], CATEGORIES[key % len(CATEGORIES)], int(size))
        for key, size in zip(keys.tolist(), sizes.tolist(), strict=True)
    ]
    if (unseen := history.unseen_at(position)) > 0:
        holders.append(Holder(Site(), Category.UNATTRIBUTED, unseen))
    return sorted(holders, key=lambda holder: -holder.size_bytes)


def by_category(holders: list[Holder]) -> dict[Category, int]:
    sizes = dict.fromkeys(CATEGORIES, 0)
    for holder in holders:
        sizes[holder.category] += holder.size_bytes
    return sizes


def by_line(holders: list[Holder]) -> tuple[Share, ...]:
    return _shares((holder.site.line, holder) for holder in holders if holder.site.line)


def by_module(holders: list[Holder]) -> tuple[Share, ...]:
    return _shares(
        ("/".join(holder.site.modules[: depth + 1]), holder)
        for holder in holders
        for depth in range(len(holder.site.modules))
    )


def _shares(named: Iterable[tuple[str, Holder]]) -> tuple[Share, ...]:
    sizes: dict[str, Counter[Category]] = defaultdict(Counter)
    for name, holder in named:
        sizes[name][holder.category] += holder.size_bytes
    shares = [Share(name, parts.total(), parts.most_common(1)[0][0]) for name, parts in sizes.items()]
    return tuple(sorted(shares, key=lambda share: -share.size_bytes)[:_MOST_SHARES])


def site_at(history: History, position: int) -> Site:
    """That of the latest allocation up to a position. A backend's own thread has no stack, so it is passed over."""
    blocks = history.blocks
    end = int(np.searchsorted(blocks.born, position, "right"))
    rows = [row for row in reversed(range(max(end - _MOST_PASSED_OVER, 0), end)) if blocks.born[row]]
    sites = [history.sites[blocks.site[row]] for row in rows]
    return next((site for site in sites if site.phase or site.line), sites[0] if sites else Site())


def phase_name(site: Site) -> str | None:
    if site.phase is Phase.NONE:
        return "forward" if site.in_loss else None
    return "backward" if site.phase is Phase.RECOMPUTE else site.phase.name.lower()


def step_at(history: History, position: int) -> int | None:
    """By the job's numbers where the history has them, and otherwise from 0."""
    index = int(np.searchsorted(history.step_starts, position)) - 1
    return index + (history.first_step or 0) if 0 <= index < history.step_count else None


def chart(history: History, category: Ints, live: Floats, holders: list[Holder]) -> Chart:
    """Each point is the fullest moment of its stretch of time, so that no peak is lost."""
    time_us = history.time_us - history.time_us[0]
    clock = time_us if time_us[-1] else np.arange(history.length, dtype=float)
    edges = np.unique(np.searchsorted(clock, np.linspace(0, clock[-1], _CHART_POINTS, endpoint=False)))
    # The last of each stretch is kept too, since it lasts until the next event, however long that is.
    highest = [int(first + live[first:end].argmax()) for first, end in zip(edges, [*edges[1:], len(live)], strict=True)]
    points = np.unique([0, *highest, *(edges[1:] - 1), history.length - 1])

    blocks, width = history.blocks, len(points) + 1
    rows = category.astype(np.int64) * width
    size = len(CATEGORIES) * width
    change = np.bincount(rows + np.searchsorted(points, blocks.born), blocks.size, size)
    change -= np.bincount(rows + np.searchsorted(points, blocks.died), blocks.size, size)
    levels = change.reshape(-1, width).cumsum(1)[:, :-1].astype(np.int64)
    if history.unseen is not None:
        levels[CODES[Category.UNATTRIBUTED]] += np.maximum(history.unseen[points], 0)

    flame: Counter[tuple[str, ...]] = Counter()
    for index, (site, own, size_bytes) in enumerate(holders):
        path = (*site.frames[-_MOST_FLAME_DEPTH:], site.operator) if index < _MOST_FLAME_STACKS else ()
        flame[own.value, *filter(None, path)] += size_bytes
    return Chart(
        time_us=clock[points].round(1).tolist(),
        by_category={own: row.tolist() for own, row in zip(CATEGORIES, levels, strict=True) if row.any()},
        reserved=None if history.reserved is None else history.reserved[points].tolist(),
        step_starts_us=clock[history.step_starts].round(1).tolist()[:_CHART_POINTS],
        flame=list(flame.items()),
    )
