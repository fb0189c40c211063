"""The norms as functions, and as the custom operators behind those."""

from typing import Any, Literal

import torch
from torch import Tensor

from rankwise.kernels.common import (
    KernelError,
    accumulator,
    as_rows,
    autocasts,
    check_shape,
    check_tensors,
    fresh,
    path,
    unfilled,
)
from rankwise.kernels.operators import operator

Style = Literal["torch", "llama", "gemma"]
STYLES = ("torch", "llama", "gemma")


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float | None = 1e-6, *, style: Style = "torch") -> Tensor:
    """Divide the last dimension by its root mean square, and scale it.

    The style `torch` rounds once, at the end. `gemma` does too, and scales by `1 + weight`. `llama` rounds to the
    input's dtype before it scales, and gives the wider of the input's and the weight's dtypes. An `eps` of None is
    the accumulator's, as in PyTorch.
    """
    _check("rms_norm", x, weight, None)
    if style not in STYLES:
        raise KernelError(f"rms_norm's style is torch, llama or gemma, not {style!r}.")
    eps = torch.finfo(accumulator(x.dtype)).eps if eps is None else eps
    dtype = _dtype(x) if style == "torch" else x.dtype  # the others are spelled out in operators that autocast leaves
    if style == "llama" and weight is not None:
        dtype = torch.promote_types(dtype, weight.dtype)
    return _rms_norm(x.double() if dtype == torch.float64 else x, weight, eps, style, dtype)[0]


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Give the last dimension a mean of 0 and a variance of 1, and then scale and shift it."""
    _check("layer_norm", x, weight, bias)
    return _layer_norm(x, weight, bias, eps, _dtype(x))[0]


def _check(name: str, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    check_tensors(name, x, weight=weight, bias=bias)
    check_shape(name, "weight", weight, x.shape[-1:])
    check_shape(name, "bias", bias, x.shape[-1:])


def _dtype(x: Tensor) -> torch.dtype:
    """Autocast gives PyTorch's norms a float32 result on a GPU, and leaves them alone on a CPU."""
    return torch.float32 if not x.is_cpu and autocasts(x) else x.dtype


def _as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Parsing the arguments of `to` takes longer than this test."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _scale(x: Tensor, weight: Tensor | None, style: str) -> Tensor:
    if weight is None:
        return x.new_ones(x.shape[-1], dtype=accumulator(x.dtype))
    wide = _as_dtype(weight, accumulator(x.dtype)).contiguous()
    return wide + 1 if style == "gemma" else wide


def _outputs(x: Tensor, dtype: torch.dtype | None, make: Any) -> tuple[Tensor, Tensor]:
    """The result, and each row's mean and reciprocal deviation."""
    if dtype not in (None, x.dtype, accumulator(x.dtype)):
        raise KernelError(f"A norm of {x.dtype} cannot give {dtype}.")
    return make(x.shape, x, dtype), x.new_empty((*x.shape[:-1], 2), dtype=accumulator(x.dtype))


def _forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, style: str, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """The style `layer` centres the rows."""
    check_shape("The norm", "weight", weight, x.shape[-1:])  # the operators can be called by themselves
    check_shape("The norm", "bias", bias, x.shape[-1:])
    y, statistics = _outputs(x, dtype, fresh)
    if not x.numel():
        return y, statistics.zero_()
    scale, shift = _scale(x, weight, style), None
    if style == "layer":
        shift = torch.zeros_like(scale) if bias is None else _scale(x, bias, style)
    path("norm", x).forward(as_rows(x), scale, shift, y, statistics, float(eps), style == "llama")
    return y, statistics


@operator("rms_norm")
def _rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, style: str = "torch", dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    return _forward(x, weight, None, eps, style, dtype)


@operator("layer_norm")
def _layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    return _forward(x, weight, bias, eps, "layer", dtype)


@operator("norm_backward")
def _norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor, style: str
) -> tuple[Tensor, Tensor]:
    """The input's gradient, and those of the weight and the bias as the rows of one tensor."""
    grad_x = fresh(x.shape, x)
    if not x.numel():
        return grad_x, statistics.new_zeros((1 + (style == "layer"), x.shape[-1]))
    rows = (as_rows(grad), as_rows(x), _scale(x, weight, style), statistics.contiguous())
    return grad_x, path("norm", x).backward(*rows, grad_x, style == "layer", style == "llama")


_rms_norm.register_fake(lambda x, weight=None, eps=0, style="", dtype=None: _outputs(x, dtype, unfilled))
_layer_norm.register_fake(lambda x, weight=None, bias=None, eps=0, dtype=None: _outputs(x, dtype, unfilled))
_norm_backward.register_fake(
    lambda grad, x, weight, statistics, style: (
        x.new_empty(x.shape),
        statistics.new_empty((1 + (style == "layer"), x.shape[-1])),
    )
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.style = inputs[3] if isinstance(inputs[3], str) else "layer"
    ctx.dtypes = [getattr(each, "dtype", None) for each in inputs[1:3]]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], output[1])


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 5
    x, weight, statistics = ctx.saved_tensors
    grad_x, sums = _norm_backward(grad, x, weight, statistics, ctx.style)
    rows = sums.unbind()
    for_weight, for_bias = (
        None if dtype is None else _as_dtype(rows[at], dtype) for at, dtype in enumerate(ctx.dtypes)
    )
    return grad_x, for_weight, for_bias, None, None


_rms_norm.register_autograd(_backward, setup_context=_save)
_layer_norm.register_autograd(_backward, setup_context=_save)
