"""Layers that move values about, or resample them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchcorn.recipe import layers
from torchcorn.recipe.layer_rules import Shape
from torchcorn.recipe.shapes import Placed


class ConstantPad(nn.Module):
    """`margins` runs from the last axis back, before and after each."""

    def __init__(self, margins: Shape, value: float = 0.0) -> None:
        super().__init__()
        self.margins, self.value = margins, value

    def forward(self, x: Tensor) -> Tensor:
        return functional.pad(x, self.margins, value=self.value)


class MirrorPad(nn.Module):
    """`margins` holds an axis with its padding before and after. The mirror image leaves out `skipped` edge values."""

    def __init__(self, margins: tuple[tuple[int, int, int], ...], skipped: int) -> None:
        super().__init__()
        self.margins, self.skipped = margins, skipped

    def forward(self, x: Tensor) -> Tensor:
        for axis, before, after in self.margins:
            start, end = x.narrow(axis, self.skipped, before), x.flip(axis).narrow(axis, self.skipped, after)
            x = torch.cat([start.flip(axis), x, end], axis)
        return x


class Narrow(nn.Module):
    """`ranges` holds an axis with the start and length to keep."""

    def __init__(self, ranges: tuple[tuple[int, int, int], ...]) -> None:
        super().__init__()
        self.ranges = ranges

    def forward(self, x: Tensor) -> Tensor:
        for axis, start, length in self.ranges:
            x = x.narrow(axis, start, length)
        return x


class PickChannels(nn.Module):
    channels: Tensor

    def __init__(self, channels: Shape) -> None:
        super().__init__()
        self.register_buffer("channels", torch.tensor(channels), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.channels)


class ReshapeChannelsLast(nn.Module):
    """Reshapes in TensorFlow's order. `shape` is (height, width, channels) or (units,)."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = (-1, *shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1).reshape(self.shape).movedim(-1, 1)


class Permute(nn.Module):
    def __init__(self, axes: Shape) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.axes)


class TensorFlowResize(nn.Module):
    """tf.image.resize as a matrix for the rows and one for the columns, with TensorFlow's float32 positions."""

    rows: Tensor
    columns: Tensor

    def __init__(self, given: Shape, size: Shape, method: str, align: str) -> None:
        super().__init__()
        self.register_buffer("rows", self.matrix(given[0], size[0], method, align), persistent=False)
        self.register_buffer("columns", self.matrix(given[1], size[1], method, align).T, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.rows @ (x @ self.columns)

    @staticmethod
    def matrix(old: int, new: int, method: str, align: str) -> Tensor:
        step = (old - 1) / (new - 1) if align == "corners" and new > 1 else old / new
        half = 0.5 * (align == "centres")
        places = ((torch.arange(new, dtype=torch.float32) + half) * step)[:, None]
        if method == "nearest":
            taps, weights = (places + 0.5 * (align == "corners")).floor(), torch.ones_like(places)
        else:
            first = (places - half).floor()
            rest = places - half - first
            if method == "bilinear":
                taps, weights = first + torch.arange(2), torch.cat([1 - rest, rest], 1)
            else:
                taps, a = first + torch.arange(-1, 3), -0.5 if half else -0.75
                x = ((rest * 1024).round() / 1024 - torch.arange(-1, 3)).abs().double()  # TensorFlow has a table.
                weights = torch.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))
                weights = weights.float()
                if half:
                    weights = weights * ((taps >= 0) & (taps < old))
                    weights = weights * (1 / weights.sum(1, keepdim=True))
        return weights.new_zeros(new, old).scatter_add(1, taps.clamp(0, old - 1).long(), weights)


def form(placed: Placed) -> partial[Any] | None:
    match layer := placed.layer:
        case layers.Pad(mode="constant"):
            margins = [margin for _, *both in reversed(_margins(placed, layer)) for margin in both]
            return partial(ConstantPad, tuple(margins if any(layer.channels) else margins[:4]), value=layer.value)
        case layers.Pad():
            mirrored = tuple(axis for axis in _margins(placed, layer) if any(axis[1:]))
            return partial(MirrorPad, mirrored, skipped=int(layer.mode == "reflect"))
        case layers.Crop():
            sizes = (placed.output[-1], *placed.output)
            ranges = [(axis, start, sizes[axis - 1]) for axis, start, end in _margins(placed, layer) if start or end]
            return partial(Narrow, tuple(ranges))
        case layers.Pick():
            return partial(PickChannels, layer.channels)
        case layers.Flatten() | layers.Reshape():
            return partial(ReshapeChannelsLast, placed.output)
        case layers.Transpose():
            height, width, channels = ((2, 3, 1)[axis] for axis in layer.order)
            return partial(Permute, (0, channels, height, width))
        case layers.Resample():
            return partial(
                TensorFlowResize, placed.input[:2], placed.output[:2], method=layer.method, align=layer.align
            )
    return None


def _margins(placed: Placed, layer: layers.Bordered) -> list[tuple[int, int, int]]:
    """Each axis of an NCHW or flat batch but the first, with its margins."""
    return [(1, *layer.channels), (2, *layer.rows), (3, *layer.columns)][: len(placed.input)]
