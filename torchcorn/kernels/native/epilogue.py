"""What follows the sums of a convolution: bias, 2x2 max-pooling and ReLU, on a small block that is still in cache.

Only the result is stored, with one byte that names the winner of its window: 0 to 3 in reading order, or NO_WINNER
where ReLU cut it off. Without pooling a window is one pixel. The gradient needs nothing else.
"""

from typing import NamedTuple

import numpy as np

from torchcorn.kernels.native.jit import helper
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

NO_WINNER = 4


class ConvShape(NamedTuple):
    images: int
    height: int
    width: int
    channels: int
    filters: int
    size: int  # of a filter
    padding: int
    rows: int  # of the convolution, less a last one that pooling drops
    columns: int
    pool: int  # the side of a window: 1 or 2
    out_height: int
    out_width: int
    relu: int

    @property
    def has_winners(self) -> bool:
        return self.pool == 2 or bool(self.relu)


class Block(NamedTuple):
    """Sums as [height][width][filters], for the pixels from (top, left) of one image. All four numbers are even."""

    data: Floats
    image: int
    top: int
    left: int
    height: int
    width: int


@helper
def finish_block(shape: ConvShape, block: Block, bias: Floats, output: Floats, winners: Bytes) -> None:
    """Write the part of the output that a block covers. The block may reach past the image."""
    filters, halving, zero = shape.filters, shape.pool - 1, splat(0)
    rows, columns = min(block.height, shape.rows - block.top), min(block.width, shape.columns - block.left)
    below = block.width * filters
    if halving and rows % 2:
        fill(block.data + rows * below, below, -np.inf)
    if halving and columns % 2:
        for row in range(rows):
            fill(block.data + (row * below + columns * filters), filters, -np.inf)

    for row in range((rows + halving) >> halving):
        out_row = block.image * shape.out_height + (block.top >> halving) + row
        for column in range((columns + halving) >> halving):
            window = block.data + ((row * below + column * filters) << halving)
            at = (out_row * shape.out_width + (block.left >> halving) + column) * filters
            for lane in range(0, filters, LANES):
                best, winner = load(window + lane), zero
                if halving:
                    for place in range(1, 4):
                        candidate = load(window + (lane + (place >> 1) * below + (place & 1) * filters))
                        wins = beats(candidate, best)
                        best, winner = where(wins, candidate, best), where(wins, splat(place), winner)
                best = best + load(bias + lane)
                if shape.relu:
                    cut = best <= zero
                    best, winner = where(cut, zero, best), where(cut, splat(NO_WINNER), winner)
                store(output + (at + lane), best)
                if halving or shape.relu:
                    store_bytes(winners + (at + lane), winner)


@helper
def spread_gradient(shape: ConvShape, block: Block, gradient: Floats, winners: Bytes, bias_gradient: Floats) -> None:
    """The reverse: fill a block with the gradient of its sums, zero past the image, and add it to the bias's."""
    filters, halving, zero = shape.filters, shape.pool - 1, splat(0)
    rows, columns = min(block.height, shape.rows - block.top), min(block.width, shape.columns - block.left)
    below = block.width * filters
    if rows < block.height or columns < block.width:
        fill(block.data, block.height * below, 0.0)

    for row in range((rows + halving) >> halving):
        out_row = block.image * shape.out_height + (block.top >> halving) + row
        for column in range((columns + halving) >> halving):
            window = block.data + ((row * below + column * filters) << halving)
            at = (out_row * shape.out_width + (block.left >> halving) + column) * filters
            for lane in range(0, filters, LANES):
                value, winner = load(gradient + (at + lane)), zero
                if halving or shape.relu:
                    winner = load_bytes(winners + (at + lane))
                    value = where(winner == splat(NO_WINNER), zero, value)
                store(bias_gradient + lane, load(bias_gradient + lane) + value)
                if halving:
                    for place in range(4):
                        target = window + (lane + (place >> 1) * below + (place & 1) * filters)
                        store(target, where(winner == splat(place), value, zero))
                else:
                    store(window + lane, value)
