"""Vectors of 16 floats for Numba, so that a kernel is vectorised by construction and needs no fast-math.

Memory is an address and a `like`, a scalar of its type. A bfloat16 travels as a uint16 and a float16 as an int16.
Vectors hold float32, or float64 for that type. Loads and stores stop at `end`, so any width is fine.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from rankwise.kernels.cpu.instructions import call, first_lanes, spread

LANES = 16
# A minimax fit of 2^x from -1/2 to 1/2, within 1e-7.
_POWER_OF_TWO = ((1.0, 0.693146978), (0.240222421, 0.0555073375), (0.00967151286, 0.00132647271))
_I1, _I16, _I32, _I64, _FLOAT = ir.IntType(1), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, like: Any) -> None:
        self.element = types.float64 if like == types.float64 else types.float32
        super().__init__(f"rankwise_vector({self.element})")


@register_model(Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, own: Vector) -> None:
        super().__init__(manager, own, _of(manager.lookup(own.element).get_value_type()))


def _of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


def _all(element: Any, value: float) -> Any:
    return ir.Constant(_of(element), [value] * LANES)


def _as_vector(context: Any, builder: Any, value: Any, own: Any, wanted: Vector) -> Any:
    return (
        value if isinstance(own, Vector) else spread(builder, context.cast(builder, value, own, wanted.element), LANES)
    )


def _suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}"


def _widen(builder: Any, raw: Any, like: Any) -> Any:
    if like == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(raw, _of(_I32)), _all(_I32, 16)), _of(_FLOAT))
    return builder.fpext(builder.bitcast(raw, _of(ir.HalfType())), _of(_FLOAT)) if like == types.int16 else raw


def _narrow(builder: Any, vector: Any, like: Any) -> Any:
    """To the nearest, and ties to even."""
    if like == types.uint16:
        bits = builder.bitcast(vector, _of(_I32))
        odd = builder.and_(builder.lshr(bits, _all(_I32, 16)), _all(_I32, 1))
        nearest = builder.lshr(builder.add(bits, builder.add(odd, _all(_I32, 0x7FFF))), _all(_I32, 16))
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        return builder.trunc(builder.select(is_nan, _all(_I32, 0x7FC0), nearest), _of(_I16))
    return builder.bitcast(builder.fptrunc(vector, _of(ir.HalfType())), _of(_I16)) if like == types.int16 else vector


def _place(context: Any, builder: Any, address: Any, like: Any, at: Any) -> tuple[Any, Any]:
    raw = _of(context.get_value_type(like))
    return builder.inttoptr(builder.add(address, builder.mul(at, _I64(like.bitwidth // 8))), raw.as_pointer()), raw


@intrinsic
def load(_: Any, address: Any, like: Any, at: Any, end: Any) -> Any:
    """Zeros from `end` on."""

    def build(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        pointer, raw = _place(context, builder, values[0], like, values[2])
        left, result = builder.sub(values[3], values[2]), cgutils.alloca_once(builder, raw)
        with builder.if_else(builder.icmp_signed(">=", left, _I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(pointer, align=1, typ=raw), result)
            with part:
                masked = (pointer, _I32(1), first_lanes(builder, left, LANES), raw(None))
                builder.store(call(builder, f"llvm.masked.load.{_suffix(raw)}.p0", raw, *masked), result)
        return _widen(builder, builder.load(result), like)

    return Vector(like)(types.int64, like, types.int64, types.int64), build


@intrinsic
def store(_: Any, address: Any, like: Any, at: Any, end: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        pointer, raw = _place(context, builder, values[0], like, values[2])
        left, narrowed = builder.sub(values[3], values[2]), _narrow(builder, values[4], like)
        with builder.if_else(builder.icmp_signed(">=", left, _I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(narrowed, pointer, align=1)
            with part:
                masked = (narrowed, pointer, _I32(1), first_lanes(builder, left, LANES))
                call(builder, f"llvm.masked.store.{_suffix(raw)}.p0", ir.VoidType(), *masked)
        return context.get_dummy_value()

    return types.void(types.int64, like, types.int64, types.int64, vector), build


@intrinsic
def within(_: Any, vector: Any, at: Any, end: Any, other: Any) -> Any:
    """With `other` in the lanes from `end` on."""

    def build(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        left, result = builder.sub(values[2], values[1]), cgutils.alloca_once_value(builder, values[0])
        with builder.if_then(builder.icmp_signed("<", left, _I64(LANES)), likely=False):
            filler = _as_vector(context, builder, values[3], other, vector)
            builder.store(builder.select(first_lanes(builder, left, LANES), values[0], filler), result)
        return builder.load(result)

    return vector(vector, types.int64, types.int64, other), build


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Any address will do. Asking for the next row during this one's arithmetic keeps the memory busy."""

    def build(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], _I32.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))
        return context.get_dummy_value()

    return types.void(types.int64), build


