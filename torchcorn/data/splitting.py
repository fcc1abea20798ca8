"""Which training samples are held out: a validation share, or each fold of a cross-validation in turn."""

import logging
from collections.abc import Collection

import numpy as np

from torchcorn.data.samples import Samples
from torchcorn.errors import InputError
from torchcorn.packing.split import hold_out, merge_groups, random_stream
from torchcorn.recipe.settings import Data, Recipe

logger = logging.getLogger(__name__)

FEW_SAMPLES = 200
DEFAULT_FOLDS = 5


def folds_by_default(recipe: Recipe, typed: Collection[str]) -> bool:
    """Whether no other way to hold samples out is asked for. A recipe file's validation share is for larger data."""
    validates = "validation" in typed and recipe.data.validation
    holds_out = recipe.data.test or recipe.data.validation_first or recipe.train.patience or validates
    return recipe.model.task == "regression" and recipe.train.folds is None and not holds_out


def fold_count(recipe: Recipe, samples: Samples, by_default: bool) -> int:
    if not (recipe.train.folds or by_default):
        return 0
    groups = len(np.unique(bound_together(samples)))
    if not recipe.train.folds:
        return min(DEFAULT_FOLDS, groups) if 2 <= groups <= FEW_SAMPLES else 0
    if recipe.train.folds > groups:
        raise InputError(f"train.folds is {recipe.train.folds}, and there are only {groups} independent samples.")
    return recipe.train.folds


def assign_folds(samples: Samples, folds: int, seed: int) -> np.ndarray:
    """Sort the lots by their mean target, and deal each run of `folds` of them out in random order."""
    members = np.unique(bound_together(samples), return_inverse=True)[1]
    means, random = np.bincount(members, samples.targets) / np.bincount(members), random_stream(seed)
    dealt = np.concatenate([random.permutation(folds) for _ in range(0, len(means), folds)])
    fold_of = np.empty(len(means), np.int64)
    fold_of[np.lexsort((random.permutation(len(means)), means))] = dealt[: len(means)]
    return fold_of[members]


def bound_together(samples: Samples) -> np.ndarray:
    """Group numbers that no split may divide: a lot stays together, and so do copies of a record."""
    copies = samples.dataset.records.shards.checksums[samples.records]
    return copies if samples.lot_names is None else merge_groups(copies, samples.lots.tolist())


def split_off_validation(samples: Samples, settings: Data) -> tuple[Samples, Samples | None]:
    """Training and validation samples, for data that has no validation split of its own."""
    if settings.validation_first:
        held = np.arange(len(samples)) < settings.validation_first
        if held.all():
            raise InputError(
                f"data.validation_first holds out {settings.validation_first:,} records, but there are only "
                f"{len(samples):,}. Lower it with --set data.validation_first=0."
            )
    elif settings.validation:
        held = hold_out(samples.targets, settings.validation, settings.split_seed, bound_together(samples))
        if held.mean() > 2 * settings.validation:
            logger.info("There are too few samples to spare a validation split, so all of them are trained on.")
            return samples, None
    else:
        return samples, None
    return (samples.subset(~held), samples.subset(held)) if held.any() else (samples, None)
