"""Turns the rules on and off. A call with no partial value is still decided by PyTorch, where that has a rule."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from rankwise.core.text import listing
from rankwise.core.version import VERSION
from rankwise.parallel import internals
from rankwise.parallel.errors import ParallelError
from rankwise.parallel.internals import NormPartial, Op, OpSchema, Spec, name_of, schema_of
from rankwise.parallel.rules import losses
from rankwise.parallel.rules.algebra import Category, Declaration
from rankwise.parallel.rules.derive import OpRules, kind_of, overloads_of, rules_for, variants
from rankwise.parallel.rules.handlers import HANDLERS
from rankwise.parallel.rules.in_place import decide_in_place, written_specs
from rankwise.parallel.rules.table import TABLE, WHOLE_DIMENSIONS

_registered: dict[Op, OpRules] = {}
_holders: set[object] = set()
_installed = ExitStack()
_REDUCTIONS = ("sum", "nansum", "mean", "amax", "amin")
# Views that only pick elements, and whose arguments are the same for a shard as for the whole tensor.
_PICKING_VIEWS = ("alias", "detach", "diagonal", "select", "slice", "split", "split_with_sizes", "t", "unsafe_split")
_SUMS = (torch.ops.aten.sum.default, torch.ops.aten.sum.dim_IntList, torch.ops.aten.nansum.default)


@cache
def built_in() -> dict[Op, OpRules]:
    entries = ((name, OpRules(own, WHOLE_DIMENSIONS.get(name, 0))) for name, own in TABLE.items())
    return {op: entry for name, own in entries for op, entry in variants(name, own)}


def decide(schema: OpSchema) -> Any:
    """Where no rule takes a call's partial values, they are reduced first, so whatever works on whole ones works."""
    if losses.is_sharded_mean(schema):
        return losses.decide_mean(schema)
    schema = _with_all_dimensions(schema)
    partials = [each for spec in internals.specs_in(schema) for each in spec.placements if each.is_partial()]
    # An embedding's masked partial carries state that only PyTorch's rules know.
    if not partials or any(kind_of(each) is None for each in partials):
        return _by_the_rules(schema)
    if name_of(schema.op) in _PICKING_VIEWS and (view := internals.decide_view(_by_the_rules, schema)):
        return view
    with suppress(RuntimeError, ValueError):
        decision = _by_the_rules(schema)
        if _is_sound(schema, decision):
            return decision
    if any(each.is_partial() for spec in written_specs(schema) for each in spec.placements):
        return decide_in_place(_by_the_rules, schema)
    return internals.decide_with_whole(_by_the_rules, schema, lambda each: each.is_partial())


def _with_all_dimensions(schema: OpSchema) -> OpSchema:
    """An empty list of dimensions means all of them, and PyTorch's rules take it for none. Some gradients use it."""
    arguments: Any = schema.args_schema
    if name_of(schema.op) not in _REDUCTIONS or len(arguments) < 2 or arguments[1] not in ([], ()):
        return schema
    whole = (arguments[0], list(range(arguments[0].ndim)), *arguments[2:])
    return OpSchema(schema.op, whole, schema.kwargs_schema, schema.schema_info)


def _by_the_rules(schema: OpSchema) -> Any:
    entry = _registered.get(schema.op) or built_in().get(schema.op)
    if entry is None:
        return _with_whole_norms(schema) if _misreads_norms(schema) else internals.decide_as_pytorch(schema)
    placements = [placement for spec in internals.specs_in(schema) for placement in spec.placements]
    kinds = [kind_of(each) for each in placements if each.is_partial()]
    if (not kinds or None in kinds) and internals.has_rule(schema.op):
        return internals.decide_as_pytorch(schema)
    return internals.decide_by(partial(rules_for, entry, placements=placements), schema)


def _is_sound(schema: OpSchema, decision: Any) -> bool:
    given = internals.specs_in(schema)
    if _rounds_parts(schema, given):
        return False
    wanted = internals.specs_in(decision.redistribute_schema) if decision.needs_redistribute else given
    if name_of(schema.op) == "copy_" and _partials(wanted[0]) != _partials(wanted[-1]):
        return False  # torch 2.11 would copy the whole value into each of the parts
    written = written_specs(schema)
    for old, new in zip(given, wanted, strict=False):
        if old.placements != new.placements and any(old is each for each in written):  # it would write to a copy
            return False
        for one, other in zip(old.placements, new.placements, strict=True):
            # One kind of partial value cannot become another, and a whole integer cannot be divided into parts.
            is_integer = not _dtype_of(new).is_floating_point
            if one != other and other.is_partial() and (one.is_partial() or (is_integer and kind_of(other) == "sum")):
                return False
    return True


