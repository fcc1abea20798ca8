"""Max-pooling with TensorFlow's padding."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from torchcorn.kernels import memory
from torchcorn.kernels.dispatch import (
    Padding,
    channels_last,
    first_channels,
    kernels_apply,
    needs_stock_gradients,
    pad_axis,
    stock_gradients,
)
from torchcorn.kernels.threads import count_parts

_LARGEST_WINDOW = 16  # Its places must fit in a byte.


def max_pool(images: torch.Tensor, size: int, stride: int, padding: Padding = "same") -> torch.Tensor:
    """Pool NCHW images. "same" pads as TensorFlow does: the odd pixel goes to the bottom and the right."""
    if not (
        kernels_apply(images)
        and images.ndim == 4
        and 0 < size <= _LARGEST_WINDOW
        and stride > 0
        and (padding == "same" or size <= min(images.shape[2:]))
    ):
        return _stock(images, size, stride, padding)

    from torchcorn.kernels.native.simd import LANES

    output = _MaxPool.apply(channels_last(pad_axis(images, 1, LANES)), size, stride, padding)
    return first_channels(output, images.shape[1])


def _margins(length: int, size: int, stride: int, padding: Padding) -> tuple[int, int]:
    total = max((-(-length // stride) - 1) * stride + size - length, 0) if padding == "same" else 0
    return total // 2, total - total // 2


def _stock(images: torch.Tensor, size: int, stride: int, padding: Padding) -> torch.Tensor:
    rows, columns = (_margins(length, size, stride, padding) for length in images.shape[-2:])
    return functional.max_pool2d(functional.pad(images, (*columns, *rows), value=-math.inf), size, stride)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: torch.Tensor, size: int, stride: int, padding: Padding) -> torch.Tensor:
        from torchcorn.kernels.native import pooling

        count, channels, height, width = images.shape
        (top, bottom), (left, right) = (_margins(length, size, stride, padding) for length in (height, width))
        pooled = (top + height + bottom - size) // stride + 1, (left + width + right - size) // stride + 1
        ctx.shape = pooling.PoolShape(height, width, channels, size, stride, top, left, *pooled)
        ctx.stock = functools.partial(_stock, size=size, stride=stride, padding=padding)
        output = memory.empty_images(count, channels, *pooled)
        winners = memory.empty_images(count, channels, *pooled, dtype=np.uint8)
        pooling.forward(count_parts(count), count, ctx.shape, images, output, winners)
        ctx.save_for_backward(images, winners)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from torchcorn.kernels.native import pooling

        images, winners = ctx.saved_tensors
        if needs_stock_gradients(gradient):
            return *stock_gradients(ctx.stock, [images], gradient), None, None, None
        count, result = len(images), memory.empty_images(*images.shape)
        pooling.backward(count_parts(count), count, ctx.shape, channels_last(gradient), channels_last(winners), result)
        return result, None, None, None
