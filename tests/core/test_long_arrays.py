import threading

import pytest

from rankwise.core import long_arrays
from rankwise.core.long_arrays import side_by_side

LONG = 1 << 30


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(long_arrays, "usable_cores", lambda: 3)


@pytest.mark.parametrize("items", [1, 2, 10])
def test_every_item_is_worked_on_once_and_no_thread_is_left(items):
    done, before = [], threading.active_count()
    side_by_side(done.append, range(items), size=LONG)
    assert sorted(done) == list(range(items))
    assert threading.active_count() == before


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda item: 1 / item, [3, 2, 1, 0], size=LONG)
