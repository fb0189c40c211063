"""Infers what each queued operation was waiting for when it started."""

from dataclasses import dataclass

import numpy as np

from rankwise.analysis.rank.work import OVERLAP_NS, Work
from rankwise.core.arrays import NEVER, Ints, Mask, argmax_by, blocks, changes, median, quantile, running_max, take

# From launch to start on an idle stream, real traces show 5 to 40 us.
_USUAL_LATENCY_NS, _MOST_LATENCY_NS = 10_000, 50_000


@dataclass(frozen=True)
class Starts:
    """Each operation is ready once its stream, its launch and its sources allow. It starts after a further gap."""

    ready: Ints
    begin: Ints  # its start, or the end of the one before it where the two overlap
    finish: Ints
    launch_bound: Mask
    launch_delay: Ints
    usual_gap_ns: float
    source: Ints  # with `target`, the waits between streams
    target: Ints


def explain_starts(work: Work, receives: Ints) -> Starts:
    finish = running_max(work.end, work.stream)
    previous = np.where(changes(work.stream), NEVER, np.roll(finish, 1))
    begin = np.maximum(work.start, previous)
    gap, latency = begin - previous, begin - work.launch

    queued = work.on_device & (previous > NEVER)
    usual_gap = min(max(3 * quantile(gap[queued], 0.25), 2_000), 10_000)
    on_idle_stream = work.launched & work.on_device & ~work.is_comm & (work.launch > previous)
    usual_latency = int(min(median(latency[on_idle_stream], _USUAL_LATENCY_NS), _MOST_LATENCY_NS))
    prompt = begin <= work.launch_end + 2 * usual_latency + 10_000
    prompt = np.where(work.on_device, prompt, work.launch > previous) & work.launched

    held = np.flatnonzero(work.on_device & (gap > usual_gap))
    released_by = np.full(len(work), -1)
    earliest = np.maximum(previous, work.launch + usual_latency // 2)
    for own in (held[block] for block in blocks(len(held))):
        released_by[own] = _releasers(work, own, begin[own], earliest[own], prompt[own])
    # Another stream's end is a coincidence if the launch returned after it, or is followed by the usual delay.
    after_return = begin - work.launch_end
    as_usual = after_return <= min(quantile(after_return[on_idle_stream], 0.25), _USUAL_LATENCY_NS) + 1_000
    released_by[prompt & (as_usual | (begin - take(finish, released_by, NEVER) > 5 * usual_gap))] = -1
    launch_bound = prompt & (released_by < 0) & (gap > usual_gap)

    ready = np.maximum.reduce([previous, work.launch + usual_latency, take(finish, released_by, NEVER)])
    unexplained = ready < NEVER // 2
    ready = np.where(launch_bound | unexplained, begin, np.minimum(ready, begin))
    delay = np.where(launch_bound, latency, np.minimum(ready - work.launch, usual_latency))

    released = np.flatnonzero(released_by >= 0)
    pairs = [(released_by[released], released), _producers(work), _consumers(work, receives), _step_ends(work)]
    source, target = (np.concatenate(side) for side in zip(*pairs, strict=True))
    keep = (source >= 0) & (target >= 0)
    source, target = source[keep], target[keep]
    keep = (work.stream[source] != work.stream[target]) & (work.start[source] < work.start[target])
    keep &= (finish[source] <= begin[target] + OVERLAP_NS) & (finish[source] <= finish[target])
    return Starts(ready, begin, finish, launch_bound, delay, usual_gap, source[keep], target[keep])


def _releasers(work: Work, held: Ints, begin: Ints, earliest: Ints, prompt: Mask) -> Ints:
    """For operations that began after a pause: the operation on another stream whose end let them go."""
    near = work.ending_near(begin)
    own = held[:, None]
    valid = (work.stream[near] != work.stream[own]) & (work.end[near] > earliest[:, None])
    valid &= (work.start[near] < work.start[own]) & (work.end[near] <= work.end[own])
    valid &= (work.launch[near] <= work.launch[own]) | ~work.launched[own]
    valid &= ~prompt[:, None] | (work.end[near] <= begin[:, None])  # a prompt start needs no overlap to explain it
    return work.closest(begin, near, valid)


# The rest are waits that may not have held anything up in this run, but would if durations changed.


def _producers(work: Work) -> tuple[Ints, Ints]:
    """PyTorch makes a collective wait for the work that was launched just before it."""
    comms = np.flatnonzero(work.is_comm & work.on_device & work.launched)
    others = np.flatnonzero(~work.is_comm & work.launched)
    others = others[np.argsort(work.launch[others], kind="stable")]
    return take(others, np.searchsorted(work.launch[others], work.launch[comms]) - 1, -1), comms


def _consumers(work: Work, receives: Ints) -> tuple[Ints, Ints]:
    """A recv during which no compute started is one that the next compute waits for."""
    others = np.flatnonzero(~work.is_comm)
    others = others[np.argsort(work.start[others], kind="stable")]
    following = take(others, np.searchsorted(work.start[others], work.start[receives]), -1)
    in_order = take(work.launch, following, NEVER) >= work.launch[receives]
    return receives, np.where(in_order & work.on_device[receives], following, -1)


def _step_ends(work: Work) -> tuple[Ints, Ints]:
    """A step's last compute, as a rule the optimiser's, needs the step's last collective before it."""
    size = int(work.step.max(initial=-1)) + 1
    others = np.flatnonzero(~work.is_comm & (work.step >= 0))
    last = take(others, argmax_by(work.step[others], work.end[others], size), -1)
    comms = np.flatnonzero(work.is_comm & work.on_device & (work.step >= 0))
    comms = comms[work.end[comms] <= take(work.start, last, NEVER)[work.step[comms]]]
    return take(comms, argmax_by(work.step[comms], work.end[comms], size), -1), last
