"""The CSV of TorchInductor's benchmarks, for performance and for accuracy."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rankwise.history.importers.metrics import unit_of
from rankwise.history.importers.record import (
    FAILED,
    BadRecordError,
    ImportedFile,
    Result,
    has_failed,
    is_private,
    measured,
    number,
    read_each,
)
from rankwise.history.importers.sheets import Sheet, cells_of, is_number

_INDUCTOR_NAME = re.compile(
    r"(?P<backend>.+?)_(?P<suite>torchbench|huggingface|timm_models|timm)(?:_(?P<dtype>amp|quant|b?float\d+))?"
    r"(?:_(?P<mode>training|inference))?(?:_(?:cuda|cpu|rocm|xpu|mps)_(?P<arch>[a-z0-9_]+?)_(?:performance|accuracy))?"
)


def read_inductor(sheet: Sheet, names: list[str], rows: list[tuple[int, list[str]]], stem: str) -> ImportedFile:
    named = _INDUCTOR_NAME.match(re.sub(r"^(?:ci_expected_accuracy|expected_ci_perf)_", "", stem.lower()))
    fields: dict[str, Any] = {"suite": "TorchInductor", "backend": "inductor"}
    fields |= {key: value for key, value in (named.groupdict() if named else {}).items() if value}
    numeric = {name for _, row in rows for name, cell in zip(names, row, strict=False) if is_number(cell)}
    metrics = [
        name
        for name in names
        if name in (*numeric, "accuracy", "speedup") and name not in ("model", "batch_size", "private", "")
    ]
    # A failed run has a batch size of 0, so the size tells series apart only where a model ran at several.
    batches: dict[str, set[str]] = defaultdict(set)
    for cells in (defaultdict(str, zip(names, row, strict=False)) for _, row in rows):
        with suppress(BadRecordError):  # `convert` reports it
            batches[cells["model"]] |= {sheet.setting(cells["batch_size"], "batch_size")} - {"0", ""}

    def convert(row: list[str]) -> Iterator[Result]:
        cells = cells_of(names, row)
        if not cells["model"]:
            raise BadRecordError("the row has no name")
        values = {name: sheet.number(cells[name], name) for name in metrics}
        size = sheet.setting(cells["batch_size"], "batch_size")
        batch = {"batch_size": size} if size else {}
        own = fields | {"model": cells["model"], "device": cells["device"], "extra": batch}
        own["private"] = is_private(cells["private"])
        if size != "0":
            own["params" if len(batches[cells["model"]]) > 1 else "conditions"] = batch
        words = [each for each in (values.get("accuracy"), values.get("speedup")) if isinstance(each, str)]
        failure = next((each for each in words if has_failed("accuracy", each)), None)
        if failure or values.get("speedup") == 0:
            yield from (measured(name, [], status=FAILED, text=failure or "it did not run", **own) for name in metrics)
            return
        for name, value in values.items():
            if value is not None and (value or not unit_of(name)):  # a time, size or ratio of 0 was not measured
                yield measured(name, [value if name == "accuracy" else number(value, name)], **own)

    return read_each("TorchInductor CSV", rows, convert)
