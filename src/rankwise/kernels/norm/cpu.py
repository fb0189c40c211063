"""The norms on a CPU. A row comes from memory once, and stays in the cache for its other passes."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rankwise.kernels.cpu.launch import launch
from rankwise.kernels.cpu.vectors import (
    LANES,
    as_float,
    cells,
    count_down,
    largest,
    load,
    next_task,
    prefetch,
    rounded,
    splat,
    store,
    total,
    within,
)

# The number of programs follows from the shape alone, so that sums do not depend on the threads. Each program's sums
# are cleared and added up, which costs as much as a few of its rows.
_MOST_PROGRAMS, _LEAST_ROWS, _LEAST_ELEMENTS = 64, 16, 1 << 16
_UNFINISHED_AT = 15  # among the backward kernel's arguments, the count of programs that have not ended


def _share(rows: int, width: int) -> tuple[int, int]:
    """The programs, and the rows of each."""
    each = max(-(-rows // _MOST_PROGRAMS), _LEAST_ROWS, min(_LEAST_ELEMENTS // width, 4 * _LEAST_ROWS))
    return -(-rows // each), each


def forward(
    x: Tensor, scale: Tensor, shift: Tensor | None, y: Tensor, statistics: Tensor, eps: float, rounds: bool
) -> None:
    rows, width = x.shape
    programs, each = _share(rows, width)
    arguments = (x, x.stride(0), scale, shift, y, statistics, rows, width, each, eps, rounds)
    launch(_forward, (x.dtype, y.dtype, scale.dtype), programs, rows * width, *arguments)


def backward(
    grad: Tensor, x: Tensor, scale: Tensor, statistics: Tensor, grad_x: Tensor, centred: bool, rounds: bool
) -> Tensor:
    """Returns the gradients of the weight and the bias, as rows."""
    rows, width = x.shape
    programs, each = _share(rows, width)
    sums, totals = scale.new_empty(programs * (1 + centred) * width), scale.new_empty(1 + centred, width)
    inputs = (grad, grad.stride(0), x, x.stride(0), scale, statistics)
    arguments = (*inputs, grad_x, sums, rows, width, each, centred, rounds, totals, programs, programs)
    launch(_backward, (x.dtype, grad.dtype, scale.dtype), programs, rows * width, *arguments)
    return totals


def _forward(narrow: Any, out: Any, wide: Any) -> Callable[[Any], None]:
    x_bytes, y_bytes = narrow.itemsize, out.itemsize

    def kernel(given: Any) -> None:
        xs, stride, scale, shift, ys, statistics = given[0], given[1], given[2], given[3], given[4], given[5]
        rows, width, each, eps, rounds = given[6], given[7], given[8], as_float(given[9]), given[10]
        while True:
            program = next_task(given)
            if program < 0:
                return
            for row in range(program * each, min((program + 1) * each, rows)):
                x, y = xs + row * stride * x_bytes, ys + row * width * y_bytes
                # Sums of distances from a guess lose nothing to a large mean. A second round mends a poor guess.
                mean = 0.0
                if shift:
                    first = total(load(x, narrow, 0, 1))
                    mean = first + total(within(load(x, narrow, 0, width) - first, 0, width, 0)) / min(width, LANES)
                for _round in range(2):
                    guess, sums, squares = splat(mean, wide), splat(0, wide), splat(0, wide)
                    for at in range(0, width, LANES):
                        value = within(load(x, narrow, at, width) - guess, at, width, 0)
                        sums += value
                        squares += value * value
                        prefetch(y + at * y_bytes)
                    miss = total(sums) / width if shift else 0.0
                    mean, variance = largest(guess) + miss, total(squares) / width - miss * miss
                    if miss * miss <= variance:
                        break
                inverse = 1 / math.sqrt(max(variance, 0.0) + eps)
                kept = cells(statistics, wide)
                kept[2 * row], kept[2 * row + 1] = mean, inverse
                for at in range(0, width, LANES):
                    value = (load(x, narrow, at, width) - mean) * inverse
                    value = (rounded(value, narrow) if rounds else value) * load(scale, wide, at, width)
                    if shift:
                        value += load(shift, wide, at, width)
                    store(y, out, at, width, value)
                    prefetch(x + (stride + at) * x_bytes)

    return kernel


def _backward(narrow: Any, out: Any, wide: Any) -> Callable[[Any], None]:
    x_bytes, grad_bytes, wide_bytes = narrow.itemsize, out.itemsize, wide.itemsize

    def kernel(given: Any) -> None:
        grads, grad_stride, xs, stride, scale, statistics = given[0], given[1], given[2], given[3], given[4], given[5]
        results, sums, rows, width, each = given[6], given[7], given[8], given[9], given[10]
        centred, rounds, totals, programs = given[11], given[12], given[13], given[14]
        length = (1 + centred) * width  # of one program's sums
        while True:
            program = next_task(given)
            if program < 0:
                return
            for_weight = sums + program * length * wide_bytes
            for_bias = for_weight + width * wide_bytes
            for at in range(0, length, LANES):
                store(for_weight, wide, at, length, splat(0, wide))
            for row in range(program * each, min((program + 1) * each, rows)):
                x, grad = xs + row * stride * x_bytes, grads + row * grad_stride * grad_bytes
                mean, inverse = cells(statistics, wide)[2 * row], cells(statistics, wide)[2 * row + 1]
                along, level, result = splat(0, wide), splat(0, wide), results + row * width * x_bytes
                for at in range(0, width, LANES):
                    normal, own = (load(x, narrow, at, width) - mean) * inverse, load(grad, out, at, width)
                    scaled = own * load(scale, wide, at, width)
                    along += scaled * normal
                    level += scaled
                    normal = rounded(normal, narrow) if rounds else normal
                    store(for_weight, wide, at, width, load(for_weight, wide, at, width) + own * normal)
                    if centred:
                        store(for_bias, wide, at, width, load(for_bias, wide, at, width) + own)
                    prefetch(result + at * x_bytes)
                slope, offset = total(along) / width, total(level) / width if centred else 0.0
                for at in range(0, width, LANES):
                    normal = (load(x, narrow, at, width) - mean) * inverse
                    scaled = load(grad, out, at, width) * load(scale, wide, at, width)
                    store(result, narrow, at, width, (scaled - offset - normal * slope) * inverse)
                    prefetch(grad + (grad_stride + at) * grad_bytes)
                    prefetch(x + (stride + at) * x_bytes)
            if count_down(given, _UNFINISHED_AT) == 0:  # the last program to end adds up the sums of all
                for at in range(0, length, LANES):
                    summed = splat(0, wide)
                    for other in range(programs):
                        summed += load(sums + other * length * wide_bytes, wide, at, length)
                    store(totals, wide, at, length, summed)

    return kernel
