"""An operator's recorded inputs."""

from typing import Any, NamedTuple

import msgspec

from rankwise.traces.values import whole_number

# Values past these limits are taken for damage.
_MOST_DIMENSIONS = 64
_DIMENSION_LIMIT = 2**48


class Inputs(NamedTuple):
    """One item per argument. A scalar's shape is empty, and a list of tensors has a list of shapes."""

    shapes: tuple[tuple[Any, ...], ...] = ()
    types: tuple[str, ...] = ()
    values: tuple[str, ...] = ()  # as PyTorch prints them; empty for tensors


class InputTable:
    """Numbers the distinct inputs, so that each is parsed and stored once."""

    def __init__(self) -> None:
        self.inputs = [Inputs()]
        self._known: dict[tuple[bytes, bytes, bytes], int] = {(b"[]", b"[]", b"[]"): 0}

    def position(self, shapes_json: bytes, types_json: bytes = b"[]", values_json: bytes = b"[]") -> int:
        """Where these inputs are in `inputs`."""
        key = (shapes_json, types_json, values_json)
        if key not in self._known:
            shapes, types, values = map(_items, key)
            self._known[key] = len(self.inputs)
            self.inputs.append(Inputs(tuple(map(_shape, shapes)), tuple(map(str, types)), tuple(map(str, values))))
        return self._known[key]


def _items(text: bytes) -> list[Any]:
    try:
        return msgspec.json.decode(text, type=list)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return []


def _shape(listed: Any, nested: bool = False) -> tuple[Any, ...]:
    """A tensor's shape, or the shapes of a list of tensors. Empty for anything else."""
    if not isinstance(listed, list):
        return ()
    if listed and not nested and all(isinstance(item, list) for item in listed):
        return tuple(_shape(item, nested=True) for item in listed)
    sizes = tuple(whole_number(size, _DIMENSION_LIMIT) for size in listed[: _MOST_DIMENSIONS + 1])
    return sizes if len(sizes) <= _MOST_DIMENSIONS and None not in sizes else ()
