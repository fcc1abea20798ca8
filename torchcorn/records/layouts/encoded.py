"""JPEG, PNG and other encoded images in records: their sizes from headers alone, and their pixels."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torchcorn.errors import InputError
from torchcorn.records.photos import Resize, load_photo, resize_pixels
from torchcorn.records.pixels.pillow_images import open_image
from torchcorn.records.pixels.plain import size_problem

_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff[\xc0-\xcf\xdb\xdd\xe0-\xef\xfe])|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<WebP>RIFF....WEBP)|(?P<TIFF>II\*\0|MM\0\*)|(?P<BMP>BM....\0\0\0\0....[\x0c\x28\x38\x6c\x7c]\0\0\0)",
    re.S,
)
_PNG_START = np.frombuffer(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", np.uint8)
_PNG_HEADER_BYTES = 26
_MAX_JPEG_SEGMENTS = 64


def image_format(data: bytes | memoryview) -> str | None:
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def usual_format(images: Sequence[bytes | memoryview]) -> str | None:
    """The format of these images, unless most are raw pixels, which may begin like a format by chance."""
    formats = [name for name in map(image_format, images) if name]
    return formats[0] if formats and 2 * len(formats) >= len(images) else None


def header_shapes(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Height, width and channels (1 or 3) of the image between each start and end; zeros where there is none."""
    shapes = np.zeros((len(starts), 3), np.int64)
    _png_shapes(data, starts, ends, shapes)
    _jpeg_shapes(data, starts, ends, shapes)
    for row in np.flatnonzero(shapes[:, 0] == 0):
        try:
            image = open_image(data[starts[row] : ends[row]].tobytes())
            shapes[row] = image.height, image.width, 1 if image.mode[0] in "1LIF" else 3
        except Exception:  # on damaged files, Pillow raises errors of almost every type
            continue
    return shapes


def shape_problem(shape: np.ndarray) -> str | None:
    """Why an image with this row of `header_shapes` cannot be read."""
    height, width, _ = shape.tolist()
    if problem := size_problem(width, height):
        return f"its image has {problem}"
    return None if height * width else "its image cannot be decoded: it has no sound header of a known format"


def decode_into(pixels: np.ndarray, image: bytes | memoryview) -> None:
    """Decode an image that has the height and width of `pixels` (uint8 HWC), as stored: EXIF does not turn it."""
    decoded = load_photo(bytes(image), None, upright=False)
    pixels[...] = decoded if decoded.shape == pixels.shape else resize_pixels(decoded, Resize(*pixels.shape))


def problem_of(error: InputError) -> str:
    return f"its image cannot be decoded: {str(error).removeprefix('Encoded image: ')}"


def _png_shapes(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, shapes: np.ndarray) -> None:
    rows = np.flatnonzero(ends - starts >= _PNG_HEADER_BYTES)
    if len(rows):
        headers = sliding_window_view(data, _PNG_HEADER_BYTES)[starts[rows]]
        is_png = (headers[:, :16] == _PNG_START).all(axis=1)
        rows, headers = rows[is_png], headers[is_png]
        shapes[rows, :2] = headers[:, 16:24].copy().view(">u4")[:, ::-1]
        shapes[rows, 2] = np.where(headers[:, 25] & 2, 3, 1)


def _jpeg_shapes(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, shapes: np.ndarray) -> None:
    """Hop from segment to segment (FF, marker, 16-bit length) in all images together, up to the frame header."""
    rows = np.flatnonzero((data.take(starts, mode="clip") == 0xFF) & (data.take(starts + 1, mode="clip") == 0xD8))
    cursors = starts[rows] + 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        inside = cursors + 10 <= ends[rows]
        if not inside.any():
            return
        rows, cursors = rows[inside], cursors[inside]
        segment = sliding_window_view(data, 10)[cursors].astype(np.int64).T
        has_length = (segment[0] == 0xFF) & (segment[1] >= 0xC0) & (segment[1] < 0xFF)
        is_frame = has_length & (segment[1] <= 0xC2)  # baseline, extended or progressive
        size = segment[5] << 8 | segment[6], segment[7] << 8 | segment[8], np.where(segment[9] == 1, 1, 3)
        shapes[rows[is_frame]] = np.stack(size, axis=1)[is_frame]
        onward = has_length & ~is_frame & ((segment[1] < 0xD0) | (segment[1] > 0xDA))
        rows, cursors = rows[onward], (cursors + 2 + (segment[2] << 8 | segment[3]))[onward]
