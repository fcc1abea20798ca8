"""Ordinary JPEGs and PNGs, straight to arrays. These decoders give Pillow's pixels in a fraction of its time."""

import re
from collections.abc import Iterator

import deflate
import numpy as np
import simplejpeg

from torchcorn.records.pixels.compiled import CompiledTwin

MAX_PIXELS = 2**28  # 268 megapixels; the largest phone cameras give 200
MAX_SIDE = 2**17  # resizing takes memory by the side, which a thin picture can make far more than its pixels

# Eight bits a channel, grey or RGB, not interlaced.
_PNG_HEADER = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR(....)(....)\x08([\0\x02])\0\0\0", re.S)
_PNG_ORIENTATION = re.compile(rb"eXIf|exif|\.xmp")
_PNG_OPENING_PIXELS = 2**11  # Pillow takes as long to open a file as to decode this many
_JPEG_COLOURS = {"YCbCr": "RGB", "Gray": "GRAY"}

unfiltering = CompiledTwin("png_filters", worth_pixels=2**24)


def size_problem(width: int, height: int) -> str | None:
    if width * height > MAX_PIXELS:
        return f"{width}x{height} pixels, over the limit of {MAX_PIXELS // 10**6} megapixels"
    return f"{width}x{height} pixels, over the limit of {MAX_SIDE:,} a side" if max(width, height) > MAX_SIDE else None


def decode_plain(data: bytes) -> np.ndarray | None:
    """uint8 HWC pixels as stored, or None for a file that is left to Pillow, which reads it or says why not."""
    try:
        return _decode_jpeg(data) if data.startswith(b"\xff\xd8") else _decode_png(data)
    except (ValueError, KeyError, deflate.DeflateError):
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


def png_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's kind and the bounds of its content, which has 8 bytes before it and a checksum of 4 after."""
    start = 16
    while start + 4 <= len(data):
        end = start + int.from_bytes(data[start - 8 : start - 4])
        yield data[start - 4 : start], start, end
        start = end + 12


def _decode_jpeg(data: bytes) -> np.ndarray | None:
    height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    return None if size_problem(width, height) else simplejpeg.decode_jpeg(data, _JPEG_COLOURS[colours])


def _decode_png(data: bytes) -> np.ndarray | None:
    if not (header := _PNG_HEADER.match(data)):
        return None
    width, height, channels = int.from_bytes(header[1]), int.from_bytes(header[2]), 1 if header[3] == b"\0" else 3
    if not width * height or size_problem(width, height):
        return None
    if not (unfilter := unfiltering.for_pixels(width * height + _PNG_OPENING_PIXELS)):
        return None
    parts = []
    for kind, start, end in png_chunks(data):
        if kind == b"tRNS" or deflate.crc32(data[start - 4 : end]) != int.from_bytes(data[end : end + 4]):
            return None
        if kind == b"IDAT":
            parts.append(data[start:end])
    length = 1 + width * channels
    rows = np.frombuffer(deflate.zlib_decompress(b"".join(parts), height * length), np.uint8)
    return unfilter(rows.reshape(height, length), channels).reshape(height, width, channels)
