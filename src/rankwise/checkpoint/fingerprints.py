"""Digests that tell whether several ranks' copies of a value are the same."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128, xxh3_128_digest

from rankwise.checkpoint.boxes import Box
from rankwise.checkpoint.records import CHUNK_BYTES, bytes_of, dense_on_host, dumps


def of_box(box: Box, dtype: torch.dtype, read: Callable[[Box], Tensor]) -> bytes:
    """Of every value, with only a chunk on the host at a time."""
    digest = xxh3_128()
    for slab in box.slabs(CHUNK_BYTES // dtype.itemsize):
        digest.update(bytes_of(dense_on_host(read(slab))))
    return digest.digest()


def of_value(value: Any) -> bytes:
    """A pickle would not do: those of equal values differ with the order of a set, and with what is shared."""
    return xxh3_128_digest(type(value).__name__.encode() + _content(value))


def _content(value: Any) -> bytes:
    if isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_meta or value.is_quantized):
        return f"{value.dtype}{tuple(value.shape)}".encode() + bytes_of(dense_on_host(value))
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{value.shape}".encode() + value.tobytes()
    if isinstance(value, list | tuple):
        return b"".join(map(of_value, value))
    if isinstance(value, set | frozenset | Mapping):
        return b"".join(sorted(map(of_value, value.items() if isinstance(value, Mapping) else value)))
    if isinstance(value, int | float | complex | str | bytes | None):
        return ascii(value).encode()
    if isinstance(state := getattr(value, "__dict__", None), dict) and state:
        return of_value(state)
    return bytes(dumps(value))
