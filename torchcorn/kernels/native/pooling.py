"""Max-pooling of any window. As in `epilogue`, one byte names each window's winner, in reading order."""

from typing import NamedTuple

import numpy as np

from torchcorn.kernels.native.jit import Kernel, helper
from torchcorn.kernels.native.simd import (
    LANES,
    Bytes,
    Floats,
    beats,
    load,
    load_bytes,
    splat,
    store,
    store_bytes,
    where,
)
from torchcorn.kernels.native.spans import fill


class PoolShape(NamedTuple):
    height: int
    width: int
    channels: int  # a multiple of LANES
    size: int
    stride: int
    top: int  # padding
    left: int
    out_height: int
    out_width: int


@helper
def _window(shape: PoolShape, index: int, padding: int, length: int) -> tuple[int, int, int]:
    """Along one axis: where a window starts, and the range of its places that lie in the image."""
    start = index * shape.stride - padding
    return start, max(0, -start), min(shape.size, length - start)


@Kernel
def forward(part: int, first: int, last: int, shape: PoolShape, images: Floats, output: Floats, winners: Bytes) -> None:
    channels = shape.channels
    for image in range(first, last):
        for out_row in range(shape.out_height):
            y, first_row, last_row = _window(shape, out_row, shape.top, shape.height)
            for out_column in range(shape.out_width):
                x, first_column, last_column = _window(shape, out_column, shape.left, shape.width)
                corner = images + ((image * shape.height + y) * shape.width + x) * channels
                at = ((image * shape.out_height + out_row) * shape.out_width + out_column) * channels
                for lane in range(0, channels, LANES):
                    best, winner = splat(-np.inf), splat(first_row * shape.size + first_column)
                    for row in range(first_row, last_row):
                        for column in range(first_column, last_column):
                            candidate = load(corner + ((row * shape.width + column) * channels + lane))
                            wins = beats(candidate, best)
                            best = where(wins, candidate, best)
                            winner = where(wins, splat(row * shape.size + column), winner)
                    store(output + (at + lane), best)
                    store_bytes(winners + (at + lane), winner)


@Kernel
def backward(
    part: int, first: int, last: int, shape: PoolShape, gradient: Floats, winners: Bytes, image_gradient: Floats
) -> None:
    channels, zero = shape.channels, splat(0)
    image_size = shape.height * shape.width * channels
    for image in range(first, last):
        fill(image_gradient + image * image_size, image_size, 0.0)
        for out_row in range(shape.out_height):
            y, first_row, last_row = _window(shape, out_row, shape.top, shape.height)
            for out_column in range(shape.out_width):
                x, first_column, last_column = _window(shape, out_column, shape.left, shape.width)
                corner = image_gradient + ((image * shape.height + y) * shape.width + x) * channels
                at = ((image * shape.out_height + out_row) * shape.out_width + out_column) * channels
                for lane in range(0, channels, LANES):
                    value, winner = load(gradient + (at + lane)), load_bytes(winners + (at + lane))
                    for row in range(first_row, last_row):
                        for column in range(first_column, last_column):
                            target = corner + ((row * shape.width + column) * channels + lane)
                            store(target, load(target) + where(winner == splat(row * shape.size + column), value, zero))
