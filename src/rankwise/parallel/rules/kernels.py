"""Rules for `rankwise.kernels`: rows may be sharded, as under sequence parallelism. PyTorch has none to give back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate

import rankwise.kernels  # noqa: F401
from rankwise.parallel.internals import AnyShard, Op, register_for_good
from rankwise.parallel.rules.algebra import OpCall

_ops, _SUM, _WHOLE = torch.ops.rankwise, Partial("sum"), Replicate()


def _rule(call: OpCall, outputs: list[Any], **inputs: Any) -> list[Any]:
    return outputs + [inputs.get(call.names[at], _WHOLE) for at in call.tensors]


def _rows(call: OpCall, name: str) -> list[Any]:
    return [AnyShard(dim) for dim in range(len(call.get(name).shape) - 1)]


def _norm(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[list[Any]]:
    call = OpCall(op, args, kwargs)
    if "grad" in call.names:
        return [_rule(call, [own, _SUM], grad=own, x=own, statistics=own) for own in _rows(call, "x")]
    return [_rule(call, [own, own], x=own) for own in _rows(call, "x")]


def _loss(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[list[Any]]:
    """A mean needs every rank's count of rows, so the functions take a sum of DTensors and divide it themselves."""
    call, rules = OpCall(op, args, kwargs), []
    first = "logits" if "logits" in call.names else "x"
    for own in _rows(call, first) if call.get("reduction") != "mean" else ():
        by_row = call.get("reduction") == "none"
        outputs = (
            [own]
            if first == "logits"
            else [
                placement if wanted else _WHOLE
                for placement, wanted in zip((own, _SUM, _SUM), call.get("wanted") or [False] * 3, strict=True)
            ]
        )
        outputs = outputs if "grad" in call.names else [own if by_row else _SUM, *outputs]
        rules.append(_rule(call, outputs, **{first: own}, target=own, statistics=own, grad=own if by_row else _WHOLE))
    return rules


def _grouped(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[list[Any]]:
    """Column-wise and row-wise tensor parallelism."""
    call = OpCall(op, args, kwargs)
    last, inner, columns = AnyShard(len(call.get("x").shape) - 1), AnyShard(1), AnyShard(2)
    if "grad" not in call.names:
        return [_rule(call, [last], weights=columns), _rule(call, [_SUM], x=last, weights=inner)]

    def outputs(*placements: Any) -> list[Any]:
        return [each if wanted else _WHOLE for each, wanted in zip(placements, call.get("wanted"), strict=True)]

    return [
        _rule(call, outputs(_SUM, columns), grad=last, weights=columns),
        _rule(call, outputs(last, inner), x=last, weights=inner),
    ]


for _rules, _names in (
    (_norm, "rms_norm layer_norm norm_backward"),
    (_loss, "cross_entropy cross_entropy_backward linear_cross_entropy linear_cross_entropy_backward"),
    (_grouped, "grouped_gemm grouped_gemm_backward"),
):
    for _name in _names.split():
        register_for_good(getattr(_ops, _name).default, _rules)
