"""What the files beside a set of records say about it: our manifest, or a TensorFlow Datasets folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from torchcorn.errors import InputError
from torchcorn.records.layouts.layout import Layout
from torchcorn.records.layouts.manifest import MANIFEST_NAME, names_file, origins_file, read_manifest
from torchcorn.records.photos import Resize
from torchcorn.records.sources.cache import origin_of

SPLITS = ("train", "validation", "test")
_TFDS_INFO = "dataset_info.json"
_TFDS_LABELS = ".labels.txt"
_TFDS_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MAX_SHARDS = 10**5
_PACKED_NAMES = (MANIFEST_NAME, *map(names_file, SPLITS), *map(origins_file, SPLITS))
USUAL_METADATA_NAMES = (*_PACKED_NAMES, _TFDS_INFO, f"label{_TFDS_LABELS}")


@dataclass(frozen=True)
class Listed:
    """The files that make up one split, and how many records they hold together."""

    files: tuple[Path, ...]
    count: int | None


@dataclass(frozen=True)
class Metadata:
    source: str = ""  # the name of the file that says so
    splits: dict[str, Listed] = field(default_factory=dict)
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by label feature, as its file is named
    keys: Layout = field(default_factory=Layout)  # of the image and the label
    shape: tuple[int, int, int] | None = None
    resize: Resize | None = None

    def classes_of(self, key: str) -> tuple[str, ...] | None:
        """In a file's name, TFDS writes a key's own slash as ".", and the slash that marks nesting as "-"."""
        spelling = re.compile("[-.]".join(map(re.escape, key.split("/"))))
        return next((names for stem, names in self.classes.items() if spelling.fullmatch(stem)), None)

    def whole_split(self, paths: Sequence[Path]) -> str | None:
        """The split that is exactly these files."""
        return next((name for name, listed in self.splits.items() if listed.files == tuple(paths)), None)

    def wrong_count(self, paths: Sequence[Path], count: int) -> str | None:
        """Only a stored count can show that a file was cut exactly between two records."""
        split = self.whole_split(paths)
        if split is None or self.splits[split].count in (None, count):
            return None
        return (
            f"the {split} split ends after {count:,} records, but {self.source} lists {self.splits[split].count:,}. "
            f"Restore the files or, if they were changed on purpose, remove {self.source}"
        )

    def packed_split(self, paths: Sequence[Path]) -> tuple[Path, str] | None:
        """The folder and the name of the split, if these files are exactly one that `pack` wrote."""
        split = self.whole_split(paths)
        return (paths[0].parent, split) if split and self.source == MANIFEST_NAME else None


def is_metadata(name: str) -> bool:
    return name.rpartition("/")[2] in USUAL_METADATA_NAMES or name.endswith(_TFDS_LABELS)


def read_metadata(folder: Path) -> Metadata | None:
    if manifest := read_manifest(folder):
        splits = {
            name: Listed(tuple(folder / file for file in split.files), split.count)
            for name, split in manifest.splits.items()
        }
        keys = Layout(image_key="img_raw", label_key="label")
        return Metadata(MANIFEST_NAME, splits, {"label": manifest.classes}, keys, manifest.shape, manifest.resize)
    return _read_tfds(folder)


def metadata_of(paths: Sequence[Path]) -> Metadata:
    """What is known of these files. Metadata that does not list a file says nothing about it."""
    wanted = set(paths)
    found = {
        folder / metadata.source: metadata
        for folder in dict.fromkeys(path.parent for path in paths)
        if (metadata := read_metadata(folder))
        and any(wanted.intersection(listed.files) for listed in metadata.splits.values())
    }
    first = next(iter(found.values()), Metadata())
    for path, other in found.items():
        if (other.classes, other.shape) != (first.classes, first.shape):
            raise InputError(
                f"{origin_of(next(iter(found)))} and {origin_of(path)} give different classes or image shapes, "
                "so their records cannot be read as one set. Pack the photos together."
            )
    return first


class _TfdsSplit(msgspec.Struct, rename="camel"):
    name: str
    shard_lengths: list[int] = []
    num_shards: int = 0
    filepath_template: str = _TFDS_TEMPLATE


class _TfdsInfo(msgspec.Struct, rename="camel"):
    name: str
    splits: list[_TfdsSplit]
    file_format: str = "tfrecord"
    supervised_keys: dict[str, Any] = {}


def _read_tfds(folder: Path) -> Metadata | None:
    if not (folder / _TFDS_INFO).is_file():
        return None
    try:
        # Protobuf's JSON writes 64-bit numbers as text, hence the lax decoding.
        info = msgspec.json.decode((folder / _TFDS_INFO).read_bytes(), type=_TfdsInfo, strict=False)
        splits = {split.name: _tfds_split(folder, info, split) for split in info.splits}
        keys = info.supervised_keys
        pair = [item.get("featureKey") for item in keys.get("tuple", {}).get("items", [])]
        image_key, label_key = pair if len(pair) == 2 else (keys.get("input"), keys.get("output"))
    except (ValueError, LookupError, AttributeError, TypeError):  # other libraries write files of this name too
        return None
    classes = {
        path.name.removesuffix(_TFDS_LABELS): tuple(
            line.strip() for line in path.read_text("utf-8", "backslashreplace").split("\n") if line.strip()
        )
        for path in folder.glob(f"*{_TFDS_LABELS}")
    }
    return Metadata(_TFDS_INFO, splits, classes, Layout(image_key=image_key, label_key=label_key))


def _tfds_split(folder: Path, info: _TfdsInfo, split: _TfdsSplit) -> Listed:
    shards = len(split.shard_lengths) or min(split.num_shards, _MAX_SHARDS)
    name = split.filepath_template.replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
    words = {"DATASET": info.name, "SPLIT": split.name, "FILEFORMAT": info.file_format, "NUM_SHARDS": f"{shards:05}"}
    name = re.sub(r"\{(\w+)\}", lambda match: words.get(match[1], match[0]), name)
    files = tuple(folder / name.replace("{SHARD_INDEX}", f"{index:05}") for index in range(shards))
    return Listed(files, sum(split.shard_lengths) if split.shard_lengths else None)
