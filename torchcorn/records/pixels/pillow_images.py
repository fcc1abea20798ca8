"""Any photo through Pillow: its header, its rotation, and its colours as 8-bit grey or RGB."""

import io
import re
import zlib

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from torchcorn.errors import import_extra
from torchcorn.records.pixels.plain import png_chunks, size_problem

_HEIF_SIGNATURE = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)", re.S)
_OTHER_FORMATS = ("BMP", "GIF", "WEBP", "TIFF", "PPM", "JPEG2000", "AVIF")
_PACKED_ORIENTATION = re.compile(rb"(XML:com\.adobe\.xmp|Raw profile type exif)\0(?:\0|\x01\0[^\0]*\0[^\0]*\0)")
_MAX_TEXT_BYTES = 2**26
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(data: bytes) -> Image.Image:
    """Read the header alone. `Image.open` is kept for rare formats: its pixel limit is global, and too low."""
    if not data:
        raise ValueError("the file is empty")
    image: Image.Image
    if data.startswith(b"\xff\xd8\xff"):
        stream = io.BytesIO(data)
        image = JpegImagePlugin.JpegImageFile(stream)
        if data.endswith(bytes(64)) and data.find(b"\xff\xd9", stream.tell()) < 0:  # Pillow would decode the zeros
            raise ValueError("the file is cut short and filled up with zeros, as by a copy that broke off")
    elif data.startswith(b"\x89PNG"):
        image = _open_png(data)
    elif _HEIF_SIGNATURE.match(data):
        heif = import_extra("pillow_heif", "heic", "a HEIC photo").open_heif(io.BytesIO(data))
        _check_size(heif.size)
        return heif.to_pillow()
    else:
        Image.init()
        image = Image.open(io.BytesIO(data), formats=[name for name in _OTHER_FORMATS if name in Image.OPEN])
    _check_size(image.size)
    return image


def orientation_of(image: Image.Image) -> int:
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # viewers show a photo with broken EXIF data as it is stored
        return 1
    return orientation if orientation in _UPRIGHT else 1


def turn(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def grey_or_rgb(image: Image.Image) -> Image.Image:
    """Eight bits a channel. Like TensorFlow's decoders, this drops alpha and keeps the high byte of 16 bits."""
    image.load()
    if image.mode in ("L", "RGB"):
        return image
    if image.mode[0] in "IF":
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values lie outside 0 to {white}, so white is unknown; save it with 8 or 16 bits")
        return Image.fromarray((np.rint(values * 255) if image.mode == "F" else values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = image if image.mode in ("LA", "RGBA") else image.convert("LA" if image.mode == "1" else "RGBA")
        *colours, alpha = np.ptp(image.getextrema(), axis=1)
        if alpha and not any(colours):
            raise ValueError(
                "its picture lies only in its transparency (alpha), which is dropped; save it on a solid background"
            )
    return image.convert("L" if image.mode in ("1", "LA") else "RGB")


def _check_size(size: tuple[int, int]) -> None:
    if problem := size_problem(*size):
        raise ValueError(f"it has {problem}")


def _open_png(data: bytes) -> Image.Image:
    """Without its colour profile and compressed texts: Pillow refuses the whole picture if one is over 1 MB."""
    kept, texts, start = [], {}, 0
    for kind, body, end in png_chunks(data):
        if kind in (b"iCCP", b"zTXt") or (kind == b"iTXt" and data[body:end].partition(b"\0")[2][:1] == b"\x01"):
            kept.append(data[start : body - 8])
            start = end + 4
            if match := _PACKED_ORIENTATION.match(data, body, end):
                text = zlib.decompressobj().decompress(data[match.end() : end], _MAX_TEXT_BYTES)
                texts[match[1].decode()] = text.decode("latin-1")
    image = PngImagePlugin.PngImageFile(io.BytesIO(b"".join([*kept, data[start:]])))
    image.info.update(texts)
    return image
