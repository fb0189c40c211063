"""Variances and norms over sharded dimensions, from a few numbers for each result."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from rankwise.parallel.internals import NormPartial, Op, StridedShard, all_gather, collectives, local_as, name_of, wrap
from rankwise.parallel.rules.algebra import OpCall

_BLOCK = 1 << 16  # elements; what is made from them stays in a CPU's cache
_ROW = 1 << 10  # a float32 norm of more loses digits on a CPU


class _Reduction:
    def __init__(self, tensor: DTensor, call: OpCall) -> None:
        given = call.get("dim")
        count = max(tensor.ndim, 1)
        dims = {each % count for each in given or range(count) if -count <= each < count}
        if given and len(dims) < len(given):
            raise IndexError(f"dim must name different dimensions from {-count} to {count - 1}, not {given}.")
        self.dims = sorted(dims) if tensor.ndim else []
        self._tensor, self._keeps = tensor, bool(call.get("keepdim"))
        self._placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
        self.local = local_as(tensor, self._placements)
        self.across = [at for at, each in enumerate(self._placements) if getattr(each, "dim", None) in self.dims]

    def result(self, kept: Tensor, placement: Placement) -> DTensor:
        """From a local result that has kept its dimensions."""
        gone = [] if self._keeps else self.dims
        shape = [1 if at in self.dims else size for at, size in enumerate(self._tensor.shape) if at not in gone]
        placements = [
            placement if at in self.across else _moved(each, gone) for at, each in enumerate(self._placements)
        ]
        return wrap(kept.squeeze(gone), self._tensor.device_mesh, placements, shape)


def _moved(placement: Any, gone: list[int]) -> Placement:
    if placement.is_replicate():
        return placement
    dim = placement.dim - sum(each < placement.dim for each in gone)
    return StridedShard(dim, split_factor=placement.split_factor) if isinstance(placement, StridedShard) else Shard(dim)


def _in_blocks(x: Tensor, dims: list[int], sums: Callable[..., Tensor], *kept: Tensor) -> Tensor:
    """`sums` gives stacked sums over `dims`. Only an ordinary CPU tensor gains from being taken in blocks."""
    if type(x) is not Tensor or not x.is_cpu or x.numel() <= 2 * _BLOCK:
        return sums(x, *kept).double()
    axis = next((at for at, size in enumerate(x.shape) if size >= 8), x.dim() - 1)
    step = max(_BLOCK * x.shape[axis] // x.numel(), 8)
    if axis in dims:
        total = sums(x.narrow(axis, 0, 0), *kept).double()
        for block in x.split(step, axis):
            total += sums(block, *kept)
        return total
    return torch.cat(
        [sums(*own) for own in zip(*(each.split(step, axis) for each in (x, *kept)), strict=True)], axis + 1
    ).double()


def _moments(x: Tensor, dims: list[int]) -> Tensor:
    """The count, the mean and the squares about it. A rough mean is taken off first, so a large one costs no digits."""
    count = math.prod(x.shape[each] for each in dims)
    rough = x.sum(dims, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32)) / max(count, 1)

    def sums(block: Tensor, centre: Tensor) -> Tensor:
        rest = block - centre
        return torch.stack([rest.sum(dims, keepdim=True), rest.square_().sum(dims, keepdim=True)])

    first, second = _in_blocks(x, dims, sums, rough)
    shift = first / max(count, 1)
    return torch.stack([torch.full_like(shift, count), rough + shift, second - first * shift])


def variance(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    call, tensor = OpCall(op, args, kwargs), args[0]
    own = _Reduction(tensor, call)
    correction = 1 if call.get("correction") is None else call.get("correction")
    if not own.across or not tensor.is_floating_point():
        whole = [
            Replicate() if at in own.across or each.is_partial() else each for at, each in enumerate(tensor.placements)
        ]
        found = op(local_as(tensor, whole), own.dims or None, correction=correction, keepdim=True)
    else:
        moments = _moments(own.local, own.dims)
        for at in own.across:
            gathered = all_gather(moments[None], 0, (tensor.device_mesh, at))
            counts, means, squares = collectives.wait_tensor(gathered).unbind(1)
            count = counts.sum(0)
            mean = (counts * means).sum(0) / count.clamp(min=1)
            moments = torch.stack([count, mean, (squares + counts * (means - mean).square()).sum(0)])
        spread = moments[2].clamp(min=0) / (moments[0] - correction).clamp(min=0)
        found = (spread.sqrt() if name_of(op).startswith("std") else spread).to(tensor.dtype)
        if name_of(op).endswith("mean"):
            found = (found, moments[1].masked_fill(moments[0] == 0, math.nan).to(tensor.dtype))
    return (
        tuple(own.result(each, Replicate()) for each in found)
        if isinstance(found, tuple)
        else own.result(found, Replicate())
    )


def vector_norm(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> DTensor:
    """Nothing is exchanged until the result is needed whole."""
    call = OpCall(op, args, kwargs)
    own, order, dtype = _Reduction(args[0], call), call.get("ord"), call.get("dtype")
    placement = Partial("sum") if order == 0 else NormPartial(order)
    if math.isinf(order):
        placement = Partial("max" if order > 0 else "min")
    elif own.across and (dtype or own.local.dtype) == torch.float16:  # whose squares overflow from 256 on
        wide = own.result(_local_norm(op, own, order, torch.float32), placement)
        whole = [Replicate() if each.is_partial() else each for each in wide.placements]
        return wrap(local_as(wide, whole).half(), wide.device_mesh, whole, wide.shape)
    return own.result(_local_norm(op, own, order, dtype), placement)


def _local_norm(op: Op, own: _Reduction, order: float, dtype: torch.dtype | None) -> Tensor:
    x = own.local
    if own.across and not all(x.shape[each] for each in own.dims):
        empty = op(x, 2, own.dims, True, dtype=dtype)
        return empty if order >= 0 else empty + math.inf
    if (
        order in (1, 2)
        and dtype is None
        and _is_large(x)
        and not (order == 2 and len(own.dims) == x.dim() and x.is_contiguous())
    ):
        powers = _in_blocks(
            x, own.dims, lambda block: (block * block if order == 2 else block.abs()).sum(own.dims, True)[None]
        )
        return powers[0].pow(1 / order).to(x.dtype)
    if order == 2 and dtype is None and _is_large(x):
        rows, rest = x.view(-1).split_with_sizes([x.numel() // _ROW * _ROW, x.numel() % _ROW])
        parts = torch.cat([op(rows.view(-1, _ROW), 2, [1]), rest])
        return op(parts, 2, dtype=torch.float64).to(x.dtype).view([1] * x.dim())
    return op(x, order, own.dims or None, True, dtype=dtype)


def _is_large(x: Tensor) -> bool:
    return type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and x.numel() > _BLOCK
