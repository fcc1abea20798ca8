"""Layers that authors write out as arithmetic. Each is proved by its normal form. The rest stays arithmetic."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torchcorn.importing.lowering.flows import BatchMoments, Flow, Formula
from torchcorn.importing.lowering.polynomials import (
    Applied,
    Opaque,
    Polynomial,
    Region,
    absolute,
    call,
    larger,
    mean,
    number,
    symbol,
)
from torchcorn.importing.lowering.values import FED_NUMBER, Numbers, tidy

Settings = dict[str, Any]
Parts = dict[str, Numbers]
_MOST_STARTS = 24


@dataclass
class Idiom:
    kind: str
    start: Flow
    settings: Settings = field(default_factory=dict)
    weights: Parts = field(default_factory=dict)
    channels_first: bool | None = None  # None where the layer treats all elements alike.
    statistics: BatchMoments | None = None
    factor: float = 1.0  # A constant that follows the layer.
    is_fed: bool = False
    is_loose: bool = False  # An earlier start may take in more of it.


def recognise(end: Formula) -> Idiom | None:
    """The layer that ends with this arithmetic, if there is one."""
    loose = None
    for start in _starts(end):
        region = Region(start)
        with suppress(Opaque):
            form = region.form(end)
            for match in (_dropout, _normalisation, _standardisation, _leaky_relu, _activation):
                if found := match(form, region):
                    if not found.is_loose:
                        return found
                    loose = loose or found
    return loose


def _starts(end: Formula) -> Iterator[Flow]:
    found: list[Flow] = [end]
    for flow in found:
        if len(found) < _MOST_STARTS and isinstance(flow, Formula) and not flow.settled:
            found += [each for each in flow.operands if isinstance(each, Flow) and each not in found]
        if flow is not end and flow.images and flow.shape == end.shape and not flow.is_pooled:
            yield flow


def _dropout(form: Polynomial, region: Region) -> Idiom | None:
    """x * mask / keep, where the mask is floor(keep + uniform), or a comparison of a uniform draw."""
    masks = form.calls("Floor") + form.calls("Step")
    if len(masks) != 1 or len((test := masks[0].argument).factors) != 1 or "drawn" in region.marks:
        return None
    (noise,) = test.factors
    if not isinstance(noise, Formula) or noise.op != "RandomUniform":
        return None
    slope, mask = test.coefficient(symbol(noise)), symbol(masks[0])
    if test != symbol(noise) * slope + test.constant or slope not in ((1,) if masks[0].name == "Floor" else (1, -1)):
        return None
    keep = test.constant + (masks[0].name == "Step" and slope == 1)
    if form.coefficient(region.x):
        mask, keep = number(1) - mask, 1 - keep
    scale = abs(form.coefficient(region.x * symbol(masks[0])))
    if form != region.x * mask * scale or not 0 < keep <= 1 or not (per := _dropped(noise, region.start)):
        return None
    factor = 1.0 if abs(scale * keep - 1) < 1e-5 else scale * keep
    is_loose = factor != 1
    if is_fed := "fed" in region.marks:
        if min(abs(keep - FED_NUMBER), abs(1 - keep - FED_NUMBER)) > 1e-5 or 1 not in (factor, scale):
            return None
        keep = factor = 1.0
    is_fed |= any(leaf.node.op == "PlaceholderWithDefault" for each in region.numbers for leaf in each.leaves())
    settings = {"keep": tidy(keep, 6), "per": per}
    layout = None if per == "element" else region.start.channels_first
    return Idiom("dropout", region.start, settings, {}, layout, None, factor, is_fed and keep == 1, is_loose)


def _dropped(noise: Flow, start: Flow) -> str | None:
    rank = len(start.shape)
    sizes = ((1,) * rank + noise.shape)[-rank:][1:]
    channel = 0 if start.channels_first else rank - 2
    by_channel = tuple(size if axis == channel else 1 for axis, size in enumerate(start.shape[1:]))
    return {by_channel: "channel", (1,) * len(sizes): "image", start.shape[1:]: "element"}.get(sizes)


def _normalisation(form: Polynomial, region: Region) -> Idiom | None:
    """(x - mean) / sqrt(variance + epsilon), with or without a learned scale and offset."""
    roots = form.calls("Sqrt")
    if len(roots) != 1 or region.marks & {"fed", "drawn"} or not 0 <= roots[0].argument.constant <= 1:
        return None
    x, root, epsilon = region.x, symbol(roots[0]), roots[0].argument.constant
    variance = roots[0].argument - epsilon
    weights = [factor for factor in form.factors if isinstance(factor, Numbers)]
    scale = next((each for each in weights if form.coefficient(x * symbol(each) / root)), None)
    offset = next((each for each in weights if form.coefficient(symbol(each))), None)
    gain = (symbol(scale) if scale else number(1)) / root
    centre = x - (form - (symbol(offset) if offset else 0)) / gain
    parts = {part: known for part, known in (("weight", scale), ("bias", offset)) if known}
    settings: Settings = {"epsilon": max(tidy(epsilon), 1e-30), "scale": bool(scale), "centre": bool(offset)}
    if not epsilon and not region.start.is_learned:
        return None  # Constants that bring the pixels into range.
    rank = len(region.start.shape)
    if (moving_mean := _lone(centre)) and (moving_variance := _lone(variance)):
        parts |= {"running_mean": moving_mean, "running_var": moving_variance}
        return _batch_norm(region, settings, parts, None, None)
    means = centre.calls("Mean")
    axes = means[0].axes if means else ()
    if not axes or centre != mean(x, axes) or variance not in _variances(x, axes):
        return None
    if 0 in axes and len(axes) == rank - 1:
        (channel,) = set(range(rank)) - set(axes)
        statistics = BatchMoments(region.wires_of(centre), region.wires_of(variance))
        return _batch_norm(region, settings, parts, channel, statistics)
    return _layer_norm(region, settings, parts, axes)


def _variances(x: Polynomial, axes: tuple[int, ...]) -> tuple[Polynomial, Polynomial]:
    """As it is, and guarded against rounding below zero."""
    variance = mean(x * x, axes) - mean(x, axes) * mean(x, axes)
    return variance, larger(variance, 0)


def _lone(form: Polynomial) -> Numbers | None:
    return next((each for each in form.factors if isinstance(each, Numbers) and form == symbol(each)), None)


def _batch_norm(
    region: Region, settings: Settings, parts: Parts, axis: int | None, statistics: BatchMoments | None
) -> Idiom | None:
    shape = region.start.shape
    for channel in (len(shape) - 1, 1) if len(shape) == 4 else (len(shape) - 1,):
        is_lined_up = region.spans <= {(channel,) if shape[channel] > 1 else ()} and axis in (None, channel)
        if is_lined_up and all(known.array.size == shape[channel] for known in parts.values()):
            settings |= {"variance": "biased"}
            return Idiom("batch_norm", region.start, settings, parts, channel < len(shape) - 1, statistics)
    return None


def _layer_norm(region: Region, settings: Settings, parts: Parts, axes: tuple[int, ...]) -> Idiom | None:
    shape = region.start.shape
    last = len(shape) - 1
    over = {tuple(range(1, last + 1)): "all", (last,): "channels"} | ({(1, 2): "pixels"} if last == 3 else {})
    is_by_channel = region.spans <= {(last,)} and all(known.array.size == shape[last] for known in parts.values())
    if axes not in over or not is_by_channel:
        return None
    return Idiom("layer_norm", region.start, settings | {"over": over[axes]}, parts, False)


def _standardisation(form: Polynomial, region: Region) -> Idiom | None:
    """tf.image.per_image_standardization, as each version of TensorFlow spells it."""
    start, x = region.start, region.x
    if not form.calls("sum") or len(start.shape) < 3 or region.marks - {"batch"} or region.spans:
        return None
    rank, size = len(start.shape), math.prod(start.shape)
    floors = [known for known in region.numbers if abs(known.array * math.sqrt(size) - 1).max() < 1e-6]
    for axes in {tuple(range(rank - 3, rank)), tuple(range(start.count > 1, rank))}:
        if (start.count > 1 and 0 in axes) or math.prod(start.shape[axis] for axis in axes) != size:
            continue
        centre = mean(x, axes)
        for spread in _variances(x, axes):
            if any(form == (x - centre) / larger(call("Sqrt", spread), region.form(floor)) for floor in floors):
                return Idiom("standardise", start, channels_first=start.channels_first)
    return None


def _leaky_relu(form: Polynomial, region: Region) -> Idiom | None:
    start, x = region.start, region.x
    if region.marks or not (form.calls("Abs") or form.calls("Step")):
        return None
    for positive in ((x + absolute(x)) / 2, x * call("Step", x)):
        slope = form.coefficient(x) - form.coefficient(absolute(x))
        if form == positive + (x - positive) * slope:
            return Idiom("leaky_relu", start, {"alpha": tidy(slope, 6)}) if slope else Idiom("relu", start)
        for weight in (factor for factor in form.factors if isinstance(factor, Numbers)):
            shape, last = start.shape, len(start.shape) - 1
            whole = tuple(axis for axis, size in enumerate(shape) if size > 1)
            per = {whole: "element", (): "layer", (last,): "channel"}.get(min(region.spans, default=()))
            if per and len(region.spans) == 1 and form == positive + (x - positive) * symbol(weight):
                return Idiom("prelu", start, {"per": per}, {"weight": weight}, False)
    return None


def _activation(form: Polynomial, region: Region) -> Idiom | None:
    x, last = region.x, (len(region.start.shape) - 1,)
    if region.marks or region.spans or not any(isinstance(factor, Applied) for factor in form.factors):
        return None
    cubic = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    forms: dict[Polynomial, tuple[str, dict[str, Any]]] = {
        x * call("Sigmoid", x): ("silu", {}),
        call("Relu6", x + 3) / 6: ("hard_sigmoid", {}),
        x * call("Relu6", x + 3) / 6: ("hard_swish", {}),
        x * call("Tanh", call("Softplus", x)): ("mish", {}),
        x * (call("Erf", x / math.sqrt(2)) + 1) / 2: ("gelu", {}),
        x * call("Erfc", x / -math.sqrt(2)) / 2: ("gelu", {}),
        x * (call("Tanh", cubic) + 1) / 2: ("gelu", {"approximate": True}),
    }
    if form in forms:
        return Idiom(forms[form][0], region.start, forms[form][1])
    for powers in (call("Exp", x), call("Exp", x - call("Max", x, last))):
        if form == powers / (mean(powers, last) * region.start.shape[-1]):
            return Idiom("softmax", region.start, channels_first=False)
    return None
