"""Records as a model sees them: uint8 pixels, targets in its class order or the user's units, and their samples."""

import logging
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from torchcorn.data.dataset import TFRecordDataset
from torchcorn.errors import InputError, some_of
from torchcorn.packing.entries import Entry, Source
from torchcorn.packing.shots import find_origins
from torchcorn.packing.split import group_keys
from torchcorn.records.layouts.class_names import class_value, order_classes
from torchcorn.records.layouts.manifest import Origins
from torchcorn.runs.card import ModelCard

logger = logging.getLogger(__name__)

_PIXELS_PER_BATCH = 2**19


@dataclass(frozen=True)
class Samples:
    """Some images of a dataset. The arrays have an entry for each."""

    dataset: TFRecordDataset
    records: np.ndarray  # Record numbers in the dataset.
    targets: np.ndarray  # int64 class numbers, or float64 values.
    units: np.ndarray  # The same number for the shots of one physical sample, which share a target.
    lots: np.ndarray  # The same number for images that are not independent: a sample, or a wider group.
    lot_names: Sequence[str] | None = None  # By record number. None where each image is taken as independent.
    matched_by_number: bool = False  # Only one of the model and the data names its classes.

    def __len__(self) -> int:
        return len(self.records)

    @property
    def lot_count(self) -> int:
        return len(np.unique(self.lots))

    def subset(self, positions: np.ndarray | slice) -> "Samples":
        records, targets, units, lots = (x[positions] for x in (self.records, self.targets, self.units, self.lots))
        return replace(self, records=records, targets=targets, units=units, lots=lots)

    def spread(self, count: int) -> "Samples":
        """At most `count` images, evenly spaced over the sorted targets."""
        return self.subset(np.argsort(self.targets, kind="stable")[evenly_spaced(len(self), count)])

    def pixels(self, positions: np.ndarray | slice) -> Tensor:
        """uint8 NCHW."""
        return self.dataset.gather(self.records[positions])[0]

    def pixel_batches(self) -> Iterator[Tensor]:
        size = batch_size_for(image_shape(self.dataset))
        return (self.pixels(slice(start, start + size)) for start in range(0, len(self), size))


def record_name(dataset: TFRecordDataset, record: int) -> str:
    """The photo's file name where it is known, else the record's place."""
    return dataset.place(record) if dataset.names is None else dataset.names[record]


def evenly_spaced(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(most, count)).round().astype(int)


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """A number for each key, counting from 0 in the order in which they first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def batch_size_for(shape: tuple[int, ...]) -> int:
    """As many images as keep activations to a few hundred megabytes: 32 at 128x128."""
    return max(1, min(1000, _PIXELS_PER_BATCH // (shape[0] * shape[1])))


def image_shape(dataset: TFRecordDataset) -> tuple[int, int, int]:
    assert dataset.shape is not None, "a dataset that is opened for a model has one size"
    return dataset.shape


def require_one_value(card: ModelCard) -> None:
    if card.value_count > 1:
        raise InputError(
            f"This model gives {card.value_count} values for each image, and torchcorn trains and scores only one "
            "value or one class. `predict` and `compare` take it; for your own loop, `export RUN model.py` gives "
            "it as PyTorch source."
        )


def samples_for(card: ModelCard, dataset: TFRecordDataset, group: str | None = None) -> Samples:
    """All of `dataset`. `group` finds the lot in a file name, in place of what `pack` stored."""
    require_one_value(card)
    if card.task == "regression":
        targets, by_number = record_values(dataset, labels_are_values=not card.named), False
    else:
        targets, by_number = _class_numbers(card, dataset)
    origins = _origins(card, dataset, targets)
    lot_names = origins.lots if origins else None
    if group is not None:
        if dataset.names is None:
            raise InputError("data.group needs each record's file name, and these records have none.")
        lot_names = group_keys(dataset.names, group)
    records = units = lots = np.arange(len(dataset))
    if lot_names is not None:
        lots = numbered(lot_names)
        units = numbered(zip(lot_names, origins.samples if origins else lot_names, targets.tolist(), strict=True))
    return Samples(dataset.for_model(card.resize), records, targets, units, lots, lot_names, by_number)


def _origins(card: ModelCard, dataset: TFRecordDataset, targets: np.ndarray) -> Origins | None:
    """As `pack` stored them, or as it would read them from the names. None where the images are independent."""
    manifest = dataset.manifest
    if manifest and (manifest.samples_from or manifest.version > 1):
        return dataset.origins if manifest.samples_from else None
    if dataset.names is None or card.layout is None:  # A run of version 0.1.0 keeps the split that it began with.
        return None
    labels = [card.classes[target] if card.classes else f"{target:.6g}" for target in targets.tolist()]
    no_image = Path()
    entries = [Entry(name, no_image, label, "train") for name, label in zip(dataset.names, labels, strict=True)]
    origins, basis = find_origins(Source(entries, order_classes(labels), from_label_file=True), None)
    return origins if basis else None


def record_values(dataset: TFRecordDataset, labels_are_values: bool = False) -> np.ndarray:
    """Regression targets: the numbers in the class names, or else the labels themselves."""
    labels, key = dataset.labels, dataset.records.keys.label
    labels_are_values = labels_are_values or (key is not None and key.kind == "float32")
    if labels.dtype.kind == "f" or (labels_are_values and dataset.classes is None):
        _refuse_first(dataset, ~np.isfinite(labels), "is not a finite number")
        return labels.astype(np.float64)
    if dataset.classes is None:
        raise InputError(
            "These records hold whole numbers, which may be class numbers or values. List the value of each class, "
            'from class 0 on, as in --set "data.classes=[11.8, 13, 14.8]", or say that the labels are the values '
            "with --set data.numbered_classes=false."
        )
    values = [class_value(name) for name in dataset.classes]
    if None in values:
        name = dataset.classes[values.index(None)]
        raise InputError(f"Regression needs a number for each class, and {name!r} is not one.")
    return np.array(values, np.float64)[whole_labels(dataset, len(values))]


def whole_labels(dataset: TFRecordDataset, class_count: int) -> np.ndarray:
    labels = dataset.labels
    _refuse_first(dataset, labels != np.round(labels), "is no class number; for values, use a regression recipe")
    _refuse_first(dataset, (labels < 0) | (labels >= class_count), f"is outside 0 to {class_count - 1:,}")
    return labels.astype(np.int64)


def _class_numbers(card: ModelCard, dataset: TFRecordDataset) -> tuple[np.ndarray, bool]:
    """The model's number for each record's class, and whether that rests on both having one order."""
    names = dataset.classes
    if names is not None and (card.named or set(names) <= set(card.classes)):
        labels = whole_labels(dataset, len(names))
        numbers = {name: number for number, name in enumerate(card.classes)}
        if unknown := [names[label] for label in np.unique(labels) if names[label] not in numbers]:
            raise InputError(
                f"The data has classes that the model does not know: {some_of([*map(repr, unknown)])}. "
                f"The model's classes are {some_of([*map(repr, card.classes)], 20)}."
            )
        return np.array([numbers.get(name, -1) for name in names])[labels], False
    if by_number := card.named or names is not None:
        logger.warning(
            "The %s no class names, so classes are matched by number.", "data has" if card.named else "model has"
        )
    return whole_labels(dataset, len(card.classes)), by_number


def _refuse_first(dataset: TFRecordDataset, is_bad: np.ndarray, problem: str) -> None:
    if is_bad.any():
        record = int(is_bad.argmax())
        raise InputError(f"{dataset.place(record)}: label {dataset.labels[record]} {problem}.")
