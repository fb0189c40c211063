"""Applies PyTorch's `replicate` unit by unit, and gives the ranks one starting point."""

import hashlib
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

from rankwise.core.text import numbered
from rankwise.parallel.errors import ParallelError
from rankwise.parallel.replicate import internals
from rankwise.parallel.replicate.buffers import BufferSync
from rankwise.parallel.replicate.internals import ReplicatedGroup
from rankwise.parallel.replicate.originals import forward_originals
from rankwise.parallel.replicate.overrides import override_for
from rankwise.parallel.replicate.units import unclaimed, units

_Model = TypeVar("_Model", bound=nn.Module)


def apply_replicate(
    model: _Model,
    mesh: DeviceMesh,
    mp_policy: MixedPrecisionPolicy | None = None,
    *,
    unit_bytes: int = 25 << 20,
    broadcast_buffers: bool = True,
) -> _Model:
    """Replicate `model` over a one-dimensional `mesh`, in place. Every rank starts from the first rank's values.

    Apply tensor parallelism, checkpointing, compilation and any `fully_shard` of submodules first. Blocks are
    grouped until they have `unit_bytes`. With `broadcast_buffers`, buffers follow the first rank's, as under DDP.
    """
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ParallelError(f'apply_replicate takes a one-dimensional mesh, such as mesh["dp"], not {mesh!r}.')
    if isinstance(model, FSDPModule):
        raise ParallelError(
            f"{type(model).__name__} is sharded or replicated already. Use those on its submodules only."
        )
    modules = list(dict.fromkeys(unclaimed(model)))
    waits = any(each.is_meta for each in _tensors(modules))
    _check_alike(modules, mesh)
    originals = {
        (module, name): parameter
        for module in modules
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    }
    groups: list[ReplicatedGroup] = []
    for unit in [*units(model, unit_bytes), list[nn.Module]([model])]:
        groups += internals.replicate_unit(unit, mesh, mp_policy or MixedPrecisionPolicy())
    forward_originals(groups, originals)
    override_for(groups)

    def after_forward(_module: nn.Module, _args: Any, output: Any) -> None:
        if internals.in_backward():  # it is being run again for a backward pass
            return
        if not isinstance(output, torch.Tensor) and hasattr(output, "__dict__"):  # FSDP2 does not look into objects
            internals.watch_for_backward(model, vars(output))
        for group in groups:
            group.hide_stand_ins()

    def start(*_: Any) -> None:
        hook.remove()
        _broadcast(modules, mesh)

    model.register_forward_hook(torch.compiler.disable(after_forward), always_call=True)
    if broadcast_buffers and groups:
        BufferSync(model, modules, mesh, groups[-1])
    if waits:
        hook = model.register_forward_pre_hook(torch.compiler.disable(start), prepend=True)
    else:
        _broadcast(modules, mesh)
    return model


def _tensors(modules: list[nn.Module]) -> list[torch.Tensor]:
    found = dict.fromkeys(each for own in modules for each in (*own.parameters(False), *own.buffers(False)))
    return [internals.local_of(tensor) for tensor in found]


def _check_alike(modules: list[nn.Module], mesh: DeviceMesh) -> None:
    """Or the ranks would hang, or mix up their gradients."""
    if mesh.size() == 1:
        return
    own = [(tuple(each.shape), each.dtype) for each in _tensors(modules)]
    own += [(each.requires_grad,) for module in modules for each in module.parameters(False)]  # type: ignore[misc]
    digests: list[Any] = [None] * mesh.size()
    dist.all_gather_object(digests, hashlib.sha256(repr(own).encode()).digest(), mesh.get_group())
    if odd := [rank for rank, each in zip(mesh.mesh.tolist(), digests, strict=True) if each != digests[0]]:
        raise ParallelError(
            f"The model on {numbered('rank', odd)} differs from the first rank's in its shapes, dtypes or frozen "
            "parameters. Build the same one on every rank of the mesh."
        )


@torch.no_grad()
def _broadcast(modules: list[nn.Module], mesh: DeviceMesh) -> None:
    tensors = [each.detach() for each in _tensors(modules) if each.numel()]
    if any(each.is_meta for each in tensors):
        raise ParallelError("The model is still on the meta device. Call to_empty() and initialise it first.")
    internals.broadcast(tensors, mesh)
