"""Adds up one rank's attributed work, over one trace or several.

A trace has many pieces of work and few distinct ones. So the pieces that agree in everything but their time are first
added up as arrays, and only the distinct ones go through Python, each into the row of its operator and shapes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rankwise.analysis.job.step_kinds import SERVING_KINDS
from rankwise.analysis.ops.attribution import Attribution
from rankwise.core.arrays import Ints, Mask, firsts, sum_by, take
from rankwise.core.dtypes import dtype_of
from rankwise.traces.arithmetic import Arithmetic, arithmetic_of
from rankwise.traces.columns import DEVICE_ROLES, Events, Role, Trace
from rankwise.traces.families import ARITHMETIC, Family, family_of
from rankwise.traces.inputs import Inputs

_NOT_COMPUTE_ROLES = (Role.MEMORY, Role.COMM, Role.HOST_COMM)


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
    # Its time split in several ways, such as `facets["kernel"][name]`.
    facets: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @property
    def is_product(self) -> bool:
        """Whether it is a GEMM, convolution or attention with known arithmetic."""
        return self.arithmetic is not None and self.arithmetic.family in ARITHMETIC

    @property
    def tflops(self) -> float:
        return self.flops / max(self.counted_ns, 1) / 1000

    @property
    def gb_per_s(self) -> float:
        return self.size_bytes / max(self.counted_ns, 1)


class _PieceKey(NamedTuple):
    """All that tells pieces of work apart."""

    origin: int  # position in the attribution's origins
    from_graph: int
    step_kind: int
    in_step: int
    role: int
    kernel: int  # position in the trace's names


@dataclass
class Tally:
    rows: dict[TallyKey, Row] = field(default_factory=lambda: defaultdict(Row))
    compute_ns: Counter[str] = field(default_factory=Counter)  # by family
    has_shapes: bool = False
    captured_ns: float = 0  # in graphs' kernels that have an operator

    def add(self, trace: Trace, step_kinds: list[str | None], attribution: Attribution, *, only: str | None) -> None:
        """`only` keeps one phase, or one kind of inference step."""
        self.has_shapes |= any(inputs.shapes for inputs in trace.inputs)
        self.has_shapes |= any(origin.inputs.shapes for origin in attribution.origins)
        kinds = list(dict.fromkeys([None, *step_kinds]))
        kind_of_step = np.array([kinds.index(kind) for kind in step_kinds], np.int64)
        model_of = cache(arithmetic_of)

        for piece, time_ns, calls in _distinct_pieces(trace.events, attribution, kind_of_step):
            origin, step_kind, role = attribution.origins[piece.origin], kinds[piece.step_kind], Role(piece.role)
            operator, phase, kernel = origin.operator, origin.phase, trace.events.names[piece.kernel]
            if only not in (None, phase, step_kind):
                continue
            model = None if origin.delegates else model_of(operator, origin.inputs)
            key = TallyKey(
                name=operator or kernel,
                shapes=origin.inputs.shapes,
                dtype=model.dtype if model else _first_dtype(origin.inputs),
                origin=_kind_of_origin(operator, from_graph=bool(piece.from_graph)),
                step_kind=step_kind,
            )
            row = self.rows[key]
            row.calls += int(calls)
            row.time_ns += time_ns
            if piece.from_graph and operator:
                self.captured_ns += time_ns
            if model:
                row.arithmetic = model
                row.counted_ns += time_ns
                row.flops += model.flops * calls
                row.size_bytes += model.size_bytes * calls
                if piece.in_step:
                    row.step_flops[phase] += int(model.flops * calls)

            family = _family(role, kernel, operator, model)
            facets = {
                "family": family,
                "phase": step_kind if phase == "forward" and step_kind in SERVING_KINDS else phase,
                "kernel": kernel if role in DEVICE_ROLES else "",
                "module": origin.module,
                "annotation": origin.annotation,
                "source": origin.source,
                "forward": origin.forward,
            }
            for facet, value in facets.items():
                if value:
                    row.facets[facet][str(value)] += int(time_ns)
            if role not in _NOT_COMPUTE_ROLES:
                self.compute_ns[family] += int(time_ns)

    def time_ns_of(self, origin: str) -> float:
        return sum(row.time_ns for key, row in self.rows.items() if key.origin == origin)


def _distinct_pieces(
    events: Events, attribution: Attribution, kind_of_step: Ints
) -> Iterator[tuple[_PieceKey, float, float]]:
    """Each distinct piece of work, with its total time and its number of calls."""
    columns: dict[str, Ints | Mask] = {
        "origin": attribution.origin,
        "from_graph": attribution.from_graph,
        "step_kind": take(kind_of_step, attribution.step, 0),
        "in_step": attribution.step >= 0,
        "role": events.role[attribution.row],
        "kernel": events.name[attribution.row],
    }
    keys, key_position = np.unique(
        np.stack([columns[name] for name in _PieceKey._fields], 1), axis=0, return_inverse=True
    )
    # An operator is one call, however many kernels it launches.
    opens_call = firsts(attribution.call)
    time_ns = sum_by(key_position.ravel(), attribution.time, len(keys))
    calls = sum_by(key_position.ravel(), opens_call, len(keys))
    return zip(map(_PieceKey._make, keys.tolist()), time_ns.tolist(), calls.tolist(), strict=True)


def _kind_of_origin(operator: str, *, from_graph: bool) -> str:
    if operator:
        return "operator"
    return "graph" if from_graph else "unattributed"


def _first_dtype(inputs: Inputs) -> str | None:
    return next(filter(None, map(dtype_of, inputs.types)), None)


def _family(role: Role, kernel: str, operator: str, model: Arithmetic | None) -> Family:
    """A kernel's name decides where it tells of a helper. Otherwise its operator knows better."""
    if role in (Role.COMM, Role.HOST_COMM):
        return Family.COMMUNICATION
    if role is Role.MEMORY:
        return Family.COPY
    kernel_family = family_of(kernel)
    operator_family = model.family if model else family_of(operator)
    if role is not Role.COMPUTE:  # on a CPU, aten::transpose and aten::permute only make views
        return Family.OTHER if operator_family is Family.LAYOUT else operator_family
    if kernel_family is Family.OTHER or (kernel_family is Family.GEMM and operator_family in ARITHMETIC):
        return operator_family
    return kernel_family
