"""Ranks imitated in one process: splits a dense tensor by a placement, and joins the ranks' results again."""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Placement

from rankwise.parallel.rules.derive import kind_of

RANKS = 3


def split(dense: Tensor, placement: Any, random: torch.Generator) -> list[Tensor]:
    kind = kind_of(placement)
    if placement.is_shard():  # 4 rows give 2, 2 and none
        step = -(-dense.shape[placement.dim] // RANKS)
        return list(dense.tensor_split([step * rank for rank in range(1, RANKS)], placement.dim))
    if kind is None:
        return [dense] * RANKS
    noise = 2 * torch.randn(RANKS, *dense.shape, dtype=dense.dtype, generator=random)
    if kind in ("sum", "avg"):
        return list(dense / (RANKS if kind == "sum" else 1) + noise - noise.mean(0))
    if not isinstance(kind, str):
        return list(dense * noise.abs() / torch.linalg.vector_norm(noise, kind, 0))
    gaps = noise.abs().masked_fill(noise > 2.5, math.inf) * (1 if kind == "min" else -1)
    others = (dense + gaps).nan_to_num(0, math.inf, -math.inf).where(dense.isfinite(), noise)
    others = torch.minimum(others, dense) if kind == "max" else torch.maximum(others, dense)
    return list(others.scatter(0, noise.argmin(0, keepdim=True), dense[None]))


def join(parts: list[Tensor], placement: Placement) -> list[Tensor]:
    """What each rank would take the whole to be."""
    kind = kind_of(placement)
    if placement.is_shard():
        return [torch.cat(parts, placement.dim)]  # type: ignore[attr-defined]
    if kind is None:
        return parts
    stacked = torch.stack(parts).double()
    if kind in ("sum", "avg"):
        return [stacked.sum(0) if kind == "sum" else stacked.mean(0)]
    if isinstance(kind, str):  # a backend may keep a NaN or drop it
        return [
            reduce(each, stacked)
            for each in ((torch.maximum, torch.fmax) if kind == "max" else (torch.minimum, torch.fmin))
        ]
    return [stacked.pow(kind).sum(0).pow(1 / kind)]


def fitted(dense: Tensor, placement: Placement, random: torch.Generator) -> Tensor:
    """A value that can have this placement: a norm is not negative, and other partial values get infinities."""
    kind = kind_of(placement)
    if isinstance(kind, str):
        draw = torch.rand(dense.shape, generator=random)
        return dense.masked_fill(draw < 0.1, math.inf).masked_fill(draw > 0.9, -math.inf)
    return dense if kind is None else dense.abs()
