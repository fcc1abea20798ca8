"""Max-pooling of any window. As in `epilogue`, one byte names each window's winner, in reading order.

Channels are a multiple of LANES.
"""

import numpy as np

from torchcorn.kernels.native.base.jit import Kernel
from torchcorn.kernels.native.base.simd import (
    LANES,
    Bytes,
    Floats,
    are_given,
    beats,
    load,
    load_bytes,
    prefetch,
    splat,
    store,
    store_bytes,
    where,
)
from torchcorn.kernels.native.base.spans import AHEAD, fill
from torchcorn.kernels.native.sliding import ConvShape, window_at


@Kernel
def forward(part: int, first: int, last: int, shape: ConvShape, images: Floats, output: Floats, winners: Bytes) -> None:
    """By rows of the output. `winners` may be None."""
    channels, size = shape.channels, shape.size_x
    ahead = max(AHEAD, shape.stride_y * shape.width * channels)
    for out_row in range(first, last):
        image, y = divmod(out_row, shape.rows)
        y, first_row, last_row = window_at(y, shape.stride_y, shape.top, shape.size_y, shape.height)
        for out_column in range(shape.columns):
            x, first_column, last_column = window_at(out_column, shape.stride_x, shape.left, size, shape.width)
            corner = images + ((image * shape.height + y) * shape.width + x) * channels
            at = (out_row * shape.columns + out_column) * channels
            for lane in range(0, channels, LANES):
                best, winner = splat(-np.inf), splat(first_row * size + first_column)
                for row in range(first_row, last_row):
                    place = splat(row * size + first_column)
                    for column in range(first_column, last_column):
                        pixel = corner + ((row * shape.width + column) * channels + lane)
                        prefetch(pixel + ahead)
                        candidate = load(pixel)
                        wins = beats(candidate, best)
                        best, winner, place = where(wins, candidate, best), where(wins, place, winner), place + splat(1)
                store(output + (at + lane), best)
                if are_given(winners):
                    store_bytes(winners + (at + lane), winner)


@Kernel
def backward(
    part: int, first: int, last: int, shape: ConvShape, gradient: Floats, winners: Bytes, image_gradient: Floats
) -> None:
    """By images."""
    channels, size, zero = shape.channels, shape.size_x, splat(0)
    image_size = shape.height * shape.width * channels
    for image in range(first, last):
        fill(image_gradient + image * image_size, image_size, 0.0)
        for out_row in range(shape.rows):
            y, first_row, last_row = window_at(out_row, shape.stride_y, shape.top, shape.size_y, shape.height)
            for out_column in range(shape.columns):
                x, first_column, last_column = window_at(out_column, shape.stride_x, shape.left, size, shape.width)
                corner = image_gradient + ((image * shape.height + y) * shape.width + x) * channels
                at = ((image * shape.rows + out_row) * shape.columns + out_column) * channels
                for lane in range(0, channels, LANES):
                    prefetch(gradient + (at + lane + AHEAD))
                    value, winner = load(gradient + (at + lane)), load_bytes(winners + (at + lane))
                    for row in range(first_row, last_row):
                        place = splat(row * size + first_column)
                        for column in range(first_column, last_column):
                            target = corner + ((row * shape.width + column) * channels + lane)
                            store(target, load(target) + where(winner == place, value, zero))
                            place = place + splat(1)
