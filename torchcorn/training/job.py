"""What a run trains on: the data opened and split, and the model that fits it."""

import glob
import logging
import platform
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from torchcorn import __version__
from torchcorn.data.dataset import TFRecordDataset
from torchcorn.data.opening import (
    DataSource,
    open_records,
    pack_once,
    recipe_resize,
    split_off_validation,
    with_packed_group,
    without_layout,
)
from torchcorn.data.samples import Samples, image_shape, record_values, samples_for, whole_labels
from torchcorn.errors import InputError, some_of
from torchcorn.recipe.settings import Recipe
from torchcorn.records.photos import Resize
from torchcorn.records.sources.locate import find_splits, holds_records
from torchcorn.records.sources.naming import split_named
from torchcorn.runs.card import ModelCard, RunInfo, TrainingData
from torchcorn.training.team import ALONE, Team

logger = logging.getLogger(__name__)

MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Job:
    info: RunInfo
    train: Samples
    validation: Samples | None
    test: Samples | None


def prepare_job(
    recipe: Recipe, data: DataSource, folder: Path, card: ModelCard | None = None, team: Team = ALONE
) -> Job:
    """Open `data`, packing it under `folder` if it is not records. `card` fixes the model, as an import does."""
    resize = card.resize if card else recipe_resize(recipe.data)
    packed = team.from_leader(lambda: None if holds_records(data) else pack_once(data, recipe.data, folder, resize))
    source, settings = (packed, without_layout(recipe.data)) if packed else (data, recipe.data)
    splits = find_splits(source)
    if "train" not in splits:
        raise InputError(f"{data} has no training split, only: {', '.join(splits)}. Name a record file to train on it.")
    _refuse_mixed_splits(data, splits["train"])
    dataset = open_records(source, "train", settings, resize)
    card = card or _card_for(recipe, dataset)

    def checked(dataset: TFRecordDataset, split: str) -> Samples:
        if dataset.shape != card.shape:
            raise InputError(f"The {split} images in {data} have shape {dataset.shape}, and the model {card.shape}.")
        return samples_for(card, dataset)

    others = {
        split: checked(open_records(source, split, settings, card.resize), split)
        for split in ("validation", "test")
        if split in splits
    }
    train, validation = checked(dataset, "training"), others.get("validation")
    if validation is None:
        train, validation = split_off_validation(train, with_packed_group(settings, source))
    location = str(data) if "://" in str(data) else str(Path(data).absolute())
    info = RunInfo(
        recipe=recipe.sized_for(len(train)),
        card=card,
        data=TrainingData(
            source=location,
            count=len(train),
            fingerprint=dataset.fingerprint,
            has_test_split="test" in splits,
            packed=packed.name if packed else None,
        ),
        versions={"torchcorn": __version__, "torch": str(torch.__version__), "python": platform.python_version()},
    )
    return Job(info, train, validation, others.get("test"))


def _refuse_mixed_splits(data: DataSource, files: list[Path]) -> None:
    """A glob such as *.tfrecords is read as one set, which would train on the test records."""
    splits = {path.name: split_named([path.name]) for path in files}
    held_out = [name for name, split in splits.items() if split not in ("train", None)]
    if held_out and "train" in splits.values() and glob.has_magic(str(data)):
        raise InputError(f"{data} matches training records and also {some_of(held_out)}. Give their folder instead.")


def _card_for(recipe: Recipe, dataset: TFRecordDataset) -> ModelCard:
    height, width, channels = image_shape(dataset)
    resize = dataset.resize or Resize(height, width, channels, recipe.data.fit)
    card = ModelCard(task=recipe.model.task, shape=(height, width, channels), resize=resize)
    if card.task == "regression":
        values = record_values(dataset)
        return replace(card, value_mean=float(values.mean()), value_std=float(values.std()) or 1.0)
    if dataset.classes is not None:
        return replace(card, classes=tuple(dataset.classes))
    count = int(np.max(whole_labels(dataset, MAX_CLASSES))) + 1
    logger.info('The records name no classes, so they stay numbers. To name them: --set "data.classes=[...]".')
    return replace(card, classes=tuple(map(str, range(count))), named=False)
