"""Fills a state from a checkpoint. Everything that can be refused is, before anything is written."""

import difflib
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.checkpoint import conversion
from rankwise.checkpoint.background import finish_saving
from rankwise.checkpoint.boxes import Box
from rankwise.checkpoint.errors import CheckpointError, UnverifiedWarning
from rankwise.checkpoint.folder import Folder, Location
from rankwise.checkpoint.index import Item, Path
from rankwise.checkpoint.per_rank import RANK_COUNT, OwnPart
from rankwise.checkpoint.ranks import Ranks
from rankwise.checkpoint.reader import Reader
from rankwise.checkpoint.records import CHUNK_BYTES
from rankwise.checkpoint.shards import Streamed, UnevenShard, parts_of
from rankwise.checkpoint.tree import is_optimizer_state, key_of, leaves, name_of
from rankwise.core.text import count, listing

# A checkpoint's metadata must not be able to ask for a list of any length.
_MOST_EMPTY_MEMBERS = 1000


@dataclass(frozen=True)
class Loaded:
    verified: bool  # false for a checkpoint that PyTorch saved
    unused: tuple[str, ...]  # what it holds that this rank did not load


def load(state: Any, path: Location, *, group: Any = None, alone: bool = False, partial: bool = False) -> Loaded:
    """Fill `state` in place, whatever layout it was saved from. Every rank of `group` calls it, unless `alone`.

    Each entry of `state` gets all that was saved under its name. With `partial` it gets only what it has room for.
    Damage is found while reading, and leaves `state` in part filled.
    """
    ranks = Ranks(group, alone)
    ranks.each(finish_saving)
    reader: Reader = ranks.each(lambda: Reader(Folder(path)))
    with reader, torch.no_grad():
        own = _Load(reader, ranks)
        asked_for = ranks.each(lambda: own.match(state), lambda bits: [reduce(or_, bits)] * ranks.size)
        if not reader.verified:
            message = f"{reader.folder.name} has no checksums, so it is loaded unverified."
            warnings.warn(UnverifiedWarning(message), stacklevel=2)
        ranks.each(lambda: own.prepare(None if partial else asked_for))
        ranks.each(own.fill)
    for owner, values in reversed(own.owners.values()):
        owner.load_state_dict(values)
    return Loaded(reader.verified, tuple(sorted(reader.items.keys() - own.used)))


