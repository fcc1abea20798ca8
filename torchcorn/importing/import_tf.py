"""A TensorFlow or Keras model becomes a run, with no TensorFlow installed."""

import dataclasses
import logging
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec.structs import replace
from torch import Tensor

from torchcorn.atomic import atomic_path
from torchcorn.errors import InputError
from torchcorn.importing.agreement import fitted_recipe, recipe_shape, same_layers
from torchcorn.importing.carrying import carry_state
from torchcorn.importing.evidence import Finding
from torchcorn.importing.keras_training import keras_gives_values, keras_training
from torchcorn.importing.lowering.inlets import OpenShape
from torchcorn.importing.lowering.values import StoredWeight
from torchcorn.importing.matching import match_variables, parameters_in
from torchcorn.importing.preparation import IMAGENET, Fitting, Image
from torchcorn.importing.provenance import origin_of
from torchcorn.importing.recovery import choose_head, recover_recipe
from torchcorn.importing.settling import settle
from torchcorn.importing.tracing.graph_layers import FoundNetwork, find_network
from torchcorn.importing.tracing.graph_training import FoundTraining, read_training
from torchcorn.importing.trial_data import TrialData, open_trial_data
from torchcorn.model.variables import require_twin
from torchcorn.recipe.files import RecipeSource, dump_recipe, load_recipe
from torchcorn.recipe.layer_rules import Learned, pair
from torchcorn.recipe.settings import Model, Recipe
from torchcorn.recipe.shapes import place_layers
from torchcorn.records.layouts.class_names import class_value
from torchcorn.records.layouts.layout import Layout
from torchcorn.records.photos import Resize
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.folder import Run
from torchcorn.runs.origin import ORIGIN_FILE, Origin
from torchcorn.terminal import printable
from torchcorn.tf_files.any_form import open_model
from torchcorn.tf_files.nodes import Graph, upstream
from torchcorn.tf_files.stored_model import StoredModel

logger = logging.getLogger(__name__)

_LARGEST_KEPT = 1024**2  # Pixels. Larger photos are resized as they are decoded, and not by the graph.
UNSAID_HEADING = "Not known from the files, or not carried over"


@dataclass(frozen=True)
class Imported:
    """What `import_tf` did. `unsaid` lists what the files did not tell, and what stands in for it."""

    source: Path
    run: Path
    step: int
    shape: Image
    outputs: int
    variables: dict[str, str]  # TensorFlow's name for each key of the state_dict.
    averages: bool
    optimizer_slots: bool
    unsaid: tuple[str, ...]
    classes: tuple[str, ...] = ()  # Empty for values.
    evidence: tuple[Finding, ...] = ()  # How the model did on `data`, fed in each way.


@dataclass(frozen=True)
class _Request:
    recipe: Recipe | None
    overrides: list[str]
    given: dict[str, Any]  # Fields of a Preparation.
    classes: tuple[str, ...]
    shape: Image | None
    data: str | os.PathLike[str] | None
    start: str | None
    output: str | None


@dataclass(frozen=True)
class _Mapped:
    """A recipe, and where each of its weights comes from."""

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


def import_tf(
    checkpoint: str | os.PathLike[str],
    run: str | os.PathLike[str],
    recipe: RecipeSource | None = None,
    pixel_range: Sequence[float] | None = None,
    classes: Sequence[str] | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    shape: Sequence[int] | None = None,
    input: str | None = None,
    output: str | None = None,
    normalise: str | None = None,
    channel_order: str | None = None,
    fit: str | None = None,
    overrides: Iterable[str] = (),
) -> Imported:
    """Make the folder `run` from a Saver checkpoint, a frozen graph, a SavedModel or a Keras file.

    Without `recipe`, one is recovered from the graph. `pixel_range` is what black and white were when fed to it, and
    `classes` the names in the order of the outputs. Labelled `data` settles both, and `normalise`, `channel_order`
    and `fit`. `shape` is the images' (height, width, channels). `input` and `output` name the nodes that start and end
    the network. `overrides` change the recipe, as in `train`.
    """
    folder, overrides = Run(run), list(overrides)
    _refuse_used(folder)
    given = _checked_preparation(pixel_range, normalise, channel_order, fit)
    settings = None if recipe is None else load_recipe(recipe, overrides)
    if settings:
        require_twin(settings, "import-tf")
    names = tuple(
        map(str, classes or (settings.data.classes if settings and settings.model.task != "regression" else None) or ())
    )
    request = _Request(settings, overrides, given, names, _checked_shape(shape), data, input, output)
    model = open_model(checkpoint)
    mapped = _from_recipe(model, request) if model.graph is None else _from_graph(model, model.graph, request)
    unsaid, card = [*model.notes, *mapped.gaps], _card(mapped)
    if card.task == "classification" and not card.named:
        unsaid.append("the class names: the files hold none, so classes go by number; --classes or --data gives them")
    info = RunInfo(recipe=_with_names(mapped, card), card=card)
    imported = carry_state(info, mapped.weights, model.tensors, mapped.training, model.step, mapped.pixels, unsaid)
    _write_run(folder, imported, model, mapped.origin and replace(mapped.origin, step=imported.step), unsaid)
    variables = {key: weight.name for key, weight in mapped.weights.items()}
    state = bool(imported.averages), bool(imported.optimizer)
    return Imported(
        model.path,
        folder.path,
        imported.step,
        card.shape,
        card.outputs,
        variables,
        *state,
        tuple(unsaid),
        card.classes,
        mapped.findings,
    )


