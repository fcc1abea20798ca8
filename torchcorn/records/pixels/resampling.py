"""`Image.resize`, for Pillow's images and for arrays."""

import numpy as np
from PIL import Image

from torchcorn.records.pixels.compiled import CompiledTwin

Picture = Image.Image | np.ndarray  # grey or RGB; an array is uint8 HWC
Box = tuple[float, float, float, float]

resizing = CompiledTwin("bicubic", worth_pixels=2**26)  # Pillow takes about as long over these as numba takes to load


def resample(picture: Picture, size: tuple[int, int], box: Box, filter: str) -> np.ndarray:
    has_twin = filter == "bicubic" and not any(edge % 1 for edge in box)
    if has_twin and (resize := resizing.for_pixels(int((box[2] - box[0]) * (box[3] - box[1])))):
        return resize(np.ascontiguousarray(_view(picture)), size, tuple(map(int, box)))
    return as_array(as_image(picture).resize(size, Image.Resampling[filter.upper()], box))


def as_image(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture
    return Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)


def as_array(picture: Picture) -> np.ndarray:
    return _view(picture).copy() if isinstance(picture, Image.Image) else picture


def _view(picture: Picture) -> np.ndarray:
    return np.atleast_3d(np.asarray(picture))
