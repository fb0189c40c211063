"""What Numba lacks: ordered loads and stores, 16-bit floats, and raw pointers.

A bfloat16 travels as a uint16 and a float16 as an int16, so that Numba compiles a kernel for each.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_I16, _I32, _I64, _HALF, _FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.HalfType(), ir.FloatType()

sched_yield = types.ExternalFunction("sched_yield", types.int32())
usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


@intrinsic
def load_acquire(_: Any, address: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], _I64.as_pointer()), "acquire", 8, typ=_I64)

    return types.int64(types.int64), build


@intrinsic
def store_release(_: Any, address: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        builder.store_atomic(values[1], builder.inttoptr(values[0], _I64.as_pointer()), "release", 8)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), build


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """To elements of the type of `like`."""
    result = types.CPointer(like)

    def build(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, like), build


@intrinsic
def widen(_: Any, value: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        if value == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(values[0], _I32), _I32(16)), _FLOAT)
        return builder.fpext(builder.bitcast(values[0], _HALF), _FLOAT) if value == types.int16 else values[0]

    return types.float32(value), build


@intrinsic
def narrow(_: Any, value: Any, like: Any) -> Any:
    """Rounds to the nearest, and ties to even. Every NaN becomes the same one, whatever the order of its terms."""

    def build(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        is_nan = builder.fcmp_unordered("uno", values[0], values[0])
        if like == types.uint16:
            bits = builder.bitcast(values[0], _I32)
            odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
            rounded = builder.trunc(builder.lshr(builder.add(bits, builder.add(odd, _I32(0x7FFF))), _I32(16)), _I16)
            return builder.select(is_nan, _I16(0x7FC0), rounded)
        plain = builder.select(is_nan, _FLOAT(float("nan")), values[0])
        return builder.bitcast(builder.fptrunc(plain, _HALF), _I16) if like == types.int16 else plain

    return like(types.float32, like), build
