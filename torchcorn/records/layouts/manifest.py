"""What `pack` knows and records do not hold: class names, the image shape, and the file behind each record."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from torchcorn.errors import InputError
from torchcorn.records.photos import Resize

MANIFEST_NAME = "manifest.json"
MANIFEST_FORMAT = "torchcorn-records"
MANIFEST_VERSION = 1

Encoding = Literal["raw", "jpeg", "png"]
_Extent = Annotated[int, msgspec.Meta(ge=1)]
# Packing again deletes the files that a manifest lists, so they can only be records in its own folder.
_SplitName = Annotated[str, msgspec.Meta(pattern=r"^\w+$")]
_RecordFileName = Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.tfrecords?[\w.-]*$")]


class Split(msgspec.Struct, frozen=True):
    """One split's files, named relative to the manifest, in record order."""

    files: tuple[_RecordFileName, ...]
    count: int
    class_counts: tuple[int, ...] = ()


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The content of manifest.json. A record's label is its position in `classes`."""

    format: str = MANIFEST_FORMAT
    version: int = MANIFEST_VERSION
    classes: tuple[str, ...]
    shape: tuple[_Extent, _Extent, _Extent]  # height, width, channels
    resize: Resize
    encoding: Encoding = "raw"
    one_hot: bool = False
    gzip: bool = False
    group: str | None = None  # the pattern that kept each sample's shots together
    splits: dict[_SplitName, Split]


class _Header(msgspec.Struct):
    format: str
    version: int


def read_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, or None where it has none or another program wrote the file of that name."""
    path = Path(folder) / MANIFEST_NAME
    data = path.read_bytes() if path.is_file() else b""
    if MANIFEST_FORMAT.encode() not in data:
        return None
    try:
        version = msgspec.json.decode(data, type=_Header).version
        if version <= MANIFEST_VERSION:
            return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged ({error}). Pack again into a new folder.") from error
    raise InputError(
        f"{path} has format version {version}; this torchcorn reads {MANIFEST_VERSION}. Upgrade torchcorn."
    )


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_NAME).write_bytes(msgspec.json.format(msgspec.json.encode(manifest), indent=2) + b"\n")


def names_file(split: str) -> str:
    return f"{split}.names.json"


def read_names(folder: Path, split: str) -> list[str] | None:
    """Each record's photo, as a path with forward slashes below the source. None where no names were stored."""
    path = Path(folder) / names_file(split)
    if not path.is_file():
        return None
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[str])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged ({error}). Pack again.") from error


def write_names(folder: Path, split: str, names: list[str]) -> None:
    (folder / names_file(split)).write_bytes(msgspec.json.format(msgspec.json.encode(names), indent=0) + b"\n")
