"""All groups' float32 products in one launch, on a CPU with AVX-512. A task is one panel's columns of one group."""

from collections.abc import Callable
from typing import Any

import torch
from numba.extending import register_jitable
from torch import Tensor

from rankwise.kernels.cpu.launch import launch
from rankwise.kernels.cpu.tiles import (
    FLOAT_BYTES,
    PANEL_DEPTH,
    PANEL_ROW_BYTES,
    PANEL_WIDTH,
    SQUARE,
    TILE_ROWS,
    copy_row,
    copy_transposed,
    multiply_tile,
    new_panel,
)
from rankwise.kernels.cpu.vectors import next_task, prefetch

_CACHE_LINE = 64
_BOUNDS_AT = 12  # among the kernel's arguments
_OPERATIONS_PER_ELEMENT = 64  # multiplications that take as long as one element of a norm


def product(x: Tensor, weights: Tensor, bounds: list[int], result: Tensor) -> None:
    """The groups divide the rows of `x` and of the result. A matrix of the weights has dense rows or dense columns."""
    _launch(x, x.stride(), weights, weights.stride(), result, weights.shape[1], bounds, splits_depth=False)


def outer_sums(left: Tensor, right: Tensor, bounds: list[int], result: Tensor) -> None:
    """The groups divide what is summed over, and each has a matrix of the result."""
    _launch(left, left.stride()[::-1], right, (0, *right.stride()), result, left.shape[1], bounds, splits_depth=True)


def _launch(
    left: Tensor, left_strides: tuple[int, ...], right: Tensor, right_strides: tuple[int, ...], result: Tensor,
    fixed_size: int, bounds: list[int], *, splits_depth: bool,
) -> None:  # fmt: skip
    width = result.shape[-1]
    panels = -(-width // PANEL_WIDTH)
    tasks, elements = (len(bounds) - 1) * panels, bounds[-1] * fixed_size * width // _OPERATIONS_PER_ELEMENT
    arguments = (left, *left_strides, right, *right_strides, result, fixed_size, width, panels, int(splits_depth))
    launch(_products, (torch.float32,), tasks, elements, *arguments, *bounds)


@register_jitable(inline="always")
def _prefetch_row(address: int) -> None:
    for line in range(0, PANEL_ROW_BYTES, _CACHE_LINE):
        prefetch(address + line)


def _products(_like: Any) -> Callable[[Any], None]:
    def kernel(given: Any) -> None:
        row_stride, left_step = given[1] * FLOAT_BYTES, given[2] * FLOAT_BYTES
        group_stride, right_step, column_stride = given[4] * FLOAT_BYTES, given[5] * FLOAT_BYTES, given[6] * FLOAT_BYTES
        fixed_size, width, panels, splits_depth = given[8], given[9], given[10], given[11]
        result_stride, panel = width * FLOAT_BYTES, new_panel()
        while True:
            task = next_task(given)
            if task < 0:
                return
            group, column = task // panels, (panels - 1 - task % panels) * PANEL_WIDTH
            start, end, columns = given[_BOUNDS_AT + group], given[_BOUNDS_AT + group + 1], width - column
            left, right, result = given[0], given[3] + column * column_stride, given[7] + column * FLOAT_BYTES
            if splits_depth:
                rows, depth = fixed_size, end - start
                left, right = left + start * left_step, right + start * right_step
                result += group * fixed_size * result_stride
            else:
                rows, depth = end - start, fixed_size
                left, right = left + start * row_stride, right + group * group_stride
                result += start * result_stride
            if not rows:
                continue
            columns = min(columns, PANEL_WIDTH)
            for done in range(0, max(depth, 1), PANEL_DEPTH):  # a sum of nothing still writes its zeros
                filled, strip = min(depth - done, PANEL_DEPTH), right + done * right_step
                if column_stride == FLOAT_BYTES:
                    for at in range(filled):
                        copy_row(panel + at * PANEL_ROW_BYTES, strip + at * right_step, columns)
                        _prefetch_row(strip + at * right_step + PANEL_ROW_BYTES)  # for the next task
                else:
                    for across in range(0, PANEL_WIDTH, SQUARE):
                        for at in range(0, filled, SQUARE):
                            target = panel + at * PANEL_ROW_BYTES + across * FLOAT_BYTES
                            source = strip + at * FLOAT_BYTES + across * column_stride
                            copy_transposed(target, source, column_stride, filled - at, columns - across)
                            for ahead in range(SQUARE, 2 * SQUARE):
                                prefetch(source + ahead * column_stride)
                for row in range(0, rows, TILE_ROWS):
                    factors, tile = left + row * row_stride + done * left_step, result + row * result_stride
                    for ahead in range(TILE_ROWS, 2 * TILE_ROWS):
                        _prefetch_row(tile + ahead * result_stride)
                    adds, rows_left = done > 0, rows - row
                    multiply_tile(
                        factors, row_stride, left_step, rows_left, panel, filled, tile, result_stride, columns, adds
                    )

    return kernel
