"""Fills a state from a checkpoint."""

import difflib
import warnings
from collections import defaultdict
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from rankwise.checkpoint.errors import CheckpointError, UnverifiedWarning
from rankwise.checkpoint.folder import Folder, Location
from rankwise.checkpoint.index import Item, Path
from rankwise.checkpoint.ranks import Ranks
from rankwise.checkpoint.reader import Reader
from rankwise.checkpoint.saving import finish_saving
from rankwise.checkpoint.shards import Streamed, parts_of
from rankwise.checkpoint.tree import is_optimizer_state, key_of, leaves, name_of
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
        warning = ranks.each(own.fill, own.left_behind)
    if warning:
        warnings.warn(warning, stacklevel=2)
    for owner, values in reversed(own.owners.values()):
        owner.load_state_dict(values)
    return Loaded(own.reader.verified, tuple(sorted(own.reader.items.keys() - own.used)))


class _Load:
    def __init__(self, state: Any, reader: Reader) -> None:
        self.reader = reader
        self.owners: dict[Path, tuple[Any, Any]] = {}  # each stateful object, with its state
        self._below: dict[Path, list[str]] = defaultdict(list)
        for name, item in reader.items.items():
            for depth in range(len(item.path)):
                self._below[item.path[:depth]].append(name)
        self._leaves = leaves(state, self._opened)
        self._parts = {name: parts_of(name, leaf.value) for name, leaf in self._leaves.items()}
        self.used = {each for name, leaf in self._leaves.items() for each in (name, *self._below[leaf.path])}
        self._check()

    def _check(self) -> None:
        items, where = self.reader.items, self.reader.folder.name
        # A list is one value while it has no tensor in it.
        missing = [
            name
            for name, leaf in self._leaves.items()
            if name not in items and (self._parts[name] or not self._below[leaf.path])
        ]
        if missing:
            near = difflib.get_close_matches(missing[0], list(items)[:10_000], 1)
            raise CheckpointError(f"{where} has no {listing(missing, 4)}.{f' It has {near[0]}.' if near else ''}")
        for name, parts in self._parts.items():
            if isinstance(value := self._leaves[name].value, Streamed):
                value.check(self.reader, name)
            if parts is None:
                continue
            dtype, shape = items[name].dtype, items[name].shape
            if not dtype or shape != parts.shape:
                saved = f"has the shape {shape}" if dtype else "is not a tensor"
                raise CheckpointError(f"{name} {saved} in {where}, and {parts.shape} here.")
            if not torch.can_cast(dtype, parts.dtype):
                raise CheckpointError(
                    f"{name} is {dtype} in {where}, which {parts.dtype} cannot hold. Load it into the saved dtype."
                )

    def _opened(self, path: Path, values: Any, owner: Any) -> None:
        """An empty mapping takes what was saved under it. A new optimiser, above all, has no state yet."""
        if owner is not None:
            self.owners[path] = owner, values
        if is_optimizer_state(values):
            self._make_optimizer_state((*path, "state"), values, owner)
        elif not values:
            for step in self._steps_from(path):
                values[key_of(step)] = None

    def _make_optimizer_state(self, path: Path, values: Any, owner: Any) -> None:
        parameters = [each for group in getattr(owner, "param_groups", ()) for each in group["params"]]
        keys = {str(key): key for group in values["param_groups"] for key in group["params"]}
        # A real optimiser must not keep what the saved one lacked.
        values["state"] = {
            key: dict(own)
            for key, own in values["state"].items()
            if self._below[(*path, str(key))] or not isinstance(owner, torch.optim.Optimizer)
        }
        for name in self._below[path]:
            item = self.reader.items[name]
            key, *rest = item.path[len(path) :]
            if key in keys and rest and key_of(rest[0]) not in (own := values["state"].setdefault(keys[key], {})):
                fits = parameters and isinstance(keys[key], int) and len(rest) == 1 and rest[0] != "step"
                own[key_of(rest[0])] = _room_for(item, parameters[keys[key]]) if fits else None

    def _steps_from(self, path: Path) -> dict[Any, None]:
        return dict.fromkeys(self.reader.items[name].path[len(path)] for name in self._below[path])

    def fill(self) -> tuple[int, int]:
        """Gives a bit for each saved entry: whether this rank took it, and whether it loads an object or list of it."""
        self.reader.read_all([(name, *each) for name, parts in self._parts.items() if parts for each in parts.local])
        for name, leaf in self._leaves.items():
            if isinstance(leaf.value, Streamed):
                leaf.value.restore(self.reader, name)
            elif not self._parts[name]:
                leaf.replace(self._rebuilt(leaf.path))
        paths = [leaf.path for leaf in self._leaves.values()]
        lists = {path[:depth] for path in paths for depth, step in enumerate(path) if isinstance(step, int)}
        return self._bits(self.used), self._bits({own for each in {*self.owners, *lists} for own in self._below[each]})

    def _bits(self, names: set[str]) -> int:
        return int("0" + "".join("01"[name in names] for name in self.reader.items), 2)

    def left_behind(self, ranks: list[tuple[int, int]]) -> list[str]:
        """A warning for the first rank, if an object or a list was loaded without some of what was saved of it."""
        taken, wanted = (reduce(or_, each) for each in zip(*ranks, strict=True))
        bits = f"{wanted & ~taken:0{len(self.reader.items)}b}"
        left = [name for name, bit in zip(self.reader.items, bits, strict=False) if bit == "1"]
        warning = (
            f"{self.reader.folder.name} also holds {listing(left, 4)}, which no rank loaded. Check that the model is "
            "the saved one, and start a dict or list that grows as an empty one."
        )
        return [warning if left else "", *[""] * (len(ranks) - 1)]

    def _rebuilt(self, path: Path) -> Any:
        if name_of(path) in self.reader.items:
            return self.reader.value(name_of(path))
        steps = self._steps_from(path)
        if all(isinstance(step, int) for step in steps):
            return [
                self._rebuilt((*path, step)) if step in steps else {}
                for step in range(min(max(steps) + 1, len(self.reader.items) + 1000))
            ]
        return {key_of(step): self._rebuilt((*path, step)) for step in steps}


def _room_for(item: Item, parameter: Tensor) -> Tensor | None:
    """An optimiser's tensor, made as the optimiser would make it: a DTensor, if its parameter is one."""
    if not item.dtype or len(item.shape) != parameter.dim():
        return None
    if item.shape == parameter.shape:
        return torch.zeros_like(parameter, dtype=item.dtype)
    return parameter.new_zeros(item.shape, dtype=item.dtype)
