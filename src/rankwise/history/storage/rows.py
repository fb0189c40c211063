"""A file's results and their setting as the rows that are stored. `SCHEMA` is version 1 of the stored format."""

import hashlib
import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from rankwise.core.credentials import HIDDEN, is_secret
from rankwise.history.importers.metrics import without_unit
from rankwise.history.importers.record import (
    HOST,
    LABELS,
    LONGEST_NAME,
    BadRecordError,
    ImportedFile,
    Result,
    is_private,
)
from rankwise.history.origin import Origin, Setting
from rankwise.history.storage.privacy import FREE_TEXT, PRIVATE_FLEET, shown

_TEXT, _NUMBER, _TIME = pa.string(), pa.float64(), pa.timestamp("us")  # times are in UTC
KEY = (*LABELS, "params", "metric")
SCHEMA = pa.schema(
    dict.fromkeys(("series", *KEY), _TEXT)
    | {"value": _NUMBER, "samples": pa.list_(_NUMBER), "unit": _TEXT, "better": _TEXT, "status": _TEXT, "text": _TEXT}
    | {"target": _NUMBER, "tolerance": _NUMBER, "repo": _TEXT, "branch": _TEXT, "commit": _TEXT, "commit_time": _TIME}
    | {"parent": _TEXT, "run": _TEXT, "job": _TEXT, "run_attempt": pa.int64(), "time": _TIME, "machine": _TEXT}
    | {"details": _TEXT, "private": pa.bool_(), "host": _TEXT, "extra": _TEXT, "source": _TEXT, "line": pa.int64()}
    | {"runner": _TEXT, "batch": _TEXT, "position": pa.int64(), "added": _TIME}
)
NOT_PUBLIC = ("host", "extra", "source", "runner")
_NOT_CONTENT = ("private", "host", "source", "line", "commit_time", "parent", "repo")
_DEVICES = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu", "apple": "mps"}
_LONGEST_EXTRA = 100_000
_SHORTEST_SECRET = 4  # a shorter value would match ordinary words


class Batch(NamedTuple):
    """The results of one file. The same results of the same run always have the same id."""

    id: str
    table: pa.Table
    problems: list[tuple[int, str]]


def digest(value: object, length: int) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:length]


def to_batch(reading: ImportedFile, setting: Setting, source: str, runner: str | None = None) -> Batch:
    rows, problems = [], list(reading.problems)
    for result in reading.results:
        try:
            rows.append(
                _row(result, setting.model or reading.model, setting) | {"source": _clean(source), "runner": runner}
            )
        except BadRecordError as error:
            problems.append((result.line, str(error)))
    identity = digest([[value for name, value in row.items() if name not in _NOT_CONTENT] for row in rows], 24)
    now = datetime.now(UTC)
    for position, row in enumerate(rows):
        row |= {"batch": identity, "position": position, "added": now, "time": row["time"] or now}
    return Batch(identity, pa.Table.from_pylist(rows, SCHEMA), sorted(problems))


