"""What TensorFlow is told: the recipe, and each step's stored pixels with the random choices made for them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import asdict

from torchcorn.comparing.child import Child
from torchcorn.data.augment import DRAWS_PER_IMAGE
from torchcorn.data.batches import Batch, Batches
from torchcorn.data.randomness import Stream, generator
from torchcorn.data.samples import Samples
from torchcorn.model.variables import to_tensorflow
from torchcorn.recipe.layers import kind, pair
from torchcorn.recipe.settings import Augment
from torchcorn.recipe.shapes import network_input
from torchcorn.runs.card import RunInfo
from torchcorn.runs.checkpoint import Checkpoint


def build_graph(tensorflow: Child, start: Checkpoint, samples: Samples) -> None:
    """Shapes and padding are left for TensorFlow to work out."""
    recipe, card = start.info.recipe, start.info.card
    layers = [{"name": placed.name, "type": kind(placed.layer), **asdict(placed.layer)} for placed in start.info.plan]
    for layer in layers:
        layer |= {key: pair(layer[key]) for key in ("kernel", "stride") if key in layer}
    sections = ("input", "augment", "loss", "optimizer", "schedule", "average")
    is_regression = card.task == "regression"
    spec = {name: asdict(getattr(recipe, name)) for name in sections} | {
        "layers": layers,
        "shape": card.shape,
        "crop": network_input(recipe, card.shape)[:2],
        "choices": list(_choices(start.info, 0)),
        "task": card.task,
        "mean": card.value_mean,
        "std": card.value_std,
        "class_counts": [] if is_regression else np.bincount(samples.targets, minlength=card.outputs).tolist(),
    }
    weights = {key: to_tensorflow(weight) for key, weight in start.weights.items()}
    tensorflow.ask("build", spec=spec, weights=weights, precision=recipe.train.precision)


def tensorflow_batches(info: RunInfo, samples: Samples) -> Iterator[dict[str, Any]]:
    """TensorFlow crops, distorts and normalises the pixels itself. It shares only the dropout masks."""
    batches = Batches(samples, info.recipe, info.plan)
    for step in range(info.recipe.last_step):
        positions = batches.positions(step)
        yield {
            "pixels": samples.pixels(positions).movedim(1, -1).numpy(),
            "targets": samples.targets[positions],
            "choices": _choices(info, step),
            "masks": as_message(batches[step])["masks"] if batches.dropouts else {},
        }


def as_message(batch: Batch) -> dict[str, Any]:
    return {
        "pixels": batch.pixels.movedim(1, -1).numpy(),
        "targets": batch.targets.numpy(),
        "masks": {name: mask.movedim(1, -1).numpy() for name, mask in batch.dropout_masks.items()},
        "weights": None if batch.weights is None else batch.weights.numpy(),
    }


def _choices(info: RunInfo, step: int) -> dict[str, np.ndarray]:
    """What the step's uniform draws stand for. `top` and `left` count from the image padded by `shift`."""
    recipe, settings = info.recipe, info.recipe.augment
    if settings == Augment() and recipe.input.crop is None:
        return {}
    draws = generator(recipe.train.seed, Stream.AUGMENT, step).random((recipe.train.batch_size, DRAWS_PER_IMAGE))
    crops, shifts, (flip_y, flip_x, transpose, brightness, contrast) = draws[:, :2], draws[:, 2:4], draws.T[4:]
    spare = np.subtract(info.card.shape[:2], network_input(recipe, info.card.shape)[:2])
    corners = np.floor(crops * (spare + 1)) if settings.random_crop else spare // 2
    top, left = (corners + np.floor(shifts * (2 * settings.shift + 1))).T
    low, high = settings.contrast or (1, 1)
    return {
        "top": top,
        "left": left,
        "flip_up_down": flip_y < 0.5,
        "flip_left_right": flip_x < 0.5,
        "transpose": transpose < 0.5,
        "brightness": settings.brightness * (2 * brightness - 1),
        "contrast": low + (high - low) * contrast,
    }
