"""Stride-1 convolution, bias, ReLU and 2x2 max-pooling as one operator."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from torchcorn.kernels.native.epilogue import ConvShape

FILTER_SIZES = ((3, 3), (5, 5))
MANY_CHANNELS = 8
_ROUNDING = 2e-6  # Of the largest entry in a filter's gradient.


def conv_block(
    images: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    padding: Padding = "same",
    relu: bool = False,
    pool: Padding | None = None,
) -> torch.Tensor:
    """Convolve NCHW images with OIHW weights; then ReLU and 2x2 max-pooling, if asked for.

    "same" pooling keeps an odd last row or column, and "valid" drops it. What the kernels do not cover runs on stock
    torch, which also reports any mistake in the shapes.
    """
    options = _Options(padding, relu, pool)
    if not (kernels_apply(images, weight, bias) and options.covers(images, weight, bias)):
        return options.stock(images, weight, bias)

    from torchcorn.kernels.native.simd import STRIP

    filters = len(weight)
    weight = pad_axis(weight, 0, STRIP)
    bias = weight.new_zeros(len(weight)) if bias is None else pad_axis(bias, 0, STRIP).contiguous()
    if images.shape[1] >= MANY_CHANNELS:
        images, weight = pad_axis(images, 1, STRIP), pad_axis(weight, 1, STRIP)
    return first_channels(_ConvBlock.apply(channels_last(images), weight, bias, options), filters)


@dataclass(frozen=True)
class _Options:
    padding: Padding
    relu: bool
    pool: Padding | None

    def stock(self, images: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        output = functional.conv2d(images, weight, bias, padding=self.padding)
        output = output.relu() if self.relu else output
        return functional.max_pool2d(output, 2, ceil_mode=self.pool == "same") if self.pool else output

    def covers(self, images: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
        return (
            images.ndim == 4
            and weight.shape[2:] in FILTER_SIZES
            and weight.shape[1] == images.shape[1]
            and (bias is None or bias.shape == weight.shape[:1])
            and self.padding in ("same", "valid")
            and self._convolved(min(images.shape[2:]), weight.shape[2]) > 0
        )

    def shape(self, images: torch.Tensor, weight: torch.Tensor) -> "ConvShape":
        from torchcorn.kernels.native.epilogue import ConvShape

        count, channels, height, width = images.shape
        filters, _, size, _ = weight.shape
        padding = size // 2 if self.padding == "same" else 0
        rows, columns = self._convolved(height, size), self._convolved(width, size)
        pool = 2 if self.pool else 1
        pooled = -(-rows // pool), -(-columns // pool)
        return ConvShape(
            count, height, width, channels, filters, size, padding, rows, columns, pool, *pooled, self.relu
        )

    def _convolved(self, length: int, size: int) -> int:
        length -= 0 if self.padding == "same" else size - 1
        return length - length % 2 if self.pool == "valid" else length


class _ConvBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, options: _Options
    ) -> torch.Tensor:
        from torchcorn.kernels.native import few_channels, winograd

        shape = options.shape(images, weight)
        size = shape.filters, shape.out_height, shape.out_width
        output = memory.empty_images(shape.images, *size)
        winners = memory.empty_images(shape.images * shape.has_winners, *size, dtype=np.uint8)
        algorithm = few_channels if shape.channels < MANY_CHANNELS else winograd
        algorithm.forward(shape, images, weight, bias, output, winners)
        ctx.save_for_backward(images, weight, bias, winners)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from torchcorn.kernels.native import few_channels, winograd
        from torchcorn.kernels.native.simd import STRIP

        images, weight, bias, winners = ctx.saved_tensors
        if needs_stock_gradients(gradient):
            return *stock_gradients(ctx.options.stock, (images, weight, bias), gradient), None
        for_images, for_weight = ctx.needs_input_grad[:2]
        gradient, winners = channels_last(gradient), channels_last(winners)
        shape = ctx.options.shape(images, weight)
        if shape.channels >= MANY_CHANNELS:
            gradients = winograd.backward(shape, images, weight, gradient, winners, for_images, for_weight)
            return gradients[0], _without_noise(gradients[1]), gradients[2], None

        weight_gradient, bias_gradient = few_channels.backward(shape, images, gradient, winners)
        image_gradient = None
        if for_images:  # A first layer seldom needs it, so the kernel for many channels serves.
            images, weight = channels_last(pad_axis(images, 1, STRIP)), pad_axis(weight, 1, STRIP)
            padded = winograd.backward(
                ctx.options.shape(images, weight), images, weight, gradient, winners, True, False
            )[0]
            image_gradient = None if padded is None else padded[:, : shape.channels]
        return image_gradient, _without_noise(weight_gradient), bias_gradient, None


def _without_noise(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Zero what is only the transforms' rounding error.

    Where a direct sum gives exactly zero, as for a tap that only ever meets padding, the transforms leave a trace.
    Adam divides by the gradient's size, and would turn that trace into a real step.
    """
    if gradient is None:
        return None
    sizes = gradient.abs()
    return gradient.masked_fill_(sizes < _ROUNDING * sizes.amax((1, 2, 3), keepdim=True), 0)
