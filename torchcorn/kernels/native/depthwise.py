"""Convolution of each channel with a filter of its own. A vector holds LANES channels of one pixel.

The rows that a window covers are copied into a ring with zeros around them, so no tap needs a check, and four pixels
share each load of a weight. The backward pass goes by the input's pixels. Its ring holds the output's gradient, spread
out with zeros as far as the stride says, and each value read from it serves both gradients.
"""

from typing import NamedTuple

import torch

from torchcorn.kernels import memory
from torchcorn.kernels.native.base.jit import Kernel, helper, inlined
from torchcorn.kernels.native.base.simd import (
    LANES,
    Floats,
    Vector,
    load,
    load_some,
    multiply_add,
    prefetch,
    splat,
    store,
    store_some,
)
from torchcorn.kernels.native.base.spans import ahead_of, copy, fill, odd_lines, transpose
from torchcorn.kernels.native.finishing import Finish, finish_pixels, has_work
from torchcorn.kernels.native.sliding import ConvShape, window_at
from torchcorn.kernels.threads import count_parts

_GROUP = 512  # pixels in one running sum, about; a longer one would lose digits
_Four = tuple[Vector, Vector, Vector, Vector]


class RingLayout(NamedTuple):
    """One thread's scratch space: the ring, then the weight, its gradient and a running sum, each by taps."""

    pixel_stride: int
    row_stride: int
    taps_at: int
    taps_size: int
    scratch_size: int


def _plan(shape: ConvShape) -> RingLayout:
    pixel_stride = odd_lines(shape.channels)
    row_stride = (shape.width + 2 * shape.size_x + 3 * shape.stride_x | 1) * pixel_stride
    taps_at, taps_size = shape.size_y * row_stride, shape.size_y * shape.size_x * pixel_stride
    return RingLayout(pixel_stride, row_stride, taps_at, taps_size, taps_at + 3 * taps_size)


def forward(shape: ConvShape, images: torch.Tensor, weight: torch.Tensor, finish: Finish, output: torch.Tensor) -> None:
    layout, rows = _plan(shape), shape.images * shape.rows
    parts = count_parts(rows)
    _forward(
        parts,
        rows,
        shape,
        layout,
        memory.empty(parts, layout.scratch_size),
        images,
        weight.contiguous(),
        finish,
        output,
    )


