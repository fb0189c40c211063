"""Private APIs of DTensor and the dispatcher.

`tests/parallel/test_internals.py` says which one a new PyTorch has changed.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache, partial
from numbers import Number
from typing import Any
from unittest import mock

import torch
from torch.distributed import _functional_collectives as collectives
from torch.distributed._functional_collectives import _are_we_tracing
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec as Spec
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor._op_schema import OpSchema, OutputSharding, RuntimeSchemaInfo, TupleStrategy
from torch.distributed.tensor._ops import single_dim_strategy
from torch.distributed.tensor._ops import utils as strategy_utils
from torch.distributed.tensor._ops._math_ops import _NormPartial as NormPartial
from torch.distributed.tensor._sharding_prop import LocalLRUCache
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "NormPartial",
    "OpSchema",
    "Spec",
    "StridedShard",
    "TensorMeta",
    "TorchDispatchMode",
    "collectives",
    "pytree",
]

Op = torch._ops.OpOverload
AnyShard: Any = single_dim_strategy._ShardingPlaceholder  # of a dimension, in whichever way the inputs are sharded
# From an operator and its arguments, with a TensorMeta for each tensor, to rules: the outputs' placements on one mesh
# dimension, and then the inputs'.
Rules = Callable[[Op, Sequence[Any], dict[str, Any]], list[list[Any]]]
Decider = Callable[[OpSchema], Any]
all_gather: Any = getattr(collectives, "all_gather_single", None) or collectives.all_gather_tensor  # renamed in 2.13
ITEM = torch.ops.aten._local_scalar_dense.default  # what `tensor.item()` calls
_IS_2_11 = not hasattr(single_dim_strategy._SingleDimStrategyInfo, "allow_uneven_sharding")
_IS_2_12 = not _IS_2_11 and not hasattr(single_dim_strategy, "_schema_args_match")
# torch 2.12 guesses the overload for single tensors from the name, and raises an AttributeError for these.
_MISTRANSLATED = (torch.ops.aten._foreach_pow.List, torch.ops.aten._foreach_pow_.List) if _IS_2_12 else ()
_ALLOWED: dict[str, Any] = {"allow_unbacked_sharding": True} | ({} if _IS_2_11 else {"allow_uneven_sharding": True})
_dispatcher: Any = DTensor._op_dispatcher
_propagator: Any = _dispatcher.sharding_propagator
forget_decisions: Callable[[], None] = _clear_sharding_prop_cache


def schema_of(op: Op) -> Any:
    return op._schema


def name_of(op: Op) -> str:
    """Without its namespace and overload, such as `add_`."""
    return op._opname


def overload_behind(op: Any) -> Any:
    """The operator of what `torch.library.custom_op` returns. Anything else is passed through."""
    return getattr(op, "_opoverload", op)


def qualified_name(packet: Any) -> str:
    """Of all an operator's overloads, such as `aten::div`, or of a function."""
    return getattr(packet, "_qualified_op_name", getattr(packet, "__name__", ""))


def has_kernel(op: Op) -> bool:
    return torch._C._dispatch_has_kernel(op.name())


def has_decomposition(op: Op) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def takes_numbers_as_tensors(op: Op) -> bool:
    return torch._C._should_allow_numbers_as_tensors(op._opname)


def running_backward_node() -> Any:
    """None outside a backward pass."""
    return torch._C._current_autograd_node()


