"""How a group's ranks settle things among themselves, and the error when they cannot."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from rankwise.capture.notices import reason
from rankwise.core.errors import RankwiseError
from rankwise.core.text import numbered

REFUSED = -1  # the signature of a rank whose own arguments were wrong
_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}


class AllReduceError(RankwiseError, RuntimeError):
    """The ranks disagree about a call, or one is gone."""


@contextmanager
def reaching_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "Invalid scalar type" in str(error):
            raise AllReduceError("The group's backend cannot sum this dtype. Convert the tensor first.") from error
        raise AllReduceError(f"A peer cannot be reached, and may have died or timed out. {reason(error)}") from error


def from_all(value: Any, group: Any) -> list[Any]:
    values: list[Any] = [None] * group.size()
    with reaching_peers():
        dist.all_gather_object(values, value, group)
    return values


def mismatch(signatures: list[int], ranks: list[int]) -> AllReduceError:
    """A signature is the number of elements, and in its last byte the dtype."""
    sides: dict[int, list[int]] = {}
    for rank, signature in zip(ranks, signatures, strict=True):
        sides.setdefault(signature, []).append(rank)
    if len(sides) == 1:
        return AllReduceError(f"Rank {ranks[0]} passed no bias, and another did. Pass the same bias on every rank.")
    words = [
        f"{numbered('rank', own)} "
        + ("had a bad argument" if each == REFUSED else f"passed {each >> 8:,} elements of {_DTYPES[each & 255]}")
        for each, own in sides.items()
    ]
    return AllReduceError(f"The sizes or dtypes in an all-reduce differ: {'; '.join(words[:4])}. Pass like tensors.")
