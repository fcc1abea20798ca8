"""Ordinary JPEGs and PNGs, straight to arrays. These decoders give Pillow's pixels in a fraction of its time."""

import re
from functools import cache
from importlib import import_module

import numpy as np

MAX_PIXELS = 2**28  # 268 megapixels; the largest phone cameras give 200
MAX_SIDE = 2**17  # resizing takes memory by the side, which a thin picture can make far more than its pixels

_PNG_HEADER = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR(....)(....)\x08[\0\x02]", re.S)
_PNG_ORIENTATION = re.compile(rb"eXIf|exif|\.xmp")
_JPEG_COLOURS = {"YCbCr": "RGB", "Gray": "GRAY"}
_library = cache(import_module)


def size_problem(width: int, height: int) -> str | None:
    if width * height > MAX_PIXELS:
        return f"{width}x{height} pixels, over the limit of {MAX_PIXELS // 10**6} megapixels"
    return f"{width}x{height} pixels, over the limit of {MAX_SIDE:,} a side" if max(width, height) > MAX_SIDE else None


def decode_plain(data: bytes) -> np.ndarray | None:
    """uint8 HWC pixels as stored, if this is a sound 8-bit grey or colour JPEG or PNG without transparency."""
    try:
        if data.startswith(b"\xff\xd8"):
            height, width, colours, _ = _library("simplejpeg").decode_jpeg_header(data)
            if colours in _JPEG_COLOURS and not size_problem(width, height):
                return _library("simplejpeg").decode_jpeg(data, _JPEG_COLOURS[colours])
        elif (header := _PNG_HEADER.match(data)) and data.find(b"tRNS", 0, data.find(b"IDAT")) < 0:
            width, height = int.from_bytes(header[1]), int.from_bytes(header[2])
            if not size_problem(width, height):
                return _library("imagecodecs").spng_decode(data).reshape(height, width, -1)
    except (ValueError, KeyError, RuntimeError):
        pass  # Pillow either reads it or says why not
    return None


def lacks_orientation(data: bytes) -> bool:
    """Whether this is a JPEG or PNG with no EXIF or XMP data, the places where a rotation is stored."""
    if data.startswith(b"\x89PNG"):
        return not _PNG_ORIENTATION.search(data, 0, data.find(b"IDAT"))
    position = 2
    while len(segment := data[position : position + 4]) == 4 and segment[0] == 0xFF and 0xC0 <= segment[1] < 0xFF:
        if segment[1] in (0xDA, 0xE1):  # the pixels begin; EXIF or XMP
            return segment[1] == 0xDA
        position += 2 + int.from_bytes(segment[2:])
    return False
