"""What the ranks that share a table send each other. They hold either shards of it, or copies."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from xxhash import xxh3_64_intdigest

from rankwise.embedding.errors import TableError
from rankwise.embedding.gradient import NORM_ORDERS, SparseRows
from rankwise.embedding.table import Table
from rankwise.embedding.tensor import owners


def fetch_from_shards(table: Table, ids: Tensor, group: Any) -> Tensor:
    order, going, coming = _route(ids, group)
    asked_for = _all_to_all(ids[order], going, coming, group)
    rows = _all_to_all(table.get(asked_for), coming, going, group)
    return torch.empty_like(rows).index_copy_(0, order, rows)


def add_to_shards(held: SparseRows, new: SparseRows, group: Any) -> SparseRows:
    """This rank's gradient so far, plus the average of what all ranks have newly found for its shard."""
    order, going, coming = _route(new.ids, group)
    ids, values = (_all_to_all(part[order], going, coming, group) for part in (new.ids, new.values))
    total = SparseRows.summed([held, SparseRows(ids, values / group.size())])
    own_norms = torch.tensor([[total.own_norm(order) for order in NORM_ORDERS]], dtype=torch.float64, device="cpu")
    norms = _all_gather(own_norms, [1] * group.size(), group)
    total.whole_norms = {
        order: float(torch.linalg.vector_norm(column, order))
        for order, column in zip(NORM_ORDERS, norms.unbind(1), strict=True)
    }
    return total


def average_over_copies(table: Table, own: SparseRows, group: Any) -> SparseRows:
    """Every rank gets the same bits, so copies that start alike stay alike."""
    counts = _numbers_of_all(len(own.ids), group)
    ids, values = (_all_gather(part, counts, group) for part in (own.ids, own.values))
    total = SparseRows.summed([SparseRows(ids, values / group.size())])
    digest = xxh3_64_intdigest(table.get(total.ids, with_state=True).numpy().tobytes()) >> 1
    if len(set(_numbers_of_all(digest, group))) > 1:
        raise TableError(
            f"Under DDP the ranks' tables are copies, but the rows in {table.folder} differ from another rank's. Give "
            "the tables one seed and the same rows, or shard the table with group=."
        )
    return total


def _route(ids: Tensor, group: Any) -> tuple[Tensor, list[int], list[int]]:
    """The order that sorts ids by owner, and how many go to and come from each rank."""
    owner, ones = owners(ids, group.size()), [1] * group.size()
    going = torch.bincount(owner, minlength=group.size())
    return owner.argsort(stable=True), going.tolist(), _all_to_all(going, ones, ones, group).tolist()


def _numbers_of_all(own: int, group: Any) -> list[int]:
    return _all_gather(torch.tensor([own], device="cpu"), [1] * group.size(), group).tolist()


def _all_gather(values: Tensor, counts: list[int], group: Any) -> Tensor:
    """As an all-to-all, since gloo's all-gather needs equal sizes."""
    return _all_to_all(torch.cat([values] * group.size()), [len(values)] * group.size(), counts, group)


def _all_to_all(values: Tensor, going: list[int], coming: list[int], group: Any) -> Tensor:
    on_host = "gloo" in dist.get_backend(group)
    sent = values.contiguous() if on_host else values.to(torch.accelerator.current_accelerator())
    received = sent.new_empty((sum(coming), *sent.shape[1:]))
    dist.all_to_all_single(received, sent, coming, going, group)
    return received.cpu()
