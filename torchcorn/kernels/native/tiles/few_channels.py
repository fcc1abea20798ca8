"""Convolution of few channels: Winograd's algorithm down the columns, and plain sums along the rows.

Three channels would leave most of a register empty, but a row of an NHWC image is one long run of floats. So the rows
behind TILE rows of output are transformed whole, into one band for each point. In a band, the output at x depends on
the `depth = size * channels` floats from pixel x on: the band is a matrix of overlapping rows.

    forward            sums[point]    = band[point]  @ filters[point]     columns x depth x filters
    weight gradient    filters[point] += band[point]' @ sums[point]       depth x columns x filters

Filters are a multiple of LANES.
"""

from typing import NamedTuple

import torch

from torchcorn.kernels import memory
from torchcorn.kernels.native.base.jit import Kernel, helper
from torchcorn.kernels.native.base.matmul import Matrix, multiply
from torchcorn.kernels.native.base.simd import LANES, STRIP, Floats
from torchcorn.kernels.native.base.spans import copy, fill, odd_lines
from torchcorn.kernels.native.finishing import Finish
from torchcorn.kernels.native.sliding import ConvShape
from torchcorn.kernels.native.tiles.epilogue import Block, Epilogue, finish_block, spread_gradient
from torchcorn.kernels.native.tiles.filter_points import drop_noise
from torchcorn.kernels.native.tiles.transforms import (
    patch_column_to_points,
    tile_column_from_points,
    tile_column_to_points,
)
from torchcorn.kernels.threads import count_parts
from torchcorn.kernels.winograd_matrices import TILE, matrices

_WIDEST_BLOCK = 66  # columns


class BandLayout(NamedTuple):
    """One thread's scratch space: the bands, then the sums and the block for `width` columns."""

    tile_rows: int
    points: int
    width: int
    band_stride: int
    sum_stride: int
    sums_at: int
    block_at: int
    scratch_size: int


