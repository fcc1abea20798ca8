"""The one matrix kernel.

A block of the product, ROWS by STRIP, stays in registers while the depth runs: each step loads one row of a strip of
the right matrix and multiplies it by one broadcast element from each row of the left. So the left matrix may have any
strides, and the other two are made of strips: STRIP columns that lie side by side in memory.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from torchcorn.kernels.native.jit import helper
from torchcorn.kernels.native.simd import (
    FLOAT_LANES,
    LANES,
    ROWS,
    STRIP,
    Floats,
    emit_load,
    emit_multiply_add,
    emit_splat,
    emit_step,
    emit_store,
    instruction,
)

_HEIGHTS = (ROWS, ROWS * 2 // 3, ROWS // 3, 1)


class Matrix(NamedTuple):
    """Strides count floats. In a matrix made of strips, `column_stride` leads from one strip to the next."""

    data: Floats
    row_stride: int
    column_stride: int


@helper
def multiply(rows: int, depth: int, columns: int, left: Matrix, right: Matrix, product: Matrix, add: bool) -> None:
    """`product = left @ right`, or `+=` with `add`. `columns` is a multiple of STRIP."""
    for strip in range(columns // STRIP):
        row = 0
        while row < rows:
            remaining = rows - row
            # Two middling blocks are faster than a full one and a low one.
            limit = ROWS - 1 if remaining == ROWS * 4 // 3 else remaining
            row += _multiply_block(
                limit,
                depth,
                left.data + row * left.row_stride,
                left.row_stride,
                left.column_stride,
                right.data + strip * right.column_stride,
                right.row_stride,
                product.data + (row * product.row_stride + strip * product.column_stride),
                product.row_stride,
                add,
            )


@instruction(
    types.intp,
    *(types.intp, types.intp),
    *(Floats, types.intp, types.intp),
    *(Floats, types.intp),
    *(Floats, types.intp, types.boolean),
)
def _multiply_block(builder: ir.IRBuilder, limit: ir.Value, *operands: ir.Value) -> ir.Value:
    """Do the highest block of at most `limit` rows, and return its height."""
    chosen = cgutils.intp_t(1)
    for height in map(cgutils.intp_t, sorted(_HEIGHTS)):
        chosen = builder.select(builder.icmp_signed(">=", limit, height), height, chosen)
    for height in _HEIGHTS:
        with builder.if_then(builder.icmp_signed("==", chosen, cgutils.intp_t(height))):
            _emit_block(builder, height, *operands)
    return chosen


def _emit_block(
    builder: ir.IRBuilder,
    height: int,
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
    columns = range(0, STRIP, LANES)
    sums = {
        (row, column): cgutils.alloca_once_value(builder, FLOAT_LANES(None))
        for row in range(height)
        for column in columns
    }
    with cgutils.for_range(builder, depth) as loop:
        left_column = emit_step(builder, left, loop.index, left_column_stride)
        right_row = emit_step(builder, right, loop.index, right_row_stride)
        vectors = {column: emit_load(builder, emit_step(builder, right_row, column)) for column in columns}
        for row in range(height):
            factor = emit_splat(builder, builder.load(emit_step(builder, left_column, row, left_row_stride)))
            for column, vector in vectors.items():
                total = sums[row, column]
                builder.store(emit_multiply_add(builder, factor, vector, builder.load(total)), total)

    places = {
        (row, column): emit_step(builder, emit_step(builder, product, row, product_row_stride), column)
        for row, column in sums
    }
    # Adding last, not first, keeps the rounding error of a long sum small.
    with builder.if_then(add):
        for key, total in sums.items():
            builder.store(builder.fadd(builder.load(total), emit_load(builder, places[key])), total)
    for key, total in sums.items():
        emit_store(builder, places[key], builder.load(total))
