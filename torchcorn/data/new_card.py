"""The card of a new model: what its training data and recipe decide once and for all."""

import logging
from collections.abc import Collection

import numpy as np
from msgspec.structs import replace

from torchcorn.data.dataset import TFRecordDataset
from torchcorn.data.opening import recipe_resize, resize_changes
from torchcorn.data.samples import image_shape, record_values, whole_labels
from torchcorn.errors import InputError, some_of
from torchcorn.packing.classes import looks_measured
from torchcorn.packing.split import MANY_CLASSES
from torchcorn.recipe.settings import Data, Recipe
from torchcorn.records.photos import Resize
from torchcorn.runs.card import ModelCard

logger = logging.getLogger(__name__)

MAX_CLASSES = 100_000


def card_for(recipe: Recipe, dataset: TFRecordDataset, typed: Collection[str]) -> ModelCard:
    """`typed` are the keys of [data] that the user set for this run."""
    settings = recipe.data
    resize = _resize_for(settings, dataset, typed)
    shape = (resize.height, resize.width, resize.channels)
    card = ModelCard(task=recipe.model.task, shape=shape, resize=resize, layout=dataset.layout)
    if card.task == "regression":
        are_values = dataset.classes is None and _labels_are_values(settings, dataset)
        values = record_values(dataset, are_values)
        return replace(
            card, named=not are_values, value_mean=float(values.mean()), value_std=float(values.std()) or 1.0
        )
    if dataset.classes is not None:
        _refuse_measured_classes(settings, dataset.classes, len(np.unique(dataset.labels)))
        return replace(card, classes=tuple(dataset.classes))
    count = int(np.max(whole_labels(dataset, MAX_CLASSES))) + 1
    logger.info('The records name no classes, so they stay numbers. To name them: --set "data.classes=[...]".')
    return replace(card, classes=tuple(map(str, range(count))), named=False)


def _resize_for(settings: Data, dataset: TFRecordDataset, typed: Collection[str]) -> Resize:
    """Records of one size keep it, unless the user asks for another. A recipe's own size holds for encoded images."""
    if dataset.shape is None:
        return recipe_resize(settings)
    own = dataset.resize or Resize(*image_shape(dataset), settings.fit)
    stated = {key for key in ("size", "channels", "fit") if getattr(settings, key) != getattr(Data(), key)}
    keys = {*typed, *(stated if dataset.layout.form == "encoded" and settings.shape is None else ())}
    resize = replace(own, **resize_changes(settings, keys))
    if dataset.manifest and resize.fit != own.fit:
        raise InputError(f"These records were packed with fit {own.fit}, so data.fit cannot change it. Pack again.")
    for key in sorted(key for key in stated - keys if replace(own, **resize_changes(settings, [key])) != own):
        logger.info("The records are read as they are, and not by the recipe's data.%s. --set would apply it.", key)
    return resize


def _labels_are_values(settings: Data, dataset: TFRecordDataset) -> bool:
    """Whole numbers from 0 or 1 on may just as well number classes, so the user has to say."""
    key = dataset.records.keys.label
    if key is not None and key.kind == "float32":
        return True
    if settings.numbered_classes is None:
        return bool(dataset.labels.min() not in (0, 1))
    return not settings.numbered_classes


def _refuse_measured_classes(settings: Data, classes: Collection[str], trained_count: int) -> None:
    """Even a few are values where the split had to leave some out of training, which no classifier could then learn."""
    are_too_many = len(classes) > min(MANY_CLASSES, trained_count)
    if are_too_many and looks_measured(classes) and not (settings.numbered_classes or settings.classes):
        raise InputError(
            f"The {len(classes):,} classes look like measured values: {some_of(list(classes), 5)}. To predict the "
            "value, pass --set model.task=regression. If they are classes, pass --set data.numbered_classes=true."
        )
