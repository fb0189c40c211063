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

# Per element, roughly. Norms are bound by memory whatever the exact count.
_NORM_FLOPS = 5
_NORM_BACKWARD_FLOPS = 8
_ATTENTION_BACKWARD_FACTOR = 2.5  # times the forward pass, as FlashAttention counts it
_LEAST_OUTPUT_BYTES = 2  # a product of 8-bit or 4-bit operands has a wider result
# Results past these limits come from damaged shapes.
_FLOPS_LIMIT = 1e24
_BYTES_LIMIT = 1e18


class Arithmetic(NamedTuple):
    family: Family
    dtype: str | None
    flops: float
    size_bytes: float


def tensor_bytes(inputs: Inputs, *positions: int) -> float:
    """The size of the tensors at these positions, or of all of them."""
    chosen = positions or range(len(inputs.shapes))
    return sum(prod(inputs.shapes[at]) * width for at in chosen if (width := _element_bytes(inputs, at)))


def _element_bytes(inputs: Inputs, at: int) -> int:
    """0 for an argument that is not a tensor of a known type."""
    if at >= len(inputs.types):
        return 0
    return element_bytes(inputs.types[at]) or 0


def _dtype(inputs: Inputs, at: int) -> str | None:
    return dtype_of(inputs.types[at]) if at < len(inputs.types) else None


def _numbers(inputs: Inputs, at: int) -> list[int]:
    """A recorded scalar or list, with True as 1. Empty if the trace has none."""
    words = re.findall(r"-?\d{1,18}|True|False", inputs.values[at]) if 0 <= at < len(inputs.values) else []
    return [int({"True": "1", "False": "0"}.get(word, word)) for word in words]


def _broadcast(*shapes: tuple[int, ...]) -> int:
    """The number of elements in the shape that these broadcast to."""
    return prod(0 if 0 in sizes else max(sizes) for sizes in zip_longest(*map(reversed, shapes), fillvalue=1))


def _gemm(inputs: Inputs, *, at: int = 0, transposed: bool = False, grouped: bool = False) -> Arithmetic | None:
    """The product of the arguments at `at` and after it. `transposed` is about the second."""
    left, right = inputs.shapes[at], inputs.shapes[at + 1]
    if transposed:
        right = right[::-1]
    if len(left) == 1:  # a vector is one row on the left, and one column on the right
        left = (1, *left)
    if len(right) == 1:
        right = (*right, 1)
    if left[-1] != right[-2]:
        return None
    # A grouped product with a flat operand deals that operand out among the groups.
    batch = 1 if grouped and len(left) != len(right) else _broadcast(left[:-2], right[:-2])
    output_count = batch * left[-2] * right[-1]
    dtype = _dtype(inputs, at)
    flops = 2 * output_count * left[-1]
    if dtype == "fp4":  # each element packs two values
        flops *= 2
    output_bytes = output_count * max(_element_bytes(inputs, at), _LEAST_OUTPUT_BYTES)
    return Arithmetic(Family.GEMM, dtype, flops, tensor_bytes(inputs, at, at + 1) + output_bytes)


class _Axis(NamedTuple):
    """One spatial dimension of a convolution."""

    size: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    def output_size(self, transposed: bool) -> int:
        reach = self.dilation * (self.kernel - 1) + 1
        if transposed:
            return (self.size - 1) * self.stride - 2 * self.padding + reach
        return (self.size + 2 * self.padding - reach) // self.stride + 1


def _convolution(
    inputs: Inputs,
    *,
    stride: int,
    padding: int,
    dilation: int,
    transposed: int | None = None,
    always_transposed: bool = False,
) -> Arithmetic | None:
    """The integers are the positions of those arguments."""
    source, weight = inputs.shapes[:2]
    axis_count = len(weight) - 2
    # A setting has a number for each axis, or one for all of them.
    settings = [(_numbers(inputs, at) * axis_count)[:axis_count] for at in (stride, padding, dilation)]
    axes = [_Axis(*numbers) for numbers in zip(source[-axis_count:], weight[2:], *settings, strict=True)]
    is_transposed = always_transposed or (transposed is not None and any(_numbers(inputs, transposed)))

    batch = prod(source[: -axis_count - 1])
    channels = weight[1] if is_transposed else weight[0]
    output_count = batch * channels * prod(axis.output_size(is_transposed) for axis in axes)
    # One filter is applied for each element of the output or, if it is transposed, of the input.
    flops = 2 * (prod(source) if is_transposed else output_count) * prod(weight[1:])
    moved = tensor_bytes(inputs, 0, 1) + output_count * _element_bytes(inputs, 0)
    return Arithmetic(Family.CONVOLUTION, _dtype(inputs, 0), flops, moved)


