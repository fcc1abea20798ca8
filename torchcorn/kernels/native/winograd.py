"""Convolution of many channels, as one matrix product for each of Winograd's points (see `winograd_matrices`).

    forward            sums[point]    = patches[point]  @ filters[point]     tiles x channels x filters
    input gradient     patches[point] = sums[point]     @ filters[point]'    tiles x filters x channels
    weight gradient    filters[point] += patches[point]' @ sums[point]       channels x tiles x filters

Tiles are numbered through the whole batch and taken a chunk at a time, so small images fill the matrices as well as
large ones. Channels and filters are multiples of STRIP.
"""

from typing import NamedTuple

import torch

from torchcorn.kernels import memory
from torchcorn.kernels.native.epilogue import Block, ConvShape, finish_block, spread_gradient
from torchcorn.kernels.native.jit import Kernel, helper
from torchcorn.kernels.native.matmul import Matrix, multiply
from torchcorn.kernels.native.simd import LANES, STRIP, Bytes, Floats, Table, load, prefetch, store
from torchcorn.kernels.native.spans import LINE, fill, odd_lines
from torchcorn.kernels.native.transforms import (
    TILE,
    add_patch_from_points,
    filter_from_points,
    filter_to_points,
    new_patch,
    patch_to_points,
    tile_from_points,
    tile_to_points,
)
from torchcorn.kernels.threads import count_parts

_CHUNK = 72  # tiles


class Layout(NamedTuple):
    """The tiles of an image, and one thread's scratch space: patches, sums, one tile, one pixel outside the image."""

    tile_rows: int
    tile_columns: int
    points: int
    patch_tile_stride: int
    patch_point_stride: int
    sum_tile_stride: int
    sum_point_stride: int
    sums_at: int
    tile_at: int
    outside_at: int
    scratch_size: int


