"""Batch normalisation with the rest of a `Finish`, in two passes over the pixels each way.

Let c = x - mean, and let g be the gradient before the activation. Then

    dx = g scale + c slope + offset

where `slope` and `offset` come from the sums of g and of g c, and are zero unless the statistics are the batch's own.
Sums are kept for each GROUP of pixels and added up afterwards, so the number of threads does not change them.
"""

from typing import NamedTuple

from torchcorn.kernels.native.base.jit import Kernel, inlined
from torchcorn.kernels.native.base.simd import (
    LANES,
    Floats,
    Vector,
    at_least,
    is_given,
    load,
    load_some,
    multiply_add,
    prefetch,
    splat,
    sqrt,
    store,
    store_some,
)
from torchcorn.kernels.native.base.spans import RUN, ahead_of, fill
from torchcorn.kernels.native.finishing import (
    MEAN,
    PRECISION,
    SCALE,
    SHIFT,
    VARIANCE,
    Finish,
    finish_pixels,
    load_terms,
    pass_gradient,
)

GROUP = 128


class NormShape(NamedTuple):
    pixels: int
    channels: int
    groups: int
    padded: int  # the channels in whole vectors; the sums are [group][2][padded]


def norm_shape(pixels: int, channels: int) -> NormShape:
    return NormShape(pixels, channels, -(-pixels // GROUP), -(-channels // LANES) * LANES)


@Kernel
def sum_moments(part: int, first: int, last: int, batch: NormShape, images: Floats, all_sums: Floats) -> None:
    """Sum d and d d for each group, where d is x less the group's first pixel: a large mean then costs no digits."""
    pixels, channels, _, padded = batch
    ahead = ahead_of(channels)
    for group in range(first, last):
        origin, sums = images + group * GROUP * channels, all_sums + group * 2 * padded
        fill(sums, 2 * padded, 0.0)
        length = min(GROUP, pixels - group * GROUP)
        for start in range(0, length, RUN):
            for lane in range(0, channels, LANES):
                count, pixel = channels - lane, origin + (start * channels + lane)
                centre, total, squares = load_some(origin + lane, count), splat(0), splat(0)
                for _ in range(min(RUN, length - start)):
                    prefetch(pixel + ahead)
                    distance = load_some(pixel, count) - centre
                    total, squares = total + distance, multiply_add(distance, distance, squares)
                    pixel = pixel + channels
                _add_sums(sums + lane, padded, total, squares)


@inlined
def _add_sums(sums: Floats, padded: int, first: Vector, second: Vector) -> None:
    store(sums, load(sums) + first)
    store(sums + padded, load(sums + padded) + second)


@Kernel
def make_terms(
    part: int,
    first: int,
    last: int,
    batch: NormShape,
    images: Floats,
    sums: Floats,
    running_mean: Floats,
    running_variance: Floats,
    momentum: float,
    epsilon: float,
    weight: Floats,
    bias: Floats,
    terms: Floats,
) -> None:
    """From the sums if they are given, and then the running statistics move; otherwise from the running statistics."""
    pixels, channels, groups, padded = batch
    for lane in range(first * LANES, last * LANES, LANES):
        count, mean, variance = channels - lane, splat(0), splat(0)
        if is_given(running_mean):
            mean, variance = load_some(running_mean + lane, count), load_some(running_variance + lane, count)
        if is_given(sums):
            earlier_mean, earlier_variance = mean, variance
            # Sums are moved from each group's origin to a centre: first the batch's first pixel, then the mean.
            mean = load_some(images + lane, count)
            for _ in range(2):
                total, squares = splat(0), splat(0)
                for group in range(groups):
                    shift = load_some(images + (group * GROUP * channels + lane), count) - mean
                    own = load(sums + (group * 2 * padded + lane))
                    moved = multiply_add(splat(min(GROUP, pixels - group * GROUP)), shift, own)
                    total = total + moved
                    squares = squares + multiply_add(shift, own + moved, load(sums + ((group * 2 + 1) * padded + lane)))
                mean, variance = mean + total / splat(pixels), at_least(squares / splat(pixels), splat(0))
            if is_given(running_mean):
                keep, unbiased = splat(1 - momentum), variance * splat(pixels / (pixels - 1))
                store_some(running_mean + lane, earlier_mean * keep + mean * splat(momentum), count)
                store_some(running_variance + lane, earlier_variance * keep + unbiased * splat(momentum), count)
        precision = splat(1) / sqrt(variance + splat(epsilon))
        scale = precision * load_some(weight + lane, count) if is_given(weight) else precision
        shift = load_some(bias + lane, count) if is_given(bias) else splat(0)
        store_some(terms + (MEAN * channels + lane), mean, count)
        store_some(terms + (SCALE * channels + lane), scale, count)
        store_some(terms + (SHIFT * channels + lane), shift, count)
        store_some(terms + (PRECISION * channels + lane), precision, count)
        store_some(terms + (VARIANCE * channels + lane), variance, count)


@Kernel
def forward(part: int, first: int, last: int, channels: int, finish: Finish, images: Floats, output: Floats) -> None:
    finish_pixels(finish, images, output, channels, (first, last), (0, channels))


@Kernel
def sum_gradients(
    part: int,
    first: int,
    last: int,
    batch: NormShape,
    activation: int,
    terms: Floats,
    images: Floats,
    output: Floats,
    gradient: Floats,
    passed: Floats,
    all_sums: Floats,
) -> None:
    """Sum g and g c for each group. After a residual sum, ReLU is told by its `output`, and g is kept in `passed`."""
    pixels, channels, _, padded = batch
    ahead = ahead_of(channels)
    for group in range(first, last):
        sums = all_sums + group * 2 * padded
        fill(sums, 2 * padded, 0.0)
        end = min((group + 1) * GROUP, pixels)
        for start in range(group * GROUP, end, RUN):
            for lane in range(0, channels, LANES):
                count, at, total, moment = channels - lane, start * channels + lane, splat(0), splat(0)
                mean, scale, shift = load_terms(terms, channels, lane, count)
                for _ in range(min(RUN, end - start)):
                    prefetch(images + (at + ahead))
                    prefetch(gradient + (at + ahead))
                    centred, value = load_some(images + at, count) - mean, load_some(gradient + at, count)
                    if activation:
                        before = multiply_add(centred, scale, shift)
                        if is_given(output):
                            prefetch(output + (at + ahead))
                            before = load_some(output + at, count)
                        value = pass_gradient(activation, before, value)
                    if is_given(passed):
                        prefetch(passed + (at + ahead))
                        store_some(passed + at, value, count)
                    total, moment = total + value, multiply_add(value, centred, moment)
                    at += channels
                _add_sums(sums + lane, padded, total, moment)


@Kernel
def backward(
    part: int,
    first: int,
    last: int,
    batch: NormShape,
    of_batch: bool,
    activation: int,
    terms: Floats,
    sums: Floats,
    images: Floats,
    gradient: Floats,
    scratch: Floats,
    image_gradient: Floats,
    weight_gradient: Floats,
    bias_gradient: Floats,
) -> None:
    """Each thread adds up the sums for itself, in `scratch`: [part][2][padded]."""
    pixels, channels, groups, padded = batch
    offsets = scratch + part * 2 * padded
    slopes = offsets + padded
    fill(offsets, 2 * padded, 0.0)
    for group in range(groups):
        for at in range(0, 2 * padded, LANES):
            store(offsets + at, load(offsets + at) + load(sums + (group * 2 * padded + at)))
    for lane in range(0, channels, LANES):
        count = channels - lane
        precision = load_some(terms + (PRECISION * channels + lane), count)
        total, moment = load(offsets + lane), load(slopes + lane) * precision
        if part == 0:
            store_some(bias_gradient + lane, total, count)
            store_some(weight_gradient + lane, moment, count)
        factor = load_some(terms + (SCALE * channels + lane), count) / splat(-pixels)
        store(offsets + lane, total * factor)
        store(slopes + lane, moment * precision * factor)

    behind = -ahead_of(channels)
    for end in range(last, first, -RUN):  # The last pixels are still in cache.
        for lane in range(0, channels, LANES):
            count, at = channels - lane, (end - 1) * channels + lane
            mean, scale, shift = load_terms(terms, channels, lane, count)
            slope, offset = load(slopes + lane), load(offsets + lane)
            for _ in range(min(RUN, end - first)):
                prefetch(images + (at + behind))
                prefetch(gradient + (at + behind))
                prefetch(image_gradient + (at + behind))
                centred, value = load_some(images + at, count) - mean, load_some(gradient + at, count)
                if activation:
                    value = pass_gradient(activation, multiply_add(centred, scale, shift), value)
                correction = multiply_add(centred, slope, offset) if of_batch else splat(0)
                store_some(image_gradient + at, multiply_add(value, scale, correction), count)
                at -= channels
