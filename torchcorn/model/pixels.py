"""From pixels to what the first layer sees, in code that TorchScript compiles."""

import torch
from torch import Tensor

from torchcorn.recipe.settings import Input


def normalise(pixels: Tensor, settings: Input, dtype: torch.dtype) -> Tensor:
    """Map pixels from 0 to 255 onto `settings.range`, then standardise each image if the recipe asks."""
    return to_range(pixels, settings.range[0], settings.range[1], settings.standardise, dtype)


def to_range(pixels: Tensor, low: float, high: float, standardised: bool, dtype: torch.dtype) -> Tensor:
    x = pixels.to(dtype, copy=True).mul_((high - low) / 255)
    if low != 0:
        x = x.add_(low)
    return standardise(x, int(x.shape[1]) * int(x.shape[2]) * int(x.shape[3])) if standardised else x


def standardise(x: Tensor, values: int) -> Tensor:
    """TensorFlow's per_image_standardization: the population deviation, floored at 1 / sqrt(values in an image)."""
    centred = x - x.mean((1, 2, 3), keepdim=True)
    return centred / centred.square().mean((1, 2, 3), keepdim=True).clamp(min=1 / values).sqrt()


def centre_crop(images: Tensor, height: int, width: int) -> Tensor:
    top, left = (images.shape[2] - height) // 2, (images.shape[3] - width) // 2
    return images[:, :, top : top + height, left : left + width]
