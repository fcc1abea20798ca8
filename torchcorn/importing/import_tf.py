"""A TensorFlow 1 checkpoint becomes a run, with no TensorFlow installed."""

import logging
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from msgspec.structs import asdict, replace

from torchcorn.atomic import atomic_path
from torchcorn.errors import InputError
from torchcorn.importing.carrying import carry_state
from torchcorn.importing.matching import match_variables
from torchcorn.importing.recovery import Traced, image_shape, pixel_range_for, recover_recipe, trace, with_graph_names
from torchcorn.model.variables import Variable, require_twin
from torchcorn.recipe.files import RecipeSource, dump_recipe, load_recipe
from torchcorn.recipe.layers import Dropout, Lrn, Weighted, kind, pair
from torchcorn.recipe.settings import Recipe
from torchcorn.records.photos import Resize
from torchcorn.runs.card import ModelCard, RunInfo
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.folder import Run
from torchcorn.terminal import printable
from torchcorn.tf_files.bundle import Tensors, part_of, read_bundle
from torchcorn.tf_files.graph import read_graph
from torchcorn.tf_files.saver import find_prefix, step_in_name

logger = logging.getLogger(__name__)

Shape = tuple[int, int, int]
UNSAID_HEADING = "Not known from the checkpoint, or not carried over"


@dataclass(frozen=True)
class Imported:
    """What `import_tf` did. `unsaid` lists what the checkpoint did not tell, and what stands in for it."""

    source: Path
    run: Path
    step: int
    shape: Shape
    outputs: int
    variables: dict[str, str]  # TensorFlow's name for each key of the state_dict.
    averages: bool
    optimizer_slots: bool
    unsaid: tuple[str, ...]


def import_tf(
    checkpoint: str | os.PathLike[str],
    run: str | os.PathLike[str],
    recipe: RecipeSource | None = None,
    pixel_range: Sequence[float] | None = None,
    classes: Sequence[str] | None = None,
    *,
    shape: Sequence[int] | None = None,
    output: str | None = None,
    overrides: Iterable[str] = (),
) -> Imported:
    """Make the folder `run` from a Saver checkpoint: its folder, its prefix or any of its files.

    Without `recipe`, one is recovered from the .meta graph. `pixel_range` is what black and white were when fed to
    the graph, `classes` the names in label order, `shape` the images' (height, width, channels), and `output` the
    node that ends the network to take. `overrides` change the recipe, as in `train`.
    """
    folder, prefix = Run(run), find_prefix(checkpoint)
    _refuse_used(folder)
    fed, given_shape = _checked_range(pixel_range), _checked_shape(shape)
    tensors = read_bundle(prefix)
    traced: Traced | None
    if recipe is None:
        tensors, traced = _trace_meta(prefix, tensors, output)
        size = given_shape or image_shape(traced, tensors)
        if size is None:
            raise InputError("The graph does not say how large its images are. Give --shape HEIGHT WIDTH CHANNELS.")
        settings, unsaid = recover_recipe(traced, tensors, size, fed)
        settings = load_recipe(settings, overrides)
    else:
        settings, unsaid = load_recipe(recipe, overrides), []
        require_twin(settings, "import-tf")
        tensors, traced = _trace_if_possible(prefix, tensors, output)
        settings, size = _fit_recipe(settings, tensors, traced, given_shape, fed)
    variables, outputs = match_variables(settings, size, tensors, traced)
    card = _card(settings, size, outputs, classes)
    if card.task == "classification" and not card.named:
        unsaid.append("the class names: a checkpoint holds none, so classes go by number; --classes gives them")
    info = RunInfo(recipe=_with_names(settings, variables), card=card)
    imported = carry_state(info, variables, tensors, traced, step_in_name(prefix), unsaid)
    _write_run(folder, imported, prefix, unsaid)
    names = {variable.key: variable.name for variable in variables}
    has_averages, has_slots = bool(imported.averages), bool(imported.optimizer)
    return Imported(prefix, folder.path, imported.step, size, outputs, names, has_averages, has_slots, tuple(unsaid))


def _trace_meta(prefix: Path, tensors: Tensors, output: str | None) -> tuple[Tensors, Traced]:
    meta = part_of(prefix, ".meta")
    if not meta.is_file():
        raise InputError(f"{meta} is missing, so the layers are unknown. Describe them with --recipe.")
    graph = read_graph(meta)
    tensors = with_graph_names(graph, tensors)
    return tensors, trace(graph, tensors, output)


def _trace_if_possible(prefix: Path, tensors: Tensors, output: str | None) -> tuple[Tensors, Traced | None]:
    if output is None and not part_of(prefix, ".meta").is_file():
        return tensors, None
    try:
        return _trace_meta(prefix, tensors, output)
    except InputError as error:
        if output is not None:
            raise
        logger.warning("Going by the recipe alone, which could not be checked against the graph. %s", error)
        return tensors, None


