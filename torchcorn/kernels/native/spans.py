"""Runs of floats in memory."""

from torchcorn.kernels.native.jit import helper
from torchcorn.kernels.native.simd import LANES, Floats, splat, store

LINE = 16  # floats in a cache line, and a multiple of LANES


def odd_lines(floats: int) -> int:
    """Round up to an odd number of cache lines. As a stride, that spreads over all of the cache's sets."""
    return (-(-floats // LINE) | 1) * LINE


@helper
def fill(target: Floats, count: int, value: float) -> None:
    """`count` is a multiple of LANES."""
    for index in range(0, count, LANES):
        store(target + index, splat(value))
