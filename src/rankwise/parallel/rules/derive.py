"""From an operator's declarations to DTensor's rules for one call on one mesh dimension."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Partial, Placement, Replicate

from rankwise.parallel import internals
from rankwise.parallel.errors import ParallelError
from rankwise.parallel.internals import AnyShard, NormPartial, Op, TensorMeta, has_rule, name_of, schema_of
from rankwise.parallel.rules.algebra import Category, Declaration, Kind, OpCall, rules_of


class OpRules(NamedTuple):
    declarations: Sequence[Declaration]
    whole_dimensions: int = 0
    sees_scalars: bool = True


def kind_of(placement: Placement) -> Kind | None:
    if isinstance(placement, NormPartial):
        return placement.norm_type
    return placement.reduce_op if isinstance(placement, Partial) and type(placement) is Partial else None


def placement_of(kind: Kind | None) -> Placement:
    return Replicate() if kind is None else Partial(kind) if isinstance(kind, str) else NormPartial(kind)


def overloads_of(op: Any) -> list[Op]:
    """From an operator in any of the forms that users have it in."""
    op = internals.overload_behind(op)
    if isinstance(op, Op):
        return [op]
    name = op if isinstance(op, str) else internals.qualified_name(op)
    space, _, rest = name.partition("::") if "::" in name else ("aten", "", name.removeprefix("aten."))
    base, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, space), base, None) if base else None
    found = [getattr(packet, each) for each in (packet.overloads() if packet else ()) if overload in ("", each)]
    if not (found := [*filter(_takes_tensors, found)]):
        raise ParallelError(f"There is no operator {name or op!r}. Name one such as torch.ops.aten.div or 'mylib::op'.")
    return found


def _takes_tensors(op: Op) -> bool:
    kinds = [str(each.type) for each in schema_of(op).arguments]
    real = internals.has_kernel(op) and any("Tensor" in each for each in kinds)
    return real and all("Tensor" in str(each.type) for each in schema_of(op).returns)


def is_composite(op: Op) -> bool:
    """It is split into others before DTensor sees it."""
    return internals.has_decomposition(op) and not has_rule(op)


def variants(name: str, entry: OpRules) -> Iterator[tuple[Op, OpRules]]:
    for own in (name, f"{name}_", f"_foreach_{name}", f"_foreach_{name}_"):
        for op in overloads_of(own) if hasattr(torch.ops.aten, own) else ():
            names, lists = [each.name for each in schema_of(op).arguments], own.startswith("_foreach_")
            if "rounding_mode" in names or (not lists and "List" in str(schema_of(op).returns[0].type)):
                continue
            if is_composite(op):
                continue
            if lists and ("out" in names or not str(schema_of(op).arguments[0].type).startswith("List")):
                continue
            # An optimiser's scalars change at every step, and each new one would miss DTensor's cache.
            yield op, entry._replace(sees_scalars=not lists or not (own.endswith("_") or "scalars" in names))


def _shardings(call: OpCall, entry: OpRules) -> Iterator[tuple[Any, dict[int, Any]]]:
    rowwise = any(each.category is Category.ROWWISE for each in entry.declarations)
    shapes = {at: each.shape for at, each in call.tensors.items()}
    dimensions = max(map(len, shapes.values()))
    for back in range(dimensions, max(entry.whole_dimensions, rowwise), -1):
        spanning = {at: len(shape) - back for at, shape in shapes.items() if len(shape) >= back}
        wide = {at: dim for at, dim in spanning.items() if shapes[at][dim] != 1}
        yield AnyShard(dimensions - back), {at: AnyShard(dim) for at, dim in (wide or spanning).items()}


def rules_for(
    entry: OpRules, op: Op, args: Sequence[Any], kwargs: dict[str, Any], placements: Sequence[Placement]
) -> list[list[Any]]:
    """`placements` are all those that the call's tensors have."""
    call = OpCall(op, args, kwargs, entry.sees_scalars)
    kinds = {kind for each in placements if (kind := kind_of(each)) is not None}
    norms = sorted(each for each in kinds if not isinstance(each, str))
    found = list(_shardings(call, entry))
    for result, needed in (rule for each in entry.declarations for rule in rules_of(each, call, norms)):
        # DTensor makes a whole value a partial sum by dividing it, which spoils an integer.
        divisible = result != "sum" or all(call.tensors[at].dtype.is_floating_point for at in needed)
        if set(needed.values()) <= kinds and (divisible or len(needed) == 1 or Replicate() not in placements):
            found.append((placement_of(result), {at: placement_of(kind) for at, kind in needed.items()}))
    if name_of(op).endswith("_"):  # DTensor does not see to this for every foreach operator
        found = [
            (result, needed)
            for result, needed in found
            if isinstance(result, AnyShard) or needed.get(0, Replicate()) == result
        ]
    outputs = sum("Tensor" in str(each.type) for each in schema_of(op).returns)
    named = {name: at for at, name in enumerate(call.names)}
    places = [at for at in call.tensors if at < len(args)]
    places += [named.get(name, -1) for name, value in kwargs.items() if isinstance(value, TensorMeta)]
    return [
        [result] * outputs + [result if at < 0 else needed.get(at, Replicate()) for at in places]
        for result, needed in found
    ]
