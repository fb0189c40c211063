"""Results in CSV: TorchInductor's, pr_time's, and any table with a heading."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from rankwise.formats.results.metrics import spelled, unit_of
from rankwise.formats.results.record import (
    FAILED,
    LABELS,
    LONGEST_TEXT,
    OK,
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
from rankwise.formats.results.sheets import Sheet, read_sheet

_SYNONYMS = {
    "model": ("name", "benchmark", "test", "model_name", "benchmark_name", "test_name", "case"),
    "device": ("dev",),
    "commit": ("sha", "head_sha", "commit_sha", "revision"),
    "time": ("date", "timestamp", "datetime"),
    "better": ("direction",),
    "unit": ("units",),
    "host": ("hostname", "host_name", "node", "machine", "runner"),
    "metric": ("metric_name",),
    "value": ("result", "actual"),
}
_ORIGIN = ("repo", "branch", "commit", "run", "job")
_ABOUT = (*LABELS, *_ORIGIN, "time", "commit_time", "better", "unit", "status", "private", "host", "params")
_OF_A_VALUE = ("metric", "value", "samples", "text", "target", "tolerance", "series", "attempt", "run_attempt")
_REMARKS = ("note", "notes", "comment", "comments", "description", "index", "iteration", "repetition", "seed", "trial")
_SETTING = re.compile(
    r"(?:.+_)?(?:batch(?:_size)?|bs|ranks|world_size|threads|gpus|nodes|len|length)|size|[mnk]|[tpd]p"
)
_INDUCTOR_NAME = re.compile(
    r"(?P<backend>.+?)_(?P<suite>torchbench|huggingface|timm_models|timm)(?:_(?P<dtype>amp|quant|b?float\d+))?"
    r"(?:_(?P<mode>training|inference))?"
)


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
    if {"batch_size", "speedup", "device"} <= set(names) or {"accuracy", "graph_breaks"} <= set(names):
        return _inductor(sheet, names, rows, stem)
    numeric = {name for _, row in rows for name, cell in zip(names, row, strict=False) if re.match(r"\W?\d", cell)}
    metrics = [
        name
        for name in names
        if name not in (*_ABOUT, *_REMARKS, "") and not _SETTING.fullmatch(name) and name in (*numeric, "accuracy")
    ]
    return read_each("CSV", rows, lambda row: _plain(sheet, _cells(names, row), metrics), stem)


def _headings(cells: list[str], rows: list[list[str]]) -> list[str]:
    names = [re.sub(r"[\s-]+", "_", re.sub(r"\s*[(\[].*", "", cell).lower()) for cell in cells]
    for at, cell in enumerate(cells):
        if bracket := re.search(r"[(\[](.*)[)\]]", cell):
            names[at] += f"({spelled(bracket[1])})"
        elif names[at] == "time" and any(
            re.fullmatch(r"\d{0,7}([.,]\d*)?", row[at] or "x") for row in rows if row[at:]
        ):
            names[at] = "elapsed"  # not a date
    for name, others in _SYNONYMS.items():
        if name not in names and (found := next((each for each in others if each in names), None)):
            names[names.index(found)] = name
    if twice := next((name for at, name in enumerate(names[:1000]) if name and name in names[:at]), None):
        raise BadRecordError(f"two columns are named {twice}. Rename one")
    if len(names) > 1000:
        raise BadRecordError("it passes the limit of 1,000 columns")
    return names


def _cells(names: list[str], row: list[str]) -> dict[str, str]:
    if any(row[len(names) :]):
        raise BadRecordError(f"the row has {len(row)} cells under {len(names)} headings. Quote cells that hold a comma")
    return defaultdict(str, {name: cell for name, cell in zip_longest(names, row, fillvalue="") if name})


def _pr_time(sheet: Sheet, row: list[str]) -> Iterator[Result]:
    if len(row) < 3:
        raise BadRecordError("the row needs a benchmark, a metric and a value")
    margin = optional(sheet.number(row[3], "the margin"), "the margin") if row[3:] else None
    value = number(sheet.number(row[2], "the value"), "the value")
    yield measured(row[1], [value], suite="pr_time_benchmarks", model=row[0], tolerance=margin, better="lower")


def _inductor(sheet: Sheet, names: list[str], rows: list[tuple[int, list[str]]], stem: str) -> Reading:
    named = _INDUCTOR_NAME.match(re.sub(r"^(?:ci_expected_accuracy|expected_ci_perf)_", "", stem.lower()))
    fields: dict[str, Any] = {"suite": "TorchInductor", "backend": "inductor"}
    fields |= {key: value for key, value in (named.groupdict() if named else {}).items() if value}
    metrics = [name for name in names if name not in ("device", "model", "batch_size", "")]
    # A failed run has a batch size of 0, so the size tells series apart only where a model ran at several.
    batches: dict[str, set[str]] = defaultdict(set)
    for cells in (defaultdict(str, zip(names, row, strict=False)) for _, row in rows):
        batches[cells["model"]] |= {cells["batch_size"]} - {"0", ""}

    def convert(row: list[str]) -> Iterator[Result]:
        cells = _cells(names, row)
        if not cells["model"]:
            raise BadRecordError("the row has no name")
        values = {name: sheet.number(cells[name], name) for name in metrics}
        batch = {"batch_size": cells["batch_size"]} if cells["batch_size"] else {}
        several = cells["batch_size"] != "0" and len(batches[cells["model"]]) > 1
        own = fields | {"model": cells["model"], "device": cells["device"], "extra": batch}
        own["params"] = batch if several else {}
        words = [each for each in (values.get("accuracy"), values.get("speedup")) if isinstance(each, str)]
        failure = next((each for each in words if has_failed("accuracy", each)), None)
        if failure or values.get("speedup") == 0:
            yield from (measured(name, [], status=FAILED, text=failure or "it did not run", **own) for name in metrics)
            return
        for name, value in values.items():
            if value is not None and (value or not unit_of(name)):  # a time, size or ratio of 0 was not measured
                yield measured(name, [value if name == "accuracy" else number(value, name)], **own)

    return read_each("TorchInductor CSV", rows, convert)


def _plain(sheet: Sheet, cells: dict[str, str], metrics: list[str]) -> Iterator[Result]:
    long = "metric" in cells or "value" in cells
    taken = (*_ABOUT, *_REMARKS, *(_OF_A_VALUE if long else metrics))
    params = params_of(cells["params"])
    status = cells["status"].lower()
    fields: dict[str, Any] = {name: cells[name] for name in LABELS} | {name: cells[name] or None for name in _ORIGIN}
    fields |= {
        "params": params | {name: cell for name, cell in cells.items() if name not in taken and cell},
        "time": moment(cells["time"]),
        "commit_time": moment(cells["commit_time"]),
        "better": direction(cells["better"]),
        "unit": spelled(cells["unit"]),
        "status": SKIPPED if status.startswith("skip") else FAILED if has_failed("", status) else OK,
        "private": cells["private"].lower() not in ("", "0", "false", "no", "n"),
        "hosts": list(filter(None, [cells["host"]])),
    }
    if fields["status"] != OK:
        fields["text"] = (cells["text"] or cells["status"])[:LONGEST_TEXT]
    if long:
        fields |= {name: optional(sheet.number(cells[name], name), name) for name in ("target", "tolerance")}
        value = sheet.number(cells["value"], "the value") if cells["value"] else cells["text"] or None
        metric = cells.get("metric", "value")
        if cells["samples"] and not isinstance(value, str):
            yield measured(metric, cells["samples"].split(), value, **fields)
        else:
            yield measured(metric, [] if value is None else [value], **fields)
        return
    values = {name: sheet.number(cells[name], name) for name in metrics}
    if fields["status"] == OK and all(value is None for value in values.values()):
        raise BadRecordError("the row has no value")
    for name, value in values.items():
        if isinstance(value, str) and name != "accuracy" and not has_failed(name, value):
            number(value, name)
        if value is not None or fields["status"] != OK:
            yield measured(name, [value], **fields)
