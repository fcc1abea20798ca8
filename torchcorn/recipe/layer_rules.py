"""What all kinds of layer share: a name, inputs, and rules for the shapes of their output and variables."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Index = Annotated[int, Meta(ge=0, le=1_000_000)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Number = Annotated[float, Meta(ge=-1e9, le=1e9)]
# Not tuple[Count, Count]: msgspec 0.23 crashes the garbage collector on a bounded int in a union with a fixed tuple.
Window = Count | Annotated[tuple[Count, ...], Meta(min_length=2, max_length=2)]
Margins = tuple[Index, Index]  # Before and after.
Padding = Literal["same", "valid"]
Per = Literal["channel", "element", "layer"]  # What gets a weight of its own.

Shape = tuple[int, ...]  # (height, width, channels) for images, (units,) once flat.
MAX_WINDOW = 2048


class Misfit(Exception):
    """The end of a sentence that starts with the layer's name."""


class AnyLayer(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True, tag_field="type"):
    """By default a layer follows the one before it, keeps its shape and has no variables."""

    name: str | None = None
    inputs: tuple[str, ...] = ()

    def output(self, shapes: Sequence[Shape], outputs: int) -> Shape:
        """`outputs` is what the data needs of the last layer."""
        if len(shapes) > 1:
            raise Misfit(f"takes one input, not {len(shapes)}. Join them first, with sum, product or concat")
        return self.shape(shapes[0], outputs)

    def shape(self, given: Shape, outputs: int) -> Shape:
        return given

    def variables(self, given: Shape, output: Shape) -> dict[str, Shape]:
        """Each variable's name in torch and its shape in TensorFlow, in TensorFlow's order of creation."""
        return {}


class Learned(AnyLayer, frozen=True, kw_only=True):
    tf_names: tuple[str, ...] = ()  # Its variables' names in a TensorFlow checkpoint.


class Weighted(Learned, frozen=True, kw_only=True):
    """A layer with a weight and, unless `bias` is false, a bias that starts at that value."""

    std: Amount | None = None  # Of a truncated normal. Without it, PyTorch's default initialisation.
    bias: Number | bool = 0.0
    l2: Amount = 0.0

    def __post_init__(self) -> None:
        if self.bias is True:
            raise ValueError("`bias` is the initial value, such as 0.0, or false for none")

    def weight_shape(self, given: Shape, output: Shape) -> Shape:
        raise NotImplementedError

    def variables(self, given: Shape, output: Shape) -> dict[str, Shape]:
        return {"weight": self.weight_shape(given, output)} | ({} if self.bias is False else {"bias": output[-1:]})


class Rescaled(Learned, frozen=True, kw_only=True):
    """A layer that ends by multiplying with a weight that starts at 1, and adding a bias that starts at 0."""

    scale: bool = True
    centre: bool = True

    def variables(self, given: Shape, output: Shape) -> dict[str, Shape]:
        shape = shape_per(getattr(self, "per", "channel"), given)
        return {part: shape for part, has in (("weight", self.scale), ("bias", self.centre)) if has}


class Join(AnyLayer, frozen=True, kw_only=True):
    """Several inputs, element by element. A size of 1 repeats, and a flat input stands for one pixel."""

    advice: ClassVar[str] = "Each size must be the same in all of them, or 1"

    def output(self, shapes: Sequence[Shape], outputs: int) -> Shape:
        if len(shapes) < 2:
            raise Misfit('joins two or more layers. Name them, as in inputs = ["conv1", "conv2"]')
        if (joined := self.joined(shapes)) is None:
            raise Misfit(f"cannot join {' and '.join(map(spell, shapes))}. {self.advice}")
        return joined

    def joined(self, shapes: Sequence[Shape]) -> Shape | None:
        rank = max(map(len, shapes))
        axes = list(zip(*((1, 1, *shape)[-rank:] for shape in shapes), strict=True))
        return None if any({*sizes} - {1, max(sizes)} for sizes in axes) else tuple(map(max, axes))


def kind(layer: AnyLayer | type[AnyLayer]) -> str:
    return str(layer.__struct_config__.tag)


def pair(window: int | tuple[int, ...]) -> tuple[int, int]:
    return (window, window) if isinstance(window, int) else (window[0], window[1])


def spell(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def shape_per(per: Per, given: Shape) -> Shape:
    return {"channel": given[-1:], "element": given, "layer": (1,)}[per]


def image(given: Shape) -> Shape:
    if len(given) != 3:
        raise Misfit("needs an image, but an earlier layer has flattened it")
    return given


def reach(kernel: Window, dilation: Window) -> tuple[int, ...]:
    """How many rows and columns a dilated window spans."""
    return tuple((size - 1) * gap + 1 for size, gap in zip(pair(kernel), pair(dilation), strict=True))


def slide(given: Shape, window: Window, stride: Window, padding: Padding) -> Shape:
    """The rows and columns that a window gives as it slides over an image."""
    if max(pair(window)) > MAX_WINDOW:
        raise Misfit(f"has a window of {spell(pair(window))}; the limit is {MAX_WINDOW:,} a side")
    sizes = tuple(
        math.ceil((size if padding == "same" else size - span + 1) / step)
        for size, span, step in zip(image(given)[:2], pair(window), pair(stride), strict=True)
    )
    if min(sizes) < 1:
        raise Misfit(f"has a window larger than its {spell(given[:2])} input. Use larger images")
    return sizes
