"""Where a run starts: fresh, from an earlier run's weights, or at its own newest checkpoint."""

import dataclasses
import logging
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace
from torch import Tensor

from torchcorn.errors import InputError, some_of
from torchcorn.model.parts import head_keys
from torchcorn.model.user_module import ModuleSource, blank_images, make_network
from torchcorn.recipe.files import RecipeSource, differences, earlier_forms, load_recipe
from torchcorn.recipe.idle import refuse_idle_keys
from torchcorn.recipe.settings import Recipe
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.runs.checkpoint import Checkpoint, Course, read_checkpoint
from torchcorn.runs.folder import Run, open_checkpoint

logger = logging.getLogger(__name__)

# These change when a run stops, what it writes or how it computes, but not what it computes. The labels themselves
# are compared with the rest of the data, wherever their file lies.
_FREE_KEYS = {
    *(f"train.{key}" for key in ("steps", "log_every", "save_every", "evaluate_every", "keep", "kernels")),
    *("data.labels", "data.quantity"),
}


def saved_checkpoint(run: Run) -> Checkpoint | None:
    saved = run.newest()
    if saved is None and run.origin_file.exists():
        raise InputError(f"{run.path} was imported, and has no usable checkpoint left. Import it again.")
    return saved


def recipe_for(
    run: Run, stored: RunInfo | None, source: RecipeSource, overrides: Sequence[str], has_module: bool
) -> Recipe:
    """The recipe to train with, which must fit a run that has begun. A refusal comes before any packing."""

    def load(form: RecipeSource) -> Recipe:
        recipe = load_recipe(form, overrides)
        if stored and stored.data:  # What the run started from is history, wherever that lies now.
            recipe = replace(recipe, train=replace(recipe.train, start_from=stored.recipe.train.start_from))
        return replace(recipe, model=replace(recipe.model, layers=())) if has_module else recipe

    if stored is None or stored.data is None:
        recipe = load(source)
        if has_module and (typed := [override for override in overrides if "model.layers" in override.split("=")[0]]):
            raise InputError(f"{typed[0]} does nothing, as your own module takes the place of the recipe's layers.")
        if not (has_module or recipe.model.layers):
            raise InputError("The recipe has no model.layers. Add them, or give your own module: --module, or module=.")
        if stored and recipe.train.start_from:
            raise InputError(f"train.start_from does nothing in {run.path}, which holds imported weights already.")
        refuse_idle_keys(recipe, overrides)
        return recipe
    if has_module == bool(stored.recipe.model.layers):
        started = "a recipe's layers, not a module" if has_module else "your own module: give --module, or module="
        raise InputError(f"{run.path} was started with {started}. For another model, use a new run folder.")
    for form in earlier_forms(source):
        with suppress(InputError):
            if not _changes(stored, recipe := load(form)):
                return recipe
    if changes := _changes(stored, recipe := load(source)):
        listed = "; ".join(f"{key} was {old!r} and is now {new!r}" for key, old, new in changes)
        raise InputError(f"{run.path} was started with another recipe: {listed}. {_way_out(run)}")
    return recipe


def _changes(stored: RunInfo, asked: Recipe) -> list[tuple[str, object, object]]:
    old, new = stored.recipe, asked.sized_for(stored.data.count if stored.data else 0)
    free = set(_FREE_KEYS)
    if old.train.patience and new.train.patience:  # It counts evaluations, so their spacing must stay.
        free = free - {"train.evaluate_every"} | {"train.patience"}
    if new.train.folds is None or new.train.folds == (old.train.folds or 0):
        free.add("train.folds")
    if old.data.test_share == new.data.test_share and not (old.train.folds and (old.data.test or new.data.test)):
        free.add("data.test")
    return [change for change in differences(old, new) if change[0] not in free]


def first_checkpoint(run: Run, info: RunInfo, module: ModuleSource | None, has_transform: bool) -> Checkpoint:
    """Step 0. All the models of a cross-validation start from the same one."""
    if run.fold(1).checkpoints() and run.fold_start_file.exists():
        return starting_point(run, read_checkpoint(run.fold_start_file), info, module, has_transform)
    network = make_network(info, module)
    weights = network.state_dict()
    if source := info.recipe.train.start_from:
        card = replace(info.card, classes=(*info.card.classes, ""), value_count=info.card.value_count + 1)
        head = head_keys(network, blank_images(info), lambda: make_network(replace(info, card=card), module, False))
        weights |= _carried_weights(open_checkpoint(source), weights, head, info.card, source)
    return Checkpoint(0, info, weights, course=Course(has_transform=has_transform))


def starting_point(
    run: Run, saved: Checkpoint, info: RunInfo, module: ModuleSource | None, has_transform: bool
) -> Checkpoint:
    if saved.step > info.recipe.last_step:
        raise InputError(
            f"{run.path} is at step {saved.step:,}, past this recipe's last step, {info.recipe.last_step:,}. "
            "To go on, raise it with --set train.steps=N."
        )
    if saved.info.data is None:
        return dataclasses.replace(_adopt_import(run, saved, info, module), course=Course(has_transform=has_transform))
    _check_same_data(run, saved.info, info)
    if saved.course.has_transform != has_transform:
        started = "without a transform" if has_transform else "with a transform, so give that again"
        raise InputError(f"{run.path} was started {started}. {_way_out(run)}")
    return dataclasses.replace(saved, info=replace(info, assessment=saved.info.assessment))


def _way_out(run: Run) -> str:
    return f"For a change, use a new run folder; --set train.start_from={run.path} carries the weights over."


def _check_same_data(run: Run, old: RunInfo, new: RunInfo) -> None:
    if old.data is None or new.data is None:
        return
    if old.card.classes != new.card.classes:
        difference = f"the classes were {list(old.card.classes)} and are now {list(new.card.classes)}"
    elif old.data.count != new.data.count:
        difference = f"it trained on {old.data.count:,} records, and now there are {new.data.count:,}"
    elif old.card != new.card:
        difference = "; ".join(f"{key} was {a} and is now {b}" for key, a, b in differences(old.card, new.card))
    elif old.data.fingerprint != new.data.fingerprint:
        difference = "the training records differ in content or order"
    else:
        return
    raise InputError(f"{run.path} was started with other data ({old.data.source}): {difference}. {_way_out(run)}")


def _adopt_import(run: Run, saved: Checkpoint, info: RunInfo, module: ModuleSource | None) -> Checkpoint:
    """An imported recipe is there to be edited, so any edit is accepted that the weights still fit."""
    needed = {name: tensor.shape for name, tensor in make_network(info, module, fresh=False).state_dict().items()}
    held = {name: tensor.shape for name, tensor in saved.weights.items()}
    if misfits := sorted(name for name in needed | held if needed.get(name) != held.get(name)):
        raise InputError(f"The weights imported into {run.path} do not fit this recipe at: {some_of(misfits)}.")
    same_optimizer = saved.info.recipe.optimizer.type == info.recipe.optimizer.type
    return dataclasses.replace(saved, info=info, optimizer=saved.optimizer if same_optimizer else {})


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
                weights[key] = (weights[key] * old.value_std + shift) / new.value_std
    ending = "." if keeps_head else ", with a new last layer because the outputs differ."
    logger.info("Starting from the weights of %s at step %d%s", name, earlier.step, ending)
    return weights
