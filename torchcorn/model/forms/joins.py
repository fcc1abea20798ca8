"""Layers that take a list of inputs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchcorn.recipe import layers
from torchcorn.recipe.shapes import Placed


class Joining(nn.Module):
    """`flat` lists the inputs that are flat among images, and so stand for one pixel."""

    def __init__(self, flat: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.is_flat = [index in flat for index in range(max(flat, default=0) + 1)]

    def forward(self, inputs: list[Tensor]) -> Tensor:
        joined = self.lined_up(inputs, 0)
        for index in range(1, len(inputs)):
            joined = self.join(joined, self.lined_up(inputs, index))
        return joined

    def lined_up(self, inputs: list[Tensor], index: int) -> Tensor:
        is_flat = index < len(self.is_flat) and self.is_flat[index]
        return inputs[index][:, :, None, None] if is_flat else inputs[index]

    def join(self, first: Tensor, second: Tensor) -> Tensor:
        raise NotImplementedError


class Add(Joining):
    def join(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


class Multiply(Joining):
    def join(self, first: Tensor, second: Tensor) -> Tensor:
        return first * second


class Larger(Joining):
    def join(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.where(first >= second, first, second)  # At a tie, TensorFlow's gradient goes to the first.


class Concatenate(Joining):
    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return torch.cat(inputs, self.axis)


def form(placed: Placed) -> partial[Any] | None:
    if isinstance(placed.layer, layers.Concat):
        return partial(Concatenate, 1 + ("channels", "rows", "columns").index(placed.layer.axis))
    modules: dict[type, type[Joining]] = {layers.Sum: Add, layers.Product: Multiply, layers.Maximum: Larger}
    if (module := modules.get(type(placed.layer))) is None:
        return None
    flat = tuple(index for index, shape in enumerate(placed.inputs) if len(shape) < len(placed.output))
    return partial(module, flat=flat)
