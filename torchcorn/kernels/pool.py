"""Max-pooling with TensorFlow's padding."""

from typing import Any

import numpy as np
import torch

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
from torchcorn.kernels.window import Window, tensorflow_window

_LARGEST_WINDOW = 16  # Its places must fit in a byte.


def max_pool(images: torch.Tensor, size: int, stride: int, padding: Padding = "same") -> torch.Tensor:
    """Pool NCHW images. "same" pads as TensorFlow does: the odd pixel goes to the bottom and the right."""
    height, width = images.shape[-2:]
    return window_maxima(images, tensorflow_window(height, width, (size, size), stride, padding))


def window_maxima(images: torch.Tensor, window: Window) -> torch.Tensor:
    """The same for any margins, which never win."""
    if not (
        kernels_apply(images)
        and images.ndim == 4
        and window.size[0] == window.size[1] <= _LARGEST_WINDOW
        and window.stride[0] == window.stride[1]
        and window.fits(*images.shape[2:])
    ):
        return window.maxima(images)

    from torchcorn.kernels.native.simd import LANES

    return first_channels(_MaxPool.apply(channels_last(pad_axis(images, 1, LANES)), window), images.shape[1])


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: torch.Tensor, window: Window) -> torch.Tensor:
        from torchcorn.kernels.native import pooling

        count, channels, height, width = images.shape
        (size, _), (stride, _), (top, _, left, _) = window
        pooled = window.places(height, width)
        ctx.shape = pooling.PoolShape(height, width, channels, size, stride, top, left, *pooled)
        ctx.stock = window.maxima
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
            return *stock_gradients(ctx.stock, [images], gradient), None
        count, result = len(images), memory.empty_images(*images.shape)
        pooling.backward(count_parts(count), count, ctx.shape, channels_last(gradient), channels_last(winners), result)
        return result, None
