"""Exports a module, and tells for which inputs the graph holds."""

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from rankwise.core.errors import RankwiseError

_exporting = threading.RLock()  # export changes global state


class GraphError(RankwiseError):
    """The module cannot be run as a graph."""


class Traced(NamedTuple):
    """The graph's placeholders and outputs are the leaves of the module's."""

    module: fx.GraphModule
    output_layout: pytree.TreeSpec
    accepts: Callable[[Sequence[Any]], bool]


class _Flat(nn.Module):
    """Takes and gives leaves, so that the module's own arguments may be of any structure."""

    def __init__(
        self, inner: nn.Module, leaves: Sequence[Any], layout: pytree.TreeSpec, seen: Callable[[Any], None]
    ) -> None:
        super().__init__()
        self.inner = inner

        def call(tensors: Sequence[Tensor]) -> list[Any]:
            given = iter(tensors)
            args, kwargs = pytree.tree_unflatten(
                [next(given) if isinstance(each, Tensor) else each for each in leaves], layout
            )
            before = _state(inner)
            outputs, output_layout = pytree.tree_flatten(inner(*args, **kwargs))
            _refuse_changes(before, _state(inner))
            seen(output_layout)
            return outputs

        self._call = call

    def forward(self, tensors: list[Tensor]) -> list[Any]:
        return self._call(tensors)


def _state(module: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, own in module.named_modules()
        for name, value in (vars(own) | own._buffers).items()
        if name in own._buffers or isinstance(value, int | float)
    }


def _refuse_changes(before: dict[str, Any], after: dict[str, Any]) -> None:
    """A graph would see the same value at every call."""
    for name, old in before.items():
        new = after.get(name)
        if new is not old and not (isinstance(old, int | float) and isinstance(new, int | float) and old == new):
            raise GraphError(
                f"The forward pass assigns to {name}, which a graph cannot do. Make that a buffer and change it in "
                "place, or wrap only a part of the module."
            )


def _twin(module: nn.Module, made: dict[int, nn.Module]) -> nn.Module:
    """It has the same tensors. Export puts fakes in their place for a time, which other callers must not see."""
    if id(module) not in made:
        made[id(module)] = twin = object.__new__(type(module))  # a parametrised module refuses `copy`
        for name, value in vars(module).items():
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
        vars(twin)["_modules"] = {
            name: None if each is None else _twin(each, made) for name, each in module._modules.items()
        }
    return made[id(module)]


def trace(module: nn.Module, leaves: Sequence[Any], layout: pytree.TreeSpec, varying: Sequence[set[int]]) -> Traced:
    """`varying` gives the dimensions of each tensor that should stay symbolic."""
    layouts: list[pytree.TreeSpec] = []
    # One tensor given twice must not become one input.
    tensors = [each.detach() for each in leaves if isinstance(each, Tensor)]
    shapes = ([dict.fromkeys(own, torch.export.Dim.AUTO) for own in varying],) if any(varying) else None
    with _exporting:
        try:
            flat = _Flat(_twin(module, {}), leaves, layout, layouts.append)
            graph = torch.export.export(flat, (tensors,), dynamic_shapes=shapes, strict=False).module()
        except GraphError:
            raise
        except Exception as error:  # the module is any code at all
            reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
            raise GraphError(
                f"torch.export cannot trace {type(module).__name__}: {reason}. Wrap only a part that it can trace."
            ) from error
    guards = getattr(graph, "_guards_fn", None)

    def accepts(given: Sequence[Any]) -> bool:
        try:
            return guards is not None and guards(*given) is None
        except (AssertionError, RuntimeError):
            return False

    return Traced(graph, layouts[-1], accepts)
