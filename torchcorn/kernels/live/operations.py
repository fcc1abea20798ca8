"""The calls that may wait to be fused, as data. Each is a pure function of NCHW images and its own `tensors`."""

from dataclasses import dataclass

from torch import Tensor

from torchcorn.kernels.activation_kinds import Activation
from torchcorn.kernels.batch_norm import Statistics, stock_norm
from torchcorn.kernels.window import Margins, Window, pad_images


@dataclass
class PadImages:
    margins: Margins
    value: float
    tensors: tuple[()] = ()

    def stock(self, images: Tensor) -> Tensor:
        return pad_images(images, self.margins, self.value)


@dataclass
class Convolve:
    window: Window
    groups: int
    by_tiles: bool  # by Winograd's algorithm
    tensors: tuple[Tensor, Tensor | None]

    def stock(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.window.convolve(images, weight, bias, self.groups)


@dataclass
class Normalise:
    statistics: Statistics
    tensors: tuple[Tensor | None, Tensor | None]

    def stock(self, images: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return stock_norm(images, weight, bias, self.statistics)


@dataclass
class AddImages:
    tensors: tuple[Tensor, ...]

    def stock(self, images: Tensor, other: Tensor) -> Tensor:
        return images + other


@dataclass
class Activate:
    activation: Activation
    tensors: tuple[()] = ()

    def stock(self, images: Tensor) -> Tensor:
        return self.activation.stock(images)


@dataclass
class TakeMaxima:
    window: Window
    tensors: tuple[()] = ()

    def stock(self, images: Tensor) -> Tensor:
        return self.window.maxima(images)


Deferrable = PadImages | Convolve | Normalise | AddImages | Activate | TakeMaxima
