"""Launches a Triton kernel on a tensor's own device."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: Any, *arguments: Any, **constants: Any) -> None:
    first: Tensor = arguments[0]
    with nullcontext() if first.is_cpu else torch.get_device_module(first.device).device(first.device):
        kernel[grid](*arguments, **constants)


def processors(device: torch.device) -> int:
    if device.type not in ("cuda", "xpu"):
        return 3  # the interpreter then has several programs, of unequal lengths
    own = torch.get_device_module(device).get_device_properties(device)
    return getattr(own, "multi_processor_count", None) or own.gpu_subslice_count
