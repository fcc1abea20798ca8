"""Cross-validation by sample: when it is used, and which fold each image is in."""

from collections.abc import Collection

import numpy as np

from torchcorn.data.opening import bound_together
from torchcorn.data.samples import Samples
from torchcorn.errors import InputError
from torchcorn.packing.split import random_stream
from torchcorn.recipe.settings import Recipe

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