def _row(result: Result, fallback_model: str, setting: Setting) -> dict[str, Any]:
    elsewhere = bool(result.machine or result.hosts) and setting.host not in result.hosts
    machine = (result.machine if elsewhere else result.machine | setting.machine) | result.conditions
    own = {name: getattr(result, name) for name in LABELS}
    params = result.params | {name: value for name, value in setting.labels.items() if name not in LABELS}
    marks = [params.pop(name) for name in list(params) if name.lower() == "private"]
    # They are no part of a series, or a new token would start a new one.
    secrets = [params.pop(name) for name in list(params) if is_secret(name, params[name])]
    named = [params.pop(name) for name in list(params) if HOST.fullmatch(name)]
    hosts = [*result.hosts, *named] or [setting.host] * (not elsewhere)
    hide = _without_hosts((*hosts, setting.host))
    if own["model"] not in ("", setting.labels.get("model", own["model"])):
        params["case"] = _without(secrets, own["model"])
    own |= {name: value for name, value in setting.labels.items() if name in LABELS}
    own["model"] = _without(secrets, own["model"]) or hide(fallback_model)
    # A host named `gpu` or `bert` gives nothing away, and must not change those words in a label.
    hide_telling = _without_hosts(tuple(each for each in (*hosts, setting.host) if not each.isalpha()))
    own |= {name: hide_telling(own[name]) for name in ("model", "device")}
    own["suite"] = own["suite"] or "benchmarks"
    if machine.keys() - result.conditions.keys():
        usual = _DEVICES.get(machine.get("gpu_vendor", ""), "gpu" if "gpu" in machine else "cpu")
        own["device"] = own["device"] or usual
    if "type" not in machine:
        own["arch"] = own["arch"] or machine.get("cpu" if own["device"] == "cpu" else "gpu", "")
    own["params"] = hide(", ".join(f"{name}={value}" for name, value in sorted(params.items())))
    own["metric"] = result.metric
    origin = _origin(result, setting)
    for name, value in (own | origin | {"unit": result.unit}).items():
        if isinstance(value, str) and len(value) > LONGEST_NAME:
            raise BadRecordError(f"the {name} passes the limit of {LONGEST_NAME:,} characters")
    try:
        extra = json.dumps(result.extra) if result.extra else None
    except RecursionError:
        raise BadRecordError("it is nested too deeply") from None
    own = {name: _shown(name, value) for name, value in own.items()}
    devices = " ".join((result.device, result.arch, own["device"], own["arch"]))
    row = {"series": digest([*(own[name] for name in KEY[:-1]), without_unit(result.metric)], 16), **own, **origin}
    row |= {name: getattr(result, name) for name in ("value", "samples", "unit", "better", "status", "target")}
    row |= {
        "text": result.text and hide(_without(secrets, result.text)),
        "tolerance": result.tolerance,
        "machine": json.dumps(machine, sort_keys=True),
        "details": json.dumps(result.details) if result.details else None,
        "private": result.private
        or setting.private
        or any(map(is_private, marks))
        or bool(re.search(PRIVATE_FLEET, devices)),
        "host": ", ".join(hosts) or None,
        "extra": extra if len(extra or "") <= _LONGEST_EXTRA else '{"left_out": "too long"}',
        "line": result.line,
    }
    row |= {name: _shown(name, row[name]) for name in FREE_TEXT if name not in own and row[name]}
    return {name: _clean(value) if isinstance(value, str) else value for name, value in row.items()}


_shown = lru_cache(maxsize=4096)(shown)  # a file has few labels and many rows


def _without(secrets: list[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN) if len(secret) >= _SHORTEST_SECRET else text
    return text


def _origin(result: Result, setting: Setting) -> dict[str, Any]:
    known = setting.commits.get(result.commit or "")
    own = msgspec.structs.replace(result, commit=known.commit) if known and known.commit else result
    layers = [each for each in (setting.given, own, known, setting.found) if each]
    commit = next((each.commit for each in layers if each.commit), None)
    origin: dict[str, Any] = dict.fromkeys(Origin.__struct_fields__)
    for layer in reversed(layers):
        of_another = layer.commit not in (None, commit)
        for name in origin:
            if (value := getattr(layer, name, None)) and not (of_another and name in ("commit_time", "parent")):
                origin[name] = value
    if not 0 <= (origin["run_attempt"] or 0) < 2**31:
        raise BadRecordError(f"{origin['run_attempt']} is no run_attempt")
    return origin | {"branch": origin["branch"] and origin["branch"].removeprefix("refs/heads/")}


@lru_cache(maxsize=64)
def _without_hosts(hosts: tuple[str, ...]) -> Callable[[str], str]:
    names = sorted(
        {name for host in hosts for name in (host, re.sub(r"(?<=\w)\.[a-zA-Z].*", "", host)) if name}, key=len
    )
    pattern = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, reversed(names)))})(?:\.[\w-]+)*(?![^\W_])", re.I)
    return lambda text: pattern.sub("HOST", text) if names else text


def _clean(text: str) -> str:
    """JSON and file names can hold half a character, which Parquet cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()
