"""Convolution of each channel with a filter of its own. A vector holds LANES channels of one pixel.

For each pixel, the taps that meet the image are listed once, as pairs of addresses, and all channels then run down the
list. The forward pass goes by output pixels and the backward pass by input pixels, so every result is stored once.
"""

import torch

from torchcorn.kernels import memory
from torchcorn.kernels.native.finishing import Finish, finish_pixels
from torchcorn.kernels.native.jit import Kernel
from torchcorn.kernels.native.simd import (
    LANES,
    Floats,
    is_given,
    load,
    load_some,
    multiply_add,
    new_table,
    splat,
    store,
    store_some,
)
from torchcorn.kernels.native.sliding import ConvShape, window_at
from torchcorn.kernels.native.spans import fill, odd_lines
from torchcorn.kernels.threads import count_parts

_GROUP = 256  # pixels in one running sum, about; a longer one would lose digits


def forward(shape: ConvShape, images: torch.Tensor, weight: torch.Tensor, finish: Finish, output: torch.Tensor) -> None:
    rows, taps = shape.images * shape.rows, _taps(shape, weight)
    _forward(count_parts(rows), rows, shape, images, taps, taps.shape[1], finish, output)


def backward(
    shape: ConvShape,
    images: torch.Tensor,
    weight: torch.Tensor,
    gradient: torch.Tensor,
    for_images: bool,
    for_weight: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    rows, taps = shape.images * shape.height, _taps(shape, weight)
    parts = count_parts(rows)
    image_gradient, sums = memory.empty_images(*images.shape), memory.empty(2, parts, *taps.shape)
    _backward(parts, rows, shape, images, taps, taps.shape[1], gradient, image_gradient, sums[0], sums[1])
    weight_gradient = memory.total(sums[0])[:, : shape.channels].T.reshape(weight.shape) if for_weight else None
    return image_gradient if for_images else None, weight_gradient


def _taps(shape: ConvShape, weight: torch.Tensor) -> torch.Tensor:
    """[tap][channel], padded with zeros."""
    padding = odd_lines(shape.channels) - shape.channels
    return torch.nn.functional.pad(weight.detach().flatten(1).T, (0, padding)).contiguous()


@Kernel
def _forward(
    part: int,
    first: int,
    last: int,
    shape: ConvShape,
    images: Floats,
    taps: Floats,
    tap_stride: int,
    finish: Finish,
    output: Floats,
) -> None:
    channels, pixels, weights = shape.channels, new_table(), new_table()
    for out_row in range(first, last):
        image, y = divmod(out_row, shape.rows)
        y, first_row, last_row = window_at(y, shape.stride_y, shape.top, shape.size_y, shape.height)
        start = out_row * shape.columns
        for out_column in range(shape.columns):
            x, first_column, last_column = window_at(out_column, shape.stride_x, shape.left, shape.size_x, shape.width)
            corner, count = images + ((image * shape.height + y) * shape.width + x) * channels, 0
            for row in range(first_row, last_row):
                for column in range(first_column, last_column):
                    pixels[count] = corner + (row * shape.width + column) * channels
                    weights[count] = taps + (row * shape.size_x + column) * tap_stride
                    count += 1
            target, lane = output + (start + out_column) * channels, 0
            while lane + 2 * LANES <= channels:
                low, high = splat(0), splat(0)
                for tap in range(count):
                    pixel, weight = pixels[tap] + lane, weights[tap] + lane
                    low = multiply_add(load(pixel), load(weight), low)
                    high = multiply_add(load(pixel + LANES), load(weight + LANES), high)
                store(target + lane, low)
                store(target + (lane + LANES), high)
                lane += 2 * LANES
            while lane < channels:
                low = splat(0)
                for tap in range(count):
                    low = multiply_add(load_some(pixels[tap] + lane, channels - lane), load(weights[tap] + lane), low)
                store_some(target + lane, low, channels - lane)
                lane += LANES
        if is_given(finish.bias) or is_given(finish.terms) or is_given(finish.residual) or finish.activation:
            finish_pixels(finish, output, output, channels, (start, start + shape.columns), (0, channels))


@Kernel
def _backward(
    part: int,
    first: int,
    last: int,
    shape: ConvShape,
    images: Floats,
    taps: Floats,
    tap_stride: int,
    gradient: Floats,
    image_gradient: Floats,
    all_totals: Floats,
    all_sums: Floats,
) -> None:
    channels, size = shape.channels, shape.size_y * shape.size_x * tap_stride
    totals, sums, summed = all_totals + part * size, all_sums + part * size, 0
    outputs, weights, tap_sums = new_table(), new_table(), new_table()
    fill(totals, size, 0.0)
    fill(sums, size, 0.0)
    for in_row in range(first, last):
        image, y = divmod(in_row, shape.height)
        # The last window that holds a pixel, and the pixel's place in it.
        last_row, first_y = divmod(y + shape.top, shape.stride_y)
        last_column, first_x = divmod(shape.left, shape.stride_x)
        for x in range(shape.width):
            count, out_row, row = 0, last_row, first_y
            while row < shape.size_y and out_row >= 0:
                out_column, column = last_column, first_x
                while column < shape.size_x and out_column >= 0:
                    if out_row < shape.rows and out_column < shape.columns:
                        offset = (row * shape.size_x + column) * tap_stride
                        out_pixel = (image * shape.rows + out_row) * shape.columns + out_column
                        outputs[count] = gradient + out_pixel * channels
                        weights[count], tap_sums[count] = taps + offset, sums + offset
                        count += 1
                    out_column, column = out_column - 1, column + shape.stride_x
                out_row, row = out_row - 1, row + shape.stride_y
            last_column, first_x = (last_column, first_x + 1) if first_x + 1 < shape.stride_x else (last_column + 1, 0)

            at = (in_row * shape.width + x) * channels
            for lane in range(0, channels, LANES):
                value, result = load_some(images + (at + lane), channels - lane), splat(0)
                for tap in range(count):
                    passed, place = load_some(outputs[tap] + lane, channels - lane), tap_sums[tap] + lane
                    result = multiply_add(passed, load(weights[tap] + lane), result)
                    store(place, multiply_add(passed, value, load(place)))
                store_some(image_gradient + (at + lane), result, channels - lane)
        summed += shape.width
        if summed >= _GROUP or in_row == last - 1:
            summed = 0
            for at in range(0, size, LANES):
                store(totals + at, load(totals + at) + load(sums + at))
                store(sums + at, splat(0))
