"""The kinds of layer that a recipe can list: their settings and shapes. Padding and argument names follow TensorFlow.

The activations are in activations.py. Each kind has its torch form in model/forms/, and its twin in
comparing/peers/tensorflow_layers.py.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Union

from msgspec import Meta

from torchcorn.recipe import activations as activations
from torchcorn.recipe.layer_rules import (
    Amount,
    AnyLayer,
    Count,
    Index,
    Join,
    Margins,
    Misfit,
    Number,
    Padding,
    Per,
    Rescaled,
    Shape,
    Weighted,
    Window,
    image,
    kind,
    pair,
    reach,
    slide,
    spell,
)

Epsilon = Annotated[float, Meta(gt=0, le=1)]


class Filtered(Weighted, frozen=True, kw_only=True):
    kernel: Window
    stride: Window = 1
    dilation: Window = 1
    padding: Padding = "same"

    def size(self, given: Shape) -> Shape:
        return slide(given, reach(self.kernel, self.dilation), self.stride, self.padding)


class Conv(Filtered, frozen=True, kw_only=True, tag="conv"):
    channels: Count | None = None  # A network's last layer with weights may leave it to the data.
    groups: Count = 1

    def shape(self, given: Shape, outputs: int) -> Shape:
        channels = self.channels or outputs
        if image(given)[2] % self.groups or channels % self.groups:
            raise Misfit(f"has {self.groups} groups, which must divide both {given[2]} and {channels} channels")
        return (*self.size(given), channels)

    def weight_shape(self, given: Shape, output: Shape) -> Shape:
        return (*pair(self.kernel), given[2] // self.groups, output[2])


class DepthwiseConv(Filtered, frozen=True, kw_only=True, tag="depthwise_conv"):
    multiplier: Count = 1

    def shape(self, given: Shape, outputs: int) -> Shape:
        return (*self.size(given), given[2] * self.multiplier)

    def weight_shape(self, given: Shape, output: Shape) -> Shape:
        return (*pair(self.kernel), given[2], self.multiplier)


class Dense(Weighted, frozen=True, kw_only=True, tag="dense"):
    """Flattens images in H, W, C order. Without `units` it has one for each class, or one for a value."""

    units: Count | None = None

    def shape(self, given: Shape, outputs: int) -> Shape:
        return (self.units or outputs,)

    def weight_shape(self, given: Shape, output: Shape) -> Shape:
        return math.prod(given), output[0]


class Backbone(AnyLayer, frozen=True, kw_only=True, tag="backbone"):
    """A whole timm network with a new head. It takes inputs from 0 to 1 and normalises them its own way."""

    name: str  # timm's name for the network. The layer itself is always backbone1, backbone2 and so on.
    pretrained: bool = True

    def shape(self, given: Shape, outputs: int) -> Shape:
        image(given)
        return (outputs,)


class Pool(AnyLayer, frozen=True, kw_only=True):
    kernel: Window = 2
    stride: Window = 2
    padding: Padding = "same"

    def shape(self, given: Shape, outputs: int) -> Shape:
        return (*slide(given, self.kernel, self.stride, self.padding), given[2])


class MaxPool(Pool, frozen=True, tag="max_pool"):
    pass


class AveragePool(Pool, frozen=True, tag="average_pool"):
    """Padding does not count towards the mean."""


class GlobalPool(AnyLayer, frozen=True, tag="global_pool"):
    """The mean of each channel."""

    def shape(self, given: Shape, outputs: int) -> Shape:
        return image(given)[2:]


class GlobalMaxPool(AnyLayer, frozen=True, tag="global_max_pool"):
    def shape(self, given: Shape, outputs: int) -> Shape:
        return image(given)[2:]


class ChannelPool(AnyLayer, frozen=True, kw_only=True, tag="channel_pool"):
    """One channel from all of a pixel's."""

    reduce: Literal["mean", "max"] = "mean"

    def shape(self, given: Shape, outputs: int) -> Shape:
        return (*given[:-1], 1)


class BatchNorm(Rescaled, frozen=True, kw_only=True, tag="batch_norm"):
    decay: Annotated[float, Meta(ge=0, lt=1)] = 0.9
    epsilon: Epsilon = 1e-5
    # What the moving variance follows. TensorFlow's fused kernel divides by n - 1; its other forms and Keras 3, by n.
    variance: Literal["unbiased", "biased"] = "unbiased"

    def variables(self, given: Shape, output: Shape) -> dict[str, Shape]:
        return super().variables(given, output) | dict.fromkeys(("running_mean", "running_var"), given[-1:])


class LayerNorm(Rescaled, frozen=True, kw_only=True, tag="layer_norm"):
    epsilon: Epsilon = 1e-3
    over: Literal["channels", "pixels", "all"] = "channels"
    per: Per = "channel"

    def shape(self, given: Shape, outputs: int) -> Shape:
        return image(given) if self.over == "pixels" else given


class Affine(Rescaled, frozen=True, kw_only=True, tag="affine"):
    per: Per = "channel"


class Lrn(AnyLayer, frozen=True, kw_only=True, tag="lrn"):
    """x / (bias + alpha * sum of squares over 2 * radius + 1 channels) ** beta."""

    radius: Annotated[int, Meta(ge=0, le=1000)] = 5
    bias: Amount = 1.0
    alpha: Amount = 1.0
    beta: Amount = 0.5

    def shape(self, given: Shape, outputs: int) -> Shape:
        return image(given)


class Standardise(AnyLayer, frozen=True, tag="standardise"):
    def shape(self, given: Shape, outputs: int) -> Shape:
        return image(given)


