"""Plans against reruns of real gloo jobs behind throttled links. The limits leave room for a busy machine."""

from dataclasses import replace

import pytest

import rankwise
from tests.throttled_jobs import Setup, record, step_us

DDP = Setup(layers=(4,), replicas=2, bucket_mb=25, layer_ms=16, steps=4)
FSDP = replace(DDP, layers=(2,), fsdp=True)
PIPELINE = Setup(layers=(2, 6), microbatches=2, steps=4)


@pytest.mark.parametrize(
    ("setup", "options", "changes"),
    [
        (DDP, {"bucket_mb": 0.25}, {"bucket_mb": 0.25}),
        (FSDP, {"data_parallel": 3, "bandwidth": "data=8MB/s"}, {"replicas": 3, "mb_per_s": 8}),
        (
            PIPELINE,
            {"move_layers": "1:0:2", "schedule": "interleaved", "microbatches": 4},
            {"layers": (4, 4), "schedule": "interleaved", "microbatches": 4},
        ),
    ],
    ids=["ddp", "fsdp", "pipeline"],
)
def test_a_plan_predicts_a_real_rerun(tmp_path, setup, options, changes):
    record({tmp_path / "recorded": setup, tmp_path / "rerun": replace(setup, **changes)})
    result = rankwise.what_if(tmp_path / "recorded", **options)
    true_us = step_us(tmp_path / "rerun")
    assert abs(result.predicted_step_us - true_us) < 0.6 * abs(result.step_us - true_us)