@intrinsic
def splat(_: Any, value: Any, like: Any) -> Any:
    def build(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _as_vector(context, builder, values[0], value, Vector(like))

    return Vector(like)(value, like), build


@intrinsic
def rounded(_: Any, vector: Any, like: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _widen(builder, _narrow(builder, values[0], like), like)

    return vector(vector, like), build


def _larger(builder: Any, one: Any, other: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", one, other), one, other)


def _binary(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def function(_: Any, one: Any, other: Any) -> Any:
        result = one if isinstance(one, Vector) else other

        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(values, signature.args, strict=True)
            return combine(builder, *(_as_vector(context, builder, value, own, result) for value, own in pairs))

        return result(one, other), build

    return function


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def function(_: Any, vector: Any) -> Any:
        def build(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            own = values[0]
            for distance in (8, 4, 2, 1):
                partners = ir.Constant(_of(_I32), [lane ^ distance for lane in range(LANES)])
                own = combine(builder, own, builder.shuffle_vector(own, own, partners))
            return builder.extract_element(own, _I32(0))

        return vector.element(vector), build

    return function


def _arithmetic(name: str) -> Callable[[Any, Any, Any], Any]:
    return lambda builder, one, other: getattr(builder, name)(one, other, flags=("contract",))


def _define(symbol: Any, function: Any) -> None:
    @overload(symbol, jit_options={"forceinline": True})
    def _(one, other):  # type: ignore[no-untyped-def] # Numba wants the same signature as the lambda's
        if isinstance(one, Vector) or isinstance(other, Vector):
            return lambda one, other: function(one, other)
        return None


for _name in ("add", "sub", "mul"):
    _function = _binary(_arithmetic(f"f{_name}"))
    _define(getattr(operator, _name), _function)
    _define(getattr(operator, f"i{_name}"), _function)
maximum, total, largest = _binary(_larger), _reduction(_arithmetic("fadd")), _reduction(_larger)


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """For values up to 0, 2^n times a polynomial of the rest."""

    def build(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        x = values[0]
        if vector.element == types.float64:
            return call(builder, f"llvm.exp.{_suffix(x.type)}", x.type, x)

        def fused(one: Any, other: Any, term: Any) -> Any:
            return builder.fadd(builder.fmul(one, other, flags=("contract",)), term, flags=("contract",))

        x = _larger(builder, _all(_FLOAT, -88), x)  # where n is -127, and 2^n has the bits of 0
        magic = _all(_FLOAT, 1.5 * 2**23 + 127)  # adding it leaves n, with the exponent's bias, in the low bits
        shifted = fused(x, _all(_FLOAT, 1 / math.log(2)), magic)
        rest = fused(x, _all(_FLOAT, 1 / math.log(2)), builder.fsub(magic, shifted))
        low, middle, high = (fused(rest, _all(_FLOAT, odd), _all(_FLOAT, even)) for even, odd in _POWER_OF_TWO)
        square = builder.fmul(rest, rest)
        scale = builder.bitcast(builder.shl(builder.bitcast(shifted, _of(_I32)), _all(_I32, 23)), x.type)
        return builder.fmul(fused(fused(high, square, middle), square, low), scale)

    return vector(vector), build


@intrinsic
def cells(_: Any, address: Any, like: Any) -> Any:
    """A pointer, for single values."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(types.int64, like), build


@intrinsic
def as_float(_: Any, bits: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], ir.DoubleType())

    return types.float64(types.int64), build


def _count_down(builder: Any, arguments: Any, index: Any) -> Any:
    counter = builder.gep(arguments, [index], source_etype=_I64)
    return builder.sub(builder.atomic_rmw("sub", counter, _I64(1), "acq_rel"), _I64(1))


@intrinsic
def count_down(_: Any, arguments: Any, index: Any) -> Any:
    """Takes 1 from an argument and returns the rest. A thread that gets 0 sees all that the others wrote before."""

    def build(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _count_down(builder, *values)

    return types.int64(arguments, types.int64), build


@intrinsic
def next_task(_: Any, arguments: Any) -> Any:
    """Counts down the tasks that are left, which are the word before the arguments. Negative when there are none."""

    def build(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _count_down(builder, values[0], _I64(-1))

    return types.int64(arguments), build
