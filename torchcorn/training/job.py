"""What a run trains on: the data opened and split, and the model that fits it."""

import logging
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import replace

from torchcorn import __version__
from torchcorn.data.dataset import TFRecordDataset
from torchcorn.data.history import history_of, inherited_by
from torchcorn.data.new_card import card_for
from torchcorn.data.opening import data_keys, recipe_resize, refuse_keys_of_other_data, refuse_other_size
from torchcorn.data.recognition import announce_left_out, recognise, remember
from torchcorn.data.run_records import RunRecords, find_records, other_data
from torchcorn.data.samples import Samples, require_one_value
from torchcorn.data.splitting import fold_count, folds_by_default, split_off_validation
from torchcorn.errors import InputError
from torchcorn.evaluation.class_order import check_matched_order
from torchcorn.evaluation.verdicts import model_verdicts
from torchcorn.exporting.loading import load
from torchcorn.recipe.settings import Recipe
from torchcorn.records.sources.locate import Source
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


def prepare_job(
    recipe: Recipe,
    data: Source,
    folder: Path,
    team: Team = ALONE,
    saved: RunInfo | None = None,
    overrides: Sequence[str] = (),
) -> Job:
    """Open `data`, packing it under `folder` if it is not records. `overrides` are those of `recipe`.

    `saved` is from the checkpoint of a run that resumes or of an import. It fixes the model.
    """
    run, typed, before = Run(folder.parent), data_keys(overrides), saved.data if saved else None
    resize = saved.card.resize if saved else recipe_resize(recipe.data)
    refuse_keys_of_other_data(() if before else overrides, data)
    if saved and not before:
        require_one_value(saved.card)
        refuse_other_size(recipe.data, typed, resize)

    may_fold = before.folds > 0 if before else not saved and folds_by_default(recipe, typed)
    inherited = team.from_leader(lambda: inherited_by(saved, run, data) if saved else history_of(recipe, data))
    records = team.from_leader(lambda: find_records(recipe, data, folder, resize, before, inherited, may_fold))
    dataset = records.open_training(resize, saved.card.record_layout if saved else None)
    card = _saved_card(saved, dataset, run) if saved else card_for(recipe, dataset, typed)
    everything = records.samples(card, dataset, "train")
    if saved and not before and everything.matched_by_number:
        team.from_leader(lambda: _check_imported_order(run, everything))

    validation, test = records.held_out(card, "validation"), records.held_out(card, "test")
    folds = before.folds if before else fold_count(recipe, everything, may_fold and not (test or validation))
    if folds and validation:
        raise InputError(f"train.folds validates by itself, and {data} has a validation split. Set train.folds=0.")
    splits_at_random = folds or (recipe.data.validation and not validation)
    if splits_at_random and not (records.packed or before or everything.lot_names):
        logger.info("Nothing says which sample each record shows, so the records were taken as independent.")
    train, spared = (everything, None) if folds or validation else split_off_validation(everything, recipe.data)
    if before and before.count != len(train):
        raise other_data(run, before, f"it trained on {before.count:,} records, and now there are {len(train):,}")

    info = RunInfo(
        recipe=replace(recipe, train=replace(recipe.train, folds=folds or recipe.train.folds)).sized_for(len(train)),
        card=card,
        data=_training_data(records, dataset, train, has_test=test is not None, folds=folds, inherited=len(inherited)),
        versions={"torchcorn": __version__, "torch": str(torch.__version__), "python": platform.python_version()},
        seen=saved.seen if saved else (),
    )
    return _without_seen(Job(info, train, validation or spared, test), inherited, validation is not None, team)


def _saved_card(saved: RunInfo, dataset: TFRecordDataset, run: Run) -> ModelCard:
    """An import learns here how its records are laid out. A run that has begun takes only the records that it had."""
    card = saved.card
    if saved.data is None:
        return replace(card, layout=dataset.layout)
    # An import has its original's classes, to which the records' are matched by name.
    if card.classes and dataset.classes not in (None, card.classes) and not run.origin_file.exists():
        difference = f"the classes were {list(card.classes)} and are now {list(dataset.classes or ())}"
        raise other_data(run, saved.data, difference)
    if dataset.fingerprint != saved.data.fingerprint:
        raise other_data(run, saved.data, f"the {len(dataset):,} training records differ in number, content or order")
    return card


def _check_imported_order(run: Run, samples: Samples) -> None:
    predictor, samples = load(run.path), samples.spread(_ORDER_IMAGES)
    check_matched_order(predictor.card, samples, model_verdicts(predictor, samples))


def _training_data(
    records: RunRecords, dataset: TFRecordDataset, train: Samples, has_test: bool, folds: int, inherited: int
) -> TrainingData:
    settings, manifest = records.settings, dataset.manifest
    samples_from = "group" if settings.group else (manifest and manifest.samples_from) or "names"
    return TrainingData(
        source=records.address,
        label_file=str(Path(settings.labels).absolute()) if records.packed and settings.labels else None,
        count=len(train),
        fingerprint=dataset.fingerprint,
        has_test_split=has_test,
        packed=records.packed.name if records.packed else None,
        stamp=records.stamp,
        samples=train.lot_count,
        samples_from=None if train.lot_names is None else samples_from,
        quantity=manifest.quantity if manifest else None,
        folds=folds,
        inherited=inherited,
    )


def _without_seen(job: Job, inherited: tuple[Seen, ...], has_own_validation: bool, team: Team) -> Job:
    """Note what the run sees, unless it has done so before, and leave all that was seen out of its scores."""
    card, seen = job.info.card, job.info.seen

    def unseen(samples: Samples | None, what: str, history: Sequence[Seen]) -> Samples | None:
        if samples is None or not history:
            return samples
        known = team.from_leader(lambda: recognise(history, samples, card))
        if known.lots.all():
            logger.warning("All of %s shows images or samples that were used in training, so it is not scored.", what)
            return None
        announce_left_out(known, what)
        return samples.subset(~known.lots)

    trained = seen[len(inherited)] if seen else team.from_leader(lambda: remember(job.train, card, test=job.test))
    # A validation share that was split off here is apart from the training samples already.
    trainings = [each for each in inherited if each.role == "training"] + [trained] * has_own_validation
    validation = unseen(job.validation, "the validation split", trainings)
    if not seen:
        validated = team.from_leader(lambda: [remember(validation, card, "validation")] if validation else [])
        seen = (*inherited, trained, *validated)
    if UNKNOWN in seen and (job.test or job.info.recipe.train.folds):
        logger.warning(
            "This run gets no held-out score: the run that it starts from is of version 0.1.0, and has lost its "
            "training records, so any of these images may have been among them."
        )
    test = None if UNKNOWN in seen else unseen(job.test, "the test split", seen)
    return Job(replace(job.info, seen=seen), job.train, validation, test)
