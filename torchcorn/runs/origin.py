"""Where an imported run came from, and which tensor of the original each of its layers equals."""

import math
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from torchcorn.errors import InputError

ORIGIN_FILE = "origin.json"


class Feed(Struct, frozen=True, kw_only=True):
    """The original's tensor that takes the image, and what goes into it."""

    tensor: str
    shape: tuple[int, ...]  # For one image. Where there is a batch axis it comes first, and is 1 here.
    batch_size: int | None = None  # None where the graph takes any; 1 also where it has no batch axis.
    channels_first: bool = False
    # Behind a pipeline, it takes this layer's output. Otherwise the rest says what to make of the run's pixels.
    layer: str | None = None
    crop: tuple[int, int] | None = None
    border: tuple[int, int, int, int] = (0, 0, 0, 0)  # Black: top, bottom, left, right.
    is_bgr: bool = False
    factor: tuple[float, ...] = (1.0,)  # One, or one for each channel, in the original's order.
    offset: tuple[float, ...] = (0.0,)
    standardise: bool = False

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 RGB (images, height, width, channels), as floats in the same layout."""
        if self.crop:
            top, left = ((size - kept) // 2 for size, kept in zip(pixels.shape[1:3], self.crop, strict=True))
            pixels = pixels[:, top : top + self.crop[0], left : left + self.crop[1]]
        pixels = np.pad(pixels, [(0, 0), self.border[:2], self.border[2:], (0, 0)])
        x = pixels[..., :: -1 if self.is_bgr else 1] * np.array(self.factor) + np.array(self.offset)
        if not self.standardise:
            return x
        deviation = np.maximum(x.std((1, 2, 3), keepdims=True), 1 / math.sqrt(x[0].size))
        return (x - x.mean((1, 2, 3), keepdims=True)) / deviation

    def laid_out(self, values: np.ndarray) -> np.ndarray:
        """(images, height, width, channels), as one array of `shape` for each image."""
        return (np.moveaxis(values, -1, 1) if self.channels_first else values).reshape(len(values), *self.shape)


class Origin(Struct, frozen=True, kw_only=True):
    path: bytes
    form: str
    step: int
    feed: Feed
    outputs: tuple[str, ...]  # Side by side and flattened, they are the run's outputs...
    ending: str = ""  # ...after "sigmoid", before "softmax" or "logit" (its inverse), with "pair" as [0, output].
    layers: dict[str, tuple[str, bool]] = {}  # The tensor, and whether its channels come first.
    feeds: dict[str, bool] = {}  # The switches, as they stand in prediction.
    bypass: dict[str, str] = {}  # Each dropout's output, and the input that stands in for it.
    batch_statistics: tuple[str, ...] = ()  # Batch norms that the original runs on each batch's own statistics.


def read_origin(run: Path) -> Origin:
    try:
        return msgspec.json.decode((run / ORIGIN_FILE).read_bytes(), type=Origin)
    except FileNotFoundError:
        raise InputError(f"{run} was not imported from a graph by this version, so it has no original.") from None
    except msgspec.DecodeError as error:
        raise InputError(f"{run / ORIGIN_FILE} is damaged ({error}). Import the model again.") from error
