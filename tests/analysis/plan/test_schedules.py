import pytest

from rankwise.analysis.plan.schedules import Schedule, Shape, activations_held, order_of, recvs_posted_after
from tests.simulator.schedules import torch_interleaved


@pytest.mark.parametrize(
    ("stages", "microbatches", "chunks"), [(2, 2, 2), (3, 6, 2), (4, 3, 2), (4, 10, 3), (8, 16, 3)]
)
def test_interleaving_runs_and_posts_as_pytorch_does(stages, microbatches, chunks):
    shape = Shape(Schedule.INTERLEAVED, stages, microbatches, chunks)
    posted_after = {}
    for stage, actions in enumerate(torch_interleaved(stages, microbatches, chunks)):
        passes = []
        for action, place, microbatch in actions:
            work = (action.endswith("backward"), place, microbatch)
            if action.startswith("recv"):
                posted_after[work] = len(passes)
            else:
                passes.append(work)
        assert order_of(shape, stage) == passes
    assert recvs_posted_after(shape) == posted_after


@pytest.mark.parametrize(
    ("schedule", "chunks", "held"),
    [
        (Schedule.GPIPE, 1, (8, 8, 8, 8)),
        (Schedule.ONE_F_ONE_B, 1, (4, 3, 2, 1)),
        # Narayanan et al. give the first stage p (1 + (p - 1) / (p v)) micro-batches, which is 5.5.
        (Schedule.INTERLEAVED, 2, (5.5, 4.5, 3.5, 2.5)),
    ],
)
def test_the_activations_that_each_stage_holds(schedule, chunks, held):
    assert activations_held(Shape(schedule, 4, 8, chunks)) == held
