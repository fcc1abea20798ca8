"""The one matrix kernel.

A block of the product, ROWS by STRIP, stays in registers while the depth runs: each step loads one row of a strip of
the right matrix and multiplies it by one broadcast element from each row of the left. So the left matrix may have any
strides, and the other two are made of strips: STRIP columns that lie side by side in memory.
Columns beyond the last whole strip are taken a vector at a time.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from torchcorn.kernels.native.base.jit import helper
from torchcorn.kernels.native.base.simd import (
    FLOAT_LANES,
    LANES,
    STRIP,
    Floats,
    emit_cases,
    emit_load,
    emit_load_some,
    emit_multiply_add,
    emit_prefetch,
    emit_splat,
    emit_step,
    emit_store,
    emit_store_some,
    instruction,
)
from torchcorn.kernels.native.base.spans import LINE

ROWS = 6


class Matrix(NamedTuple):
    """Strides count floats. In a matrix made of strips, `column_stride` leads from one strip to the next."""

    data: Floats
    row_stride: int
    column_stride: int


@helper
def multiply(rows: int, depth: int, columns: int, left: Matrix, right: Matrix, product: Matrix, add: bool) -> None:
    """`product = left @ right`, or `+=` with `add`."""
    column = 0
    while column < columns:
        strip, lane = divmod(column, STRIP)
        width = STRIP if lane == 0 and columns - column >= STRIP else min(LANES, columns - column)
        row = 0
        while row < rows:
            remaining = rows - row
            # Two middling blocks are faster than a full one and a low one.
            height = (remaining + 1) // 2 if ROWS < remaining < 2 * ROWS else min(ROWS, remaining)
            _multiply_block(
                height,
                width,
                depth,
                left.data + row * left.row_stride,
                left.row_stride,
                left.column_stride,
                right.data + (strip * right.column_stride + lane),
                right.row_stride,
                product.data + (row * product.row_stride + strip * product.column_stride + lane),
                product.row_stride,
                add,
            )
            row += height
        column += width


@instruction(
    types.void,
    *(types.intp, types.intp, types.intp),
    *(Floats, types.intp, types.intp),
    *(Floats, types.intp),
    *(Floats, types.intp, types.boolean),
)
def _multiply_block(builder: ir.IRBuilder, height: ir.Value, width: ir.Value, *operands: ir.Value) -> None:
    """`width` is STRIP, or at most LANES."""
    builder.function.attributes.discard("optsize")  # This is the one long loop, which gains from unrolling.
    with builder.if_else(builder.icmp_signed("==", width, width.type(STRIP))) as (whole, narrow):
        with whole:
            emit_cases(builder, height, range(ROWS, 0, -1), lambda rows: _emit_block(builder, rows, None, *operands))
        with narrow:
            emit_cases(builder, height, range(ROWS, 0, -1), lambda rows: _emit_block(builder, rows, width, *operands))


def _emit_block(
    builder: ir.IRBuilder,
    height: int,
    narrow_width: ir.Value | None,
    depth: ir.Value,
    left: ir.Value,
    left_row_stride: ir.Value,
    left_column_stride: ir.Value,
    right: ir.Value,
    right_row_stride: ir.Value,
    product: ir.Value,
    product_row_stride: ir.Value,
    add: ir.Value,
) -> None:
    def read(place: ir.Value) -> ir.Value:
        return emit_load(builder, place) if narrow_width is None else emit_load_some(builder, place, narrow_width)

    def place_of(row: int, column: int) -> ir.Value:
        return emit_step(builder, emit_step(builder, product, row, product_row_stride), column)

    columns = range(0, STRIP if narrow_width is None else LANES, LANES)
    sums = {
        (row, column): cgutils.alloca_once_value(builder, FLOAT_LANES(None))
        for row in range(height)
        for column in columns
    }
    for row, column in sums:
        if column % LINE == 0:
            emit_prefetch(builder, place_of(row, column))
    with cgutils.for_range(builder, depth) as loop:
        left_column = emit_step(builder, left, loop.index, left_column_stride)
        right_row = emit_step(builder, right, loop.index, right_row_stride)
        # Where the left matrix is rows that follow each other, this fetches the next block but one.
        emit_prefetch(builder, emit_step(builder, emit_step(builder, left, 2 * ROWS, left_row_stride), loop.index, 8))
        vectors = {column: read(emit_step(builder, right_row, column)) for column in columns}
        for row in range(height):
            factor = emit_splat(builder, builder.load(emit_step(builder, left_column, row, left_row_stride)))
            for column, vector in vectors.items():
                total = sums[row, column]
                builder.store(emit_multiply_add(builder, factor, vector, builder.load(total)), total)

    # Adding last, not first, keeps the rounding error of a long sum small.
    with builder.if_then(add):
        for key, total in sums.items():
            builder.store(builder.fadd(builder.load(total), read(place_of(*key))), total)
    for key, total in sums.items():
        if narrow_width is None:
            emit_store(builder, place_of(*key), builder.load(total))
        else:
            emit_store_some(builder, place_of(*key), builder.load(total), narrow_width)
