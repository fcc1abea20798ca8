"""Local response normalisation with the exponent 3/4, which takes two square roots and no power function.

With W the sum over a window of neighbouring channels, and s = bias + alpha W(x x):

    y = x s^(-3/4)        dx = dy s^(-3/4) - 3/2 alpha x W(dy y / s)

The terms of W are laid out a group of pixels at a time, with `radius` zeros around each pixel's channels.
"""

from typing import NamedTuple

from torchcorn.kernels.native.base.jit import Kernel, helper
from torchcorn.kernels.native.base.simd import LANES, Floats, Vector, load, splat, sqrt, store
from torchcorn.kernels.native.base.spans import fill, odd_lines

_GROUP = 8  # pixels; reading a window straight after writing it would stall on the stores


class Response(NamedTuple):
    channels: int  # a multiple of LANES
    radius: int
    bias: float
    alpha: float


def scratch_size(response: Response) -> int:
    """Floats for one thread: the terms of both window sums."""
    return 2 * odd_lines(_GROUP * (response.channels + 2 * response.radius))


@helper
def _term_at(response: Response, pixel: int, lane: int) -> int:
    return pixel * (response.channels + 2 * response.radius) + response.radius + lane


@helper
def _window_sum(response: Response, term: Floats) -> Vector:
    total = load(term)
    for distance in range(1, response.radius + 1):
        total = total + (load(term + -distance) + load(term + distance))
    return total


@helper
def _square(response: Response, pixels: Floats, count: int, squares: Floats) -> None:
    for pixel in range(count):
        for lane in range(0, response.channels, LANES):
            value = load(pixels + (pixel * response.channels + lane))
            store(squares + _term_at(response, pixel, lane), value * value)


@helper
def _scale(response: Response, square: Floats) -> tuple[Vector, Vector]:
    """s, and s to the power 3/4."""
    scale = splat(response.bias) + splat(response.alpha) * _window_sum(response, square)
    root = sqrt(scale)
    return scale, root * sqrt(root)


@Kernel
def forward(
    part: int, first: int, last: int, response: Response, scratch: Floats, size: int, pixels: Floats, output: Floats
) -> None:
    channels, squares = response.channels, scratch + part * size
    fill(squares, size, 0.0)
    for start in range(first, last, _GROUP):
        count = min(_GROUP, last - start)
        _square(response, pixels + start * channels, count, squares)
        for pixel in range(count):
            for lane in range(0, channels, LANES):
                at = (start + pixel) * channels + lane
                _, divisor = _scale(response, squares + _term_at(response, pixel, lane))
                store(output + at, load(pixels + at) / divisor)


@Kernel
def backward(
    part: int,
    first: int,
    last: int,
    response: Response,
    scratch: Floats,
    size: int,
    pixels: Floats,
    gradient: Floats,
    result: Floats,
) -> None:
    channels, squares = response.channels, scratch + part * size
    shares = squares + size // 2
    fill(squares, size, 0.0)
    for start in range(first, last, _GROUP):
        count = min(_GROUP, last - start)
        _square(response, pixels + start * channels, count, squares)
        for pixel in range(count):
            for lane in range(0, channels, LANES):
                at, term = (start + pixel) * channels + lane, _term_at(response, pixel, lane)
                scale, divisor = _scale(response, squares + term)
                direct = load(gradient + at) / divisor
                store(result + at, direct)
                store(shares + term, direct * load(pixels + at) / scale)
        for pixel in range(count):
            for lane in range(0, channels, LANES):
                at = (start + pixel) * channels + lane
                window = _window_sum(response, shares + _term_at(response, pixel, lane))
                store(result + at, load(result + at) - splat(1.5 * response.alpha) * load(pixels + at) * window)
