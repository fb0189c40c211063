"""Asks torch what is watching the calling thread. It uses private APIs, and torch must have been imported."""

import sys


def is_profiling() -> bool:
    """For this thread. A profiler that takes all threads does not count."""
    return sys.modules["torch"]._C._autograd._profiler_enabled()


def is_intercepted() -> bool:
    """Whether a mode, a transform, a tracer or forward-mode autograd sees each operator."""
    torch = sys.modules["torch"]
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )
