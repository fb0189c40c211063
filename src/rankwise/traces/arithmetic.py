"""How many floating-point operations an operator does and how many bytes it must move, from its inputs.

Argument positions follow the schemas of PyTorch 2.13. Bytes count each tensor once, so they are a lower bound.
"""

import re
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from math import prod
from typing import NamedTuple

from rankwise.core.dtypes import dtype_of, element_bytes
from rankwise.traces.families import POINTWISE, Family, family_of
from rankwise.traces.inputs import Inputs


class Arithmetic(NamedTuple):
    family: Family
    dtype: str | None
    flops: float
    size_bytes: float


def _bytes(inputs: Inputs, *positions: int) -> float:
    sized = [at for at in positions or range(len(inputs.shapes)) if at < len(inputs.types)]
    return sum(prod(inputs.shapes[at]) * width for at in sized if (width := element_bytes(inputs.types[at])))


def _width(inputs: Inputs, at: int) -> int:
    return (element_bytes(inputs.types[at]) if at < len(inputs.types) else None) or 0


def _dtype(inputs: Inputs, at: int) -> str | None:
    return dtype_of(inputs.types[at]) if at < len(inputs.types) else None


def _numbers(inputs: Inputs, at: int) -> list[int]:
    """A recorded scalar or list, with True as 1. Empty if the trace has none."""
    words = re.findall(r"-?\d{1,18}|True|False", inputs.values[at]) if 0 <= at < len(inputs.values) else []
    return [int({"True": "1", "False": "0"}.get(word, word)) for word in words]


def _broadcast(*shapes: tuple[int, ...]) -> int:
    return prod(0 if 0 in sizes else max(sizes) for sizes in zip_longest(*map(reversed, shapes), fillvalue=1))


def _gemm(inputs: Inputs, at: int = 0, transposed: bool = False, grouped: bool = False) -> Arithmetic | None:
    left, right = inputs.shapes[at], inputs.shapes[at + 1][:: -1 if transposed else 1]
    left, right = (1, *left) if len(left) == 1 else left, (*right, 1) if len(right) == 1 else right
    if left[-1] != right[-2]:
        return None
    # A grouped product with a flat operand deals that operand out among the groups.
    batch = 1 if grouped and len(left) != len(right) else _broadcast(left[:-2], right[:-2])
    output, dtype = batch * left[-2] * right[-1], _dtype(inputs, at)
    flops = 2 * output * left[-1] * (2 if dtype == "fp4" else 1)
    return Arithmetic(Family.GEMM, dtype, flops, _bytes(inputs, at, at + 1) + output * max(_width(inputs, at), 2))


