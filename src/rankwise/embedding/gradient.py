"""The gradient of a table's rows, in a form that PyTorch's own tools can work on.

A table's module has one parameter with no elements, its `Handle`. The handle's `.grad` is a `RowGradient`, which has no
elements either, but holds the gradients of the rows that were used and passes operators on to them. So a parent's
`requires_grad_` and `zero_grad`, clipping and a `GradScaler` reach the rows as they reach any parameter.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.embedding import internals
from rankwise.embedding.errors import TableError

NORM_ORDERS = (1.0, 2.0, math.inf)


class Handle(nn.Parameter):
    has_optimizer = False


@dataclass
class SparseRows:
    """Distinct ids, and a gradient for each, on the host."""

    ids: Tensor
    values: Tensor
    # Of a sharded table: the norms over all shards, by order. They are the same bits on every rank, so that all clip
    # alike. An order is absent once it is no longer known.
    whole_norms: dict[float, float] | None = None
    loss_was_scaled: bool = False

    @classmethod
    def summed(cls, parts: Sequence["SparseRows"]) -> "SparseRows":
        ids, places = torch.unique(torch.cat([part.ids for part in parts]), return_inverse=True)
        values = torch.cat([part.values for part in parts])
        return cls(ids, values.new_zeros(len(ids), values.shape[1]).index_add_(0, places, values))

    @classmethod
    def empty(cls, dim: int) -> "SparseRows":
        ids = torch.zeros(0, dtype=torch.int64, device="cpu")
        return cls(ids, torch.zeros(0, dim, dtype=torch.float32, device="cpu"))

    def own_norm(self, order: float) -> float:
        return float(torch.linalg.vector_norm(self.values, order, dtype=torch.float64)) if len(self.ids) else 0.0

    def norm(self, order: float) -> float:
        if self.whole_norms is None:
            return self.own_norm(order)
        if order not in self.whole_norms:
            raise TableError(
                "The gradient of a sharded table has the norms 1, 2 and inf, until it is clipped by value. Use one of "
                "those, before clipping by value."
            )
        return self.whole_norms[order]

    def is_finite(self) -> bool:
        return math.isfinite(self.own_norm(1) if self.whole_norms == {} else self.norm(math.inf))

    def scale(self, factor: float) -> None:
        self.values.mul_(factor)
        if self.whole_norms:
            self.whole_norms = {order: norm * abs(factor) for order, norm in self.whole_norms.items()}

    def clamp(self, least: float | None = None, most: float | None = None) -> None:
        self.values.clamp_(least, most)
        if self.whole_norms:
            self.whole_norms = {}

    def clear(self) -> None:
        self.ids, self.values, self.loss_was_scaled = self.ids[:0], self.values[:0], False
        if self.whole_norms is not None:
            self.whole_norms = dict.fromkeys(NORM_ORDERS, 0.0)


class RowGradient(Tensor):
    rows: SparseRows
    __torch_function__ = internals.NO_TORCH_FUNCTION

    def __new__(cls, rows: SparseRows, like: Tensor) -> "RowGradient":
        return internals.tensor_without_storage(cls, like)

    def __init__(self, rows: SparseRows, like: Tensor) -> None:
        self.rows = rows

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"RowGradient({len(self.rows.ids):,} rows of {self.rows.values.shape[1]})"

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            raise TableError("The gradient of a table cannot be replaced. Change it in place, with mul_ or div_.")

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, (first, *rest), kwargs = op.overloadpacket.__name__, args, kwargs or {}
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(first, *rest)
        if name == "_foreach_norm":
            return [torch.linalg.vector_norm(tensor, *rest, **kwargs) for tensor in first]
        if name == "_foreach_mul_" and _is_number(rest[0]):
            for tensor in first:
                tensor.mul_(rest[0])
            return None
        if isinstance(first, cls) and (result := first.apply_to_rows(op, name, rest, kwargs)) is not NotImplemented:
            return result
        raise TableError(
            f"The gradient of a table does not support {name}. It can be scaled, clipped and zeroed, and SparseSGD or "
            "RowWiseAdagrad applies it. In other code, pass over parameters that have no elements."
        )

    def apply_to_rows(self, op: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        rows = self.rows
        if name in ("detach", "alias"):
            return RowGradient(rows, self)
        if name == "_to_copy":
            copied = SparseRows(rows.ids, rows.values.clone(), rows.whole_norms, rows.loss_was_scaled)
            return RowGradient(copied, op(torch.empty(0, dtype=self.dtype, device=self.device), **kwargs))
        if name == "linalg_vector_norm":
            dtype = kwargs.get("dtype") or torch.promote_types(self.dtype, torch.float32)
            return torch.tensor(rows.norm(args[0] if args else 2), dtype=dtype, device=self.device)
        if not all(map(_is_number, args)):
            return NotImplemented
        if name in ("mul_", "div_"):
            rows.scale(float(args[0]) if name == "mul_" else 1 / float(args[0]))
        elif name == "clamp_":
            rows.clamp(*args)
        elif name == "zero_":
            rows.clear()
        elif internals.writes_in_place(op) or op.is_view or rows.whole_norms is not None:
            return NotImplemented
        else:  # such as the `pow` of a hand-written norm
            return op(rows.values.to(self.device), *args, **kwargs)
        return self


def _is_number(value: Any) -> bool:
    return value is None or isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _unscale(gradients: Sequence[RowGradient], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        if not gradient.rows.is_finite():
            found_inf.fill_(1)
        gradient.rows.scale(float(inverse_scale))
