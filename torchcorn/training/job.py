"""What a run trains on: the data opened and split, and the model that fits it."""

import glob
import logging
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from torchcorn import __version__
from torchcorn.data.dataset import TFRecordDataset
from torchcorn.data.folding import FEW_SAMPLES, assign_folds, fold_count, folds_by_default
from torchcorn.data.history import history_of, inherited_by, kept_pack
from torchcorn.data.new_card import card_for
from torchcorn.data.opening import (
    DataSource,
    data_keys,
    open_for,
    open_records,
    pack_photos,
    packed_name,
    recipe_resize,
    refuse_keys_of_other_data,
    refuse_other_size,
    scratch_pack,
    split_off_validation,
    without_layout,
)
from torchcorn.data.recognition import announce_left_out, earlier_split, recognise, remember, with_test_photos
from torchcorn.data.samples import Samples, samples_for
from torchcorn.errors import InputError, some_of
from torchcorn.evaluation.class_order import check_matched_order
from torchcorn.evaluation.verdicts import model_verdicts
from torchcorn.exporting.loading import load
from torchcorn.packing.pack import same_photos
from torchcorn.recipe.settings import Data, Recipe
from torchcorn.records.layouts.options import NoLabels
from torchcorn.records.photos import Resize
from torchcorn.records.sources.locate import find_splits, holds_records
from torchcorn.records.sources.naming import split_named
from torchcorn.runs.card import ModelCard, RunInfo, TrainingData
from torchcorn.runs.folder import Run
from torchcorn.runs.seen import UNKNOWN, Seen
from torchcorn.training.team import ALONE, Team

logger = logging.getLogger(__name__)

_ORDER_IMAGES = 1000


@dataclass(frozen=True)
class Job:
    """`validation` and `test` hold nothing that the model, or one that it starts from, was trained on."""

    info: RunInfo
    train: Samples
    validation: Samples | None
    test: Samples | None
    folds: int = 0
    fold_of: np.ndarray | None = None  # Along `train`, where there are folds.


def prepare_job(
    recipe: Recipe,
    data: DataSource,
    folder: Path,
    card: ModelCard | None = None,
    team: Team = ALONE,
    saved: RunInfo | None = None,
    overrides: Sequence[str] = (),
) -> Job:
    """Open `data`, packing it under `folder` if it is not records.

    `card` fixes the model, as an import does. `saved` is from the checkpoint that the run resumes from.
    `overrides` are those that `recipe` was loaded with.
    """
    before, typed = saved.data if saved else None, data_keys(overrides)
    known_card = card or (saved.card if saved else None)
    resize = known_card.resize if known_card else recipe_resize(recipe.data)
    if before is None:
        refuse_keys_of_other_data(overrides, data)
    if card and before is None:
        refuse_other_size(recipe.data, typed, resize)
    may_fold = before.folds > 0 if before else known_card is None and folds_by_default(recipe, typed)
    inherited = team.from_leader(lambda: _inherited(recipe, saved, Run(folder.parent), data))
    packed, stamp = team.from_leader(lambda: _packed(recipe, data, folder, resize, before, inherited, may_fold))
    source, settings = (packed, without_layout(recipe.data)) if packed else (data, recipe.data)
    splits = find_splits(source)
    if "train" not in splits:
        raise InputError(f"{data} has no training split, only: {', '.join(splits)}. Name a record file to train on it.")
    _refuse_mixed_splits(data, splits["train"])

    dataset = open_records(source, "train", settings, resize, known_card.record_layout if known_card else None)
    is_as_before = before is not None and before.fingerprint == dataset.fingerprint
    if saved and is_as_before and dataset.classes in (None, saved.card.classes or dataset.classes):
        card = saved.card
    elif card:
        card = replace(card, layout=dataset.layout)
    else:
        card = card_for(recipe, dataset, typed, resize if saved else None)
    everything = _samples(card, dataset, settings, f"The training images in {data}")
    if saved and before is None and everything.matched_by_number:
        team.from_leader(lambda: _check_imported_order(folder.parent, everything))
    validation, test = (_other_split(card, source, split, settings) for split in ("validation", "test"))
    has_own_validation, has_test = validation is not None, test is not None
    folds = before.folds if before else fold_count(recipe, everything, may_fold and not (has_test or validation))
    if folds and validation:
        raise InputError(f"train.folds validates by itself, and {data} has a validation split. Set train.folds=0.")
    if not (packed or before or everything.lot_names) and (folds or (settings.validation and not validation)):
        logger.info("Nothing says which sample each record shows, so the records were taken as independent.")
    train, validation = (everything, validation) if folds or validation else split_off_validation(everything, settings)

    seen = saved.seen if saved and saved.seen and is_as_before else ()

    def learn() -> Seen:
        return with_test_photos(remember(train, card), test, card)

    trained = seen[len(inherited)] if seen else team.from_leader(learn)
    trainings = [each for each in inherited if each.role == "training"] + [trained] * has_own_validation
    validation = _unseen(validation, "the validation split", trainings, card, team)
    if not seen:
        validated = team.from_leader(lambda: [remember(validation, card, "validation")] if validation else [])
        seen = (*inherited, trained, *validated)
    if UNKNOWN in seen and (test or folds):
        logger.warning(
            "This run gets no held-out score: the run that it starts from is of version 0.1.0, and has lost its "
            "training records, so any of these images may have been among them."
        )
    test = None if UNKNOWN in seen else _unseen(test, "the test split", seen, card, team)

    manifest, address = dataset.manifest, str(data if "://" in str(data) else Path(data).absolute())
    recipe = replace(recipe, train=replace(recipe.train, folds=folds)) if folds else recipe
    info = RunInfo(
        recipe=recipe.sized_for(len(train)),
        card=card,
        data=TrainingData(
            source=address,
            label_file=str(Path(settings.labels).absolute()) if packed and settings.labels else None,
            count=len(train),
            fingerprint=dataset.fingerprint,
            has_test_split=has_test,
            packed=packed.name if packed else None,
            stamp=stamp,
            samples=train.lot_count,
            samples_from=_samples_from(everything, settings),
            quantity=manifest.quantity if manifest else None,
            folds=folds,
            inherited=len(inherited),
        ),
        versions={"torchcorn": __version__, "torch": str(torch.__version__), "python": platform.python_version()},
        seen=seen,
    )
    return Job(info, train, validation, test, folds, assign_folds(train, folds, settings.split_seed) if folds else None)


