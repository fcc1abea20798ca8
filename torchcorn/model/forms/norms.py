"""Layers that normalise, and the learned scale and bias that end them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchcorn.kernels.lrn import stock_lrn
from torchcorn.model.pixels import standardise
from torchcorn.recipe import layers
from torchcorn.recipe.layer_rules import Per, Shape, shape_per
from torchcorn.recipe.shapes import Placed


class TensorFlowBatchNorm(nn.BatchNorm2d):
    """Batch normalisation that may lack a weight or a bias, and whose moving variance may be the biased one."""

    def __init__(
        self, channels: int, eps: float, momentum: float, scale: bool = True, centre: bool = True, biased: bool = False
    ) -> None:
        super().__init__(channels, eps, momentum)
        self.biased = biased
        self.register_parameter("weight", self.weight if scale else None)
        self.register_parameter("bias", self.bias if centre else None)

    def forward(self, input: Tensor) -> Tensor:
        mean, variance, momentum = self.running_mean, self.running_var, self.momentum
        assert mean is not None and variance is not None and momentum is not None
        if not (self.training and self.biased):
            return functional.batch_norm(
                input, mean, variance, self.weight, self.bias, self.training, momentum, self.eps
            )
        # torch moves the variance towards the unbiased one, so it is given and taken back on that scale.
        shrinking = 1 - self.num_features / input.numel()
        unbiased = variance / shrinking
        output = functional.batch_norm(input, mean, unbiased, self.weight, self.bias, True, momentum, self.eps)
        variance.copy_(unbiased * shrinking)
        return output


class ScaleAndBias(nn.Module):
    """x * weight + bias. Both have `shape`, and are viewed as `view` to line up with the input."""

    def __init__(self, shape: Shape, view: Shape, scale: bool = True, centre: bool = True) -> None:
        super().__init__()
        self.view = view
        self.weight = nn.Parameter(torch.ones(shape)) if scale else None
        self.bias = nn.Parameter(torch.zeros(shape)) if centre else None

    def forward(self, x: Tensor) -> Tensor:
        return self.rescale(x)

    def rescale(self, x: Tensor) -> Tensor:
        if self.weight is not None:
            x = x * self.weight.view(self.view)
        if self.bias is not None:
            x = x + self.bias.view(self.view)
        return x


class AxesNorm(ScaleAndBias):
    """Layer normalisation over these axes."""

    def __init__(
        self, axes: Shape, eps: float, shape: Shape, view: Shape, scale: bool = True, centre: bool = True
    ) -> None:
        super().__init__(shape, view, scale, centre)
        self.axes, self.eps = axes, eps

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(self.axes, keepdim=True)
        return self.rescale(centred * (centred.square().mean(self.axes, keepdim=True) + self.eps).rsqrt())


class LocalResponseNorm(nn.Module):
    """TensorFlow's LRN, whose alpha weighs the sum of squares, not their mean."""

    def __init__(self, radius: int, bias: float, alpha: float, beta: float) -> None:
        super().__init__()
        self.radius, self.offset, self.alpha, self.beta = radius, bias, alpha, beta

    def forward(self, x: Tensor) -> Tensor:
        return stock_lrn(x, self.radius, self.offset, self.alpha, self.beta)


class StandardiseImage(nn.Module):
    def __init__(self, values: int) -> None:
        super().__init__()
        self.values = values

    def forward(self, x: Tensor) -> Tensor:
        return standardise(x, self.values)


class UnitLength(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return x * x.square().sum(1, keepdim=True).clamp(min=self.eps).rsqrt()


def form(placed: Placed) -> partial[Any] | None:
    given = placed.input
    match layer := placed.layer:
        case layers.BatchNorm():
            settings: dict[str, Any] = {"eps": layer.epsilon, "momentum": 1 - layer.decay}
            if layer.scale and layer.centre and layer.variance == "unbiased":
                return partial(nn.BatchNorm2d if len(given) == 3 else nn.BatchNorm1d, given[-1], **settings)
            parts: dict[str, Any] = {"scale": layer.scale, "centre": layer.centre, "biased": layer.variance == "biased"}
            return partial(TensorFlowBatchNorm, given[-1], **settings, **parts)
        case layers.LayerNorm():
            axes = {"channels": (1,), "pixels": (2, 3), "all": (1, 2, 3)[: len(given)]}[layer.over]
            parts = {"scale": layer.scale, "centre": layer.centre}
            return partial(AxesNorm, axes=axes, eps=layer.epsilon, **weight_layout(layer.per, given), **parts)
        case layers.Affine():
            return partial(ScaleAndBias, **weight_layout(layer.per, given), scale=layer.scale, centre=layer.centre)
        case layers.Lrn():
            return partial(LocalResponseNorm, radius=layer.radius, bias=layer.bias, alpha=layer.alpha, beta=layer.beta)
        case layers.Standardise():
            return partial(StandardiseImage, given[0] * given[1] * given[2])
        case layers.L2Normalise():
            return partial(UnitLength, eps=layer.epsilon)
    return None


def weight_layout(per: Per, given: Shape) -> dict[str, Any]:
    """A weight's shape with its channels first, and the view of it that lines up with the input."""
    *pixels, channels = shape_per(per, given)
    return {"shape": (channels, *pixels), "view": (channels, *pixels, 1, 1)[: len(given)]}
