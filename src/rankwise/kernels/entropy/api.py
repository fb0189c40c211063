"""The losses as functions: their checks, autocast and the result's dtype."""

import torch
from torch import Tensor

from rankwise.core.text import listing
from rankwise.kernels.common import KernelError, autocasts, check_shape, check_tensors, lowered
from rankwise.kernels.entropy import linear, plain


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """As `F.cross_entropy` for class indices, but the classes are the last dimension.

    `z_loss` times the square of each row's log-sum-exp is added, whatever its class's weight. The result has the
    logits' dtype, or float32 under autocast, unless `dtype` is given.
    """
    check_tensors("cross_entropy", logits, target=target, weight=weight)
    _check("cross_entropy", logits, logits.shape[-1], target, weight, reduction, label_smoothing, z_loss)
    reduction, count = _counted_apart(target, weight, ignore_index, reduction)
    loss = plain.cross_entropy(logits, target, weight, ignore_index, reduction, label_smoothing, z_loss)[0]
    loss = loss if count is None else loss / count
    return loss.to(dtype or (torch.float32 if autocasts(logits) else logits.dtype))


def linear_cross_entropy(
    x: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(x, linear_weight, linear_bias), target, weight, ...)`, a few rows of logits at a time."""
    name = "linear_cross_entropy"
    check_tensors(name, x, linear_weight=linear_weight, target=target, linear_bias=linear_bias, weight=weight)
    if linear_weight.dim() != 2 or linear_weight.shape[1] != x.shape[-1]:
        raise KernelError(f"{name}'s linear_weight must be classes by {x.shape[-1]}, not {tuple(linear_weight.shape)}.")
    check_shape(name, "linear_bias", linear_bias, linear_weight.shape[:1])
    _check(name, x, linear_weight.shape[0], target, weight, reduction, label_smoothing, z_loss)
    dtype = dtype or (torch.float32 if autocasts(x) else x.dtype)
    layer = [None if each is None else lowered(each) for each in (x, linear_weight, linear_bias)]
    dtypes = {each.dtype for each in layer if each is not None}
    if len(dtypes) > 1:
        raise KernelError(f"{name}'s input and layer must have one dtype, not {listing(sorted(map(str, dtypes)))}.")
    # Without a loss scale, which only the backward pass knows, float16 gradients would underflow.
    early = torch.is_grad_enabled() and reduction != "none" and torch.float16 not in dtypes
    wanted = [early and each is not None and each.requires_grad for each in layer]
    reduction, count = _counted_apart(target, weight, ignore_index, reduction)
    options = (ignore_index, reduction, label_smoothing, z_loss)
    loss = linear.linear_cross_entropy(layer[0], layer[1], target, layer[2], weight, *options, wanted)[0]
    return (loss if count is None else loss / count).to(dtype)


def _counted_apart(
    target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str
) -> tuple[str, Tensor | None]:
    """For DTensors, a mean is the ranks' sums over all their rows. With class weights the rows are gathered."""
    if reduction != "mean" or weight is not None or not hasattr(target, "placements"):
        return reduction, None
    return "sum", (target != ignore_index).sum()


def _check(
    name: str,
    x: Tensor,
    classes: int,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    smoothing: float,
    z_loss: float,
) -> None:
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise KernelError(f"{name} takes class indices, not {target.dtype}. For probabilities, use F.cross_entropy.")
    if tuple(target.shape) != tuple(x.shape[:-1]):
        raise KernelError(
            f"{name}'s target has the shape {tuple(target.shape)}, and must have {tuple(x.shape[:-1])}: the classes "
            "are the last dimension."
        )
    check_shape(name, "weight", weight, (classes,))
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise KernelError(f"{name} has no gradient for the class weights. Detach them.")
    if reduction not in ("mean", "sum", "none"):
        raise KernelError(f"{name}'s reduction is mean, sum or none, not {reduction!r}.")
    if not (0 <= smoothing <= 1 and z_loss >= 0 and classes > 0):
        raise KernelError(f"{name} needs a label_smoothing from 0 to 1, a z_loss of 0 or more, and at least one class.")