def _partials(spec: Spec) -> list[Any]:
    return [placement if placement.is_partial() else None for placement in spec.placements]


def _rounds_parts(schema: OpSchema, given: list[Spec]) -> bool:
    """Whether it turns floats into integers, which each rank must not do to its own part."""
    if schema.op in _SUMS:
        source, dtype = given[0], schema.kwargs_schema.get("dtype")
    elif name_of(schema.op) == "copy_":
        source, dtype = given[-1], _dtype_of(given[0])
    else:
        return False
    is_whole = isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex)
    return is_whole and (_dtype_of(source).is_floating_point or dtype == torch.bool)


def _dtype_of(spec: Any) -> torch.dtype:
    return spec.tensor_meta.dtype


def _misreads_norms(schema: OpSchema) -> bool:
    """PyTorch takes a partial norm for a partial sum when it adds its values up, or joins it to another placement."""
    if name_of(schema.op) not in ("sum", "nansum", "cat", "stack") or schema.is_out_variant_op():
        return False
    placements = {spec.placements for spec in internals.specs_in(schema)}
    norms = any(isinstance(each, NormPartial) for own in placements for each in own)
    return norms and (name_of(schema.op).endswith("sum") or len(placements) > 1)


def _with_whole_norms(schema: OpSchema) -> Any:
    """PyTorch's clipping stacks a norm for each parameter, and those must not cost a collective each."""
    decision = internals.decide_with_whole(
        internals.decide_as_pytorch, schema, lambda each: isinstance(each, NormPartial)
    )
    specs = internals.specs_in(schema)
    kinds = {type(each) for spec in specs for each in spec.placements}
    if name_of(schema.op) != "stack" or specs[0].ndim or not kinds <= {NormPartial, Replicate}:
        return decision

    def stacked(scalars: list[Tensor], _dim: int = 0) -> Tensor:
        mesh, whole = specs[0].mesh, dict[int, Tensor]()
        for placements in dict.fromkeys(spec.placements for spec in specs):
            places = [at for at, spec in enumerate(specs) if spec.placements == placements]
            own = internals.wrap(torch.stack([scalars[at] for at in places]), mesh, placements, [len(places)])
            whole.update(zip(places, internals.local_as(own, [Replicate()] * mesh.ndim).unbind(), strict=True))
        return torch.stack([whole[at] for at in range(len(specs))])

    return internals.run_as(stacked, decision, schema)


def _refresh() -> None:
    _installed.close()
    if _holders:
        keys = {op: internals.key_of(op, entry.sees_scalars) for op, entry in (built_in() | _registered).items()}
        keys |= {op: internals.key_of(op, True) for op in (*losses.LOSSES, *_SUMS)}
        _installed.enter_context(internals.take_over(decide, keys, HANDLERS))
        # Or torch.compile would take a graph from its cache on disk that was traced under other rules.
        tag = (
            f"{torch.compiler.config.cache_key_tag} rankwise {VERSION} "
            f"{[(str(op), own.declarations[0][:2]) for op, own in _registered.items()]}"
        )
        _installed.callback(setattr, torch.compiler.config, "cache_key_tag", torch.compiler.config.cache_key_tag)
        torch.compiler.config.cache_key_tag = tag


class sharding_rules:
    """Turn the rules on: for a `with` block, or for good. Do it before anything is compiled."""

    def __init__(self) -> None:
        _holders.add(self)
        if len(_holders) == 1:
            _refresh()

    def __enter__(self) -> Self:
        self.__init__()  # type: ignore[misc]
        return self

    def __exit__(self, *_: object) -> None:
        _holders.discard(self)
        if not _holders:
            _refresh()


def register_op(op: Any, category: Category | str, *, operands: tuple[int, ...] = ()) -> Callable[[], None]:
    """Add an operator to the rules. `operands` are the positions that the category is about, if not the first.

    Returns a function that takes it out again.
    """
    try:
        entry = OpRules([Declaration(Category(category.lower().replace("-", "_").replace(" ", "_")), tuple(operands))])
    except (ValueError, AttributeError):
        raise ParallelError(f"There is no category {category!r}. There are {listing(list(Category), 20)}.") from None
    ops = overloads_of(op)
    most = max(len(schema_of(each).arguments) for each in ops)
    if not all(isinstance(at, int) and 0 <= at < most for at in operands):
        raise ParallelError(f"operands must be positions of {ops[0]}'s arguments, 0 to {most - 1}, not {operands}.")

    def remove() -> None:
        for each in ops:
            _registered.pop(each, None)
        _refresh()

    _registered.update(dict.fromkeys(ops, entry))
    _refresh()
    return remove
