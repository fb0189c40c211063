"""The models of a comparison: what each side ran, how each failure came about, and the figures over them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean

import numpy as np

from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing
from rankwise.history.detect.points import Points
from rankwise.history.detect.sides import Side, fields_of
from rankwise.history.importers.metrics import SECONDS, role_of, unit_factor, without_unit
from rankwise.history.importers.record import LABELS
from rankwise.history.render.naming import short
from rankwise.history.results import Both, Series

_Key = tuple[object, ...]


@dataclass
class Model:
    """One side's series of a model, and its point in each."""

    points: dict[_Key, tuple[int, int]] = field(default_factory=dict)
    fails: bool = False  # some series had no attempt that passed
    mixed: set[_Key] = field(default_factory=set)  # the series that had attempts of both kinds
    text: str = ""


def models_at(points: Points, side: Side, varied: set[str], commits: dict[str, int]) -> dict[_Key, Model]:
    """`commits` gives the one that counts for each suite."""
    models: dict[_Key, Model] = defaultdict(Model)
    at = np.flatnonzero(
        points.commit == np.array([commits.get(each.suite, -1) for each in points.series])[points.owner]
    )
    for index, point in zip(points.owner[at].tolist(), at.tolist(), strict=True):
        if side.takes(series := points.series[index]):
            fields = {name: value for name, value in fields_of(series).items() if name not in varied}
            model = models[tuple(fields.get(name) for name in LABELS)]
            key = (without_unit(series.metric), *sorted(fields.items()))
            model.points[key] = (index, point)
            if points.failed[point]:
                model.fails |= not points.passed[point]
                model.mixed |= {key} if points.passed[point] else set()
                model.text = model.text or points.texts[index, points.commit[point]]
    if not models:
        offered = {
            f"{name}={fields_of(points.series[index]).get(name)}"
            for index in points.owner[at]
            for name in side.selector
        }
        hint = f" There are {listing(sorted(offered))}." * bool(offered)
        raise RankwiseError(f"There are no results for {side.name} at {short(side.commit)}.{hint}")
    return dict(models)


def failure_kind(points: Points, old: Model | None, new: Model) -> str | None:
    if not new.fails:
        return "flaky" if new.mixed else "fixed" if old and old.fails else None
    if old is None:
        return "new"
    broken = {key for key, (_, point) in new.points.items() if not points.passed[point]} or new.mixed
    # A model that fails at one size on the base may still newly fail at another.
    fresh = [old.points[key] for key in broken if key in old.points and points.passed[old.points[key][1]]]
    if old.fails and not fresh:
        return "existing"
    tries = max(int(points.failed[new.points[key][1]]) for key in broken)
    for index, point in fresh or old.points.values():
        past = slice(points.starts[index], point + 1)
        passed, failed = points.passed[past] > 0, points.failed[past] > 0
        # One breakage that was mended is not flakiness. Two are, and so is one that passed on a retry.
        flaky = (passed & failed).any() or (~passed[:-1] & passed[1:]).sum() >= 2
        rate = points.failed[past].sum() / (points.failed[past] + points.passed[past]).sum()
        if flaky and rate ** (tries - 1) > 0.01:
            return "flaky"
    return "new"


_Pairs = list[list[tuple[tuple[int, int], tuple[int, int]]]]


def _positive(points: Points, models: _Pairs) -> Iterable[list[tuple[Series, float, float]]]:
    for pairs in models:
        values = [
            (
                points.series[b[0]],
                points.value[a[1]] * unit_factor(points.series[a[0]].unit, points.series[b[0]].unit),
                points.value[b[1]],
            )
            for a, b in pairs
        ]
        yield [(series, float(old), float(new)) for series, old, new in values if old > 0 and new > 0]


def relative_speed(points: Points, models: _Pairs) -> float | None:
    """Each model counts once, by its times, or failing those by its rates or its wall time."""
    speeds = []
    for own in _positive(points, models):
        times = [old / new for series, old, new in own if role_of(series.metric, series.unit) == "execution"]
        rates = [new / old for series, old, new in own if series.unit.endswith("/s")]
        walls = [old / new for series, old, new in own if series.unit in SECONDS and series.metric == "wall_time"]
        speeds += [geometric_mean(ratios) for ratios in [times or rates or walls] if ratios]
    return round(geometric_mean(speeds), 4) if speeds else None


def speedups(points: Points, models: _Pairs) -> Both | None:
    found = [
        [each[1:] for each in own if role_of(each[0].metric, "") == "speedup"] for own in _positive(points, models)
    ]
    means = [[geometric_mean(side) for side in zip(*own, strict=True)] for own in found if own]
    if not means:
        return None
    old, new = (round(geometric_mean(side), 4) for side in zip(*means, strict=True))
    return Both(old, new, len(means))
