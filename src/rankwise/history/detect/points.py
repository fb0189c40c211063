"""A store's results as one point for each series and commit, in the order of the commits."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rankwise.core.arrays import Floats
from rankwise.core.text import listing
from rankwise.history.detect.lost_settings import FiledResults, fuller_series, moves
from rankwise.history.git import TRUNKS
from rankwise.history.importers.metrics import SCALES
from rankwise.history.results import Series
from rankwise.history.storage.database import Connection, NothingPublicError, UnknownBranchError, quoted
from rankwise.history.storage.rows import KEY

Indices = NDArray[np.int32]
COMMIT = "coalesce(commit, batch)"  # outside git, each file stands for one
WITHHELD = "Private results are left out. --private includes them."


class Commit(NamedTuple):
    id: str
    time: datetime
    branches: tuple[str | None, ...]


@dataclass(frozen=True)
class Points:
    """Sorted by series and then commit. A point's value is the median of its attempts that passed, or NaN."""

    series: list[Series]
    commits: list[Commit]
    machines: list[str]
    starts: NDArray[np.int64]  # of each series' points, and their end
    commit: Indices
    value: Floats
    passed: Indices
    failed: Indices
    machine: Indices
    texts: dict[tuple[int, int], str]  # of failures, by series and commit

    def of(self, series: int) -> slice:
        return slice(self.starts[series], self.starts[series + 1])

    @property
    def owner(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.series)), np.diff(self.starts))


def withheld(connection: Connection) -> list[str]:
    return [WITHHELD] * len(connection.execute("FROM withheld").fetchall())


def load_commits(connection: Connection) -> list[Commit]:
    """By commit time. A rebase gives many commits one time, and their parents order those."""
    rows = connection.execute(f"""
        SELECT {COMMIT}, coalesce(min(commit_time), min(time)), list(DISTINCT branch), any_value(parent)
        FROM stored GROUP BY 1 ORDER BY 2, min(time), min(added), min(position)
    """).fetchall()
    if not rows:
        raise NothingPublicError(f"The store has no public results. {WITHHELD}")
    times, parents = {row[0]: row[1] for row in rows}, {row[0]: row[3] for row in rows}
    places: dict[str, tuple[int, int]] = {}  # of the chain of such commits, and within it
    for number, commit in enumerate(times):
        chain = []
        while commit not in places:
            places[commit] = (number, 0)
            if times.get(parents[commit]) == times[commit]:
                chain.append(commit)
                commit = parents[commit]
        for child in reversed(chain):
            root, depth = places[parents[child]]
            places[child] = (root, depth + 1)
    rows.sort(key=lambda row: (row[1], places[row[0]]))
    return [Commit(commit, time, tuple(branches)) for commit, time, branches, _ in rows]


def choose_branch(commits: list[Commit], wanted: str | None) -> str | None:
    counts = Counter(branch for commit in commits for branch in commit.branches)
    if wanted is not None and wanted not in counts:
        known = listing(sorted(filter(None, counts))) or "no branch"
        raise UnknownBranchError(f"There are no results on the branch {wanted}. The store has {known}.")
    return wanted or next((each for each in TRUNKS if each in counts), counts.most_common(1)[0][0])


