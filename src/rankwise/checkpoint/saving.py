"""Saves a state: plans on the calling thread, and writes there or in the background."""

import os
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_digest

from rankwise.checkpoint.boxes import Box
from rankwise.checkpoint.errors import CheckpointError
from rankwise.checkpoint.folder import Folder, Location
from rankwise.checkpoint.index import Item, Path
from rankwise.checkpoint.planning import Offer, plan
from rankwise.checkpoint.ranks import Ranks
from rankwise.checkpoint.records import bytes_of, dense_on_host, dumps, loads
from rankwise.checkpoint.shards import Rows, Streamed, UnevenShard, parts_of
from rankwise.checkpoint.tree import leaves, name_of
from rankwise.checkpoint.writing import Task, Written, commit, file_name, write_file

_SAMPLES, _COMPARED_WHOLE = 64, 1 << 14  # elements
_pending: list[Future[None]] = []
os.register_at_fork(after_in_child=_pending.clear)


def save(
    state: Any, path: Location, *, group: Any = None, alone: bool = False, background: bool = False
) -> Future[None] | None:
    """Replace the checkpoint at `path` with `state`, all at once. Every rank of `group` calls it, unless `alone`.

    With `background`, it copies this rank's tensors and returns a future. The next save or load waits for that.
    """
    return save_then(state, Folder(path), Ranks(group, alone), background, lambda: None)


def finish_saving() -> None:
    wait(_pending)
    _pending.clear()


def save_then(
    state: Any, folder: Folder, ranks: Ranks, background: bool, afterwards: Callable[[], None]
) -> Future[None] | None:
    finish_saving()
    with ExitStack() as stack:
        own = _Save(folder, stack, ranks.size > 1)
        token, chosen, warning = ranks.each(partial(own.offers, state), own.planned)
        if warning:
            warnings.warn(warning, stacklevel=3)
        if not background:
            own.write(ranks, token, own.tasks(chosen, False), afterwards)
            return None
        tasks: list[Task] = ranks.each(partial(own.tasks, chosen, True))
        aside = ranks.for_a_thread()
        held = stack.pop_all()

    def write() -> None:
        try:
            with held:
                own.write(aside, token, tasks, afterwards)
        except Exception as error:  # nobody may ever ask the future
            warnings.warn(f"The background save to {folder.name} failed. {error}", stacklevel=1)
            raise

    pool = ThreadPoolExecutor(1, "rankwise-checkpoint")
    _pending.append(future := pool.submit(write))
    pool.shutdown(wait=False)
    return future


class _Save:
    def __init__(self, folder: Folder, stack: ExitStack, shared: bool) -> None:
        self._folder, self._stack, self._shared = folder, stack, shared
        self._sources: dict[str, Any] = {}
        self._items: dict[str, Item] = {}  # on the first rank

    def offers(self, state: Any) -> tuple[str, dict[str, Offer]]:
        found: dict[str, Offer] = {}
        for leaf in leaves(state).values():
            values: dict[Path, Any] = {leaf.path: leaf.value}
            if isinstance(leaf.value, Streamed):
                frozen, release = leaf.value.frozen()
                self._stack.callback(release)
                values = (
                    {(*leaf.path, key): each for key, each in frozen.items()}
                    if isinstance(frozen, dict)
                    else {leaf.path: frozen}
                )
            found |= {name_of(path): self._offer(path, value, leaf.of_optimizer) for path, value in values.items()}
        return self._folder.name, found

    def _offer(self, path: Path, value: Any, of_optimizer: bool) -> Offer:
        name = name_of(path)
        if isinstance(value, Rows):
            self._sources[name] = value
            first = _fingerprint(value.read(0, min(value.shape[0], _SAMPLES))) if self._shared else b""
            return Offer(path, value.dtype, value.shape, {Box.whole(value.shape): first}, shard=value.shard)
        if parts := parts_of(name, value):
            self._sources[name] = dict(parts.local)
            boxes = {box: _fingerprint(tensor) if self._shared else b"" for box, tensor in parts.local}
            return Offer(path, parts.dtype, parts.shape, boxes, of_optimizer or isinstance(value, UnevenShard))
        try:
            loads(pickled := dumps(value))
        except Exception as error:  # pickling runs the value's own code
            reason = error if isinstance(error, CheckpointError) else f"a {type(value).__name__} is not a plain value"
            raise CheckpointError(
                f"{name} could not be loaded again: {reason}. Give it state_dict() and load_state_dict(), or pass its "
                "class to torch.serialization.add_safe_globals."
            ) from None
        self._sources[name] = pickled
        return Offer(path, None, (), {Box((), ()): _fingerprint(value) if self._shared else b""})

    def planned(self, offers: list[tuple[str, dict[str, Offer]]]) -> list[tuple[str, list[tuple[str, Box]], str]]:
        for rank, (folder, _) in enumerate(offers):
            if folder != self._folder.name:
                raise CheckpointError(
                    f"Rank 0 is saving to {self._folder.name}, and rank {rank} to {folder}. Give every rank the same "
                    "path, or pass alone=True for a checkpoint of each rank's own."
                )
        self._items, tasks, warning = plan([own for _, own in offers])
        token = os.urandom(8).hex()
        return [(token, own, "" if rank else warning) for rank, own in enumerate(tasks)]

    def tasks(self, chosen: list[tuple[str, Box]], copies: bool) -> list[Task]:
        found: list[Task] = []
        for name, box in chosen:
            source = self._sources[name]
            if isinstance(source, Rows):
                source = (source.dtype, partial(_from_rows, source, box))
            elif isinstance(source, dict):
                tensor = source[box].to("cpu", copy=True) if copies else source[box]
                source = (tensor.dtype, partial(_from_tensor, tensor, box))
            found.append((name, box, source))
        self._sources.clear()
        return found

    def write(self, ranks: Ranks, token: str, tasks: list[Task], afterwards: Callable[[], None]) -> None:
        name = file_name(token, ranks.rank)

        def finish(written: list[Written]) -> list[None]:
            commit(self._folder, self._items, written)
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


def _from_tensor(tensor: Tensor, box: Box, slab: Box) -> Tensor:
    return tensor[slab.within(box)]


def _from_rows(rows: Rows, box: Box, slab: Box) -> Tensor:
    first, *rest = slab.within(box)
    return rows.read(first.start, first.stop)[(slice(None), *rest)]


def _fingerprint(value: Any) -> bytes:
    """Enough to tell a copy from another rank's own value. A pickle would not do: equal values' can differ."""
    if isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_meta or value.is_quantized):
        if value.numel() > _COMPARED_WHOLE:
            places = torch.arange(_SAMPLES, device=value.device) * (value.numel() - 1) // (_SAMPLES - 1)
            value = value[torch.unravel_index(places, value.shape)]
        return xxh3_64_digest(bytes_of(dense_on_host(value)))
    if isinstance(value, np.ndarray | np.generic):
        return xxh3_64_digest(value.tobytes())
    if isinstance(value, list | tuple):
        return xxh3_64_digest(b"".join(map(_fingerprint, value)))
    if isinstance(value, set | Mapping):
        return xxh3_64_digest(b"".join(sorted(map(_fingerprint, value if isinstance(value, set) else value.items()))))
    return xxh3_64_digest(ascii(value).encode()) if isinstance(value, int | float | str | bytes) else b""
