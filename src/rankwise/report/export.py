"""Flat tables as Arrow, Parquet and CSV."""

import csv
import io
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from rankwise.analysis.tables.columns import Columns, Words
from rankwise.core.errors import RankwiseError
from rankwise.core.extras import require
from rankwise.core.text import inert


def _missing(column: NDArray[Any]) -> NDArray[np.bool_]:
    """A column marks a missing value with NaN or, if it holds integers, with a negative number."""
    return np.isnan(column) if column.dtype.kind == "f" else column < 0


def to_arrow(batches: Iterable[Columns]) -> Any:
    arrow = require("pyarrow", "tables", "A table")
    return arrow.concat_tables([_arrow_batch(arrow, batch) for batch in batches])


def _arrow_batch(arrow: Any, batch: Columns) -> Any:
    def convert(column: NDArray[Any] | Words) -> Any:
        if isinstance(column, Words):
            return arrow.array(column.words, arrow.large_string()).take(convert(column.codes))
        values = column.astype(np.int64) if column.dtype.kind == "i" else column
        return arrow.array(values, mask=_missing(column))

    return arrow.table({name: convert(column) for name, column in batch.items()})


def writer_for(format: str) -> Callable[[Iterable[Columns], BinaryIO], None]:
    if format.lower() not in ("parquet", "csv"):
        raise RankwiseError(f"There is no format {format!r}. Choose parquet or csv.")
    if format.lower() == "csv":
        return _write_csv
    require("pyarrow.parquet", "tables", "Parquet, unlike CSV,")
    return _write_parquet


def _write_parquet(batches: Iterable[Columns], file: BinaryIO) -> None:
    arrow = require("pyarrow", "tables", "Parquet")
    parquet = require("pyarrow.parquet", "tables", "Parquet")
    tables = (_arrow_batch(arrow, batch) for batch in batches)
    first = next(tables)
    with parquet.ParquetWriter(file, first.schema, compression="zstd") as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_csv(batches: Iterable[Columns], file: BinaryIO) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text)
    for index, batch in enumerate(batches):
        if index == 0:
            writer.writerow(batch.keys())
        columns = [_cells(column) for column in batch.values()]
        writer.writerows(zip(*columns, strict=True))
    text.detach()  # or the wrapper would close the caller's file


def _cells(column: NDArray[Any] | Words) -> list[Any]:
    if isinstance(column, Words):
        words = np.array([*map(inert, column.words), ""], object)  # a missing word has the code -1, so it gets the last
        return words[column.codes].tolist()
    cells = column.astype(object)
    cells[_missing(column)] = ""
    return cells.tolist()