def _from_graph(model: StoredModel, graph: Graph, request: _Request) -> _Mapped:
    early = [each for each in request.overrides if each.strip().startswith(("data.", "model.task"))]
    own = request.recipe or load_recipe(Recipe(model=Model()), early)
    network, data = _network_and_data(model, graph, request, own)
    if keras_gives_values(model) and network.use == "unknown":
        network = dataclasses.replace(network, use="values")
    head = choose_head(network, _wants_classes(request, own, data if network.end.shape == (1,) else None))
    _check_class_count(request.classes, head.is_regression, head.end.shape[0])
    if model.form == "Keras file" or model.compiled:
        training = keras_training(model, network, head.is_regression)
    else:
        training = read_training(network, head.is_regression)
    given = request.given
    if request.recipe and "pixels" not in given and not data:
        given = given | fitted_recipe(request.recipe, network, head)
    answers = settle(network, head, given, request.classes, data)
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
    return _Mapped(
        recipe, resize, recovered.outputs, weights, answers.classes, gaps, training, pixels, answers.findings, origin
    )


def _wants_classes(request: _Request, own: Recipe, data: TrialData | None) -> bool | None:
    """What the options say; or, of a network with one output, that `data` has two classes."""
    if request.recipe or any(each.strip().startswith("model.task") for each in request.overrides):
        return own.model.task == "classification"
    labels = [] if data is None or data.labels is None else data.labels.tolist()
    is_named_by_values = data is not None and all(class_value(name) not in (None, 0, 1) for name in data.classes or "0")
    return bool(request.classes) or (set(labels) == {0, 1} and not is_named_by_values) or None


def _network_and_data(
    model: StoredModel, graph: Graph, request: _Request, own: Recipe
) -> tuple[FoundNetwork, TrialData | None]:
    """Where the graph leaves the images' size open, it is the recipe's or the data's."""
    data = None
    try:
        network = find_network(model, graph, request.start, request.output, request.shape)
    except OpenShape:
        data = None if request.data is None else open_trial_data(request.data, own.data, None)
        stated = own.data.shape or (*pair(own.input.crop or own.data.size), own.data.channels)
        if request.shape or not (shape := stated if request.recipe else data and data.shape):
            raise
        network = find_network(model, graph, request.start, request.output, shape)
    if request.data is not None and data is None:
        data = open_trial_data(request.data, own.data, network.inlet.image)
        if network.resizes and data.shape and math.prod(data.shape[:2]) <= _LARGEST_KEPT:
            network = find_network(
                model, graph, request.start, request.output, (*data.shape[:2], network.inlet.image[2])
            )
    return network, data


def _from_recipe(model: StoredModel, request: _Request) -> _Mapped:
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
    own = recipe.data.shape or (*pair(recipe.data.size), recipe.data.channels)
    shape = request.shape or own
    sizes = [f"data.size={list(shape[:2])}", f"data.channels={1 if shape[2] == 1 else 3}"] * (shape != own)
    recipe = load_recipe(recipe, [*sizes, f"input.range=[{fed[0]}, {fed[1]}]"])
    weights, outputs = match_variables(recipe, shape, model.tensors)
    _warn_of_unused(model, {weight.name for weight in weights.values()})
    _check_class_count(request.classes, recipe.model.task == "regression", outputs)
    gaps = ["whether the recipe's layers and scaling are the original's: there is no .meta graph to check them by"]
    return _Mapped(recipe, Resize(*shape, fit=recipe.data.fit), outputs, weights, request.classes, gaps)


