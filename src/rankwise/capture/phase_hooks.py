"""Tells a phase clock what the job is doing. No hook is on a collective, an operator or an inner module."""

import gc
import sys
from collections.abc import Callable
from functools import wraps
from threading import get_ident
from time import monotonic
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwise.capture import model_calls
from rankwise.capture.device_phases import BACKWARD_END, FIRST_FORWARD, LAST_BACKWARD
from rankwise.capture.internals import Patches, transparent, uncompiled
from rankwise.capture.notices import optional
from rankwise.capture.pauses import SAVES, wrap_in_imported
from rankwise.capture.phases import PhaseClock
from rankwise.capture.wrapping import is_wrapped, wrapped
from rankwise.records.step_log import Phase

# The job's models are the classes that it calls from outside any module in this many steps.
_STEPS_TO_FIND_MODELS = 3
_MOST_CALLS_TO_FIND_MODELS = 500
_LOADER, _FORWARD, _BACKWARD = int(Phase.LOADER), int(Phase.FORWARD), int(Phase.BACKWARD)


class PhaseHooks:
    def __init__(self, clock: PhaseClock, on_device: Callable[[Any], None]) -> None:
        """`on_device` gets the device of each model that is found."""
        self._clock, self._on_device = clock, on_device
        self.mark_device: Callable[[int], None] | None = None  # gets the moments of `DevicePhases`
        self._patches = Patches()
        self._handles: list[Any] = []
        self._is_installed = self._sees_compiler = False
        self._steps = self._model_calls = self._imported = 0
        self._saves = dict(SAVES)  # those that are not wrapped yet
        self._collection_began = 0.0
        self._before_compiling: int | None = None

    def install(self) -> None:
        self._is_installed = True
        with optional("the time in forward passes"):
            model_calls.listen(self)
        self._time_backward()
        self._time_optimizers()
        self._time_loaders()
        self._time_evaluation()
        gc.callbacks.append(self._time_collection)
        self._time_libraries()

    def uninstall(self) -> None:
        self._is_installed = False
        self._patches.undo()
        while self._handles:
            self._handles.pop().remove()
        gc.callbacks.remove(self._time_collection)

    def step_ended(self) -> None:
        self._steps += 1
        if len(sys.modules) != self._imported:
            self._time_libraries()

    def needs_model_calls(self) -> bool:
        is_early = self._steps < _STEPS_TO_FIND_MODELS and self._model_calls < _MOST_CALLS_TO_FIND_MODELS
        return self._is_installed and is_early

    def model_returned(self, module: Any, first_parameter: Any, *_: Any) -> None:
        kind: Any = type(module)
        self._model_calls += 1
        self._on_device(first_parameter.device)
        if is_wrapped(kind.__call__) or isinstance(module, torch.fx.GraphModule):  # which replaces its own `__call__`
            return

        # torch.fx and others patch the base class for a while, so it is looked up on each call.
        @transparent
        def call(self: Any, /, *arguments: Any, **options: Any) -> Any:
            return super(kind, self).__call__(*arguments, **options)  # type: ignore[misc]

        function = vars(kind).get("__call__", call)
        self._patches.replace(kind, "__call__", wrapped(function, self._begin_forward, self._clock.end_pass))

    def _begin_forward(self) -> bool:
        has_gradients = torch.is_grad_enabled()
        if not self._clock.begin_pass(_FORWARD, has_gradients):
            return False
        if not has_gradients:
            self._clock.saw_no_grad()
        if self.mark_device:
            self.mark_device(FIRST_FORWARD)
        return True

    def _time_backward(self) -> None:
        def begin() -> bool:
            if (began := self._clock.begin_pass(_BACKWARD, True)) and self.mark_device:
                self.mark_device(LAST_BACKWARD)
            return began

        def end(_: object) -> None:
            if self.mark_device:
                self.mark_device(BACKWARD_END)
            self._clock.end_pass()

        self._patches.replace(torch.autograd, "backward", wrapped(torch.autograd.backward, begin, end))

    def _time_optimizers(self) -> None:
        def hook_for(method: Callable[[], None]) -> Callable[..., None]:
            @transparent
            def hook(*_: Any) -> None:
                if not is_dynamo_compiling():
                    method()

            return hook

        self._handles.append(register_optimizer_step_pre_hook(hook_for(uncompiled(self._clock.begin_update))))
        self._handles.append(register_optimizer_step_post_hook(hook_for(uncompiled(self._clock.end_update))))

    def _time_loaders(self) -> None:
        """Making an iterator starts the workers, and shows the iterator's class."""
        loader = torch.utils.data.DataLoader
        make_iterator = wrapped(loader.__iter__, self._begin_loading, self._clock.end_pass)

        @wraps(loader.__iter__)
        def iterate(*arguments: Any) -> Any:
            kind = type(iterator := make_iterator(*arguments))
            base: Any = next(base for base in kind.__mro__ if "__next__" in vars(base))
            if base.__module__.startswith("torch") and not is_wrapped(base.__next__):
                self._patches.replace(
                    base, "__next__", wrapped(base.__next__, self._begin_loading, self._clock.end_pass)
                )
            return iterator

        self._patches.replace(loader, "__iter__", uncompiled(iterate))
        # This is for iterators that exist already. It draws from no generator of the job's.
        iter(loader([], generator=torch.Generator()))  # type: ignore[arg-type]

    def _begin_loading(self) -> bool:
        return self._clock.begin_pass(_LOADER, False)

    def _time_evaluation(self) -> None:
        switch, begin = torch.nn.Module.eval, uncompiled(self._clock.begin_evaluation)

        @transparent
        @wraps(switch)
        def evaluate(self: Any) -> Any:
            if not torch.compiler.is_compiling() and self.training:
                begin()
            return switch(self)

        self._patches.replace(torch.nn.Module, "eval", evaluate)

    @uncompiled
    def _time_collection(self, phase: str, _: object) -> None:
        if phase == "start":
            self._collection_began = monotonic()
        elif self._collection_began:
            self._clock.collected(monotonic() - self._collection_began)

    def _time_libraries(self) -> None:
        """Those that save and compile are wrapped once the job has imported them."""
        self._imported = len(sys.modules)
        for event in wrap_in_imported(self._patches, self._saves, self._as_save):
            del self._saves[event]
        if not self._sees_compiler and "torch._dynamo.callback" in sys.modules:
            self._sees_compiler = True
            with optional("the time in compiling"):
                self._patches.on_compiling(self._begin_compiling, self._end_compiling)

    def _as_save(self, _: str, function: Callable[..., Any]) -> Callable[..., Any]:
        clock = self._clock

        @wraps(function)
        def save(*arguments: Any, **options: Any) -> Any:
            if clock.thread != get_ident():
                return function(*arguments, **options)
            previous = clock.switch(Phase.SAVE)
            try:
                return function(*arguments, **options)
            finally:
                clock.switch(previous)

        return uncompiled(save)

    def _begin_compiling(self) -> None:
        if self._clock.thread == get_ident() and self._before_compiling is None:
            self._before_compiling = self._clock.switch(Phase.COMPILE)

    def _end_compiling(self) -> None:
        if self._clock.thread == get_ident() and self._before_compiling is not None:
            self._clock.switch(self._before_compiling)
            self._before_compiling = None
