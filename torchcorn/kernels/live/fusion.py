"""Run a list of operations on as few kernels as cover it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from torchcorn.kernels.activations import Activation
from torchcorn.kernels.batch_norm import normalise
from torchcorn.kernels.conv import conv_block
from torchcorn.kernels.dispatch import kernels_apply
from torchcorn.kernels.live.operations import Activate, Convolve, Deferrable, Normalise, Pad, TakeMaxima
from torchcorn.kernels.pool import window_maxima


def run_fused(images: Tensor, operations: Sequence[Deferrable]) -> Tensor:
    while operations:
        images, operations = _run_first(images, operations)
    return images


def _run_first(images: Tensor, operations: Sequence[Deferrable]) -> tuple[Tensor, Sequence[Deferrable]]:
    """The result of one or more of the leading operations, and the rest."""
    match operations if kernels_apply(images) else None:
        case [Pad() as pad, TakeMaxima() as pool, *rest] if pad.value == -math.inf:
            return images, [replace(pool, window=pool.window.widened(pad.margins)), *rest]
        case [Convolve() as conv, *rest]:
            relu, halving = False, None
            rows, columns = conv.window.places(*images.shape[2:])
            while rest:
                match rest[0]:
                    case Activate(Activation.RELU):
                        relu = True
                    case TakeMaxima(((2, 2), (2, 2), (0, 0, 0, 0))) if not halving:
                        halving = "valid"
                    case TakeMaxima(((2, 2), (2, 2), m)) if not halving and m == (0, rows % 2, 0, columns % 2):
                        halving = "same"
                    case _:
                        break
                rest = rest[1:]
            padding = "same" if any(conv.window.margins) else "valid"
            return conv_block(images, *conv.tensors, padding=padding, relu=relu, pool=halving), rest
        case [Normalise() as norm, Activate(Activation.RELU), *rest]:
            return normalise(images, *norm.tensors, norm.statistics, True), rest
        case [Normalise() as norm, *rest]:
            return normalise(images, *norm.tensors, norm.statistics, False), rest
        case [TakeMaxima() as pool, *rest]:
            return window_maxima(images, pool.window), rest
    return operations[0].stock(images, *operations[0].tensors), operations[1:]
