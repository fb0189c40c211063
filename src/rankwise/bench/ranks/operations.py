"""Each operation's buffers, call and right answer. The values are small whole numbers, so every sum is exact."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankwise.bench.ranks.internals import all_gather_single, reduce_scatter_single
from rankwise.comms.fused.api import all_reduce
from rankwise.comms.fused.paths import all_reduce_path

_PERIOD = 251  # a prime, so that data in the wrong place shows
_LARGEST_SUM = 120  # with a bias, it fits int8 and is exact in bfloat16
_POISON = -1


class Trial(NamedTuple):
    call: Callable[[], Any]
    output: torch.Tensor
    initial: torch.Tensor | None  # what the output holds before the call, if it is an input too
    expected: torch.Tensor | None  # None where this rank gets nothing
    size_bytes: int
    path: str | None = None

    def reset(self) -> None:
        self.output.fill_(_POISON) if self.initial is None else self.output.copy_(self.initial)

    def wrong(self) -> torch.Tensor | int:
        """On a device this stays a tensor, so that checking waits for nothing."""
        if self.expected is None or (self.output.is_cpu and torch.equal(self.output, self.expected)):
            return 0
        return (self.output != self.expected).sum()


class Trials:
    """One method for each operation."""

    def __init__(self, group: Any, dtype: torch.dtype, device: torch.device, size_bytes: int) -> None:
        self._group, self._dtype, self._device = group, dtype, device
        self._rank, self._ranks, self._members = group.rank(), group.size(), dist.get_process_group_ranks(group)
        self._count = max(size_bytes // dtype.itemsize, 1)
        self._part = max(self._count // self._ranks, 1)

    def _tiled(self, pattern: torch.Tensor, count: int, first: int = 0) -> torch.Tensor:
        return pattern.roll(-first).to(self._device, self._dtype).repeat(count // _PERIOD + 1)[:count]

    def _data(self, source: int, count: int, target: int = 0) -> torch.Tensor:
        return self._tiled((torch.arange(_PERIOD) * 7 + source * 13 + target * 29) % 101, count)

    def _terms(self) -> torch.Tensor:
        """A row for each rank. In a large group they take turns at adding anything."""
        place, rank = torch.arange(_PERIOD), torch.arange(self._ranks)[:, None]
        turns = -(-self._ranks // _LARGEST_SUM)
        return (1 + (place + rank) % max(_LARGEST_SUM // self._ranks, 1)) * ((place + rank) % turns == 0)

    def _trial(
        self,
        call: Callable[[torch.Tensor], Any],
        initial: torch.Tensor | None,
        expected: torch.Tensor | None,
        count: int,
    ) -> Trial:
        like = expected if initial is None else initial
        output = torch.empty(0, dtype=self._dtype, device=self._device) if like is None else torch.empty_like(like)
        return Trial(partial(call, output), output, initial, expected, count * self._dtype.itemsize)

    def _summing(self, call: Callable[[torch.Tensor], Any], gets: bool = True) -> Trial:
        terms, count = self._terms(), self._count
        return self._trial(
            call, self._tiled(terms[self._rank], count), self._tiled(terms.sum(0), count) if gets else None, count
        )

    def all_reduce(self) -> Trial:
        return self._summing(partial(dist.all_reduce, group=self._group))

    def fused_all_reduce(self) -> Trial:
        width = min(self._count & -self._count, 4096)
        bias = self._tiled(torch.arange(_PERIOD) % 5, width)
        trial = self._summing(lambda output: all_reduce(output.view(-1, width), bias, self._group))
        assert trial.expected is not None
        trial.expected.view(-1, width).add_(bias)
        return trial._replace(path=all_reduce_path(trial.output, self._group).name)

    def reduce(self) -> Trial:
        return self._summing(partial(dist.reduce, dst=self._members[0], group=self._group), gets=self._rank == 0)

    def reduce_scatter(self) -> Trial:
        terms, part = self._terms(), self._part
        whole, expected = (
            self._tiled(terms[self._rank], part * self._ranks),
            self._tiled(terms.sum(0), part, self._rank * part % _PERIOD),
        )
        return self._trial(
            lambda output: reduce_scatter_single(output, whole, group=self._group), None, expected, len(whole)
        )

    def all_gather(self) -> Trial:
        own, expected = self._data(self._rank, self._part), self._from_all()
        return self._trial(
            lambda output: all_gather_single(output, own, group=self._group), None, expected, len(expected)
        )

    def _from_all(self) -> torch.Tensor:
        return torch.cat([self._data(source, self._part) for source in range(self._ranks)])

    def gather(self) -> Trial:
        own, is_root = self._data(self._rank, self._part), self._rank == 0

        def call(output: torch.Tensor) -> None:
            dist.gather(own, list(output.chunk(self._ranks)) if is_root else None, self._members[0], self._group)

        return self._trial(call, None, self._from_all() if is_root else None, self._part * self._ranks)

    def scatter(self) -> Trial:
        parts = list(self._from_all().chunk(self._ranks)) if self._rank == 0 else None
        call = partial(dist.scatter, scatter_list=parts, src=self._members[0], group=self._group)
        return self._trial(call, None, self._data(self._rank, self._part), self._part * self._ranks)

    def all_to_all(self) -> Trial:
        return self._exchange(lambda *_: self._part, uneven=False)

    def all_to_all_uneven(self) -> Trial:
        """A part is empty, the usual size, or twice that."""
        return self._exchange(lambda source, target: self._part * ((source + 2 * target + 1) % 3), uneven=True)

    def _exchange(self, length: Callable[[int, int], int], uneven: bool) -> Trial:
        everyone, own = range(self._ranks), self._rank
        sent, received = [length(own, each) for each in everyone], [length(each, own) for each in everyone]
        data = torch.cat([self._data(own, sent[each], each) for each in everyone])
        expected = torch.cat([self._data(each, received[each], own) for each in everyone])
        splits = (received, sent) if uneven else (None, None)
        mean = (
            sum(length(source, target) for source in everyone for target in everyone) // self._ranks
            if uneven
            else len(data)
        )
        return self._trial(
            lambda output: dist.all_to_all_single(output, data, splits[0], splits[1], self._group), None, expected, mean
        )

    def broadcast(self) -> Trial:
        data, call = self._data(0, self._count), partial(dist.broadcast, src=self._members[0], group=self._group)
        return self._trial(call, data if self._rank == 0 else None, data, self._count)

    def send(self) -> Trial:
        """From the first member to the last."""
        data, last = self._data(0, self._count), self._ranks - 1
        if self._rank == last:
            return self._trial(partial(dist.recv, src=self._members[0], group=self._group), None, data, self._count)
        return self._trial(
            lambda _: self._rank or dist.send(data, self._members[last], self._group), None, None, self._count
        )

    def send_recv(self) -> Trial:
        """Each member sends to the next, and receives from the one before."""
        own, before = self._data(self._rank, self._count), (self._rank - 1) % self._ranks

        def call(output: torch.Tensor) -> None:
            send = dist.P2POp(dist.isend, own, self._members[(self._rank + 1) % self._ranks], self._group)
            for work in dist.batch_isend_irecv(
                [send, dist.P2POp(dist.irecv, output, self._members[before], self._group)]
            ):
                work.wait()

        return self._trial(call, None, self._data(before, self._count), self._count)

    def barrier(self) -> Trial:
        return self._trial(lambda _: dist.barrier(self._group), None, None, 0)