def _plan(shape: ConvShape) -> Layout:
    points = (TILE + shape.size - 1) ** 2
    patch_tile, sum_tile = odd_lines(shape.channels), odd_lines(shape.filters)
    patch_point, sum_point = odd_lines(_CHUNK * patch_tile), odd_lines(_CHUNK * sum_tile)
    sums_at = points * patch_point
    tile_at = sums_at + points * sum_point
    outside_at = tile_at + TILE * TILE * shape.filters
    tiles = -(-shape.rows // TILE), -(-shape.columns // TILE)
    strides = patch_tile, patch_point, sum_tile, sum_point
    return Layout(*tiles, points, *strides, sums_at, tile_at, outside_at, outside_at + 2 * patch_tile)


def forward(
    shape: ConvShape,
    images: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    output: torch.Tensor,
    winners: torch.Tensor,
) -> None:
    layout = _plan(shape)
    tiles = shape.images * layout.tile_rows * layout.tile_columns
    parts = count_parts(tiles)
    scratch = memory.empty(parts, layout.scratch_size)
    _forward(parts, tiles, shape, layout, scratch, images, _filter_points(weight), bias, output, winners)


def backward(
    shape: ConvShape,
    images: torch.Tensor,
    weight: torch.Tensor,
    gradient: torch.Tensor,
    winners: torch.Tensor,
    for_images: bool,
    for_weight: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
    """The gradients of the images and the weight, where asked for, and of the bias."""
    layout = _plan(shape)
    parts = count_parts(shape.images)  # Patches overlap, so a thread takes whole images.
    scratch = memory.empty(parts, layout.scratch_size)
    transposed = _filter_points(weight.transpose(0, 1)) if for_images else memory.empty(0)
    image_gradient = memory.empty_images(shape.images * for_images, shape.channels, shape.height, shape.width)
    point_gradients = memory.empty(parts * for_weight, layout.points, _filter_stride(shape.channels, shape.filters))
    bias_gradients = memory.empty(shape.images * layout.tile_rows, shape.filters)
    operands = images, transposed, gradient, winners, image_gradient, point_gradients, bias_gradients
    _backward(parts, shape.images, shape, layout, scratch, *operands, for_images, for_weight)
    weight_gradient = _weight_gradient(shape, point_gradients) if for_weight else None
    return image_gradient if for_images else None, weight_gradient, bias_gradients.sum(0)


def _filter_stride(channels: int, filters: int) -> int:
    return channels * filters + LINE


def _filter_points(weight: torch.Tensor) -> torch.Tensor:
    """OIHW weights as [point][strip of O][I][STRIP]."""
    filters, channels, size, _ = weight.shape
    taps = weight.unflatten(0, (-1, STRIP)).permute(3, 4, 0, 2, 1).contiguous()
    points = memory.empty((TILE + size - 1) ** 2, _filter_stride(channels, filters))
    vectors = channels * filters // LANES
    _transform_filters(count_parts(vectors // 256), vectors, size, taps, channels * filters, points, points.stride(0))
    return points


def _weight_gradient(shape: ConvShape, points: torch.Tensor) -> torch.Tensor:
    """Add up the threads' [point][strip of O][I][STRIP] sums, and bring them back to OIHW."""
    taps = memory.empty(shape.size, shape.size, shape.filters // STRIP, shape.channels, STRIP)
    vectors = shape.channels * shape.filters // LANES
    operands = taps, taps.stride(1), points, points.stride(1), *points.shape[:2]
    _restore_filters(count_parts(vectors // 256), vectors, shape.size, *operands)
    return taps.permute(2, 4, 3, 0, 1).flatten(0, 1)


@Kernel
def _transform_filters(
    part: int, first: int, last: int, size: int, taps: Floats, tap_stride: int, points: Floats, point_stride: int
) -> None:
    for at in range(first * LANES, last * LANES, LANES):
        filter_to_points(size, taps + at, tap_stride, points + at, point_stride)


@Kernel
def _restore_filters(
    part: int,
    first: int,
    last: int,
    size: int,
    taps: Floats,
    tap_stride: int,
    points: Floats,
    point_stride: int,
    copies: int,
    point_count: int,
) -> None:
    for copy in range(1, copies):
        for point in range(point_count):
            total, other = points + point * point_stride, points + (copy * point_count + point) * point_stride
            for at in range(first * LANES, last * LANES, LANES):
                store(total + at, load(total + at) + load(other + at))
    for at in range(first * LANES, last * LANES, LANES):
        filter_from_points(size, taps + at, tap_stride, points + at, point_stride)


@helper
def _tile_block(layout: Layout, scratch: Floats, tile: int) -> Block:
    tile_row, column = divmod(tile, layout.tile_columns)
    image, row = divmod(tile_row, layout.tile_rows)
    return Block(scratch + layout.tile_at, image, row * TILE, column * TILE, TILE, TILE)


@helper
def _find_patch(shape: ConvShape, block: Block, images: Floats, outside: Floats, patch: Table) -> None:
    """List the addresses of the pixels that a tile depends on, with `outside` for those beyond the image."""
    span = TILE + shape.size - 1
    for row in range(span):
        y = block.top + row - shape.padding
        for column in range(span):
            x = block.left + column - shape.padding
            pixel = images + ((block.image * shape.height + y) * shape.width + x) * shape.channels
            inside = (y >= 0) & (y < shape.height) & (x >= 0) & (x < shape.width)
            patch[row * span + column] = pixel if inside else outside


@helper
def _transform_patches(
    shape: ConvShape, layout: Layout, scratch: Floats, images: Floats, start: int, count: int
) -> None:
    patch, zeros = new_patch(), scratch + layout.outside_at
    span = TILE + shape.size - 1
    fill(zeros, shape.channels, 0.0)
    for index in range(count):
        _find_patch(shape, _tile_block(layout, scratch, start + index), images, zeros, patch)
        points = scratch + index * layout.patch_tile_stride
        for lane in range(0, shape.channels, LANES):
            # The lower right corner of the next patch is new to the cache, and the CPU does not foresee it.
            for row in range(span - TILE, span):
                corner = patch[(row + 1) * span - TILE] + (TILE * shape.channels + TILE * lane)
                for at in range(0, TILE * LANES, LINE):
                    prefetch(corner + at)
            patch_to_points(shape.size, patch, lane, points + lane, layout.patch_point_stride)


@Kernel
def _forward(
    part: int,
    first: int,
    last: int,
    shape: ConvShape,
    layout: Layout,
    all_scratch: Floats,
    images: Floats,
    filter_points: Floats,
    bias: Floats,
    output: Floats,
    winners: Bytes,
) -> None:
    channels, filters = shape.channels, shape.filters
    scratch = all_scratch + part * layout.scratch_size
    sums = scratch + layout.sums_at
    for start in range(first, last, _CHUNK):
        count = min(_CHUNK, last - start)
        _transform_patches(shape, layout, scratch, images, start, count)
        for point in range(layout.points):
            left = Matrix(scratch + point * layout.patch_point_stride, layout.patch_tile_stride, 1)
            right = Matrix(filter_points + point * (channels * filters + LINE), STRIP, channels * STRIP)
            product = Matrix(sums + point * layout.sum_point_stride, layout.sum_tile_stride, STRIP)
            multiply(count, channels, filters, left, right, product, False)
        for index in range(count):
            block = _tile_block(layout, scratch, start + index)
            points = sums + index * layout.sum_tile_stride
            for lane in range(0, filters, LANES):
                tile_from_points(shape.size, block.data + lane, filters, points + lane, layout.sum_point_stride)
            finish_block(shape, block, bias, output, winners)


@Kernel
def _backward(
    part: int,
    first: int,
    last: int,
    shape: ConvShape,
    layout: Layout,
    all_scratch: Floats,
    images: Floats,
    transposed_points: Floats,
    gradient: Floats,
    winners: Bytes,
    image_gradient: Floats,
    point_gradients: Floats,
    bias_gradients: Floats,
    for_images: bool,
    for_weight: bool,
) -> None:
    channels, filters = shape.channels, shape.filters
    scratch = all_scratch + part * layout.scratch_size
    sums, patch = scratch + layout.sums_at, new_patch()
    filter_stride = channels * filters + LINE
    tiles, image_size = layout.tile_rows * layout.tile_columns, shape.height * shape.width * channels
    for start in range(first * tiles, last * tiles, _CHUNK):
        count = min(_CHUNK, last * tiles - start)
        for index in range(count):
            block = _tile_block(layout, scratch, start + index)
            # One bias sum for each row of tiles: a single running sum would lose digits.
            bias_gradient = bias_gradients + (start + index) // layout.tile_columns * filters
            if block.left == 0:
                fill(bias_gradient, filters, 0.0)
            spread_gradient(shape, block, gradient, winners, bias_gradient)
            points = sums + index * layout.sum_tile_stride
            for lane in range(0, filters, LANES):
                tile_to_points(shape.size, block.data + lane, filters, points + lane, layout.sum_point_stride)
        if for_weight:
            _transform_patches(shape, layout, scratch, images, start, count)

        for point in range(layout.points):
            point_patches = scratch + point * layout.patch_point_stride
            point_sums = sums + point * layout.sum_point_stride
            if for_weight:
                left = Matrix(point_patches, 1, layout.patch_tile_stride)
                right = Matrix(point_sums, layout.sum_tile_stride, STRIP)
                total = point_gradients + (part * layout.points + point) * filter_stride
                product = Matrix(total, STRIP, channels * STRIP)
                multiply(channels, count, filters, left, right, product, start > first * tiles)
            if for_images:
                left = Matrix(point_sums, layout.sum_tile_stride, 1)
                right = Matrix(transposed_points + point * filter_stride, STRIP, filters * STRIP)
                product = Matrix(point_patches, layout.patch_tile_stride, STRIP)
                multiply(count, filters, channels, left, right, product, False)

        for index in range(count if for_images else 0):
            block = _tile_block(layout, scratch, start + index)
            if block.top == 0 and block.left == 0:
                fill(image_gradient + block.image * image_size, image_size, 0.0)
            _find_patch(shape, block, image_gradient, scratch + layout.outside_at, patch)
            points = scratch + index * layout.patch_tile_stride
            for lane in range(0, channels, LANES):
                add_patch_from_points(shape.size, patch, lane, points + lane, layout.patch_point_stride)
