"""A model for your own loop."""

from collections.abc import Iterable, Sequence

import torch

from torchcorn.errors import InputError
from torchcorn.kernels.accelerate import accelerate
from torchcorn.model.network import Network
from torchcorn.recipe.files import RecipeSource, load_recipe
from torchcorn.recipe.layer_rules import pair


def build_model(
    recipe: RecipeSource,
    classes: int | Sequence[str] | None = None,
    shape: Sequence[int] | None = None,
    overrides: Iterable[str] = (),
) -> Network:
    """The recipe's network, initialised from torch's global generator.

    `classes` is a count or the names; a regression recipe needs none and has one output.
    `shape` is the images' (height, width, channels), by default the recipe's.
    """
    settings = load_recipe(recipe, overrides)
    if settings.train.precision == "bfloat16":
        raise InputError("bfloat16 is a matter of the loop, not of the module: use torch.autocast in yours.")
    if settings.model.task == "regression":
        classes = 1
    if not classes or (isinstance(classes, int) and classes < 1):
        raise InputError("build_model needs the number of classes, as in classes=10.")
    image_shape = shape or settings.data.shape or (*pair(settings.data.size), settings.data.channels)
    network = Network(settings, image_shape, classes if isinstance(classes, int) else len(classes))
    return accelerate(network.to(getattr(torch, settings.train.weight_type)), settings.train.kernels)
