"""The categories, and the rules for partial values that follow from each."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import combinations
from typing import Any, NamedTuple

import torch

from rankwise.parallel.internals import Op, TensorMeta, schema_of

# A kind of partial value: "sum", "avg", "max", "min", or the order of a norm.
Kind = str | float
Rule = tuple[Any, Mapping[int, Any]]  # the result's kind, and the arguments' by position. The others are replicated.
_OPPOSITE = {"max": "min", "min": "max"}


class Category(StrEnum):
    """An operator's algebra, which says which partial values can pass through it without being reduced."""

    LINEAR = "linear"  # in its operands together, whatever its other arguments are
    ADDITIVE = "additive"  # a + b
    MULTIPLICATIVE = "multiplicative"  # a * b
    SCALAR_MULTIPLICATIVE = "scalar_multiplicative"  # a * c, for a number c
    MONOTONE_INCREASING = "monotone_increasing"  # over all values, infinite ones too
    MONOTONE_DECREASING = "monotone_decreasing"
    MONOTONE_BINARY = "monotone_binary"  # increasing in both
    PARTIAL_PRESERVING = "partial_preserving"  # a copy, or a positive multiple
    POWER = "power"  # a ** c
    POINTWISE = "pointwise"  # it can be sharded, and needs whole values
    ROWWISE = "rowwise"  # it can be sharded on all but the last dimension


class OpCall:
    """An operator's arguments. A number that is not known, or is a tensor, is NaN, and so passes no comparison."""

    def __init__(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], sees_scalars: bool = True) -> None:
        own = [each for each in schema_of(op).arguments if not each.is_out]
        self.names = [each.name for each in own]
        self.values = [
            args[at] if at < len(args) else kwargs.get(each.name, each.default_value) for at, each in enumerate(own)
        ]
        self.tensors = {at: each for at, each in enumerate(self.values) if isinstance(each, TensorMeta)}
        self._sees_scalars = sees_scalars

    def __getitem__(self, key: int | str) -> float:
        value = self.get(key)
        return value if self._sees_scalars and isinstance(value, int | float) else math.nan

    def get(self, key: int | str) -> Any:
        return dict(zip(self.names, self.values, strict=True) if isinstance(key, str) else enumerate(self.values)).get(
            key
        )


class Declaration(NamedTuple):
    category: Category
    operands: tuple[int, ...] = ()  # by position; by default the first, or the first two
    when: Callable[[OpCall], bool] = lambda _: True
    factors: Callable[[OpCall], tuple[float, ...]] | None = None  # of the operands of a sum, or of a multiple
    joins: str | None = None  # "max" for an operator that is a maximum itself, or "min"


def _linear(call: OpCall, operands: Sequence[int]) -> Iterator[Rule]:
    """An average survives a constant term. A sum would count it once for each rank."""
    tensors = [at for at in operands if at in call.tensors]
    if any(call.tensors[at].dtype == torch.bool for at in tensors) or any(
        math.isinf(call[at]) for at in range(len(call.values))
    ):
        return
    if tensors and all(call[at] == 0 for at in operands if at not in tensors):
        yield "sum", dict.fromkeys(tensors, "sum")
    for size in range(1, len(tensors) + 1):
        yield from (("avg", dict.fromkeys(each, "avg")) for each in combinations(tensors, size))


def _monotone(call: OpCall, at: int, slope: float) -> Iterator[Rule]:
    if (
        at in call.tensors
        and not math.isnan(slope)
        and not any(each.dtype.is_complex for each in call.tensors.values())
    ):
        yield from ((kind if slope >= 0 else _OPPOSITE[kind], {at: kind}) for kind in _OPPOSITE)


def _scaled(call: OpCall, at: int, factor: float, norms: Sequence[float]) -> Iterator[Rule]:
    yield from _linear(call, [at])
    # 0 times a rank's infinity is NaN, and so is infinity times a rank's 0.
    if at in call.tensors and 0 < abs(factor) < math.inf and _has_signs(call):
        yield from _monotone(call, at, factor)
        yield from ((order, {at: order}) for order in norms if factor > 0)


def _has_signs(call: OpCall) -> bool:
    return all(each.dtype.is_signed for each in call.tensors.values())


def rules_of(declaration: Declaration, call: OpCall, norms: Sequence[float]) -> Iterator[Rule]:
    """`norms` are the orders of the partial norms at hand."""
    category, factors = declaration.category, declaration.factors and declaration.factors(call)
    first, both = (declaration.operands or (0,))[0], declaration.operands or (0, 1)
    if not declaration.when(call):
        return
    if category is Category.LINEAR:
        yield from _linear(call, declaration.operands or (0,))
    elif category is Category.ADDITIVE:
        yield from _linear(call, both)
        for at, factor in zip(both, factors or (1,) * len(both), strict=True):
            if factor and _has_signs(call) and not any(math.isinf(call[each]) for each in range(len(call.values))):
                yield from _monotone(call, at, factor)
    elif category is Category.MULTIPLICATIVE:
        for at in both:
            yield from _scaled(call, at, math.prod(call[each] for each in both if each != at), norms)
    elif category is Category.SCALAR_MULTIPLICATIVE:
        yield from _scaled(call, first, factors[0] if factors else call[1], norms)
    elif category in (Category.MONOTONE_INCREASING, Category.MONOTONE_DECREASING):
        yield from _monotone(call, first, 1 if category is Category.MONOTONE_INCREASING else -1)
    elif category is Category.MONOTONE_BINARY:
        for at in both:
            yield from _monotone(call, at, 1)
        if declaration.joins and all(at in call.tensors for at in both):
            yield declaration.joins, dict.fromkeys(both, declaration.joins)
    elif category is Category.PARTIAL_PRESERVING and first in call.tensors:
        yield from ((kind, {first: kind}) for kind in ("sum", "avg", "max", "min", *norms))
    elif category is Category.POWER and first in call.tensors:
        power = factors[0] if factors else call[1]
        if 0 < power < math.inf:
            yield from _monotone(call, first, 1 if power % 2 == 1 else math.nan)
            yield from (("sum" if order == power else order / power, {first: order}) for order in norms if order)
