"""Cross-entropy in Triton. A target that is no class gives NaN, since raising would have to wait for the device."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rankwise.kernels.gpu import launch

TILES = ((256, 2), (4096, 8))  # columns and warps


def _run(
    kernel: Any, logits: Tensor, target: Tensor, weight: Tensor | None, scales: Tensor, smoothing: float, *rest: Any
) -> None:
    columns, warps = next((each for each in TILES if 4 * each[0] >= logits.shape[1]), TILES[-1])
    arguments = (
        logits,
        logits.stride(0),
        logits.shape[1],
        target,
        scales if weight is None else weight,
        scales,
        smoothing,
    )
    options = {"WEIGHTED": weight is not None, "SMOOTH": smoothing > 0, "COLUMNS": columns, "num_warps": warps}
    launch(kernel, (len(logits),), *arguments, *rest, **options)


def forward(*arguments: Any) -> None:
    _run(_forward, *arguments)


def backward(*arguments: Any) -> None:
    _run(_backward, *arguments, arguments[-2].stride(0))


@triton.jit
def _weight_of(weight, target, classes, WEIGHTED: tl.constexpr):
    if WEIGHTED:
        return tl.load(weight + target, target < classes, other=float("nan"))
    return tl.where(target < classes, 1.0, float("nan"))


@triton.jit(do_not_specialize_on_alignment=["targets", "statistics", "losses"])
def _forward(
    logits, stride, classes, targets, weight, scales, smoothing, statistics, losses,
    WEIGHTED: tl.constexpr, SMOOTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    x, target = logits + row * stride, tl.load(targets + row)
    loss, top, log_sum = 0.0, 0.0, 0.0
    if target >= 0:
        picked = tl.load(x + target, target < classes, other=0.0).to(tl.float32)
        # One pass: the sum is rescaled whenever the largest logit rises. A finite start keeps masked logits at 0.
        top, powers, above = -3.0e38, 0.0, tl.zeros((COLUMNS,), tl.float32)
        for at in range(0, classes, COLUMNS):
            columns = at + tl.arange(0, COLUMNS)
            inside = columns < classes
            value = tl.load(x + columns, inside, other=float("-inf")).to(tl.float32)
            higher = tl.maximum(top, tl.max(value))
            powers = powers * tl.exp(top - higher) + tl.sum(tl.exp(value - higher))
            top = higher
            if SMOOTH:
                lead = tl.where(inside, value - picked, 0.0)
                above += lead * tl.load(weight + columns, inside, other=0.0) if WEIGHTED else lead
        log_sum = tl.log(powers)
        surprise = log_sum - (picked - top)
        loss = (1 - smoothing) * _weight_of(weight, target, classes, WEIGHTED) * surprise
        if SMOOTH:
            loss += smoothing / classes * (tl.load(scales + 2) * surprise - tl.sum(above))
        loss = loss * tl.load(scales) + tl.load(scales + 1) * (top + log_sum) * (top + log_sum)
    tl.store(losses + row, loss)
    tl.store(statistics + 2 * row, top)
    tl.store(statistics + 2 * row + 1, log_sum)


@triton.jit(do_not_specialize=["grad_stride"], do_not_specialize_on_alignment=["targets", "statistics", "grads"])
def _backward(
    logits, stride, classes, targets, weight, scales, smoothing, statistics, grads, results, grad_stride,
    WEIGHTED: tl.constexpr, SMOOTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    target, grad = tl.load(targets + row), tl.load(grads + row * grad_stride)
    top, log_sum = tl.load(statistics + 2 * row), tl.load(statistics + 2 * row + 1)
    hit = grad * tl.load(scales) * (1 - smoothing) * _weight_of(weight, tl.maximum(target, 0), classes, WEIGHTED)
    even = grad * tl.load(scales) * smoothing / classes
    factor = (hit + even * tl.load(scales + 2) + 2 * grad * tl.load(scales + 1) * (top + log_sum)) * tl.exp(-log_sum)
    for at in range(0, classes, COLUMNS):
        columns = at + tl.arange(0, COLUMNS)
        inside = columns < classes
        value = tl.load(
            logits + row * stride + columns, columns < classes * (target >= 0).to(tl.int32), other=float("-inf")
        ).to(tl.float32)
        value = tl.exp(value - top) * factor - tl.where(columns == target, hit, 0.0)
        if SMOOTH:
            value -= even * tl.load(weight + columns, inside, other=0.0) if WEIGHTED else even
        value = tl.where(target >= 0, value, 0.0)
        tl.store(results + row * classes + columns, value.to(results.dtype.element_ty), inside)
