"""Convolutions, with what may follow them in the same pass."""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torchcorn.kernels import memory
from torchcorn.kernels.activation_kinds import Activation
from torchcorn.kernels.dispatch import (
    Padding,
    channels_last,
    first_channels,
    kernels_apply,
    needs_gradients,
    needs_stock_gradients,
    pad_axis,
    stock_gradients,
)
from torchcorn.kernels.window import Window, tensorflow_window
from torchcorn.kernels.winograd_matrices import SIZES

MANY_CHANNELS = 8


class Tail(NamedTuple):
    """What follows a convolution whose gradient nobody needs: batch norm's terms, a residual sum and an activation."""

    terms: Tensor | None = None
    residual: Tensor | None = None
    activation: Activation = Activation.NONE


NO_TAIL = Tail()


def conv_block(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: Padding = "same",
    relu: bool = False,
    pool: Padding | None = None,
) -> Tensor:
    """Convolve NCHW images with OIHW weights; then ReLU and 2x2 max-pooling, if asked for.

    "same" pooling keeps an odd last row or column, and "valid" drops it. What the kernels do not cover runs on stock
    torch, which also reports any mistake in the shapes.
    """
    if kernels_apply(images, weight, bias) and images.ndim == weight.ndim == 4 and padding in ("same", "valid"):
        height, width = images.shape[2:]
        window = tensorflow_window(height, width, (weight.shape[2], weight.shape[3]), 1, padding)
        is_large_enough = pool != "valid" or min(window.places(height, width)) > 1
        if covers(images, weight, bias, window, 1) and has_tiles(window, 1) and is_large_enough:
            return convolve_tiles(images, weight, bias, window, relu, pool)
    return _relu_and_pool(functional.conv2d(images, weight, bias, padding=padding), relu, pool)


def covers(images: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> bool:
    """Whether the shapes are right, and the convolution is plain or depthwise."""
    _, channels, height, width = images.shape
    filters, depth = weight.shape[:2]
    return (
        window.fits(height, width)
        and depth * groups == channels
        and (groups == 1 or groups == channels == filters)
        and (bias is None or bias.shape == (filters,))
    )


def has_tiles(window: Window, groups: int) -> bool:
    """Whether Winograd's algorithm can do a convolution."""
    return window.size[0] == window.size[1] in SIZES and window.stride == (1, 1) and groups == 1


def convolve(
    images: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, tail: Tail = NO_TAIL
) -> Tensor:
    """By direct sums."""
    bias = None if bias is None else bias.contiguous()
    return _Convolution.apply(channels_last(images), weight, bias, window, groups, tail)


def convolve_tiles(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    relu: bool = False,
    pool: Padding | None = None,
    tail: Tail = NO_TAIL,
) -> Tensor:
    """By Winograd's algorithm. The tail comes after ReLU and pooling, and needs filters in whole vectors."""
    from torchcorn.kernels.native.base.simd import LANES

    filters = weight.shape[0]
    weight, bias = pad_axis(weight, 0, LANES), None if bias is None else pad_axis(bias, 0, LANES).contiguous()
    if images.shape[1] >= MANY_CHANNELS:
        images, weight = pad_axis(images, 1, LANES), pad_axis(weight, 1, LANES)
    keeps_winners = (relu or pool is not None) and needs_gradients(images, weight, bias)
    output = _ConvBlock.apply(channels_last(images), weight, bias, window, relu, pool, tail, keeps_winners)
    return first_channels(output, filters)


def _relu_and_pool(output: Tensor, relu: bool, pool: Padding | None) -> Tensor:
    output = output.relu() if relu else output
    return functional.max_pool2d(output, 2, ceil_mode=pool == "same") if pool else output


def _stock_block(window: Window, relu: bool, pool: Padding | None, *inputs: Any) -> Tensor:
    return _relu_and_pool(window.convolve(*inputs), relu, pool)


def _direct_algorithm(groups: int) -> ModuleType:
    from torchcorn.kernels.native import depthwise, direct

    return direct if groups == 1 else depthwise


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, tail: Tail
    ) -> Tensor:
        shape = window.over(images, weight.shape[0])
        output = memory.empty_images(shape.images, shape.filters, shape.rows, shape.columns)
        _direct_algorithm(groups).forward(shape, images, weight, (bias, *tail), output)
        ctx.save_for_backward(images, weight, bias)
        ctx.settings = shape, window, groups
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images, weight, bias), (shape, window, groups) = ctx.saved_tensors, ctx.settings
        if needs_stock_gradients(gradient):
            stock = functools.partial(window.convolve, groups=groups)
            return *stock_gradients(stock, (images, weight, bias), gradient), None, None, None
        images, gradient = channels_last(images), channels_last(gradient)
        gradients = _direct_algorithm(groups).backward(shape, images, weight, gradient, *ctx.needs_input_grad[:2])
        return *gradients, gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None, None, None, None


class _ConvBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        window: Window,
        relu: bool,
        pool: Padding | None,
        tail: Tail,
        keeps_winners: bool,
    ) -> Tensor:
        from torchcorn.kernels.native.finishing import Finish
        from torchcorn.kernels.native.tiles import few_channels, winograd
        from torchcorn.kernels.native.tiles.epilogue import Epilogue

        shape, halving = window.over(images, weight.shape[0]), int(pool is not None)
        if pool == "valid":
            shape = shape._replace(rows=shape.rows & ~1, columns=shape.columns & ~1)
        size = shape.images, shape.filters, (shape.rows + halving) >> halving, (shape.columns + halving) >> halving
        output = memory.empty_images(*size)
        winners = memory.empty_images(*size, dtype=np.uint8) if keeps_winners else None
        algorithm = few_channels if shape.channels < MANY_CHANNELS else winograd
        algorithm.forward(shape, images, weight, Epilogue(halving, relu, bias, winners), Finish(None, *tail), output)
        ctx.save_for_backward(images, weight, bias, winners)
        ctx.settings = shape, window, relu, pool
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from torchcorn.kernels.native.base.simd import LANES
        from torchcorn.kernels.native.tiles import few_channels, winograd
        from torchcorn.kernels.native.tiles.epilogue import Epilogue

        (images, weight, bias, winners), (shape, window, relu, pool) = ctx.saved_tensors, ctx.settings
        unused = (None,) * 5
        if needs_stock_gradients(gradient):
            stock = functools.partial(_stock_block, window, relu, pool)
            return *stock_gradients(stock, (images, weight, bias), gradient), *unused
        for_images, for_weight = ctx.needs_input_grad[:2]
        images, gradient = channels_last(images), channels_last(gradient)
        epilogue = Epilogue(int(pool is not None), relu, bias, None if winners is None else channels_last(winners))
        if shape.channels >= MANY_CHANNELS:
            return *winograd.backward(shape, images, weight, epilogue, gradient, for_images, for_weight), *unused

        image_gradient = None
        if for_images:  # A first layer seldom needs it, so the kernel for many channels serves.
            padded, weight = channels_last(pad_axis(images, 1, LANES)), pad_axis(weight, 1, LANES)
            wide = shape._replace(channels=padded.shape[1])
            image_gradient = winograd.backward(wide, padded, weight, epilogue, gradient, True, False)[0]
            image_gradient = None if image_gradient is None else image_gradient[:, : shape.channels]
        return image_gradient, *few_channels.backward(shape, images, epilogue, gradient), *unused
