"""Records as a model sees them: uint8 pixels, and targets in the model's own class order or in the user's units."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchcorn.data.dataset import TFRecordDataset
from torchcorn.errors import InputError, some_of
from torchcorn.packing.classes import class_value
from torchcorn.runs.card import ModelCard

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Samples:
    dataset: TFRecordDataset
    records: np.ndarray  # Record numbers in the dataset.
    targets: np.ndarray  # One for each of `records`: int64 class numbers, or float64 values.

    def __len__(self) -> int:
        return len(self.records)

    def subset(self, positions: np.ndarray | slice) -> "Samples":
        return replace(self, records=self.records[positions], targets=self.targets[positions])

    def spread(self, count: int) -> "Samples":
        """At most `count` samples, evenly spaced over the sorted targets."""
        places = np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int)
        return self.subset(np.argsort(self.targets, kind="stable")[places])

    def pixels(self, positions: np.ndarray | slice) -> Tensor:
        return stored_pixels(self.dataset, self.records[positions])

    def name(self, position: int) -> str:
        """The photo's file name where it is known, else the record's place."""
        record, names = int(self.records[position]), self.dataset.names
        return self.dataset.place(record) if names is None else names[record]


def image_shape(dataset: TFRecordDataset) -> tuple[int, int, int]:
    assert dataset.shape is not None, "only a dataset opened without `resize` can have mixed sizes"
    return dataset.shape


def stored_pixels(dataset: TFRecordDataset, records: np.ndarray) -> Tensor:
    """uint8 NCHW. Wider pixel types are rounded to it, because that is what a deployed model takes."""
    images, _ = dataset.gather(records)
    if images.dtype == torch.uint8:
        return images
    low, high = dataset.pixel_range
    return ((images.float() - low) * (255 / (high - low))).round_().clamp_(0, 255).to(torch.uint8)


def samples_for(card: ModelCard, dataset: TFRecordDataset) -> Samples:
    if card.value_count > 1:
        raise InputError(f"The model gives {card.value_count} values and a record has one label. Use `predict`.")
    targets = record_values(dataset) if card.task == "regression" else _class_numbers(card, dataset)
    return Samples(dataset, np.arange(len(dataset)), targets)


def record_values(dataset: TFRecordDataset) -> np.ndarray:
    """Regression targets: the numbers in the class names, or the labels where those are stored as floats."""
    labels = dataset.labels
    if labels.dtype.kind == "f":
        _refuse_first(dataset, ~np.isfinite(labels), "is not a finite number")
        return labels.astype(np.float64)
    if dataset.classes is None:
        raise InputError(
            "These records hold class numbers and no values. List the value of each class, from class 0 on, "
            'as in --set "data.classes=[11.8, 13, 14.8]".'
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


def _class_numbers(card: ModelCard, dataset: TFRecordDataset) -> np.ndarray:
    names = dataset.classes
    if names is not None and (card.named or set(names) <= set(card.classes)):
        labels = whole_labels(dataset, len(names))
        numbers = {name: number for number, name in enumerate(card.classes)}
        if unknown := [names[label] for label in np.unique(labels) if names[label] not in numbers]:
            raise InputError(
                f"The data has classes that the model does not know: {some_of([*map(repr, unknown)])}. "
                f"The model's classes are {some_of([*map(repr, card.classes)], 20)}."
            )
        return np.array([numbers.get(name, -1) for name in names])[labels]
    if card.named or names is not None:
        logger.warning(
            "The %s no class names, so classes are matched by number.", "data has" if card.named else "model has"
        )
    return whole_labels(dataset, len(card.classes))


def _refuse_first(dataset: TFRecordDataset, is_bad: np.ndarray, problem: str) -> None:
    if is_bad.any():
        record = int(is_bad.argmax())
        raise InputError(f"{dataset.place(record)}: label {dataset.labels[record]} {problem}.")
