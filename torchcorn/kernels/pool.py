"""Max-pooling with TensorFlow's padding."""

import math
from typing import Any

import numpy as np
import torch

from torchcorn.kernels import memory
from torchcorn.kernels.dispatch import (
    Padding,
    channels_last,
    first_channels,
    kernels_apply,
    needs_gradients,
    needs_stock_gradients,
    pad_axis,
)
from torchcorn.kernels.threads import count_parts
from torchcorn.kernels.window import Window, tensorflow_window

_MOST_PLACES = 256  # in a window, so that a byte can name one


def max_pool(images: torch.Tensor, size: int, stride: int, padding: Padding = "same") -> torch.Tensor:
    """Pool NCHW images. "same" pads as TensorFlow does: the odd pixel goes to the bottom and the right."""
    height, width = images.shape[-2:]
    return window_maxima(images, tensorflow_window(height, width, (size, size), stride, padding))


def window_maxima(images: torch.Tensor, window: Window) -> torch.Tensor:
    """The same for any margins, which never win."""
    if not (
        kernels_apply(images)
        and images.ndim == 4
        and math.prod(window.size) <= _MOST_PLACES
        and window.fits(*images.shape[2:])
    ):
        return window.maxima(images)

    from torchcorn.kernels.native.base.simd import LANES

    output = _MaxPool.apply(channels_last(pad_axis(images, 1, LANES)), window, needs_gradients(images))
    return first_channels(output, images.shape[1])


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: torch.Tensor, window: Window, keeps_winners: bool) -> torch.Tensor:
        from torchcorn.kernels.native import pooling

        shape = window.over(images, images.shape[1])
        size, rows = (shape.images, shape.channels, shape.rows, shape.columns), shape.images * shape.rows
        output = memory.empty_images(*size)
        winners = memory.empty_images(*size, dtype=np.uint8) if keeps_winners else None
        pooling.forward(count_parts(rows), rows, shape, images, output, winners)
        ctx.save_for_backward(winners)
        ctx.shape, ctx.window = shape, window
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from torchcorn.kernels.native import pooling

        (winners,), shape = ctx.saved_tensors, ctx.shape
        if needs_stock_gradients(gradient):
            return _scatter(shape, gradient, winners.long()), None, None
        result = memory.empty_images(shape.images, shape.channels, shape.height, shape.width)
        operands = channels_last(gradient), channels_last(winners), result
        pooling.backward(count_parts(shape.images), shape.images, shape, *operands)
        return result, None, None


def _scatter(shape: Any, gradient: torch.Tensor, winners: torch.Tensor) -> torch.Tensor:
    """The backward pass on stock torch. It needs no images, so they are not kept."""
    y = torch.arange(shape.rows)[:, None] * shape.stride_y - shape.top + winners // shape.size_x
    x = torch.arange(shape.columns) * shape.stride_x - shape.left + winners % shape.size_x
    planes = gradient.new_zeros(shape.images, shape.channels, shape.height * shape.width)
    flat = shape.images, shape.channels, -1
    planes = planes.scatter_add(2, (y * shape.width + x).reshape(flat), gradient.reshape(flat))
    return planes.reshape(shape.images, shape.channels, shape.height, shape.width)
