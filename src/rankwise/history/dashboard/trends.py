"""The overview's figures at each commit, as sums that a page can add up for any filter."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from rankwise.history.detect.points import Points
from rankwise.history.importers.metrics import SECONDS, role_of
from rankwise.history.importers.record import LABELS

MOST_COMMITS = 100
_ROLES = ("speedup", "execution", "compile")


class Trends:
    """For each model and commit, pairs of a sum and a count.

    They are of the logarithm of each role and of passing. Then comes each logarithm's change since its last value.
    """

    def __init__(self, points: Points, branch: str | None) -> None:
        self.commits = [at for at, each in enumerate(points.commits) if branch in each.branches][-MOST_COMMITS:]
        numbers: dict[tuple[str, ...], int] = {}
        model = np.array(
            [numbers.setdefault(tuple(getattr(each, name) for name in LABELS), len(numbers)) for each in points.series],
            int,
        )
        self._models = [dict(zip(LABELS, key, strict=True)) for key in numbers]
        at = np.flatnonzero(np.isin(points.commit, self.commits))
        owner = points.owner[at]
        cell = model[owner] * len(self.commits) + np.searchsorted(self.commits, points.commit[at])
        size = len(numbers) * len(self.commits)
        ran = np.bincount(cell, minlength=size) > 0
        passes = ran & (np.bincount(cell, points.passed[at] == 0, size) == 0)
        roles = np.array([role_of(each.metric, each.unit) or "" for each in points.series])
        values = points.value[at] * np.array([SECONDS.get(each.unit, 1) for each in points.series])[owner]
        columns = []
        for role in _ROLES:
            own = (roles == role)[owner] & passes[cell] & (values > 0)
            counts = np.bincount(cell[own], minlength=size)
            columns += [np.bincount(cell[own], np.log(values[own]), size) / np.maximum(counts, 1), counts > 0]
        sums = np.stack([*columns, passes, ran], 1).reshape(len(numbers), len(self.commits), 8)
        logs, known = sums[..., 0:6:2], sums[..., 1:6:2] > 0
        latest = np.maximum.accumulate(np.where(known, np.arange(len(self.commits))[:, None], -1), axis=1)
        previous = np.concatenate([np.full_like(latest[:, :1], -1), latest[:, :-1]], 1)
        linked = known & (previous >= 0)
        self._sums = np.concatenate([sums, (logs - np.take_along_axis(logs, previous, 1)) * linked], -1)

    def grouped(self, names: tuple[str, ...], wanted: Callable[[str], bool] = lambda _: True) -> list[dict[str, Any]]:
        groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for number, model in enumerate(self._models):
            if wanted(model["model"]):
                groups[tuple(model[name] for name in names)].append(number)
        return [
            dict(zip(names, key, strict=True)) | {"sums": self._sums[own].sum(0).round(5).tolist()}
            for key, own in groups.items()
        ]