def load_points(connection: Connection, commits: list[Commit]) -> Points:
    connection.register("chosen", _numbered([each.id for each in commits]))
    connection.execute(f"""
        CREATE OR REPLACE VIEW as_filed AS SELECT stored.*, chosen.number AS commit_number
        FROM stored JOIN chosen ON {COMMIT} = chosen.name WHERE status != 'skipped';
        CREATE OR REPLACE VIEW taken AS FROM as_filed;
    """)
    series = _series(connection)
    if _restore_lost_settings(connection, series):
        series = _series(connection)
    machines = [each for (each,) in connection.execute("SELECT DISTINCT machine FROM taken ORDER BY 1").fetchall()]
    connection.register("machines", _numbered(machines))
    scales = pa.array([SCALES.get(each.unit) for each in series], pa.float64())
    connection.register("known", _numbered([each.id for each in series]).append_column("scale", scales))
    scale = " ".join(f"WHEN {quoted(unit)} THEN {factor!r}::DOUBLE" for unit, factor in SCALES.items())
    rows: dict[str, Any] = connection.execute(f"""
        SELECT known.number::BIGINT * {len(commits)} + commit_number AS key, status = 'ok' AS passed,
            coalesce(value * coalesce((CASE unit {scale} END) / scale, 1), 'nan') AS value, machines.number AS machine
        FROM taken JOIN known ON series = known.name JOIN machines ON machine = machines.name
    """).fetchnumpy()
    order = np.argsort(rows["key"], kind="stable")
    key, passed, value = (rows[name][order] for name in ("key", "passed", "value"))
    first = np.flatnonzero(np.diff(key, prepend=-1))
    sizes = np.diff(first, append=len(key))
    passes = np.add.reduceat(passed.astype(np.int32), first) if len(key) else np.zeros(0, np.int32)
    texts = connection.execute("""
        SELECT number, commit_number, coalesce(arg_max(text, added), '') FROM taken JOIN known ON series = known.name
        WHERE status = 'failed' GROUP BY ALL
    """).fetchall()
    return Points(
        series=series,
        commits=commits,
        machines=machines,
        starts=np.searchsorted(key[first], np.arange(len(series) + 1) * len(commits)),
        commit=(key[first] % len(commits)).astype(np.int32),
        value=_medians(key, value, first, sizes),
        passed=passes.astype(np.int32),
        failed=(sizes - passes).astype(np.int32),
        machine=np.maximum.reduceat(rows["machine"][order], first) if len(key) else passes,
        texts={(own, commit): text for own, commit, text in texts},
    )


def _restore_lost_settings(connection: Connection, series: list[Series]) -> bool:
    """Whether any result of `taken` has moved to another series."""
    if not (fuller := fuller_series(series)):
        return False
    connection.register("kin", _numbered([*fuller, *(own.id for others in fuller.values() for own in others)]))
    entries: dict[str, list[FiledResults]] = defaultdict(list)
    query = f"SELECT DISTINCT {', '.join(FiledResults._fields)} FROM as_filed SEMI JOIN kin ON series = kin.name"
    for row in connection.execute(query).fetchall():
        entries[row[0]].append(FiledResults(*row))
    moved = [
        entry._asdict() | {"new_series": target.id, "new_params": target.params}
        for bare, others in fuller.items()
        for entry, target in moves(bare, others, [*entries[bare], *(row for own in others for row in entries[own.id])])
    ]
    if moved:
        connection.register("moved", pa.Table.from_pylist(moved))
        connection.execute(f"""
            CREATE OR REPLACE VIEW taken AS SELECT as_filed.* REPLACE (
                coalesce(new_series, as_filed.series) AS series, coalesce(new_params, params) AS params)
            FROM as_filed LEFT JOIN moved USING ({", ".join(FiledResults._fields)})
        """)
    return bool(moved)


def _numbered(names: list[str]) -> pa.Table:
    return pa.table({"name": pa.array(names, pa.string()), "number": np.arange(len(names), dtype=np.int32)})


def _series(connection: Connection) -> list[Series]:
    """The latest unit counts, and results in another unit of time or size are converted to it."""
    labels = ", ".join(f"any_value({name})" for name in KEY[:-1])
    rows = connection.execute(f"""
        SELECT series, {labels}, arg_max(metric, commit_number),
            coalesce(arg_max(nullif(unit, ''), commit_number), ''), arg_max(better, commit_number),
            arg_max(tolerance, commit_number)
        FROM taken GROUP BY series ORDER BY {", ".join(str(at + 2) for at in range(len(KEY)))}
    """).fetchall()
    return [Series(*row) for row in rows]


def _medians(key: NDArray[np.int64], value: Floats, first: NDArray[np.int64], sizes: NDArray[np.int64]) -> Floats:
    if not len(key):
        return value
    repeated = np.flatnonzero(np.repeat(sizes > 1, sizes))
    value[repeated] = value[repeated][np.lexsort((value[repeated], key[repeated]))]  # NaN goes last
    numbers = np.maximum(np.add.reduceat(~np.isnan(value), first, dtype=np.int64), 1)
    return value[first + (numbers - 1) // 2] / 2 + value[first + numbers // 2] / 2
