"""The models of a comparison: what each side ran, how each failure came about, and the figures over them."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from rankwise.core.errors import RankwiseError
from rankwise.core.text import listing
from rankwise.history.detect.base_and_head import ComparisonTarget, fields_of
from rankwise.history.detect.points import Points
from rankwise.history.importers.metrics import SECONDS, role_of, unit_factor, without_unit
from rankwise.history.importers.record import LABELS
from rankwise.history.render.naming import short
from rankwise.history.results import BaseAndHeadValue, Series

ModelKey = tuple[str | None, ...]  # a value for each of `LABELS`, or None for those that the comparison varies
_SeriesKey = tuple[object, ...]  # the metric, labels and parameters, without those that the comparison varies

_FLAKY_RECOVERIES = 2  # one breakage that was mended is not flakiness
_LEAST_CHANCE_OF_FLAKES = 0.01  # that every retry failed by luck; with less, even a flaky model has newly failed


class SeriesPoint(NamedTuple):
    series: int  # position in `Points.series`
    point: int  # position in the columns of `Points`


class PointPair(NamedTuple):
    """The same series on both sides."""

    base: SeriesPoint
    head: SeriesPoint


class _ValuePair(NamedTuple):
    series: Series
    base: float
    head: float


@dataclass
class Model:
    """One side's series of a model, and its point in each."""

    points: dict[_SeriesKey, SeriesPoint] = field(default_factory=dict)
    fails: bool = False  # some series had no attempt that passed
    mixed: set[_SeriesKey] = field(default_factory=set)  # the series that had attempts of both kinds
    text: str = ""  # of its first failure


def models_at(
    points: Points, target: ComparisonTarget, varied: set[str], commits: dict[str, int]
) -> dict[ModelKey, Model]:
    """`commits` gives the one that counts for each suite. `varied` names the fields in which the two sides differ."""
    commit_by_series = np.array([commits.get(series.suite, -1) for series in points.series])
    owner = points.owner
    at_commit = np.flatnonzero(points.commit == commit_by_series[owner])
    models: dict[ModelKey, Model] = defaultdict(Model)
    for index, point in zip(owner[at_commit].tolist(), at_commit.tolist(), strict=True):
        series = points.series[index]
        if not target.selects(series):
            continue
        fields = {name: value for name, value in fields_of(series).items() if name not in varied}
        model = models[tuple(fields.get(name) for name in LABELS)]
        key = (without_unit(series.metric), *sorted(fields.items()))
        model.points[key] = SeriesPoint(index, point)
        if points.failed[point]:
            if points.passed[point]:
                model.mixed.add(key)
            else:
                model.fails = True
            model.text = model.text or points.texts[index, points.commit[point]]
    if not models:
        offered = {
            f"{name}={fields_of(points.series[index]).get(name)}"
            for index in owner[at_commit]
            for name in target.selector
        }
        hint = f" There are {listing(sorted(offered))}." if offered else ""
        raise RankwiseError(f"There are no results for {target.name} at {short(target.commit)}.{hint}")
    return dict(models)


def failure_kind(points: Points, old: Model | None, new: Model) -> str | None:
    """One of "new", "flaky", "existing" and "fixed", or None if there is no failure to speak of."""
    if not new.fails:
        if new.mixed:
            return "flaky"
        return "fixed" if old and old.fails else None
    if old is None:
        return "new"
    broken = {key for key, (_, point) in new.points.items() if not points.passed[point]} or new.mixed
    # A model that fails at one size on the base may still newly fail at another.
    passed_on_base = [old.points[key] for key in broken if key in old.points and points.passed[old.points[key].point]]
    if old.fails and not passed_on_base:
        return "existing"
    failed_attempts = max(int(points.failed[new.points[key].point]) for key in broken)
    on_base = passed_on_base or old.points.values()
    return "flaky" if any(_may_be_a_flake(points, base, failed_attempts) for base in on_base) else "new"


def _may_be_a_flake(points: Points, base: SeriesPoint, failed_attempts: int) -> bool:
    """Whether the series has been flaky up to the base, and often enough to fail this many attempts by luck."""
    past = points.up_to(base.series, base.point)
    passed, failed = points.passed[past] > 0, points.failed[past] > 0
    passed_on_retry = (passed & failed).any()
    recoveries = (~passed[:-1] & passed[1:]).sum()
    if not passed_on_retry and recoveries < _FLAKY_RECOVERIES:
        return False
    failure_rate = points.failed[past].sum() / (points.failed[past] + points.passed[past]).sum()
    return bool(failure_rate ** (failed_attempts - 1) > _LEAST_CHANCE_OF_FLAKES)


def _positive_values(points: Points, pairs: list[PointPair]) -> list[_ValuePair]:
    """In the head's units. A geometric mean can take only those above 0."""
    found = []
    for base, head in pairs:
        series = points.series[head.series]
        base_value = points.value[base.point] * unit_factor(points.series[base.series].unit, series.unit)
        head_value = points.value[head.point]
        if base_value > 0 and head_value > 0:
            found.append(_ValuePair(series, float(base_value), float(head_value)))
    return found


def relative_speed(points: Points, models: list[list[PointPair]]) -> float | None:
    """Each model counts once, by its times, or failing those by its rates or its wall time."""
    speeds = []
    for pairs in models:
        values = _positive_values(points, pairs)
        times = [old / new for series, old, new in values if role_of(series.metric, series.unit) == "execution"]
        rates = [new / old for series, old, new in values if series.unit.endswith("/s")]
        walls = [old / new for series, old, new in values if series.unit in SECONDS and series.metric == "wall_time"]
        if ratios := times or rates or walls:
            speeds.append(geometric_mean(ratios))
    return round(geometric_mean(speeds), 4) if speeds else None


def speedups(points: Points, models: list[list[PointPair]]) -> BaseAndHeadValue | None:
    """The geometric mean of the metric `speedup` on each side. Each model counts once."""
    on_base, on_head = [], []
    for pairs in models:
        values = [pair for pair in _positive_values(points, pairs) if role_of(pair.series.metric, "") == "speedup"]
        if values:
            on_base.append(geometric_mean([pair.base for pair in values]))
            on_head.append(geometric_mean([pair.head for pair in values]))
    if not on_base:
        return None
    return BaseAndHeadValue(
        base=round(geometric_mean(on_base), 4), head=round(geometric_mean(on_head), 4), models=len(on_base)
    )