def _convolution_backward(inputs: Inputs, *, transposed: int, output_mask: int) -> Arithmetic | None:
    gradient, source, weight = inputs.shapes[:3]
    is_transposed = any(_numbers(inputs, transposed))
    forward_flops = 2 * prod(source if is_transposed else gradient) * prod(weight[1:])
    passes = sum(_numbers(inputs, output_mask)[:2] or [1, 1])  # for the input's gradient and for the weight's
    return Arithmetic(
        Family.CONVOLUTION, _dtype(inputs, 0), forward_flops * passes, tensor_bytes(inputs, 0, 1, 2) * passes
    )


def _attention(inputs: Inputs, *, causal: int, heads_first: bool = True, backward: bool = False) -> Arithmetic | None:
    """`causal` is that argument's position. Causal attention counts half, as FlashAttention does."""
    at = 1 if backward else 0  # the output's gradient comes first
    query, key, value = inputs.shapes[at : at + 3]
    if not heads_first and len(query) != 4:  # packed sequences, whose lengths the trace does not hold
        return None
    sequence_axis = -2 if heads_first else 1
    query_count, key_count = query[sequence_axis], key[sequence_axis]
    flops = 2.0 * prod(query[:-1]) * key_count * (query[-1] + value[-1])
    if any(_numbers(inputs, causal)) and query_count == key_count:
        flops /= 2
    moved = tensor_bytes(inputs, at, at, at + 1, at + 2)  # the query twice, as it stands in for the output
    if backward:
        flops *= _ATTENTION_BACKWARD_FACTOR
        moved *= 2  # each tensor has a gradient
    return Arithmetic(Family.ATTENTION, _dtype(inputs, at), flops, moved)


_Model = Callable[[Inputs], Arithmetic | None]
_SDPA = "aten::_scaled_dot_product"
_sequence_first = partial(_attention, heads_first=False)
_sequence_first_backward = partial(_attention, heads_first=False, backward=True)

# Matrix products and convolutions. Each number here and below is the position of an argument.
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
    "aten::cudnn_convolution_transpose": partial(_convolution, stride=4, padding=2, dilation=5, always_transposed=True),
    "aten::miopen_convolution": partial(_convolution, stride=4, padding=3, dilation=5),
    "aten::miopen_depthwise_convolution": partial(_convolution, stride=4, padding=3, dilation=5),
    "aten::convolution_backward": partial(_convolution_backward, transposed=7, output_mask=10),
}
# Those, and attention.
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
    "aten::_flash_attention_forward": partial(_sequence_first, causal=8),
    "aten::_flash_attention_backward": partial(_sequence_first_backward, causal=11),
    "aten::_efficient_attention_forward": partial(_sequence_first, causal=9),
    "aten::_efficient_attention_backward": partial(_sequence_first_backward, causal=14),
}


def _light(name: str, inputs: Inputs) -> Arithmetic | None:
    """Copies, pointwise operators and norms, whose work goes by the size of their largest tensor."""
    tensors = [at for at in range(len(inputs.shapes)) if _element_bytes(inputs, at)]
    largest = max(tensors, key=lambda at: (prod(inputs.shapes[at]), _element_bytes(inputs, at)))
    count = prod(inputs.shapes[largest])
    dtype = _dtype(inputs, largest)
    moved = tensor_bytes(inputs)
    if name in ("aten::copy_", "aten::fill_", "aten::zero_"):
        return Arithmetic(Family.COPY if name == "aten::copy_" else Family.ELEMENTWISE, dtype, 0, moved)
    if POINTWISE.match(name):
        count = _broadcast(*(inputs.shapes[at] for at in tensors))
        return Arithmetic(Family.ELEMENTWISE, dtype, count, moved + count * _element_bytes(inputs, largest))
    # Operators from outside ATen, and generated kernels, take their outputs as arguments.
    if name.startswith("aten::"):
        moved += count * _element_bytes(inputs, largest)
    if family_of(name) is Family.NORM:
        flops_per_element = _NORM_BACKWARD_FLOPS if "backward" in name else _NORM_FLOPS
        return Arithmetic(Family.NORM, dtype, count * flops_per_element, moved)
    if name.startswith("triton_poi") or name.endswith("_and_mul"):
        return Arithmetic(Family.ELEMENTWISE, dtype, count, moved)
    return None


def arithmetic_of(name: str, inputs: Inputs) -> Arithmetic | None:
    """None for an operator with no model, and for inputs that do not fit the model."""
    try:
        found = HEAVY[name](inputs) if name in HEAVY else _light(name, inputs)
    except (IndexError, ValueError, TypeError, ArithmeticError):
        return None
    if found and not inputs.types:  # shapes alone give no bytes, and do not say whether attention is causal
        found = None if found.family is Family.ATTENTION else found._replace(size_bytes=0)
    if found and 0 <= found.flops < _FLOPS_LIMIT and 0 <= found.size_bytes < _BYTES_LIMIT:
        return found
    return None
