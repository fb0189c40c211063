"""The order of each stage's passes under a pipeline schedule, as torch.distributed.pipelining has it."""

from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from itertools import accumulate
from typing import NamedTuple

from rankwise.analysis.plan.program import UnsupportedError


class Schedule(StrEnum):
    GPIPE = "gpipe"
    ONE_F_ONE_B = "1f1b"
    INTERLEAVED = "interleaved"


SCHEDULE_NAMES = {Schedule.GPIPE: "GPipe", Schedule.ONE_F_ONE_B: "1F1B", Schedule.INTERLEAVED: "interleaved 1F1B"}


class Pass(NamedTuple):
    is_backward: bool
    place: int  # of its chunk of layers in the model. Stage `place % stages` runs it
    microbatch: int


class Shape(NamedTuple):
    """A job without a pipeline has one stage, and accumulates gradients over its micro-batches."""

    schedule: Schedule
    stages: int
    microbatches: int
    chunks: int = 1  # on each stage

    def source_of(self, work: Pass) -> Pass | None:
        """The pass on another stage whose result it needs."""
        return self._neighbour(work, 1 if work.is_backward else -1)

    def target_of(self, work: Pass) -> Pass | None:
        return self._neighbour(work, -1 if work.is_backward else 1)

    def _neighbour(self, work: Pass, by: int) -> Pass | None:
        return work._replace(place=work.place + by) if 0 <= work.place + by < self.places else None

    @property
    def places(self) -> int:
        return self.stages * self.chunks

    @property
    def rounds(self) -> int:
        """Interleaved, the micro-batches go through the chunks in this many equal sets."""
        return max(1, self.microbatches // self.stages)

    @property
    def can_run(self) -> bool:
        return self.schedule is not Schedule.INTERLEAVED or self.microbatches % self.rounds == 0


def order_of(shape: Shape, stage: int) -> list[Pass]:
    if not shape.can_run:
        raise UnsupportedError(
            f"Interleaved 1F1B cannot run {shape.microbatches} micro-batches on {shape.stages} stages. Use a multiple "
            f"of {shape.stages}."
        )
    forward, backward = (_in_turn(shape, stage, is_backward) for is_backward in (False, True))
    later_stages = shape.stages - 1 - stage
    ahead = {
        Schedule.GPIPE: len(forward),
        Schedule.ONE_F_ONE_B: later_stages,
        Schedule.INTERLEAVED: (shape.chunks - 1) * (shape.microbatches // shape.rounds) + 2 * later_stages,
    }[shape.schedule]
    ahead = min(ahead, len(forward))
    in_pairs = [work for pair in zip(forward[ahead:], backward, strict=False) for work in pair]
    return forward[:ahead] + in_pairs + backward[len(forward) - ahead :]


def _in_turn(shape: Shape, stage: int, is_backward: bool) -> list[Pass]:
    per_round = shape.microbatches // shape.rounds if shape.chunks > 1 else shape.microbatches
    chunks = range(shape.chunks)[:: -1 if is_backward else 1]
    return [
        Pass(is_backward, chunk * shape.stages + stage, microbatch)
        for first in range(0, shape.microbatches, per_round)
        for chunk in chunks
        for microbatch in range(first, first + per_round)
    ]


def recvs_posted_after(shape: Shape) -> dict[Pass, int]:
    """For each pass that needs a recv: how many passes its stage has finished when it posts that.

    GPipe and 1F1B post it just before the pass. Interleaved, PyTorch walks through all stages' turns together, and
    posts a recv at the turn of its send.
    """
    stages = range(shape.stages)
    if shape.schedule is not Schedule.INTERLEAVED:
        orders = (enumerate(order_of(shape, stage)) for stage in stages)
        return {work: index for order in orders for index, work in order if shape.source_of(work)}
    turns = [list(_turns(shape, stage))[::-1] for stage in stages]
    posted: dict[Pass, int] = {}
    finished: Counter[int] = Counter()
    while any(turns):
        for stage, left in enumerate(turns):
            if not left or (left[-1] and shape.source_of(left[-1]) and left[-1] not in posted):
                continue
            if work := left.pop():
                finished[stage] += 1
                if target := shape.target_of(work):
                    posted[target] = finished[target.place % shape.stages]
    return posted


def _turns(shape: Shape, stage: int) -> Iterator[Pass | None]:
    """A chunk's last backward pass is followed by two turns for FSDP, whether the job uses that or not."""
    for work in order_of(shape, stage):
        yield work
        if work.is_backward and work.microbatch == shape.microbatches - 1:
            yield from (None, None)


def activations_held(shape: Shape) -> tuple[float, ...]:
    """By stage: the most micro-batches whose activations it holds at once. A chunk counts as its share of one."""
    orders = (order_of(shape, stage) for stage in range(shape.stages))
    return tuple(max(accumulate(-1 if work.is_backward else 1 for work in order)) / shape.chunks for order in orders)
