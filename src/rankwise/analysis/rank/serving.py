"""Where the device's time goes in each of a server's steps, on one rank.

Every moment of a step goes to one component, so they add up to the step. Kernels that run at once share the moment
evenly. A collective has it only if no other kernel runs. An idle moment is the host's until it has launched the next
kernel: the scheduler's outside the step's annotation, and the model's launching inside it.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rankwise.analysis.rank.graph import Graph
from rankwise.analysis.rank.runs import next_marked, previous_marked, sorted_by
from rankwise.analysis.rank.step_times import StepTimes
from rankwise.analysis.rank.steps import Steps
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import Floats, Ints, Mask, covering, distinct, max_by, sum_by, take, time_within, union
from rankwise.core.collectives import Kind
from rankwise.traces.columns import Role, Trace
from rankwise.traces.families import Family, family_of, is_expert_kernel, is_sampling_kernel


class Component(IntEnum):
    SCHEDULER = 0
    LAUNCHING = 1
    SAMPLING = 2
    ATTENTION = 3
    GEMM = 4
    EXPERTS = 5
    ALL_REDUCE = 6
    OTHER_COMMUNICATION = 7
    OTHER_KERNELS = 8
    KERNEL_GAPS = 9  # the next kernel is launched, and has not begun
    WAITING = 10  # in a collective, for other ranks. One rank's trace cannot tell it from the transfer


COMMUNICATION = (Component.ALL_REDUCE, Component.OTHER_COMMUNICATION)
_ARITHMETIC = (Component.ATTENTION, Component.GEMM, Component.EXPERTS)


class NodeTimes(NamedTuple):
    """The graph's nodes by component, so that the replay can make one component faster."""

    node: Ints
    component: Ints
    time: Floats


class ServingTimes(NamedTuple):
    by_step: Floats  # by step and component
    by_node: NodeTimes


