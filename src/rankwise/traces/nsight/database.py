"""Opens an export, and selects from tables and columns that it may or may not have."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from rankwise.traces.errors import DamagedTraceError, NotATraceError

_SQLITE_MAGIC = b"SQLite format 3\0"

KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
COPIES = "CUPTI_ACTIVITY_KIND_MEMCPY"
FILLS = "CUPTI_ACTIVITY_KIND_MEMSET"
GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
CALLS = "CUPTI_ACTIVITY_KIND_RUNTIME"
SYNCS = "CUPTI_ACTIVITY_KIND_SYNCHRONIZATION"
RANGES = "NVTX_EVENTS"
PAYLOAD_FIELDS = "NVTX_PAYLOAD_SCHEMA_ENTRIES"
STRINGS = "StringIds"
SESSION_START = "TARGET_INFO_SESSION_START_TIME"
SYSTEM = "TARGET_INFO_SYSTEM_ENV"
DEVICES = "TARGET_INFO_GPU"
LAUNCH_SETTINGS = "META_DATA_CAPTURE"

# A global id has the thread in its low bits, and the process above them.
ID_BITS = 24
ID_MASK = (1 << ID_BITS) - 1

# Push/pop ranges and start/end ranges. One that was never closed may have no length, at a time that means nothing.
IS_RANGE = 'eventType IN (59, 60) AND "end" > start'

Row = tuple[Any, ...]
_BATCH_ROWS = 20_000
_LARGEST_ID = 2**63
_EXPORT_AGAIN = "Copy it again, or export it again from its .nsys-rep"


class Export:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        # A view, a virtual table or a generated column would run the file's own SQL, so none of those counts.
        plain = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0")
        self._tables = {name for (name,) in plain}
        self._columns: dict[str, set[str]] = {}

    def columns(self, table: str) -> set[str]:
        """Empty for a table that is missing. Nsight makes a table only when it has a row for it."""
        if table not in self._tables:
            return set()
        if table not in self._columns:
            described = self.connection.execute("SELECT name, hidden FROM pragma_table_xinfo(?)", [table])
            self._columns[table] = {name for name, is_generated in described if not is_generated}
        return self._columns[table]

    def has(self, table: str, *columns: str) -> bool:
        return bool(self.columns(table)) and self.columns(table).issuperset(columns)

    def require(self, table: str, *columns: str) -> bool:
        """Whether the table is there. Raises if it is there without one of these columns."""
        present = self.columns(table)
        if present and (missing := [column for column in columns if column not in present]):
            raise DamagedTraceError(f"its table {table} has no column {missing[0]}. {_EXPORT_AGAIN}")
        return bool(present)

    def column(self, table: str, name: str) -> str:
        """SQL for a column that some versions lack."""
        return f'"{name}"' if name in self.columns(table) else "NULL"

    def number(self, table: str, name: str) -> str:
        """SQL for a column as an integer, which is -1 where it is empty or missing."""
        return f"coalesce(CAST({self.column(table, name)} AS INTEGER), -1)"

    def batches(self, query: str, *parameters: Any) -> Iterator[list[Row]]:
        cursor = self.connection.execute(query, parameters)
        return iter(lambda: cursor.fetchmany(_BATCH_ROWS), [])

    def rows(self, query: str, *parameters: Any) -> Iterator[Row]:
        return self.connection.execute(query, parameters)

    def first(self, query: str, *parameters: Any) -> Any:
        """The first row's first value, or None."""
        return next(self.rows(query, *parameters), [None])[0]

    def string(self, string_id: int) -> str:
        """Looked up one at a time, since the same table holds every process's environment and output."""
        if not 0 <= string_id < _LARGEST_ID:
            return ""
        return str(self.first(f"SELECT value FROM {STRINGS} WHERE id = ?", string_id) or "")


def is_sqlite(file: BinaryIO) -> bool:
    return file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC


@contextmanager
def open_export(path: Path) -> Iterator[Export]:
    """Read-only, and with no lock or journal, so that it also opens on a read-only or shared file system."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
            connection.text_factory = lambda text: text.decode("utf-8", "replace")
            connection.execute("PRAGMA trusted_schema = OFF")
            export = Export(connection)
            if not export.has(STRINGS, "id", "value"):
                raise NotATraceError("it is an SQLite file, but no export of Nsight Systems")
            yield export
    except sqlite3.Error as error:
        raise DamagedTraceError(f"it is damaged or cut short ({error}). {_EXPORT_AGAIN}") from None
