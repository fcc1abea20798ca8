"""Some of the user's images, for `--data`: from records, sets of arrays or photos, with labels where they have any."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchcorn.data.dataset import TFRecordDataset
from torchcorn.data.opening import open_records
from torchcorn.data.samples import evenly_spaced
from torchcorn.errors import InputError
from torchcorn.importing.preparation import Image
from torchcorn.packing.kinds import read_source
from torchcorn.packing.label_files.label_columns import LabelOptions
from torchcorn.recipe.settings import Data
from torchcorn.records.layouts.layout import Layout
from torchcorn.records.layouts.options import NoLabels
from torchcorn.records.photos import Resize, load_photo, load_photos, photo_files, resize_pixels
from torchcorn.records.sources.locate import find_splits, holds_records
from torchcorn.spelling import recipe_keys

_MOST_VALUES = 2**25


@dataclass(frozen=True)
class TrialData:
    pixels: Callable[[Resize], Tensor]  # uint8 NCHW.
    shape: Image | None  # As the images are stored, where they are of one size.
    labels: np.ndarray | None = None
    classes: tuple[str, ...] | None = None
    problem: str = ""  # Why there are no labels.


@recipe_keys()
def open_trial_data(source: str | os.PathLike[str], settings: Data, wanted: Image | None) -> TrialData:
    """From 1,000 large images to 10,000 small ones, spread over the labels. `wanted` is the graph's shape, if known."""
    most = int(np.clip(_MOST_VALUES // math.prod(wanted or (224, 224, 3)), 1000, 10_000))
    return _records(source, settings, wanted, most) if holds_records(source) else _photos(Path(source), settings, most)


def _chosen(labels: np.ndarray, most: int) -> np.ndarray:
    return np.argsort(labels, kind="stable")[evenly_spaced(len(labels), most)]


def _records(source: str | os.PathLike[str], settings: Data, wanted: Image | None, most: int) -> TrialData:
    split = next(name for name in ("test", "validation", "train") if name in find_splits(source))
    resize = Resize(*(wanted or (128, 128, 3)))

    def opened(labelled: bool) -> TFRecordDataset:
        if wanted:  # Raw bytes do not state their shape, and the graph's is the likeliest.
            with suppress(InputError):
                return open_records(source, split, settings, resize, Layout(shape=wanted), labelled)
        return open_records(source, split, settings, resize, None, labelled)

    try:
        dataset, problem = opened(True), ""
    except NoLabels as error:
        dataset, problem = opened(False), str(error)
    chosen = _chosen(dataset.labels, most)
    pixels = cache(lambda resize: dataset.for_model(resize).gather(chosen)[0])
    classes = None if dataset.classes is None else tuple(dataset.classes)
    return TrialData(pixels, dataset.shape, None if problem else dataset.labels[chosen], classes, problem)


def _photos(folder: Path, settings: Data, most: int) -> TrialData:
    columns = (None if column is None else str(column) for column in (settings.label_column, settings.group_column))
    options = LabelOptions(
        Path(settings.labels) if settings.labels else None, next(columns), settings.decimal, next(columns)
    )
    try:
        found = read_source(folder, Path(os.devnull), options, settings.skip_bad)
    except InputError as error:
        if not folder.is_dir() or not (files := photo_files(folder)):
            raise
        chosen = [files[position] for position in evenly_spaced(len(files), most)]
        return TrialData(_loader(chosen), _common_shape(chosen), problem=str(error))
    entries = [entry for entry in found.entries if entry.split == "test"] or found.entries
    numbers = {name: number for number, name in enumerate(found.classes)}
    labels = np.array([numbers[entry.class_name] for entry in entries])
    images = [entries[position].image for position in _chosen(labels, most)]
    shape = found.shape or _common_shape(images)
    return TrialData(_loader(images), shape, labels[_chosen(labels, most)], tuple(found.classes))


def _common_shape(photos: list) -> Image | None:
    shapes = {load_photo(photos[position], None).shape for position in evenly_spaced(len(photos), 8)}
    return shapes.pop() if len(shapes) == 1 else None


def _loader(images: list) -> Callable[[Resize], Tensor]:
    @cache
    def load(resize: Resize) -> Tensor:
        is_arrays = isinstance(images[0], np.ndarray)
        loaded = [resize_pixels(image, resize) for image in images] if is_arrays else list(load_photos(images, resize))
        for error in (each for each in loaded if isinstance(each, InputError)):
            raise error
        return torch.from_numpy(np.array(loaded)).permute(0, 3, 1, 2)

    return load
