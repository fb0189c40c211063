"""The inner loops of a float32 matrix product for Numba, on a CPU with 32 registers of 16 floats.

A strip of the right-hand matrix is first copied into a *panel*, which is dense and stays in the cache. A *tile* of the
result then stays in registers while it is summed over the panel's depth. Addresses and strides are in bytes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rankwise.kernels.cpu.instructions import call, first_lanes, indices, spread

TILE_ROWS, PANEL_WIDTH = 6, 64  # which takes 24 registers, and leaves 4 for a row of the panel
PANEL_DEPTH = 256  # 64 kB
SQUARE = 16  # the side of a block that is transposed in registers
FLOAT_BYTES = 4
PANEL_ROW_BYTES = PANEL_WIDTH * FLOAT_BYTES
_I32, _I64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_ROW, _SIDE = ir.VectorType(_FLOAT, PANEL_WIDTH), ir.VectorType(_FLOAT, SQUARE)


def _pointer(builder: Any, address: Any, index: Any, stride: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.add(address, builder.mul(index, stride)), kind.as_pointer())


def _load_first(builder: Any, pointer: Any, count: Any, kind: Any) -> Any:
    """The other lanes are zeros, and their memory is not touched."""
    mask = first_lanes(builder, count, kind.count)
    return call(builder, f"llvm.masked.load.v{kind.count}f32.p0", kind, pointer, _I32(1), mask, kind(None))


@intrinsic
def new_panel(_: Any) -> Any:
    """It is on the calling thread's stack."""

    def build(_context: Any, builder: Any, _signature: Any, _values: Any) -> Any:
        panel = cgutils.alloca_once(builder, _FLOAT, size=PANEL_DEPTH * PANEL_WIDTH)
        panel.align = SQUARE * FLOAT_BYTES
        return builder.ptrtoint(panel, _I64)

    return types.int64(), build


@intrinsic
def copy_row(_: Any, target: Any, source: Any, columns: Any) -> Any:
    """Fills a row of the panel, with zeros after its columns."""

    def build(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        to, origin = (builder.inttoptr(address, _ROW.as_pointer()) for address in values[:2])
        builder.store(_load_first(builder, origin, values[2], _ROW), to, align=1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), build


@intrinsic
def copy_transposed(_: Any, target: Any, source: Any, stride: Any, depth: Any, columns: Any) -> Any:
    """Fills a square of the panel from a matrix whose columns are dense, with zeros past its depth and columns."""

    def build(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        to, origin, column_stride, depth_left, columns_left = values
        vectors = []
        for column in map(_I64, range(SQUARE)):
            count = builder.select(builder.icmp_signed("<", column, columns_left), depth_left, _I64(0))
            vectors.append(_load_first(builder, _pointer(builder, origin, column, column_stride, _SIDE), count, _SIDE))
        # Shuffling the two halves together, like cards, transposes 16 x 16 in four rounds.
        half = SQUARE // 2
        riffles = [indices([start + lane // 2 + lane % 2 * SQUARE for lane in range(SQUARE)]) for start in (0, half)]
        for _round in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [builder.shuffle_vector(upper, lower, riffle) for upper, lower in pairs for riffle in riffles]
        for row, vector in enumerate(vectors):
            builder.store(vector, _pointer(builder, to, _I64(row), _I64(PANEL_ROW_BYTES), _SIDE), align=1)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 5), build


@intrinsic
def multiply_tile(
    _: Any, left: Any, row_stride: Any, depth_stride: Any, rows: Any, panel: Any, depth: Any,
    result: Any, result_stride: Any, columns: Any, adds: Any,
) -> Any:  # fmt: skip
    """Multiplies up to a tile's rows of `left` by the panel. With `adds`, the product is added to the result."""

    def build(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        sums = _sums(builder, *values[:6])
        row_count, (to, to_stride, column_count, is_added) = values[3], values[6:]
        mask, added_columns = (
            first_lanes(builder, column_count, PANEL_WIDTH),
            builder.select(is_added, column_count, _I64(0)),
        )
        for row, total in enumerate(sums):
            with builder.if_then(builder.icmp_signed("<", _I64(row), row_count), likely=True):
                pointer = _pointer(builder, to, _I64(row), to_stride, _ROW)
                value = builder.fadd(_load_first(builder, pointer, added_columns, _ROW), total)
                call(builder, f"llvm.masked.store.v{PANEL_WIDTH}f32.p0", ir.VoidType(), value, pointer, _I32(1), mask)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 9, types.boolean), build


def _sums(builder: Any, left: Any, row_stride: Any, depth_stride: Any, rows: Any, panel: Any, depth: Any) -> list[Any]:
    """A vector for each row of the tile. Those past the last row repeat the first, so that nothing else is read."""
    starts = [
        builder.add(left, builder.select(builder.icmp_signed("<", row, rows), builder.mul(row, row_stride), _I64(0)))
        for row in map(_I64, range(TILE_ROWS))
    ]
    totals = [cgutils.alloca_once_value(builder, _ROW(None)) for _ in starts]
    with cgutils.for_range(builder, depth) as loop:
        right = builder.load(_pointer(builder, panel, loop.index, _I64(PANEL_ROW_BYTES), _ROW), align=1, typ=_ROW)
        for start, total in zip(starts, totals, strict=True):
            factor = builder.load(_pointer(builder, start, loop.index, depth_stride, _FLOAT), align=1, typ=_FLOAT)
            terms = (spread(builder, factor, PANEL_WIDTH), right, builder.load(total))
            builder.store(call(builder, f"llvm.fma.v{PANEL_WIDTH}f32", _ROW, *terms), total)
    return [builder.load(total) for total in totals]
