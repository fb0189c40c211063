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
    load,
    next_task,
    prefetch,
    rounded,
    splat,
    store,
    total,
    within,
)

# The number of programs follows from the shape alone, so that sums do not depend on the threads.
_MOST_PROGRAMS, _LEAST_ROWS = 64, 16


def _share(x: Tensor) -> tuple[int, int]:
    """The programs, and the rows of each."""
    each = max(-(-len(x) // _MOST_PROGRAMS), _LEAST_ROWS)
    return -(-len(x) // each), each


def forward(
    x: Tensor, scale: Tensor, shift: Tensor | None, y: Tensor, statistics: Tensor, eps: float, rounds: bool
) -> None:
    programs, each = _share(x)
    arguments = (x, x.stride(0), scale, shift, y, statistics, *x.shape, each, eps, rounds)
    launch(_forward, (x.dtype, y.dtype, scale.dtype), programs, x.numel(), *arguments)


def backward(
    grad: Tensor, x: Tensor, scale: Tensor, statistics: Tensor, grad_x: Tensor, centred: bool, rounds: bool
) -> Tensor:
    """Returns each program's sums for the weight and the bias."""
    programs, each = _share(x)
    sums = scale.new_zeros((programs, 1 + centred, x.shape[1]))
    arguments = (grad, grad.stride(0), x, x.stride(0), scale, statistics, grad_x, sums, *x.shape, each, centred, rounds)
    launch(_backward, (x.dtype, grad.dtype, scale.dtype), programs, x.numel(), *arguments)
    return sums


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
                sums, mean = splat(0, wide), 0.0
                if shift:
                    first = total(load(x, narrow, 0, 1))  # summing from here loses nothing to a large mean
                    for at in range(0, width, LANES):
                        sums += within(load(x, narrow, at, width) - first, at, width, 0)
                    mean = first + total(sums) / width
                sums = splat(0, wide)
                for at in range(0, width, LANES):
                    value = within(load(x, narrow, at, width) - mean, at, width, 0)
                    sums += value * value
                    prefetch(y + at * y_bytes)
                inverse = 1 / math.sqrt(total(sums) / width + eps)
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
        centred, rounds = given[11], given[12]
        while True:
            program = next_task(given)
            if program < 0:
                return
            for_weight = sums + program * (1 + centred) * width * wide_bytes
            for_bias = for_weight + width * wide_bytes
            for row in range(program * each, min((program + 1) * each, rows)):
                x, grad = xs + row * stride * x_bytes, grads + row * grad_stride * grad_bytes
                mean, inverse = cells(statistics, wide)[2 * row], cells(statistics, wide)[2 * row + 1]
                along, level = splat(0, wide), splat(0, wide)
                for at in range(0, width, LANES):
                    normal, own = (load(x, narrow, at, width) - mean) * inverse, load(grad, out, at, width)
                    scaled = own * load(scale, wide, at, width)
                    along += scaled * normal
                    level += scaled
                    normal = rounded(normal, narrow) if rounds else normal
                    store(for_weight, wide, at, width, load(for_weight, wide, at, width) + own * normal)
                    if centred:
                        store(for_bias, wide, at, width, load(for_bias, wide, at, width) + own)
                slope, offset = total(along) / width, total(level) / width if centred else 0.0
                result = results + row * width * x_bytes
                for at in range(0, width, LANES):
                    normal = (load(x, narrow, at, width) - mean) * inverse
                    scaled = load(grad, out, at, width) * load(scale, wide, at, width)
                    store(result, narrow, at, width, (scaled - offset - normal * slope) * inverse)
                    prefetch(x + (stride + at) * x_bytes)

    return kernel
