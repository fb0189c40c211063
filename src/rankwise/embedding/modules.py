"""`nn.Embedding` and `nn.EmbeddingBag` on a table. Their rows are no parameters, so DDP and FSDP leave them alone."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from rankwise.embedding.files import TableError
from rankwise.embedding.table import Table, as_ids, check_ids
from rankwise.embedding.tensor import KVTensor, owners


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, module: "KVEmbedding", ids: Tensor) -> Tensor:
        ctx.module, ctx.ids = module, ids
        return module._fetch(ids.cpu()).to(ids.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.module._gradients.append((ctx.ids.cpu(), grad.detach().to("cpu", torch.float32)))
        return None, None, None


class KVEmbedding(nn.Module):
    """With a `group`, each rank's table holds the ids that leave its rank when divided by the group's size.

    Every rank must then make each forward call and each optimiser step, and gradients are averaged over the ranks.
    """

    def __init__(self, table: Table, *, padding_idx: int | None = None, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise TableError(f"{type(self).__name__} takes a Table, such as Table(folder, dim=64), not {table!r}.")
        self.table, self.embedding_dim, self._group = table, table.dim, group
        self.padding_idx = None if padding_idx is None else int(as_ids([padding_idx])[0])
        self._shard = (0, 1) if group is None else (group.rank(), group.size())
        self.anchor = torch.zeros(0, device="cpu", requires_grad=True)  # what makes a lookup part of autograd's graph
        self._gradients: list[tuple[Tensor, Tensor]] = []
        padding = self.padding_idx  # its row starts as zeros, like PyTorch's
        if padding is not None and int(owners([padding], self._shard[1])) == self._shard[0] and padding not in table:
            table.put([padding], torch.zeros(1, table.dim, device="cpu"))

    @property
    def weight(self) -> KVTensor:
        return KVTensor(self.table, shard=self._shard)

    def requires_grad_(self, requires_grad: bool = True) -> "KVEmbedding":
        self.anchor.requires_grad_(requires_grad)
        return self

    def _rows(self, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Each distinct id's row, each id's place among those, and the padding's."""
        check_ids(ids)
        distinct, places = torch.unique(ids.long(), return_inverse=True)
        padding = [] if self.padding_idx is None else (distinct == self.padding_idx).nonzero().flatten().tolist()
        rows = _Lookup.apply(self.anchor, self, distinct)  # type: ignore[no-untyped-call]
        return rows, places, padding[0] if padding else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Tensor:
        rows, places, padding = self._rows(input)
        return F.embedding(places, rows, padding)

    def _route(self, ids: Tensor) -> tuple[Tensor, list[int], list[int]]:
        """The order that sorts ids by owner, and how many go to and come from each rank."""
        owner = owners(ids, self._shard[1])
        going, ones = torch.bincount(owner, minlength=self._shard[1]), [1] * self._shard[1]
        return owner.argsort(stable=True), going.tolist(), self._swap(going, ones, ones).tolist()

    def _swap(self, values: Tensor, going: list[int], coming: list[int]) -> Tensor:
        on_host = "gloo" in dist.get_backend(self._group)
        sent = values.contiguous() if on_host else values.to(torch.accelerator.current_accelerator())
        dist.all_to_all_single(
            received := sent.new_empty((sum(coming), *sent.shape[1:])), sent, coming, going, self._group
        )
        return received.cpu()

    def _fetch(self, ids: Tensor) -> Tensor:
        if self._shard[1] == 1:
            return self.table.get(ids)
        order, going, coming = self._route(ids)
        rows = self._swap(self.table.get(self._swap(ids[order], going, coming)), coming, going)
        return torch.empty_like(rows).index_copy_(0, order, rows)

    def gradient(self) -> tuple[Tensor, Tensor]:
        """The distinct ids of this rank's table that were used since `zero_grad`, and their summed gradients."""
        nothing = (
            torch.zeros(0, dtype=torch.int64, device="cpu"),
            torch.zeros(0, self.embedding_dim, dtype=torch.float32, device="cpu"),
        )
        ids, grads = (torch.cat(each) for each in zip(nothing, *self._gradients, strict=True))
        if self._shard[1] > 1:
            order, going, coming = self._route(ids)
            ids, grads = self._swap(ids[order], going, coming), self._swap(grads[order], going, coming) / self._shard[1]
        distinct, places = torch.unique(ids, return_inverse=True)
        return distinct, grads.new_zeros(len(distinct), self.embedding_dim).index_add_(0, places, grads)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients.clear()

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
            self.table.put(
                torch.arange(len(given))[self._shard[0] :: self._shard[1]], given[self._shard[0] :: self._shard[1]]
            )
        elif given.source is not self.table:
            raise TableError(f"{prefix}weight is another table's. Copy a table through rankwise.checkpoint.")


class KVEmbeddingBag(KVEmbedding):
    def __init__(
        self,
        table: Table,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise TableError(f"The mode is sum, mean or max, not {mode!r}.")
        super().__init__(table, padding_idx=padding_idx, group=group)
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
