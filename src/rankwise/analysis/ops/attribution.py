"""Ties each piece of work to its operator, and to the phase, module, annotation and source line above that.

On a device the pieces are kernels and copies, placed by their launches. On a CPU they are operators' own time.
"""

from dataclasses import dataclass

import numpy as np

from rankwise.analysis.rank.enclosing import enclosing, in_optimizer, leaves, named
from rankwise.analysis.rank.steps import Steps
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import Ints, Mask, groups, parents, sum_by, take
from rankwise.traces import stacks
from rankwise.traces.arithmetic import HEAVY
from rankwise.traces.columns import Events, Role, Trace
from rankwise.traces.vocabulary import is_autograd_node

PHASES = ("forward", "backward", "recompute", "optimizer", "other", "unattributed")
_HOST_ROLES = (Role.OPERATOR, Role.WRAPPER, Role.ANNOTATION, Role.PYTHON)
_DEEPEST_MODULE = 64


@dataclass(frozen=True)
class Attribution:
    """Columns hold rows of the trace's events, or -1."""

    row: Ints
    time: Ints
    step: Ints
    phase: Ints  # position in PHASES
    in_graph: Mask
    operator: Ints
    delegates: Mask  # its operator leaves the arithmetic to one that it calls, as aten::linear does
    forward: Ints  # for backward work, the operator whose gradient it computes
    module: Ints
    annotation: Ints
    source: Ints
    module_paths: dict[int, str]


def attribute(trace: Trace, steps: Steps, work: Work) -> Attribution:
    events = trace.events
    if work.on_device.any():
        own = work.on_device
        row, time, step = work.row[own], (work.end - work.start)[own], work.step[own]
        anchor = events.launch[row].astype(np.int64)
    else:
        row, time = _own_times(events)
        anchor, step = row, steps.locate(events.start[row])
    in_graph = np.append(named(events, stacks.is_graph_launch), False)[anchor]
    is_module = (events.role == Role.PYTHON) & named(events, stacks.module_class)
    node = enclosing(events, events.has_role(Role.WRAPPER, Role.OPERATOR) & named(events, stacks.is_backward), anchor)
    phase = _phases(trace, anchor, node, is_module)
    forward = np.where(phase == PHASES.index("backward"), _forward_operators(events, node), -1)
    origin = np.where(forward >= 0, forward, anchor)
    module = enclosing(events, is_module, origin)
    is_annotation = events.role == Role.ANNOTATION
    annotation = enclosing(events, is_annotation, anchor)
    heavy = (events.role == Role.OPERATOR) & named(events, HEAVY.__contains__)
    innermost = leaves(events, heavy)
    operator = np.where(in_graph, -1, _operators(events, innermost, anchor))
    return Attribution(
        row=row,
        time=time,
        step=step,
        phase=phase,
        in_graph=in_graph,
        operator=operator,
        delegates=np.append(heavy & ~innermost, False)[operator],
        forward=forward,
        module=module,
        annotation=np.where(annotation >= 0, annotation, enclosing(events, is_annotation, forward)),
        source=source_frames(events, origin),
        module_paths=_module_paths(events, is_module, module),
    )


def source_frames(events: Events, rows: Ints) -> Ints:
    return enclosing(events, (events.role == Role.PYTHON) & named(events, stacks.is_user_frame), rows)


def _parents(events: Events, rows: Ints) -> Ints:
    """For each of these rows, the position of the one among them that holds it, or -1."""
    parent = np.full(len(rows), -1)
    for _, own in groups(events.lane[rows]):
        parent[own] = take(own, parents(events.end[rows[own]]), -1)
    return parent


def _own_times(events: Events) -> tuple[Ints, Ints]:
    """Operators' time outside the operators that they call, and gloo's collectives."""
    generated = (events.role == Role.WRAPPER) & named(events, lambda name: name.startswith(("cpp_fused", "triton_")))
    rows = np.flatnonzero(events.has_role(Role.OPERATOR) | generated)
    length, parent = (events.end - events.start)[rows], _parents(events, rows)
    inner = sum_by(parent[parent >= 0], length[parent >= 0], len(rows)).astype(np.int64)
    comms = events.rows(Role.HOST_COMM)
    return np.append(rows, comms), np.append(np.maximum(length - inner, 0), (events.end - events.start)[comms])


