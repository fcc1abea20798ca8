"""Which tensor of a checkpoint without a graph belongs where in a recipe's network."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torchcorn.errors import InputError, some_of
from torchcorn.model.variables import ENDINGS, Variable, variables_of
from torchcorn.recipe.layer_rules import spell
from torchcorn.recipe.layers import Conv, Dense, Weighted
from torchcorn.recipe.settings import Recipe
from torchcorn.recipe.shapes import place_layers
from torchcorn.tf_files.tensors import Tensors

_MOST_LISTED = 12


def match_variables(recipe: Recipe, shape: Sequence[int], tensors: Tensors) -> tuple[list[Variable], int]:
    """Also the number of outputs. The recipe's `tf_names` come first, then the default names, then unique shapes."""
    weighted = [layer for layer in recipe.model.layers if isinstance(layer, Weighted)]
    if not weighted:
        raise InputError("The recipe has no convolution or dense layer to hold the checkpoint's weights.")
    last, stored = weighted[-1], parameters_in(tensors)
    fixed = last.channels if isinstance(last, Conv) else last.units if isinstance(last, Dense) else None
    sizes = sorted({array.shape[-1] for array in stored.values()} - {0})
    choices = [1] if recipe.model.task == "regression" else [fixed] if fixed else sizes or [2]
    options = [(variables_of(place_layers(recipe, shape, outputs)), outputs) for outputs in choices]
    is_named = all(layer.tf_names for layer in weighted)
    names, problems = [variable.name for variable in options[0][0]], []
    if all(name in tensors for name in names):
        outputs = choices[0] if len(choices) == 1 else max((1, *tensors[names[-1]].shape[-1:]))
        wanted = variables_of(place_layers(recipe, shape, outputs))
        problems = [problem for variable in wanted if (problem := _misfit(variable, tensors[variable.name]))]
        if not problems:
            if not is_named:
                _refuse_untrained(names, tensors)
            return wanted, outputs
    by_shape = [(found, outputs) for wanted, outputs in options if (found := _by_shape(wanted, stored))]
    if len(by_shape) == 1 and len(by_shape[0][0]) == len(stored):
        return by_shape[0]
    listing = some_of([f"{name} {_spell(array.shape)}" for name, array in stored.items()], _MOST_LISTED)
    problem = problems[0] if problems else f"It needs {', '.join(_spell(each.shape) for each in options[-1][0])}."
    raise InputError(
        f"The network does not fit this checkpoint, on {_spell(shape)} images. {problem} The checkpoint holds "
        f"{listing or 'no weights'}. Check the image size (--shape), and the recipe's layers and their `tf_names`."
    )


def parameters_in(tensors: Tensors) -> Tensors:
    """The float arrays that are no other variable's slot or average."""
    return {
        name: array
        for name, array in tensors.items()
        if array.ndim and array.dtype.kind == "f"
        if name.rpartition("/")[0] not in tensors and name.rpartition("/")[2] not in ENDINGS.values()
    }


def _refuse_untrained(names: list[str], tensors: Tensors) -> None:
    """The default names reach the first copy of a network, and a later one may be the one that was trained."""
    trained = [name for name in parameters_in(tensors) if any(f"{name}/{end}" in tensors for end in ENDINGS.values())]
    if trained and set(trained).isdisjoint(names):
        raise InputError(
            f"The variables that were trained are {some_of(trained, _MOST_LISTED)}, and not {names[0]} onwards. "
            "Name them in each layer's `tf_names`, or put the .meta file beside the checkpoint."
        )


def _by_shape(wanted: list[Variable], stored: Tensors) -> list[Variable] | None:
    """A weight needs a shape of its own. A bias may share its shape, if it alone lies in its weight's scope."""
    found: list[Variable] = []
    for variable in wanted:
        names = [name for name, array in stored.items() if array.shape == variable.shape]
        if len(names) > 1 and len(variable.shape) == 1:
            names = [name for name in names if name.rpartition("/")[0] == found[-1].name.rpartition("/")[0]]
        if len(names) != 1 or any(names[0] == earlier.name for earlier in found):
            return None
        found.append(replace(variable, name=names[0]))
    return found


def _misfit(variable: Variable, array: np.ndarray) -> str | None:
    # A bias may be stored as a row, to broadcast.
    is_row = len(variable.shape) == 1 and array.shape[-1:] == variable.shape and array.size == variable.shape[0]
    if (array.shape == variable.shape or is_row) and array.dtype.kind == "f":
        return None
    return f"{variable.key} needs {_spell(variable.shape)} floats, but {variable.name} is {_spell(array.shape)}."


def _spell(shape: Sequence[int]) -> str:
    return spell(shape) or "a single number"
