"""Grouped products on a CPU: our own tiles where they are faster, and else torch's BLAS, one group after another."""

from itertools import pairwise

import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor

from rankwise.kernels.common import KernelError
from rankwise.kernels.cpu.tiles import PANEL_WIDTH, TILE_ROWS
from rankwise.kernels.grouped import tiled

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# MKL leaves AVX-512 unused on AMD's processors, so there the tiles win on large groups too.
_IS_BLAS_NARROW = torch.backends.mkl.is_available() and get_host_cpu_name().startswith("znver")
# Below this many multiplications in a group, a call of BLAS for each costs more than its better blocking gains.
_SMALL_GROUP = 1 << 22
# Copying a matrix into panels pays for a few rows only if the matrix is small enough to be in the cache.
_FEW_ROWS, _CACHED_MATRIX = 2 * TILE_ROWS, 1 << 16


def _bounds(offs: Tensor, rows: int) -> list[int]:
    """Where each group starts, and then where the last one ends."""
    bounds = [0, *map(int, offs.tolist())]
    if bounds[-1] > rows or bounds != sorted(bounds):
        raise KernelError(f"grouped_gemm's groups must end in order, within its {rows:,} rows, unlike {bounds[1:21]}.")
    return bounds


def _tiles_are_faster(left: Tensor, width: int, bounds: list[int]) -> bool:
    if not _HAS_AVX512 or left.dtype != torch.float32 or width < PANEL_WIDTH // 2:
        return False
    rows, matrix = bounds[-1] / (len(bounds) - 1), left.shape[1] * width
    if rows < _FEW_ROWS and matrix > _CACHED_MATRIX:
        return False
    return rows * matrix <= _SMALL_GROUP or (_IS_BLAS_NARROW and width >= PANEL_WIDTH * torch.get_num_threads())


def _sizes(bounds: list[int], rows: int) -> list[int]:
    """The last is of the rows that are in no group."""
    return [end - start for start, end in pairwise([*bounds, rows])]


def product(x: Tensor, weights: Tensor, offs: Tensor, result: Tensor) -> None:
    rows = x.shape[0]
    bounds = _bounds(offs, rows)
    if bounds[-1] < rows:
        result[bounds[-1] :].zero_()
    if 1 in weights.stride()[1:] and _tiles_are_faster(x, result.shape[1], bounds):
        tiled.product(x, weights, bounds, result)
        return
    sizes = _sizes(bounds, rows)
    parts = (sizes, x.split_with_sizes(sizes), weights.unbind(), result.split_with_sizes(sizes))
    for size, group, matrix, output in zip(*parts, strict=False):
        if size:
            torch.mm(group, matrix, out=output)


def outer_sums(left: Tensor, right: Tensor, offs: Tensor, result: Tensor) -> None:
    bounds = _bounds(offs, left.shape[0])
    if _tiles_are_faster(left, right.shape[1], bounds):
        tiled.outer_sums(left, right, bounds, result)
        return
    sizes = _sizes(bounds, left.shape[0])
    parts = (left.t().split_with_sizes(sizes, 1), right.split_with_sizes(sizes), result.unbind())
    for columns, rows, output in zip(*parts, strict=False):
        torch.mm(columns, rows, out=output)
