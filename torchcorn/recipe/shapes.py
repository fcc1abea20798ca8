"""Each layer's name, inputs and shapes: the one plan behind the torch model and the TensorFlow graph."""

import keyword
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

from torchcorn.errors import InputError, some_of
from torchcorn.recipe.layer_rules import Misfit, Shape, Weighted, kind, pair, spell
from torchcorn.recipe.layers import Conv, Layer
from torchcorn.recipe.settings import Recipe

INPUT = "input"  # What `inputs` calls the normalised image.
MAX_WEIGHTS = 1_000_000_000
MAX_VALUES = 1_000_000_000  # In one layer's output for one image.


@dataclass(frozen=True)
class Placed:
    """A layer in its place. `name`, such as conv2, is its key in the state_dict."""

    name: str
    layer: Layer
    sources: tuple[str, ...]  # The layers that it reads.
    inputs: tuple[Shape, ...]
    output: Shape

    @property
    def input(self) -> Shape:
        return self.inputs[0]

    @property
    def variables(self) -> dict[str, Shape]:
        return self.layer.variables(self.input, self.output)

    @property
    def weight_count(self) -> int:
        return math.prod(self.variables.get("weight", (0,)))


def same_padding(size: int, kernel: int, stride: int) -> tuple[int, int]:
    """TensorFlow's SAME padding before and after one axis. The odd pixel goes after."""
    total = max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)
    return total // 2, total - total // 2


def layer_names(kinds: Iterable[str], given: Iterable[str | None] = repeat(None)) -> list[str]:
    """A layer without a name has its kind and its number among all of that kind, so naming one renames no other."""
    seen: Counter[str] = Counter()
    names = []
    for tag, name in zip(kinds, given, strict=False):
        seen[tag] += 1
        names.append(name if name and tag != "backbone" else f"{tag}{'_' * tag[-1:].isdigit()}{seen[tag]}")
    return names


def names_of(layers: Sequence[Layer]) -> list[str]:
    return layer_names(map(kind, layers), (layer.name for layer in layers))


def is_layer_name(name: str) -> bool:
    """Names become attributes and variables in generated source, so they are plain identifiers."""
    return bool(re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,99}", name)) and not keyword.iskeyword(name) and name != INPUT


def network_input(recipe: Recipe, image_shape: Sequence[int]) -> Shape:
    """The shape that the first layer sees, after the recipe's crop."""
    height, width, channels = image_shape
    crop = pair(recipe.input.crop) if recipe.input.crop else (height, width)
    if crop[0] > height or crop[1] > width:
        raise InputError(f"input.crop is {crop[0]}x{crop[1]}, but the images are only {height}x{width}.")
    return (*crop, channels)


def place_layers(recipe: Recipe, image_shape: Sequence[int], outputs: int) -> tuple[Placed, ...]:
    layers = recipe.model.layers
    if not layers:
        raise InputError("This recipe has no model.layers. List them, or give your own module with --module.")
    shapes, plan = {INPUT: network_input(recipe, image_shape)}, []
    for name, layer in zip(names_of(layers), layers, strict=True):
        plan.append(_place(name, layer, shapes, outputs))
        shapes[name] = plan[-1].output
    for placed in [placed for placed in plan if isinstance(placed.layer, Weighted)][:-1]:
        if isinstance(placed.layer, Conv) and placed.layer.channels is None:
            raise InputError(f"Layer {placed.name} needs `channels`. Only a network's head may leave them to the data.")
    read = {source for placed in plan for source in placed.sources}
    if unread := [placed.name for placed in plan[:-1] if placed.name not in read]:
        raise InputError(f"No layer reads {some_of(unread)}. List it in a later layer's `inputs`, or take it out.")
    if plan[-1].output != (outputs,):
        raise InputError(
            f"The last layer, {plan[-1].name}, gives {spell(plan[-1].output)} outputs, but the data needs {outputs}. "
            'End model.layers with {type = "dense"} and no `units`.'
        )
    if (weights := sum(placed.weight_count for placed in plan)) > MAX_WEIGHTS:
        raise InputError(
            f"On {spell(image_shape)} images this network has {weights:,} weights; the limit is {MAX_WEIGHTS:,}. "
            "Use smaller images, more pooling or fewer units."
        )
    return tuple(plan)


def _place(name: str, layer: Layer, earlier: dict[str, Shape], outputs: int) -> Placed:
    if not is_layer_name(name):
        raise InputError(
            f"{name!r} cannot name a layer. Use up to 100 letters, digits and underscores, starting with a letter, "
            f"and neither {INPUT} nor a Python keyword."
        )
    if name in earlier:
        raise InputError(f"Two layers are named {name}. Give one of them another `name`.")
    sources = layer.inputs or (next(reversed(earlier)),)
    if unknown := [source for source in sources if source not in earlier]:
        nearest = some_of([*reversed(earlier)])
        raise InputError(f"Layer {name} reads {unknown[0]!r}, which is not among the layers before it: {nearest}.")
    inputs = tuple(earlier[source] for source in sources)
    try:
        output = layer.output(inputs, outputs)
    except Misfit as misfit:
        raise InputError(f"Layer {name} {misfit}.") from None
    if math.prod(output) > MAX_VALUES:
        raise InputError(f"Layer {name} gives {spell(output)} values for each image; the limit is {MAX_VALUES:,}.")
    return Placed(name, layer, sources, inputs, output)
