"""A model's recipe, and where each of its weights comes from: by its graph, or else by a recipe that is given."""

import dataclasses
import logging
import math
import os
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from torchcorn.errors import InputError
from torchcorn.importing.agreement import fitted_recipe, recipe_shape, same_layers
from torchcorn.importing.evidence import Finding
from torchcorn.importing.lowering.inlets import OpenShape
from torchcorn.importing.lowering.values import Numbers, StoredWeight
from torchcorn.importing.matching import match_variables, parameters_in
from torchcorn.importing.preparation import Image, stated_shape
from torchcorn.importing.provenance import origin_of
from torchcorn.importing.recovery import choose_head, recover_recipe
from torchcorn.importing.settling import settle_feeding
from torchcorn.importing.tracing.graph_layers import FoundNetwork, find_network
from torchcorn.importing.tracing.graph_training import FoundTraining, read_training
from torchcorn.importing.tracing.keras_training import keras_gives_values, keras_training
from torchcorn.importing.trial_data import TrialData, open_trial_data
from torchcorn.recipe.files import load_recipe
from torchcorn.recipe.layer_rules import pair
from torchcorn.recipe.settings import Model, Recipe
from torchcorn.records.layouts.class_names import class_value
from torchcorn.records.photos import Resize
from torchcorn.runs.origin import Origin
from torchcorn.tf_files.nodes import Graph, Node, upstream
from torchcorn.tf_files.stored_model import StoredModel

logger = logging.getLogger(__name__)

_LARGEST_KEPT = 1024**2  # Pixels. Larger photos are resized as they are decoded, and not by the graph.


@dataclass(frozen=True)
class Request:
    recipe: Recipe | None
    overrides: list[str]
    given: dict[str, Any]  # Fields of a Preparation.
    classes: tuple[str, ...]
    shape: Image | None
    data: str | os.PathLike[str] | None
    start: str | None
    output: str | None


@dataclass(frozen=True)
class Mapped:
    recipe: Recipe
    resize: Resize
    outputs: int
    weights: dict[str, StoredWeight]
    classes: tuple[str, ...]
    gaps: list[str]
    training: FoundTraining = field(default_factory=FoundTraining)
    pixels: Tensor | None = None
    findings: tuple[Finding, ...] = ()
    origin: Origin | None = None


def map_graph(model: StoredModel, graph: Graph, request: Request) -> Mapped:
    early = [each for each in request.overrides if each.strip().startswith(("data.", "model.task"))]
    own = request.recipe or load_recipe(Recipe(model=Model()), early)
    network, data = _network_and_data(model, graph, request, own)
    if keras_gives_values(model) and network.use == "unknown":
        network = dataclasses.replace(network, use="values")
    head = choose_head(network, _wants_classes(request, own, data if network.end.shape == (1,) else None))
    check_class_count(request.classes, head.is_regression, head.end.shape[0])
    if model.form == "Keras file" or model.compiled:
        training = keras_training(model, network, head.is_regression)
    else:
        training = read_training(network, head.is_regression)
    given = request.given
    if request.recipe and "pixels" not in given and not data:
        given = given | fitted_recipe(request.recipe, network, head)
    answers = settle_feeding(network, head, given, request.classes, data)
    recovered = recover_recipe(network, head, training, answers.preparation)
    if request.recipe:
        recipe, shape = recipe_shape(request.recipe, recovered)
    else:
        recipe, shape = load_recipe(recovered.recipe, request.overrides), recovered.shape
    names = same_layers(recipe, shape, recovered)
    parts = ((key.rpartition("."), weight) for key, weight in recovered.weights.items())
    weights = {f"{names[layer]}.{part}": weight for (layer, _, part), weight in parts}
    read = upstream(end.wire.node for end in network.choice.heads)
    _warn_of_unused(model, {node.name for node in read} | {weight.name for weight in weights.values()})
    resize = Resize(*shape, fit=recipe.data.fit)
    origin = origin_of(model, network, head, recovered, answers.preparation, names)
    if shape != recovered.shape:
        origin = replace(origin, feed=replace(origin.feed, crop=pair(recipe.input.crop) if recipe.input.crop else None))
    gaps = [*answers.gaps, *(network.notes if request.recipe else recovered.gaps)]
    pixels = data.pixels(resize) if data and any(made.statistics for made in network.layers) else None
    return Mapped(
        recipe, resize, recovered.outputs, weights, answers.classes, gaps, training, pixels, answers.findings, origin
    )


