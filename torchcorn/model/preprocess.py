"""From pixels to what the first layer sees."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchcorn.recipe.settings import Input
from torchcorn.records.photos import Resize

_TORCH_FILTERS = {"nearest": "nearest-exact", "box": "area", "bilinear": "bilinear", "hamming": "bilinear"}


def normalise(pixels: Tensor, settings: Input, dtype: torch.dtype) -> Tensor:
    """Map pixels from 0 to 255 onto `settings.range`, then standardise each image if the recipe asks."""
    low, high = settings.range
    x = pixels.to(dtype, copy=True).mul_((high - low) / 255)
    if low:
        x = x.add_(low)
    return standardise(x) if settings.standardise else x


def standardise(x: Tensor) -> Tensor:
    """TensorFlow's per_image_standardization: the population deviation, floored at 1 / sqrt(pixel count)."""
    centred = x - x.mean((1, 2, 3), keepdim=True)
    deviation = centred.square().mean((1, 2, 3), keepdim=True).sqrt()
    return centred / deviation.clamp(min=1 / math.sqrt(math.prod(map(int, x.shape[1:]))))


def centre_crop(images: Tensor, size: tuple[int, ...]) -> Tensor:
    top, left = (images.shape[2] - size[0]) // 2, (images.shape[3] - size[1]) // 2
    return images[:, :, top : top + size[0], left : left + size[1]]


class FitImages(nn.Module):
    """Brings uint8 images of any size to the model's, as `load_photo` does, in code that TorchScript compiles."""

    def __init__(self, shape: tuple[int, int, int], resize: Resize) -> None:
        super().__init__()
        self.height, self.width, self.channels = shape
        self.fit: str = resize.fit
        self.mode = _TORCH_FILTERS.get(resize.filter, "bicubic")

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype != torch.uint8 or images.dim() != 4:
            raise ValueError("Expected uint8 pixels from 0 to 255, shaped (batch, channels, height, width).")
        if images.shape[1] != self.channels:
            images = self._convert_channels(images)
        if images.shape[2] == self.height and images.shape[3] == self.width:
            return images
        rows, columns = images.shape[2], images.shape[3]
        if self.fit == "crop":
            scale = min(rows / self.height, columns / self.width)
            height, width = max(1, int(self.height * scale + 0.5)), max(1, int(self.width * scale + 0.5))
            images = images.narrow(2, (rows - height) // 2, height).narrow(3, (columns - width) // 2, width)
        if self.fit != "pad":
            return self._resize(images, self.height, self.width)
        scale = min(self.height / rows, self.width / columns)
        height, width = max(1, int(rows * scale + 0.5)), max(1, int(columns * scale + 0.5))
        top, left = (self.height - height) // 2, (self.width - width) // 2
        margins = [left, self.width - width - left, top, self.height - height - top]
        return functional.pad(self._resize(images, height, width), margins)

    def _convert_channels(self, images: Tensor) -> Tensor:
        if images.shape[1] == 1 and self.channels == 3:
            return images.expand(-1, 3, -1, -1)
        if images.shape[1] == 3 and self.channels == 1:
            luma = 0.299 * images[:, 0:1].float() + 0.587 * images[:, 1:2].float() + 0.114 * images[:, 2:3].float()
            return luma.round().to(torch.uint8)
        raise ValueError(f"Expected {self.channels} channels in (batch, channels, height, width), not {images.shape}.")

    def _resize(self, images: Tensor, height: int, width: int) -> Tensor:
        # On a CPU torch filters uint8 as Pillow does, without a float copy of the whole photo.
        keeps_bytes = self.mode in ["bilinear", "bicubic"] and images.device.type == "cpu"
        source, size = images if keeps_bytes else images.float(), [height, width]
        # Not `interpolate`: scripting it names every resize operator of this torch, which older ones cannot load.
        if self.mode == "bicubic":
            resized = torch.ops.aten._upsample_bicubic2d_aa(source, size, False)
        elif self.mode == "bilinear":
            resized = torch.ops.aten._upsample_bilinear2d_aa(source, size, False)
        elif self.mode == "area":
            resized = torch.ops.aten.adaptive_avg_pool2d(source, size)
        else:
            resized = torch.ops.aten._upsample_nearest_exact2d(source, size)
        return resized if keeps_bytes else resized.round().clamp(0, 255).to(torch.uint8)
