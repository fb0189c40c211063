import pytest

from tests.fuzzing import splinter_one_event, spoil_a_job


def test_splinters_cost_only_their_own_event():
    for seed in range(600):
        splinter_one_event(seed)


@pytest.mark.parametrize("seed", range(20))
def test_a_spoilt_job_gets_a_verdict_or_a_message(seed):
    assert spoil_a_job(seed).endswith(".")
