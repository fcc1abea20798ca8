"""Run a list of operations on as few kernels as cover it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from torchcorn.kernels.activation_kinds import Activation
from torchcorn.kernels.batch_norm import normalise
from torchcorn.kernels.conv import NO_TAIL, Tail, convolve, convolve_tiles
from torchcorn.kernels.dispatch import Padding, channels_last, kernels_apply, needs_gradients
from torchcorn.kernels.live.operations import (
    Activate,
    AddImages,
    Convolve,
    Deferrable,
    Normalise,
    PadImages,
    TakeMaxima,
)
from torchcorn.kernels.pool import window_maxima

Operations = Sequence[Deferrable]


def run_fused(images: Tensor, operations: Operations) -> Tensor:
    if not kernels_apply(images):
        for operation in operations:
            images = operation.stock(images, *operation.tensors)
        return images
    while operations:
        images, operations = _run_first(images, operations)
    return images


def _run_first(images: Tensor, operations: Operations) -> tuple[Tensor, Operations]:
    """The result of one or more of the leading operations, and the rest."""
    match operations:
        case [PadImages(margins, value), Convolve() | TakeMaxima() as sliding, *rest]:
            window = sliding.window.widened(margins)
            if value == (0 if isinstance(sliding, Convolve) else -math.inf) and window.fits(*images.shape[2:]):
                return images, [replace(sliding, window=window), *rest]
        case [Convolve() as conv, *rest]:
            return _run_convolution(images, conv, rest)
        case [Normalise() as norm, *rest]:
            tail, remaining = _tail(rest)
            if tail.residual is not None and tail.activation > Activation.RELU:  # Its gradient would need the sum.
                tail, remaining = tail._replace(activation=Activation.NONE), rest[1:]
            return normalise(images, *norm.tensors, norm.statistics, tail.residual, tail.activation), remaining
        case [TakeMaxima() as pool, *rest]:
            return window_maxima(images, pool.window), rest
    return operations[0].stock(images, *operations[0].tensors), operations[1:]


def _run_convolution(images: Tensor, conv: Convolve, rest: Operations) -> tuple[Tensor, Operations]:
    from torchcorn.kernels.native.base.simd import LANES

    (weight, bias), relu, pool, tail = conv.tensors, False, None, NO_TAIL
    if conv.by_tiles:
        relu, pool, rest = _relu_and_halving(rest, *conv.window.places(*images.shape[2:]))
    later = (tensor for operation in rest[:2] for tensor in operation.tensors)
    if not (needs_gradients(images, weight, bias, *later) or (conv.by_tiles and weight.shape[0] % LANES)):
        terms = None
        if rest and isinstance(rest[0], Normalise):
            terms, rest = rest[0].statistics.terms, rest[1:]
        tail, rest = _tail(rest, terms)
    if conv.by_tiles:
        return convolve_tiles(images, weight, bias, conv.window, relu, pool, tail), rest
    return convolve(images, weight, bias, conv.window, conv.groups, tail), rest


def _tail(operations: Operations, terms: Tensor | None = None) -> tuple[Tail, Operations]:
    """A leading sum and then an activation, as far as they are there; and the rest."""
    residual, activation = None, Activation.NONE
    if operations and isinstance(operations[0], AddImages):
        residual, operations = channels_last(operations[0].tensors[0]), operations[1:]
    if operations and isinstance(operations[0], Activate):
        activation, operations = operations[0].activation, operations[1:]
    return Tail(terms, residual, activation), operations


def _relu_and_halving(operations: Operations, rows: int, columns: int) -> tuple[bool, Padding | None, Operations]:
    """Leading ReLU and 2x2 max-pooling, which give the same in either order; and the rest."""
    halvings: dict[object, Padding] = {(0, 0, 0, 0): "valid", (0, rows % 2, 0, columns % 2): "same"}
    relu, pool = False, None
    while operations:
        match operations[0]:
            case Activate(Activation.RELU):
                relu = True
            case TakeMaxima(((2, 2), (2, 2), margins)) if margins in halvings and not pool:
                pool = halvings[margins]
            case _:
                break
        operations = operations[1:]
    return relu, pool, operations
