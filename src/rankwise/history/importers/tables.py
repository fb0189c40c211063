"""Results in CSV: TorchInductor's, pr_time's, and any table with a heading."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rankwise.history.importers import columns
from rankwise.history.importers.dates import as_iso, is_day_first
from rankwise.history.importers.inductor import read_inductor
from rankwise.history.importers.metrics import better_of, spelled
from rankwise.history.importers.outcomes import outcome_of
from rankwise.history.importers.record import (
    FAILED,
    HOST,
    LABELS,
    LONGEST_NAME,
    LONGEST_TEXT,
    MOST_RESULTS,
    OK,
    TOO_MANY,
    BadRecordError,
    ImportedFile,
    Result,
    direction,
    has_failed,
    is_private,
    measured,
    moment,
    number,
    optional,
    params_of,
    read_each,
)
from rankwise.history.importers.sheets import Sheet, cells_of, is_number, raw_rows, read_sheet
from rankwise.history.importers.totals import summary_rows

_SAMPLED_ROWS = 1000
_MOST_CELLS = 40 * MOST_RESULTS  # our own export has 28 for each result


def read_table(text: str, stem: str) -> ImportedFile | None:
    if len(text) > 2 * MOST_RESULTS:  # a result takes two characters at least
        _refuse_too_many(text)
    sheet = read_sheet(text)
    if not sheet.rows:
        return None
    first = sheet.rows[0][1]
    if _is_pr_time(first):
        return read_each("pr_time CSV", sheet.rows, lambda row: _pr_time(sheet, row))
    if any(re.fullmatch(r"[-+.,\d]+", cell) or len(cell) > LONGEST_NAME for cell in first):
        return None
    rows = [(line, row) for line, row in sheet.rows[1:] if row != first]
    names = columns.column_names(first, [row for _, row in rows])
    if "model" not in names and not {"metric", "value"} <= set(names) and "commit" not in names:
        return None
    metrics = _metrics(names, [row for _, row in rows])
    summaries = summary_rows(sheet, names, rows, metrics)
    rows = [(line, row) for line, row in rows if line not in summaries]
    if _is_inductor(first, set(names)):
        reading = read_inductor(sheet, names, rows, stem)
    else:
        _spell_out_dates(names, [row for _, row in rows])
        reading = read_each("CSV", rows, lambda row: _plain(sheet, cells_of(names, row), metrics), stem)
    notes = (f"line {line} ({label}) sums up other rows, and is left out" for line, label in summaries.items())
    return reading._replace(notes=tuple(notes))


def _is_inductor(headings: list[str], names: set[str]) -> bool:
    """A table that only resembles Inductor's is a plain one if it has columns that its reader would pass over."""
    resembles = {"batch_size", "speedup", "device"} <= names or {"accuracy", "graph_breaks"} <= names
    says_more = any(name in columns.ABOUT for name in names - {"model", "device"})
    return headings[:3] == ["dev", "name", "batch_size"] or (resembles and not says_more)


def _spell_out_dates(names: list[str], rows: list[list[str]]) -> None:
    for at in (at for at, name in enumerate(names) if name in ("time", "commit_time")):
        cells = {row[at] for row in rows if row[at:]}
        day_first = is_day_first(cells)
        spelled_out = {cell: as_iso(cell, day_first) for cell in cells}
        for row in (row for row in rows if row[at:]):
            row[at] = spelled_out[row[at]]


def _is_pr_time(row: list[str]) -> bool:
    """It has no heading, and each row is a benchmark, a metric and a value."""
    named = len(row) >= 3 and not is_number(row[0]) and re.match(r"[^\W\d]", row[1])
    return bool(named and re.fullmatch(r"[\d.,\s]+(?:[eE]\+?\d+)?", row[2]))


def _metrics(names: list[str], rows: list[list[str]]) -> list[str]:
    long = "metric" in names or "value" in names
    cells = ([row[at] for row in rows if row[at:] and row[at]] for at in range(len(names)))
    return [name for name, own in zip(names, cells, strict=True) if columns.measures(name, own, long)]


def _refuse_too_many(text: str) -> None:
    """Counts without keeping anything, by what the first rows say of the columns."""
    sample, counted = read_sheet(text, _SAMPLED_ROWS), list[int]()
    if sample.rows and not _is_pr_time(sample.rows[0][1]):
        rows = [row for _, row in sample.rows[1:]]
        names = columns.column_names(sample.rows[0][1], rows)
        metrics = set() if "metric" in names or "value" in names else set(_metrics(names, rows))
        counted = [at for at, name in enumerate(names) if name in metrics]
    results = cells = 0
    with suppress(csv.Error):  # the reading will say where
        for row in raw_rows(text, sample.separator):
            cells += len(row) or 1
            if any(row):
                results += sum(1 for at in counted if row[at:] and row[at]) or 1
            if results > MOST_RESULTS + _SAMPLED_ROWS or cells > _MOST_CELLS:  # with room for titles and headings
                raise BadRecordError(TOO_MANY)


def _pr_time(sheet: Sheet, row: list[str]) -> Iterator[Result]:
    if len(row) < 3:
        raise BadRecordError("the row needs a benchmark, a metric and a value")
    margin = optional(sheet.number(row[3], "the margin"), "the margin") if row[3:] else None
    value = number(sheet.number(row[2], "the value"), "the value")
    better = better_of(row[1], "") or "lower"
    yield measured(row[1], [value], suite="pr_time_benchmarks", model=row[0], tolerance=margin, better=better)


def _plain(sheet: Sheet, cells: dict[str, str], metrics: list[str]) -> Iterator[Result]:
    long = "metric" in cells or "value" in cells
    taken = (*columns.ABOUT, *metrics, *(columns.OF_A_VALUE if long else ()))
    figures = [cells[name] for name in (["value"] if long else metrics)]
    status, words = outcome_of(cells, any(is_number(cell) and cell.strip("0.,-") for cell in figures))
    if status != OK and "text" not in taken and cells["text"]:
        taken = (*taken, "text")
    params = params_of(cells["params"])
    for name, cell in cells.items():
        unknown = status == FAILED and cell == "0" and columns.COUNT.fullmatch(name)  # as a failed run's batch size
        if cell and name not in taken and not unknown:
            params[name.removeprefix("param_")] = sheet.setting(cell, name) if columns.COUNT.fullmatch(name) else cell
    fields: dict[str, Any] = {name: cells[name] for name in LABELS} | {
        name: cells[name] or None for name in columns.ORIGIN
    }
    fields |= {
        "params": params,
        "time": moment(cells["time"]),
        "commit_time": moment(cells["commit_time"]),
        "better": direction(cells["better"]),
        "unit": spelled(cells["unit"]),
        "status": status,
        "private": any(is_private(cells[name]) for name in columns.PRIVATE),
        "hosts": [
            cell for name, cell in cells.items() if HOST.fullmatch(name.removesuffix("s")) and cell.strip("0123456789")
        ],
        "extra": {name: cells[name] for name in metrics if long and name not in columns.OF_A_VALUE},
    }
    if long:
        fields |= {name: optional(sheet.number(cells[name], name), name) for name in ("target", "tolerance")}
    if status != OK:  # whatever its other cells hold
        fields["text"] = words[:LONGEST_TEXT]
        named = [cells.get("metric", "value") or "FAILURE_REPORT"] if long else metrics  # as PyTorch's records say it
        yield from (measured(name, [], **fields) for name in named)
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
