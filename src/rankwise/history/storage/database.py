"""A store as the DuckDB view `results`. Every reader comes through here, so privacy is settled in one place."""

import glob
import re
from collections.abc import Callable
from typing import TypeVar

import duckdb
import pyarrow as pa

from rankwise.core.errors import RankwiseError
from rankwise.history.storage import privacy
from rankwise.history.storage.files import GoneError
from rankwise.history.storage.rows import KEY, NOT_PUBLIC
from rankwise.history.storage.store import Store

Connection = duckdb.DuckDBPyConnection
_Answer = TypeVar("_Answer")


class EmptyStoreError(RankwiseError):
    """There is nothing to show."""


class NothingPublicError(EmptyStoreError):
    pass


class UnknownBranchError(EmptyStoreError):
    pass


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def reading(store: Store, private: bool, work: Callable[[Connection], _Answer], verbatim: bool = False) -> _Answer:
    """Runs `work`, and again if a compaction took a file from under it.

    `stored` is `results` without the numbering of attempts, which is slow. `withheld` has a row if any are private.
    Unless `verbatim`, credentials are hidden.
    """

    def attempt() -> _Answer:
        parts = [part for part in store.parts() if part.batches != part.repeated]
        if not parts:
            raise EmptyStoreError(f"There are no results in {store.name}. Add some with: rankwise history add FILE")
        sizes = {part.name: part.size_bytes for part in parts}
        paths = store.shelf.local(sizes)
        store.shelf.forget_all_but(sizes)

        def scan(names: list[str], without: frozenset[str] = frozenset()) -> str:
            listed = ", ".join(quoted(glob.escape(str(paths[name]))) for name in names)
            unless = f"WHERE batch NOT IN ({', '.join(map(quoted, without))})" * bool(without)
            return f"SELECT * FROM read_parquet([{listed}], hive_partitioning = false) {unless}"

        scans = [scan([part.name for part in parts if not part.repeated])]
        scans += [scan([part.name], part.repeated) for part in parts if part.repeated]
        try:
            with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
                _define(connection, " UNION ALL ".join(scans), store, private, verbatim)
                return work(connection)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            if not all(path.exists() for path in paths.values()):
                raise GoneError(f"A file vanished from {store.name}. Try again.") from None
            if named := re.search(r"(?:results|packs)/v\d+-\w+\.parquet", str(error)):
                raise store.damaged(named[0]) from None
            raise RankwiseError(str(error)) from None

    return store.retrying(attempt)


def _define(connection: Connection, scan: str, store: Store, private: bool, verbatim: bool) -> None:
    batches = store.note_keys("private")
    marked = f"private OR batch IN ({', '.join(map(quoted, batches))})" if batches else "private"
    connection.register("hidden_by_note", store.hidden_rows())
    connection.execute(f"""
        SET enable_progress_bar = false;
        CREATE VIEW marked AS SELECT * REPLACE ({marked} AS private) FROM ({scan});
        CREATE TABLE hidden AS FROM hidden_by_note;
    """)
    if connection.execute("SELECT 1 FROM marked WHERE private LIMIT 1").fetchall():
        connection.execute(f"INSERT INTO hidden {privacy.public_twins('marked')}")
    changes = [] if verbatim else privacy.replacements(connection, "marked")
    if connection.execute("FROM hidden LIMIT 1").fetchall():
        is_hidden = "EXISTS (FROM hidden WHERE hidden.batch = marked.batch AND hidden.position = marked.position)"
        changes.append(f"private OR {is_hidden} AS private")
    replaced = f"REPLACE ({', '.join(changes)})" if changes else ""
    connection.execute(f"CREATE VIEW as_uploaded AS SELECT * {replaced} FROM marked")
    masked = ", ".join(f"NULL::VARCHAR AS {name}" for name in NOT_PUBLIC)
    shown = "* FROM whole" if private else f"* REPLACE ({masked}) FROM whole WHERE NOT private"
    connection.execute(f"""
        CREATE VIEW whole AS {_with_runners_machines(connection, private)};
        CREATE VIEW stored AS SELECT {shown};
        CREATE VIEW withheld AS SELECT 1 FROM whole WHERE private AND NOT {private} LIMIT 1;
        CREATE VIEW results AS SELECT *, row_number() OVER (
            PARTITION BY series, commit ORDER BY time, added, position) AS attempt FROM stored;
    """)


def _with_runners_machines(connection: Connection, private: bool) -> str:
    """The query that puts a runner's bare uploads into the series of its full ones, if those are of one machine.

    `add --server` tells the device and the hardware, which are part of a series. A file that is posted does not.
    """
    is_bare = "runner IS NOT NULL AND machine = '{}' AND arch = ''"
    if not connection.execute(f"SELECT 1 FROM marked WHERE {is_bare} LIMIT 1").fetchall():
        return "FROM as_uploaded"
    same = ", ".join(name for name in KEY if name not in ("device", "arch"))
    connection.execute(f"""
        CREATE TABLE rejoined AS SELECT runner, bare.series AS bare_series, any_value(described.series) AS new_series,
            any_value(described.device) AS new_device, any_value(described.arch) AS new_arch
        FROM (SELECT DISTINCT runner, series, device, {same} FROM as_uploaded WHERE {is_bare}) AS bare
        JOIN (
            SELECT DISTINCT runner, series, device, arch, {same} FROM as_uploaded
            WHERE runner IS NOT NULL AND machine != '{{}}' AND ({private} OR NOT private)
        ) AS described USING (runner, {same})
        WHERE bare.device IN ('', described.device) GROUP BY ALL HAVING count(*) = 1
    """)
    return """
        SELECT as_uploaded.* REPLACE (coalesce(new_series, series) AS series, coalesce(new_device, device) AS device,
            coalesce(new_arch, arch) AS arch)
        FROM as_uploaded LEFT JOIN rejoined ON as_uploaded.runner = rejoined.runner AND series = bare_series
    """