def _fit_recipe(
    recipe: Recipe, tensors: Tensors, traced: Traced | None, shape: Shape | None, fed: tuple[float, float] | None
) -> tuple[Recipe, Shape]:
    """The recipe with the given pixel range and the images' true size, which raw records keep whatever it says."""
    own = recipe.data.shape or (*pair(recipe.data.size), recipe.data.channels)
    if shape is None and traced and not (recipe.data.shape or recipe.input.crop):
        is_flat_and_fits = traced.input.shape == (math.prod(own),)
        shape = None if is_flat_and_fits else image_shape(traced, tensors)
    shape = shape or own
    if shape != own:
        recipe = load_recipe(recipe, [f"data.size={list(shape[:2])}", f"data.channels={1 if shape[2] == 1 else 3}"])
    if fed is not None:
        low, high = pixel_range_for(traced.input, fed) if traced else fed
        recipe = load_recipe(recipe, [f"input.range=[{low}, {high}]"])
    if traced:
        with suppress(InputError):  # No recipe can be recovered, so there is none to differ from.
            _warn_of_other_layers(recipe, recover_recipe(traced, tensors, shape, recipe.input.range)[0])
    return recipe, shape


def _warn_of_other_layers(recipe: Recipe, recovered: Recipe) -> None:
    """Weights can fit a recipe whose padding, pooling or activations are not those they were trained with."""

    def effects(source: Recipe) -> list[tuple[str, object]]:
        found: list[tuple[str, object]] = []
        for layer in source.model.layers:
            keys = {key: getattr(layer, key) for key in ("kernel", "stride", "padding") if hasattr(layer, key)}
            settings = {key: value if key == "padding" else pair(value) for key, value in keys.items()}
            if isinstance(layer, Lrn):
                settings = {key: f"{value:.5g}" for key, value in asdict(layer).items()}
            if not isinstance(layer, Dropout):
                found.append((kind(layer), settings))
        return found

    for ours, theirs in zip_longest(effects(recipe), effects(recovered), fillvalue=("nothing", "")):
        if ours != theirs:
            logger.warning(
                "The recipe has %s %s where the graph has %s %s, so their outputs will differ.", *ours, *theirs
            )
            return


def _card(recipe: Recipe, shape: Shape, outputs: int, classes: Sequence[str] | None) -> ModelCard:
    resize = Resize(*shape, fit=recipe.data.fit)
    if recipe.model.task == "regression":
        if classes:
            raise InputError("This network gives a value, so it takes no class names.")
        return ModelCard(task="regression", shape=shape, resize=resize)
    names = tuple(map(str, classes or recipe.data.classes or ()))
    if names and not len(names) == len(set(names)) == outputs:
        raise InputError(f"The network has {outputs} outputs, but {len(set(names))} different class names were given.")
    return ModelCard(classes=names or tuple(map(str, range(outputs))), named=bool(names), shape=shape, resize=resize)


def _with_names(recipe: Recipe, variables: Sequence[Variable]) -> Recipe:
    """The recipe under the checkpoint's names, so that an export goes back into the same script."""
    names = iter(variable.name for variable in variables)
    layers = tuple(
        replace(layer, tf_names=(next(names),) if layer.bias is False else (next(names), next(names)))
        if isinstance(layer, Weighted)
        else layer
        for layer in recipe.model.layers
    )
    return replace(recipe, model=replace(recipe.model, layers=layers))


def _write_run(folder: Run, checkpoint: Checkpoint, prefix: Path, unsaid: list[str]) -> None:
    lines = [
        f"Imported from the TensorFlow checkpoint {prefix.name}, at step {checkpoint.step:,}. To train on:",
        f"  torchcorn train RUN/recipe.toml --data DATA --run RUN --set train.steps={checkpoint.step + 1000}",
    ]
    if unsaid:
        lines += [f"{UNSAID_HEADING} (absent keys have their defaults):", *(f"  - {gap}" for gap in unsaid)]
    header = "".join(f"# {printable(line)}\n" for line in lines)
    with folder.lock():
        _refuse_used(folder)
        had_recipe = folder.recipe_file.exists()
        with atomic_path(folder.origin_file) as partial:
            partial.write_text(printable(prefix) + "\n", encoding="utf-8")
        folder.save(checkpoint)
        if had_recipe:
            logger.warning("%s was there before, and is left as it was.", folder.recipe_file)
            return
        with atomic_path(folder.recipe_file) as partial:
            partial.write_text(f"{header}\n{dump_recipe(checkpoint.info.recipe)}", encoding="utf-8")


def _refuse_used(folder: Run) -> None:
    if folder.checkpoints():
        raise InputError(f"{folder.path} already holds checkpoints. Import into a new folder.")


def _checked_range(values: Sequence[float] | None) -> tuple[float, float] | None:
    if values is None:
        return None
    if len(values) != 2 or values[0] == values[1] or not all(abs(value) <= 1e9 for value in values):
        raise InputError(f"The pixel range is {tuple(values)}, but should be two different numbers, such as 0 1.")
    return float(values[0]), float(values[1])


def _checked_shape(sizes: Sequence[int] | None) -> Shape | None:
    if sizes is None:
        return None
    if len(sizes) != 3 or not all(1 <= size <= 1_000_000 for size in sizes):
        raise InputError(f"The shape is {tuple(sizes)}, but should be height, width and channels, such as 28 28 1.")
    return int(sizes[0]), int(sizes[1]), int(sizes[2])
