"""Holding an export against what `predict` gives for its run."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torchcorn.errors import CheckFailed
from torchcorn.model.predictor import Predictor
from torchcorn.records.photos import resize_pixels

TOLERANCE = 1e-4  # Of the largest output. Runtimes order their sums differently.


@torch.no_grad()
def check_export(function: Callable[[Tensor], Tensor], predictor: Predictor, out: Path, resizes: bool = True) -> None:
    """`function` takes uint8 NCHW pixels; if it `resizes`, of any size."""
    for images, fitted in _cases(predictor, resizes):
        expected = predictor(fitted)
        if not expected.isfinite().all():
            raise CheckFailed(f"The model gives outputs that are not finite, so {out} was not written.")
        if not (error := difference(function(images), expected)) <= TOLERANCE:
            is_random = difference(predictor(fitted), expected) > TOLERANCE
            cause = " The model draws random numbers even in evaluation mode." if is_random else ""
            raise CheckFailed(
                f"On images shaped {tuple(images.shape)}, the export differs from the model by {error:.2g}, "
                f"so {out} was not written.{cause}"
            )


def difference(outputs: Tensor, expected: Tensor) -> float:
    if outputs.shape != expected.shape:
        return torch.inf
    return float((outputs.double() - expected).abs().max() / expected.abs().max().clamp(min=1))


def photo_like(count: int, height: int, width: int, channels: int) -> Tensor:
    """Generated uint8 NCHW images with shading, sharp edges and grain, each of its own brightness."""
    generator = torch.Generator().manual_seed(0)

    def layer(cells: int, mode: str) -> Tensor:
        return functional.interpolate(
            torch.rand(count, channels, cells, cells, generator=generator), (height, width), mode=mode
        )

    grain = torch.rand(count, channels, height, width, generator=generator)
    brightness = torch.linspace(1, 0.3, count).view(-1, 1, 1, 1)
    return ((130 * layer(4, "bilinear") + 130 * layer(23, "nearest") + 40 * grain) * brightness).clamp(0, 255).byte()


def _cases(predictor: Predictor, resizes: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Images, and what `predict` makes of them."""
    card = predictor.card
    height, width, channels = card.shape
    for images in photo_like(4, *card.shape).split([1, 3]):
        yield images, images
    for size in [(2 * height + 131, 3 * width + 197), (3 * height + 89, width + 5)] if resizes else []:
        images = photo_like(1, *size, channels)
        if channels in (1, 3):
            pixels = np.array(resize_pixels(images[0].permute(1, 2, 0).numpy(), card.resize))
            yield images, torch.from_numpy(pixels).permute(2, 0, 1)[None]
        else:  # No photo has such channels.
            yield images, images
