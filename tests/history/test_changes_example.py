"""One small series, followed through the steps that rankwise.history.detect.changes describes."""

import numpy as np

from rankwise.history.detect.changes import Segmenter, change_points, changes

SPIKE, STEP, WOBBLE = 4, 8, 15
SERIES = np.array(
    [
        *(10, 11, 10, 11, 55, 10, 11, 10),  # a level near 10, with one spike
        *(20, 21, 20, 21, 20, 21, 20),  # a real step, to about 20
        *(22, 23, 22),  # a little higher, but for only three points
    ],
    float,
)


def test_the_step_and_the_wobble_are_proposed_but_not_the_spike():
    assert SERIES.argmax() == SPIKE
    assert Segmenter(SERIES).propose() == [STEP, WOBBLE]


def test_pruning_drops_the_wobble_and_keeps_the_step():
    p_values = Segmenter(SERIES).prune([STEP, WOBBLE])
    assert list(p_values) == [STEP]
    assert p_values[STEP] < 1e-6


def test_a_cut_that_was_proposed_too_late_moves_to_the_step():
    assert list(Segmenter(SERIES).prune([STEP + 2])) == [STEP]


def test_the_step_is_reported_as_sudden():
    [change] = changes(SERIES)
    assert change.start == STEP
    assert not change.gradual
    assert change_points(SERIES) == [STEP]


def test_the_wobble_is_a_change_too_once_it_has_lasted():
    assert change_points([*SERIES, 23, 22, 23, 22, 23, 22, 23]) == [STEP, WOBBLE]
