"""A TensorFlow or Keras model becomes a run, with no TensorFlow installed."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from torchcorn.atomic import atomic_path
from torchcorn.errors import InputError
from torchcorn.importing.carrying import carry_state
from torchcorn.importing.evidence import Finding
from torchcorn.importing.preparation import IMAGENET, Fitting, Image
from torchcorn.importing.weight_mapping import Mapped, Request, check_class_count, map_graph, map_recipe
from torchcorn.model.variables import require_twin
from torchcorn.recipe.files import RecipeSource, dump_recipe, load_recipe
from torchcorn.recipe.layer_rules import Learned
from torchcorn.recipe.settings import Recipe
from torchcorn.recipe.shapes import place_layers
from torchcorn.records.layouts.layout import Layout
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.folder import Run
from torchcorn.runs.origin import ORIGIN_FILE
from torchcorn.terminal import printable
from torchcorn.tf_files.any_form import open_model
from torchcorn.tf_files.stored_model import StoredModel

logger = logging.getLogger(__name__)

_CHOICES = {"normalise": tuple(IMAGENET), "channel_order": ("rgb", "bgr"), "fit": get_args(Fitting)}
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
    given = _checked_preparation(pixel_range, normalise=normalise, channel_order=channel_order, fit=fit)
    settings = None if recipe is None else load_recipe(recipe, overrides)
    if settings:
        require_twin(settings, "import-tf")
    named = settings.data.classes if settings and settings.model.task != "regression" else None
    names = tuple(map(str, classes or named or ()))
    request = Request(settings, overrides, given, names, _checked_shape(shape), data, input, output)
    model = open_model(checkpoint)
    mapped = map_recipe(model, request) if model.graph is None else map_graph(model, model.graph, request)
    unsaid, card = [*model.notes, *mapped.gaps], _card(mapped)
    if card.task == "classification" and not card.named:
        way_out = "--classes or --data gives them" if data is None else "the data gives none, but --classes does"
        unsaid.append(f"the class names: the files hold none, so classes go by number; {way_out}")
    info = RunInfo(recipe=_with_names(mapped, card), card=card)
    imported = carry_state(info, mapped.weights, model.tensors, mapped.training, model.step, mapped.pixels, unsaid)
    _write_run(folder, imported, model, mapped, unsaid)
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


def _card(mapped: Mapped) -> ModelCard:
    resize = mapped.resize
    shape = resize.height, resize.width, resize.channels
    card = ModelCard(shape=shape, resize=resize, layout=Layout(shape=shape))
    is_regression = mapped.recipe.model.task == "regression"
    names = mapped.classes or (() if is_regression else tuple(map(str, mapped.recipe.data.classes or ())))
    check_class_count(names, is_regression, mapped.outputs)
    if is_regression:
        return replace(card, task="regression", value_count=mapped.outputs)
    return replace(card, classes=names or tuple(map(str, range(mapped.outputs))), named=bool(names))


def _with_names(mapped: Mapped, card: ModelCard) -> Recipe:
    """The recipe under the checkpoint's names, so that an export goes back into the same script."""
    layers = []
    for placed in place_layers(mapped.recipe, card.shape, card.outputs):
        keys = (f"{placed.name}.{part}" for part in placed.variables)
        names = tuple(mapped.weights[key].name for key in keys if key in mapped.weights)
        layers.append(replace(placed.layer, tf_names=names) if isinstance(placed.layer, Learned) else placed.layer)
    return replace(mapped.recipe, model=replace(mapped.recipe.model, layers=tuple(layers)))


def _write_run(folder: Run, checkpoint: Checkpoint, model: StoredModel, mapped: Mapped, unsaid: list[str]) -> None:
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
        if mapped.origin:
            with atomic_path(folder.path / ORIGIN_FILE) as partial:
                partial.write_bytes(msgspec.json.encode(replace(mapped.origin, step=checkpoint.step)))
        folder.save(checkpoint)
        if had_recipe:
            logger.warning("%s was there before, and is left as it was.", folder.recipe_file)
            return
        with atomic_path(folder.recipe_file) as partial:
            partial.write_text(f"{header}\n{dump_recipe(checkpoint.info.recipe)}", encoding="utf-8")


def _refuse_used(folder: Run) -> None:
    if folder.checkpoints():
        raise InputError(f"{folder.path} already holds checkpoints. Import into a new folder.")


def _checked_preparation(pixel_range: Sequence[float] | None, **options: Any) -> dict[str, Any]:
    """Those fields of a Preparation that the user has stated."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if value not in _CHOICES[name]:
            raise InputError(f"{name} is {value!r}, but should be one of {', '.join(_CHOICES[name])}.")
    if pixel_range is not None:
        values = tuple(map(float, pixel_range))
        if len(values) != 2 or values[0] == values[1] or not all(abs(value) <= 1e9 for value in values):
            raise InputError(f"The pixel range is {values}, but should be two different numbers, such as 0 1.")
        if "normalise" in given:
            raise InputError("Give --pixel-range or --normalise, not both.")
        return given | {"pixels": values}
    return {"pixels" if name == "normalise" else name: value for name, value in given.items()}


def _checked_shape(sizes: Sequence[int] | None) -> Image | None:
    if sizes is None:
        return None
    if len(sizes) != 3 or not all(1 <= size <= 1_000_000 for size in sizes):
        raise InputError(f"The shape is {tuple(sizes)}, but should be height, width and channels, such as 28 28 1.")
    return int(sizes[0]), int(sizes[1]), int(sizes[2])
