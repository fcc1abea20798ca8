"""Stock torch modules for each kind of layer, with TensorFlow's padding, order and initial values."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchcorn.model.backbone import TimmBackbone
from torchcorn.recipe import layers
from torchcorn.recipe.layers import pair
from torchcorn.recipe.shapes import Placed


def _pad(x: Tensor, padding: tuple[int, int, int, int], value: float = 0.0) -> Tensor:
    top, bottom, left, right = padding
    return functional.pad(x, (left, right, top, bottom), value=value) if any(padding) else x


class PaddedConv2d(nn.Conv2d):
    """A convolution whose padding (top, bottom, left, right) may be uneven, as SAME often is."""

    def __init__(self, placed: Placed, layer: layers.Conv) -> None:
        top, bottom, left, right = placed.padding
        kernel, stride, has_bias = pair(layer.kernel), pair(layer.stride), layer.bias is not False
        super().__init__(placed.input[2], layer.channels, kernel, stride, (top, left), bias=has_bias)
        self.extra_padding = (0, bottom - top, 0, right - left)

    def reset_parameters(self) -> None:
        """Left to `initialise`, so that building a model draws nothing from torch's global generator."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_pad(input, self.extra_padding))


class FlatLinear(nn.Linear):
    """A dense layer that flattens images in TensorFlow's H, W, C order."""

    def reset_parameters(self) -> None:
        """Left to `initialise`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(flatten_hwc(input), self.weight, self.bias)


def flatten_hwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1) if x.dim() == 4 else x


class _PaddedPool(nn.Module):
    def __init__(self, placed: Placed, layer: layers.Pool) -> None:
        super().__init__()
        self.kernel, self.stride, self.padding = pair(layer.kernel), pair(layer.stride), placed.padding

    def extra_repr(self) -> str:
        return f"kernel={self.kernel}, stride={self.stride}, padding={self.padding}"


class PaddedMaxPool(_PaddedPool):
    def forward(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(_pad(x, self.padding, -math.inf), self.kernel, self.stride)


class PaddedAveragePool(_PaddedPool):
    """Padding does not count towards the mean."""

    def forward(self, x: Tensor) -> Tensor:
        return self._mean(x) / self._mean(torch.ones_like(x[:, :1])) if any(self.padding) else self._mean(x)

    def _mean(self, x: Tensor) -> Tensor:
        return functional.avg_pool2d(_pad(x, self.padding), self.kernel, self.stride)


class GlobalAveragePool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


class LocalResponseNorm(nn.Module):
    """TensorFlow's LRN, whose alpha weighs the sum of squares, not their mean."""

    def __init__(self, channels: int, layer: layers.Lrn) -> None:
        super().__init__()
        self.channels, self.settings = channels, layer

    def forward(self, x: Tensor) -> Tensor:
        # The window sum as a banded 1x1 convolution is several times faster than torch's own LRN, and exports.
        index = torch.arange(self.channels, device=x.device)
        band = ((index[:, None] - index).abs() <= self.settings.radius).to(x.dtype)
        squares = functional.conv2d(x * x, band[:, :, None, None])
        return x * (self.settings.bias + self.settings.alpha * squares) ** -self.settings.beta


class KeepDropout(nn.Module):
    """Dropout by keep probability. The trainer passes the mask; without one it comes from torch's generator."""

    def __init__(self, keep: float) -> None:
        super().__init__()
        self.keep = keep

    def extra_repr(self) -> str:
        return f"keep={self.keep}"

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.dropout(x, 1 - self.keep, self.training) if mask is None else x / self.keep * mask


def make_module(placed: Placed, download: bool) -> nn.Module:
    match layer := placed.layer:
        case layers.Conv():
            return PaddedConv2d(placed, layer)
        case layers.Dense():
            return FlatLinear(math.prod(placed.input), placed.output[0], bias=layer.bias is not False)
        case layers.Relu():
            return nn.ReLU()
        case layers.MaxPool():
            return PaddedMaxPool(placed, layer)
        case layers.AveragePool():
            return PaddedAveragePool(placed, layer)
        case layers.GlobalPool():
            return GlobalAveragePool()
        case layers.Lrn():
            return LocalResponseNorm(placed.input[2], layer)
        case layers.BatchNorm():
            norm = nn.BatchNorm2d if len(placed.input) == 3 else nn.BatchNorm1d
            return norm(placed.input[-1], layer.epsilon, 1 - layer.decay)
        case layers.Dropout():
            return KeepDropout(layer.keep)
        case layers.Backbone():
            return TimmBackbone(layer.name, placed.input, placed.output[0], layer.pretrained and download)


def initialise(module: nn.Conv2d | nn.Linear, layer: layers.Weighted) -> None:
    if layer.std is None:
        bound = module.weight[0].numel() ** -0.5
        nn.init.uniform_(module.weight, -bound, bound)
    elif layer.std == 0:
        nn.init.zeros_(module.weight)
    else:
        # TensorFlow redraws beyond two deviations; torch wants those bounds as absolute values.
        nn.init.trunc_normal_(module.weight, std=layer.std, a=-2 * layer.std, b=2 * layer.std)
    if module.bias is not None:
        nn.init.constant_(module.bias, layer.bias)