def backward(
    shape: ConvShape,
    images: torch.Tensor,
    weight: torch.Tensor,
    gradient: torch.Tensor,
    for_images: bool,
    for_weight: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    layout, rows = _plan(shape), shape.images * shape.height
    parts = count_parts(rows)
    image_gradient, sums = memory.empty_images(*images.shape), memory.empty(parts, *weight.shape)
    operands = memory.empty(parts, layout.scratch_size), images, weight.contiguous(), gradient, image_gradient, sums
    _backward(parts, rows, shape, layout, *operands)
    return image_gradient if for_images else None, memory.total(sums) if for_weight else None


@helper
def _start(shape: ConvShape, layout: RingLayout, scratch: Floats, weight: Floats) -> None:
    count = shape.size_y * shape.size_x
    fill(scratch, layout.scratch_size, 0.0)
    transpose(shape.channels, count, weight, count, scratch + layout.taps_at, layout.pixel_stride)


@helper
def _copy_row(source: Floats, pixels: int, channels: int, target: Floats, step: int) -> None:
    for pixel in range(pixels):
        copy(source + pixel * channels, target + pixel * step, channels)


@inlined
def _load_four(pixel: Floats, step: int) -> _Four:
    return load(pixel), load(pixel + step), load(pixel + 2 * step), load(pixel + 3 * step)


@inlined
def _add_products(values: _Four, factor: Vector, sums: _Four) -> _Four:
    return (
        multiply_add(values[0], factor, sums[0]),
        multiply_add(values[1], factor, sums[1]),
        multiply_add(values[2], factor, sums[2]),
        multiply_add(values[3], factor, sums[3]),
    )


@inlined
def _dot(left: _Four, right: _Four) -> Vector:
    total = multiply_add(left[1], right[1], left[0] * right[0])
    return multiply_add(left[3], right[3], multiply_add(left[2], right[2], total))


@inlined
def _offsets(remaining: int, channels: int) -> tuple[int, int, int, int]:
    """Of four pixels in a row. Those beyond its end fall on its last one."""
    return 0, min(1, remaining - 1) * channels, min(2, remaining - 1) * channels, min(3, remaining - 1) * channels


@inlined
def _store_four(values: _Four, target: Floats, offsets: tuple[int, int, int, int], count: int, ahead: int) -> None:
    prefetch(target + ahead)
    prefetch(target + (offsets[1] + ahead))
    prefetch(target + (offsets[2] + ahead))
    prefetch(target + (offsets[3] + ahead))
    store_some(target + offsets[3], values[3], count)
    store_some(target + offsets[2], values[2], count)
    store_some(target + offsets[1], values[1], count)
    store_some(target, values[0], count)  # The real pixels come last.


@Kernel
def _forward(
    part: int,
    first: int,
    last: int,
    shape: ConvShape,
    layout: RingLayout,
    all_scratch: Floats,
    images: Floats,
    weight: Floats,
    finish: Finish,
    output: Floats,
) -> None:
    ring, channels, pixel_stride = all_scratch + part * layout.scratch_size, shape.channels, layout.pixel_stride
    taps, step, ahead, zero, copied = (
        ring + layout.taps_at,
        shape.stride_x * pixel_stride,
        ahead_of(channels),
        splat(0),
        0,
    )
    _start(shape, layout, ring, weight)
    for out_row in range(first, last):
        image, y = divmod(out_row, shape.rows)
        y, first_row, last_row = window_at(y, shape.stride_y, shape.top, shape.size_y, shape.height)
        y += image * shape.height
        for row in range(max(copied, y + first_row), y + last_row):
            slot = ring + (row % shape.size_y * layout.row_stride + shape.left * pixel_stride)
            _copy_row(images + row * shape.width * channels, shape.width, channels, slot, pixel_stride)
        copied, first_slot, start = y + last_row, (y + first_row) % shape.size_y, out_row * shape.columns

        for x in range(0, shape.columns, 4):
            offsets = _offsets(shape.columns - x, channels)
            for lane in range(0, channels, LANES):
                sums, slot = (zero, zero, zero, zero), first_slot
                tap = taps + (first_row * shape.size_x * pixel_stride + lane)
                for _ in range(first_row, last_row):
                    pixel = ring + (slot * layout.row_stride + x * step + lane)
                    for _ in range(shape.size_x):
                        sums = _add_products(_load_four(pixel, step), load(tap), sums)
                        pixel, tap = pixel + pixel_stride, tap + pixel_stride
                    slot = slot + 1 if slot + 1 < shape.size_y else 0
                _store_four(sums, output + ((start + x) * channels + lane), offsets, channels - lane, ahead)
        if has_work(finish):
            finish_pixels(finish, output, output, channels, (start, start + shape.columns), (0, channels))


@inlined
def _load_inputs(pixel: Floats, remaining: int, channels: int, count: int, ahead: int) -> _Four:
    """Zeros beyond the row's end."""
    for index in range(4):
        prefetch(pixel + (index * channels + ahead))
    return (
        load_some(pixel, count),
        load_some(pixel + channels, count) if remaining > 1 else splat(0),
        load_some(pixel + 2 * channels, count) if remaining > 2 else splat(0),
        load_some(pixel + 3 * channels, count) if remaining > 3 else splat(0),
    )


@Kernel
def _backward(
    part: int,
    first: int,
    last: int,
    shape: ConvShape,
    layout: RingLayout,
    all_scratch: Floats,
    images: Floats,
    weight: Floats,
    gradient: Floats,
    image_gradient: Floats,
    weight_sums: Floats,
) -> None:
    ring, channels, pixel_stride = all_scratch + part * layout.scratch_size, shape.channels, layout.pixel_stride
    taps, size, ahead, zero = ring + layout.taps_at, layout.taps_size, ahead_of(channels), splat(0)
    totals, running, copied, summed = taps + size, taps + 2 * size, 0, 0
    _start(shape, layout, ring, weight)
    for in_row in range(first, last):
        image, y = divmod(in_row, shape.height)
        # The rows of the output whose windows hold this row.
        y += shape.top
        top, bottom = max(0, (y - shape.size_y) // shape.stride_y + 1), min(shape.rows, y // shape.stride_y + 1)
        first_row, last_row = image * shape.rows + top, image * shape.rows + bottom
        for row in range(max(copied, first_row), last_row):
            slot = ring + (row % shape.size_y * layout.row_stride + (shape.size_x - 1) * pixel_stride)
            source = gradient + row * shape.columns * channels
            _copy_row(source, shape.columns, channels, slot, shape.stride_x * pixel_stride)
        copied, first_slot = last_row, first_row % shape.size_y

        for x in range(0, shape.width, 4):
            offsets = _offsets(shape.width - x, channels)
            for lane in range(0, channels, LANES):
                at, sums, slot = (in_row * shape.width + x) * channels + lane, (zero, zero, zero, zero), first_slot
                inputs = _load_inputs(images + at, shape.width - x, channels, channels - lane, ahead)
                for row in range(top, bottom):
                    pixel = ring + (
                        slot * layout.row_stride + (x + shape.left + shape.size_x - 1) * pixel_stride + lane
                    )
                    tap = (y - row * shape.stride_y) * shape.size_x * pixel_stride + lane
                    for _ in range(shape.size_x):
                        passed = _load_four(pixel, pixel_stride)
                        sums = _add_products(passed, load(taps + tap), sums)
                        store(running + tap, load(running + tap) + _dot(passed, inputs))
                        pixel, tap = pixel + -pixel_stride, tap + pixel_stride
                    slot = slot + 1 if slot + 1 < shape.size_y else 0
                _store_four(sums, image_gradient + at, offsets, channels - lane, ahead)

        summed += shape.width
        if summed >= _GROUP or in_row == last - 1:
            summed = 0
            for at in range(0, size, LANES):
                store(totals + at, load(totals + at) + load(running + at))
                store(running + at, zero)
    count = shape.size_y * shape.size_x
    transpose(count, channels, totals, pixel_stride, weight_sums + part * channels * count, count)
