"""What `pack` knows and records do not hold: class names, the image shape, and each record's photo and sample."""

from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from torchcorn.errors import InputError
from torchcorn.records.photos import Resize

MANIFEST_NAME = "manifest.json"
MANIFEST_FORMAT = "torchcorn-records"
MANIFEST_VERSION = 2

Encoding = Literal["raw", "jpeg", "png"]
Basis = Literal["names", "folders", "sheet", "group"]
_Stored = TypeVar("_Stored")
_Extent = Annotated[int, msgspec.Meta(ge=1)]
# Packing again deletes the files that a manifest lists, so they can only be records in its own folder.
_SplitName = Annotated[str, msgspec.Meta(pattern=r"^\w+$")]
_RecordFileName = Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.tfrecords?[\w.-]*$")]


class Split(msgspec.Struct, frozen=True):
    """One split's files, named relative to the manifest, in record order."""

    files: tuple[_RecordFileName, ...]
    count: int
    class_counts: tuple[int, ...] = ()


class Shares(msgspec.Struct, frozen=True):
    """How the splits were asked for. Version 1 did not store this, and reads as the defaults."""

    test: float = 0.3
    validation: float = 0.0
    seed: int = 0


class Origins(msgspec.Struct, frozen=True):
    """Where the records come from, in their order. Within one pack, equal names mean the same sample or lot."""

    samples: list[str]  # The physical sample. Its shots have one label. An independent photo is its own sample.
    lots: list[str]  # What no split may divide: the sample, unless a wider group was given.
    digests: list[int] = []  # Of each photo's file: the first 8 bytes of its SHA-256, little-endian. Not in version 1.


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
    group: str | None = None
    group_column: str | None = None
    samples_from: Basis | None = None  # None where the photos were taken as independent
    quantity: str | None = None  # the heading of the label column, such as "Moisture (%)"
    shares: Shares = Shares()
    splits: dict[_SplitName, Split]


class _Header(msgspec.Struct):
    format: str
    version: int


def read_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, or None where it has none or another program wrote the file of that name."""
    path = Path(folder) / MANIFEST_NAME
    if not path.is_file() or MANIFEST_FORMAT.encode() not in path.read_bytes():
        return None
    if (version := _read(path, _Header).version) > MANIFEST_VERSION:
        raise InputError(f"{path} has format version {version}, which is too new. Upgrade torchcorn.")
    manifest = _read(path, Manifest)
    return replace(manifest, samples_from="group") if version == 1 and manifest.group else manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    _write(folder / MANIFEST_NAME, manifest, indent=2)


def names_file(split: str) -> str:
    return f"{split}.names.json"


def origins_file(split: str) -> str:
    return f"{split}.samples.json"


def read_names(folder: Path, split: str) -> list[str] | None:
    """Each record's photo, as a path with forward slashes below the source. None where no names were stored."""
    path = Path(folder) / names_file(split)
    return _read(path, list[str]) if path.is_file() else None


def read_stored_origins(folder: Path, split: str) -> Origins:
    """Version 2 only; `packing.shots.read_origins` reads either."""
    return _read(Path(folder) / origins_file(split), Origins)


def write_names(folder: Path, split: str, names: list[str]) -> None:
    _write(folder / names_file(split), names)


def write_origins(folder: Path, split: str, origins: Origins) -> None:
    _write(folder / origins_file(split), origins)


def _read(path: Path, kind: type[_Stored]) -> _Stored:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        raise InputError(f"{path} is missing. Copy it along with the records, or pack again.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged ({error}). Pack again into a new folder.") from error


def _write(path: Path, content: object, indent: int = 0) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(content), indent=indent) + b"\n")
