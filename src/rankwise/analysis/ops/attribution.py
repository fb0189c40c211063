"""Ties each piece of work to its operator, and to the phase, module, annotation and source line above that.

On a device the pieces are kernels and copies, placed by their launches. On a CPU they are operators' own time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rankwise.analysis.rank.enclosing import enclosing, in_optimizer, leaves, named
from rankwise.analysis.rank.steps import Steps
from rankwise.analysis.rank.work import Work
from rankwise.core.arrays import Ints, Mask, groups, parents, sum_by, take
from rankwise.traces import stacks
from rankwise.traces.arithmetic import HEAVY
from rankwise.traces.columns import Events, Role, Trace
from rankwise.traces.inputs import Inputs
from rankwise.traces.vocabulary import is_autograd_node

PHASES = ("forward", "backward", "recompute", "optimizer", "other", "unattributed")
_HOST_ROLES = (Role.OPERATOR, Role.WRAPPER, Role.ANNOTATION, Role.PYTHON)
_GENERATED_KERNEL_PREFIXES = ("cpp_fused", "triton_")
# Modules that are nested deeper than this share a path with the one above them.
_DEEPEST_MODULE = 64


class Origin(NamedTuple):
    """Where a piece of work comes from. Each name is empty where the trace has none."""

    operator: str
    inputs: Inputs
    delegates: bool  # its operator leaves the arithmetic to one that it calls, as aten::linear does
    phase: str
    forward: str  # for backward work, the operator whose gradient it computes
    module: str  # the classes of the modules down to its own
    annotation: str
    source: str


class Origins(NamedTuple):
    distinct: list[Origin]
    position: Ints  # by anchor
    operator: Ints  # by anchor: its operator's row, or -1


@dataclass(frozen=True)
class Attribution:
    """Each column is by piece of work."""

    row: Ints  # in the trace's events
    time: Ints
    step: Ints
    from_graph: Mask  # a graph launched it
    call: Ints  # the same for the pieces of one call to an operator
    origin: Ints  # position in `origins`
    origins: list[Origin]

    @property
    def has_operator(self) -> Mask:
        """A graph's kernel has one only if a capture gave it."""
        return np.array([bool(origin.operator) for origin in self.origins], bool)[self.origin]


def attribute(trace: Trace, steps: Steps, work: Work) -> Attribution:
    events = trace.events
    if work.on_device.any():
        on_device = work.on_device
        row, time, step = work.row[on_device], (work.end - work.start)[on_device], work.step[on_device]
        anchor = events.launch[row].astype(np.int64)
    else:
        row, time = _self_times(events)
        anchor, step = row, steps.locate(events.start[row])
    origins = find_origins(trace, anchor)
    return Attribution(
        row=row,
        time=time,
        step=step,
        from_graph=_launches_a_graph(events, anchor),
        call=np.where(origins.operator >= 0, origins.operator, row).astype(np.int64),
        origin=origins.position,
        origins=origins.distinct,
    )


def _launches_a_graph(events: Events, anchor: Ints) -> Mask:
    return np.append(named(events, stacks.is_graph_launch), False)[anchor]


