"""The private PyTorch APIs that the kernels use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def assert_on_device(condition: Tensor, message: str) -> None:
    """On a GPU this fails the stream without waiting for it, as PyTorch's own kernels do for a bad index."""
    torch._assert_async(condition, message)


def version_of(tensor: Tensor) -> int | None:
    """It rises with every change in place. None where PyTorch keeps no count."""
    return None if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version


def has_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()


def in_forward_mode() -> bool:
    """Whether forward-mode autograd is on."""
    return forward_ad._current_level >= 0


def profiler_running() -> bool:
    return torch.autograd.profiler._is_profiler_enabled
