"""Operators' recorded inputs. They are read only for the operators that are asked for."""

from typing import Any, NamedTuple

import msgspec

from rankwise.traces.header import whole_number
from rankwise.traces.kineto.events import DECODE_ERRORS, decode_each

_NONE = msgspec.Raw(b"[]")
_MOST_DIMENSIONS = 64


class Inputs(NamedTuple):
    """One item per argument. A scalar's shape is empty, and a list of tensors has a list of shapes."""

    shapes: tuple[tuple[Any, ...], ...] = ()
    types: tuple[str, ...] = ()
    values: tuple[str, ...] = ()  # as PyTorch prints them; empty for tensors


class _Args(msgspec.Struct, gc=False):
    shapes: msgspec.Raw = msgspec.field(default=_NONE, name="Input Dims")
    old_shapes: msgspec.Raw = msgspec.field(default=_NONE, name="Input dims")
    types: msgspec.Raw = msgspec.field(default=_NONE, name="Input type")
    values: msgspec.Raw = msgspec.field(default=_NONE, name="Concrete Inputs")
    sequence: Any = msgspec.field(default=None, name="Sequence number")


_decoder = msgspec.json.Decoder(list[_Args])


class InputTable:
    """Numbers the distinct inputs, so that each is parsed and stored once."""

    def __init__(self) -> None:
        self.inputs = [Inputs()]
        self._known: dict[tuple[bytes, bytes, bytes], int] = {(b"[]", b"[]", b"[]"): 0}

    def read(self, texts: list[msgspec.Raw]) -> tuple[list[int], list[int]]:
        """For each event's args: the position of its inputs, and autograd's sequence number or -1."""
        found = decode_each(_decoder, texts, _Args())
        numbers = (None if args.sequence is None else whole_number(args.sequence, 2**60) for args in found)
        return [self._position(args) for args in found], [-1 if number is None else number for number in numbers]

    def _position(self, args: _Args) -> int:
        key = (bytes(args.old_shapes if args.shapes is _NONE else args.shapes), bytes(args.types), bytes(args.values))
        if key not in self._known:
            shapes, types, values = map(_items, key)
            self._known[key] = len(self.inputs)
            self.inputs.append(Inputs(tuple(map(_shape, shapes)), tuple(map(str, types)), tuple(map(str, values))))
        return self._known[key]


def _items(text: bytes) -> list[Any]:
    try:
        return msgspec.json.decode(text, type=list)
    except DECODE_ERRORS:
        return []


def _shape(listed: Any, nested: bool = False) -> tuple[Any, ...]:
    if not isinstance(listed, list):
        return ()
    if listed and not nested and all(isinstance(item, list) for item in listed):
        return tuple(_shape(item, nested=True) for item in listed)
    sane = len(listed) <= _MOST_DIMENSIONS and all(type(size) is int and 0 <= size < 2**48 for size in listed)
    return tuple(listed) if sane else ()
