"""What `predict` is asked about, as batches of named pixels: photos, folders, records, bytes and PIL images."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import IOBase
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from torchcorn.data.dataset import TFRecordDataset
from torchcorn.data.opening import check_takes_photos, data_keys, open_for
from torchcorn.data.samples import batch_size_for, image_shape, record_name
from torchcorn.errors import InputError
from torchcorn.evaluation.held_out import later_settings
from torchcorn.packing.folders import samples_in_sheets
from torchcorn.packing.shots import samples_of
from torchcorn.records.photos import Resize, load_photos, photo_files
from torchcorn.records.sources.locate import find_groups, holds_records
from torchcorn.records.sources.naming import split_pattern
from torchcorn.runs.card import RunInfo

Picture = bytes | bytearray | memoryview | Image.Image
Input = str | os.PathLike[str] | Picture
Photo = Path | bytes | Image.Image


@dataclass(frozen=True)
class Piece:
    """Some of the images, in order."""

    rows: list[int]  # Their places among `names`.
    pixels: Tensor | None  # uint8 NCHW; None where none could be read.
    problems: Sequence[str] = ()


@dataclass(frozen=True)
class Photos:
    names: list[str]
    photos: list[Photo]
    sheets: dict[Path, Path | None]  # The folders, each with the label file that is named for it.
    resize: Resize

    def pieces(self) -> Iterator[Piece]:
        loaded = enumerate(load_photos(self.photos, self.resize))
        while batch := list(islice(loaded, batch_size_for((self.resize.height, self.resize.width)))):
            good = {row: pixels for row, pixels in batch if not isinstance(pixels, InputError)}
            problems = [
                str(error) if isinstance(self.photos[row], Path) else f"{self.names[row]}: {error}"
                for row, error in batch
                if row not in good
            ]
            stacked = torch.from_numpy(np.stack(list(good.values()))).permute(0, 3, 1, 2) if good else None
            yield Piece(list(good), stacked, problems)

    def samples(self, group: str | None) -> list[str]:
        files = [photo for photo in self.photos if isinstance(photo, Path)]
        stated: dict[Path, str] = {}
        for folder, sheet in self.sheets.items():
            stated |= samples_in_sheets(folder, sheet)
        found = iter(samples_of(files, group, stated))
        pairs = zip(self.photos, self.names, strict=True)
        return [next(found) if isinstance(photo, Path) else name for photo, name in pairs]


@dataclass(frozen=True)
class Records:
    names: list[str]
    dataset: TFRecordDataset

    def pieces(self) -> Iterator[Piece]:
        size = batch_size_for(image_shape(self.dataset))
        for number, (pixels, _) in enumerate(self.dataset.batches(size)):
            yield Piece(list(range(number * size, number * size + len(pixels))), pixels)

    def samples(self, group: str | None) -> list[str]:
        manifest = self.dataset.manifest
        if manifest and (manifest.samples_from or (manifest.version > 1 and not group)) and self.dataset.origins:
            return self.dataset.origins.samples
        return samples_of(self.names, group) if self.dataset.names else self.names


def open_inputs(given: Input | Iterable[Input], info: RunInfo, overrides: list[str]) -> list[Photos | Records]:
    """All the photos, then each set of records. Every split of a folder of records counts, and no label is read."""
    card = info.card
    sources = [given] if isinstance(given, str | os.PathLike | Picture | np.ndarray | Tensor | IOBase) else list(given)
    if not sources:
        raise InputError("Name at least one photo, folder or file of records.")
    names: list[str] = []
    photos: list[Photo] = []
    folders: list[Path] = []
    addresses: list[str] = []
    for number, source in enumerate(sources):
        if isinstance(source, Picture):
            names.append(f"image {number}")
            photos.append(source if isinstance(source, Image.Image) else bytes(source))
            continue
        if not isinstance(source, str | os.PathLike):
            raise InputError(
                f"`predict` takes paths, encoded bytes and PIL images, not {type(source).__name__}. "
                "For an open file, pass its read(). For an array, use PIL.Image.fromarray or `torchcorn.load`."
            )
        for is_records, matches in groupby(_matches(os.fspath(source)), holds_records):
            if is_records:
                addresses += matches
                continue
            paths = list(map(Path, matches))
            found = [photo for path in paths for photo in (photo_files(path) if path.is_dir() else [path])]
            if not found:
                raise InputError(f"{source} holds no photos or records.")
            names += map(str, found)
            photos += found
            folders += filter(Path.is_dir, paths)
    if photos:
        check_takes_photos(card.resize)
    if not addresses and data_keys(overrides) - {"group", "labels"}:
        raise InputError("For photos, `predict` can set only data.group and data.labels. Other keys describe records.")
    if "labels" in data_keys(overrides) and not folders:
        raise InputError("A label file names the samples in a folder of photos. Give that folder.")
    named = {folder: later_settings(info, folder, overrides).labels for folder in folders}
    is_typed = "labels" in data_keys(overrides)
    sheets = {folder: Path(x) if x and (is_typed or Path(x).exists()) else None for folder, x in named.items()}
    inputs: list[Photos | Records] = [Photos(names, photos, sheets, card.resize)] if photos else []
    for group in find_groups(addresses) if addresses else ():
        settings = later_settings(info, group.source, overrides)
        dataset = open_for(card, group.complete(), None, settings, labelled=False).for_model(card.resize)
        inputs.append(Records([record_name(dataset, record) for record in range(len(dataset))], dataset))
    return inputs


def _matches(address: str) -> list[str]:
    """Windows shells leave patterns to the program."""
    if "://" in address or Path(address).exists():
        return [address]
    if matches := sorted(glob.glob("".join(split_pattern(address, os.path.isdir)))):  # noqa: PTH207
        return matches
    raise InputError(f"{address} does not exist.")
