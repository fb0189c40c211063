"""Tells listeners when a call of an outermost module returns.

The wrapper takes itself away while it runs, so inner modules cost nothing and a compiled model never meets it. It
cannot wrap `Module.__call__`, whose code the stack tracer takes for a module's. Putting it back costs Python what it
has cached about every class of module, so it leaves for good once no listener needs it. But if a compiled function has
called a module through it, it stays, since that function would otherwise be compiled again.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol

import torch

from rankwise.capture import internals
from rankwise.capture.internals import transparent, uncompiled
from rankwise.capture.notices import optional


class ModelListener(Protocol):
    def needs_model_calls(self) -> bool:
        """Once it has said no, it hears of no more."""

    def model_returned(self, module: Any, first_parameter: Any, arguments: Any, options: dict[str, Any]) -> None: ...


_listeners: list[ModelListener] = []
_is_installed = _is_in_a_graph = False


def listen(listener: ModelListener) -> None:
    global _is_installed
    if not _is_installed:
        _wrap_module_calls()
        _is_installed = True
    _listeners.append(listener)


def _wrap_module_calls() -> None:
    original = internals.module_call()
    module_call, set_module_call = transparent(internals.module_call), transparent(internals.set_module_call)
    is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]

    @transparent
    @wraps(original)
    def call(module: Any, /, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            _stay()
            return original(module, *arguments, **options)
        if module_call() is not call or is_tracing():
            return original(module, *arguments, **options)
        set_module_call(original)
        if not _is_needed():
            return original(module, *arguments, **options)
        try:
            result = original(module, *arguments, **options)
        finally:
            if module_call() is original:
                set_module_call(call)
        _returned(module, arguments, options)
        return result

    set_module_call(call)


@internals.run_while_compiling
def _stay() -> bool:
    global _is_in_a_graph
    _is_in_a_graph = True
    return True


@uncompiled
def _is_needed() -> bool:
    global _is_installed
    _listeners[:] = [listener for listener in _listeners if listener.needs_model_calls()]
    _is_installed = bool(_listeners) or _is_in_a_graph
    return _is_installed


@uncompiled
def _returned(module: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """A module with no parameters is a transform or a loss, and no model."""
    try:  # a model may give these names a meaning of its own
        _, first_parameter = next(torch.nn.Module.named_parameters(module))
    except Exception:
        return
    for listener in list(_listeners):
        with optional("what the calls of a model show"):
            listener.model_returned(module, first_parameter, arguments, options)