def _wants_classes(request: Request, own: Recipe, data: TrialData | None) -> bool | None:
    """What the options say; or, of a network with one output, that `data` has two classes."""
    if request.recipe or any(each.strip().startswith("model.task") for each in request.overrides):
        return own.model.task == "classification"
    labels = [] if data is None or data.labels is None else data.labels.tolist()
    is_named_by_values = data is not None and all(class_value(name) not in (None, 0, 1) for name in data.classes or "0")
    return bool(request.classes) or (set(labels) == {0, 1} and not is_named_by_values) or None


def _network_and_data(
    model: StoredModel, graph: Graph, request: Request, own: Recipe
) -> tuple[FoundNetwork, TrialData | None]:
    """Where the graph leaves the images' size open, it is the recipe's or the data's."""
    data, find = None, partial(find_network, model, graph, request.start, request.output)
    try:
        network = find(request.shape)
    except OpenShape:
        data = None if request.data is None else open_trial_data(request.data, own.data, None)
        stated = own.data.shape or (*pair(own.input.crop or own.data.size), own.data.channels)
        if request.shape or not (shape := stated if request.recipe else data and data.shape):
            raise
        network = find(shape)
    if request.data is not None and data is None:
        data = open_trial_data(request.data, own.data, network.inlet.image)
        if network.resizes and data.shape and math.prod(data.shape[:2]) <= _LARGEST_KEPT:
            network = find((*data.shape[:2], network.inlet.image[2]))
    return network, data


def map_recipe(model: StoredModel, request: Request) -> Mapped:
    """A checkpoint without its graph: the recipe says what the layers are, and nothing can check it."""
    recipe, given = request.recipe, dict(request.given)
    if recipe is None:
        raise InputError(f"{model.path}.meta is missing, so the layers are unknown. Describe them with --recipe.")
    fed = given.pop("pixels") if isinstance(given.get("pixels"), tuple) else recipe.input.range
    if given or request.start or request.output or request.data is not None:
        raise InputError(
            f"{model.path}.meta is missing. Without a graph, the recipe alone says how images are fed, so leave out "
            "--data, --input, --output, --normalise, --channel-order and --fit."
        )
    own = stated_shape(recipe.data)
    shape = request.shape or own
    sizes = [f"data.size={list(shape[:2])}", f"data.channels={1 if shape[2] == 1 else 3}"] * (shape != own)
    recipe = load_recipe(recipe, [*sizes, f"input.range=[{fed[0]}, {fed[1]}]"])
    variables, outputs = match_variables(recipe, shape, model.tensors)
    weights = {v.key: StoredWeight(Numbers(model.tensors[v.name], Node(v.name, "Variable"))) for v in variables}
    _warn_of_unused(model, {each.name for each in variables})
    gaps = ["whether the recipe's layers and scaling are the original's: there is no .meta graph to check them by"]
    return Mapped(recipe, Resize(*shape, fit=recipe.data.fit), outputs, weights, request.classes, gaps)


def check_class_count(names: tuple[str, ...], is_regression: bool, outputs: int) -> None:
    if names and is_regression:
        raise InputError("This network gives a value, so it takes no class names.")
    if names and not len(names) == len(set(names)) == outputs:
        raise InputError(f"The network has {outputs} outputs, but {len(set(names))} different class names were given.")


def _warn_of_unused(model: StoredModel, used: set[str]) -> None:
    unused = [name for name in parameters_in(model.tensors) if name not in used]
    if unused and model.form == "checkpoint":
        logger.warning("Left out %d variables outside this network, such as %s.", len(unused), ", ".join(unused[:3]))
