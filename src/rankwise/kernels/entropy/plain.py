"""The custom operators of cross-entropy."""

from typing import Any

from torch import Tensor

from rankwise.kernels.common import accumulator, as_rows, check_shape, fresh
from rankwise.kernels.entropy.loss import Loss, Options
from rankwise.kernels.operators import operator


def outputs(like: Tensor, target: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """The loss, and for each row its largest logit and the log of its sum from there."""
    wide = accumulator(like.dtype)
    return like.new_empty(target.shape if reduction == "none" else (), dtype=wide), like.new_empty(
        (*target.shape, 2), dtype=wide
    )


@operator("cross_entropy")
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor]:
    check_shape("cross_entropy", "target", target, logits.shape[:-1])
    loss = Loss(logits, logits.shape[-1], target, weight, Options(ignore_index, reduction, label_smoothing, z_loss))
    losses, statistics = outputs(logits, target, "none")
    loss.forward(as_rows(logits), losses.view(-1), statistics)
    return loss.reduced(losses), statistics


@operator("cross_entropy_backward")
def _gradient(
    grad: Tensor,
    statistics: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
) -> Tensor:
    loss = Loss(logits, logits.shape[-1], target, weight, Options(ignore_index, reduction, label_smoothing, z_loss))
    result = fresh(logits.shape, logits)
    loss.backward(as_rows(logits), statistics.contiguous(), grad, result)
    return result


@cross_entropy.register_fake
def _(
    logits: Tensor, target: Tensor, weight: Any = None, ignore_index: int = 0, reduction: str = "mean", *_: Any
) -> Any:
    return outputs(logits, target, reduction)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[3:]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *inputs[:3])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _gradient(grad, *ctx.saved_tensors, *ctx.options), *[None] * 6


_gradient.register_fake(lambda grad, statistics, logits, *_: logits.new_empty(logits.shape))
cross_entropy.register_autograd(_backward, setup_context=_save)
