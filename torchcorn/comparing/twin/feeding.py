"""What TensorFlow is told: the recipe, and each step's stored pixels with the random choices made for them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import asdict

from torchcorn.comparing.child import Child
from torchcorn.data.augment import DRAWS_PER_IMAGE
from torchcorn.data.batches import Batch, Batches
from torchcorn.data.samples import Samples
from torchcorn.model.turns import tied_axes
from torchcorn.model.variables import variables_of
from torchcorn.recipe.layer_rules import kind, pair
from torchcorn.recipe.layers import BatchNorm
from torchcorn.recipe.settings import Recipe
from torchcorn.recipe.shapes import network_input
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.training.state import batches_for, restore_state


class ShortRun:
    """A short run, as both sides begin it: its weights, its batches, and which of its parts learn."""

    def __init__(self, start: Checkpoint, samples: Samples) -> None:
        state = restore_state(start)
        self.start, self.recipe, self.samples = start, start.info.recipe, samples
        self.batches = batches_for(state, samples)
        self.trained = [key for key, parameter in state.network.named_parameters() if parameter.requires_grad]
        self.frozen = {name for name, layer in state.network.named_children() if not layer.training}


def build_graph(tensorflow: Child, run: ShortRun, precision: str | None = None) -> None:
    """Shapes and padding are left for TensorFlow to work out."""
    recipe, card, plan = run.recipe, run.start.info.card, run.start.info.plan
    variables, layers = variables_of(plan), []
    for placed in plan:
        layer = asdict(placed.layer)
        pairs = {key: pair(layer[key]) for key in ("kernel", "stride", "dilation", "size") if key in layer}
        layers.append(
            layer | pairs | {"name": placed.name, "type": kind(placed.layer), "frozen": placed.name in run.frozen}
        )
    sections = ("input", "augment", "loss", "optimizer", "schedule", "average")
    is_regression = card.task == "regression"
    spec = {name: asdict(getattr(recipe, name)) for name in sections} | {
        "layers": layers,
        "trained": run.trained,
        "averaged": [variable.key for variable in variables if variable.is_trained],
        "tied": dict(tied_axes(recipe, plan)),
        "scored": scored_weights(recipe),
        "shape": card.shape,
        "crop": network_input(recipe, card.shape)[:2],
        "choices": {name: values.shape[1:] for name, values in _choices(run.batches, 0).items()},
        "task": card.task,
        "mean": card.value_mean,
        "std": card.value_std,
        "class_counts": [] if is_regression else np.bincount(run.samples.targets, minlength=card.outputs).tolist(),
    }
    weights = {variable.key: variable.to_tensorflow(run.start.weights[variable.key]) for variable in variables}
    tensorflow.ask("build", spec=spec, weights=weights, precision=precision or recipe.train.precision)


def scored_weights(recipe: Recipe) -> str:
    """Averaged weights need batch-norm statistics of their own, which TensorFlow has no way to measure."""
    return "raw" if any(isinstance(layer, BatchNorm) for layer in recipe.model.layers) else "ema"


def tensorflow_batches(run: ShortRun) -> Iterator[dict[str, Any]]:
    """TensorFlow crops, distorts and normalises the pixels itself. It shares only the dropout masks."""
    batches = run.batches
    for step in range(run.recipe.last_step):
        positions = batches.positions(step)
        yield {
            "pixels": batches.samples.pixels(positions).movedim(1, -1).numpy(),
            "targets": batches.samples.targets[positions],
            "choices": _choices(batches, step),
            "masks": as_message(batches[step])["masks"] if batches.dropouts else {},
        }


def as_message(batch: Batch) -> dict[str, Any]:
    return {
        "pixels": batch.pixels.movedim(1, -1).numpy(),
        "targets": batch.targets.numpy(),
        "masks": {name: mask.movedim(1, -1).numpy() for name, mask in batch.dropout_masks.items()},
        "weights": None if batch.weights is None else batch.weights.numpy(),
    }


def _choices(batches: Batches, step: int) -> dict[str, np.ndarray]:
    """What the step's uniform draws stand for. `top` and `left` count from the image padded by `shift`.

    A zoom's `rows` and `columns` count from that corner, in whole numbers so that no rounding picks another pixel.
    """
    if not batches.is_augmented:
        return {}
    settings, (draws, more) = batches.recipe.augment, np.hsplit(batches.draws(step), [DRAWS_PER_IMAGE])
    crops, shifts, (flip_y, flip_x, transpose, brightness, contrast) = draws[:, :2], draws[:, 2:4], draws.T[4:]
    spare = np.subtract(batches.stored_size[:2], batches.size[:2])
    corners = np.floor(crops * (spare + 1)) if settings.random_crop else spare // 2
    top, left = (corners + np.floor(shifts * (2 * settings.shift + 1))).T
    low, high = settings.contrast or (1, 1)
    choices = {
        "top": top,
        "left": left,
        "flip_up_down": flip_y < 0.5,
        "flip_left_right": flip_x < 0.5,
        "transpose": transpose < 0.5,
        "brightness": settings.brightness * (2 * brightness - 1),
        "contrast": low + (high - low) * contrast,
    }
    if settings.gain or settings.channel_gain:
        choices["gain"] = 1 + settings.gain * (2 * more[:, 0] - 1)
        choices["channel_gain"] = 1 + settings.channel_gain * (2 * more[:, 1 : 1 + batches.size[2]] - 1)
    if settings.zoom:
        spans = np.where(more[:, -1:] < 0.5, 1, (1 + settings.zoom) ** (4 * more[:, -1:] - 3))
        for name, side in zip(("rows", "columns"), batches.size[:2], strict=True):
            choices[name] = np.floor(side / 2 + spans * (np.arange(side) - (side - 1) / 2))
    return choices
