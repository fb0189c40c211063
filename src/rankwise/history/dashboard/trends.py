"""The overview's figures at each commit, as sums that a page can add up for any filter.

A series counts with its latest result from its first until it stops reporting. So a nightly suite, or a shard that has
yet to report, stays in the figures, and a retired one leaves them.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from rankwise.core.arrays import Floats, Ints, Mask
from rankwise.history.detect.checking import STOPPED_AFTER_GAPS
from rankwise.history.detect.points import Points
from rankwise.history.importers.metrics import SECONDS, role_of
from rankwise.history.importers.record import LABELS

MOST_COMMITS = 100
_ROLES = ("speedup", "execution", "compile")


class Trends:
    """For each model and commit, pairs of a sum and a count.

    They are of the logarithm of each role and of passing. Then comes each logarithm's change since the commit before.
    """

    def __init__(self, points: Points, branch: str | None, stopped: set[str]) -> None:
        """`stopped` has the ids of the series that `check` takes to have ended."""
        self.commits = [at for at, commit in enumerate(points.commits) if branch in commit.branches][-MOST_COMMITS:]
        numbers: dict[tuple[str, ...], int] = {}
        keys = (tuple(getattr(series, name) for name in LABELS) for series in points.series)
        model_of = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
        self._models = [dict(zip(LABELS, key, strict=True)) for key in numbers]

        def by_model(by_series: Floats | Mask) -> Floats:
            totals = np.zeros((len(numbers), len(self.commits)))
            np.add.at(totals, model_of, by_series)
            return totals

        # These tables are by series and commit.
        at = np.flatnonzero(np.isin(points.commit, self.commits))
        cells = (points.owner[at], np.searchsorted(self.commits, points.commit[at]))
        shape = (len(points.series), len(self.commits))
        ran, failed, values = np.zeros(shape, bool), np.zeros(shape, bool), np.full(shape, np.nan)
        ran[cells], failed[cells], values[cells] = True, points.passed[at] == 0, points.value[at]
        values *= np.array([SECONDS.get(series.unit, 1) for series in points.series])[:, None]
        counts = _counts(points, ran, stopped)

        is_present = by_model(counts) > 0
        passes = is_present & (_carried(by_model(failed), by_model(ran) > 0) == 0)
        is_known = values > 0
        logs = _carried(np.log(np.where(is_known, values, 1)), is_known)
        has_value = counts & np.logical_or.accumulate(is_known, axis=1) & passes[model_of]
        had_value = np.roll(np.logical_or.accumulate(is_known, axis=1), 1, axis=1) & (np.arange(shape[1]) > 0)
        changes = np.where(had_value, logs - np.roll(logs, 1, axis=1), 0)
        roles = np.array([role_of(series.metric, series.unit) or "" for series in points.series])
        pairs, moves = [], []
        for role in _ROLES:
            counted = has_value & (roles == role)[:, None]
            number = by_model(counted)
            pairs += [by_model(np.where(counted, logs, 0)) / np.maximum(number, 1), number > 0]
            moves.append(by_model(np.where(counted, changes, 0)) / np.maximum(number, 1))
        self._sums = np.stack([*pairs, passes, is_present, *moves], -1)

    def grouped(self, names: tuple[str, ...], wanted: Callable[[str], bool] = lambda _: True) -> list[dict[str, Any]]:
        groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for number, model in enumerate(self._models):
            if wanted(model["model"]):
                groups[tuple(model[name] for name in names)].append(number)
        return [
            dict(zip(names, key, strict=True)) | {"sums": self._sums[members].sum(0).round(5).tolist()}
            for key, members in groups.items()
        ]


def _latest(is_known: Mask) -> Ints:
    """For each cell, the latest column up to it that is known, or -1."""
    return np.maximum.accumulate(np.where(is_known, np.arange(is_known.shape[1]), -1), axis=1)


def _carried(table: Floats, is_known: Mask) -> Floats:
    return np.take_along_axis(table, np.maximum(_latest(is_known), 0), 1)


def _counts(points: Points, ran: Mask, stopped: set[str]) -> Mask:
    """By series and commit: whether it is part of the figures."""
    latest, columns = _latest(ran), np.arange(ran.shape[1])
    last_run = latest[:, -1]
    has_stopped = np.array([series.id in stopped for series in points.series], bool)
    # A series with one result has no pace of its own, so it goes by its suite's.
    suites = np.array([series.suite for series in points.series])
    for suite in set(suites.tolist()):
        members = suites == suite
        gap = np.diff(np.flatnonzero(ran[members].any(0))).max(initial=1)
        has_stopped |= members & (np.diff(points.starts) == 1) & (columns[-1] - last_run > STOPPED_AFTER_GAPS * gap)
    return (latest >= 0) & ~(has_stopped[:, None] & (columns > last_run[:, None]))