class _Load:
    def __init__(self, reader: Reader, ranks: Ranks) -> None:
        self.reader, self._ranks, self._where = reader, ranks, reader.folder.name
        self.owners: dict[Path, tuple[Any, Any]] = {}  # each stateful object, with its state
        self.used: set[str] = set()
        self._containers: dict[Path, Any] = {}
        self._below: dict[Path, list[str]] = defaultdict(list)
        for name, item in reader.items.items():
            for depth in range(len(item.path)):
                self._below[item.path[:depth]].append(name)
        # What `prepare` has read for `fill`:
        self._values: dict[str, Any] = {}  # of the leaves that are not tensors
        self._copies: list[tuple[Tensor, Tensor]] = []  # into the tensors inside those
        self._additions: dict[Path, tuple[Any, Any]] = {}  # keys and values that containers lack

    def match(self, state: Any) -> int:
        """Checks names, shapes and dtypes. Gives a bit for each saved entry: whether this rank asks for it."""
        self._leaves = leaves(state, self._ranks, self._opened)
        self._parts = {name: parts_of(name, leaf.value) for name, leaf in self._leaves.items()}
        self.used = {each for name, leaf in self._leaves.items() for each in (name, *self._below[leaf.path])}
        self.used |= {name_of(path) for path in self._containers}  # one that was empty on some rank is an entry too
        self._check()
        return int("0" + "".join("1" if name in self.used else "0" for name in self.reader.items), 2)

    def _check(self) -> None:
        items, where = self.reader.items, self._where
        # A list is one value while it has no tensor in it.
        missing = [
            name
            for name, leaf in self._leaves.items()
            if name not in items
            and leaf.path not in self._containers
            and (self._parts[name] or not self._below[leaf.path])
        ]
        if missing:
            near = difflib.get_close_matches(missing[0], list(items)[:10_000], 1)
            raise CheckpointError(f"{where} has no {listing(missing, 4)}.{f' It has {near[0]}.' if near else ''}")
        for name, parts in self._parts.items():
            if isinstance(value := self._leaves[name].value, Streamed):
                value.check(self.reader, name)
            if parts is not None:
                self._check_tensor(name, items[name].dtype, items[name].shape, parts.dtype, parts.shape)

    def _check_tensor(
        self, name: str, saved_dtype: torch.dtype | None, saved_shape: Any, dtype: torch.dtype, shape: Any
    ) -> None:
        if not saved_dtype or tuple(saved_shape) != tuple(shape):
            saved = f"has the shape {tuple(saved_shape)}" if saved_dtype else "is not a tensor"
            raise CheckpointError(f"{name} {saved} in {self._where}, and {tuple(shape)} here.")
        conversion.check_kind(name, self._where, saved_dtype, dtype)

    def _opened(self, path: Path, values: Any, owner: Any) -> None:
        """An empty mapping takes what was saved under it. A new optimiser, above all, has no state yet."""
        self._containers[path] = values
        if owner is not None:
            self.owners[path] = owner, values
        if isinstance(owner, OwnPart):
            self._check_rank_count(path, owner.rank_count)
        if is_optimizer_state(values):
            self._make_optimizer_state((*path, "state"), values, owner)
        elif not values and not isinstance(owner, nn.Module):
            for step in self._steps_from(path):
                values[key_of(step)] = None

    def _check_rank_count(self, path: Path, rank_count: int) -> None:
        name = name_of((*path, RANK_COUNT))
        if name in self.reader.items and (saved := self.reader.value(name)) != rank_count:
            raise CheckpointError(
                f"{name_of(path)} has a value for each of {count(saved, 'rank')} in {self._where}, and is being loaded "
                f"on {rank_count}. Leave it out of the state, and start it afresh."
            )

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

    def prepare(self, asked_for: int | None) -> None:
        """`asked_for` has the bits of all ranks. What none of them asks for is added to the dict or list it was in."""
        if asked_for is not None:
            bits = f"{asked_for:0{len(self.reader.items)}b}"
            self._add([name for name, bit in zip(self.reader.items, bits, strict=False) if bit == "0"])
        for name, leaf in self._leaves.items():
            if parts := self._parts[name]:
                self._check_narrowing(name, parts.dtype, [box for box, _ in parts.local])
            elif leaf.path in self._containers and name not in self.reader.items:
                continue  # it is empty, as it was when saved
            elif not isinstance(leaf.value, Streamed):
                self._values[name] = self._merged(name, leaf.value, self._rebuilt(leaf.path))

    def _add(self, names: list[str]) -> None:
        no_room, can_grow = [], dict[Path, bool]()
        for name in names:
            path = self.reader.items[name].path
            depth = max(depth for depth in range(len(path)) if path[:depth] in self._containers)
            container, owner = self._containers[path[:depth]], self.owners.get(path[:depth], (None,))[0]
            if depth == 0 and owner is None:
                continue  # the state's own keys choose what is loaded
            if path[:depth] not in can_grow:
                can_grow[path[:depth]] = not isinstance(owner, nn.Module) and _can_grow(container)
            fits = not isinstance(container, list) or path[depth] in range(len(self.reader.items) + _MOST_EMPTY_MEMBERS)
            if not (can_grow[path[:depth]] and fits):
                no_room.append(name)
            elif path[: depth + 1] not in self._additions:
                self._additions[path[: depth + 1]] = key_of(path[depth]), self._rebuilt(path[: depth + 1])
            self.used.add(name)
        if no_room:
            raise CheckpointError(
                f"{self._where} also holds {listing(no_room, 4)}, which no rank has a place for. Check that the model "
                "is the saved one, or pass partial=True to load only what it has."
            )

    def _check_narrowing(self, name: str, dtype: torch.dtype, boxes: list[Box]) -> None:
        saved: Any = self.reader.items[name].dtype
        if conversion.is_narrowing(saved, dtype):
            for slab in (slab for box in boxes for slab in box.slabs(CHUNK_BYTES // saved.itemsize)):
                conversion.check_values(name, self._where, self.reader.read(name, slab), dtype)

    def _merged(self, name: str, present: Any, saved: Any) -> Any:
        """The saved value, but with the tensors that are in the present one, which `fill` will copy into."""
        if isinstance(present, Tensor):
            dtype, shape = (saved.dtype, saved.shape) if isinstance(saved, Tensor) else (None, ())
            self._check_tensor(name, dtype, shape, present.dtype, present.shape)
            if conversion.is_narrowing(saved.dtype, present.dtype):
                conversion.check_values(name, self._where, saved, present.dtype)
            self._copies.append((present, saved))
            return present
        if isinstance(present, Mapping) and isinstance(saved, dict):
            for key in present.keys() & saved.keys():
                saved[key] = self._merged(f"{name}.{key}", present[key], saved[key])
        elif isinstance(present, list | tuple) and isinstance(saved, list | tuple):
            pairs = enumerate(zip(present, saved, strict=False))
            members = [*(self._merged(f"{name}.{at}", *pair) for at, pair in pairs), *saved[len(present) :]]
            return getattr(saved, "_make", type(saved))(members)
        return saved

    def fill(self) -> None:
        self.reader.read_all([(name, *each) for name, parts in self._parts.items() if parts for each in parts.local])
        for tensor, saved in self._copies:
            tensor.copy_(saved)
        for name, leaf in self._leaves.items():
            if isinstance(leaf.value, Streamed):
                leaf.value.restore(self.reader, name)
            elif name in self._values and not (leaf.path in self._containers and _is_empty_dict(self._values[name])):
                leaf.replace(self._values[name])
        for path, (key, value) in self._additions.items():
            container = self._containers[path[:-1]]
            if isinstance(container, list):
                container.extend({} for _ in range(key + 1 - len(container)))
            container[key] = value

    def _rebuilt(self, path: Path) -> Any:
        steps = self._steps_from(path)
        if not steps:
            return self.reader.value(name_of(path))
        if all(isinstance(step, int) for step in steps):
            return [
                self._rebuilt((*path, step)) if step in steps else {}
                for step in range(min(max(steps) + 1, len(self.reader.items) + _MOST_EMPTY_MEMBERS))
            ]
        return {key_of(step): self._rebuilt((*path, step)) for step in steps}


def _can_grow(container: Any) -> bool:
    """A module's `state_dict()` cannot, and a dict of shards would get whole tensors on every rank."""
    if not isinstance(container, list | dict) or hasattr(container, "_metadata"):
        return False
    values = container.values() if isinstance(container, dict) else container
    return not any(isinstance(value, UnevenShard) or hasattr(value, "placements") for value in values)


def _is_empty_dict(value: Any) -> bool:
    return isinstance(value, dict) and not value


def _room_for(item: Item, parameter: Tensor) -> Tensor | None:
    """An optimiser's tensor, made as the optimiser would make it: a DTensor, if its parameter is one."""
    if not item.dtype or len(item.shape) != parameter.dim():
        return None
    if item.shape == parameter.shape:
        return torch.zeros_like(parameter, dtype=item.dtype)
    return parameter.new_zeros(item.shape, dtype=item.dtype)
