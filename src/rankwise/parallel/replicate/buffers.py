"""Keeps buffers, such as BatchNorm's statistics, at the first rank's values.

DDP broadcasts them before a forward pass that follows a training one. This does so as soon as that one's gradients
are reduced, if that comes first. Every forward pass then sees what it would under DDP, and after a step any one rank
can evaluate or save by itself.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from rankwise.parallel.replicate import internals
from rankwise.parallel.replicate.internals import ReplicatedGroup


class BufferSync:
    def __init__(self, model: nn.Module, modules: list[nn.Module], mesh: DeviceMesh, group: ReplicatedGroup) -> None:
        self._modules, self._mesh, self._group = modules, mesh, group
        self._due = False  # a training pass has run since the last broadcast
        self._due_before_forward = False  # and that was the latest pass, with its gradients to be reduced
        model.register_forward_pre_hook(torch.compiler.disable(self._before_forward))
        group.after_reduction = self._broadcast_if_due

    def _before_forward(self, *_: Any) -> None:
        if internals.in_backward():  # it is being run again for a backward pass
            return
        if self._due_before_forward:
            self._broadcast_if_due()
        self._due |= torch.is_grad_enabled()
        self._due_before_forward = torch.is_grad_enabled() and self._group.reduces

    def _broadcast_if_due(self) -> None:
        if self._due:
            buffers = dict.fromkeys(each for module in self._modules for each in module.buffers(recurse=False))
            local = [each.to_local() if isinstance(each, DTensor) else each for each in buffers]
            # Through `data`, or a backward pass that is still to come would refuse the buffers that it saved.
            with torch.inference_mode():
                internals.broadcast([each.data for each in local if each.numel()], self._mesh)
        self._due = False
