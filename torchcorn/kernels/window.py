"""Where a filter or a pool looks."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn import functional

from torchcorn.kernels.dispatch import Padding
from torchcorn.recipe.shapes import same_padding

if TYPE_CHECKING:
    from torchcorn.kernels.native.sliding import ConvShape

Margins = tuple[int, int, int, int]  # top, bottom, left, right
NO_MARGINS = 0, 0, 0, 0


class Window(NamedTuple):
    size: tuple[int, int]
    stride: tuple[int, int]
    margins: Margins

    def places(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of the output."""
        top, bottom, left, right = self.margins
        return (
            (top + height + bottom - self.size[0]) // self.stride[0] + 1,
            (left + width + right - self.size[1]) // self.stride[1] + 1,
        )

    def fits(self, height: int, width: int) -> bool:
        """Whether there is an output, and each of its windows holds a pixel of the image."""
        return (
            min(*self.size, *self.stride) > 0
            and all(0 <= margin < self.size[index // 2] for index, margin in enumerate(self.margins))
            and min(self.places(height, width)) > 0
        )

    def over(self, images: torch.Tensor, filters: int) -> "ConvShape":
        from torchcorn.kernels.native.sliding import ConvShape

        count, channels, height, width = images.shape
        corner, places = self.margins[::2], self.places(height, width)
        return ConvShape(count, height, width, channels, filters, *self.size, *self.stride, *corner, *places)

    def widened(self, margins: Margins) -> "Window":
        top, bottom, left, right = map(sum, zip(self.margins, margins, strict=True))
        return self._replace(margins=(top, bottom, left, right))

    def convolve(
        self, images: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, groups: int = 1
    ) -> torch.Tensor:
        """On stock torch."""
        top, bottom, left, right = self.margins
        rows, columns = min(top, bottom), min(left, right)
        images = pad_images(images, (top - rows, bottom - rows, left - columns, right - columns), 0.0)
        return functional.conv2d(images, weight, bias, self.stride, (rows, columns), groups=groups)

    def maxima(self, images: torch.Tensor) -> torch.Tensor:
        """On stock torch."""
        return functional.max_pool2d(pad_images(images, self.margins, -math.inf), self.size, self.stride)


def tensorflow_window(height: int, width: int, size: tuple[int, int], stride: int, padding: Padding) -> Window:
    """With "same", the odd pixel goes to the bottom and the right."""
    rows, columns = same_padding(height, size[0], stride), same_padding(width, size[1], stride)
    return Window(size, (stride, stride), (*rows, *columns) if padding == "same" else NO_MARGINS)


def pad_images(images: torch.Tensor, margins: Margins, value: float) -> torch.Tensor:
    top, bottom, left, right = margins
    return functional.pad(images, (left, right, top, bottom), value=value) if any(margins) else images
