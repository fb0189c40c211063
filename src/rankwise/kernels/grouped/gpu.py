"""Grouped products in Triton. Each program finds its own group, so the host never waits to read the sizes."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankwise.kernels import internals
from rankwise.kernels.gpu import launch

_CONFIGS = [
    triton.Config({"TALL": tall, "WIDE": wide}, num_warps=warps, num_stages=2)
    for tall, wide, warps in ((16, 64, 4), (32, 64, 4), (64, 64, 8), (128, 128, 8))
]


def _timed(call: Callable[[], None], quantiles: list[float]) -> list[float]:
    if triton.knobs.runtime.interpret:  # there is nothing to time
        return [0.0] * len(quantiles)
    return triton.testing.do_bench(call, quantiles=quantiles)


def fitting(configs: list[Any], arguments: dict[str, Any], **_: Any) -> list[Any]:
    """In float32 the widest tile spills."""
    return [each for each in configs if each.kwargs["WIDE"] < 128 or arguments["result"].element_size() == 2]


# Triton adds the dtypes. A tensor in the key would be kept alive, and an exact size would tune again at every step.
_tuned = triton.autotune(
    _CONFIGS, key=["shape_class"], do_bench=_timed, prune_configs_by={"early_config_prune": fitting}
)


def _shape_class(rows: int, groups: int, inner: int, width: int) -> int:
    """The rows of a group as a power of four, and the other sizes as powers of two."""
    return min((rows // groups).bit_length() // 2, 6) * 10_000 + inner.bit_length() * 100 + width.bit_length()


def _on_nvidia(x: Tensor) -> bool:
    return x.is_cuda and not torch.version.hip


def registers(nvidia: bool) -> dict[str, int]:
    """Left to itself, NVIDIA's assembler spills a few bytes to get under a round number of registers."""
    return {"maxnreg": 255} if nvidia else {}


def _precision(x: Tensor) -> str:
    allowed = _on_nvidia(x) and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and x.dtype == torch.float32 else "ieee"


def _depth(*operands: Tensor) -> int:
    """Of a step along the sum. Wide values, or ones that must be loaded singly, would spill with the deeper one."""
    sizes = [size for each in operands for size in (*each.stride(), *each.shape[1:]) if size != 1]
    aligned = not any(size % 16 for size in (*sizes, *(each.data_ptr() for each in operands)))
    return 32 if aligned and operands[0].element_size() == 2 else 16


def _bounds(offs: Tensor, rows: int) -> Tensor:
    """From 0 to `rows`, in order whatever was given, so that no program reads outside. The last group is the rest."""
    ends = offs.long().clamp(0, rows).cummax(0).values
    internals.assert_on_device(
        ends.eq(offs).all(), "grouped_gemm: offs must rise from 0 to at most the number of rows."
    )
    return torch.cat([ends.new_zeros(1), ends, ends.new_full((1,), rows)])


def product(x: Tensor, weights: Tensor, offs: Tensor, result: Tensor) -> None:
    rows, (groups, inner, width) = len(x), weights.shape

    def grid(chosen: dict[str, Any]) -> tuple[int]:
        return ((triton.cdiv(rows, chosen["TALL"]) + groups) * triton.cdiv(width, chosen["WIDE"]),)

    sizes = (groups, inner, width, _shape_class(rows, groups, inner, width))
    arguments = (x, weights, _bounds(offs, rows), result, x.stride(0), *weights.stride(), *sizes)
    launch(_product, grid, *arguments, PRECISION=_precision(x), DEEP=_depth(x, weights), **registers(_on_nvidia(x)))


def outer_sums(left: Tensor, right: Tensor, offs: Tensor, result: Tensor) -> None:
    rows, (groups, height, width) = len(left), result.shape

    def grid(chosen: dict[str, Any]) -> tuple[int]:
        return (groups * triton.cdiv(height, chosen["TALL"]) * triton.cdiv(width, chosen["WIDE"]),)

    sizes = (height, width, _shape_class(rows, groups, height, width))
    arguments = (left, right, _bounds(offs, rows), result, left.stride(0), right.stride(0), *sizes)
    launch(
        _outer_sums,
        grid,
        *arguments,
        PRECISION=_precision(left),
        DEEP=_depth(left, right),
        **registers(_on_nvidia(left)),
    )


