"""Cross-entropy on a CPU. The logits are read once in each direction, and nothing else of their size is made."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from rankwise.kernels.cpu.launch import launch
from rankwise.kernels.cpu.vectors import (
    LANES,
    as_float,
    cells,
    exp,
    largest,
    load,
    maximum,
    next_task,
    prefetch,
    splat,
    store,
    total,
    within,
)

_TASK = 1 << 14  # logits
_INDEX = np.int64(0)


def _run(kernel: Any, logits: Tensor, target: Tensor, weight: Tensor | None, scales: Tensor, *rest: Any) -> None:
    each = max(_TASK // logits.shape[1], 1)
    arguments = (logits, logits.stride(0), *logits.shape, each, target, weight, scales, *rest)
    launch(kernel, (logits.dtype, scales.dtype), -(-len(logits) // each), logits.numel(), *arguments)


def forward(*arguments: Any) -> None:
    _run(_forward, *arguments)


def backward(*arguments: Any) -> None:
    _run(_backward, *arguments, arguments[-2].stride(0))


def _forward(narrow: Any, wide: Any) -> Callable[[Any], None]:
    size = narrow.itemsize

    def kernel(given: Any) -> None:
        logits, stride, rows, classes, each = given[0], given[1], given[2], given[3], given[4]
        targets, weight, scales, smoothing = (
            cells(given[5], _INDEX),
            given[6],
            cells(given[7], wide),
            as_float(given[8]),
        )
        statistics, losses = cells(given[9], wide), cells(given[10], wide)
        while True:
            task = next_task(given)
            if task < 0:
                return
            for row in range(task * each, min((task + 1) * each, rows)):
                x, target = logits + row * stride * size, targets[row]
                if target < 0:
                    losses[row] = statistics[2 * row] = statistics[2 * row + 1] = 0
                    continue
                tops = splat(-math.inf, wide)
                for at in range(0, classes, LANES):
                    tops = maximum(within(load(x, narrow, at, classes), at, classes, -math.inf), tops)
                top, powers, below = largest(tops), 0.0, 0.0
                # In blocks, so that the rounding of a long sum does not grow with the vocabulary.
                for block in range(0, classes, 256 * LANES):
                    sums, drops = splat(0, wide), splat(0, wide)
                    for at in range(block, min(block + 256 * LANES, classes), LANES):
                        value = load(x, narrow, at, classes) - top
                        sums += exp(within(value, at, classes, -math.inf))
                        prefetch(x + (stride + at) * size)
                        if smoothing:
                            drops += within(
                                value * load(weight, wide, at, classes) if weight else value, at, classes, 0
                            )
                    powers, below = powers + total(sums), below + total(drops)
                log_sum = math.log(powers)
                own = (1 - smoothing) * (cells(weight, wide)[target] if weight else 1.0)
                loss = own * (log_sum - (total(load(x, narrow, target, target + 1)) - top))
                loss = (loss + smoothing / classes * (scales[2] * log_sum - below)) * scales[0]
                losses[row] = loss + scales[1] * (top + log_sum) ** 2
                statistics[2 * row], statistics[2 * row + 1] = top, log_sum

    return kernel


def _backward(narrow: Any, wide: Any) -> Callable[[Any], None]:
    size = narrow.itemsize

    def kernel(given: Any) -> None:
        logits, stride, rows, classes, each = given[0], given[1], given[2], given[3], given[4]
        targets, weight, scales, smoothing = (
            cells(given[5], _INDEX),
            given[6],
            cells(given[7], wide),
            as_float(given[8]),
        )
        statistics, grads, results, grad_stride = cells(given[9], wide), cells(given[10], wide), given[11], given[12]
        while True:
            task = next_task(given)
            if task < 0:
                return
            for row in range(task * each, min((task + 1) * each, rows)):
                x, result, target = logits + row * stride * size, results + row * classes * size, targets[row]
                if target < 0:
                    for at in range(0, classes, LANES):
                        store(result, narrow, at, classes, splat(0, wide))
                    continue
                top, log_sum, grad = (
                    statistics[2 * row],
                    float(statistics[2 * row + 1]),
                    float(grads[row * grad_stride]),
                )
                class_weight = cells(weight, wide)[target] if weight else 1.0
                hit, even = grad * scales[0] * (1 - smoothing) * class_weight, grad * scales[0] * smoothing / classes
                factor = (hit + even * scales[2] + 2 * grad * scales[1] * (top + log_sum)) * math.exp(-log_sum)
                # Before the result, which may be the logits, is written.
                at_target = exp(load(x, narrow, target, target + 1) - top) * factor - (even * class_weight + hit)
                for at in range(0, classes, LANES):
                    value = exp(load(x, narrow, at, classes) - top) * factor
                    if smoothing:
                        value = value - even * load(weight, wide, at, classes) if weight else value - even
                    store(result, narrow, at, classes, value)
                store(result, narrow, target, target + 1, at_target)

    return kernel
