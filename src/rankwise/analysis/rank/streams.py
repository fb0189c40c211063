"""Infers what each queued operation was waiting for when it started.

A trace records when a kernel ran, and not why it ran no sooner. There are three reasons: the operation before it on its
stream, its own launch, or an operation on another stream. One that starts right after its predecessor was held by that.
After a longer gap, it was held by the operation on another stream that ended just then or, if it started promptly
after its launch, by the launch. Whatever is left over is a gap.

Some waits between streams held nothing up in this run, but would if durations changed. Those are added by rule.
"""

from dataclasses import dataclass

import numpy as np

from rankwise.analysis.rank.runs import sorted_by
from rankwise.analysis.rank.work import OVERLAP_NS, Work
from rankwise.core.arrays import NEVER, Ints, Mask, argmax_by, changes, median, quantile, running_max, take
from rankwise.core.long_arrays import blocks

# From launch to start on an idle stream, real traces show 5 to 40 us.
_USUAL_LATENCY_NS = 10_000
_MOST_LATENCY_NS = 50_000
# A start is prompt within this many usual latencies, plus the slack, of its launch's return.
_PROMPT_LATENCIES = 2
_PROMPT_SLACK_NS = 10_000
# A delay after a launch's return is the usual one up to this much above it.
_RETURN_SLACK_NS = 1_000
# The lower quartile of a delay stands for the operations that nothing held up.
_UNHINDERED_QUANTILE = 0.25
# The usual gap between queued kernels is this many times the unhindered one, within these bounds.
_USUAL_GAP_FACTOR = 3
_LEAST_USUAL_GAP_NS = 2_000
_MOST_USUAL_GAP_NS = 10_000
# A gap of more than this many usual ones is not just the device going from one kernel to the next.
LONG_GAP_FACTOR = 5


@dataclass(frozen=True)
class Starts:
    """Each operation is ready once its stream, its launch and its sources allow. It starts after a further gap."""

    ready: Ints
    begin: Ints  # its start, or the end of the one before it where the two overlap
    finish: Ints  # its end, or the latest end before it on its stream
    launch_bound: Mask  # its launch is what held it up
    launch_delay: Ints  # from the start of its launch until the launch lets it begin
    usual_gap_ns: float
    source: Ints  # with `target`, the waits between streams
    target: Ints


