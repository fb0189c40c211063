"""Grouped products on a CPU: torch's BLAS, straight into the result. A kernel of our own was no faster."""

import torch
from torch import Tensor

from rankwise.kernels.common import KernelError


def _sizes(offs: Tensor, rows: int) -> list[int]:
    """The last is of the rows that are in no group."""
    ends = offs.tolist()
    sizes = [end - start for start, end in zip([0, *ends], [*ends, rows], strict=True)]
    if min(sizes) < 0:
        raise KernelError(f"grouped_gemm's groups must end in order, within its {rows:,} rows, unlike {ends[:20]}.")
    return sizes


def product(x: Tensor, weights: Tensor, offs: Tensor, result: Tensor) -> None:
    sizes = _sizes(offs, x.shape[0])
    *outputs, rest = result.split_with_sizes(sizes)
    for size, rows, matrix, output in zip(sizes, x.split_with_sizes(sizes), weights.unbind(), outputs, strict=False):
        if size:
            torch.mm(rows, matrix, out=output)
    if sizes[-1]:
        rest.zero_()


def outer_sums(left: Tensor, right: Tensor, offs: Tensor, result: Tensor) -> None:
    sizes = _sizes(offs, left.shape[0])
    parts = (left.t().split_with_sizes(sizes, 1), right.split_with_sizes(sizes), result.unbind())
    for columns, rows, output in zip(*parts, strict=False):
        torch.mm(columns, rows, out=output)
