"""Finds where the steps of an unmodified script end."""

import threading
import weakref
from collections.abc import Callable
from enum import IntEnum
from functools import wraps
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling

from rankwise.capture import internals, model_calls
from rankwise.capture.internals import transparent, uncompiled
from rankwise.capture.iterations import MOST_UPDATES, Iteration, IterationFinder
from rankwise.capture.notices import optional
from rankwise.capture.passes import mark_generation
from rankwise.capture.tracker import tracker
from rankwise.capture.wrapping import is_wrapped, wrapped

# After this many calls of others in a row, the leader has been retired.
_MOST_PASSED_OVER = 16
# ZeRO steps its optimiser once for each group of parameters, or for each billion of them on a rank.
_MOST_CALLS_IN_AN_UPDATE = 256
_MOST_TRIAL_UPDATES = 2
_ROLLOUT = "rollout"


class Sign(IntEnum):
    """What marks a step. A better sign replaces a worse one as soon as the job shows it."""

    NONE = 0
    FORWARD = 1  # a call of the outermost module returns
    BACKWARD = 2
    OPTIMIZER = 3
    FUNCTION = 4  # the one that the user named


# An enum's members are slow to look up, and these are needed in every step.
_BACKWARD, _OPTIMIZER = Sign.BACKWARD, Sign.OPTIMIZER


class StepListener(Protocol):
    def on_sign(self) -> None:
        """Steps are counted afresh, since those so far were not the job's."""

    def on_iteration(self, number: int, iteration: Iteration) -> None:
        """From now on a step is several updates, and that many such steps have passed."""

    def on_step(self) -> None: ...


class Boundaries:
    """Of several optimisers or models, the first to finish a call leads. The others' calls fall within its steps."""

    def __init__(self, listener: StepListener) -> None:
        self._listener = listener
        self.reset()

    def reset(self) -> None:
        self._sign, self._depth = Sign.NONE, 0
        self._rolled_out = False  # before the first update
        self._had_trial = False
        self._count_afresh()

    def _count_afresh(self) -> None:
        self._leader: Callable[[], Any] = lambda: None
        self._thread: int | None = None
        self._passed_over = self._updates = 0
        self._updates_in_a_step = 1
        self._finder = IterationFinder()
        self._updated: set[int] = set()  # the parameters that the leader has stepped since the last backward pass

    @property
    def unit(self) -> int:
        """What counts as a step, as a number that is the same on every rank and only ever rises."""
        return self._sign * (MOST_UPDATES + 1) + self._updates_in_a_step

    def watch_training(self) -> None:
        with optional("steps that only call a model, unless you give --step-function"):
            model_calls.listen(self)
        self._watch_backward()
        self._watch_optimizers()

    def as_step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Each call of the result is a step."""
        return self._ending(function, Sign.FUNCTION)

    @uncompiled
    def _saw(self, sign: Sign) -> None:
        if sign > self._sign and not tracker.is_capturing():
            self._sign = sign
            self._count_afresh()
            self._listener.on_sign()

    @uncompiled
    def _ended(self, sign: Sign, source: Any) -> None:
        # An optimiser inside another, or one for each parameter. And what a graph captures does not run.
        if self._depth or internals.in_backward() or tracker.is_capturing():
            return
        if sign > self._sign:
            self._saw(sign)
        if sign < self._sign:
            return
        if 0 < self._updates <= _MOST_TRIAL_UPDATES:
            self._forget_trial_update()
        # The profiler belongs to the thread that starts it.
        self._thread = self._thread or threading.get_ident()
        if self._thread != threading.get_ident() or not self._leads(sign, source):
            return
        if sign is _OPTIMIZER:
            self._end_update(source)
        else:
            self._listener.on_step()

    def _forget_trial_update(self) -> None:
        """A first optimiser that is gone after an update or two was a trial, which perhaps only this rank made."""
        if self._leader() is None and not self._had_trial:
            self._had_trial = True
            self._count_afresh()
            self._listener.on_sign()

    def _leads(self, sign: Sign, source: Any) -> bool:
        leader = self._leader()
        self._passed_over = 0 if leader is source else self._passed_over + 1
        if leader is None or self._passed_over > _MOST_PASSED_OVER:
            self._leader, self._passed_over = weakref.ref(source), 0
        elif leader is not source and sign is Sign.OPTIMIZER:
            self._finder.saw(id(source), self._updates)
        return self._leader() is source

    def _end_update(self, optimizer: Any) -> None:
        """Calls on different parameters, with no backward pass between them, are one update. It ends with the first."""
        parameter = id(next((group["params"][0] for group in optimizer.param_groups if group["params"]), None))
        if 0 < len(self._updated) < _MOST_CALLS_IN_AN_UPDATE and parameter not in self._updated:
            self._updated.add(parameter)
            return
        self._updated = {parameter}
        if self._rolled_out and not self._updates:
            self._finder.saw(_ROLLOUT, 0)
        self._updates += 1
        iteration = self._finder.agreed
        if iteration and iteration.updates != self._updates_in_a_step and not self._updates % iteration.updates:
            self._updates_in_a_step = iteration.updates
            self._listener.on_iteration(self._updates // iteration.updates, iteration)
        elif not self._updates % self._updates_in_a_step:
            self._listener.on_step()

    def model_returned(self, module: Any, _: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        # A model that is evaluated has been put into evaluation mode. One that acts or samples usually has not.
        if module.training and not torch.is_grad_enabled() and not internals.in_backward():
            if self._updates:
                self._finder.saw(_ROLLOUT, self._updates)
            else:
                self._rolled_out = True
        if self._sign <= Sign.FORWARD:
            mark_generation(arguments, options)
            self._ended(Sign.FORWARD, module)

    def needs_model_calls(self) -> bool:
        """Not once the job trains with no rollouts."""
        if self._sign is Sign.BACKWARD:
            return False
        return not self._updates or self._finder.is_following(_ROLLOUT, self._updates)

    def _watch_backward(self) -> None:
        original = torch.autograd.backward

        @transparent
        @wraps(original)
        def backward(*arguments: Any, **options: Any) -> None:
            original(*arguments, **options)
            if not is_dynamo_compiling():
                self._updated.clear()
                if self._sign <= _BACKWARD:
                    self._ended(_BACKWARD, original)

        torch.autograd.backward = backward

    def _watch_optimizers(self) -> None:
        """PyTorch's own step hooks run inside its annotation of the step, where a profiler cannot start or stop."""

        def made(_: None, optimizer: Any, *__: Any) -> None:
            kind = type(optimizer)
            if not is_wrapped(kind.step):
                kind.step = self._ending(kind.step, Sign.OPTIMIZER)
            self._saw(Sign.OPTIMIZER)

        for name in ("__init__", "__setstate__"):
            internals.Patches().around(torch.optim.Optimizer, name, after=made)

    def _ending(self, function: Callable[..., Any], sign: Sign) -> Any:
        """Wraps a step function, or an optimiser's `step`. Only the outermost call counts, and only if it returns."""

        def enter() -> bool:
            if sign > self._sign:
                self._saw(sign)
            self._depth += 1
            return True

        def leave(arguments: tuple[Any, ...] | None) -> None:
            self._depth -= 1
            if arguments is not None:
                self._ended(sign, arguments[0] if sign is _OPTIMIZER else function)

        return wrapped(function, enter, leave)
