"""Convolution of few channels, where Winograd's transforms would cost more than they save.

For one row of outputs, the `size` rows of input are copied into a band laid out as [x][row][channel]. The patch of the
output at x is then the `depth = size * size * channels` floats that start at the band's column x, so the band is a
matrix of overlapping rows, and the convolution is that matrix times the filters.
"""

from typing import NamedTuple

import torch

from torchcorn.kernels import memory
from torchcorn.kernels.native.epilogue import Block, ConvShape, fill, finish_block, spread_gradient
from torchcorn.kernels.native.jit import Kernel, helper
from torchcorn.kernels.native.matmul import Matrix, multiply
from torchcorn.kernels.native.simd import LINE, STRIP, Bytes, Floats
from torchcorn.kernels.threads import count_parts

_BLOCK_WIDTH = 24


class Strides(NamedTuple):
    image: int
    channel: int
    row: int
    column: int


class Layout(NamedTuple):
    """One thread's scratch space: the bands of two rows of outputs, then one block."""

    row_pairs: int
    band_size: int
    scratch_size: int


def _plan(shape: ConvShape) -> Layout:
    band_size = -(-(shape.columns + shape.size) * shape.size * shape.channels // LINE) * LINE
    return Layout(-(-shape.rows // 2), band_size, 2 * band_size + 2 * _BLOCK_WIDTH * shape.filters)


def forward(
    shape: ConvShape,
    images: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    output: torch.Tensor,
    winners: torch.Tensor,
) -> None:
    layout = _plan(shape)
    pairs = shape.images * layout.row_pairs
    parts = count_parts(pairs)
    scratch = memory.empty(parts, layout.scratch_size)
    taps = weight.unflatten(0, (-1, STRIP)).permute(0, 4, 3, 2, 1).contiguous()
    _forward(parts, pairs, shape, layout, scratch, images, Strides(*images.stride()), taps, bias, output, winners)


def backward(
    shape: ConvShape, images: torch.Tensor, gradient: torch.Tensor, winners: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of the weight and the bias."""
    layout = _plan(shape)
    parts = count_parts(shape.images)
    scratch = memory.empty(parts, layout.scratch_size)
    # One sum for each image or pair of rows: a single running sum would lose digits.
    tap_gradients = memory.empty(shape.images, shape.size, shape.size, shape.channels, shape.filters)
    bias_gradients = memory.empty(shape.images * layout.row_pairs, shape.filters)
    operands = images, Strides(*images.stride()), gradient, winners, tap_gradients, bias_gradients
    _backward(parts, shape.images, shape, layout, scratch, *operands)
    return tap_gradients.sum(0).permute(3, 2, 1, 0), bias_gradients.sum(0)


@helper
def _copy_bands(shape: ConvShape, layout: Layout, image: Floats, strides: Strides, top: int, bands: Floats) -> None:
    """Make the bands for the outputs in the rows `top` and `top + 1`."""
    step = shape.size * shape.channels
    width = min(shape.width, shape.columns + shape.size - shape.padding)
    fill(bands, 2 * layout.band_size, 0.0)
    for band in range(2):
        first_row = top + band - shape.padding
        for row in range(max(0, -first_row), min(shape.size, shape.height - first_row)):
            for channel in range(shape.channels):
                source = image + ((first_row + row) * strides.row + channel * strides.channel)
                target = bands + (band * layout.band_size + shape.padding * step + row * shape.channels + channel)
                for x in range(width):
                    target[x * step] = source[x * strides.column]


@Kernel
def _forward(
    part: int,
    first: int,
    last: int,
    shape: ConvShape,
    layout: Layout,
    all_scratch: Floats,
    images: Floats,
    strides: Strides,
    taps: Floats,
    bias: Floats,
    output: Floats,
    winners: Bytes,
) -> None:
    bands = all_scratch + part * layout.scratch_size
    filters, step = shape.filters, shape.size * shape.channels
    depth = shape.size * step
    for pair in range(first, last):
        image, top = pair // layout.row_pairs, pair % layout.row_pairs * 2
        _copy_bands(shape, layout, images + image * strides.image, strides, top, bands)
        for left in range(0, shape.columns, _BLOCK_WIDTH):
            block = Block(bands + 2 * layout.band_size, image, top, left, 2, _BLOCK_WIDTH)
            count = min(_BLOCK_WIDTH, shape.columns - left)
            for row in range(2):
                patches = Matrix(bands + (row * layout.band_size + left * step), step, 1)
                sums = Matrix(block.data + row * _BLOCK_WIDTH * filters, filters, STRIP)
                multiply(count, depth, filters, patches, Matrix(taps, STRIP, depth * STRIP), sums, pair < 0)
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
    strides: Strides,
    gradient: Floats,
    winners: Bytes,
    tap_gradients: Floats,
    bias_gradients: Floats,
) -> None:
    bands = all_scratch + part * layout.scratch_size
    filters, step = shape.filters, shape.size * shape.channels
    depth = shape.size * step
    for image in range(first, last):
        total = Matrix(tap_gradients + image * depth * filters, filters, STRIP)
        fill(total.data, depth * filters, 0.0)
        for top in range(0, shape.rows, 2):
            _copy_bands(shape, layout, images + image * strides.image, strides, top, bands)
            bias_gradient = bias_gradients + (image * layout.row_pairs + top // 2) * filters
            fill(bias_gradient, filters, 0.0)
            for left in range(0, shape.columns, _BLOCK_WIDTH):
                block = Block(bands + 2 * layout.band_size, image, top, left, 2, _BLOCK_WIDTH)
                spread_gradient(shape, block, gradient, winners, bias_gradient)
                count = min(_BLOCK_WIDTH, shape.columns - left)
                for row in range(min(2, shape.rows - top)):
                    patches = Matrix(bands + (row * layout.band_size + left * step), 1, step)
                    sums = Matrix(block.data + row * _BLOCK_WIDTH * filters, filters, STRIP)
                    multiply(depth, count, filters, patches, sums, total, top >= 0)
