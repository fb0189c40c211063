"""Finds the recorded schedule, and cuts the stages' programs into their forward and backward passes.

In a pipeline, a pass begins where its recv is needed and ends where its send is issued. Where it has no such call, the
runs of backward work tell. Every schedule whose sends go where the recorded ones do is tried, and the one that puts
the most backward work into backward passes is the recorded one. Without a pipeline, the runs alone decide.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rankwise.analysis.plan.folding import Folded
from rankwise.analysis.plan.passes import Passes, StageFrame
from rankwise.analysis.plan.program import JUST_AFTER, Call, Gradients, Landmarks, Program, UnsupportedError
from rankwise.analysis.plan.schedules import Pass, Schedule, Shape, order_of
from rankwise.analysis.plan.segments import Segment
from rankwise.core.arrays import Floats
from rankwise.core.collectives import Kind

_MOST_CHUNKS = 16
_LEAST_FIT = 0.85  # the share of the backward work that must lie in backward passes
# Without a pipeline, other work between two runs is a forward pass if it is longer than this share of the longest run.
_LEAST_FORWARD_SHARE = 0.1
_MOST_UNEVEN = 4  # times, between the longest and the shortest backward pass
_TIE = 1e-3  # a later schedule must fit better by this much
_JUST_PAST_THE_END = 1.1  # times a backward pass's end. A wait well before this, and the next pass, is part of it
_NUDGE = 4 * JUST_AFTER  # at the border of two passes, a reduction belongs to the earlier and a gather to the later


class _Bounds(NamedTuple):
    """One stage's passes. The arrays are by pass, step and replica."""

    starts: Floats
    ends: Floats
    handover: float


def cut_into_passes(folded: Folded) -> Passes:
    is_pipeline = len(folded.programs) > 1
    has_runs = all(len(landmarks.starts) for landmarks in folded.landmarks)
    if not has_runs or not (is_pipeline or folded.shows_all_backward_work):
        raise UnsupportedError(
            "The traces show no backward pass in the job's usual steps. Record training steps, with CPU activity."
        )
    shape, bounds = _of_a_pipeline(folded) if is_pipeline else _of_one_stage(folded)
    segments: dict[Pass, Segment] = {}
    frames = []
    for stage, (program, landmarks) in enumerate(zip(folded.programs, folded.landmarks, strict=True)):
        order = order_of(shape, stage)
        prologue, *inner, epilogue = _segments(program, landmarks, _with_prologue(bounds[stage], order, stage))
        segments |= zip(order, inner, strict=True)
        frames.append(StageFrame(prologue, epilogue, handover=bounds[stage].handover, update=program.update))
    sends = [call for program in folded.programs for call in _sends(program)]
    waits_for_sends = sum(call.waited_for for call in sends) > len(sends) / 2
    return Passes(shape, segments, tuple(frames), _usual_exchanges(folded), waits_for_sends)


def _of_one_stage(folded: Folded) -> tuple[Shape, list[_Bounds]]:
    (program,), (landmarks,) = folded.programs, folded.landmarks
    first, last = _backward_passes(landmarks)
    for index, limit in enumerate([*first[1:].mean((1, 2)), np.inf]):
        last[index] = _after_its_reductions(program, last[index], limit)
    pass_ends = np.stack([first, last], 1).reshape(-1, *program.length.shape)
    pass_starts = np.concatenate([np.zeros_like(pass_ends[:1]), pass_ends[:-1]])
    return Shape(Schedule.ONE_F_ONE_B, 1, len(first)), [_Bounds(pass_starts, pass_ends, handover=0)]


def _backward_passes(landmarks: Landmarks) -> tuple[Floats, Floats]:
    """Their starts and ends. Runs are one pass unless there is room for a forward pass between them."""
    starts, ends, _ = landmarks
    gaps = starts[1:] - ends[:-1]
    before_forward = gaps > _LEAST_FORWARD_SHARE * np.fmax.reduce(ends - starts)
    later = int(before_forward[:, 0, 0].sum())
    if (before_forward.sum(0) == later).all() and not np.isnan(starts[0]).any():
        # Sorting moves the wanted runs to the front, and keeps their order.
        first = np.concatenate([starts[:1], np.sort(np.where(before_forward, starts[1:], np.inf), 0)[:later]])
        last = np.sort(np.where(before_forward, ends[:-1], np.inf), 0)[:later]
        last = np.concatenate([last, landmarks.last_end[None]])
        lengths = (last - first).mean((1, 2))
        if lengths.max() <= _MOST_UNEVEN * lengths.min():
            return first, last
    # Without autograd's nodes, a backward pass has holes wherever a name does not tell.
    if (np.fmax.reduce(gaps, initial=0) < starts[0] / _MOST_UNEVEN).all():
        return starts[:1], landmarks.last_end[None]
    raise UnsupportedError(
        "The steps do not fall into the same forward and backward passes on every rank. Record steps of one kind, "
        "calling profiler.step() once after each update."
    )


