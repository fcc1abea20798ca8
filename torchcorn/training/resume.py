"""Where a run starts: fresh, from an earlier run's weights, or at its own newest checkpoint."""

import dataclasses
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace
from torch import Tensor

from torchcorn.errors import InputError, some_of
from torchcorn.model.parts import head_keys
from torchcorn.model.user_module import blank_images, make_network
from torchcorn.recipe.files import RecipeSource, differences, earlier_forms, load_recipe
from torchcorn.recipe.idle import refuse_idle_keys
from torchcorn.recipe.settings import Recipe
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.runs.checkpoint import Checkpoint, read_checkpoint
from torchcorn.runs.course import Course
from torchcorn.runs.folder import Run, open_checkpoint
from torchcorn.training.stage import Stage

logger = logging.getLogger(__name__)

# These change when a run stops, what it writes or how it computes, but not what it computes. The labels themselves
# are compared with the rest of the data, wherever their file lies. What the run started from is history.
_FREE_KEYS = {
    *(f"train.{key}" for key in ("steps", "log_every", "save_every", "evaluate_every", "keep", "kernels")),
    *("data.labels", "data.quantity", "train.start_from"),
}


def new_recipe(source: RecipeSource, overrides: Sequence[str], has_module: bool, is_imported: bool) -> Recipe:
    """For a run that has not been trained here yet."""
    recipe = _loaded(source, overrides, has_module)
    if has_module and (typed := [override for override in overrides if "model.layers" in override.split("=")[0]]):
        raise InputError(f"{typed[0]} does nothing, as your own module takes the place of the recipe's layers.")
    if not (has_module or recipe.model.layers):
        raise InputError("The recipe has no model.layers. Add them, or give your own module: --module, or module=.")
    if is_imported and recipe.train.start_from:
        raise InputError("train.start_from does nothing in a run that holds imported weights already.")
    refuse_idle_keys(recipe, overrides)
    return recipe


def same_recipe(run: Run, stored: RunInfo, source: RecipeSource, overrides: Sequence[str], has_module: bool) -> Recipe:
    """For a run that has begun: the form of `source` that it began with."""
    if has_module == bool(stored.recipe.model.layers):
        raise run.started_with("a recipe's layers" if has_module else "your own module: give --module, or module=")
    for form in earlier_forms(source):
        with suppress(InputError):  # An override may name a layer that this form lacks.
            if not _changes(stored, recipe := _loaded(form, overrides, has_module)):
                break
    else:
        if changes := _changes(stored, recipe := _loaded(source, overrides, has_module)):
            listed = "; ".join(f"{key} was {old!r} and is now {new!r}" for key, old, new in changes)
            raise run.started_with(f"another recipe (see its recipe.toml): {listed}")
    return replace(recipe, train=replace(recipe.train, start_from=stored.recipe.train.start_from))


def _loaded(source: RecipeSource, overrides: Sequence[str], has_module: bool) -> Recipe:
    recipe = load_recipe(source, overrides)
    return replace(recipe, model=replace(recipe.model, layers=())) if has_module else recipe


def _changes(stored: RunInfo, asked: Recipe) -> list[tuple[str, object, object]]:
    old, new = stored.recipe, asked.sized_for(stored.data.count if stored.data else 0)
    free = set(_FREE_KEYS)
    if old.train.patience and new.train.patience:  # It counts evaluations, so their spacing must stay.
        free = free - {"train.evaluate_every"} | {"train.patience"}
    if new.train.folds is None or new.train.folds == (old.train.folds or 0):
        free.add("train.folds")
    if old.train.folds and not (new.data.validation or new.data.validation_first):  # As in its recipe.toml.
        free |= {"data.validation", "data.validation_first"}
    if old.data.test_share == new.data.test_share and not (old.train.folds and (old.data.test or new.data.test)):
        free.add("data.test")
    return [change for change in differences(old, new) if change[0] not in free]


def first_checkpoint(stage: Stage) -> Checkpoint:
    """Step 0. All the models of a cross-validation start from the same one."""
    run, info = stage.run, stage.job.info
    if run.fold(1).checkpoints() and run.fold_start_file.exists():
        return resumed(stage, read_checkpoint(run.fold_start_file))
    network = make_network(info, stage.module)
    weights = network.state_dict()
    if source := info.recipe.train.start_from:
        card = replace(info.card, classes=(*info.card.classes, ""), value_count=info.card.value_count + 1)
        wider = partial(make_network, replace(info, card=card), stage.module, fresh=False)
        head = head_keys(network, blank_images(info), wider)
        weights |= _carried_weights(open_checkpoint(source), weights, head, info.card, source)
    return Checkpoint(0, info, weights, course=Course(has_transform=stage.transform is not None))


def resumed(stage: Stage, saved: Checkpoint) -> Checkpoint:
    """`saved`, with the settings that it goes on under."""
    run, info, has_transform = stage.run, stage.job.info, stage.transform is not None
    if saved.step > info.recipe.last_step:
        raise InputError(
            f"{run.path} is at step {saved.step:,}, past this recipe's last step, {info.recipe.last_step:,}. "
            "To go on, raise it with --set train.steps=N."
        )
    if saved.info.data is None:
        return _adopt_import(stage, saved)
    if saved.course.has_transform != has_transform:
        raise run.started_with("no transform" if has_transform else "a transform, so give that again")
    return dataclasses.replace(saved, info=replace(info, assessment=saved.info.assessment))


def _adopt_import(stage: Stage, saved: Checkpoint) -> Checkpoint:
    """An imported recipe is there to be edited, so any edit is accepted that the weights still fit."""
    info = stage.job.info
    needed = {name: tensor.shape for name, tensor in make_network(info, stage.module, False).state_dict().items()}
    held = {name: tensor.shape for name, tensor in saved.weights.items()}
    if misfits := sorted(name for name in needed | held if needed.get(name) != held.get(name)):
        raise InputError(f"The weights imported into {stage.run.path} do not fit this recipe at: {some_of(misfits)}.")
    slots = saved.optimizer if saved.info.recipe.optimizer.type == info.recipe.optimizer.type else {}
    course = Course(has_transform=stage.transform is not None)
    return dataclasses.replace(saved, info=info, optimizer=slots, course=course)


def _carried_weights(
    earlier: Checkpoint, fresh: dict[str, Tensor], head: set[str], new: ModelCard, name: str
) -> dict[str, Tensor]:
    """Every layer's. Only the head may differ: it starts afresh where the classes or the task do."""
    old, source = earlier.info.card, earlier.chosen("ema")
    same_meaning = old.task == new.task and (old.classes == new.classes or not (old.named and new.named))
    fits = {key for key, tensor in fresh.items() if key in source and source[key].shape == tensor.shape}
    if misfits := sorted(set(fresh) - fits - head):
        raise InputError(
            f"train.start_from: the earlier run's layers or image size do not fit this network at {some_of(misfits)}."
        )
    keeps_head = same_meaning and head <= fits
    weights = {key: source[key] for key in (fits if keeps_head else fits - head)}
    if keeps_head and old.task == "regression" and len({key.rpartition(".")[0] for key in head}) == 1:
        # The head gives (value - mean) / std, and the new data has its own mean and std.
        for key in head:
            shift = {"weight": 0, "bias": old.value_mean - new.value_mean}.get(key.rpartition(".")[2])
            if shift is not None:
                weights[key] = (weights[key] * earlier.info.value_scale + shift) / new.value_std
    ending = "." if keeps_head else ", with a new last layer because the outputs differ."
    logger.info("Starting from the weights of %s at step %d%s", name, earlier.step, ending)
    return weights
