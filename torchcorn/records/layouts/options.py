"""What a user can say about records whose bytes do not decide their layout, and how messages ask for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchcorn.errors import InputError
from torchcorn.records.layouts.layout import ChannelOrder, Layout
from torchcorn.records.photos import Resize
from torchcorn.records.pixels.plain import MAX_PIXELS
from torchcorn.spelling import option, uses_recipe_keys

CHANNELS = (1, 3, 4)
DTYPES = ("uint8", "uint16", "int16", "int32", "int64", "float16", "float32", "float64")

Assume = Callable[..., None]  # Tells the user of a guess. Its keywords are the options that would overrule it.


class LayoutError(InputError):
    """The records are intact, but they cannot be read as labelled images, or not without an option."""


class NoLabels(LayoutError):
    """The records hold images and no labels, as a competition's test split does."""


@dataclass
class Options:
    """The keywords of `TFRecordDataset`. They are checked and brought to one form as they are given."""

    image_key: str | None = None
    label_key: str | None = None
    shape: Sequence[int] | None = None  # height, width, channels
    dtype: Any = None
    pixel_range: Sequence[float] | None = None
    classes: Sequence[str] | None = None
    resize: Resize | None = None
    channel_order: ChannelOrder | None = None
    layout: Layout | None = None
    labelled: bool = True
    planar: bool = False  # `shape` was given channels first, as raw pixels that lie one channel after another

    def __post_init__(self) -> None:
        if self.shape is not None:
            sizes = [*self.shape, 1] if len(self.shape) == 2 else [*self.shape]
            if len(sizes) != 3 or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
                raise self._must_be("shape", "height, width and channels, such as (128, 128, 3)")
            if sizes[0] in CHANNELS and sizes[2] not in CHANNELS:
                sizes, self.planar = [*sizes[1:], sizes[0]], True
            self.shape = tuple(map(int, sizes))
            if self.shape[0] * self.shape[1] > MAX_PIXELS:
                raise InputError(f"shape {shape_text(sizes)} is over the limit of {MAX_PIXELS // 10**6} megapixels.")
        if self.dtype is not None:
            self.dtype = getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")
            if self.dtype not in DTYPES:
                raise self._must_be("dtype", f"one of {', '.join(DTYPES)}")
        if (bounds := self.pixel_range) is not None:
            if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
                raise self._must_be("pixel_range", "the values of black and white, such as (0, 1)")
            self.pixel_range = tuple(map(float, bounds))
        if self.classes is not None:
            names = () if isinstance(self.classes, str | int) else tuple(map(str, self.classes))
            if not names or len(set(names)) < len(names):
                raise self._must_be("classes", "a list of different names, in the order of their labels")
            self.classes = names
        if self.channel_order not in (None, "rgb", "bgr"):
            raise self._must_be("channel_order", "'rgb' or 'bgr'")

    def _must_be(self, name: str, what: str) -> InputError:
        return InputError(f"{name} must be {what}, not {getattr(self, name)!r}.")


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
