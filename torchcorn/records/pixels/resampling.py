"""`Image.resize`, handed over to a compiled twin once there is enough work to repay loading the compiler."""

import logging
import threading
from collections.abc import Callable

import numpy as np
from PIL import Image

logger = logging.getLogger(__name__)

PIXELS_BEFORE_COMPILING = 2**26  # Pillow takes about as long over these as numba takes to load

Picture = Image.Image | np.ndarray  # grey or RGB; an array is uint8 HWC
Box = tuple[float, float, float, float]


class Resampler:
    """Both ways give the same bytes, so it does not matter which of them a photo meets."""

    def __init__(self) -> None:
        self._pixels = 0
        self._claim = threading.Lock()  # never released: one thread compiles, once, while the others carry on
        self._compiled: Callable[..., np.ndarray] | None = None

    def __call__(self, picture: Picture, size: tuple[int, int], box: Box, filter: str) -> np.ndarray:
        if filter == "bicubic" and not any(edge % 1 for edge in box):
            self._pixels += int((box[2] - box[0]) * (box[3] - box[1]))
            if self._pixels > PIXELS_BEFORE_COMPILING and self._claim.acquire(blocking=False):
                self._compiled = _compile()
            if self._compiled:
                return self._compiled(np.ascontiguousarray(_view(picture)), size, tuple(map(int, box)))
        return as_array(as_image(picture).resize(size, Image.Resampling[filter.upper()], box))


resample = Resampler()


def as_image(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture
    return Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)


def as_array(picture: Picture) -> np.ndarray:
    return _view(picture).copy() if isinstance(picture, Image.Image) else picture


def _view(picture: Picture) -> np.ndarray:
    return np.atleast_3d(np.asarray(picture))


def _compile() -> Callable[..., np.ndarray] | None:
    for cache in (True, False):
        try:
            from torchcorn.records.pixels.bicubic import compile_resize

            resize = compile_resize(cache)
            return resize if resize and _agrees_with_pillow(resize) else None
        except Exception as error:  # a damaged, full or read-only cache raises errors of almost every type
            logger.debug("The compiled resize is not available: %r", error)
    return None


def _agrees_with_pillow(resize: Callable[..., np.ndarray]) -> bool:
    """Pillow's versions differ in which axis they take first, and a photo's pixels must not depend on its turn."""
    noise = np.random.default_rng(0).integers(0, 256, (45, 30, 3), np.uint8)
    return all(
        np.array_equal(resize(noise, size, (0, 0, 30, 45)), as_array(as_image(noise).resize(size)))
        for size in [(9, 9), (20, 25), (20, 24), (40, 50)]
    )
