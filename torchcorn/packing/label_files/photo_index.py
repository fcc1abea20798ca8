"""Finds photos by their names as people type them in a label file."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torchcorn.packing.classes import portable_name
from torchcorn.packing.shots import less_shot, less_suffix, less_view

PHOTO_SUFFIX = re.compile(r"\.(jpe?g|png|bmp|gif|webp|tiff?|hei[cf]|avif)$", re.I)
# What differs between S-01 and S1, or between 007 and the 7 that a spreadsheet makes of it.
_PADDING = re.compile(r"(?<=[^\W\d_])[ _#-]*0*(?=\d)|(?<![^/])0+(?=\d)")


class PhotoIndex:
    """Knows each key in any case, with or without its folders. A key is a photo, a series of shots or a folder."""

    def __init__(self, photos: Sequence[str], keys: Sequence[str] | None = None) -> None:
        self.names_photos = keys is None
        self.photos: dict[str, list[str]] = defaultdict(list)
        for photo, key in zip(photos, keys or photos, strict=True):
            self.photos[key].append(photo)
        self._keys: dict[str, list[str]] = defaultdict(list)
        self._folders: set[str] = set()
        for key in self.photos:
            whole = _PADDING.sub("", folded(key))
            self._folders.update(whole.split("/")[:-1])
            for spelling in {*_tails(whole), *_tails(less_suffix(whole) if self.names_photos else whole)}:
                self._keys[spelling].append(key)

    def find(self, text: str) -> list[str]:
        """The keys that fit. Leading folders that the source lacks, such as another machine's, are dropped."""
        text = portable_name(text)
        if text and text in self.photos:
            return [text]
        text = text.replace("\\", "/")
        may_be_date = text[:1].isdigit() and not PHOTO_SUFFIX.search(text)  # 1/2/24 is not the photo 24.jpg
        for tail in _tails(_PADDING.sub("", folded(text))):
            if found := self._keys.get(tail):
                return [text] if text in found else found
            if may_be_date or tail.rpartition("/")[0] in self._folders:
                break
        return []

    def names_in(self, cell: str, word: str) -> list[str]:
        """The names that fit: the cell; its number after the `word` above it, as Sample 12; or a list of shots."""
        number = cell.removesuffix(".0")  # as pandas writes whole numbers
        for name in (cell, number, f"{word} {number}") if number.isdigit() else (cell,):
            if self.find(name):
                return [name]
        for separator in (r"\s*[;,\n]\s*", r"\s+") if self.names_photos else ():
            parts = list(filter(None, re.split(separator, cell)))
            if len(parts) > 1 and all(not part.isdigit() and self.find(part) for part in parts):
                return parts
        return []


def photo_indexes(photos: Sequence[str]) -> Iterator[PhotoIndex]:
    """What the rows of a label file may name: photos, a10 for a10_3.jpg, folders, or a10 for a10_top_3.jpg."""

    def shorter(stems: list[str]) -> list[str]:
        return [key or stem for key, stem in zip(less_shot(stems), stems, strict=True)]

    yield PhotoIndex(photos)
    yield PhotoIndex(photos, series := shorter(list(map(less_suffix, photos))))
    yield PhotoIndex(photos, [photo.rpartition("/")[0] for photo in photos])
    yield PhotoIndex(photos, shorter(series))
    yield PhotoIndex(photos, shorter(list(map(less_view, photos))))


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _tails(path: str) -> Iterator[str]:
    """a/b/c, then b/c, then c."""
    while path:
        yield path
        path = path.partition("/")[2]
