"""Winograd's transforms (see `winograd_matrices`), applied to LANES channels at once.

The two rows of a pair of points differ only in the sign of their odd columns, so each pair costs one even sum, one odd
sum and a butterfly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from torchcorn.kernels.native.base.simd import (
    FLOAT_LANES,
    Floats,
    Table,
    emit_cases,
    emit_load,
    emit_multiply_add,
    emit_step,
    emit_store,
    instruction,
)
from torchcorn.kernels.winograd_matrices import SIZES, matrices


def _emit_sum(builder: ir.IRBuilder, factors: np.ndarray, vectors: Sequence[ir.Value]) -> ir.Value:
    terms = [(float(factor), vector) for factor, vector in zip(factors, vectors, strict=True) if factor]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)  # Starting at a factor of 1 saves a multiply.
    total = builder.fmul(FLOAT_LANES(factor), total)
    for factor, vector in rest:
        total = emit_multiply_add(builder, FLOAT_LANES(factor), vector, total)
    return total


def _emit_to_points(builder: ir.IRBuilder, matrix: np.ndarray, values: Sequence[ir.Value]) -> list[ir.Value]:
    """`matrix @ values`."""
    paired = []
    for row in matrix[1:-1:2]:
        even, odd = (_emit_sum(builder, row[parity::2], values[parity::2]) for parity in (0, 1))
        paired += [builder.fadd(even, odd), builder.fsub(even, odd)]
    return [_emit_sum(builder, matrix[0], values), *paired, _emit_sum(builder, matrix[-1], values)]


def _emit_from_points(builder: ir.IRBuilder, matrix: np.ndarray, values: Sequence[ir.Value]) -> list[ir.Value]:
    """`matrix.T @ values`."""
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    by_parity = [[values[0], *(fold(*pair) for pair in pairs), values[-1]] for fold in (builder.fadd, builder.fsub)]
    rows = np.vstack([matrix[0], matrix[1:-1:2], matrix[-1]])
    return [_emit_sum(builder, column, by_parity[index % 2]) for index, column in enumerate(rows.T)]


def _emit_column(
    builder: ir.IRBuilder,
    sides: tuple[int, int],
    transform: Callable[[list[ir.Value]], list[ir.Value]],
    read: Callable[[ir.Value], ir.Value],
    write: Callable[[ir.Value, ir.Value], None],
) -> None:
    """Transform one column of vectors. `sides` are its lengths before and after."""
    for index, vector in enumerate(transform([read(cgutils.intp_t(index)) for index in range(sides[0])])):
        write(cgutils.intp_t(index), vector)


def _emit_square(
    builder: ir.IRBuilder,
    sides: tuple[int, int],
    transform: Callable[[list[ir.Value]], list[ir.Value]],
    read: Callable[[ir.Value], ir.Value],
    write: Callable[[ir.Value, ir.Value], None],
) -> None:
    """Transform the columns of a square of vectors, then the rows. `read` and `write` take row-major indices."""
    before, after = sides
    integer = cgutils.intp_t
    halfway = cgutils.alloca_once(builder, FLOAT_LANES, size=after * before)
    with cgutils.for_range(builder, integer(before)) as loop:
        column = [read(builder.add(loop.index, integer(row * before))) for row in range(before)]
        for row, vector in enumerate(transform(column)):
            builder.store(vector, emit_step(builder, emit_step(builder, halfway, loop.index), row, before))
    with cgutils.for_range(builder, integer(after)) as loop:
        start = emit_step(builder, halfway, loop.index, before)
        row_values = [builder.load(emit_step(builder, start, index)) for index in range(before)]
        for index, vector in enumerate(transform(row_values)):
            write(builder.add(builder.mul(loop.index, integer(after)), integer(index)), vector)


def _transform(name: str, *, to_points: bool, square: bool = True) -> Any:
    """Define `transform(size, values, values_step, points, points_stride)`, where `size` is the filter's.

    The vectors lie `values_step` apart. But a square patch is a table of its pixels' addresses, with the
    channel as `values_step`; patches overlap, so results are added to them.
    """
    is_table = square and name == "patch"

    def emit_for(builder: ir.IRBuilder, matrix: np.ndarray, *operands: ir.Value) -> None:
        values, values_step, points, points_stride = operands

        def value_at(index: ir.Value) -> ir.Value:
            if is_table:
                return emit_step(builder, builder.load(emit_step(builder, values, index)), values_step)
            return emit_step(builder, values, index, values_step)

        def point_at(index: ir.Value) -> ir.Value:
            return emit_step(builder, points, index, points_stride)

        def write(index: ir.Value, vector: ir.Value) -> None:
            place = point_at(index) if to_points else value_at(index)
            adds = is_table and not to_points
            emit_store(builder, place, builder.fadd(vector, emit_load(builder, place)) if adds else vector)

        source_at, emit_line = (value_at, _emit_to_points) if to_points else (point_at, _emit_from_points)
        (_emit_square if square else _emit_column)(
            builder,
            matrix.T.shape if to_points else matrix.shape,
            lambda line: emit_line(builder, matrix, line),
            lambda index: emit_load(builder, source_at(index)),
            write,
        )

    @instruction(types.void, types.intp, Table if is_table else Floats, types.intp, Floats, types.intp)
    def transform(builder: ir.IRBuilder, size: ir.Value, *operands: ir.Value) -> None:
        emit_cases(builder, size, SIZES, lambda case: emit_for(builder, matrices(case)[name], *operands))

    return transform


patch_to_points = _transform("patch", to_points=True)
filter_to_points = _transform("filter", to_points=True)
tile_to_points = _transform("tile", to_points=True)
add_patch_from_points = _transform("patch", to_points=False)
filter_from_points = _transform("filter", to_points=False)
tile_from_points = _transform("tile", to_points=False)
patch_column_to_points = _transform("patch", to_points=True, square=False)
tile_column_to_points = _transform("tile", to_points=True, square=False)
tile_column_from_points = _transform("tile", to_points=False, square=False)
