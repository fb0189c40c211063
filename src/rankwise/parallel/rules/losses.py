"""Mean losses over sharded inputs.

PyTorch averages the ranks' own means. That is wrong where the shards differ in size, or in how many targets they
ignore, and its gradients are divided by a shard's size and not the whole's. Here each rank takes its sum, and divides
that by the whole count.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Replicate

from rankwise.parallel import internals
from rankwise.parallel.internals import Op, OpSchema, Spec, schema_of

_NONE, _MEAN, _SUM = range(3)  # ATen's reductions
_ELEMENTWISE = "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy"


def _ops(names: list[str]) -> list[Op]:
    return [getattr(torch.ops.aten, name).default for name in names]


_FORWARD = _ops([*_ELEMENTWISE.split(), "binary_cross_entropy_with_logits"])
_BACKWARD = _ops([f"{name}_backward" for name in _ELEMENTWISE.split()])
_BY_CLASS = _ops(["nll_loss_forward", "nll_loss2d_forward"])
LOSSES = {*_FORWARD, *_BACKWARD, *_BY_CLASS}


def is_sharded_mean(schema: OpSchema) -> bool:
    if (
        schema.op not in LOSSES
        or _all_arguments(schema.op, schema.args_schema)[_place_of_reduction(schema.op)] != _MEAN
    ):
        return False
    return any(not each.is_replicate() for spec in internals.specs_in(schema) for each in spec.placements)


def decide_mean(schema: OpSchema) -> Any:
    op = schema.op
    arguments = _with_reduction(op, schema.args_schema, _SUM)
    summed = OpSchema(op, arguments, schema.kwargs_schema, schema.schema_info)
    decision = internals.decide_with_whole(internals.decide_as_pytorch, summed, lambda each: each.is_partial())
    if op in _BY_CLASS:
        return _by_class(op, decision)
    operands = arguments[1:3] if op in _BACKWARD else arguments[:2]
    shapes = [each.shape for each in operands if isinstance(each, Spec)]
    count = max(math.prod(torch.broadcast_shapes(*shapes)), 1)

    def forward(*local: Any) -> Tensor:
        losses = op(*_with_reduction(op, local, _NONE))
        # The sum of half-precision losses can overflow where their mean does not.
        return (losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)) / count).to(losses.dtype)

    def backward(grad: Tensor, *local: Any) -> Tensor:
        return op(*_with_reduction(op, (grad / count, *local), _SUM))

    return internals.run_as(forward if op in _FORWARD else backward, decision, decision.redistribute_schema)


def _by_class(op: Op, decision: Any) -> Any:
    """The count is the total weight of the targets that are not ignored, which takes a collective."""
    loss, total = decision.output_spec
    mesh, whole = loss.mesh, (Replicate(),) * loss.mesh.ndim
    parts = [Partial() if each.is_partial() else Replicate() for each in loss.placements]

    def forward(scores: Tensor, target: Tensor, weight: Tensor | None, _reduction: int, ignored: int) -> Any:
        wide = torch.promote_types(scores.dtype, torch.float32)
        own_sum = op(scores, target, weight, _NONE, ignored)[0].sum(dtype=wide)
        counted = target != ignored
        own_weight = (counted if weight is None else weight[target * counted] * counted).sum(dtype=wide)
        total_weight = internals.local_as(internals.wrap(own_weight, mesh, parts, ()), whole)
        return (own_sum / total_weight).to(scores.dtype), total_weight.to(scores.dtype, copy=True)

    decision.output_spec = (loss, Spec(mesh, whole, total.tensor_meta))
    return internals.run_as(forward, decision, decision.redistribute_schema)


def _place_of_reduction(op: Op) -> int:
    return [argument.name for argument in schema_of(op).arguments].index("reduction")


def _all_arguments(op: Op, given: Any) -> list[Any]:
    return [*given, *(argument.default_value for argument in schema_of(op).arguments[len(given) :])]


def _with_reduction(op: Op, given: Any, reduction: int) -> tuple[Any, ...]:
    arguments = _all_arguments(op, given)
    arguments[_place_of_reduction(op)] = reduction
    return tuple(arguments)
