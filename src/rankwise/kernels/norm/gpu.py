"""The norms in Triton. A program holds a tile of whole rows, or walks along a row that is too wide for that."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rankwise.kernels.gpu import launch, processors

# Columns, rows and warps. No thread has over 16 values of a tile, which keeps the backward pass in its registers.
TILES = ((128, 8, 4), (512, 2, 4), (1024, 1, 4), (2048, 1, 8), (4096, 1, 8))


def _tile(width: int) -> dict[str, Any]:
    columns, rows, warps = next((each for each in TILES if each[0] >= width), TILES[-1])
    return {"COLUMNS": columns, "ROWS": rows, "WHOLE": width <= columns, "num_warps": warps}


def forward(
    x: Tensor, scale: Tensor, shift: Tensor | None, y: Tensor, statistics: Tensor, eps: float, rounds: bool
) -> None:
    tile, centred = _tile(x.shape[1]), shift is not None
    arguments = (x, scale, shift if centred else scale, y, statistics, x.stride(0), *x.shape, eps, int(rounds))
    launch(_forward, (triton.cdiv(len(x), tile["ROWS"]),), *arguments, CENTRED=centred, **tile)


def backward(
    grad: Tensor, x: Tensor, scale: Tensor, statistics: Tensor, grad_x: Tensor, centred: bool, rounds: bool
) -> Tensor:
    """Returns the gradients of the weight and the bias, as rows."""
    (rows, width), tile = x.shape, _tile(x.shape[1])
    inputs, sizes, terms = (grad, x, scale, statistics), (grad.stride(0), x.stride(0), rows, width), statistics
    if not tile["WHOLE"]:
        terms = statistics.new_empty((rows, 2))
        launch(_row_terms, (rows,), *inputs, terms, *sizes, COLUMNS=tile["COLUMNS"], num_warps=tile["num_warps"])
    strips = triton.cdiv(width, tile["COLUMNS"])
    programs = min(triton.cdiv(rows, tile["ROWS"]), triton.cdiv(2 * processors(x.device), strips))
    sums = scale.new_empty((programs, 1 + centred, width))
    launch(_backward, (programs, strips), *inputs, terms, grad_x, sums, *sizes, int(rounds), CENTRED=centred, **tile)
    return sums.sum(0)


@triton.jit
def _values(starts, columns, inside):
    return tl.load(starts + columns, inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "rounds"])
def _forward(
    x, scale, shift, y, statistics, stride, rows, width, eps, rounds,
    CENTRED: tl.constexpr, WHOLE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    strip, live, starts = tl.arange(0, COLUMNS)[None, :], row < rows, x + row * stride
    mean = tl.zeros((ROWS, 1), tl.float32)
    if WHOLE:
        inside = live & (strip < width)
        value = _values(starts, strip, inside)
        if CENTRED:
            mean = tl.sum(value, 1, keep_dims=True) / width
            value = tl.where(inside, value - mean, 0.0)
        squares = value * value
    else:
        if CENTRED:
            sums = tl.zeros((ROWS, COLUMNS), tl.float32)
            for at in range(0, width, COLUMNS):
                sums += _values(starts, at + strip, live & (at + strip < width))
            mean = tl.sum(sums, 1, keep_dims=True) / width
        squares = tl.zeros((ROWS, COLUMNS), tl.float32)
        for at in range(0, width, COLUMNS):
            inside = live & (at + strip < width)
            part = tl.where(inside, _values(starts, at + strip, inside) - mean, 0.0)
            squares += part * part
    inverse = 1.0 / tl.sqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
    tl.store(statistics + 2 * row, mean, live)
    tl.store(statistics + 2 * row + 1, inverse, live)
    if WHOLE:
        _finish(value * inverse, x, scale, shift, y + row * width, strip, live, width, rounds, CENTRED)
    else:
        for at in range(0, width, COLUMNS):
            normal = (_values(starts, at + strip, live & (at + strip < width)) - mean) * inverse
            _finish(normal, x, scale, shift, y + row * width, at + strip, live, width, rounds, CENTRED)


@triton.jit
def _finish(normal, x, scale, shift, starts, columns, live, width, rounds, CENTRED: tl.constexpr):
    if CENTRED:
        normal = normal * _values(scale, columns, columns < width) + _values(shift, columns, columns < width)
    else:
        normal = tl.where(rounds != 0, normal.to(x.dtype.element_ty).to(tl.float32), normal)
        normal *= _values(scale, columns, columns < width)
    tl.store(starts + columns, normal.to(starts.dtype.element_ty), live & (columns < width))


@triton.jit(do_not_specialize=["rows"])
def _row_terms(grad, x, scale, statistics, terms, grad_stride, stride, rows, width, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    mean, inverse = tl.load(statistics + 2 * row), tl.load(statistics + 2 * row + 1)
    along, level = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for at in range(0, width, COLUMNS):
        columns = at + tl.arange(0, COLUMNS)
        inside = columns < width
        scaled = _values(grad + row * grad_stride, columns, inside) * _values(scale, columns, inside)
        along += scaled * (_values(x + row * stride, columns, inside) - mean) * inverse
        level += scaled
    tl.store(terms + 2 * row, tl.sum(along) / width)
    tl.store(terms + 2 * row + 1, tl.sum(level) / width)


@triton.jit(do_not_specialize=["rows", "rounds"])
def _backward(
    grad, x, scale, statistics, terms, grad_x, sums, grad_stride, stride, rows, width, rounds,
    CENTRED: tl.constexpr, WHOLE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Persistent: a program takes every nth tile of its strip of columns, and keeps their sums until the end."""
    program, columns = tl.program_id(0).to(tl.int64), (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    weight = _values(scale, columns, columns < width)
    for_weight, for_bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(program * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        live = row < rows
        inside = live & (columns < width)
        mean, inverse = _values(statistics, 2 * row, live), _values(statistics, 2 * row + 1, live)
        normal = tl.where(inside, (_values(x + row * stride, columns, inside) - mean) * inverse, 0.0)
        own = _values(grad + row * grad_stride, columns, inside)
        scaled = own * weight
        if WHOLE:
            result = scaled - normal * (tl.sum(scaled * normal, 1, keep_dims=True) / width)
            if CENTRED:
                result -= tl.sum(scaled, 1, keep_dims=True) / width
        else:
            result = scaled - normal * _values(terms, 2 * row, live)
            if CENTRED:
                result -= _values(terms, 2 * row + 1, live)
        tl.store(grad_x + row * width + columns, (result * inverse).to(grad_x.dtype.element_ty), inside)
        if CENTRED:
            for_bias += own
        else:
            normal = tl.where(rounds != 0, normal.to(x.dtype.element_ty).to(tl.float32), normal)
        for_weight += own * normal
    starts = sums + program * (2 if CENTRED else 1) * width + columns
    tl.store(starts, tl.sum(for_weight, 0, keep_dims=True), columns < width)
    if CENTRED:
        tl.store(starts + width, tl.sum(for_bias, 0, keep_dims=True), columns < width)
