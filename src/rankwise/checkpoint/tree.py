"""Nested state as named leaves, with the names that torch.distributed.checkpoint gives them."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rankwise.checkpoint.errors import CheckpointError
from rankwise.checkpoint.index import DictKey, Path
from rankwise.checkpoint.per_rank import OwnPart, PerRank
from rankwise.checkpoint.ranks import Ranks
from rankwise.checkpoint.shards import Streamed, UnevenShard

_DEEPEST = 100


class Leaf(NamedTuple):
    path: Path
    value: Any
    replace: Callable[[Any], None]


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def key_of(step: str | int) -> Any:
    """The dict's key that a step of a path stands for."""
    if isinstance(step, DictKey) and isinstance(step.original, list):
        raise CheckpointError(
            f"The key {step} was a {step.original[0]}, which cannot be made again. Put it in the dict before loading."
        )
    return step.original if isinstance(step, DictKey) else step


def _step_of(key: Any) -> str:
    plain = key.item() if isinstance(key, np.generic) else key
    if isinstance(plain, str) and str(key) == plain:
        return str(key)
    return DictKey.of(key, plain if _is_literal(plain) else [type(key).__name__])


def _is_literal(key: Any) -> bool:
    if type(key) in (tuple, frozenset):
        return all(map(_is_literal, key))
    return type(key) in (int, float, bool, str, bytes, type(None))


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type)


def is_optimizer_state(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() >= {"state", "param_groups"}


def _has_parts(value: Any, depth: int) -> bool:
    """PyTorch keeps a tuple whole, and so do we unless that would pickle a shard."""
    if depth > _DEEPEST:
        raise CheckpointError(f"The state is nested over {_DEEPEST} deep. Check that it does not hold itself.")
    if isinstance(value, list):
        return any(isinstance(each, Tensor | UnevenShard | Streamed) or _has_parts(each, depth + 1) for each in value)
    if isinstance(value, tuple):
        return any(
            isinstance(each, UnevenShard | Streamed | PerRank)
            or hasattr(each, "placements")
            or is_stateful(each)
            or (isinstance(each, tuple) and _has_parts(each, depth + 1))
            for each in value
        )
    return isinstance(value, Mapping | PerRank) or is_stateful(value)


def leaves(state: Any, ranks: Ranks, opened: Callable[[Path, Any, Any], None]) -> dict[str, Leaf]:
    """`opened` sees each container, with the stateful object that gave it if one did, before its leaves are taken."""

    def walk(path: Path, node: Any, replace: Callable[[Any], None], of_optimizer: bool) -> Iterator[Leaf]:
        node = OwnPart(node, ranks.rank, ranks.size) if isinstance(node, PerRank) else node
        owner, node = (node, node.state_dict()) if is_stateful(node) else (None, node)
        if owner is not None and not isinstance(node, Mapping):
            raise CheckpointError(f"The state_dict() of {name_of(path)} must give a dict, not {type(node).__name__}.")
        opened(path, node, owner)
        if path and not len(node) and owner is None and not of_optimizer:  # or its key would be lost
            yield Leaf(path, {}, replace)
        members = list(node) if isinstance(node, tuple) else node

        def put(key: Any, value: Any) -> None:
            members[key] = value
            if members is not node:
                replace(getattr(node, "_make", tuple)(members))

        within = of_optimizer or is_optimizer_state(node)
        for key in list(node) if isinstance(node, Mapping) else range(len(node)):
            own = (*path, _step_of(key) if isinstance(node, Mapping) else key)
            if _has_parts(node[key], len(own)):
                yield from walk(own, node[key], partial(put, key), within)
            else:
                yield Leaf(own, node[key], partial(put, key))

    if not (isinstance(state, Mapping | PerRank) or is_stateful(state)):
        raise CheckpointError(f"The state must be a dict, or have state_dict(), unlike {type(state).__name__}.")
    found: dict[str, Leaf] = {}
    for leaf in walk((), state, lambda _: None, False):
        if found.setdefault(name_of(leaf.path), leaf) is not leaf:
            raise CheckpointError(f"Two entries are both named {name_of(leaf.path)}. Rename one.")
    return found
