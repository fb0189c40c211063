"""Sets two commits, or two configurations, side by side."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from rankwise.core.confidence import Confidence
from rankwise.core.text import count, listing
from rankwise.history.detect.differences import SideResults, judge, parts
from rankwise.history.detect.models import Model, failure_kind, models_at, relative_speed, speedups
from rankwise.history.detect.points import Points, load_commits, load_points, withheld
from rankwise.history.detect.policy import Policy
from rankwise.history.detect.sides import choose_sides
from rankwise.history.importers.metrics import is_scatter, unit_factor
from rankwise.history.render.naming import machine_difference, share_of, short, telling_labels, title
from rankwise.history.results import SCHEMA, Both, Comparison, EventKind, ModelFailure, SeriesDifference
from rankwise.history.storage.database import Connection


def compare(connection: Connection, base: str, head: str, at: str | None, policy: Policy) -> Comparison:
    sides = choose_sides(load_commits(connection), base, head, at)
    points = load_points(connection, sides.commits)
    numbers = {each.id: number for number, each in enumerate(points.commits)}
    varied = sides.base.selector.keys() | sides.head.selector.keys()
    bases = _bases(points, numbers[sides.base.commit], numbers[sides.head.commit])
    old = models_at(points, sides.base, varied, bases)
    new = models_at(points, sides.head, varied, {each.suite: numbers[sides.head.commit] for each in points.series})
    labels = [name for name in telling_labels(points.series) if name not in varied]
    names = {
        key: title(points.series[next(iter(own.points.values()))[0]], labels, False) for key, own in (old | new).items()
    }
    common = [key for key in new if key in old]
    pairs = {
        model: [(old[model].points[key], own) for key, own in new[model].points.items() if key in old[model].points]
        for model in common
    }
    readings = _readings(connection, points, {*bases.values(), numbers[sides.head.commit]})
    numeric = [(a, b) for own in pairs.values() for a, b in own if not np.isnan(points.value[[a[1], b[1]]]).any()]
    differences: dict[EventKind, list[SeriesDifference]] = defaultdict(list)
    for one, other in numeric:
        if found := _difference(points, readings, one, other, policy, len(numeric), bool(varied)):
            differences[found.kind].append(found)
    for own in differences.values():
        own.sort(key=lambda each: (each.confidence is Confidence.LOW, -abs(each.change_share or np.inf)))
    failures: dict[str, list[ModelFailure]] = defaultdict(list)
    for key, model in new.items():
        if kind := failure_kind(points, old.get(key), model):
            failures[kind].append(ModelFailure(names[key], model.text))
    passing = [pairs[key] for key in common if not old[key].fails and not new[key].fails]
    rates = [sum(not side[key].fails for key in common) / max(len(common), 1) for side in (old, new)]
    warnings = [*sides.warnings, *withheld(connection), *policy.unused(points.series)]
    warnings += [
        f"The suite {suite} did not run at the base, so its base is {short(points.commits[commit].id)}."
        for suite, commit in bases.items()
        if commit != numbers[sides.base.commit]
    ]

    def only(own: dict[Any, Model], other: dict[Any, Model]) -> tuple[str, ...]:
        """Whole models, and then single series of the others. A failure stands in for what it kept from running."""
        singles = [
            points.series[index]
            for key in common
            for series, (index, point) in own[key].points.items()
            if series not in other[key].points and points.passed[point] and not other[key].fails
        ]
        return (
            *(names[key] for key in own if key not in other),
            *(f"{title(each, labels)}: {each.metric}" for each in singles),
        )

    # A model's key ends with its arch.
    left, joined = ({key[:-1] for key in own.keys() - other.keys()} for own, other in ((old, new), (new, old)))
    if left & joined and "arch" not in varied:
        warnings.append(
            "Some models ran on other hardware on each side, and are not compared. --label arch=NAME joins them."
        )
    sure = [each for each in differences[EventKind.REGRESSION] if each.confidence is not Confidence.LOW]
    return Comparison(
        schema=SCHEMA,
        verdict=_verdict(differences, failures["new"], sum(map(len, pairs.values()))),
        base=sides.base.name if varied else sides.base.commit,
        head=f"{sides.head.name} at {short(sides.head.commit)}" if varied else sides.head.commit,
        worse=bool(sure or failures["new"]),
        series=sum(map(len, pairs.values())),
        models=len(common),
        relative_speed=relative_speed(points, passing),
        geomean_speedup=speedups(points, passing),
        pass_rate=Both(round(rates[0], 4), round(rates[1], 4), len(common)) if common else None,
        regressions=tuple(differences[EventKind.REGRESSION]),
        improvements=tuple(differences[EventKind.IMPROVEMENT]),
        other_changes=(*differences[EventKind.MACHINE], *differences[EventKind.CHANGE]),
        new_failures=tuple(failures["new"]),
        flaky_failures=tuple(failures["flaky"]),
        existing_failures=tuple(failures["existing"]),
        fixed_failures=tuple(failures["fixed"]),
        only_base=only(old, new),
        only_head=only(new, old),
        warnings=tuple(warnings),
    )


def _bases(points: Points, base: int, head: int) -> dict[str, int]:
    """By suite. One that ran at the head and not at the base, as a nightly one may, goes back to its latest run."""
    latest: dict[str, int] = {}
    at_head = set()
    for index, series in enumerate(points.series):
        own = points.commit[points.of(index)]
        latest[series.suite] = max(latest.get(series.suite, -1), int(own[own <= base].max(initial=-1)))
        at_head |= {series.suite} if own[-1] == head else set()
    return {suite: commit for suite, commit in latest.items() if commit == base or (commit >= 0 and suite in at_head)}


def _readings(connection: Connection, points: Points, commits: Iterable[int]) -> dict[tuple[int, int], Any]:
    """The attempts, samples and details of each series at these commits."""
    rows = connection.execute(f"""
        SELECT known.number, commit_number, list(value), flatten(list(samples)),
            arg_max(details, added), any_value(unit)
        FROM taken JOIN known ON series = known.name
        WHERE commit_number IN ({", ".join(map(str, commits))}) AND value IS NOT NULL GROUP BY ALL
    """).fetchall()
    return {(row[0], row[1]): row[2:] for row in rows}


def _difference(
    points: Points,
    readings: dict[tuple[int, int], Any],
    one: tuple[int, int],
    other: tuple[int, int],
    policy: Policy,
    tested: int,
    configurations: bool,
) -> SeriesDifference | None:
    series = points.series[other[0]]
    scale = unit_factor(points.series[one[0]].unit, series.unit)
    values = float(points.value[one[1]]) * scale, float(points.value[other[1]])
    if abs(values[1] - values[0]) <= max(policy.threshold(series), 1e-12) * abs(values[0]):
        return None
    both = []
    for (index, point), value in zip((one, other), values, strict=True):
        attempts, samples, details, unit = readings[index, points.commit[point]]
        numbers = (np.array(each) * unit_factor(unit, series.unit) for each in (attempts, samples))
        both.append(SideResults(value, next(numbers), next(numbers), json.loads(details or "{}")))
    history = points.value[points.starts[one[0]] : one[1] + 1] * scale
    history = history[~np.isnan(history)]
    found = judge(both[0], both[1], history, policy.own_threshold(series), tested, is_scatter(series.metric))
    if found is None:
        return None
    worse = policy.worse_sign(series) * (values[1] - values[0])
    kind = EventKind.REGRESSION if worse > 0 else EventKind.IMPROVEMENT if worse < 0 else EventKind.CHANGE
    machines = [points.machines[points.machine[point]] for _, point in (one, other)]
    # A machine that the base's history has seen is already part of its noise.
    familiar = points.machine[other[1]] in points.machine[points.starts[one[0]] : one[1] + 1][-10:]
    moved = "" if configurations or familiar else machine_difference(*machines)
    note = f"the machine changed: {moved}" if moved else found[1]
    return SeriesDifference(
        EventKind.MACHINE if moved else kind, series, *values, share_of(*values), found[0], note, parts(*both)
    )


def _verdict(differences: dict[EventKind, list[SeriesDifference]], failures: list[ModelFailure], tested: int) -> str:
    sure, doubted = (
        {kind: sum((each.confidence is Confidence.LOW) == low for each in own) for kind, own in differences.items()}
        for low in (False, True)
    )
    counts = {
        "regression": sure.get(EventKind.REGRESSION),
        "new failure": len(failures),
        "improvement": sure.get(EventKind.IMPROVEMENT),
    }
    found = [count(number, noun) for noun, number in counts.items() if number]
    unsure = doubted.get(EventKind.REGRESSION, 0) + doubted.get(EventKind.IMPROVEMENT, 0)
    sentences = [f"{listing(found)}."] * bool(found)
    if unsure:
        sentences.append(
            f"{doubted.get(EventKind.REGRESSION, 0):,} series got worse and {doubted.get(EventKind.IMPROVEMENT, 0):,} "
            "better, with too little history to tell that from noise. Run each side 3 times."
        )
    if moved := len(differences[EventKind.MACHINE]):
        sentences.append(f"{moved:,} series moved on a changed machine, so the code cannot be judged by those.")
    if not tested:
        sentences.append("No series ran on both sides, so nothing was compared.")
    return " ".join(sentences) or f"No regression in {tested:,} series."
