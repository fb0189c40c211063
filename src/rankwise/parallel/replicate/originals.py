"""Keeps references to the model's earlier parameters working, above all those in an optimiser.

FSDP2 puts a new parameter, a DTensor, in each one's place. The old object then passes all that is done to it on to the
new one, and an optimiser that holds it gets the new one at its next step.
"""

from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rankwise.parallel.internals import pytree
from rankwise.parallel.replicate import internals
from rankwise.parallel.replicate.internals import ReplicatedGroup

_up_to_date: WeakSet[Optimizer] = WeakSet()


class _Forwarding:
    """Mixed into a replaced parameter's class."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(_Forwarding, current, (args, kwargs or {}))
        if getattr(function, "__name__", "") == "__set__":  # so that the new one's class has its say
            return setattr(args[0], function.__self__.__name__, args[1])
        return function(*args, **kwargs)


def current(parameter: Any) -> Any:
    """The one that has replaced it, if any has."""
    return vars(parameter)["rankwise_replaced_by"].sharded_param if isinstance(parameter, _Forwarding) else parameter


@cache
def _forwarding_class(kind: type) -> type:
    # `kind` must be the first base, for the object's layout, and would then hide the method.
    members = {"__slots__": (), "__torch_function__": vars(_Forwarding)["__torch_function__"]}
    return type(f"Replaced{kind.__name__}", (kind, _Forwarding), members)


def forward_originals(groups: list[ReplicatedGroup], originals: dict[tuple[nn.Module, str], Any]) -> None:
    """`originals` are the parameters as they were, by their module and name."""
    _watch_optimizers()
    _up_to_date.clear()
    for each in (each for group in groups for each in group.fsdp_params):
        original, new = originals[internals.place_of(each)], each.sharded_param
        vars(new).update(vars(original) | vars(new))  # the user's own attributes
        internals.copy_hooks(original, new)
        if original.grad is not None:
            new.grad = _placed_like(original.grad.to_dense() if original.grad.is_sparse else original.grad, new)
        vars(original)["rankwise_replaced_by"] = each
        original.__class__ = _forwarding_class(original.__class__)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_take_successors))


def _take_successors(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _up_to_date:
        return
    for parameters in (group["params"] for group in optimizer.param_groups):
        for at, old in enumerate(parameters):
            if isinstance(old, _Forwarding):
                parameters[at] = new = current(old)
                # Adagrad has its state from the start, and any other after its first step.
                for name, value in optimizer.state.pop(old, {}).items():  # type: ignore[call-overload]
                    like_it = isinstance(value, Tensor) and value.dim() == new.dim() and name != "step"
                    optimizer.state[new][name] = _placed_like(value, new) if like_it else value
    _up_to_date.add(optimizer)


def _placed_like(value: Tensor, parameter: Any) -> Tensor:
    mesh, placements = parameter.device_mesh, parameter.placements
    if not isinstance(value, DTensor):
        return DTensor.from_local(value, mesh, placements)
    if value.device_mesh == mesh:
        return value
    # It is tensor-parallel, and now has the replicas' dimension too.
    placements = (*placements[: -value.device_mesh.ndim], *value.placements)
    return DTensor.from_local(value.to_local(), mesh, placements, shape=value.shape, stride=value.stride())