def _check_class_count(names: tuple[str, ...], is_regression: bool, outputs: int) -> None:
    if names and is_regression:
        raise InputError("This network gives a value, so it takes no class names.")
    if names and not len(names) == len(set(names)) == outputs:
        raise InputError(f"The network has {outputs} outputs, but {len(set(names))} different class names were given.")


def _card(mapped: _Mapped) -> ModelCard:
    resize = mapped.resize
    shape = resize.height, resize.width, resize.channels
    card = ModelCard(shape=shape, resize=resize, layout=Layout(shape=shape))
    if mapped.recipe.model.task == "regression":
        return replace(card, task="regression", value_count=mapped.outputs)
    names = mapped.classes or tuple(map(str, mapped.recipe.data.classes or ()))
    _check_class_count(names, False, mapped.outputs)
    return replace(card, classes=names or tuple(map(str, range(mapped.outputs))), named=bool(names))


def _with_names(mapped: _Mapped, card: ModelCard) -> Recipe:
    """The recipe under the checkpoint's names, so that an export goes back into the same script."""
    layers = []
    for placed in place_layers(mapped.recipe, card.shape, card.outputs):
        names = tuple(
            mapped.weights[key].name for part in placed.variables if (key := f"{placed.name}.{part}") in mapped.weights
        )
        layers.append(replace(placed.layer, tf_names=names) if isinstance(placed.layer, Learned) else placed.layer)
    return replace(mapped.recipe, model=replace(mapped.recipe.model, layers=tuple(layers)))


def _warn_of_unused(model: StoredModel, used: set[str]) -> None:
    unused = [name for name in parameters_in(model.tensors) if name not in used]
    if unused and model.form == "checkpoint":
        logger.warning("Left out %d variables outside this network, such as %s.", len(unused), ", ".join(unused[:3]))


def _write_run(
    folder: Run, checkpoint: Checkpoint, model: StoredModel, origin: Origin | None, unsaid: list[str]
) -> None:
    lines = [
        f"Imported from the {model.form} {model.path.name}, at step {checkpoint.step:,}. To train on:",
        f"  torchcorn train RUN/recipe.toml --data DATA --run RUN --set train.steps={checkpoint.step + 1000}",
    ]
    if unsaid:
        lines += [f"{UNSAID_HEADING} (absent keys have their defaults):", *(f"  - {gap}" for gap in unsaid)]
    header = "".join(f"# {printable(line)}\n" for line in lines)
    with folder.lock():
        _refuse_used(folder)
        had_recipe = folder.recipe_file.exists()
        with atomic_path(folder.origin_file) as partial:
            partial.write_text(printable(model.path) + "\n", encoding="utf-8")
        if origin:
            with atomic_path(folder.path / ORIGIN_FILE) as partial:
                partial.write_bytes(msgspec.json.encode(origin))
        folder.save(checkpoint)
        if had_recipe:
            logger.warning("%s was there before, and is left as it was.", folder.recipe_file)
            return
        with atomic_path(folder.recipe_file) as partial:
            partial.write_text(f"{header}\n{dump_recipe(checkpoint.info.recipe)}", encoding="utf-8")


def _refuse_used(folder: Run) -> None:
    if folder.checkpoints():
        raise InputError(f"{folder.path} already holds checkpoints. Import into a new folder.")


def _checked_preparation(
    values: Sequence[float] | None, normalise: str | None, channel_order: str | None, fit: str | None
) -> dict[str, Any]:
    if values is not None and (
        len(values) != 2 or values[0] == values[1] or not all(abs(value) <= 1e9 for value in values)
    ):
        raise InputError(f"The pixel range is {tuple(values)}, but should be two different numbers, such as 0 1.")
    if values is not None and normalise:
        raise InputError("Give --pixel-range or --normalise, not both.")
    options = (
        ("normalise", normalise, IMAGENET),
        ("channel_order", channel_order, ("rgb", "bgr")),
        ("fit", fit, get_args(Fitting)),
    )
    for name, value, choices in options:
        if value is not None and value not in choices:
            raise InputError(f"{name} is {value!r}, but should be one of {', '.join(choices)}.")
    pixels = normalise if values is None else (float(values[0]), float(values[1]))
    return {
        name: value for name, value in (("pixels", pixels), ("channel_order", channel_order), ("fit", fit)) if value
    }


def _checked_shape(sizes: Sequence[int] | None) -> Image | None:
    if sizes is None:
        return None
    if len(sizes) != 3 or not all(1 <= size <= 1_000_000 for size in sizes):
        raise InputError(f"The shape is {tuple(sizes)}, but should be height, width and channels, such as 28 28 1.")
    return int(sizes[0]), int(sizes[1]), int(sizes[2])
