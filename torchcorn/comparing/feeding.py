"""What TensorFlow is told: the recipe, and each step's stored pixels with the random choices made for them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import asdict

from torchcorn.comparing.child import Child
from torchcorn.data.augment import DRAWS_PER_IMAGE
from torchcorn.data.batches import Batch, Batches
from torchcorn.data.samples import Samples
from torchcorn.model.variables import variables_of
from torchcorn.recipe.layer_rules import kind, pair
from torchcorn.recipe.layers import BatchNorm
from torchcorn.recipe.settings import Recipe
from torchcorn.recipe.shapes import network_input
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.training.state import batches_for, restore_state


def build_graph(tensorflow: Child, start: Checkpoint, samples: Samples) -> Batches:
    """Shapes and padding are left for TensorFlow to work out. Returns the batches that both sides train on."""
    recipe, card, state = start.info.recipe, start.info.card, restore_state(start)
    batches, variables = batches_for(state, samples), variables_of(plan := start.info.plan)
    layers = []
    for placed in plan:
        is_frozen = isinstance(placed.layer, BatchNorm) and not state.network.get_submodule(placed.name).training
        layer: dict[str, Any] = asdict(placed.layer) | {
            "name": placed.name,
            "type": kind(placed.layer),
            "frozen": is_frozen,
        }
        layers.append(
            layer | {key: pair(layer[key]) for key in ("kernel", "stride", "dilation", "size") if key in layer}
        )
    sections = ("input", "augment", "loss", "optimizer", "schedule", "average")
    is_regression = card.task == "regression"
    spec = {name: asdict(getattr(recipe, name)) for name in sections} | {
        "layers": layers,
        "trained": [key for key, parameter in state.network.named_parameters() if parameter.requires_grad],
        "averaged": [variable.key for variable in variables if variable.is_trained],
        "scored": scored_weights(recipe),
        "shape": card.shape,
        "crop": network_input(recipe, card.shape)[:2],
        "choices": {name: values.shape[1:] for name, values in _choices(batches, 0).items()},
        "task": card.task,
        "mean": card.value_mean,
        "std": card.value_std,
        "class_counts": [] if is_regression else np.bincount(samples.targets, minlength=card.outputs).tolist(),
    }
    weights = {variable.key: variable.to_tensorflow(start.weights[variable.key]) for variable in variables}
    tensorflow.ask("build", spec=spec, weights=weights, precision=recipe.train.precision)
    return batches


def scored_weights(recipe: Recipe) -> str:
    """Averaged weights need batch-norm statistics of their own, which TensorFlow has no way to measure."""
    return "raw" if any(isinstance(layer, BatchNorm) for layer in recipe.model.layers) else "ema"


def tensorflow_batches(batches: Batches, steps: int) -> Iterator[dict[str, Any]]:
    """TensorFlow crops, distorts and normalises the pixels itself. It shares only the dropout masks."""
    for step in range(steps):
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
    """What the step's uniform draws stand for. `top` and `left` count from the image padded by `shift`."""
    if not batches.is_augmented:
        return {}
    settings, (draws, gains) = batches.recipe.augment, np.hsplit(batches.draws(step), [DRAWS_PER_IMAGE])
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
    if gains.size:
        choices["gain"] = 1 + settings.gain * (2 * gains[:, 0] - 1)
        choices["channel_gain"] = 1 + settings.channel_gain * (2 * gains[:, 1:] - 1)
    return choices
