"""The one way a photo becomes pixels. Packing, datasets and prediction share it, so they cannot drift apart."""

import io
import os
import re
import unicodedata
from collections.abc import Generator, Iterable, Iterator
from operator import length_hint
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from PIL import Image, UnidentifiedImageError

from torchcorn.errors import InputError
from torchcorn.records.parallel import map_sharing_slow_work
from torchcorn.records.pixels.pillow_images import grey_or_rgb, open_image, orientation_of, turn
from torchcorn.records.pixels.plain import decode_plain, lacks_orientation, unfiltering
from torchcorn.records.pixels.resampling import Picture, as_array, as_image, resample, resizing

Fit = Literal["stretch", "crop", "pad"]
Filter = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]

Photo = Path | bytes | Image.Image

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
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Resize(msgspec.Struct, frozen=True):
    """How photos become a model's input. `crop` takes the centre; `pad` centres the photo on black."""

    height: Annotated[int, msgspec.Meta(ge=1)]
    width: Annotated[int, msgspec.Meta(ge=1)]
    channels: int = 3
    fit: Fit = "stretch"
    filter: Filter = "bicubic"
    draft: bool = False  # let the JPEG decoder do part of the shrinking: faster, but other pixels than the PNG's
    upright: bool = True  # apply the EXIF rotation, which the original script ignores


def load_photo(source: Photo, resize: Resize | None, upright: bool = True, name: object = None) -> np.ndarray:
    """Decode a file, its bytes or a PIL image to uint8 HWC pixels. Errors call it `name`.

    Without `resize` it keeps its size, is grey or RGB as stored, and `upright` says whether EXIF turns it.
    """
    if not isinstance(source, bytes | Image.Image):
        source, name = read_photo(source), source
    name = name or ("Encoded image" if isinstance(source, bytes) else "PIL image")
    try:
        if resize and resize.channels not in _MODES:
            raise ValueError(f"the model takes {resize.channels} channels, which no photo has; give it records")
        upright = resize.upright if resize else upright
        if isinstance(source, Image.Image):
            return _decode(source.copy(), resize, upright)
        pixels = _decode_quickly(source, upright, draft=bool(resize and resize.draft))
        if pixels is None:
            return _decode(open_image(source), resize, upright)
        return pixels if resize is None else resize_pixels(pixels, resize)
    except UnidentifiedImageError as error:
        raise InputError(f"{name}: not in an image format that can be read; save it as JPEG or PNG") from error
    except Exception as error:  # on damaged files, Pillow's decoders raise errors of almost every type
        raise InputError(f"{name}: {error}") from error


def read_photo(path: Path) -> bytes:
    name = os.fspath(path)
    if name[-4:].lower() in _CAMERA_RAW_SUFFIXES:  # Pillow would read the thumbnail inside, and say nothing
        raise InputError(f"{name}: camera raw files cannot be read; export it as JPEG or PNG")
    try:
        with io.FileIO(name) as file:
            return file.readall()
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from error


def resize_pixels(pixels: np.ndarray, resize: Resize) -> np.ndarray:
    """Treat uint8 HWC pixels as `load_photo` treats a photo."""
    if pixels.shape == (resize.height, resize.width, resize.channels):
        return pixels
    if pixels.shape[2] == resize.channels not in (1, 3):
        grey = msgspec.structs.replace(resize, channels=1)
        return np.dstack([resize_pixels(band, grey) for band in np.dsplit(pixels, resize.channels)])
    height, width, channels = pixels.shape
    return _fitted(pixels[..., : 3 if channels >= 3 else 1], resize, width, height)


def expect_photos(count: int) -> None:
    """Say how many photos are about to be loaded, so that a large job starts on the compiled loops."""
    resizing.expected = unfiltering.expected = count


def load_photos(paths: Iterable[Photo], resize: Resize | None) -> Generator[np.ndarray | InputError, None, None]:
    """Load photos on every core, a few ahead. Yields each one's pixels or its error, in the order given."""

    def attempt(path: Photo) -> np.ndarray | InputError:
        try:
            return load_photo(path, resize)
        except InputError as error:
            return InputError(str(error))  # without the traceback, which holds on to the file's bytes

    expect_photos(length_hint(paths))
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


def _decode_quickly(data: bytes, upright: bool, draft: bool) -> np.ndarray | None:
    is_jpeg = data.startswith(b"\xff\xd8")
    if is_jpeg and draft:
        return None
    is_unturned = not upright or lacks_orientation(data) or (is_jpeg and orientation_of(open_image(data)) == 1)
    return decode_plain(data) if is_unturned else None


def _decode(image: Image.Image, resize: Resize | None, upright: bool) -> np.ndarray:
    if image.format == "TIFF":
        image.load()  # Pillow turns a TIFF upright as it loads
    orientation = orientation_of(image) if upright else 1
    if resize is None:
        return as_array(turn(grey_or_rgb(image), orientation))
    if resize.channels == 4 and image.has_transparency_data and not resize.draft:  # 0.1.0 drafted, and dropped alpha
        return resize_pixels(as_array(turn(image.convert("RGBA"), orientation)), resize)

    width, height = image.size[::-1] if orientation >= 5 else image.size
    (kept_width, kept_height), size = _fit(width, height, resize)
    scale = 1.0
    shrink = int(min(kept_width / size[0], kept_height / size[1]) / DRAFT_MARGIN)
    if resize.draft and shrink >= 2:
        stored_width = image.width
        if drafted := image.draft(None, (image.width // shrink, image.height // shrink)):
            scale = drafted[1][2] / stored_width
    image = turn(grey_or_rgb(image), orientation)
    # A draft rounds its size up, and turning may bring that spare fraction of a pixel to the left or the top.
    left = image.width - width * scale if orientation in (2, 3, 6, 7) else 0
    top = image.height - height * scale if orientation in (3, 4, 7, 8) else 0
    return _fitted(image, resize, width, height, scale, (left, top))


def _fitted(
    picture: Picture, resize: Resize, width: int, height: int, scale: float = 1, corner: tuple[float, float] = (0, 0)
) -> np.ndarray:
    """Resize a photo of this width and height, which `picture` shows at `scale` from `corner` on."""
    (kept_width, kept_height), size = _fit(width, height, resize)
    left, top = (width - kept_width) // 2 * scale + corner[0], (height - kept_height) // 2 * scale + corner[1]
    pixels = resample(picture, size, (left, top, left + kept_width * scale, top + kept_height * scale), resize.filter)
    if pixels.shape == (resize.height, resize.width, resize.channels):
        return pixels
    canvas = Image.new(_MODES[resize.channels], (resize.width, resize.height), "black")
    canvas.paste(as_image(pixels), ((resize.width - size[0]) // 2, (resize.height - size[1]) // 2))
    return as_array(canvas)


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
