"""Activations, constants and dropout."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchcorn.model.forms.norms import weight_layout
from torchcorn.recipe import activations, layers
from torchcorn.recipe.layer_rules import Shape, kind
from torchcorn.recipe.shapes import Placed


class Arctangent(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.atan()


class ErrorFunction(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.erf()


class Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


class Cosine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.cos()


class Exponential(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.exp()


class Logarithm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.log()


class Absolute(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


class RaiseTo(nn.Module):
    def __init__(self, exponent: float) -> None:
        super().__init__()
        self.exponent = exponent

    def forward(self, x: Tensor) -> Tensor:
        return x**self.exponent


class Clamp(nn.Module):
    def __init__(self, low: float | None = None, high: float | None = None) -> None:
        super().__init__()
        self.low, self.high = low, high

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)


class LearnedSlope(nn.Module):
    """PReLU. The slopes have `shape`, and are viewed as `view` to line up with the input."""

    def __init__(self, shape: Shape, view: Shape) -> None:
        super().__init__()
        self.view, self.weight = view, nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        return x.relu() - self.weight.view(self.view) * (-x).relu()


class ScaleByNumber(nn.Module):
    def __init__(self, factor: float = 1.0, offset: float = 0.0) -> None:
        super().__init__()
        self.factor, self.offset = factor, offset

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor + self.offset


class ScaleByChannel(nn.Module):
    factor: Tensor
    offset: Tensor

    def __init__(self, view: Shape, factor: object = 1.0, offset: object = 0.0) -> None:
        super().__init__()
        self.register_buffer("factor", torch.tensor(factor).view(view), persistent=False)
        self.register_buffer("offset", torch.tensor(offset).view(view), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor + self.offset


class SharedDropout(nn.Module):
    """Dropout that treats the values along `axes` as one."""

    def __init__(self, p: float, axes: Shape) -> None:
        super().__init__()
        self.axes, self.dropout = axes, nn.Dropout(p)

    def forward(self, x: Tensor) -> Tensor:
        first = x
        for axis in self.axes:
            first = first.narrow(axis, 0, 1)
        return x * self.dropout(torch.ones_like(first))


_WITHOUT_SETTINGS: dict[str, partial[Any]] = {
    "relu": partial(nn.ReLU),
    "relu6": partial(nn.ReLU6),
    "selu": partial(nn.SELU),
    "silu": partial(nn.SiLU),
    "mish": partial(nn.Mish),
    "sigmoid": partial(nn.Sigmoid),
    "hard_sigmoid": partial(nn.Hardsigmoid),
    "hard_swish": partial(nn.Hardswish),
    "tanh": partial(nn.Tanh),
    "softplus": partial(nn.Softplus, threshold=40),  # At torch's 20, the step to a straight line shows in float64.
    "softsign": partial(nn.Softsign),
    "softmax": partial(nn.Softmax, dim=1),
    "log_softmax": partial(nn.LogSoftmax, dim=1),
    "atan": partial(Arctangent),
    "erf": partial(ErrorFunction),
    "sin": partial(Sine),
    "cos": partial(Cosine),
    "exp": partial(Exponential),
    "log": partial(Logarithm),
    "abs": partial(Absolute),
}


def form(placed: Placed) -> partial[Any] | None:
    given = placed.input
    match layer := placed.layer:
        case activations.LeakyRelu():
            return partial(nn.LeakyReLU, layer.alpha)
        case activations.Prelu():
            return partial(LearnedSlope, **weight_layout(layer.per, given))
        case activations.Elu():
            return partial(nn.ELU, alpha=layer.alpha)
        case activations.Gelu():
            return partial(nn.GELU, approximate="tanh" if layer.approximate else "none")
        case activations.Clip():
            return partial(Clamp, low=layer.low, high=layer.high)
        case activations.Power():
            return partial(RaiseTo, layer.exponent)
        case layers.Scale(factor=float(factor), offset=float(offset)):
            return partial(ScaleByNumber, factor=factor, offset=offset)
        case layers.Scale():
            return partial(ScaleByChannel, view=(-1, 1, 1)[: len(given)], factor=layer.factor, offset=layer.offset)
        case layers.Dropout():
            axes = {"element": (), "channel": (1, 2, 3)[1 : len(given)], "image": (1, 2, 3)[: len(given)]}[layer.per]
            return partial(SharedDropout, 1 - layer.keep, axes=axes) if axes else partial(nn.Dropout, 1 - layer.keep)
    return _WITHOUT_SETTINGS.get(kind(layer))
