"""Saves a state: plans on the calling thread, and writes there or in the background."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from rankwise.checkpoint import fingerprints
from rankwise.checkpoint.background import finish_saving, start_saving
from rankwise.checkpoint.boxes import Box
from rankwise.checkpoint.claims import Claim, claimed
from rankwise.checkpoint.errors import CheckpointError
from rankwise.checkpoint.folder import Folder, Location
from rankwise.checkpoint.index import Path
from rankwise.checkpoint.planning import Offer, Piece, SavePlan, check_copies, plan
from rankwise.checkpoint.ranks import Ranks
from rankwise.checkpoint.records import dumps, loads
from rankwise.checkpoint.shards import Streamed, StreamedRows, UnevenShard, parts_of
from rankwise.checkpoint.tree import leaves, name_of
from rankwise.checkpoint.writing import Task, Written, commit, file_name, write_file


def save(
    state: Any,
    path: Location,
    *,
    group: Any = None,
    alone: bool = False,
    background: bool = False,
    from_first_rank: Iterable[str] = (),
) -> Future[None] | None:
    """Replace the checkpoint at `path` with `state`, all at once. Every rank of `group` calls it, unless `alone`.

    With `background`, it copies this rank's tensors and returns a future. The next save or load waits for that.
    Entries that differ between ranks are refused, but for those whose names match `from_first_rank`, where `*` is wild.
    """
    return save_then(state, Folder(path), Ranks(group, alone), background, from_first_rank, lambda: None)


def save_then(
    state: Any,
    folder: Folder,
    ranks: Ranks,
    background: bool,
    from_first_rank: Iterable[str],
    afterwards: Callable[[], None],
) -> Future[None] | None:
    with ExitStack() as stack:
        own = _Save(folder, ranks, stack, from_first_rank)
        to_write, to_compare = ranks.each(partial(own.offers, state), own.planned)
        token = ranks.each(partial(own.fingerprints, to_compare), own.begin)
        if not background:
            own.write(ranks, token, own.tasks(to_write, copies=False), afterwards)
            return None
        tasks: list[Task] = ranks.each(partial(own.tasks, to_write, copies=True))
        aside = ranks.for_a_thread()
        held = stack.pop_all()

    def write() -> None:
        with held:
            own.write(aside, token, tasks, afterwards)

    return start_saving(write, folder.name)


class _Save:
    # On the first rank only:
    _plan: SavePlan
    _claim: Claim

    def __init__(self, folder: Folder, ranks: Ranks, stack: ExitStack, from_first_rank: Iterable[str]) -> None:
        self._folder, self._ranks, self._stack = folder, ranks, stack
        self._from_first_rank = [from_first_rank] if isinstance(from_first_rank, str) else list(from_first_rank)
        self._ddp_buffers: set[int] = set()  # by address
        self._sources: dict[str, StreamedRows | dict[Box, Tensor] | memoryview] = {}
        self._plain_values: dict[str, Any] = {}

    def offers(self, state: Any) -> tuple[str, dict[str, Offer]]:
        finish_saving()
        found: dict[str, Offer] = {}
        for leaf in leaves(state, self._ranks, self._note_ddp_buffers).values():
            values: dict[Path, Any] = {leaf.path: leaf.value}
            if isinstance(leaf.value, Streamed):
                frozen, release = leaf.value.frozen()
                self._stack.callback(release)
                values = (
                    {(*leaf.path, key): each for key, each in frozen.items()}
                    if isinstance(frozen, dict)
                    else {leaf.path: frozen}
                )
            for path, value in values.items():
                found[name_of(path)] = self._offer(path, value)._replace(may_differ=self._may_differ(path, value))
        return self._folder.name, found

    def _note_ddp_buffers(self, _path: Path, _values: Any, owner: Any) -> None:
        """DDP overwrites them with the first rank's at its next forward pass, so the others' are no state."""
        for module in owner.modules() if isinstance(owner, nn.Module) else ():
            if isinstance(module, nn.parallel.DistributedDataParallel) and module.broadcast_buffers:
                self._ddp_buffers.update(buffer.data_ptr() for buffer in module.modules_buffers)

    def _may_differ(self, path: Path, value: Any) -> bool:
        if type(value) is Tensor and self._ddp_buffers and value.data_ptr() in self._ddp_buffers:
            return True
        return any(fnmatchcase(name_of(path), pattern.replace("[", "[[]")) for pattern in self._from_first_rank)

    def _offer(self, path: Path, value: Any) -> Offer:
        name = name_of(path)
        if isinstance(value, StreamedRows):
            self._sources[name] = value
            return Offer(path, value.dtype, value.shape, [Box.whole(value.shape)], shard=value.shard)
        if parts := parts_of(name, value):
            self._sources[name] = dict(parts.local)
            boxes = [box for box, _ in parts.local]
            return Offer(path, parts.dtype, parts.shape, boxes, has_offsets=isinstance(value, UnevenShard))
        try:
            loads(pickled := dumps(value))
        except Exception as error:  # pickling runs the value's own code
            reason = error if isinstance(error, CheckpointError) else f"a {type(value).__name__} is not a plain value"
            raise CheckpointError(
                f"{name} could not be loaded again: {reason}. Give it state_dict() and load_state_dict(), or pass its "
                "class to torch.serialization.add_safe_globals. Wrap a random generator in PerRank."
            ) from None
        self._sources[name], self._plain_values[name] = pickled, value
        return Offer(path, None, (), [Box((), ())])

    def planned(self, offers: list[tuple[str, dict[str, Offer]]]) -> list[tuple[list[Piece], list[Piece]]]:
        for rank, (folder, _) in enumerate(offers):
            if folder != self._folder.name:
                raise CheckpointError(
                    f"Rank 0 is saving to {self._folder.name}, and rank {rank} to {folder}. Give every rank the same "
                    "path, or pass alone=True for a checkpoint of each rank's own."
                )
        self._plan = plan([own for _, own in offers])
        return list(zip(self._plan.to_write, self._plan.to_compare, strict=True))

    def fingerprints(self, pieces: list[Piece]) -> list[bytes]:
        found = []
        for name, box in pieces:
            source = self._sources[name]
            if isinstance(source, memoryview):
                found.append(fingerprints.of_value(self._plain_values[name]))
            elif isinstance(source, StreamedRows) and source.fingerprint:
                found.append(source.fingerprint())
            else:
                found.append(fingerprints.of_box(box, *_reader_of(source, box, copies=False)))
        return found

    def begin(self, digests: list[list[bytes]]) -> list[str]:
        check_copies(self._plan, digests)
        self._claim = self._stack.enter_context(claimed(self._folder))
        return [self._claim.token] * len(digests)

    def tasks(self, pieces: list[Piece], copies: bool) -> list[Task]:
        found: list[Task] = []
        for name, box in pieces:
            source = self._sources[name]
            found.append((name, box, source if isinstance(source, memoryview) else _reader_of(source, box, copies)))
        self._sources.clear()
        self._plain_values.clear()
        return found

    def write(self, ranks: Ranks, token: str, tasks: list[Task], afterwards: Callable[[], None]) -> None:
        name = file_name(token, ranks.rank)

        def finish(written: list[Written]) -> list[None]:
            commit(self._folder, self._claim, self._plan.items, written)
            self._claim.release()
            afterwards()
            return [None] * ranks.size

        try:
            written: Written = ranks.each(partial(write_file, self._folder, name, tasks))
        except BaseException:
            # Once all have written, a lost rank may yet have committed, and so nothing is removed after this.
            with suppress(CheckpointError):
                self._folder.remove(name)
            raise
        finally:
            tasks.clear()
        ranks.each(lambda: written, finish)


def _reader_of(source: StreamedRows | dict[Box, Tensor], box: Box, copies: bool) -> tuple[Any, Callable[[Box], Tensor]]:
    """Its dtype, and a function that gives any part of the box."""
    if isinstance(source, StreamedRows):
        return source.dtype, partial(_from_rows, source, box)
    tensor = source[box].to("cpu", copy=True) if copies else source[box]
    return tensor.dtype, lambda slab: tensor[slab.within(box)]


def _from_rows(rows: StreamedRows, box: Box, slab: Box) -> Tensor:
    first, *rest = slab.within(box)
    return rows.read(first.start, first.stop)[(slice(None), *rest)]
