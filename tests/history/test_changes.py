import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.change_points import NOISES, f1, simulated
from rankwise import RankwiseError
from rankwise.history import change_points

LABELLED = Path(os.environ.get("RANKWISE_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")) / "change-points"


@pytest.mark.parametrize("noise", NOISES)
def test_steady_noise_is_quiet_and_a_shift_is_found_even_beside_a_huge_one(noise):
    alarms, found, beside = simulated(change_points, NOISES[noise], 200, seed=7)
    assert (alarms <= 0.015, found >= 0.95, beside >= 0.95) == (True, True, True)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], []),
        ([3.0] * 100, []),
        ([1, 2] * 50, []),
        ([1] * 3 + [2] * 3, [3]),
        ([1] * 50 + [9] * 2, []),
        ([1] * 50 + [9] * 3, [50]),
        ([0.3] * 20 + [0.1 + 0.2] * 20, []),
        ([3086359081] * 20 + [3086359082] * 20, [20]),
        ([1] * 10 + [None, float("nan")] + [2] * 10, [12]),
        (range(200), []),
        ([10, 11, 10, 10, 55, 11, 10, 11, 10, 10, 11, 10] * 2 + [20, 21, 20, 21, 20], [24]),
    ],
    ids=str.split("none constant alternating shortest outliers latest rounding count gaps drift spikes"),
)
def test_exact_series(values, expected):
    assert change_points(values) == expected


@pytest.mark.parametrize("lengths", [[100, 6, 100], [20] * 24, [30, 3]])
def test_short_and_many_levels(lengths):
    values = np.repeat(np.arange(len(lengths)) % 2 * 15.0, lengths) + np.random.default_rng(1).normal(size=sum(lengths))
    assert change_points(values) == np.cumsum(lengths)[:-1].tolist()


@given(st.lists(st.floats(), max_size=60))
def test_any_numbers_give_ordered_indices_that_a_power_of_two_does_not_move(values):
    found = change_points(values)
    assert found == sorted(set(found)) and all(0 < each < len(values) for each in found)
    if all(not 0 < abs(each) < 1e-300 for each in values):
        assert change_points([each / 4 for each in values]) == found


@pytest.mark.parametrize("values", [["fast"], [[1, 2], [3, 4]], 7])
def test_other_things_are_refused(values):
    with pytest.raises(RankwiseError, match="change_points takes"):
        change_points(values)


@pytest.mark.skipif(not LABELLED.is_dir(), reason="set RANKWISE_TEST_DATA to a folder of public samples")
def test_published_series():
    series = [json.loads(path.read_text()) for path in LABELLED.rglob("*.json")]
    assert np.mean([f1(each["labels"].values(), change_points(each["values"])) for each in series]) >= 0.69


@pytest.mark.parametrize("lengths", [[10] * 4, [20, 5, 5, 10], [8] * 4, [15] * 4])
def test_a_change_that_is_reverted_and_lands_again(lengths):
    for seed in range(20):
        values = np.repeat([10, 20, 10, 20], lengths) + np.random.default_rng(seed).normal(0, 0.05, sum(lengths))
        assert change_points(values) == np.cumsum(lengths)[:-1].tolist()
