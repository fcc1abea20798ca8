"""Convolution of many channels, as one matrix product for each of Winograd's points (see `winograd_matrices`).

    forward            sums[point]    = patches[point]  @ filters[point]     tiles x channels x filters
    input gradient     patches[point] = sums[point]     @ filters[point]'    tiles x filters x channels
    weight gradient    filters[point]' += sums[point]'  @ patches[point]     filters x tiles x channels

`tile_layout` says how the work is cut up. Channels and filters are multiples of LANES.
"""

import torch

from torchcorn.kernels import memory
from torchcorn.kernels.native.base.jit import Kernel, helper, inlined
from torchcorn.kernels.native.base.matmul import Matrix, multiply
from torchcorn.kernels.native.base.simd import LANES, STRIP, Floats, Table, is_given, new_table, prefetch, splat, store
from torchcorn.kernels.native.base.spans import ahead_of, fill
from torchcorn.kernels.native.finishing import Finish
from torchcorn.kernels.native.sliding import ConvShape
from torchcorn.kernels.native.tiles.epilogue import Block, Epilogue, finish_block, spread_gradient
from torchcorn.kernels.native.tiles.filter_points import (
    Points,
    Weight,
    restore_by_filter,
    transform_by_channel,
    transform_by_filter,
)
from torchcorn.kernels.native.tiles.tile_layout import TileLayout, plan_tiles
from torchcorn.kernels.native.tiles.transforms import (
    add_patch_from_points,
    patch_to_points,
    tile_from_points,
    tile_to_points,
)
from torchcorn.kernels.winograd_matrices import TILE


def _as_stored(weight: torch.Tensor) -> Weight:
    is_last = weight.is_contiguous(memory_format=torch.channels_last)
    return Weight(weight if is_last else weight.contiguous(), weight.shape[1], weight.shape[2], is_last)


def forward(
    shape: ConvShape,
    images: torch.Tensor,
    weight: torch.Tensor,
    epilogue: Epilogue,
    finish: Finish,
    output: torch.Tensor,
) -> None:
    layout = plan_tiles(shape, torch.get_num_threads(), is_backward=False)
    parts = layout.shares * layout.bands
    scratch = memory.empty(parts, layout.scratch_size)
    _forward(parts, parts, shape, layout, scratch, images, _as_stored(weight), epilogue, finish, output)


