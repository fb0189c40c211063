"""Reads operators' recorded inputs from their args. It is done only for the operators that are asked for."""

from typing import Any

import msgspec

from rankwise.traces.inputs import Inputs
from rankwise.traces.kineto.events import DECODE_ERRORS, decode_each
from rankwise.traces.kineto.values import whole_number

_ABSENT = msgspec.Raw(b"[]")
# Values past these limits are taken for damage.
_MOST_DIMENSIONS = 64
_DIMENSION_LIMIT = 2**48
_SEQUENCE_LIMIT = 2**60


class _Args(msgspec.Struct, gc=False):
    shapes: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Dims")
    old_shapes: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input dims")
    types: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input type")
    values: msgspec.Raw = msgspec.field(default=_ABSENT, name="Concrete Inputs")
    sequence: Any = msgspec.field(default=None, name="Sequence number")


_decoder = msgspec.json.Decoder(list[_Args])


class InputTable:
    """Numbers the distinct inputs, so that each is parsed and stored once."""

    def __init__(self) -> None:
        self.inputs = [Inputs()]
        self._known: dict[tuple[bytes, bytes, bytes], int] = {(b"[]", b"[]", b"[]"): 0}

    def read(self, texts: list[msgspec.Raw]) -> tuple[list[int], list[int]]:
        """For each event's args: the position of its inputs, and autograd's sequence number or -1."""
        decoded = decode_each(_decoder, texts, _Args())
        positions = [self._position(args) for args in decoded]
        numbers = (None if args.sequence is None else whole_number(args.sequence, _SEQUENCE_LIMIT) for args in decoded)
        return positions, [-1 if number is None else number for number in numbers]

    def _position(self, args: _Args) -> int:
        shapes_text = args.old_shapes if args.shapes is _ABSENT else args.shapes
        key = (bytes(shapes_text), bytes(args.types), bytes(args.values))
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
    """A tensor's shape, or the shapes of a list of tensors. Empty for anything else."""
    if not isinstance(listed, list):
        return ()
    if listed and not nested and all(isinstance(item, list) for item in listed):
        return tuple(_shape(item, nested=True) for item in listed)
    if len(listed) <= _MOST_DIMENSIONS and all(type(size) is int and 0 <= size < _DIMENSION_LIMIT for size in listed):
        return tuple(listed)
    return ()
