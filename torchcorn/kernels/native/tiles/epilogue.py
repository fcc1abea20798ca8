"""What follows the sums of a Winograd convolution: bias, 2x2 max-pooling and ReLU, on a block that is still in cache.

Only the result is stored, with one byte that names the winner of its window: 0 to 3 in reading order, or NO_WINNER
where ReLU cut it off. Without pooling a window is one pixel. The gradient needs nothing else.
"""

from typing import NamedTuple

import numpy as np

from torchcorn.kernels.native.base.jit import helper
from torchcorn.kernels.native.base.simd import (
    LANES,
    Bytes,
    Floats,
    are_given,
    beats,
    is_given,
    is_zero,
    load,
    load_bytes,
    load_some,
    prefetch,
    splat,
    store,
    store_bytes,
    where,
)
from torchcorn.kernels.native.base.spans import fill
from torchcorn.kernels.native.finishing import Finish, finish_pixels, has_work
from torchcorn.kernels.native.sliding import ConvShape

NO_WINNER = 4


class Epilogue(NamedTuple):
    """`bias` may be None, and so may `winners`, where no gradient will need them."""

    halving: int  # 1 with pooling, and otherwise 0
    relu: bool
    bias: Floats
    winners: Bytes


class Block(NamedTuple):
    """Sums as [height][width][filters], from one pixel of an image and one filter on. The sides and corner are even."""

    data: Floats
    image: int
    top: int
    left: int
    height: int
    width: int
    first_filter: int
    filters: int


@helper
def _clear_blanks(shape: ConvShape, block: Block, images: Floats, rows: int, columns: int) -> None:
    """A window of zeros must sum to exactly zero, or ReLU's gradient would follow the transforms' rounding error."""
    channels = shape.channels
    image = images + block.image * shape.height * shape.width * channels
    for pair_row in range(0, rows, 2):
        for pair_column in range(0, columns, 2):
            # One look at a pixel that all four windows share settles most cases.
            y = min(max(block.top + pair_row - shape.top + 1, 0), shape.height - 1)
            x = min(max(block.left + pair_column - shape.left + 1, 0), shape.width - 1)
            prefetch(image + (y * shape.width + x + block.width) * channels)
            if not is_zero(load_some(image + (y * shape.width + x) * channels, channels)):
                continue
            for row in range(pair_row, min(pair_row + 2, rows)):
                for column in range(pair_column, min(pair_column + 2, columns)):
                    top, left = block.top + row - shape.top, block.left + column - shape.left
                    start, end = max(left, 0) * channels, min(left + shape.size_x, shape.width) * channels
                    y, at, bottom = max(top, 0), start, min(top + shape.size_y, shape.height)
                    while y < bottom and is_zero(load_some(image + (y * shape.width * channels + at), end - at)):
                        y, at = (y, at + LANES) if at + LANES < end else (y + 1, start)
                    if y == bottom:
                        fill(block.data + (row * block.width + column) * block.filters, block.filters, 0.0)


@helper
def finish_block(
    shape: ConvShape, epilogue: Epilogue, finish: Finish, block: Block, images: Floats, output: Floats
) -> None:
    """Write the part of the output that a block covers, then `finish` it. The block may reach past the image."""
    halving, relu, bias, winners = epilogue
    filters, zero = block.filters, splat(0)
    rows, columns = min(block.height, shape.rows - block.top), min(block.width, shape.columns - block.left)
    out_height, out_width = (shape.rows + halving) >> halving, (shape.columns + halving) >> halving
    below, lanes = block.width * filters, (block.first_filter, block.first_filter + filters)
    ahead = (block.height >> halving) * out_width * shape.filters
    _clear_blanks(shape, block, images, rows, columns)
    if halving and rows % 2:
        fill(block.data + rows * below, below, -np.inf)
    if halving and columns % 2:
        for row in range(rows):
            fill(block.data + (row * below + columns * filters), filters, -np.inf)

    columns = (columns + halving) >> halving
    for row in range((rows + halving) >> halving):
        pixel = (block.image * out_height + (block.top >> halving) + row) * out_width + (block.left >> halving)
        for column in range(columns):
            window = block.data + ((row * below + column * filters) << halving)
            at = (pixel + column) * shape.filters + block.first_filter
            for lane in range(0, filters, LANES):
                best, winner = load(window + lane), zero
                if halving:
                    for place in range(1, 4):
                        candidate = load(window + (lane + (place >> 1) * below + (place & 1) * filters))
                        wins = beats(candidate, best)
                        best, winner = where(wins, candidate, best), where(wins, splat(place), winner)
                if is_given(bias):
                    best = best + load(bias + (block.first_filter + lane))
                if relu:
                    cut = best <= zero
                    best, winner = where(cut, zero, best), where(cut, splat(NO_WINNER), winner)
                store(output + (at + lane), best)
                prefetch(output + (at + lane + ahead))
                if is_given(finish.residual):
                    prefetch(finish.residual + (at + lane + ahead))
                if are_given(winners):
                    store_bytes(winners + (at + lane), winner)
        if has_work(finish):
            finish_pixels(finish, output, output, shape.filters, (pixel, pixel + columns), lanes)


@helper
def spread_gradient(shape: ConvShape, epilogue: Epilogue, block: Block, gradient: Floats, bias_sums: Floats) -> None:
    """The reverse, for all filters: fill a block with the gradient of its sums, and add that to `bias_sums`."""
    halving, winners = epilogue.halving, epilogue.winners
    filters, zero = shape.filters, splat(0)
    rows, columns = min(block.height, shape.rows - block.top), min(block.width, shape.columns - block.left)
    out_height, out_width = (shape.rows + halving) >> halving, (shape.columns + halving) >> halving
    below, ahead = block.width * filters, (block.height >> halving) * out_width * filters
    if rows < block.height or columns < block.width:
        fill(block.data, block.height * below, 0.0)

    for row in range((rows + halving) >> halving):
        pixel = (block.image * out_height + (block.top >> halving) + row) * out_width + (block.left >> halving)
        for column in range((columns + halving) >> halving):
            window = block.data + ((row * below + column * filters) << halving)
            at = (pixel + column) * filters
            for lane in range(0, filters, LANES):
                prefetch(gradient + (at + lane + ahead))
                value, winner = load(gradient + (at + lane)), zero
                if are_given(winners):
                    winner = load_bytes(winners + (at + lane))
                    value = where(winner == splat(NO_WINNER), zero, value)
                if is_given(epilogue.bias):
                    store(bias_sums + lane, load(bias_sums + lane) + value)
                if halving:
                    for place in range(4):
                        target = window + (lane + (place >> 1) * below + (place & 1) * filters)
                        store(target, where(winner == splat(place), value, zero))
                else:
                    store(window + lane, value)
