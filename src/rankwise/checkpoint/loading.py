"""Fills a state from a checkpoint, and verifies one."""

import difflib
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rankwise.checkpoint.errors import CheckpointError, CorruptCheckpointError, UnverifiedWarning
from rankwise.checkpoint.folder import Folder, Location
from rankwise.checkpoint.index import Path
from rankwise.checkpoint.ranks import Ranks
from rankwise.checkpoint.reader import Reader
from rankwise.checkpoint.records import CHUNK_BYTES, stored_length
from rankwise.checkpoint.saving import finish_saving
from rankwise.checkpoint.shards import Streamed, parts_of
from rankwise.checkpoint.tree import is_optimizer_state, leaves, name_of
from rankwise.core.text import listing


@dataclass(frozen=True)
class Loaded:
    verified: bool  # false for a checkpoint that PyTorch saved
    unused: tuple[str, ...]  # what it holds that this rank did not ask for


def load(state: Any, path: Location, *, group: Any = None, alone: bool = False) -> Loaded:
    """Fill `state` in place, whatever layout it was saved from. Every rank of `group` calls it, unless `alone`.

    Names and shapes are checked before anything is written. Damage that is found later leaves `state` in part filled.
    """
    finish_saving()
    ranks = Ranks(group, alone)
    own: _Load = ranks.each(lambda: _Load(state, Reader(Folder(path))))
    if not own.reader.verified:
        warnings.warn(
            UnverifiedWarning(f"{own.reader.folder.name} has no checksums, so it is loaded unverified."), stacklevel=2
        )
    with own.reader, torch.no_grad():
        ranks.each(own.fill)
    for owner, values in reversed(own.owners):
        owner.load_state_dict(values)
    used = (*own.leaves, *own.streamed)
    return Loaded(own.reader.verified, tuple(sorted(own.reader.items.keys() - set(used))))


class _Load:
    def __init__(self, state: Any, reader: Reader) -> None:
        self.reader, self.owners, self.streamed = reader, list[tuple[Any, Any]](), list[str]()
        self._below: dict[Path, list[str]] = defaultdict(list)
        for name, item in reader.items.items():
            for depth in range(len(item.path)):
                self._below[item.path[:depth]].append(name)
        self.leaves = leaves(state, self._opened)
        self._parts = {name: parts_of(name, leaf.value) for name, leaf in self.leaves.items()}
        for leaf in self.leaves.values():
            self.streamed += self._below[leaf.path] * isinstance(leaf.value, Streamed)
        # A list is one value while it has no tensor in it.
        missing = [
            name
            for name, leaf in self.leaves.items()
            if name not in reader.items and (self._parts[name] or not self._below[leaf.path])
        ]
        if missing:
            near = difflib.get_close_matches(missing[0], list(reader.items)[:10_000], 1)
            raise CheckpointError(
                f"{reader.folder.name} has no {listing(missing, 4)}.{f' It has {near[0]}.' if near else ''}"
            )
        for name, parts in self._parts.items():
            if parts and (not reader.items[name].dtype or reader.items[name].shape != parts.shape):
                saved = f"has the shape {reader.items[name].shape}" if reader.items[name].dtype else "is not a tensor"
                raise CheckpointError(f"{name} {saved} in {reader.folder.name}, and {parts.shape} here.")

    def _opened(self, path: Path, values: Any, owner: Any) -> None:
        """An empty mapping takes what was saved under it. A new optimiser, above all, has no state yet."""
        self.owners += [(owner, values)] * (owner is not None)
        if is_optimizer_state(values):
            parameters = [each for group in getattr(owner, "param_groups", ()) for each in group["params"]]
            values["state"] = {key: dict(own) for key, own in values["state"].items()}
            keys = {str(key): key for group in values["param_groups"] for key in group["params"]}
            if isinstance(owner, torch.optim.Optimizer):  # it must not keep what the saved one lacked
                values["state"] = {
                    key: own for key, own in values["state"].items() if self._below[(*path, "state", str(key))]
                }
            for name in self._below[(*path, "state")]:
                item = self.reader.items[name]
                key, *rest = item.path[len(path) + 1 :]
                if key in keys and rest and rest[0] not in (own := values["state"].setdefault(keys[key], {})):
                    like = parameters[keys[key]] if parameters and isinstance(keys[key], int) else None
                    own[rest[0]] = (
                        torch.zeros_like(like, dtype=item.dtype)
                        if like is not None
                        and item.dtype
                        and len(rest) == 1
                        and like.shape == item.shape
                        and rest[0] != "step"
                        else None
                    )
        elif not values:
            values.update(dict.fromkeys(self.reader.items[name].path[len(path)] for name in self._below[path]))

    def fill(self) -> None:
        self.reader.read_all([(name, *each) for name, parts in self._parts.items() if parts for each in parts.local])
        for name, leaf in self.leaves.items():
            if self._parts[name]:
                continue
            if isinstance(leaf.value, Streamed):
                leaf.value.restore(self.reader, name)
            elif not isinstance(leaf.holder, tuple):
                leaf.holder[leaf.key] = self._rebuilt(leaf.path)

    def _rebuilt(self, path: Path) -> Any:
        if name_of(path) in self.reader.items:
            self.streamed.append(name_of(path))
            return self.reader.value(name_of(path))
        keys = dict.fromkeys(self.reader.items[name].path[len(path)] for name in self._below[path])
        if all(isinstance(key, int) for key in keys):
            return [
                self._rebuilt((*path, key)) if key in keys else {}
                for key in range(min(max(map(int, keys)) + 1, len(self.reader.items) + 1000))
            ]
        return {key: self._rebuilt((*path, key)) for key in keys}


def verify(path: Location, *, group: Any = None, alone: bool = False) -> bool:
    """Read every byte, each rank a share, and raise on damage. False means that it is whole, but has no checksums."""
    finish_saving()
    ranks = Ranks(group, alone)

    def share() -> bool:
        with Reader(Folder(path)) as reader:
            for error in damage(reader, ranks.rank, ranks.size):
                raise error
            return reader.verified

    return ranks.each(share)


def damage(reader: Reader, share: int = 0, shares: int = 1) -> Iterator[CorruptCheckpointError]:
    chunks = [(name, *chunk) for name, item in reader.items.items() for chunk in item.chunks]
    for name, box, place in chunks[share::shares]:
        try:
            with reader.record(name, place) as record:
                dtype = reader.covered(name).dtype
                if dtype and record.unless_dense(dtype, box.sizes) is None:
                    for start in range(0, length := box.elements * dtype.itemsize, CHUNK_BYTES):
                        record.values(start, min(start + CHUNK_BYTES, length))
        except CorruptCheckpointError as error:
            yield error
    ends: dict[str, int] = defaultdict(int)
    for _, _, place in chunks if reader.verified else ():
        ends[place.file] = max(ends[place.file], place.offset + stored_length(place))
    for file, end in sorted(ends.items())[share::shares]:
        if (reader.folder.size(file) or 0) > end:
            yield CorruptCheckpointError(f"{reader.folder.name}/{file} is damaged: something was added to its end.")