def _inherited(recipe: Recipe, saved: RunInfo | None, run: Run, data: DataSource) -> tuple[Seen, ...]:
    if saved:
        return inherited_by(saved, run, data)
    return history_of(recipe.train.start_from, data) if recipe.train.start_from else ()


def _packed(
    recipe: Recipe,
    data: DataSource,
    folder: Path,
    resize: Resize,
    before: TrainingData | None,
    inherited: Sequence[Seen],
    may_fold: bool,
) -> tuple[Path | None, str | None]:
    """The folder of records for photos, and their stamp. A run that resumes keeps the records that it began with."""
    if holds_records(data):
        return None, None
    settings, stamp = recipe.data, packed_name(data, recipe.data, resize)
    if before and (kept := kept_pack(before, folder)):
        if stamp != before.stamp:
            with scratch_pack(data, replace(settings, test=0.0), resize) as now:
                if not same_photos(kept, now):
                    raise InputError(
                        f"{folder.parent} was started with other data ({before.source}): photos or labels have been "
                        f"added, removed or changed. Use a new run folder; --set train.start_from={folder.parent} "
                        "carries the weights over."
                    )
        return kept, stamp
    if recipe.train.folds and not settings.test:
        settings = replace(settings, test=0.0)
    test_above = FEW_SAMPLES if may_fold and not settings.test else 0
    name = packed_name(data, settings, resize, [test_above, inherited])
    earlier = earlier_split(inherited) if inherited else None
    return pack_photos(data, folder / name, settings, resize, test_above=test_above, earlier_split=earlier), stamp


def _refuse_mixed_splits(data: DataSource, files: list[Path]) -> None:
    """A glob such as *.tfrecords is read as one set, which would train on the test records."""
    splits = {path.name: split_named([path.name]) for path in files}
    held_out = [name for name, split in splits.items() if split not in ("train", None)]
    if held_out and "train" in splits.values() and glob.has_magic(str(data)):
        raise InputError(f"{data} matches training records and also {some_of(held_out)}. Give their folder instead.")


def _samples(card: ModelCard, dataset: TFRecordDataset, settings: Data, what: str) -> Samples:
    samples = samples_for(card, dataset, settings.group)
    if samples.dataset.shape != card.shape:
        raise InputError(f"{what} have shape {dataset.shape}, and the model {card.shape}.")
    return samples


def _samples_from(samples: Samples, settings: Data) -> str | None:
    if samples.lot_names is None:
        return None
    manifest = samples.dataset.manifest
    return "group" if settings.group else (manifest and manifest.samples_from) or "names"


def _check_imported_order(run: Path, samples: Samples) -> None:
    predictor, samples = load(run), samples.spread(_ORDER_IMAGES)
    check_matched_order(predictor.card, samples, model_verdicts(predictor, samples))


def _other_split(card: ModelCard, source: DataSource, split: str, settings: Data) -> Samples | None:
    if split not in find_splits(source):
        return None
    try:
        return _samples(card, open_for(card, source, split, settings), settings, f"The {split} images in {source}")
    except NoLabels:
        logger.info("The %s split has no labels, so it is not scored. `predict` answers for it.", split)
        return None


def _unseen(samples: Samples | None, what: str, history: Sequence[Seen], card: ModelCard, team: Team) -> Samples | None:
    if samples is None or not history:
        return samples
    known = team.from_leader(lambda: recognise(history, samples, card))
    if known.lots.all():
        logger.warning("All of %s shows images or samples that were used in training, so it is not scored.", what)
        return None
    announce_left_out(known, what)
    return samples.subset(~known.lots)