def _operators(events: Events, heavy: Mask, anchor: Ints) -> Ints:
    """The innermost operator, except that a GEMM, convolution or attention owns the helpers that it calls."""
    is_node = named(events, is_autograd_node)
    choices = (
        events.role == Role.HOST_COMM,
        heavy,
        events.has_role(Role.OPERATOR, Role.WRAPPER, Role.COMM_CALL) & ~is_node,
        (events.role == Role.COMM_NOTE) | is_node,
    )
    operator = np.full(len(anchor), -1)
    for wanted in choices:
        operator[operator < 0] = enclosing(events, wanted, anchor[operator < 0])
    return operator


def _phases(trace: Trace, anchor: Ints, node: Ints, is_module: Mask) -> Ints:
    events = trace.events
    on_host = events.has_role(*_HOST_ROLES)

    def inside(wanted: Mask) -> Mask:
        return enclosing(events, wanted & on_host, anchor) >= 0

    # Autograd numbers only the operators that run with gradients on, which within a backward pass is a recomputation.
    differentiated = (events.role == Role.OPERATOR) & (events.sequence >= 0) & ~named(events, stacks.is_backward)
    rerun = (node >= 0) & (enclosing(events, differentiated | is_module, anchor) > node)
    activity = np.array([each is not None for each in trace.activities], bool)[events.name]
    conditions = {
        "unattributed": anchor < 0,
        "other": inside(activity) | (take(events.role, anchor, Role.IGNORED) == Role.HOST_COMM),
        "optimizer": in_optimizer(events, named(events, stacks.is_optimizer) & on_host, anchor),
        "recompute": rerun,
        "backward": (node >= 0) | inside(named(events, stacks.is_backward)),
    }
    return np.select(list(conditions.values()), [PHASES.index(name) for name in conditions], PHASES.index("forward"))


def _forward_operators(events: Events, node: Ints) -> Ints:
    """Of the operators with a node's sequence number, the last to start made the node. Threads count apart."""
    is_node = named(events, stacks.is_backward) & events.has_role(Role.WRAPPER, Role.OPERATOR)
    engine = named(events, is_autograd_node)
    makers = np.flatnonzero((events.sequence >= 0) & ~is_node)
    rerun = enclosing(events, engine, makers) >= 0
    nodes, position = np.unique(node, return_inverse=True)
    engines = np.flatnonzero(engine)
    nested = np.zeros(len(events.start) + 1, bool)
    nested[engines] = _parents(events, engines) >= 0  # a reentrant checkpoint differentiates what it has just rerun
    wanted = take(events.sequence, nodes, -1) * 2 + nested[enclosing(events, engine, nodes)]
    keys, key = np.unique(np.append(events.sequence[makers] * 2 + rerun, wanted), return_inverse=True)
    stride = len(events.start)
    known = np.sort(key[: len(makers)] * stride + makers)
    found = take(known, np.searchsorted(known, key[len(makers) :] * stride + nodes) - 1, -1)
    fits = (found >= 0) & (keys[found // stride] == wanted) & (wanted >= 0)
    return np.where(fits, found % stride, -1)[position]


def _module_paths(events: Events, is_module: Mask, used: Ints) -> dict[int, str]:
    """By row: the classes of the modules down to that one. Layers of one class share a path."""
    rows = np.flatnonzero(is_module)
    classes = [stacks.module_class(name) or "" for name in events.names]
    paths: list[str] = []
    for name, parent in zip(events.name[rows].tolist(), _parents(events, rows).tolist(), strict=True):
        above = paths[parent] if parent >= 0 else ""
        paths.append(above if above.count("/") > _DEEPEST_MODULE else f"{above}/{classes[name]}".lstrip("/"))
    return {row: paths[np.searchsorted(rows, row)] for row in np.unique(used[used >= 0]).tolist()}
