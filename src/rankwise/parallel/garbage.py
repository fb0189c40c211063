"""Makes every rank collect its garbage at the same steps, so that the pauses overlap instead of adding up."""

import gc
import os
from typing import Self

import torch

from rankwise.capture.internals import marker
from rankwise.parallel.errors import ParallelError
from rankwise.records.trace_notes import SYNCHRONIZED_GC


class SynchronizedGC:
    """What `synchronize_gc` returns. `close()`, or the end of a `with` block, gives collection back to Python."""

    def __init__(self, optimizer: torch.optim.Optimizer | None, every: int) -> None:
        self._every, self._steps, self._open = every, 0, True
        after_step = torch.compiler.disable(lambda *_: self.step())
        self._hook = None if optimizer is None else optimizer.register_step_post_hook(after_step)
        self._was_enabled = gc.isenabled()
        gc.disable()
        # A data loader's worker takes no steps, and would never collect.
        os.register_at_fork(after_in_child=self.close)
        gc.collect()

    def step(self) -> None:
        """Ends a step. Its own garbage goes at once, which is quick, so tensors in cycles do not pile up."""
        if self._open:
            self._steps += 1
            with marker(SYNCHRONIZED_GC):
                gc.collect(0 if self._steps % self._every else 2)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
        if self._open and self._was_enabled:
            gc.enable()
        self._open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def synchronize_gc(optimizer: torch.optim.Optimizer | None = None, *, every: int = 100) -> SynchronizedGC:
    """Turn automatic collection off, and collect in full after each `every` steps. Call it on every rank.

    A step ends with `optimizer.step()`. With no optimiser, call `step()` on the result.
    """
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise ParallelError(
            f"synchronize_gc takes an optimiser, not {type(optimizer).__name__}. Give the interval as every=, or leave "
            "the optimiser out and call step() on the result."
        )
    if type(every) is not int or every < 1:
        raise ParallelError(f"every is a whole number of steps from 1, not {every!r}.")
    return SynchronizedGC(optimizer, every)
