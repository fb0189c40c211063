"""The custom operators of a linear layer with cross-entropy.

Where the loss is one number, the forward pass works out the gradients while it has each chunk's logits, and the
backward pass only scales them. Otherwise the backward pass makes the logits again.
"""

from typing import Any

import torch
from torch import Tensor

from rankwise.kernels.common import KernelError, accumulator, as_rows, check_shape, fresh
from rankwise.kernels.entropy.loss import Loss, Options
from rankwise.kernels.entropy.plain import outputs
from rankwise.kernels.operators import operator


def _chunk(rows: int, width: int) -> int:
    """As many logits as the layer has weights, so that adding to their gradient is a small part of the work."""
    return max(min(max(width, 256), -(-rows // 4)), 16)


def _sweep(
    layer: tuple[Tensor, Tensor, Tensor | None],
    target: Tensor,
    weight: Tensor | None,
    options: Options,
    grad: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and the gradients that are wanted. The others are empty."""
    x, matrix, bias = layer
    check_shape("linear_cross_entropy", "target", target, x.shape[:-1])
    rows, wide = as_rows(x), accumulator(x.dtype)
    loss = Loss(x, len(matrix), target, weight, options)
    losses, statistics = outputs(x, target, "none")
    grad = x.new_ones((), dtype=wide) if grad is None else grad.contiguous()
    for_x = fresh(x.shape if wanted[0] else (0,), x)
    for_matrix = fresh(matrix.shape if wanted[1] else (0,), x, wide).zero_()
    for_bias = x.new_zeros(len(matrix) * wanted[2], dtype=wide)
    chunk = _chunk(*rows.shape)
    room = fresh((min(chunk, len(rows)), len(matrix)), x)
    with torch.autocast(x.device.type, enabled=False):
        for first in range(0, len(rows), chunk):
            own = slice(first, first + chunk)
            logits = room[: len(rows[own])]
            if bias is None:
                torch.mm(rows[own], matrix.t(), out=logits)
            else:
                torch.addmm(bias, rows[own], matrix.t(), out=logits)
            loss.forward(logits, losses.view(-1), statistics, own)
            if any(wanted):
                loss.backward(logits, statistics, grad, logits, own)
            if wanted[0]:
                torch.mm(logits, matrix, out=for_x.view(rows.shape)[own])
            if wanted[1] and x.dtype == wide:
                for_matrix.addmm_(logits.t(), rows[own])
            elif wanted[1]:
                for_matrix += logits.t() @ rows[own]
            if wanted[2]:
                for_bias += logits.sum(0, dtype=wide)
    return loss.reduced(losses), for_x, for_matrix.to(x.dtype), for_bias.to(x.dtype)


@operator("linear_cross_entropy")
def linear_cross_entropy(
    x: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    wanted: list[bool] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    options = Options(ignore_index, reduction, label_smoothing, z_loss)
    return _sweep((x, linear_weight, linear_bias), target, weight, options, None, wanted or [False] * 3)


@operator("linear_cross_entropy_backward")
def _gradients(
    grad: Tensor,
    x: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    options = Options(ignore_index, reduction, label_smoothing, z_loss)
    return _sweep((x, linear_weight, linear_bias), target, weight, options, grad, wanted)[1:]


def _fake_gradients(x: Tensor, matrix: Tensor, wanted: list[bool] | None) -> tuple[Tensor, ...]:
    shapes = zip((x.shape, matrix.shape, matrix.shape[:1]), wanted or [False] * 3, strict=True)
    return tuple(x.new_empty(shape if own else (0,)) for shape, own in shapes)


@linear_cross_entropy.register_fake
def _(x: Tensor, matrix: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    given = dict(enumerate(rest))  # the dispatcher leaves out trailing defaults
    return outputs(x, target, given.get(3, "mean"))[0], *_fake_gradients(x, matrix, given.get(6))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options, ctx.early = inputs[5:9], inputs[9] if any(inputs[9] or ()) else None
    ctx.wanted = [each is not None and each.requires_grad for each in (inputs[0], inputs[1], inputs[3])]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*(output[1:] if ctx.early else inputs[:5]))


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 10
    if torch.is_grad_enabled():
        raise KernelError("linear_cross_entropy has no second derivative. Use F.linear and F.cross_entropy.")
    if ctx.early:
        found = [each * grad for each in ctx.saved_tensors]
    else:
        found = _gradients(grad, *ctx.saved_tensors, *ctx.options, ctx.wanted)
    for_x, for_matrix, for_bias = (
        each if own else None for each, own in zip(found, ctx.early or ctx.wanted, strict=True)
    )
    return for_x, for_matrix, None, for_bias, *[None] * 6


_gradients.register_fake(lambda grad, x, matrix, *rest: _fake_gradients(x, matrix, rest[-1]))
linear_cross_entropy.register_autograd(_backward, setup_context=_save)
