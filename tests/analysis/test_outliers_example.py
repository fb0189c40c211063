"""A worked example of the outlier tests: four ranks' compute in six steps, in milliseconds.

    step      0    1    2    3    4    5
    rank 0  100  100  120  100  100  100
    rank 1  100  100  120  100  150  100     a spike of 50 in step 4
    rank 2  130  130  150  130  130  130     30 more in every step
    rank 3  100  100  120  100  100  100

Step 2 takes 20 longer on every rank, which marks none of them.
"""

import numpy as np

from rankwise.analysis.findings.outliers import above_the_quickest, on_one_level, persistent, spikes

COMPUTE = np.array(
    [
        [100, 100, 120, 100, 100, 100],
        [100, 100, 120, 100, 150, 100],
        [130, 130, 150, 130, 130, 130],
        [100, 100, 120, 100, 100, 100],
    ],
    float,
)
OPENS = np.array([True, False, False, False, False, False])


def test_a_rank_that_is_always_higher_is_persistent_and_one_with_a_spike_is_not():
    found = persistent(COMPUTE, OPENS)
    assert found.high.tolist() == [False, False, True, False]
    assert found.effect.tolist() == [0, 0, 30, 0]


def test_the_spike_remains_once_the_persistent_excess_is_taken_out():
    """The ledger does this between one detector and the next."""
    remaining = COMPUTE - persistent(COMPUTE, OPENS).effect[:, None]
    found = spikes(remaining, beyond_any_noise=10)
    assert np.argwhere(found.high).tolist() == [[1, 4]]
    assert found.excess[1, 4] == 50


def test_ranks_with_different_jobs_show_only_their_spikes_on_one_level():
    levelled = on_one_level(COMPUTE)
    assert levelled[2].tolist() == [100, 100, 120, 100, 100, 100]
    assert levelled[1].tolist() == [100, 100, 120, 100, 150, 100]


def test_two_steps_do_not_show_the_noise_so_a_spike_must_pass_the_given_gap():
    ranks_0_and_1_in_steps_3_and_4 = COMPUTE[:2, 3:5]
    assert spikes(ranks_0_and_1_in_steps_3_and_4, beyond_any_noise=40).high.tolist() == [[False, False], [False, True]]
    assert not spikes(ranks_0_and_1_in_steps_3_and_4, beyond_any_noise=60).high.any()


def test_a_slow_majority_shows_only_against_the_quickest():
    """With one rank like rank 0 and three like rank 2, the typical rank is a slow one."""
    mostly_slow = COMPUTE[[0, 2, 2, 2]]
    assert not persistent(mostly_slow, OPENS).high.any()
    found = above_the_quickest(mostly_slow, OPENS, least_gap=10)
    assert found.high.tolist() == [False, True, True, True]
    assert found.effect.tolist() == [0, 30, 30, 30]
