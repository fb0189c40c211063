"""Uneven routing is never blamed on the device."""

import pytest

import rankwise
from tests.handmade import verdicts
from tests.simulator import Fault, Job, Style, true_gain_us, write_traces

HOT = Fault("experts", 1, (2, 6))


def test_hot_experts_are_named_with_the_tokens_that_each_rank_received(tmp_path):
    job = Job(dp=8, experts=True, faults=(HOT,))
    result = rankwise.analyze(write_traces(job, tmp_path))
    assert verdicts(result) == [("straggler", (2, 6), "experts")]
    found = result.findings[0]
    # Each rank sends 2,000 tokens, and two of the eight draw twice as many as the others.
    assert {load.rank: load.tokens for load in found.loads} == pytest.approx(
        {rank: 3200 if rank in HOT.ranks else 1600 for rank in range(8)}, rel=0.01
    )
    assert sum(load.share for load in found.loads) == pytest.approx(1, abs=0.001)
    assert found.gain_us == pytest.approx(true_gain_us(job, HOT), abs=0.01 * result.step_us)
    assert "doctor" not in found.advice


def test_without_sizes_the_cause_shows_in_where_the_time_goes(tmp_path):
    result = rankwise.analyze(write_traces(Job(dp=8, experts=True, faults=(HOT,)), tmp_path, Style("none")))
    assert verdicts(result) == [("straggler", (2, 6), "experts")]
    assert {load.tokens for load in result.findings[0].loads} == {None}


@pytest.mark.parametrize("kernel", ["", "gemm_mlp"])
def test_a_slow_device_under_even_routing_is_still_the_device(tmp_path, kernel):
    job = Job(dp=8, experts=True, faults=(Fault("compute", 0.5, (3,), kernel),))
    assert verdicts(rankwise.analyze(write_traces(job, tmp_path))) == [("straggler", (3,), "compute")]
