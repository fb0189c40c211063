"""A store's results as one point for each series and commit, in the order of the commits."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rankwise.core.arrays import Floats, Ints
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
    # One entry for each point:
    commit: Indices  # position in `commits`
    value: Floats
    passed: Indices  # the number of attempts that did
    failed: Indices
    machine: Indices  # position in `machines`
    texts: dict[tuple[int, int], str]  # of failures, by series and commit

    def of(self, series: int) -> slice:
        return slice(self.starts[series], self.starts[series + 1])

    def up_to(self, series: int, point: int) -> slice:
        """The series' points as far as this one, which is included."""
        return slice(self.starts[series], point + 1)

    def at_commits(self, commits: list[Commit]) -> "Points":
        """As `load_points` gives them for these commits, in this order, without reading the store again."""
        position = {commit.id: at for at, commit in enumerate(commits)}
        new_commit = np.array([position.get(commit.id, -1) for commit in self.commits], np.int32)
        kept = np.flatnonzero(new_commit[self.commit] >= 0)
        owner = np.searchsorted(self.starts, kept, "right") - 1
        order = np.lexsort((new_commit[self.commit[kept]], owner))
        kept, owner = kept[order], owner[order]
        present, new_owner = np.unique(owner, return_inverse=True)
        failing = np.flatnonzero(self.failed[kept]).tolist()
        return Points(
            series=[self.series[index] for index in present.tolist()],
            commits=commits,
            machines=self.machines,
            starts=np.searchsorted(new_owner, np.arange(len(present) + 1)),
            commit=new_commit[self.commit[kept]],
            value=self.value[kept],
            passed=self.passed[kept],
            failed=self.failed[kept],
            machine=self.machine[kept],
            texts={
                (int(new_owner[at]), int(new_commit[self.commit[kept[at]]])): self.texts[
                    owner[at], self.commit[kept[at]]
                ]
                for at in failing
            },
        )

    @property
    def owner(self) -> NDArray[np.int64]:
        """For each point, its series' position in `series`."""
        return np.repeat(np.arange(len(self.series)), np.diff(self.starts))


def withheld(connection: Connection) -> list[str]:
    """A warning, if private results were left out."""
    return [WITHHELD for _ in connection.execute("FROM withheld").fetchall()]


def load_commits(connection: Connection) -> list[Commit]:
    """By commit time. A rebase gives many commits one time, and their parents order those."""
    rows = connection.execute(f"""
        SELECT {COMMIT}, coalesce(min(commit_time), min(time)), list(DISTINCT branch), any_value(parent)
        FROM stored GROUP BY 1 ORDER BY 2, min(time), min(added), min(position)
    """).fetchall()
    if not rows:
        raise NothingPublicError(f"The store has no public results. {WITHHELD}")
    times = {commit: time for commit, time, _, _ in rows}
    places = _places_in_chains(times, parents={commit: parent for commit, _, _, parent in rows})
    commits = [Commit(commit, time, tuple(branches)) for commit, time, branches, _ in rows]
    return sorted(commits, key=lambda commit: (commit.time, places[commit.id]))


def _places_in_chains(times: dict[str, datetime], parents: dict[str, str]) -> dict[str, tuple[int, int]]:
    """A chain is a line of descent whose commits have one time. Gives each commit's chain, and its depth in that."""
    places: dict[str, tuple[int, int]] = {}
    for number, commit in enumerate(times):
        descendants = []
        while commit not in places:  # climbs to the chain's root, or to a commit that is placed already
            places[commit] = (number, 0)
            if times.get(parents[commit]) == times[commit]:
                descendants.append(commit)
                commit = parents[commit]
        for child in reversed(descendants):
            chain, depth = places[parents[child]]
            places[child] = (chain, depth + 1)
    return places


def choose_branch(commits: list[Commit], wanted: str | None) -> str | None:
    counts = Counter(branch for commit in commits for branch in commit.branches)
    if wanted is not None and wanted not in counts:
        known = listing(sorted(filter(None, counts))) or "no branch"
        raise UnknownBranchError(f"There are no results on the branch {wanted}. The store has {known}.")
    busiest = counts.most_common(1)[0][0]
    return wanted or next((trunk for trunk in TRUNKS if trunk in counts), busiest)


