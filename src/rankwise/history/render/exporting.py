"""Results as v3 records for PyTorch's benchmark database, and as CSV. `history add` reads both back."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, BinaryIO

from rankwise.core.text import inert
from rankwise.history.importers.record import OK, params_of
from rankwise.history.storage.database import Connection
from rankwise.history.storage.rows import KEY, digest

FORMATS = ("v3", "csv")
_COLUMNS = (
    *(*KEY, "value", "samples", "unit", "better", "status", "text", "target", "tolerance", "repo", "branch", "commit"),
    *("commit_time", "run", "job", "run_attempt", "attempt", "time"),
)
_ROWS_AT_ONCE = 10_000
_INDUCTOR_SUITES = ("torchbench", "huggingface", "timm_models")
_MOST_DIGITS = 18  # that always fit in a signed 64-bit integer


def export(connection: Connection, format: str, private: bool, file: BinaryIO) -> int:
    """Returns the number of results."""
    columns = list(_COLUMNS)
    if private:
        columns += ["host", "private"]
    if format == "v3":
        columns.append("machine")
    rows = _fetch(connection.execute(f"SELECT {', '.join(columns)} FROM results ORDER BY time, batch, position"))
    if format == "csv":
        return write_csv(columns, rows, file)
    written = 0
    for row in rows:
        record = _v3_record(dict(zip(columns, row, strict=True)))
        file.write(json.dumps(record).encode() + b"\n")
        written += 1
    return written


def _fetch(cursor: Connection) -> Iterator[Sequence[object]]:
    while rows := cursor.fetchmany(_ROWS_AT_ONCE):
        yield from rows


def write_csv(columns: Sequence[str], rows: Iterable[Sequence[object]], file: BinaryIO) -> int:
    """Returns the number of rows."""
    text = io.TextIOWrapper(file, "utf-8", newline="")
    try:
        writer = csv.writer(text)
        writer.writerow(map(inert, columns))
        written = 0
        for row in rows:
            writer.writerow(_cells(row))
            written += 1
        return written
    finally:
        text.detach()  # or the wrapper would close the caller's file


def _cells(row: Sequence[object]) -> Iterator[object]:
    for cell in row:
        if isinstance(cell, datetime):
            yield f"{cell.isoformat()}Z" if cell.tzinfo is None else cell.isoformat()
        elif isinstance(cell, list):
            yield inert(" ".join(map(str, cell)))
        else:
            yield inert(cell) if isinstance(cell, str) else cell


def _number(text: str | None) -> int:
    """The database wants numbers for ids, and some services give names."""
    if text and text.isascii() and text.isdecimal() and len(text) <= _MOST_DIGITS:
        return int(text)
    return int(digest(text, 12), 16) if text else 0


def _v3_record(row: dict[str, Any]) -> dict[str, Any]:
    inductor = row["suite"] in _INDUCTOR_SUITES
    return {
        "timestamp": int(row["time"].replace(tzinfo=UTC).timestamp()),
        "schema_version": "v3",
        "name": row["suite"],
        "repo": row["repo"] or "",
        "head_branch": row["branch"] or "",
        "head_sha": row["commit"] or "",
        "workflow_id": _number(row["run"]),
        "run_attempt": row["run_attempt"] or row["attempt"],
        "job_id": _number(row["job"]),
        "runners": [_v3_runner(row)],
        "benchmark": {
            "name": "TorchInductor" if inductor else row["suite"],
            "mode": row["mode"],
            "dtype": row["dtype"],
        },
        "model": {"name": row["model"], "backend": row["backend"], "origins": [row["suite"]] if inductor else []},
        "inputs": {"params": {"dtype": "", "extra_info": params_of(row["params"])}} if row["params"] else {},
        "metric": _v3_metric(row),
    }


def _v3_runner(row: dict[str, Any]) -> dict[str, Any]:
    machine = json.loads(row["machine"])
    extra_info = {key: value for key, value in machine.items() if "driver" in key}
    if row.get("host"):
        extra_info["hostname"] = row["host"]
    return {
        "name": row["device"],
        "type": row["arch"],
        "cpu_info": machine.get("cpu", ""),
        "gpu_info": machine.get("gpu", ""),
        "cpu_count": _number(machine.get("cores")),
        "gpu_count": _number(machine.get("gpus")),
        "extra_info": extra_info,
    }


def _v3_metric(row: dict[str, Any]) -> dict[str, Any]:
    """v3 has no place for a unit, a direction or a failure, so they go in the metric's `extra_info`."""
    extra_info: dict[str, Any] = {
        name: str(row[name]) for name in ("unit", "better", "value", "tolerance") if row[name] not in (None, "")
    }
    if row.get("private"):
        extra_info["private"] = "true"
    if row["status"] != OK:
        extra_info |= {"status": row["status"], "message": row["text"] or ""}
    if row["text"] and (row["status"] == OK or row["metric"] == "accuracy"):
        extra_info["benchmark_values"] = [row["text"]]
    value = [] if row["value"] is None else [row["value"]]
    return {
        "name": row["metric"],
        "benchmark_values": row["samples"] or value,
        "target_value": row["target"] or 0,
        "extra_info": extra_info,
    }
