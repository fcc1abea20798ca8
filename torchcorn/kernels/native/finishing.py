"""What may follow a layer's values while they are in cache: a bias, batch norm, a residual sum and an activation.

y = activation((x + bias - mean) scale + shift + residual)
"""

from typing import NamedTuple

from torchcorn.kernels.activations import Activation
from torchcorn.kernels.native.jit import helper
from torchcorn.kernels.native.simd import (
    LANES,
    Floats,
    Vector,
    at_least,
    at_most,
    exp,
    is_given,
    load_some,
    multiply_add,
    splat,
    store_some,
    where,
)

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
    for pixel in range(pixels[0], pixels[1]):
        for lane in range(lanes[0], lanes[1], LANES):
            at, count = pixel * channels + lane, lanes[1] - lane
            value = load_some(source + at, count)
            if is_given(bias):
                value = value + load_some(bias + lane, count)
            if is_given(terms):
                centred = value - load_some(terms + (MEAN * channels + lane), count)
                scale = load_some(terms + (SCALE * channels + lane), count)
                value = multiply_add(centred, scale, load_some(terms + (SHIFT * channels + lane), count))
            if is_given(residual):
                value = value + load_some(residual + at, count)
            if activation == _RELU:
                value = at_least(value, splat(0))
            elif activation == _RELU6:
                value = at_most(at_least(value, splat(0)), splat(6))
            elif activation == _HARDSWISH:
                value = value * at_most(at_least(value + splat(3), splat(0)), splat(6)) * splat(1 / 6)
            elif activation == _SILU:
                value = value * _sigmoid(value)
            store_some(target + at, value, count)


@helper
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


@helper
def _sigmoid(value: Vector) -> Vector:
    return splat(1) / (splat(1) + exp(at_most(at_least(splat(0) - value, splat(-87)), splat(89))))
