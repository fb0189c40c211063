"""Sets two commits, or two configurations, side by side."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

import numpy as np

from rankwise.core.confidence import Confidence
from rankwise.core.errors import RankwiseError
from rankwise.core.text import count, listing
from rankwise.formats.results.metrics import SECONDS, role_of
from rankwise.formats.results.record import LABELS
from rankwise.history.database import Connection
from rankwise.history.differences import Reading, judge, parts
from rankwise.history.naming import machine_difference, share_of, short, telling_labels, title
from rankwise.history.points import SCALES, Points, load_commits, load_points, withheld
from rankwise.history.policy import Policy
from rankwise.history.results import SCHEMA, Both, Comparison, Difference, Failure, Kind, Series
from rankwise.history.sides import Side, choose_sides, fields_of

_Key = tuple[object, ...]


@dataclass
class _Model:
    """One side's series of a model, and its point in each."""

    points: dict[_Key, tuple[int, int]] = field(default_factory=dict)
    fails: bool = False  # some series had no attempt that passed
    mixed: bool = False  # some series had attempts of both kinds
    text: str = ""


def compare(connection: Connection, base: str, head: str, at: str | None, policy: Policy) -> Comparison:
    sides = choose_sides(load_commits(connection), base, head, at)
    points = load_points(connection, sides.commits)
    numbers = {each.id: number for number, each in enumerate(points.commits)}
    varied = sides.base.selector.keys() | sides.head.selector.keys()
    old, new = (_models(points, side, numbers[side.commit], varied) for side in sides[:2])
    labels = [name for name in telling_labels(points.series) if name not in varied]
    names = {
        key: title(points.series[next(iter(own.points.values()))[0]], labels, False) for key, own in (old | new).items()
    }
    common = [key for key in new if key in old]
    pairs = {
        model: [(old[model].points[key], own) for key, own in new[model].points.items() if key in old[model].points]
        for model in common
    }
    readings = _readings(connection, points, {numbers[side.commit] for side in sides[:2]})
    numeric = [(a, b) for own in pairs.values() for a, b in own if not np.isnan(points.value[[a[1], b[1]]]).any()]
    differences: dict[Kind, list[Difference]] = defaultdict(list)
    for one, other in numeric:
        if found := _difference(points, readings, one, other, policy, len(numeric), bool(varied)):
            differences[found.kind].append(found)
    for own in differences.values():
        own.sort(key=lambda each: (each.confidence is Confidence.LOW, -abs(each.change_share or np.inf)))
    failures: dict[str, list[Failure]] = defaultdict(list)
    for key, model in new.items():
        if kind := _failure_kind(points, old.get(key), model):
            failures[kind].append(Failure(names[key], model.text))
    passing = [pairs[key] for key in common if not old[key].fails and not new[key].fails]
    rates = [sum(not side[key].fails for key in common) / max(len(common), 1) for side in (old, new)]
    warnings = [*sides.warnings, *withheld(connection), *policy.unused(points.series)]
    if {key[:-1] for key in old.keys() - new.keys()} & {
        key[:-1] for key in new.keys() - old.keys()
    } and "arch" not in varied:
        warnings.append(
            "Some models ran on other hardware on each side, and are not compared. --label arch=NAME joins them."
        )
    sure = [each for each in differences[Kind.REGRESSION] if each.confidence is not Confidence.LOW]
    return Comparison(
        schema=SCHEMA,
        verdict=_verdict(differences, failures["new"], len(numeric), bool(common)),
        base=sides.base.name if varied else sides.base.commit,
        head=f"{sides.head.name} at {short(sides.head.commit)}" if varied else sides.head.commit,
        worse=bool(sure or failures["new"]),
        series=sum(map(len, pairs.values())),
        models=len(common),
        relative_speed=_relative_speed(points, passing),
        geomean_speedup=_speedups(points, passing),
        pass_rate=Both(round(rates[0], 4), round(rates[1], 4), len(common)) if common else None,
        regressions=tuple(differences[Kind.REGRESSION]),
        improvements=tuple(differences[Kind.IMPROVEMENT]),
        other_changes=(*differences[Kind.MACHINE], *differences[Kind.CHANGE]),
        new_failures=tuple(failures["new"]),
        flaky_failures=tuple(failures["flaky"]),
        existing_failures=tuple(failures["existing"]),
        fixed_failures=tuple(failures["fixed"]),
        only_base=tuple(names[key] for key in old if key not in new),
        only_head=tuple(names[key] for key in new if key not in old),
        warnings=tuple(warnings),
    )


