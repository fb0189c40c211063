"""What a worker takes over from the thread that it works for."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rankwise.core.threads import openmp


class Inheritance:
    """Made on the calling thread. With the shim it is all of ATen's state, and otherwise grad mode and autocast."""

    def __init__(self, shim: ctypes.PyDLL | None) -> None:
        self._shim, self._state = shim, shim and shim.capture()
        self._modes = (torch.is_inference_mode_enabled(), torch.is_grad_enabled())
        self._autocast = (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"))

    @contextmanager
    def taken_over(self) -> Iterator[None]:
        if self._shim:
            guard = self._shim.enter(self._state)
            try:
                torch.set_autocast_cache_enabled(False)  # nothing would clear this thread's
                yield
            finally:
                self._shim.leave(guard)
            return
        with torch.inference_mode(self._modes[0]), torch.set_grad_enabled(self._modes[1]):
            # The pool's threads do nothing else, so these need no undoing.
            torch.set_autocast_enabled("cpu", self._autocast[0])
            torch.set_autocast_dtype("cpu", self._autocast[1])
            torch.set_autocast_cache_enabled(False)
            yield

    def close(self) -> None:
        if self._shim:
            self._shim.release(self._state)


def use_threads(count: int) -> None:
    """For operators on this thread alone, unlike `torch.set_num_threads`."""
    if torch.get_num_threads() != count:  # asking also makes torch set up a new thread now, and not over this
        for function in filter(None, map(openmp, ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"))):
            function(count)
