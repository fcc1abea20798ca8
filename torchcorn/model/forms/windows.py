"""Convolutions, dense layers and pools, with TensorFlow's padding and order."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchcorn.recipe import layers, shapes
from torchcorn.recipe.layer_rules import Padding, Window, pair, reach
from torchcorn.recipe.shapes import Placed


class PaddedConv2d(nn.Conv2d):
    """A convolution with one more row or column of padding at the bottom or right, as SAME often has."""

    def __init__(self, *arguments: Any, extra: tuple[int, int], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.extra = (0, extra[1], 0, extra[0])

    def forward(self, input: Tensor) -> Tensor:
        padded = functional.pad(input, self.extra)
        return functional.conv2d(padded, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class FlatLinear(nn.Linear):
    """A dense layer that flattens images in TensorFlow's H, W, C order."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input.permute(0, 2, 3, 1).flatten(1), self.weight, self.bias)


class PaddedMaxPool(nn.Module):
    """`padding` is (left, right, top, bottom)."""

    def __init__(self, kernel: tuple[int, int], stride: tuple[int, int], padding: tuple[int, ...]) -> None:
        super().__init__()
        self.kernel, self.stride, self.padding = kernel, stride, padding

    def forward(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(functional.pad(x, self.padding, value=-math.inf), self.kernel, self.stride)


class PaddedAveragePool(nn.Module):
    """`padding` is (left, right, top, bottom), and does not count towards the mean."""

    def __init__(self, kernel: tuple[int, int], stride: tuple[int, int], padding: tuple[int, ...]) -> None:
        super().__init__()
        self.kernel, self.stride, self.padding = kernel, stride, padding

    def forward(self, x: Tensor) -> Tensor:
        return self.mean(x) / self.mean(torch.ones_like(x[:, :1]))

    def mean(self, x: Tensor) -> Tensor:
        return functional.avg_pool2d(functional.pad(x, self.padding), self.kernel, self.stride)


class GlobalAveragePool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


class GlobalMaximumPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax((2, 3))


class ChannelMean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1, keepdim=True)


class ChannelMaximum(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax(1, keepdim=True)


def form(placed: Placed) -> partial[Any] | None:
    match layer := placed.layer:
        case layers.Conv():
            return _convolution(placed, layer, layer.groups)
        case layers.DepthwiseConv():
            return _convolution(placed, layer, placed.input[2])
        case layers.Dense():
            linear = FlatLinear if len(placed.input) == 3 else nn.Linear
            return partial(linear, math.prod(placed.input), placed.output[0], bias=layer.bias is not False)
        case layers.MaxPool() | layers.AveragePool():
            return _pool(placed, layer)
        case layers.GlobalPool():
            return partial(GlobalAveragePool)
        case layers.GlobalMaxPool():
            return partial(GlobalMaximumPool)
        case layers.ChannelPool():
            return partial(ChannelMean if layer.reduce == "mean" else ChannelMaximum)
    return None


def _convolution(placed: Placed, layer: layers.Filtered, groups: int) -> partial[Any]:
    left, right, top, bottom = _padding(placed, reach(layer.kernel, layer.dilation), layer.stride, layer.padding)
    convolution: Any = nn.Conv2d
    if any(extra := (bottom - top, right - left)):
        convolution = partial(PaddedConv2d, extra=extra)
    sizes = {"kernel_size": layer.kernel, "stride": layer.stride, "padding": (top, left), "dilation": layer.dilation}
    options = {key: _brief(size) for key, size in sizes.items()} | {"groups": groups, "bias": layer.bias is not False}
    return partial(convolution, placed.input[2], placed.output[2], **options)


def _pool(placed: Placed, layer: layers.Pool) -> partial[Any]:
    kernel, stride = pair(layer.kernel), pair(layer.stride)
    left, right, top, bottom = padding = _padding(placed, kernel, stride, layer.padding)
    is_even = (left, top) == (right, bottom)
    stock = {"kernel_size": _brief(kernel), "stride": _brief(stride), "padding": _brief((top, left))}
    if isinstance(layer, layers.AveragePool):
        if is_even:
            return partial(nn.AvgPool2d, **stock, count_include_pad=not any(padding))
        return partial(PaddedAveragePool, kernel, stride, padding)
    # Rounding up adds the window that the odd pixel is there for, unless windows stand one apart or skip pixels.
    if is_even or all(1 < step <= size for size, step in zip(kernel, stride, strict=True)):
        return partial(nn.MaxPool2d, **stock, ceil_mode=not is_even)
    return partial(PaddedMaxPool, kernel, stride, padding)


def _padding(placed: Placed, window: Window, stride: Window, padding: Padding) -> tuple[int, ...]:
    """Left, right, top and bottom."""
    rows, columns = map(shapes.same_padding, placed.input[:2], pair(window), pair(stride))
    return (*columns, *rows) if padding == "same" else (0, 0, 0, 0)


def _brief(window: Window) -> Any:
    rows, columns = pair(window)
    return rows if rows == columns else (rows, columns)
