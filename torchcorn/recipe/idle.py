"""Keys that would do nothing beside the recipe's other keys. A new run refuses them; a stored run keeps them."""

from collections.abc import Iterable, Iterator
from operator import attrgetter

from msgspec.structs import replace

from torchcorn.errors import InputError
from torchcorn.recipe.settings import Recipe


def refuse_idle_keys(recipe: Recipe, overrides: Iterable[str] = ()) -> None:
    """An override may switch a feature off, such as `optimizer.type=sgd`, and leave the file's keys for it standing."""
    typed = {override.partition("=")[0].strip() for override in overrides}
    for key, needed, value in _idle_keys(recipe):
        is_set = attrgetter(key)(recipe) != attrgetter(key)(Recipe())
        if is_set and (key in typed or needed not in typed):
            raise InputError(f"{key} does nothing without {needed}{value}. Set that too, or leave {key} out.")


def without_idle_share(recipe: Recipe) -> Recipe:
    """Folds take the place of a recipe's validation share."""
    unused = replace(recipe.data, validation=0.0, validation_first=0)
    return replace(recipe, data=unused) if recipe.train.folds else recipe


def _idle_keys(recipe: Recipe) -> Iterator[tuple[str, str, str]]:
    """Each key that has no effect here, with the key that would give it one, and that key's value."""
    optimizer = recipe.optimizer
    readers = {
        "beta1": ("adam", "adamw"),
        "beta2": ("adam", "adamw"),
        "epsilon": ("adam", "adamw", "rmsprop"),
        "momentum": ("sgd", "rmsprop"),
        "nesterov": ("sgd",),
        "decay": ("rmsprop",),
        "centered": ("rmsprop",),
    }
    for key, types in readers.items():
        if optimizer.type not in types:
            yield f"optimizer.{key}", "optimizer.type", "=" + " or ".join(types)
    if not optimizer.momentum:
        yield "optimizer.nesterov", "optimizer.momentum", ""
    if recipe.train.folds:
        yield "data.validation", "train.folds", "=0"
        yield "data.validation_first", "train.folds", "=0"
    if recipe.input.crop is None:
        yield "augment.random_crop", "input.crop", ""
    for flip in ("transpose", "flip_left_right", "flip_up_down"):
        if not getattr(recipe.augment, flip):
            yield "model.tie_turns", f"augment.{flip}", ""
    if recipe.schedule.decay == 1:
        yield "schedule.decay_every", "schedule.decay", ""
    if not recipe.average.decay:
        yield "average.warm_up", "average.decay", ""
    if recipe.model.task != "regression":
        yield "loss.error", "model.task", "=regression"
    if recipe.train.kernels == "fused" and recipe.train.precision != "float32":
        yield "train.kernels", "train.precision", "=float32"
