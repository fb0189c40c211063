"""The private PyTorch APIs that the fused collectives use on GPUs."""

from types import ModuleType
from typing import Any

import torch


def communicator_address(group: Any, device: torch.device) -> int:
    """Of the group's `ncclComm_t`, which exists only after its first collective."""
    return group._get_backend(device)._comm_ptr()


def symmetric_memory() -> ModuleType:
    import torch.distributed._symmetric_memory as module

    return module
