"""Neighbours that are one layer: a product and its bias, constants in a row, two bounds."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from torchcorn.importing.lowering.flows import FILTERS, Made, in_order


def fused(end: Made, kept: set[Made]) -> tuple[Made, dict[Made, Made]]:
    """The new last layer, and what each layer became. The outputs of `kept` stay as they are."""
    layers = in_order(end)
    readers = Counter(source for made in layers for source in made.inputs)
    became: dict[Made, Made] = {}
    for made in layers:
        new = replace(made, inputs=tuple(became[source] for source in made.inputs))
        if len(made.inputs) == 1 and readers[made.inputs[0]] == 1 and made.inputs[0] not in kept:
            first = new.inputs[0]
            if (rule := _RULES.get((first.kind, new.kind))) and (both := rule(first, new)):
                new = replace(both, tensor=made.tensor)
        if (same := _passed_on(new)) is not None:
            readers[made] += readers[made.inputs[same]] - 1 + (made.inputs[same] in kept)
            new = new.inputs[same]
        elif new.kind == "clip" and (name := _CLIPS.get((new.settings.get("low"), new.settings.get("high")))):
            new = replace(new, kind=name, settings={})
        became[made] = new
    return became[end], became


def _passed_on(made: Made) -> int | None:
    """Which input this layer equals. The flip that a batch's random mask does not choose is multiplied by zero."""
    if made.kind == "scale":
        return 0 if _constants(made) == (1, 0) else None
    live = [at for at, source in enumerate(made.inputs) if not _is_zero(source)] if made.kind == "sum" else []
    return live[0] if len(live) == 1 and made.inputs[live[0]].shape == made.shape else None


def _constants(scale: Made) -> tuple[Any, ...]:
    return scale.settings.get("factor", 1), scale.settings.get("offset", 0)


def _is_zero(made: Made) -> bool:
    while made.kind in ("transpose", "pick"):
        made = made.inputs[0]
    return made.kind == "scale" and _constants(made) == (0, 0)


def _with_bias(first: Made, second: Made) -> Made | None:
    is_bias = set(second.weights) == {"bias"} and second.settings["per"] == first.settings.get("per", "channel")
    if not is_bias or "bias" in first.weights:
        return None
    settings: dict[str, Any] = {"bias": 0.0} if first.kind in FILTERS else {"centre": True}
    return replace(first, settings=first.settings | settings, weights=first.weights | second.weights)


def _with_scale(first: Made, second: Made) -> Made | None:
    """A norm that was written in steps."""
    is_scale = set(second.weights) == {"weight"} and second.settings["per"] == "channel"
    if not is_scale or {"weight", "bias"} & {*first.weights}:
        return None
    return replace(first, settings=first.settings | {"scale": True}, weights=second.weights | first.weights)


def _scales(first: Made, second: Made) -> Made:
    a, b, c, d = (np.array(each, float) for each in (*_constants(first), *_constants(second)))
    factor, offset = (tuple(each.tolist()) if each.ndim else float(each) for each in (a * c, b * c + d))
    return replace(first, settings={"factor": factor, "offset": offset})


def _bounds(first: Made, second: Made) -> Made | None:
    earlier = {"low": 0.0} if first.kind == "relu" else first.settings
    both = earlier | ({"low": 0.0} if second.kind == "relu" else second.settings)
    is_both = len(earlier) == 1 and len(second.settings) < 2 and len(both) == 2 and both["low"] <= both["high"]
    return replace(first, kind="clip", settings=both) if is_both else None


_CLIPS: dict[tuple[float | None, float | None], str] = {(0, None): "relu", (0, 6): "relu6"}
_RULES: dict[tuple[str, str], Callable[[Made, Made], Made | None]] = {
    **{(kind, "affine"): _with_bias for kind in (*FILTERS, "affine")},
    **{(kind, "affine"): lambda a, b: _with_bias(a, b) or _with_scale(a, b) for kind in ("batch_norm", "layer_norm")},
    **dict.fromkeys((("clip", "clip"), ("relu", "clip"), ("clip", "relu")), _bounds),
    ("scale", "scale"): _scales,
}
