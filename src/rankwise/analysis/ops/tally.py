"""Adds up one rank's attributed work, over one trace or several."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rankwise.analysis.job.step_kinds import SERVING_KINDS
from rankwise.analysis.ops.attribution import PHASES, Attribution
from rankwise.core.arrays import Ints, firsts, sum_by, take
from rankwise.core.dtypes import dtype_of
from rankwise.traces.arithmetic import Arithmetic, arithmetic_of
from rankwise.traces.columns import Role, Trace
from rankwise.traces.families import ARITHMETIC, Family, family_of
from rankwise.traces.inputs import Inputs

FACETS = ("family", "phase", "kernel", "module", "annotation", "source", "forward")


class TallyKey(NamedTuple):
    name: str
    shapes: tuple[tuple[Any, ...], ...]
    dtype: str | None
    origin: str
    step_kind: str | None


@dataclass
class Row:
    calls: int = 0
    time_ns: float = 0
    counted_ns: float = 0  # the time of the calls that `flops` and `size_bytes` cover
    flops: float = 0
    size_bytes: float = 0
    arithmetic: Arithmetic | None = None
    step_flops: Counter[str] = field(default_factory=Counter)  # by phase, inside the steps
    facets: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))


@dataclass
class Tally:
    rows: dict[TallyKey, Row] = field(default_factory=lambda: defaultdict(Row))
    compute_ns: Counter[str] = field(default_factory=Counter)  # by family
    has_shapes: bool = False

    def add(self, trace: Trace, step_kinds: list[str | None], found: Attribution, only: str | None) -> None:
        """`only` keeps one phase, or one kind of inference step."""
        events, names = trace.events, trace.events.names
        self.has_shapes |= any(inputs.shapes for inputs in trace.inputs)
        kinds: dict[str | None, int] = {None: 0}
        kind = take(np.array([kinds.setdefault(each, len(kinds)) for each in step_kinds], np.int64), found.step, 0)
        paths = {path: index for index, path in enumerate(dict.fromkeys(found.module_paths.values()))}
        path = np.full(len(events.start), -1)
        path[list(found.module_paths)] = [paths[each] for each in found.module_paths.values()]
        call = np.where(found.operator >= 0, found.operator, found.row)
        first = firsts(call)

        def name_at(rows: Ints) -> Ints:
            return take(events.name, rows, -1)

        identity = (
            name_at(found.operator),
            take(events.inputs, found.operator, 0),
            found.delegates,
            found.in_graph,
            kind,
        )
        place = (take(path, found.module, -1), name_at(found.annotation), name_at(found.source), name_at(found.forward))
        columns = (*identity, found.phase, found.step >= 0, events.role[found.row], name_at(found.row), *place)
        table, entry = np.unique(np.stack(columns, 1), axis=0, return_inverse=True)
        totals = (sum_by(entry.ravel(), column, len(table)).tolist() for column in (found.time, first))
        kind_names, path_names, texts = list(kinds), [*paths, ""], [*names, ""]
        models: dict[tuple[int, int], Arithmetic | None] = {}
        for line, time, calls in zip(table.tolist(), *totals, strict=True):
            operator, inputs, delegates, in_graph, step_kind, phase, in_step, role, kernel, module, *above = line
            if only not in (None, PHASES[phase], kind_names[step_kind]):
                continue
            if (operator, inputs) not in models:
                models[operator, inputs] = arithmetic_of(texts[operator], trace.inputs[inputs])
            model = None if delegates else models[operator, inputs]
            origin = "graph" if in_graph else "operator" if operator >= 0 else "unattributed"
            dtype = model.dtype if model else _first_dtype(trace.inputs[inputs])
            name = names[operator if operator >= 0 else kernel]
            row = self.rows[TallyKey(name, trace.inputs[inputs].shapes, dtype, origin, kind_names[step_kind])]
            family = _family(Role(role), names[kernel], texts[operator], model)
            row.calls += int(calls)
            row.time_ns += time
            if model:
                row.arithmetic = model
                row.counted_ns += time
                row.flops += model.flops * calls
                row.size_bytes += model.size_bytes * calls
                row.step_flops[PHASES[phase]] += int(model.flops * calls * in_step)
            serves = PHASES[phase] == "forward" and kind_names[step_kind] in SERVING_KINDS
            shown_phase = kind_names[step_kind] if serves else PHASES[phase]
            on_device = names[kernel] if role >= Role.COMPUTE else ""
            values = (family, shown_phase, on_device, path_names[module], *(texts[each] for each in above))
            for facet, value in zip(FACETS, values, strict=True):
                if value:
                    row.facets[facet][str(value)] += int(time)
            if role not in (Role.MEMORY, Role.COMM, Role.HOST_COMM):
                self.compute_ns[family] += int(time)


def _first_dtype(inputs: Inputs) -> str | None:
    return next(filter(None, map(dtype_of, inputs.types)), None)


def _family(role: Role, kernel: str, operator: str, model: Arithmetic | None) -> Family:
    """A kernel's name decides where it tells of a helper. Otherwise its operator knows better."""
    if role in (Role.COMM, Role.HOST_COMM):
        return Family.COMMUNICATION
    if role is Role.MEMORY:
        return Family.COPY
    own, above = family_of(kernel), model.family if model else family_of(operator)
    if role is not Role.COMPUTE:  # on a CPU, aten::transpose and aten::permute only make views
        return Family.OTHER if above is Family.LAYOUT else above
    if own in (Family.LAYOUT, Family.COPY, Family.ELEMENTWISE):
        return own
    return above if own is Family.OTHER or (own is Family.GEMM and above in ARITHMETIC) else own
