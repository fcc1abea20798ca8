"""Outcome: the same float32 training on both sides, one after the other, with its time, memory and score."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcorn.comparing.checks import Check, difference
from torchcorn.comparing.child import Child, own_child
from torchcorn.comparing.twin.feeding import ShortRun, as_message, build_graph, scored_weights, tensorflow_batches
from torchcorn.data.samples import Samples
from torchcorn.evaluation.outputs import model_outputs
from torchcorn.evaluation.scores import score
from torchcorn.model.predictor import predictor_from
from torchcorn.runs.card import ModelCard
from torchcorn.runs.checkpoint import read_checkpoint, write_checkpoint
from torchcorn.terminal import progress

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Outcome:
    losses: list[float]
    first_outputs: np.ndarray
    figures: dict[str, Any]


def tensorflow_outcome(tensorflow: Child, run: ShortRun, test: Samples | None) -> Outcome:
    build_graph(tensorflow, run)
    outcome = _train(tensorflow, tensorflow_batches(run), run.recipe.last_step)
    if test is not None:
        batches = (pixels.movedim(1, -1) for pixels in test.pixel_batches())
        outputs = np.concatenate([tensorflow.ask("predict", pixels=pixels.numpy())["outputs"] for pixels in batches])
        outcome.figures.update(_score(run.start.info.card, outputs.astype(np.float64), test))
    return outcome


def torchcorn_outcome(run: ShortRun, test: Samples | None, scratch: Path) -> Outcome:
    path, steps = scratch / "state.safetensors", run.recipe.last_step
    write_checkpoint(path, run.start)
    with own_child("torchcorn") as child:
        child.ask("start", checkpoint=str(path), threads=torch.get_num_threads())
        outcome = _train(child, map(as_message, run.batches.between(0, steps)), steps)
        child.ask("save", checkpoint=str(path))
    if test is not None:
        predictor = predictor_from(read_checkpoint(path), scored_weights(run.recipe))
        outcome.figures.update(_score(run.start.info.card, model_outputs(predictor, test), test))
    return outcome


def check_first_step(ours: Outcome, theirs: Outcome) -> list[Check]:
    """Later steps drift apart, by more the larger the network and the rate. That is a figure, not a fault."""
    # Large logits carry their rounding into the loss, however small that happens to be.
    scale = float(np.abs(theirs.first_outputs).max())
    return [
        Check("float32", "first step's outputs", difference(ours.first_outputs, theirs.first_outputs), TOLERANCE),
        Check("float32", "first step's loss", difference(ours.losses[0], theirs.losses[0], scale), TOLERANCE),
    ]


def _train(child: Child, batches: Iterable[dict[str, Any]], steps: int) -> Outcome:
    losses, seconds, first_outputs = list[float](), [], np.empty(0)
    with progress(f"{child.name}, float32", steps) as advance:
        for batch in batches:
            reply = child.ask("step", batch=batch)
            first_outputs = first_outputs if losses else reply["outputs"]
            losses.append(reply["loss"])
            seconds.append(reply["seconds"])
            advance()
    # The first step also optimises TensorFlow's graph and loads our kernels.
    step_seconds = statistics.median(seconds[1:] or seconds)
    return Outcome(losses, first_outputs, {"step_seconds": step_seconds, "peak_bytes": child.ask("memory")["peak"]})


def _score(card: ModelCard, outputs: np.ndarray, test: Samples) -> dict[str, Any]:
    with np.errstate(all="ignore"):  # A run that has diverged is reported, as NaN.
        scores = score(card, outputs, test.targets)
    return {key: scores[key] for key in ("count", "accuracy", "mae") if key in scores}
