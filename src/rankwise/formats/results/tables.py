"""Results in CSV: TorchInductor's, pr_time's, and any table with a heading."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from rankwise.formats.results.inductor import read_inductor
from rankwise.formats.results.metrics import better_of, spelled, unit_of
from rankwise.formats.results.record import (
    FAILED,
    HOST,
    LABELS,
    LONGEST_TEXT,
    OK,
    PASSES,
    SKIPPED,
    BadRecordError,
    Reading,
    Result,
    direction,
    has_failed,
    measured,
    moment,
    number,
    optional,
    params_of,
    read_each,
)
from rankwise.formats.results.sheets import Sheet, cells_of, is_number, read_sheet

_SYNONYMS = {
    "model": ("name", "benchmark", "test", "model_name", "benchmark_name", "test_name", "case"),
    "device": ("dev",),
    "commit": ("sha", "head_sha", "commit_sha", "revision"),
    "time": ("date", "timestamp", "datetime"),
    "better": ("direction",),
    "unit": ("units",),
    "metric": ("metric_name",),
    "value": ("actual",),
}
_ORIGIN = ("repo", "branch", "commit", "run", "job")
_ABOUT = (*LABELS, *_ORIGIN, "time", "commit_time", "better", "unit", "status", "private", "params")
_OF_A_VALUE = ("metric", "value", "samples", "text", "target", "tolerance", "series", "attempt", "run_attempt")
_REMARKS = (
    *("note", "notes", "comment", "comments", "remark", "remarks", "description"),
    *("index", "iteration", "repetition", "seed", "trial"),
)
_COUNT = re.compile(
    r"(?:.+_)?(?:batch|bs|ranks|threads|workers|gpus|nodes|len|length|concurrency)|"
    r"(?:.*(?:batch|world|hidden|block|input|message|image|vocab)_)?size|[mnk]|[tpd]p"
)
_SETTING = re.compile(rf"param_.+|(?:.+_)?(?:version|request_rate)|{_COUNT.pattern}")
_SCATTER = re.compile(r"(?:.+_)?(?:std|stddev|stdev|sd|var|min|max|mean|median|p\d+|ci|err|error|iterations|rounds)")


def read_table(text: str, stem: str) -> Reading | None:
    sheet = read_sheet(text)
    if not sheet.rows:
        return None
    first = sheet.rows[0][1]
    if len(first) >= 3 and re.fullmatch(r"[\d.,\s]+(?:[eE]\+?\d+)?", first[2]) and re.match(r"[^\W\d]", first[1]):
        return read_each("pr_time CSV", sheet.rows, lambda row: _pr_time(sheet, row))
    if any(re.fullmatch(r"[-+.,\d]+", cell) for cell in first):
        return None
    names = _headings(first, [row for _, row in sheet.rows[1:]])
    rows = [(line, row) for line, row in sheet.rows[1:] if row != first]
    if "model" not in names and not {"metric", "value"} <= set(names) and "commit" not in names:
        return None
    if (
        first[:3] == ["dev", "name", "batch_size"]
        or {"batch_size", "speedup", "device"} <= set(names)
        or {"accuracy", "graph_breaks"} <= set(names)
    ):
        return read_inductor(sheet, names, rows, stem)
    long = "metric" in names or "value" in names
    columns = {name: [row[at] for _, row in rows if row[at:] and row[at]] for at, name in enumerate(names)}
    metrics = [name for name in names if _measures(name, columns[name], long)]
    return read_each("CSV", rows, lambda row: _plain(sheet, cells_of(names, row), metrics), stem)


def _measures(name: str, cells: list[str], long: bool) -> bool:
    """By the heading where that tells, so that a column is the same thing in a file in which everything failed."""
    if name in (*_ABOUT, *_REMARKS, "") or _SETTING.fullmatch(name) or HOST.fullmatch(name):
        return False
    if unit_of(name) or better_of(name, "") or _SCATTER.fullmatch(name):
        return True
    numbers = [each for each in cells if is_number(each)]
    if long:
        return not all(each.isdecimal() for each in numbers)
    return bool(numbers) or any(has_failed("", each) for each in cells)


def _headings(cells: list[str], rows: list[list[str]]) -> list[str]:
    cells = [unicodedata.normalize("NFKC", cell) for cell in cells]
    names = [re.sub(r"[\s-]+", "_", re.sub(r"\s*[(\[].*", "", cell).lower()) for cell in cells]
    for at, cell in enumerate(cells):
        if bracket := re.search(r"[(\[](.*)[)\]]", cell):
            names[at] += f"({spelled(bracket[1])})"
        elif names[at] == "time" and any(
            re.fullmatch(r"\d{0,7}([.,]\d*)?", row[at] or "x") for row in rows if row[at:]
        ):
            names[at] = "elapsed"  # not a date
    for name, others in (*_SYNONYMS.items(), ("value" if "metric" in names else "status", ("result", "outcome"))):
        if name not in names and (found := next((each for each in others if each in names), None)):
            names[names.index(found)] = name
    if twice := next((name for at, name in enumerate(names[:1000]) if name and name in names[:at]), None):
        raise BadRecordError(f"two columns are named {twice}. Rename one")
    if len(names) > 1000:
        raise BadRecordError("it passes the limit of 1,000 columns")
    return names


def _pr_time(sheet: Sheet, row: list[str]) -> Iterator[Result]:
    if len(row) < 3:
        raise BadRecordError("the row needs a benchmark, a metric and a value")
    margin = optional(sheet.number(row[3], "the margin"), "the margin") if row[3:] else None
    value = number(sheet.number(row[2], "the value"), "the value")
    yield measured(row[1], [value], suite="pr_time_benchmarks", model=row[0], tolerance=margin, better="lower")


def _plain(sheet: Sheet, cells: dict[str, str], metrics: list[str]) -> Iterator[Result]:
    long = "metric" in cells or "value" in cells
    taken = (*_ABOUT, *_REMARKS, *metrics, *_OF_A_VALUE * long)
    params = params_of(cells["params"])
    for name, cell in cells.items():
        if cell and name not in taken:
            params[name.removeprefix("param_")] = sheet.setting(cell, name) if _COUNT.fullmatch(name) else cell
    status = cells["status"].lower()
    fields: dict[str, Any] = {name: cells[name] for name in LABELS} | {name: cells[name] or None for name in _ORIGIN}
    fields |= {
        "params": params,
        "time": moment(cells["time"]),
        "commit_time": moment(cells["commit_time"]),
        "better": direction(cells["better"]),
        "unit": spelled(cells["unit"]),
        "status": SKIPPED if status.startswith("skip") else OK if status in (*PASSES, "", "0", "true") else FAILED,
        "private": cells["private"].lower() not in ("", "0", "false", "no", "n"),
        "hosts": [
            cell for name, cell in cells.items() if HOST.fullmatch(name.removesuffix("s")) and cell.strip("0123456789")
        ],
        "extra": {name: cells[name] for name in metrics if long and name not in _OF_A_VALUE},
    }
    if long:
        fields |= {name: optional(sheet.number(cells[name], name), name) for name in ("target", "tolerance")}
    if fields["status"] != OK:  # whatever its other cells hold
        fields["text"] = (cells["text"] or cells["status"])[:LONGEST_TEXT]
        yield from (measured(name, [], **fields) for name in ([cells.get("metric", "value")] if long else metrics))
        return
    if long:
        value = sheet.number(cells["value"], "the value") if cells["value"] else cells["text"] or None
        metric = cells.get("metric", "value")
        if cells["samples"] and not isinstance(value, str):
            yield measured(metric, cells["samples"].split(), value, **fields)
        else:
            yield measured(metric, [] if value is None else [value], **fields)
        return
    values = {name: sheet.number(cells[name], name) for name in metrics}
    if all(value is None for value in values.values()):
        raise BadRecordError("the row has no value")
    for name, value in values.items():
        if isinstance(value, str) and name != "accuracy" and not has_failed(name, value):
            number(value, name)
        if value is not None:
            yield measured(name, [value], **fields)
