"""From record numbers to pixels, once the layout is decided."""

import math
from dataclasses import dataclass, field

import numpy as np

from torchcorn.errors import InputError
from torchcorn.records.format.examples import parse_example
from torchcorn.records.format.shards import Shards
from torchcorn.records.layouts.columns import SCATTERED, pixel_bytes
from torchcorn.records.layouts.encoded import UNDECODABLE
from torchcorn.records.layouts.layout import Shape
from torchcorn.records.layouts.raw import RawLayout
from torchcorn.records.parallel import map_in_order
from torchcorn.records.photos import Resize, load_photo, resize_pixels
from torchcorn.records.pixels.plain import decode_plain

KEPT_RESIZED_BYTES = 2**29  # resizing costs up to milliseconds an image, so later epochs reuse this much of it
_ARRAY_OVERHEAD_BYTES = 600
_PIECE_BYTES = 2**19  # raw pixels are read, checked and copied this much at a time, within the processor's cache
_THREADED_PIXELS = 48 * 48  # smaller images decode faster than threads can take turns
_IMAGES_A_TASK = 4


@dataclass(frozen=True)
class ImageBytes:
    """Each record's image as it is stored."""

    shards: Shards
    spans: np.ndarray  # its bounds in the payload
    key: str
    list_dtype: str  # what a list of numbers becomes

    def read(self, indices: np.ndarray) -> list[bytes]:
        starts, ends = self.spans.take(indices, axis=0).T.tolist()
        return [
            payload[start:end] if start != SCATTERED else self._gathered(payload)
            for payload, start, end in zip(self.shards.read(indices), starts, ends, strict=True)
        ]

    def _gathered(self, payload: bytes) -> bytes:
        return pixel_bytes((parse_example(payload) or {})[self.key], self.list_dtype)


@dataclass(frozen=True)
class PixelReader:
    images: ImageBytes
    stored: RawLayout
    is_encoded: bool
    is_bgr: bool
    resize: Resize | None = None
    rescaled_from: tuple[float, float] | None = None  # the values that become 0 and 255 of uint8
    _kept: dict[int, np.ndarray] = field(default_factory=dict, init=False)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_kept": {}}

    @property
    def is_slow(self) -> bool:
        """Whether reading is enough work to share among threads."""
        height, width, _ = self.stored.shapes[0].tolist()
        return (self.is_encoded or self.resize is not None) and height * width >= _THREADED_PIXELS

    def read(self, indices: np.ndarray, shape: Shape, threads: bool, channels_first: bool) -> np.ndarray:
        """One NHWC array. Unless they are resized, these images must be stored in `shape`."""
        dtype = "uint8" if self.rescaled_from else self.stored.dtype
        if channels_first:
            pixels = np.empty((len(indices), shape[2], *shape[:2]), dtype).transpose(0, 2, 3, 1)
        else:
            pixels = np.empty((len(indices), *shape), dtype)
        is_shared = threads and self.is_slow and len(indices) > _IMAGES_A_TASK
        step = _IMAGES_A_TASK if is_shared else _PIECE_BYTES // math.prod(shape) + 1

        def fill(start: int) -> None:
            rows, numbers = pixels[start : start + step], indices[start : start + step]
            images = self.images.read(numbers)
            if not self.is_encoded and self.resize is None:
                rows[...] = self._converted(self._raw(b"".join(images), shape))
                return
            resize = self.resize or Resize(*shape, upright=False)
            for row, image, index in zip(rows, images, numbers.tolist(), strict=True):
                row[...] = self._kept[index] if index in self._kept else self._decoded(image, index, resize)

        starts = range(0, len(indices), step)
        list(map_in_order(fill, starts, chunk=1) if is_shared else map(fill, starts))
        return pixels

    def _raw(self, data: bytes, shape: Shape) -> np.ndarray:
        height, width, channels = shape
        values = np.frombuffer(data, self.stored.dtype)
        if self.stored.planar:
            return values.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
        return values.reshape(-1, height, width, channels)

    def _converted(self, pixels: np.ndarray) -> np.ndarray:
        if self.is_bgr and pixels.shape[-1] >= 3:
            pixels = pixels.take([2, 1, 0, *range(3, pixels.shape[-1])], axis=-1)
        if self.rescaled_from is None:
            return pixels
        black, white = self.rescaled_from
        values = (pixels.astype(np.float32) - black) * (255 / (white - black))
        if np.isnan(values).any():
            raise InputError(f"{self.images.shards.files[0].address}: some pixels are NaN. Replace them with numbers.")
        return np.rint(values, out=values).clip(0, 255, out=values).astype(np.uint8)

    def _decoded(self, image: bytes, index: int, resize: Resize) -> np.ndarray:
        if self.resize is None and (plain := decode_plain(image)) is not None:
            return self._converted(plain)  # the way below takes half as long again for a small image
        try:
            if not self.is_encoded:
                stored = self._raw(image, self.stored.shapes[index % len(self.stored.shapes)])[0]
                pixels = resize_pixels(self._converted(stored), resize)
            elif self.is_bgr or self.rescaled_from:
                pixels = resize_pixels(self._converted(load_photo(image, None, resize.upright, UNDECODABLE)), resize)
            else:
                pixels = load_photo(image, resize, name=UNDECODABLE)
        except InputError as error:
            raise self.images.shards.damage(index, str(error)).error() from error
        if self.resize and len(self._kept) * (pixels.nbytes + _ARRAY_OVERHEAD_BYTES) < KEPT_RESIZED_BYTES:
            self._kept[index] = pixels
        return pixels