class L2Normalise(AnyLayer, frozen=True, kw_only=True, tag="l2_normalise"):
    epsilon: Epsilon = 1e-12  # The least sum of squares.


class Dropout(AnyLayer, frozen=True, kw_only=True, tag="dropout"):
    keep: Annotated[float, Meta(gt=0, le=1)]
    per: Literal["element", "channel", "image"] = "element"  # What is kept or dropped as one.


class Scale(AnyLayer, frozen=True, kw_only=True, tag="scale"):
    """x * factor + offset, for constants. A list has a value for each channel, and is kept in float32."""

    factor: Number | tuple[Number, ...] = 1.0
    offset: Number | tuple[Number, ...] = 0.0

    def shape(self, given: Shape, outputs: int) -> Shape:
        for values in (self.factor, self.offset):
            if isinstance(values, tuple) and len(values) != given[-1]:
                raise Misfit(f"lists {len(values)} constants for {given[-1]} channels")
        return given


class Sum(Join, frozen=True, tag="sum"):
    pass


class Product(Join, frozen=True, tag="product"):
    pass


class Maximum(Join, frozen=True, tag="maximum"):
    pass


class Concat(Join, frozen=True, kw_only=True, tag="concat"):
    advice: ClassVar[str] = "They may differ only along the axis that is joined"
    axis: Literal["rows", "columns", "channels"] = "channels"

    def joined(self, shapes: Sequence[Shape]) -> Shape | None:
        first = shapes[0] if self.axis == "channels" else image(shapes[0])
        at = len(first) - ("channels", "columns", "rows").index(self.axis) - 1
        if any(
            (len(shape), shape[:at], shape[at + 1 :]) != (len(first), first[:at], first[at + 1 :]) for shape in shapes
        ):
            return None
        return (*first[:at], sum(shape[at] for shape in shapes), *first[at + 1 :])


class Bordered(AnyLayer, frozen=True, kw_only=True):
    rows: Margins = (0, 0)
    columns: Margins = (0, 0)
    channels: Margins = (0, 0)

    def margins(self, given: Shape) -> list[Margins]:
        """For each axis of `given`."""
        rank = len(image(given) if any(self.rows + self.columns) else given)
        return [self.rows, self.columns, self.channels][-rank:]


class Pad(Bordered, frozen=True, kw_only=True, tag="pad"):
    mode: Literal["constant", "reflect", "symmetric"] = "constant"
    value: Number = 0.0

    def shape(self, given: Shape, outputs: int) -> Shape:
        axes = list(zip(given, self.margins(given), strict=True))
        if self.mode != "constant" and any(max(both) > size - (self.mode == "reflect") for size, both in axes):
            raise Misfit(f"mirrors more than its {spell(given)} input holds")
        return tuple(size + sum(both) for size, both in axes)


class Crop(Bordered, frozen=True, kw_only=True, tag="crop"):
    def shape(self, given: Shape, outputs: int) -> Shape:
        left = tuple(size - sum(both) for size, both in zip(given, self.margins(given), strict=True))
        if min(left) < 1:
            raise Misfit(f"leaves nothing of its {spell(given)} input")
        return left


class Pick(AnyLayer, frozen=True, kw_only=True, tag="pick"):
    """These channels in this order: [2, 1, 0] turns RGB into BGR."""

    channels: Annotated[tuple[Index, ...], Meta(min_length=1)]

    def shape(self, given: Shape, outputs: int) -> Shape:
        if max(self.channels) >= given[-1]:
            raise Misfit(f"picks channel {max(self.channels)}, but its input has only 0 to {given[-1] - 1}")
        return (*given[:-1], len(self.channels))


class Flatten(AnyLayer, frozen=True, tag="flatten"):
    def shape(self, given: Shape, outputs: int) -> Shape:
        return (math.prod(given),)


class Reshape(AnyLayer, frozen=True, kw_only=True, tag="reshape"):
    """The same values, in H, W, C order, as an image of another shape."""

    to: tuple[Count, Count, Count]

    def shape(self, given: Shape, outputs: int) -> Shape:
        if math.prod(self.to) != math.prod(given):
            raise Misfit(f"cannot make {spell(self.to)} of {spell(given)}")
        return self.to


class Transpose(AnyLayer, frozen=True, kw_only=True, tag="transpose"):
    order: tuple[Index, Index, Index]  # Of the axes H, W and C, which are 0, 1 and 2.

    def shape(self, given: Shape, outputs: int) -> Shape:
        if sorted(self.order) != [0, 1, 2]:
            raise Misfit("needs an `order` of 0, 1 and 2")
        return tuple(image(given)[axis] for axis in self.order)


class Resample(AnyLayer, frozen=True, kw_only=True, tag="resize"):
    """tf.image.resize without antialiasing. `align` is TensorFlow 2's by default; TensorFlow 1's is "origin"."""

    size: Window
    method: Literal["bilinear", "nearest", "bicubic"] = "bilinear"
    align: Literal["centres", "corners", "origin"] = "centres"

    def shape(self, given: Shape, outputs: int) -> Shape:
        return (*pair(self.size), image(given)[2])


def _kinds(parent: type[AnyLayer]) -> list[type[AnyLayer]]:
    children = parent.__subclasses__()
    return [each for child in children for each in _kinds(child)] if children else [parent]


KINDS = {kind(each): each for each in _kinds(AnyLayer)}

if TYPE_CHECKING:
    Layer = AnyLayer
else:
    Layer = Union[*KINDS.values()]
