"""Passes over [pixel][channel] that do little but move memory: gates, sums, concatenation and changes of layout."""

from torchcorn.kernels.native.base.jit import Kernel
from torchcorn.kernels.native.base.simd import (
    LANES,
    Floats,
    Integers,
    Table,
    is_given,
    load_some,
    prefetch,
    splat,
    store_some,
)
from torchcorn.kernels.native.base.spans import AHEAD, RUN, ahead_of, fill, transpose


@Kernel
def gate_and_sum(
    part: int,
    first: int,
    last: int,
    pixels: int,
    channels: int,
    images: Floats,
    gates: Floats,
    output: Floats,
    factors: Floats,
    sums: Floats,
) -> None:
    """By images: `output = images * gates`, and `sums` adds up `images * factors`. Any but `images` may be None."""
    ahead = ahead_of(channels)
    for image in range(first, last):
        if is_given(sums):
            fill(sums + image * channels, channels, 0.0)
        for start in range(0, pixels, RUN):
            for lane in range(0, channels, LANES):
                count, own, at = channels - lane, image * channels + lane, (image * pixels + start) * channels + lane
                gate, total = load_some(gates + own, count) if is_given(gates) else splat(0), splat(0)
                for _ in range(min(RUN, pixels - start)):
                    prefetch(images + (at + ahead))
                    value = load_some(images + at, count)
                    if is_given(gates):
                        prefetch(output + (at + ahead))
                        store_some(output + at, value * gate, count)
                    if is_given(factors):
                        prefetch(factors + (at + ahead))
                        value = value * load_some(factors + at, count)
                    total, at = total + value, at + channels
                if is_given(sums):
                    store_some(sums + own, load_some(sums + own, count) + total, count)


@Kernel
def move_pieces(
    part: int,
    first: int,
    last: int,
    count: int,
    pieces: Table,
    widths: Integers,
    whole: Floats,
    channels: int,
    joins: bool,
) -> None:
    """By pixels: copy the pieces side by side into the whole, or back."""
    for start in range(first, last, RUN):
        offset = 0
        for index in range(count):
            piece, width = pieces[index], widths[index]
            for lane in range(0, width, LANES):
                own, shared = piece + (start * width + lane), whole + (start * channels + offset + lane)
                for _ in range(min(RUN, last - start)):
                    prefetch(own + max(AHEAD // count, 2 * RUN * width))
                    prefetch(shared + max(AHEAD, RUN * channels))
                    source, target = (own, shared) if joins else (shared, own)
                    store_some(target, load_some(source, width - lane), width - lane)
                    own, shared = own + width, shared + channels
            offset += width


@Kernel
def transpose_each(part: int, first: int, last: int, rows: int, columns: int, source: Floats, target: Floats) -> None:
    """By matrices, which is between NCHW and NHWC by images."""
    for start in range(first * rows * columns, last * rows * columns, rows * columns):
        transpose(rows, columns, source + start, columns, target + start, rows)