def _plan(shape: ConvShape) -> BandLayout:
    points, width = TILE + shape.size_y - 1, min(_WIDEST_BLOCK, shape.columns + shape.columns % 2)
    band_stride = odd_lines((shape.left + shape.width + shape.size_x) * shape.channels)
    sum_stride = odd_lines(width * shape.filters)
    sums_at, block_at = points * band_stride, points * (band_stride + sum_stride)
    size = block_at + TILE * width * shape.filters
    return BandLayout(-(-shape.rows // TILE), points, width, band_stride, sum_stride, sums_at, block_at, size)


def forward(
    shape: ConvShape,
    images: torch.Tensor,
    weight: torch.Tensor,
    epilogue: Epilogue,
    finish: Finish,
    output: torch.Tensor,
) -> None:
    layout = _plan(shape)
    tile_rows = shape.images * layout.tile_rows
    parts = count_parts(tile_rows)
    scratch = memory.empty(parts, layout.scratch_size)
    filter_points = _filter_matrix(shape) @ weight.permute(2, 3, 1, 0).flatten(1)  # [point][x][channel][filter]
    _forward(parts, tile_rows, shape, layout, scratch, images, filter_points, epilogue, finish, output)


def backward(
    shape: ConvShape, images: torch.Tensor, epilogue: Epilogue, gradient: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The gradients of the weight, and of the bias if there is one."""
    layout, pairs = _plan(shape), shape.channels * shape.filters
    parts = count_parts(shape.images)
    scratch = memory.empty(parts, layout.scratch_size)
    # One sum for each image or row of tiles: a single running sum would lose digits.
    point_sums = memory.empty(shape.images, layout.points, shape.size_x * pairs)
    bias_sums = memory.empty(shape.images * layout.tile_rows, shape.filters)
    _backward(parts, shape.images, shape, layout, scratch, images, epilogue, gradient, point_sums, bias_sums)
    taps = (_filter_matrix(shape).T @ point_sums.sum(0)).unflatten(1, (shape.size_x, shape.channels, -1))
    drop_noise(1, pairs // LANES, taps, shape.size_y * shape.size_x, pairs)
    return taps.permute(3, 2, 0, 1), None if epilogue.bias is None else bias_sums.sum(0)


def _filter_matrix(shape: ConvShape) -> torch.Tensor:
    return torch.from_numpy(matrices(shape.size_y)["filter"]).float()


@helper
def _make_bands(shape: ConvShape, layout: BandLayout, images: Floats, image: int, top: int, bands: Floats) -> None:
    length = shape.width * shape.channels
    fill(bands, layout.sums_at, 0.0)
    for row in range(max(0, shape.top - top), min(layout.points, shape.height + shape.top - top)):
        source = images + (image * shape.height + top + row - shape.top) * length
        copy(source, bands + (row * layout.band_stride + shape.left * shape.channels), length)
    for at in range(0, layout.band_stride, LANES):
        patch_column_to_points(shape.size_y, bands + at, layout.band_stride, bands + at, layout.band_stride)


@Kernel
def _forward(
    part: int,
    first: int,
    last: int,
    shape: ConvShape,
    layout: BandLayout,
    all_scratch: Floats,
    images: Floats,
    filter_points: Floats,
    epilogue: Epilogue,
    finish: Finish,
    output: Floats,
) -> None:
    bands = all_scratch + part * layout.scratch_size
    sums, size = bands + layout.sums_at, shape.size_y
    filters, depth = shape.filters, size * shape.channels
    for tile_row in range(first, last):
        image, top = tile_row // layout.tile_rows, tile_row % layout.tile_rows * TILE
        _make_bands(shape, layout, images, image, top, bands)
        for left in range(0, shape.columns, layout.width):
            count = min(layout.width, shape.columns - left)
            for point in range(layout.points):
                band = Matrix(bands + (point * layout.band_stride + left * shape.channels), shape.channels, 1)
                right = Matrix(filter_points + point * depth * filters, filters, STRIP)
                product = Matrix(sums + point * layout.sum_stride, filters, STRIP)
                multiply(count, depth, filters, band, right, product, False)
            block = Block(bands + layout.block_at, image, top, left, TILE, count + count % 2, 0, filters)
            for at in range(0, count * filters, LANES):
                tile_column_from_points(size, block.data + at, block.width * filters, sums + at, layout.sum_stride)
            finish_block(shape, epilogue, finish, block, images, output)


@Kernel
def _backward(
    part: int,
    first: int,
    last: int,
    shape: ConvShape,
    layout: BandLayout,
    all_scratch: Floats,
    images: Floats,
    epilogue: Epilogue,
    gradient: Floats,
    point_sums: Floats,
    bias_sums: Floats,
) -> None:
    bands = all_scratch + part * layout.scratch_size
    sums, size = bands + layout.sums_at, shape.size_y
    filters, depth = shape.filters, size * shape.channels
    for tile_row in range(first * layout.tile_rows, last * layout.tile_rows):
        image, top = tile_row // layout.tile_rows, tile_row % layout.tile_rows * TILE
        _make_bands(shape, layout, images, image, top, bands)
        row_sums = bias_sums + tile_row * filters
        fill(row_sums, filters, 0.0)
        for left in range(0, shape.columns, layout.width):
            count = min(layout.width, shape.columns - left)
            block = Block(bands + layout.block_at, image, top, left, TILE, count + count % 2, 0, filters)
            spread_gradient(shape, epilogue, block, gradient, row_sums)
            for at in range(0, count * filters, LANES):
                tile_column_to_points(size, block.data + at, block.width * filters, sums + at, layout.sum_stride)
            for point in range(layout.points):
                band = Matrix(bands + (point * layout.band_stride + left * shape.channels), 1, shape.channels)
                right = Matrix(sums + point * layout.sum_stride, filters, STRIP)
                total = Matrix(point_sums + (image * layout.points + point) * depth * filters, filters, STRIP)
                multiply(depth, count, filters, band, right, total, top + left > 0)
