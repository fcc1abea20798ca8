"""The one way a photo becomes pixels. Packing, datasets and prediction share it, so they cannot drift apart."""

import io
import os
import re
import unicodedata
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from torchcorn.errors import InputError, import_extra
from torchcorn.records.parallel import map_sharing_slow_work

Fit = Literal["stretch", "crop", "pad"]
Filter = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]

Photo = Path | bytes | Image.Image

MAX_PIXELS = 2**28  # 268 megapixels; the largest phone cameras give 200
DRAFT_MARGIN = 1.5  # a JPEG is decoded at no less than this times the target size

# Formats that we cannot read count as photos too, so that they are reported instead of passed over.
_CAMERA_RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2"}
_PHOTO_SUFFIXES = _CAMERA_RAW_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"),
    *(".heic", ".heif", ".hif", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm"),
    *(".jxl", ".psd", ".svg", ".eps", ".exr", ".dcm", ".tga", ".pcx", ".xcf"),
}
_JUNK_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|....ftyp(hei[cx]|avif)", re.S)
_HEIF_SIGNATURE = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)", re.S)
_PLAIN_PNG_HEADER = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR(....)(....)\x08[\0\x02]", re.S)
_PNG_EXTRAS = re.compile(rb"eXIf|exif|\.xmp|tRNS")
_OTHER_FORMATS = ("BMP", "GIF", "WEBP", "TIFF", "PPM", "JPEG2000", "AVIF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Resize(msgspec.Struct, frozen=True):
    """How photos become a model's input. `crop` takes the centre; `pad` centres the photo on black."""

    height: Annotated[int, msgspec.Meta(ge=1)]
    width: Annotated[int, msgspec.Meta(ge=1)]
    channels: int = 3
    fit: Fit = "stretch"
    filter: Filter = "bicubic"
    draft: bool = False  # let the JPEG decoder do part of the shrinking: faster, but other pixels than the PNG's
    upright: bool = True  # apply the EXIF rotation, which the original script ignores


def load_photo(source: Photo, resize: Resize | None, upright: bool = True) -> np.ndarray:
    """Decode a file, its bytes or a PIL image to uint8 HWC pixels.

    Without `resize` it keeps its size, is grey or RGB as stored, and `upright` says whether EXIF turns it.
    """
    name = "Encoded image" if isinstance(source, bytes) else "PIL image" if isinstance(source, Image.Image) else source
    try:
        if resize and resize.channels not in _MODES:
            raise ValueError(f"the model takes {resize.channels} channels, which no photo has; give it records")
        if isinstance(source, Image.Image):
            return _pixels(_decode(source.copy(), resize, upright))
        data = source if isinstance(source, bytes) else _read(source)
        if (pixels := _plain_png(data)) is not None:
            return pixels if resize is None else resize_pixels(pixels, resize)
        image = _decode(_open(data), resize, upright)
    except UnidentifiedImageError as error:
        raise InputError(f"{name}: not in an image format that can be read; save it as JPEG or PNG") from error
    except Exception as error:  # on damaged files, Pillow's decoders raise errors of almost every type
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or error}") from error
    return _pixels(image)


def resize_pixels(pixels: np.ndarray, resize: Resize) -> np.ndarray:
    """Treat uint8 HWC pixels as `load_photo` treats a photo."""
    if pixels.shape == (resize.height, resize.width, resize.channels):
        return pixels
    if pixels.shape[2] == resize.channels not in (1, 3):
        grey = msgspec.structs.replace(resize, channels=1)
        return np.dstack([resize_pixels(band, grey) for band in np.dsplit(pixels, resize.channels)])
    return _pixels(_decode(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), resize))


def load_photos(paths: Iterable[Photo], resize: Resize | None) -> Generator[np.ndarray | InputError, None, None]:
    """Load photos on every core, a few ahead. Yields each one's pixels or its error, in the order given."""

    def attempt(path: Photo) -> np.ndarray | InputError:
        try:
            return load_photo(path, resize)
        except InputError as error:
            return InputError(str(error))  # without the traceback, which holds on to the file's bytes

    return map_sharing_slow_work(attempt, paths, chunk=8 if resize else 1)


