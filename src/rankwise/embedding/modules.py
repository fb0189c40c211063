"""`nn.Embedding` and `nn.EmbeddingBag` on a table."""

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from rankwise.embedding import exchange, internals, wrappers
from rankwise.embedding.errors import TableError
from rankwise.embedding.gradient import Handle, RowGradient, SparseRows
from rankwise.embedding.table import Table, as_ids, check_ids
from rankwise.embedding.tensor import KVTensor, owners

_serial_numbers = itertools.count()


class _BackwardPass:
    """Collects the lookups' gradients. At its end each module takes its own, in one order on all ranks."""

    running: ClassVar["WeakValueDictionary[int, _BackwardPass]"] = WeakValueDictionary()

    def __init__(self) -> None:
        self.found: dict[KVEmbedding, list[SparseRows]] = {}
        self.loss_is_scaled = wrappers.loss_is_scaled()
        internals.after_backward_pass(self._end)

    @classmethod
    def current(cls) -> "_BackwardPass":
        return cls.running.get(internals.backward_pass()) or cls.running.setdefault(internals.backward_pass(), cls())

    def _end(self) -> None:
        for module in sorted(self.found, key=lambda module: module._serial_number):
            module._accumulate(SparseRows.summed(self.found[module]), self.loss_is_scaled)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _handle: Tensor, module: "KVEmbedding", ids: Tensor) -> Tensor:
        ctx.module, ctx.ids = module, ids
        return module._fetch(ids.cpu()).to(ids.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        if internals.accumulates_into(ctx.next_functions[0][0]):
            rows = SparseRows(ctx.ids.cpu(), grad.detach().to("cpu", torch.float32))
            _BackwardPass.current().found.setdefault(ctx.module, []).append(rows)
        return None, None, None


class _Weight(KVTensor):
    """It can be frozen and set as nn.Embedding's weight can."""

    def __init__(self, table: Table, shard: tuple[int, int], handle: Handle) -> None:
        super().__init__(table, shard=shard)
        self._handle = handle

    @property
    def requires_grad(self) -> bool:
        return self._handle.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._handle.requires_grad = value

    def requires_grad_(self, requires_grad: bool = True) -> "_Weight":
        self.requires_grad = requires_grad
        return self

    @property
    def data(self) -> "_Weight":
        return self

    @data.setter
    def data(self, dense: Tensor) -> None:
        """It gives the ids from 0."""
        own = slice(self._shard[0], None, self._shard[1])
        self._table().put(torch.arange(len(dense))[own], dense[own])


class KVEmbedding(nn.Module):
    """With a `group`, each rank's table holds the ids that leave its rank when divided by the group's size.

    Without one, under DDP, the ranks' tables are copies. Either way every rank makes each forward and backward pass,
    and gradients are averaged over the ranks. With `alone`, the table is this rank's own.
    """

    def __init__(
        self,
        table: Table,
        *,
        padding_idx: int | None = None,
        group: dist.ProcessGroup | None = None,
        alone: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise TableError(f"{type(self).__name__} takes a Table, such as Table(folder, dim=64), not {table!r}.")
        if alone and group is not None:
            raise TableError("A table is either shared by a group or this rank's alone. Give one of the two.")
        wrappers.wrap_pytorch()
        self.table, self.embedding_dim, self._group, self._alone = table, table.dim, group, alone
        self.padding_idx = None if padding_idx is None else int(as_ids([padding_idx])[0])
        self._shard = (0, 1) if group is None else (group.rank(), group.size())
        self._serial_number = next(_serial_numbers)
        self._ddp_group: dist.ProcessGroup | None = None  # of the DDP that it last ran in
        self._ddp_syncs = True  # false within its no_sync()
        self.handle = Handle(torch.zeros(0, device="cpu"))
        padding = self.padding_idx  # its row starts as zeros, like PyTorch's
        if padding is not None and int(owners([padding], self._shard[1])) == self._shard[0] and padding not in table:
            table.put([padding], torch.zeros(1, table.dim, device="cpu"))

    @property
    def weight(self) -> _Weight:
        return _Weight(self.table, self._shard, self.handle)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """DDP and FSDP ask each module for its own parameters, and must leave the handle alone."""
        for name, parameter in super().named_parameters(prefix, recurse, remove_duplicate):
            if recurse or parameter is not self.handle:
                yield name, parameter

    def _apply(self, fn: Any, recurse: bool = True) -> "KVEmbedding":
        """`to` and its like move the handle with the model's other parameters. The rows stay float32 on the host."""
        moved, gradient = fn(self.handle.detach()), self.handle.grad
        if not moved.is_meta:
            self.handle.grad, self.handle.data = None, moved
            self.handle.grad = RowGradient(gradient.rows, moved) if isinstance(gradient, RowGradient) else None
        return self

    def _rows(self, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Each distinct id's row, each id's place among those, and the padding's."""
        check_ids(ids)
        if (ddp := internals.running_ddp()) is not None:
            self._ddp_group, self._ddp_syncs = ddp.process_group, ddp.require_backward_grad_sync
        distinct, places = torch.unique(ids.long(), return_inverse=True)
        padding = [] if self.padding_idx is None else (distinct == self.padding_idx).nonzero().flatten().tolist()
        rows = _Lookup.apply(self.handle, self, distinct)  # type: ignore[no-untyped-call]
        return rows, places, padding[0] if padding else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Tensor:
        rows, places, padding = self._rows(input)
        return F.embedding(places, rows, padding)

    def _fetch(self, ids: Tensor) -> Tensor:
        return exchange.fetch_from_shards(self.table, ids, self._group) if self._shard[1] > 1 else self.table.get(ids)

    def gradient(self) -> SparseRows:
        """Of the rows of this rank's table that were used since `zero_grad`."""
        held = self.handle.grad
        return held.rows if isinstance(held, RowGradient) else SparseRows.empty(self.embedding_dim)

    def _accumulate(self, new: SparseRows, loss_is_scaled: bool) -> None:
        held = self.gradient()
        if self._shard[1] > 1:
            total = exchange.add_to_shards(held, new, self._group)
        else:
            total = SparseRows.summed([held, new]) if len(held.ids) else new
            if (copies := self._group_of_copies()) is not None and self._ddp_syncs:
                total = exchange.average_over_copies(self.table, total, copies)
        total.loss_was_scaled = loss_is_scaled or held.loss_was_scaled
        self.handle.grad = RowGradient(total, self.handle)

    def _group_of_copies(self) -> dist.ProcessGroup | None:
        if self._alone or self._group is not None or not dist.is_initialized() or dist.get_world_size() == 1:
            return None
        if self._ddp_group is None:
            raise TableError(
                f"The table in {self.table.folder} is trained on one of {dist.get_world_size()} ranks with nothing to "
                "keep it in step with theirs. Give its module group= to shard it over ranks, call it inside DDP to "
                "keep copies, or give alone=True if it is this rank's own."
            )
        return self._ddp_group if self._ddp_group.size() > 1 else None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight

    def _load_from_state_dict(
        self, state: Any, prefix: str, _about: Any, _strict: bool, missing: list[str], *_: Any
    ) -> None:
        """A checkpoint fills the table itself. A dense weight, such as nn.Embedding's, gives the ids from 0."""
        given = state.get(f"{prefix}weight")
        if given is None:
            missing.append(f"{prefix}weight")
        elif isinstance(given, Tensor):
            self.weight.data = given
        elif given.source is not self.table:
            raise TableError(f"{prefix}weight is another table's. Copy a table through rankwise.checkpoint.")


class KVEmbeddingBag(KVEmbedding):
    """Like `nn.EmbeddingBag`, with its rows in a `Table` on disk."""

    def __init__(
        self,
        table: Table,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        group: dist.ProcessGroup | None = None,
        alone: bool = False,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise TableError(f"The mode is sum, mean or max, not {mode!r}.")
        super().__init__(table, padding_idx=padding_idx, group=group, alone=alone)
        self.mode, self.include_last_offset = mode, include_last_offset

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        rows, places, padding = self._rows(input)
        options: dict[str, Any] = {
            "mode": self.mode,
            "include_last_offset": self.include_last_offset,
            "padding_idx": padding,
        }
        rows = rows if len(rows) else torch.cat([rows, rows.new_zeros(1, self.embedding_dim)])
        return F.embedding_bag(
            places, rows, None if offsets is None else offsets.long(), per_sample_weights=per_sample_weights, **options
        )
