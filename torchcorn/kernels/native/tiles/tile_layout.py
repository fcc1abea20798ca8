"""How `winograd` cuts up its work.

Tiles are numbered through the whole batch and taken a chunk at a time, so small images fill the matrices as well as
large ones. A product's columns are taken a group at a time, and its depth in blocks. In a narrow layer there is one of
each, the filters' points stay in cache from chunk to chunk, and threads share the tiles. In a wide layer, threads share
the groups.
"""

import functools
from typing import NamedTuple

from torchcorn.kernels.native.base.matmul import ROWS
from torchcorn.kernels.native.base.simd import STRIP
from torchcorn.kernels.native.base.spans import odd_lines
from torchcorn.kernels.native.sliding import ConvShape
from torchcorn.kernels.native.tiles.filter_points import TAPS_SIZE
from torchcorn.kernels.winograd_matrices import TILE

_NARROW_POINTS = 3 << 18  # floats
_NARROW_CHUNK = 36  # tiles
_WIDE_CHUNK = 144
_WIDE_GROUP = 32
_WIDE_BLOCK = 128


class TileLayout(NamedTuple):
    """The cuts, and where things lie in one thread's scratch space.

    `given` holds the points of a chunk's tiles on the side that the pass starts from, and `made` those of one group on
    the other side. `patches` is for the weight's gradient, whose sums are `totals`.
    """

    tile_rows: int
    tile_columns: int
    points: int
    shares: int  # of the tiles; a thread has one of these, and one of the `bands` of groups
    bands: int
    chunk: int
    group: int
    block: int
    is_narrow: bool
    given_tile_stride: int
    given_point_stride: int
    made_tile_stride: int
    made_point_stride: int
    filter_stride: int
    made_at: int
    patches_at: int
    filters_at: int
    totals_at: int
    taps_at: int
    tile_at: int
    outside_at: int
    scratch_size: int


@functools.lru_cache(1024)
def plan_tiles(shape: ConvShape, threads: int, is_backward: bool) -> TileLayout:
    depth, columns = (shape.filters, shape.channels) if is_backward else (shape.channels, shape.filters)
    points, rows, across = (TILE + shape.size_y - 1) ** 2, -(-shape.rows // TILE), -(-shape.columns // TILE)
    tiles = shape.images * rows * across
    is_narrow = points * depth * columns <= _NARROW_POINTS
    chunk, group, block = (_NARROW_CHUNK, columns, depth) if is_narrow else (_WIDE_CHUNK, _WIDE_GROUP, _WIDE_BLOCK)
    bands = max(count for count in range(1, min(threads, -(-columns // group)) + 1) if threads % count == 0)
    # Patches overlap, so in the backward pass a share is whole images.
    shares = min(threads // bands, shape.images if is_backward else tiles)
    chunks = -(-tiles // (shares * chunk))
    chunk = -(-tiles // (shares * chunks * ROWS)) * ROWS

    given_tile, made_tile = odd_lines(block), odd_lines(group)
    given_point, made_point = odd_lines(chunk * given_tile), odd_lines(chunk * made_tile)
    filter_stride = odd_lines(block * -(-group // STRIP) * STRIP)
    made_at = -(-depth // block) * points * given_point
    # With one block, a point's patches are done with just as their gradient is made.
    patches_at = made_at + points * made_point * (is_backward and not is_narrow)
    filters_at = patches_at + points * made_point
    totals_at = filters_at + points * filter_stride
    taps_at = totals_at + points * filter_stride * is_backward
    tile_at = taps_at + TAPS_SIZE
    outside_at = tile_at + TILE * TILE * odd_lines(shape.filters)
    cuts = shares, bands, chunk, group, block, is_narrow
    strides = given_tile, given_point, made_tile, made_point, filter_stride
    places = made_at, patches_at, filters_at, totals_at, taps_at, tile_at, outside_at
    return TileLayout(rows, across, points, *cuts, *strides, *places, outside_at + odd_lines(shape.channels))
