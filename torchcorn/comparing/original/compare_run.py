"""Both models on the user's data: the verdict, and what it leaves unchecked."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from torchcorn.comparing.child import tensorflow_child
from torchcorn.comparing.original.label_checks import Range, better_range, is_worse, score_of
from torchcorn.comparing.original.layer_gaps import LayerGaps
from torchcorn.comparing.original.side import OriginalSide, open_original, with_averages
from torchcorn.data.opening import DataSource
from torchcorn.data.samples import Samples, evenly_spaced
from torchcorn.errors import InputError, some_of
from torchcorn.evaluation.held_out import open_test_set
from torchcorn.evaluation.inputs import open_inputs
from torchcorn.model.predictor import predictor_from
from torchcorn.reporting.original_section import ORIGINAL_VERSION
from torchcorn.runs.card import ModelCard
from torchcorn.runs.checkpoint import Checkpoint
from torchcorn.runs.folder import Run, open_checkpoint, run_of
from torchcorn.runs.origin import read_origin
from torchcorn.terminal import progress
from torchcorn.tf_files.any_form import open_model
from torchcorn.tf_files.stored_model import StoredModel

PathLike = str | os.PathLike[str]

# For a layer alone and for the outputs, by what the original computes in. Rounding grows from layer to layer.
LIMITS = {"float32": (1e-4, 1e-3), "float16": (5e-3, 5e-2), "bfloat16": (3e-2, 1e-1)}
MOST_UNLABELLED = 1024
RANGE_IMAGES = 256
LAYER_IMAGES = 32
_VALUES_AT_ONCE = 2**25


@dataclass(frozen=True)
class _Images:
    count: int
    pixels: Callable[[np.ndarray], torch.Tensor]
    samples: Samples | None  # With their labels.


def compare_run(
    run: PathLike, data: DataSource, overrides: list[str], original: PathLike | None, python: str | None, scratch: Path
) -> dict[str, Any]:
    """Run the original in TensorFlow and the import here, on the test split of `data`."""
    checkpoint, origin = open_checkpoint(run), read_origin(run_of(run).path)
    try:
        model = open_model(os.fsdecode(origin.path) if original is None else original)
    except InputError as error:
        raise InputError(
            f"{error} If the original has moved, name it with --original." if original is None else str(error)
        ) from error
    with (
        tensorflow_child(python, "original") as child,
        _open_images(data, checkpoint, run_of(run), overrides) as images,
    ):
        versions = {"tensorflow": child.ask("start", threads=torch.get_num_threads())["version"]}
        side = OriginalSide(child, origin)
        found = _compare(checkpoint, "raw", side, model, images, scratch)
        # Where there are averages, they are what `evaluate` and `predict` use.
        if found["passed"] and checkpoint.averages and (averaged := with_averages(model)):
            found = _compare(checkpoint, "ema", side, averaged, images, scratch)
    return {
        "version": ORIGINAL_VERSION,
        "run": str(run),
        "original": os.path.normpath(model.path),
        "form": model.form,
        **found,
        "versions": versions | found["versions"],
    }


def _compare(
    checkpoint: Checkpoint, weights: str, side: OriginalSide, model: StoredModel, images: _Images, scratch: Path
) -> dict[str, Any]:
    gaps, fixed = LayerGaps(checkpoint, weights, side), side.origin.feed.batch_size
    versions = open_original(side.child, model, side.origin, gaps.tensors, scratch)
    layer_limit, output_limit = LIMITS[precision := versions.pop("precision")]
    size = fixed or min(max(_VALUES_AT_ONCE // gaps.values_an_image, 2), 256)
    few = evenly_spaced(images.count, max(LAYER_IMAGES, fixed or 0))
    for positions, _ in _batches(few, size, fixed):
        gaps.add(images.pixels(positions))
    layers, outcome = gaps.rows(layer_limit), _outcome(checkpoint, weights, gaps, images, size, output_limit)
    first = next((layer for layer in layers if not layer["passed"]), None)
    is_alike = first is None and outcome["outputs"]["difference"] <= output_limit and not outcome["scores_worse"]
    better = _better_range(checkpoint.info.card, side, images, size) if is_alike else None
    return {
        "passed": is_alike and better is None,
        "first_mismatch": first,
        "better_range": better,
        "weights": weights,
        "versions": versions,
        **outcome,
        "uses_batch_statistics": bool(side.origin.batch_statistics),
        "limit": layer_limit,
        "layer_images": len(few),
        "layers": layers,
        "notes": list(_notes(checkpoint, weights, side, size, precision)),
    }


def _better_range(card: ModelCard, side: OriginalSide, images: _Images, size: int) -> dict[str, Any] | None:
    feed = side.origin.feed
    if images.samples is None or card.task != "classification" or feed.layer or len(feed.factor + feed.offset) > 2:
        return None
    samples = images.samples.spread(RANGE_IMAGES)

    def answers(pixel_range: Range) -> np.ndarray:
        (black, white), said = pixel_range, np.empty(len(samples), int)
        other = replace(feed, factor=((white - black) / 255,), offset=(black,))
        for positions, count in _batches(np.arange(len(samples)), size, feed.batch_size):
            found = side.tensors(
                other.from_pixels(samples.pixels(positions).movedim(1, -1).numpy()), side.origin.outputs
            )
            said[positions[:count]] = side.as_ours(side.outputs(found, len(positions))).argmax(1)[:count]
        return said

    return better_range((feed.offset[0], feed.offset[0] + 255 * feed.factor[0]), samples, answers)


@contextmanager
def _open_images(data: DataSource, checkpoint: Checkpoint, run: Run, overrides: list[str]) -> Iterator[_Images]:
    if checkpoint.info.card.value_count == 1:
        with open_test_set(data, checkpoint.info, run, overrides, include_training=True) as chosen:
            yield _Images(len(chosen.samples), chosen.samples.pixels, chosen.samples)
        return
    # One label cannot score several values, so none is read.
    pieces = (piece for source in open_inputs(data, checkpoint.info, overrides) for piece in source.pieces())
    first = list(
        islice((image for piece in pieces if piece.pixels is not None for image in piece.pixels), MOST_UNLABELLED)
    )
    if not first:
        raise InputError(f"No image in {data} can be read.")
    yield _Images(len(first), torch.stack(first).__getitem__, None)


def _batches(positions: np.ndarray, size: int, fixed: int | None) -> Iterator[tuple[np.ndarray, int]]:
    """Each batch, filled up to a fixed size, and how many of it count. Data is often sorted, so each draws on all."""
    count = -(-len(positions) // size)
    for own in (positions[first::count] for first in range(count)):
        yield np.resize(own, fixed or len(own)), len(own)


def _outcome(
    checkpoint: Checkpoint, weights: str, gaps: LayerGaps, images: _Images, size: int, limit: float
) -> dict[str, Any]:
    """Every image goes through the original, and through the predictor that `evaluate` and `predict` use."""
    side, samples = gaps.side, images.samples
    card, origin, predictor = checkpoint.info.card, side.origin, predictor_from(checkpoint, weights)
    parts: list[list[np.ndarray]] = []
    with progress("Both", images.count) as advance, torch.no_grad():
        for positions, count in _batches(np.arange(images.count), size, origin.feed.batch_size):
            pixels = images.pixels(positions)
            raw = side.outputs(side.tensors(gaps.fed(pixels), origin.outputs), len(pixels))
            ours = predictor(pixels).reshape(len(pixels), -1).double().numpy()
            alike = gaps.outputs(pixels) if origin.batch_statistics else ours
            parts.append([column[:count] for column in (positions, raw, ours, alike)])
            advance(count)
    order, *joined = (np.concatenate(column) for column in zip(*parts, strict=True))
    raw, ours, alike = (outputs[order.argsort()] for outputs in joined)
    if (theirs := side.as_ours(raw)).shape != ours.shape:
        raise InputError(
            f"The original gives {theirs.shape[1]} outputs and this run {ours.shape[1]}, so they are not one model."
        )
    if card.task == "classification":
        equal = int((ours.argmax(1) == theirs.argmax(1)).sum())
    else:
        equal = int((np.abs(ours - theirs) <= limit * np.abs(theirs).max()).all(1).sum())
    outputs = {"difference": side.gap(alike, raw), "limit": limit}
    return {
        "count": images.count,
        "outputs": outputs | {"equal": equal, "equal_share": equal / images.count},
        "scores_worse": bool(origin.batch_statistics) and is_worse(card, ours, theirs, samples),
        "scores": {"tensorflow": score_of(card, theirs, samples), "torchcorn": score_of(card, ours, samples)},
    }


def _notes(checkpoint: Checkpoint, weights: str, side: OriginalSide, size: int, precision: str) -> Iterator[str]:
    origin = side.origin
    feed = origin.feed
    if feed.layer:
        yield f"The original is fed at {feed.tensor} with the output of {feed.layer}. Earlier layers go unchecked."
    else:
        order = "" if checkpoint.info.card.shape[2] != 3 else ", in BGR" if feed.is_bgr else ", in RGB"
        black, white = (
            "/".join(f"{value:.6g}" for value in np.add(np.multiply(level, feed.factor), feed.offset))
            for level in (0, 255)
        )
        yield (
            f"The original is fed at {feed.tensor} with black as {black} and white as {white}{order}"
            f"{', standardised' * feed.standardise}. This cannot show that it was trained on pixels like those: "
            "a mistake there lowers both scores alike."
        )
    if weights == "ema":
        yield "The trained weights agree. These figures are for their moving averages, which predictions use."
    elif checkpoint.averages:
        yield "These figures are for the trained weights, and not for their moving averages, which predictions use."
    if precision != "float32":
        yield f"It computes in {precision} and the import in float32, so the limits are wider."
    if origin.feeds:
        yield "It is also fed " + ", ".join(f"{name} = {value}" for name, value in origin.feeds.items()) + "."
    if origin.bypass:
        yield f"Its dropout is left out, at {some_of(list(origin.bypass), 4)}."
    if origin.batch_statistics:
        yield (
            f"It normalises by the statistics of each batch, here of up to {size} images. For the differences, the "
            "import does the same. Its answers and score come from its stored statistics, so they can differ."
        )
    if checkpoint.step != origin.step:
        yield "The run has been trained since it was imported, so its weights are no longer the original's."