def explain_starts(work: Work, receives: Ints) -> Starts:
    """`receives` has the operations that are recvs."""
    finish = running_max(work.end, work.stream)
    stream_free = np.where(changes(work.stream), NEVER, np.roll(finish, 1))
    begin = np.maximum(work.start, stream_free)
    gap = begin - stream_free
    latency = begin - work.launch

    has_predecessor = work.on_device & (stream_free > NEVER)
    unhindered_gap = quantile(gap[has_predecessor], _UNHINDERED_QUANTILE)
    usual_gap = min(max(_USUAL_GAP_FACTOR * unhindered_gap, _LEAST_USUAL_GAP_NS), _MOST_USUAL_GAP_NS)
    on_idle_stream = work.launched & work.on_device & ~work.is_comm & (work.launch > stream_free)
    usual_latency = int(min(median(latency[on_idle_stream], _USUAL_LATENCY_NS), _MOST_LATENCY_NS))
    soon_after_launch = begin <= work.launch_end + _PROMPT_LATENCIES * usual_latency + _PROMPT_SLACK_NS
    prompt = work.launched & np.where(work.on_device, soon_after_launch, work.launch > stream_free)

    held = np.flatnonzero(work.on_device & (gap > usual_gap))
    released_by = np.full(len(work), -1)
    earliest = np.maximum(stream_free, work.launch + usual_latency // 2)
    for block in blocks(len(held)):
        batch = held[block]
        released_by[batch] = _releasers(work, batch, begin=begin[batch], earliest=earliest[batch], prompt=prompt[batch])

    # Another stream's end is a coincidence if the launch returned after it, or is followed by the usual delay.
    after_return = begin - work.launch_end
    usual_after_return = min(quantile(after_return[on_idle_stream], _UNHINDERED_QUANTILE), _USUAL_LATENCY_NS)
    as_usual = after_return <= usual_after_return + _RETURN_SLACK_NS
    long_after_release = begin - take(finish, released_by, NEVER) > LONG_GAP_FACTOR * usual_gap
    released_by[prompt & (as_usual | long_after_release)] = -1
    launch_bound = prompt & (released_by < 0) & (gap > usual_gap)

    ready = np.maximum.reduce([stream_free, work.launch + usual_latency, take(finish, released_by, NEVER)])
    unexplained = ready < NEVER // 2  # no predecessor, launch or releaser, so it is NEVER or close to that
    ready = np.where(launch_bound | unexplained, begin, np.minimum(ready, begin))
    source, target = _waits_between_streams(work, released_by, receives, begin=begin, finish=finish)
    return Starts(
        ready=ready,
        begin=begin,
        finish=finish,
        launch_bound=launch_bound,
        launch_delay=np.where(launch_bound, latency, np.minimum(ready - work.launch, usual_latency)),
        usual_gap_ns=usual_gap,
        source=source,
        target=target,
    )


def _waits_between_streams(
    work: Work, released_by: Ints, receives: Ints, *, begin: Ints, finish: Ints
) -> tuple[Ints, Ints]:
    """The sources and targets of the waits that were seen, and of those by rule that the recorded times allow."""
    released = np.flatnonzero(released_by >= 0)
    pairs = [(released_by[released], released), _producers(work), _consumers(work, receives), _step_ends(work)]
    source, target = (np.concatenate(side) for side in zip(*pairs, strict=True))
    both_found = (source >= 0) & (target >= 0)
    source, target = source[both_found], target[both_found]

    other_stream = work.stream[source] != work.stream[target]
    began_first = work.start[source] < work.start[target]
    ended_in_time = (finish[source] <= begin[target] + OVERLAP_NS) & (finish[source] <= finish[target])
    possible = other_stream & began_first & ended_in_time
    return source[possible], target[possible]


def _releasers(work: Work, held: Ints, *, begin: Ints, earliest: Ints, prompt: Mask) -> Ints:
    """For operations that began after a pause: the operation on another stream whose end let them go."""
    near = work.ending_near(begin)  # a row of candidates for each held operation
    waiter = held[:, None]
    valid = (work.stream[near] != work.stream[waiter]) & (work.end[near] > earliest[:, None])
    valid &= (work.start[near] < work.start[waiter]) & (work.end[near] <= work.end[waiter])
    valid &= (work.launch[near] <= work.launch[waiter]) | ~work.launched[waiter]
    valid &= ~prompt[:, None] | (work.end[near] <= begin[:, None])  # a prompt start needs no overlap to explain it
    return work.closest(begin, near, valid)


# The rest are waits that may not have held anything up in this run, but would if durations changed.


def _producers(work: Work) -> tuple[Ints, Ints]:
    """PyTorch makes a collective wait for the work that was launched just before it."""
    parts = np.flatnonzero(work.is_comm & work.on_device & work.launched)
    kernels = sorted_by(np.flatnonzero(~work.is_comm & work.launched), work.launch)
    launched_before = take(kernels, np.searchsorted(work.launch[kernels], work.launch[parts]) - 1, -1)
    return launched_before, parts


def _consumers(work: Work, receives: Ints) -> tuple[Ints, Ints]:
    """A recv during which no compute started is one that the next compute waits for."""
    kernels = sorted_by(np.flatnonzero(~work.is_comm), work.start)
    following = take(kernels, np.searchsorted(work.start[kernels], work.start[receives]), -1)
    in_order = take(work.launch, following, NEVER) >= work.launch[receives]
    return receives, np.where(in_order & work.on_device[receives], following, -1)


def _step_ends(work: Work) -> tuple[Ints, Ints]:
    """A step's last compute, as a rule the optimiser's, needs the step's last collective before it."""
    step_count = int(work.step.max(initial=-1)) + 1

    def last_of_each_step(operations: Ints) -> Ints:
        return take(operations, argmax_by(work.step[operations], work.end[operations], step_count), -1)

    last_kernel = last_of_each_step(np.flatnonzero(~work.is_comm & (work.step >= 0)))
    parts = np.flatnonzero(work.is_comm & work.on_device & (work.step >= 0))
    ends_before_it = work.end[parts] <= take(work.start, last_kernel, NEVER)[work.step[parts]]
    return last_of_each_step(parts[ends_before_it]), last_kernel