def load_points(connection: Connection, commits: list[Commit]) -> Points:
    """It leaves behind the view `taken`, of the results that count, and the table `known`, of the series' numbers."""
    connection.register("chosen", _numbered([commit.id for commit in commits]))
    connection.execute(f"""
        CREATE OR REPLACE VIEW as_filed AS SELECT stored.*, chosen.number AS commit_number
        FROM stored JOIN chosen ON {COMMIT} = chosen.name WHERE status != 'skipped';
        CREATE OR REPLACE VIEW taken AS FROM as_filed;
    """)
    series = _series(connection)
    if _restore_lost_settings(connection, series):
        series = _series(connection)
    machines = [name for (name,) in connection.execute("SELECT DISTINCT machine FROM taken ORDER BY 1").fetchall()]
    connection.register("machines", _numbered(machines))
    connection.register("known", _series_table(series))
    scale_of_unit = " ".join(f"WHEN {quoted(unit)} THEN {factor!r}::DOUBLE" for unit, factor in SCALES.items())
    # One row for each attempt, in its series' unit. Its key is one number for the series and the commit: its point.
    rows: dict[str, Any] = connection.execute(f"""
        SELECT known.number::BIGINT * {len(commits)} + commit_number AS key, status = 'ok' AS passed,
            coalesce(value * coalesce((CASE unit {scale_of_unit} END) / scale, 1), 'nan') AS value,
            machines.number AS machine
        FROM taken JOIN known ON series = known.name JOIN machines ON machine = machines.name
    """).fetchnumpy()
    order = np.argsort(rows["key"], kind="stable")
    key, passed, value = rows["key"][order], rows["passed"][order], rows["value"][order]
    first = np.flatnonzero(np.diff(key, prepend=-1))  # each point's first attempt
    attempts = np.diff(first, append=len(key))
    if len(key):
        passes = np.add.reduceat(passed.astype(np.int32), first)
        machine = np.maximum.reduceat(rows["machine"][order], first)
    else:
        passes = machine = np.zeros(0, np.int32)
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
        value=_medians(key, value, first, attempts),
        passed=passes.astype(np.int32),
        failed=(attempts - passes).astype(np.int32),
        machine=machine,
        texts={(index, commit): text for index, commit, text in texts},
    )


def _restore_lost_settings(connection: Connection, all_series: list[Series]) -> bool:
    """Whether any result of `taken` has moved to another series."""
    fuller_by_id = fuller_series(all_series)
    if not fuller_by_id:
        return False
    fuller_ids = [series.id for fuller in fuller_by_id.values() for series in fuller]
    connection.register("related", _numbered([*fuller_by_id, *fuller_ids]))
    entries: dict[str, list[FiledResults]] = defaultdict(list)
    fields = ", ".join(FiledResults._fields)
    query = f"SELECT DISTINCT {fields} FROM as_filed SEMI JOIN related ON series = related.name"
    for row in connection.execute(query).fetchall():
        entries[row[0]].append(FiledResults(*row))
    moved = []
    for bare, fuller in fuller_by_id.items():
        related = [*entries[bare], *(entry for series in fuller for entry in entries[series.id])]
        for entry, target in moves(bare, fuller, related):
            moved.append(entry._asdict() | {"new_series": target.id, "new_params": target.params})
    if moved:
        connection.register("moved", pa.Table.from_pylist(moved))
        connection.execute(f"""
            CREATE OR REPLACE VIEW taken AS SELECT as_filed.* REPLACE (
                coalesce(new_series, as_filed.series) AS series, coalesce(new_params, params) AS params)
            FROM as_filed LEFT JOIN moved USING ({fields})
        """)
    return bool(moved)


def _numbered(names: list[str]) -> pa.Table:
    return pa.table({"name": pa.array(names, pa.string()), "number": np.arange(len(names), dtype=np.int32)})


def _series_table(all_series: list[Series]) -> pa.Table:
    scales = pa.array([SCALES.get(series.unit) for series in all_series], pa.float64())
    return _numbered([series.id for series in all_series]).append_column("scale", scales)


def _series(connection: Connection) -> list[Series]:
    """The latest unit counts, and results in another unit of time or size are converted to it."""
    labels = ", ".join(f"any_value({name})" for name in KEY[:-1])
    key_columns = ", ".join(str(number) for number in range(2, 2 + len(KEY)))  # SQL counts from 1, which is the id
    rows = connection.execute(f"""
        SELECT series, {labels}, arg_max(metric, commit_number),
            coalesce(arg_max(nullif(unit, ''), commit_number), ''), arg_max(better, commit_number),
            arg_max(tolerance, commit_number)
        FROM taken GROUP BY series ORDER BY {key_columns}
    """).fetchall()
    return [Series(*row) for row in rows]


def _medians(key: Ints, value: Floats, first: Ints, attempts: Ints) -> Floats:
    """The median of each point's attempts, passing over NaN. It sorts `value` in place, within each point."""
    if not len(key):
        return value
    repeated = np.flatnonzero(np.repeat(attempts > 1, attempts))  # only these need sorting
    value[repeated] = value[repeated][np.lexsort((value[repeated], key[repeated]))]  # NaN goes last
    numbers = np.maximum(np.add.reduceat(~np.isnan(value), first, dtype=np.int64), 1)
    lower_middle, upper_middle = first + (numbers - 1) // 2, first + numbers // 2
    return value[lower_middle] / 2 + value[upper_middle] / 2  # halved first, so that the sum cannot overflow
