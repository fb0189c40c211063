from dataclasses import replace

import pytest

import rankwise
from tests.simulator import Fault, Job, write_traces
from tests.simulator.runs import step_us

JOB = Job(dp=2, tp=2, pp=2, microbatches=3, layers=2, steps=4, activation_bytes=100_000_000)


@pytest.mark.parametrize(
    ("faults", "question", "after"),
    [
        ((Fault("compute", 0.4, (5,)),), {"like_peers": 5}, ()),
        ((Fault("stage", 0.4, (4, 5, 6, 7)),), {"like_peers": range(4, 8)}, ()),
        (
            (),
            {"kernels": "GEMM_*_backward"},
            (
                Fault("compute", -0.5, tuple(range(8)), "qkv_backward"),
                Fault("compute", -0.5, tuple(range(8)), "mlp_backward"),
            ),
        ),
        ((), {"kernels": ["flash"], "speedup": 0.5}, (Fault("compute", 1, tuple(range(8)), "flash"),)),
        ((Fault("link", 3, (0, 1)),), {"group": [1, 0], "speedup": 4}, ()),
        ((), {"group": "tensor"}, tuple(Fault("link", -0.5, (rank, rank + 1)) for rank in (0, 2, 4, 6))),
    ],
)
def test_predictions_agree_with_a_rerun(tmp_path, faults, question, after):
    job = replace(JOB, faults=faults)
    prediction = rankwise.what_if(write_traces(job, tmp_path), **question)
    truth = step_us(job) - step_us(replace(JOB, faults=after))
    assert abs(truth) > 0.03 * prediction.step_us
    assert prediction.gain_us == pytest.approx(truth, abs=0.01 * prediction.step_us)


@pytest.mark.parametrize("fault", [Fault("compute", 0.4, (2,)), Fault("host", 30_000, (2,), steps=(3, 5))])
def test_making_a_straggler_like_its_peers_gains_what_its_finding_says(tmp_path, fault):
    result = rankwise.analyze(write_traces(Job(faults=(fault,)), tmp_path))
    prediction = rankwise.what_if(tmp_path, like_peers=2)
    assert prediction.gain_us == pytest.approx(result.findings[0].gain_us, abs=0.005 * result.step_us)


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({}, "Nothing was asked"),
        ({"like_peers": 9}, "rank 9. Choose among ranks 0-3"),
        ({"like_peers": range(4)}, "no rank to be their peer"),
        ({"kernels": "conv"}, "The largest are sm90_gemm_mlp_backward"),
        ({"group": [0, 1]}, "Groups here: ranks 0-3"),
        ({"kernels": "gemm", "speedup": 0}, "speed-up"),
    ],
)
def test_a_question_with_no_answer_says_what_could_be_asked(healthy, question, message):
    with pytest.raises(rankwise.RankwiseError, match=message):
        rankwise.what_if(healthy, **question)
