"""The public functions. `store` is a folder or an fsspec URL; by default RANKWISE_STORE, or .rankwise/history."""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from datetime import datetime
from typing import Any, BinaryIO

import duckdb

from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.core.text import listing
from rankwise.history.adding import add_files
from rankwise.history.detect import checking, comparing
from rankwise.history.detect.points import Points, choose_branch, load_commits, load_points, withheld
from rankwise.history.detect.policy import Policy
from rankwise.history.importers.record import BadRecordError, moment
from rankwise.history.origin import Origin, Setting, setting_here
from rankwise.history.render import exporting
from rankwise.history.results import Added, Check, Comparison, Event
from rankwise.history.storage.database import Connection, reading
from rankwise.history.storage.store import Location, Store
from rankwise.history.uploads import keeper
from rankwise.inputs.discover import Paths, listed


def add(
    files: Paths,
    store: Location = None,
    *,
    commit: str | None = None,
    branch: str | None = None,
    run: str | None = None,
    attempt: int | None = None,
    time: datetime | str | None = None,
    labels: Mapping[str, str] | None = None,
    private: bool = False,
    server: str | None = None,
) -> Added:
    """Store the results in these files, or upload them to `server`. Bad records are listed in `problems`.

    `labels` sets the suite, model, backend, mode, dtype, device or arch. Any other name becomes a parameter.
    """
    setting = setting_for(commit, branch, run, attempt, time, labels or {}, private)
    return add_files(listed(files), setting, keeper(store, server))


def setting_for(
    commit: str | None,
    branch: str | None,
    run: str | None,
    attempt: int | None,
    time: datetime | str | None,
    labels: Mapping[str, str],
    private: bool,
) -> Setting:
    try:
        when = moment(time)
    except BadRecordError as error:
        raise RankwiseError(f"Cannot add the results: {error}.") from None
    given = Origin(commit=commit or None, branch=branch, run=run and str(run), run_attempt=attempt, time=when)
    return setting_here(given, {name: str(value) for name, value in labels.items()}, private)


def check(
    store: Location = None,
    *,
    branch: str | None = None,
    thresholds: Mapping[str, float] | None = None,
    better: Mapping[str, str] | None = None,
    private: bool = False,
) -> Check:
    """Judge every series of a branch. `thresholds` gives, by metric, the least change that matters, as a share."""
    policy, opened = Policy(thresholds or {}, better or {}), Store(store)

    def load(connection: Connection) -> tuple[Points, str | None, list[str]]:
        commits = load_commits(connection)
        chosen = choose_branch(commits, branch)
        return (
            load_points(connection, [each for each in commits if chosen in each.branches]),
            chosen,
            withheld(connection),
        )

    points, chosen, warnings = reading(opened, private, load)
    histories = checking.series_histories(points, chosen, policy)
    return checking.check(
        points, histories, chosen, checking.acceptances(opened), warnings + policy.unused(points.series)
    )


def accept(events: Iterable[Event], store: Location = None, *, reason: str = "") -> None:
    """Close these events of a check, so that later checks pass."""
    if own := list(events):
        checking.store_acceptance(Store(store), own, reason)


def compare(
    base: str,
    head: str,
    store: Location = None,
    *,
    commit: str | None = None,
    thresholds: Mapping[str, float] | None = None,
    better: Mapping[str, str] | None = None,
    private: bool = False,
) -> Comparison:
    """Judge `head` against its merge base with `base`, or two configurations such as `dtype=int8` at `commit`."""
    policy = Policy(thresholds or {}, better or {})
    return reading(Store(store), private, lambda connection: comparing.compare(connection, base, head, commit, policy))


def query(sql: str, store: Location = None) -> Any:
    """One SELECT over the table `results`, private ones included, as a `pyarrow.Table`."""

    def run(connection: Connection) -> Any:
        statements = connection.extract_statements(sql)
        if [each.type for each in statements] != [duckdb.StatementType.SELECT]:
            raise RankwiseError("A query is one SELECT, such as: SELECT model, metric, value FROM results")
        return connection.sql(sql).to_arrow_table()

    return reading(Store(store), True, run, verbatim=True)


def export(
    path: str | os.PathLike[str] | BinaryIO, store: Location = None, *, format: str = "v3", private: bool = False
) -> int:
    """Write every result as `v3` or `csv`, and return how many there were."""
    if format.lower() not in exporting.FORMATS:
        raise RankwiseError(f"There is no format {format!r}. There are {listing(exporting.FORMATS)}.")

    def write(connection: Connection) -> int:
        with atomic(path) if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
            return exporting.export(connection, format.lower(), private, file)

    return reading(Store(store), private, write)
