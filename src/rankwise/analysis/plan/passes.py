"""A job as forward and backward passes, which can be repeated, divided into chunks, and run in another order."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from rankwise.analysis.plan.program import JUST_AFTER, Call, Program, UnsupportedError
from rankwise.analysis.plan.schedules import Pass, Schedule, Shape, order_of, recvs_posted_after
from rankwise.analysis.plan.segments import Segment
from rankwise.core.arrays import Floats
from rankwise.core.collectives import Kind

USUAL_CHUNKS = 2  # on each stage, for a job that was not recorded interleaved
_LEAST_SHARE_OF_GRADIENTS = 0.9  # leaves room for experts that a micro-batch does not reach


@dataclass(frozen=True, eq=False)
class StageFrame:
    """What a stage does apart from its passes."""

    prologue: Segment
    epilogue: Segment
    handover: float  # after each send
    update: Floats


@dataclass(frozen=True, eq=False)
class Passes:
    shape: Shape
    segments: dict[Pass, Segment]
    frames: tuple[StageFrame, ...]  # by stage
    exchanges: dict[tuple[int, int], Call]  # by route: a usual recv
    waits_for_sends: bool  # before the next pass, as Megatron does
    overlaps_exchanges: bool = False  # each recv is posted a pass before it is needed, and no send is waited for

    @cached_property
    def mean_lengths(self) -> dict[tuple[bool, int], float]:
        """Of a pass, by whether it is backward and by its place."""
        means: dict[tuple[bool, int], float] = defaultdict(float)
        for work, segment in self.segments.items():
            means[work[:2]] += float(segment.length.mean()) / self.shape.microbatches
        return means

    @cached_property
    def lengths(self) -> list[float]:
        """By stage: of all its passes for one micro-batch."""
        lengths = [0.0] * self.shape.stages
        for (_, place), length in self.mean_lengths.items():
            lengths[place % self.shape.stages] += length
        return lengths


def with_microbatches(passes: Passes, count: int) -> Passes:
    """The first and the last pass keep their place, since those differ: the last backward one reduces gradients."""
    recorded = passes.shape.microbatches
    if count == recorded:
        return passes

    segments: dict[Pass, Segment] = {}
    for is_backward, place in passes.mean_lengths:
        originals = [passes.segments[Pass(is_backward, place, microbatch)] for microbatch in range(recorded)]
        if is_backward and passes.shape.stages == 1:
            _check_alike(originals)
        copies = _backward_copies(originals, count) if is_backward else _forward_copies(originals, count)
        segments |= {Pass(is_backward, place, microbatch): copy for microbatch, copy in enumerate(copies)}
    return replace(passes, shape=passes.shape._replace(microbatches=count), segments=segments)


def _check_alike(originals: list[Segment]) -> None:
    """Micro-batches make the same gradients. The passes of a GAN or of a gradient penalty do not."""
    gradients = [len(segment.gradients.size_bytes) for segment in originals]
    if min(gradients) < _LEAST_SHARE_OF_GRADIENTS * max(gradients):
        raise UnsupportedError(
            f"A step's {len(originals)} backward passes make different gradients, from {min(gradients)} to "
            f"{max(gradients)} of them, so they are no micro-batches. Record the job with the number that you want."
        )


def _forward_copies(originals: list[Segment], count: int) -> list[Segment]:
    """After the first, those that make as many calls as the second take turns."""
    later = originals[1:] or originals
    alike = [segment for segment in later if len(segment.calls) == len(later[0].calls)]
    return [originals[0], *(alike[turn % len(alike)] for turn in range(count - 1))]


def _backward_copies(originals: list[Segment], count: int) -> list[Segment]:
    """Between the first and the last, those that make as many calls as one in the middle take turns."""
    if len(originals) == 1:
        return [*[_without_sync(originals[0])] * (count - 1), originals[0]]
    usual = originals[1] if len(originals) > 2 else originals[0]
    alike = [segment for segment in originals if len(segment.calls) == len(usual.calls)]
    earlier = [originals[0], *(alike[turn % len(alike)] for turn in range(1, count - 1))]
    return [*earlier[: count - 1], originals[-1]]


def _without_sync(segment: Segment) -> Segment:
    """As under DDP's `no_sync`. FSDP's reduce-scatters stay, or each rank would have to hold whole gradients."""
    kept = (call for call in segment.calls if not (call.carries_gradients and call.message.kind is Kind.ALL_REDUCE))
    return replace(segment, calls=tuple(kept))


def with_schedule(passes: Passes, schedule: Schedule, layer_shares: list[float] | None) -> Passes:
    """`layer_shares` has, by stage, the share of a pass that is in layers."""
    if schedule is not passes.shape.schedule:
        if passes.shape.chunks > 1:
            passes = _in_one_chunk(passes)
        if schedule is Schedule.INTERLEAVED:
            passes = _in_two_chunks(passes, layer_shares)
    return replace(passes, shape=passes.shape._replace(schedule=schedule))


def _in_one_chunk(passes: Passes) -> Passes:
    chunks: dict[Pass, list[Segment]] = defaultdict(list)
    for work in sorted(passes.segments, key=lambda work: -work.place if work.is_backward else work.place):
        chunks[work._replace(place=work.place % passes.shape.stages)].append(passes.segments[work])
    segments = {work: reduce(Segment.followed_by, in_order) for work, in_order in chunks.items()}
    return replace(passes, shape=passes.shape._replace(chunks=1), segments=segments)


def _in_two_chunks(passes: Passes, layer_shares: list[float] | None) -> Passes:
    """Layers are halved. What else the first stage does stays at the model's start, and the last stage's at its end."""
    stages = passes.shape.stages
    if layer_shares is None:
        layer_shares = [min(passes.lengths) / length for length in passes.lengths]
    earlier_chunk = [1 - layer_shares[0] / 2, *[1 / 2] * (stages - 2), layer_shares[-1] / 2]
    # DDP waits for its buckets before the pass sends its result, and each chunk will be a DDP module of its own.
    chunks_wait = any(
        call.waited_for and not call.needed_by_update and call.needed.mean() < segment.length.mean()
        for work, segment in passes.segments.items()
        if work.place
        for call in segment.reductions
    )
    segments = {}
    for work, segment in passes.segments.items():
        share, later = earlier_chunk[work.place], work._replace(place=work.place + stages)
        if work.is_backward:
            segments[later], segments[work] = segment.divided(1 - share)
            if chunks_wait:
                segments[later] = segments[later].finishing_its_reductions()
        else:
            segments[work], segments[later] = segment.divided(share)
    return replace(passes, shape=passes.shape._replace(chunks=USUAL_CHUNKS), segments=segments)


def joined(passes: Passes) -> list[Program]:
    """Each stage's passes in the schedule's order, with the sends and recvs between them."""
    posted_after = recvs_posted_after(passes.shape)
    return [_joined_stage(passes, stage, posted_after) for stage in range(passes.shape.stages)]


def _joined_stage(passes: Passes, stage: int, posted_after: dict[Pass, int]) -> Program:
    shape, frame, order = passes.shape, passes.frames[stage], order_of(passes.shape, stage)
    starts = [frame.prologue.length]
    for work in order[:-1]:
        starts.append(starts[-1] + passes.segments[work].length + (frame.handover if shape.target_of(work) else 0))
    end = starts[-1] + passes.segments[order[-1]].length

    recvs: dict[int, list[Call]] = defaultdict(list)  # by the pass before which they are posted
    for index, work in enumerate(order):
        if source := shape.source_of(work):
            turn = max(min(posted_after[work], index - passes.overlaps_exchanges), 0)
            recv = _exchange(passes, Kind.RECV, source, work)
            recvs[turn].append(recv._replace(issued=starts[turn], needed=starts[index]))

    calls = list(frame.prologue.calls)
    for index, work in enumerate(order):
        segment = passes.segments[work]
        calls += recvs[index]
        for call in segment.calls:
            moved = call.moved(starts[index])
            calls.append(
                moved._replace(needed=moved.needed + end, needed_by_update=False) if call.needed_by_update else moved
            )
        if target := shape.target_of(work):
            sent_at = starts[index] + segment.length
            send = _exchange(passes, Kind.SEND, work, target)
            blocks = passes.waits_for_sends and not passes.overlaps_exchanges
            calls.append(send._replace(issued=sent_at, needed=sent_at + frame.handover + JUST_AFTER, waited_for=blocks))
    calls += [call.moved(end) for call in frame.epilogue.calls]
    return Program(end + frame.epilogue.length, tuple(calls), frame.update)


def _exchange(passes: Passes, kind: Kind, source: Pass, target: Pass) -> Call:
    """A route that the job did not use, from the last stage to the first, is taken to be as slow as its slowest."""
    route = (source.place % passes.shape.stages, target.place % passes.shape.stages)
    usual = passes.exchanges.get(route) or max(passes.exchanges.values(), key=lambda call: np.mean(call.transfer))
    return usual._replace(message=usual.message._replace(kind=kind), route=route, tag=target)
