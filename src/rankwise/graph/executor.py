"""The executor as users hold it: chooses a plan for each call, or the module itself."""

import os
import threading
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from rankwise.core.internals import is_intercepted, is_profiling
from rankwise.graph.errors import GraphError
from rankwise.graph.inheritance import Inheritance
from rankwise.graph.internals import pytree
from rankwise.graph.plan import GraphPlan, make_plan
from rankwise.graph.run import GraphRun
from rankwise.graph.shim import shim
from rankwise.graph.snapshot import ModuleSnapshot
from rankwise.graph.tracing import NoGraphError, trace

_MOST_EXPORTS, _MOST_REMEMBERED = 16, 4096
_CALLS_WORTH_AN_EXPORT = 100  # a module that changes less often than this is exported again without limit
_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device)
_Shapes = tuple[torch.Size, ...]


@dataclass
class _Plans:
    """Those that hold for one state of the module."""

    snapshot: ModuleSnapshot
    families: dict[object, list[tuple[_Shapes, GraphPlan]]] = field(
        default_factory=dict
    )  # by all of a call but its sizes
    chosen: dict[object, GraphPlan | None] = field(default_factory=dict)
    calls: int = 0


class ParallelExecutor:
    """Runs the independent branches of `module` on `workers` threads, the caller's among them. Call it like the module.

    `example_inputs` is a tuple of arguments, a dict of keywords, or one tensor. Work that is estimated to take under
    `inline_below_us` is not handed to another thread.
    """

    def __init__(
        self,
        module: nn.Module,
        example_inputs: tuple[Any, ...] | list[Any] | Mapping[str, Any] | Tensor,
        workers: int | None = None,
        *,
        inline_below_us: float = 300,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise GraphError(f"ParallelExecutor takes an nn.Module, not {type(module).__name__}.")
        if workers is not None and not (isinstance(workers, int) and 1 <= workers <= 1024):
            raise GraphError(f"workers must be from 1 to 1,024, not {workers!r}.")
        self.module, self.workers, self._inline_below_us = module, workers or torch.get_num_threads(), inline_below_us
        self._plans: _Plans | None = _Plans(ModuleSnapshot(module)) if self.workers > 1 else None
        self._serial: set[object] = set()
        self._exports = 0
        self._start()
        given, keywords = ((), dict(example_inputs)) if isinstance(example_inputs, Mapping) else (example_inputs, {})
        given = given if isinstance(given, tuple | list) else (given,)
        leaves, layout = pytree.tree_flatten((tuple(given), keywords))
        self._example_sizes = tuple(each.shape for each in leaves if isinstance(each, Tensor))
        plan = self._plan_for(leaves, layout, first=True)
        self.branches = plan.branches if plan else 0
        """How many pieces of the example's graph can run beside another. With 0, it just calls the module."""

    def _start(self) -> None:
        self._process, self._planning = os.getpid(), threading.Lock()
        self._pool = ThreadPoolExecutor(max(self.workers - 1, 1), "rankwise-graph")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The module itself is right for any input, so this key can be a quick and loose one.
        quick = _sizes(args[0] if len(args) == 1 and not kwargs else (args, kwargs))
        if quick in self._serial or self._plans is None or is_intercepted():
            return self.module(*args, **kwargs)
        if self._process != os.getpid():  # a fork has none of the threads
            self._start()
        leaves, layout = pytree.tree_flatten((args, kwargs))
        plan, helper = self._plan_for(leaves, layout), None
        if plan and not plan.branches and len(self._serial) < _MOST_REMEMBERED:
            # A call in training mode, say, must not make the example's own sizes serial for good.
            sizes = tuple(each.shape for each in leaves if isinstance(each, Tensor))
            self._serial.update([quick] * (sizes != self._example_sizes or not self.branches))
        if plan is None or not plan.branches or (is_profiling() and (helper := shim()) is None):
            return self.module(*args, **kwargs)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        outputs = GraphRun(plan, tensors, self._pool, self.workers, Inheritance(helper)).result()
        return pytree.tree_unflatten(outputs, plan.traced.output_layout)

    def _plan_for(self, leaves: list[Any], layout: pytree.TreeSpec, first: bool = False) -> GraphPlan | None:
        """None where there can be no graph."""
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        suits = all(type(each) in (Tensor, nn.Parameter) and each.is_cpu and not each.is_nested for each in tensors)
        if not suits or not all(isinstance(each, (Tensor, *_PLAIN)) for each in leaves):
            return None
        # A hook must run at every call, on real tensors.
        if (plans := self._current_plans()) is None or plans.snapshot.has_hooks:
            return None
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        modes = (autocast, torch.is_grad_enabled(), bytes([bool(each.training) for each in plans.snapshot.modules]))
        family, shapes = (str(layout), modes, *map(_kind, leaves)), tuple(each.shape for each in tensors)
        try:
            return plans.chosen[family, shapes]
        except KeyError:
            pass
        with self._planning:
            known = plans.families.setdefault(family, [])
            plan = next((plan for own, plan in known if own == shapes or _fits(plan, own, shapes, tensors)), None)
            if plan is None:
                plan = self._export(leaves, layout, known, shapes, first)
            if len(plans.chosen) >= _MOST_REMEMBERED:
                plans.chosen.clear()
            if not known:
                del plans.families[family]
            plans.chosen[family, shapes] = plan
        return plan

    def _current_plans(self) -> _Plans | None:
        """None once the module has changed too often to be worth exporting."""
        if (plans := self._plans) is not None and not plans.snapshot.holds():
            with self._planning:
                if self._plans is plans:
                    if plans.calls >= _CALLS_WORTH_AN_EXPORT:
                        self._exports = 0
                    fresh = None
                    with suppress(GraphError):  # it has grown too large to watch
                        fresh = _Plans(ModuleSnapshot(self.module)) if self._exports <= _MOST_EXPORTS else None
                    self._plans = fresh
                plans = self._plans
        if plans is not None:
            plans.calls += 1
        return plans

    def _export(
        self,
        leaves: list[Any],
        layout: pytree.TreeSpec,
        known: list[tuple[_Shapes, GraphPlan]],
        shapes: _Shapes,
        first: bool,
    ) -> GraphPlan | None:
        """Sizes that have varied become symbolic, so that a second export usually serves all batches."""
        self._exports += 1
        if self._exports > _MOST_EXPORTS:
            if self._exports == _MOST_EXPORTS + 1:
                warnings.warn(
                    f"After {_MOST_EXPORTS} exports, ParallelExecutor runs a changed module or a new kind of input "
                    "serially.",
                    stacklevel=4,
                )
            return None
        varying = [
            {at for at, size in enumerate(shape) if size > 1 and any(own[tensor][at] != size for own, _ in known)}
            for tensor, shape in enumerate(shapes)
        ]
        try:
            plan = make_plan(trace(self.module, leaves, layout, varying), self._inline_below_us)
        except GraphError as error:
            if first and not isinstance(error, NoGraphError):
                raise
            return None  # if the input is at fault, the module says so in its own words
        known.append((shapes, plan))
        return plan

    def close(self) -> None:
        """End the threads. Later calls run on the caller's alone."""
        self._pool.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _kind(leaf: Any) -> object:
    """Export drops a call of `contiguous()` on a tensor that is so already."""
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.layout, leaf.dim(), leaf.layout == torch.strided and leaf.is_contiguous()
    return type(leaf), leaf


def _sizes(value: Any) -> object:
    if type(value) is Tensor:
        return value.shape
    if isinstance(value, tuple | list | dict):
        return tuple(map(_sizes, value.values() if isinstance(value, dict) else value))
    return None


def _fits(plan: GraphPlan, traced: _Shapes, shapes: _Shapes, tensors: list[Tensor]) -> bool:
    """Export assumes that a symbolic size is over 1 without checking it, and the costs hold only near its own."""
    pairs = (pair for one, other in zip(traced, shapes, strict=True) for pair in zip(one, other, strict=True))
    return all(
        old == new or (min(old, new) > 1 and 1 / 8 < new / old < 8) for old, new in pairs
    ) and plan.traced.accepts(tensors)
