from tests.fuzzing import splinter_one_event, spoil_a_job


def test_splinters_cost_only_their_own_event():
    for seed in range(600):
        splinter_one_event(seed)


def test_a_spoilt_job_gets_a_verdict_or_a_message():
    """Nearly all the damage is to a few events, which must not cost the job its analysis."""
    results = [spoil_a_job(seed) for seed in range(20)]
    analysed = [result for result in results if result is not None]
    assert len(analysed) >= 18
    assert all(result.step_us > 0 for result in analysed)
