"""The kinds of layer that a recipe can list. Padding and argument names follow TensorFlow."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Number = Annotated[float, Meta(ge=-1e9, le=1e9)]
# Not tuple[Count, Count]: msgspec 0.23 crashes the garbage collector on a bounded int in a union with a fixed tuple.
Window = Count | Annotated[tuple[Count, ...], Meta(min_length=2, max_length=2)]
Padding = Literal["same", "valid"]


class _Layer(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True, tag_field="type"):
    pass


class Weighted(_Layer, frozen=True, kw_only=True):
    """A layer with a weight and, unless `bias` is false, a bias that starts at that value."""

    std: Amount | None = None  # Of a truncated normal. Without it, PyTorch's default initialisation.
    bias: Number | bool = 0.0
    l2: Amount = 0.0
    tf_names: tuple[str, ...] = ()  # The weight's and the bias's names in a TensorFlow checkpoint.

    def __post_init__(self) -> None:
        if self.bias is True:
            raise ValueError("`bias` is the initial value, such as 0.0, or false for none")


class Conv(Weighted, frozen=True, kw_only=True, tag="conv"):
    channels: Count
    kernel: Window
    stride: Window = 1
    padding: Padding = "same"


class Dense(Weighted, frozen=True, kw_only=True, tag="dense"):
    """Flattens images in H, W, C order. Without `units` it has one for each class, or one for a value."""

    units: Count | None = None


class Relu(_Layer, frozen=True, tag="relu"):
    pass


class Pool(_Layer, frozen=True, kw_only=True):
    kernel: Window = 2
    stride: Window = 2
    padding: Padding = "same"


class MaxPool(Pool, frozen=True, tag="max_pool"):
    pass


class AveragePool(Pool, frozen=True, tag="average_pool"):
    pass


class GlobalPool(_Layer, frozen=True, tag="global_pool"):
    """The mean of each channel."""


class Lrn(_Layer, frozen=True, kw_only=True, tag="lrn"):
    """x / (bias + alpha * sum of squares over 2 * radius + 1 channels) ** beta."""

    radius: Annotated[int, Meta(ge=0, le=1000)] = 5
    bias: Amount = 1.0
    alpha: Amount = 1.0
    beta: Amount = 0.5


class BatchNorm(_Layer, frozen=True, kw_only=True, tag="batch_norm"):
    decay: Annotated[float, Meta(ge=0, lt=1)] = 0.9
    epsilon: Annotated[float, Meta(gt=0, le=1)] = 1e-5


class Dropout(_Layer, frozen=True, kw_only=True, tag="dropout"):
    keep: Annotated[float, Meta(gt=0, le=1)]


class Backbone(_Layer, frozen=True, kw_only=True, tag="backbone"):
    """A whole timm network with a new head. It takes inputs from 0 to 1 and normalises them its own way."""

    name: str
    pretrained: bool = True


Layer = Conv | Dense | Relu | MaxPool | AveragePool | GlobalPool | Lrn | BatchNorm | Dropout | Backbone


def kind(layer: Layer) -> str:
    return str(layer.__struct_config__.tag)


def pair(window: int | tuple[int, ...]) -> tuple[int, int]:
    return (window, window) if isinstance(window, int) else (window[0], window[1])
