"""Reads operators' recorded inputs from their args. It is done only for the operators that are asked for."""

from typing import Any

import msgspec

from rankwise.traces.inputs import InputTable
from rankwise.traces.kineto.events import decode_each
from rankwise.traces.values import whole_number

_ABSENT = msgspec.Raw(b"[]")
_SEQUENCE_LIMIT = 2**60  # a larger number is taken for damage


class _Args(msgspec.Struct, gc=False):
    shapes: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Dims")
    old_shapes: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input dims")
    types: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input type")
    values: msgspec.Raw = msgspec.field(default=_ABSENT, name="Concrete Inputs")
    sequence: Any = msgspec.field(default=None, name="Sequence number")


_decoder = msgspec.json.Decoder(list[_Args])


def read_inputs(table: InputTable, texts: list[msgspec.Raw]) -> tuple[list[int], list[int]]:
    """For each event's args: the position of its inputs in the table, and autograd's sequence number or -1."""
    decoded = decode_each(_decoder, texts, _Args())
    positions = [
        table.position(
            bytes(args.old_shapes if args.shapes is _ABSENT else args.shapes), bytes(args.types), bytes(args.values)
        )
        for args in decoded
    ]
    numbers = (None if args.sequence is None else whole_number(args.sequence, _SEQUENCE_LIMIT) for args in decoded)
    return positions, [-1 if number is None else number for number in numbers]
