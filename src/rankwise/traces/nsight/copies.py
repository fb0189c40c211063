"""Gives SQLite a local export to open, also for a report, a compressed export or a file at a URL.

Such a file is first exported or unpacked in a private temporary folder. Only the events and their names are then copied
to the cache, because a whole export also holds the environment and the output of every process.
"""

import hashlib
import shlex
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from rankwise.core.compression import BrokenStreamError, byte_chunks
from rankwise.core.files import cache_folder, reason_of
from rankwise.core.text import short_name
from rankwise.inputs.filenames import is_nsight_report
from rankwise.inputs.sources import Source
from rankwise.traces.errors import DamagedTraceError
from rankwise.traces.nsight import database
from rankwise.traces.nsight.database import Export, is_sqlite, open_export
from rankwise.traces.nsight.payloads import MODULE_CLASS, PayloadDecoder
from rankwise.traces.nsight.place import read_place, rows_of

EXPORT_OPTIONS = ("export", "--type", "sqlite", "--include-blobs=true")
SUFFIX = ".nsight"

_ON_STREAM = ("start", "end", "globalPid", "deviceId", "streamId", "correlationId")
# By table: the columns that the reader uses.
_KEPT = {
    database.KERNELS: (*_ON_STREAM, "demangledName", "shortName"),
    database.COPIES: (*_ON_STREAM, "copyKind", "srcKind", "dstKind"),
    database.FILLS: _ON_STREAM,
    database.GRAPHS: (*_ON_STREAM, "graphId"),
    database.SYNCS: (*_ON_STREAM, "syncType"),
    database.CALLS: ("start", "end", "globalTid", "correlationId", "nameId"),
    database.RANGES: ("start", "end", "globalTid", "eventType", "text", "textId", "binaryData"),
    database.PAYLOAD_FIELDS: ("schemaId", "name", "type", "offset"),
    database.SESSION_START: ("utcEpochNs",),
    database.DEVICES: ("id", "name", "totalMemory"),
}
_STRING_COLUMNS = ("demangledName", "shortName", "nameId", "textId")
_MOST_ERROR_CHARS = 200


def local_export(source: Source) -> Path:
    if source.filesystem is None:
        with source.open() as file:
            if is_sqlite(file):
                return Path(source.address)
    # A new copy of a file takes the place of its old ones, which have the same start to their names.
    identity = _digest(source.address, source.filesystem and source.filesystem.unstrip_protocol(source.address))
    copy = cache_folder() / f"{identity}-{_digest(source.size_bytes, source.stamp, _KEPT)}{SUFFIX}"
    is_first_look = source.part is None
    if not copy.is_file() or (source.stamp is None and is_first_look):
        with TemporaryDirectory(prefix="rankwise-") as folder:
            _keep_events(_whole_export(source, Path(folder)), copy)
        for older in set(copy.parent.glob(f"{identity}-*{SUFFIX}")) - {copy}:
            older.unlink(missing_ok=True)
    return copy


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _whole_export(source: Source, folder: Path) -> Path:
    export = folder / "export.sqlite"
    if not is_nsight_report(source.path):
        _unpack(source, export)
        with export.open("rb") as file:
            if is_sqlite(file):
                return export
        raise DamagedTraceError("it is no SQLite file" if source.size_bytes else "it is empty")
    beside = str(Path(source.name).with_suffix(".sqlite"))
    command = shlex.join(["nsys", *EXPORT_OPTIONS, "--force-overwrite=true", "--output", beside, source.name])
    if not (nsys := shutil.which("nsys")):
        raise DamagedTraceError(
            f"only Nsight Systems reads its reports, and nsys is not on PATH. Where it is installed, run `{command}`"
        )
    report = folder / f"report{'.qdrep' if '.qdrep' in source.path.name.lower() else '.nsys-rep'}"
    _unpack(source, report)
    arguments = [nsys, *EXPORT_OPTIONS, "--output", str(export), str(report)]
    done = subprocess.run(
        arguments, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL, check=False
    )
    if done.returncode or not export.is_file():
        said = " ".join((done.stderr or done.stdout).replace(str(report), source.name).split())
        raise DamagedTraceError(
            f"nsys could not export it ({short_name(said, _MOST_ERROR_CHARS)}). "
            f"With an nsys as new as the one that recorded it, run `{command}`"
        )
    return export


def _unpack(source: Source, target: Path) -> None:
    try:
        with source.open() as file, target.open("wb") as unpacked:
            unpacked.writelines(byte_chunks(file))
    except BrokenStreamError as error:
        raise DamagedTraceError(f"{error}. Copy it again") from None


def _keep_events(whole: Path, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = TemporaryDirectory(prefix=".", dir=target.parent)
    except OSError as error:
        raise DamagedTraceError(
            f"it needs a copy in {target.parent}: {reason_of(error)}. Set RANKWISE_CACHE_DIR to a folder with room"
        ) from None
    partial = Path(folder.name, target.name)
    with folder, open_export(whole) as export:
        with closing(sqlite3.connect(partial)) as copy, copy:
            _copy_tables(export, copy)
        partial.replace(target)


def _copy_tables(export: Export, copy: sqlite3.Connection) -> None:
    string_ids: set[int] = set()
    for table, wanted in _KEPT.items():
        if not (columns := [f'"{column}"' for column in wanted if export.has(table, column)]):
            continue
        copy.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
        rows = export.rows(f"SELECT {', '.join(columns)} FROM {table}")
        copy.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})", rows)
        for column in _STRING_COLUMNS:
            if column in wanted:
                distinct = export.rows(f"SELECT DISTINCT {export.number(table, column)} FROM {table}")
                string_ids.update(string_id for (string_id,) in distinct)
    if export.has(database.RANGES, "binaryData"):
        decoder = PayloadDecoder(export)
        blobs = export.rows(f"SELECT DISTINCT binaryData FROM {database.RANGES}")
        string_ids.update(decoder.fields(blob).get(MODULE_CLASS, -1) for (blob,) in blobs)
    copy.execute(f"CREATE TABLE {database.STRINGS} (id INTEGER PRIMARY KEY, value)")
    strings = ((string_id, text) for string_id in string_ids if (text := export.string(string_id)))
    copy.executemany(f"INSERT INTO {database.STRINGS} VALUES (?, ?)", strings)
    for table, settings in rows_of(read_place(export)).items():
        copy.execute(f"CREATE TABLE {table} (name, value)")
        copy.executemany(f"INSERT INTO {table} VALUES (?, ?)", settings)
