"""Reduces one trace to what the work across ranks needs.

`summarise` runs this package's stages in order: find the steps and the queued work, explain why each operation started
when it did, read the host's timeline, find where the host was blocked, and build the dependency graph from all that.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.allocator import AllocatorCalls, find_allocator_calls
from rankwise.analysis.rank.backward import Backward, find_backward
from rankwise.analysis.rank.blocking import find_blocking
from rankwise.analysis.rank.breakdown import Split, device_split, host_split
from rankwise.analysis.rank.graph import PackedGraph, pack_graph
from rankwise.analysis.rank.graph_builder import GraphBuilder
from rankwise.analysis.rank.host import HostTimeline, read_host
from rankwise.analysis.rank.idioms import Idioms, find_idioms
from rankwise.analysis.rank.kernel_shapes import KernelShapes, find_kernel_shapes
from rankwise.analysis.rank.labels import Cost, Label, Labels
from rankwise.analysis.rank.passes import Passes, count_passes
from rankwise.analysis.rank.serving import ServingTimes, find_serving_times
from rankwise.analysis.rank.step_times import StepTimes, time_steps
from rankwise.analysis.rank.steps import Steps, find_steps
from rankwise.analysis.rank.streams import explain_starts
from rankwise.analysis.rank.work import Work, find_work
from rankwise.core.arrays import Ints, Mask, median, min_by, sum_by, take
from rankwise.traces.captures import Capture, find_captures
from rankwise.traces.columns import CommSpec, Damage, Events, Role, Trace
from rankwise.traces.header import Header
from rankwise.traces.memory import PeakMemory
from rankwise.traces.stacks import function_and_place, is_graph_launch
from rankwise.traces.vocabulary import TRIVIAL_OPERATORS

# Where less than this share of the kernels start inside a step, the device is not keeping to the host's steps.
_LEAST_SHARE_IN_STEPS = 0.9
# An operator's usual time is taken only from this many calls or more.
_LEAST_TRIVIAL_CALLS = 20
# A process may touch another device in passing. It drives those that run this share of its kernels.
_LEAST_SHARE_OF_KERNELS = 0.01


class UnusableTraceError(Exception):
    """The file is a trace, but nothing in it can be analysed."""


class RankParts(NamedTuple):
    """A rank's parts in collectives."""

    spec: Ints
    seq: Ints
    channel: Ints
    step: Ints
    called: Ints  # the order in which the program issued them
    start: Ints
    end: Ints
    watched_from: Ints
    node: Ints  # ends when the part does; the node before it ends when the rank arrives


@dataclass(frozen=True)
class RankSummary:
    header: Header
    damage: Damage
    origin_ns: int
    length_ns: int
    process: int | str | None
    steps: Steps
    step_times: StepTimes
    work_begins: Ints  # by step: when its first kernel was launched or, on a CPU, its first operator began
    passes: Passes
    backward: Backward
    allocator: AllocatorCalls | None
    cut_steps: tuple[int, ...]  # numbers of the steps that a file's early end left unfinished
    lost_work: Ints  # by step: launches and calls whose kernel or collective is not in the trace
    device_ops: Ints  # by step
    in_graphs: Ints  # by step: those of them that graphs launched
    captures_graphs: bool
    has_device: bool
    devices_driven: int
    lost_device: bool  # it used a device, and no event of that is in the trace
    has_launches: bool
    has_stacks: bool
    has_shapes: bool
    device_ignores_steps: bool  # with no launches to go by, its device work cannot be given to its steps
    clipped: int
    trivial_operator_ns: float | None
    peak_memory: PeakMemory | None
    split: Split
    labels: list[Label]
    time_by_label: Ints
    calls_by_label: Ints
    graph: PackedGraph
    kernel_shapes: KernelShapes
    idioms: Idioms
    specs: list[CommSpec]
    parts: RankParts
    serving: ServingTimes | None