def _models(points: Points, side: Side, commit: int, varied: set[str]) -> dict[_Key, _Model]:
    models: dict[_Key, _Model] = defaultdict(_Model)
    at = np.flatnonzero(points.commit == commit)
    for index, point in zip(points.owner[at].tolist(), at.tolist(), strict=True):
        if side.takes(series := points.series[index]):
            fields = {name: value for name, value in fields_of(series).items() if name not in varied}
            model = models[tuple(fields.get(name) for name in LABELS)]
            model.points[series.metric, *sorted(fields.items())] = (index, point)
            if points.failed[point]:
                model.fails |= not points.passed[point]
                model.mixed |= bool(points.passed[point])
                model.text = model.text or points.texts[index, commit]
    if not models:
        offered = {
            f"{name}={fields_of(points.series[index]).get(name)}"
            for index in points.owner[at]
            for name in side.selector
        }
        hint = f" There are {listing(sorted(offered))}." * bool(offered)
        raise RankwiseError(f"There are no results for {side.name} at {short(side.commit)}.{hint}")
    return dict(models)


def _readings(connection: Connection, points: Points, commits: Iterable[int]) -> dict[tuple[int, int], Any]:
    """The attempts, samples and details of each series at these commits."""
    rows = connection.execute(f"""
        SELECT known.number, commit_number, list(value), flatten(list(samples)),
            arg_max(details, added), any_value(unit)
        FROM taken JOIN known ON series = known.name
        WHERE commit_number IN ({", ".join(map(str, commits))}) AND value IS NOT NULL GROUP BY ALL
    """).fetchall()
    return {(row[0], row[1]): row[2:] for row in rows}


def _factor(unit: str, wanted: str) -> float:
    return SCALES[unit] / SCALES[wanted] if unit in SCALES and wanted in SCALES else 1.0


def _difference(
    points: Points,
    readings: dict[tuple[int, int], Any],
    one: tuple[int, int],
    other: tuple[int, int],
    policy: Policy,
    tested: int,
    configurations: bool,
) -> Difference | None:
    series = points.series[other[0]]
    scale = _factor(points.series[one[0]].unit, series.unit)
    values = float(points.value[one[1]]) * scale, float(points.value[other[1]])
    if abs(values[1] - values[0]) <= max(policy.threshold(series), 1e-12) * abs(values[0]):
        return None
    both = []
    for (index, point), value in zip((one, other), values, strict=True):
        attempts, samples, details, unit = readings[index, points.commit[point]]
        numbers = (np.array(each) * _factor(unit, series.unit) for each in (attempts, samples))
        both.append(Reading(value, next(numbers), next(numbers), json.loads(details or "{}")))
    history = points.value[points.starts[one[0]] : one[1] + 1] * scale
    found = judge(both[0], both[1], history[~np.isnan(history)], policy.own_threshold(series), tested)
    if found is None:
        return None
    worse = policy.worse_sign(series) * (values[1] - values[0])
    kind = Kind.REGRESSION if worse > 0 else Kind.IMPROVEMENT if worse < 0 else Kind.CHANGE
    machines = [points.machines[points.machine[point]] for _, point in (one, other)]
    # A machine that the base's history has seen is already part of its noise.
    familiar = points.machine[other[1]] in points.machine[points.starts[one[0]] : one[1] + 1][-10:]
    moved = "" if configurations or familiar else machine_difference(*machines)
    note = f"the machine changed: {moved}" if moved else found[1]
    return Difference(Kind.MACHINE if moved else kind, series, *values, share_of(*values), found[0], note, parts(*both))


