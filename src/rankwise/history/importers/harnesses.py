"""The JSON of pytest-benchmark and of Google Benchmark."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from rankwise.core.credentials import HIDDEN, is_secret
from rankwise.history.importers.metrics import SECONDS
from rankwise.history.importers.record import (
    FAILED,
    LONGEST_TEXT,
    SKIPPED,
    BadRecordError,
    ImportedFile,
    Result,
    label,
    labels,
    measured,
    moment,
    number,
    read_each,
)

Rows = Iterable[tuple[int, Any]]
_NOT_COUNTERS = (
    *("family_index", "per_family_instance_index", "repetitions", "repetition_index", "threads", "iterations"),
    *("cpu_coefficient", "real_coefficient", "rms", "error_occurred", "skipped"),
)


def _part(document: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := document.get(key), dict) else {}


def _time(value: object) -> Any:
    """Old versions wrote the date as the locale liked. The time of adding will do for those."""
    with suppress(BadRecordError):
        return moment(value)
    return None


class _Stats(msgspec.Struct):
    median: float
    data: list[float] = []


class _Test(msgspec.Struct):
    name: str
    stats: _Stats
    fullname: str | None = None
    extra_info: dict[str, Any] | None = None
    params: dict[str, Any] | None = None


def pytest_benchmark(document: dict[str, Any], rows: Rows) -> ImportedFile:
    machine, commit = _part(document, "machine_info"), _part(document, "commit_info")
    cpu = _part(machine, "cpu")
    name = label(cpu.get("brand_raw") or cpu.get("brand") or machine.get("processor"))
    versioned = commit.get("id") not in ("unversioned", "unknown")
    branch = label(commit.get("branch"))
    fields = {
        "suite": "pytest-benchmark",
        "unit": "s",
        "commit": (versioned and label(commit.get("id"))) or None,
        "commit_time": _time(commit.get("time")),
        "branch": None if branch.startswith("(") else branch or None,
        "time": _time(document.get("datetime")),
        "hosts": list(filter(None, [label(machine.get("node"))])),
        "machine": dict(labels([("cpu", name), ("cores", cpu.get("count")), ("kernel", machine.get("release"))])),
    }

    def convert(row: Any) -> Iterator[Result]:
        test = msgspec.convert(row, _Test)
        model = test.fullname or test.name
        for param, value in labels((test.params or {}).items()):  # pytest names a test by their values
            model = model.replace(value, HIDDEN) if is_secret(param, value) else model
        own = {"model": model, "extra": test.extra_info or {}}
        yield measured("time", test.stats.data, test.stats.median, **own, **fields)

    return read_each("pytest-benchmark", rows, convert)


def google_benchmark(document: dict[str, Any], rows: Rows) -> ImportedFile:
    context = _part(document, "context")
    fields = {
        "suite": "Google Benchmark",
        "time": _time(context.get("date")),
        "hosts": list(filter(None, [label(context.get("host_name"))])),
        "machine": dict(labels([("cores", context.get("num_cpus"))])),
    }
    runs: dict[str, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
    nameless = []
    for line, row in rows:
        if isinstance(row, dict) and (name := label(row.get("run_name") or row.get("name"))):
            runs[name].append((line, row))
        else:
            nameless.append((line, "the benchmark has no name"))
    items = ((own[0][0], (name, [row for _, row in own])) for name, own in runs.items())
    reading = read_each("Google Benchmark", items, lambda item: _repetitions(item[1], fields | {"model": item[0]}))
    reading.problems.extend(nameless)
    return reading


def _repetitions(rows: list[dict[str, Any]], fields: dict[str, Any]) -> Iterator[Result]:
    """Aggregates are no samples, but with --benchmark_report_aggregates_only their median is all there is."""
    own = [row for row in rows if row.get("run_type") != "aggregate"]
    for wanted in ("median", "mean", None):
        own = own or [row for row in rows if row.get("aggregate_name") == wanted]
    good = [row for row in own if not row.get("error_occurred") and not row.get("skipped")]
    if stopped := next((row for row in own if row.get("error_occurred") or row.get("skipped")), None):
        status = FAILED if stopped.get("error_occurred") else SKIPPED
        text = label(stopped.get("error_message") or stopped.get("skip_message"))[:LONGEST_TEXT]
        unit = label(stopped.get("time_unit"))
        yield from (
            measured(name, [], status=status, text=text, unit=unit, **fields) for name in ("real_time", "cpu_time")
        )
    if not good:
        return
    units = [label(row.get("time_unit") or "ns") for row in good]
    if unknown := set(units) - set(SECONDS):
        raise BadRecordError(f"time_unit must be ns, us, ms or s, not {unknown.pop()[:20]!r}")
    for name in ("real_time", "cpu_time"):
        scales = [SECONDS[unit] / SECONDS[units[0]] for unit in units]
        times = [number(row.get(name), name) * scale for row, scale in zip(good, scales, strict=True)]
        yield measured(name, times, unit=units[0], **fields)
    for name, value in good[0].items():
        if isinstance(value, int | float) and name not in (*_NOT_COUNTERS, "real_time", "cpu_time"):
            yield measured(name, [row[name] for row in good if name in row], **fields)