def norms_of(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Each tensor's norm, from one kernel where the device has one."""
    return torch._foreach_norm(tensors, order, dtype=dtype)


def decide(schema: OpSchema) -> Any:
    """By the rules in force: the outputs' specs, and those that the inputs must first have."""
    return _propagator.propagate_op_sharding_non_cached(schema)


def decide_as_pytorch(schema: OpSchema) -> Any:
    return type(_propagator).propagate_op_sharding_non_cached(_propagator, schema)


def decide_with_whole(decider: Decider, schema: OpSchema, is_reduced: Callable[[Placement], bool]) -> Any:
    """As `decider` would once those partial placements are reduced."""

    def reduced(spec: Spec) -> Spec:
        placements = tuple(Replicate() if is_reduced(each) else each for each in spec.placements)
        return Spec(spec.mesh, placements, spec.tensor_meta)

    given = (schema.args_schema, schema.kwargs_schema)
    args, kwargs = pytree.tree_map_only(Spec, reduced, given, lambda each: isinstance(each, Spec))
    decision = decider(wanted := OpSchema(schema.op, args, kwargs, schema.schema_info))
    if not decision.needs_redistribute:
        decision.redistribute_schema, decision.needs_redistribute = wanted, True
    return decision


def decide_view(decider: Decider, schema: OpSchema) -> Any:
    """Each rank takes the view of its own part. None if the input must be redistributed all the same.

    A view of an input that was reduced first is a view of a copy, so a write to it is lost. torch 2.14 reduces partial
    norms and products before `slice`, `select`, `t`, `split` and `detach`. All versions reduce before `diagonal`.
    """
    (given,) = specs_in(schema)
    decision = decide_with_whole(decider, schema, lambda each: each.is_partial())
    (wanted,) = specs_in(decision.redistribute_schema)
    if wanted.placements != tuple(Replicate() if each.is_partial() else each for each in given.placements):
        return None

    def partial_again(spec: Spec) -> Spec:
        pairs = zip(given.placements, spec.placements, strict=True)
        return Spec(spec.mesh, tuple(old if old.is_partial() else new for old, new in pairs), spec.tensor_meta)

    outputs = decision.output_spec
    return OutputSharding(partial_again(outputs) if isinstance(outputs, Spec) else tuple(map(partial_again, outputs)))


def run_as(function: Callable[..., Any], decision: Any, inputs: OpSchema) -> Any:
    """Has `function` take the operator's place, on local inputs that are placed as in `inputs`."""
    decision.redistribute_schema = copy.copy(inputs)
    decision.redistribute_schema.op, decision.needs_redistribute = function, True
    return decision


def decide_by(rules: Rules, schema: OpSchema) -> Any:
    own = copy.copy(_propagator)
    own.op_single_dim_strategy_funcs = {schema.op: single_dim_strategy._SingleDimStrategyInfo(rules, **_ALLOWED)}
    if schema.op in _MISTRANSLATED or (_IS_2_11 and name_of(schema.op).startswith("_foreach_")):
        own.op_single_dim_strategy_funcs, own.op_strategy_funcs = {}, {schema.op: partial(_for_each_tensor, rules)}
    with _allowing_empty_shards(schema) if _IS_2_11 else nullcontext():
        return type(own).propagate_op_sharding_non_cached(own, schema)


def _for_each_tensor(rules: Rules, schema: OpSchema) -> TupleStrategy:
    """torch 2.11 cannot apply such rules to a foreach operator that writes in place, or to some of the others."""

    def with_an_output(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[list[Any]]:
        return [rule if op._schema.returns else [rule[0], *rule] for rule in rules(op, args, kwargs)]

    info, strategies = single_dim_strategy._SingleDimStrategyInfo(with_an_output, **_ALLOWED), []
    lists: Any = schema.args_schema
    for at, first in enumerate(lists[0].children):
        args = tuple(value.children[at] if isinstance(value, TupleStrategy) else value for value in lists)
        one = OpSchema(torch.ops.aten.add.Tensor, args, schema.kwargs_schema)  # any operator on single tensors will do
        expand = single_dim_strategy._expand_single_dim_strategy_to_mesh(first.mesh, one, info, first.tensor_meta)
        strategies.append(expand(schema.op, one.args_meta, one.kwargs_meta))
    return TupleStrategy(strategies)


def _allowing_empty_shards(schema: OpSchema) -> AbstractContextManager[Any]:
    """As later versions can, it lets an input stay as it is, though a dimension is shorter than the ranks are many."""
    is_shardable, given = strategy_utils.is_tensor_shardable, specs_in(schema)

    def or_given(shape: Any, spec: Spec, **options: Any) -> bool:
        stays = any(other.placements == spec.placements and other.shape == shape for other in given)
        return stays or is_shardable(shape, spec, **options)

    return mock.patch.object(strategy_utils, "is_tensor_shardable", or_given)


def has_rule(op: Op) -> bool:
    if op in _MISTRANSLATED:
        return False
    return any(op in each for each in (_propagator.op_single_dim_strategy_funcs, _propagator.op_strategy_funcs))


def key_of(op: Op, sees_scalars: bool) -> RuntimeSchemaInfo:
    """What of a call DTensor's cache must tell apart."""
    names = [each.name for each in op._schema.arguments if each.kwarg_only]
    lists = op._opname.startswith("_foreach_")
    return RuntimeSchemaInfo(0, names, lists) if sees_scalars else RuntimeSchemaInfo(needs_pytree=lists)


def register_for_good(op: Op, rules: Rules) -> None:
    register: Any = single_dim_strategy.register_single_dim_strategy
    register(op, key_of(op, True), **_ALLOWED)(rules)


def _seeing_numbers(decider: Decider, keys: dict[Op, Any]) -> Callable[..., Any]:
    """DTensor's C++ cache takes `x * 2` and `x * -2` for one call. It keeps decisions, but not finished results."""
    original = _dispatcher._propagate_op_sharding_dispatch_slow_path
    remembered = lru_cache(1024)(lambda schema, _types: decider(schema))

    def on_a_miss(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], info: Any, *rest: Any, **more: Any) -> Any:
        pairs = zip(args, op._schema.arguments, strict=False)
        numbers = op in keys and any(isinstance(each, Number) and "Tensor" in str(own.type) for each, own in pairs)
        numbers = numbers and any(each.is_partial() for spec in specs_in(info.schema) for each in spec.placements)
        writes_a_norm = op._schema.is_mutable and any(
            isinstance(each, NormPartial) for each in getattr(args[0], "placements", ())
        )
        if numbers or writes_a_norm:
            types = tuple(map(type, args))
            decision = decider(info.schema) if _are_we_tracing() else remembered(info.schema, types)
        else:
            decision = original(op, args, kwargs, info, *rest, **more)
            if not _IS_2_11 or _substitute_in(decision) is None:  # that one would run the operator all the same
                return decision
        info.output_sharding, substitute = decision, _substitute_in(decision)
        if writes_a_norm and hasattr(substitute, "needs_whole_operand") and _made_whole(args[0]):
            return op(*args, **kwargs)
        runs_it_here = substitute and _IS_2_11 and info.compute_mesh.get_coordinate() is not None
        local = _dispatcher._dispatch_get_local_results_slow_path(substitute if runs_it_here else op, args, info)
        if op._schema.is_mutable:  # no rule lets it change the placements of what it writes to
            return kwargs.get("out", args[0]) if op._schema.returns else None
        return _dispatcher.wrap(local, info.output_sharding.output_spec)

    return on_a_miss


def _substitute_in(decision: Any) -> Any:
    """The function that `run_as` has put in the operator's place, or None."""
    inputs = getattr(decision, "redistribute_schema", None)
    return None if inputs is None or isinstance(inputs.op, Op) else inputs.op


def _made_whole(tensor: DTensor) -> bool:
    """Parts of a norm cannot hold a negative value, so its placement changes where nothing else shares its memory."""
    storage = tensor._local_tensor.untyped_storage()
    if torch._C._storage_Use_Count(storage._cdata) > 2:  # the tensor, and `storage`
        return False
    placements = tuple(Replicate() if each.is_partial() else each for each in tensor.placements)
    tensor._local_tensor.copy_(local_as(tensor, placements))
    tensor._spec = Spec(tensor.device_mesh, placements, tensor._spec.tensor_meta)
    return True


def take_over(decider: Decider, keys: dict[Op, Any], handlers: dict[Op, Any]) -> ExitStack:
    """Closing the result gives everything back."""
    stack = ExitStack()
    stack.callback(forget_decisions)
    stack.enter_context(mock.patch.object(_propagator, "propagate_op_sharding_non_cached", decider))
    stack.enter_context(mock.patch.object(_propagator, "propagate_op_sharding", LocalLRUCache(decider)))
    on_a_miss = _seeing_numbers(decider, keys)
    stack.enter_context(mock.patch.object(_dispatcher, "_propagate_op_sharding_dispatch_slow_path", on_a_miss))
    for table, entries in ((_propagator.op_to_schema_info, keys), (_dispatcher._custom_op_handlers, handlers)):
        for op, entry in entries.items():
            stack.callback(*((table.__setitem__, op, table[op]) if op in table else (table.pop, op)))
            table[op] = entry
    forget_decisions()
    return stack


def specs_in(schema: OpSchema) -> list[Spec]:
    leaves = pytree.tree_leaves((schema.args_schema, schema.kwargs_schema), lambda each: isinstance(each, Spec))
    return [each for each in leaves if isinstance(each, Spec)]


def spec_of(mesh: DeviceMesh, placements: Sequence[Placement], like: torch.Tensor) -> Spec:
    return Spec(mesh, tuple(placements), TensorMeta(like.shape, like.stride(), like.dtype))


def wrap(local: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """Below autograd, where `from_local` must not be used."""
    strides = torch._prims_common.make_contiguous_strides_for(list(shape))
    spec = Spec(mesh, tuple(placements), TensorMeta(torch.Size(shape), strides, local.dtype))
    return _dispatcher.wrap(local.contiguous(), spec)


def local_as(tensor: DTensor, placements: Sequence[Placement]) -> torch.Tensor:
    from torch.distributed.tensor._redistribute import redistribute_local_tensor

    if tuple(placements) == tensor.placements:
        return tensor._local_tensor
    wanted = Spec(tensor.device_mesh, tuple(placements), tensor._spec.tensor_meta)
    return redistribute_local_tensor(tensor._local_tensor, tensor._spec, wanted)


def imaginary_mesh(ranks: int) -> DeviceMesh:
    """Rules can be asked about it with no process group."""
    return DeviceMesh("cpu", torch.arange(ranks), _init_backend=False, _rank=0)


@contextmanager
def watching_redistributions(watch: Callable[[OpSchema, OpSchema, Callable[[], None]], None]) -> Iterator[None]:
    """`watch` gets a call as it is and as it must be, and a function that does the redistribution."""
    original = _dispatcher.redistribute_local_args

    def watched(info: Any, wanted: OpSchema, *rest: Any) -> None:
        arguments = (
            pytree.tree_unflatten(info.flat_args_schema, info.args_tree_spec)
            if info.args_tree_spec
            else info.flat_args_schema
        )
        if not isinstance(wanted.op, Op):
            return original(info, wanted, *rest)
        given = OpSchema(wanted.op, tuple(arguments), wanted.kwargs_schema, key_of(wanted.op, True))
        return watch(given, wanted, lambda: original(info, wanted, *rest))

    with mock.patch.object(_dispatcher, "redistribute_local_args", watched):
        yield
