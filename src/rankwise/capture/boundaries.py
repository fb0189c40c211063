"""Finds where the steps of an unmodified script end."""

import threading
import weakref
from collections.abc import Callable
from enum import IntEnum
from functools import wraps
from typing import Any

import torch

from rankwise.capture import internals
from rankwise.capture.internals import transparent, uncompiled

# A GAN steps its critic 5 times for each step of its generator. After this many, the leader has been retired.
_MOST_PASSED_OVER = 16


class Sign(IntEnum):
    """What marks a step. A better sign replaces a worse one as soon as the job shows it."""

    NONE = 0
    FORWARD = 1  # a call of the outermost module returns
    BACKWARD = 2
    OPTIMIZER = 3


class Boundaries:
    """Of several optimisers or models, the first to finish a call leads. The others' calls fall within its steps."""

    def __init__(self, on_sign: Callable[[], None], on_step: Callable[[], None]) -> None:
        self._on_sign, self._on_step = on_sign, on_step
        self._sign = Sign.NONE
        self._leader: Callable[[], Any] = lambda: None
        self._passed_over = self._depth = 0
        self._thread: int | None = None
        self._watch_modules()
        self._watch_backward()
        self._watch_optimizers()

    def reset(self) -> None:
        self._sign, self._leader, self._thread, self._depth = Sign.NONE, lambda: None, None, 0

    @uncompiled
    def _saw(self, sign: Sign) -> None:
        if sign > self._sign:
            self._sign, self._leader, self._thread = sign, lambda: None, None
            self._on_sign()

    @uncompiled
    def _ended(self, sign: Sign, source: Any) -> None:
        if self._depth or internals.in_backward():  # an optimiser inside another, or one for each parameter
            return
        self._saw(sign)
        # The profiler belongs to the thread that starts it.
        self._thread = self._thread or threading.get_ident()
        if sign < self._sign or self._thread != threading.get_ident():
            return
        leader = self._leader()
        self._passed_over = 0 if leader is source else self._passed_over + 1
        if leader is None or leader is source or self._passed_over > _MOST_PASSED_OVER:
            self._leader, self._passed_over = weakref.ref(source), 0
            self._on_step()

    def _watch_modules(self) -> None:
        """The wrapper takes itself away while it runs, so inner modules cost nothing and compilers never meet it.

        It cannot wrap `__call__`, whose code the profiler's stack tracer takes for a module's.
        """
        original = internals.module_call()

        @transparent
        @wraps(original)
        def call(module: Any, /, *arguments: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling() or internals.module_call() is not call:
                return original(module, *arguments, **options)
            internals.set_module_call(original)
            if self._sign > Sign.FORWARD:
                return original(module, *arguments, **options)
            try:
                result = original(module, *arguments, **options)
            finally:
                if internals.module_call() is original:
                    internals.set_module_call(call)
            if next(module.parameters(), None) is not None:  # not a transform or a loss
                self._ended(Sign.FORWARD, module)
            return result

        internals.set_module_call(call)

    def _watch_backward(self) -> None:
        original = torch.autograd.backward

        @transparent
        @wraps(original)
        def backward(*arguments: Any, **options: Any) -> None:
            original(*arguments, **options)
            if not torch.compiler.is_compiling():
                self._ended(Sign.BACKWARD, original)

        torch.autograd.backward = backward

    def _watch_optimizers(self) -> None:
        """PyTorch's own step hooks run inside its annotation of the step, where a profiler cannot start or stop."""
        optimizer_class: Any = torch.optim.Optimizer
        annotate = optimizer_class.profile_hook_step

        @uncompiled
        def enter() -> None:
            self._depth += 1

        @uncompiled
        def leave(optimizer: Any, finished: bool) -> None:
            self._depth -= 1
            if finished:
                self._ended(Sign.OPTIMIZER, optimizer)

        def watched(function: Callable[..., Any]) -> Callable[..., Any]:
            annotated = annotate(function)

            @transparent
            @wraps(annotated)
            def step(optimizer: Any, /, *arguments: Any, **options: Any) -> Any:
                enter()
                try:
                    result = annotated(optimizer, *arguments, **options)
                except BaseException:
                    leave(optimizer, False)
                    raise
                leave(optimizer, True)
                return result

            return step

        optimizer_class.profile_hook_step = staticmethod(watched)
        internals.Patches().around(optimizer_class, "__init__", after=lambda *_: self._saw(Sign.OPTIMIZER))
