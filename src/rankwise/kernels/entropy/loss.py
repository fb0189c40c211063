"""A batch's cross-entropy, worked out for any run of its rows.

With s for the smoothing, w for the class weights and C classes, a row's loss is

    (1 - s) w[target] (lse - x[target]) + s / C sum(w (lse - x))    times scales[0]
    + lse^2                                                         times scales[1]

and scales[2] is sum(w).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rankwise.kernels.common import KernelError, accumulator, check_shape, path

EVERY_ROW = slice(None)


class Options(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    z_loss: float


class Loss:
    def __init__(self, like: Tensor, classes: int, target: Tensor, weight: Tensor | None, options: Options) -> None:
        check_shape("cross_entropy", "weight", weight, (classes,))
        wide = accumulator(like.dtype)
        self._path, self._options = path("entropy", like), options
        target = target.reshape(-1).long()
        counted = target != options.ignore_index
        # The kernels take -1 for a row to ignore, and `classes` for a target that is no class.
        self._target = torch.where(counted, torch.where(target < 0, classes, target.clamp(max=classes)), -1)
        if target.is_cpu and len(target) and int(self._target.max()) == classes:
            wrong = int(target[self._target.argmax()])
            raise KernelError(f"The target {wrong} is not one of the {classes:,} classes, nor ignore_index.")
        self._weight = None if weight is None else weight.to(wide).contiguous()
        rows = weights = one = like.new_ones((), dtype=wide)
        if options.reduction == "mean":
            rows = weights = counted.sum()
            if self._weight is not None:
                weights = (self._weight[self._target.clamp(0, classes - 1)] * counted).sum()
        every_class = one * classes if self._weight is None else self._weight.sum()
        self._scales = torch.stack([one / weights, one * options.z_loss / rows, every_class])

    def forward(self, logits: Tensor, losses: Tensor, statistics: Tensor, rows: slice = EVERY_ROW) -> None:
        if len(logits):
            self._path.forward(logits, *self._common(statistics, rows), losses[rows])

    def backward(
        self, logits: Tensor, statistics: Tensor, grad: Tensor, result: Tensor, rows: slice = EVERY_ROW
    ) -> None:
        """`result` may be the logits."""
        if len(logits):
            by_row = grad.to(self._scales.dtype).reshape(-1).expand(len(self._target))
            self._path.backward(logits, *self._common(statistics, rows), by_row[rows], result)

    def _common(self, statistics: Tensor, rows: slice) -> tuple[object, ...]:
        smoothing = float(self._options.label_smoothing)
        return self._target[rows], self._weight, self._scales, smoothing, statistics.view(-1, 2)[rows]

    def reduced(self, losses: Tensor) -> Tensor:
        # The mean of no rows is NaN, as in PyTorch.
        return losses if self._options.reduction == "none" else losses.sum() + 0 * self._scales[0]
