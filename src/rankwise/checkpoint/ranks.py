"""The ranks that save or load together. What fails on one is raised on all, so that none waits for ever."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from rankwise.checkpoint.errors import CheckpointError

_Result = TypeVar("_Result")
_side_groups: dict[Any, Any] = {}


class Ranks:
    def __init__(self, group: Any = None, alone: bool = False) -> None:
        together = not alone and dist.is_available() and dist.is_initialized()
        self._group = (group or dist.group.WORLD) if together else None
        self.rank, self.size = (dist.get_rank(group), dist.get_world_size(group)) if together else (0, 1)
        if self.rank < 0:
            raise CheckpointError(f"Rank {dist.get_rank()} is not in the given group. Call this on its members only.")

    def for_a_thread(self) -> "Ranks":
        """A thread's collectives must not mix with the training's."""
        if self.size == 1:
            return self
        if self._group not in _side_groups:
            members = dist.get_process_group_ranks(self._group)
            some = len(members) < dist.get_world_size()
            _side_groups[self._group] = dist.new_group(members, backend="gloo", use_local_synchronization=some)
        return Ranks(_side_groups[self._group])

    def each(self, work: Callable[[], Any], then: Callable[[list[Any]], list[_Result]] | None = None) -> _Result:
        """Runs `work` on every rank, and `then` on the first with all their results. That gives one for each rank."""
        if self.size == 1:
            own = work()
            return then([own])[0] if then else own
        own, error = _attempt(work, self.rank)
        gathered: Any = [None] * self.size if self.rank == 0 else None
        replies: Any = None
        reply: list[Any] = [None]
        self._exchange(dist.gather_object, (own if then and not error else None, _bare(error)), gathered, group_dst=0)
        if gathered:
            failure = next(filter(None, (each for _, each in gathered)), None)
            results, error = (
                (None, error) if failure or not then else _attempt(lambda: then([each for each, _ in gathered]), None)
            )
            replies = [(each, failure or _bare(error)) for each in results or [None] * self.size]
        self._exchange(dist.scatter_object_list, reply, replies, group_src=0)
        if error or reply[0][1]:
            raise error or reply[0][1]
        return reply[0][0] if then else own

    def _exchange(self, collective: Any, *arguments: Any, **where: int) -> None:
        try:
            collective(*arguments, group=self._group, **where)
        except RuntimeError as error:
            raise CheckpointError(f"Lost touch with another rank: {str(error).partition(chr(10))[0]}") from error


def _attempt(work: Callable[[], Any], rank: int | None) -> tuple[Any, CheckpointError | None]:
    try:
        return work(), None
    except Exception as cause:  # the others must hear of any
        known = isinstance(cause, CheckpointError)
        words = f"{cause}" if known else f"{type(cause).__name__}: {cause}"
        error = (type(cause) if isinstance(cause, CheckpointError) else CheckpointError)(
            words if rank is None else f"Rank {rank}: {words}"
        )
        error.__cause__ = None if known else cause
        return None, error


def _bare(error: CheckpointError | None) -> CheckpointError | None:
    return error and type(error)(str(error))
