from typing import NamedTuple

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rankwise.core.packed import packed

# Each side of the limits of the three widths.
VALUES = st.sampled_from([0, 1, 2**14 - 1, 2**14, 2**15, 2**30 - 1, 2**30, 2**31, 2**61]).flatmap(
    lambda size: st.sampled_from([size, -size])
)


class Table(NamedTuple):
    first: np.ndarray
    second: np.ndarray


@given(st.lists(st.tuples(VALUES, VALUES), max_size=5))
def test_a_table_comes_back_as_it_was_with_wide_columns(rows):
    table = Table(*np.array(rows, np.int64).reshape(-1, 2).T)
    back = packed(table).unpacked()
    assert type(back) is Table
    assert [column.tolist() for column in back] == [column.tolist() for column in table]
    assert {column.dtype for column in back} == {np.dtype(np.int64)}
