"""A recipe that the user gives, against the one that the graph gives. What they compute must be the same."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec.structs import replace

from torchcorn.errors import InputError
from torchcorn.importing.preparation import USUAL_RANGES, Image, Preparation, stated_shape
from torchcorn.importing.recovery import Head, Recovered, recover_recipe
from torchcorn.importing.tracing.graph_layers import FoundNetwork
from torchcorn.importing.tracing.graph_training import FoundTraining
from torchcorn.recipe.layer_rules import kind, pair, reach, spell
from torchcorn.recipe.layers import Filtered, Pool
from torchcorn.recipe.settings import Recipe
from torchcorn.recipe.shapes import INPUT, Placed, place_layers, same_padding

Effect = tuple[Placed, dict[str, Any]]  # A layer, and all that decides its output.

# These say how a layer starts, learns or is named, or are already in its shapes.
_NO_EFFECT = ("name", "inputs", "tf_names", "std", "bias", "l2", "decay", "variance", "units", "channels")
_WAY_OUT = "Correct the recipe, or import without one to get the graph's own."


def same_layers(recipe: Recipe, shape: Image, recovered: Recovered) -> dict[str, str]:
    """The recipe's name for each layer of the graph's that has an effect in prediction."""
    if recipe.model.task != recovered.recipe.model.task:
        raise InputError(f"The recipe is for {recipe.model.task}, but the graph is not. {_WAY_OUT}")
    if not _is_near(recipe.input.range, recovered.recipe.input.range):
        raise InputError("input.range follows from the graph and from what it was fed. Say that with --pixel-range.")
    if recipe.input.standardise != recovered.recipe.input.standardise:
        does = ("does not", "does") if recovered.recipe.input.standardise else ("does", "does not")
        raise InputError(f"The recipe {does[0]} standardise each image, but the graph {does[1]}. {_WAY_OUT}")
    ours = _effects(place_layers(recipe, shape, recovered.outputs))
    theirs = _effects(place_layers(recovered.recipe, recovered.shape, recovered.outputs))
    for own, other in zip_longest(ours, theirs):
        if own is None or other is None or own[1] != other[1]:
            raise InputError(f"The recipe does not fit the graph: {_difference(own, other)}. {_WAY_OUT}")
        named = set(getattr(own[0].layer, "tf_names", ()))
        true = {each.name for key, each in recovered.weights.items() if key.startswith(f"{other[0].name}.")}
        if named - true and named <= {each.name for each in recovered.weights.values()}:
            raise InputError(
                f"The recipe does not fit the graph: it gives {own[0].name} the variables {', '.join(sorted(named))}, "
                f"and the graph {', '.join(sorted(true))}. {_WAY_OUT}"
            )
    return {other[0].name: own[0].name for own, other in zip(ours, theirs, strict=True)}


def fitted_recipe(recipe: Recipe, network: FoundNetwork, head: Head) -> dict[str, Any]:
    """The pixels that must be fed for the graph's own scaling to give the recipe's input.range."""
    low, high = recover_recipe(network, head, FoundTraining(), Preparation((0, 255))).recipe.input.range
    if (low, high) == (0, 255) and not network.inlet.is_bytes:
        return {"pixels": recipe.input.range}
    for fed in [(0, 255)] if network.inlet.is_bytes else USUAL_RANGES:
        if _is_near(recipe.input.range, [low + (high - low) * value / 255 for value in fed]):
            return {"pixels": fed}
    raise InputError(
        f"The recipe's input.range is {list(recipe.input.range)}, but the graph itself makes {low:g} and {high:g} of "
        f"0 and 255. {_WAY_OUT} If the graph was fed another range, give it with --pixel-range."
    )


def recipe_shape(recipe: Recipe, recovered: Recovered) -> tuple[Recipe, Image]:
    """The recipe with the range that was settled and the images' true size, which raw records keep whatever it says."""
    recipe = replace(recipe, input=replace(recipe.input, range=recovered.recipe.input.range))
    own, shape = stated_shape(recipe.data), recovered.shape
    is_cropped_here = recipe.input.crop and not recovered.recipe.input.crop
    if own == shape or is_cropped_here or (recipe.data.shape and math.prod(own) == math.prod(shape)):
        return recipe, own
    data = replace(recipe.data, size=shape[:2], channels=1 if shape[2] == 1 else 3, shape=recipe.data.shape and shape)
    return replace(recipe, data=data), shape


def _is_near(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return all(math.isclose(a, b, abs_tol=1e-5 * abs(ours[1] - ours[0])) for a, b in zip(ours, theirs, strict=True))


def _effects(plan: tuple[Placed, ...]) -> list[Effect]:
    found: list[Effect] = []
    position = {INPUT: 0}
    for placed in plan:
        layer, tag = placed.layer, kind(placed.layer)
        if tag in ("dropout", "flatten") or (tag == "global_pool" and placed.input[:2] == (1, 1)):
            position[placed.name] = position[placed.sources[0]]
            continue
        settings = {
            key: _plain(key, value)
            for key, value in msgspec.structs.asdict(layer).items()
            if key not in _NO_EFFECT or (tag in ("lrn", "pad", "crop", "pick") and key in ("bias", "channels"))
        }
        if isinstance(layer, Filtered | Pool):  # SAME is VALID where it adds nothing.
            spans = reach(layer.kernel, getattr(layer, "dilation", 1))
            margins = map(same_padding, placed.input, spans, pair(layer.stride))
            settings["padding"] = layer.padding if any(map(any, margins)) else "valid"
        settings |= {part: spell(shape) for part, shape in placed.variables.items()}
        settings |= {} if tag == "dense" else {"input": spell(placed.input)}
        found.append((placed, {"type": tag, **settings, "sources": [position[source] for source in placed.sources]}))
        position[placed.name] = len(found)
    return found


def _plain(key: str, value: Any) -> Any:
    if key in ("kernel", "stride", "dilation", "size"):
        return spell(pair(value))
    if isinstance(value, tuple):
        return tuple(_plain("", each) for each in value)
    return f"{value:.6g}" if isinstance(value, float) else value


def _difference(own: Effect | None, other: Effect | None) -> str:
    if own is None or other is None or own[1]["type"] != other[1]["type"]:
        ours, theirs = (each[0].name if each else "no further layer" for each in (own, other))
        return f"it has {ours} where the graph has {theirs}"
    key = next(key for key in own[1] | other[1] if own[1].get(key) != other[1].get(key))
    return f"{own[0].name}.{key} needs {own[1].get(key, 'nothing')}, where the graph has {other[1].get(key, 'none')}"