def photo_files(folder: Path) -> list[Path]:
    """Every photo in and below `folder`, in the same order on every machine. Hidden files and litter are left out."""

    def walk(parent: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        real = parent.resolve()
        if real in ancestors:  # a link back up the tree
            return
        for entry in visible_entries(parent):
            if entry.is_dir():
                yield from walk(parent / entry.name, ancestors | {real})
            elif is_photo(entry):
                yield parent / entry.name

    return list(walk(Path(folder), frozenset()))


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries, sorted by name, without hidden ones and those that operating systems leave behind."""
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _JUNK_NAMES]
    return sorted(kept, key=lambda entry: (unicodedata.normalize("NFC", entry.name), entry.name))


def is_photo(entry: os.DirEntry[str]) -> bool:
    """Whether a file is meant as a photo, going by its suffix or else by its first bytes."""
    if entry.name[entry.name.rfind(".") :].lower() in _PHOTO_SUFFIXES:
        return entry.is_file() or entry.is_symlink()
    if not entry.is_file() or not os.access(entry, os.R_OK):
        return False
    with Path(entry).open("rb") as file:
        return _SIGNATURE.match(file.read(12)) is not None


def _pixels(image: Image.Image) -> np.ndarray:
    return np.frombuffer(bytearray(image.tobytes()), np.uint8).reshape(image.height, image.width, -1)


def _read(path: Path) -> bytes:
    name = os.fspath(path)
    if name[-4:].lower() in _CAMERA_RAW_SUFFIXES:  # Pillow would read the thumbnail inside, and say nothing
        raise ValueError("camera raw files cannot be read; export it as JPEG or PNG")
    with io.FileIO(name) as file:
        return file.readall()


def _plain_png(data: bytes) -> np.ndarray | None:
    """An 8-bit grey or RGB PNG with no rotation. On small ones, Pillow's set-up costs far more than the decoding."""
    header = _PLAIN_PNG_HEADER.match(data)
    if not header or _PNG_EXTRAS.search(data, 0, data.find(b"IDAT")):
        return None
    from imagecodecs import SpngError, spng_decode

    width, height = int.from_bytes(header[1]), int.from_bytes(header[2])
    _check_pixels(width, height)
    try:
        return spng_decode(data).reshape(height, width, -1)
    except SpngError:
        return None  # Pillow either reads it or says why not


def _open(data: bytes) -> Image.Image:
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
        image = PngImagePlugin.PngImageFile(io.BytesIO(data))
    elif _HEIF_SIGNATURE.match(data):
        heif = import_extra("pillow_heif", "heic", "a HEIC photo").open_heif(io.BytesIO(data))
        _check_pixels(*heif.size)
        return heif.to_pillow()
    else:
        Image.init()
        image = Image.open(io.BytesIO(data), formats=[name for name in _OTHER_FORMATS if name in Image.OPEN])
    _check_pixels(*image.size)
    return image


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}x{height} pixels is over the limit of {MAX_PIXELS // 10**6} megapixels")


def _decode(image: Image.Image, resize: Resize | None, upright: bool = True) -> Image.Image:
    if image.format == "TIFF":
        image.load()  # Pillow turns a TIFF upright as it loads
    orientation = _orientation(image) if (resize.upright if resize else upright) else 1
    sideways = orientation >= 5
    width, height = image.size[::-1] if sideways else image.size
    if resize is None:
        return _turn(_grey_or_rgb(image), orientation)

    (kept_width, kept_height), size = _fit(width, height, resize)
    scale = 1.0
    shrink = int(min(kept_width / size[0], kept_height / size[1]) / DRAFT_MARGIN)
    if resize.draft and shrink >= 2:
        stored_width = image.width
        if drafted := image.draft(None, (image.width // shrink, image.height // shrink)):
            scale = drafted[1][2] / stored_width
    image = _turn(_grey_or_rgb(image), orientation)

    # A draft rounds its size up, and turning may bring that spare fraction of a pixel to the left or the top.
    left = (width - kept_width) // 2 * scale + (image.width - width * scale if orientation in (2, 3, 6, 7) else 0)
    top = (height - kept_height) // 2 * scale + (image.height - height * scale if orientation in (3, 4, 7, 8) else 0)
    box = (left, top, left + kept_width * scale, top + kept_height * scale)
    if image.size != size or box != (0, 0, *size):
        image = image.resize(size, Image.Resampling[resize.filter.upper()], box)

    mode = _MODES[resize.channels]
    if image.mode != mode:
        image = image.convert(mode)
    if size == (resize.width, resize.height):
        return image
    canvas = Image.new(mode, (resize.width, resize.height), "black")
    canvas.paste(image, ((resize.width - size[0]) // 2, (resize.height - size[1]) // 2))
    return canvas


def _fit(width: int, height: int, resize: Resize) -> tuple[tuple[int, int], tuple[int, int]]:
    """The extent of the photo that is kept, and the size that it takes, each as (width, height)."""
    if resize.fit == "crop":
        scale = min(width / resize.width, height / resize.height)
        return _scaled(resize.width, resize.height, scale), (resize.width, resize.height)
    if resize.fit == "pad":
        scale = min(resize.width / width, resize.height / height)
        return (width, height), _scaled(width, height, scale)
    return (width, height), (resize.width, resize.height)


def _scaled(width: int, height: int, scale: float) -> tuple[int, int]:
    return max(1, int(width * scale + 0.5)), max(1, int(height * scale + 0.5))


def _orientation(image: Image.Image) -> int:
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # viewers show a photo with broken EXIF data as it is stored
        return 1
    return orientation if orientation in _UPRIGHT else 1


def _turn(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def _grey_or_rgb(image: Image.Image) -> Image.Image:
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
    image.info.pop("transparency", None)
    return image.convert("L" if image.mode in ("1", "LA") else "RGB")