def find_origins(trace: Trace, anchor: Ints) -> Origins:
    """A piece's anchor is the host event that places it: its launch or, on a CPU, the operator itself."""
    events = trace.events
    is_module = (events.role == Role.PYTHON) & named(events, stacks.module_class)
    backward_node = enclosing(events, _is_backward_node(events), anchor)
    phase = _phases(trace, anchor, backward_node, is_module)

    # Backward work belongs to the module and the source line of the operator whose gradient it computes.
    forward = np.where(phase == PHASES.index("backward"), _forward_operators(events, backward_node), -1)
    cause = np.where(forward >= 0, forward, anchor)
    module_paths, module_path = _module_paths(events, is_module, enclosing(events, is_module, cause))
    is_annotation = events.role == Role.ANNOTATION
    annotation = enclosing(events, is_annotation, anchor)
    annotation = np.where(annotation >= 0, annotation, enclosing(events, is_annotation, forward))

    heavy = (events.role == Role.OPERATOR) & named(events, HEAVY.__contains__)
    innermost_heavy = leaves(events, heavy)
    operator = np.where(_launches_a_graph(events, anchor), -1, _operators(events, innermost_heavy, anchor))

    def name_at(rows: Ints) -> Ints:
        return take(events.name, rows, -1)

    # A trace has many pieces and few distinct origins, so only those go through Python.
    names = [*events.names, ""]  # which index -1 picks
    fields: dict[str, tuple[Ints | Mask, Sequence[Any]]] = {  # each field's column, and the values that it indexes
        "operator": (name_at(operator), names),
        "inputs": (take(events.inputs, operator, 0), trace.inputs),
        "delegates": (np.append(heavy & ~innermost_heavy, False)[operator], (False, True)),
        "phase": (phase, PHASES),
        "forward": (name_at(forward), names),
        "module": (module_path, module_paths),
        "annotation": (name_at(annotation), names),
        "source": (name_at(source_frames(events, cause)), names),
    }
    keys, index = np.unique(np.stack([column for column, _ in fields.values()], 1), axis=0, return_inverse=True)
    distinct = [
        Origin(**{field: values[number] for (field, (_, values)), number in zip(fields.items(), key, strict=True)})
        for key in keys.tolist()
    ]
    return Origins(distinct, index.ravel(), operator)


def source_frames(events: Events, rows: Ints) -> Ints:
    """For each row, the innermost Python frame above it that is the user's code, or -1."""
    return enclosing(events, (events.role == Role.PYTHON) & named(events, stacks.is_user_frame), rows)


def _is_backward_node(events: Events) -> Mask:
    return events.has_role(Role.WRAPPER, Role.OPERATOR) & named(events, stacks.is_backward)


def _parents(events: Events, rows: Ints) -> Ints:
    """For each of these rows, the position of the one among them that holds it, or -1."""
    parent = np.full(len(rows), -1)
    for _, on_lane in groups(events.lane[rows]):
        parent[on_lane] = take(on_lane, parents(events.end[rows[on_lane]]), -1)
    return parent


def _self_times(events: Events) -> tuple[Ints, Ints]:
    """Operators' time outside the operators that they call, and gloo's collectives."""
    generated = (events.role == Role.WRAPPER) & named(events, lambda name: name.startswith(_GENERATED_KERNEL_PREFIXES))
    rows = np.flatnonzero(events.has_role(Role.OPERATOR) | generated)
    length, parent = (events.end - events.start)[rows], _parents(events, rows)
    in_children = sum_by(parent[parent >= 0], length[parent >= 0], len(rows)).astype(np.int64)
    self_time = np.maximum(length - in_children, 0)
    parts = events.rows(Role.HOST_COMM)
    return np.append(rows, parts), np.append(self_time, (events.end - events.start)[parts])


def _operators(events: Events, heavy: Mask, anchor: Ints) -> Ints:
    """The innermost operator, except that a GEMM, convolution or attention owns the helpers that it calls."""
    is_node = named(events, is_autograd_node)
    by_preference = (
        events.role == Role.HOST_COMM,
        heavy,
        events.has_role(Role.OPERATOR, Role.WRAPPER, Role.COMM_CALL) & ~is_node,
        (events.role == Role.COMM_NOTE) | is_node,
    )
    operator = np.full(len(anchor), -1)
    for wanted in by_preference:
        unplaced = operator < 0
        operator[unplaced] = enclosing(events, wanted, anchor[unplaced])
    return operator


