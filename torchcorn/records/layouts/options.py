"""What a user can say about records whose bytes do not decide their layout, and how messages ask for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchcorn.errors import InputError
from torchcorn.records.layouts.layout import ChannelOrder, Layout
from torchcorn.records.photos import Resize
from torchcorn.records.pixels.plain import MAX_PIXELS
from torchcorn.spelling import option, uses_recipe_keys

CHANNELS = (1, 3, 4)
DTYPES = ("uint8", "uint16", "int16", "int32", "int64", "float16", "float32", "float64")


class LayoutError(InputError):
    """The records are intact, but they cannot be read as labelled images, or not without an option."""


class NoLabels(LayoutError):
    """The records hold images and no labels, as a competition's test split does."""


@dataclass(frozen=True)
class Options:
    image_key: str | None = None
    label_key: str | None = None
    shape: tuple[int, int, int] | None = None  # height, width, channels
    planar: bool = False  # raw pixels are stored one channel after another
    dtype: str | None = None
    pixel_range: tuple[float, float] | None = None
    classes: tuple[str, ...] | None = None
    resize: Resize | None = None
    channel_order: ChannelOrder | None = None
    trained: Layout = field(default_factory=Layout)
    labelled: bool = True


def checked_options(
    image_key: str | None = None,
    label_key: str | None = None,
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    pixel_range: Sequence[float] | None = None,
    classes: Sequence[str] | None = None,
    resize: Resize | None = None,
    channel_order: Any = None,
    layout: Layout | None = None,
    labelled: bool = True,
) -> Options:
    """Options from the values as users give them."""
    if channel_order not in (None, "rgb", "bgr"):
        raise InputError(f"channel_order must be 'rgb' or 'bgr', not {channel_order!r}.")
    planar = shape is not None and len(shape) == 3 and shape[0] in CHANNELS and shape[2] not in CHANNELS
    return Options(
        image_key,
        label_key,
        None if shape is None else _shape([*shape[1:], shape[0]] if planar else shape),
        planar,
        None if dtype is None else _dtype(dtype),
        None if pixel_range is None else _range(pixel_range),
        None if classes is None else _classes(classes),
        resize,
        channel_order,
        layout or Layout(),
        labelled,
    )


def how_to_pass(**values: object) -> str:
    """The options as recipe keys where a recipe is in use; else also as Python keywords and flags of `inspect`."""

    def typed(value: object, brackets: str = "{}", comma: str = ",") -> str:
        return brackets.format(comma.join(map(str, value))) if isinstance(value, tuple) else str(value)

    if uses_recipe_keys():
        return " ".join(option(name, typed(value, "[{}]")) for name, value in values.items())
    keywords = ", ".join(
        f"{name}={typed(value, '({})', ', ') if isinstance(value, tuple) else repr(value)}"
        for name, value in values.items()
    )
    keys = " ".join(f"--set data.{name}={typed(value, '[{}]')}" for name, value in values.items())
    if values.keys() & {"pixel_range", "classes"}:  # which `inspect` has no use for
        return f"`{keywords}` in Python, or `{keys}` for a recipe"
    flags = " ".join(f"--{name.replace('_', '-')} {typed(value)}" for name, value in values.items())
    return f"`{keywords}` in Python, `{keys}` for a recipe, or `{flags}` for inspect"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _shape(shape: Sequence[int]) -> tuple[int, int, int]:
    sizes = [*shape, 1] if len(shape) == 2 else list(shape)
    if len(sizes) != 3 or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise InputError(f"shape must be height, width and channels, such as (128, 128, 3), not {shape!r}.")
    height, width, channels = map(int, sizes)
    if height * width > MAX_PIXELS:
        raise InputError(f"shape {shape_text(sizes)} is over the limit of {MAX_PIXELS // 10**6} megapixels.")
    return height, width, channels


def _dtype(dtype: Any) -> str:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in DTYPES:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {name!r}.")
    return name


def _range(bounds: Sequence[float]) -> tuple[float, float]:
    if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise InputError(f"pixel_range must be the values of black and white, such as (0, 1), not {bounds!r}.")
    return float(bounds[0]), float(bounds[1])


def _classes(classes: Sequence[str]) -> tuple[str, ...]:
    names = () if isinstance(classes, str | int) else tuple(map(str, classes))
    if not names or len(set(names)) < len(names):
        raise InputError(f"classes must be a list of different names, in the order of their labels, not {classes!r}.")
    return names
