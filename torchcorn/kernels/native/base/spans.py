"""Runs of floats in memory."""

from llvmlite import ir
from numba import types

from torchcorn.kernels.native.base.jit import helper
from torchcorn.kernels.native.base.simd import (
    LANES,
    Floats,
    emit_load_some,
    emit_step,
    emit_store_some,
    instruction,
    load_some,
    prefetch,
    splat,
    store_some,
)

LINE = 16  # floats in a cache line, and a multiple of LANES
AHEAD = 2048  # floats; a loop that does more than copy must ask this early for what it will read from memory
RUN = 8  # pixels that such a loop takes down one vector of channels, with that vector's constants in registers


def odd_lines(floats: int) -> int:
    """Round up to an odd number of cache lines. As a stride, that spreads over all of the cache's sets."""
    return (-(-floats // LINE) | 1) * LINE


@helper
def ahead_of(channels: int) -> int:
    """How far a loop over runs of pixels looks ahead."""
    return max(AHEAD, RUN * channels)


@helper
def fill(target: Floats, count: int, value: float) -> None:
    for at in range(0, count, LANES):
        store_some(target + at, splat(value), count - at)


@helper
def copy(source: Floats, target: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        prefetch(source + (at + AHEAD))
        store_some(target + at, load_some(source + at, count - at), count - at)


@helper
def transpose(rows: int, columns: int, source: Floats, source_stride: int, target: Floats, target_stride: int) -> None:
    """`rows` and `columns` are the source's."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            corner, mirror = source + (row * source_stride + column), target + (column * target_stride + row)
            _transpose_square(rows - row, columns - column, corner, source_stride, mirror, target_stride)


@instruction(types.void, types.intp, types.intp, Floats, types.intp, Floats, types.intp)
def _transpose_square(builder: ir.IRBuilder, rows: ir.Value, columns: ir.Value, *operands: ir.Value) -> None:
    """Up to LANES by LANES. Interleaving the first half of the rows with the second, log2(LANES) times, does it."""
    source, source_stride, target, target_stride = operands
    half, vectors = LANES // 2, []
    for index in range(LANES):
        row = builder.select(builder.icmp_signed(">", rows, rows.type(index)), rows.type(index), rows.type(0))
        vectors.append(emit_load_some(builder, emit_step(builder, source, row, source_stride), columns))
    lanes = ir.VectorType(ir.IntType(32), LANES)
    orders = [lanes([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [builder.shuffle_vector(*pair, order) for pair in pairs for order in orders]
    for index, vector in enumerate(vectors):
        with builder.if_then(builder.icmp_signed(">", columns, columns.type(index)), likely=True):
            emit_store_some(builder, emit_step(builder, target, index, target_stride), vector, rows)