def _phases(trace: Trace, anchor: Ints, backward_node: Ints, is_module: Mask) -> Ints:
    """For each anchor, its phase's position in PHASES."""
    events = trace.events
    on_host = events.has_role(*_HOST_ROLES)

    def inside(wanted: Mask) -> Mask:
        return enclosing(events, wanted & on_host, anchor) >= 0

    # Autograd numbers only the operators that run with gradients on, which within a backward pass is a recomputation.
    differentiated = (events.role == Role.OPERATOR) & (events.sequence >= 0) & ~named(events, stacks.is_backward)
    # Of two events above the same anchor, the later row is inside the earlier.
    rerun = (backward_node >= 0) & (enclosing(events, differentiated | is_module, anchor) > backward_node)
    is_activity = np.array([activity is not None for activity in trace.activities], bool)[events.name]
    conditions = {  # the first that holds wins
        "unattributed": anchor < 0,
        "other": inside(is_activity) | (take(events.role, anchor, Role.IGNORED) == Role.HOST_COMM),
        "optimizer": in_optimizer(events, named(events, stacks.is_optimizer) & on_host, anchor),
        "recompute": rerun,
        "backward": (backward_node >= 0) | inside(named(events, stacks.is_backward)),
    }
    return np.select(list(conditions.values()), [PHASES.index(name) for name in conditions], PHASES.index("forward"))


def _forward_operators(events: Events, backward_node: Ints) -> Ints:
    """For each backward node, the forward operator that made it, or -1.

    Of the operators with a node's sequence number, the last to start made the node. Threads count apart, so an operator
    that is rerun within a backward pass can have the same number as one of the forward pass.
    """
    is_engine_call = named(events, is_autograd_node)
    operators = np.flatnonzero((events.sequence >= 0) & ~_is_backward_node(events))
    is_rerun = enclosing(events, is_engine_call, operators) >= 0

    # A reentrant checkpoint differentiates what it has just rerun, in engine calls that are nested in another.
    nodes, node_position = np.unique(backward_node, return_inverse=True)
    engine_calls = np.flatnonzero(is_engine_call)
    is_nested = np.zeros(len(events.start) + 1, bool)  # with a last entry for row -1
    is_nested[engine_calls] = _parents(events, engine_calls) >= 0
    wants_rerun = is_nested[enclosing(events, is_engine_call, nodes)]

    # One integer holds a sequence number and whether it is of a rerun.
    operator_key = events.sequence[operators] * 2 + is_rerun
    node_key = take(events.sequence, nodes, -1) * 2 + wants_rerun
    maker = _last_row_before(
        nodes, node_key, candidates=operators, candidate_key=operator_key, row_count=len(events.start)
    )
    return np.where(node_key >= 0, maker, -1)[node_position]


def _last_row_before(rows: Ints, key: Ints, *, candidates: Ints, candidate_key: Ints, row_count: int) -> Ints:
    """For each row, the last candidate row before it that has the same key, or -1."""
    # The keys are numbered from 0, so that a key and a row fit in one integer, which sorts by key and then by row.
    keys, key_number = np.unique(np.append(candidate_key, key), return_inverse=True)
    packed_candidates = np.sort(key_number[: len(candidates)] * row_count + candidates)
    packed_rows = key_number[len(candidates) :] * row_count + rows
    before = take(packed_candidates, np.searchsorted(packed_candidates, packed_rows) - 1, -1)
    same_key = (before >= 0) & (keys[before // row_count] == key)
    return np.where(same_key, before % row_count, -1)


def _module_paths(events: Events, is_module: Mask, modules: Ints) -> tuple[list[str], Ints]:
    """The distinct paths of classes, and each of these rows' position among them. Layers of one class share a path."""
    rows = np.flatnonzero(is_module)
    classes = [stacks.module_class(name) or "" for name in events.names]
    paths: list[str] = []
    for name, parent in zip(events.name[rows].tolist(), _parents(events, rows).tolist(), strict=True):
        above = paths[parent] if parent >= 0 else ""
        paths.append(above if above.count("/") > _DEEPEST_MODULE else f"{above}/{classes[name]}".lstrip("/"))
    numbers = {"": 0}
    path_of_module = np.array([numbers.setdefault(path, len(numbers)) for path in paths], np.int64)
    return list(numbers), take(path_of_module, np.where(modules >= 0, np.searchsorted(rows, modules), -1), 0)
