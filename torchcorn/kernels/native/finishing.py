"""What may follow a layer's values while they are in cache: a bias, batch norm, a residual sum and an activation.

y = activation((x + bias - mean) scale + shift + residual)
"""

from typing import NamedTuple

from torchcorn.kernels.activation_kinds import Activation
from torchcorn.kernels.native.base.jit import helper, inlined
from torchcorn.kernels.native.base.simd import (
    LANES,
    Floats,
    Vector,
    at_least,
    at_most,
    exp,
    is_given,
    load_some,
    multiply_add,
    prefetch,
    splat,
    store_some,
    where,
)
from torchcorn.kernels.native.base.spans import RUN, ahead_of

MEAN, SCALE, SHIFT, PRECISION, VARIANCE = range(5)  # rows of `terms`, each as long as a pixel
_RELU, _RELU6 = int(Activation.RELU), int(Activation.RELU6)
_HARDSWISH, _SILU = int(Activation.HARDSWISH), int(Activation.SILU)


class Finish(NamedTuple):
    """Each pointer may be None. The residual has the output's shape."""

    bias: Floats
    terms: Floats
    residual: Floats
    activation: int


@helper
def finish_pixels(
    finish: Finish, source: Floats, target: Floats, channels: int, pixels: tuple[int, int], lanes: tuple[int, int]
) -> None:
    """Both tensors are [pixel][channels], and may be the same. `pixels` and `lanes` are the ranges to do."""
    bias, terms, residual, activation = finish
    ahead = ahead_of(channels)
    for start in range(pixels[0], pixels[1], RUN):
        for lane in range(lanes[0], lanes[1], LANES):
            count, mean, scale, shift = lanes[1] - lane, splat(0), splat(1), splat(0)
            if is_given(terms):
                mean, scale, shift = load_terms(terms, channels, lane, count)
            if is_given(bias):
                mean = mean - load_some(bias + lane, count)
            at = start * channels + lane
            for _ in range(min(RUN, pixels[1] - start)):
                prefetch(source + (at + ahead))
                prefetch(target + (at + ahead))
                value = multiply_add(load_some(source + at, count) - mean, scale, shift)
                if is_given(residual):
                    prefetch(residual + (at + ahead))
                    value = value + load_some(residual + at, count)
                store_some(target + at, _activate(activation, value), count)
                at += channels


@inlined
def has_work(finish: Finish) -> bool:
    return is_given(finish.bias) or is_given(finish.terms) or is_given(finish.residual) or finish.activation != 0


@inlined
def load_terms(terms: Floats, channels: int, lane: int, count: int) -> tuple[Vector, Vector, Vector]:
    """The mean, scale and shift."""
    return (
        load_some(terms + (MEAN * channels + lane), count),
        load_some(terms + (SCALE * channels + lane), count),
        load_some(terms + (SHIFT * channels + lane), count),
    )


@inlined
def _activate(activation: int, value: Vector) -> Vector:
    if activation == _RELU:
        return at_least(value, splat(0))
    if activation == _RELU6:
        return at_most(at_least(value, splat(0)), splat(6))
    if activation == _HARDSWISH:
        return value * at_most(at_least(value + splat(3), splat(0)), splat(6)) * splat(1 / 6)
    return value * _sigmoid(value) if activation == _SILU else value


@inlined
def pass_gradient(activation: int, value: Vector, gradient: Vector) -> Vector:
    """The gradient before an activation, from the one after it and its input."""
    zero = splat(0)
    if activation == _RELU:
        return where(value <= zero, zero, gradient)
    if activation == _RELU6:
        return where(value <= zero, zero, where(splat(6) <= value, zero, gradient))
    if activation == _HARDSWISH:
        sloped = gradient * multiply_add(value, splat(1 / 3), splat(0.5))
        return where(value <= splat(-3), zero, where(splat(3) <= value, gradient, sloped))
    gate = _sigmoid(value)
    return gradient * gate * multiply_add(value, splat(1) - gate, splat(1))


@inlined
def _sigmoid(value: Vector) -> Vector:
    return splat(1) / (splat(1) + exp(at_most(at_least(splat(0) - value, splat(-87)), splat(89))))
