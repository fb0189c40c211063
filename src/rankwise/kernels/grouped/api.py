"""The grouped product as a function, and as the custom operators behind it."""

from typing import Any

from torch import Tensor

from rankwise.kernels.common import KernelError, as_rows, check_shape, check_tensors, fresh, lowered, path, unfilled
from rankwise.kernels.operators import operator


def grouped_gemm(x: Tensor, weights: Tensor, offs: Tensor | None = None, *, sizes: Tensor | None = None) -> Tensor:
    """Multiply each group of the rows of `x`, [..., K], by its own matrix of `weights`, [groups, K, N].

    `offs` is where each group ends, as in `F.grouped_mm`; or give their `sizes`. Rows past the last group give zeros.
    """
    check_tensors("grouped_gemm", x, weights=weights, offs=offs, sizes=sizes)
    ends = offs if sizes is None else sizes.cumsum(0)
    if ends is None or (offs is not None and sizes is not None) or ends.is_floating_point():
        raise KernelError("grouped_gemm needs either offs or sizes, as a tensor of integers.")
    x, weights = lowered(x), lowered(weights)
    _check(x, weights, ends)
    return _product(x, weights, ends)


def _check(x: Tensor, weights: Tensor, ends: Tensor) -> None:
    if weights.dim() != 3 or weights.shape[1] != x.shape[-1] or weights.dtype != x.dtype:
        raise KernelError(
            f"grouped_gemm's weights must be [groups, {x.shape[-1]}, N] of {x.dtype}, not {list(weights.shape)} of "
            f"{weights.dtype}. For nn.Linear's layout, pass weights.transpose(1, 2)."
        )
    check_shape("grouped_gemm", "offs or sizes", ends, weights.shape[:1])


@operator("grouped_gemm")
def _product(x: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    _check(x, weights, offs)
    result = fresh((*x.shape[:-1], weights.shape[2]), x)
    if not (result.numel() and weights.numel()):
        return result.zero_()
    path("grouped", x).product(as_rows(x), weights, offs, result.view(-1, weights.shape[2]))
    return result


@operator("grouped_gemm_backward")
def _gradients(grad: Tensor, x: Tensor, weights: Tensor, offs: Tensor, wanted: list[bool]) -> tuple[Tensor, Tensor]:
    for_x, for_weights = _empty_gradients(x, weights, wanted, fresh)
    if not (grad.numel() and weights.numel()):
        return for_x.zero_(), for_weights.zero_()
    kernels, rows, grad = path("grouped", x), as_rows(x), as_rows(grad)
    if wanted[0]:
        kernels.product(grad, weights.mT, offs, for_x.view(rows.shape))
    if wanted[1] and for_weights.is_contiguous():
        kernels.outer_sums(rows, grad, offs, for_weights)
    elif wanted[1]:
        kernels.outer_sums(grad, rows, offs, for_weights.mT)
    return for_x, for_weights


def _empty_gradients(x: Tensor, weights: Tensor, wanted: list[bool], make: Any) -> tuple[Tensor, Tensor]:
    """The weights' is laid out as they are, which spares autograd a copy."""
    for_x = make(x.shape if wanted[0] else (0,), x)
    if wanted[1] and weights.stride(2) != 1:
        return for_x, make(weights.mT.shape, x).mT
    return for_x, make(weights.shape if wanted[1] else (0,), x)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:2])
    found = _gradients(grad, *ctx.saved_tensors, wanted)
    return *(each if own else None for each, own in zip(found, wanted, strict=True)), None


_product.register_fake(lambda x, weights, offs: x.new_empty((*x.shape[:-1], weights.shape[2])))
_gradients.register_fake(lambda grad, x, weights, offs, wanted: _empty_gradients(x, weights, wanted, unfilled))
_product.register_autograd(_backward, setup_context=_save)
