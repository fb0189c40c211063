"""Sets two commits, or two configurations, side by side.

The series on each side are grouped into models, and paired up within the models that both sides ran. `differences`
judges each pair of values, and `models` judges failures and gives the figures over all models.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from rankwise.core.confidence import Confidence
from rankwise.core.text import count, listing
from rankwise.history.detect.base_and_head import BaseAndHead, resolve_base_and_head
from rankwise.history.detect.differences import Readings, judge, largest_time_changes
from rankwise.history.detect.models import (
    Model,
    ModelKey,
    PointPair,
    SeriesPoint,
    failure_kind,
    models_at,
    relative_speed,
    speedups,
)
from rankwise.history.detect.points import Points, load_commits, load_points, withheld
from rankwise.history.detect.policy import Policy
from rankwise.history.importers.metrics import is_scatter, unit_factor
from rankwise.history.render.naming import distinguishing_labels, machine_difference, share_of, short, title
from rankwise.history.results import (
    SCHEMA,
    BaseAndHeadValue,
    Comparison,
    EventKind,
    ModelFailure,
    Series,
    SeriesDifference,
)
from rankwise.history.storage.database import Connection

_ROUNDING_ERROR = 1e-12  # a smaller relative change never counts, even with a threshold of 0
_RECENT_POINTS = 10  # a machine that ran any of these, up to the base, is already part of the series' noise

_Models = dict[ModelKey, Model]
_Differences = dict[EventKind, list[SeriesDifference]]


class _StoredReadings(NamedTuple):
    attempts: list[float]
    samples: list[float]
    details: str | None  # JSON
    unit: str


ReadingsAt = dict[tuple[str, str], _StoredReadings]  # by the ids of a series and a commit


class JudgedSides(NamedTuple):
    old: _Models
    new: _Models
    base_by_suite: dict[str, int]
    pairs: dict[ModelKey, list[PointPair]]  # for the models that both sides ran
    differences: _Differences
    failures: dict[ModelKey, str]  # the kind of each


def judge_sides(
    points: Points, targets: BaseAndHead, policy: Policy, read: Callable[[set[int]], ReadingsAt]
) -> JudgedSides:
    """Every judgement of a comparison, for the command and the dashboard alike. `read` gets positions of commits."""
    commit_ids = [commit.id for commit in points.commits]
    base_commit, head_commit = commit_ids.index(targets.base.commit), commit_ids.index(targets.head.commit)
    bases = base_by_suite(points, base_commit, head_commit)
    old = models_at(points, targets.base, targets.varied, bases)
    new = models_at(points, targets.head, targets.varied, {series.suite: head_commit for series in points.series})
    pairs = {key: _pairs(old[key], new[key]) for key in new if key in old}
    differences = _differences(
        points,
        read({*bases.values(), head_commit}),
        [pair for model_pairs in pairs.values() for pair in model_pairs],
        policy,
        of_configurations=bool(targets.varied),
    )
    failures = {key: kind for key, model in new.items() if (kind := failure_kind(points, old.get(key), model))}
    return JudgedSides(old, new, bases, pairs, differences, failures)


def compare(connection: Connection, base: str, head: str, at: str | None, policy: Policy) -> Comparison:
    targets = resolve_base_and_head(load_commits(connection), base, head, at)
    points, varied = load_points(connection, targets.commits), targets.varied
    sides = judge_sides(points, targets, policy, partial(load_readings, connection, points))
    old, new, differences = sides.old, sides.new, sides.differences
    labels = [name for name in distinguishing_labels(points.series) if name not in varied]
    names = {key: _model_name(points, model, labels) for key, model in (old | new).items()}
    common, tested = list(sides.pairs), sum(map(len, sides.pairs.values()))
    passing = [sides.pairs[key] for key in common if not old[key].fails and not new[key].fails]
    failures: dict[str, list[ModelFailure]] = defaultdict(list)
    for key, kind in sides.failures.items():
        failures[kind].append(ModelFailure(names[key], new[key].text))

    warnings = [*targets.warnings, *withheld(connection), *policy.unused(points.series)]
    warnings += [
        f"The suite {suite} did not run at the base, so its base is {short(points.commits[commit].id)}."
        for suite, commit in sides.base_by_suite.items()
        if points.commits[commit].id != targets.base.commit
    ]
    if "arch" not in varied and _some_differ_only_in_arch(old, new):
        warnings.append(
            "Some models ran on other hardware on each side, and are not compared. --label arch=NAME joins them."
        )

    def only_in(models: _Models, others: _Models) -> tuple[str, ...]:
        """Whole models, and then single series of the others."""
        whole = [names[key] for key in models if key not in others]
        single = [series for key in common for series in _unpaired_series(points, models[key], others[key])]
        return (*whole, *(f"{title(series, labels)}: {series.metric}" for series in single))

    return Comparison(
        schema=SCHEMA,
        verdict=_verdict(differences, failures["new"], tested=tested),
        base=targets.base.name if varied else targets.base.commit,
        head=f"{targets.head.name} at {short(targets.head.commit)}" if varied else targets.head.commit,
        worse=bool(_number_sure(differences[EventKind.REGRESSION]) or failures["new"]),
        series=tested,
        models=len(common),
        relative_speed=relative_speed(points, passing),
        geomean_speedup=speedups(points, passing),
        pass_rate=BaseAndHeadValue(_pass_rate(old, common), _pass_rate(new, common), len(common)) if common else None,
        regressions=tuple(differences[EventKind.REGRESSION]),
        improvements=tuple(differences[EventKind.IMPROVEMENT]),
        other_changes=(*differences[EventKind.MACHINE], *differences[EventKind.CHANGE]),
        new_failures=tuple(failures["new"]),
        flaky_failures=tuple(failures["flaky"]),
        existing_failures=tuple(failures["existing"]),
        fixed_failures=tuple(failures["fixed"]),
        only_base=only_in(old, new),
        only_head=only_in(new, old),
        warnings=tuple(warnings),
    )


def base_by_suite(points: Points, base: int, head: int) -> dict[str, int]:
    """A suite that ran at the head and not at the base, as a nightly one may, goes back to its latest run."""
    latest: dict[str, int] = {}  # up to the base, or -1
    ran_at_head = set()
    for index, series in enumerate(points.series):
        commits = points.commit[points.of(index)]
        latest[series.suite] = max(latest.get(series.suite, -1), int(commits[commits <= base].max(initial=-1)))
        if commits[-1] == head:
            ran_at_head.add(series.suite)
    return {
        suite: commit for suite, commit in latest.items() if commit == base or (commit >= 0 and suite in ran_at_head)
    }


def _model_name(points: Points, model: Model, labels: list[str]) -> str:
    first = next(iter(model.points.values()))
    return title(points.series[first.series], labels, params=False)


def _pairs(old: Model, new: Model) -> list[PointPair]:
    return [PointPair(old.points[key], head) for key, head in new.points.items() if key in old.points]


def _unpaired_series(points: Points, model: Model, other: Model) -> list[Series]:
    """Those that passed in `model` and are not in `other`. A failure there stands in for what it kept from running."""
    if other.fails:
        return []
    return [
        points.series[index]
        for key, (index, point) in model.points.items()
        if key not in other.points and points.passed[point]
    ]


def _some_differ_only_in_arch(old: _Models, new: _Models) -> bool:
    # A model's key ends with its arch.
    only_old = {key[:-1] for key in old.keys() - new.keys()}
    only_new = {key[:-1] for key in new.keys() - old.keys()}
    return bool(only_old & only_new)


def _pass_rate(models: _Models, keys: list[ModelKey]) -> float:
    return round(sum(not models[key].fails for key in keys) / len(keys), 4)


def load_readings(connection: Connection, points: Points, commits: Iterable[int]) -> ReadingsAt:
    """From the views `taken` and `known`, which `load_points` leaves behind."""
    rows = connection.execute(f"""
        SELECT known.number, commit_number, list(value), flatten(list(samples)),
            arg_max(details, added), any_value(unit)
        FROM taken JOIN known ON series = known.name
        WHERE commit_number IN ({", ".join(map(str, commits))}) AND value IS NOT NULL GROUP BY ALL
    """).fetchall()
    return {
        (points.series[series].id, points.commits[commit].id): _StoredReadings(*readings)
        for series, commit, *readings in rows
    }


def _differences(
    points: Points, readings: ReadingsAt, pairs: list[PointPair], policy: Policy, *, of_configurations: bool
) -> _Differences:
    """By kind. The sure ones come first, and then the largest."""
    numeric = [pair for pair in pairs if not np.isnan(points.value[[pair.base.point, pair.head.point]]).any()]
    by_kind: _Differences = defaultdict(list)
    for pair in numeric:
        found = _difference(points, readings, pair, policy, tested=len(numeric), of_configurations=of_configurations)
        if found:
            by_kind[found.kind].append(found)
    for differences in by_kind.values():
        differences.sort(
            key=lambda difference: (difference.confidence is Confidence.LOW, -abs(difference.change_share or np.inf))
        )
    return by_kind


def _difference(
    points: Points, readings: ReadingsAt, pair: PointPair, policy: Policy, *, tested: int, of_configurations: bool
) -> SeriesDifference | None:
    series = points.series[pair.head.series]
    to_head_unit = unit_factor(points.series[pair.base.series].unit, series.unit)
    base_value, head_value = float(points.value[pair.base.point]) * to_head_unit, float(points.value[pair.head.point])
    if abs(head_value - base_value) <= max(policy.threshold(series), _ROUNDING_ERROR) * abs(base_value):
        return None

    def readings_at(side: SeriesPoint, value: float) -> Readings:
        key = points.series[side.series].id, points.commits[points.commit[side.point]].id
        # A server reads these later than the points, and the store may have changed in between.
        stored = readings.get(key) or _StoredReadings([value], [], None, series.unit)
        factor = unit_factor(stored.unit, series.unit)
        attempts, samples = np.array(stored.attempts) * factor, np.array(stored.samples) * factor
        return Readings(value, attempts, samples, json.loads(stored.details or "{}"))

    base, head = readings_at(pair.base, base_value), readings_at(pair.head, head_value)
    history = points.value[points.up_to(pair.base.series, pair.base.point)] * to_head_unit
    judgement = judge(
        base,
        head,
        history[~np.isnan(history)],
        threshold=policy.explicit_threshold(series),
        tested=tested,
        is_scatter=is_scatter(series.metric),
    )
    if judgement is None:
        return None
    confidence, note = judgement
    kind = _kind_of(worse_by=policy.worse_sign(series) * (head_value - base_value))
    if not of_configurations and (machine_change := _machine_change(points, pair)):
        kind, note = EventKind.MACHINE, f"the machine changed: {machine_change}"
    return SeriesDifference(
        kind=kind,
        series=series,
        base=base_value,
        head=head_value,
        change_share=share_of(base_value, head_value),
        confidence=confidence,
        note=note,
        parts=largest_time_changes(base, head),
    )


def _kind_of(worse_by: float) -> EventKind:
    if worse_by > 0:
        return EventKind.REGRESSION
    return EventKind.IMPROVEMENT if worse_by < 0 else EventKind.CHANGE


def _machine_change(points: Points, pair: PointPair) -> str:
    """How the head's machine differs from the base's, unless the series has lately run on it."""
    base_machine, head_machine = points.machine[pair.base.point], points.machine[pair.head.point]
    if head_machine in points.machine[points.up_to(pair.base.series, pair.base.point)][-_RECENT_POINTS:]:
        return ""
    return machine_difference(points.machines[base_machine], points.machines[head_machine])


def _number_sure(differences: list[SeriesDifference]) -> int:
    return sum(difference.confidence is not Confidence.LOW for difference in differences)


def _verdict(differences: _Differences, new_failures: list[ModelFailure], tested: int) -> str:
    worse, better = differences[EventKind.REGRESSION], differences[EventKind.IMPROVEMENT]
    counts = {"regression": _number_sure(worse), "new failure": len(new_failures), "improvement": _number_sure(better)}
    sentences = []
    if found := [count(number, noun) for noun, number in counts.items() if number]:
        sentences.append(f"{listing(found)}.")
    maybe_worse, maybe_better = len(worse) - _number_sure(worse), len(better) - _number_sure(better)
    if maybe_worse or maybe_better:
        sentences.append(
            f"{maybe_worse:,} series got worse and {maybe_better:,} better, with too little history to tell that from "
            "noise. Run each side 3 times."
        )
    if moved := len(differences[EventKind.MACHINE]):
        sentences.append(f"{moved:,} series moved on a changed machine, so the code cannot be judged by those.")
    if not tested:
        sentences.append("No series ran on both sides, so nothing was compared.")
    return " ".join(sentences) or f"No regression in {tested:,} series."
