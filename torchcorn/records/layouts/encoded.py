"""JPEG, PNG and other encoded images in records: their format and size, from headers alone."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import simplejpeg
from numpy.lib.stride_tricks import sliding_window_view

from torchcorn.records.format.examples import Features, kind_of
from torchcorn.records.format.framing import Frames
from torchcorn.records.pixels.pillow_images import open_image
from torchcorn.records.pixels.plain import size_problem

UNDECODABLE = "its image cannot be decoded"

_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff[\xc0-\xcf\xdb\xdd\xe0-\xef\xfe])|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<WebP>RIFF....WEBP)|(?P<TIFF>II\*\0|MM\0\*)|(?P<BMP>BM....\0\0\0\0....[\x0c\x28\x38\x6c\x7c]\0\0\0)",
    re.S,
)
_PNG_START = np.frombuffer(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", np.uint8)
_PNG_HEADER_BYTES = 26


def image_format(data: bytes) -> str | None:
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def usual_format(examples: Sequence[Features | None], key: str) -> str | None:
    """The format of these records' images, unless most are raw pixels, which may begin like a format by chance."""
    images = [example[key][0] for example in examples if example and kind_of(example.get(key, [])) == "bytes"]
    formats = [name for name in map(image_format, images) if name]
    return formats[0] if formats and 2 * len(formats) >= len(images) else None


def header_shapes(frames: Frames, spans: np.ndarray) -> np.ndarray:
    """Height, width and channels (1 or 3) of the image in each payload's span; zeros where there is none."""
    shapes = np.zeros((len(spans), 3), np.int32)
    if len(rows := np.flatnonzero(spans[:, 1] - spans[:, 0] >= _PNG_HEADER_BYTES)):  # small PNGs come by the million
        headers = sliding_window_view(frames.data, _PNG_HEADER_BYTES)[frames.starts[rows] + spans[rows, 0]]
        sizes = headers[:, 16:24].copy().view(">u4").clip(0, 2**31 - 1)
        is_png = (headers[:, :16] == _PNG_START).all(axis=1, keepdims=True)
        shapes[rows] = np.column_stack([sizes[:, ::-1], np.where(headers[:, 25] & 2, 3, 1)]) * is_png
    if len(rows := np.flatnonzero(shapes[:, 0] == 0)):
        shapes[rows] = list(map(_header_shape, frames.parts(spans, rows)))
    return shapes


def shape_problem(shape: np.ndarray) -> str | None:
    """Why an image with this row of `header_shapes` cannot be read."""
    height, width, _ = shape.tolist()
    if problem := size_problem(width, height):
        return f"its image has {problem}"
    return None if height * width else f"{UNDECODABLE}: it has no sound header of a known format"


def _header_shape(data: memoryview) -> tuple[int, int, int]:
    with suppress(ValueError, KeyError):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        return height, width, 1 if colours == "Gray" else 3
    with suppress(Exception):  # on damaged files, Pillow raises errors of almost every type
        image = open_image(bytes(data))
        return image.height, image.width, 1 if image.mode[0] in "1LIF" else 3
    return 0, 0, 0
