"""Registers a function as a custom operator, and calls it directly while nothing would see the difference.

The way through the dispatcher costs about 250 us a forward and backward pass, as much as a norm of a megabyte.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from rankwise.core.internals import is_intercepted
from rankwise.kernels import internals
from rankwise.kernels.common import KernelError


class KernelOperator:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function, self._with_autograd = name, function, None
        self._registered = torch.library.custom_op(f"rankwise::{name}", function, mutates_args=())
        self.register_fake = self._registered.register_fake

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
        self._registered.register_autograd(backward, setup_context=setup_context)

        def forward(ctx: Any, *arguments: Any) -> Any:
            output = self._function(*arguments)
            setup_context(ctx, arguments, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._with_autograd = type(self._function.__name__.strip("_"), (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def __call__(self, *arguments: Any) -> Any:
        """Takes every argument, by position."""
        if not torch.compiler.is_compiling() and _unwatched(arguments):
            if not torch.is_grad_enabled():
                return self._function(*arguments)
            if self._with_autograd:
                return self._with_autograd(*arguments)
        if internals.in_forward_mode() and any(map(_has_tangent, arguments)):  # torch would take it for zero
            raise KernelError(f"{self._name} has no forward-mode derivative. Use PyTorch's own operation.")
        return self._registered(*arguments)


def operator(name: str) -> Callable[[Callable[..., Any]], KernelOperator]:
    return lambda function: KernelOperator(name, function)


def _unwatched(arguments: tuple[Any, ...]) -> bool:
    for each in arguments:
        if isinstance(each, Tensor) and (type(each) not in (Tensor, nn.Parameter) or each.is_meta or each.is_neg()):
            return False
    return not (internals.profiler_running() or is_intercepted())


def _has_tangent(argument: Any) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