def summarise(trace: Trace) -> RankSummary:
    events, parts = trace.events, trace.parts
    if not len(events.start):
        stopped = trace.damage.stopped
        raise UnusableTraceError(f"{stopped}, before any event" if stopped else "it has no events")
    all_steps = find_steps(trace)
    whole = _whole_steps(trace, all_steps)
    if not whole.any():
        raise UnusableTraceError(f"{trace.damage.stopped}, before all of its first step is written")
    steps = all_steps.select(whole)

    work = find_work(trace, steps)
    has_device = bool(work.on_device.any())
    labels = Labels()
    part_operations = work.index_of(parts.row)
    starts = explain_starts(work, receives=part_operations[parts.is_recv])
    host = read_host(trace, steps, labels, has_device)
    blocking = find_blocking(trace, host, work, steps)
    builder = GraphBuilder(events, steps=steps, work=work, starts=starts, labels=labels)
    graph, stretches = builder.build(host, blocking)

    process = _driving_process(events, host)
    step_times = time_steps(steps, work, graph.nodes)
    work_begins = _work_begins(work, host, labels, steps)
    del host  # it is large, and nothing below needs it
    kernel_shapes = find_kernel_shapes(trace, work, starts=starts, node=builder.node, labels=labels)
    captures = find_captures(events)
    rank_parts = RankParts(
        spec=parts.spec,
        seq=parts.seq,
        channel=parts.channel,
        step=work.step[part_operations],
        called=work.issued[part_operations],
        start=starts.begin[part_operations],
        end=starts.finish[part_operations],
        watched_from=blocking.watched_from[part_operations],
        node=builder.node[part_operations],
    )
    return RankSummary(
        header=trace.header,
        damage=trace.damage,
        origin_ns=trace.origin_ns,
        length_ns=int(events.end.max()),
        process=process,
        steps=steps,
        step_times=step_times,
        work_begins=work_begins,
        allocator=find_allocator_calls(trace, steps),
        passes=count_passes(trace, steps),
        backward=find_backward(trace, work, steps),
        cut_steps=tuple(all_steps.number[~whole].tolist()),
        lost_work=_lost_work(trace, steps, captures),
        captures_graphs=bool(captures),
        device_ops=steps.count(work.step[work.on_device]),
        in_graphs=steps.count(work.step[_launched_by_graphs(events, work)]),
        has_device=has_device,
        devices_driven=_devices_driven(events),
        lost_device=not has_device and bool(len(events.rows(Role.LAUNCH, Role.COMM_NOTE))),
        has_launches=_has_launches(work),
        has_stacks=_has_stacks(events),
        has_shapes=any(inputs.shapes for inputs in trace.inputs),
        device_ignores_steps=steps.marked and not _has_launches(work) and _device_ignores_steps(work, steps),
        clipped=work.clipped,
        trivial_operator_ns=_trivial_operator_ns(events),
        peak_memory=trace.peak_memory,
        split=device_split(work, step_times) if has_device else host_split(stretches, work, step_times, labels),
        labels=list(labels),
        time_by_label=sum_by(graph.pieces.label, graph.pieces.time, len(labels)).astype(np.int64),
        calls_by_label=sum_by(graph.pieces.label, graph.pieces.calls, len(labels)).astype(np.int64),
        graph=pack_graph(graph),
        kernel_shapes=kernel_shapes,
        idioms=find_idioms(trace, work, waits=blocking.waits, graph=graph, node=builder.node),
        specs=parts.specs,
        parts=rank_parts,
        serving=find_serving_times(trace, work, steps=steps, step_times=step_times, graph=graph, node=builder.node),
    )


def _driving_process(events: Events, host: HostTimeline) -> int | str | None:
    if not host.on_lane.any():
        return None
    first_row = host.on_lane.argmax()
    process, _thread = events.lanes[events.lane[first_row]]
    return process


def _devices_driven(events: Events) -> int:
    by_device: Counter[object] = Counter()
    for lane, kernels in enumerate(np.bincount(events.lane[events.role == Role.COMPUTE]).tolist()):
        device, _stream = events.lanes[lane]
        by_device[device] += kernels
    least = _LEAST_SHARE_OF_KERNELS * by_device.total()
    return sum(kernels > least for kernels in by_device.values())


def _has_launches(work: Work) -> bool:
    return bool((work.launched & work.on_device).any())


def _device_ignores_steps(work: Work, steps: Steps) -> bool:
    """Whether the device runs on through the steps' ends, with different work in each."""
    compute = work.role == Role.COMPUTE
    counts = steps.count(work.step[compute])
    straddling = work.on_device & (work.step >= 0) & (work.end > steps.end[work.step])
    half_are_irregular = 2 * (counts != median(counts)).sum() >= len(steps)
    most_are_straddled = 2 * straddling.sum() > len(steps)
    much_is_outside = counts.sum() < _LEAST_SHARE_IN_STEPS * compute.sum()
    return bool(half_are_irregular and (most_are_straddled or much_is_outside))


def _whole_steps(trace: Trace, steps: Steps) -> Mask:
    reached = trace.damage.whole_until_ns
    if reached is None or not steps.marked:
        return np.ones(len(steps), bool)
    return steps.end <= reached


def _lost_work(trace: Trace, steps: Steps, captures: list[Capture]) -> Ints:
    events = trace.events
    launches_with_work = events.launch[events.launch >= 0]
    lost = np.zeros(len(events.start), bool)
    if len(launches_with_work):  # otherwise the trace ties no work to launches at all
        lost = (events.role == Role.LAUNCH) & (events.correlation >= 0)
        lost[launches_with_work] = False
    for capture in captures:
        lost[capture.launches] = False
    lost[trace.parts.lost_calls] = True
    return steps.count(steps.locate(events.start[lost]))


def _launched_by_graphs(events: Events, work: Work) -> Mask:
    is_graph = np.array([*map(is_graph_launch, events.names), False])
    return is_graph[take(events.name, events.launch[work.row], -1)]


def _has_stacks(events: Events) -> bool:
    frames = np.unique(events.name[events.role == Role.PYTHON])
    return any(function_and_place(events.names[name]) for name in frames.tolist())


def _work_begins(work: Work, host: HostTimeline, labels: Labels, steps: Steps) -> Ints:
    if work.on_device.any():
        began, step = np.where(work.launched, work.launch_end, work.start), work.step
    else:
        is_compute = np.array([label.cost is Cost.COMPUTE for label in labels], bool)[host.label]
        began = host.bounds[:-1][is_compute]
        step = steps.locate(began)
    return np.minimum(min_by(step[step >= 0], began[step >= 0], len(steps)), steps.end)


def _trivial_operator_ns(events: Events) -> float | None:
    """The usual time of the slowest kind of operator that does no work: a measure of the profiler's own cost."""
    usual_times = []
    for index, name in enumerate(events.names):
        if name in TRIVIAL_OPERATORS:
            calls = events.name == index
            lengths = events.end[calls] - events.start[calls]
            if len(lengths) >= _LEAST_TRIVIAL_CALLS:
                usual_times.append(median(lengths))
    return max(usual_times, default=None)