def backward(
    shape: ConvShape,
    images: torch.Tensor,
    weight: torch.Tensor,
    epilogue: Epilogue,
    gradient: torch.Tensor,
    for_images: bool,
    for_weight: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """The gradients of the images and the weight, where asked for, and of the bias, if there is one."""
    layout, stored = plan_tiles(shape, torch.get_num_threads(), is_backward=True), _as_stored(weight)
    parts = layout.shares * layout.bands
    image_gradient = memory.empty_images(*images.shape) if for_images else None
    weight_sums = memory.empty(layout.shares, weight.numel()) if for_weight else None
    # One bias sum for each row of tiles: a single running sum would lose digits.
    has_bias = epilogue.bias is not None
    bias_sums = memory.empty(layout.bands, shape.images * layout.tile_rows, shape.filters) if has_bias else None
    operands = images, stored, epilogue, gradient, image_gradient, weight_sums, bias_sums
    _backward(parts, parts, shape, layout, memory.empty(parts, layout.scratch_size), *operands)
    return (
        image_gradient,
        None if weight_sums is None else memory.total(weight_sums).as_strided(weight.shape, stored.data.stride()),
        None if bias_sums is None else bias_sums[0].sum(0),
    )


@helper
def _own_columns(layout: TileLayout, part: int, columns: int) -> tuple[int, int]:
    band, groups = part % layout.bands, (columns + layout.group - 1) // layout.group
    first, last = groups * band // layout.bands, groups * (band + 1) // layout.bands
    return first * layout.group, min(last * layout.group, columns)


@inlined
def _given(layout: TileLayout, scratch: Floats, block_start: int, point: int) -> Floats:
    return scratch + (block_start // layout.block * layout.points + point) * layout.given_point_stride


@inlined
def _tile_block(layout: TileLayout, scratch: Floats, tile: int, first_filter: int, filters: int) -> Block:
    tile_row, column = divmod(tile, layout.tile_columns)
    image, row = divmod(tile_row, layout.tile_rows)
    return Block(scratch + layout.tile_at, image, row * TILE, column * TILE, TILE, TILE, first_filter, filters)


@helper
def _find_patch(shape: ConvShape, block: Block, images: Floats, outside: Floats, patch: Table) -> None:
    """List the addresses of the pixels that a tile depends on, with `outside` for those beyond the image."""
    span = TILE + shape.size_y - 1
    for row in range(span):
        y = block.top + row - shape.top
        for column in range(span):
            x = block.left + column - shape.left
            pixel = images + ((block.image * shape.height + y) * shape.width + x) * shape.channels
            inside = (y >= 0) & (y < shape.height) & (x >= 0) & (x < shape.width)
            patch[row * span + column] = pixel if inside else outside


@helper
def _transform_patches(
    shape: ConvShape,
    layout: TileLayout,
    scratch: Floats,
    images: Floats,
    tiles: tuple[int, int],
    lanes: tuple[int, int],
    width: int,
    points: Matrix,
) -> None:
    """`tiles` and `lanes` are ranges. For each `width` lanes, `points` has a row a tile and a column a point."""
    patch, zeros, block_stride = new_table(), scratch + layout.outside_at, layout.points * points.column_stride
    fill(zeros, shape.channels, 0.0)
    for tile in range(tiles[0], tiles[1]):
        block = _tile_block(layout, scratch, tile, 0, 0)
        _find_patch(shape, block, images, zeros, patch)
        # The tile below is new to the cache, and the CPU does not foresee it.
        below = (
            images + ((block.image * shape.height + block.top + TILE + 1) * shape.width + block.left) * shape.channels
        )
        for start in range(lanes[0], lanes[1], width):
            target = points.data + ((start - lanes[0]) // width * block_stride + (tile - tiles[0]) * points.row_stride)
            for lane in range(start, min(start + width, lanes[1]), LANES):
                for row in range(TILE):
                    for column in range(TILE):
                        prefetch(below + ((row * shape.width + column) * shape.channels + lane))
                patch_to_points(shape.size_y, patch, lane, target + (lane - start), points.column_stride)


@Kernel
def _forward(
    part: int,
    _first: int,
    _last: int,
    shape: ConvShape,
    layout: TileLayout,
    all_scratch: Floats,
    images: Floats,
    weight: Weight,
    epilogue: Epilogue,
    finish: Finish,
    output: Floats,
) -> None:
    scratch, channels = all_scratch + part * layout.scratch_size, shape.channels
    patches, sums, filters = scratch, scratch + layout.made_at, scratch + layout.filters_at
    share, tiles = part // layout.bands, shape.images * layout.tile_rows * layout.tile_columns
    first, last = tiles * share // layout.shares, tiles * (share + 1) // layout.shares
    first_filter, last_filter = _own_columns(layout, part, shape.filters)
    for start in range(first, last, layout.chunk):
        count = min(layout.chunk, last - start)
        all_patches = Matrix(patches, layout.given_tile_stride, layout.given_point_stride)
        _transform_patches(
            shape, layout, scratch, images, (start, start + count), (0, channels), layout.block, all_patches
        )
        for filter in range(first_filter, last_filter, layout.group):
            width = min(layout.group, last_filter - filter)
            for channel in range(0, channels, layout.block):
                depth = min(layout.block, channels - channel)
                if start == first or not layout.is_narrow:
                    points = Points(filters, layout.filter_stride, channel, depth, filter, width)
                    transform_by_channel(weight, points, scratch + layout.taps_at)
                for point in range(layout.points):
                    left = Matrix(_given(layout, scratch, channel, point), layout.given_tile_stride, 1)
                    right = Matrix(filters + point * layout.filter_stride, STRIP, depth * STRIP)
                    product = Matrix(sums + point * layout.made_point_stride, layout.made_tile_stride, STRIP)
                    multiply(count, depth, width, left, right, product, channel > 0)
            for index in range(count):
                block = _tile_block(layout, scratch, start + index, filter, width)
                own = sums + index * layout.made_tile_stride
                for lane in range(0, width, LANES):
                    tile_from_points(shape.size_y, block.data + lane, width, own + lane, layout.made_point_stride)
                finish_block(shape, epilogue, finish, block, images, output)


@helper
def _transform_gradient(
    shape: ConvShape,
    layout: TileLayout,
    scratch: Floats,
    epilogue: Epilogue,
    gradient: Floats,
    tiles: tuple[int, int],
    bias_sums: Floats,
) -> None:
    filters = shape.filters
    for tile in range(tiles[0], tiles[1]):
        block = _tile_block(layout, scratch, tile, 0, filters)
        row_sums = bias_sums + tile // layout.tile_columns * filters
        if block.left == 0 and is_given(epilogue.bias):
            fill(row_sums, filters, 0.0)
        spread_gradient(shape, epilogue, block, gradient, row_sums)
        for start in range(0, filters, layout.block):
            points = _given(layout, scratch, start, 0) + ((tile - tiles[0]) * layout.given_tile_stride - start)
            for lane in range(start, min(start + layout.block, filters), LANES):
                tile_to_points(shape.size_y, block.data + lane, filters, points + lane, layout.given_point_stride)


@helper
def _add_patches(
    shape: ConvShape,
    layout: TileLayout,
    scratch: Floats,
    image_gradient: Floats,
    tiles: tuple[int, int],
    lanes: tuple[int, int],
) -> None:
    patch, pixels, ahead = new_table(), shape.height * shape.width, ahead_of(shape.channels)
    for tile in range(tiles[0], tiles[1]):
        block = _tile_block(layout, scratch, tile, 0, 0)
        if block.top == 0 and block.left == 0:
            for pixel in range(block.image * pixels, (block.image + 1) * pixels):
                for lane in range(lanes[0], lanes[1], LANES):
                    prefetch(image_gradient + (pixel * shape.channels + lane + ahead))
                    store(image_gradient + (pixel * shape.channels + lane), splat(0))
        _find_patch(shape, block, image_gradient, scratch + layout.outside_at, patch)
        points = scratch + (layout.made_at + (tile - tiles[0]) * layout.made_tile_stride - lanes[0])
        for lane in range(lanes[0], lanes[1], LANES):
            add_patch_from_points(shape.size_y, patch, lane, points + lane, layout.made_point_stride)


@Kernel
def _backward(
    part: int,
    _first: int,
    _last: int,
    shape: ConvShape,
    layout: TileLayout,
    all_scratch: Floats,
    images: Floats,
    weight: Weight,
    epilogue: Epilogue,
    gradient: Floats,
    image_gradient: Floats,
    weight_sums: Floats,
    all_bias_sums: Floats,
) -> None:
    scratch, (share, band) = all_scratch + part * layout.scratch_size, divmod(part, layout.bands)
    patches, made, taps = scratch + layout.patches_at, scratch + layout.made_at, scratch + layout.taps_at
    filters, totals = scratch + layout.filters_at, scratch + layout.totals_at
    tiles, weight_size = layout.tile_rows * layout.tile_columns, shape.filters * shape.channels * weight.size**2
    first, last = shape.images * share // layout.shares * tiles, shape.images * (share + 1) // layout.shares * tiles
    first_channel, last_channel = _own_columns(layout, part, shape.channels)
    weight_gradient = Weight(weight_sums + share * weight_size, weight.channels, weight.size, weight.channels_last)
    bias_sums = all_bias_sums + band * shape.images * layout.tile_rows * shape.filters
    for start in range(first, last, layout.chunk):
        count = min(layout.chunk, last - start)
        chunk, is_later = (start, start + count), start > first
        _transform_gradient(shape, layout, scratch, epilogue, gradient, chunk, bias_sums)
        for channel in range(first_channel, last_channel, layout.group):
            width = min(layout.group, last_channel - channel)
            if is_given(weight_sums):
                all_patches = Matrix(patches, layout.made_tile_stride, layout.made_point_stride)
                _transform_patches(
                    shape, layout, scratch, images, chunk, (channel, channel + width), width, all_patches
                )
            for filter in range(0, shape.filters, layout.block):
                depth = min(layout.block, shape.filters - filter)
                if is_given(image_gradient) and not (is_later and layout.is_narrow):
                    points = Points(filters, layout.filter_stride, filter, depth, channel, width)
                    transform_by_filter(weight, points, taps)
                for point in range(layout.points):
                    sums, at = _given(layout, scratch, filter, point), point * layout.made_point_stride
                    if is_given(weight_sums):
                        left = Matrix(sums, 1, layout.given_tile_stride)
                        right = Matrix(patches + at, layout.made_tile_stride, STRIP)
                        product = Matrix(totals + point * layout.filter_stride, STRIP, depth * STRIP)
                        multiply(depth, count, width, left, right, product, is_later and layout.is_narrow)
                    if is_given(image_gradient):
                        left = Matrix(sums, layout.given_tile_stride, 1)
                        right = Matrix(filters + point * layout.filter_stride, STRIP, depth * STRIP)
                        product = Matrix(made + at, layout.made_tile_stride, STRIP)
                        multiply(count, depth, width, left, right, product, filter > 0)
                if is_given(weight_sums) and (start + count == last or not layout.is_narrow):
                    points = Points(totals, layout.filter_stride, filter, depth, channel, width)
                    restore_by_filter(weight_gradient, points, taps, is_later and not layout.is_narrow)
            if is_given(image_gradient):
                _add_patches(shape, layout, scratch, image_gradient, chunk, (channel, channel + width))
