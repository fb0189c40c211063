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


def export(connection: Connection, format: str, private: bool, file: BinaryIO) -> int:
    """Returns the number of results."""
    columns = (*_COLUMNS, *("host", "private") * private, *("machine",) * (format == "v3"))
    cursor = connection.execute(f"SELECT {', '.join(columns)} FROM results ORDER BY time, batch, position")
    rows = (row for chunk in iter(lambda: cursor.fetchmany(10_000), []) for row in chunk)
    if format == "csv":
        return write_csv(columns, rows, file)
    written = 0
    for written, row in enumerate(rows, 1):  # noqa: B007
        file.write(json.dumps(_v3(dict(zip(columns, row, strict=True)))).encode() + b"\n")
    return written


def write_csv(columns: Sequence[str], rows: Iterable[Sequence[object]], file: BinaryIO) -> int:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    try:
        writer = csv.writer(text)
        writer.writerow(map(inert, columns))
        return sum(bool(writer.writerow(_cells(row))) for row in rows)
    finally:
        text.detach()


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
    if text and text.isascii() and text.isdecimal() and len(text) < 19:
        return int(text)
    return int(digest(text, 12), 16) if text else 0


def _v3(row: dict[str, Any]) -> dict[str, Any]:
    """v3 has no place for a unit, a direction or a failure, so they go in the metric's `extra_info`."""
    machine = json.loads(row["machine"])
    about = {name: str(row[name]) for name in ("unit", "better", "value", "tolerance") if row[name] not in (None, "")}
    info: dict[str, Any] = about | {"private": "true"} if row.get("private") else about
    if row["status"] != OK:
        info |= {"status": row["status"], "message": row["text"] or ""}
    if row["text"] and (row["status"] == OK or row["metric"] == "accuracy"):
        info["benchmark_values"] = [row["text"]]
    runner = {
        "name": row["device"],
        "type": row["arch"],
        "cpu_info": machine.get("cpu", ""),
        "gpu_info": machine.get("gpu", ""),
    }
    runner |= {"cpu_count": _number(machine.get("cores")), "gpu_count": _number(machine.get("gpus"))}
    runner["extra_info"] = {key: value for key, value in machine.items() if "driver" in key}
    runner["extra_info"] |= {"hostname": row["host"]} if row.get("host") else {}
    inductor = row["suite"] in ("torchbench", "huggingface", "timm_models")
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
        "runners": [runner],
        "benchmark": {
            "name": "TorchInductor" if inductor else row["suite"],
            "mode": row["mode"],
            "dtype": row["dtype"],
        },
        "model": {"name": row["model"], "backend": row["backend"], "origins": [row["suite"]] * inductor},
        "inputs": {"params": {"dtype": "", "extra_info": params_of(row["params"])}} if row["params"] else {},
        "metric": {
            "name": row["metric"],
            "benchmark_values": row["samples"] or [row["value"]] * (row["value"] is not None),
            "target_value": row["target"] or 0,
            "extra_info": info,
        },
    }
