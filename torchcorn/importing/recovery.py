"""A recipe for the network that was found in a graph, with its weights and a list of what the graph left unsaid."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from torchcorn.errors import InputError, some_of
from torchcorn.importing.lowering.arranging import make
from torchcorn.importing.lowering.flows import FILTERS, Made, in_order
from torchcorn.importing.lowering.values import StoredWeight, compact, tidy
from torchcorn.importing.preparation import Image, Preparation, Range
from torchcorn.importing.tracing.graph_layers import FoundNetwork
from torchcorn.importing.tracing.graph_training import FoundTraining
from torchcorn.model.variables import STATISTICS
from torchcorn.recipe.settings import Recipe
from torchcorn.recipe.shapes import INPUT, layer_names
from torchcorn.records.layouts.raw import square_shape

_STEP_TYPES = ("int32", "int64")
_PARTS = ("weight", "bias", *STATISTICS)


@dataclass(frozen=True)
class Head:
    """The network's last layer, and what its outputs are."""

    end: Made
    is_regression: bool
    ending: str = ""  # As in `Origin`.
    gap: str = ""


@dataclass(frozen=True)
class InputStage:
    """The recipe's [input], after some of the graph's first layers have gone into it."""

    range: Range
    crop: tuple[int, int] | None = None
    standardise: bool = False


@dataclass(frozen=True)
class Recovered:
    recipe: Recipe
    shape: Image
    outputs: int
    weights: dict[str, StoredWeight]  # By state_dict key. A batch norm that must be measured has no statistics here.
    names: dict[Made, str] = field(default_factory=dict)
    stages: dict[Made, InputStage] = field(default_factory=dict)  # For the layers that went into [input].
    gaps: tuple[str, ...] = ()


def choose_head(network: FoundNetwork, wants_classes: bool | None) -> Head:
    """`wants_classes` is what the user or the data says, if anything."""
    end, (width,), use = network.end, network.end.shape, network.use
    is_sigmoid = end.kind == "sigmoid"
    if network.is_several:
        if wants_classes:
            raise InputError("This network has several heads, so its outputs are values and take no class names.")
        gap = f"that its {width} outputs are several heads: they are values here, side by side"
        return Head(end, True, gap=gap)
    if width == 1 and (is_sigmoid or use == "classes"):
        if wants_classes:
            return Head(_paired(end.inputs[0] if is_sigmoid else end), False, "logit pair" if is_sigmoid else "pair")
        gap = "what its one output is: a probability, kept as a value; --classes A,B makes two classes of it"
        return Head(end, True, "", gap) if is_sigmoid else Head(make("sigmoid", end, end.node), True, "sigmoid", gap)
    if width == 1 or wants_classes is False or (use == "values" and not wants_classes):
        return Head(end, True)
    if is_sigmoid:
        gap = "its last sigmoid: the scores before it rank the classes alike, but are not each a probability of their"
        return Head(end.inputs[0], False, "logit", f"{gap} own; to keep it, --set model.task=regression")
    gap = f"what its {width} outputs are: they are taken as class scores; for values, --set model.task=regression"
    return Head(end, False, gap=gap if use == "unknown" and not wants_classes else "")


def _paired(logit: Made) -> Made:
    """The softmax of [0, z] is [1 - sigmoid(z), sigmoid(z)]."""
    if logit.kind != "dense":
        return make("pad", logit, logit.node, channels=(1, 0))

    def widened(weight: StoredWeight) -> StoredWeight:
        return StoredWeight(weight.known, lambda array: np.insert(weight.arrange(array), 0, 0, axis=-1))

    weights = {part: widened(weight) for part, weight in logit.weights.items()}
    return replace(logit, shape=(2,), settings=logit.settings | {"units": 2}, weights=weights, tensor=None)


def recover_recipe(network: FoundNetwork, head: Head, training: FoundTraining, preparation: Preparation) -> Recovered:
    layers, wanted = in_order(head.end), network.inlet.image
    stages = _input_stages(layers, preparation)
    last, stage = list(stages.items())[-1]
    first = preparation.layers(wanted, stage.range[0])
    own = [made for made in layers if made not in stages]
    names = layer_names([*(table["type"] for table in first), *(made.kind for made in own)])
    named = dict(zip(own, names[len(first) :], strict=True))
    sources = named | {last: names[len(first) - 1] if first else INPUT}
    tables = [
        _table(made, [sources[each] for each in made.inputs], sources[before], network, training)
        for before, made in zip([last, *own], own, strict=False)
    ]
    _open_head(own, tables)
    weights = {
        f"{name}.{part}": made.weights[part] for made, name in named.items() for part in _PARTS if part in made.weights
    }
    model: dict[str, Any] = {"layers": first + tables, "task": "regression" if head.is_regression else "classification"}
    model["freeze"] = _frozen(named, training)
    step = network.probe.tensors.get(training.step.name) if training.step else None
    if training.step and step is not None and step.dtype.name in _STEP_TYPES:
        model["tf_step"] = training.step.name, step.dtype.name
    height, width, channels = shape = preparation.image(wanted)
    data: dict[str, Any] = {"size": compact(height, width), "fit": preparation.resizing}
    data |= {"channels": channels} if channels in (1, 3) else {}
    data |= {} if shape == square_shape(math.prod(shape), "uint8") else {"shape": shape}
    images = (network.delivery[1].images if network.delivery else None) or network.inlet.images
    batch_size = None if images.is_open or images.count == 1 else images.count
    crop = stage.crop and compact(*stage.crop)
    is_random = any(made.kind == "crop" and made.note for made in stages)
    table = training.sections | {
        "data": data,
        "input": {"range": stage.range, "standardise": stage.standardise, "crop": crop},
        "augment": {"random_crop": is_random},
        "model": model,
        "train": {"batch_size": batch_size} if batch_size else {},
    }
    try:
        recipe = msgspec.convert(table, Recipe)
    except msgspec.ValidationError as error:
        raise InputError(f"The graph has a setting that no recipe can hold: {error}.") from error
    gaps = [*network.notes, *_layer_notes(own), *filter(None, [head.gap]), *_weight_gaps(weights), *training.gaps]
    gaps += [f"the output {end.wire.node.name}: it is taken for an aid to training" for end in network.choice.left_out]
    gaps += ["which part a random crop takes: training draws one here too, and prediction takes the centre"] * is_random
    gaps += ["train.batch_size: the graph does not state it"] * (not batch_size)
    return Recovered(recipe, shape, head.end.shape[0], weights, named, stages, tuple(gaps))


