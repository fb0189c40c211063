"""Operators that the pack runs itself, because no choice of placements makes them right or cheap."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import Replicate

from rankwise.parallel.internals import ITEM, Op, local_as
from rankwise.parallel.rules import reductions

_aten = torch.ops.aten


def _item(op: Op, args: Sequence[Any], _kwargs: dict[str, Any]) -> Any:
    """PyTorch gives the rank's own part."""
    return op(local_as(args[0], [Replicate()] * args[0].device_mesh.ndim))


def _log_sigmoid_backward(_op: Op, args: Sequence[Any], _kwargs: dict[str, Any]) -> Any:
    """The forward pass's buffer is not monotone, and so is useless once a partial maximum has passed through."""
    return args[0] * torch.sigmoid(-args[1])


HANDLERS: dict[Op, Any] = {
    ITEM: _item,
    _aten.log_sigmoid_backward.default: _log_sigmoid_backward,
    _aten.linalg_vector_norm.default: reductions.vector_norm,
    **dict.fromkeys(
        (getattr(_aten, name).correction for name in ("var", "std", "var_mean", "std_mean")), reductions.variance
    ),
}
