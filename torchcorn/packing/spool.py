"""Converts every image once, into a scratch file: the split can be made only when bad files and copies are known."""

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from torchcorn.errors import InputError
from torchcorn.packing.entries import Entry, refuse_or_skip
from torchcorn.records.layouts.manifest import Encoding
from torchcorn.records.parallel import map_sharing_slow_work
from torchcorn.records.photos import Resize, expect_photos, load_photo, read_photo, resize_pixels
from torchcorn.terminal import progress

_SAVE_OPTIONS = {"jpeg": {"quality": 95, "subsampling": 0}, "png": {"compress_level": 3}}
_PROGRESS_STEPS = 500


EarlierSplit = Callable[[np.ndarray, int], str]  # of an image's packed pixels and its source digest


class Spooled(NamedTuple):
    entry: Entry
    digest: bytes  # of the pixels, so a copy is known under any name or metadata
    source_digest: int  # of the file's bytes, so a photo is known at any size
    offset: int
    size: int
    earlier_split: str


def write_spool(
    path: Path,
    entries: Sequence[Entry],
    resize: Resize,
    encoding: Encoding,
    skip_bad: bool,
    earlier_split: EarlierSplit | None,
) -> list[Spooled]:
    def convert(entry: Entry) -> tuple[bytes, bytes, int, str] | str:
        image = entry.image
        try:
            if isinstance(image, np.ndarray):
                source, pixels = image.tobytes(), resize_pixels(image, resize)
            else:
                source = read_photo(image)
                pixels = load_photo(source, resize, name=image)
        except InputError as error:
            return str(error)
        raw = pixels.tobytes()
        data = raw if encoding == "raw" else _encode(pixels, encoding)
        source_digest = int.from_bytes(hashlib.sha256(source).digest()[:8], "little")
        split = earlier_split(pixels, source_digest) if earlier_split else ""
        return data, hashlib.sha256(raw).digest()[:16], source_digest, split

    expect_photos(len(entries))
    chunk = min(8, max(1, 2**20 // (resize.height * resize.width * resize.channels)))
    step = max(1, len(entries) // _PROGRESS_STEPS)
    spooled, problems, offset = [], [], 0
    with (
        path.open("wb", buffering=1 << 20) as file,
        progress("Packing", len(entries)) as advance,
        closing(map_sharing_slow_work(convert, entries, chunk)) as results,
    ):
        for done, (entry, result) in enumerate(zip(entries, results, strict=True), 1):
            if isinstance(result, str):
                problems.append(result)
            else:
                data, digest, source_digest, split = result
                spooled.append(Spooled(entry, digest, source_digest, offset, len(data), split))
                offset += file.write(data)
            if done % step == 0:
                advance(step)
    refuse_or_skip("Files that cannot be read", problems, skip_bad)
    return spooled


def read_spool(path: Path, entries: Iterable[Spooled]) -> Iterator[bytes]:
    with path.open("rb") as file:
        for entry in entries:
            file.seek(entry.offset)
            yield file.read(entry.size)


def _encode(pixels: np.ndarray, encoding: Encoding) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(
        buffer, encoding, **_SAVE_OPTIONS[encoding]
    )
    return buffer.getvalue()
