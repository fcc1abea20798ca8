"""What was done to photos before they reached the graph. The files do not say, so the user or the data must."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from torchcorn.recipe.layer_rules import pair
from torchcorn.recipe.settings import Data

Image = tuple[int, int, int]
Range = tuple[float, float]
# The first three resize a photo. `border` puts a smaller image on black, and `centre` cuts the middle out of a larger.
Fitting = Literal["stretch", "crop", "pad", "border", "centre"]
USUAL_RANGES: tuple[Range, ...] = ((0, 1), (0, 255), (-1, 1), (-0.5, 0.5))
# keras.applications' "caffe" and "torch" modes: the means and deviations of red, green and blue.
IMAGENET = {
    "imagenet-means": ((123.68, 116.779, 103.939), (1.0, 1.0, 1.0)),
    "imagenet-deviations": ((0.485 * 255, 0.456 * 255, 0.406 * 255), (0.229 * 255, 0.224 * 255, 0.225 * 255)),
}


@dataclass(frozen=True)
class Preparation:
    pixels: Range | str  # What black and white became, or a key of IMAGENET.
    channel_order: Literal["rgb", "bgr"] = "rgb"
    fit: Fitting = "stretch"
    size: tuple[int, int] | None = None  # Of the images, for `border` and `centre`.

    @property
    def range(self) -> Range:
        return (0, 255) if isinstance(self.pixels, str) else self.pixels

    @property
    def resizing(self) -> Literal["stretch", "crop", "pad"]:
        return "stretch" if self.fit in ("border", "centre") else self.fit

    def image(self, wanted: Image) -> Image:
        return (*self.size, wanted[2]) if self.size and self.fit in ("border", "centre") else wanted

    def border(self, wanted: Image) -> tuple[int, int, int, int]:
        rows, columns = (max(theirs - ours, 0) for theirs, ours in zip(wanted[:2], self.image(wanted), strict=False))
        return rows // 2, math.ceil(rows / 2), columns // 2, math.ceil(columns / 2)

    def by_channel(self) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        """Each channel's factor and offset, in the graph's order."""
        if not isinstance(self.pixels, str):
            return None
        means, deviations = np.array(IMAGENET[self.pixels])[:, :: -1 if self.channel_order == "bgr" else 1]
        return tuple((1 / deviations).tolist()), tuple((-means / deviations).tolist())

    def layers(self, wanted: Image, black: float) -> list[dict[str, Any]]:
        """What comes between the recipe's [input] and the graph's own layers."""
        margins, layers = self.border(wanted), list[dict[str, Any]]()
        if any(margins):
            layers.append({"type": "pad", "rows": margins[:2], "columns": margins[2:], "value": black})
        if self.channel_order == "bgr":
            layers.append({"type": "pick", "channels": (2, 1, 0)})
        if constants := self.by_channel():
            layers.append({"type": "scale", "factor": constants[0], "offset": constants[1]})
        return layers

    def option(self, name: str) -> str:
        """As it is typed."""
        if name != "pixels":
            return f"--{name.replace('_', '-')} {getattr(self, name)}"
        if isinstance(self.pixels, str):
            return f"--normalise {self.pixels}"
        return "--pixel-range {:g} {:g}".format(*self.pixels)


def stated_shape(data: Data) -> Image:
    return data.shape or (*pair(data.size), data.channels)
