"""Wraps a function of the job's own, in a way that compilers and picklers do not notice."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from torch.compiler import is_dynamo_compiling

from rankwise.capture.internals import transparent, uncompiled


@dataclass(frozen=True)
class _Hooks:
    """All that a wrapper holds of ours."""

    enter: Callable[[], bool]
    leave: Callable[[tuple[Any, ...] | None], None]

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a script's classes whole, for processes that may have no rankwise. This becomes None."""
        return type(None), ()


def wrapped(
    function: Callable[..., Any], enter: Callable[[], bool], leave: Callable[[tuple[Any, ...] | None], None]
) -> Any:
    """If `enter` returns true, `leave` follows the call. It gets the positional arguments, or None after an error.

    Neither runs for a call that has become part of a compiled graph.
    """
    hooks: _Hooks | None = _Hooks(uncompiled(enter), uncompiled(leave))

    @transparent
    @wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if is_dynamo_compiling() or hooks is None or not hooks.enter():
            return function(*arguments, **options)
        try:
            result = function(*arguments, **options)
        except BaseException:
            hooks.leave(None)
            raise
        hooks.leave(arguments)
        return result

    wrapper.rankwise_hooks = hooks  # type: ignore[attr-defined]
    return wrapper


def is_wrapped(function: Any) -> bool:
    return getattr(function, "rankwise_hooks", None) is not None