def _after_its_reductions(program: Program, end: Floats, limit: float) -> Floats:
    """FSDP reduces its last unit's gradients after autograd is done, and that is part of the backward pass."""
    for call in program.calls:
        if call.message.kind is Kind.REDUCE_SCATTER and call.carries_gradients and call.issued.mean() < limit - _NUDGE:
            later_work = min(limit, _JUST_PAST_THE_END * end.mean())
            blocks = call.waited_for and call.needed.mean() < (call.issued.mean() + later_work) / 2
            end = np.maximum(end, call.needed + JUST_AFTER if blocks else call.issued)
    return end


def _of_a_pipeline(folded: Folded) -> tuple[Shape, list[_Bounds]]:
    best_fit, best = _LEAST_FIT, None
    for shape in _possible_shapes(folded):
        recvs = _recvs_by_pass(folded, shape)
        if recvs is None:
            continue
        bounds = [_pipeline_bounds(folded, shape, stage, recvs) for stage in range(shape.stages)]
        fit = min(_fit(folded.landmarks[stage], bounds[stage], order_of(shape, stage)) for stage in range(shape.stages))
        if fit > best_fit:
            best_fit, best = fit + _TIE, (shape, bounds)
    if best is None:
        raise UnsupportedError(
            "The pipeline's sends and recvs are not those of GPipe, 1F1B or interleaved 1F1B with one tensor between "
            "stages, so its passes cannot be rearranged. Record it under one of those schedules."
        )
    return best


def _sends(program: Program) -> list[Call]:
    return [call for call in program.calls if call.message.kind is Kind.SEND]


def _possible_shapes(folded: Folded) -> Iterator[Shape]:
    stages, sent = len(folded.programs), len(_sends(folded.programs[0]))
    if sent:
        yield Shape(Schedule.ONE_F_ONE_B, stages, sent)
        yield Shape(Schedule.GPIPE, stages, sent)
    for chunks in range(2, _MOST_CHUNKS + 1):
        microbatches, left_over = divmod(sent, 2 * chunks - 1)
        if (
            microbatches
            and not left_over
            and (shape := Shape(Schedule.INTERLEAVED, stages, microbatches, chunks)).can_run
        ):
            yield shape


def _recvs_by_pass(folded: Folded, shape: Shape) -> dict[Pass, Call] | None:
    """None if the schedule would send otherwise than the job did."""
    recvs: dict[Pass, Call] = {}
    for stage, program in enumerate(folded.programs):
        targets = [target for work in order_of(shape, stage) if (target := shape.target_of(work))]
        if [(stage, target.place % shape.stages) for target in targets] != [call.route for call in _sends(program)]:
            return None
        for receiver in {target.place % shape.stages for target in targets}:
            calls = [call for call in folded.programs[receiver].calls if call.route == (stage, receiver)]
            its_targets = [target for target in targets if target.place % shape.stages == receiver]
            if len(calls) != len(its_targets):
                return None
            recvs.update(zip(its_targets, calls, strict=True))
    return recvs


def _pipeline_bounds(folded: Folded, shape: Shape, stage: int, recvs: dict[Pass, Call]) -> _Bounds:
    program, landmarks, order = folded.programs[stage], folded.landmarks[stage], order_of(shape, stage)
    senders = [work for work in order if shape.target_of(work)]
    sent_at = {work: call.issued for work, call in zip(senders, _sends(program), strict=True)}
    # After a send, a rank takes a moment to get to its next pass. That does not grow with the layers.
    handovers = [
        np.median(recvs[following].needed - sent_at[work])
        for work, following in pairwise(order)
        if work in sent_at and following in recvs
    ]
    handover = max(float(np.median(handovers)), 0) if handovers else 0.0

    starts: list[Floats] = []
    ends: list[Floats] = []
    start = recvs[order[0]].needed if order[0] in recvs else np.zeros_like(program.length)
    for work, following in zip(order, [*order[1:], None], strict=True):
        if work in sent_at:
            end = sent_at[work]
        elif following is None:
            end = landmarks.last_end
        elif following.is_backward == work.is_backward:
            end = recvs[following].needed if following in recvs else start
        elif work.is_backward:
            before = sent_at.get(following, program.length)
            end = np.where(landmarks.ends < before - _NUDGE, landmarks.ends, 0).max(0)
        else:
            end = np.where(landmarks.starts >= (ends[-1] if ends else 0), landmarks.starts, program.length).min(0)
        ends.append(np.maximum(end, ends[-1] if ends else start))
        starts.append(np.minimum(start, ends[-1]))
        start = ends[-1] + (handover if work in sent_at else 0)
    return _Bounds(np.array(starts), np.array(ends), handover)


