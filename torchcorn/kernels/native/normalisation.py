"""Batch normalisation and ReLU, in two passes over the pixels each way.

With c = x - mean, y = relu(c scale + shift). Let g be dy where y is positive, and zero elsewhere. Then

    dx = g scale + c slope + offset

where `slope` and `offset` come from the sums of g and of g c. Sums are kept for each GROUP of pixels, and the caller
adds them up. `terms` has one row of channels each for the mean, scale, shift, slope and offset.
"""

from typing import NamedTuple

from torchcorn.kernels.native.jit import Kernel, helper
from torchcorn.kernels.native.simd import LANES, Floats, Vector, load, multiply_add, splat, store, where
from torchcorn.kernels.native.spans import fill

GROUP = 128
_MEAN, _SCALE, _SHIFT, _SLOPE, _OFFSET = range(5)


class NormShape(NamedTuple):
    pixels: int
    channels: int  # a multiple of LANES
    relu: bool


@helper
def _term(batch: NormShape, terms: Floats, row: int) -> Vector:
    return load(terms + row * batch.channels)


@helper
def _normalise(batch: NormShape, terms: Floats, value: Vector, passed: Vector) -> tuple[Vector, Vector, Vector]:
    """c and y; and `passed`, with zeros where ReLU cuts."""
    centred = value - _term(batch, terms, _MEAN)
    output = multiply_add(centred, _term(batch, terms, _SCALE), _term(batch, terms, _SHIFT))
    if batch.relu:
        zero = splat(0)
        cut = output <= zero
        return centred, where(cut, zero, output), where(cut, zero, passed)
    return centred, output, passed


@helper
def _add_sums(batch: NormShape, sums: Floats, value: Vector, factor: Vector) -> None:
    store(sums, load(sums) + value)
    store(sums + batch.channels, multiply_add(value, factor, load(sums + batch.channels)))


@Kernel
def sum_moments(part: int, first: int, last: int, batch: NormShape, images: Floats, all_sums: Floats) -> None:
    """Sum d and d d for each group, where d is x less the group's first pixel: a large mean then costs no digits."""
    channels = batch.channels
    for group in range(first, last):
        origin, sums = images + group * GROUP * channels, all_sums + group * 2 * channels
        fill(sums, 2 * channels, 0.0)
        for pixel in range(min(GROUP, batch.pixels - group * GROUP)):
            for lane in range(0, channels, LANES):
                distance = load(origin + (pixel * channels + lane)) - load(origin + lane)
                _add_sums(batch, sums + lane, distance, distance)


@Kernel
def forward(part: int, first: int, last: int, batch: NormShape, terms: Floats, images: Floats, output: Floats) -> None:
    for pixel in range(first, last):
        for lane in range(0, batch.channels, LANES):
            at = pixel * batch.channels + lane
            value = load(images + at)
            store(output + at, _normalise(batch, terms + lane, value, value)[1])


@Kernel
def sum_gradients(
    part: int,
    first: int,
    last: int,
    batch: NormShape,
    terms: Floats,
    images: Floats,
    gradient: Floats,
    all_sums: Floats,
) -> None:
    """Sum g and g c for each group."""
    channels = batch.channels
    for group in range(first, last):
        sums = all_sums + group * 2 * channels
        fill(sums, 2 * channels, 0.0)
        for pixel in range(group * GROUP, min((group + 1) * GROUP, batch.pixels)):
            for lane in range(0, channels, LANES):
                at = pixel * channels + lane
                centred, _, passed = _normalise(batch, terms + lane, load(images + at), load(gradient + at))
                _add_sums(batch, sums + lane, passed, centred)


@Kernel
def backward(
    part: int, first: int, last: int, batch: NormShape, terms: Floats, images: Floats, gradient: Floats, result: Floats
) -> None:
    for pixel in range(first, last):
        for lane in range(0, batch.channels, LANES):
            at, own = pixel * batch.channels + lane, terms + lane
            centred, _, passed = _normalise(batch, own, load(images + at), load(gradient + at))
            correction = multiply_add(centred, _term(batch, own, _SLOPE), _term(batch, own, _OFFSET))
            store(result + at, multiply_add(passed, _term(batch, own, _SCALE), correction))