def find_serving_times(
    trace: Trace, work: Work, *, steps: Steps, step_times: StepTimes, graph: Graph, node: Ints
) -> ServingTimes | None:
    """None unless a server's annotations mark the steps, and kernels are tied to them. `node` is by operation."""
    if not any(steps.kinds) or not (work.launched & work.on_device).any():
        return None
    device = sorted_by(np.flatnonzero(work.on_device), work.start)
    marks = trace.events.rows(Role.STEP)
    annotated = union(trace.events.start[marks], trace.events.end[marks])
    component = _components(trace, work, device, annotated, len(steps))
    by_step = _busy_times(work.start[device], work.end[device], component, step_times)
    for idle, time in _idle_times(work, device, annotated, step_times).items():
        by_step[:, idle] += time

    # A host node begins with its wait, if it has one, so its work is the end of it.
    host = np.arange(len(graph.nodes.end) - graph.host_nodes, len(graph.nodes.end))
    host_ns = sum_by(graph.pieces.node, graph.pieces.time, len(graph.nodes.end))[host].astype(np.int64)
    launching_ns = time_within(*annotated, graph.nodes.end[host] - host_ns, graph.nodes.end[host])
    key = np.concatenate([node[device], host, host]) * len(Component) + np.concatenate(
        [component, np.full(len(host), Component.LAUNCHING), np.full(len(host), Component.SCHEDULER)]
    )
    keys, position = np.unique(key, return_inverse=True)
    time = np.concatenate([(work.end - work.start)[device], launching_ns, host_ns - launching_ns])
    by_node = NodeTimes(keys // len(Component), keys % len(Component), sum_by(position, time, len(keys)))
    return ServingTimes(by_step, by_node)


def _component_by_name(kernel: str) -> Component:
    if is_expert_kernel(kernel):
        return Component.EXPERTS
    if is_sampling_kernel(kernel):
        return Component.SAMPLING
    by_family = {Family.ATTENTION: Component.ATTENTION, Family.GEMM: Component.GEMM}
    return by_family.get(family_of(kernel), Component.OTHER_KERNELS)


def _components(trace: Trace, work: Work, device: Ints, annotated: tuple[Ints, Ints], step_count: int) -> Ints:
    """For each of the device's operations, which are in order of their starts."""
    events, parts = trace.events, trace.parts
    row, step, is_comm = work.row[device], work.step[device], work.is_comm[device]
    names, name = np.unique(events.name[row], return_inverse=True)
    kernels = [events.names[index] for index in names.tolist()]
    component = np.array([_component_by_name(kernel) for kernel in kernels], np.int64)[name]
    reduces = np.array([spec.kind is Kind.ALL_REDUCE for spec in parts.specs], bool)[parts.spec]
    component[is_comm] = np.where(np.isin(row[is_comm], parts.row[reduces]), *COMMUNICATION)

    # A kernel whose name tells nothing goes by its place. Outside the annotation and before the model, it prepares
    # the batch.
    is_norm = np.array([family_of(kernel) is Family.NORM for kernel in kernels], bool)[name]
    outside = work.launched[device] & (covering(*annotated, work.launch[device]) < 0)
    by_place = np.select(
        [_is_among_experts(component, is_norm), _follows_the_logits(component, step, step_count), outside],
        [Component.EXPERTS, Component.SAMPLING, Component.SCHEDULER],
        Component.OTHER_KERNELS,
    )
    return np.where(component == Component.OTHER_KERNELS, by_place, component)


def _is_among_experts(component: Ints, is_norm: Mask) -> Mask:
    """By operation: whether the nearest one on each side whose name tells anything is the experts'."""
    is_telling = (component != Component.OTHER_KERNELS) | is_norm
    is_expert = np.append(component == Component.EXPERTS, False)  # the last is for a side that has none
    return is_expert[previous_marked(is_telling)] & is_expert[next_marked(is_telling)]


def _follows_the_logits(component: Ints, step: Ints, step_count: int) -> Mask:
    """By operation: whether it comes after its step's last product, which gives the logits."""
    position = np.arange(len(component))
    multiplies = np.isin(component, _ARITHMETIC) & (step >= 0)
    last_by_step = max_by(step[multiplies], position[multiplies], step_count, missing=-1)
    last_product = take(last_by_step, step, -1)
    return (last_product >= 0) & (position > last_product)


def _busy_times(start: Ints, end: Ints, component: Ints, step_times: StepTimes) -> Floats:
    """By step and component. Time is cut wherever an operation or a step begins or ends."""
    bounds = distinct(np.concatenate([start, end, *step_times]))

    def running(chosen: Mask) -> Ints:
        """For each stretch between two bounds, how many of the chosen operations run in it."""
        begun = np.searchsorted(np.sort(start[chosen]), bounds[:-1], "right")
        return begun - np.searchsorted(np.sort(end[chosen]), bounds[:-1], "right")

    is_comm = np.isin(component, COMMUNICATION)
    computing, communicating = running(~is_comm), running(is_comm)
    each_kernel_ns = np.diff(bounds) / np.maximum(computing, 1)
    each_collective_ns = np.where(computing, 0, np.diff(bounds) / np.maximum(communicating, 1))
    first, last = np.searchsorted(bounds, step_times.begin), np.searchsorted(bounds, step_times.end)
    times = np.zeros((len(first), len(Component)))
    for used in np.unique(component).tolist():
        each_ns = each_collective_ns if used in COMMUNICATION else each_kernel_ns
        so_far = np.append(0, np.cumsum(running(component == used) * each_ns))
        times[:, used] = so_far[last] - so_far[first]
    return times


def _idle_times(work: Work, device: Ints, annotated: tuple[Ints, Ints], step_times: StepTimes) -> dict[Component, Ints]:
    """By step."""
    busy_start, busy_end = union(work.start[device], work.end[device])
    gap_begin = np.append(min(step_times.begin[0], busy_start[0]), busy_end)
    gap_end = np.append(busy_start, max(step_times.end[-1], busy_end[-1]))
    following = device[np.searchsorted(work.start[device], busy_start)]
    launched = np.clip(np.append(work.launch_end[following], gap_end[-1]), gap_begin, gap_end)

    host_ns = time_within(gap_begin, launched, *step_times)
    launching_ns = np.zeros(len(host_ns), np.int64)
    # An annotation is cut at the steps' bounds, since the host may be a step ahead of the device.
    cuts = distinct(np.concatenate([*annotated, *step_times]))
    inside = covering(*annotated, cuts[:-1]) >= 0
    low, high = cuts[:-1][inside], cuts[1:][inside]
    step = covering(*step_times, low)
    np.add.at(launching_ns, step[step >= 0], time_within(gap_begin, launched, low, high)[step >= 0])
    return {
        Component.SCHEDULER: host_ns - launching_ns,
        Component.LAUNCHING: launching_ns,
        Component.KERNEL_GAPS: time_within(launched, gap_end, *step_times),
    }
