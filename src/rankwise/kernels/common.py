"""What every operation does around its kernel: checks, the choice of a path, and memory."""

import ctypes
import math
import mmap
import os
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from rankwise.core.errors import RankwiseError
from rankwise.core.extras import OLDEST_TRITON, require

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_REQUIRED = ("target", "linear_weight", "weights")  # any other tensor may be None
_HUGE_PAGE = 2 << 20
_ALWAYS_TRITON = os.environ.get("RANKWISE_KERNELS") == "triton"  # for CPU tensors too, in its interpreter


class KernelError(RankwiseError, ValueError):
    """The arguments do not fit the operation."""


class UnlikeError(Exception):
    """Why `patch` leaves a module as it is."""


def check_tensors(name: str, first: Tensor, **others: Tensor | None) -> None:
    if not isinstance(first, Tensor) or first.dtype not in FLOATS or first.dim() == 0:
        given = f"{first.dtype} of shape {tuple(first.shape)}" if isinstance(first, Tensor) else type(first).__name__
        raise KernelError(f"{name} takes a tensor of floats with at least one dimension, not {given}.")
    if first.is_nested or first.is_sparse:
        raise KernelError(f"{name} takes a dense tensor, not a nested or sparse one. Use PyTorch's own operation.")
    for role, other in others.items():
        if other is None and role not in _REQUIRED:
            continue
        if not isinstance(other, Tensor):
            raise KernelError(f"{name}'s {role} must be a tensor, not {type(other).__name__}.")
        if other.device != first.device:
            raise KernelError(f"{name}'s {role} is on {other.device} and its input on {first.device}. Move one.")


def check_shape(name: str, role: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and tensor.shape != shape:
        raise KernelError(f"{name}'s {role} has the shape {tuple(tensor.shape)}, and must have {tuple(shape)}.")


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def autocasts(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64


def lowered(tensor: Tensor) -> Tensor:
    """As autocast gives it to a matrix product."""
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if autocasts(tensor) else tensor


def path(operation: str, tensor: Tensor) -> ModuleType:
    if tensor.is_cpu and not _ALWAYS_TRITON:
        return _loaded(operation, "cpu")
    if tensor.device.type not in ("cuda", "xpu", "cpu") or tensor.dtype == torch.float64:
        raise KernelError(
            f"There is no kernel for {tensor.dtype} on {tensor.device.type}. Use PyTorch's own operation."
        )
    return _loaded(operation, "gpu")


@cache
def _loaded(operation: str, kind: str) -> ModuleType:
    if kind == "cpu":
        require("numba", "kernels", "A kernel on the CPU")
    else:
        require("triton", "triton", "A kernel on a GPU", OLDEST_TRITON)
    return import_module(f"rankwise.kernels.{operation}.{kind}")


def as_rows(tensor: Tensor) -> Tensor:
    """Two dimensions, of which the last is dense. It is a view if it can be."""
    rows = tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    if rows.stride(1) == 1:
        return rows
    if rows.stride(0) == 0:  # as the gradient of a sum is
        return rows[:1].contiguous().expand_as(rows)
    return fresh(rows.shape, rows).copy_(rows)


def fresh(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Asks for huge pages, as NumPy does. Touching 64 MB of new small pages takes longer than any kernel here."""
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        before = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - before) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(tensor.data_ptr() + before), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def unfilled(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """As `fresh`, for a tensor that is only traced."""
    return like.new_empty(shape, dtype=dtype)