def _failure_kind(points: Points, old: _Model | None, new: _Model) -> str | None:
    if not new.fails:
        return "flaky" if new.mixed else "fixed" if old and old.fails else None
    if old is None:
        return "new"
    broken = {key for key, (_, point) in new.points.items() if not points.passed[point]}
    # A model that fails at one size on the base may still newly fail at another.
    fresh = [old.points[key] for key in broken if key in old.points and points.passed[old.points[key][1]]]
    if old.fails and not fresh:
        return "existing"
    for index, point in fresh or old.points.values():
        past = slice(points.starts[index], point + 1)
        passed, failed = points.passed[past] > 0, points.failed[past] > 0
        # One breakage that was mended is not flakiness. Two are, and so is one that passed on a retry.
        if (passed & failed).any() or (~passed[:-1] & passed[1:]).sum() >= 2:
            return "flaky"
    return "new"


_Pairs = list[list[tuple[tuple[int, int], tuple[int, int]]]]


def _positive(points: Points, models: _Pairs) -> Iterable[list[tuple[Series, float, float]]]:
    for pairs in models:
        values = [
            (
                points.series[b[0]],
                points.value[a[1]] * _factor(points.series[a[0]].unit, points.series[b[0]].unit),
                points.value[b[1]],
            )
            for a, b in pairs
        ]
        yield [(series, float(old), float(new)) for series, old, new in values if old > 0 and new > 0]


def _relative_speed(points: Points, models: _Pairs) -> float | None:
    """Each model counts once, by its times, or failing those by its rates or its wall time."""
    speeds = []
    for own in _positive(points, models):
        times = [old / new for series, old, new in own if role_of(series.metric, series.unit) == "execution"]
        rates = [new / old for series, old, new in own if series.unit.endswith("/s")]
        walls = [old / new for series, old, new in own if series.unit in SECONDS and series.metric == "wall_time"]
        speeds += [geometric_mean(ratios) for ratios in [times or rates or walls] if ratios]
    return round(geometric_mean(speeds), 4) if speeds else None


def _speedups(points: Points, models: _Pairs) -> Both | None:
    found = [
        [each[1:] for each in own if role_of(each[0].metric, "") == "speedup"] for own in _positive(points, models)
    ]
    means = [[geometric_mean(side) for side in zip(*own, strict=True)] for own in found if own]
    if not means:
        return None
    old, new = (round(geometric_mean(side), 4) for side in zip(*means, strict=True))
    return Both(old, new, len(means))


def _verdict(differences: dict[Kind, list[Difference]], failures: list[Failure], tested: int, common: bool) -> str:
    sure, doubted = (
        {kind: sum((each.confidence is Confidence.LOW) == low for each in own) for kind, own in differences.items()}
        for low in (False, True)
    )
    counts = {
        "regression": sure.get(Kind.REGRESSION),
        "new failure": len(failures),
        "improvement": sure.get(Kind.IMPROVEMENT),
    }
    found = [count(number, noun) for noun, number in counts.items() if number]
    unsure = doubted.get(Kind.REGRESSION, 0) + doubted.get(Kind.IMPROVEMENT, 0)
    sentences = [f"{listing(found)}."] * bool(found)
    if unsure:
        sentences.append(
            f"{doubted.get(Kind.REGRESSION, 0):,} series got worse and {doubted.get(Kind.IMPROVEMENT, 0):,} "
            "better, with "
            "too little history to tell that from noise. Run each side 3 times."
        )
    if moved := len(differences[Kind.MACHINE]):
        sentences.append(f"{moved:,} series moved on a changed machine, so the code cannot be judged by those.")
    if not common:
        sentences.append("The two sides have no model in common.")
    return " ".join(sentences) or f"No regression in {tested:,} series."
