"""Everything that the dashboard shows, at one moment, as files that a server gives out or a site holds."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, fields
from datetime import UTC, datetime
from functools import cache, partial
from importlib.resources import files
from typing import Any

import numpy as np

from rankwise.core.terminal import to_json
from rankwise.history.dashboard.trends import Trends
from rankwise.history.dashboard.verdicts import pairs_for_a_site, verdicts
from rankwise.history.detect.checking import acceptances, check, series_histories
from rankwise.history.detect.points import Points, choose_branch, load_commits, load_points
from rankwise.history.detect.policy import Policy
from rankwise.history.importers.metrics import role_of
from rankwise.history.results import Event, EventKind, Series
from rankwise.history.storage.database import Connection, reading
from rankwise.history.storage.rows import digest
from rankwise.history.storage.store import Store
from rankwise.report.html.page import page

_MOST_COMPARED = 500  # the latest commits, in a static site
_FILTERS = ("suite", "dtype", "device")
_LISTS = ("regressions", "suspects", "improvements", "stopped", "machine_changes", "other_changes", "fixed", "accepted")


@cache
def shell() -> bytes:
    scripts = ("chart.js", "overview.js", "series.js", "compare.js", "app.js")
    return page(
        "Benchmark history",
        None,
        ("charts.js", *(files(__package__).joinpath(name) for name in scripts)),
        loads_data=True,
    )


def script(name: str, data: object) -> bytes:
    """Data comes as scripts, since a page that is opened from a folder may not fetch."""
    return f"received({to_json(name)},{to_json(data, compact=True)});\n".encode()


def no_content(name: str) -> bytes:
    return script(name, {"content": None})


def failure(name: str, message: str) -> bytes:
    return script(name, {"error": message})


def notice(text: str) -> bytes:
    return f"notify({to_json(text)});\n".encode()


def _numbers(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(each) else each for each in values.tolist()]


class Content:
    def __init__(
        self, store: Store, branch: str | None, policy: Policy, private: bool, is_static: bool = False
    ) -> None:
        def load(connection: Connection) -> Points:
            return load_points(connection, load_commits(connection))

        self._points = points = reading(store, private, load)
        self._policy, self._branch = policy, choose_branch(points.commits, branch)
        self._judge = partial(verdicts, store, private, points, policy)
        histories = series_histories(points, self._branch, policy)
        self._histories = {history.series.id: history for history in histories}
        self.check = check(points, histories, self._branch, acceptances(store), [])
        ended = (*self.check.stopped, *self.check.accepted, *self.check.machine_changes)
        self._stopped = {event.series.id for event in ended if self._has_ended(event)}
        self._trends = Trends(points, self._branch, self._stopped)
        self._commit_files = {digest(each.id, 12): at for at, each in enumerate(points.commits)}
        self._model_files = {each.model: digest(each.model, 2) for each in points.series}
        self._file_of = list(self._commit_files)
        self._compared = range(len(points.commits))[-_MOST_COMPARED:]
        # A server judges a pair when it is asked to. By the base's file, and then the head's.
        self._verdicts: dict[str, dict[str, Any]] | None = None
        if is_static:
            self._verdicts = defaultdict(dict)
            pairs = pairs_for_a_site(points, self._branch, self.check, self._compared)
            for (base, head), verdict in self._judge(pairs).items():
                self._verdicts[self._file_of[base]][self._file_of[head]] = verdict
        self._stamp = datetime.now(UTC).isoformat()
        self._index = self._script("index", self._overview(private))

    def _has_ended(self, event: Event) -> bool:
        """A series that goes on under another `arch` has a change of machine after its own last result."""
        last = self._points.commits[self._histories[event.series.id].latest_commit].id
        return event.kind is EventKind.STOPPED or (event.kind is EventKind.MACHINE and event.last_commit_before == last)

    def hides(self, commit: str | None) -> str | None:
        """The branch that is shown, if a result of this commit with no branch would not be on it."""
        is_known = any(known.id == commit and any(known.branches) for known in self._points.commits)
        return None if is_known else self._branch

    def names(self) -> Iterator[str]:
        yield from sorted({f"series/{each[:2]}" for each in self._histories})
        yield from sorted({f"models/{each}" for each in self._model_files.values()})
        yield from (f"commits/{self._file_of[at]}" for at in self._compared)
        yield from (f"verdicts/{base}" for base in self._verdicts or ())
        yield "index"

    def file(self, name: str) -> bytes | None:
        kind, _, key = name.partition("/")
        if kind == "series":
            return self._script(name, {each: self.series(each) for each in self._histories if each[:2] == key})
        if kind == "models":
            return self._script(
                name, self._trends.grouped((*_FILTERS, "model"), lambda model: self._model_files[model] == key)
            )
        if kind == "commits" and key in self._commit_files:
            return self._script(name, self._commit(self._commit_files[key]))
        if kind == "verdicts" and self._verdicts is not None:
            return self._script(name, self._verdicts[key])
        base, _, head = key.partition("-")
        if kind == "verdicts" and base != head and {base, head} <= self._commit_files.keys():
            (verdict,) = self._judge([(self._commit_files[base], self._commit_files[head])]).values()
            return self._script(name, {head: verdict})
        return self._index if name == "index" else None

    def _script(self, name: str, content: object) -> bytes:
        return script(name, {"stamp": self._stamp, "content": content})

    def series(self, identity: str) -> dict[str, Any]:
        history, points = self._histories[identity], self._points
        commits, failed = points.commit[history.at], points.failed[history.at] > 0
        numeric = np.flatnonzero(~np.isnan(points.value[history.at]))
        return {
            "commits": commits.tolist(),
            "values": _numbers(points.value[history.at]),
            "passed": points.passed[history.at].tolist(),
            "failures": {int(each): points.texts[history.index, each] for each in commits[failed]},
            "levels": [(int(numeric[start]), level) for start, level in history.levels],
        }

    def _commit(self, commit: int) -> dict[str, Any]:
        points = self._points
        at = np.flatnonzero(points.commit == commit)
        owners = np.searchsorted(points.starts, at, "right") - 1
        failures = {int(each): points.texts[each, commit] for each in owners[points.passed[at] == 0]}
        return {"series": owners.tolist(), "values": _numbers(points.value[at]), "failures": failures}

    def _overview(self, private: bool) -> dict[str, Any]:
        points, policy = self._points, self._policy
        numbers = {each.id: at for at, each in enumerate(points.series)}

        def row(series: Series) -> tuple[object, ...]:
            history = self._histories.get(series.id)
            at = history.at if history else np.zeros(0, np.int64)
            latest = _numbers(points.value[at[-1:]])
            last_pass = np.flatnonzero(points.passed[at] > 0).max(initial=-1)
            return (
                *astuple(series),
                role_of(series.metric, series.unit),
                policy.worse_sign(series),
                latest[0] if latest else None,
                int(len(at) - 1 - last_pass),
                series.id in self._stopped,
                len(at),
            )

        def event(each: Event) -> dict[str, Any]:
            return vars(each) | {"series": numbers[each.series.id]}

        return {
            "verdict": self.check.verdict,
            "branch": self._branch,
            "private": private,
            "commits": [
                {
                    "id": each.id,
                    "time": f"{each.time:%Y-%m-%d %H:%M}",
                    "file": key,
                    "branches": sorted(filter(None, each.branches)),
                }
                for key, each in zip(self._commit_files, points.commits, strict=True)
            ],
            "columns": [
                *(each.name for each in fields(Series)),
                "role",
                "worse",
                "latest",
                "failing_for",
                "stopped",
                "points",
            ],
            "series": [*map(row, points.series)],
            "judged": None if self._verdicts is None else list(self._verdicts),
            "modelFiles": list(self._model_files.items()),
            "events": {name: [*map(event, getattr(self.check, name))] for name in _LISTS},
            "trendCommits": self._trends.commits,
            "trends": self._trends.grouped(_FILTERS),
        }
