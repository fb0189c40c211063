"""Exports a module, and tells for which inputs the graph holds."""

import copy
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from rankwise.graph import internals
from rankwise.graph.errors import GraphError
from rankwise.graph.internals import pytree
from rankwise.graph.snapshot import ModuleSnapshot, Undoable

_exporting = threading.RLock()  # export changes global state


class NoGraphError(GraphError):
    """The module gives other results when it is traced, so it must be called itself."""


class Traced(NamedTuple):
    """The graph's placeholders and outputs are the leaves of the module's."""

    module: fx.GraphModule
    output_layout: pytree.TreeSpec
    accepts: Callable[[Sequence[Any]], bool]


class _FlatModule(nn.Module):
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
            outputs, output_layout = pytree.tree_flatten(_without_side_effects(inner, args, kwargs))
            seen(output_layout)
            return outputs

        self._call = call

    def forward(self, tensors: list[Tensor]) -> list[Any]:
        return self._call(tensors)


def _without_side_effects(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A graph would lose an assignment, and see the same random number at every call."""
    before, generators = Undoable(module), _generator_states()
    try:
        result = module(*args, **kwargs)
    finally:
        changed = before.undo()
    if changed:
        raise GraphError(
            f"The forward pass assigns to {changed[0]}, which a graph cannot do. Make that a buffer and change it in "
            "place, or wrap only a part of the module. If it is a cache, call the module once first."
        )
    if _generator_states() != generators:
        raise GraphError("The forward pass draws random numbers from Python or NumPy. Draw them with torch.")
    return result


@contextmanager
def _keeping_constants(module: nn.Module) -> Iterator[None]:
    """Export runs an operator for real if it has no other input, even one that writes."""
    constants = [tensor for tensor in ModuleSnapshot(module).constants() if not tensor.is_inference()]
    before = [(internals.version_of(tensor), tensor.detach().clone()) for tensor in constants]
    try:
        yield
    finally:
        for tensor, (version, values) in zip(constants, before, strict=True):
            if internals.version_of(tensor) != version:
                tensor.detach().copy_(values)


def _generator_states() -> object:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest


def _twin(module: nn.Module, made: dict[int, nn.Module]) -> nn.Module:
    """It has the same tensors. Export puts fakes in their place for a time, which other callers must not see."""
    if id(module) not in made:
        made[id(module)] = twin = object.__new__(type(module))  # a parametrised module refuses `copy`
        for name, value in vars(module).items():
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
        internals.replace_children(twin, lambda child: _twin(child, made))
        if isinstance(twin, nn.TransformerEncoder):
            twin.register_forward_pre_hook(_refuse_padding, with_kwargs=True)
    return made[id(module)]


def _refuse_padding(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Its fast path zeroes padded positions, and the path that is traced does not."""
    padding = args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")
    if padding is not None and not encoder.training and getattr(encoder, "use_nested_tensor", False):
        raise NoGraphError("nn.TransformerEncoder has a padding mask.")


def trace(module: nn.Module, leaves: Sequence[Any], layout: pytree.TreeSpec, varying: Sequence[set[int]]) -> Traced:
    """`varying` gives the dimensions of each tensor that should stay symbolic."""
    layouts: list[pytree.TreeSpec] = []
    # One tensor given twice must not become one input.
    tensors = [each.detach() for each in leaves if isinstance(each, Tensor)]
    shapes = ([dict.fromkeys(own, torch.export.Dim.AUTO) for own in varying],) if any(varying) else None
    with _exporting, _keeping_constants(module):
        try:
            flat = _FlatModule(_twin(module, {}), leaves, layout, layouts.append)
            graph = torch.export.export(flat, (tensors,), dynamic_shapes=shapes, strict=False).module()
        except GraphError:
            raise
        except Exception as error:  # the module is any code at all
            reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
            raise GraphError(
                f"torch.export cannot trace {type(module).__name__}: {reason}. Wrap only a part that it can trace."
            ) from error
    guards = internals.guards_of(graph)

    def accepts(given: Sequence[Any]) -> bool:
        try:
            return guards is not None and guards(*given) is None
        except (AssertionError, RuntimeError):
            return False

    return Traced(graph, layouts[-1], accepts)
