"""Gradient clipping for parameters on any mix of meshes, and across pipeline stages."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from rankwise.parallel.errors import ParallelError
from rankwise.parallel.internals import norms_of


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *,
    pp_mesh: DeviceMesh | None = None,
) -> Tensor:
    """As PyTorch's. Every rank calls it, and gets the whole model's norm as a plain tensor.

    A gradient that is not a DTensor counts as the same on all ranks of a stage. `pp_mesh` joins the stages.
    """
    order = float(norm_type)
    if not order > 0:
        raise ParallelError(f"norm_type must be above 0, not {norm_type}.")
    given = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
    grads = [each.grad for each in given if each.grad is not None]
    alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)  # by the groups over which they are sharded
    for grad in grads:
        groups: list[Any] = []
        if isinstance(grad, DTensor):
            mesh, placements = (
                grad.device_mesh,
                [Replicate() if each.is_partial() else each for each in grad.placements],
            )
            groups = [mesh.get_group(at) for at, each in enumerate(placements) if not each.is_replicate()]
            grad = grad.redistribute(mesh, placements).to_local()
        alike[tuple(groups)].append(grad)
    device = grads[0].device if grads else torch.device(pp_mesh.device_type if pp_mesh else "cpu")
    total = torch.zeros((), dtype=torch.float64, device=device)
    for own, tensors in alike.items():
        part = _joined(_power(tensors, order, device), own, order)
        total = torch.maximum(total, part) if math.isinf(order) else total + part
    total = _joined(total, pp_mesh.get_all_groups() if pp_mesh else (), order)
    norm = (total if math.isinf(order) else total ** (1 / order)).float()
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"The gradients' norm is {norm.item()}, so they cannot be clipped.")
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for grad in grads:
        local = grad.to_local() if isinstance(grad, DTensor) else grad
        local.mul_(factor.to(local.device))
    return norm


def _power(tensors: list[Tensor], order: float, device: torch.device) -> Tensor:
    """The sum of the values' powers, or for an infinite order the largest."""
    norms = [torch.zeros((), dtype=torch.float64, device=device)]
    # The gradient of a table on disk has no elements, but a norm.
    for each in tensors:
        if type(each) is not Tensor and not each.numel():
            norms.append(torch.linalg.vector_norm(each, order).to(device, torch.float64))
    for dtype, place in dict.fromkeys((each.dtype, each.device) for each in tensors):
        if own := [each for each in tensors if (each.dtype, each.device) == (dtype, place) and each.numel()]:
            found = norms_of(own, order, dtype=torch.promote_types(dtype, torch.float32))
            norms.append(torch.linalg.vector_norm(torch.stack(found).to(device, torch.float64), order))
    return torch.stack(norms).max() if math.isinf(order) else torch.stack(norms).pow(order).sum()


def _joined(value: Tensor, groups: Iterable[Any], order: float) -> Tensor:
    for group in groups:
        if group.size() > 1:
            # A maximum over ranks can drop a NaN.
            value = value.nan_to_num(math.inf, math.inf) if math.isinf(order) else value
            dist.all_reduce(value, dist.ReduceOp.MAX if math.isinf(order) else dist.ReduceOp.SUM, group)
    return value