@_tuned
@triton.jit(do_not_specialize=["groups", "shape_class"])
def _product(
    x, weights, bounds, result, stride, group_stride, inner_stride, column_stride, groups, inner, width, shape_class,
    PRECISION: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr, DEEP: tl.constexpr,
):  # fmt: skip
    strips = tl.cdiv(width, WIDE)
    tile, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    # The group is the number of groups whose tiles all come before this one.
    group, skipped, seen = 0, 0, 0
    for at in range(0, groups + 1, 128):
        index = at + tl.arange(0, 128)
        known = index <= groups
        tiles = tl.cdiv(tl.load(bounds + index + 1, known, other=0) - tl.load(bounds + index, known, other=0), TALL)
        tiles = tiles.to(tl.int32)
        before = known & (seen + tl.cumsum(tiles, 0) <= tile)
        group += tl.sum(before.to(tl.int32))
        skipped += tl.sum(tl.where(before, tiles, 0))
        seen += tl.sum(tiles)
    if group <= groups:
        first = tl.load(bounds + group) + (tile - skipped).to(tl.int64) * TALL
        rows, columns, steps = tl.arange(0, TALL).to(tl.int64), strip * WIDE + tl.arange(0, WIDE), tl.arange(0, DEEP)
        live, shown = (rows < tl.load(bounds + group + 1) - first)[:, None], (columns < width)[None, :]
        left = x + first * stride + rows[:, None] * stride + steps[None, :]
        right = weights + tl.cast(group, tl.int64) * group_stride
        right += steps.to(tl.int64)[:, None] * inner_stride + columns.to(tl.int64)[None, :] * column_stride
        sums = tl.zeros((TALL, WIDE), tl.float32)
        for at in range(0, tl.where(group < groups, inner, 0), DEEP):
            one = tl.load(left + at, live & (steps < inner - at)[None, :], other=0.0)
            other = tl.load(
                right + tl.cast(at, tl.int64) * inner_stride, shown & (steps < inner - at)[:, None], other=0.0
            )
            sums = tl.dot(one, other, sums, input_precision=PRECISION)
        places = result + first * width + rows[:, None] * width + columns[None, :]
        tl.store(places, sums.to(result.dtype.element_ty), live & shown)


@_tuned
@triton.jit(do_not_specialize=["shape_class"])
def _outer_sums(
    left, right, bounds, result, left_stride, right_stride, height, width, shape_class,
    PRECISION: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr, DEEP: tl.constexpr,
):  # fmt: skip
    """One program sums all of a group's rows for its tile, so there are no atomics."""
    strips, bands, program = tl.cdiv(width, WIDE), tl.cdiv(height, TALL), tl.program_id(0)
    group = (program // (strips * bands)).to(tl.int64)
    rows, columns = program // strips % bands * TALL + tl.arange(0, TALL), program % strips * WIDE + tl.arange(0, WIDE)
    live, shown, steps = (rows < height)[:, None], (columns < width)[None, :], tl.arange(0, DEEP).to(tl.int64)
    left += steps[None, :] * left_stride + rows[:, None]
    right += steps[:, None] * right_stride + columns[None, :]
    sums, end = tl.zeros((TALL, WIDE), tl.float32), tl.load(bounds + group + 1)
    for at in range(tl.load(bounds + group), end, DEEP):
        one = tl.load(left + tl.cast(at, tl.int64) * left_stride, live & (steps < end - at)[None, :], other=0.0)
        other = tl.load(right + tl.cast(at, tl.int64) * right_stride, shown & (steps < end - at)[:, None], other=0.0)
        sums = tl.dot(one, other, sums, input_precision=PRECISION)
    places = result + (group * height + rows[:, None]) * width + columns[None, :]
    tl.store(places, sums.to(result.dtype.element_ty), live & shown)