def _convolution(
    inputs: Inputs, stride: int, padding: int, dilation: int, transposed: int | bool = False
) -> Arithmetic | None:
    """`transposed` is that argument's position, or the answer where the operator's name gives it."""
    source, weight = inputs.shapes[:2]
    axes = len(weight) - 2
    settings = [(_numbers(inputs, at) * axes)[:axes] for at in (stride, padding)]
    settings.append((_numbers(inputs, dilation) * axes)[:axes] if dilation >= 0 else [1] * axes)
    sides = list(zip(source[-axes:], weight[2:], *settings, strict=True))
    batch = prod(source[: -axes - 1])
    if transposed is True or (transposed and any(_numbers(inputs, transposed))):
        flops = 2 * prod(source) * prod(weight[1:])
        output = (
            batch
            * weight[1]
            * prod((size - 1) * step - 2 * pad + gap * (k - 1) + 1 for size, k, step, pad, gap in sides)
        )
    else:
        output = (
            batch
            * weight[0]
            * prod((size + 2 * pad - gap * (k - 1) - 1) // step + 1 for size, k, step, pad, gap in sides)
        )
        flops = 2 * output * prod(weight[1:])
    return Arithmetic(Family.CONVOLUTION, _dtype(inputs, 0), flops, _bytes(inputs, 0, 1) + output * _width(inputs, 0))


def _convolution_backward(inputs: Inputs) -> Arithmetic | None:
    gradient, source, weight = inputs.shapes[:3]
    forward = 2 * prod(source if any(_numbers(inputs, 7)) else gradient) * prod(weight[1:])
    passes = sum(_numbers(inputs, 10)[:2] or [1, 1])  # for the input's gradient and for the weight's
    return Arithmetic(Family.CONVOLUTION, _dtype(inputs, 0), forward * passes, _bytes(inputs, 0, 1, 2) * passes)


def _attention(inputs: Inputs, causal: int, heads_first: bool = True, backward: bool = False) -> Arithmetic | None:
    """Causal attention counts half, and the backward pass two and a half times the forward, as FlashAttention does."""
    at = int(backward)
    query, key, value = inputs.shapes[at : at + 3]
    if not heads_first and len(query) != 4:  # packed sequences, whose lengths the trace does not hold
        return None
    queries, keys = (shape[-2 if heads_first else 1] for shape in (query, key))
    flops = 2.0 * prod(query[:-1]) * keys * (query[-1] + value[-1])
    if any(_numbers(inputs, causal)) and queries == keys:
        flops /= 2
    moved = _bytes(inputs, at, at, at + 1, at + 2)
    return Arithmetic(Family.ATTENTION, _dtype(inputs, at), flops * (2.5 if backward else 1), moved * (1 + backward))


_Model = Callable[[Inputs], Arithmetic | None]
_SDPA = "aten::_scaled_dot_product"
_flat, _flat_backward = partial(_attention, heads_first=False), partial(_attention, heads_first=False, backward=True)

PRODUCTS: dict[str, _Model] = {
    **dict.fromkeys((f"aten::{name}" for name in ("mm", "bmm", "matmul", "mv", "_int_mm")), _gemm),
    **dict.fromkeys(("aten::_scaled_mm", "aten::_scaled_mm_v2"), _gemm),
    **dict.fromkeys(("aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"), partial(_gemm, at=1)),
    **dict.fromkeys(("aten::addmv", "aten::addmv_", "aten::_addmm_activation"), partial(_gemm, at=1)),
    **dict.fromkeys(("aten::_grouped_mm", "aten::_scaled_grouped_mm"), partial(_gemm, grouped=True)),
    "aten::_scaled_grouped_mm_v2": partial(_gemm, grouped=True),
    "aten::linear": partial(_gemm, transposed=True),
    **{f"aten::conv{axes}d": partial(_convolution, stride=3, padding=4, dilation=5) for axes in (1, 2, 3)},
    "aten::convolution": partial(_convolution, stride=3, padding=4, dilation=5, transposed=6),
    "aten::_convolution": partial(_convolution, stride=3, padding=4, dilation=5, transposed=6),
    "aten::cudnn_convolution": partial(_convolution, stride=3, padding=2, dilation=4),
    "aten::cudnn_convolution_transpose": partial(_convolution, stride=4, padding=2, dilation=5, transposed=True),
    "aten::miopen_convolution": partial(_convolution, stride=4, padding=3, dilation=5),
    "aten::miopen_depthwise_convolution": partial(_convolution, stride=4, padding=3, dilation=5),
    "aten::convolution_backward": _convolution_backward,
}
HEAVY: dict[str, _Model] = PRODUCTS | {
    "aten::scaled_dot_product_attention": partial(_attention, causal=5),
    f"{_SDPA}_flash_attention": partial(_attention, causal=4),
    f"{_SDPA}_flash_attention_for_cpu": partial(_attention, causal=4),
    f"{_SDPA}_efficient_attention": partial(_attention, causal=6),
    f"{_SDPA}_cudnn_attention": partial(_attention, causal=6),
    f"{_SDPA}_flash_attention_backward": partial(_attention, causal=11, backward=True),
    f"{_SDPA}_flash_attention_for_cpu_backward": partial(_attention, causal=7, backward=True),
    f"{_SDPA}_efficient_attention_backward": partial(_attention, causal=11, backward=True),
    f"{_SDPA}_cudnn_attention_backward": partial(_attention, causal=14, backward=True),
    "aten::_flash_attention_forward": partial(_flat, causal=8),
    "aten::_flash_attention_backward": partial(_flat_backward, causal=11),
    "aten::_efficient_attention_forward": partial(_flat, causal=9),
    "aten::_efficient_attention_backward": partial(_flat_backward, causal=14),
}

# Per element, roughly. Norms are bound by memory whatever the exact count.
_NORM_FLOPS, _NORM_BACKWARD_FLOPS = 5, 8


def _light(name: str, inputs: Inputs) -> Arithmetic | None:
    tensors = [at for at in range(len(inputs.shapes)) if _width(inputs, at)]
    largest = max(tensors, key=lambda at: (prod(inputs.shapes[at]), _width(inputs, at)))
    count, dtype, moved = prod(inputs.shapes[largest]), _dtype(inputs, largest), _bytes(inputs)
    if name in ("aten::copy_", "aten::fill_", "aten::zero_"):
        return Arithmetic(Family.COPY if name == "aten::copy_" else Family.ELEMENTWISE, dtype, 0, moved)
    if POINTWISE.match(name):
        count = _broadcast(*(inputs.shapes[at] for at in tensors))
        return Arithmetic(Family.ELEMENTWISE, dtype, count, moved + count * _width(inputs, largest))
    # Operators from outside ATen, and generated kernels, take their outputs as arguments.
    moved += count * _width(inputs, largest) * name.startswith("aten::")
    if family_of(name) is Family.NORM:
        return Arithmetic(
            Family.NORM, dtype, count * (_NORM_BACKWARD_FLOPS if "backward" in name else _NORM_FLOPS), moved
        )
    if name.startswith("triton_poi") or name.endswith("_and_mul"):
        return Arithmetic(Family.ELEMENTWISE, dtype, count, moved)
    return None


def arithmetic_of(name: str, inputs: Inputs) -> Arithmetic | None:
    """None for an operator with no model, and for inputs that do not fit the model."""
    try:
        found = HEAVY[name](inputs) if name in HEAVY else _light(name, inputs)
    except (IndexError, ValueError, TypeError, ArithmeticError):
        return None
    return found if found and 0 <= found.flops < 1e24 and 0 <= found.size_bytes < 1e18 else None
