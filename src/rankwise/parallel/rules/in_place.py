"""Operators that write to a partial value, and need it whole to do so.

DTensor refuses them, since it cannot change the placement of a tensor that may have views. The rules leave values
partial that it would have reduced, so they must not. The operator runs on the whole value, and the result is written
back as parts of the same kind, which all views then see rightly.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from rankwise.parallel import internals
from rankwise.parallel.errors import ParallelError
from rankwise.parallel.internals import Decider, NormPartial, Op, OpSchema, Spec, schema_of
from rankwise.parallel.rules.algebra import Kind
from rankwise.parallel.rules.derive import kind_of


def written_specs(schema: OpSchema) -> list[Spec]:
    if not schema_of(schema.op).is_mutable:
        return []
    written = schema.kwargs_schema.get("out", schema.args_schema[0])
    return [each for each in (written if isinstance(written, list | tuple) else [written]) if isinstance(each, Spec)]


def decide_in_place(decider: Decider, schema: OpSchema) -> Any:
    decision = internals.decide_with_whole(decider, schema, lambda each: each.is_partial())
    wanted, specs = decision.redistribute_schema, written_specs(schema)
    arguments = (
        wanted.args_schema if "out" in schema.kwargs_schema else (schema.args_schema[0], *wanted.args_schema[1:])
    )
    if decision.output_spec is not None:
        decision.output_spec = specs[0] if isinstance(decision.output_spec, Spec) else tuple(specs)
    inputs = OpSchema(schema.op, arguments, schema.kwargs_schema, schema.schema_info)
    return internals.run_as(_ThroughTheWhole(schema.op, specs), decision, inputs)


class _ThroughTheWhole:
    needs_whole_operand = True

    def __init__(self, op: Op, specs: list[Spec]) -> None:
        self._op, self._specs = op, specs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        written = kwargs.get("out", args[0])
        parts = list(written) if isinstance(written, list | tuple) else [written]
        wholes = [_whole(part, spec) for part, spec in zip(parts, self._specs, strict=True)]
        operand = wholes if isinstance(written, list | tuple) else wholes[0]
        self._op(*args, **kwargs | {"out": operand}) if "out" in kwargs else self._op(operand, *args[1:], **kwargs)
        for part, whole, spec in zip(parts, wholes, self._specs, strict=True):
            part.copy_(_own_part(whole, spec))
        return written if schema_of(self._op).returns else None


def _whole(part: Tensor, spec: Spec) -> Tensor:
    placements = [Replicate() if each.is_partial() else each for each in spec.placements]
    return internals.local_as(internals.wrap(part, spec.mesh, spec.placements, spec.shape), placements).clone()


def _own_part(whole: Tensor, spec: Spec) -> Tensor:
    """Every rank has the whole of an average or an extreme. Only the first has any of a sum or a norm."""
    for coordinate, placement in zip(spec.mesh.get_coordinate() or (), spec.placements, strict=True):
        kind = kind_of(placement)
        if isinstance(placement, NormPartial) and whole.lt(0).any():
            raise ParallelError(
                "A view of a partial norm cannot be given a negative value in place. Call full_tensor() or "
                "redistribute() on the norm first."
            )
        if coordinate and kind not in (None, "avg", "max", "min"):
            whole = torch.full_like(whole, _neutral(kind))
    return whole


def _neutral(kind: Kind | None) -> float:
    if isinstance(kind, int | float) and kind < 0:  # a norm of negative order
        return math.inf
    return 1 if kind == "product" else 0
