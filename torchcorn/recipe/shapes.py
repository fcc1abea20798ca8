"""Names, shapes and padding for a layer list: the one plan behind the torch model and the TensorFlow graph."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchcorn.errors import InputError
from torchcorn.recipe.layers import Backbone, Conv, Dense, GlobalPool, Layer, Lrn, Pool, kind, pair
from torchcorn.recipe.settings import Recipe

Shape = tuple[int, ...]  # (height, width, channels) for images, (units,) once flat.
MAX_WEIGHTS = 1_000_000_000


@dataclass(frozen=True)
class Placed:
    """A layer in its place. `name`, such as conv2, is its key in the state_dict."""

    name: str
    layer: Layer
    input: Shape
    output: Shape
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # Top, bottom, left, right.

    @property
    def weight_count(self) -> int:
        if isinstance(self.layer, Conv):
            return math.prod(pair(self.layer.kernel)) * self.input[-1] * self.output[-1]
        return math.prod(self.input) * self.output[0] if isinstance(self.layer, Dense) else 0


def same_padding(size: int, kernel: int, stride: int) -> tuple[int, int]:
    """TensorFlow's SAME padding before and after one axis. The odd pixel goes after."""
    total = max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)
    return total // 2, total - total // 2


def layer_names(kinds: Iterable[str]) -> list[str]:
    seen: Counter[str] = Counter()
    names = []
    for name in kinds:
        seen[name] += 1
        names.append(f"{name}{seen[name]}")
    return names


def network_input(recipe: Recipe, image_shape: Sequence[int]) -> Shape:
    """The shape that the first layer sees, after the recipe's crop."""
    height, width, channels = image_shape
    crop = pair(recipe.input.crop) if recipe.input.crop else (height, width)
    if crop[0] > height or crop[1] > width:
        raise InputError(f"input.crop is {crop[0]}x{crop[1]}, but the images are only {height}x{width}.")
    return (*crop, channels)


def place_layers(recipe: Recipe, image_shape: Sequence[int], outputs: int) -> tuple[Placed, ...]:
    shape = network_input(recipe, image_shape)
    plan = []
    for name, layer in zip(layer_names(map(kind, recipe.model.layers)), recipe.model.layers, strict=True):
        plan.append(_place(name, layer, shape, outputs))
        shape = plan[-1].output
    if shape != (outputs,):
        raise InputError(
            f"The last layer, {plan[-1].name}, gives {_spell(shape)} outputs, but the data needs {outputs}. "
            'End model.layers with {type = "dense"} and no `units`.'
        )
    if (weights := sum(placed.weight_count for placed in plan)) > MAX_WEIGHTS:
        raise InputError(
            f"On {_spell(image_shape)} images this network has {weights:,} weights; the limit is {MAX_WEIGHTS:,}. "
            "Use smaller images, more pooling or fewer units."
        )
    return tuple(plan)


def _place(name: str, layer: Layer, shape: Shape, outputs: int) -> Placed:
    if isinstance(layer, Dense):
        return Placed(name, layer, shape, (layer.units or outputs,))
    if isinstance(layer, Conv | Pool | GlobalPool | Lrn | Backbone) and len(shape) != 3:
        raise InputError(f"Layer {name} needs an image, but an earlier layer has flattened it.")
    if isinstance(layer, Backbone):
        return Placed(name, layer, shape, (outputs,))
    if isinstance(layer, GlobalPool):
        return Placed(name, layer, shape, shape[2:])
    if not isinstance(layer, Conv | Pool):
        return Placed(name, layer, shape, shape)
    sizes, padding = [], []
    for size, kernel, stride in zip(shape[:2], pair(layer.kernel), pair(layer.stride), strict=True):
        padding.append(same_padding(size, kernel, stride) if layer.padding == "same" else (0, 0))
        sizes.append((size + sum(padding[-1]) - kernel) // stride + 1)
    if min(sizes) < 1:
        raise InputError(f"Layer {name} has a window larger than its {_spell(shape[:2])} input. Use larger images.")
    channels = layer.channels if isinstance(layer, Conv) else shape[2]
    return Placed(name, layer, shape, (*sizes, channels), (*padding[0], *padding[1]))


def _spell(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
