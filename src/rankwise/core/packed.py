"""Tables of integers that are kept compressed, because a job has thousands of them and reads each just once."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import zstandard

from rankwise.core.arrays import narrowest

_Table = TypeVar("_Table", bound=tuple[Any, ...])
_LEVEL = 1  # higher levels take several times as long, and save a tenth


@dataclass(frozen=True)
class Packed(Generic[_Table]):
    table_type: type[_Table]
    rows: int
    magnitudes: tuple[int, ...]  # by column: the largest absolute value
    data: bytes

    def unpacked(self) -> _Table:
        """With columns of int64, whatever they were."""
        data, offset, columns = zstandard.decompress(self.data), 0, []
        for magnitude in self.magnitudes:
            column = np.frombuffer(data, narrowest(magnitude), self.rows, offset)
            columns.append(column.astype(np.int64))
            offset += column.nbytes
        return self.table_type(*columns)


def packed(table: _Table) -> Packed[_Table]:
    magnitudes = tuple(max(int(column.max(initial=0)), -int(column.min(initial=0))) for column in table)
    columns = (column.astype(narrowest(magnitude)) for column, magnitude in zip(table, magnitudes, strict=True))
    return Packed(type(table), len(table[0]), magnitudes, zstandard.compress(b"".join(columns), _LEVEL))