def _input_stages(layers: list[Made], preparation: Preparation) -> dict[Made, InputStage]:
    """A first crop, scaling by constants and standardisation are the recipe's [input], in that order."""
    readers = Counter(source for made in layers for source in made.inputs)
    image = layers[0].shape
    stage = InputStage(preparation.range, (image[0], image[1]) if preparation.fit == "centre" else None)
    stages = {layers[0]: stage}
    for before, made in pairwise(layers):
        factor, offset = made.settings.get("factor", 1), made.settings.get("offset", 0)
        bounds = made.settings.get("low"), made.settings.get("high")
        if made.inputs != (before,) or readers[before] > 1 or stage.standardise or preparation.by_channel():
            break
        if made.kind == "scale" and np.ndim(factor) == np.ndim(offset) == 0 and factor:
            low, high = (value * factor + offset for value in stage.range)
            digits = 6 - math.floor(math.log10(abs(high - low) * 1.001))
            stage = replace(stage, range=(tidy(round(low, digits), 9), tidy(round(high, digits), 9)))
        elif made.kind == "clip" and all(np.clip(x, *bounds) == x for x in stage.range):
            pass  # No pixel reaches its bounds.
        elif preparation.fit == "border":
            break
        elif made.kind == "standardise":
            stage = replace(stage, standardise=True)
        elif made.kind == "crop" and made.note and not stage.crop and made.shape[2] == image[2] and _is_central(made):
            stage = replace(stage, crop=(made.shape[0], made.shape[1]))
        else:
            break
        stages[made] = stage
    return stages


def _is_central(crop: Made) -> bool:
    return all(before == (before + after) // 2 for before, after in crop.settings.values())


def _table(
    made: Made, sources: list[str], previous: str, network: FoundNetwork, training: FoundTraining
) -> dict[str, Any]:
    table = {"type": made.kind, **made.settings} | ({} if sources == [previous] else {"inputs": sources})
    if made.kind in FILTERS:
        kernel, bias = made.weights["weight"].source, made.weights.get("bias")
        deviation, start = network.probe.initial_values(kernel)
        table |= {"std": 0.0 if start == 0 else deviation, "l2": training.l2.get(kernel, 0.0)}
        table["bias"] = (network.probe.initial_values(bias.source)[1] or 0.0) if bias else False
    return {key: value for key, value in table.items() if key not in ("bias", "l2") or value or value is False}


def _open_head(layers: list[Made], tables: list[dict[str, Any]]) -> None:
    """The last layer with a kernel takes its size from the data, so that `start_from` can give it other classes."""
    for made, table in zip(reversed(layers), reversed(tables), strict=True):
        is_grouped = made.kind == "depthwise_conv" or made.settings.get("groups", 1) > 1
        if is_grouped or made.shape[-1] != layers[-1].shape[0] or len(made.inputs) > 1:
            return
        if made.kind in FILTERS:
            del table["units" if made.kind == "dense" else "channels"]
            return


def _frozen(named: dict[Made, str], training: FoundTraining) -> list[str]:
    """What the graph's optimizer left alone, and constants that shift the pixels before any layer has learned."""
    frozen, is_early = [], True
    for made, name in named.items():
        is_early = is_early and made.kind not in FILTERS
        parts = {part: weight for part, weight in made.weights.items() if part not in STATISTICS}
        is_normalisation = is_early and made.kind == "affine"
        still = [part for part, weight in parts.items() if _is_still(weight, training, is_normalisation)]
        frozen += [name] if still and len(still) == len(parts) else [f"{name}.{part}" for part in still]
    return frozen


def _is_still(weight: StoredWeight, training: FoundTraining, is_normalisation: bool) -> bool:
    if training.trained is None:
        return is_normalisation and "variable" not in weight.known.marks
    return training.trained.isdisjoint(leaf.node for leaf in weight.known.leaves())


def _weight_gaps(weights: dict[str, StoredWeight]) -> Iterator[str]:
    uses = Counter(weight.source for weight in weights.values() if weight.source.is_variable)
    if shared := [node.name for node, count in uses.items() if count > 1]:
        yield f"that layers share {some_of(shared)}: each has its own copy here"
    derived = (each for each in weights.values() if "variable" in each.known.marks and each.source not in uses)
    if computed := [each.name for each in derived if each.name == each.source.name]:  # A partitioned one is not.
        yield f"how {some_of(computed)} is computed from variables: its result is the weight here"


def _layer_notes(layers: list[Made]) -> Iterator[str]:
    """A deep network says the same of many dropouts."""
    if dropouts := [made.note for made in layers if made.note and made.kind == "dropout"]:
        yield dropouts[0] + (f" (as for {len(dropouts) - 1} more)" if dropouts[1:] else "")
    yield from dict.fromkeys(made.note for made in layers if made.note and made.kind != "dropout")
