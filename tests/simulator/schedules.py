"""What a simulated stage does in a step, in order: `forward`, `backward`, and posting the `recv` for either."""

from functools import cache
from types import SimpleNamespace

_TORCH_ACTIONS = {"F": "forward", "B": "backward", "RECV_F": "recv forward", "RECV_B": "recv backward"}


def actions_of(job, stage):
    """Each comes with the place of its chunk in the model, and its micro-batch."""
    if job.schedule == "interleaved":
        return torch_interleaved(job.pp, job.microbatches, 2)[stage]
    count = job.microbatches
    ahead = count if job.schedule == "gpipe" else min(job.pp - stage - 1, count)
    passes = [("forward", index) for index in range(ahead)]
    for index in range(count):
        if index + ahead < count:
            passes.append(("forward", index + ahead))
        passes.append(("backward", index))
    turns = [[(direction, stage, index)] for direction, index in passes]
    for turn, (direction, index) in enumerate(passes):
        if stage != (0 if direction == "forward" else job.pp - 1):
            turns[max(turn - job.early_recvs, 0)].insert(-1, (f"recv {direction}", stage, index))
    return [action for turn in turns for action in turn]


@cache
def torch_interleaved(stages, microbatches, chunks):
    """By stage. PyTorch works the order out when the schedule is made, and asks little of the stages for that."""
    from torch.distributed.pipelining import ScheduleInterleaved1F1B

    parts = [
        SimpleNamespace(
            stage_index=chunk * stages, num_stages=stages * chunks, group_size=stages, group_rank=0, submod=None
        )
        for chunk in range(chunks)
    ]
    return [
        [
            (_TORCH_ACTIONS[action.computation_type.value], action.stage_index, action.microbatch_index)
            for action in actions
            if action.computation_type.value in _TORCH_ACTIONS
        ]
        for actions in ScheduleInterleaved1F1B(parts, microbatches).pipeline_order_with_comms.values()
    ]
