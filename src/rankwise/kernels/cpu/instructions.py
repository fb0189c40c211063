"""Small pieces of LLVM's IR that both `vectors` and `tiles` are built from."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

_I32 = ir.IntType(32)


def indices(values: Sequence[int]) -> Any:
    return ir.Constant(ir.VectorType(_I32, len(values)), list(values))


def spread(builder: Any, scalar: Any, lanes: int) -> Any:
    """A vector with the scalar in every lane."""
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(first, first, indices([0] * lanes))


def first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    """A mask of the first `count` lanes. The count may be negative, or more than there are."""
    most = count.type(lanes)
    clipped = builder.trunc(builder.select(builder.icmp_signed("<", count, most), count, most), _I32)
    return builder.icmp_signed("<", indices(range(lanes)), spread(builder, clipped, lanes))


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Of one of LLVM's intrinsics, by its name."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)