def _fit(landmarks: Landmarks, bounds: _Bounds, order: list[Pass]) -> float:
    """The share of the backward work that lies in backward passes, in one step. 0 if one of those has none."""
    is_backward = np.array([work.is_backward for work in order])
    borders = np.append(bounds.starts[0, 0, 0], bounds.ends[:, 0, 0])
    starts, ends = borders[:-1][is_backward, None], borders[1:][is_backward, None]
    run_starts, run_ends = (np.nan_to_num(side[:, 0, 0]) for side in landmarks[:2])
    inside = np.maximum(np.minimum(ends, run_ends) - np.maximum(starts, run_starts), 0).sum(1)
    if not inside.all() or not np.diff(borders).all():
        return 0.0
    return float(inside.sum() / (run_ends - run_starts).sum())


def _with_prologue(bounds: _Bounds, order: list[Pass], stage: int) -> _Bounds:
    """The first stage's first pass is taken to be as long as its later ones. What is before it happens once a step."""
    later = [index for index, work in enumerate(order) if index and work[:2] == order[0][:2]]
    if stage or not later:
        return bounds
    starts = bounds.starts.copy()
    starts[0] = np.maximum(bounds.ends[0] - np.median((bounds.ends - bounds.starts)[later], axis=0), 0)
    return bounds._replace(starts=starts)


def _segments(program: Program, landmarks: Landmarks, bounds: _Bounds) -> Iterator[Segment]:
    """What comes before the first pass, then the passes, then what comes after the last."""
    starts = [np.zeros_like(program.length), *bounds.starts, bounds.ends[-1]]
    ends = [bounds.starts[0], *bounds.ends, program.length]
    borders = np.array(ends[:-1]).mean((1, 2))
    backward_end = landmarks.last_end.mean()
    calls: dict[int, list[Call]] = defaultdict(list)
    for call, index in _placed_calls(program, borders):
        needed = call.needed.mean()
        needed_later = not call.waited_for or needed > ends[index].mean() + _NUDGE
        if call.carries_gradients and index < len(borders) and needed_later and needed >= backward_end - _NUDGE:
            call = call._replace(needed=call.needed - bounds.ends[-1], needed_by_update=True)
        call = call.moved(-starts[index])
        calls[index].append(call._replace(issued=np.maximum(call.issued, 0)))
    size_bytes, ready = landmarks.gradients
    segment_of_gradient = np.searchsorted(borders, ready.mean((1, 2)) - _NUDGE)
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        its = segment_of_gradient == index
        yield Segment(end - start, tuple(calls[index]), Gradients(size_bytes[its], ready[its] - start))


def _placed_calls(program: Program, borders: Floats) -> Iterator[tuple[Call, int]]:
    """The calls other than sends and recvs, each with its segment. At a border, the order of the calls decides."""
    first_exchange = next((call for call in program.calls if call.is_exchange), None)
    in_prologue = first_exchange is not None and first_exchange.message.kind is Kind.RECV
    index, after_exchange = 0, False
    for call in program.calls:
        if call.message.kind is Kind.SEND:  # it ends a pass
            index = int(np.searchsorted(borders, call.issued.mean() - _NUDGE)) + 1
        elif call.is_exchange:
            in_prologue = False
        else:
            position = call.issued.mean() + (-_NUDGE if call.carries_gradients else _NUDGE)
            index = 0 if in_prologue else max(int(np.searchsorted(borders, position)), index)
            # Its pass waits for a recv before it anyway.
            yield call._replace(follows_previous=call.follows_previous and not after_exchange), index
        after_exchange = call.is_exchange


def _usual_exchanges(folded: Folded) -> dict[tuple[int, int], Call]:
    """By route: a recv with the mean of the recorded times."""
    by_route: dict[tuple[int, int], list[Call]] = defaultdict(list)
    for program in folded.programs:
        for call in program.calls:
            if call.route and call.message.kind is Kind.RECV:
                by_route[call.route].append(call)
    return {
        route: calls[0]._replace(
            lead=np.median([call.lead for call in calls], axis=0),
            transfer=np.mean([call.transfer for call in calls], axis=0),
            follows_previous=False,
        )
        for route, calls in by_route.items()
    }
